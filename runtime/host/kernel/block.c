/* The threads of a block, each on a fiber. A warp runs as far as it can before the next one starts, which is the order
 * that a missing barrier suffers most from. */
#include "runtime/host/kernel/kernel.h"

#include <stdarg.h>
#include <stdio.h>

tcc_twin_position tcc_twin_now;
twin_running twin_at;

static void fault_in_block(const char *what, const char *detail) {
    const twin_op *op = twin_at.launch->op;
    twin_fault("%s in '%s' on device %d, block %lld: %s", what, twin_op_name(op), op->stream->device,
               (long long)twin_at.block->index, detail);
}

void twin_kernel_fault(const char *what, const char *format, ...) {
    char detail[TWIN_MESSAGE_BYTES];
    int used = snprintf(detail, sizeof detail, "thread %d ", twin_at.lane->index);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail + used, sizeof detail - (size_t)used, format, arguments);
    va_end(arguments);
    fault_in_block(what, detail);
    for (;;) twin_pause();
}

static twin_block *new_block(const twin_launch *launch) {
    size_t shared_bytes = (size_t)launch->shared_bytes;
    twin_block *block = twin_zeroed(sizeof *block);
    block->lanes = twin_zeroed(sizeof(twin_lane) * (size_t)launch->threads);
    block->shared = twin_resize(NULL, shared_bytes);
    if (launch->shadow) {
        block->shared_writes = twin_zeroed(sizeof(twin_shared_use) * shared_bytes);
        block->shared_reads = twin_zeroed(sizeof(twin_shared_use) * shared_bytes);
    }
    return block;
}

twin_block *twin_start_block(twin_launch *launch, int64_t index) {
    twin_block *block = launch->spare ? launch->spare : new_block(launch);
    launch->spare = NULL;
    block->index = index, block->running = launch->threads;
    block->epoch++;
    block->has_fenced = false, block->observation_count = 0;
    twin_clock_clear(&block->acquired);
    memset(block->shared, 0xff, (size_t)launch->shared_bytes);
    for (int i = 0; i < launch->threads; i++) {
        twin_lane *lane = &block->lanes[i];
        lane->state = LANE_READY, lane->index = i;
        lane->warp_syncs = lane->fences = lane->fences_at_barrier = 0;
        lane->fence_epoch = lane->fence_order = 0;
        lane->copies.count = 0;
        if (lane->acquired.count) twin_clock_clear(&lane->acquired);
    }
    return block;
}

void twin_free_block(const twin_launch *launch, twin_block *block) {
    if (!block) return;
    for (twin_lane *lane = block->lanes; lane < block->lanes + launch->threads; lane++) {
        if (lane->fiber) twin_give_back_fiber(lane->fiber, false);
        twin_clock_clear(&lane->acquired);
        free(lane->copies.items);
    }
    twin_clock_clear(&block->acquired);
    free(block->lanes);
    free(block->shared);
    free(block->shared_writes);
    free(block->shared_reads);
    free(block);
}

static void thread_main(void) {
    twin_at.launch->kernel->call(twin_at.launch->parameters);
    twin_at.lane->state = LANE_EXITED;
}

static bool has_come(const twin_lane *lane) {
    return (int32_t)(__atomic_load_n(lane->flag, __ATOMIC_ACQUIRE) - lane->awaited) >= 0;
}

static bool wait_is_over(const twin_lane *lane) { return has_come(lane) || *lane->alarm; }

static bool run_lane(twin_block *block, twin_lane *lane) {
    if (lane->state != LANE_READY && !(lane->state == LANE_AWAITS_FLAG && wait_is_over(lane))) return false;
    twin_at.lane = lane;
    tcc_twin_now.thread.x = (unsigned)lane->index;
    if (!lane->fiber) lane->fiber = twin_take_fiber(thread_main);
    twin_resume(lane->fiber);
    if (lane->state == LANE_EXITED) {
        twin_give_back_fiber(lane->fiber, true);
        lane->fiber = NULL;
        block->running--;
    }
    return true;
}

static bool run_warp_op(twin_lane *lanes, int count) {
    void *brought[TWIN_WARP];
    int arrived = 0;
    for (int i = 0; i < count; i++) {
        if (lanes[i].state == LANE_AWAITS_FLAG) return false;
        arrived += lanes[i].state == LANE_IN_WARP_OP;
    }
    if (!arrived) return false;
    for (int i = 0; i < count; i++) {
        if (arrived < TWIN_WARP || lanes[i].warp_op != lanes[0].warp_op) {
            fault_in_block("divergent warp", "not all 32 lanes reach the same shuffle or matrix instruction");
            return false;
        }
        brought[i] = lanes[i].brought;
        lanes[i].state = LANE_READY;
    }
    lanes[0].warp_op(brought);
    return true;
}

