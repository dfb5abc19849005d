/* A node's value at a symbolic point. A view changes the point and no more, and a value that is in memory becomes a
 * load. Concatenation and padding evaluate each side under a guard, which only loads obey. */
#include "codegen/fuse/body_builder.h"

int operand_at(BodyBuilder *b, int node, const Shape *shape, const Point *at, int guard) {
    const Shape *own = &plan_node(b->plan, node)->shape;
    Point broadcast;
    for (int d = 0; d < own->rank; d++)
        broadcast.dims[d] = own->dims[d] == 1 ? index_constant(b->pool, 0) : at->dims[d + shape->rank - own->rank];
    return value_at(b, node, &broadcast, guard);
}

/* Runs of dims with equal products are reshaped one by one, so that the other dims keep their indices. */
static void reshape_point(BodyBuilder *b, const Shape *from, const Point *at, const Shape *to, Point *result) {
    for (int i = 0, j = 0; j < to->rank;) {
        int first_i = i, first_j = j;
        int64_t have = 1, want = to->dims[j++];
        while (have != want) {
            if (have < want)
                have *= from->dims[i++];
            else
                want *= to->dims[j++];
        }
        const Index *flat = flatten_point(b, at->dims + first_i, from->dims + first_i, i - first_i);
        unflatten_point(b, flat, to->dims + first_j, j - first_j, result->dims + first_j);
    }
}

static int view_at(BodyBuilder *b, const Node *node, const Point *at, int guard) {
    Point above = *at;
    int dim = node->attrs->dim;
    if (node->op == OP_EXPAND) return operand_at(b, node->args[0], &node->shape, at, guard);
    if (node->op == OP_RESHAPE) reshape_point(b, &node->shape, at, &graph_arg(b->plan->graph, node, 0)->shape, &above);
    if (node->op == OP_SLICE)
        above.dims[dim] = index_affine(b->pool, at->dims[dim], node->attrs->step, node->attrs->start);
    for (int d = 0; node->op == OP_TRANSPOSE && d < node->shape.rank; d++)
        above.dims[node->attrs->perm[d]] = at->dims[d];
    return value_at(b, node->args[0], &above, guard);
}

/* `part` where `index` falls inside it along `dim`, and `otherwise` elsewhere. */
static int overlay(BodyBuilder *b, int part, Point at, int dim, const Index *index, int guard, int otherwise) {
    const Node *node = plan_node(b->plan, part);
    if (otherwise != NO_EXPR && (index->high < 0 || index->low >= node->shape.dims[dim])) return otherwise;
    int inside = make_within(b, index, node->shape.dims[dim]);
    at.dims[dim] = index;
    int value = value_at(b, part, &at, make_and(b, guard, inside));
    return otherwise == NO_EXPR ? value : make_choice(b, node->dtype, inside, value, otherwise);
}

static int concat_at(BodyBuilder *b, const Node *node, const Point *at, int guard) {
    int dim = node->attrs->dim, value = NO_EXPR;
    int64_t start = 0;
    for (int a = 0; a < node->arg_count; start += graph_arg(b->plan->graph, node, a++)->shape.dims[dim])
        value = overlay(b, node->args[a], *at, dim, index_affine(b->pool, at->dims[dim], 1, -start), guard, value);
    return value;
}

const Index *window_start(BodyBuilder *b, int start, int64_t whole, int64_t part) {
    Point origin;
    for (int d = 0; d < MAX_DIMS; d++) origin.dims[d] = index_constant(b->pool, 0);
    return make_bounded(b, value_at(b, start, &origin, NO_EXPR), whole - part + 1);
}

const Index *microbatch_index(BodyBuilder *b) {
    return index_variable(b->pool, VAR_MICROBATCH, b->plan->graph->pipeline.microbatches);
}

