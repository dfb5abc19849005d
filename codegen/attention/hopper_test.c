/* Hopper's attention: what it takes, its values on the twin, and what nvcc makes of it. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)
#define FEW_SMS "--target testdata/hopper/target.yaml"

static const char *graph(const char *name) { return file_text(&arena, FORMAT("testdata/hopper/%s.yaml", name)); }

static const Doc *check(const char *text, const char *flags) {
    return report_of(&arena, text, "check --seeds %d %s", is_soak() ? 20 : 1, flags); /* TCC_SOAK */
}

static void check_nvcc(void) {
    const char *faults = has_nvcc() ? nvcc_faults(&arena, 90) : NULL;
    if (!CHECK(!faults)) fputs(faults, stderr);
}

static void ragged_lengths_read_in_place(void) {
    const Doc *report = check(graph("attention"), FEW_SMS);
    CHECK_EQ(count_steps(report, "forms", "wgmma"), 6);
    CHECK_EQ(count_steps(report, "forms", "survey"), 0);
    CHECK_EQ(figure(report, "totals.kernels"), 6 + 1); /* and both deltas */
}

static void masks_huge_scores_and_wide_heads(void) {
    const Doc *report = check(graph("attention_masks"), FEW_SMS);
    CHECK_EQ(count_steps(report, "forms", "wgmma"), 8);
    CHECK_EQ(count_steps(report, "forms", "survey"), 3);
    if (!is_soak()) return;
    check(graph("attention_masks"), "--no-hopper");
    report_of(&arena, graph("attention_masks"), "compile");
    check_nvcc();
}

static void changed_scores(void) {
    const Doc *report = check(graph("attention_scores"), FEW_SMS);
    CHECK_EQ(count_steps(report, "forms", "wgmma"), 4);
    CHECK_EQ(count_steps(report, "forms", "survey"), 1);
    CHECK_EQ(count_steps(report, "forms", "attention dbias"), 2);
    int64_t workspace =
        figure(report_of(&arena, graph("attention_scores"), "compile -D S=4096"), "totals.workspace_bytes");
    CHECK(figure(report_of(&arena, graph("attention_scores"), "compile -D S=8192"), "totals.workspace_bytes") <=
          2 * workspace);
    for (int size = 64; size <= 128 && is_soak(); size *= 2) {
        check(graph("attention_scores"), FORMAT("-D D=%d --no-hopper", size));
        report_of(&arena, graph("attention_scores"), "compile -D S=4096 -D D=%d", size);
        check_nvcc();
    }
}

static void paged_caches(void) {
    const Doc *report = check(graph("attention_caches"), "");
    CHECK_EQ(count_steps(report, "forms", "pages"), 3);
    CHECK_EQ(count_steps(report, "forms", "decode"), 2);
    CHECK_EQ(count_steps(report, "forms", "wgmma"), 1);
    CHECK_EQ(field(report, "steps")->count, 3);
}

static void context_parallelism(void) {
    static const char *const ways[] = {"gather", "all-to-all"};
    const char *text = replaced(&arena, workload_text(&arena, "context_parallel"), "outputs:\n",
                                "  - {name: dq, op: grad, args: [out, q]}\n  - {name: dk, op: grad, args: [out, k]}\n"
                                "outputs:\n  - dq\n  - dk\n");
    for (int i = 0; i < COUNT(ways); i++) {
        const char *flags = FORMAT("--small -D E=64 --mesh cp=2 --context-parallel %s", ways[i]);
        CHECK_EQ(count_steps(check(text, flags), "forms", "wgmma"), 3);
        CHECK_EQ(count_steps(
                     check(replaced(&arena, replaced(&arena, text, ", mask]", "]"), ", balance: head_tail", ""), flags),
                     "forms", "wgmma"),
                 3);
    }
}

static const char *with_gradients(const char *dtype, int queries, int keys, int qk_size, int v_size, const char *rest) {
    return FORMAT(
        "inputs:\n  - {name: q, dtype: %s, shape: [2, 2, %d, %d]}\n  - {name: k, dtype: %s, shape: [2, 1, %d, %d]}\n"
        "  - {name: v, dtype: %s, shape: [2, 1, %d, %d]}\n  - {name: dy, dtype: %s, shape: [2, 2, %d, %d]}\n"
        "  - {name: m, dtype: bool, shape: [2, 2, %d, %d]}\n"
        "nodes:\n  - {name: y, op: attention, args: [q, k, v%s}\n  - {name: dq, op: grad, args: [y, q, dy]}\n"
        "  - {name: dk, op: grad, args: [y, k, dy]}\n  - {name: dv, op: grad, args: [y, v, dy]}\n"
        "outputs: [y, dq, dk, dv]",
        dtype, queries, qk_size, dtype, keys, qk_size, dtype, keys, v_size, dtype, queries, v_size, queries, keys,
        rest);
}

static void every_length_and_head_size(void) {
    static const char *const rests[] = {"]", "], causal: true", ", m]", "], causal: true, scale: -0.1",
                                        "], causal: true"};
    static const int lengths[] = {32, 127, 128, 129, 192, 256, 321}, sizes[] = {40, 64, 72, 128};
    for (int i = 0; i < 40; i++) {
        const char *text = with_gradients(i % 2 ? "f16" : "bf16", lengths[i % 7], i % 11 ? lengths[i / 3 % 7] : 3,
                                          sizes[i / 2 % 4], sizes[i / 8 % 4], rests[i % 5]);
        CHECK_EQ(count_steps(report_of(&arena, text, "check --seed %d " FEW_SMS, i), "forms", "wgmma"), 3);
        if (i % 3) continue;
        report_of(&arena, text, "compile");
        check_nvcc();
    }
}

static void explain_says_why_not(void) {
    CHECK_CONTAINS(explanation(&arena, with_gradients("f32", 256, 256, 64, 64, "]")), "it is for bf16 and f16");
    CHECK_CONTAINS(explanation(&arena, with_gradients("bf16", 256, 256, 68, 68, "]")), "not aligned to 16 bytes");
    const char *wide = with_gradients("bf16", 256, 256, 256, 256, "]");
    CHECK_CONTAINS(explanation(&arena, wide), "backward pass is for heads of up to 128");
    CHECK_EQ(count_steps(report_of(&arena, wide, "compile"), "forms", "wgmma"), 1);
}

static void nvcc_spills_and_serialises_nothing(void) {
    CHECK_EQ(count_steps(report_of(&arena, "context_parallel", "compile"), "forms", "wgmma"), 1);
    check_nvcc();
    if (!is_soak()) return;
    int on_wgmma = 0;
    FOR_EACH_STEP (step, report_of(&arena, "llama_block_train", "compile"))
        on_wgmma += step_has(step, "forms", "wgmma") && step_has(step, "forms", "causal");
    CHECK_EQ(on_wgmma, 3);
    check_nvcc();
}

int main(void) {
    RUN(ragged_lengths_read_in_place);
    RUN(masks_huge_scores_and_wide_heads);
    RUN(changed_scores);
    RUN(paged_caches);
    if (is_soak()) RUN(context_parallelism);
    if (is_soak()) RUN(every_length_and_head_size);
    RUN(explain_says_why_not);
    RUN(nvcc_spills_and_serialises_nothing);
    arena_free(&arena);
    return test_summary();
}
