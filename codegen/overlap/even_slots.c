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

/* Where a dim lies after a reshape: within `dim`, as the middle of [outer, size, inner]. */
typedef struct {
    int dim; /* -1 if the reshape cuts it up */
    int64_t outer, size, inner;
} Within;

static Within find_within(const Shape *from, int dim, const Shape *to) {
    int64_t outer = shape_elements_in(from, 0, dim), inner = shape_elements_in(from, dim + 1, from->rank);
    if (shape_equal(from, to)) return (Within){dim, 1, from->dims[dim], 1};
    for (int d = 0; d < to->rank; d++) {
        int64_t before = shape_elements_in(to, 0, d), after = shape_elements_in(to, d + 1, to->rank);
        if (outer % before == 0 && inner % after == 0)
            return (Within){d, outer / before, from->dims[dim], inner / after};
    }
    return (Within){.dim = -1};
}

/* Slices or pads the middle of x's `dim`, which is cut as `cut` says, to `size`. */
static int resize_within(Builder *b, int x, int dim, Within cut, int64_t size) {
    if (cut.outer == 1) return build_resize(b, x, dim, size * cut.inner);
    Shape shape = shape_of(b, x);
    int apart = build_reshape(b, x, shape_insert(shape_with(shape, dim, shape.dims[dim] / cut.outer), dim, cut.outer));
    int resized = build_resize(b, apart, dim + 1, size * cut.inner);
    return build_reshape(b, resized, shape_with(shape, dim, cut.outer * size * cut.inner));
}

static int above_reshapes(const Graph *graph, int node) {
    while (graph_node(graph, node)->op == OP_RESHAPE) node = graph_node(graph, node)->args[0];
    return node;
}

static bool drops_padding(const Graph *graph, const Node *node) {
    return node->op == OP_SLICE && !node->attrs->start && node->attrs->step == 1 &&
           graph_node(graph, view_root(graph, node->args[0]))->op == OP_ALL_GATHER;
}

/* Where x is a gathered value without its padding: the cut, and the padded size. Else `whole` is 0. */
static Within find_dropped(const Builder *b, int x, int64_t *whole) {
    const Node *slice = graph_node(b->graph, above_reshapes(b->graph, x));
    *whole = drops_padding(b->graph, slice) ? graph_arg(b->graph, slice, 0)->shape.dims[slice->attrs->dim] : 0;
    return *whole ? find_within(&slice->shape, slice->attrs->dim, &graph_node(b->graph, x)->shape)
                  : (Within){.dim = -1};
}

/* With the padding that it had, or else with zeros. */
static int lengthen(Builder *b, int x, int dim, Within cut, int64_t whole) {
    int64_t had;
    Within own = find_dropped(b, x, &had);
    if (had != whole || own.dim != dim || own.outer != cut.outer || own.size != cut.size)
        return resize_within(b, x, dim, cut, whole);
    int padded = graph_node(b->graph, above_reshapes(b->graph, x))->args[0];
    return build_reshape(b, padded, shape_with(shape_of(b, x), dim, cut.outer * whole * cut.inner));
}

/* The product with a free dim of one side padded, and of its scales too. `cut` is of the result. */
static int longer_product(Builder *b, const Node *product, int side, Within cut, int64_t whole) {
    int args[4], label = (uint8_t)product->attrs->contraction->result[cut.dim];
    for (int a = 0; a < product->arg_count; a++) {
        Shape shape = shape_of(b, args[a] = product->args[a]);
        int dim = a == side ? dim_with(labels_of(product, a), shape.rank, label)
                            : cut.dim - (product->shape.rank - shape.rank);
        if (a == side || (a > 1 && dim >= 0 && shape.dims[dim] > 1)) args[a] = lengthen(b, args[a], dim, cut, whole);
    }
    Shape longer = shape_with(product->shape, cut.dim, cut.outer * whole * cut.inner);
    return build_node(b, OP_CONTRACT, product->dtype, longer, product->arg_count, args, product->attrs);
}

/* Both take a node of the new graph, and return the one that replaces it. */
static int slice_after(Builder *b, int at) {
    Node product = *graph_node(b->graph, at);
    for (int side = 0; side < 2; side++) {
        int64_t whole;
        Within cut = find_dropped(b, product.args[side], &whole);
        if (cut.dim < 0 || whole > 2 * cut.size) continue;
        int label = (uint8_t)labels_of(&product, side)[cut.dim];
        if (!is_free_in(b->graph, &product, side, label)) continue;
        cut.dim = dim_with(product.attrs->contraction->result, product.shape.rank, label);
        return resize_within(b, longer_product(b, &product, side, cut, whole), cut.dim, cut, cut.size);
    }
    return at;
}

static int pad_before(Builder *b, int at, bool may_copy) {
    Node pad = *graph_node(b->graph, at), product = *graph_node(b->graph, above_reshapes(b->graph, pad.args[0]));
    if (product.op != OP_CONTRACT) return at;
    Within cut = find_within(&graph_arg(b->graph, &pad, 0)->shape, pad.attrs->dim, &product.shape);
    for (int side = 0; side < 2 && cut.dim >= 0; side++) {
        /* Padding is free only in an operand that a kernel has yet to write. */
        const Node *root = graph_node(b->graph, view_root(b->graph, product.args[side]));
        bool copies = root->op == OP_INPUT || is_library_op(root);
        if (!is_free_in(b->graph, &product, side, product.attrs->contraction->result[cut.dim]) || (copies && !may_copy))
            continue;
        b->origin = product;
        return build_reshape(b, longer_product(b, &product, side, cut, pad.shape.dims[pad.attrs->dim]), pad.shape);
    }
    return at;
}

/* For each node: it reaches a reduce-scatter, and nothing else, through reshapes and transposes. */
static bool *find_scattered(Arena *arena, const Graph *graph, const int *users) {
    bool *scattered = arena_array(arena, bool, graph->nodes.count);
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph_node(graph, i);
        if (node->op == OP_REDUCE_SCATTER || (scattered[i] && is_reordering(node)))
            scattered[node->args[0]] = users[node->args[0]] == 1;
    }
    return scattered;
}

static bool is_private_product(const Graph *graph, const int *users, int node) {
    while (users[node] == 1 && graph_node(graph, node)->op == OP_RESHAPE) node = graph_node(graph, node)->args[0];
    return users[node] == 1 && graph_node(graph, node)->op == OP_CONTRACT;
}

Graph *even_slots(PassContext *context, const Graph *graph) {
    const int *users = graph_count_users(context->arena, graph);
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
        if (node->op == OP_CONTRACT) map[i] = slice_after(&b, map[i]);
        bool pads_product =
            node->op == OP_PAD && scattered[i] && node->attrs->soft && is_private_product(graph, users, node->args[0]);
        if (pads_product) map[i] = pad_before(&b, map[i], context->must_overlap);
    }
    return simplify(context, build_end(&b, map));
}
