/* Chooses how a collective runs: as asked, or by estimated time, or as tuned. */
#include "codegen/overlap/strategy.h"

#include "codegen/matmul/hopper.h"
#include "codegen/overlap/collective.h"
#include "codegen/tuning.h"

SiteShape shape_for(const Plan *plan, const Node *collective, bool scatters) {
    const Group *group = &collective->attrs->group;
    int64_t slot_bytes = node_bytes_sent(plan->graph, collective) / (group->size - 1);
    return (SiteShape){scatters, group->size, slot_bytes, .link = group_link(plan->target, &plan->graph->mesh, group)};
}

static const char *why_not(const Plan *plan, const Node *collective, const SiteShape *shape, Strategy strategy) {
    if (strategy <= STRATEGY_RING) return NULL;
    if (group_spans_nodes(plan->target, &plan->graph->mesh, &collective->attrs->group)) return "its group spans nodes";
    if (!plan->target->copy_gb_per_s) return "the target has no peer access";
    if (shape->members > MAX_PEERS) return "its group has more than 16 members";
    const char *obstacle = NULL;
    for (int i = 0; i < shape->count && strategy == STRATEGY_KERNEL && !obstacle; i++)
        obstacle = obstacle_in_types(plan, &shape->slots[i], &shape->wholes[i]);
    return obstacle;
}

static Strategy tuned_strategy(const Plan *plan, Strategy usual, const Text *options, const Node *collective,
                               const char *beside) {
    const char *name = tuned(plan->options.tuning, strategy_name(usual), options->data + 1,
                             "strategy of %s of %lld bytes over %d ranks%s", op_table[collective->op].name,
                             (long long)node_bytes(collective), collective->attrs->group.size, beside);
    Strategy strategy = STRATEGY_NONE;
    while (strcmp(strategy_name(strategy), name) != 0) strategy++;
    return strategy;
}

/* Epilogues are not known yet, and count alike under `none`. */
static void add_hopper_work(const Target *target, SiteShape *shape) {
    for (int i = 0; i < shape->count; i++) {
        HopperWork *work = &shape->hoppers[shape->hopper_count++];
        *work = (HopperWork){shape->slots[i], shape->members, .products = 1};
        work->tile_columns = quicker_tile_columns(target, work);
    }
}

Site choose_strategy(const Plan *plan, const Node *collective, SiteShape *shape) {
    if (uses_hopper(plan)) add_hopper_work(plan->target, shape);
    Site site = {.scatters = shape->scatters};
    Text why = {.arena = plan->arena};
    if (plan->options.overlap != OVERLAP_AUTO) {
        site.strategy = (Strategy)(plan->options.overlap - OVERLAP_NONE);
        const char *fault = why_not(plan, collective, shape, site.strategy);
        if (fault)
            text_printf(&why, "handed on, as %s cannot serve: %s", strategy_name(site.strategy), fault);
        else
            text_printf(&why, "%s was asked for", strategy_name(site.strategy));
        if (fault) site.strategy = why_not(plan, collective, shape, STRATEGY_PEER) ? STRATEGY_RING : STRATEGY_PEER;
    } else {
        int64_t best = INT64_MAX;
        Text options = {.arena = plan->arena}, beside = options;
        for (Strategy strategy = STRATEGY_NONE; strategy <= STRATEGY_KERNEL; strategy++) {
            if (why_not(plan, collective, shape, strategy)) continue;
            int64_t ns = site_ns(plan->target, shape, strategy);
            text_printf(&why, "%s%s %s us", strategy ? ", " : "estimated: ", strategy_name(strategy),
                        time_text(plan->arena, ns));
            if (ns < best) site.strategy = strategy;
            best = min64(best, ns);
            text_printf(&options, " %s", strategy_name(strategy));
        }
        for (const Gemm *gemm = shape->wholes; gemm < shape->wholes + shape->count; gemm++)
            text_printf(&beside, ", with %s %lld x %lld x %lld", dtype_name(gemm->dtype),
                        (long long)(gemm->batch * gemm->m), (long long)gemm->n, (long long)gemm->k);
        Strategy modelled = site.strategy;
        site.strategy = tuned_strategy(plan, modelled, &options, collective, beside.data);
        if (site.strategy != modelled) text_add(&why, "; overruled by tuning");
    }
    site.why = text_string(&why);
    return site;
}

void choose_for_reduction(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Value *value = &plan->values[index];
    SiteShape shape = shape_for(plan, node, false);
    Overlap asked = plan->options.overlap;
    if (asked == OVERLAP_RING || why_not(plan, node, &shape, STRATEGY_PEER) || !dtype_is_float(node->dtype) ||
        node->attrs->reduce != REDUCE_SUM)
        return;
    Text options = {.arena = plan->arena};
    Text why = {.arena = plan->arena};
    int64_t best = INT64_MAX;
    for (Strategy strategy = STRATEGY_NONE; strategy <= STRATEGY_KERNEL; strategy++) {
        if (strategy == STRATEGY_RING || (strategy == STRATEGY_PEER && node->op == OP_REDUCE)) continue;
        int64_t ns = reduction_ns(plan->target, plan->graph, node, strategy);
        text_printf(&why, "%s%s %s us", strategy ? ", " : "estimated: ", strategy_name(strategy),
                    time_text(plan->arena, ns));
        /* One-shot takes no launch of its own if a kernel follows. */
        if (strategy == STRATEGY_KERNEL && node->op == OP_ALL_REDUCE) ns -= plan->target->launch_ns;
        if (ns < best) value->strategy = strategy;
        best = min64(best, ns);
        text_printf(&options, " %s", strategy_name(strategy));
    }
    Strategy modelled = value->strategy;
    if (asked == OVERLAP_AUTO) value->strategy = tuned_strategy(plan, modelled, &options, node, "");
    if (value->strategy != modelled) text_add(&why, "; overruled by tuning");
    value->note = text_string(&why);
    if (asked == OVERLAP_AUTO) return;
    value->strategy = asked == OVERLAP_PEER && node->op == OP_ALL_REDUCE ? STRATEGY_PEER : STRATEGY_KERNEL;
    value->note = "as asked";
}
