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
    return shape_with(shape, dim, shape.dims[dim] / window->digits.size * window->count);
}

int build_window(Builder *b, int x, const Window *window) {
    const Digits *digits = &window->digits;
    if (digits->dim == NO_DIM) return x;
    Shape whole = shape_of(b, x), apart = shape_with(whole, digits->dim, digits->size);
    int64_t outer = whole.dims[digits->dim] / digits->size / digits->inner;
    if (digits->inner > 1) apart = shape_insert(apart, digits->dim + 1, digits->inner);
    if (outer > 1) apart = shape_insert(apart, digits->dim, outer);
    int dim = digits->dim + (outer > 1);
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
