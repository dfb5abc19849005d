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

void twin_fault_in_block(const char *what, const char *format, ...) {
    FORMAT_DETAIL(detail, format);
    const twin_op *op = twin_at.launch->op;
    twin_fault("%s in '%s' on device %d, block %lld: %s", what, twin_op_name(op), op->stream->device,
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

static size_t shared_cell_bytes(const twin_launch *launch) {
    return sizeof(twin_cell) * (size_t)((launch->shared_bytes + TWIN_CHUNK - 1) / TWIN_CHUNK);
}

static void start_block(const twin_launch *launch, twin_block *block, int64_t index) {
    if (!block->lanes) {
        block->lanes = twin_zeroed(sizeof(twin_lane) * (size_t)launch->threads);
        block->shared = twin_resize(NULL, (size_t)launch->shared_bytes);
        if (launch->shadow) block->shared_cells = twin_resize(NULL, shared_cell_bytes(launch));
    }
    block->index = index, block->running = launch->threads;
    memset(block->shared, 0xff, (size_t)launch->shared_bytes);
    if (launch->shadow) {
        memset(block->shared_cells, 0, shared_cell_bytes(launch));
        twin_start_history(&block->shared_history, launch->name);
    }
    for (int i = 0, first = 0; i < launch->warps; i++, first += TWIN_WARP) {
        uint32_t all = UINT32_MAX >> twin_max(0, first + TWIN_WARP - launch->threads);
        block->warps[i] = (twin_warp){.lanes = block->lanes + first, .index = i, .all = all, .ready = all};
    }
    for (int i = 0; i < launch->threads; i++) {
        twin_lane *lane = &block->lanes[i];
        lane->index = i, lane->number = (uint32_t)(index * launch->threads + i), lane->tick = 1;
        lane->counts = (struct twin_lane_counts){0};
    }
}

twin_cluster *twin_start_cluster(twin_launch *launch, int64_t index) {
    int size = launch->work->cluster_size;
    twin_cluster *cluster =
        launch->spare ? launch->spare : twin_zeroed(sizeof *cluster + sizeof(twin_block) * (size_t)size);
    launch->spare = NULL;
    cluster->meetings = 0;
    for (int rank = 0; rank < size; rank++) start_block(launch, &cluster->blocks[rank], index * size + rank);
    return cluster;
}

/* Keeps only the memory that the next block can use. */
static void end_block(twin_block *block) {
    TCC_FOR_EACH (barrier, block->named, TWIN_NAMED_BARRIERS) {
        if (!barrier->arrived) continue;
        twin_view_clear(&barrier->view);
        *barrier = (twin_named_barrier){0};
    }
    twin_clear_mbarriers(block);
    twin_free_warpgroups(block);
    twin_clock_clear(&block->loads);
    twin_clock_clear(&block->visits);
    twin_clock_clear(&block->known_at_exit);
}

void twin_free_cluster(const twin_launch *launch, twin_cluster *cluster) {
    if (!cluster) return;
    TCC_FOR_EACH (block, cluster->blocks, launch->work->cluster_size) {
        TCC_FOR_EACH (lane, block->lanes, launch->threads) {
            if (lane->fiber) twin_give_back_fiber(lane->fiber, false);
            twin_view_clear(&lane->view);
        }
        end_block(block);
        twin_free_history(&block->shared_history);
        free(block->lanes);
        free(block->shared);
        free(block->shared_cells);
    }
    twin_view_clear(&cluster->view);
    free(cluster);
}

static void thread_main(void) {
    twin_at.launch->work->kernel->call(twin_at.launch->parameters);
    twin_block *block = twin_at.block;
    twin_lane *lane = twin_at.lane;
    if (lane->counts.stores_done != lane->counts.stores)
        twin_kernel_fault("early exit", "stores a box, and exits with no tcc_await_stores_done");
    if (block->mbarriers.count || twin_at.cluster->meetings) {
        twin_clock_join(&block->known_at_exit, &lane->view.clocks[VIEW_KNOWN]);
        twin_clock_join(&block->known_at_exit, &lane->view.clocks[VIEW_SEEN_IN_CLUSTER]);
    }
    if (tcc_twin_now.watched) twin_view_clear(&lane->view);
    block->warps[lane->index / TWIN_WARP].exited |= 1u << lane->index % TWIN_WARP;
}

static void run_lane(twin_block *block, twin_warp *warp, int i) {
    twin_lane *lane = twin_at.lane = &warp->lanes[i];
    tcc_twin_now.thread.x = (unsigned)lane->index;
    tcc_twin_now.product_fences = lane->counts.product_fences;
    if (!lane->fiber) lane->fiber = twin_take_fiber(thread_main);
    twin_resume(lane->fiber);
    if (!(warp->exited >> i & 1)) return;
    twin_give_back_fiber(lane->fiber, true);
    lane->fiber = NULL;
    block->running--;
}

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

static void check_exit(const twin_block *block) {
    if (!twin_clock_covers(&block->known_at_exit, &block->loads))
        twin_fault_in_block("early exit", "no thread waits for its last loads by the copy engine");
    if (!twin_clock_covers(&block->known_at_exit, &block->visits))
        twin_fault_in_block("absent block", "it may exit before another block has used its shared memory");
}

static bool run_block(twin_launch *launch, twin_block *block) {
    twin_at.block = block;
    tcc_twin_now = (tcc_twin_position){.block = {(unsigned)block->index, 0, 0},
                                       .block_size = {(unsigned)launch->threads, 1, 1},
                                       .grid_size = {(unsigned)launch->blocks, 1, 1},
                                       .shared = block->shared + (launch->shadow ? TWIN_POINTER_TAG : 0),
                                       .watched = launch->shadow != NULL};
    bool moved = false;
    while (block->running && !twin.failed && move(launch, block)) moved = true;
    if (block->running || !moved) return moved;
    check_exit(block);
    end_block(block);
    return true;
}

static bool awaits_a_flag(const twin_launch *launch, const twin_block *block) {
    for (int i = 0; i < launch->warps; i++)
        if (block->warps[i].polling) return true;
    return false;
}

static void report_deadlock(const twin_launch *launch, twin_block *block) {
    char waits[TWIN_MESSAGE_BYTES] = "";
    twin_at.block = block;
    if (block->named[0].arrived && block->running < launch->threads)
        twin_fault_in_block("divergent barrier", "threads exit while others wait");
    twin_describe_mbarriers(block, waits);
    twin_describe_named_barriers(block, waits);
    twin_describe_warpgroups(block, waits);
    if (twin_at.cluster->arrived)
        twin_append(waits, "; the cluster's barrier has %d threads", twin_at.cluster->arrived);
    twin_fault_in_block("deadlock", "no thread can go on%s", waits);
}

twin_progress twin_run_cluster(twin_launch *launch, twin_cluster *cluster) {
    twin_at.launch = launch, twin_at.cluster = cluster;
    int size = launch->work->cluster_size;
    bool moved = false, polls = false;
    for (int i = size > 1 ? (int)twin_random((uint32_t)size) : 0, stuck = 0; stuck < size; i++, stuck++)
        if (run_block(launch, &cluster->blocks[i % size])) moved = true, stuck = 0;
    twin_block *unfinished = NULL;
    TCC_FOR_EACH (block, cluster->blocks, size) {
        if (block->running) unfinished = block;
        polls |= awaits_a_flag(launch, block);
    }
    if (!unfinished) return TWIN_DONE;
    if (!polls && !twin.failed) report_deadlock(launch, unfinished); /* only a flag comes from outside */
    return moved ? TWIN_MOVED : TWIN_STUCK;
}
