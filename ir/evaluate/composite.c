/* The evaluator's larger ops, straight from their definitions and not by way of decompose. Each works in f32 and may
 * round its result. */
#include "ir/attention.h"
#include "ir/evaluate/evaluator.h"
#include "ir/grouped.h"

#include <string.h>

static Tensor wide(Tensor x) {
    x.dtype = DT_F32;
    return x;
}

static Tensor apply(const Evaluator *e, Op op, Tensor a, double b) { return binary(e, op, a, real_scalar(e, b)); }

/* A constant that a kernel holds as an f32. */
static Tensor apply_rounded(const Evaluator *e, Op op, Tensor a, double b) {
    return binary(e, op, a, converted(e, real_scalar(e, b), DT_F32, true));
}

static Tensor mean_of(const Evaluator *e, Tensor x, const Tensor *mask, uint32_t dims) {
    Tensor sum = reduced(e, OP_SUM, x, mask, dims);
    int64_t each = tensor_size(&x) / tensor_size(&sum);
    Tensor count = real_scalar(e, (double)each);
    if (mask)
        count = apply(e, OP_MAXIMUM, reduced(e, OP_SUM, broadcast_to(e, real_scalar(e, 1), x.shape), mask, dims), 1);
    return binary(e, OP_MUL, sum, binary(e, OP_DIV, real_scalar(e, 1), count));
}

/* A running mean is rounded at each element, however exact the data, and an infinity turns it into NaN or not. */
static Results moments(const Evaluator *e, Tensor x, const Tensor *mask, uint32_t dims) {
    Tensor mean = mean_of(e, x, mask, dims), largest = reduced(e, OP_MAX, unary(e, OP_ABS, x), mask, dims);
    for (int64_t i = 0, n = tensor_size(&mean); i < n; i++) {
        double size = largest.elements[i].value.f;
        if (size > 0) mean.elements[i].error = hypot(mean.elements[i].error, 0x1p-20 * size);
    }
    Tensor deviation = binary(e, OP_SUB, x, mean);
    return (Results){mean, reduced(e, OP_SUM, binary(e, OP_MUL, deviation, deviation), mask, dims)};
}

/* What to subtract before exp. No result depends on which value that is, so it has no error. */
static Tensor shift_for(const Evaluator *e, Tensor largest, bool even_if_empty) {
    Tensor shift = new_tensor(e, DT_F32, largest.shape);
    for (int64_t i = 0, n = tensor_size(&shift); i < n; i++)
        if (even_if_empty || largest.elements[i].value.f != -INFINITY)
            shift.elements[i].value = largest.elements[i].value;
    return shift;
}

static Results max_sum_exp(const Evaluator *e, Tensor x, const Tensor *mask, uint32_t dims) {
    Tensor largest = reduced(e, OP_MAX, x, mask, dims), shift = shift_for(e, largest, false);
    for (int64_t i = 0, n = tensor_size(&shift); i < n; i++) shift.elements[i].error = largest.elements[i].error;
    return (Results){largest, reduced(e, OP_SUM, unary(e, OP_EXP, binary(e, OP_SUB, x, shift)), mask, dims)};
}

typedef struct {
    Tensor shift, shifted, exps, sum;
} Softmax;

static Softmax softmax_parts(const Evaluator *e, Tensor x, int dim, bool empty_is_nan) {
    Softmax parts = {.shift = shift_for(e, reduced(e, OP_MAX, x, NULL, 1u << dim), empty_is_nan)};
    parts.shifted = binary(e, OP_SUB, x, parts.shift);
    parts.exps = unary(e, OP_EXP, parts.shifted);
    parts.sum = reduced(e, OP_SUM, parts.exps, NULL, 1u << dim);
    return parts;
}

static Tensor log_sum_exp(const Evaluator *e, const Softmax *parts) {
    return binary(e, OP_ADD, unary(e, OP_LOG, parts->sum), parts->shift);
}

