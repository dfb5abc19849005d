/* Grouped and block-scaled products, a group at a time, and routing. */
#include "ir/grouped.h"

#include "ir/build.h"
#include "ir/evaluate/evaluator.h"

#include <string.h>

Tensor scaled_by_blocks(const Evaluator *e, Tensor x, Tensor scales) {
    Tensor each = new_tensor(e, DT_F32, x.shape);
    for (int64_t i = 0, n = tensor_size(&x); i < n; i++) {
        int64_t rest = i, place = 0, stride = 1;
        for (int d = x.shape.rank - 1, s = scales.shape.rank - 1; s >= 0;
             rest /= x.shape.dims[d--], stride *= scales.shape.dims[s--])
            place += rest % x.shape.dims[d] / (x.shape.dims[d] / scales.shape.dims[s]) * stride;
        each.elements[i] = scales.elements[place];
    }
    Dtype dtype = x.dtype;
    x.dtype = DT_F32;
    x = binary(e, OP_MUL, x, each);
    x.dtype = dtype; /* for how tensor cores add its products */
    return x;
}

static void copy_row(Tensor to, int64_t to_row, Tensor from, int64_t from_row) {
    int64_t width = to.shape.dims[to.shape.rank - 1];
    memcpy(to.elements + to_row * width, from.elements + from_row * width, (size_t)width * sizeof(Element));
}

static Tensor rows_of_group(const Evaluator *e, Tensor x, Tensor groups, int64_t group) {
    int64_t count = 0, width = x.shape.dims[x.shape.rank - 1];
    Tensor rows = new_tensor(e, x.dtype, SHAPE(tensor_size(&groups), width));
    x = broadcast_to(e, x, shape_insert(groups.shape, groups.shape.rank, width));
    for (int64_t row = 0; row < tensor_size(&groups); row++)
        if (groups.elements[row].value.i == group) copy_row(rows, count++, x, row);
    return reshaped(rows, SHAPE(count, width));
}

static void allow_anything(Element *elements, int64_t count) {
    for (int64_t i = 0; i < count; i++) elements[i].error = INFINITY;
}

Tensor evaluate_grouped(const Evaluator *e, const Node *node, const Tensor *args) {
    static const Contraction plain = {.a = {0, 2}, .b = {2, 1}, .result = {0, 1}, .result_rank = 2},
                             outer = {.a = {2, 0}, .b = {2, 1}, .result = {0, 1}, .result_rank = 2};
    bool is_outer = node->op == OP_GROUPED_OUTER;
    Tensor x = args[GROUPED_X], w = args[GROUPED_W], result = new_tensor(e, node->dtype, node->shape);
    if (has_block_scales(node))
        x = scaled_by_blocks(e, x, args[GROUPED_X_SCALES]), w = scaled_by_blocks(e, w, args[GROUPED_W_SCALES]);
    Shape wide = is_outer ? w.shape : node->shape;
    Tensor groups = broadcast_to(e, args[GROUPED_GROUPS], shape_remove(wide, wide.rank - 1));
    int64_t width = wide.dims[wide.rank - 1];
    for (int64_t group = 0; group < (is_outer ? node->shape : w.shape).dims[0]; group++) {
        Tensor rows = rows_of_group(e, x, groups, group);
        if (!rows.shape.dims[0]) continue;
        Tensor other = is_outer ? rows_of_group(e, w, groups, group)
                                : reshaped(sliced(e, w, 0, group, 1, 1), shape_remove(w.shape, 0));
        Tensor product = contracted(e, is_outer ? &outer : &plain, rows, other, node->dtype);
        for (int64_t row = 0; is_outer && row < node->shape.dims[1]; row++)
            copy_row(result, group * node->shape.dims[1] + row, product, row);
        for (int64_t row = 0, next = 0; !is_outer && row < tensor_size(&groups); row++)
            if (groups.elements[row].value.i == group) copy_row(result, row, product, next++);
    }
    for (int64_t row = 0; row < tensor_size(&groups); row++) /* such as after a near tie in a router */
        if (groups.elements[row].error)
            allow_anything(result.elements + (is_outer ? 0 : row * width), is_outer ? tensor_size(&result) : width);
    return result;
}

static Tensor route_table(const Evaluator *e, const Routing *r, Tensor groups) {
    Tensor table = filled(e, DT_I32, SHAPE(r->size), (Element){.value.i = -1});
    Element *slots = table.elements, *rows = slots + r->rows_at;
    int64_t next = 0;
    for (int64_t group = 0; group < r->groups; group++, next = round_up(next, r->tile_rows)) {
        slots[r->starts_at + group].value.i = next;
        for (int64_t row = 0; row < r->rows; row++) {
            if (groups.elements[row].value.i != group) continue;
            slots[r->groups_at + next / r->tile_rows].value.i = group;
            slots[row].value.i = next, rows[next++].value.i = row;
        }
    }
    slots[r->starts_at + r->groups].value.i = next;
    while (next < r->slots) rows[next++].value.i = UNUSED_SLOT;
    for (int64_t row = 0; row < r->rows; row++)
        if (groups.elements[row].error) allow_anything(table.elements, r->size);
    return table;
}

Tensor evaluate_routing(const Evaluator *e, const Graph *graph, const Node *node, const Tensor *args) {
    Routing r = routing_of(graph, node->op == OP_ROUTE ? node : route_behind(graph, node, 1));
    if (node->op == OP_ROUTE) return route_table(e, &r, args[0]);
    Tensor result = new_tensor(e, node->dtype, node->shape);
    int64_t each = node->op == OP_DISPATCH ? r.rows / args[0].shape.dims[0] : 1, width = node->shape.dims[1];
    for (int64_t row = 0; row < node->shape.dims[0]; row++) {
        int64_t from = args[1].elements[row + (node->op == OP_DISPATCH ? r.rows_at : 0)].value.i;
        if (from >= 0) copy_row(result, row, args[0], from / each);
        for (int64_t i = 0; from == UNUSED_SLOT && i < width; i++)
            result.elements[row * width + i] = padding_element(node->dtype);
    }
    if (args[1].elements->error) allow_anything(result.elements, tensor_size(&result));
    return result;
}
