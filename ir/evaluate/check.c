/* The two ends of a check: random inputs, and the verdict on a result. */
#include "ir/evaluate/evaluator.h"
#include "lib/random.h"

#include <stdlib.h>

static Scalar draw_value(uint64_t *state, const Port *port) {
    const InputHints *hints = &port->hints;
    Scalar value;
    if (hints->value_count) {
        value = hints->values[random_below(state, hints->value_count)];
    } else if (!dtype_is_float(port->dtype)) {
        double floor = fmax((double)dtype_lowest(port->dtype), -0x1p61);
        double ceiling = fmin((double)dtype_highest(port->dtype) + 1, 0x1p61);
        bool whole = dtype_is_int8(port->dtype); /* any other integer may be an index */
        int64_t low = (int64_t)fmin(fmax(hints->has_range ? hints->low : whole ? floor : 0, floor), ceiling - 1);
        int64_t high = (int64_t)fmin(fmax(hints->has_range ? hints->high : whole ? ceiling : 8, floor), ceiling);
        value.i = low + random_below(state, max64(high - low, 1));
    } else if (hints->has_range) {
        value.f = hints->low + (hints->high - hints->low) * random_fraction(state);
    } else {
        double radius = sqrt(-2 * log(1 - random_fraction(state)));
        value.f = radius * cos(2 * M_PI * random_fraction(state));
    }
    if (dtype_is_float(port->dtype)) value.f = dtype_round(port->dtype, value.f);
    return value;
}

static int by_real(const void *left, const void *right) {
    double a = ((const Element *)left)->value.f, b = ((const Element *)right)->value.f;
    return isnan(a) || isnan(b) ? !!isnan(a) - !!isnan(b) : (a > b) - (a < b);
}

static int by_integer(const void *left, const void *right) {
    int64_t a = ((const Element *)left)->value.i, b = ((const Element *)right)->value.i;
    return (a > b) - (a < b);
}

static void shuffle_indices(uint64_t *state, Element *elements, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t other = random_below(state, i + 1);
        elements[i] = elements[other];
        elements[other].value.i = i;
    }
}

/* Each other part is drawn as the whole was, with a random sign, and the first takes what is left. */
static void split(uint64_t *state, const Port *port, Tensor *input) {
    for (int64_t size = tensor_size(input), i = size; i < size * input->parts; i++) {
        Scalar part = draw_value(state, port), *first = &input->elements[i % size].value;
        if (dtype_is_float(port->dtype)) {
            part.f = !isfinite(part.f) ? 0 : random_below(state, 2) ? part.f : -part.f;
            first->f = dtype_round(port->dtype, first->f - part.f);
        } else {
            first->i = dtype_wrap(port->dtype, (int64_t)((uint64_t)first->i - (uint64_t)part.i));
        }
        input->elements[i].value = part;
    }
}

Tensor *draw_inputs(Arena *arena, const Graph *graph, uint64_t seed) {
    Tensor *inputs = arena_array(arena, Tensor, graph->inputs.count);
    for (int index = 0; index < graph->inputs.count; index++) {
        const Port *port = &graph->inputs.items[index];
        int parts = axes_size(&graph->mesh, &port->sharding.partial);
        int64_t size = shape_elements(&port->shape),
                row = port->shape.rank ? port->shape.dims[port->shape.rank - 1] : 1;
        Element *elements = arena_array(arena, Element, size * parts);
        inputs[index] = (Tensor){port->dtype, port->shape, parts, elements};
        for (int64_t i = 0; i < size; i++) elements[i].value = draw_value(&seed, port);
        for (int64_t i = 0; i < size && port->hints.sorted; i += row)
            qsort(elements + i, (size_t)row, sizeof *elements, dtype_is_float(port->dtype) ? by_real : by_integer);
        FOR_EACH_OF (axis, graph->mesh.axes, graph->mesh.count)
            if (axis->balance == BALANCE_INPUT && axis->balance_input == index) shuffle_indices(&seed, elements, size);
        split(&seed, port, &inputs[index]);
    }
    return inputs;
}

/* How much of its bound an element uses: past 1, it is wrong. */
static double share_of_bound(Dtype dtype, Scalar got, const Element *expected) {
    double a = real_value(dtype, got), b = real_value(dtype, expected->value);
    bool same = dtype_is_float(dtype) ? a == b || a == dtype_round(dtype, b) || (isnan(a) && isnan(b))
                                      : got.i == expected->value.i;
    if (same || isinf(expected->error)) return 0;
    return expected->error && isfinite(a - b) ? fabs(a - b) / expected->error : INFINITY;
}

static const char *value_text(Arena *arena, Dtype dtype, Scalar value) {
    return dtype_is_float(dtype) ? arena_printf(arena, "%.9g", value.f)
                                 : arena_printf(arena, "%lld", (long long)value.i);
}

const char *compare_tensors(Arena *arena, const Tensor *got, const Tensor *expected) {
    Dtype dtype = expected->dtype;
    if (got->dtype != dtype || !shape_equal(&got->shape, &expected->shape))
        return arena_printf(arena, "is %s%s, not %s%s", dtype_name(got->dtype), shape_text(arena, &got->shape),
                            dtype_name(dtype), shape_text(arena, &expected->shape));
    int64_t size = tensor_size(expected), wrong = 0, first = 0, bounded = 0;
    double squares = 0;
    for (int64_t i = 0; i < size; i++) {
        double share = share_of_bound(dtype, got->elements[i].value, &expected->elements[i]);
        if (share > 1 && !wrong++) first = i;
        squares += share * share;
        bounded += expected->elements[i].error > 0;
    }
    if (wrong) {
        Shape index = expected->shape;
        for (int64_t d = index.rank - 1, rest = first; d >= 0; rest /= expected->shape.dims[d--])
            index.dims[d] = rest % expected->shape.dims[d];
        return arena_printf(arena,
                            "%lld of %lld elements are wrong; the first, at %s, is %s and should be %s within %.3g",
                            (long long)wrong, (long long)size, shape_text(arena, &index),
                            value_text(arena, dtype, got->elements[first].value),
                            value_text(arena, dtype, expected->elements[first].value), expected->elements[first].error);
    }
    /* One element may come near its bound, but not most of them. */
    if (!dtype_is_float(dtype) || squares <= 8 + (double)bounded / 4) return NULL;
    return arena_printf(arena,
                        "the elements use %.0f%% of their bounds on average, which is more than rounding explains",
                        100 * sqrt(squares / (double)bounded));
}
