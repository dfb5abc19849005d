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

#define MASKED_MEAN                                                                                                    \
    "{name: valid, op: gt, args: [t, 0]}, {name: ones, op: cast, args: [valid], dtype: f32}, "                         \
    "{name: kept, op: mul, args: [h, ones], stage: 1}, {name: total, op: sum, args: [kept]}, "                         \
    "{name: count, op: sum, args: [ones]}, {name: loss, op: div, args: [total, count]}, {name: dw, op: grad, args: "   \
    "[loss, w]}"

static void a_count_of_the_labels_is_taken_first_and_the_rest_is_cut(void) {
    Outcome outcome = run_passes(&arena, pipelined(MASKED_MEAN, "[loss, dw]"), NULL);
    FOR_EACH (node, outcome.spmd->nodes) {
        if (!strcmp(node->name, "count")) CHECK_EQ(node->section, SECTION_BEFORE);
        if (node->op == OP_CONTRACT) CHECK(in_microbatch_loop(node->section));
    }
}

/* Each stage is a node of eight ranks. */
static void a_replicated_value_crosses_between_stages_in_shares(void) {
    const char *sources[] = {"shape: [4, 8*N, N]", "shape: [4, 8*N - 1, N + 1]", "shape: [4, 8*N, N], partial: [d]",
                             "shape: [4, 8*N, N], sharding: [null, null, e]"};
    for (int i = 0; i < COUNT(sources); i++) {
        const char *text = arena_printf(
            &arena,
            "dims: {N: 1024}\nx-small: {N: 2}\nmesh: [{name: pp, size: 2}, {name: d, size: 4}, {name: e, size: 2}]\n"
            "pipeline: {axis: pp, microbatches: 2}\ninputs: [{name: x, dtype: f32, microbatch_dim: 0, %s}]\n"
            "nodes: [{name: h, op: mul, args: [x, 0.5]}, {name: y, op: sin, args: [h], stage: 1}]\noutputs: [y]",
            sources[i]);
        Outcome outcome = run_passes(&arena, text, NULL);
        FOR_EACH (node, outcome.spmd->nodes)
            if (node->op == OP_SEND) CHECK(node_bytes(node) <= 2 * 8192 * 1028 * 4 / 4);
        CHECK(passes_keep_values(text, &(Setting){"tiny", .read.small = true}));
    }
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
        {MASKED_MEAN, "[loss, dw]"},
        {"{name: n, op: var, args: [t], dims: [0]}, {name: m, op: mean, args: [t], dims: [0]}, {name: c, op: sub, "
         "args: [t, m]}, "
         "{name: s, op: div, args: [c, n]}, {name: y, op: mul, args: [s, h], stage: 2}",
         "[y, n]"},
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
    RUN(a_count_of_the_labels_is_taken_first_and_the_rest_is_cut);
    RUN(a_replicated_value_crosses_between_stages_in_shares);
    RUN(results_are_those_without_a_pipeline);
    RUN(what_cannot_be_cut_is_refused_by_name);
    arena_free(&arena);
    return test_summary();
}
