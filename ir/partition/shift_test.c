/* Slices, pads, concats and reshapes along sharded dims: what they send, and their values. */
#include "ir/testing/harness.h"
#include "lib/test.h"

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

static const Setting exactly = {"tiny", .exact = true};

/* N is 4096 for the plan and 8 for the values. A row of x has ROW bytes. */
enum { ROW = 4096 * 4 };

static void sends_at_most(int64_t bytes, const char *mesh, const char *body) {
    const char *text = FORMAT("dims: {N: 4096}\nx-small: {N: 8}\nmesh: %s\n%s", mesh, body);
    Outcome outcome = run_passes(&arena, text, NULL);
    if (!CHECK(!outcome.error && total_bytes_sent(outcome.spmd) <= bytes))
        fprintf(stderr, "%s\n  %s\n", text,
                outcome.error ? outcome.error
                              : FORMAT("sends %lld bytes in %s", (long long)total_bytes_sent(outcome.spmd),
                                       collectives_text(&arena, outcome.spmd)));
    CHECK(passes_keep_values(text, &(Setting){"tiny", .read.small = true}));
}

static const char *const FOUR = "[{name: d, size: 4}]";

static const char *on_rows(const char *rows, const char *axes, const char *nodes) {
    return FORMAT("inputs: [{name: x, dtype: f32, shape: [%s, N], sharding: &cut [%s, null]}]\n"
                  "nodes: [%s, {name: z, op: sin, args: [y]}, {name: dx, op: grad, args: [z, x]}]\n"
                  "outputs: [{name: y, sharding: *cut}, {name: dx, sharding: *cut}]",
                  rows, axes, nodes);
}

static void a_strided_slice_keeps_each_ranks_own_rows(void) {
    const char *slices[] = {"step: 2", "start: 1, step: 2", "start: 2, step: 4", "step: 8*N/4"};
    for (int i = 0; i < COUNT(slices); i++) {
        const char *nodes = FORMAT("{name: y, op: slice, args: [x], dim: 0, %s}", slices[i]);
        sends_at_most(0, FOUR, on_rows("8*N", "d", nodes));
        sends_at_most(0, "[{name: d, size: 2}, {name: e, size: 2}]", on_rows("8*N", "[d, e]", nodes));
    }
    sends_at_most(16 * ROW, FOUR, on_rows("8*N+5", "d", "{name: y, op: slice, args: [x], dim: 0, step: 3}"));
    sends_at_most(16 * ROW, FOUR, on_rows("8*N", "d", "{name: y, op: slice, args: [x], dim: 0, start: 4, step: 2}"));
}

static void a_roll_and_a_convolution_send_their_edges(void) {
    sends_at_most(24 * ROW, FOUR,
                  on_rows("8*N", "d",
                          "{name: head, op: slice, args: [x], dim: 0, stop: -3}, {name: tail, op: slice, args: [x], "
                          "dim: 0, start: -3}, {name: y, op: concat, args: [tail, head], dim: 0}"));
    sends_at_most(32 * ROW, FOUR,
                  on_rows("8*N", "d",
                          "{name: p, op: pad, args: [x], dim: 0, before: 2}, {name: a, op: slice, args: [p], dim: 0, "
                          "stop: -2}, {name: b, op: slice, args: [p], dim: 0, start: 1, stop: -1}, {name: c, op: mul, "
                          "args: [a, b]}, {name: y, op: add, args: [c, x]}"));
}

static void short_and_long_shifts_keep_their_values(void) {
    for (int size = 20; size <= 33; size++)
        for (int shift = 0; shift < 16; shift++)
            CHECK(passes_keep_values(
                FORMAT("dims: {A: %d, B: %d}\nmesh: [{name: d, size: 4}]\n"
                       "inputs: [{name: x, dtype: i32, shape: [2, %d], sharding: &cut [null, d]},\n"
                       "  {name: few, dtype: i32, shape: [2, 1 + B]}, {name: one, dtype: i32, shape: [2, 1]}]\n"
                       "nodes: [{name: wide, op: pad, args: [x], dim: 1, before: A, after: B, value: 9},\n"
                       "  {name: narrow, op: slice, args: [x], dim: 1, start: A, stop: -1 - B},\n"
                       "  {name: sparse, op: slice, args: [x], dim: 1, start: A, step: 2 + B},\n"
                       "  {name: joined, op: concat, args: [few, narrow, one], dim: 1}]\n"
                       "outputs: [{name: wide, sharding: *cut}, {name: narrow, sharding: *cut},\n"
                       "  {name: sparse, sharding: *cut}, {name: joined, sharding: *cut}]",
                       shift % 4 * (shift % 4), shift / 4, size),
                &exactly));
}

#define GATED                                                                                                          \
    "{name: h, op: linear, args: [x, packed]}, {name: gate, op: slice, args: [h], dim: 1, stop: 2*N},\n"               \
    "{name: up, op: slice, args: [h], dim: 1, start: 2*N}, {name: y, op: mul, args: [gate, up]}"

