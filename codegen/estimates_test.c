/* What the cost model must hold to, over random graphs.
 *     estimates_test                a short set; with TCC_SOAK 3,000
 *     estimates_test FIRST COUNT    those graphs */
#include "codegen/testing/tool.h"
#include "ir/target.h"
#include "ir/testing/random_graph.h"
#include "lib/test.h"

#include <math.h>
#include <stdlib.h>

static uint64_t first = 0, count = 60;

static Family family_of(uint64_t number) { return number % 3 ? HALF_PRODUCTS : LARGE_GRAPHS; }

/* The report rounds down to a tenth. Its flops may be of any dtype, and tcc's own matmul outruns cuBLASLt a little. */
static const char *too_quick(Arena *arena, const Target *target, const Doc *report) {
    double gflops = 1.07 * (double)max64(target->half_gflops, target->fp8_gflops);
    FOR_EACH_STEP (step, report) {
        double bytes = (double)(figure(step, "bytes_read") + figure(step, "bytes_written"));
        double link = (double)figure(step, "bytes_sent") / (double)max64(target->link_gb_per_s, target->copy_gb_per_s);
        double needed =
            fmax(fmax(bytes / (double)target->memory_gb_per_s, link), (double)figure(step, "flops") / gflops) / 1000;
        if (microseconds(step) + 0.1 < needed)
            return arena_printf(arena, "on %s, %s '%s' is estimated at %.1f us, and needs %.1f: %s", target->name,
                                field(step, "kind")->text, field(step, "name")->text, microseconds(step), needed,
                                field(step, "why")->text);
    }
    return NULL;
}

static const char *judge(Arena *arena, const Sketch *sketch, uint64_t number, Verdict *verdict) {
    static const char *const strategies[] = {"auto", "none", "ring", "peer", "kernel"};
    static const char *const targets[] = {
        "{base: tiny, name: tiny}", "{base: tiny, name: pairs, gpus_per_node: 2}", "{base: h100, name: h100}",
        ("{base: h100, name: slow, memory_gb_per_s: 3, half_gflops: 800, fp8_gflops: 1460, f32_gflops: 50, "
         "link_gb_per_s: 1, copy_gb_per_s: 1, network_gb_per_s: 1}")};
    const char *path = save_text(arena, "target.yaml", targets[number % COUNT(targets)]),
               *graph = sketch_text(arena, sketch);
    Target target;
    if (!target_load(arena, path, &target, &(Diag){.messages = {.arena = arena}})) return "the target does not load";
    double chosen = 0;
    for (int i = 0; i < COUNT(strategies); i++) {
        Answer answer = ask_tcc(arena, graph, "compile --verify --target %s --overlap %s", path, strategies[i]);
        if (answer.status == 1 && !i && !strstr(answer.said, "internal")) *verdict = REFUSED;
        if (answer.status) return *verdict == REFUSED ? NULL : answer.said;
        double us = microseconds(field(answer.report, "totals"));
        if (!i) chosen = us;
        if (chosen > us)
            return arena_printf(arena, "on %s, auto takes %.1f us, and %s %.1f", target.name, chosen, strategies[i],
                                us);
        const char *fault = too_quick(arena, &target, answer.report);
        if (fault) return arena_printf(arena, "with %s %s", strategies[i], fault);
    }
    return NULL;
}

static void auto_is_quickest_and_no_step_outruns_the_machine(void) {
    CHECK(check_random_graphs(first, count, family_of, judge));
}

int main(int argc, char **argv) {
    if (is_soak()) count = 3000;
    if (argc == 3) {
        first = strtoull(argv[1], NULL, 10);
        count = strtoull(argv[2], NULL, 10);
    }
    RUN(auto_is_quickest_and_no_step_outruns_the_machine);
    return test_summary();
}
