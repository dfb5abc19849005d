#include "ir/rewrite/collectives.h"

#include "ir/cost.h"
#include "ir/grouped.h"

int64_t exposed_ns(const Surroundings *s, int collective) {
    const Node *node = graph_node(s->graph, collective);
    int64_t ns = collective_ns(s->context->target, s->graph, node);
    return s->context->exposed_ns ? min64(ns, s->context->exposed_ns[node->serial]) : ns;
}

bool can_run_inside_matmul(const Surroundings *s, int collective) {
    const Node *node = graph_node(s->graph, collective);
    if (node->op == OP_ALL_GATHER) return s->read_by_matmul[collective];
    if (node->op != OP_REDUCE_SCATTER || node->attrs->reduce != REDUCE_SUM) return false;
    for (int index = node->args[0]; s->users[index] == 1 && s->follows_matmul[index]; index = node->args[0]) {
        node = graph_node(s->graph, index);
        if (node->op == OP_CONTRACT || node->op == OP_ADD) return true;
        if (op_table[node->op].class == CLASS_ELEMENTWISE || node->op == OP_GROUPED) break;
    }
    return false;
}

static Surroundings survey(Arena *scratch, const PassContext *context, const Graph *graph) {
    int count = graph->nodes.count;
    Surroundings s = {context,
                      graph,
                      graph_count_users(scratch, graph),
                      arena_array(scratch, bool, count),
                      arena_array(scratch, bool, count),
                      arena_array(scratch, bool, count),
                      arena_array(scratch, bool, count),
                      arena_new(scratch, RankLists)};
    s.lists->by_digits.arena = scratch;
    for (int i = 0; i < count; i++) {
        const Node *node = graph_node(graph, i);
        OpClass class = op_table[node->op].class;
        bool passes = class == CLASS_VIEW || class == CLASS_ELEMENTWISE || node->op == OP_PAD;
        s.follows_matmul[i] = node->op == OP_CONTRACT || is_block_product(graph, node);
        for (int k = 0; k < node->arg_count; k++) {
            int root = graph_arg(graph, node, k)->root;
            const Node *read = graph_node(graph, root);
            s.follows_matmul[i] |= passes && s.follows_matmul[node->args[k]];
            s.read_by_matmul[root] |=
                node->op == OP_CONTRACT && k < 2 && read->stage == node->stage && read->section == node->section;
            s.read_as_scales[root] |= node->op == OP_CONTRACT && k >= 2;
            s.read_by_kernel[root] |= class == CLASS_ELEMENTWISE || class == CLASS_REDUCTION ||
                                      node->op == OP_TRANSPOSE || node->op == OP_COLLECT;
        }
    }
    return s;
}

Graph *rewrite_collectives(PassContext *context, const Graph *graph, bool applies(const Surroundings *, int),
                           int rewrite(const Surroundings *, Builder *, const int *, int)) {
    Arena scratch = {0};
    Surroundings s = survey(&scratch, context, graph);
    bool any = false, *chosen = arena_array(&scratch, bool, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++)
        any |= chosen[i] = op_table[graph_node(graph, i)->op].class == CLASS_COLLECTIVE && applies(&s, i);
    if (any) {
        Builder b = build_begin(context->arena, graph);
        int *map = arena_array(&scratch, int, graph->nodes.count);
        for (int i = 0; i < graph->nodes.count; i++) {
            b.origin = *graph_node(graph, i);
            map[i] = chosen[i] ? rewrite(&s, &b, map, i) : build_copy(&b, graph_node(graph, i), map);
        }
        graph = simplify(context, build_end(&b, map));
    }
    arena_free(&scratch);
    return (Graph *)graph;
}
