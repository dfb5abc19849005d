/* The pipeline. */
#include "codegen/attention/attention.h"
#include "ir/rewrite/checks.h"
#include "ir/verify.h"

#include <time.h>

static const struct {
    const char *name;
    Graph *(*run)(PassContext *, const Graph *);
} graph_passes[] = {
    {"reduce checks", reduce_checks},
    {"decompose", decompose},
    {"simplify", simplify},
    {"find matmuls", find_matmuls},
    {"push slices", push_slices},
    {"propagate", propagate},
    {"partition", partition},
    {"lower collectives", lower_collectives},
    {"lower attention", lower_attention},
    {"simplify", simplify},
    {"even slots", even_slots},
    {"repeat aliased outputs", repeat_aliased_outputs},
    {"record checks", record_checks},
};

static const struct {
    const char *name;
    bool (*run)(Plan *);
    Progress leaves;
} plan_passes[] = {
    {"legalize", legalize, HAS_GRAPH},
    {"overlap", overlap, HAS_VALUES},
    {"layout", choose_layouts, HAS_LAYOUTS},
    {"settle overlap", settle_overlap, HAS_STRATEGIES},
    {"fuse", fuse, HAS_NESTS},
    {"split", split, HAS_BODIES},
    {"epilogues", choose_epilogues, HAS_BODIES},
    {"add riders", add_riders, HAS_BODIES},
    {"order aliases", order_aliases, HAS_BODIES},
    {"schedule", schedule, HAS_ORDER},
    {"emit", emit_kernels, HAS_LAUNCHES},
    {"allocate", allocate, HAS_OFFSETS},
    {"estimate", estimate, HAS_OFFSETS},
};

static void note_time(const Plan *plan, const char *pass, clock_t start) {
    if (plan->options.pass_times)
        text_printf(plan->options.pass_times, "%-24s %9.3f ms\n", pass,
                    1e3 * (double)(clock() - start) / CLOCKS_PER_SEC);
}

/* From the user's graph to one rank's program. */
static bool run_graph_passes(Plan *plan, const Graph *given) {
    const Graph *graph = given;
    const CompileOptions *options = &plan->options;
    PassContext context = {plan->arena,
                           plan->diag,
                           plan->target,
                           options->context_parallel,
                           .notes = options->explain ? &plan->notes : NULL,
                           .must_overlap = options->overlap > OVERLAP_NONE};
    for (int i = 0; i < COUNT(graph_passes); i++) {
        if (graph_passes[i].run == lower_attention && !options->unoptimised && attention_fits(plan->target, graph))
            continue;
        if (graph_passes[i].run == even_slots && (options->unoptimised || options->overlap == OVERLAP_NONE)) continue;
        const Graph *before = graph;
        clock_t start = clock();
        graph = graph_passes[i].run(&context, before);
        note_time(plan, graph_passes[i].name, start);
        if (!graph || (options->verify && !graph_verify(graph, graph_passes[i].name, plan->diag))) return false;
        if (graph_passes[i].run == partition) plan->spmd = graph;
        if (graph_passes[i].run == partition && !blocks_are_within_limit(given, graph, plan->diag)) return false;
        if (before != given && graph != before && before != plan->spmd) graph_release(before);
    }
    plan->lowered = graph;
    plan->spmd = restore_checks(plan->arena, plan->spmd);
    return true;
}

/* From that program to steps. Two passes may have them all run again, with more known: order_aliases, with an
 * output that must be copied, and allocate, with more thrift. */
static bool run_plan_passes(Plan *plan) {
    plan->copied_aliases = arena_array(plan->arena, bool, plan->lowered->outputs.count);
    for (int i = 0; i < COUNT(plan_passes); i = plan->again ? 0 : i + 1) {
        clock_t start = clock();
        plan->again = false;
        if (!plan_passes[i].run(plan)) return false;
        note_time(plan, plan_passes[i].name, start);
        if (plan->options.verify && !plan->again && !verify_plan(plan, plan_passes[i].leaves, plan_passes[i].name))
            return false;
    }
    plan->graph->outputs.count = plan->spmd->outputs.count; /* without the repeated ones and the verdict */
    hide_verdict(plan);
    return true;
}

Plan *compile(Arena *arena, const Graph *graph, const CompileOptions *options, Diag *diag) {
    Plan *plan = arena_new(arena, Plan);
    *plan = (Plan){arena,
                   .diag = diag,
                   .options = *options,
                   .target = options->target,
                   .layout_ids = {.arena = arena},
                   .notes = {.arena = arena}};
    bool compiled = run_graph_passes(plan, graph) && run_plan_passes(plan);
    arena_free(&plan->scratch);
    return compiled ? plan : NULL;
}
