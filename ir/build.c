#include "ir/build.h"

#include <math.h>

#include <assert.h>

Shape shape_with(Shape shape, int dim, int64_t size) {
    shape.dims[dim] = size;
    return shape;
}

Shape shape_insert(Shape shape, int dim, int64_t size) {
    assert(shape.rank < MAX_DIMS);
    for (int d = shape.rank++; d > dim; d--) shape.dims[d] = shape.dims[d - 1];
    return shape_with(shape, dim, size);
}

Shape shape_remove(Shape shape, int dim) {
    for (int d = dim + 1; d < shape.rank; d++) shape.dims[d - 1] = shape.dims[d];
    shape.dims[--shape.rank] = 0;
    return shape;
}

Shape shape_reduced(Shape shape, uint32_t dims, bool keepdim) {
    Shape result = {0};
    for (int d = 0; d < shape.rank; d++) {
        bool reduced = dims >> d & 1;
        if (!reduced || keepdim) result.dims[result.rank++] = reduced ? 1 : shape.dims[d];
    }
    return result;
}

Shape shape_broadcast(Shape a, Shape b) {
    Shape result = a.rank >= b.rank ? a : b;
    const Shape *shorter = a.rank >= b.rank ? &b : &a;
    int64_t *aligned = result.dims + result.rank - shorter->rank;
    for (int d = 0; d < shorter->rank; d++) aligned[d] = max64(aligned[d], shorter->dims[d]);
    return result;
}

Builder build_begin(Arena *arena, const Graph *from) {
    Graph *graph = graph_like(arena, from);
    graph->nodes.capacity = 2 * from->nodes.count + 16; /* pages that stay untouched cost nothing */
    graph->nodes.items = arena_array(arena, Node, graph->nodes.capacity);
    return (Builder){.graph = graph};
}

Graph *build_end(Builder *b, const int *map) {
    FOR_EACH (port, b->graph->inputs) port->node = map[port->node];
    FOR_EACH (port, b->graph->outputs) port->node = map[port->node];
    return b->graph;
}

int build_copy(Builder *b, const Node *node, const int *map) {
    int few[16];
    int *args = node->arg_count <= COUNT(few) ? few : arena_array(b->graph->arena, int, node->arg_count);
    for (int i = 0; i < node->arg_count; i++) args[i] = map[node->args[i]];
    Node copy = *node;
    copy.args = args;
    return graph_add(b->graph, copy);
}

int build_node(Builder *b, Op op, Dtype dtype, Shape shape, int arg_count, const int *args, const Attrs *attrs) {
    const Node *origin = &b->origin;
    return graph_add(b->graph, (Node){.op = op,
                                      .dtype = dtype,
                                      .shape = shape,
                                      .arg_count = arg_count,
                                      .args = args,
                                      .attrs = attrs ? arena_copy(b->graph->arena, attrs, sizeof *attrs) : NULL,
                                      .name = origin->name,
                                      .pos = origin->pos,
                                      .instance = origin->instance,
                                      .serial = origin->serial,
                                      .stage = origin->stage,
                                      .section = origin->section,
                                      .recompute = origin->recompute,
                                      .backward = origin->backward});
}

static int build_view(Builder *b, Op op, int x, Shape shape, const Attrs *attrs) {
    return build_node(b, op, dtype_of(b, x), shape, 1, &x, attrs);
}

static bool has_shape(const Builder *b, int x, Shape shape) {
    return shape_equal(&graph_node(b->graph, x)->shape, &shape);
}

int build_fill(Builder *b, Dtype dtype, Shape shape, Scalar value) {
    return build_node(b, OP_CONSTANT, dtype, shape, 0, NULL, &(Attrs){.value = value});
}

int build_number(Builder *b, Dtype dtype, double value) {
    if (!dtype_is_float(dtype)) return build_integer(b, dtype, (int64_t)value);
    Attrs attrs = {.value.f = (float)value, .literal = dtype_is_half(dtype)};
    return build_node(b, OP_CONSTANT, dtype, (Shape){0}, 0, NULL, &attrs);
}

int build_integer(Builder *b, Dtype dtype, int64_t value) {
    return build_fill(b, dtype, (Shape){0}, (Scalar){.i = value});
}

int build_count(Builder *b, Dtype dtype, Shape shape, uint32_t dims, int64_t less) {
    int count = build_integer(b, DT_I64, 1);
    for (int d = 0; d < shape.rank; d++)
        if (dims >> d & 1) count = build_with_integer(b, OP_MUL, count, shape.dims[d]);
    if (less) count = build_with_integer(b, OP_MAXIMUM, build_with_integer(b, OP_SUB, count, less), 0);
    return build_cast(b, count, dtype);
}

int build_zeros(Builder *b, Dtype dtype, Shape shape) { return build_fill(b, dtype, shape, (Scalar){.i = 0}); }

