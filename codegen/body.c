/* Evaluates each member at a symbolic index. A view changes the index and no more; a value that is in memory becomes a
 * load; equal expressions are made once. Concatenation and padding evaluate each side under a guard, which only loads
 * obey. */
#include "codegen/body.h"

#include <stddef.h>

typedef struct {
    const Index *dims[MAX_DIMS];
} Point;

typedef struct {
    int node, expr;
} Defined;

typedef struct {
    Arena *arena;
    const Plan *plan;
    const Nest *nest;
    const Tiling *tiling;
    Body *body;
    IndexPool *pool;
    Map expr_ids, evaluated;
    Vec(Defined) defined;
    int member, origin;
} Builder;

static int value_at(Builder *b, int node, const Point *at, int guard);

static Expr expr_of(ExprKind kind, Dtype dtype, int first, int second, int third) {
    Expr expr;
    memset(&expr, 0, sizeof expr); /* its bytes are a key */
    expr.kind = kind;
    expr.dtype = dtype;
    memcpy(expr.args, (int[]){first, second, third, NO_EXPR}, sizeof expr.args);
    return expr;
}

static const Index *in_tiling(Builder *b, const Index *index) {
    if (!b->tiling) return index;
    return index_regroup(b->pool, index, (LoopGroup[]){b->tiling->rows, b->tiling->columns}, 2);
}

static int index_pass(const Body *body, const Index *index) {
    int pass = 0;
    for (const Term *term = index->terms; term < index->terms + index->count; term++) {
        if (term->atom->of) pass = (int)max64(pass, index_pass(body, term->atom->of));
        if (term->atom->kind == ATOM_VALUE) pass = (int)max64(pass, body->exprs.items[term->atom->which].pass);
    }
    return pass;
}

static int add(Builder *b, Expr expr) {
    if (expr.index) expr.index = in_tiling(b, expr.index);
    int *id = map_slot(&b->expr_ids, &expr, offsetof(Expr, origin));
    if (*id != MAP_ABSENT) return *id;
    expr.origin = b->origin;
    expr.member = b->member;
    if (expr.index) {
        expr.variables |= expr.index->variables;
        expr.pass = index_pass(b->body, expr.index);
    }
    for (int i = 0; i < EXPR_ARGS; i++) {
        if (expr.args[i] == NO_EXPR) continue;
        expr.variables |= b->body->exprs.items[expr.args[i]].variables;
        expr.pass = (int)max64(expr.pass, b->body->exprs.items[expr.args[i]].pass);
    }
    vec_push(b->arena, &b->body->exprs, expr);
    return *id = b->body->exprs.count - 1;
}

static Op op_of_reduce(ReduceOp reduce) {
    return reduce == REDUCE_MAX ? OP_MAXIMUM : reduce == REDUCE_MIN ? OP_MINIMUM : OP_ADD;
}

static Dtype dtype_of(const Builder *b, int expr) { return b->body->exprs.items[expr].dtype; }

static int with_constant(Builder *b, ExprKind kind, Dtype dtype, int arg, Scalar constant) {
    Expr expr = expr_of(kind, dtype, arg, NO_EXPR, NO_EXPR);
    expr.constant = constant;
    return add(b, expr);
}

static int constant(Builder *b, Dtype dtype, Scalar value) {
    return with_constant(b, EXPR_CONSTANT, dtype, NO_EXPR, value);
}

static int with_index(Builder *b, ExprKind kind, Dtype dtype, const Index *index) {
    Expr expr = expr_of(kind, dtype, NO_EXPR, NO_EXPR, NO_EXPR);
    expr.index = index;
    return add(b, expr);
}

static int operate(Builder *b, Op op, Dtype dtype, int first, int second, int third) {
    Expr expr = expr_of(EXPR_OP, dtype, first, second, third);
    expr.op = op;
    return add(b, expr);
}

