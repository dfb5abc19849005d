/* The evaluator's view of many ranks: their blocks of whole tensors, and the collectives between them. */
#include "ir/evaluate/evaluator.h"

#include <string.h>

static Tensor part_of(const Evaluator *e, Tensor x, int dim, int part, int parts) {
    int64_t size = x.shape.dims[dim] / parts;
    return sliced(e, x, dim, part * size, size, 1);
}

static Tensor transferred(const Evaluator *e, const Node *node, const Tensor *members, int position) {
    bool whole = node->op == OP_PERMUTE;
    Tensor result = filled(e, node->dtype, node->shape, whole ? (Element){0} : padding_element(node->dtype));
    int64_t row = whole ? 0 : tensor_size(&result) / node->shape.dims[0];
    for (int i = 0; i < node->attrs->transfer_count; i++) {
        const Transfer *t = &node->attrs->transfers[i];
        if (t->to != position) continue;
        if (whole) return members[t->from];
        memcpy(result.elements + t->to_row * row, members[t->from].elements + t->from_row * row,
               (size_t)(t->rows * row) * sizeof(Element));
    }
    return result;
}

Tensor evaluate_collective(const Evaluator *e, const Node *node, const Tensor *members, int position) {
    const Attrs *attrs = node->attrs;
    int size = attrs->group.size;
    if (node->op == OP_BROADCAST) return members[attrs->root];
    if (node->op == OP_ALL_GATHER) return concatenated(e, members, size, attrs->dim);
    if (node->op == OP_PERMUTE || node->op == OP_EXCHANGE) return transferred(e, node, members, position);
    if (node->op == OP_REDUCE && position != attrs->root) return new_tensor(e, node->dtype, node->shape);
    if (node->op == OP_REDUCE || node->op == OP_ALL_REDUCE) return combined(e, attrs->reduce, members, size);
    Tensor *parts = arena_array(e->arena, Tensor, size);
    for (int i = 0; i < size; i++) parts[i] = part_of(e, members[i], attrs->dim, position, size);
    return node->op == OP_ALL_TO_ALL ? concatenated(e, parts, size, attrs->concat_dim)
                                     : combined(e, attrs->reduce, parts, size);
}

/* The index in the whole tensor of position `i` in a rank's block, or -1 in the padding. */
static int64_t whole_index(const Mesh *mesh, const Tensor *inputs, const Port *port, int dim, int rank, int64_t i) {
    const AxisList *axes = &port->sharding.dims[dim];
    int64_t size = port->shape.dims[dim], block = ceil_div(size, axes_size(mesh, axes));
    int64_t position = axes_position(mesh, axes, rank), index = position * block + i;
    if (index >= size) return -1;
    const Axis *axis = axes->count == 1 ? &mesh->axes[axes->axes[0]] : NULL;
    if (!axis || axis->balance == BALANCE_NONE) return index;
    if (axis->balance == BALANCE_INPUT) return inputs[axis->balance_input].elements[index].value.i;
    int64_t half = block / 2;
    return i < half ? position * half + i : size - (position + 1) * half + (i - half);
}

/* For each element of a rank's block, its offset in the whole tensor, or -1. */
static const int64_t *whole_offsets(const Evaluator *e, const Graph *graph, const Tensor *inputs, const Port *port,
                                    int rank) {
    Shape local = port_local_shape(&graph->mesh, port);
    int64_t *offsets = arena_array(e->arena, int64_t, shape_elements(&local)), count = 1;
    int64_t stride = 1;
    for (int d = local.rank - 1; d >= 0; count *= local.dims[d], stride *= port->shape.dims[d--])
        for (int64_t i = local.dims[d] - 1; i >= 0; i--) { /* backwards, as the first run is the pattern for all */
            int64_t index = whole_index(&graph->mesh, inputs, port, d, rank, i);
            for (int64_t j = 0; j < count; j++)
                offsets[i * count + j] = index < 0 || offsets[j] < 0 ? -1 : offsets[j] + index * stride;
        }
    return offsets;
}

Tensor cut_block(const Evaluator *e, const Graph *graph, const Tensor *inputs, int input, int rank) {
    const Port *port = &graph->inputs.items[input];
    const Tensor *whole = &inputs[input];
    const int64_t *offsets = whole_offsets(e, graph, inputs, port, rank);
    int part = axes_position(&graph->mesh, &port->sharding.partial, rank);
    Tensor block = new_tensor(e, port->dtype, port_local_shape(&graph->mesh, port));
    for (int64_t i = 0, n = tensor_size(&block), size = tensor_size(whole); i < n; i++) {
        if (offsets[i] < 0)
            block.elements[i] = padding_element(port->dtype);
        else if (!part || part < whole->parts)
            block.elements[i] = whole->elements[part * size + offsets[i]];
    }
    return block;
}

bool join_blocks(const Evaluator *e, const Graph *graph, const Tensor *inputs, const Port *port, const Tensor *blocks,
                 Tensor *whole, Diag *diag) {
    int count = axes_size(&graph->mesh, &port->sharding.partial);
    Tensor *parts = arena_array(e->arena, Tensor, count);
    int64_t size = shape_elements(&port->shape);
    bool *written = arena_array(e->arena, bool, count *size);
    for (int part = 0; part < count; part++) parts[part] = new_tensor(e, port->dtype, port->shape);
    for (int rank = 0; rank < mesh_ranks(&graph->mesh); rank++) {
        if (!blocks[rank].elements) continue;
        int part = axes_position(&graph->mesh, &port->sharding.partial, rank);
        const int64_t *offsets = whole_offsets(e, graph, inputs, port, rank);
        for (int64_t i = 0, n = tensor_size(&blocks[rank]); i < n; i++) {
            if (offsets[i] < 0) continue;
            Element *kept = &parts[part].elements[offsets[i]], next = blocks[rank].elements[i];
            bool again = written[part * size + offsets[i]];
            double a = real_value(port->dtype, kept->value), b = real_value(port->dtype, next.value);
            if (again && kept->value.i != next.value.i && !(isnan(a) && isnan(b)))
                return error_at(
                    diag, port->pos,
                    "the ranks disagree on '%s': rank %d has %.9g where another has %.9g; shard it, or make it partial",
                    port->name, rank, b, a);
            if (!again || next.error > kept->error) *kept = next;
            written[part * size + offsets[i]] = true;
        }
    }
    *whole = combined(e, REDUCE_SUM, parts, count);
    return true;
}