int build_iota(Builder *b, Dtype dtype, Shape shape, int dim) {
    return build_node(b, OP_IOTA, dtype, shape, 0, NULL, &(Attrs){.dim = dim});
}

int build_axis_index(Builder *b, const Group *group) {
    return build_node(b, OP_AXIS_INDEX, DT_I32, (Shape){0}, 0, NULL, &(Attrs){.group = *group});
}

int build_unary(Builder *b, Op op, int x) {
    Dtype dtype = op == OP_ORDER_KEY ? DT_I32 : op == OP_FROM_KEY ? DT_F32 : dtype_of(b, x);
    return build_node(b, op, dtype, shape_of(b, x), 1, &x, NULL);
}

int build_binary(Builder *b, Op op, int x, int y) {
    Dtype dtype = op >= OP_EQ && op <= OP_GE ? DT_BOOL : dtype_of(b, x);
    return build_node(b, op, dtype, shape_broadcast(shape_of(b, x), shape_of(b, y)), 2, (int[]){x, y}, NULL);
}

int build_with_number(Builder *b, Op op, int x, double y) {
    return build_binary(b, op, x, build_number(b, dtype_of(b, x), y));
}

int build_with_integer(Builder *b, Op op, int x, int64_t y) {
    return build_binary(b, op, x, build_integer(b, dtype_of(b, x), y));
}

int build_where(Builder *b, int condition, int x, int y) {
    Shape shape = shape_broadcast(shape_of(b, condition), shape_broadcast(shape_of(b, x), shape_of(b, y)));
    return build_node(b, OP_WHERE, dtype_of(b, x), shape, 3, (int[]){condition, x, y}, NULL);
}

int build_where_else(Builder *b, int condition, int x, double otherwise) {
    return build_where(b, condition, x, build_number(b, dtype_of(b, x), otherwise));
}

int build_is_index(Builder *b, int x, int64_t size) {
    int not_negative = build_with_integer(b, OP_GE, x, 0);
    return build_binary(b, OP_AND, not_negative, build_with_integer(b, OP_LT, x, size));
}

int build_clamp(Builder *b, int x, int64_t least, int64_t most) {
    return build_with_integer(b, OP_MINIMUM, build_with_integer(b, OP_MAXIMUM, build_cast(b, x, DT_I64), least), most);
}

int build_cast(Builder *b, int x, Dtype dtype) {
    return dtype_of(b, x) == dtype ? x : build_node(b, OP_CAST, dtype, shape_of(b, x), 1, &x, NULL);
}

int build_soft_cast(Builder *b, int x, Dtype dtype) {
    if (dtype_of(b, x) == dtype || !dtype_is_half(dtype)) return build_cast(b, x, dtype);
    return build_node(b, OP_CAST, dtype, shape_of(b, x), 1, &x, &(Attrs){.soft = true});
}

int build_reduction(Builder *b, Op op, int x, int mask, uint32_t dims, bool keepdim) {
    Attrs attrs = {.dims = dims, .keepdim = keepdim};
    return build_node(b, op, op == OP_ARGMAX ? DT_I64 : dtype_of(b, x), shape_reduced(shape_of(b, x), dims, keepdim),
                      mask == NO_NODE ? 1 : 2, (int[]){x, mask}, &attrs);
}

int build_second_result(Builder *b, int x) {
    const Node *node = graph_node(b->graph, x);
    Dtype dtype = node->op == OP_ATTEND ? DT_F32 : dtype_of(b, node->args[node->op == OP_ORDER]);
    Shape shape = node->shape;
    if (node->op == OP_ATTEND) shape.dims[3] = 2;
    if (node->op == OP_ATTEND_DKV) shape = shape_of(b, node->args[2]);
    Builder beside = {b->graph, *node};
    return build_node(&beside, OP_RESULT, dtype, shape, 1, &x, &(Attrs){.index = 1});
}

int build_scan(Builder *b, Op op, int x, int dim) {
    return build_node(b, op, dtype_of(b, x), shape_of(b, x), 1, &x, &(Attrs){.dim = dim});
}

int build_order(Builder *b, int x, int positions, const Attrs *attrs, int64_t size) {
    return build_node(b, OP_ORDER, dtype_of(b, x), shape_with(shape_of(b, x), attrs->dim, size), 2,
                      (int[]){x, positions}, attrs);
}

int build_identity(Builder *b, int x) { return build_view(b, OP_RESHAPE, x, shape_of(b, x), NULL); }

int build_reshape(Builder *b, int x, Shape shape) {
    assert(shape_elements(&shape) == shape_elements(&graph_node(b->graph, x)->shape));
    return has_shape(b, x, shape) ? x : build_view(b, OP_RESHAPE, x, shape, NULL);
}

int build_along(Builder *b, int x, int dim, int rank) {
    Shape shape = {.rank = rank};
    for (int d = 0; d < rank; d++) shape.dims[d] = d == dim ? shape_of(b, x).dims[0] : 1;
    return build_reshape(b, x, shape);
}

