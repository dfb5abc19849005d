/* The evaluator's scans and sorts. Each moves its dim to the end, and works line by line. */
#include "ir/evaluate/evaluator.h"

#include <float.h>
#include <stdlib.h>

/* Its own inverse. */
static Tensor swapped_with_last(const Evaluator *e, Tensor x, int dim) {
    int8_t perm[MAX_DIMS];
    for (int d = 0; d < x.shape.rank; d++)
        perm[d] = (int8_t)(d == dim ? x.shape.rank - 1 : d == x.shape.rank - 1 ? dim : d);
    return permuted(e, x, perm);
}

/* The factors may be multiplied in any grouping, so any run of them may overflow. Equal runs round alike, so errors add
 * in full. */
static void running_products(const Element *x, Element *y, int64_t length) {
    double product = 1, error = 0, largest = 1, smallest = 1; /* the last two, of the runs that end here */
    for (int64_t i = 0; i < length; i++) {
        double size = fabs(x[i].value.f), before = fabs(product);
        bool is_plain = size && isfinite(size);
        largest = is_plain ? fmax(largest, 1) * size : 1, smallest = is_plain ? fmin(smallest, 1) * size : 1;
        product *= x[i].value.f;
        if (error || x[i].error) error = error * (size + x[i].error) + before * x[i].error;
        if (isfinite(product) && (error || dtype_round(DT_F32, product) != product)) error += 0x1p-23 * fabs(product);
        if (isnan(error) || largest > FLT_MAX / 2 || smallest < 2 * FLT_MIN) error = INFINITY;
        y[i] = (Element){.value.f = product, .error = error};
    }
}

Tensor scanned(const Evaluator *e, Op op, Tensor x, int dim) {
    if (dtype_is_float(x.dtype)) x.dtype = DT_F32;
    int64_t length = x.shape.dims[dim];
    if (op == OP_ADD) return swapped_with_last(e, running_sums(e, swapped_with_last(e, x, dim)), dim);
    if (op == OP_MUL && x.dtype == DT_F32) {
        Tensor lines = swapped_with_last(e, x, dim), result = new_tensor(e, x.dtype, lines.shape);
        for (int64_t i = 0; i < tensor_size(&x); i += length)
            running_products(lines.elements + i, result.elements + i, length);
        return swapped_with_last(e, result, dim);
    }
    Tensor *steps = arena_array(e->arena, Tensor, length);
    for (int64_t i = 0; i < length; i++) {
        steps[i] = sliced(e, x, dim, i, 1, 1);
        if (i) steps[i] = binary(e, op, steps[i - 1], steps[i]);
    }
    return concatenated(e, steps, (int)length, dim);
}

/* The key rises in the order that is wanted. A long double holds any i64, and has room beyond a double's infinity. */
typedef struct {
    long double key;
    const Element *value;
    Element position;
} Entry;

static long double key_of(Dtype dtype, Scalar value) {
    if (!dtype_is_float(dtype)) return (long double)value.i;
    return isnan(value.f) ? 0x1p2000L : isinf(value.f) ? copysignl(0x1p1500L, value.f) : value.f;
}

static int by_key(const void *left, const void *right) {
    const Entry *a = left, *b = right;
    if (a->key != b->key) return a->key < b->key ? -1 : 1;
    return (a->position.value.i > b->position.value.i) - (a->position.value.i < b->position.value.i);
}

static int by_size(const void *left, const void *right) {
    long double a = *(const long double *)left, b = *(const long double *)right;
    return (a > b) - (a < b);
}

/* The n-th value lies between the n-th of the lower bounds and the n-th of the upper ones. Its position is open if
 * another element's bounds meet its own, unless both are exact. */
static void bound_entries(const Evaluator *e, const Entry *entries, int64_t count, Element *values,
                          Element *positions) {
    long double *ends = arena_array(e->arena, long double, count);
    for (int side = -1; side <= 1; side += 2) {
        for (int64_t i = 0; i < count; i++) ends[i] = entries[i].key + side * entries[i].value->error;
        long double any = -INFINITY, inexact = -INFINITY; /* how far those on the other side reach */
        for (int64_t passed = 0; passed < count; passed++) {
            int64_t i = side > 0 ? passed : count - 1 - passed;
            double error = entries[i].value->error;
            if (passed && (error ? any : inexact) >= side * entries[i].key - error) positions[i].error = INFINITY;
            any = fmaxl(any, side * ends[i]);
            if (error) inexact = fmaxl(inexact, side * ends[i]);
        }
        qsort(ends, (size_t)count, sizeof *ends, by_size);
        for (int64_t i = 0; i < count; i++)
            values[i].error = fmax(values[i].error, (double)fabsl(ends[i] - entries[i].key));
    }
}

Results ordered(const Evaluator *e, const Attrs *attrs, Tensor x, const Tensor *positions, int64_t size) {
    int dim = attrs->dim, last = x.shape.rank - 1;
    int64_t length = x.shape.dims[dim];
    const Element *given = positions ? swapped_with_last(e, *positions, dim).elements : NULL;
    x = swapped_with_last(e, x, dim);
    Results results = {filled(e, x.dtype, x.shape, padding_element(x.dtype)),
                       filled(e, DT_I32, x.shape, (Element){.value.i = -1})};
    Entry *entries = arena_array(e->arena, Entry, length);
    for (int64_t first = 0; first < tensor_size(&x); first += length) {
        int64_t count = 0;
        for (int64_t i = 0; i < length; i++) {
            const Element *value = &x.elements[first + i];
            Entry entry = {key_of(x.dtype, value->value), value, given ? given[first + i] : (Element){.value.i = i}};
            if (attrs->descending) entry.key = -entry.key;
            if (entry.position.value.i >= 0) entries[count++] = entry;
        }
        qsort(entries, (size_t)count, sizeof *entries, by_key);
        for (int64_t i = 0; i < count; i++) {
            results.first.elements[first + i] = (Element){.value = entries[i].value->value};
            results.second.elements[first + i] = entries[i].position;
        }
        bound_entries(e, entries, count, results.first.elements + first, results.second.elements + first);
    }
    results.first = swapped_with_last(e, sliced(e, results.first, last, 0, size, 1), dim);
    results.second = swapped_with_last(e, sliced(e, results.second, last, 0, size, 1), dim);
    return results;
}
