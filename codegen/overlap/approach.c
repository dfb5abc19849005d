/* A plan with no overlap shows how long the rank waits for each collective: often other matmuls hide it already. The
 * next weighs each site against that wait alone, and a third corrects the second by what it turned out to cost, once
 * layouts were known. Then come each site judged by itself, and the single strategies, so that `auto` loses to none. */
#include "codegen/overlap/approach.h"

#include "codegen/kinds.h"
#include "codegen/overlap/cost.h"

/* Each attempt takes about a quarter as long as compiling does. Those that seldom win are spared a large program. */
static bool is_large(const Plan *plan) { return plan->lowered->nodes.count > 12000; }

typedef struct {
    const Plan *base;
    Attempt *attempt;
    Plan *best;
} Search;

static int64_t whole_step_ns(const Plan *plan) {
    int64_t ns = 0;
    FOR_EACH (step, plan->steps) ns = max64(ns, (*step)->start_ns + (*step)->duration_ns);
    return plan->graph->pipeline.enabled ? plan->pipeline_ns : ns;
}

/* Keeps or frees it. */
static void consider(Search *s, Plan *plan) {
    bool wins = plan && (!s->best || whole_step_ns(plan) < whole_step_ns(s->best));
    Plan *loser = wins ? s->best : plan;
    if (wins) s->best = plan;
    if (loser) arena_free(loser->arena);
}

static int serial_of(const Plan *plan, const Collective *collective) {
    return plan_node(plan, collective->node)->serial;
}

static bool computes_on(const Plan *plan, const Step *step, int stage) {
    return !is_transfer(step) && plan_node(plan, step->node)->stage == stage;
}

/* Adds the part of each transfer during which its stage computes nothing. */
static void add_waits(const Plan *plan, int stage, int64_t *waits) {
    Step *const *next = plan->steps.items, *const *end = next + plan->steps.count;
    FOR_EACH (entry, plan->steps) {
        const Step *transfer = *entry;
        if (!is_transfer(transfer) || plan_node(plan, transfer->node)->stage != stage) continue;
        int64_t from = transfer->start_ns, to = from + transfer->duration_ns, ns = to - from;
        for (; next < end; next++) {
            if (!computes_on(plan, *next, stage)) continue;
            int64_t finish = (*next)->start_ns + (*next)->duration_ns;
            ns -= max64(0, min64(to, finish) - max64(from, (*next)->start_ns));
            if (finish > to) break;
        }
        FOR_EACH (collective, transfer->collectives) waits[serial_of(plan, collective)] += ns;
    }
}

static int64_t *waits_in(const Search *s, const Plan *plan) {
    int64_t *waits = arena_array(s->base->arena, int64_t, s->base->lowered->nodes.count);
    for (int stage = 0; stage < plan->stage_count; stage++) add_waits(plan, stage, waits);
    return waits;
}

/* What a site adds to its matmuls. */
static int64_t overhead_ns(const Plan *plan, const Step *step) {
    SiteShape shape = shape_of_site(plan, step);
    int64_t alone = step->hoppers.count ? step_compute_ns(plan, step) : step->site->matmuls_ns;
    return step->duration_ns + final_sum_ns(plan->target, &shape) - alone;
}

/* The waits to weigh next: none where a site cost more than it saved, or came to nothing, and longer ones where the
 * sites have left a collective more exposed. NULL if that changes little. */
static const int64_t *corrected_waits(const Search *s, const Plan *plan) {
    const int64_t *assumed = plan->approach.exposed_ns;
    int64_t *waits = waits_in(s, plan), lost = 0;
    for (int i = 0; i < s->base->lowered->nodes.count; i++) {
        lost += max64(0, waits[i] - assumed[i]);
        waits[i] = max64(waits[i], assumed[i]);
    }
    FOR_EACH (entry, plan->steps) {
        const Step *step = *entry;
        if (!step->collectives.count || !plan->values[step->collectives.items[0].node].site) continue;
        int serial = serial_of(plan, step->collectives.items);
        int64_t excess =
            step->kind == STEP_COLLECTIVE_MATMUL ? overhead_ns(plan, step) - assumed[serial] : step->duration_ns;
        if (excess <= 0) continue;
        lost += excess;
        waits[serial] = NEVER_OVERLAP;
    }
    return lost > whole_step_ns(plan) / (is_large(s->base) ? 20 : 500) ? waits : NULL;
}

Plan *quickest_attempt(const Plan *plan, Attempt *attempt) {
    Search s = {plan, attempt,
                attempt(plan, (Approach){OVERLAP_NONE, arena_array(plan->arena, int64_t, plan->lowered->nodes.count)})};
    const int64_t *waits = s.best ? waits_in(&s, s.best) : NULL;
    for (int round = 0; round < 2 && waits; round++) {
        Plan *weighed = attempt(plan, (Approach){OVERLAP_AUTO, waits});
        waits = weighed && !round ? corrected_waits(&s, weighed) : NULL;
        consider(&s, weighed);
    }
    consider(&s, attempt(plan, (Approach){.strategy = OVERLAP_AUTO}));
    for (Overlap strategy = OVERLAP_KERNEL; strategy >= OVERLAP_RING && !is_large(plan); strategy--)
        consider(&s, attempt(plan, (Approach){.strategy = strategy}));
    return s.best;
}
