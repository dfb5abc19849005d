/* The statements of a nest, each evaluated at the point that the loops give it: what they store and reduce. */
#include "codegen/fuse/body_builder.h"

static Op op_of_reduce(ReduceOp reduce) {
    return reduce == REDUCE_MAX ? OP_MAXIMUM : reduce == REDUCE_MIN ? OP_MINIMUM : OP_ADD;
}

static Span span_of_walk(const BodyBuilder *b, WalkKind kind, int node) {
    return b->tiling ? span_of(b->tiling, nest_find(b->nest, kind, node)->loops) : SPAN_FULL;
}

/* A segment's or a stripe's value is computed at each of its elements, and the first of them speaks for it. */
static int is_first_of(BodyBuilder *b, Span span) {
    if (span != SPAN_SEGMENT && span != SPAN_STRIPE) return NO_EXPR;
    const LoopGroup *columns = &b->tiling->columns;
    const Index *place = index_constant(b->pool, 0);
    for (int i = 0; i < columns->count; i++)
        if ((b->tiling->segment_loops >> columns->loops[i] & 1) == (span == SPAN_SEGMENT))
            place = index_add(b->pool, index_variable(b->pool, columns->loops[i], columns->sizes[i]), place,
                              columns->sizes[i]);
    return make_within(b, place, 1);
}

static void store(BodyBuilder *b, int node, const Point *at, int value, int guard) {
    if (b->tiling && !b->plan->values[node].buffer) return;
    const Index *offset = offset_of(b, node, at);
    Span span = span_of_walk(b, is_whole_reduction(b->plan, b->statement) ? WALK_WRITE : WALK_DOMAIN, node);
    bool transposed = span == SPAN_FULL && guard == NO_EXPR && goes_through_tile(b, WALK_WRITE, node, offset);
    guard = make_and(b, guard, is_first_of(b, span));
    vec_push(b->arena, &b->body->stores,
             (Store){node, b->statement, value, guard, in_tiling(b, offset), span, transposed});
}

static void define(BodyBuilder *b, int node, const Point *at, int value) {
    b->origin = node;
    value = settled_value(b, node, value);
    store(b, node, at, value, NO_EXPR);
    if (b->tiling && span_of_walk(b, WALK_WRITE, node) == SPAN_FULL)
        vec_push(b->arena, &b->body->statement_values, value);
    vec_push(b->arena, &b->defined, (Defined){node, value});
}

int add_total(BodyBuilder *b, Reduction reduction) {
    Expr total = blank_expr(EXPR_TOTAL, plan_node(b->plan, reduction.node)->dtype, NO_EXPR, NO_EXPR, NO_EXPR);
    total.constant.i = b->body->reductions.count;
    if (reduction.span == SPAN_ROW || reduction.span == SPAN_STRIPE) total.variables |= 1u << VAR_ROW;
    if (reduction.span == SPAN_COLUMN || reduction.span == SPAN_STRIPE) total.variables |= 1u << VAR_COLUMN;
    total.pass = reduction_pass(b->body, &reduction) + 1 + reduction.two_passes;
    reduction.total = make_expr(b, total);
    vec_push(b->arena, &b->body->reductions, reduction);
    return reduction.total;
}

/* Neighbouring threads have all of a segment at once, so its total is no more than an expression. */
static int segment_total(BodyBuilder *b, Reduction reduction) {
    Expr total = blank_expr(EXPR_SEGMENT, plan_node(b->plan, reduction.node)->dtype, reduction.value, reduction.mask,
                            reduction.position);
    total.node = reduction.node;
    total.variables = 1u << VAR_COLUMN | 1u << VAR_SEGMENT;
    return make_expr(b, total);
}

/* A sum of where(c, x, 0) is one of x under the mask c, which costs nothing where c is known to be false. */
static void mask_zeros(BodyBuilder *b, Reduction *sum) {
    const Expr value = b->body->exprs.items[sum->value];
    if (value.kind != EXPR_OP || value.op != OP_WHERE) return;
    const Expr *otherwise = &b->body->exprs.items[value.args[2]];
    if (otherwise->kind != EXPR_CONSTANT || otherwise->constant.i) return;
    sum->value = value.args[1];
    sum->mask = make_and(b, sum->mask, value.args[0]);
}

