/* The evaluator trusts decompose for gradients, so they are held against finite differences here. */
#include "ir/evaluate/evaluate.h"
#include "ir/testing/harness.h"
#include "lib/test.h"

#include <math.h>

static Arena arena;

static double weighted_sum(const Graph *graph, const Tensor *inputs, const Tensor *dy) {
    Arena scratch = {0};
    const Tensor *y = evaluate(&scratch, graph, inputs, &(Diag){.messages = {.arena = &scratch}});
    double sum = 0;
    for (int64_t i = 0; i < shape_elements(&y->shape); i++) sum += y->elements[i].value.f * dy->elements[i].value.f;
    arena_free(&scratch);
    return sum;
}

/* `nodes` make y from a, b and c, which have these shapes, and from the indices i. In manual mode, their rows are
 * sharded. Returns the graph of the gradients. */
static const Graph *check_gradients(bool manual, const char *const shapes[3], const char *nodes) {
    Text text = {.arena = &arena};
    const char *cut = manual ? ", sharding: [d, null]" : "";
    text_printf(&text, "%sinputs:\n", manual ? "mode: manual\nmesh: [{name: d, size: 3}]\n" : "");
    for (int i = 0; i < 3; i++)
        text_printf(&text, "- {name: %c, dtype: f32, shape: %s%s, x-range: [%s]}\n", 'a' + i,
                    shapes[i] ? shapes[i] : shapes[0], cut, i == 2 ? "0.5, 2" : "-2, 2");
    text_add(&text, "- {name: i, dtype: i32, shape: [3], x-range: [-1, 4]}\n- {name: j, dtype: i32, shape: [3, 4], "
                    "x-range: [-1, 3]}\n");
    const char *inputs_text = arena_strdup(&arena, text_string(&text));
    Outcome forward = run_passes(
        &arena, arena_printf(&arena, "%snodes: [%s]\noutputs: [{name: y%s}]", inputs_text, nodes, cut), NULL);
    if (!CHECK(!forward.error)) {
        fputs(forward.error, stderr);
        return NULL;
    }
    text_printf(&text, "- {name: dy, dtype: f32, shape: %s%s}\nnodes: [%s",
                shape_text(&arena, &forward.core->outputs.items[0].shape), cut, nodes);
    for (int i = 0; i < 3; i++) text_printf(&text, ", {name: d%c, op: grad, args: [y, %c, dy]}", 'a' + i, 'a' + i);
    text_printf(&text, "]\noutputs: [{name: da%s}, {name: db%s}, {name: dc%s}]", cut, cut, cut);
    Outcome both = run_passes(&arena, text_string(&text), NULL);
    if (!CHECK(!find_mismatch(&arena, &both, NULL, 1))) {
        fprintf(stderr, "%s\n%s\n", nodes, find_mismatch(&arena, &both, NULL, 1));
        return NULL;
    }
    Tensor *inputs = draw_inputs(&arena, both.core, 3);
    const Tensor *gradients = evaluate(&arena, both.core, inputs, &(Diag){.messages = {.arena = &arena}});
    double worst = 0, largest = 0;
    for (int x = 0; x < 3; x++)
        for (int64_t i = 0; i < shape_elements(&inputs[x].shape); i++) {
            double *value = &inputs[x].elements[i].value.f, centre = *value, step = 0x1p-14;
            *value = centre + step;
            double above = weighted_sum(forward.core, inputs, &inputs[5]);
            *value = centre - step;
            double slope = (above - weighted_sum(forward.core, inputs, &inputs[5])) / (2 * step);
            *value = centre;
            double off = fabs(gradients[x].elements[i].value.f - slope) / (1 + fabs(slope));
            worst = off <= worst ? worst : isnan(off) ? INFINITY : off;
            largest = fmax(largest, fabs(slope));
        }
    if (!CHECK(worst < 1e-5 && largest > 0.01)) fprintf(stderr, "  %s: off by %g\n", nodes, worst);
    return both.core;
}

static void check_op(const char *op, const char *a, const char *b, const char *c) {
    check_gradients(false, (const char *[]){a, b, c}, arena_printf(&arena, "{name: y, op: %s}", op));
}

