/* The x of a thin matmul. Every block needs all of it, and computes it again, with any totals over a token's row. That
 * is a norm without a launch of its own. It happens while the first weights are on their way. */
#include "codegen/thin/thin.h"

enum {
    MOST_INSTRUCTIONS = 200, /* for one k of all tokens */
    MOST_STATEMENTS = 6,
    MOST_SEARCHED = 64,
    MOST_READS = 5,
    DEAR_ADDEND = 12,
};

typedef struct {
    const ThinMatmul *thin;
    const Index *token, *k;
    IntVec reductions; /* for each of the body's: its total */
} Prologue;

static bool is_listed(const IntVec *list, int node) {
    FOR_EACH (listed, *list)
        if (*listed == node) return true;
    return false;
}

static int total_of(BodyBuilder *b, int reduction) {
    Prologue *p = b->context;
    for (int i = 0; i < b->body->reductions.count; i++)
        if (b->body->reductions.items[i].node == reduction) return p->reductions.items[i];
    const Shape *domain = statement_domain(b->plan, reduction);
    Point at;
    unflatten_point(b, index_add(b->pool, p->k, p->token, p->thin->products.items->depth), domain->dims, domain->rank,
                    at.dims);
    Reduction addend = addend_at(b, reduction, &at, NO_EXPR);
    addend.span = SPAN_ROW;
    int total = add_total(b, addend);
    vec_push(b->arena, &p->reductions, total);
    return total;
}

static int reduction_behind(const Plan *plan, int node) {
    int reduction = plan_node(plan, node)->op == OP_RESULT ? plan_node(plan, node)->args[0] : node;
    return is_whole_reduction(plan, reduction) ? reduction : NO_NODE;
}

static int compute_again(BodyBuilder *b, int node, const Point *at, int guard) {
    const Prologue *p = b->context;
    if (!is_listed(&p->thin->prologue, node)) return NO_EXPR;
    int reduction = reduction_behind(b->plan, node);
    if (reduction == NO_NODE) return settled_value(b, node, compute_at(b, node, at, guard));
    const Shape *shape = &plan_node(b->plan, node)->shape;
    if (guard != NO_EXPR || flatten_point(b, at->dims, shape->dims, shape->rank) != p->token) return NO_EXPR;
    return settled_value(b, node, result_of(b, node, total_of(b, reduction)));
}

Body *build_x(Arena *arena, const Plan *plan, const ThinMatmul *thin, int *width) {
    const ThinProduct *product = thin->products.items;
    int x = x_of(plan, product);
    BodyBuilder b = new_body_builder(arena, arena, plan, NULL, NULL);
    Prologue p = {thin, .token = index_variable(b.pool, VAR_ROW, product->tokens)};
    p.k = index_variable(b.pool, VAR_COLUMN, product->depth);
    b.intercept = compute_again, b.context = &p;
    Point at = operand_point(&b, product, !product->weight, p.token, p.k);
    int value = value_at(&b, x, &at, NO_EXPR), widest = dtype_bytes(plan_node(plan, x)->dtype);
    vec_push(arena, &b.body->stores, (Store){x, x, value, NO_EXPR, index_constant(b.pool, 0), .span = SPAN_FULL});
    FOR_EACH (expr, b.body->exprs)
        if (expr->kind == EXPR_LOAD && expr->variables >> VAR_COLUMN & 1)
            widest = (int)max64(widest, dtype_bytes(expr->dtype));
    *width = (int)gcd64(16 / widest, product->depth);
    study_body(arena, plan, b.body, NULL, *width, false);
    return b.body;
}

/* The value above x's use, and above the cast with which an fp8 operand is widened. */
static int source_of(const Plan *plan, const ThinProduct *p) {
    int x = plan_node(plan, x_of(plan, p))->args[0];
    const Node *node = plan_node(plan, x);
    return node->op == OP_CAST && dtype_is_fp8(graph_arg(plan->graph, node, 0)->dtype) ? node->args[0] : x;
}

