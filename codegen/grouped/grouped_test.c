/* Grouped and block-scaled products, on the twin. With TCC_SOAK, over 20 schedules. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

#include <stdlib.h>

#define HOPPER "--target testdata/hopper/target.yaml --overlap kernel "

static Arena arena;

static const char *experts(void) { return file_text(&arena, "testdata/hopper/experts.yaml"); }

static const Doc *check(const char *graph, const char *flags) {
    return report_of(&arena, graph, "check --device host --seeds %d %s", is_soak() ? 20 : 1, flags);
}

static void any_choice_of_groups_is_right(void) {
    const Doc *report = check(experts(), HOPPER "--hold-back 1 --runs 2");
    CHECK_EQ(count_steps(report, "collective", "all_to_all"), 4); /* out and back, in each pass */
    /* One expert has every token, so the others and a whole rank have none. */
    check(experts(), HOPPER "-D LOW=3 -D HIGH=4 -D T=70 --hold-back 0 --replay");
    check(experts(), HOPPER "-D T=1 -D E=8 --mesh ep=4"); /* a row a rank */
    if (!is_soak()) return;
    check(experts(), HOPPER "-D LOW=0 -D HIGH=1 -D T=300 --mesh ep=4 --hold-back 2");
    check(experts(), HOPPER "-D LOW=9 -D HIGH=10");
}

static void ties_in_a_router_go_to_the_first(void) {
    const char *tied =
        replaced(&arena, workload_text(&arena, "mixtral_layer"), "shape: [E, D]}", "shape: [E, D], x-values: [0]}");
    check(tied, HOPPER "--small --mesh ep=4 --hold-back 3");
}

static void other_forms_agree(void) {
    check(experts(), "--target tiny --mesh ep=3 --mesh tp=2 -D T=13 -D E=5 -D D=12 -D F=10");
    CHECK_EQ(count_steps(check(experts(), "--target a100 --mesh ep=1 -D T=100"), "kind", "collective"), 0);
    const char *replicated = replaced(&arena, replaced(&arena, experts(), "[T, K], sharding: [ep, null]", "[T, K]"),
                                      "[T, 1, D], sharding: [ep, null, null]", "[T, 1, D]");
    check(replicated, HOPPER "-D T=1");
    if (is_soak()) check(experts(), HOPPER "-O0"), check(experts(), HOPPER "--overlap none --mesh tp=2");
}

static void scales_go_by_blocks(void) {
    const char *graph = file_text(&arena, "testdata/hopper/block_scales.yaml");
    CHECK_EQ(count_steps(check(graph, HOPPER), "forms", "wgmma"), 4);
    check(graph, "--target a100 -D B=8 -D K=24 -D N=16");
    CHECK(figure(check(graph, "--target a100 -D B=48 -D K=96 -D N=96 -D T=140"), "measured.mma_instructions") > 0);
}

static void a_scatter_after_scales_by_blocks_leaves_in_chunks(void) {
    const char *graph =
        "{dims: {M: 8192, K: 18432, N: 7168}, mesh: [{name: tp, size: 8}], inputs: ["
        "{name: x, dtype: f8e4m3, shape: [M, K], sharding: [null, tp]},"
        "{name: w, dtype: f8e4m3, shape: [K, N], layout: [1, 0], sharding: [tp, null]},"
        "{name: xs, dtype: f32, shape: [M, K / 128], x-range: [0.05, 0.1], sharding: [null, tp]},"
        "{name: ws, dtype: f32, shape: [K / 128, N / 128], x-range: [0.05, 0.1], sharding: [tp, null]}],"
        "nodes: [{name: y, op: scaled_matmul, args: [x, w, xs, ws]}], outputs: [{name: y, sharding: [tp, null]}]}";
    CHECK(count_steps(report_of(&arena, graph, "compile"), "collective", "reduce_scatter") > 1);
    const Doc *report = check(graph, "--target tiny --overlap ring --mesh tp=2 -D M=200 -D K=256 -D N=128");
    CHECK(count_steps(report, "collective", "reduce_scatter") > 1);
}

static void even_routing_sends_what_it_must(void) {
    const char *even = replaced(&arena, workload_text(&arena, "mixtral_layer"),
                                "op: argsort, args: [scores], descending: true, size: K",
                                "expr: \"(K * iota(shape=[T, K], dim=0) + iota(shape=[T, K], dim=1)) % E\"");
    const Doc *report = check(even, HOPPER "--small -D T=128 -D D=256 --mesh ep=4");
    int64_t routed = 2 * (128 / 4 * 2) * 256 * 2 * 3 / 4; /* a rank's rows that are for others, out and back */
    CHECK(figure(report, "measured.bytes_sent") >= routed && 10 * figure(report, "measured.bytes_sent") <= 11 * routed);
    CHECK_EQ(figure(report, "totals.bytes_sent"), figure(report, "measured.bytes_sent"));
}

