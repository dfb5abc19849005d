/* The kernels on the twin: what they move, which forms have been run, and how nvcc builds them. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

#include <dirent.h>
#include <stdlib.h>

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

/* Each has some millions of elements. */
static const char *const sized[][2] = {
    {"fp8_rowwise_cast", "-D M=2048 -D N=1024"},
    {"fp8_delayed_cast", "-D M=2048 -D N=1024"},
    {"fp8_dynamic_cast", "-D M=1024 -D N=2048"},
    {"norm_delayed_cast", "-D B=1 -D S=512 -D D=4096"},
    {"row_and_full_amax", "-D M=1024 -D N=2048"},
    {"cross_entropy_step", "-D T=16"},
    {"layer_norm_backward", "-D M=2048 -D N=1024"},
    {"fp8_linear_step", "-D M=4096 -D K=512 -D N=128"},
    {"fp8_checkpoint_step", "-D M=4096 -D K=512 -D N=128"},
};

/* Every third of them, or all with TCC_SOAK. */
static int stride(void) { return is_soak() ? 1 : 3; }

static void the_twin_counts_what_the_report_says(void) {
    for (int i = 0; i < COUNT(sized); i += stride()) {
        Arena scratch = {0};
        const Doc *report = report_of(&scratch, sized[i][0], "check %s", sized[i][1]);
        int64_t planned = figure(report, "totals.kernel_bytes"), measured = figure(report, "measured.kernel_bytes");
        bool holds = CHECK(llabs(measured - planned) * 20 <= planned);
        holds &= CHECK(field(report, "measured.sector_efficiency")->number >= 0.95);
        if (count_steps(report, "forms", "transposed tiles") + count_steps(report, "forms", "transposed rows"))
            holds &= CHECK_EQ(figure(report, "measured.bank_conflicts"), 0);
        if (!holds)
            fprintf(stderr, "  %s: %lld bytes planned, %lld counted\n", sized[i][0], (long long)planned,
                    (long long)measured);
        arena_free(&scratch);
    }
}

static void add_forms(Text *forms, const Doc *report) {
    FOR_EACH_STEP (step, report) {
        const Doc *listed = doc_get(step, "forms"), *strategy = doc_get(step, "strategy");
        for (int i = 0; listed && i < listed->count; i++) text_printf(forms, "<%s>\n", listed->items[i].text);
        if (strategy) text_printf(forms, "<%s by %s>\n", field(step, "collective")->text, strategy->text);
    }
}

static int is_graph(const struct dirent *entry) { return strstr(entry->d_name, ".yaml") != NULL; }

static const char **all_workloads(void) {
    struct dirent **entries;
    int count = scandir("testdata/workloads", &entries, is_graph, alphasort);
    const char **names = arena_array(&arena, const char *, count + 1);
    for (int i = 0; i < count; free(entries[i++])) names[i] = replaced(&arena, entries[i]->d_name, ".yaml", "");
    free((void *)entries);
    return names;
}

static void every_form_that_ships_is_run_with_values(void) {
    static const char *const targets[] = {"h100", "a100", "b200"};
    Text shipped = {.arena = &arena}, run = shipped;
    for (const char **name = all_workloads(); *name; name++) {
        for (int t = 0; t < COUNT(targets); t++)
            add_forms(&shipped, report_of(&arena, *name, "compile --target %s", targets[t]));
        add_forms(&run, report_of(&arena, *name, "check --small --target tiny"));
    }
    const char *one_sm = save_text(&arena, "one.yaml", "{base: h100, name: one, sms: 1}"); /* a few rows fill it */
    add_forms(&run, report_of(&arena, "cross_entropy_step", "check --target %s -D T=2", one_sm));
    add_forms(&run, report_of(&arena, "cross_entropy_step", "check --target %s -D T=2 --no-hopper", one_sm));
    add_forms(&run, report_of(&arena, "layer_norm_backward", "check --target %s -D M=20 -D N=4096", one_sm));
    add_forms(&run, report_of(&arena, "cross_entropy_step", "check --target %s -D T=2 -D V=70000", one_sm));
    add_forms(&run, report_of(&arena, "decode_mlp", "check --small --overlap kernel"));
    add_forms(&run, report_of(&arena, "decode_mlp", "check --small --overlap peer"));
    add_forms(&run, report_of(&arena, "llama_mlp", "check --small --overlap kernel --mesh tp=2"));
    add_forms(&run, report_of(&arena, "gpt3_mlp", "check --small --target testdata/hopper/target.yaml --mesh tp=2"));
    add_forms(&run, report_of(&arena, "context_parallel", "check --small -D E=64 -D S=256 --mesh cp=2"));
    add_forms(&run, report_of(&arena, "mixtral_layer",
                              "check --small --target testdata/hopper/target.yaml --overlap kernel"));
    CHECK_CONTAINS(shipped.data, "<row across a cluster>");
    for (char *rest, *form = strtok_r(shipped.data, "\n", &rest); form; form = strtok_r(NULL, "\n", &rest))
        if (!CHECK(strstr(run.data, form))) fprintf(stderr, "  %s is never run\n", form);
}

static void accesses_are_128_bits_wide(void) {
    for (int i = 0; i < COUNT(sized); i += stride()) {
        report_of(&arena, sized[i][0], "compile");
        const char *ptx = nvcc_ptx(&arena, 90);
        bool loads = strstr(ptx, "ld.global.nc.v4.") || strstr(ptx, "cp.async.cg."); /* which has no other width */
        if (!CHECK(loads && strstr(ptx, "st.global.v4."))) fprintf(stderr, "  %s\n", sized[i][0]);
    }
}

int main(void) {
    RUN(the_twin_counts_what_the_report_says);
    RUN(every_form_that_ships_is_run_with_values);
    if (has_nvcc()) RUN(accesses_are_128_bits_wide);
    arena_free(&arena);
    return test_summary();
}