static Tensor cross_entropy(const Evaluator *e, Tensor logits, Tensor labels) {
    int dim = logits.shape.rank - 1;
    Softmax parts = softmax_parts(e, logits, dim, true);
    labels = reshaped(labels, parts.sum.shape);
    Tensor loss = binary(e, OP_SUB, log_sum_exp(e, &parts), gathered(e, logits, labels, dim));
    for (int64_t i = 0, n = tensor_size(&loss); i < n; i++) {
        const Element *label = &labels.elements[i];
        if (label->value.i < 0 || label->value.i >= logits.shape.dims[dim]) loss.elements[i] = (Element){0};
        if (label->error) loss.elements[i].error = INFINITY;
    }
    return loss;
}

static Tensor normalised(const Evaluator *e, const Node *node, const Tensor *args) {
    Tensor x = wide(args[0]), variance;
    uint32_t last = 1u << (x.shape.rank - 1);
    if (node->op == OP_LAYER_NORM) {
        Results both = moments(e, x, NULL, last);
        variance = apply(e, OP_DIV, both.second, (double)x.shape.dims[x.shape.rank - 1]);
        x = binary(e, OP_SUB, x, both.first);
    } else {
        variance = mean_of(e, binary(e, OP_MUL, x, x), NULL, last);
    }
    x = binary(e, OP_MUL, x, unary(e, OP_RSQRT, apply_rounded(e, OP_ADD, variance, node->attrs->eps)));
    if (node->arg_count > 1) x = binary(e, OP_MUL, x, args[1]);
    return node->arg_count > 2 ? binary(e, OP_ADD, x, args[2]) : x;
}

/* Each term is a string of labels. */
static Tensor product(const Evaluator *e, const char *a_term, Tensor a, const char *b_term, Tensor b, const char *term,
                      Dtype dtype) {
    Contraction spec = {.result_rank = (int8_t)strlen(term)};
    memcpy(spec.a, a_term, strlen(a_term));
    memcpy(spec.b, b_term, strlen(b_term));
    memcpy(spec.result, term, strlen(term));
    return contracted(e, &spec, a, b, dtype);
}

static Tensor as_matrices(const Evaluator *e, Tensor x, Shape batch) {
    int64_t rows = x.shape.dims[x.shape.rank - 2], columns = x.shape.dims[x.shape.rank - 1];
    batch.dims[batch.rank - 2] = rows, batch.dims[batch.rank - 1] = columns;
    return reshaped(broadcast_to(e, x, batch), (Shape){3, {shape_elements(&batch) / rows / columns, rows, columns}});
}

static Tensor evaluate_product(const Evaluator *e, const Node *node, const Tensor *args) {
    Tensor a = args[0], b = args[1], result;
    Dtype dtype = node->arg_count == 4 ? DT_F32 : node->dtype;
    bool by_blocks = node->arg_count == 4 && node->op != OP_CONTRACT &&
                     are_block_scales(&a.shape, &b.shape, &args[2].shape, &args[3].shape);
    if (by_blocks) a = scaled_by_blocks(e, a, args[2]), b = scaled_by_blocks(e, b, args[3]);
    if (node->op == OP_LINEAR) {
        a = reshaped(a, (Shape){2, {tensor_size(&a) / b.shape.dims[1], b.shape.dims[1]}});
        result = product(e, "mk", a, "nk", b, "mn", dtype);
        if (node->arg_count > 2) result = binary(e, OP_ADD, result, args[2]);
    } else if (node->attrs->contraction) {
        result = contracted(e, node->attrs->contraction, a, b, dtype);
    } else {
        result = product(e, "bmk", as_matrices(e, a, node->shape), "bkn", as_matrices(e, b, node->shape), "bmn", dtype);
    }
    result = reshaped(result, node->shape);
    if (node->arg_count < 4) return result;
    if (!by_blocks) result = binary(e, OP_MUL, binary(e, OP_MUL, result, args[2]), args[3]);
    return converted(e, result, node->dtype, true);
}

static Tensor positions(const Evaluator *e, int64_t count, int64_t first) {
    Tensor result = new_tensor(e, DT_I32, (Shape){1, {count}});
    for (int64_t i = 0; i < count; i++) result.elements[i].value.i = first + i;
    return result;
}

