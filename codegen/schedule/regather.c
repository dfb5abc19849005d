/* Trades communication for memory, under --memory-limit: the backward pass gathers a value again, so that the forward
 * pass's copy is freed after its last use there. */
#include "codegen/plan.h"
#include "ir/build.h"

enum { REGATHERED = 1 << 20 }; /* an instance that no recomputed copy has */

static bool is_regathered(const Plan *plan, const Graph *graph, int index) {
    const Node *root = graph_node(graph, view_root(graph, index));
    if (root->op != OP_ALL_GATHER || root->backward) return false;
    return plan->thrift >= THRIFT_ACTIVATIONS || graph_node(graph, view_root(graph, root->args[0]))->op == OP_INPUT;
}

/* `again` remembers the copies of a gather and of the views below it. */
static int gather_again(Builder *b, const Graph *graph, int index, const int *map, int *again) {
    IntVec chain = {0};
    for (int at = index; !again[at]; at = graph_node(graph, at)->args[0]) {
        vec_push(b->graph->arena, &chain, at);
        if (graph_node(graph, at)->op == OP_ALL_GATHER) break;
    }
    while (chain.count) {
        int at = chain.items[--chain.count];
        const Node *node = graph_node(graph, at);
        again[at] = build_copy(b, node, node->op == OP_ALL_GATHER ? map : again);
        Node *copy = graph_node(b->graph, again[at]);
        copy->instance = REGATHERED;
        copy->backward = copy->recompute = true;
        copy->section = b->origin.section;
        if (copy->why) copy->why = arena_printf(b->graph->arena, "gathered again to fit --memory-limit: %s", copy->why);
    }
    return again[index];
}

const Graph *regather(Plan *plan, const Graph *graph) {
    if (plan->thrift < THRIFT_WEIGHTS) return graph;
    Builder b = build_begin(plan->arena, graph);
    int *map = arena_array(plan->arena, int, graph->nodes.count),
        *again = arena_array(plan->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        Node node = b.origin = *graph_node(graph, i);
        int *args = arena_array(plan->arena, int, node.arg_count);
        for (int a = 0; a < node.arg_count; a++) {
            bool needs_copy =
                node.backward && node_class(&node) != CLASS_VIEW && is_regathered(plan, graph, node.args[a]);
            args[a] = needs_copy ? gather_again(&b, graph, node.args[a], map, again) : map[node.args[a]];
        }
        node.args = args;
        map[i] = graph_add(b.graph, node);
    }
    PassContext context = {plan->arena, plan->diag, .target = plan->target};
    return simplify(&context, build_end(&b, map));
}