int picked_point(BodyBuilder *b, const Node *node, const Point *at, int guard, Point *in_x, int *picked) {
    const Shape *x = &graph_arg(b->plan->graph, node, 0)->shape, *indices = &graph_arg(b->plan->graph, node, 1)->shape;
    int dim = node->attrs->dim;
    if (node->op != OP_TAKE && node->op != OP_INDEX_ADD) {
        *picked = operand_at(b, node->args[1], indices, at, guard);
        for (int d = 0; d < x->rank; d++) in_x->dims[d] = x->dims[d] == 1 ? index_constant(b->pool, 0) : at->dims[d];
    } else {
        Point in_indices;
        for (int d = 0; d < indices->rank; d++) in_indices.dims[d] = at->dims[dim + d];
        *picked = value_at(b, node->args[1], &in_indices, guard);
        for (int d = 0; d < x->rank; d++)
            if (d != dim) in_x->dims[d] = at->dims[d < dim ? d : d + indices->rank - 1];
    }
    in_x->dims[dim] = make_bounded(b, *picked, x->dims[dim]);
    return make_is_index(b, *picked, x->dims[dim]);
}

static int indexed_at(BodyBuilder *b, const Node *node, const Point *at, int guard) {
    const Graph *graph = b->plan->graph;
    int dim = node->attrs->dim;
    int64_t whole = graph_arg(graph, node, 0)->shape.dims[dim];
    Point above = *at;
    if (node->op == OP_CONCAT) return concat_at(b, node, at, guard);
    if (node->op == OP_PAD) {
        const Index *index = index_affine(b->pool, at->dims[dim], 1, -node->attrs->start);
        return overlay(b, node->args[0], *at, dim, index, guard, make_constant(b, node->dtype, node->attrs->value));
    }
    if (node->op == OP_DYNAMIC_UPDATE) {
        const Index *start = window_start(b, node->args[2], whole, graph_arg(graph, node, 1)->shape.dims[dim]);
        int old = value_at(b, node->args[0], at, guard);
        return overlay(b, node->args[1], *at, dim, index_add(b->pool, at->dims[dim], start, -1), guard, old);
    }
    if (node->op == OP_DYNAMIC_SLICE) {
        above.dims[dim] =
            index_add(b->pool, at->dims[dim], window_start(b, node->args[1], whole, node->shape.dims[dim]), 1);
        return value_at(b, node->args[0], &above, guard);
    }
    int picked, inside = picked_point(b, node, at, guard, &above, &picked);
    int value = value_at(b, node->args[0], &above, make_and(b, guard, inside));
    if (b->body->exprs.items[value].kind == EXPR_LOAD && b->plan->values[node->args[0]].buffer) return value;
    return make_choice(b, node->dtype, inside, value, make_constant(b, node->dtype, (Scalar){0}));
}

static int source_at(BodyBuilder *b, const Node *node, const Point *at) {
    if (node->op == OP_CONSTANT) return make_constant(b, node->dtype, node->attrs->value);
    if (node->op == OP_IOTA)
        return make_rounded(b, node->dtype, make_with_index(b, EXPR_INDEX, node->dtype, at->dims[node->attrs->dim]));
    const Mesh *mesh = &b->plan->graph->mesh;
    const AxisList *axes = &node->attrs->group.axes;
    const Index *rank = index_variable(b->pool, VAR_RANK, mesh_ranks(mesh)), *position = index_constant(b->pool, 0);
    for (int i = 0; i < axes->count; i++) {
        int size = mesh->axes[axes->axes[i]].size;
        const Index *along = index_divide(b->pool, rank, mesh_stride(mesh, axes->axes[i]));
        position = index_add(b->pool, index_modulo(b->pool, along, size), position, size);
    }
    return make_with_index(b, EXPR_INDEX, node->dtype, position);
}