static int round_to(Builder *b, Dtype dtype, int x) {
    const Expr *expr = &b->body->exprs.items[x];
    bool exact = expr->dtype == dtype && (expr->kind == EXPR_LOAD || expr->kind == EXPR_ROUND);
    if (exact || !(dtype_is_half(dtype) || dtype_is_fp8(dtype))) return x;
    return add(b, expr_of(EXPR_ROUND, dtype, x, NO_EXPR, NO_EXPR));
}

static int convert(Builder *b, Dtype dtype, int x) {
    Dtype from = dtype_of(b, x);
    if (from == dtype || (dtype_is_float(from) && dtype_is_float(dtype))) return x;
    return add(b, expr_of(EXPR_CONVERT, dtype, x, NO_EXPR, NO_EXPR));
}

/* NO_EXPR is a guard that always holds. */
static int both(Builder *b, int first, int second) {
    if (first == NO_EXPR || second == NO_EXPR) return first == NO_EXPR ? second : first;
    return operate(b, OP_AND, DT_BOOL, first, second, NO_EXPR);
}

static int within(Builder *b, const Index *index, int64_t size) {
    Expr before_end = expr_of(EXPR_INSIDE, DT_BOOL, NO_EXPR, NO_EXPR, NO_EXPR);
    before_end.index = index_affine(b->pool, index, 1, -size);
    before_end.constant.i = 1;
    int above = index->low >= 0 ? NO_EXPR : with_index(b, EXPR_INSIDE, DT_BOOL, index);
    int below = index->high < size ? NO_EXPR : add(b, before_end);
    return both(b, above, below);
}

static int choose(Builder *b, Dtype dtype, int condition, int then, int otherwise) {
    return condition == NO_EXPR ? then : operate(b, OP_WHERE, dtype, condition, then, otherwise);
}

static const Index *bounded(Builder *b, int x, int64_t size) {
    const Expr *expr = &b->body->exprs.items[x];
    if (expr->kind == EXPR_CONSTANT) return index_constant(b->pool, max64(0, min64(expr->constant.i, size - 1)));
    int bound = with_constant(b, EXPR_BOUND, DT_I64, x, (Scalar){.i = size - 1});
    return index_value(b->pool, bound, size, b->body->exprs.items[bound].variables);
}

static int is_index_of(Builder *b, int x, int64_t size) {
    int wide = convert(b, DT_I64, x), zero = constant(b, DT_I64, (Scalar){.i = 0});
    int end = constant(b, DT_I64, (Scalar){.i = size});
    int above = operate(b, OP_GE, DT_BOOL, wide, zero, NO_EXPR);
    return both(b, above, operate(b, OP_LT, DT_BOOL, wide, end, NO_EXPR));
}

static const Index *flatten(Builder *b, const Index *const *at, const int64_t *sizes, int count) {
    const Index *flat = index_constant(b->pool, 0);
    for (int d = 0; d < count; d++) flat = index_add(b->pool, at[d], flat, sizes[d]);
    return count > 1 ? index_rejoin(b->pool, flat) : flat;
}

/* The outermost index takes no remainder, so that one which is out of range stays so. */
static void unflatten(Builder *b, const Index *flat, const int64_t *sizes, int count, const Index **at) {
    int64_t inner = 1;
    int outermost = 0;
    while (outermost < count && sizes[outermost] == 1) outermost++;
    for (int d = count - 1; d >= 0; inner *= sizes[d--]) {
        at[d] = sizes[d] == 1 ? index_constant(b->pool, 0) : index_divide(b->pool, flat, inner);
        if (d > outermost) at[d] = index_modulo(b->pool, at[d], sizes[d]);
    }
}

static const Index *add_factors(Builder *b, const Index *sum, const Index *flat, const Factor *factors, int count) {
    int64_t sizes[MAX_FACTORS] = {0};
    const Index *at[MAX_FACTORS];
    for (int f = 0; f < count; f++) sizes[f] = factors[f].size;
    unflatten(b, flat, sizes, count, at);
    for (int f = 0; f < count; f++) sum = index_add(b->pool, sum, at[f], factors[f].stride);
    return sum;
}

