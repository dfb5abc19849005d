/* The evaluator's reductions and contractions. */
#include "ir/evaluate/evaluator.h"

#include <string.h>

/* What a sum of floats needs to bound its own rounding. */
typedef struct {
    int64_t count;
    double size;  /* of the partial sums on the way */
    double mass;  /* no partial sum is larger */
    double grain; /* every term is a multiple of it; 0 if unknown */
} Terms;

static double grain_of(const Element *x) {
    if (x->error || x->value.f * 16 != floor(x->value.f * 16)) return 0;
    return x->addends || x->value.f != floor(x->value.f) ? 1.0 / 16 : 1;
}

static double size_of(const Element *x) { return fmax(fabs(x->value.f), x->addends); }

/* Terms are added in f32 in any order, and partial sums may then travel in `dtype`. Equal terms round the same way each
 * time, so the first few hundred roundings count in full. */
static void finish_sum(const Evaluator *e, Element *sum, Terms terms, Dtype dtype) {
    if (isnan(sum->error) || (!isfinite(sum->value.f) && sum->error)) sum->error = INFINITY;
    if (!isfinite(sum->value.f)) return;
    sum->addends = terms.size;
    if (!sum->error && terms.mass * unit_roundoff(dtype) <= terms.grain && terms.grain) {
        sum->addends = terms.mass;
        return;
    }
    double count = (double)terms.count;
    sum->error = hypot(sum->error, (fmin(count, 256) + 5 * sqrt(count)) * unit_roundoff(DT_F32) * terms.size);
    allow_rounding(sum, dtype, e->hops / 2.0);
}

typedef struct {
    Element sum;
    Terms terms;
    double squares;
} Tally;

/* The terms' errors add in full here, as they may well be copies of one. */
static void add_term(Tally *tally, const Element *x, Dtype dtype) {
    Element *sum = &tally->sum;
    Terms *terms = &tally->terms;
    sum->error += x->error;
    terms->count++;
    if (!dtype_is_float(dtype)) {
        sum->value.i = (int64_t)((uint64_t)sum->value.i + (uint64_t)x->value.i);
        return;
    }
    sum->value.f += x->value.f;
    tally->squares += size_of(x) * size_of(x);
    terms->mass += size_of(x);
    terms->size = fmax(terms->size, fabs(sum->value.f));
    terms->grain = fmin(terms->grain, grain_of(x));
}

static Element total_of(const Evaluator *e, Tally tally, Dtype dtype) {
    tally.terms.size = fmax(tally.terms.size, sqrt(tally.squares));
    if (dtype_is_float(dtype)) finish_sum(e, &tally.sum, tally.terms, dtype);
    return dtype_is_integer(dtype) ? wrapped(tally.sum, dtype) : tally.sum;
}

static Element sum_of(const Evaluator *e, const Element *row, int64_t count, Dtype dtype) {
    Tally tally = {.terms.grain = 1};
    FOR_EACH_OF (x, row, count) add_term(&tally, x, dtype);
    return total_of(e, tally, dtype);
}

Tensor running_sums(const Evaluator *e, Tensor rows) {
    Tensor result = new_tensor(e, rows.dtype, rows.shape);
    Tally tally = {0};
    for (int64_t i = 0, n = tensor_size(&rows); i < n; i++) {
        if (i % rows.shape.dims[rows.shape.rank - 1] == 0) tally = (Tally){.terms.grain = 1};
        add_term(&tally, &rows.elements[i], rows.dtype);
        result.elements[i] = total_of(e, tally, rows.dtype);
        result.elements[i].addends = 0; /* no rank holds a part of it */
    }
    return result;
}

static bool gives_index(Op op) { return op == OP_ARGMAX || op == OP_ARGMIN; }

static bool beats(Op op, Dtype dtype, Scalar a, Scalar b) {
    bool least = op == OP_MIN || op == OP_ARGMIN;
    if (!dtype_is_float(dtype)) return least ? a.i < b.i : a.i > b.i;
    return !isnan(b.f) && (isnan(a.f) || (least ? a.f < b.f : a.f > b.f));
}

static Element identity_of(Op op, Dtype dtype) {
    if (op == OP_SUM || op == OP_ARGMAX) return (Element){0};
    if (dtype_is_float(dtype)) return (Element){.value.f = op == OP_MIN ? INFINITY : -INFINITY};
    return (Element){.value.i = op == OP_MIN ? dtype_highest(dtype) : dtype_lowest(dtype)};
}

