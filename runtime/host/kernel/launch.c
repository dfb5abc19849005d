/* Kernel launches. Clusters, mostly of one block, start in a random order, and another starts only while all that are
 * resident wait. */
#include "runtime/host/kernel/kernel.h"

twin_launch *twin_running_launches;

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b, b = rest;
    }
    return a;
}

static void open_declared_windows(twin_launch *launch) {
    const twin_op *op = launch->op;
    TCC_FOR_EACH (region, twin_regions(op), op->region_count) {
        twin_allocation *allocation = twin_find_allocation((uintptr_t)region->begin);
        if (!allocation) continue;
        int64_t bytes = twin_min(region->bytes, allocation->begin + allocation->bytes - (const char *)region->begin);
        *TWIN_PUSH(launch->windows) = (twin_window){.begin = (uintptr_t)region->begin,
                                                    .bytes = (uintptr_t)bytes,
                                                    .writable = region->written,
                                                    .allocation = allocation};
    }
}

static void copy_parameters(twin_launch *launch) {
    const twin_launch_work *work = launch->work;
    size_t alignment = _Alignof(tcc_tensor_map);
    launch->parameter_block = aligned_alloc(alignment, ((size_t)work->parameter_bytes / alignment + 1) * alignment);
    if (!launch->parameter_block) twin_out_of_memory();
    memcpy(launch->parameter_block, work->parameters, (size_t)work->parameter_bytes);
    for (int i = 0; i < work->kernel->parameter_count; i++)
        launch->parameters[i] = launch->parameter_block + work->offsets[i];
}

static void draw_orders(twin_launch *launch) {
    launch->warp_order = (twin_warp_order)twin_random(WARP_ORDERS);
    launch->most_resident = launch->work->cooperative ? launch->clusters : 1 + twin_random(3);
    launch->lanes_descend = twin_random(2);
    launch->order_start = twin_random((uint32_t)launch->clusters);
    launch->order_step = twin.config.mode == TCC_TWIN_FAST ? 1 : 1 + twin_random((uint32_t)launch->clusters);
    while (common_divisor(launch->order_step, launch->clusters) != 1) launch->order_step++;
}

/* A dependent launch needs no real overlap: it begins with a clock from before its predecessor. */
static void start_watching(twin_launch *launch) {
    const struct CUstream_st *stream = launch->op->stream;
    twin_clock_copy(&launch->before, launch->work->dependent ? &stream->before_earlier_work : &stream->before_work);
    twin_clock_join(&launch->before, &launch->op->host);
    open_declared_windows(launch);
    twin_guard_pointers(launch);
    launch->shadow = twin_new_shadow(launch->name);
    launch->traffic = twin_new_traffic(launch);
}

static twin_launch *start(twin_op *op) {
    const twin_launch_work *work = (void *)op->work;
    twin_launch *launch = twin_zeroed(sizeof *launch);
    *launch = (twin_launch){.next_running = twin_running_launches,
                            .op = op,
                            .work = work,
                            .name = {op->stream->id, work->threads, op->stream->tick},
                            .blocks = work->blocks,
                            .clusters = work->blocks / work->cluster_size,
                            .threads = work->threads,
                            .warps = (work->threads + TWIN_WARP - 1) / TWIN_WARP,
                            .shared_bytes = work->shared_bytes};
    copy_parameters(launch);
    draw_orders(launch);
    if (twin.config.mode != TCC_TWIN_FAST) start_watching(launch);
    return twin_running_launches = launch;
}

static void release_launch(twin_op *op) {
    twin_launch *launch = op->state, **link = &twin_running_launches;
    while (*link != launch) link = &(*link)->next_running;
    *link = launch->next_running;
    for (int i = 0; i < launch->resident.count; i++) twin_free_cluster(launch, launch->resident.items[i]);
    twin_free_cluster(launch, launch->spare);
    for (int i = 0; i < launch->windows.count; i++) free(launch->windows.items[i].unordered.items);
    free(launch->windows.items);
    free(launch->resident.items);
    free(launch->parameter_block);
    if (launch->shadow) twin_stop_guarding_pointers();
    twin_release_shadow(launch->shadow);
    twin_free_traffic(launch->traffic);
    twin_clock_clear(&launch->before);
    twin_clock_clear(&launch->acquired);
    free(launch);
}

twin_use twin_use_by_running(const twin_launch *launch, const twin_window *window) {
    twin_range whole = {window->begin, (int64_t)window->bytes, (int64_t)window->bytes, 1};
    return twin_use_by(launch->op, whole, window->writable, launch->shadow);
}

static bool run_resident_clusters(twin_launch *launch) {
    bool moved = false;
    for (int i = 0; i < launch->resident.count && !twin.failed; i++) {
        twin_cluster *cluster = launch->resident.items[i];
        twin_progress progress = twin_run_cluster(launch, cluster);
        moved |= progress != TWIN_STUCK;
        if (progress != TWIN_DONE) continue;
        twin_free_cluster(launch, launch->spare);
        launch->spare = cluster;
        launch->resident.items[i--] = launch->resident.items[--launch->resident.count];
    }
    return moved;
}

static bool admit_a_cluster(twin_launch *launch) {
    if (launch->admitted == launch->clusters || launch->resident.count == launch->most_resident) return false;
    int64_t index = (launch->order_start + launch->admitted++ * launch->order_step) % launch->clusters;
    *TWIN_PUSH(launch->resident) = twin_start_cluster(launch, index);
    return true;
}

static void finish(twin_launch *launch) {
    const twin_op *op = launch->op;
    tcc_twin_counters *counters = twin_counters(op);
    bool only_signals = launch->uses_flags && !op->region_count && launch->blocks == 1;
    ++*(only_signals ? &counters->signal_launches : &counters->kernel_launches);
    if (launch->work->dependent && !launch->awaits_predecessor)
        twin_fault("dependent launch of '%s' on device %d: it never calls tcc_await_predecessor", twin_op_name(op),
                   op->stream->device);
    if (!launch->shadow) return;
    if (!only_signals) counters->kernel_bytes += twin_memory_bytes(launch);
    twin_clock_join(&op->stream->clock, &launch->acquired);
    twin_publish_uses(op, launch->shadow, launch->signals);
}

static twin_progress run_dry(const twin_op *op) {
    twin_counters(op)->kernel_launches++;
    TCC_FOR_EACH (region, twin_regions(op), op->region_count) {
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
    while (!twin.failed && (run_resident_clusters(launch) || admit_a_cluster(launch))) moved = true;
    if (twin.failed) return TWIN_DONE;
    if (launch->resident.count) return moved ? TWIN_MOVED : TWIN_STUCK;
    finish(launch);
    return TWIN_DONE;
}

const twin_op_kind twin_launch_kind = {"a kernel", advance_launch, release_launch};