/* Which keys each query sees: bool [B, H, S, T]. */
static Tensor visible(const Evaluator *e, const Node *node, const Tensor *args, Shape scores) {
    int64_t queries = scores.dims[2], keys = scores.dims[3];
    AttendOperands at = attend_operands(node);
    Tensor seen = at.mask ? args[at.mask] : filled(e, DT_BOOL, (Shape){0}, (Element){.value.i = 1});
    if (at.bias) {
        Tensor finite = new_tensor(e, DT_BOOL, args[at.bias].shape);
        for (int64_t i = 0, n = tensor_size(&finite); i < n; i++)
            finite.elements[i].value.i = args[at.bias].elements[i].value.f != -INFINITY;
        seen = binary(e, OP_AND, seen, finite);
    }
    if (node->attrs->causal) {
        Tensor of_queries = node->op == OP_ATTENTION ? positions(e, queries, keys - queries) : args[at.query_positions];
        Tensor of_keys = node->op == OP_ATTENTION ? positions(e, keys, 0) : args[at.key_positions];
        seen = binary(e, OP_AND, seen, binary(e, OP_LE, of_keys, reshaped(of_queries, (Shape){2, {queries, 1}})));
    }
    return broadcast_to(e, seen, scores);
}

/* [B, H, S, ...] as [B, G, the queries of a group's heads, ...]. */
static Tensor by_group(Tensor x, int64_t groups) {
    const int64_t *dims = x.shape.dims;
    return reshaped(x, (Shape){4, {dims[0], groups, dims[1] / groups * dims[2], x.shape.rank == 4 ? dims[3] : 1}});
}

/* Soft rounding with no pending sum behind it. */
static Tensor narrowed(const Evaluator *e, Tensor x, Dtype dtype) {
    return converted(&(Evaluator){.arena = e->arena}, x, dtype, true);
}

/* An operand that broadcasts to the scores, which have the shape `whole`, by group. */
static Tensor like_scores(const Evaluator *e, Tensor x, Shape whole, int64_t groups) {
    return by_group(broadcast_to(e, x, whole), groups);
}

static Tensor summed_in_bins(const Evaluator *e, Tensor each, Tensor bins, int64_t count, int dim) {
    Tensor *sums = arena_array(e->arena, Tensor, count), inside = new_tensor(e, DT_BOOL, bins.shape);
    for (int64_t bin = 0; bin < count; bin++) {
        for (int64_t i = 0, n = tensor_size(&bins); i < n; i++)
            inside.elements[i] =
                (Element){.value.i = bins.elements[i].value.i == bin, .error = bins.elements[i].error != 0};
        sums[bin] = reduced(e, OP_SUM, selected(e, inside, each, real_scalar(e, 0)), NULL, 1u << dim);
        sums[bin].shape = (Shape){4, {each.shape.dims[0], each.shape.dims[1], each.shape.dims[dim == 2 ? 3 : 2], 1}};
    }
    return concatenated(e, sums, (int)count, 3);
}