/* Sums and multiples of iotas as one index, or NULL. None is negative or overflows. */
static const Index *as_index(BodyBuilder *b, int value) {
    const Expr expr = b->body->exprs.items[value];
    if (expr.dtype != DT_I32 && expr.dtype != DT_I64) return NULL;
    const Index *index = expr.kind == EXPR_INDEX ? expr.index : NULL;
    if (expr.kind == EXPR_CONSTANT && expr.constant.i >= 0 && expr.constant.i <= MAX_ELEMENTS)
        index = index_constant(b->pool, expr.constant.i);
    if (expr.kind == EXPR_CONVERT) index = as_index(b, expr.args[0]);
    if (expr.kind == EXPR_OP && (expr.op == OP_ADD || expr.op == OP_MUL)) {
        const Index *x = as_index(b, expr.args[0]), *y = x ? as_index(b, expr.args[1]) : NULL;
        if (y && expr.op == OP_ADD) index = index_rejoin(b->pool, index_add(b->pool, x, y, 1));
        if (y && expr.op == OP_MUL && !y->count && y->constant <= MAX_ELEMENTS / (x->high + 1))
            index = index_affine(b->pool, x, y->constant, 0);
    }
    return index && index->low >= 0 && index->high <= min64(dtype_highest(expr.dtype), MAX_ELEMENTS) ? index : NULL;
}

static int elementwise_at(BodyBuilder *b, int index, const Point *at, int guard) {
    const Node *node = plan_node(b->plan, index);
    int args[3] = {NO_EXPR, NO_EXPR, NO_EXPR};
    for (int a = 0; a < node->arg_count; a++) args[a] = operand_at(b, node->args[a], &node->shape, at, guard);
    /* As an index, it shows whether a thread's neighbouring counters share a block. */
    const Index *counter = node->op == OP_PHILOX ? as_index(b, args[2]) : NULL;
    if (counter) args[2] = make_with_index(b, EXPR_INDEX, DT_I64, counter);
    if (b->plan->values[index].quick) {
        Expr quick = blank_expr(EXPR_OP, node->dtype, args[0], NO_EXPR, NO_EXPR);
        quick.op = OP_EXP, quick.constant.i = 1;
        return make_expr(b, quick);
    }
    if (node->op != OP_CAST) return make_op(b, node->op, node->dtype, args[0], args[1], args[2]);
    int converted = make_converted(b, node->dtype, args[0]);
    return node->attrs->soft ? converted : make_rounded(b, node->dtype, converted);
}

Reduction addend_at(BodyBuilder *b, int index, const Point *at, int guard) {
    const Node *node = plan_node(b->plan, index);
    const Shape *domain = &graph_arg(b->plan->graph, node, 0)->shape;
    Reduction reduction = {
        index, value_at(b, node->args[0], at, guard), NO_EXPR, NO_EXPR, SPAN_FULL, .span = SPAN_FULL};
    if (node->arg_count > 1) reduction.mask = operand_at(b, node->args[1], domain, at, guard);
    if (node->op == OP_ARGMAX && domain->rank)
        reduction.position = make_with_index(b, EXPR_INDEX, DT_I64, at->dims[__builtin_ctz(node->attrs->dims)]);
    return reduction;
}

static int unrolled_at(BodyBuilder *b, int index, const Point *at, int guard) {
    const Node *node = plan_node(b->plan, index);
    const Shape *domain = &graph_arg(b->plan->graph, node, 0)->shape;
    int accumulator = NO_EXPR;
    for (int64_t k = 0; k < shape_elements(domain) / shape_elements(&node->shape); k++) {
        Point point;
        int64_t rest = k;
        for (int d = domain->rank - 1, kept = node->shape.rank; d >= 0; d--) {
            bool reduced = node->attrs->dims >> d & 1;
            if (!reduced || node->attrs->keepdim) point.dims[d] = at->dims[--kept];
            if (!reduced) continue;
            point.dims[d] = index_constant(b->pool, rest % domain->dims[d]);
            rest /= domain->dims[d];
        }
        Reduction addend = addend_at(b, index, &point, guard);
        Expr fold = blank_expr(EXPR_FOLD, node->dtype, accumulator, addend.value, addend.mask);
        fold.args[3] = addend.position;
        fold.node = index;
        accumulator = make_expr(b, fold);
    }
    return accumulator;
}

