/* Chooses how a collective runs: as asked, or by estimated time, or as tuned. */
#include "codegen/overlap/strategy.h"

#include "codegen/matmul/hopper.h"
#include "codegen/overlap/collective.h"
#include "codegen/tuning.h"

static int64_t wait_for(const Plan *plan, const Node *collective, int64_t whole_ns) {
    bool is_known = plan->approach.exposed_ns && plan->approach.strategy == OVERLAP_AUTO;
    return is_known ? min64(whole_ns, plan->approach.exposed_ns[collective->serial]) : whole_ns;
}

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

/* Adds why the strategy is not the one that the estimates before it suggest. */
static Strategy overruled(const Plan *plan, Strategy quickest, Strategy usual, const Text *options,
                          const Node *collective, const char *beside, Text *why) {
    Strategy strategy = tuned_strategy(plan, usual, options, collective, beside);
    if (strategy != quickest)
        text_add(why, strategy != usual ? "; overruled by tuning" : "; the step as a whole is quicker this way");
    return strategy;
}

static Strategy handed_on(const Plan *plan, const Node *collective, const SiteShape *shape, Strategy strategy) {
    while (why_not(plan, collective, shape, strategy)) strategy--;
    return strategy;
}

Site choose_strategy(const Plan *plan, const Node *collective, SiteShape *shape) {
    const Target *target = plan->target;
    if (uses_hopper(plan)) add_hopper_work(target, shape);
    Site site = {.scatters = shape->scatters, .matmuls_ns = site_matmuls_ns(target, shape)};
    Text why = {.arena = plan->arena}, options = why, beside = why;
    bool is_free = plan->approach.strategy == OVERLAP_AUTO;
    Strategy asked = is_free ? STRATEGY_NONE : (Strategy)(plan->approach.strategy - OVERLAP_NONE),
             quickest = STRATEGY_NONE;
    site.strategy = handed_on(plan, collective, shape, asked);
    if (plan->options.overlap != OVERLAP_AUTO) {
        site.why = site.strategy == asked ? arena_printf(plan->arena, "%s was asked for", strategy_name(asked))
                                          : arena_printf(plan->arena, "handed on, as %s cannot serve: %s",
                                                         strategy_name(asked), why_not(plan, collective, shape, asked));
        return site;
    }
    Link link = collective_link(target, &plan->graph->mesh, &collective->attrs->group);
    int64_t whole_ns = transfer_ns(link, (shape->members - 1) * shape->slot_bytes), least = INT64_MAX;
    int64_t waited = wait_for(plan, collective, whole_ns);
    shape->exposed_ns = waited == NEVER_OVERLAP ? whole_ns : waited;
    for (Strategy strategy = STRATEGY_NONE; strategy <= STRATEGY_KERNEL; strategy++) {
        if (why_not(plan, collective, shape, strategy)) continue;
        int64_t ns = site_ns(target, shape, strategy);
        text_printf(&why, "%s%s %s us", strategy ? ", " : "estimated: ", strategy_name(strategy),
                    time_text(plan->arena, ns));
        if (!strategy && shape->exposed_ns < whole_ns - whole_ns / 10) text_add(&why, " with other work hiding it");
        if (ns < least) quickest = strategy;
        least = min64(least, ns);
        text_printf(&options, " %s", strategy_name(strategy));
    }
    FOR_EACH_OF (gemm, shape->wholes, shape->count)
        text_printf(&beside, ", with %s %lld x %lld x %lld", dtype_name(gemm->dtype), LL(gemm->batch * gemm->m),
                    LL(gemm->n), LL(gemm->k));
    if (is_free && waited != NEVER_OVERLAP) site.strategy = quickest;
    site.strategy = overruled(plan, quickest, site.strategy, &options, collective, beside.data, &why);
    site.why = text_string(&why);
    return site;
}

void choose_for_reduction(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Value *value = &plan->values[index];
    SiteShape shape = shape_for(plan, node, false);
    if (plan->options.overlap == OVERLAP_RING || why_not(plan, node, &shape, STRATEGY_PEER) ||
        !dtype_is_float(node->dtype) || node->attrs->reduce != REDUCE_SUM)
        return;
    Overlap asked = plan->approach.strategy;
    if (asked >= OVERLAP_PEER)
        value->strategy = asked == OVERLAP_PEER && node->op == OP_ALL_REDUCE ? STRATEGY_PEER : STRATEGY_KERNEL;
    value->note = "as asked";
    if (plan->options.overlap != OVERLAP_AUTO) return;
    Text options = {.arena = plan->arena}, why = options;
    Strategy quickest = STRATEGY_NONE;
    int64_t least = INT64_MAX, by_nccl = collective_ns(plan->target, plan->graph, node);
    int64_t hidden = by_nccl - max64(0, wait_for(plan, node, by_nccl));
    for (Strategy strategy = STRATEGY_NONE; strategy <= STRATEGY_KERNEL; strategy++) {
        if (strategy == STRATEGY_RING || (strategy == STRATEGY_PEER && node->op == OP_REDUCE)) continue;
        int64_t ns = reduction_ns(plan->target, plan->graph, node, strategy);
        text_printf(&why, "%s%s %s us", strategy ? ", " : "estimated: ", strategy_name(strategy),
                    time_text(plan->arena, ns));
        /* One-shot takes no launch of its own if a kernel follows, but nothing can hide it. */
        bool is_in_kernel = strategy == STRATEGY_KERNEL && node->op == OP_ALL_REDUCE;
        ns = max64(0, ns - (is_in_kernel ? plan->target->launch_ns : hidden));
        if (ns < least) quickest = strategy;
        least = min64(least, ns);
        text_printf(&options, " %s", strategy_name(strategy));
    }
    if (hidden > by_nccl / 10) text_printf(&why, "; other work can hide %s us", time_text(plan->arena, hidden));
    value->strategy =
        overruled(plan, quickest, asked == OVERLAP_AUTO ? quickest : value->strategy, &options, node, "", &why);
    value->note = text_string(&why);
}
