/* Plans that take more than following the annotations. Each graph in testdata/plans/ says what an expert would do, and
 * has limits in `x-at-most`; the tests after those vary them. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

#include <glob.h>

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

static const char *const strategies[] = {"auto", "none", "ring", "peer", "kernel"};

static const char *plan_text(const char *name) { return file_text(&arena, FORMAT("testdata/plans/%s.yaml", name)); }

static double estimate(const char *graph, const char *flags) {
    return microseconds(field(report_of(&arena, graph, "compile %s", flags), "totals"));
}

/* `kernel_bytes` leaves out tcc's own matmuls, and `moved` is what all steps read and write. */
static double total_of(const Doc *report, const char *key) {
    if (!strcmp(key, "estimated_us")) return microseconds(field(report, "totals"));
    if (!strcmp(key, "bytes_sent")) return (double)figure(report, "totals.bytes_sent");
    if (!strcmp(key, "kernels")) return (double)figure(report, "totals.kernels");
    int64_t total = 0;
    FOR_EACH_STEP (step, report) {
        int64_t moved = figure(step, "bytes_read") + figure(step, "bytes_written");
        bool is_kernel = step_has(step, "kind", "kernel") || step_has(step, "kind", "copy");
        total += !strcmp(key, "flops") ? figure(step, key) : is_kernel || !strcmp(key, "moved") ? moved : 0;
    }
    return (double)total;
}

static void for_each_plan(void test(const char *path, const char *graph)) {
    glob_t found;
    if (!CHECK(!glob("testdata/plans/*.yaml", 0, NULL, &found))) return;
    for (size_t i = 0; i < found.gl_pathc; i++) test(found.gl_pathv[i], file_text(&arena, found.gl_pathv[i]));
    globfree(&found);
}

static void is_within_limits(const char *path, const char *graph) {
    const Doc *limits =
        doc_get(parse_document(&arena, graph, strlen(graph), &(Diag){.messages = {.arena = &arena}}), "x-at-most");
    for (int seed = 0; seed < (strstr(graph, "stage:") ? 1 : 3); seed++) { /* a node's stage follows its place */
        const Doc *report = report_of(&arena, seed ? shuffled(&arena, graph, seed) : graph, "compile --verify");
        for (int i = 0; limits && i < limits->count; i++) {
            double total = total_of(report, doc_key(limits, i)->text);
            if (!CHECK(total <= (double)doc_value(limits, i)->integer))
                fprintf(stderr, "  %s, order %d: %s is %.0f\n", path, seed, doc_key(limits, i)->text, total);
        }
    }
    double chosen = estimate(graph, "");
    for (int i = 1; i < COUNT(strategies); i++)
        if (!CHECK(chosen <= estimate(graph, FORMAT("--overlap %s", strategies[i]))))
            fprintf(stderr, "  %s is quicker with %s\n", path, strategies[i]);
}

static void each_plan_is_within_its_limits(void) { for_each_plan(is_within_limits); }

/* On the tiny target small graphs get the plans of large ones. */
static void has_right_values(const char *path, const char *graph) {
    for (int i = 0; i < (is_soak() ? COUNT(strategies) : 1); i++) /* all with TCC_SOAK */
        report_of(&arena, graph, "check --small --target tiny --overlap %s", strategies[i]);
    if (is_soak() && !strstr(path, "batch_16m")) report_of(&arena, graph, "check --dry");
}

static void each_plan_has_the_right_values(void) { for_each_plan(has_right_values); }

static int steps_that_say(const Doc *report, const char *words) {
    int count = 0;
    FOR_EACH_STEP (step, report) count += strstr(field(step, "why")->text, words) != NULL;
    return count;
}

static void a_collective_leaves_in_chunks_through_elementwise_work(void) {
    const char *graph =
        "dims: {S: 4096, K: 8192, N: 32768}\nx-small: {S: 96, K: 64, N: 128}\nmesh: [{name: tp, size: 4}]\n"
        "inputs: [{name: x, dtype: bf16, shape: [2, S, K]}, {name: b, dtype: bf16, shape: [S, N], sharding: [null, "
        "tp]},\n"
        "  {name: w, dtype: bf16, shape: [N, K], sharding: [tp, null], x-range: [-0.2, 0.2]}]\n"
        "nodes: [{name: s, op: silu, args: [x]}, {name: h, op: linear, args: [s, w]}, {name: t, op: mul, args: [h, "
        "b]},\n"
        "  {name: y, op: transpose, args: [t], perm: [1, 0, 2]}]\noutputs: [y]";
    CHECK(estimate(graph, "") < 0.8 * estimate(graph, "--overlap none"));
    CHECK(steps_that_say(report_of(&arena, graph, "check --small --target tiny"), "chunks") > 1);
}

