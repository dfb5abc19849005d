/* The step that runs nests in a generated kernel: its time, and its description. */
#include "codegen/emit/traffic.h"
#include "codegen/emit/writer.h"
#include "codegen/overlap/collective.h"
#include "codegen/steps.h"

static const char *tiling_owner(const Tiling *t) {
    return t->whole_rows           ? "the rows"
           : t->tile_loop >= 0     ? "the transposed tiles"
           : t->words[SPAN_COLUMN] ? "strips of columns"
                                   : "runs that fill the SMs";
}

static void explain_reduction(StepFacts *facts, const Plan *plan, const Tiling *t, int index, Span span) {
    static const char *const over[] = {"each row", "each column", "everything", [SPAN_SEGMENT] = "each segment",
                                       "one place in all segments of a row"};
    const Node *node = plan_node(plan, index);
    const char *op = strrchr(op_table[node->op].name, '.');
    sentence(facts, "the %s in '%s', over %s, ", op ? op + 1 : op_table[node->op].name, node->name,
             over[t->rows.size == 1 ? SPAN_SCALAR : span]);
    if (t->finish[span] <= FINISH_DIRECT) {
        text_add(&facts->why,
                 t->cluster && span != SPAN_SEGMENT ? "stays within one cluster" : "stays within one block");
        return;
    }
    text_printf(&facts->why, "is split in %lld parts that follow %s; ", LL(span_parts(t, span)), tiling_owner(t));
    if (t->finish[span] == FINISH_ATOMICS) text_add(&facts->why, "they meet as integer keys, and ");
    text_add(&facts->why, t->second_launch ? "a second launch finishes it" : "the last block finishes it");
}

static bool has_tiled_load(const Body *body) {
    FOR_EACH (expr, body->exprs)
        if (expr->transposed) return true;
    return false;
}

static void explain_nest(StepFacts *facts, const Plan *plan, const Nest *nest) {
    const Tiling *t = &nest->tiling;
    sentence(facts, "%lld x %lld elements in %lld block%s of %d threads, %d at a time", LL(t->rows.size),
             LL(t->columns.size), LL(tiling_blocks(t)), tiling_blocks(t) > 1 ? "s" : "", tiling_threads(t), t->width);
    if (t->cluster) text_printf(&facts->why, ", with a cluster of %d blocks on each row", t->cluster);
    if (nest->used.route) text_add(&facts->why, ", as far as the tiles are in use");
    if (t->segment_loops) text_printf(&facts->why, ", in segments of %lld", LL(t->segment));
    if (t->tile_loop >= 0)
        text_printf(&facts->why, ", transposed through tiles of %lld x %d", LL(tile_lines(t)), tile_pitch(t));
    if (nest->body->passes > 1) {
        const char *held = t->register_steps && t->shared_steps            ? "held in registers and shared memory"
                           : t->register_steps                             ? "held in registers"
                           : t->shared_steps || has_tiled_load(nest->body) ? "held in shared memory"
                                                                           : "read again";
        text_printf(&facts->why, "; %d passes over each row, which is %s", nest->body->passes, held);
    }
    FOR_EACH (reduction, nest->body->reductions) explain_reduction(facts, plan, t, reduction->node, reduction->span);
    FOR_EACH (expr, nest->body->exprs)
        if (expr->kind == EXPR_SEGMENT) explain_reduction(facts, plan, t, expr->node, SPAN_SEGMENT);
}

/* It computes nothing, and what it reads is not written by a kernel that could have done its work. */
static bool is_copy(const Plan *plan, const Step *step) {
    FOR_EACH (nest, step->nests)
        FOR_EACH (walk, (*nest)->walks)
            if (walk->kind == WALK_DOMAIN && (node_class(plan_node(plan, walk->node)) != CLASS_VIEW ||
                                              plan->values[view_root(plan->graph, walk->node)].made == MADE_INLINE))
                return false;
    return true;
}

