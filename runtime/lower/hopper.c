/* Kernels that only a build for sm_90a has: whether they run, and their launches. */
#include "runtime/lower/lower.h"

#include <stdio.h>

typedef enum { ABLE, DRY_RUN, OTHER_GPU, OTHER_BUILD } ability;

static const char *const reasons[] = {
    [DRY_RUN] = "a dry run has no kernels",
    [OTHER_GPU] = "a rank's GPU is not a Hopper",
    [OTHER_BUILD] = "the file was not built for sm_90a; `tcc --nvcc-flags` prints the flag",
};

static const tcc_kernel *any_hopper_kernel(const tcc_program *program) {
    TCC_FOR_EACH (stage, program->stages, program->stage_count)
        for (int i = 0; i < stage->step_count; i++)
            if (tcc_row_kind(&stage->steps[i]) == TCC_STEP_HOPPER) return stage->steps[i].what;
    return NULL;
}

/* In another build the kernel is empty, and admits one thread. */
static tcc_status find_ability(const tcc_plan *plan, const tcc_kernel *kernel, ability *found) {
    *found = !tcc_platform_runs_kernels() ? DRY_RUN : OTHER_GPU;
    if (*found == DRY_RUN || plan->arch != 90 || plan->most_shared_bytes < kernel->shared_bytes) return TCC_OK;
    struct cudaFuncAttributes attributes;
    TRY_CUDA(cudaFuncGetAttributes(&attributes, kernel->function));
    *found = attributes.maxThreadsPerBlock < kernel->threads ? OTHER_BUILD : ABLE;
    return TCC_OK;
}

tcc_status tcc_choose_forms(tcc_plan *plan) {
    const tcc_kernel *kernel = any_hopper_kernel(plan->program);
    if (!kernel) return TCC_OK;
    ability own = ABLE, worst = ABLE, *all = calloc((size_t)plan->ranks, sizeof *all);
    TRY_HOST_MEMORY(all);
    tcc_status status = tcc_agree(plan, find_ability(plan, kernel, &own), &own, all, sizeof own);
    for (int rank = 0; rank < plan->ranks; rank++) worst = (ability)tcc_max(worst, all[rank]);
    free(all);
    plan->no_hopper = reasons[worst];
    if (!status && worst > DRY_RUN && !plan->rank)
        fprintf(stderr, "tcc: '%s' runs without its Hopper kernels: %s\n", plan->program->signature->name,
                plan->no_hopper);
    return status;
}

/* A map cannot be empty, so one of a few zeros stands for it: all else lies outside, and reads as zeros too. */
static tcc_status add_map(const tcc_lowering *l, size_t offset, const tcc_map *map, tcc_span span) {
    tcc_plan *plan = l->plan;
    tcc_tensor_shape shape = map->shape;
    if (map->extent.total) shape.sizes[map->padded_dim] = tcc_true_extent(plan, &map->extent);
    if (shape.sizes[map->padded_dim]) return tcc_add_patch(plan, offset, tcc_part(span, map->offset, 0), &shape);
    tcc_span zeros = {.name = "zeros", .bytes = 16, .base = BASE_ZEROS};
    plan->zero_bytes = tcc_max(plan->zero_bytes, zeros.bytes);
    shape = (tcc_tensor_shape){shape.element_bytes, shape.box_rows, {1, 1, 1, 1}, {16, 16, 16}};
    TRY(tcc_add_span(plan, zeros));
    return tcc_add_patch(plan, offset, zeros, &shape);
}

static tcc_status add_scattered_maps(const tcc_lowering *l, size_t offset, const tcc_map *map,
                                     const tcc_step *scatter) {
    const tcc_collective *collective = scatter->what;
    int index = tcc_team_of(l->plan, collective->group);
    const tcc_team *team = &l->plan->teams.items[index];
    int64_t bytes = collective->count * tcc_element_bytes(collective->dtype);
    tcc_span own = tcc_part(tcc_buffer_span(l, scatter->buffers[1], true), team->position * bytes, bytes);
    for (int member = 0; member < team->size; member++) {
        tcc_span slot = member == team->position ? own : tcc_peer_span(l->plan, index, member, own);
        TRY(tcc_add_span(l->plan, slot));
        TRY(add_map(l, offset + member * sizeof(tcc_tensor_map), map, slot));
    }
    return TCC_OK;
}