#define TWO_LAYERS                                                                                                     \
    "dims: {M: 16384, K: 8192, N: 65536}\nx-small: {M: 128, K: 32, N: 128}\nmesh: %s\n"                                \
    "inputs: [{name: x, dtype: bf16, shape: [M%s, K], sharding: &rows [%s, null]},\n"                                  \
    "  {name: u, dtype: bf16, shape: [N, K], sharding: [%s, null], x-range: [-0.2, 0.2]},\n"                           \
    "  {name: d, dtype: bf16, shape: [K, N], sharding: [null, %s], x-range: [-0.2, 0.2]}]\n"                           \
    "nodes: [{name: h, op: linear, args: [x, u]}, {name: a, op: silu, args: [h]}, {name: y, op: linear, args: [a, "    \
    "d]}]\n"                                                                                                           \
    "outputs: [{name: y, sharding: *rows}]"

static void a_group_across_nodes_works_in_two_levels(void) {
    static const char *const meshes[][3] = {
        {"[{name: tp, size: 8}]", "tp", ""},
        {"[{name: tp, size: 8}]", "tp", " - 3"},
        {"[{name: tp, size: 4}, {name: other, size: 2}]", "tp", ""},
    };
    const char *small = save_text(&arena, "small.yaml", "{base: tiny, name: small, gpus_per_node: 4}");
    const char *large = save_text(&arena, "large.yaml", "{base: h100, name: large, gpus_per_node: 4}");
    for (int i = 0; i < COUNT(meshes); i++) {
        const char *axes = meshes[i][1], *graph = FORMAT(TWO_LAYERS, meshes[i][0], meshes[i][2], axes, axes, axes);
        const Doc *reports[] = {report_of(&arena, graph, "compile --target %s --overlap kernel", large),
                                report_of(&arena, graph, "check --small --target %s --overlap peer", small)};
        for (int r = 0; r < COUNT(reports); r++) {
            CHECK_EQ(count_steps(reports[r], "strategy", r ? "peer" : "kernel"), 2);
            CHECK_EQ(steps_that_say(reports[r], "the part between nodes"), 2);
        }
    }
}

static void an_all_reduce_between_two_matmuls_runs_inside_both(void) {
    const char *graph =
        "mode: manual\ndims: {M: 8192, K: 8192}\nx-small: {M: 64, K: 64}\nmesh: [{name: tp, size: 4}]\n"
        "inputs: [{name: x, dtype: bf16, shape: [3, M, 4*K], sharding: &columns [null, null, tp]},\n"
        "  {name: w, dtype: bf16, shape: [4*K, K], sharding: [tp, null], x-range: [-0.2, 0.2]}]\n"
        "nodes: [{name: h, op: matmul, args: [x, w]}, {name: s, op: all_reduce, args: [h], axes: [tp]},\n"
        "  {name: y, op: linear, args: [s, w]}]\noutputs: [{name: y, sharding: *columns}]";
    CHECK_EQ(count_steps(report_of(&arena, graph, "compile"), "kind", "collective_matmul"), 2);
    CHECK_EQ(count_steps(report_of(&arena, graph, "check --small --target tiny --overlap ring"), "kind",
                         "collective_matmul"),
             2);
}

static void odd_rows_of_scales_keep_a_scatter_inside_its_matmul(void) {
    const char *graph =
        "dims: {M: 16392, K: 28672, N: 8192}\nx-small: {M: 136, K: 256, N: 64}\nmesh: [{name: tp, size: 8}]\n"
        "inputs: [{name: x, dtype: f8e4m3, shape: [M, K], sharding: [null, tp]},\n"
        "  {name: w, dtype: f8e4m3, shape: [K, N], sharding: [tp, null], layout: [1, 0]},\n"
        "  {name: sx, dtype: f32, shape: [M, 1], x-range: [0.5, 1]}, {name: sw, dtype: f32, shape: [1, N], x-range: "
        "[0.5, 1]}]\n"
        "nodes: [{name: y, op: scaled_matmul, args: [x, w, sx, sw]}]\noutputs: [{name: y, sharding: [tp, null]}]";
    CHECK(estimate(graph, "") < 1.02 * estimate(graph, "-D M=16416"));
    CHECK_EQ(count_steps(report_of(&arena, graph, "check --small --target tiny --overlap peer"), "kind",
                         "collective_matmul"),
             1);
}

/* `stages` has a digit for each of the file's eight layers. */
static const char *with_stages(const char *stages, int microbatches) {
    const char *graph =
        replaced(&arena, plan_text("looped_stages"), "microbatches: 8", FORMAT("microbatches: %d", microbatches));
    graph = replaced(&arena, replaced(&arena, graph, "M: 65536", FORMAT("M: %d", 8192 * microbatches)), "M: 16",
                     FORMAT("M: %d", 2 * microbatches));
    for (int i = 0; i < 8; i++)
        graph = replaced(&arena, graph, FORMAT("w%d], stage: %d", i + 1, i % 4),
                         FORMAT("w%d], stage: %c", i + 1, stages[i]));
    return graph;
}