static int peer_sum_at(BodyBuilder *b, const Node *node, const Point *at) {
    Expr expr = blank_expr(EXPR_LOAD, node->dtype, NO_EXPR, NO_EXPR, NO_EXPR);
    expr.node = b->plan->values[node->args[0]].held_by;
    expr.index = offset_of(b, node->args[0], at);
    expr.constant.i = node->attrs->group.size;
    expr.variables = b->tiling ? 1u << VAR_COLUMN : 0; /* one thread fetches it, not a whole row's */
    return make_expr(b, expr);
}

int result_of(BodyBuilder *b, int node, int accumulator) {
    const Node *result = plan_node(b->plan, node);
    return make_with_constant(b, EXPR_RESULT, result->dtype, accumulator, (Scalar){.i = result->op == OP_RESULT});
}

/* 8-bit integers are computed in 32 bits. */
static bool may_overflow(const Expr *expr) {
    Op op = expr->op;
    return expr->kind == EXPR_INDEX ||
           (expr->kind == EXPR_OP && (op == OP_NEG || op == OP_ABS || op == OP_ADD || op == OP_SUB || op == OP_MUL ||
                                      op == OP_DIV || op == OP_BITWISE_NOT || op == OP_SHIFT_LEFT));
}

int settled_value(BodyBuilder *b, int node, int value) {
    const Value *facts = &b->plan->values[node];
    Dtype dtype = plan_node(b->plan, node)->dtype;
    if (dtype_is_int8(dtype) && may_overflow(&b->body->exprs.items[value]))
        return make_expr(b, blank_expr(EXPR_ROUND, dtype, value, NO_EXPR, NO_EXPR));
    bool is_literal = plan_node(b->plan, node)->op == OP_CONSTANT;
    return dtype_is_half(dtype) && !is_literal && (facts->buffer || facts->rounded) ? make_rounded(b, dtype, value)
                                                                                    : value;
}

int compute_at(BodyBuilder *b, int index, const Point *at, int guard) {
    const Node *node = plan_node(b->plan, index);
    Point above = *at;
    switch (node_class(node)) {
    case CLASS_SOURCE: return source_at(b, node, at);
    case CLASS_ELEMENTWISE: return elementwise_at(b, index, at, guard);
    case CLASS_VIEW: return view_at(b, node, at, guard);
    case CLASS_INDEX: return indexed_at(b, node, at, guard);
    case CLASS_REDUCTION: return result_of(b, index, unrolled_at(b, index, at, guard));
    case CLASS_COLLECTIVE: return peer_sum_at(b, node, at);
    case CLASS_RESULT: return result_of(b, index, unrolled_at(b, node->args[0], at, guard));
    default: break;
    }
    if (node->op == OP_MICROBATCH_INDEX) return make_with_index(b, EXPR_INDEX, node->dtype, microbatch_index(b));
    int dim = node->attrs->dim; /* OP_MICROBATCH */
    above.dims[dim] = index_add(b->pool, at->dims[dim], microbatch_index(b), node->shape.dims[dim]);
    return value_at(b, node->args[0], &above, guard);
}

int value_at(BodyBuilder *b, int node, const Point *at, int guard) {
    int key[MAX_DIMS + 2] = {node, guard}, length = 2;
    for (int d = 0; d < plan_node(b->plan, node)->shape.rank; d++) key[length++] = at->dims[d]->id;
    int value = map_get(&b->evaluated, key, (size_t)length * sizeof *key);
    if (value != MAP_ABSENT) return value;
    FOR_EACH (defined, b->defined)
        if (defined->node == node) return defined->expr; /* fusion has checked that this is the same element */

    int user = b->origin;
    b->origin = node;
    value = b->intercept ? b->intercept(b, node, at, guard) : NO_EXPR;
    if (value == NO_EXPR && b->plan->values[node].made == MADE_INLINE)
        value = settled_value(b, node, compute_at(b, node, at, guard));
    if (value == NO_EXPR) value = make_load(b, node, at, guard);
    b->origin = user;
    return *map_slot(&b->evaluated, key, (size_t)length * sizeof *key) = value;
}
