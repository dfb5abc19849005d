/* The pipeline. */
#include "codegen/attention/attention.h"
#include "codegen/buckets.h"
#include "codegen/overlap/approach.h"
#include "ir/callee.h"
#include "ir/rewrite/checks.h"
#include "ir/verify.h"

#include <time.h>

typedef struct {
    const char *name;
    Graph *(*run)(PassContext *, const Graph *);
} GraphPass;

static const GraphPass rank_passes[] = {
    {"reduce checks", reduce_checks},
    {"decompose", decompose},
    {"simplify", simplify},
    {"find matmuls", find_matmuls},
    {"join totals", join_totals},
    {"push slices", push_slices},
    {"propagate", propagate},
    {"partition", partition},
    {"lower collectives", lower_collectives},
    {"lower attention", lower_attention},
    {"split values", split_values},
    {"simplify", simplify},
    {"lift updates", lift_updates},
};

/* From here on, the passes run once for each approach to overlap that is tried. */
static const GraphPass overlap_passes[] = {
    {"halve all-reduces", halve_all_reduces}, {"split across nodes", split_across_nodes}, {"even slots", even_slots},
    {"align scales", align_scales},           {"chunk collectives", chunk_collectives},
};

static const GraphPass closing_passes[] = {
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
    {"statements", choose_statements, HAS_STRATEGIES},
    {"thin prologues", choose_thin_prologues, HAS_STRATEGIES},
    {"nests", make_nests, HAS_STRATEGIES},
    {"thin epilogues", choose_thin_epilogues, HAS_STRATEGIES},
    {"fuse", fuse, HAS_NESTS},
    {"split", split, HAS_BODIES},
    {"epilogues", choose_epilogues, HAS_BODIES},
    {"exchanges", choose_exchanges, HAS_BODIES},
    {"add riders", add_riders, HAS_BODIES},
    {"order aliases", order_aliases, HAS_BODIES},
    {"used rows", stop_at_used_rows, HAS_BODIES},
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

/* NULL after an error. `given` is left as it is, and the graphs between it and the result are freed. */
static const Graph *run_graph_passes(Plan *plan, PassContext *context, const GraphPass *passes, int count,
                                     const Graph *given) {
    const Graph *graph = given;
    FOR_EACH_OF (pass, passes, count) {
        if (pass->run == lower_attention && !plan->options.unoptimised && attention_fits(plan->target, graph)) continue;
        if ((pass->run == reduce_checks || pass->run == decompose) && plan->options.is_decomposed) continue;
        const Graph *before = graph;
        clock_t start = clock();
        graph = pass->run(context, before);
        note_time(plan, pass->name, start);
        if (!graph || (plan->options.verify && !graph_verify(graph, pass->name, plan->diag))) return NULL;
        if (pass->run == partition && !blocks_are_within_limit(given, plan->spmd = graph, plan->diag)) return NULL;
        if (before != given && graph != before && before != plan->spmd) graph_release(before);
    }
    return graph;
}

/* From the user's graph to one rank's program. */
static bool lower(Plan *plan, const Graph *given) {
    PassContext context = {plan->arena,
                           plan->diag,
                           plan->target,
                           plan->options.context_parallel,
                           .notes = plan->options.explain ? &plan->notes : NULL,
                           .without_calls = plan->options.without_calls};
    if (!(plan->lowered = run_graph_passes(plan, &context, rank_passes, COUNT(rank_passes), given))) return false;
    const Node *call = plan->options.without_calls ? first_call(plan->lowered) : NULL;
    if (call)
        return error_at(plan->diag, call->pos,
                        "'%s' calls %s; give it an equivalent, or to run it, pass its file to --link", call->name,
                        call->attrs->callee->symbol);
    for (int i = 0; i < plan->lowered->nodes.count; i++) graph_node(plan->lowered, i)->serial = i;
    plan->spmd = restore_checks(plan->arena, plan->spmd);
    return true;
}

/* Runs those in [first, end). Two may have them all run again, with more known: order_aliases, with an output that must
 * be read ahead or copied, and allocate, with more thrift. */
static bool run_plan_passes(Plan *plan, int first, int end) {
    bool holds = true;
    for (int i = first; holds && i < end; i = plan->again ? 0 : i + 1) {
        clock_t start = clock();
        plan->again = false;
        holds = plan_passes[i].run(plan);
        note_time(plan, plan_passes[i].name, start);
        if (holds && plan->options.verify && !plan->again)
            holds = verify_plan(plan, plan_passes[i].leaves, plan_passes[i].name);
    }
    arena_free(&plan->scratch);
    return holds;
}

/* The passes that settle a plan's time. Under a limit on memory any of them may change it. */
static int deciding_passes(const Plan *plan) {
    int count = 0;
    while (plan_passes[count++].run != schedule) continue;
    return plan->options.memory_limit ? COUNT(plan_passes) : count;
}

static bool decide(Plan *plan, Approach approach) {
    PassContext context = {plan->arena, plan->diag, plan->target, .must_overlap = approach.strategy > OVERLAP_NONE,
                           .exposed_ns = approach.exposed_ns};
    plan->approach = approach;
    plan->layout_ids.arena = plan->arena;
    if (approach.strategy != OVERLAP_NONE ||
        (plan->options.tuning && approach.exposed_ns)) /* tuning may want the sites */
        plan->lowered = run_graph_passes(plan, &context, overlap_passes, COUNT(overlap_passes), plan->lowered);
    if (plan->lowered)
        plan->lowered = run_graph_passes(plan, &context, closing_passes, COUNT(closing_passes), plan->lowered);
    if (!plan->lowered) return false;
    plan->read_ahead = arena_array(plan->arena, bool, plan->lowered->inputs.count);
    plan->copied_aliases = arena_array(plan->arena, bool, plan->lowered->outputs.count);
    return run_plan_passes(plan, 0, deciding_passes(plan));
}

/* By the model alone. That one attempt fails is no error, unless it is tcc's own. */
static Plan *attempt(const Plan *base, Approach approach) {
    Arena *arena = arena_child(base->arena);
    Plan *plan = arena_copy(arena, base, sizeof *base);
    Diag unheard = {.messages = {.arena = arena}};
    plan->arena = arena;
    plan->diag = &unheard;
    plan->options.tuning = NULL;
    bool holds = decide(plan, approach);
    plan->diag = base->diag;
    if (holds) return plan;
    const char *fault = strstr(text_string(&unheard.messages), "internal error");
    if (fault) error_at(base->diag, (Pos){0}, "%.*s", (int)strcspn(fault, "\n"), fault);
    arena_free(arena);
    return NULL;
}

static bool has_collectives(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if (node_class(node) == CLASS_COLLECTIVE) return true;
    return false;
}

/* Measured choices are laid over the model's best plan. */
static Plan *decide_overlap(Plan *plan) {
    const CompileOptions *options = &plan->options;
    Approach approach = {.strategy = options->unoptimised ? OVERLAP_NONE : options->overlap};
    if (approach.strategy == OVERLAP_AUTO && has_collectives(plan->lowered)) {
        int errors = plan->diag->errors;
        Plan *best = quickest_attempt(plan, attempt);
        if (plan->diag->errors > errors) return NULL;
        if (best && !options->tuning) return best;
        if (best) approach = best->approach;
        if (best) arena_free(best->arena);
    }
    return decide(plan, approach) ? plan : NULL;
}

Plan *compile(Arena *arena, const Graph *graph, const CompileOptions *options, Diag *diag) {
    if (graph->sizing) return compile_buckets(arena, graph, options, diag);
    Plan *plan = arena_new(arena, Plan);
    *plan = (Plan){arena, .diag = diag, .options = *options, .target = options->target, .notes = {.arena = arena}};
    if (!lower(plan, graph) || !(plan = decide_overlap(plan)) ||
        !run_plan_passes(plan, deciding_passes(plan), COUNT(plan_passes)))
        return NULL;
    plan->graph->outputs.count = plan->spmd->outputs.count; /* without the repeated ones and the verdict */
    hide_verdict(plan);
    return plan;
}
