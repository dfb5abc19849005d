#include "ir/partition/pipeline.h"
#include "ir/testing/harness.h"
#include "lib/test.h"

static Arena arena;

static const char *pipelined(const char *nodes, const char *outputs) {
    return arena_printf(&arena,
                        "mesh: [{name: pp, size: 3}, {name: d, size: 2}]\npipeline: {axis: pp, microbatches: 2}\n"
                        "inputs: [{name: x, dtype: f32, shape: [8, 4], sharding: [d, null], microbatch_dim: 0},\n"
                        "  {name: t, dtype: f32, shape: [8, 4], microbatch_dim: 0}, {name: w, dtype: f32, shape: [4, "
                        "4], sharding: [d, null]}]\n"
                        "nodes: [{name: h, op: linear, args: [x, w]}, %s]\noutputs: %s",
                        nodes, outputs);
}

static void weights_move_once_a_step_and_masks_are_cut(void) {
    Outcome outcome = run_passes(&arena, "testdata/workloads/pipeline_train.yaml", NULL);
    FOR_EACH (node, outcome.spmd->nodes) {
        if (node->op == OP_ALL_GATHER) CHECK_EQ(node->section, SECTION_BEFORE);
        if (node->op == OP_REDUCE_SCATTER) CHECK_EQ(node->section, SECTION_AFTER);
        if (node->op == OP_SEND) CHECK_EQ(node->section, node->stage ? SECTION_FORWARD : SECTION_BACKWARD);
        if (node->op == OP_ACCUMULATE) CHECK_EQ(node->dtype, DT_F32);
        if (node->dtype == DT_BOOL) CHECK(in_microbatch_loop(node->section) && node->shape.dims[0] == 2);
    }
    CHECK_EQ(count_ops(outcome.spmd, OP_SEND), 2);
    CHECK_EQ(count_ops(outcome.spmd, OP_ACCUMULATE), 5);
}

static void results_are_those_without_a_pipeline(void) {
    static const char *const rows[][2] = {
        {"{name: e, op: exp, args: [t]}, {name: y, op: mul, args: [h, e], stage: 2}", "[y]"},
        {"{name: late, op: exp, args: [h], stage: 2}, {name: y, op: sin, args: [late], stage: 1}", "[y]"},
        {"{name: y, op: argmax, args: [h], dim: 0, stage: 1}, {name: v, op: var, args: [h], dims: [0]}, {name: m, op: "
         "min, args: [h]}",
         "[y, v, m]"},
        {"{name: tied, op: linear, args: [h, w], stage: 2}, {name: s, op: sin, args: [tied]}, {name: loss, op: mean, "
         "args: [s]},"
         " {name: dw, op: grad, args: [loss, w]}, {name: dx, op: grad, args: [loss, x]}, {name: next, op: sub, args: "
         "[w, dw], stage: 1}",
         "[loss, dx, {name: next, sharding: [d, null], alias: w}]"},
    };
    for (int r = 0; r < COUNT(rows); r++) CHECK(passes_keep_values(pipelined(rows[r][0], rows[r][1]), NULL));
}

static void what_cannot_be_cut_is_refused_by_name(void) {
    static const char *const rows[][2] = {
        {"{name: centre, op: mean, args: [h], dims: [0]}, {name: y, op: sub, args: [h, centre]}",
         "'y' cannot be cut into microbatches without changing its result: it needs all of them for 'centre'"},
        {"{name: y, op: linear, args: [h, h]}",
         "'y' cannot be cut into microbatches without changing its result: it needs other rows of 'h'"},
        {"{name: y, op: concat, args: [h, h], dim: 0}",
         "'y' cannot be cut into microbatches without changing its result: it mixes the rows of 'h'"},
        {"{name: s, op: sum, args: [h]}, {name: e, op: exp, args: [s]}, {name: y, op: grad, args: [e, w]}",
         "cannot be cut into microbatches"},

    };
    for (int r = 0; r < COUNT(rows); r++)
        CHECK_CONTAINS(run_passes(&arena, pipelined(rows[r][0], "[y]"), NULL).error, rows[r][1]);
}

int main(void) {
    RUN(weights_move_once_a_step_and_masks_are_cut);
    RUN(results_are_those_without_a_pipeline);
    RUN(what_cannot_be_cut_is_refused_by_name);
    arena_free(&arena);
    return test_summary();
}
