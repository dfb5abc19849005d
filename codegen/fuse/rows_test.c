/* Kernels that reduce along rows: the forms that they take, and their values where those forms are most fragile. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

static const char *one_op(const char *dtype, const char *shape, const char *formula) {
    return FORMAT("inputs: [{name: x, dtype: %s, shape: [%s]}]\nnodes: [{name: y, expr: '%s'}]\noutputs: [y]", dtype,
                  shape, formula);
}

static const char *source_of(const char *graph, const char *flags) {
    report_of(&arena, graph, "compile --verify %s", flags);
    return file_text(&arena, scratch_file(&arena, "kernels.cu"));
}

static void a_held_row_takes_two_passes(void) {
    const char *softmax = source_of(one_op("bf16", "16384, 8192", "softmax(x)"), "");
    CHECK(strstr(softmax, "tcc_below_row_peak") && strstr(softmax, "tcc_extreme_pairs") && !strstr(softmax, "expf("));
    const char *norm = source_of("row_and_full_amax", "");
    CHECK(strstr(norm, "tcc_even_welford<32, 256>") && occurrences(norm, "tcc_extreme_pairs") == 2);
    const char *backward = source_of("layer_norm_backward", "");
    CHECK(strstr(backward, "tcc_even_welford<16, 256>") && strstr(backward, "tcc_prefetch"));
    CHECK_EQ(occurrences(backward, "tcc_reduce_together"), 2);
}

static void any_other_keeps_the_online_form(void) {
    CHECK_CONTAINS(source_of(one_op("f32", "512, 4194304", "softmax(x)"), ""), "tcc_max_sum_exp ");
    CHECK_CONTAINS(source_of(one_op("bf16", "4096, 65536", "var(x, dims=[1])"), ""), "tcc_welford ");
}

static void long_rows_take_clusters_where_there_are_any(void) {
    const char *softmax = one_op("bf16", "512, 131072", "softmax(x)"), *loss = source_of("cross_entropy_step", "");
    CHECK(strstr(loss, "tcc_reduce_cluster<2048, 512>") && strstr(loss, "tcc_is_among") && !strstr(loss, "expf("));
    CHECK_CONTAINS(source_of(softmax, "--target b200"), "tcc_reduce_cluster<2048, 256>");
    CHECK(!strstr(source_of(softmax, "--target a100"), "cluster"));
    CHECK(!strstr(source_of(softmax, "--no-hopper"), "cluster"));
}

static void an_exp_is_quick_only_where_no_result_shows_it(void) {
    CHECK(!strstr(source_of(one_op("f32", "64, 512", "cast(softmax(x), dtype=bf16)"), ""), "expf("));
    CHECK_CONTAINS(source_of(one_op("f32", "64, 512", "softmax(x)"), ""), "expf(");
    CHECK_CONTAINS(source_of(one_op("f32", "64, 512", "cast(sin(exp(x - 1)), dtype=bf16)"), ""), "expf(");
}

static void a_dear_operand_is_computed_before_it_is_broadcast(void) {
    const char *graph = "dims: {S: 8192}\ninputs: [{name: x, dtype: bf16, shape: [32, S, 128]}, {name: a, dtype: f32, "
                        "shape: [S, 128]}]\nnodes: [{name: y, expr: 'x * cast(cos(a), dtype=bf16)'}]\noutputs: [y]";
    CHECK_EQ(figure(report_of(&arena, graph, "compile"), "totals.kernels"), 2);
    CHECK_EQ(figure(report_of(&arena, graph, "compile -D S=16"), "totals.kernels"), 1);
}

/* On the tiny target, these rows are in registers, in shared memory, across clusters, and read again. */
static const int lengths[] = {64, 760, 1003, 2048, 3000, 9000};

