/* Once the matmuls are fitted to their layouts, gives each site the strategy that it chose, or the next that can serve.
 */
#include "codegen/layout/place.h"
#include "codegen/matmul/hopper.h"
#include "codegen/overlap/strategy.h"

enum { MAX_PARCELS = 2 };

static const char *obstacle_to_kernel(const Plan *plan, const Step *step) {
    if (step->collectives.count > MAX_PARCELS) return "its rows have several sets of scales";
    FOR_EACH (matmul, step->matmuls)
        if (obstacle_in_layouts(plan, *matmul)) return obstacle_in_layouts(plan, *matmul);
    return NULL;
}

static void hand_on(Plan *plan, Step *step, Strategy to, const char *fault) {
    step->site->why =
        arena_printf(plan->arena, "handed on, as %s cannot serve: %s", strategy_name(step->strategy), fault);
    step->strategy = to;
}

static void settle_strategy(Plan *plan, Step *step) {
    step->strategy = step->site->strategy;
    if (step->strategy <= STRATEGY_RING) return;
    FOR_EACH (collective, step->collectives) {
        if (can_be_symmetric(plan, collective->node)) continue;
        hand_on(plan, step, STRATEGY_RING, "peers cannot write to an output");
        return;
    }
    const char *obstacle = step->strategy == STRATEGY_KERNEL ? obstacle_to_kernel(plan, step) : NULL;
    if (obstacle) hand_on(plan, step, STRATEGY_PEER, obstacle);
    FOR_EACH (collective, step->collectives) make_symmetric(plan, collective->node);
}

bool settle_overlap(Plan *plan) {
    FOR_EACH (step, plan->steps) {
        if (!(*step)->site) continue;
        if ((*step)->matmuls.count) {
            settle_strategy(plan, *step);
            choose_pieces(plan, *step);
            continue;
        }
        FOR_EACH (collective, (*step)->collectives)
            plan->values[collective->node].note = "its matmul cannot be cut into the members' slots";
    }
    return true;
}
