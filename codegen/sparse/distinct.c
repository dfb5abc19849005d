/* Of a scatter's equal indices the last wins. Once the others are dropped, all can be written at once. */
#include "codegen/sparse/sparse.h"
#include "ir/build.h"

typedef struct {
    const Node *scatter;
    int distinct; /* its indices, without their broadcast */
} Known;

static int unexpanded(const Graph *graph, const Node *scatter) {
    return graph_arg(graph, scatter, 1)->op == OP_EXPAND ? graph_arg(graph, scatter, 1)->args[0] : scatter->args[1];
}

static Shape aligned_indices(const Graph *graph, const Node *scatter) {
    Shape shape = graph_node(graph, unexpanded(graph, scatter))->shape;
    while (shape.rank < scatter->shape.rank) shape = shape_insert(shape, 0, 1);
    return shape;
}

static bool is_worth_it(const Graph *graph, const Node *node) {
    if (node->op != OP_SCATTER) return false;
    Shape shape = aligned_indices(graph, node);
    return shape.dims[node->attrs->dim] > FEW_SCATTERED && shape_elements(&shape) <= MOST_COMPARED;
}

static int build_distinct(Builder *b, int indices, Shape shape, int dim) {
    int64_t outer = 1, count = shape.dims[dim];
    for (int d = 0; d < dim; d++) outer *= shape.dims[d];
    int64_t inner = shape_elements(&shape) / outer / count;
    int own = build_reshape(b, indices, SHAPE(outer, count, inner, 1));
    int others = build_reshape(b, build_move_dim(b, own, 1, 2), SHAPE(outer, 1, inner, count));
    int place = build_iota(b, DT_I32, SHAPE(count, 1, 1), 0);
    int is_later = build_binary(b, OP_LT, place, build_iota(b, DT_I32, SHAPE(count), 0));
    int is_equal = build_binary(b, OP_EQ, own, others);
    int is_beaten = build_reduction(b, OP_MAX, build_binary(b, OP_AND, is_later, is_equal), NO_NODE, 1u << 3, true);
    return build_reshape(b, build_where_else(b, build_unary(b, OP_NOT, is_beaten), own, -1), shape);
}

/* All the layers of a cache share their indices. */
static bool serves(const Known *known, const Node *scatter) {
    const Node *first = known->scatter;
    return first && first->shape.rank == scatter->shape.rank && first->attrs->dim == scatter->attrs->dim &&
           first->stage == scatter->stage && first->section == scatter->section && first->backward == scatter->backward;
}

const Graph *make_scatters_distinct(Plan *plan, const Graph *graph) {
    bool any = false;
    FOR_EACH (node, graph->nodes) any |= is_worth_it(graph, node);
    if (!any || plan->options.unoptimised) return graph;
    int *map = arena_array(plan->arena, int, graph->nodes.count);
    Known *known = arena_array(plan->arena, Known, graph->nodes.count); /* by the given indices */
    Builder b = build_begin(plan->arena, graph);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        b.origin = *node;
        if (!is_worth_it(graph, node)) {
            map[i] = build_copy(&b, node, map);
            continue;
        }
        int given = unexpanded(graph, node), dim = node->attrs->dim;
        if (!serves(&known[given], node))
            known[given] = (Known){node, build_distinct(&b, map[given], aligned_indices(graph, node), dim)};
        int indices = build_expand(&b, known[given].distinct, graph_arg(graph, node, 1)->shape);
        int args[] = {map[node->args[0]], indices, map[node->args[2]]};
        map[i] = build_node(&b, OP_SCATTER, node->dtype, node->shape, 3, args, &(Attrs){.dim = dim, .step = 1});
    }
    return build_end(&b, map);
}