static Results attend(const Evaluator *e, const Node *node, const Tensor *args) {
    AttendOperands at = attend_operands(node);
    Tensor k = args[1], v = args[2], zero = real_scalar(e, 0), bent = zero;
    int64_t groups = k.shape.dims[1], keys = k.shape.dims[2];
    double cap = node->attrs->softcap;
    Shape whole = args[0].shape;
    whole.dims[3] = keys;
    Tensor q = by_group(args[0], groups), seen = by_group(visible(e, node, args, whole), groups);
    Tensor scores = apply_rounded(e, OP_MUL, product(e, "bgsd", q, "bgtd", k, "bgst", DT_F32), node->attrs->scale);
    if (cap)
        bent = unary(e, OP_TANH, apply_rounded(e, OP_DIV, scores, cap)), scores = apply_rounded(e, OP_MUL, bent, cap);
    if (at.bias) scores = binary(e, OP_ADD, scores, like_scores(e, wide(args[at.bias]), whole, groups));
    if (at.tensors == 3) {
        Tensor all[2] = {selected(e, seen, scores, real_scalar(e, -INFINITY))};
        Tensor sees = reduced(e, OP_MAX, seen, NULL, 1u << 3);
        whole.dims[3] = 1;
        if (at.sinks) {
            all[1] = like_scores(e, reshaped(wide(args[at.sinks]), (Shape){3, {whole.dims[1], 1, 1}}), whole, groups);
            all[0] = concatenated(e, all, 2, 3);
            for (int64_t i = 0, n = tensor_size(&sees); i < n; i++)
                if (all[1].elements[i].value.f != -INFINITY) sees.elements[i] = (Element){.value.i = 1};
        }
        Softmax parts = softmax_parts(e, all[0], 3, false);
        /* A query whose every score is minus infinity may count as seeing nothing. */
        for (int64_t i = 0, n = tensor_size(&sees); i < n; i++)
            if (sees.elements[i].value.i && !parts.sum.elements[i].value.f) sees.elements[i].error = 1;
        Tensor exps = at.sinks ? sliced(e, parts.exps, 3, 0, keys, 1) : parts.exps;
        Tensor weights = narrowed(e, selected(e, sees, binary(e, OP_DIV, exps, parts.sum), zero), v.dtype);
        Tensor out = narrowed(e, product(e, "bgst", weights, "bgte", v, "bgse", DT_F32), v.dtype);
        all[0] = selected(e, sees, parts.shift, real_scalar(e, INFINITY));
        all[1] = selected(e, sees, unary(e, OP_LOG, parts.sum), zero);
        whole.dims[3] = 2;
        return (Results){out, reshaped(concatenated(e, all, 2, 3), whole)};
    }
    Tensor dout = by_group(args[3], groups), lse = by_group(args[4], groups), delta = by_group(args[5], groups);
    Tensor shifted = binary(e, OP_SUB, scores, sliced(e, lse, 3, 0, 1, 1));
    Tensor weights = selected(e, seen, unary(e, OP_EXP, binary(e, OP_SUB, shifted, sliced(e, lse, 3, 1, 1, 1))), zero);
    Tensor dweights = binary(e, OP_SUB, product(e, "bgse", dout, "bgte", v, "bgst", DT_F32), delta);
    Tensor dscores = binary(e, OP_MUL, weights, dweights);
    if (at.bins) {
        Tensor each =
            selected(e, seen, binary(e, OP_MUL, dscores, like_scores(e, args[at.weights], whole, groups)), zero);
        return (Results){.first = summed_in_bins(e, each, like_scores(e, args[at.bins], whole, groups),
                                                 node->shape.dims[3], is_by_key(node->op) ? 2 : 3)};
    }
    if (cap) dscores = binary(e, OP_MUL, dscores, binary(e, OP_SUB, real_scalar(e, 1), binary(e, OP_MUL, bent, bent)));
    dscores = apply_rounded(e, OP_MUL, dscores, node->attrs->scale);
    dscores = narrowed(e, selected(e, seen, dscores, zero), v.dtype);
    if (node->op == OP_ATTEND_DQ) return (Results){.first = product(e, "bgst", dscores, "bgtd", k, "bgsd", v.dtype)};
    return (Results){product(e, "bgst", dscores, "bgsd", q, "bgtd", v.dtype),
                     product(e, "bgst", narrowed(e, weights, v.dtype), "bgse", dout, "bgte", v.dtype)};
}

static Results evaluate_reduction(const Evaluator *e, const Node *node, const Tensor *args) {
    const Tensor *mask = node->arg_count > 1 ? &args[1] : NULL;
    uint32_t dims = node->attrs->dims;
    Results results = {0};
    if (node->op == OP_WELFORD)
        results = moments(e, args[0], mask, dims);
    else if (node->op == OP_MAX_SUM_EXP)
        results = max_sum_exp(e, args[0], mask, dims);
    else
        results.first = reduced(e, node->op, args[0], mask, dims);
    if (node->op == OP_ARGMAX) results.second = reduced(e, OP_MAX, args[0], mask, dims);
    results.second.shape = node->shape;
    return results;
}

