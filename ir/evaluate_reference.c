/* The second test of a result. Bounds hold for each element, and grow quickly along a chain of ops. So the graph is
 * also evaluated with random roundings, and a result may be only so much farther from the exact one than the farthest
 * of those draws. They are made when needed: a right result seldom needs more than one. */
#include "ir/evaluator.h"

enum { MOST_DRAWS = 32, MARGIN = 2 };

static double usual_size(const Tensor *x) {
    double squares = 0, count = 0;
    for (int64_t i = 0, n = tensor_size(x); i < n; i++) {
        double value = x->elements[i].value.f;
        if (isfinite(value)) squares += value * value, count++;
    }
    return squares ? sqrt(squares / count) : 0;
}

/* The root mean square of the differences, over that of the values. No element counts for more than its own size or the
 * usual one, so a single pole neither fails a result nor hides the rest. Integers are either equal or not. */
static double distance(const Tensor *got, const Tensor *expected, bool is_draw) {
    bool real = dtype_is_float(expected->dtype);
    double usual = real ? usual_size(expected) : 1, squares = 0, largest = 0;
    for (int64_t i = 0, n = tensor_size(expected); i < n; i++) {
        const Element *a = &got->elements[i], *b = &expected->elements[i];
        if (!b->error || (real && !isfinite(b->value.f))) continue;
        bool open = is_draw && a->error;
        double gap = open || (real ? a->value.f != b->value.f : a->value.i != b->value.i);
        if (real && usual)
            gap = fmin(open ? INFINITY : fabs(a->value.f - b->value.f), fmax(usual, fabs(b->value.f))) / usual;
        squares += gap * gap;
        largest = fmax(largest, gap * gap);
    }
    /* One element may have crossed a step, such as a floor's, that no draw crosses. Its bound has judged it. */
    if (!is_draw && tensor_size(expected) > 1) squares -= largest;
    return sqrt(squares / (double)tensor_size(expected));
}

static void draw_once(Reference *reference) {
    Arena scratch = {0};
    Diag diag = {.messages = {.arena = &scratch}};
    int draw = reference->draws++ ^ 1; /* the one that only rounds comes second */
    const Tensor *outputs = evaluate_rounded(&scratch, reference->graph, reference->inputs, draw, &diag);
    for (int i = 0; i < reference->graph->outputs.count; i++) /* it fails if rounding lets two ranks disagree */
        reference->farthest[i] =
            outputs ? fmax(reference->farthest[i], distance(&outputs[i], &reference->expected[i], true)) : INFINITY;
    arena_free(&scratch);
}

Reference *make_reference(Arena *arena, const Graph *graph, const Tensor *inputs, Diag *diag) {
    Reference reference = {.graph = graph, .inputs = inputs, .expected = evaluate(arena, graph, inputs, diag)};
    reference.farthest = arena_array(arena, double, graph->outputs.count);
    return reference.expected ? arena_copy(arena, &reference, sizeof reference) : NULL;
}

const char *compare_output(Arena *arena, Reference *reference, int output, const Tensor *got) {
    const char *wrong = compare_tensors(arena, got, &reference->expected[output]);
    if (wrong) return wrong;
    double off = distance(got, &reference->expected[output], false);
    while (off > MARGIN * reference->farthest[output]) {
        if (reference->draws == MOST_DRAWS)
            return arena_printf(arena,
                                "it is off by %.3g%% as a whole, and %d random roundings moved it by at most %.3g%%",
                                100 * off, MOST_DRAWS, 100 * reference->farthest[output]);
        draw_once(reference);
    }
    return NULL;
}

bool is_unchecked(Reference *reference, int output) {
    const Tensor *expected = &reference->expected[output];
    if (2 * count_unchecked(expected) <= tensor_size(expected)) return false;
    if (!reference->draws) draw_once(reference);
    return MARGIN * reference->farthest[output] > 0.5;
}
