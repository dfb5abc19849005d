/* Scans and sorts at the lengths where their kernels change form. Random graphs have them among other ops. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

static Arena arena;

static const char special_floats[] = "x-values: [.nan, .inf, -.inf, 0.0, -0.0, 1, 1, -2.5, 3]";

static void check_builds(int arch) {
    const char *faults = has_nvcc() ? nvcc_faults(&arena, arch) : NULL;
    if (!CHECK(!faults)) fputs(faults, stderr);
}

static void add_sort(Batch *batch, const char *type, const char *keys) {
    add_case(batch,
             "in: x#, %s\nnode: v#, op: sort, args: [x#], %s\nnode: i#, op: argsort, args: [x#], %s\nout: v#\nout: i#",
             type, keys, keys);
}

/* A block of `tiny` sorts 256. */
static void sorts_of_any_length_are_stable(void) {
    Batch batch = {&arena, .header = ""};
    add_sort(&batch, "dtype: bf16, shape: [37, 5]", "descending: true, size: 2");
    add_sort(&batch, "dtype: u8, shape: [2, 70, 3]", "dim: 1");
    add_sort(&batch, "dtype: i64, shape: [2, 300], x-values: [-4294967297, -1, 0, 1, 4294967296, 9223372036854775807]",
             "descending: true");
    add_sort(&batch, "dtype: i32, shape: [2500, 2], x-values: [-2147483648, 5, 2147483647]", "dim: 0");
    add_sort(&batch, "dtype: f32, shape: [2, 2100]", "size: 40");
    add_sort(&batch, arena_printf(&arena, "dtype: f16, shape: [700], %s", special_floats),
             "descending: true, size: 500");
    add_case(&batch, "in: x#, dtype: f32, shape: [300], %s\nnode: y#, expr: 1 / sort(x#)\nout: y#", special_floats);
    const Doc *report = report_of(&arena, batch_text(&batch), "check --target tiny --verify");
    CHECK_EQ(count_steps(report, "forms", "merge"), 5);
    report_of(&arena, batch_text(&batch), "compile");
    check_builds(80);
    if (is_soak()) report_of(&arena, batch_text(&batch), "check --seeds 5");
}

static void scans_of_any_length_and_dim(void) {
    static const char *const cases[][2] = {
        {"cumsum(x#, dim=1)", "dtype: bf16, shape: [5, 1048]"},
        {"cumsum(x#, dim=0)", "dtype: i64, shape: [4200, 3]"},
        {"cumsum(x# * 2, dim=1)", "dtype: f32, shape: [2, 9, 50]"},
        {"cumsum(x#, dim=0)", "dtype: i8, shape: [77]"},
        {"cumprod(x#, dim=0)", "dtype: f16, shape: [17001], x-values: [1, -1, 0.999, 1.001]"},
        {"cumprod(x#, dim=1)", "dtype: i32, shape: [3, 41], x-values: [3, -5]"},
        {"cummax(x#, dim=1)", "dtype: f32, shape: [40, 6], x-values: [.nan, -.inf, 1, 2, 3, 4, 5, 6, 7]"},
        {"cummin(x#, dim=0)", "dtype: u8, shape: [600, 32]"},
        {"prod(x#)", "dtype: f32, shape: [6, 7], x-range: [0.5, 1.5]"},
    };
    Batch batch = {&arena, .header = ""};
    for (int i = 0; i < COUNT(cases); i++)
        add_case(&batch, "in: x#, %s\nnode: y#, expr: '%s'\nout: y#", cases[i][1], cases[i][0]);
    const Doc *report = report_of(&arena, batch_text(&batch), "check --target tiny --verify");
    CHECK_EQ(count_steps(report, "forms", "scan"), COUNT(cases) + 1 + 3); /* prod has two dims, and three are long */
    report_of(&arena, batch_text(&batch), "compile");
    check_builds(90);
    if (is_soak()) report_of(&arena, batch_text(&batch), "check --seeds 5");
}

static const char top_k[] = "dims: {V: 128256, K: 50}\nmesh: [{name: tp, size: 8}]\n"
                            "inputs: [{name: logits, dtype: bf16, shape: [4, V], sharding: [null, tp]}]\n"
                            "nodes: [{name: best, expr: 'sort(logits, descending=true, size=K)'},\n"
                            "  {name: tokens, expr: 'argsort(logits, descending=true, size=K)'}]\n"
                            "outputs: [best, tokens]\n";

static void a_top_k_sends_only_each_ranks_first(void) {
    for (int size = 4000; size < 1000000; size *= 8) {
        const Doc *report = report_of(&arena, top_k, "compile -D V=%d", size);
        CHECK_EQ(count_steps(report, "kind", "collective"), 1);
        CHECK_EQ(figure(report, "totals.bytes_sent"), 7 * 4 * 50 * 8);
    }
    /* With ties between ranks, a rank that has less than K, and one that has nothing. */
    const char *tied = replaced(&arena, top_k, "[null, tp]", "[null, tp], x-values: [-0.0, 0.0, -1, -2, -3, -.inf]");
    const Doc *report = report_of(&arena, tied, "check -D V=321 -D K=3 --mesh tp=20 --target tiny");
    CHECK_EQ(figure(report, "totals.bytes_sent"), 19 * 4 * 3 * 8);
}

int main(void) {
    RUN(sorts_of_any_length_are_stable);
    RUN(scans_of_any_length_and_dim);
    RUN(a_top_k_sends_only_each_ranks_first);
    arena_free(&arena);
    return test_summary();
}