static void packed_weights_stay_where_they_are(void) {
    const char *balances[] = {FOUR, "[{name: d, size: 4, balance: head_tail}]"};
    for (int i = 0; i < COUNT(balances); i++)
        sends_at_most(
            0, balances[i],
            "inputs: [{name: x, dtype: f32, shape: [N, N]}, {name: w, dtype: f32, shape: [2, 2*N, N], sharding: &w "
            "[null, d, null]}]\nnodes: [{name: packed, op: reshape, args: [w], shape: [4*N, N]}, " GATED
            ", {name: dw, op: grad, args: [y, w]}]\noutputs: [{name: y, sharding: [null, d]}, {name: dw, sharding: "
            "*w}]");
    sends_at_most(0, FOUR,
                  "inputs: [{name: x, dtype: f32, shape: [N, N]}, {name: u, dtype: f32, shape: [2*N, N], sharding: &w "
                  "[d, null]}, {name: v, dtype: f32, shape: [2*N, N], sharding: *w}]\n"
                  "nodes: [{name: packed, op: concat, args: [u, v], dim: 0}, " GATED
                  ", {name: du, op: grad, args: [y, u]}, {name: dv, op: grad, args: [y, v]}]\n"
                  "outputs: [{name: y, sharding: [null, d]}, {name: du, sharding: *w}, {name: dv, sharding: *w}]");
    /* Queries, keys and values, of which the first are the most. */
    sends_at_most(
        0, FOUR,
        "inputs: [{name: x, dtype: f32, shape: [N, N]}, {name: u, dtype: f32, shape: [4*N, N], sharding: &w "
        "[d, null]}, {name: v, dtype: f32, shape: [N, N], sharding: *w}]\n"
        "nodes: [{name: packed, op: concat, args: [u, v, v], dim: 0}, {name: h, op: linear, args: [x, packed]},\n"
        "  {name: s, op: sin, args: [h]}, {name: q, op: slice, args: [s], dim: 1, stop: 4*N},\n"
        "  {name: k, op: slice, args: [s], dim: 1, start: 4*N, stop: 5*N}, {name: value, op: slice, args: [s], dim: 1, "
        "start: 5*N}]\n"
        "outputs: [{name: q, sharding: &y [null, d]}, {name: k, sharding: *y}, {name: value, sharding: *y}]");
}

/* Each makes y of the flattened rows, with their shape. */
static void a_flattened_uneven_dim_keeps_its_blocks(void) {
    static const char *const rows[] = {
        "{name: y, op: layer_norm, args: [flat]}",
        "{name: y, op: linear, args: [flat, w]}",
        "{name: t, op: transpose, args: [flat]}, {name: s, op: softmax, args: [t], dim: 0}, {name: y, op: transpose, "
        "args: [s]}",
        "{name: heads, op: reshape, args: [flat], shape: [-1, 4]}, {name: n, op: rms_norm, args: [heads]}, {name: y, "
        "op: reshape, args: [n], shape: [-1, 8]}",
        "{name: a, op: slice, args: [flat], dim: 1, start: 3}, {name: y, op: pad, args: [a], dim: 1, after: 3}",
        "{name: i, op: reshape, args: [ids], shape: [-1]}, {name: e, op: take, args: [w, i]}, {name: y, op: mul, args: "
        "[e, flat]}",
        "{name: top, op: max, args: [flat], dims: [0], keepdim: true}, {name: y, op: sub, args: [flat, top]}",
        "{name: i, op: reshape, args: [ids], shape: [-1]}, {name: l, op: cross_entropy, args: [flat, i]}, {name: m, "
        "op: mean, args: [l]}, {name: y, op: mul, args: [flat, m]}",
    };
    for (int r = 0; r < COUNT(rows); r++)
        sends_at_most(
            1024, FOUR,
            FORMAT("inputs: [{name: x, dtype: f32, shape: [3, 4*N-3, 8], sharding: &cut [null, d, null]}, {name: w, "
                   "dtype: f32, shape: [8, 8]},\n  {name: ids, dtype: i32, shape: [3, 4*N-3], sharding: [null, d], "
                   "x-range: [0, 8]}]\n"
                   "nodes: [{name: flat, op: reshape, args: [x], shape: [-1, 8]}, %s,\n"
                   "  {name: back, op: reshape, args: [y], shape: [3, -1, 8]}, {name: z, op: sin, args: [back]},\n"
                   "  {name: dx, op: grad, args: [z, x]}, {name: dw, op: grad, args: [z, w]}]\n"
                   "outputs: [{name: z, sharding: *cut}, {name: dx, sharding: *cut}, dw]",
                   rows[r]));
}

int main(void) {
    RUN(a_strided_slice_keeps_each_ranks_own_rows);
    RUN(a_roll_and_a_convolution_send_their_edges);
    RUN(short_and_long_shifts_keep_their_values);
    RUN(packed_weights_stay_where_they_are);
    RUN(a_flattened_uneven_dim_keeps_its_blocks);
    arena_free(&arena);
    return test_summary();
}