/* Any element whose bound reaches that of the best may be the winner. `places` are the elements' indices. */
static Element extreme_of(Op op, const Element *row, const int64_t *places, int64_t count, Dtype dtype) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (beats(op, dtype, row[i].value, row[best].value)) best = i;
    Element result = {.value = gives_index(op) ? (Scalar){.i = places[best]} : row[best].value};
    for (int64_t i = 0; i < count; i++) {
        double gap = i == best ? 0 : fabs(real_value(dtype, row[i].value) - real_value(dtype, row[best].value));
        double slack = row[i].error + row[best].error;
        if (isinf(slack))
            result.error = INFINITY;
        else if (!gives_index(op))
            result.error = fmax(result.error, row[i].error - gap);
        else if (slack && gap <= slack)
            result.error = fmax(result.error, fabs((double)(places[i] - places[best])));
    }
    return result;
}

Tensor reduced(const Evaluator *e, Op op, Tensor x, const Tensor *mask, uint32_t dims) {
    Shape shape = x.shape;
    int8_t perm[MAX_DIMS], placed = 0;
    for (unsigned last = 0; last < 2; last++)
        for (int d = 0; d < shape.rank; d++)
            if ((dims >> d & 1) == last) perm[placed++] = (int8_t)d, shape.dims[d] = last ? 1 : shape.dims[d];
    Tensor result = new_tensor(e, gives_index(op) ? DT_I64 : x.dtype, shape);
    const Element *next = permuted(e, x, perm).elements;
    const Element *keep = mask ? permuted(e, broadcast_to(e, *mask, x.shape), perm).elements : NULL;
    int64_t rows = tensor_size(&result), length = tensor_size(&x) / rows,
            *places = arena_array(e->arena, int64_t, length);
    Element *row = arena_array(e->arena, Element, length);
    FOR_EACH_OF (out, result.elements, rows) {
        int64_t count = 0;
        bool uncertain = false;
        for (int64_t i = 0; i < length; i++, next++) {
            uncertain |= keep && keep->error;
            if (!keep || keep++->value.i) places[count] = i, row[count++] = *next;
        }
        *out = !count         ? identity_of(op, x.dtype)
               : op == OP_SUM ? sum_of(e, row, count, x.dtype)
                              : extreme_of(op, row, places, count, x.dtype);
        if (uncertain) out->error = INFINITY;
    }
    return result;
}

Tensor combined(const Evaluator *e, ReduceOp how, const Tensor *parts, int count) {
    if (count == 1) return parts[0];
    Tensor *rows = arena_array(e->arena, Tensor, count);
    for (int i = 0; i < count; i++) rows[i] = reshaped(parts[i], (Shape){2, {1, tensor_size(&parts[i])}});
    Op op = how == REDUCE_MAX ? OP_MAX : how == REDUCE_MIN ? OP_MIN : OP_SUM;
    Tensor total = reshaped(reduced(e, op, concatenated(e, rows, count, 0), NULL, 1), parts[0].shape);
    for (int64_t i = 0; op == OP_SUM && dtype_is_float(total.dtype) && i < tensor_size(&total); i++) {
        bool negative = true; /* ranks add to the first one's part, and not to 0, so that a -0 stays */
        for (int part = 0; part < count; part++) negative &= !!signbit(parts[part].elements[i].value.f);
        if (negative) total.elements[i].value.f = -fabs(total.elements[i].value.f);
    }
    return how == REDUCE_MEAN ? binary(e, OP_DIV, total, real_scalar(e, count)) : total;
}

/* An operand of a contraction as [batch, rows, depth], in the forms that the dot products below need. */
typedef enum { VALUES, SQUARES, ERRORS, SIGNED_ERRORS, SQUARED_ERRORS, FORM_COUNT } Form;
typedef struct {
    double *forms[FORM_COUNT], grain;
    int64_t batch, rows, depth;
    bool exact;
} Factor;

static bool has_label(const int8_t *labels, int count, int label) { return memchr(labels, label, (size_t)count); }