static void looped_and_v_shaped_stages_keep_up_with_adjacent_ones(void) {
    for (int microbatches = 6; microbatches <= 32; microbatches += 13) {
        double adjacent = estimate(with_stages("00112233", microbatches), "");
        CHECK(estimate(with_stages("01230123", microbatches), "") < 0.95 * adjacent);
        CHECK(estimate(with_stages("01233210", microbatches), "") < 0.95 * adjacent);
    }
    report_of(&arena, with_stages("01233210", 7), "check --small --seeds 3 --runs 2");
    const Doc *few = report_of(&arena, with_stages("01230123", 32), "compile"),
              *many = report_of(&arena, with_stages("01230123", 256), "compile");
    CHECK(figure(many, "totals.workspace_bytes") <= figure(few, "totals.workspace_bytes"));
    CHECK(estimate(with_stages("01233210", 256), "") < 1.02 * microseconds(field(many, "totals")));
    report_of(&arena, with_stages("01233210", 96), "check --dry --seeds 2");
}

/* Llama 3 8B on 8 ranks, from the 70B block, with a replicated input and output. `hint` goes on each residual. */
static const char *prefill(int layers, const char *hint) {
    const char *block = workload_text(&arena, "llama_block");
    const char *weights = strstr(block, "  - {name: norm1"), *nodes = strstr(block, "nodes:\n"),
               *outputs = strstr(block, "outputs:\n");
    const Doc *root = parse_document(&arena, block, strlen(block), &(Diag){.messages = {.arena = &arena}});
    const char *layer = FORMAT("%.*s", (int)(outputs - weights), weights);
    for (int list = 0; list < 2; list++) {
        const Doc *values = field(root, list ? "nodes" : "inputs");
        for (int i = list ? 0 : 3; i < values->count; i++)
            for (const char *const *form = (const char *const[]){"name: %s,", "[%s,", "[%s]", " %s,", " %s]", NULL};
                 *form; form++) {
                const char *name = field(&values->items[i], "name")->text, *old = replaced(&arena, *form, "%s", name);
                if (strstr(layer, old))
                    layer = replaced(&arena, layer, old, replaced(&arena, *form, "%s", FORMAT("%s#", name)));
            }
    }
    layer = replaced(&arena, replaced(&arena, layer, "o#]}", FORMAT("o#]%s}", hint)), " down#]}",
                     FORMAT(" down#]%s}", hint));
    Text inputs = {.arena = &arena}, body = inputs;
    for (int i = 0; i < layers; i++) {
        const char *text = replaced(&arena, replaced(&arena, layer, "#", FORMAT("_%d", i)), "[x,",
                                    i ? FORMAT("[y_%d,", i - 1) : "[x,");
        nodes = strstr(text, "nodes:\n");
        text_append(&inputs, text, (size_t)(nodes - text));
        text_add(&body, nodes + strlen("nodes:\n"));
    }
    const char *head =
        replaced(&arena, FORMAT("%.*s", (int)(weights - block), block), ", sharding: [null, tp, null]", "");
    return FORMAT("%s%snodes:\n%soutputs: [y_%d]\n", head, inputs.data, body.data, layers - 1);
}

static void a_prefill_needs_no_hint(void) {
    const char *plain = prefill(32, ""), *hinted = prefill(32, ", sharding: [null, tp, null]");
    for (int tokens = 128; tokens <= 8192; tokens *= 4) {
        const char *sizes = FORMAT("-D H=32 -D F=14336 -D B=1 -D S=%d", tokens);
        if (!CHECK(estimate(plain, sizes) <= 1.02 * estimate(hinted, sizes))) fprintf(stderr, "  with %s\n", sizes);
    }
}

static void the_trace_of_a_long_pipeline_stays_short(void) {
    report_of(&arena, with_stages("01230123", 4096), "compile --emit trace");
    const char *trace = file_text(&arena, scratch_file(&arena, "kernels.cu"));
    CHECK_CONTAINS(trace, "\"backward 4095\"");
    CHECK(occurrences(trace, "\"cat\": \"matmul\"") < 20000);
}

int main(void) {
    RUN(each_plan_is_within_its_limits);
    RUN(each_plan_has_the_right_values);
    RUN(a_collective_leaves_in_chunks_through_elementwise_work);
    RUN(a_group_across_nodes_works_in_two_levels);
    RUN(an_all_reduce_between_two_matmuls_runs_inside_both);
    RUN(odd_rows_of_scales_keep_a_scatter_inside_its_matmul);
    RUN(looped_and_v_shaped_stages_keep_up_with_adjacent_ones);
    RUN(a_prefill_needs_no_hint);
    RUN(the_trace_of_a_long_pipeline_stays_short);
    arena_free(&arena);
    return test_summary();
}
