/* Kernel launches. Blocks start in a random order, and another starts only while all that are resident wait. */
#include "runtime/host/kernel/kernel.h"

static twin_launch *running_launches;

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b, b = rest;
    }
    return a;
}

static void open_declared_windows(twin_launch *launch) {
    const twin_op *op = launch->op;
    for (const tcc_region *region = twin_regions(op); region < twin_regions(op) + op->region_count; region++) {
        twin_allocation *allocation = twin_find_allocation((uintptr_t)region->begin);
        if (!allocation) continue;
        int64_t bytes = twin_min(region->bytes, allocation->begin + allocation->bytes - (const char *)region->begin);
        *TWIN_PUSH(launch->windows) = (twin_window){.begin = (uintptr_t)region->begin,
                                                    .bytes = (uintptr_t)bytes,
                                                    .writable = region->written,
                                                    .allocation = allocation};
    }
}

static twin_launch *start(twin_op *op) {
    const twin_launch_work *work = (void *)op->work;
    twin_launch *launch = twin_zeroed(sizeof *launch);
    *launch = (twin_launch){.next_running = running_launches, .op = op, .work = work, .blocks = work->blocks};
    launch->threads = work->threads, launch->shared_bytes = work->shared_bytes;
    launch->warps = (work->threads + TWIN_WARP - 1) / TWIN_WARP;
    size_t alignment = _Alignof(tcc_tensor_map);
    launch->parameter_block = aligned_alloc(alignment, ((size_t)work->parameter_bytes / alignment + 1) * alignment);
    if (!launch->parameter_block) twin_out_of_memory();
    memcpy(launch->parameter_block, work->parameters, (size_t)work->parameter_bytes);
    for (int i = 0; i < work->kernel->parameter_count; i++)
        launch->parameters[i] = launch->parameter_block + work->offsets[i];
    launch->warp_order = (twin_warp_order)twin_random(WARP_ORDERS);
    launch->most_resident = 1 + (int)twin_random(3);
    launch->lanes_descend = twin_random(2);
    launch->order_start = twin_random((uint32_t)work->blocks);
    launch->order_step = twin.config.mode == TCC_TWIN_FAST ? 1 : 1 + twin_random((uint32_t)work->blocks);
    while (common_divisor(launch->order_step, work->blocks) != 1) launch->order_step++;
    if (twin.config.mode != TCC_TWIN_FAST) {
        open_declared_windows(launch);
        launch->shadow = twin_new_shadow();
        launch->traffic = twin_new_traffic(launch);
    }
    return running_launches = launch;
}

static void release_launch(twin_op *op) {
    twin_launch *launch = op->state, **link = &running_launches;
    while (*link != launch) link = &(*link)->next_running;
    *link = launch->next_running;
    for (int i = 0; i < launch->resident.count; i++) twin_free_block(launch, launch->resident.items[i]);
    twin_free_block(launch, launch->spare);
    for (int i = 0; i < launch->windows.count; i++) free(launch->windows.items[i].unordered.items);
    free(launch->windows.items);
    free(launch->resident.items);
    free(launch->parameter_block);
    twin_free_shadow(launch->shadow);
    twin_free_traffic(launch->traffic);
    twin_clock_clear(&launch->acquired);
    free(launch);
}

bool twin_check_running_kernels(const twin_op *op, const twin_use *use) {
    for (const twin_launch *launch = running_launches; launch; launch = launch->next_running)
        if (launch->op != op && launch->shadow && !twin_check_shadow(launch, use)) return false;
    return true;
}

static bool run_resident_blocks(twin_launch *launch) {
    bool moved = false;
    for (int i = 0; i < launch->resident.count && !twin.failed; i++) {
        twin_block *block = launch->resident.items[i];
        twin_progress progress = twin_run_block(launch, block);
        moved |= progress != TWIN_STUCK;
        if (progress != TWIN_DONE) continue;
        twin_free_block(launch, launch->spare);
        launch->spare = block;
        launch->resident.items[i--] = launch->resident.items[--launch->resident.count];
    }
    return moved;
}

static bool admit_a_block(twin_launch *launch) {
    if (launch->admitted == launch->blocks || launch->resident.count == launch->most_resident) return false;
    int64_t index = (launch->order_start + launch->admitted++ * launch->order_step) % launch->blocks;
    *TWIN_PUSH(launch->resident) = twin_start_block(launch, index);
    return true;
}

static void finish(twin_launch *launch) {
    tcc_twin_counters *counters = twin_counters(launch->op);
    bool only_signals = launch->signals && !launch->op->region_count && launch->blocks == 1;
    ++*(only_signals ? &counters->signal_launches : &counters->kernel_launches);
    if (!launch->shadow) return;
    if (!only_signals) counters->kernel_bytes += twin_memory_bytes(launch);
    twin_clock_join(&launch->op->stream->clock, &launch->acquired);
    twin_publish_uses(launch, true);
}

static twin_progress run_dry(const twin_op *op) {
    twin_counters(op)->kernel_launches++;
    for (const tcc_region *region = twin_regions(op); region < twin_regions(op) + op->region_count; region++) {
        if (!twin_use_range(op, twin_bytes(region->begin, region->bytes), region->written)) break;
        const twin_allocation *allocation = twin_find_allocation((uintptr_t)region->begin);
        bool remote = allocation && (allocation->imported || allocation->device != op->stream->device);
        *(remote ? &twin_counters(op)->bytes_sent : &twin_counters(op)->kernel_bytes) += region->bytes;
    }
    return TWIN_DONE;
}

static twin_progress advance_launch(twin_op *op) {
    if (twin.config.mode == TCC_TWIN_DRY && op->region_count) return run_dry(op);
    if (!op->state) op->state = start(op);
    twin_launch *launch = op->state;
    for (int i = 0; i < launch->windows.count; i++) launch->windows.items[i].knows_unordered = false;
    bool moved = false;
    while (!twin.failed && (run_resident_blocks(launch) || admit_a_block(launch))) moved = true;
    if (twin.failed) return TWIN_DONE;
    if (launch->resident.count) return moved ? TWIN_MOVED : TWIN_STUCK;
    finish(launch);
    return TWIN_DONE;
}

const twin_op_kind twin_launch_kind = {"a kernel", advance_launch, release_launch};
