/* The second test of a result. Bounds hold for each element, and grow quickly along a chain of ops. So the graph is
 * also evaluated with random roundings, and a result may be only so much farther from the exact one than the farthest
 * of those draws. They are made when needed: a right result seldom needs more than one. */
#include "ir/evaluate/evaluator.h"

#include <float.h>

enum { MOST_DRAWS = 32, MARGIN = 2 };

static double usual_size(const Tensor *x) {
    double squares = 0, count = 0;
    for (int64_t i = 0, n = tensor_size(x); i < n; i++) {
        double value = real_value(x->dtype, x->elements[i].value);
        if (fabs(value) <= FLT_MAX) squares += value * value, count++;
    }
    return squares ? sqrt(squares / count) : 0;
}

/* No element counts for more than its own size or the usual one, so a single pole neither fails a result nor hides the
 * rest. Integers are either equal or not. */
static Distance distance(const Tensor *got, const Tensor *expected, bool is_draw) {
    bool real = dtype_is_float(expected->dtype);
    double usual = real ? usual_size(expected) : 0, size = (double)tensor_size(expected);
    Distance sum = {0}, largest = {0};
    for (int64_t i = 0, n = tensor_size(expected); i < n; i++) {
        const Element *a = &got->elements[i], *b = &expected->elements[i];
        if (!b->error || (real && !(fabs(b->value.f) <= FLT_MAX))) continue;
        bool open = is_draw && a->error;
        double gap = open || (real ? a->value.f != b->value.f : a->value.i != b->value.i), along = 0;
        if (usual) {
            double difference = open ? INFINITY : a->value.f - b->value.f;
            gap = fmin(fabs(difference), fmax(usual, fabs(b->value.f))) / usual;
            along = (difference < 0 ? -gap : gap) * b->value.f / usual;
        }
        sum = (Distance){sum.whole + gap * gap, sum.scale + along};
        if (gap * gap > largest.whole) largest = (Distance){gap * gap, along};
    }
    /* One element may have crossed a step, such as a floor's, that no draw crosses. Its bound has judged it. */
    if (!is_draw && size > 1) sum = (Distance){sum.whole - largest.whole, sum.scale - largest.scale};
    return (Distance){sqrt(sum.whole / size), fabs(sum.scale / size)};
}

static void draw_once(Reference *reference) {
    Arena scratch = {0};
    Diag diag = {.messages = {.arena = &scratch}};
    int draw = reference->draws++ ^ 1; /* the one that only rounds comes second */
    const Tensor *outputs = evaluate_rounded(&scratch, reference->graph, reference->inputs, draw, &diag);
    for (int i = 0; i < reference->graph->outputs.count; i++) {
        Distance *farthest = &reference->farthest[i], moved = {INFINITY, INFINITY};
        if (outputs) moved = distance(&outputs[i], &reference->expected[i], true); /* or rounding made ranks disagree */
        *farthest = (Distance){fmax(farthest->whole, moved.whole), fmax(farthest->scale, moved.scale)};
    }
    arena_free(&scratch);
}

Reference *make_reference(Arena *arena, const Graph *graph, const Tensor *inputs, Diag *diag) {
    Reference reference = {.graph = graph, .inputs = inputs, .expected = evaluate(arena, graph, inputs, diag)};
    reference.farthest = arena_array(arena, Distance, graph->outputs.count);
    return reference.expected ? arena_copy(arena, &reference, sizeof reference) : NULL;
}

const char *compare_output(Arena *arena, Reference *reference, int output, const Tensor *got) {
    const char *wrong = compare_tensors(arena, got, &reference->expected[output]);
    if (wrong) return wrong;
    Distance off = distance(got, &reference->expected[output], false);
    for (const Distance *farthest = &reference->farthest[output];; draw_once(reference)) {
        double whole = MARGIN * farthest->whole, scale = fmax(MARGIN * farthest->scale, farthest->whole);
        if (off.whole <= whole && off.scale <= scale) return NULL;
        if (reference->draws < MOST_DRAWS) continue;
        bool is_far = off.whole > whole;
        return arena_printf(arena, "%s is off by %.3g%%, and rounding explains at most %.3g%%",
                            is_far ? "as a whole it" : "its scale", 100 * (is_far ? off.whole : off.scale),
                            100 * (is_far ? whole : scale));
    }
}

/* An output that cancels exactly, such as the gradient of a key's bias, has no size of its own. It is then shown to be
 * zero if its bounds are small beside every input. */
static double size_to_resolve(const Reference *reference, const Tensor *expected) {
    double usual = usual_size(expected), least = INFINITY;
    for (int64_t i = 0, n = tensor_size(expected); i < n; i++) {
        const Element *element = &expected->elements[i];
        if (fabs(real_value(expected->dtype, element->value)) > 0x1p-20 * element->error) return usual;
    }
    FOR_EACH_OF (input, reference->inputs, reference->graph->inputs.count)
        if (dtype_is_float(input->dtype) && usual_size(input)) least = fmin(least, usual_size(input));
    return isinf(least) || !dtype_is_float(expected->dtype) ? usual : least / 2;
}

const char *why_unproven(Reference *reference, int output) {
    const Tensor *expected = &reference->expected[output];
    double size = size_to_resolve(reference, expected);
    int64_t numbers = 0, wide = 0, open = 0; /* a bound is wide if it would let a zero pass for a usual value */
    for (int64_t i = 0, n = tensor_size(expected); i < n; i++) {
        double value = real_value(expected->dtype, expected->elements[i].value), error = expected->elements[i].error;
        if (isnan(value)) continue;
        numbers++;
        open += isinf(value) && error;
        wide += error && error >= fmax(size, fabs(value));
    }
    if (!numbers) return "it is all NaN";
    if (2 * wide <= numbers) return NULL;
    if (!reference->draws) draw_once(reference);
    double moved = reference->farthest[output].whole * sqrt((double)tensor_size(expected) / (double)numbers);
    return 2 * open > numbers || MARGIN * moved > 0.5 ? "rounding could explain almost any value" : NULL;
}