static Tensor bounded(const Evaluator *e, Op op, Tensor x, bool given, Scalar bound) {
    return given ? binary(e, op, x, filled(e, x.dtype, (Shape){0}, (Element){.value = bound})) : x;
}

/* The ops whose result is an f32 until it is stored. */
static Tensor evaluate_wide(const Evaluator *e, const Node *node, const Tensor *args) {
    const Attrs *attrs = node->attrs;
    Tensor x = wide(args[0]);
    if (node->op == OP_GELU) return unary(e, attrs->tanh ? OP_GELU_TANH : OP_GELU_ERF, x);
    if (node->op == OP_MEAN) return mean_of(e, x, NULL, attrs->dims);
    if (node->op == OP_CROSS_ENTROPY) return cross_entropy(e, x, args[1]);
    if (node->op == OP_RMS_NORM || node->op == OP_LAYER_NORM) return normalised(e, node, args);
    if (node->op == OP_VAR) {
        int64_t freedom = max64(tensor_size(&x) / shape_elements(&node->shape) - attrs->correction, 0);
        return apply(e, OP_DIV, moments(e, x, NULL, attrs->dims).second, (double)freedom);
    }
    Softmax parts = softmax_parts(e, x, attrs->dim, true);
    return node->op == OP_SOFTMAX ? binary(e, OP_DIV, parts.exps, parts.sum)
                                  : binary(e, OP_SUB, x, log_sum_exp(e, &parts));
}

static Tensor evaluate_scan(const Evaluator *e, const Node *node, Tensor x) {
    uint32_t dims = node->op == OP_PROD ? node->attrs->dims : 1u << node->attrs->dim;
    for (int d = x.shape.rank - 1; d >= 0; d--) {
        if (!(dims >> d & 1)) continue;
        x = scanned(e, node->op == OP_PROD ? OP_MUL : op_table[node->op].folds, x, d);
        if (node->op == OP_PROD) x = sliced(e, x, d, x.shape.dims[d] - 1, 1, 1);
    }
    return x.dtype == node->dtype ? x : narrowed(e, x, node->dtype);
}

static Results evaluate_sort(const Evaluator *e, const Node *node, const Tensor *args) {
    const Attrs *attrs = node->attrs;
    Results results = ordered(e, attrs, args[0], node->op == OP_ORDER ? &args[1] : NULL, node->shape.dims[attrs->dim]);
    return node->op == OP_ARGSORT ? (Results){.first = converted(e, results.second, DT_I64, false)} : results;
}

Results evaluate_composite(const Evaluator *e, const Node *node, const Tensor *args) {
    const Attrs *attrs = node->attrs;
    Results results = {0};
    if (op_table[node->op].class == CLASS_REDUCTION || node->op == OP_ARGMIN)
        results = evaluate_reduction(e, node, args);
    else if (op_table[node->op].class == CLASS_SCAN || node->op == OP_PROD)
        results.first = evaluate_scan(e, node, args[0]);
    else if (op_table[node->op].takes & ATTR(DESCENDING))
        results = evaluate_sort(e, node, args);
    else if (node->op == OP_GROUPED || node->op == OP_GROUPED_OUTER)
        results.first = evaluate_grouped(e, node, args);
    else if (node->op == OP_RANDOM)
        results.first = drawn(e, node, args);
    else if (op_table[node->op].takes & ATTR(CAUSAL))
        results = attend(e, node, args);
    else if ((op_table[node->op].takes | op_table[node->op].needs) & ATTR(DTYPE))
        results.first = evaluate_product(e, node, args);
    else if (node->op == OP_STOP_GRADIENT)
        results.first = args[0];
    else if (node->op == OP_CLAMP)
        results.first = bounded(e, OP_MINIMUM, bounded(e, OP_MAXIMUM, args[0], attrs->has_min, attrs->min),
                                attrs->has_max, attrs->max);
    else
        results.first = converted(e, evaluate_wide(e, node, args), node->dtype, true);
    results.first.shape = node->shape;
    return results;
}
