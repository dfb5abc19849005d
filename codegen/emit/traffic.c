/* A byte counts once in a launch, unless more than half of L2 goes by before it is read again. */
#include "codegen/emit/traffic.h"

#include "codegen/fuse/body.h"

static int64_t resident_blocks(const Target *target, const Tiling *t) {
    int64_t on_an_sm =
        min64(target->threads_per_sm / tiling_threads(t), target->shared_bytes_per_sm / max64(1, t->shared_bytes));
    return min64(tiling_blocks(t), target->sms * max64(1, on_an_sm));
}

/* How often a tensor is fetched, beyond the once that every read takes. */
static int64_t fetches(const Plan *plan, const Nest *nest, int node) {
    const Tiling *t = &nest->tiling;
    int64_t row_bytes = t->traffic / t->rows.size, most = 1, half_l2 = plan->target->l2_bytes / 2;
    bool rows_stay_cached =
        resident_blocks(plan->target, t) * t->rows_at_once * row_bytes / blocks_on_a_row(t) <= half_l2;
    for (int i = 0; i < nest->body->exprs.count; i++) {
        const Expr *expr = &nest->body->exprs.items[i];
        if (expr->kind != EXPR_LOAD || expr->node != node || expr->transposed || !(expr->variables >> VAR_COLUMN & 1))
            continue;
        bool by_row = expr->variables >> VAR_ROW & 1 || t->rows.size == 1;
        if (by_row && !nest->body->held[i] && !rows_stay_cached)
            most = max64(most, __builtin_popcount(nest->body->needed_in[i]));
        int64_t bytes = node_bytes(plan_node(plan, node)), elements = shape_elements(&plan_node(plan, node)->shape);
        if (bytes > half_l2 && expr->args[0] == NO_EXPR) most = max64(most, t->rows.size * t->columns.size / elements);
    }
    return most;
}

static int64_t bytes_read(const Plan *plan, const Nest *nest, int node) {
    int64_t bytes = 0;
    FOR_EACH (walk, nest->walks)
        if (walk->kind == WALK_READ && walk->node == node && walk->in_memory) bytes += walk_bytes(plan, nest, walk);
    int64_t stored = layout_span(plan->values[node].layout) * dtype_bytes(plan_node(plan, node)->dtype);
    return min64(bytes, min64(stored, node_bytes(plan_node(plan, node)))) * fetches(plan, nest, node);
}

static bool is_in_second_launch(const Nest *nest, const Walk *walk) {
    const Tiling *t = &nest->tiling;
    FOR_EACH (store, nest->body->stores)
        if (store->node == walk->node && !is_along_rows(store->span) && nest->body->exprs.items[store->value].pass)
            return t->second_launch && t->finish[store->span] > FINISH_DIRECT;
    return false;
}

static void count_nest(const Plan *plan, const Nest *nest, Launch *launch) {
    const Tiling *t = &nest->tiling;
    FOR_EACH (walk, nest->walks) {
        if (!walk->leads) continue;
        if (walk->kind == WALK_READ && !launch->finishes)
            launch->bytes_read += expected_part(nest, bytes_read(plan, nest, walk->node));
        if (walk->kind != WALK_WRITE || is_in_second_launch(nest, walk) != launch->finishes) continue;
        const Node *node = plan_node(plan, walk->node);
        launch->bytes_written += expected_part(nest, walk_bytes(plan, nest, walk));
        if (adds_by_index(node) || node->op == OP_ACCUMULATE) launch->bytes_read += walk_bytes(plan, nest, walk);
    }
    if (!launch->finishes) launch->bytes_written += t->partial_bytes + t->key_bytes;
    if (launch->finishes == t->second_launch) launch->bytes_read += t->partial_bytes + t->key_bytes;
}

void count_traffic(const Plan *plan, const Step *step, Launch *launch) {
    FOR_EACH (nest, step->nests)
        if (!launch->finishes || nest == step->nests.items) count_nest(plan, *nest, launch);
}
