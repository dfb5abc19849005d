/* Random graphs through the whole compiler and the twin. A graph's number settles it, its size and its flags.
 *     random_twin_test                  a short set; more with CI set; with TCC_SOAK 2,000, or TCC_SOAK_GRAPHS
 *     random_twin_test FIRST COUNT      those graphs
 *     random_twin_test --print NUMBER   one graph as YAML, with its flags in a comment */
#include "codegen/testing/tool.h"
#include "ir/testing/harness.h"
#include "ir/testing/random_graph.h"
#include "lib/random.h"
#include "lib/test.h"

#include <stdlib.h>

static uint64_t first = 0, count = 30;

static Family family_of(uint64_t number) {
    static const Family families[] = {SMALL_GRAPHS, LARGE_GRAPHS, HALF_PRODUCTS, LARGE_GRAPHS,
                                      SMALL_GRAPHS, LARGE_GRAPHS, HALF_PRODUCTS, LONG_ROWS};
    return families[number % COUNT(families)];
}

static const char *flags_of(Arena *arena, uint64_t number, const char *target) {
    static const char *const modes[] = {"--overlap auto",
                                        "--overlap auto",
                                        "--overlap none",
                                        "--overlap ring",
                                        "--overlap peer",
                                        "--overlap kernel",
                                        "-O0"};
    static const char *const context[] = {"auto", "gather", "all-to-all"};
    uint64_t random = ~number;
    const char *mode = modes[random_below(&random, COUNT(modes))], *parallel = context[random_below(&random, 3)];
    if (family_of(number) == HALF_PRODUCTS && number % 3 == 0) mode = "--overlap kernel";
    if (!target) target = random_below(&random, 3) && family_of(number) != LONG_ROWS ? "tiny" : "h100";
    if (!strcmp(target, "tiny") && !random_below(&random, 4)) target = "testdata/pairs.yaml";
    return arena_printf(arena, "--target %s %s --context-parallel %s", target, mode, parallel);
}

static const char *fault_in(Arena *arena, const Sketch *sketch, const char *command, Verdict *verdict) {
    const char *graph = sketch_text(arena, sketch);
    Answer answer = ask_tcc(arena, graph, "%s", command);
    if (answer.status == 1 && !strstr(answer.said, "internal")) {
        if (strstr(answer.said, "microbatches") || !run_passes(arena, graph, NULL).core) *verdict = REFUSED;
        if (strstr(answer.said, "the check proves nothing")) *verdict = UNPROVEN; /* said only when all else agrees */
    }
    return answer.status && *verdict == PROVEN
               ? arena_printf(arena, "tcc %s: status %d\n%s", command, answer.status, answer.said)
               : NULL;
}

static const char *judge_twin(Arena *arena, const Sketch *sketch, uint64_t number, Verdict *verdict) {
    const char *command = arena_printf(arena, "check --seed %d --runs %d %s", (int)number, 1 + (number % 5 == 0),
                                       flags_of(arena, number, NULL));
    return fault_in(arena, sketch, command, verdict);
}

static const char *judge_nvcc(Arena *arena, const Sketch *sketch, uint64_t number, Verdict *verdict) {
    const char *fault =
        fault_in(arena, sketch, arena_printf(arena, "compile %s", flags_of(arena, number, "h100")), verdict);
    return fault || *verdict == REFUSED ? fault : nvcc_forced_faults(arena, 90);
}

/* Compiling is far quicker than running, and on one device fusion must never lose on both counts. */
static const char *judge_plan(Arena *arena, const Sketch *sketch, uint64_t number, Verdict *verdict) {
    static const char *const targets[] = {"h100", "a100", "l40s", "b200", "tiny"};
    const char *target = targets[number % COUNT(targets)], *graph = sketch_text(arena, sketch);
    const char *fault =
        fault_in(arena, sketch, arena_printf(arena, "compile --verify %s", flags_of(arena, number, target)), verdict);
    if (fault || *verdict == REFUSED || sketch->mesh.count || sketch->microbatches) return fault;
    const Doc *fused = report_of(arena, graph, "compile --target %s", target);
    const Doc *plain = report_of(arena, graph, "compile --target %s -O0", target);
    bool loses = figure(fused, "totals.kernels") > figure(plain, "totals.kernels") &&
                 figure(fused, "totals.kernel_bytes") > figure(plain, "totals.kernel_bytes");
    return loses && !count_steps(fused, "forms", "attention") ? arena_printf(arena, "-O0 does better on %s", target)
                                                              : NULL;
}

static void judge_all(Judge *judge, uint64_t graphs) { CHECK(check_random_graphs(first, graphs, family_of, judge)); }

static void random_graphs_agree_with_the_evaluator(void) { judge_all(judge_twin, count); }
static void more_of_them_compile(void) { judge_all(judge_plan, 5 * count); }
static void a_sample_builds_with_nvcc(void) { judge_all(judge_nvcc, count / 15); }

int main(int argc, char **argv) {
    if (argc == 3 && !strcmp(argv[1], "--print")) {
        Arena arena = {0};
        uint64_t number = strtoull(argv[2], NULL, 10);
        printf("# %s\n%s", flags_of(&arena, number, NULL),
               sketch_text(&arena, draw_sketch(&arena, number, family_of(number))));
        arena_free(&arena);
        return 0;
    }
    const char *asked = getenv("TCC_SOAK_GRAPHS");
    if (getenv("CI")) count = 120;
    if (is_soak()) count = asked ? strtoull(asked, NULL, 10) : 2000;
    if (argc == 3) {
        first = strtoull(argv[1], NULL, 10);
        count = strtoull(argv[2], NULL, 10);
    }
    RUN(random_graphs_agree_with_the_evaluator);
    RUN(more_of_them_compile);
    if (has_nvcc()) RUN(a_sample_builds_with_nvcc);
    return test_summary();
}