tcc_status tcc_add_hopper_kernel(const tcc_lowering *l, const tcc_step *row, const tcc_gather *gather,
                                 const tcc_step *scatter) {
    const tcc_hopper_kernel *hopper = row->what;
    struct {
        tcc_hopper_head head;
        tcc_tensor_map maps[TCC_MAX_STEP_BUFFERS];
    } launch = {.head.patience = (uint32_t)(l->plan->options.timeout_ms / 4294 + 2)}; /* beyond a wait for a peer */
    if (gather) launch.head.gather = *gather;
    tcc_kernel kernel = hopper->kernel;
    kernel.blocks = tcc_min(kernel.blocks, l->plan->sms);
    /* A kernel without maps still has room for one. */
    int64_t count = tcc_max(1, hopper->map_count + (scatter ? launch.head.gather.peers.size - 1 : 0));
    TRY(tcc_add_launch(l, LANE_MAIN, &kernel, &launch, sizeof launch.head + count * sizeof *launch.maps));
    TRY(tcc_add_kernel_spans(l, row));
    for (int i = 0; i < hopper->map_count; i++) {
        const tcc_map *map = &hopper->maps[i];
        size_t offset = sizeof launch.head + i * sizeof *launch.maps;
        TRY(map->is_scattered ? add_scattered_maps(l, offset, map, scatter)
                              : add_map(l, offset, map, tcc_buffer_span(l, row->buffers[map->buffer], false)));
    }
    return TCC_OK;
}

tcc_status tcc_lower_hopper_step(const tcc_lowering *l) {
    l->plan->steps.items[l->step].why = l->plan->no_hopper;
    if (l->plan->no_hopper) return tcc_lower_in_order(l);
    for (int i = 0; i < l->hopper_count; i++) TRY(tcc_add_hopper_kernel(l, &l->hopper_rows[i], NULL, NULL));
    return TCC_OK;
}

/* The barrier before the kernel says that rows are there to read and have room to land; the one after, that all is
 * done. */
tcc_status tcc_lower_exchange(const tcc_lowering *l, const tcc_collective *collective) {
    tcc_plan *plan = l->plan;
    const tcc_kernel *kernel = l->hopper_rows->what;
    int team = tcc_team_of(plan, collective->group), count = 0;
    if (plan->no_hopper || !plan->teams.items[team].has_peers) {
        tcc_note_strategy(l, TCC_STRATEGY_NONE,
                          plan->no_hopper ? plan->no_hopper : "the ranks cannot all map each other's memory");
        return tcc_lower_in_order(l);
    }
    tcc_span shared[TCC_MAX_STEP_BUFFERS];
    for (int i = 0; i < kernel->reads + kernel->writes; i++) {
        shared[count] = tcc_buffer_span(l, l->hopper_rows->buffers[i], i >= kernel->reads);
        count += shared[count].base == BASE_SYMMETRIC;
    }
    tcc_flags flags = tcc_new_flags(plan, team, 0);
    tcc_gather members = {.peers = tcc_flag_peers(plan, flags)};
    for (int member = 0; member < members.peers.size; member++) {
        tcc_span start = tcc_peer_span(plan, team, member, (tcc_span){0});
        members.peers.data[member] = tcc_address(plan, &start);
    }
    TRY(tcc_add_barrier(l, flags, LANE_MAIN, shared, count));
    TRY(tcc_add_hopper_kernel(l, l->hopper_rows, &members, NULL));
    for (int member = 0; member < members.peers.size; member++)
        for (int i = 0; i < count && member != members.peers.position; i++)
            TRY(tcc_add_span(plan, tcc_peer_span(plan, team, member, shared[i])));
    return tcc_add_barrier(l, tcc_new_flags(plan, team, 0), LANE_MAIN, shared, count);
}
