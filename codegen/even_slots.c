/* Lets matmuls overlap with collectives over uneven blocks.
 *
 * There, a slice drops the padding between a gather and its matmul, and a pad restores it between a matmul and its
 * scatter, so that the slots are no longer equal runs of the matmul's rows. Moving each across the matmul makes them
 * so again. The few padded rows are multiplied for nothing and reach no result; a contracted dim is left alone. */
#include "codegen/plan.h"
#include "ir/build.h"

#include <string.h>

static int dim_with(const int8_t *labels, int rank, int label) {
    const int8_t *found = memchr(labels, label, (size_t)rank);
    return found ? (int)(found - labels) : -1;
}

static const int8_t *labels_of(const Node *product, int side) {
    return side ? product->attrs->contraction->b : product->attrs->contraction->a;
}

static bool is_free_in(const Graph *graph, const Node *product, int side, int label) {
    return dim_with(labels_of(product, !side), graph_arg(graph, product, !side)->shape.rank, label) < 0;
}

/* Both take a product of the new graph, and return the node that replaces `at`. */
static int slice_after(Builder *b, int at) {
    Node product = *graph_node(b->graph, at);
    for (int side = 0; side < 2; side++) {
        const Node *slice = graph_arg(b->graph, &product, side);
        if (slice->op != OP_SLICE || slice->attrs->start || slice->attrs->step != 1) continue;
        int label = labels_of(&product, side)[slice->attrs->dim], args[] = {product.args[0], product.args[1]};
        const Node *root = graph_node(b->graph, view_root(b->graph, slice->args[0]));
        int64_t whole = graph_arg(b->graph, slice, 0)->shape.dims[slice->attrs->dim],
                kept = slice->shape.dims[slice->attrs->dim];
        if (root->op != OP_ALL_GATHER || !is_free_in(b->graph, &product, side, label) || whole > 2 * kept) continue;
        int dim = dim_with(product.attrs->contraction->result, product.shape.rank, label);
        args[side] = slice->args[0];
        return build_slice(
            b, build_node(b, OP_CONTRACT, product.dtype, shape_with(product.shape, dim, whole), 2, args, product.attrs),
            dim, 0, kept);
    }
    return at;
}

static int pad_before(Builder *b, int at) {
    Node pad = *graph_node(b->graph, at), product = *graph_arg(b->graph, &pad, 0);
    int dim = pad.attrs->dim, label = product.attrs->contraction->result[dim],
        args[] = {product.args[0], product.args[1]};
    for (int side = 0; side < 2; side++) {
        /* Padding is free only in an operand that a kernel has yet to write. */
        const Node *root = graph_node(b->graph, view_root(b->graph, args[side]));
        if (!is_free_in(b->graph, &product, side, label) || root->op == OP_INPUT || is_library_op(root)) continue;
        b->origin = product;
        args[side] =
            build_resize(b, args[side], dim_with(labels_of(&product, side), shape_of(b, args[side]).rank, label),
                         pad.shape.dims[dim]);
        return build_node(b, OP_CONTRACT, pad.dtype, pad.shape, 2, args, product.attrs);
    }
    return at;
}

static bool is_plain_product(const Node *node) { return node->op == OP_CONTRACT && node->arg_count == 2; }

/* For each node: it reaches a reduce-scatter, and nothing else, through reshapes and transposes. */
static bool *find_scattered(Arena *arena, const Graph *graph, int *users) {
    bool *scattered = arena_array(arena, bool, graph->nodes.count);
    FOR_EACH (output, graph->outputs) users[output->node]++;
    FOR_EACH (node, graph->nodes)
        for (int a = 0; a < node->arg_count; a++) users[node->args[a]]++;
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph_node(graph, i);
        if (node->op == OP_REDUCE_SCATTER || (scattered[i] && is_reordering(node)))
            scattered[node->args[0]] = users[node->args[0]] == 1;
    }
    return scattered;
}

static bool drops_padding(const Graph *graph, const Node *node) {
    return node->op == OP_SLICE && graph_node(graph, view_root(graph, node->args[0]))->op == OP_ALL_GATHER;
}

Graph *even_slots(PassContext *context, const Graph *graph) {
    int *users = arena_array(context->arena, int, graph->nodes.count);
    const bool *scattered = find_scattered(context->arena, graph, users);
    bool any = false;
    for (int i = 0; i < graph->nodes.count; i++)
        any |= drops_padding(graph, graph_node(graph, i)) || (scattered[i] && graph_node(graph, i)->op == OP_PAD);
    if (!any) return (Graph *)graph;
    Builder b = build_begin(context->arena, graph);
    int *map = arena_array(context->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        b.origin = *node;
        map[i] = build_copy(&b, node, map);
        if (is_plain_product(node)) map[i] = slice_after(&b, map[i]);
        bool pads_product = node->op == OP_PAD && scattered[i] && users[node->args[0]] == 1 && !node->attrs->start &&
                            is_plain_product(graph_node(b.graph, map[node->args[0]]));
        if (pads_product && node->attrs->value.f == 0) map[i] = pad_before(&b, map[i]);
    }
    return simplify(context, build_end(&b, map));
}