static void elementwise_ops(void) {
    const char *of_any[] = {"neg",
                            "abs",
                            "relu",
                            "exp",
                            "sin",
                            "cos",
                            "tanh",
                            "erf",
                            "erfc",
                            "expm1",
                            "asinh",
                            "sigmoid",
                            "silu",
                            "gelu",
                            "gelu, approximate: tanh",
                            "clamp, min: -1, max: 1"};
    const char *of_positive[] = {"log", "sqrt", "rsqrt", "log1p"},
               *of_two[] = {"add", "sub", "mul", "div", "mod", "pow", "maximum", "minimum", "atan2"};
    for (int i = 0; i < COUNT(of_any); i++)
        check_op(arena_printf(&arena, "%s, args: [a]", of_any[i]), "[3, 4]", "[]", "[]");
    for (int i = 0; i < COUNT(of_positive); i++)
        check_op(arena_printf(&arena, "%s, args: [c]", of_positive[i]), "[]", "[]", "[3, 4]");
    for (int i = 0; i < COUNT(of_two); i++)
        check_op(arena_printf(&arena, "%s, args: [c, b]", of_two[i]), "[]", "[4]", "[3, 1]");
    check_gradients(false, (const char *[]){"[3, 4]", "[3, 4]", "[3, 4]"},
                    "{name: y, expr: asin(a / 3) + acos(b / 3) + acosh(c + 1)}");
    check_gradients(false, (const char *[]){"[3, 4]", "[4]", "[3, 1]"},
                    "{name: m, op: lt, args: [a, 0]}, {name: y, op: where, args: [m, b, c]}");
}

static void other_ops(void) {
    static const char *const rows[][4] = {
        {"sum, args: [a], dims: [0]", "[3, 4]"},
        {"mean, args: [a]", "[3, 4]"},
        {"max, args: [a], dims: [1], keepdim: true", "[3, 4]"},
        {"min, args: [a], dims: [0]", "[3, 4]"},
        {"var, args: [a], dims: [1]", "[3, 4]"},
        {"prod, args: [a], dims: [0, 2]", "[2, 3, 3]"},
        {"cumsum, args: [a], dim: 0", "[3, 4]"},
        {"cumprod, args: [a], dim: 1", "[2, 7]"},
        {"cummax, args: [a], dim: 1", "[3, 4]"},
        {"cummin, args: [a], dim: 0", "[3, 4]"},
        {"sort, args: [a], dim: 0", "[3, 4]"},
        {"sort, args: [a], descending: true, size: 2", "[3, 4]"},
        {"reshape, args: [a], shape: [2, 6]", "[3, 4]"},
        {"transpose, args: [a], perm: [1, 2, 0]", "[2, 3, 2]"},
        {"expand, args: [a], shape: [2, 3, 4]", "[3, 1]"},
        {"slice, args: [a], dim: 1, start: 1, step: 3", "[2, 8]"},
        {"slice, args: [a], dim: 1, start: 1, stop: 4, step: 2", "[2, 8]"},
        {"concat, args: [a, c, a], dim: 1", "[3, 2]", "[]", "[3, 1]"},
        {"pad, args: [a], dim: 0, before: 2, after: 1, value: 5", "[3, 4]"},
        {"dynamic_slice, args: [a, 9], dim: 1, size: 2", "[3, 4]"},
        {"dynamic_update, args: [a, b, 1], dim: 1", "[3, 4]", "[3, 2]"},
        {"take, args: [a, j], dim: 1", "[2, 3]"},
        {"index_add, args: [a, i, b], dim: 1", "[2, 4]", "[2, 3]"},
        {"gather, args: [a, j], dim: 1", "[3, 2]"},
        {"scatter, args: [a, j, b], dim: 1", "[3, 2]", "[3, 4]"},
        {"scatter_add, args: [a, j, b], dim: 1", "[3, 2]", "[3, 4]"},
        {"matmul, args: [a, b]", "[2, 1, 2, 3]", "[2, 3, 2]"},
        {"linear, args: [a, b, c]", "[2, 2, 3]", "[4, 3]", "[4]"},
        {"einsum, args: [a, b], spec: 'abc,cda->db'", "[2, 3, 2]", "[2, 3, 2]"},
        {"einsum, args: [a, b], spec: 'ab,cd->ad'", "[2, 3]", "[2, 3]"},
        {"softmax, args: [a], dim: 0", "[3, 4]"},
        {"log_softmax, args: [a]", "[3, 4]"},
        {"rms_norm, args: [a, b]", "[3, 4]", "[4]"},
        {"layer_norm, args: [a, b, c]", "[3, 4]", "[4]", "[4]"},
        {"cross_entropy, args: [a, i]", "[3, 4]"},
        {"attention, args: [a, b, c]", "[1, 4, 2, 2]", "[1, 2, 3, 2]", "[1, 2, 3, 3]"},
        {"attention, args: [a, b, c], causal: true, scale: 0.4", "[1, 2, 4, 2]", "[1, 1, 3, 2]", "[1, 1, 3, 2]"},
    };
    for (int r = 0; r < COUNT(rows); r++) check_op(rows[r][0], rows[r][1], rows[r][2], rows[r][3]);
    check_gradients(false, (const char *[]){"[3, 4]", "[]", "[]"},
                    "{name: y, expr: 'cumprod(where(j > 0, a, 0), dim=1)'}");
    check_gradients(false, (const char *[]){"[1, 2, 3, 2]", "[1, 2, 4, 2]", "[1, 2, 4, 2]"},
                    "{name: m, op: gt, args: [j, 0]}, {name: y, op: attention, args: [a, b, c, m]}");
}