static void explain_kernel(StepFacts *facts, const Plan *plan, const Step *step) {
    FOR_EACH (node, step->writes)
        if (is_copy(plan, step) && plan->values[*node].note)
            sentence(facts, "'%s' is copied: %s", plan_node(plan, *node)->name, plan->values[*node].note);
    if (step->nests.count > 1) sentence(facts, "%d independent parts share the launch", step->nests.count);
    FOR_EACH (nest, step->nests) explain_nest(facts, plan, *nest);
    const Step *apart = step->apart.from ? merged_step(step->apart.from) : step;
    if (apart != step && apart->launches.count)
        sentence(facts, "apart from %s: %s", plan->kernels.items[apart->launches.items[0].kernel].name,
                 step->apart.why);
}

/* The paths that a kernel takes through the emitter, so that a test can tell which have been run. */
static const char *loop_form(const Tiling *t) {
    if (t->in_order) return "updates in order";
    if (t->tile_in_row) return "transposed segments";
    if (t->whole_rows) return t->tile_loop >= 0 ? "transposed rows" : "whole rows";
    return t->tile_loop >= 0 ? "transposed tiles" : t->words[SPAN_COLUMN] ? "column strips" : "runs";
}

static const char *holding_form(const Tiling *t) {
    if (t->register_steps) return t->shared_steps ? "row in registers and shared memory" : "row in registers";
    return t->shared_steps ? "row in shared memory" : "row read again";
}

static void add_nest_forms(StepFacts *facts, const Nest *nest) {
    static const char *const spans[] = {"row", "column", "full"};
    const Tiling *t = &nest->tiling;
    list_form(facts, loop_form(t));
    if (nest->body->passes > 1) list_form(facts, holding_form(t));
    if (t->cluster) list_form(facts, "row across a cluster");
    if (nest->used.route) list_form(facts, "tiles in use");
    if (t->prefetches) list_form(facts, "next row prefetched");
    if (t->words[SPAN_SEGMENT]) list_form(facts, "segment totals");
    if (t->words[SPAN_STRIPE]) list_form(facts, "stripe totals");
    for (int span = 0; span < REDUCED_SPANS; span++) {
        if (!t->finish[span]) continue;
        const char *finish = t->finish[span] == FINISH_DIRECT    ? "in one block"
                             : t->finish[span] == FINISH_ATOMICS ? "by atomics"
                             : t->second_launch                  ? "in a second launch"
                                                                 : "in the last block";
        list_form(facts, arena_printf(facts->why.arena, "%s totals %s", spans[span], finish));
    }
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    if (is_copy(plan, step)) facts->kind = "copy";
    if (step->peer_sum) {
        facts->kind = "collective";
        facts->collective_node = step->peer_sum;
        facts->strategy = STRATEGY_KERNEL;
        facts->bytes_sent = step_bytes_sent(plan, step);
        explain_collective(facts, plan, step, &(Collective){.node = step->peer_sum});
    }
    describe_launches(plan, step, facts);
    facts->nodes = step_nodes(facts->why.arena, plan, step);
    explain_kernel(facts, plan, step);
    FOR_EACH (nest, step->nests) add_nest_forms(facts, *nest);
    if (step->nests.count > 1) list_form(facts, "riders");
    if (step->peer_sum) list_form(facts, "sum over peers");
}

static bool overwrites_safely(const Plan *plan, const Step *step, int input) {
    FOR_EACH (nest, step->nests)
        if (!nest_overwrites_safely(plan, *nest, plan->values[input].buffer)) return false;
    return true;
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    int launches = 1 + step->nests.items[0]->tiling.second_launch;
    int64_t bytes = 0;
    for (int i = 0; i < launches; i++) {
        Launch launch = {.finishes = i > 0};
        count_traffic(plan, step, &launch);
        bytes += launch.bytes_read + launch.bytes_written;
    }
    return launches * plan->target->launch_ns + memory_ns(plan->target, bytes);
}

static int64_t whole_ns(const Plan *plan, const Step *step) {
    if (!step->peer_sum) return compute_ns(plan, step);
    return compute_ns(plan, step) - plan->target->launch_ns + peer_sum_ns(plan, step);
}

const StepKindInfo kernel_kind = {"kernel",
                                  .overwrites_safely = overwrites_safely,
                                  .compute_ns = compute_ns,
                                  .whole_ns = whole_ns,
                                  .emit = emit_nest_step,
                                  .describe = describe};