/* Row 1 is all -inf, rows 2 and 3 have a NaN and an infinity, and row 4 has one finite element. */
static void add_extreme_rows(Batch *batch, const char *dtype, int length) {
    add_case(
        batch,
        "in: x#, dtype: %s, shape: [7, %d], x-range: [-40, 40]\nin: label#, dtype: i64, shape: [7], x-range: [-1, %d]\n"
        "node: r#, op: iota, shape: [7, 1], dim: 0\nnode: c#, expr: 'iota(shape=[%d], dim=0) == 37'\n"
        "node: nan#, op: constant, value: nan, dtype: %s\nnode: inf#, op: constant, value: inf, dtype: %s\n"
        "node: hidden#, expr: 'where((r# == 1) | ((r# == 4) & ~c#), -inf#, where(r# == 5, x# * 1024, x#))'\n"
        "node: e#, expr: 'cast(where(c# & (r# == 2), nan#, where(c# & (r# == 3), inf#, hidden#)), dtype=%s)'\n"
        "node: p#, expr: softmax(e#)\nnode: low#, expr: 'min(e#, dims=[1])'\nnode: top#, expr: 'max(abs(x#))'\n"
        "node: loss#, expr: 'mean(cross_entropy(x#, label#))'\nnode: dx#, expr: 'grad(loss#, x#)'\n"
        "out: p#\nout: low#\nout: top#\nout: loss#\nout: dx#",
        dtype, length, length, length, dtype, dtype, dtype);
}

static void extreme_logits_are_right_in_every_form(void) {
    Batch batch = {.arena = &arena, .header = ""};
    for (int i = 0; i < COUNT(lengths); i++)
        add_extreme_rows(&batch, (const char *[]){"bf16", "f16", "f32"}[i % 3], lengths[i]);
    const Doc *report = report_of(&arena, batch_text(&batch), "check --target tiny");
    CHECK(count_steps(report, "forms", "row in registers") && count_steps(report, "forms", "row across a cluster") &&
          count_steps(report, "forms", "row read again"));
    CHECK_CONTAINS(source_of(batch_text(&batch), "--target tiny"), "tcc_is_among");
}

static void huge_logits_and_a_far_mean_lose_no_digits(void) {
    Batch batch = {.arena = &arena, .header = ""};
    for (int i = 0; i < COUNT(lengths); i++) {
        add_case(&batch,
                 "in: x#, dtype: f32, shape: [3, %d], x-range: [8000000, 8000016]\n"
                 "node: y#, expr: 'cast(softmax(x#), dtype=bf16)'\nout: y#",
                 lengths[i]);
        add_case(&batch,
                 "in: x#, dtype: f32, shape: [3, %d], x-range: [299, 301]\n"
                 "node: y#, expr: 'layer_norm(x#)'\nnode: v#, expr: 'var(x#, dims=[1])'\nout: y#\nout: v#",
                 lengths[i]);
    }
    report_of(&arena, batch_text(&batch), "check --target tiny");
}

static void equal_values_have_no_variance(void) {
    enum { COLUMNS = 1536 };
    static float x[COLUMNS];
    for (int i = 0; i < COLUMNS; i++) x[i] = 10000.1f;
    const char *flags = FORMAT("--target tiny -i %s", save_tensor(&arena, "x", "F32", COLUMNS, sizeof *x, x));
    const float *y = run_for(&arena, one_op("f32", "1536", "layer_norm(x)"), flags, "y");
    for (int i = 0; i < COLUMNS && CHECK(y[i] == 0);) i++;
}

/* More rows than a last block can take partials of, and a rider in the same launch. */
static void a_cluster_may_take_several_rows(void) {
    const char *graph = "inputs: [{name: x, dtype: bf16, shape: [300, 1024]}, {name: s, dtype: f32, shape: [3]}]\n"
                        "nodes: [{name: y, expr: softmax(x)}, {name: a, expr: max(y)}, {name: v, expr: var(y)},\n"
                        "  {name: t, expr: s * 2}]\noutputs: [y, a, v, t]";
    const Doc *report = report_of(&arena, graph, "check --target tiny");
    CHECK(count_steps(report, "forms", "row across a cluster") && count_steps(report, "forms", "riders"));
}

int main(void) {
    RUN(a_held_row_takes_two_passes);
    RUN(any_other_keeps_the_online_form);
    RUN(long_rows_take_clusters_where_there_are_any);
    RUN(an_exp_is_quick_only_where_no_result_shows_it);
    RUN(a_dear_operand_is_computed_before_it_is_broadcast);
    RUN(extreme_logits_are_right_in_every_form);
    RUN(huge_logits_and_a_far_mean_lose_no_digits);
    RUN(equal_values_have_no_variance);
    RUN(a_cluster_may_take_several_rows);
    arena_free(&arena);
    return test_summary();
}
