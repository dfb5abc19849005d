/* A total of totals that nothing else reads is one total, which a kernel may then split in any way:
 *     sum(sum(x, dims [1]) / 8)  =>  sum(x) / 8
 * Only a total over everything is joined, since that suits whatever else a kernel reduces. */
#include "ir/build.h"
#include "ir/passes.h"

#include <math.h>

static bool is_factor(const Node *node) {
    return node->op == OP_CONSTANT && !node->shape.rank && dtype_is_float(node->dtype) &&
           isfinite(node->attrs->value.f) && node->attrs->value.f != 0;
}

/* The operand that has the values. */
static int main_side(const Graph *graph, const Node *node) {
    return node->op == OP_MUL && is_factor(graph_arg(graph, node, 0));
}

/* Whether the total of a node's values follows from that of its main operand's. */
static bool passes_total(const Graph *graph, const Node *node, Op total) {
    if (node->op == total) return node->arg_count == 1;
    if (node->op == OP_RESHAPE || node->op == OP_TRANSPOSE) return true;
    if (node->op == OP_CAST)
        return dtype_is_float(graph_arg(graph, node, 0)->dtype) && (node->attrs->soft || node->dtype == DT_F32);
    bool scales =
        (node->op == OP_MUL || node->op == OP_DIV) && is_factor(graph_arg(graph, node, !main_side(graph, node)));
    return total == OP_SUM && (scales || node->op == OP_NEG);
}

/* The first of the reductions that a total can take in, or NULL. */
static const Node *first_total(const Graph *graph, const int *users, const Node *node) {
    bool is_total = node->op == OP_SUM || node->op == OP_MAX || node->op == OP_MIN;
    if (!is_total || node->sharding || node->arg_count > 1 || shape_elements(&node->shape) > 1 ||
        shape_elements(&graph_arg(graph, node, 0)->shape) == 1)
        return NULL;
    const Node *first = NULL;
    for (int index = node->args[0]; users[index] == 1;) {
        const Node *above = graph_node(graph, index);
        if (above->sharding || above->stage != node->stage || !passes_total(graph, above, node->op)) break;
        if (above->op == node->op) first = above;
        index = above->args[main_side(graph, above)];
    }
    return first;
}

static int joined(Builder *b, const Graph *graph, const int *map, const Node *last, const Node *first) {
    int x = map[first->args[0]];
    if (last->op == OP_SUM && dtype_is_half(first->dtype)) x = build_cast(b, x, DT_F32);
    int total = build_reduction(b, last->op, x, NO_NODE, (1u << shape_of(b, x).rank) - 1, false);
    for (const Node *node = last; node != first; node = graph_arg(graph, node, main_side(graph, node))) {
        if (node->op == OP_NEG) total = build_unary(b, OP_NEG, total);
        if (node->op == OP_MUL || node->op == OP_DIV)
            total =
                build_with_number(b, node->op, total, graph_arg(graph, node, !main_side(graph, node))->attrs->value.f);
    }
    return build_reshape(b, build_soft_cast(b, total, last->dtype), last->shape);
}

Graph *join_totals(PassContext *context, const Graph *graph) {
    int *users = graph_count_users(context->arena, graph);
    bool any = false;
    FOR_EACH (node, graph->nodes) any |= first_total(graph, users, node) != NULL;
    if (!any) return (Graph *)graph;
    Builder b = build_begin(context->arena, graph);
    int *map = arena_array(context->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i), *first = first_total(graph, users, node);
        if (first) b.origin = *node;
        map[i] = first ? joined(&b, graph, map, node, first) : build_copy(&b, node, map);
    }
    return simplify(context, build_end(&b, map));
}