static const Index *offset_of(Builder *b, int node, const Point *at) {
    const Shape *shape = &plan_node(b->plan, node)->shape;
    const Layout *layout = b->plan->values[node].layout;
    const Index *offset = index_constant(b->pool, layout->offset);
    DimLayout dims;
    if (!layout_by_dim(layout, shape, &dims))
        return add_factors(b, offset, flatten(b, at->dims, shape->dims, shape->rank), layout->factors, layout->count);
    for (int d = 0; d < shape->rank; d++)
        offset =
            add_factors(b, offset, at->dims[d], &dims.layout.factors[dims.first[d]], dims.first[d + 1] - dims.first[d]);
    return index_rejoin(b->pool, offset);
}

static bool goes_through_tile(const Builder *b, WalkKind kind, int node, const Index *offset) {
    if (!b->tiling || b->tiling->tile_loop < 0) return false;
    FOR_EACH (walk, b->nest->walks) {
        if (walk->kind != kind || walk->node != node || !walk_is_transposed(b->nest, b->tiling, walk)) continue;
        const Index *same = index_constant(b->pool, walk->offset);
        for (int l = 0; l < b->nest->loop_count; l++)
            same = index_add(b->pool, same, index_variable(b->pool, l, b->nest->sizes[l]), walk->strides[l]);
        if (same == offset) return true;
    }
    return false;
}

/* Such a load is left to the one thread that takes its column, even if there is only one column. */
static bool is_overwritten(const Builder *b, int node) {
    if (!b->tiling) return false;
    FOR_EACH (walk, b->nest->walks)
        if (walk->kind == WALK_WRITE && b->plan->values[walk->node].buffer == b->plan->values[node].buffer) return true;
    return false;
}

static int load(Builder *b, int node, const Point *at, int guard) {
    Expr expr = expr_of(EXPR_LOAD, plan_node(b->plan, node)->dtype, guard, NO_EXPR, NO_EXPR);
    expr.node = node;
    expr.index = offset_of(b, node, at);
    if (is_overwritten(b, node)) expr.variables = 1u << VAR_COLUMN;
    expr.transposed = guard == NO_EXPR && goes_through_tile(b, WALK_READ, node, expr.index);
    return add(b, expr);
}

static int operand_at(Builder *b, int node, const Shape *shape, const Point *at, int guard) {
    const Shape *own = &plan_node(b->plan, node)->shape;
    Point broadcast;
    for (int d = 0; d < own->rank; d++)
        broadcast.dims[d] = own->dims[d] == 1 ? index_constant(b->pool, 0) : at->dims[d + shape->rank - own->rank];
    return value_at(b, node, &broadcast, guard);
}

/* Runs of dims with equal products are reshaped one by one, so that the other dims keep their indices. */
static void reshape_point(Builder *b, const Shape *from, const Point *at, const Shape *to, Point *result) {
    for (int i = 0, j = 0; j < to->rank;) {
        int first_i = i, first_j = j;
        int64_t have = 1, want = to->dims[j++];
        while (have != want) {
            if (have < want)
                have *= from->dims[i++];
            else
                want *= to->dims[j++];
        }
        const Index *flat = flatten(b, at->dims + first_i, from->dims + first_i, i - first_i);
        unflatten(b, flat, to->dims + first_j, j - first_j, result->dims + first_j);
    }
}