/* b and c make the bias or the sinks. Only one that is needed for each score stores scores. */
static void changed_scores(void) {
    static const struct {
        const char *b, *c, *nodes, *rest;
        int sums;
    } rows[] = {
        {"[2]", "[2]", "{name: m, op: gt, args: [j, 1]}", "m, b], softcap: 0.7", 0},
        {"[2, 3, 4]", "[2]", "{name: m, op: sin, args: [b]}", "m, c], causal: true, softcap: 2", 0},
        {"[2, 1, 1]", "[3, 1]",
         "{name: f, op: cast, args: [j], dtype: f32}, {name: p, op: mul, args: [b, f]}, "
         "{name: r, op: div, args: [p, c]}, {name: m, op: tanh, args: [r]}",
         "m], softcap: 2", 2},
        {"[3, 2]", "[2]",
         "{name: t, op: take, args: [b, j]}, {name: u, op: transpose, args: [t], perm: [2, 0, 1]}, "
         "{name: seen, op: gt, args: [j, 0]}, {name: no, op: constant, dtype: f32, value: '-inf'}, "
         "{name: m, op: where, args: [seen, u, no]}",
         "m, c]", 1},
        {"[2, 3]", "[4]", "{name: t, op: take, args: [b, j], dim: 1}, {name: m, op: mul, args: [t, c]}", "m]", 2},
        {"[2, 1, 4]", "[3, 1]", "{name: m, op: mul, args: [b, c]}", "m], causal: true", 2},
        {"[3, 70]", "[3, 4]",
         "{name: t, op: gather, args: [b, j], dim: 1}, {name: u, op: gather, args: [c, j], dim: 0}, "
         "{name: m, op: mul, args: [t, u]}",
         "m]", 2},
        {"[3, 2]", "[2]",
         "{name: f, op: reshape, args: [j], shape: [12]}, {name: t, op: take, args: [b, f]}, "
         "{name: u, op: reshape, args: [t], shape: [3, 4, 2]}, {name: m, op: transpose, args: [u], perm: [2, 0, 1]}",
         "m, c]", 1},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        const char *attend = arena_printf(
            &arena,
            "{name: q, op: slice, args: [a], dim: 2, stop: 3}, %s, {name: n, op: attention, args: [q, a, a, %s}",
            rows[r].nodes, rows[r].rest);
        const char *shapes[] = {"[2, 2, 4, 2]", rows[r].b, rows[r].c};
        const Graph *core =
            check_gradients(false, shapes, arena_printf(&arena, "%s, {name: y, op: sin, args: [n]}", attend));
        CHECK_EQ(core ? count_ops(core, OP_ATTEND_DBIAS) + count_ops(core, OP_ATTEND_DBIAS_KEYS) : -1, rows[r].sums);
        check_gradients(false, shapes, arena_printf(&arena, "%s, {name: y, op: grad, args: [n, b]}", attend));
    }
}

static void collectives(void) {
    const char *ops[] = {"all_reduce",
                         "all_reduce, reduce: mean",
                         "all_reduce, reduce: max",
                         "reduce, root: 1",
                         "reduce, root: 2, reduce: min",
                         "broadcast, root: 2",
                         "all_gather, dim: 1",
                         "reduce_scatter, dim: 1",
                         "reduce_scatter, dim: 1, reduce: max",
                         "all_to_all, split_dim: 1, concat_dim: 0",
                         "permute, pairs: [[0, 1], [1, 2]]"};
    for (int i = 0; i < COUNT(ops); i++)
        check_gradients(true, (const char *[]){"[6, 3]", "[3, 1]", "[3, 1]"},
                        arena_printf(&arena, "{name: y, op: %s, args: [a], axes: [d]}", ops[i]));
}