static void add_reduction(BodyBuilder *b, int index, const Point *at) {
    const Node *node = plan_node(b->plan, index);
    Point kept;
    for (int d = 0, rank = 0; d < statement_domain(b->plan, index)->rank; d++) {
        bool reduced = node->attrs->dims >> d & 1;
        if (!reduced || node->attrs->keepdim) kept.dims[rank++] = reduced ? index_constant(b->pool, 0) : at->dims[d];
    }
    offset_of(b, index, &kept); /* first, so that its cuts come before those that the reads ask for */
    Reduction reduction = addend_at(b, index, at, NO_EXPR);
    reduction.domain = span_of_walk(b, WALK_DOMAIN, index);
    reduction.span = span_of_walk(b, WALK_WRITE, index);
    reduction.mask = make_and(b, reduction.mask, is_first_of(b, reduction.domain));
    if (is_along_rows(reduction.domain)) reduction.domain = SPAN_FULL;
    if (node->op == OP_SUM) mask_zeros(b, &reduction);
    reduction.two_passes = reduction.span == SPAN_ROW && has_centre(node) && b->tiling->two_passes;
    int accumulator = (reduction.span == SPAN_SEGMENT ? segment_total : add_total)(b, reduction);
    int second = second_result(b->plan, index);
    define(b, index, &kept, result_of(b, index, accumulator));
    if (second != NO_NODE) define(b, second, &kept, result_of(b, second, accumulator));
}

void add_update(BodyBuilder *b, int index, const Point *at) {
    const Node *node = plan_node(b->plan, index);
    const Shape *domain = statement_domain(b->plan, index);
    int dim = node->attrs->dim, guard = NO_EXPR, value, picked;
    Point target = *at;
    if (node->op == OP_COLLECT) {
        target.dims[dim] = index_add(b->pool, at->dims[dim], microbatch_index(b), domain->dims[dim]);
        value = value_at(b, node->args[0], at, NO_EXPR);
    } else if (node->op == OP_DYNAMIC_UPDATE) {
        const Index *start = window_start(b, node->args[2], node->shape.dims[dim], domain->dims[dim]);
        target.dims[dim] = index_add(b->pool, at->dims[dim], start, 1);
        value = value_at(b, node->args[1], at, NO_EXPR);
    } else {
        guard = picked_point(b, node, at, NO_EXPR, &target, &picked);
        value = operand_at(b, node->args[2], domain, at, NO_EXPR);
        if (node->op == OP_INDEX_ADD) b->body->owner = picked;
        if (adds_by_index(node))
            value = make_op(b, OP_ADD, node->dtype, make_load(b, index, &target, guard), value, NO_EXPR);
    }
    store(b, index, &target, value, guard);
}

static int accumulate_at(BodyBuilder *b, int index, const Point *at) {
    const Node *node = plan_node(b->plan, index);
    int addend = make_converted(b, node->dtype, value_at(b, node->args[0], at, NO_EXPR));
    int later = make_with_index(b, EXPR_INSIDE, DT_BOOL, index_affine(b->pool, microbatch_index(b), 1, -1));
    Op op = op_of_reduce(node->attrs->reduce);
    return make_choice(b, node->dtype, later,
                       make_op(b, op, node->dtype, make_load(b, index, at, later), addend, NO_EXPR), addend);
}

const Shape *statement_domain(const Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    if (is_whole_reduction(plan, index) || node->op == OP_COLLECT) return &graph_arg(plan->graph, node, 0)->shape;
    if (!plan->values[index].updates) return &node->shape;
    return &graph_arg(plan->graph, node, node->op == OP_INDEX_ADD ? 2 : 1)->shape;
}

static void add_statement(BodyBuilder *b, const Walk *walk) {
    int node = b->statement = b->origin = walk->node;
    const Shape *domain = statement_domain(b->plan, node);
    const Index *flat = index_constant(b->pool, 0);
    for (int l = 0; l < b->nest->loop_count; l++)
        flat = index_add(b->pool, flat, index_variable(b->pool, l, b->nest->sizes[l]), walk->strides[l]);
    Point at;
    unflatten_point(b, flat, domain->dims, domain->rank, at.dims);
    Op op = plan_node(b->plan, node)->op;
    if (is_whole_reduction(b->plan, node)) {
        add_reduction(b, node, &at);
    } else if (b->plan->values[node].updates || op == OP_COLLECT) {
        add_update(b, node, &at);
    } else {
        offset_of(b, node, &at); /* as in add_reduction */
        define(b, node, &at, op == OP_ACCUMULATE ? accumulate_at(b, node, &at) : compute_at(b, node, &at, NO_EXPR));
    }
}

BodyBuilder new_body_builder(Arena *arena, Arena *scratch, const Plan *plan, const Nest *nest, const Tiling *tiling) {
    Body *body = arena_new(arena, Body);
    *body = (Body){.pool = index_pool(arena, scratch), .owner = NO_EXPR};
    return (BodyBuilder){scratch,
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
    BodyBuilder b = new_body_builder(arena, &plan->scratch, plan, nest, tiling);
    FOR_EACH (walk, nest->walks)
        if (walk->kind == WALK_DOMAIN) add_statement(&b, walk);
    if (arena == &plan->scratch) return b.body;
    KEEP(arena, b.body->exprs);
    KEEP(arena, b.body->stores);
    KEEP(arena, b.body->reductions);
    KEEP(arena, b.body->statement_values);
    arena_reset(&plan->scratch);
    return b.body;
}
