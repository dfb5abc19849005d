/* Recomputation. Where a backward node reads a forward value that is marked `recompute`, it gets a copy instead, made
 * from copies in turn, just ahead of its first use. The copies have another instance, so no pass merges them back. */
#include "ir/rewrite/gradient.h"

typedef struct {
    const Graph *graph;
    Builder b;
    Arena scratch;
    int *forward;  /* each node's place in the new graph */
    int *backward; /* what the backward pass reads for it; NO_NODE if that is a copy yet to be made */
    IntVec stack;
} Copier;

static bool push_missing_operands(Copier *copier, const Node *node) {
    int before = copier->stack.count;
    for (int i = node->arg_count - 1; i >= 0; i--)
        if (copier->backward[node->args[i]] == NO_NODE) vec_push(&copier->scratch, &copier->stack, node->args[i]);
    return copier->stack.count > before;
}

static void copy_operands(Copier *copier, const Node *user) {
    push_missing_operands(copier, user);
    while (copier->stack.count) {
        int top = copier->stack.items[copier->stack.count - 1];
        Node copy = *graph_node(copier->graph, top);
        if (copier->backward[top] == NO_NODE) {
            if (push_missing_operands(copier, &copy)) continue;
            copy.backward = true;
            copy.instance = BACKWARD_INSTANCE;
            copier->backward[top] = build_copy(&copier->b, &copy, copier->backward);
        }
        copier->stack.count--;
    }
}

Graph *copy_recomputed(Arena *arena, const Graph *graph) {
    Copier copier = {.graph = graph, .b = build_begin(arena, graph)};
    copier.forward = arena_array(&copier.scratch, int, graph->nodes.count);
    copier.backward = arena_array(&copier.scratch, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (node->backward) copy_operands(&copier, node);
        copier.forward[i] = build_copy(&copier.b, node, node->backward ? copier.backward : copier.forward);
        bool is_copied = node->recompute && !node->backward && node->arg_count;
        copier.backward[i] = is_copied ? NO_NODE : copier.forward[i];
    }
    Graph *result = build_end(&copier.b, copier.forward);
    arena_free(&copier.scratch);
    return result;
}
