/* Updates of a few rows move only those. testdata/cases/sparse_updates.yaml has more of their values. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

static Arena arena;

static const char *graph(const char *path) { return file_text(&arena, arena_printf(&arena, "testdata/%s.yaml", path)); }

static int64_t kernel_bytes(const char *text, const char *flags) {
    return figure(report_of(&arena, text, "compile --verify %s", flags), "totals.kernel_bytes");
}

static void the_bytes_do_not_grow_with_a_table_or_a_stack(void) {
    const char *text = graph("cases/sparse_updates");
    CHECK_EQ(kernel_bytes(text, "-D V=100000"), kernel_bytes(text, "-D V=1000"));
    text = replaced(&arena, replaced(&arena, text, "[3, 2, 6, 8]", "[3, 2, 60000, 8]"), "  - new_middle\n", "");
    CHECK(kernel_bytes(replaced(&arena, text, "op: sum, args: [stack0]", "op: sum, args: [new]"), "") < 200000);
    report_of(&arena, graph("cases/sparse_updates"), "compile");
    const char *faults = has_nvcc() ? nvcc_faults(&arena, 80) : NULL;
    if (!CHECK(!faults)) fputs(faults, stderr);
}

static void a_layer_may_be_chosen_at_run_time_and_a_rate_come_in_parts(void) {
    const char *text =
        "dims: {C: 6}\n"
        "inputs: [{name: k, dtype: bf16, shape: [3, C, 16]}, {name: v, dtype: bf16, shape: [3, C, 16]},\n"
        "  {name: w, dtype: f32, shape: [C, 16]}, {name: x, dtype: bf16, shape: [1, 2, 16]},\n"
        "  {name: l, dtype: i32, shape: [], x-range: [-1, 5]}, {name: at, dtype: i32, shape: [1, 2, 1]}]\n"
        "nodes: [{name: a, expr: 'dynamic_update(dynamic_slice(k, l, dim=0, size=1), x, 2 * l, dim=1)'},\n"
        "  {name: k2, expr: 'dynamic_update(k, a, l, dim=0)'},\n"
        "  {name: b, expr: 'scatter(dynamic_slice(v, l, dim=0, size=1), at, x, dim=1)'},\n"
        "  {name: v2, expr: 'dynamic_update(v, b, l, dim=0)'}, {name: y, expr: 'slice(a + b, dim=1, stop=4)'},\n"
        "  {name: w2, expr: 'w - 0.1 * (grad(take(w, at), w) / 4) * 3'}]\n"
        "outputs: [{name: k2, alias: k}, {name: v2, alias: v}, {name: w2, alias: w}, y]\n";
    report_of(&arena, text, "check --verify --runs 6");
    CHECK_EQ(kernel_bytes(text, "-D C=100000"), kernel_bytes(text, "-D C=1000"));
}

/* Rows that are moved, changed by their own values, or read both before and after. */
static void a_table_that_its_own_update_reads_stays_in_place(void) {
    static const char *const updates[] = {
        "scatter(w#, reshape(at#, shape=[5, 1]), take(w#, at# + 1), dim=0)", "index_add(w#, at#, -0.5 * take(w#, at#))",
        "dynamic_update(w#, 2 * dynamic_slice(w#, max(at#), dim=0, size=3), min(at#), dim=0)",
        "dynamic_update(w#, slice(w#, dim=0, stop=5), min(at#) + 1, dim=0)"};
    Batch batch = {&arena, .header = "dims: {V: 9}"};
    for (int i = 0; i < COUNT(updates); i++)
        add_case(&batch,
                 "in: w#, dtype: f32, shape: [V, 16]\nin: at#, dtype: i32, shape: [5]\nnode: y#, expr: '%s'\n"
                 "node: z#, expr: 'take(w#, at#) - take(y#, at#)'\nout: y#, alias: w#\nout: z#",
                 updates[i]);
    report_of(&arena, batch_text(&batch), "check --verify");
    CHECK_EQ(kernel_bytes(batch_text(&batch), "-D V=100000"), kernel_bytes(batch_text(&batch), "-D V=1000"));
}