static void a_gradient_has_a_gradient(void) {
    const char *ops[] = {"softmax, args: [h]", "layer_norm, args: [h]", "cross_entropy, args: [h, i]"};
    for (int i = 0; i < COUNT(ops); i++)
        check_gradients(false, (const char *[]){"[3, 2]", "[2, 4]", "[]"},
                        arena_printf(&arena,
                                     "{name: h, op: matmul, args: [a, b], recompute: true}, {name: n, op: %s}, "
                                     "{name: s, op: sin, args: [n]}, {name: y, op: grad, args: [s, a]}",
                                     ops[i]));
    check_gradients(false, (const char *[]){"[3, 4]", "[3, 4]", "[4]"},
                    "{name: s, op: sin, args: [a]}, {name: seed, op: mul, args: [a, b]}, "
                    "{name: y, op: grad, args: [s, a, seed]}");
    /* With `causal`, the first query sees no key. */
    const char *attentions[] = {"args: [a, b, c]", "args: [a, b, c], causal: true", "args: [a, b, c, m]"};
    for (int i = 0; i < 3 * COUNT(attentions); i++)
        check_gradients(false, (const char *[]){"[1, 2, 5, 2]", "[1, 1, 4, 2]", "[1, 1, 4, 3]"},
                        arena_printf(&arena,
                                     "{name: row, op: slice, args: [j], dim: 0, stop: 1}, "
                                     "{name: m, op: gt, args: [row, 0]}, {name: n, op: attention, %s}, "
                                     "{name: s, op: sin, args: [n]}, {name: y, op: grad, args: [s, %c]}",
                                     attentions[i / 3], 'a' + i % 3));
}

static Outcome on_vector(const char *nodes, const char *outputs) {
    return run_passes(
        &arena,
        arena_printf(&arena, "nodes: [{name: x, op: constant, dtype: f32, value: [-1, 0, 2, 2]}, %s]\noutputs: %s",
                     nodes, outputs),
        NULL);
}

static void kinks_ties_and_stops(void) {
    static const struct {
        const char *nodes;
        double expected[4];
    } rows[] = {
        {"{name: y, op: relu, args: [x]}", {0, 0, 1, 1}},
        {"{name: y, op: abs, args: [x]}", {-1, 0, 1, 1}},
        {"{name: y, op: clamp, args: [x], min: -1, max: 2}", {0, 1, 0, 0}},
        {"{name: y, op: maximum, args: [x, 0]}", {0, 0.5, 1, 1}},
        {"{name: y, op: max, args: [x]}", {0, 0, 0.5, 0.5}},
        {"{name: y, op: floor, args: [x]}", {0, 0, 0, 0}},
        {"{name: h, op: cast, args: [x], dtype: bf16}, {name: y, op: mul, args: [h, h]}", {-2, 0, 4, 4}},
        {"{name: s, op: stop_gradient, args: [x]}, {name: y, op: mul, args: [x, s]}", {-1, 0, 2, 2}},
        {"{name: y, op: iota, shape: [4], dim: 0, dtype: f32}", {0, 0, 0, 0}},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        Outcome outcome =
            on_vector(arena_printf(&arena, "%s, {name: g, op: grad, args: [y, x]}", rows[r].nodes), "[g]");
        const Tensor *g = evaluate(&arena, outcome.lowered, NULL, &(Diag){.messages = {.arena = &arena}});
        for (int i = 0; i < 4; i++)
            if (!CHECK(g->elements[i].value.f == rows[r].expected[i])) fprintf(stderr, "  %s\n", rows[r].nodes);
    }
}

static void fp8_has_no_gradient(void) {
    const char *narrow = "{name: q, op: cast, args: [x], dtype: f8e4m3}, {name: y, op: cast, args: [q], dtype: f32}, "
                         "{name: g, op: grad, args: [y, %s]}";
    CHECK_CONTAINS(on_vector(arena_printf(&arena, narrow, "q"), "[g]").error, "no gradient");
    CHECK_CONTAINS(on_vector(arena_printf(&arena, narrow, "x"), "[g]").error,
                   "through 'q', but fp8 values have no gradient");
}

static void one_backward_pass_serves_all_and_recomputes_on_request(void) {
    const char *form = "{name: e, op: exp, args: [x], recompute: %s}, {name: y, op: sin, args: [e]}, "
                       "{name: dx, op: grad, args: [y, x]}, {name: de, op: grad, args: [y, e]}";
    for (int again = 0; again < 2; again++) {
        Outcome outcome = on_vector(arena_printf(&arena, form, again ? "true" : "false"), "[y, dx, de]");
        CHECK_EQ(count_ops(outcome.core, OP_COS), 1);
        CHECK_EQ(count_ops(outcome.lowered, OP_EXP), 1 + again);
        outcome = on_vector(arena_printf(&arena,
                                         "{name: e, op: exp, args: [x], recompute: %s}, {name: y, op: max, args: [e]}, "
                                         "{name: dx, op: grad, args: [y, x]}",
                                         again ? "true" : "false"),
                            "[y, dx]");
        CHECK_EQ(count_ops(outcome.lowered, OP_MAX), 1 + again);
    }
}

int main(void) {
    RUN(elementwise_ops);
    RUN(other_ops);
    RUN(changed_scores);
    RUN(collectives);
    RUN(a_gradient_has_a_gradient);
    RUN(kinks_ties_and_stops);
    RUN(fp8_has_no_gradient);
    RUN(one_backward_pass_serves_all_and_recomputes_on_request);
    arena_free(&arena);
    return test_summary();
}
