/* Collectives in the forms that NCCL has. The dim that is gathered or scattered becomes a leading dim of slots, one a
 * member, with views on either side:
 *     all_gather(x [4, 6], dim 1) over 2  =>  [1, 4, 6] -> all_gather -> [2, 4, 6] -> [4, 2, 6] -> [4, 12]
 * A mean is a sum and a division. A max or min of floats travels as integer keys, since NCCL's own drops NaN. */
#include "ir/build.h"
#include "ir/passes.h"

static int position_in(Builder *b, const Group *group) {
    if (group->size == 1) return build_integer(b, DT_I32, 0);
    if (!group->ranks) return build_axis_index(b, group);
    const Mesh *mesh = &b->graph->mesh;
    AxisList all = {0};
    for (; all.count < mesh->count; all.count++) all.axes[all.count] = all.count;
    Group world = group_over(mesh, all);
    Scalar *positions = arena_array(b->graph->arena, Scalar, world.size);
    for (int i = 0; i < world.size; i++) positions[group->ranks[i]].i = i % group->size;
    int table = build_node(b, OP_CONSTANT, DT_I32, SHAPE(world.size), 0, NULL, &(Attrs){.values = positions});
    return build_take(b, table, build_axis_index(b, &world), 0);
}

static int in_one_slot(Builder *b, int x) { return build_reshape(b, x, shape_insert(shape_of(b, x), 0, 1)); }

static int split_into_slots(Builder *b, int x, int dim, int slots) {
    Shape shape = shape_of(b, x);
    if (dim == 0 && shape.dims[0] == slots) return x;
    shape.dims[dim] /= slots;
    return build_move_dim(b, build_reshape(b, x, shape_insert(shape, dim, slots)), dim, 0);
}

static int send(Builder *b, const Node *node, int x) {
    const Attrs *given = node->attrs;
    Attrs attrs = {.group = given->group, .root = given->root};
    attrs.reduce = given->reduce == REDUCE_MEAN ? REDUCE_SUM : given->reduce;
    if (dtype_is_float(node->dtype) && attrs.reduce == REDUCE_MIN) attrs.reduce = REDUCE_MAX; /* of the negations */
    return build_collective(b, node->op, x, &attrs, node->why);
}

static int all_gather(Builder *b, const Node *node, int x) {
    int dim = node->attrs->dim;
    if (dim == 0 && shape_of(b, x).dims[0] == 1) return send(b, node, x);
    return build_reshape(b, build_move_dim(b, send(b, node, in_one_slot(b, x)), 0, dim), node->shape);
}

static int all_to_all(Builder *b, const Node *node, int x) {
    const Attrs *attrs = node->attrs;
    Shape shape = shape_of(b, x);
    if (!attrs->dim && !attrs->concat_dim && shape.dims[0] == attrs->group.size) return send(b, node, x);
    shape.dims[attrs->dim] /= attrs->group.size;
    int slots = build_reshape(b, split_into_slots(b, x, attrs->dim, attrs->group.size),
                              shape_insert(shape, 0, attrs->group.size));
    return build_reshape(b, build_move_dim(b, send(b, node, slots), 0, attrs->concat_dim), node->shape);
}

static int reduction(Builder *b, const Node *node, int x) {
    const Attrs *attrs = node->attrs;
    bool orders = attrs->reduce == REDUCE_MAX || attrs->reduce == REDUCE_MIN;
    bool keyed = orders && dtype_is_float(node->dtype), negated = keyed && attrs->reduce == REDUCE_MIN;
    if (negated) x = build_unary(b, OP_NEG, x);
    if (keyed) x = build_unary(b, OP_ORDER_KEY, build_cast(b, x, DT_F32));
    if (node->dtype == DT_BOOL) x = build_cast(b, x, DT_I32);
    if (node->op == OP_REDUCE_SCATTER) x = split_into_slots(b, x, attrs->dim, attrs->group.size);
    x = build_reshape(b, send(b, node, x), node->shape);
    if (keyed) x = build_unary(b, OP_FROM_KEY, x);
    x = build_soft_cast(b, x, node->dtype);
    if (negated) x = build_unary(b, OP_NEG, x);
    if (attrs->reduce == REDUCE_MEAN) x = build_with_number(b, OP_DIV, x, attrs->group.size);
    if (node->op != OP_REDUCE) return x;
    return build_where_else(b, build_with_integer(b, OP_EQ, position_in(b, &attrs->group), attrs->root), x, 0);
}

static int permute(Builder *b, const Node *node, int x) {
    const Attrs *attrs = node->attrs;
    if (!attrs->transfer_count) return build_zeros(b, node->dtype, node->shape);
    if (attrs->group.size == 1) return x;
    Transfer *transfers = arena_array(b->graph->arena, Transfer, attrs->transfer_count);
    Scalar *receives = arena_array(b->graph->arena, Scalar, attrs->group.size);
    for (int i = 0; i < attrs->transfer_count; i++) {
        transfers[i] = (Transfer){.from = attrs->transfers[i].from, .to = attrs->transfers[i].to, .rows = 1};
        receives[transfers[i].to].i = 1;
    }
    Attrs exchange = {.group = attrs->group, .transfer_count = attrs->transfer_count, .transfers = transfers};
    x = build_reshape(b, build_collective(b, OP_EXCHANGE, in_one_slot(b, x), &exchange, node->why), node->shape);
    if (attrs->transfer_count == attrs->group.size) return x;
    int table = build_node(b, OP_CONSTANT, DT_BOOL, SHAPE(attrs->group.size), 0, NULL, &(Attrs){.values = receives});
    return build_where_else(b, build_take(b, table, position_in(b, &attrs->group), 0), x, 0);
}

static int lower(Builder *b, const Node *node, const int *map) {
    b->origin = *node;
    if (node->op == OP_AXIS_INDEX) return position_in(b, &node->attrs->group);
    if (op_table[node->op].class != CLASS_COLLECTIVE || node->op == OP_EXCHANGE) return build_copy(b, node, map);
    int x = map[node->args[0]];
    if (node->op == OP_PERMUTE) return permute(b, node, x);
    if (node->attrs->group.size == 1) return x;
    if (node->op == OP_ALL_GATHER) return all_gather(b, node, x);
    if (node->op == OP_ALL_TO_ALL) return all_to_all(b, node, x);
    return node->op == OP_BROADCAST ? send(b, node, x) : reduction(b, node, x);
}

Graph *lower_collectives(PassContext *context, const Graph *graph) {
    Builder b = build_begin(context->arena, graph);
    int *map = arena_array(context->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        Node node = *graph_node(graph, i);
        if (op_table[node.op].class == CLASS_COLLECTIVE && !node.why)
            node.why = arena_printf(context->arena, "written as '%s'", node.name);
        map[i] = lower(&b, &node, map);
    }
    return build_end(&b, map);
}
