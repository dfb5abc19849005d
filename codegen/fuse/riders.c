/* Lets a nest that moves less than a launch is worth ride in a neighbour's launch, as extra blocks. */
#include "codegen/fuse/nest.h"
#include "codegen/steps.h"

#include <stdlib.h>

enum { MAX_NESTS = 6, SEARCHED_NEIGHBOURS = 6, RIDER_SHARED_BYTES = 8 << 10 };

static int64_t step_traffic(const Step *step) {
    int64_t bytes = 0;
    FOR_EACH (nest, step->nests) bytes += (*nest)->tiling.traffic;
    return bytes;
}

/* It moves less than could be moved in a fraction of a launch's time. */
static bool is_small(const Plan *plan, const Step *step) {
    return step_traffic(step) <= max64(plan->target->launch_ns * plan->target->memory_gb_per_s / 4, 256);
}

static bool touches(const Plan *plan, const Nest *nest, WalkKind kind, int buffer) {
    FOR_EACH (walk, nest->walks)
        if (walk->kind == kind && plan->values[walk->node].buffer == buffer) return true;
    return false;
}

/* Nests of one launch run at the same time, so none may read what another writes, an aliased input included. */
static bool writes_what_is_read(const Plan *plan, const Step *writer, const Step *reader) {
    FOR_EACH (nest, writer->nests)
        FOR_EACH (walk, (*nest)->walks) {
            int buffer = plan->values[walk->node].buffer;
            if (walk->kind != WALK_WRITE || !buffer) continue;
            FOR_EACH (other, reader->nests)
                if (touches(plan, *other, WALK_READ, buffer) || touches(plan, *other, WALK_WRITE, buffer)) return true;
        }
    return false;
}

static bool try_ride(Plan *plan, Step *rider, Step *host) {
    if (host == rider || host->nests.count == MAX_NESTS || why_not_together(plan, rider, host)) return false;
    if (plan_node(plan, rider->node)->backward != plan_node(plan, host->node)->backward) return false;
    Nest *nest = rider->nests.items[0];
    int buffers = nest_buffers(nest), level = merged_level((Step *[]){rider, host}, 2);
    FOR_EACH (other, host->nests) buffers += nest_buffers(*other);
    if (level < 0 || buffers + 2 > MAX_STEP_BUFFERS) return false;
    if (writes_what_is_read(plan, rider, host) || writes_what_is_read(plan, host, rider)) return false;
    const Tiling *lead = &host->nests.items[0]->tiling;
    Nest retiled = *nest;
    bool suits = tiling_threads(lead) == tiling_threads(&nest->tiling) && !nest->tiling.cluster;
    if (!suits && !split_nest(plan, &retiled, tiling_threads(lead))) return false;
    if (retiled.tiling.second_launch || retiled.tiling.shared_bytes > max64(lead->shared_bytes, RIDER_SHARED_BYTES))
        return false;
    /* A nest that was sized for a few threads would crawl in a block of one warp. */
    if (tiling_threads(lead) < tiling_threads(&nest->tiling) && step_traffic(host) < step_traffic(rider)) return false;
    *nest = retiled;
    vec_push(plan->arena, &host->nests, nest);
    merge_steps(plan, host, rider, level);
    return true;
}

/* It waits for its peers, or it must be free to go after all who read an input that it overwrites, or before the
 * update of one that it reads ahead. */
static bool keeps_its_launch(const Plan *plan, const Step *step) {
    const Node *node = plan_node(plan, step->node);
    bool copies = node_class(node) == CLASS_VIEW || (node_class(node) == CLASS_INDEX && !is_update(node));
    return step->peer_sum || (plan->values[step->node].alone && copies);
}

/* Large hosts come first, since their launches are needed anyway. */
static void find_host(Plan *plan, const StepVec *kernels, int index, bool small_host) {
    Step *rider = kernels->items[index];
    if (rider->merged_into || rider->nests.count > 1 || keeps_its_launch(plan, rider) || !is_small(plan, rider)) return;
    for (int tried = 2; tried < 2 * SEARCHED_NEIGHBOURS + 2; tried++) {
        int at = tried % 2 ? index + tried / 2 : index - tried / 2;
        Step *host = at >= 0 && at < kernels->count ? merged_step(kernels->items[at]) : NULL;
        if (host && !keeps_its_launch(plan, host) && (small_host || !is_small(plan, host)) &&
            try_ride(plan, rider, host))
            return;
    }
}

static int by_node(const void *a, const void *b) { return (*(Step *const *)a)->node - (*(Step *const *)b)->node; }

bool add_riders(Plan *plan) {
    if (plan->options.unoptimised) return true;
    StepVec kernels = {0};
    link_steps(plan);
    sort_steps(plan);
    FOR_EACH (step, plan->steps) {
        admit_step(plan, *step);
        if ((*step)->kind == STEP_KERNEL) vec_push(plan->arena, &kernels, *step);
    }
    if (kernels.count) qsort(kernels.items, (size_t)kernels.count, sizeof(Step *), by_node);
    for (int i = 0; i < kernels.count; i++) find_host(plan, &kernels, i, false);
    for (int i = 0; i < kernels.count; i++) find_host(plan, &kernels, i, true);
    settle_steps(plan);
    return true;
}
