/* Makes the expressions and addresses of a body. Equal ones are made once. */
#include "codegen/fuse/body_builder.h"

#include <stddef.h>

Expr blank_expr(ExprKind kind, Dtype dtype, int first, int second, int third) {
    Expr expr;
    memset(&expr, 0, sizeof expr); /* its bytes are a key */
    expr.kind = kind;
    expr.dtype = dtype;
    memcpy(expr.args, (int[]){first, second, third, NO_EXPR}, sizeof expr.args);
    return expr;
}

const Index *in_tiling(BodyBuilder *b, const Index *index) {
    if (!b->tiling) return index;
    return index_regroup(b->pool, index, (LoopGroup[]){b->tiling->rows, b->tiling->columns}, 2);
}

static int index_pass(const Body *body, const Index *index) {
    int pass = 0;
    FOR_EACH_OF (term, index->terms, index->count) {
        if (term->atom->of) pass = (int)max64(pass, index_pass(body, term->atom->of));
        if (term->atom->kind == ATOM_VALUE) pass = (int)max64(pass, body->exprs.items[term->atom->which].pass);
    }
    return pass;
}

int make_expr(BodyBuilder *b, Expr expr) {
    if (expr.index) expr.index = in_tiling(b, expr.index);
    int *id = map_slot(&b->expr_ids, &expr, offsetof(Expr, origin));
    if (*id != MAP_ABSENT) return *id;
    expr.origin = b->origin;
    expr.statement = b->statement;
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

static Dtype expr_dtype(const BodyBuilder *b, int expr) { return b->body->exprs.items[expr].dtype; }

int make_with_constant(BodyBuilder *b, ExprKind kind, Dtype dtype, int arg, Scalar constant) {
    Expr expr = blank_expr(kind, dtype, arg, NO_EXPR, NO_EXPR);
    expr.constant = constant;
    return make_expr(b, expr);
}

int make_constant(BodyBuilder *b, Dtype dtype, Scalar value) {
    return make_with_constant(b, EXPR_CONSTANT, dtype, NO_EXPR, value);
}

int make_with_index(BodyBuilder *b, ExprKind kind, Dtype dtype, const Index *index) {
    Expr expr = blank_expr(kind, dtype, NO_EXPR, NO_EXPR, NO_EXPR);
    expr.index = index;
    return make_expr(b, expr);
}

int make_op(BodyBuilder *b, Op op, Dtype dtype, int first, int second, int third) {
    Expr expr = blank_expr(EXPR_OP, dtype, first, second, third);
    expr.op = op;
    return make_expr(b, expr);
}

int make_rounded(BodyBuilder *b, Dtype dtype, int x) {
    const Expr *expr = &b->body->exprs.items[x];
    while (dtype_is_half(dtype) && expr->kind == EXPR_OP && (expr->op == OP_ABS || expr->op == OP_NEG))
        expr = &b->body->exprs.items[expr->args[0]];
    Dtype from = expr->kind == EXPR_CONVERT ? expr_dtype(b, expr->args[0]) : expr->dtype;
    bool is_stored = expr->kind == EXPR_LOAD || expr->kind == EXPR_ROUND;
    bool is_narrower =
        dtype_is_half(dtype) && (expr->kind == EXPR_CONVERT ? dtype_is_int8(from) : is_stored && dtype_is_fp8(from));
    bool may_saturate = dtype == DT_F8E5M2 && expr->kind == EXPR_LOAD; /* an infinity */
    bool exact = (expr->dtype == dtype && is_stored && !may_saturate) || is_narrower;
    if (exact || !(dtype_is_half(dtype) || dtype_is_fp8(dtype))) return x;
    return make_expr(b, blank_expr(EXPR_ROUND, dtype, x, NO_EXPR, NO_EXPR));
}

int make_converted(BodyBuilder *b, Dtype dtype, int x) {
    Dtype from = expr_dtype(b, x);
    if (from == dtype || (dtype_is_float(from) && dtype_is_float(dtype))) return x;
    return make_expr(b, blank_expr(EXPR_CONVERT, dtype, x, NO_EXPR, NO_EXPR));
}

int make_and(BodyBuilder *b, int first, int second) {
    if (first == NO_EXPR || second == NO_EXPR) return first == NO_EXPR ? second : first;
    return make_op(b, OP_AND, DT_BOOL, first, second, NO_EXPR);
}

int make_within(BodyBuilder *b, const Index *index, int64_t size) {
    Expr before_end = blank_expr(EXPR_INSIDE, DT_BOOL, NO_EXPR, NO_EXPR, NO_EXPR);
    before_end.index = index_affine(b->pool, index, 1, -size);
    before_end.constant.i = 1;
    int above = index->low >= 0 ? NO_EXPR : make_with_index(b, EXPR_INSIDE, DT_BOOL, index);
    int below = index->high < size ? NO_EXPR : make_expr(b, before_end);
    return make_and(b, above, below);
}

int make_choice(BodyBuilder *b, Dtype dtype, int condition, int then, int otherwise) {
    return condition == NO_EXPR ? then : make_op(b, OP_WHERE, dtype, condition, then, otherwise);
}

const Index *make_bounded(BodyBuilder *b, int x, int64_t size) {
    const Expr *expr = &b->body->exprs.items[x];
    if (expr->kind == EXPR_CONSTANT) return index_constant(b->pool, max64(0, min64(expr->constant.i, size - 1)));
    int bound = make_with_constant(b, EXPR_BOUND, DT_I64, x, (Scalar){.i = size - 1});
    return index_value(b->pool, bound, size, b->body->exprs.items[bound].variables);
}

int make_is_index(BodyBuilder *b, int x, int64_t size) {
    int wide = make_converted(b, DT_I64, x), zero = make_constant(b, DT_I64, (Scalar){.i = 0});
    int end = make_constant(b, DT_I64, (Scalar){.i = size});
    int above = make_op(b, OP_GE, DT_BOOL, wide, zero, NO_EXPR);
    return make_and(b, above, make_op(b, OP_LT, DT_BOOL, wide, end, NO_EXPR));
}

const Index *flatten_point(BodyBuilder *b, const Index *const *at, const int64_t *sizes, int count) {
    const Index *flat = index_constant(b->pool, 0);
    for (int d = 0; d < count; d++) flat = index_add(b->pool, at[d], flat, sizes[d]);
    return count > 1 ? index_rejoin(b->pool, flat) : flat;
}

void unflatten_point(BodyBuilder *b, const Index *flat, const int64_t *sizes, int count, const Index **at) {
    int64_t inner = 1;
    int outermost = 0;
    while (outermost < count && sizes[outermost] == 1) outermost++;
    for (int d = count - 1; d >= 0; inner *= sizes[d--]) {
        at[d] = sizes[d] == 1 ? index_constant(b->pool, 0) : index_divide(b->pool, flat, inner);
        if (d > outermost) at[d] = index_modulo(b->pool, at[d], sizes[d]);
    }
}

static const Index *add_factors(BodyBuilder *b, const Index *sum, const Index *flat, const Factor *factors, int count) {
    int64_t sizes[MAX_FACTORS] = {0};
    const Index *at[MAX_FACTORS];
    for (int f = 0; f < count; f++) sizes[f] = factors[f].size;
    unflatten_point(b, flat, sizes, count, at);
    for (int f = 0; f < count; f++) sum = index_add(b->pool, sum, at[f], factors[f].stride);
    return sum;
}

const Index *offset_in(BodyBuilder *b, const Layout *layout, const Shape *shape, const Point *at) {
    const Index *offset = index_constant(b->pool, layout->offset);
    DimLayout dims;
    if (!layout_by_dim(layout, shape, &dims))
        return add_factors(b, offset, flatten_point(b, at->dims, shape->dims, shape->rank), layout->factors,
                           layout->count);
    for (int d = 0; d < shape->rank; d++)
        offset =
            add_factors(b, offset, at->dims[d], &dims.layout.factors[dims.first[d]], dims.first[d + 1] - dims.first[d]);
    return index_rejoin(b->pool, offset);
}

const Index *offset_of(BodyBuilder *b, int node, const Point *at) {
    return offset_in(b, b->plan->values[node].layout, &plan_node(b->plan, node)->shape, at);
}

bool goes_through_tile(const BodyBuilder *b, WalkKind kind, int node, const Index *offset) {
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
static bool is_overwritten(const BodyBuilder *b, int node) {
    if (!b->tiling) return false;
    FOR_EACH (walk, b->nest->walks)
        if (walk->kind == WALK_WRITE && b->plan->values[walk->node].buffer == b->plan->values[node].buffer) return true;
    return false;
}

int make_load(BodyBuilder *b, int node, const Point *at, int guard) {
    Expr expr = blank_expr(EXPR_LOAD, plan_node(b->plan, node)->dtype, guard, NO_EXPR, NO_EXPR);
    expr.node = node;
    expr.index = offset_of(b, node, at);
    expr.overwritten = is_overwritten(b, node);
    if (expr.overwritten) expr.variables = 1u << VAR_COLUMN;
    expr.transposed = guard == NO_EXPR && goes_through_tile(b, WALK_READ, node, expr.index);
    return make_expr(b, expr);
}