bool have_one_x(const Plan *plan, const ThinProduct *a, const ThinProduct *b) {
    if (source_of(plan, a) != source_of(plan, b) || a->depth != b->depth ||
        plan_node(plan, x_of(plan, a))->dtype != plan_node(plan, x_of(plan, b))->dtype)
        return false;
    Arena arena = {0};
    BodyBuilder builder = new_body_builder(&arena, &arena, plan, NULL, NULL);
    const Index *token = index_variable(builder.pool, VAR_ROW, a->tokens);
    const Index *k = index_variable(builder.pool, VAR_COLUMN, a->depth);
    Point of_a = operand_point(&builder, a, !a->weight, token, k),
          of_b = operand_point(&builder, b, !b->weight, token, k);
    bool same = true;
    for (int d = 0; d < plan_node(plan, x_of(plan, a))->shape.rank; d++) same &= of_a.dims[d] == of_b.dims[d];
    arena_free(&arena);
    return same;
}

/* Over the last dims, which make up k. */
static bool is_total_of_each_token(const Plan *plan, const ThinProduct *p, int reduction) {
    const Node *node = plan_node(plan, reduction);
    const Shape *domain = statement_domain(plan, reduction);
    int64_t reduced = 1;
    for (int d = domain->rank - 1; d >= 0 && (node->attrs->dims >> d & 1 || domain->dims[d] == 1); d--)
        reduced *= domain->dims[d];
    return reduced == p->depth && shape_elements(domain) == p->tokens * p->depth &&
           shape_elements(&node->shape) == p->tokens;
}

/* Whether a value is such a total or depends on one. Lists the statements among those that do. It looks back
 * over only a few, or a long residual stream would use up the budget. */
static bool follows_a_total(Plan *plan, ThinMatmul *thin, int index, int statements, int *budget) {
    const Node *node = plan_node(plan, index), *product = plan_node(plan, thin->products.items->node);
    const Value *value = &plan->values[index];
    if (is_listed(&thin->prologue, index)) return true;
    statements -= value->made == MADE_IN_KERNEL;
    if (--*budget < 0 || statements < 0 || (value->made != MADE_INLINE && value->made != MADE_IN_KERNEL) ||
        value->buffer || value->over_peers || node->stage != product->stage || node->section != product->section)
        return false;
    int reduction = reduction_behind(plan, index);
    if (reduction != NO_NODE && !is_total_of_each_token(plan, thin->products.items, reduction)) return false;
    bool follows = reduction != NO_NODE;
    for (int a = 0; a < node->arg_count; a++) follows |= follows_a_total(plan, thin, node->args[a], statements, budget);
    if (follows && value->made == MADE_IN_KERNEL) vec_push(plan->arena, &thin->prologue, index);
    return follows;
}

/* Work on an earlier thin matmul's results is better done there, once. */
static bool is_worth_repeating(Plan *plan, const ThinMatmul *thin) {
    int width, instructions = 0;
    const Body *body = build_x(&plan->scratch, plan, thin, &width);
    bool computes = false, follows_product = false;
    IntVec reads = {0};
    for (int i = 0; i < body->exprs.count; i++) {
        const Expr *expr = &body->exprs.items[i];
        if (!body->needed_in[i]) continue;
        if (body->varies[i])
            instructions +=
                __builtin_popcount(body->needed_in[i]) * (expr->kind == EXPR_OP ? op_table[expr->op].cost : 1);
        computes |= expr->kind == EXPR_OP;
        if (expr->kind != EXPR_LOAD || is_listed(&reads, expr->node)) continue;
        vec_push(&plan->scratch, &reads, expr->node);
        follows_product |= plan->values[expr->node].step && plan->values[expr->node].step->thin;
    }
    FOR_EACH (reduction, body->reductions)
        instructions += accumulator_words(plan, reduction->node) > 1 ? DEAR_ADDEND : 1;
    bool is_better_before = computes && follows_product && !body->reductions.count;
    arena_reset(&plan->scratch);
    return !is_better_before && reads.count <= MOST_READS &&
           instructions * thin->products.items->tokens <= MOST_INSTRUCTIONS;
}

void choose_prologue(Plan *plan, ThinMatmul *thin) {
    int budget = MOST_SEARCHED;
    follows_a_total(plan, thin, x_of(plan, thin->products.items), MOST_STATEMENTS, &budget);
    if (is_worth_repeating(plan, thin)) return;
    thin->prologue.count = 0;
    Value *source = &plan->values[view_root(plan->graph, source_of(plan, thin->products.items))];
    if (source->made == MADE_INLINE) source->made = MADE_IN_KERNEL;
}
