/* Gives each nest its final tiling and body, and lets small nests ride in a neighbour's launch.
 *
 * Fusion has shown that a tiling exists. Here the body tells how wide the accesses can be and which loads wait between
 * passes over a row, and the tiling is chosen again with that. */
#include "codegen/fuse/body.h"
#include "codegen/steps.h"

#include <stdlib.h>

enum { MAX_NESTS = 6, SEARCHED_NEIGHBOURS = 6, MINOR_SHARE = 8, RIDER_SHARED_BYTES = 8 << 10 };

static bool suits_width(const Body *body, const Index *offset, int guard, int width) {
    return index_lanes(offset, VAR_COLUMN, width, body->varies) == LANES_UNIFORM ||
           is_vector_access(body, offset, guard, width);
}

static bool is_major(const Plan *plan, const Tiling *t, int node) {
    return shape_elements(&plan_node(plan, node)->shape) * MINOR_SHARE > t->rows.size * t->columns.size ||
           node_bytes(plan_node(plan, node)) * MINOR_SHARE > t->traffic;
}

/* A thread that took several columns of a scattered access would leave gaps in each request of its warp. */
static bool all_suit_width(const Plan *plan, const Body *body, const Tiling *t, int width) {
    FOR_EACH (expr, body->exprs)
        if (expr->kind == EXPR_LOAD && !expr->transposed && is_major(plan, t, expr->node) &&
            !suits_width(body, expr->index, expr->args[0], width))
            return false;
    FOR_EACH (store, body->stores)
        if (store->span == SPAN_FULL && !store->transposed &&
            !is_vector_access(body, store->offset, store->guard, width))
            return false;
    return true;
}

static int widest_access(const Body *body, const Plan *plan, int width) {
    int bytes = 1;
    FOR_EACH (store, body->stores)
        if (store->span == SPAN_FULL) bytes = (int)max64(bytes, dtype_bytes(plan_node(plan, store->node)->dtype));
    return (int)min64(width, 16 / bytes);
}

static bool same_orientation(const Tiling *a, const Tiling *b) {
    return a->tile_loop == b->tile_loop && a->columns.count == b->columns.count && a->rows.count == b->rows.count &&
           !memcmp(a->columns.loops, b->columns.loops, sizeof a->columns.loops) &&
           !memcmp(a->rows.loops, b->rows.loops, sizeof a->rows.loops);
}

static void retile(const Plan *plan, Nest *nest, TilingRequest request) {
    Tiling tiling;
    if (!tile_nest(plan, nest, request, &tiling) && same_orientation(&tiling, &nest->tiling) &&
        tiling.width == request.width)
        nest->tiling = tiling;
}

/* Returns false, and leaves the nest alone, if it has no tiling with this many threads. */
static bool split_nest(Plan *plan, Nest *nest, int threads) {
    Tiling first = nest->tiling; /* fusion's own, if any number of threads will do */
    TilingRequest request = {.threads = threads};
    if (threads && (tile_nest(plan, nest, request, &first) || first.second_launch)) return false;
    nest->tiling = first;
    Body *body = nest->body = build_body(plan->arena, plan, nest, &first);
    for (request.width = widest_access(body, plan, first.width);; request.width /= 2) {
        study_body(plan->arena, plan, body, &first, request.width, false);
        if (request.width == 1 || all_suit_width(plan, body, &first, request.width)) break;
    }
    if (request.width != first.width) retile(plan, nest, request);
    request.width = nest->tiling.width;
    study_body(plan->arena, plan, body, &first, request.width, true);
    for (int i = 0; i < body->exprs.count; i++) {
        request.cached_loads += body->held[i];
        request.cached_bytes += body->held[i] ? dtype_bytes(held_dtype(&body->exprs.items[i])) : 0;
    }
    if (!request.cached_loads) return true;
    retile(plan, nest, request);
    if (!nest->tiling.register_steps && !nest->tiling.shared_steps)
        study_body(plan->arena, plan, body, &first, request.width, false);
    return true;
}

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
    int buffers = nest_buffers(nest), level = merged_level(rider, host);
    FOR_EACH (other, host->nests) buffers += nest_buffers(*other);
    if (level < 0 || buffers + 2 > MAX_STEP_BUFFERS) return false;
    if (writes_what_is_read(plan, rider, host) || writes_what_is_read(plan, host, rider)) return false;
    const Tiling *lead = &host->nests.items[0]->tiling;
    Nest retiled = *nest;
    if (tiling_threads(lead) != tiling_threads(&nest->tiling) && !split_nest(plan, &retiled, tiling_threads(lead)))
        return false;
    if (retiled.tiling.second_launch || retiled.tiling.shared_bytes > max64(lead->shared_bytes, RIDER_SHARED_BYTES))
        return false;
    /* A nest that was sized for a few threads would crawl in a block of one warp. */
    if (tiling_threads(lead) < tiling_threads(&nest->tiling) && step_traffic(host) < step_traffic(rider)) return false;
    *nest = retiled;
    vec_push(plan->arena, &host->nests, nest);
    merge_steps(plan, host, rider, level);
    return true;
}

/* It waits for its peers, or it overwrites an input and must be free to go after all who read that. */
static bool keeps_its_launch(const Plan *plan, const Step *step) {
    return step->peer_sum || (plan->values[step->node].alone && node_class(plan_node(plan, step->node)) == CLASS_VIEW);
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

static void share_launches(Plan *plan) {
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
}

bool split(Plan *plan) {
    FOR_EACH (step, plan->steps)
        FOR_EACH (nest, (*step)->nests) split_nest(plan, *nest, 0);
    if (!plan->options.unoptimised) share_launches(plan);
    return true;
}