static int view_at(Builder *b, const Node *node, const Point *at, int guard) {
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
static int overlay(Builder *b, int part, Point at, int dim, const Index *index, int guard, int otherwise) {
    const Node *node = plan_node(b->plan, part);
    if (otherwise != NO_EXPR && (index->high < 0 || index->low >= node->shape.dims[dim])) return otherwise;
    int inside = within(b, index, node->shape.dims[dim]);
    at.dims[dim] = index;
    int value = value_at(b, part, &at, both(b, guard, inside));
    return otherwise == NO_EXPR ? value : choose(b, node->dtype, inside, value, otherwise);
}

static int concat_at(Builder *b, const Node *node, const Point *at, int guard) {
    int dim = node->attrs->dim, value = NO_EXPR;
    int64_t start = 0;
    for (int a = 0; a < node->arg_count; start += graph_arg(b->plan->graph, node, a++)->shape.dims[dim])
        value = overlay(b, node->args[a], *at, dim, index_affine(b->pool, at->dims[dim], 1, -start), guard, value);
    return value;
}

static const Index *window_start(Builder *b, int start, int64_t whole, int64_t part) {
    Point origin;
    for (int d = 0; d < MAX_DIMS; d++) origin.dims[d] = index_constant(b->pool, 0);
    return bounded(b, value_at(b, start, &origin, NO_EXPR), whole - part + 1);
}

static const Index *microbatch(Builder *b) {
    return index_variable(b->pool, VAR_MICROBATCH, b->plan->graph->pipeline.microbatches);
}

/* For take and index_add, gather and scatter: the point of x that a point of the picked elements stands for. Returns
 * whether the index is in range. */
static int picked_point(Builder *b, const Node *node, const Point *at, int guard, Point *in_x, int *picked) {
    const Shape *x = &graph_arg(b->plan->graph, node, 0)->shape, *indices = &graph_arg(b->plan->graph, node, 1)->shape;
    int dim = node->attrs->dim;
    if (node->op == OP_GATHER || node->op == OP_SCATTER) {
        *picked = operand_at(b, node->args[1], indices, at, guard);
        for (int d = 0; d < x->rank; d++) in_x->dims[d] = x->dims[d] == 1 ? index_constant(b->pool, 0) : at->dims[d];
    } else {
        Point in_indices;
        for (int d = 0; d < indices->rank; d++) in_indices.dims[d] = at->dims[dim + d];
        *picked = value_at(b, node->args[1], &in_indices, guard);
        for (int d = 0; d < x->rank; d++)
            if (d != dim) in_x->dims[d] = at->dims[d < dim ? d : d + indices->rank - 1];
    }
    in_x->dims[dim] = bounded(b, *picked, x->dims[dim]);
    return is_index_of(b, *picked, x->dims[dim]);
}

static int indexed_at(Builder *b, const Node *node, const Point *at, int guard) {
    const Graph *graph = b->plan->graph;
    int dim = node->attrs->dim;
    int64_t whole = graph_arg(graph, node, 0)->shape.dims[dim];
    Point above = *at;
    if (node->op == OP_CONCAT) return concat_at(b, node, at, guard);
    if (node->op == OP_PAD) {
        const Index *index = index_affine(b->pool, at->dims[dim], 1, -node->attrs->start);
        return overlay(b, node->args[0], *at, dim, index, guard, constant(b, node->dtype, node->attrs->value));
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
    int value = value_at(b, node->args[0], &above, both(b, guard, inside));
    if (b->body->exprs.items[value].kind == EXPR_LOAD && b->plan->values[node->args[0]].buffer) return value;
    return choose(b, node->dtype, inside, value, constant(b, node->dtype, (Scalar){0}));
}

static int source_at(Builder *b, const Node *node, const Point *at) {
    if (node->op == OP_CONSTANT) return constant(b, node->dtype, node->attrs->value);
    if (node->op == OP_IOTA)
        return round_to(b, node->dtype, with_index(b, EXPR_INDEX, node->dtype, at->dims[node->attrs->dim]));
    const Mesh *mesh = &b->plan->graph->mesh;
    const AxisList *axes = &node->attrs->group.axes;
    const Index *rank = index_variable(b->pool, VAR_RANK, mesh_ranks(mesh)), *position = index_constant(b->pool, 0);
    for (int i = 0; i < axes->count; i++) {
        int size = mesh->axes[axes->axes[i]].size;
        const Index *along = index_divide(b->pool, rank, mesh_stride(mesh, axes->axes[i]));
        position = index_add(b->pool, index_modulo(b->pool, along, size), position, size);
    }
    return with_index(b, EXPR_INDEX, node->dtype, position);
}

static int elementwise_at(Builder *b, int index, const Point *at, int guard) {
    const Node *node = plan_node(b->plan, index);
    int args[3] = {NO_EXPR, NO_EXPR, NO_EXPR};
    for (int a = 0; a < node->arg_count; a++) args[a] = operand_at(b, node->args[a], &node->shape, at, guard);
    if (node->op != OP_CAST) return operate(b, node->op, node->dtype, args[0], args[1], args[2]);
    int converted = convert(b, node->dtype, args[0]);
    return node->attrs->soft ? converted : round_to(b, node->dtype, converted);
}

/* The operands of a reduction at one point of its domain. */
static Reduction addend_at(Builder *b, int index, const Point *at, int guard) {
    const Node *node = plan_node(b->plan, index);
    const Shape *domain = &graph_arg(b->plan->graph, node, 0)->shape;
    Reduction reduction = {index, value_at(b, node->args[0], at, guard), NO_EXPR, NO_EXPR, SPAN_FULL, SPAN_FULL};
    if (node->arg_count > 1) reduction.mask = operand_at(b, node->args[1], domain, at, guard);
    if (node->op == OP_ARGMAX && domain->rank)
        reduction.position = with_index(b, EXPR_INDEX, DT_I64, at->dims[__builtin_ctz(node->attrs->dims)]);
    return reduction;
}

static int unrolled_at(Builder *b, int index, const Point *at, int guard) {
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
        Expr fold = expr_of(EXPR_FOLD, node->dtype, accumulator, addend.value, addend.mask);
        fold.args[3] = addend.position;
        fold.node = index;
        accumulator = add(b, fold);
    }
    return accumulator;
}

static int peer_sum_at(Builder *b, const Node *node, const Point *at) {
    Expr expr = expr_of(EXPR_LOAD, node->dtype, NO_EXPR, NO_EXPR, NO_EXPR);
    expr.node = b->plan->values[node->args[0]].held_by;
    expr.index = offset_of(b, node->args[0], at);
    expr.constant.i = node->attrs->group.size;
    expr.variables = b->tiling ? 1u << VAR_COLUMN : 0; /* one thread fetches it, not a whole row's */
    return add(b, expr);
}

static int result_of(Builder *b, int node, int accumulator) {
    const Node *result = plan_node(b->plan, node);
    return with_constant(b, EXPR_RESULT, result->dtype, accumulator, (Scalar){.i = result->op == OP_RESULT});
}

/* A value that is also stored or compared is the same wherever it is used. */
static int settle(Builder *b, int node, int value) {
    const Value *facts = &b->plan->values[node];
    Dtype dtype = plan_node(b->plan, node)->dtype;
    bool is_literal = plan_node(b->plan, node)->op == OP_CONSTANT;
    return dtype_is_half(dtype) && !is_literal && (facts->buffer || facts->rounded) ? round_to(b, dtype, value) : value;
}

static int compute(Builder *b, int index, const Point *at, int guard) {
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
    if (node->op == OP_MICROBATCH_INDEX) return with_index(b, EXPR_INDEX, node->dtype, microbatch(b));
    int dim = node->attrs->dim; /* OP_MICROBATCH */
    above.dims[dim] = index_add(b->pool, at->dims[dim], microbatch(b), node->shape.dims[dim]);
    return value_at(b, node->args[0], &above, guard);
}

static int value_at(Builder *b, int node, const Point *at, int guard) {
    int key[MAX_DIMS + 2] = {node, guard}, length = 2;
    for (int d = 0; d < plan_node(b->plan, node)->shape.rank; d++) key[length++] = at->dims[d]->id;
    int value = map_get(&b->evaluated, key, (size_t)length * sizeof *key);
    if (value != MAP_ABSENT) return value;
    FOR_EACH (defined, b->defined)
        if (defined->node == node) return defined->expr; /* fusion has checked that this is the same element */

    int user = b->origin;
    b->origin = node;
    if (b->plan->values[node].made == MADE_INLINE)
        value = settle(b, node, compute(b, node, at, guard));
    else
        value = load(b, node, at, guard);
    b->origin = user;
    return *map_slot(&b->evaluated, key, (size_t)length * sizeof *key) = value;
}

static Span span_of_walk(const Builder *b, WalkKind kind, int node) {
    return b->tiling ? span_of(b->tiling, nest_find(b->nest, kind, node)->loops) : SPAN_FULL;
}

static void store(Builder *b, int node, const Point *at, int value, int guard) {
    if (b->tiling && !b->plan->values[node].buffer) return;
    const Index *offset = offset_of(b, node, at);
    Span span = span_of_walk(b, is_whole_reduction(b->plan, b->member) ? WALK_WRITE : WALK_DOMAIN, node);
    bool transposed = span == SPAN_FULL && guard == NO_EXPR && goes_through_tile(b, WALK_WRITE, node, offset);
    vec_push(b->arena, &b->body->stores,
             (Store){node, b->member, value, guard, in_tiling(b, offset), span, transposed});
}

static void define(Builder *b, int node, const Point *at, int value) {
    b->origin = node;
    value = settle(b, node, value);
    store(b, node, at, value, NO_EXPR);
    if (b->tiling && span_of_walk(b, WALK_WRITE, node) == SPAN_FULL) vec_push(b->arena, &b->body->member_values, value);
    vec_push(b->arena, &b->defined, (Defined){node, value});
}

static void add_reduction(Builder *b, int index, const Point *at) {
    const Node *node = plan_node(b->plan, index);
    Point kept;
    for (int d = 0, rank = 0; d < member_domain(b->plan, index)->rank; d++) {
        bool reduced = node->attrs->dims >> d & 1;
        if (!reduced || node->attrs->keepdim) kept.dims[rank++] = reduced ? index_constant(b->pool, 0) : at->dims[d];
    }
    offset_of(b, index, &kept); /* first, so that its cuts come before those that the reads ask for */
    Reduction reduction = addend_at(b, index, at, NO_EXPR);
    reduction.domain = span_of_walk(b, WALK_DOMAIN, index);
    reduction.span = span_of_walk(b, WALK_WRITE, index);

    Expr total = expr_of(EXPR_TOTAL, node->dtype, NO_EXPR, NO_EXPR, NO_EXPR);
    total.constant.i = b->body->reductions.count;
    total.variables = reduction.span == SPAN_ROW ? 1u << VAR_ROW : reduction.span == SPAN_COLUMN ? 1u << VAR_COLUMN : 0;
    total.pass = reduction_pass(b->body, &reduction) + 1;
    vec_push(b->arena, &b->body->reductions, reduction);
    int accumulator = add(b, total), second = second_result(b->plan, index);
    define(b, index, &kept, result_of(b, index, accumulator));
    if (second != NO_NODE) define(b, second, &kept, result_of(b, second, accumulator));
}

static void add_update(Builder *b, int index, const Point *at) {
    const Node *node = plan_node(b->plan, index);
    const Shape *domain = member_domain(b->plan, index);
    int dim = node->attrs->dim, guard = NO_EXPR, value, picked;
    Point target = *at;
    if (node->op == OP_COLLECT) {
        target.dims[dim] = index_add(b->pool, at->dims[dim], microbatch(b), domain->dims[dim]);
        value = value_at(b, node->args[0], at, NO_EXPR);
    } else if (node->op == OP_DYNAMIC_UPDATE) {
        const Index *start = window_start(b, node->args[2], node->shape.dims[dim], domain->dims[dim]);
        target.dims[dim] = index_add(b->pool, at->dims[dim], start, 1);
        value = value_at(b, node->args[1], at, NO_EXPR);
    } else {
        guard = picked_point(b, node, at, NO_EXPR, &target, &picked);
        value = operand_at(b, node->args[2], domain, at, NO_EXPR);
        if (node->op == OP_INDEX_ADD) {
            b->body->owner = picked;
            value = operate(b, OP_ADD, node->dtype, load(b, index, &target, guard), value, NO_EXPR);
        }
    }
    store(b, index, &target, value, guard);
}

static int accumulate_at(Builder *b, int index, const Point *at) {
    const Node *node = plan_node(b->plan, index);
    int addend = convert(b, node->dtype, value_at(b, node->args[0], at, NO_EXPR));
    int later = with_index(b, EXPR_INSIDE, DT_BOOL, index_affine(b->pool, microbatch(b), 1, -1));
    Op op = op_of_reduce(node->attrs->reduce);
    return choose(b, node->dtype, later, operate(b, op, node->dtype, load(b, index, at, later), addend, NO_EXPR),
                  addend);
}

const Shape *member_domain(const Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    if (is_whole_reduction(plan, index) || node->op == OP_COLLECT) return &graph_arg(plan->graph, node, 0)->shape;
    if (!plan->values[index].updates) return &node->shape;
    return &graph_arg(plan->graph, node, node->op == OP_INDEX_ADD ? 2 : 1)->shape;
}

static void add_member(Builder *b, const Walk *walk) {
    int node = b->member = b->origin = walk->node;
    const Shape *domain = member_domain(b->plan, node);
    const Index *flat = index_constant(b->pool, 0);
    for (int l = 0; l < b->nest->loop_count; l++)
        flat = index_add(b->pool, flat, index_variable(b->pool, l, b->nest->sizes[l]), walk->strides[l]);
    Point at;
    unflatten(b, flat, domain->dims, domain->rank, at.dims);
    Op op = plan_node(b->plan, node)->op;
    if (is_whole_reduction(b->plan, node)) {
        add_reduction(b, node, &at);
    } else if (b->plan->values[node].updates || op == OP_COLLECT) {
        add_update(b, node, &at);
    } else {
        offset_of(b, node, &at); /* as in add_reduction */
        define(b, node, &at, op == OP_ACCUMULATE ? accumulate_at(b, node, &at) : compute(b, node, &at, NO_EXPR));
    }
}

static Builder begin(Arena *arena, Arena *scratch, const Plan *plan, const Nest *nest, const Tiling *tiling) {
    Body *body = arena_new(arena, Body);
    *body = (Body){.pool = index_pool(arena, scratch), .owner = NO_EXPR};
    return (Builder){scratch,
                     plan,
                     nest,
                     tiling,
                     body,
                     &body->pool,
                     .expr_ids = {.arena = scratch},
                     .evaluated = {.arena = scratch}};
}

#define KEEP(arena, vec)                                                                                               \
    ((vec).items = arena_copy(arena, (vec).items, (size_t)((vec).capacity = (vec).count) * sizeof *(vec).items))

Body *build_body(Arena *arena, Plan *plan, const Nest *nest, const Tiling *tiling) {
    Builder b = begin(arena, &plan->scratch, plan, nest, tiling);
    FOR_EACH (walk, nest->walks)
        if (walk->kind == WALK_DOMAIN) add_member(&b, walk);
    if (arena == &plan->scratch) return b.body;
    KEEP(arena, b.body->exprs);
    KEEP(arena, b.body->stores);
    KEEP(arena, b.body->reductions);
    KEEP(arena, b.body->member_values);
    arena_reset(&plan->scratch);
    return b.body;
}

static Point loop_point(Builder *b, int node, int loops) {
    const Shape *shape = &plan_node(b->plan, node)->shape;
    Point at;
    for (int d = 0; d < shape->rank; d++) at.dims[d] = index_variable(b->pool, d, d < loops ? shape->dims[d] : 1);
    return at;
}

Body *build_element_body(Arena *arena, const Plan *plan, int node) {
    Builder b = begin(arena, arena, plan, NULL, NULL);
    Point at = loop_point(&b, node, MAX_DIMS);
    b.body->owner = value_at(&b, node, &at, NO_EXPR);
    return b.body;
}

Body *build_address_body(Arena *arena, const Plan *plan, int node) {
    Builder b = begin(arena, arena, plan, NULL, NULL);
    Point at = loop_point(&b, node, 3);
    vec_push(arena, &b.body->stores, (Store){.node = node, .offset = offset_of(&b, node, &at)});
    return b.body;
}
