/* The block's barrier and the named ones, which count whole warps. */
#include "runtime/host/kernel/kernel.h"

typedef struct {
    int id, threads;
    bool waits;
} arrival;

static void pass(twin_block *block, twin_named_barrier *barrier) {
    const twin_launch *launch = twin_at.launch;
    bool is_whole = __builtin_popcount(barrier->waiting) == launch->warps;
    if (is_whole) twin_release_together(&barrier->view, block->lanes, launch->threads);
    for (int i = 0; !is_whole && i < launch->warps; i++)
        if (barrier->waiting >> i & 1) twin_release_together(&barrier->view, block->warps[i].lanes, TWIN_WARP);
    TCC_FOR_EACH (warp, block->warps, launch->warps) {
        if (!(barrier->waiting >> warp->index & 1)) continue;
        warp->ready = warp->all;
        twin_acquire_together(&barrier->view, warp->lanes, __builtin_popcount(warp->all));
    }
    twin_view_clear(&barrier->view);
    *barrier = (twin_named_barrier){0};
}

static void arrive(twin_warp *warp, arrival how) {
    twin_named_barrier *barrier = &twin_at.block->named[how.id];
    if (barrier->arrived && barrier->expected != how.threads)
        twin_kernel_fault("divergent barrier", "counts %d threads at named barrier %d, and another warp %d",
                          how.threads, how.id, barrier->expected);
    if (barrier->come >> warp->index & 1)
        twin_kernel_fault("divergent barrier", "arrives twice at named barrier %d before it completes", how.id);
    barrier->expected = how.threads;
    barrier->arrived += TWIN_WARP;
    barrier->come |= 1u << warp->index;
    if (how.waits) barrier->waiting |= 1u << warp->index, warp->ready = 0;
    if (!how.waits) twin_release_together(&barrier->view, warp->lanes, TWIN_WARP);
    if (barrier->arrived >= barrier->expected) pass(twin_at.block, barrier);
}

void twin_meet_block(twin_warp *warp) {
    twin_named_barrier *barrier = twin_at.block->named;
    if (barrier->arrived && barrier->line != twin_at.lane->line)
        twin_kernel_fault("divergent barrier", "waits on line %d, and another warp on line %d", twin_at.lane->line,
                          barrier->line);
    barrier->line = twin_at.lane->line;
    arrive(warp, (arrival){0, twin_at.launch->threads, true});
}

void tcc_twin_sync_block(int line) { twin_join_warp(twin_meet_block, NULL, line); }

static void meet_named(twin_warp *warp) {
    const arrival *first = warp->lanes->brought;
    for (int i = 1; i < TWIN_WARP; i++) {
        const arrival *other = warp->lanes[i].brought;
        if (other->id != first->id || other->threads != first->threads || other->waits != first->waits)
            twin_kernel_fault("divergent barrier", "is in a warp whose lanes name different barriers");
    }
    arrive(warp, *first);
}

void tcc_twin_named_barrier(int id, int threads, int waits, int line) {
    if (id < 1 || id >= TWIN_NAMED_BARRIERS || threads < 1 || threads % TWIN_WARP || threads > twin_at.launch->threads)
        twin_kernel_fault("illegal instruction", "names barrier %d, among %d threads", id, threads);
    twin_join_warp(meet_named, &(arrival){id, threads, waits}, line);
}

void twin_describe_named_barriers(const twin_block *block, char *message) {
    for (int id = 0; id < TWIN_NAMED_BARRIERS; id++)
        if (block->named[id].waiting)
            twin_append(message, "; named barrier %d has %d of %d threads", id, block->named[id].arrived,
                        block->named[id].expected);
}