/* Appends x's free labels to `order`, which begins with those of the batch. */
static Factor arrange(const Evaluator *e, Tensor x, const int8_t *labels, const int8_t *roles, int8_t *order,
                      int *ordered) {
    enum { BATCH = 7, DEPTH = 3 };
    int8_t perm[MAX_DIMS] = {0}, placed = 0;
    int64_t sizes[3] = {1, 1, 1};
    for (int part = 0; part < 3; part++)
        for (int label = 0; label <= INT8_MAX; label++) {
            const int8_t *at = memchr(labels, label, (size_t)x.shape.rank);
            if (!at || part != (roles[label] == BATCH ? 0 : roles[label] == DEPTH ? 2 : 1)) continue;
            perm[placed++] = (int8_t)(at - labels);
            sizes[part] *= x.shape.dims[at - labels];
            if (part < 2 && !has_label(order, *ordered, label)) order[(*ordered)++] = (int8_t)label;
        }
    Factor factor = {.grain = 1, .batch = sizes[0], .rows = sizes[1], .depth = sizes[2], .exact = true};
    int64_t count = tensor_size(&x);
    const Element *elements = permuted(e, x, perm).elements;
    for (int form = 0; form < FORM_COUNT; form++) factor.forms[form] = arena_array(e->arena, double, count);
    for (int64_t i = 0; i < count; i++) {
        const Element *at = &elements[i];
        factor.forms[VALUES][i] = at->value.f;
        factor.forms[SQUARES][i] = pow(size_of(at) + at->error / BOUND_DEVIATIONS, 2);
        factor.forms[ERRORS][i] = at->error;
        factor.forms[SIGNED_ERRORS][i] = copysign(at->error, at->value.f);
        factor.forms[SQUARED_ERRORS][i] = at->error * at->error;
        factor.grain = fmin(factor.grain, grain_of(at));
        factor.exact &= !at->error;
    }
    return factor;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sums[4] = {0};
    int64_t k = 0;
    for (; k + 4 <= count; k += 4)
        for (int lane = 0; lane < 4; lane++) sums[lane] += a[k + lane] * b[k + lane];
    for (; k < count; k++) sums[0] += a[k] * b[k];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* The errors of x's row may be independent, or share one offset, or share one factor: the largest counts. */
static double error_through(const Factor *x, int64_t row, const Factor *y, int64_t other) {
    if (x->exact) return 0;
    double independent = sqrt(dot(x->forms[SQUARED_ERRORS] + row, y->forms[SQUARES] + other, x->depth));
    double offset = dot(x->forms[ERRORS] + row, y->forms[VALUES] + other, x->depth);
    double factor = dot(x->forms[SIGNED_ERRORS] + row, y->forms[VALUES] + other, x->depth);
    return isnan(independent) ? INFINITY : fmax(independent, fmax(fabs(offset), fabs(factor)));
}

/* Sums an operand over the labels that it alone has, and drops them. */
static Tensor sum_own_labels(const Evaluator *e, Tensor x, int8_t *labels, const int8_t *roles) {
    uint32_t dims = 0;
    Shape shape = {0};
    for (int d = 0; d < x.shape.rank; d++) {
        if (roles[labels[d]] < 3)
            dims |= 1u << d;
        else
            labels[shape.rank] = labels[d], shape.dims[shape.rank++] = x.shape.dims[d];
    }
    return dims ? reshaped(reduced(e, OP_SUM, x, NULL, dims), shape) : x;
}

Tensor contracted(const Evaluator *e, const Contraction *given, Tensor a, Tensor b, Dtype dtype) {
    Contraction spec = *given;
    int8_t roles[INT8_MAX + 1] = {0}, order[2 * MAX_DIMS], perm[MAX_DIMS] = {0}; /* a role has a bit for each term */
    int64_t sizes[INT8_MAX + 1] = {0};
    for (int d = 0; d < a.shape.rank; d++) roles[spec.a[d]] |= 1, sizes[spec.a[d]] = a.shape.dims[d];
    for (int d = 0; d < b.shape.rank; d++) roles[spec.b[d]] |= 2, sizes[spec.b[d]] = b.shape.dims[d];
    for (int d = 0; d < spec.result_rank; d++) roles[spec.result[d]] |= 4;
    Shape shape = {0};
    Factor x = arrange(e, sum_own_labels(e, a, spec.a, roles), spec.a, roles, order, &shape.rank);
    Factor y = arrange(e, sum_own_labels(e, b, spec.b, roles), spec.b, roles, order, &shape.rank);
    for (int d = 0; d < shape.rank; d++) {
        shape.dims[d] = sizes[order[d]];
        perm[d] = (int8_t)((int8_t *)memchr(order, spec.result[d], (size_t)shape.rank) - order);
    }
    /* An operand's own labels may also be summed last, with the products. */
    int64_t own = max64(tensor_size(&a) / (x.batch * x.rows * x.depth), tensor_size(&b) / (y.batch * y.rows * y.depth));
    Tensor result = new_tensor(e, dtype, shape);
    for (int64_t i = 0, n = tensor_size(&result); i < n; i++) {
        int64_t row = i / y.rows * x.depth, column = (i / y.rows / x.rows * y.rows + i % y.rows) * x.depth;
        Element *sum = &result.elements[i];
        sum->value.f = dot(x.forms[VALUES] + row, y.forms[VALUES] + column, x.depth);
        sum->error = hypot(error_through(&x, row, &y, column), error_through(&y, column, &x, row));
        double squares = dot(x.forms[SQUARES] + row, y.forms[SQUARES] + column, x.depth);
        Terms terms = {x.depth * own, fmax(fabs(sum->value.f), sqrt(squares)), ceil(sqrt(squares * (double)x.depth)),
                       x.grain * y.grain};
        if (dtype_is_fp8(a.dtype))
            sum->error = hypot(sum->error, 0x1p-9 * terms.size); /* tensor cores keep 13 or 14 bits */
        if (dtype_is_fp8(a.dtype) && isnan(sum->value.f) && x.exact && y.exact) sum->error = 0;
        finish_sum(e, sum, terms, dtype);
    }
    return permuted(e, result, perm);
}
