/* Hopper's matmul: which work it takes, its values on the twin, and what nvcc makes of it. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

static Arena arena;

#define EAGER "--target testdata/hopper/target.yaml --overlap kernel"

static const char *graph(const char *name) {
    return file_text(&arena, arena_printf(&arena, "testdata/hopper/%s.yaml", name));
}

/* Each output whose name begins with y comes from Hopper's matmul, and none that begins with z. */
static void check_outputs(const Doc *report) {
    const Doc *outputs = field(report, "outputs");
    FOR_EACH_OF (output, outputs->items, outputs->count) {
        const char *name = field(output, "name")->text;
        bool inside = false;
        FOR_EACH_STEP (step, report) inside |= step_has(step, "nodes", name) && step_has(step, "forms", "wgmma");
        if (strchr("yz", *name) && !CHECK_EQ(inside, *name == 'y')) fprintf(stderr, "  that was %s\n", name);
    }
}

static void check_nvcc(void) {
    const char *faults = has_nvcc() ? nvcc_faults(&arena, 90) : NULL;
    if (!CHECK(!faults)) fputs(faults, stderr);
}

static void every_type_and_transposition(void) {
    const Doc *report = report_of(&arena, graph("products"), "check --runs 2 " EAGER);
    check_outputs(report);
    CHECK_EQ(figure(report, "measured.matmul_calls"), 0);
    if (is_soak()) report_of(&arena, graph("products"), "check -D M=1160 -D N=520 -D K=72 --seeds 5 " EAGER);
}

static void epilogues(void) {
    const Doc *report = report_of(&arena, graph("epilogues"), "check --runs 2 " EAGER);
    check_outputs(report);
    CHECK_EQ(count_steps(report, "forms", "epilogue of two products"), 3);
    CHECK_EQ(count_steps(report, "forms", "maximum in an epilogue"), 2);
    CHECK_EQ(figure(report, "measured.matmul_calls"), 5);
    report_of(&arena, graph("epilogues"),
              "compile -D S=4096 -D N=4096 " EAGER); /* wide tiles have the fewest registers */
    check_nvcc();
    CHECK_EQ(count_steps(report_of(&arena, graph("epilogues"), "compile --no-hopper " EAGER), "forms", "wgmma"), 0);
}

static void gathers_and_scatters(void) {
    const Doc *report = report_of(&arena, graph("collectives"), "check --runs 2 --hold-back 1 --replay " EAGER);
    check_outputs(report);
    CHECK_EQ(count_steps(report, "strategy", "kernel"), 5);
    CHECK_EQ(figure(report, "measured.matmul_calls"), 0);
    CHECK_EQ(figure(report, "measured.nccl_bytes_sent"), 0);
    report_of(&arena, graph("collectives"), "check -D K=140 --mesh tp=2 --share-gpu --device host " EAGER);
}

static void the_main_job_by_default(void) {
    const Doc *report = report_of(&arena, "llama_mlp", "compile");
    CHECK_EQ(count_steps(report, "strategy", "kernel"), 2);
    CHECK_EQ(count_steps(report, "forms", "wgmma"), 2);
    if (has_nvcc()) {
        const char *ptx = nvcc_ptx(&arena, 90);
        CHECK_CONTAINS(ptx, "wgmma.mma_async");
        CHECK_CONTAINS(ptx, "cp.async.bulk.tensor");
    }
    report = report_of(&arena, "llama_mlp", "compile --mesh tp=1");
    CHECK_EQ(count_steps(report, "kind", "kernel"), 1);
    CHECK_EQ(count_steps(report, "kind", "matmul"), 2);
    CHECK(!step_has(matmul_step(report, "down"), "forms", "wgmma")); /* a plain residual stays with cuBLASLt */
}

static double figure_us(const char *name, int tokens, const char *overlap, const char *key) {
    return field(report_of(&arena, name, "compile -D B=1 -D S=%d --overlap %s", tokens, overlap), key)->number;
}

static void most_communication_is_hidden(void) {
    static const char *const names[] = {"llama_mlp", "gpt3_mlp"};
    for (int i = 0; i < 2 * COUNT(names); i++) {
        int tokens = i % 2 ? 2048 : 8192;
        double saved = figure_us(names[i / 2], tokens, "none", "totals.estimated_us") -
                       figure_us(names[i / 2], tokens, "auto", "totals.estimated_us");
        CHECK(saved / figure_us(names[i / 2], tokens, "none", "totals.estimated_exposed_comm_us") >=
              (i % 2 ? 0.75 : 0.85));
    }
}

/* At sizes that are whole neither in tiles nor in ranks. */
static void the_workloads_on_many_ranks(void) {
    static const char *const names[] = {"llama_mlp", "gpt3_mlp", "batch_first_mlp", "fp8_mlp"};
    static const int meshes[] = {2, 3, 4, 8};
    for (int i = 0; i < COUNT(names) * COUNT(meshes); i++) {
        Arena scratch = {0};
        int ranks = meshes[i % COUNT(meshes)];
        const Doc *report = report_of(
            &scratch, names[i / COUNT(meshes)],
            "check --small --mesh tp=%d -D S=%d -D D=144 -D F=%d --seeds 20 --runs 3 --hold-back %d --replay " EAGER,
            ranks, 68 * ranks - 1, 272 * ranks, i % ranks);
        if (!CHECK_EQ(figure(report, "measured.matmul_calls"), 0))
            fprintf(stderr, "  %s on %d ranks\n", names[i / COUNT(meshes)], ranks);
        CHECK_EQ(count_steps(report, "strategy", "kernel"), 2);
        arena_free(&scratch);
    }
}

int main(void) {
    RUN(every_type_and_transposition);
    RUN(epilogues);
    RUN(gathers_and_scatters);
    RUN(the_main_job_by_default);
    RUN(most_communication_is_hidden);
    if (is_soak()) RUN(the_workloads_on_many_ranks); /* TCC_SOAK */
    arena_free(&arena);
    return test_summary();
}
