/* What a thin matmul reads and writes. Every block reads x, but that stays in L2, so each byte counts once. */
#include "codegen/thin/thin.h"

typedef struct {
    int node;
    int64_t elements;
} Touched;

typedef struct {
    Plan *plan;
    Vec(Touched) reads;
} Tally;

static int64_t elements_over(uint32_t variables, int64_t rows, int64_t columns) {
    return (variables >> VAR_ROW & 1 ? rows : 1) * (variables >> VAR_COLUMN & 1 ? columns : 1);
}

static void add_loads(Tally *t, const Body *body, const bool *live, int64_t rows, int64_t columns) {
    FOR_EACH (expr, body->exprs) {
        if (expr->kind != EXPR_LOAD || !live[expr - body->exprs.items]) continue;
        int at = 0;
        while (at < t->reads.count && t->reads.items[at].node != expr->node) at++;
        if (at == t->reads.count) vec_push(&t->plan->scratch, &t->reads, (Touched){expr->node, 0});
        t->reads.items[at].elements += elements_over(expr->variables, rows, columns);
    }
}

static void add_weights(Tally *t, const ThinMatmul *thin, const ThinProduct *p) {
    Weights weights;
    int size = chunk_size(thin->chunk);
    build_weights(&t->plan->scratch, t->plan, p, thin->chunk, &weights);
    bool *live = arena_array(&t->plan->scratch, bool, weights.body->exprs.count);
    for (int i = 0; i < size; i++) live[weights.elements[i]] = true;
    mark_needed(weights.body, live, NULL);
    add_loads(t, weights.body, live, p->columns, ceil_div(p->depth, size));
}

static void add_result(Plan *plan, Step *step, int node) {
    if (plan->values[node].made == MADE_ABSORBED) return;
    vec_push(plan->arena, &step->writes, node);
    if (update_base(plan, node) != NO_NODE) vec_push(plan->arena, &step->reads, update_base(plan, node));
}

void list_thin_accesses(Plan *plan, Step *step) {
    ThinMatmul *thin = step->thin;
    const ThinProduct *first = thin->products.items;
    Tally t = {.plan = plan};
    int width;
    const Body *x = build_x(&plan->scratch, plan, thin, &width);
    add_loads(&t, x, live_exprs(&plan->scratch, x), first->tokens, first->depth);
    FOR_EACH (p, thin->products) add_weights(&t, thin, p);
    thin->bytes_read = thin->bytes_written = 0;
    FOR_EACH (part, thin->parts) {
        const Body *body = build_epilogue(&plan->scratch, plan, thin, part);
        add_loads(&t, body, live_exprs(&plan->scratch, body), first->tokens, part_units(part));
        FOR_EACH (store, body->stores)
            thin->bytes_written += first->tokens * part_units(part) * dtype_bytes(plan_node(plan, store->node)->dtype);
    }
    step->reads.count = step->writes.count = 0;
    FOR_EACH (read, t.reads) {
        const Node *node = plan_node(plan, read->node);
        vec_push(plan->arena, &step->reads, read->node);
        thin->bytes_read += min64(read->elements * dtype_bytes(node->dtype), node_bytes(node));
    }
    FOR_EACH (p, thin->products) add_result(plan, step, p->node);
    FOR_EACH (epilogue, thin->epilogues) add_result(plan, step, epilogue->node);
    arena_reset(&plan->scratch);
}
