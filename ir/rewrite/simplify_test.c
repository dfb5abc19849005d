#include "ir/testing/harness.h"
#include "lib/test.h"

static Arena arena;

#define HALVES "{name: a, op: slice, args: [x], dim: 0, stop: 1}, {name: b, op: slice, args: [x], dim: 0, start: 1}, "

static void folds_only_what_keeps_the_result(void) {
    static const struct {
        const char *nodes, *left;
    } rows[] = {
        {"{name: y, op: mul, args: [1, x]}", ""},
        {"{name: y, op: sub, args: [x, 0]}", ""},
        {"{name: y, op: add, args: [x, 0]}", "constant add"},
        {"{name: y, op: add, args: [i, 0]}", ""},
        {"{name: y, op: mul, args: [x, 0]}", "constant mul"},
        {"{name: a, op: neg, args: [x]}, {name: y, op: neg, args: [a]}", ""},
        {"{name: a, op: reshape, args: [x], shape: [6]}, {name: y, op: reshape, args: [a], shape: [3, 2]}", "reshape"},
        {"{name: a, op: transpose, args: [x]}, {name: y, op: transpose, args: [a]}", ""},
        {"{name: a, op: pad, args: [x], dim: 0, before: 1}, {name: y, op: slice, args: [a], dim: 0, start: 1}", ""},
        {"{name: a, op: cast, args: [x], dtype: f32}, {name: y, op: cast, args: [a], dtype: bf16}", ""},
        /* exp's result may be kept in f32, and a cast has to round it. */
        {"{name: a, op: exp, args: [x]}, {name: y, op: cast, args: [a], dtype: bf16}", "exp cast"},
        {"{name: a, op: cast, args: [x], dtype: f16}, {name: y, op: cast, args: [a], dtype: bf16}", "cast cast"},
        {"{name: a, op: constant, dtype: bf16, shape: [2, 3], value: 3}, {name: b, op: div, args: [a, 4]}, {name: y, "
         "op: mul, args: [x, b]}",
         "constant mul"},
        {"{name: a, op: expand, args: [x], shape: [4, 2, 3]}, {name: y, op: exp, args: [a]}", "exp expand"},
        {"{name: a, op: mul, args: [x, 2]}, {name: b, op: mul, args: [2, x]}, {name: y, op: sub, args: [a, b]}",
         "constant mul sub"},
        {"{name: a, op: sum, args: [x], dims: [0], keepdim: true}, {name: b, op: sum, args: [x], dims: [1], keepdim: "
         "true}, {name: y, op: add, args: [a, b]}",
         "sum sum add"},
        {HALVES "{name: y, op: concat, args: [a, b], dim: 0}", ""},
        {HALVES "{name: y, op: concat, args: [b, a], dim: 0}", "slice slice concat"},
        {HALVES "{name: y, op: concat, args: [a, b], dim: 1}", "reshape transpose reshape"},
        {"{name: a, op: exp, args: [x]}, {name: b, op: concat, args: [x, a], dim: 1}, {name: y, op: slice, args: [b], "
         "dim: 1, start: 3, step: 2}",
         "exp slice"},
        {"{name: unused, op: exp, args: [x]}, {name: y, op: abs, args: [x]}", "abs"},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        const char *text =
            arena_printf(&arena,
                         "inputs: [{name: x, dtype: bf16, shape: [2, 3]}, {name: i, dtype: i32, shape: [2]}]\n"
                         "nodes: [%s]\noutputs: [y]",
                         rows[r].nodes);
        if (!CHECK(passes_keep_values(text, NULL))) continue;
        Text left = {.arena = &arena};
        Outcome outcome = run_passes(&arena, text, NULL);
        FOR_EACH (node, outcome.lowered->nodes)
            if (node->op != OP_INPUT) text_printf(&left, "%s%s", left.length ? " " : "", op_table[node->op].name);
        if (!CHECK(!strcmp(text_string(&left), rows[r].left)))
            fprintf(stderr, "  %s leaves '%s'\n", rows[r].nodes, text_string(&left));
    }
}

static void a_product_that_is_only_summed_is_a_matmul(void) {
    static const struct {
        const char *a, *b, *nodes;
        int matmuls;
    } rows[] = {
        {"16, 1, 17", "1, 18, 17", "{name: y, op: sum, args: [p], dims: [2]}", 1},
        {"2, 16, 17, 1", "2, 1, 17, 18", "{name: y, op: mean, args: [p], dims: [2], keepdim: true}", 1},
        {"16, 1, 4, 4", "18, 4, 4", "{name: y, op: sum, args: [p], dims: [2, 3]}", 1},
        {"16, 1, 17", "18, 17",
         "{name: s, op: sum, args: [p], dims: [2]}, {name: t, op: sin, args: [s]}, {name: y, op: grad, args: [t, b]}",
         2},
        {"16, 1, 17", "1, 18, 17", "{name: y, op: sum, args: [p], dims: [1]}", 0},
        {"2, 1, 17", "1, 18, 17", "{name: y, op: sum, args: [p], dims: [2]}", 0},
        {"16, 1, 17", "1, 18, 17",
         "{name: s, op: sum, args: [p], dims: [2], keepdim: true}, {name: y, op: sub, args: [p, s]}", 0},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        const char *text =
            arena_printf(&arena,
                         "inputs: [{name: a, dtype: bf16, shape: [%s]}, {name: b, dtype: bf16, shape: [%s]}]\n"
                         "nodes: [{name: p, op: mul, args: [a, b]}, %s]\noutputs: [y]",
                         rows[r].a, rows[r].b, rows[r].nodes);
        if (CHECK(passes_keep_values(text, NULL)) &&
            !CHECK_EQ(count_ops(run_passes(&arena, text, NULL).lowered, OP_CONTRACT), rows[r].matmuls))
            fprintf(stderr, "%s\n", text);
    }
}

static void collectives_are_merged_and_dropped(void) {
    Outcome outcome = run_passes(
        &arena,
        "mode: manual\nmesh: [{name: d, size: 2}, {name: one, size: 1}]\n"
        "inputs: [{name: x, dtype: f32, shape: [4], sharding: [d]}]\n"
        "nodes: [{name: a, op: all_reduce, args: [x], axes: [d]}, {name: b, op: all_reduce, args: [x], axes: [d]},\n"
        "  {name: c, op: all_reduce, args: [x], axes: [d], reduce: max}, {name: unused, op: all_gather, args: [x], "
        "axes: [d], dim: 0},\n"
        "  {name: alone, op: all_gather, args: [c], axes: [one], dim: 0}]\noutputs: [a, b, alone]",
        NULL);
    CHECK(!strcmp(collectives_text(&arena, outcome.lowered), "all_reduce(d) all_reduce(d)"));
    CHECK_EQ(count_ops(outcome.lowered, OP_ORDER_KEY), 1);
}

int main(void) {
    RUN(folds_only_what_keeps_the_result);
    RUN(a_product_that_is_only_summed_is_a_matmul);
    RUN(collectives_are_merged_and_dropped);
    arena_free(&arena);
    return test_summary();
}