static void several_lookups_and_single_elements_stay_sparse(void) {
    static const char *const cases[][3] = {
        {"f32", "V, 8", "w# - 0.1 * grad(take(w#, at#) - 3 * take(w#, at# + 1), w#)"},
        {"f32", "V", "w# - 0.1 * grad(take(w#, at#), w#)"},
        {"bf16", "3, V", "w# - 0.5 * grad(take(w#, at#, dim=1), w#)"},
        {"f32", "2, V", "w# + grad(gather(w#, reshape(at#, shape=[2, 9]), dim=1), w#)"},
        {"bf16", "V, 2", "index_add(w#, at#, 0.5)"}};
    Batch batch = {&arena, .header = "dims: {V: 1200}"};
    for (int i = 0; i < COUNT(cases); i++)
        add_case(&batch,
                 "in: w#, dtype: %s, shape: [%s]\nin: at#, dtype: i32, shape: [18], x-range: [-1, 4]\n"
                 "node: y#, expr: '%s'\nout: y#, alias: w#",
                 cases[i][0], cases[i][1], cases[i][2]);
    CHECK_EQ(count_steps(report_of(&arena, batch_text(&batch), "check --verify"), "forms", "sums of rows"), 6);
    CHECK_EQ(kernel_bytes(batch_text(&batch), "-D V=100000"), kernel_bytes(batch_text(&batch), "-D V=10000"));
}

/* 0 times infinity is not 0, so every row changes. */
static void a_rate_that_may_not_be_finite_reaches_every_row(void) {
    const char *text = graph("plans/embedding_sgd");
    CHECK(kernel_bytes(replaced(&arena, text, "0.1]", ".inf]"), "") > 10 * kernel_bytes(text, ""));
}

/* One at a time, bf16 would stop at 256. */
static void repeated_rows_are_summed_before_they_are_rounded(void) {
    const char *text = "inputs: [{name: table, dtype: bf16, shape: [3, 16], x-values: [256]},\n"
                       "  {name: ids, dtype: i32, shape: [2100], x-values: [1]}]\n"
                       "nodes: [{name: y, op: index_add, args: [table, ids, 0.5]}]\n"
                       "outputs: [{name: y, alias: table}]\n";
    CHECK_EQ(count_steps(report_of(&arena, text, "check"), "forms", "sums of rows"), 1);
}

/* The first stack is read after the second is made, so they cannot be one buffer. */
static void an_earlier_version_that_is_read_late_is_kept(void) {
    report_of(&arena,
              "inputs: [{name: s, dtype: f32, shape: [4, 8]}, {name: x, dtype: f32, shape: [1, 8]}]\n"
              "nodes: [{name: a, op: dynamic_update, args: [s, x, 0], dim: 0},\n"
              "  {name: b, op: dynamic_update, args: [a, x, 1], dim: 0}, {name: y, op: sub, args: [a, b]}]\n"
              "outputs: [{name: b, alias: s}, y]\n",
              "check --verify");
}

/* The indices repeat, and some are outside. They are broadcast, shared by two scatters, or differ along other dims. */
static void many_indices_are_scattered_at_once_and_the_last_wins(void) {
    const char *text = "dims: {T: 70, C: 20}\n"
                       "inputs: [{name: k, dtype: bf16, shape: [2, 3, C, 16]},\n"
                       "  {name: v, dtype: bf16, shape: [2, 3, C, 16]}, {name: x, dtype: bf16, shape: [2, T, 3, 16]},\n"
                       "  {name: at, dtype: i64, shape: [2, 1, T, 1], x-range: [-2, 23]},\n"
                       "  {name: table, dtype: f32, shape: [9, 5]}, {name: y, dtype: f32, shape: [5, 33]},\n"
                       "  {name: each, dtype: i32, shape: [33, 5], x-range: [-1, 11]}]\n"
                       "nodes: [{name: new, op: transpose, args: [x], perm: [0, 2, 1, 3]},\n"
                       "  {name: k2, expr: 'scatter(k, at, new, dim=2)'},\n"
                       "  {name: v2, expr: 'scatter(v, at, -new, dim=2)'},\n"
                       "  {name: z, expr: 'scatter(table, each, transpose(y), dim=0)'}]\n"
                       "outputs: [{name: k2, alias: k}, {name: v2, alias: v}, z]\n";
    CHECK_EQ(count_steps(report_of(&arena, text, "check --verify"), "forms", "updates in order"), 0);
    CHECK_EQ(count_steps(report_of(&arena, text, "compile -D T=8192 -D C=8192"), "forms", "updates in order"), 0);
    CHECK(count_steps(report_of(&arena, text, "check -D T=16"), "forms", "updates in order"));
}

int main(void) {
    RUN(the_bytes_do_not_grow_with_a_table_or_a_stack);
    RUN(a_layer_may_be_chosen_at_run_time_and_a_rate_come_in_parts);
    RUN(a_table_that_its_own_update_reads_stays_in_place);
    RUN(several_lookups_and_single_elements_stay_sparse);
    RUN(a_rate_that_may_not_be_finite_reaches_every_row);
    RUN(repeated_rows_are_summed_before_they_are_rounded);
    RUN(an_earlier_version_that_is_read_late_is_kept);
    RUN(many_indices_are_scattered_at_once_and_the_last_wins);
    arena_free(&arena);
    return test_summary();
}
