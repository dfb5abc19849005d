/* The threads of a block, each on a fiber. A warp runs as far as it can before the next one starts, which is the order
 * that a missing barrier suffers most from. The copy engine's loads land one at a time, mostly when no warp can run. */
#include "runtime/host/kernel/kernel.h"

#include <stdarg.h>
#include <stdio.h>

enum { EARLY_LANDING_ODDS = 16 };

tcc_twin_position tcc_twin_now;
twin_running twin_at;

#define FORMAT_DETAIL(detail, format)                                                                                  \
    char detail[TWIN_MESSAGE_BYTES];                                                                                   \
    va_list arguments;                                                                                                 \
    va_start(arguments, format);                                                                                       \
    vsnprintf(detail, sizeof(detail), format, arguments);                                                              \
    va_end(arguments)

bool twin_fault_in_block(const char *what, const char *format, ...) {
    FORMAT_DETAIL(detail, format);
    const twin_op *op = twin_at.launch->op;
    return twin_fault("%s in '%s' on device %d, block %lld: %s", what, twin_op_name(op), op->stream->device,
                      (long long)twin_at.block->index, detail);
}

void twin_kernel_fault(const char *what, const char *format, ...) {
    FORMAT_DETAIL(detail, format);
    twin_fault_in_block(what, "thread %d %s", twin_at.lane->index, detail);
    for (;;) twin_pause();
}

void twin_need_arch(int arch, const char *what) {
    if (twin.config.arch < arch) twin_kernel_fault("illegal instruction", "uses %s, which needs sm_%d", what, arch);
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
    twin_clear_mbarriers(block);
    twin_free_warpgroups(block);
    memset(block->named, 0, sizeof block->named);
    memset(block->shared, 0xff, (size_t)launch->shared_bytes);
    for (int i = 0, first = 0; i < launch->warps; i++, first += TWIN_WARP) {
        uint32_t all = UINT32_MAX >> twin_max(0, first + TWIN_WARP - launch->threads);
        block->warps[i] = (twin_warp){.lanes = block->lanes + first, .index = i, .all = all, .ready = all};
    }
    for (int i = 0; i < launch->threads; i++) {
        twin_lane *lane = &block->lanes[i];
        lane->index = i;
        lane->warp_syncs = lane->fences = lane->fences_at_barrier = 0;
        lane->fence_epoch = lane->fence_order = lane->product_fences = lane->product_groups = 0;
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
    twin_clear_mbarriers(block);
    twin_free_warpgroups(block);
    free(block->lanes);
    free(block->shared);
    free(block->shared_writes);
    free(block->shared_reads);
    free(block);
}

static void thread_main(void) {
    twin_at.launch->work->kernel->call(twin_at.launch->parameters);
    twin_at.block->warps[twin_at.lane->index / TWIN_WARP].exited |= 1u << twin_at.lane->index % TWIN_WARP;
}

static void run_lane(twin_block *block, twin_warp *warp, int i) {
    twin_lane *lane = twin_at.lane = &warp->lanes[i];
    tcc_twin_now.thread.x = (unsigned)lane->index;
    tcc_twin_now.product_fences = lane->product_fences;
    if (!lane->fiber) lane->fiber = twin_take_fiber(thread_main);
    twin_resume(lane->fiber);
    if (!(warp->exited >> i & 1)) return;
    twin_give_back_fiber(lane->fiber, true);
    lane->fiber = NULL;
    block->running--;
}

void twin_wake(twin_block *block, int thread) { block->warps[thread / TWIN_WARP].ready |= 1u << thread % TWIN_WARP; }

static void report_divergence(const twin_warp *warp) {
    twin_fault_in_block("divergent warp", "not all 32 lanes of warp %d reach the same instruction", warp->index);
}

void twin_join_warp(twin_warp_op *op, void *brought, int line) {
    twin_lane *lane = twin_at.lane;
    twin_warp *warp = &twin_at.block->warps[lane->index / TWIN_WARP];
    lane->warp_op = op, lane->brought = brought, lane->line = line;
    const twin_lane *earlier = warp->met ? &warp->lanes[__builtin_ctz(warp->met)] : lane;
    warp->met |= 1u << lane->index % TWIN_WARP;
    if (earlier->warp_op != op || earlier->line != line || (warp->all != UINT32_MAX && op != twin_meet_block)) {
        report_divergence(warp);
    } else if (warp->met == warp->all) {
        warp->met = 0, warp->ready = warp->all;
        op(warp);
    }
    twin_pause();
}

static void run_warp(twin_launch *launch, twin_block *block, twin_warp *warp) {
    for (uint32_t left; (left = warp->ready) && !twin.failed;) {
        warp->ready = 0;
        while (left && !twin.failed) {
            int i = launch->lanes_descend ? TWIN_WARP - 1 - __builtin_clz(left) : __builtin_ctz(left);
            left &= ~(1u << i);
            run_lane(block, warp, i);
        }
        if (launch->traffic) twin_count_requests(launch, block, warp->index);
    }
    if (warp->met && warp->exited) report_divergence(warp);
}

static twin_warp *next_warp(const twin_launch *launch, twin_block *block) {
    int first = launch->warp_order == WARPS_AT_RANDOM ? (int)twin_random((uint32_t)launch->warps) : 0;
    for (int i = 0; i < launch->warps; i++) {
        int index = launch->warp_order == LAST_WARP_FIRST ? launch->warps - 1 - i : (first + i) % launch->warps;
        if (block->warps[index].ready) return &block->warps[index];
    }
    return NULL;
}

static bool move(twin_launch *launch, twin_block *block) {
    twin_warp *warp = next_warp(launch, block);
    if (block->landings.count && (!warp || !twin_random(EARLY_LANDING_ODDS))) {
        twin_land_a_copy(block);
        return true;
    }
    if (warp) run_warp(launch, block, warp);
    bool moved = warp;
    for (int i = 0; !warp && i < launch->warps; i++) moved |= twin_poll_flags(&block->warps[i]);
    return moved;
}

/* Only a flag comes from outside the block. */
static void check_for_deadlock(const twin_launch *launch, const twin_block *block) {
    for (int i = 0; i < launch->warps; i++)
        if (block->warps[i].polling) return;
    if (block->named[0].arrived && block->running < launch->threads) {
        twin_fault_in_block("divergent barrier", "threads exit while others wait");
        return;
    }
    char waits[TWIN_MESSAGE_BYTES] = "";
    twin_describe_mbarriers(block, waits);
    twin_describe_named_barriers(block, waits);
    twin_describe_warpgroups(block, waits);
    twin_fault_in_block("deadlock", "no thread can go on%s", waits);
}

twin_progress twin_run_block(twin_launch *launch, twin_block *block) {
    twin_at.launch = launch, twin_at.block = block;
    tcc_twin_now = (tcc_twin_position){.block = {(unsigned)block->index, 0, 0},
                                       .block_size = {(unsigned)launch->threads, 1, 1},
                                       .grid_size = {(unsigned)launch->blocks, 1, 1},
                                       .shared = block->shared,
                                       .watched = launch->shadow != NULL};
    bool moved = false;
    while (block->running && !twin.failed && move(launch, block)) moved = true;
    if (!block->running) return TWIN_DONE;
    if (!twin.failed) check_for_deadlock(launch, block);
    return moved ? TWIN_MOVED : TWIN_STUCK;
}

void tcc_twin_fence(void) {
    if (tcc_twin_now.watched) twin_shadow_fence();
}