static bool run_warp(twin_launch *launch, twin_block *block, int warp) {
    int first = warp * TWIN_WARP, count = (int)twin_min(TWIN_WARP, launch->threads - first);
    twin_lane *lanes = block->lanes + first;
    bool moved = false;
    do {
        for (int i = 0; i < count && !twin.failed; i++)
            moved |= run_lane(block, &lanes[launch->lanes_descend ? count - 1 - i : i]);
        if (launch->traffic) twin_count_requests(launch, block, warp);
    } while (!twin.failed && run_warp_op(lanes, count));
    return moved;
}

static bool pass_barrier(const twin_launch *launch, twin_block *block) {
    twin_lane *first = block->lanes, *end = first + launch->threads;
    for (const twin_lane *lane = first; lane < end; lane++)
        if (lane->state == LANE_AWAITS_FLAG) return false;
    for (twin_lane *lane = first; lane < end; lane++) {
        if (lane->state == LANE_EXITED || lane->barrier_line != first->barrier_line) {
            char detail[TWIN_MESSAGE_BYTES] = "";
            twin_append(detail, "thread %d %s", lane->index,
                        lane->state == LANE_EXITED ? "exits while others wait" : "waits at another than thread 0");
            fault_in_block("divergent barrier", detail);
            return false;
        }
        lane->state = LANE_READY;
        lane->fences_at_barrier = lane->fences;
        if (lane->acquired.count) twin_clock_join(&block->acquired, &lane->acquired);
    }
    block->epoch++;
    return true;
}

twin_progress twin_run_block(twin_launch *launch, twin_block *block) {
    twin_at.launch = launch, twin_at.block = block;
    tcc_twin_now = (tcc_twin_position){.block = {(unsigned)block->index, 0, 0},
                                       .block_size = {(unsigned)launch->threads, 1, 1},
                                       .grid_size = {(unsigned)launch->blocks, 1, 1},
                                       .shared = block->shared,
                                       .watched = launch->shadow != NULL};
    int warps = (launch->threads + TWIN_WARP - 1) / TWIN_WARP;
    bool moved = false;
    do {
        for (int i = 0, first = (int)twin_random((uint32_t)warps); i < warps; i++)
            moved |= run_warp(launch, block, (first + i) % warps);
        if (!block->running) return TWIN_DONE;
    } while (!twin.failed && pass_barrier(launch, block));
    return moved ? TWIN_MOVED : TWIN_STUCK;
}

void tcc_twin_sync_block(int line) {
    twin_at.lane->state = LANE_AT_BARRIER;
    twin_at.lane->barrier_line = line;
    twin_pause();
}

void twin_join_warp(twin_warp_op *op, void *brought) {
    twin_lane *lane = twin_at.lane;
    lane->state = LANE_IN_WARP_OP, lane->warp_op = op, lane->brought = brought;
    twin_pause();
}

void tcc_twin_fence(void) {
    if (tcc_twin_now.watched) twin_shadow_fence();
}

static void check_flag(const uint32_t *flag) {
    twin_at.launch->signals = true;
    const twin_allocation *allocation = twin_find_allocation((uintptr_t)flag);
    if (!allocation || !twin_can_reach(twin_at.launch->op->stream->device, allocation))
        twin_kernel_fault("out of bounds", "uses a flag that its device cannot reach");
}

void tcc_twin_signal(uint32_t *flag, uint32_t epoch) {
    check_flag(flag);
    cudaStream_t stream = twin_at.launch->op->stream;
    twin_clock known = {0};
    if (tcc_twin_now.watched) {
        twin_shadow_fence();
        twin_publish_uses(twin_at.launch, false);
        twin_clock_join(&known, &twin_at.lane->acquired);
        twin_clock_join(&known, &twin_at.block->acquired);
        twin_clock_join(&known, &stream->clock);
        stream->clock.ticks[stream->id]++; /* the signal says nothing of the rest of the kernel */
    }
    twin_set_flag(flag, &epoch, &known);
    twin_clock_clear(&known);
}

int tcc_twin_await(const uint32_t *flag, uint32_t epoch, const uint32_t *alarm) {
    check_flag(flag);
    twin_lane *lane = twin_at.lane;
    lane->flag = flag, lane->awaited = epoch, lane->alarm = alarm;
    if (!wait_is_over(lane)) {
        lane->state = LANE_AWAITS_FLAG;
        twin_pause();
    }
    if (*alarm) twin.ignores_races = true;
    const twin_clock *told = twin_flag_clock(flag);
    if (told) twin_clock_join(&lane->acquired, told);
    if (told) twin_clock_join(&twin_at.launch->acquired, told);
    return has_come(lane);
}
