#include "ir/grouped.h"

#include "ir/build.h"
#include "ir/cost.h"
#include "ir/op_type.h"

#define WRONG(...) arena_printf(graph->arena, __VA_ARGS__)
#define SHAPE_OF(i) (graph_arg(graph, node, i)->shape)
#define SHOWN(i) described_value(graph, graph_arg(graph, node, i))

Routing routing_of(const Graph *graph, const Node *route) {
    const int64_t *sizes = route->attrs->sizes;
    Routing r = {sizes[0], sizes[1], sizes[2], .rows = shape_elements(&graph_arg(graph, route, 0)->shape)};
    r.tiles = min64(r.rows, (r.rows + min64(r.groups, r.rows) * (r.tile_rows - 1)) / r.tile_rows);
    r.slots = r.tiles * r.tile_rows;
    r.rows_at = r.rows, r.groups_at = r.rows_at + r.slots, r.starts_at = r.groups_at + r.tiles;
    r.size = r.starts_at + r.groups + 1;
    return r;
}

const Node *route_behind(const Graph *graph, const Node *node, int operand) {
    const Node *root = graph_node(graph, graph_arg(graph, node, operand)->root);
    return root->op == OP_ROUTE ? root : NULL;
}

static int64_t from_end(Shape shape, int back) { return back <= shape.rank ? shape.dims[shape.rank - back] : 1; }
static Shape leading(Shape shape) { return shape_remove(shape, shape.rank - 1); }

int64_t grouped_flops(const Graph *graph, const Node *node, bool at_worst) {
    Shape x = SHAPE_OF(GROUPED_X), rows = leading(node->op == OP_GROUPED_OUTER ? SHAPE_OF(1) : node->shape);
    const Node *route = node->op == OP_BLOCK_PRODUCT ? NULL : route_behind(graph, node, GROUPED_GROUPS);
    int64_t count = shape_elements(&rows);
    if (route && !at_worst) count = routing_of(graph, route).expected_tiles * routing_of(graph, route).tile_rows;
    return saturating_product(saturating_product(2 * count, from_end(x, 1)), from_end(node->shape, 1));
}

bool are_block_scales(const Shape *a, const Shape *b, const Shape *of_a, const Shape *of_b) {
    int64_t rows = from_end(*of_a, 2), columns = from_end(*of_b, 1);
    return from_end(*of_a, 1) > 1 || from_end(*of_b, 2) > 1 || (rows > 1 && rows < from_end(*a, 2)) ||
           (columns > 1 && columns < from_end(*b, 1));
}

const char *check_scales(const Graph *graph, const Node *node, int first) {
    for (int i = 0; i < 2; i++) {
        Shape operand = SHAPE_OF(i), scales = SHAPE_OF(first + i);
        /* Of a square, a vector that is meant for its rows would also fit its k. */
        if (!i && scales.rank == 1 && scales.dims[0] > 1 && operand.rank > 1)
            return WRONG("the scale %s needs a dim for the rows of %s and one for k; for one a row, make the last 1",
                         SHOWN(first), SHOWN(0));
        bool fits = scales.rank <= operand.rank;
        for (int back = 1; back <= scales.rank && fits; back++)
            fits = back <= 2 ? from_end(operand, back) % from_end(scales, back) == 0
                             : from_end(scales, back) == 1 || from_end(scales, back) == from_end(operand, back);
        if (!fits)
            return WRONG("%s cannot scale %s: its last two dims must divide that one's, and the others broadcast",
                         SHOWN(first + i), SHOWN(i));
    }
    return NULL;
}

static const char *type_of_rows(const Graph *graph, const Node *node, Shape *rows) {
    if (!SHAPE_OF(GROUPED_X).rank) return WRONG("the rows %s need a dim", SHOWN(GROUPED_X));
    *rows = leading(SHAPE_OF(GROUPED_X));
    if (!broadcast_with(rows, &SHAPE_OF(GROUPED_GROUPS)) || rows->rank == MAX_DIMS)
        return WRONG("%s does not give a group for each row of %s", SHOWN(GROUPED_GROUPS), SHOWN(GROUPED_X));
    return NULL;
}

const char *type_grouped(const Graph *graph, Node *node) {
    Dtype x = graph_arg(graph, node, GROUPED_X)->dtype, w = graph_arg(graph, node, GROUPED_W)->dtype;
    bool scaled = has_block_scales(node) && dtype_is_fp8(x) && dtype_is_fp8(w);
    if (!scaled && (node->arg_count != 3 || x != w || !(FLOATS >> x & 1)))
        return WRONG("grouped_matmul takes floats of one dtype, or fp8 and two scales, not %s and %s", SHOWN(0),
                     SHOWN(1));
    if (!(FLOATS >> node->dtype & 1)) return "grouped_matmul gives f32, bf16 or f16";
    Shape rows, matrices = SHAPE_OF(GROUPED_W);
    const char *wrong = type_of_rows(graph, node, &rows);
    if (wrong) return wrong;
    if (matrices.rank != 3 || matrices.dims[1] != from_end(SHAPE_OF(GROUPED_X), 1))
        return WRONG("for the rows %s, grouped_matmul needs weights of [groups, %lld, N], not %s", SHOWN(GROUPED_X),
                     (long long)from_end(SHAPE_OF(GROUPED_X), 1), SHOWN(GROUPED_W));
    node->shape = shape_insert(rows, rows.rank, matrices.dims[2]);
    return scaled ? check_scales(graph, node, GROUPED_X_SCALES) : NULL;
}

const char *type_grouped_outer(const Graph *graph, Node *node) {
    Shape rows;
    if (node->shape.rank != 3 || node->shape.dims[1] != from_end(SHAPE_OF(0), 1) ||
        node->shape.dims[2] != from_end(SHAPE_OF(1), 1))
        return "its shape is not that of a matrix for each group";
    const char *wrong = type_of_rows(graph, node, &rows);
    Shape others = wrong ? rows : shape_insert(rows, rows.rank, node->shape.dims[2]);
    return wrong || shape_equal(&others, &SHAPE_OF(1)) ? wrong : "its operands have different rows";
}

const char *type_route(const Graph *graph, Node *node) {
    const int64_t *sizes = node->attrs->sizes;
    if (sizes[0] < 1 || sizes[1] < 1 || sizes[1] > 128 || sizes[1] % 8 || sizes[2] < 1) return "its sizes are wrong";
    Routing routing = routing_of(graph, node);
    node->dtype = DT_I32, node->shape = SHAPE(routing.size);
    return routing.size > INT32_MAX ? "it routes too many rows" : NULL;
}

const char *type_routed(const Graph *graph, Node *node) {
    const Node *route = route_behind(graph, node, 1);
    if (!route || !shape_equal(&route->shape, &SHAPE_OF(1)) || node->shape.rank != 2)
        return "it needs a matrix and a route";
    Routing routing = routing_of(graph, route);
    bool fits =
        node->op == OP_DISPATCH ? routing.rows % node->shape.dims[0] == 0 : routing.slots == node->shape.dims[0];
    node->shape.dims[0] = node->op == OP_DISPATCH ? routing.slots : routing.rows;
    return fits ? NULL : "its rows are not those of the route";
}
