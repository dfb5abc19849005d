#include "ir/cost.h"
#include "ir/testing/harness.h"
#include "lib/test.h"

static Arena arena;

static int64_t flops_of(const Graph *graph) {
    int64_t flops = 0;
    FOR_EACH (node, graph->nodes) flops += node_flops(graph, node);
    return flops;
}

#define LAST "{name: last, expr: 'length - 5 * iota(shape=[2, 1, 1], dim=0)'}, "
#define LOGITS "{name: n, op: layer_norm, args: [x]}, {name: h, op: linear, args: [n, w]}, "

/* Each row has the share of the flops that should be left, in sixteenths. */
static void only_the_wanted_rows_are_computed(void) {
    static const struct {
        const char *nodes;
        int left;
    } rows[] = {
        {LOGITS "{name: y, op: slice, args: [h], dim: 1, start: -1}", 1},
        {LOGITS "{name: y, op: slice, args: [h], dim: 1, start: 1, step: 4}", 4},
        {LOGITS "{name: y, op: slice, args: [h], dim: 2, stop: 2}", 4},
        {LOGITS "{name: y, op: slice, args: [h], dim: 1, start: 1}", 16},
        {LOGITS "{name: s, op: softmax, args: [h]}, {name: t, op: transpose, args: [s]}, {name: y, op: slice, args: "
                "[t], dim: 2, start: 3, stop: 5}",
         2},
        {LOGITS "{name: s, op: softmax, args: [h]}, {name: y, op: slice, args: [s], dim: 2, stop: 2}", 16},
        {LOGITS
         "{name: last, op: sub, args: [length, 1]}, {name: y, op: dynamic_slice, args: [h, last], dim: 1, size: 1}",
         1},
        {LOGITS "{name: y, expr: 'take(exp(h), length * 8 - 64, dim=1)'}", 1},
        {LOGITS "{name: y, expr: 'take(transpose(exp(h)), constant(value=[[16]], dtype=i64), dim=2)'}", 1},
        {LOGITS LAST "{name: y, expr: 'gather(exp(h), last, dim=1)'}", 1},
        {LOGITS LAST "{name: y, expr: 'gather(h, last * 3 - 20, dim=1)'}", 1},
        {LOGITS "{name: y, expr: 'gather(h, reshape(length, shape=[1, 1, 1]), dim=1)'}", 1},
        {LOGITS LAST "{name: y, expr: 'gather(transpose(h, perm=[1, 2, 0]), reshape(last, shape=[1, 1, 2]), dim=0)'}",
         1},
        {LAST "{name: h, expr: 'linear(reshape(transpose(x, perm=[1, 0, 2]), shape=[32, 8]), w)'}, "
              "{name: y, expr: 'gather(reshape(h, shape=[16, 2, 8]), reshape(last, shape=[1, 2, 1]), dim=0)'}",
         1},
        {LAST "{name: h, expr: 'linear(reshape(x + iota(shape=[16, 1], dim=0, dtype=f32), shape=[32, 8]), w)'}, "
              "{name: y, expr: 'gather(reshape(h, shape=[2, 16, 8]), last, dim=1)'}",
         1},
        {LOGITS LAST "{name: y, expr: 'gather(h + iota(shape=[16, 1], dim=0, dtype=f32), last, dim=1)'}", 16},
        {LOGITS LAST "{name: y, expr: 'gather(h, last - iota(shape=[8], dim=0), dim=1)'}", 16},
        {LOGITS LAST "{name: y, expr: 'take(reshape(exp(h), shape=[32, 8]), last * 5 - 20)'}", 1},
        {LOGITS LAST "{name: y, expr: 'take(reshape(transpose(h, perm=[1, 0, 2]), shape=[32, 8]), last * 2)'}", 1},
        {LOGITS LAST "{name: y, expr: 'take(reshape(h + sum(x, dims=[1], keepdim=true), shape=[32, 8]), last)'}", 16},
        {LOGITS "{name: y, expr: 'take(h, argmax(sum(x, dims=[0, 2]), dim=0), dim=1)'}", 16},
        {LOGITS "{name: a, op: slice, args: [h], dim: 1, start: -1}, {name: y, op: add, args: [a, h]}", 16},
        {"{name: flat, op: reshape, args: [x], shape: [32, 8]}, {name: h, op: linear, args: [flat, w]}, {name: back, "
         "op: "
         "reshape, args: [h], shape: [2, 16, 8]}, {name: y, op: slice, args: [back], dim: 1, start: -2}",
         2},
        {"{name: q, op: reshape, args: [x], shape: [1, 2, 16, 8]}, {name: a, op: attention, args: [q, q, q], causal: "
         "true}, {name: y, op: slice, args: [a], dim: 2, start: 5, stop: 6}",
         1},
        {LOGITS
         "{name: row, op: slice, args: [x], dim: 1, stop: 3}, {name: u, op: dynamic_update, args: [h, row, length], "
         "dim: 1}, {name: y, op: slice, args: [u], dim: 1, start: 8}",
         16},
    };
    for (int r = 0; r < COUNT(rows); r++)
        for (int sharded = 0; sharded < 2; sharded++) {
            const char *text = arena_printf(&arena,
                                            "mesh: [{name: d, size: %d}]\ninputs: [{name: x, dtype: f32, shape: [2, "
                                            "16, 8], sharding: [null, d, null]},\n"
                                            "  {name: w, dtype: f32, shape: [8, 8], sharding: [d, null]}, {name: "
                                            "length, dtype: i32, shape: [], x-range: [7, 12]}]\n"
                                            "nodes: [%s]\noutputs: [y]",
                                            sharded ? 3 : 1, rows[r].nodes);
            if (!CHECK(passes_keep_values(text, NULL)) || sharded) continue;
            Outcome outcome = run_passes(&arena, text, NULL);
            if (!CHECK_EQ(16 * flops_of(outcome.spmd), rows[r].left * flops_of(outcome.core)))
                fprintf(stderr, "%s\n", text);
        }
}

static void a_few_slices_of_a_long_product_go_up_together(void) {
    const char *text =
        "mesh: [{name: d, size: 2}]\n"
        "inputs: [{name: x, dtype: f32, shape: [1024, 4], sharding: [d, null]}, {name: w, dtype: f32, shape: [2, 4]}]\n"
        "nodes: [{name: h, expr: 'exp(linear(x, w))'}, {name: y, expr: 'slice(h, dim=0, start=-2) - slice(h, dim=0, "
        "stop=2)'}]\n"
        "outputs: [y]";
    CHECK(passes_keep_values(text, NULL));
    CHECK(flops_of(run_passes(&arena, text, NULL).spmd) <= 2 * 4 * 4 * 2);
}

int main(void) {
    RUN(only_the_wanted_rows_are_computed);
    RUN(a_few_slices_of_a_long_product_go_up_together);
    arena_free(&arena);
    return test_summary();
}
