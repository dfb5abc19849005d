#include "ir/evaluate/evaluate.h"
#include "ir/format/read.h"
#include "lib/test.h"

#include <math.h>

static Arena arena;

static const Graph *graph_from(const char *text) {
    Diag diag = {.messages = {.arena = &arena}};
    const Graph *graph = read_graph(&arena, text, strlen(text), NULL, &diag);
    fputs(text_string(&diag.messages), stderr);
    return graph;
}

static Tensor *outputs_of(const Graph *graph, const Tensor *inputs) {
    Diag diag = {.messages = {.arena = &arena}};
    Tensor *outputs = evaluate(&arena, graph, inputs, &diag);
    fputs(text_string(&diag.messages), stderr);
    return outputs;
}

static void ops_give_their_values(void) {
    static const struct {
        const char *node;
        double values[6];
    } rows[] = {
        {"op: mod, args: [x, -4]", {-3, -2, -1, 0, -3, -2}},
        {"op: div, args: [i, -2]", {-1, 0, 0}},
        {"op: transpose, args: [x]", {1, 4, 2, 5, 3, 6}},
        {"op: slice, args: [x], dim: 1, step: 2", {1, 3, 4, 6}},
        {"op: take, args: [x, i], dim: 1", {3, 0, 1, 6, 0, 4}},
        {"op: index_add, args: [x, i, x], dim: 1", {4, 2, 4, 10, 5, 10}},
        {"op: gather, args: [x, j], dim: 1", {3, 3, 0, 6, 6, 0}},
        {"op: scatter, args: [x, j, x], dim: 1", {1, 2, 2, 4, 5, 5}},
        {"op: dynamic_slice, args: [x, 7], dim: 1, size: 2", {2, 3, 5, 6}},
        {"op: var, args: [x]", {3.5}},
        {"op: argmax, args: [j], dim: 1", {2}},
        {"op: linear, args: [x, x]", {14, 32, 32, 77}},
        {"op: einsum, args: [x, x], spec: 'ab,cb->c'", {46, 109}},
        {"op: clamp, args: [x], min: 2, max: 4", {2, 2, 3, 4, 4, 4}},
        {"op: softmax, args: [x], dim: 0", {0.047425873, 0.047425873, 0.047425873, 0.95257413, 0.95257413, 0.95257413}},
        {"op: layer_norm, args: [x], eps: 0", {-1.2247449, 0, 1.2247449, -1.2247449, 0, 1.2247449}},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        const Graph *graph =
            graph_from(arena_printf(&arena,
                                    "nodes: [{name: x, op: constant, dtype: f32, value: [[1, 2, 3], [4, 5, 6]]},"
                                    " {name: i, op: constant, dtype: i32, value: [2, -1, 0]}, {name: j, op: constant, "
                                    "dtype: i32, value: [[2, 2, 3]]},"
                                    " {name: y, %s}]\noutputs: [y]",
                                    rows[r].node));
        const Tensor *y = outputs_of(graph, NULL);
        for (int64_t i = 0; i < shape_elements(&y->shape); i++) {
            double value = dtype_is_float(y->dtype) ? y->elements[i].value.f : (double)y->elements[i].value.i;
            if (!CHECK(fabs(value - rows[r].values[i]) < 1e-7 && y->elements[i].error < 1e-3))
                fprintf(stderr, "  in %s\n", rows[r].node);
        }
    }
}

