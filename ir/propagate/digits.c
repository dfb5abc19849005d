#include "ir/propagate/digits.h"

int factor_of_digits(const Node *node, const Rule *rule, int operand, const Digits *digits) {
    int factor = rule->dims[operand][digits->dim].factor;
    if (factor == NO_FACTOR || node->sharding || op_table[node->op].class == CLASS_PIPELINE) return NO_FACTOR;
    if (is_update(node) && factor == node->attrs->dim) return NO_FACTOR;
    return rule->factors[factor].kind == FACTOR_SHIFTED ? NO_FACTOR : factor;
}

bool follow_digits(const Graph *graph, const Node *node, const Rule *rule, int from, const Digits *digits, int to,
                   Digits *found) {
    const DimUse *source = &rule->dims[from][digits->dim];
    const Shape *shape = to == RESULT ? &node->shape : &graph_arg(graph, node, to)->shape;
    int64_t inner = digits->inner * source->inner;
    bool lacks = true;
    *found = (Digits){.dim = NO_DIM};
    for (int d = 0; d < shape->rank; d++) {
        const DimUse *use = &rule->dims[to][d];
        if (use->factor != source->factor) continue;
        lacks = false;
        if (inner % use->inner == 0 && shape->dims[d] % (inner / use->inner * digits->size) == 0)
            *found = (Digits){d, inner / use->inner, digits->size};
    }
    return lacks || found->dim != NO_DIM;
}

Shape shape_within(Shape shape, const Window *window) {
    int dim = window->digits.dim;
    if (window->batching == JOINT_LIST) shape.dims[window->batch.dim] /= window->batch.size;
    return shape_with(shape, dim, shape.dims[dim] / window->digits.size * window->count);
}

/* Gives the digits a dim of their own, and returns it. */
static int set_apart(Shape *shape, const Digits *digits) {
    int64_t outer = shape->dims[digits->dim] / digits->size / digits->inner;
    *shape = shape_with(*shape, digits->dim, digits->size);
    if (digits->inner > 1) *shape = shape_insert(*shape, digits->dim + 1, digits->inner);
    if (outer > 1) *shape = shape_insert(*shape, digits->dim, outer);
    return digits->dim + (outer > 1);
}

/* The same for a window's digits and its batch. */
static int set_both_apart(Shape *shape, const Window *window, int *batch_dim) {
    const Digits *rows = &window->digits, *batch = &window->batch;
    bool batch_is_minor = batch->dim == rows->dim ? batch->inner < rows->inner : batch->dim > rows->dim;
    Digits major = batch_is_minor ? *rows : *batch, minor = batch_is_minor ? *batch : *rows;
    int minor_dim = set_apart(shape, &minor), rank = shape->rank;
    if (major.dim == minor.dim) major.inner /= minor.inner * minor.size;
    int major_dim = set_apart(shape, &major);
    minor_dim += shape->rank - rank;
    *batch_dim = batch_is_minor ? minor_dim : major_dim;
    return batch_is_minor ? major_dim : minor_dim;
}

static int build_batched(Builder *b, int x, const Window *window) {
    Shape apart = shape_of(b, x);
    int batch_dim, dim = set_both_apart(&apart, window, &batch_dim), indices = window->dynamic_start;
    int64_t batch = window->batch.size, count = window->count;
    x = build_reshape(b, x, apart);
    if (window->batching == JOINT_LIST) {
        dim -= batch_dim < dim;
        Shape joined = shape_with(shape_remove(apart, batch_dim), dim, batch * window->digits.size);
        x = build_reshape(b, build_move_dim(b, x, batch_dim, dim), joined);
        return build_take(b, x, build_reshape(b, indices, SHAPE(count)), dim);
    }
    bool by_rows = window->batching == LISTS_BY_ROWS;
    if (by_rows != (batch_dim < dim))
        indices =
            build_move_dim(b, build_reshape(b, indices, by_rows ? SHAPE(batch, count) : SHAPE(count, batch)), 0, 1);
    Shape picked = shape_with(apart, dim, count);
    indices = build_reshape(b, indices, shape_reduced(picked, ~(1u << dim | 1u << batch_dim), true));
    return build_gather(b, x, build_expand(b, indices, picked), dim);
}

int build_window(Builder *b, int x, const Window *window) {
    if (window->digits.dim == NO_DIM) return x;
    Shape whole = shape_of(b, x), apart = whole;
    if (window->batch.size) return build_reshape(b, build_batched(b, x, window), shape_within(whole, window));
    int dim = set_apart(&apart, &window->digits);
    x = build_reshape(b, x, apart);
    if (window->is_listed)
        return build_reshape(b, build_take(b, x, build_reshape(b, window->dynamic_start, SHAPE(window->count)), dim),
                             shape_within(whole, window));
    x = window->dynamic_start != NO_NODE
            ? build_dynamic_slice(b, x, window->dynamic_start, dim, window->count)
            : build_node(b, OP_SLICE, dtype_of(b, x), shape_with(apart, dim, window->count), 1, &x,
                         &(Attrs){.dim = dim, .start = window->start, .step = window->step, .soft = window->is_chunk});
    return build_reshape(b, x, shape_within(whole, window));
}
