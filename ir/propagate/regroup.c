/* Pending sums that meet in a chain of additions are added first, so that one reduction serves them all:
 *     (x + attention) + mlp  =>  x + (attention + mlp) */
#include "ir/build.h"
#include "ir/propagate/factors.h"

typedef struct {
    const Shardings *shardings;
    const Graph *graph;
    Arena scratch;
    int *uses;
    bool *is_inner; /* an addition that is only part of a larger one */
    IntVec stack, pending, others;
} Regrouper;

static AxisSet pending_axes(const Regrouper *r, int value) {
    return sharding_under(r->shardings, value, RESULT).partial;
}

static bool is_whole_addition(const Regrouper *r, int index) {
    return graph_node(r->graph, index)->op == OP_ADD && !pending_axes(r, index);
}

static bool is_alike(const Node *a, const Node *b) {
    return shape_equal(&a->shape, &b->shape) && a->stage == b->stage && a->section == b->section &&
           a->backward == b->backward && a->instance == b->instance;
}

static void find_inner_additions(Regrouper *r) {
    const Graph *graph = r->graph;
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        for (int k = 0; k < node->arg_count && is_whole_addition(r, i); k++) {
            int part = node->args[k];
            r->is_inner[part] =
                r->uses[part] == 1 && is_whole_addition(r, part) && is_alike(graph_node(graph, part), node);
        }
    }
}

/* Sorts the addends under a node, from left to right. Returns whether they are worth regrouping. */
static bool sort_addends(Regrouper *r, int root) {
    if (r->is_inner[root] || !is_whole_addition(r, root)) return false;
    r->pending.count = r->others.count = 0;
    vec_push(&r->scratch, &r->stack, root);
    while (r->stack.count) {
        int value = r->stack.items[--r->stack.count];
        const Node *node = graph_node(r->graph, value);
        if (value == root || r->is_inner[value]) {
            vec_push(&r->scratch, &r->stack, node->args[1]);
            vec_push(&r->scratch, &r->stack, node->args[0]);
            continue;
        }
        AxisSet axes = pending_axes(r, value);
        bool joins = axes && r->uses[value] == 1 && is_alike(node, graph_node(r->graph, root)) &&
                     (!r->pending.count || axes == pending_axes(r, r->pending.items[0]));
        IntVec *addends = joins ? &r->pending : &r->others;
        vec_push(&r->scratch, addends, value);
    }
    return r->pending.count > 1 && r->others.count;
}

static int sum_of(Builder *b, const IntVec *addends, const int *map) {
    int total = NO_NODE;
    FOR_EACH (addend, *addends) total = total == NO_NODE ? map[*addend] : build_binary(b, OP_ADD, total, map[*addend]);
    return total;
}

static Graph *regrouped(Regrouper *r, Arena *arena) {
    Builder b = build_begin(arena, r->graph);
    int *map = arena_array(&r->scratch, int, r->graph->nodes.count);
    for (int i = 0; i < r->graph->nodes.count; i++) {
        const Node *node = graph_node(r->graph, i);
        if (!sort_addends(r, i)) {
            map[i] = build_copy(&b, node, map);
            continue;
        }
        b.origin = *node;
        int pending = sum_of(&b, &r->pending, map), others = sum_of(&b, &r->others, map);
        map[i] = build_binary(&b, OP_ADD, others, pending);
    }
    return build_end(&b, map);
}

Graph *regroup_sums(Arena *arena, const Shardings *shardings) {
    Regrouper r = {.shardings = shardings, .graph = shardings->graph};
    r.uses = graph_count_users(&r.scratch, r.graph);
    r.is_inner = arena_array(&r.scratch, bool, r.graph->nodes.count);
    find_inner_additions(&r);
    bool any = false;
    for (int i = 0; i < r.graph->nodes.count && !any; i++) any = sort_addends(&r, i);
    Graph *result = any ? regrouped(&r, arena) : NULL;
    arena_free(&r.scratch);
    return result;
}
