#include "codegen/call/call.h"

#include "codegen/layout/place.h"
#include "codegen/report/describe.h"
#include "ir/build.h"
#include "ir/cost.h"

_Static_assert((int)MAX_CALL_TENSORS <= (int)MAX_STEP_BUFFERS, "a row holds a call's tensors");

static int add_call(Builder *b, const Node *node, const int *map) {
    const Callee *callee = node->attrs->callee;
    Node first = *node;
    first.attrs = arena_copy(b->graph->arena, &(Attrs){.callee = callee}, sizeof(Attrs));
    int call = build_copy(b, &first, map);
    b->origin = *node;
    for (int i = 0; i < callee_writes(callee); i++) {
        if (i == callee->result_count) b->origin.name = arena_printf(b->graph->arena, "%s workspace", node->name);
        if (i) build_node(b, OP_RESULT, DT_U8, (Shape){0}, 1, &call, &(Attrs){.index = i});
        type_of_call(b->graph, graph_node(b->graph, call), i, graph_node(b->graph, call + i));
    }
    return call;
}

const Graph *join_calls(Plan *plan, const Graph *graph) {
    if (!first_call(graph)) return graph;
    Arena scratch = {0};
    Builder b = build_begin(plan->arena, graph);
    Map calls = {.arena = &scratch};
    int *map = arena_array(&scratch, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (node->op != OP_CALL) {
            map[i] = build_copy(&b, node, map);
            continue;
        }
        Text key = {.arena = &scratch};
        text_printf(&key, "%s %d %d %d", node->attrs->callee->text, node->stage, node->section, node->instance);
        for (int k = 0; k < node->arg_count; k++) text_printf(&key, " %d", node->args[k]);
        int *call = map_slot_string(&calls, key.data);
        if (*call == MAP_ABSENT) *call = add_call(&b, node, map);
        map[i] = *call + node->attrs->index;
        graph_node(b.graph, map[i])->name = node->name;
    }
    graph = build_end(&b, map);
    arena_free(&scratch);
    return graph;
}

static bool accepts(const Node *node) { return node->op == OP_CALL; }

static bool place(Plan *plan, int index) {
    place_densely(plan, plan_add_step(plan, STEP_CALL, index), callee_writes(plan_node(plan, index)->attrs->callee),
                  "the call after it takes dense rows");
    return true;
}

int call_buffers(const Plan *plan, const Step *step, int buffers[MAX_STEP_BUFFERS]) {
    const Node *node = plan_node(plan, step->node);
    int count = 0;
    for (; count < node->arg_count; count++)
        buffers[count] = plan->values[plan->values[node->args[count]].held_by].buffer;
    for (int i = 0; i < callee_writes(node->attrs->callee); i++) buffers[count++] = plan->values[step->node + i].buffer;
    return count;
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    return plan->target->launch_ns +
           memory_ns(plan->target, library_bytes_read(plan, step) + library_bytes_written(plan, step));
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    const Callee *callee = plan_node(plan, step->node)->attrs->callee;
    facts->name = callee->symbol;
    describe_operands(plan, step, facts);
    for (int i = 0; i < callee->result_count; i++) list_node(facts, plan, step->node + i);
    sentence(facts, "calls %s, which is estimated as one pass over its tensors", callee->symbol);
}

const StepKindInfo call_kind = {"call", .accepts = accepts, .place = place, .compute_ns = compute_ns,
                                .describe = describe};
