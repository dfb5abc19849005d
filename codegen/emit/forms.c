/* Names the paths that a kernel takes through the emitter, so that a test can tell which have been run. */
#include "codegen/attention/attention.h"
#include "codegen/emit/emit.h"
#include "codegen/fuse/body.h"

static void add_form(Arena *arena, Forms *forms, const char *form) {
    FOR_EACH (listed, *forms)
        if (!strcmp(*listed, form)) return;
    vec_push(arena, forms, form);
}

static const char *loop_form(const Tiling *t) {
    if (t->in_order) return "updates in order";
    if (t->whole_rows) return t->tile_loop >= 0 ? "transposed rows" : "whole rows";
    return t->tile_loop >= 0 ? "transposed tiles" : t->words[SPAN_COLUMN] ? "column strips" : "runs";
}

static const char *holding_form(const Tiling *t) {
    if (t->register_steps) return t->shared_steps ? "row in registers and shared memory" : "row in registers";
    return t->shared_steps ? "row in shared memory" : "row read again";
}

static void add_nest_forms(Arena *arena, Forms *forms, const Nest *nest) {
    static const char *const spans[] = {"row", "column", "full"};
    const Tiling *t = &nest->tiling;
    add_form(arena, forms, loop_form(t));
    if (nest->body->passes > 1) add_form(arena, forms, holding_form(t));
    for (int span = 0; span < REDUCED_SPANS; span++) {
        if (!t->finish[span]) continue;
        const char *finish = t->finish[span] == FINISH_DIRECT    ? "in one block"
                             : t->finish[span] == FINISH_ATOMICS ? "by atomics"
                             : t->second_launch                  ? "in a second launch"
                                                                 : "in the last block";
        add_form(arena, forms, arena_printf(arena, "%s totals %s", spans[span], finish));
    }
}

static void add_attention_forms(Arena *arena, Forms *forms, const Plan *plan, const Node *node) {
    AttentionTiling t;
    tile_attention(plan->target, plan->graph, node, &t);
    add_form(arena, forms,
             node->op == OP_ATTEND      ? "attention"
             : node->op == OP_ATTEND_DQ ? "attention dq"
                                        : "attention dk dv");
    if (t.parts > 1) add_form(arena, forms, node->op == OP_ATTEND ? "key shares" : "dk apart from dv");
    if (node->attrs->causal) add_form(arena, forms, "causal");
    if (node->attrs->masked) add_form(arena, forms, "masked");
}

Forms step_forms(Arena *arena, const Plan *plan, const Step *step) {
    Forms forms = {0};
    FOR_EACH (nest, step->nests) add_nest_forms(arena, &forms, *nest);
    if (step->kind == STEP_ATTENTION) add_attention_forms(arena, &forms, plan, plan_node(plan, step->node));
    if (step->nests.count > 1) add_form(arena, &forms, "riders");
    if (step->peer_sum) add_form(arena, &forms, "sum over peers");
    return forms;
}
