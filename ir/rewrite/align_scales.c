/* cuBLASLt wants each call's row-wise scales to begin on 16 bytes. So that a matmul can take a gather slot by slot
 * whatever the number of rows, each member's scales are padded before they travel. */
#include "ir/rewrite/collectives.h"

enum { SCALE_MULTIPLE = 4 };

static int64_t slot_elements(const Node *gather) { return shape_elements(&gather->shape) / gather->shape.dims[0]; }

static bool applies(const Surroundings *s, int index) {
    const Node *node = graph_node(s->graph, index);
    return node->op == OP_ALL_GATHER && s->read_as_scales[index] && slot_elements(node) % SCALE_MULTIPLE;
}

static int rewrite(const Surroundings *s, Builder *b, const int *map, int index) {
    const Node *node = graph_node(s->graph, index);
    int64_t count = slot_elements(node);
    int x =
        build_fill_out(b, build_reshape(b, map[node->args[0]], SHAPE(1, count)), 1, round_up(count, SCALE_MULTIPLE));
    x = build_collective(b, OP_ALL_GATHER, x, node->attrs, node->why);
    return build_reshape(b, build_slice(b, x, 1, 0, count), node->shape);
}

Graph *align_scales(PassContext *context, const Graph *graph) {
    return rewrite_collectives(context, graph, applies, rewrite);
}
