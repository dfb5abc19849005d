/* Dependent launch: a kernel that awaits its predecessor itself may start while that is ending. */
#include "runtime/plan.h"

enum { LEAST_PERCENT = 43, SM_SHARED_BYTES = 228 << 10, RESERVED_BYTES = 1024 };

static bool awaits(const tcc_action *action) { return action->kind == ACTION_LAUNCH && action->launch.awaits; }

/* Two kernels can share an SM only if they divide its memory alike between L1 and shared memory. */
static int shared_percent(const tcc_plan *plan) {
    int64_t most = 0;
    TCC_FOR_EACH (action, plan->actions.items, plan->actions.count)
        if (awaits(action)) most = tcc_max(most, action->launch.shared_bytes + RESERVED_BYTES);
    return (int)tcc_min(100, tcc_max(LEAST_PERCENT, 2 * most * 100 / SM_SHARED_BYTES + 1));
}

static bool waits_for_a_lane(const tcc_action *action) {
    for (int lane = 0; lane < LANES; lane++)
        if (action->waits[lane] >= 0) return true;
    return false;
}

/* Never a run's first launch: what a kernel reads early is the caller's, and must be complete. */
tcc_status tcc_find_dependents(tcc_plan *plan) {
    const tcc_action *before[LANES] = {0};
    int percent = shared_percent(plan);
    if (plan->arch < 90 || !tcc_platform_runs_kernels()) return TCC_OK;
    TCC_FOR_EACH (action, plan->actions.items, plan->actions.count) {
        const tcc_action *last = before[action->lane];
        before[action->lane] = action;
        if (!awaits(action)) continue;
        struct cudaFuncAttributes attributes;
        TRY_CUDA(cudaFuncGetAttributes(&attributes, action->launch.function));
        TRY_CUDA(
            cudaFuncSetAttribute(action->launch.function, cudaFuncAttributePreferredSharedMemoryCarveout, percent));
        /* Code for an older GPU has no wait, even where the driver has translated it. */
        action->launch.is_dependent = attributes.ptxVersion >= 90 && last && last->kind == ACTION_LAUNCH &&
                                      last->event < 0 && !waits_for_a_lane(action);
    }
    return TCC_OK;
}
