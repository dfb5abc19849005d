#include "ir/testing/harness.h"
#include "lib/test.h"

static Arena arena;

/* `mask` is nodes that make m from i and j, from `back`, which is i - j, and from `noise`. */
static const char *windowed(const char *mesh, const char *cut, int length, bool causal, const char *mask) {
    return arena_printf(
        &arena,
        "dims: {S: %d}\nmesh: [%s]\n"
        "inputs: [{name: noise, dtype: bool, shape: [S, S]},\n"
        "  {name: q, dtype: f32, shape: [1, 2, S, 2], sharding: &cut [null, null, %s, null]},\n"
        "  {name: k, dtype: f32, shape: [1, 1, S, 2], sharding: *cut}, {name: v, dtype: f32, shape: [1, 1, S, 2], "
        "sharding: *cut}]\n"
        "nodes: [{name: i, op: iota, shape: [S, 1], dim: 0}, {name: j, op: iota, shape: [S], dim: 0},\n"
        "  {name: back, op: sub, args: [i, j]}, %s,\n"
        "  {name: y, op: attention, args: [q, k, v, m], causal: %s}, {name: dq, op: grad, args: [y, q, q]},\n"
        "  {name: dk, op: grad, args: [y, k, q]}, {name: dv, op: grad, args: [y, v, q]}]\n"
        "outputs: [{name: y, sharding: *cut}, {name: dq, sharding: *cut}, {name: dk, sharding: *cut}, {name: dv, "
        "sharding: *cut}]",
        length, mesh, cut, mask, causal ? "true" : "false");
}

/* Of k and v, forward; or -1 if anything but halos is sent. */
static int64_t halo_rows(const char *graph) {
    Setting setting = {.target = "tiny"};
    CHECK(passes_keep_values(graph, &setting));
    const Graph *spmd = run_passes(&arena, graph, &setting).spmd;
    int64_t rows = 0;
    FOR_EACH (node, spmd->nodes) {
        if (op_table[node->op].class != CLASS_COLLECTIVE) continue;
        if (node->op != OP_PERMUTE) return -1;
        rows += node->backward ? 0 : node->shape.dims[2];
    }
    return rows / 2;
}

static void a_window_sends_only_what_it_reaches(void) {
    static const struct {
        bool causal;
        const char *mask;
        int rows;
    } cases[] = {
        {true, "{name: m, op: lt, args: [back, 3]}", 2},
        {true, "{name: m, op: ge, args: [3, back]}", 3},
        {true, "{name: m, op: lt, args: [back, 1]}", 0},
        {true, "{name: far, op: ge, args: [back, 8]}, {name: m, op: not, args: [far]}", 7},
        {true,
         "{name: from, op: sub, args: [i, 4]}, {name: near, op: gt, args: [j, from]}, {name: m, op: and, args: [noise, "
         "near]}",
         3},
        {false, "{name: apart, op: abs, args: [back]}, {name: m, op: le, args: [apart, 2]}", 4},
        {false,
         "{name: a, op: gt, args: [back, 1]}, {name: b, op: lt, args: [back, -5]}, {name: c, op: or, args: [a, b]},"
         "{name: d, op: not, args: [c]}, {name: m, op: transpose, args: [d]}",
         6},
        {false, "{name: m, op: lt, args: [back, 3]}", -1},
        {true, "{name: near, op: lt, args: [back, 3]}, {name: m, op: or, args: [near, noise]}", -1},
        {true, "{name: sum, op: add, args: [i, j]}, {name: m, op: lt, args: [sum, 3]}", -1},
        {true, "{name: wraps, op: add, args: [back, 2147483640]}, {name: m, op: lt, args: [wraps, 2147483643]}", -1},
    };
    for (int i = 0; i < COUNT(cases); i++)
        if (!CHECK_EQ(halo_rows(windowed("{name: sp, size: 8}", "sp", 32, cases[i].causal, cases[i].mask)),
                      cases[i].rows))
            fprintf(stderr, "  that was %s\n", cases[i].mask);
}

static void blocks_may_be_uneven_or_on_two_axes(void) {
    const char *mask = "{name: apart, op: abs, args: [back]}, {name: m, op: le, args: [apart, 3]}";
    CHECK_EQ(halo_rows(windowed("{name: sp, size: 8}", "sp", 25, false, mask)), 6);
    CHECK_EQ(halo_rows(windowed("{name: a, size: 2}, {name: b, size: 3}", "[b, a]", 24, false, mask)), 6);
    CHECK_EQ(halo_rows(windowed("{name: sp, size: 2, balance: head_tail}", "sp", 24, false, mask)), -1);
}

static void interleaved_blocks_have_no_neighbours(void) {
    CHECK(passes_keep_values(
        "mesh: [{name: sp, size: 2}]\n"
        "inputs: [{name: parts, dtype: f32, shape: [3, 8, 2], sharding: &cut [null, sp, null]}]\n"
        "nodes: [{name: x, op: reshape, args: [parts], shape: [1, 1, 24, 2]},\n"
        "  {name: i, op: iota, shape: [24, 1], dim: 0}, {name: j, op: iota, shape: [24], dim: 0},\n"
        "  {name: back, op: sub, args: [i, j]}, {name: m, op: lt, args: [back, 3]},\n"
        "  {name: y, op: attention, args: [x, x, x, m], causal: true}, {name: d, op: grad, args: [y, parts, x]}]\n"
        "outputs: [{name: d, sharding: *cut}]",
        NULL));
}

int main(void) {
    RUN(a_window_sends_only_what_it_reaches);
    RUN(blocks_may_be_uneven_or_on_two_axes);
    RUN(interleaved_blocks_have_no_neighbours);
    arena_free(&arena);
    return test_summary();
}