/* Hard casts make the manual program round as eight ranks would. */
static const char *verdict_with_rank_dropped(int dropped) {
    const char *inputs = "mesh: [{name: tp, size: 8}]\ninputs:\n- {name: x, dtype: bf16, shape: [16, 128]}\n"
                         "- {name: w1, dtype: bf16, shape: [512, 128], sharding: [tp, null]}\n"
                         "- {name: w2, dtype: bf16, shape: [128, 512], sharding: [null, tp]}\noutputs: [y]\nnodes:\n"
                         "- {name: h, op: linear, args: [x, w1]}\n";
    const Graph *global = graph_from(
        arena_printf(&arena, "%s- {name: a, op: silu, args: [h]}\n- {name: y, op: linear, args: [a, w2]}", inputs));
    const Graph *manual = graph_from(
        arena_printf(&arena,
                     "%s- {name: h16, op: cast, args: [h], dtype: bf16}\n- {name: a, op: silu, args: [h16]}\n"
                     "- {name: a16, op: cast, args: [a], dtype: bf16}\n- {name: p, op: linear, args: [a16, w2]}\n"
                     "- {name: p16, op: cast, args: [p], dtype: bf16}\n- {name: me, op: axis_index, axes: [tp]}\n"
                     "- {name: kept, op: ne, args: [me, %d]}\n- {name: part, op: where, args: [kept, p16, 0]}\n"
                     "- {name: y, op: all_reduce, args: [part], axes: [tp]}\nmode: manual",
                     inputs, dropped));
    const Tensor *drawn = draw_inputs(&arena, global, 1), *expected = outputs_of(global, drawn);
    return compare_tensors(&arena, outputs_of(manual, drawn), expected);
}

static void rounding_passes_and_a_dropped_addend_fails(void) {
    CHECK(!verdict_with_rank_dropped(-1));
    CHECK_CONTAINS(verdict_with_rank_dropped(3), "elements are wrong");
}

static void small_integers_are_exact_and_near_ties_are_open(void) {
    const Graph *graph =
        graph_from("mesh: [{name: d, size: 3}]\ninputs:\n"
                   "- {name: x, dtype: f32, shape: [5, 7], partial: [d], x-values: [-2, 1, 3]}\n"
                   "nodes:\n- {name: y, op: linear, args: [x, x]}\n- {name: third, op: div, args: [x, 7]}\n"
                   "- {name: back, op: mul, args: [third, 7]}\n- {name: same, op: eq, args: [back, x]}\n"
                   "outputs: [y, same]");
    const Tensor *outputs = outputs_of(graph, draw_inputs(&arena, graph, 2));
    for (int i = 0; i < 25; i++) CHECK(outputs[0].elements[i].error == 0 && outputs[1].elements[i].error == 1);
}

static void padding_and_disagreement_show(void) {
    const char *start =
        "mode: manual\nmesh: [{name: d, size: 2}]\ninputs: [{name: x, dtype: f32, shape: [3], sharding: [d]}]\n";
    const Graph *graph = graph_from(
        arena_printf(&arena, "%snodes: [{name: y, op: sum, args: [x]}]\noutputs: [{name: y, partial: [d]}]", start));
    CHECK(isnan(outputs_of(graph, draw_inputs(&arena, graph, 0))->elements->value.f));
    graph = graph_from(arena_printf(&arena, "%soutputs: [x]", start));
    Diag diag = {.messages = {.arena = &arena}};
    CHECK(!evaluate(&arena, graph, draw_inputs(&arena, graph, 0), &diag));
    CHECK_CONTAINS(diag.messages.data, "the ranks disagree on 'x'");
}

static void what_the_format_leaves_open_is_accepted(void) {
    const Graph *graph = graph_from("nodes:\n- {name: q, op: constant, dtype: f32, value: -inf, shape: [1, 1, 1, 1]}\n"
                                    "- {name: k, op: constant, dtype: f32, value: 1, shape: [1, 1, 2, 1]}\n- {name: y, "
                                    "op: attention, args: [q, k, k]}\n"
                                    "- {name: nearly, op: div, args: [k, 0.333]}\n- {name: power, op: pow, args: [-2, "
                                    "nearly]}\noutputs: [y, power]");
    const Tensor *outputs = outputs_of(graph, NULL);
    CHECK(isinf(outputs[0].elements->error) && isinf(outputs[1].elements->error));
}

int main(void) {
    RUN(what_the_format_leaves_open_is_accepted);
    RUN(ops_give_their_values);
    RUN(rounding_passes_and_a_dropped_addend_fails);
    RUN(small_integers_are_exact_and_near_ties_are_open);
    RUN(padding_and_disagreement_show);
    arena_free(&arena);
    return test_summary();
}