int build_transpose(Builder *b, int x, const int8_t *perm) {
    Shape from = shape_of(b, x), to = from;
    Attrs attrs = {0};
    bool moves = false;
    for (int d = 0; d < from.rank; d++) {
        attrs.perm[d] = perm[d];
        to.dims[d] = from.dims[perm[d]];
        moves |= perm[d] != d;
    }
    return moves ? build_view(b, OP_TRANSPOSE, x, to, &attrs) : x;
}

int build_move_dim(Builder *b, int x, int from, int to) {
    int8_t perm[MAX_DIMS];
    for (int d = 0; d < MAX_DIMS; d++) {
        int other = d - (d > to);
        perm[d] = (int8_t)(d == to ? from : other + (other >= from));
    }
    return build_transpose(b, x, perm);
}

int build_expand(Builder *b, int x, Shape shape) {
    return has_shape(b, x, shape) ? x : build_view(b, OP_EXPAND, x, shape, NULL);
}

int build_slice(Builder *b, int x, int dim, int64_t start, int64_t size) {
    Shape shape = shape_with(shape_of(b, x), dim, size);
    if (has_shape(b, x, shape)) return x;
    return build_view(b, OP_SLICE, x, shape, &(Attrs){.dim = dim, .start = start, .step = 1});
}

int build_pad(Builder *b, int x, int dim, int64_t before, int64_t after) {
    return build_pad_with(b, x, dim, before, after, (Scalar){0});
}

int build_pad_with(Builder *b, int x, int dim, int64_t before, int64_t after, Scalar value) {
    if (!before && !after) return x;
    Shape shape = shape_of(b, x);
    shape.dims[dim] += before + after;
    return build_view(b, OP_PAD, x, shape, &(Attrs){.dim = dim, .start = before, .value = value});
}

int build_resize(Builder *b, int x, int dim, int64_t size) {
    int64_t missing = size - shape_of(b, x).dims[dim];
    return missing > 0 ? build_pad(b, x, dim, 0, missing) : build_slice(b, x, dim, 0, size);
}

int build_fill_out(Builder *b, int x, int dim, int64_t size) {
    if (size <= shape_of(b, x).dims[dim]) return build_resize(b, x, dim, size);
    return build_view(b, OP_PAD, x, shape_with(shape_of(b, x), dim, size), &(Attrs){.dim = dim, .soft = true});
}

int build_dynamic_slice(Builder *b, int x, int start, int dim, int64_t size) {
    return build_node(b, OP_DYNAMIC_SLICE, dtype_of(b, x), shape_with(shape_of(b, x), dim, size), 2, (int[]){x, start},
                      &(Attrs){.dim = dim});
}

int build_gather(Builder *b, int x, int indices, int dim) {
    return build_node(b, OP_GATHER, dtype_of(b, x), shape_of(b, indices), 2, (int[]){x, indices}, &(Attrs){.dim = dim});
}

int build_take(Builder *b, int x, int indices, int dim) {
    Shape shape = shape_remove(shape_of(b, x), dim), index_shape = shape_of(b, indices);
    for (int d = 0; d < index_shape.rank; d++) shape = shape_insert(shape, dim + d, index_shape.dims[d]);
    return build_node(b, OP_TAKE, dtype_of(b, x), shape, 2, (int[]){x, indices}, &(Attrs){.dim = dim});
}

int build_contract(Builder *b, int x, int y, const Contraction *labels, Dtype dtype) {
    Shape left = shape_of(b, x), right = shape_of(b, y), shape = {.rank = labels->result_rank};
    int64_t sizes[INT8_MAX + 1] = {0};
    for (int d = 0; d < left.rank; d++) sizes[labels->a[d]] = left.dims[d];
    for (int d = 0; d < right.rank; d++) sizes[labels->b[d]] = right.dims[d];
    for (int d = 0; d < shape.rank; d++) shape.dims[d] = sizes[labels->result[d]];
    Attrs attrs = {.contraction = arena_copy(b->graph->arena, labels, sizeof *labels)};
    return build_node(b, OP_CONTRACT, dtype, shape, 2, (int[]){x, y}, &attrs);
}

Group group_over(const Mesh *mesh, AxisList axes) { return (Group){.axes = axes, .size = axes_size(mesh, &axes)}; }

int build_collective(Builder *b, Op op, int x, const Attrs *attrs, const char *why) {
    Shape shape = shape_of(b, x);
    if (op == OP_ALL_GATHER) shape.dims[attrs->dim] *= attrs->group.size;
    if (op == OP_REDUCE_SCATTER) shape.dims[attrs->dim] /= attrs->group.size;
    int result = build_view(b, op, x, shape, attrs);
    graph_node(b->graph, result)->why = why;
    return result;
}
