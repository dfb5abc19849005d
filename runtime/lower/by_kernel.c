/* The `kernel` strategy: tcc's own matmul takes all slots in one launch, and moves them itself. It may fill every SM,
 * so the barrier before it is a launch of its own: it then waits only for kernels that are free to start. */
#include "runtime/lower/overlap.h"

#include <stddef.h>

const char *tcc_obstacle_to_kernel(const tcc_overlap *o) {
    const tcc_plan *plan = o->l->plan;
    if (o->l->hopper_count) return plan->no_hopper;
    if (!tcc_platform_runs_kernels()) return "a dry run has no kernels";
    for (int i = 0; i < o->matmul_count; i++) {
        const tcc_matmul_kernel *kernel = ((const tcc_matmul *)o->matmuls[i].what)->kernel;
        if (!kernel) return "the matmul has no kernel";
        if (kernel->shared_bytes > plan->most_shared_bytes) return "the GPU has too little shared memory";
    }
    return NULL;
}

static tcc_status add_kernel(const tcc_overlap *o, int index, const tcc_gather *gather) {
    if (!o->l->hopper_count) return tcc_add_matmul_kernel(o, &o->matmuls[index], gather);
    return tcc_add_hopper_kernel(o->l, &o->l->hopper_rows[index], gather, o->gathers ? NULL : o->collectives);
}

static tcc_status add_pushing_kernel(const tcc_overlap *o, bool only_pushes) {
    tcc_plan *plan = o->l->plan;
    tcc_gather gather = {tcc_flag_peers(plan, o->flags), .only_pushes = only_pushes};
    gather.chunk_bytes = tcc_chunk_bytes(tcc_piece_of(o, 0, false, 0, -1).bytes, plan->sms);
    for (int i = 0; i < TCC_MAX_PARCELS; i++) {
        tcc_span to = i < o->collective_count ? tcc_piece_of(o, i, true, o->me, -1) : (tcc_span){0};
        gather.parcels[i] =
            (tcc_parcel){NULL, plan->flag_bytes + to.offset - o->flags.offset, to.bytes, (int)gather.chunks};
        gather.chunks += (uint32_t)((to.bytes + gather.chunk_bytes - 1) / gather.chunk_bytes);
    }
    TRY(add_kernel(o, 0, &gather));
    size_t at = o->l->hopper_count ? offsetof(tcc_hopper_head, gather) : offsetof(tcc_matmul_launch, gather);
    for (int i = 0; i < o->collective_count; i++) {
        tcc_span from = tcc_piece_of(o, i, false, 0, -1), to = tcc_piece_of(o, i, true, o->me, -1);
        TRY(tcc_add_patch(plan, at + offsetof(tcc_gather, parcels) + i * sizeof(tcc_parcel), from, NULL));
        TRY(tcc_add_span(plan, from));
        for (int round = 1; round < o->size; round++)
            TRY(tcc_add_span(plan, tcc_peer_span(plan, o->team, tcc_member_after(o, round), to)));
    }
    return tcc_add_span(plan, tcc_flag_span(plan, o->flags, TCC_ROW_PUSHED + 1));
}

/* The first kernel pushes. Ranks on one device would keep each other from its SMs, so there a launch before it does. */
static tcc_status lower_gather(const tcc_overlap *o) {
    tcc_plan *plan = o->l->plan;
    tcc_gather waits = {.peers = tcc_flag_peers(plan, o->flags)};
    bool pushes_first = tcc_shares_device(plan);
    TRY(add_pushing_kernel(o, pushes_first));
    TRY(tcc_add_meeting(o->l, o->team, LANE_MAIN));
    for (int i = !pushes_first; i < (o->l->hopper_count ? o->l->hopper_count : o->matmul_count); i++) {
        TRY(add_kernel(o, i, &waits));
        TRY(tcc_add_span(plan, tcc_flag_span(plan, o->flags, 0)));
    }
    TRY(tcc_add_action(o->l, ACTION_NOTHING, LANE_MAIN));
    TRY(tcc_stand_for_peers(o));
    return tcc_copy_own_slots(o, LANE_MAIN);
}

static tcc_status lower_scatter(const tcc_overlap *o) {
    TRY(add_kernel(o, 0, &(tcc_gather){.peers = {.size = o->size, .position = o->me}}));
    TRY(tcc_add_barrier(o->l, tcc_new_flags(o->l->plan, o->team, 0), LANE_MAIN, NULL, 0));
    return tcc_stand_for_peers(o);
}

tcc_status tcc_lower_by_kernel(tcc_overlap *o) {
    TRY(tcc_open_destinations(o, LANE_MAIN, TCC_ROW_PUSHED));
    return o->gathers ? lower_gather(o) : lower_scatter(o);
}