static int64_t summed(const Doc *report, const char *key) {
    int64_t sum = 0;
    FOR_EACH_STEP (step, report)
        if (step_has(step, "forms", "grouped")) sum += doc_get(step, key)->integer;
    return sum;
}

static void work_follows_the_routed_rows(void) {
    const Doc *report = report_of(&arena, "mixtral_layer", "compile --mesh ep=1 -D E=16 -D T=4096");
    int64_t routed = 2 * 3 * (int64_t)4096 * 2 * 4096 * 14336, expert_bytes = 3 * 2 * (int64_t)4096 * 14336;
    CHECK_EQ(summed(report, "flops"), routed);
    CHECK(summed(report, "most_flops") > routed && 10 * summed(report, "most_flops") < 16 * routed);
    CHECK(100 * summed(report_of(&arena, "mixtral_layer", "compile --mesh ep=1 -D T=1"), "bytes_read") <
          201 * expert_bytes);
    const Doc *measured =
        report_of(&arena, "mixtral_layer", "check --device host --small --mesh ep=1 -D T=1 -D F=1024 " HOPPER);
    CHECK(figure(measured, "measured.kernel_bytes") < 3 * (3 * 2 * 64 * 1024));
}

/* Eight ranks' buffers have room for eight times an even share. */
static void kernels_stop_after_the_tiles_in_use(void) {
    const Doc *report = report_of(&arena, experts(), "compile --mesh ep=8 -D E=8 -D T=65536 -D D=1024 -D F=4096");
    int64_t even_share = 2 * 65536 / 8 * 4096 * 2;
    CHECK(count_steps(report, "forms", "tiles in use") >= 2);
    FOR_EACH_STEP (step, report)
        if (step_has(step, "kind", "kernel")) CHECK(doc_get(step, "bytes_written")->integer <= 2 * even_share);
    CHECK_EQ(count_steps(report, "kind", "copy"), 0); /* nor is a weight's gradient transposed afterwards */
    /* Even routing, and every token on one rank, where blocks take several tiles. */
    CHECK(count_steps(check(experts(), "--target tiny -D T=200 -D D=16 -D F=24"), "forms", "tiles in use"));
    CHECK(count_steps(check(experts(), "--target tiny -D T=200 -D D=16 -D F=24 -D LOW=0 -D HIGH=2"), "forms",
                      "tiles in use"));
}

static double exposed_us(const char *flags) {
    return field(report_of(&arena, "mixtral_layer", "compile %s", flags), "totals.estimated_exposed_comm_us")->number;
}

static void transfers_hide_within_a_node(void) {
    const Doc *report = report_of(&arena, "mixtral_layer", "compile");
    double at_the_links_rate = (double)figure(report, "totals.bytes_sent") / 450e3; /* faster than any is timed */
    CHECK(exposed_us("") < 0.3 * at_the_links_rate && exposed_us("--overlap none") > at_the_links_rate);
    report = report_of(&arena, "mixtral_layer", "compile --mesh ep=16 -D E=16 -Wno-memory");
    CHECK_EQ(count_steps(report, "collective", "reduce_scatter"), 1);
}

static void they_build_without_spills(void) {
    report_of(&arena, experts(), "compile -D T=8192 -D D=2048 -D F=1024 -D E=16");
    CHECK(!nvcc_faults(&arena, 90));
    report_of(&arena, file_text(&arena, "testdata/hopper/block_scales.yaml"), "compile -D T=2048 -D K=2048 -D N=2048");
    CHECK(!nvcc_faults(&arena, 90));
}

int main(void) {
    RUN(any_choice_of_groups_is_right);
    RUN(ties_in_a_router_go_to_the_first);
    RUN(other_forms_agree);
    RUN(scales_go_by_blocks);
    RUN(a_scatter_after_scales_by_blocks_leaves_in_chunks);
    RUN(even_routing_sends_what_it_must);
    RUN(work_follows_the_routed_rows);
    RUN(kernels_stop_after_the_tiles_in_use);
    RUN(transfers_hide_within_a_node);
    if (has_nvcc() && (is_soak() || getenv("CI"))) RUN(they_build_without_spills);
    arena_free(&arena);
    return test_summary();
}
