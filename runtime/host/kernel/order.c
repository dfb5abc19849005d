/* How threads hand their views on, and what fences do to them. */
#include "runtime/host/kernel/kernel.h"

void twin_view_join(twin_view *view, const twin_view *other) {
    for (int i = 0; i < VIEW_CLOCKS; i++)
        if (view->clocks[i].steps != other->clocks[i].steps) twin_clock_join(&view->clocks[i], &other->clocks[i]);
}

void twin_view_copy(twin_view *view, const twin_view *other) {
    for (int i = 0; i < VIEW_CLOCKS; i++)
        if (view->clocks[i].steps != other->clocks[i].steps) twin_clock_copy(&view->clocks[i], &other->clocks[i]);
}

void twin_view_clear(twin_view *view) { twin_view_copy(view, &(twin_view){0}); }

static void learn_run(twin_clock *clock, twin_stamp first, int count) {
    const twin_launch_name *name = &twin_at.launch->name;
    if (tcc_twin_now.watched && first.tick)
        twin_clock_raise(clock, twin_agent_of(name, first), (uint64_t)count, twin_time(name->tick, first.tick));
}

void twin_learn(twin_clock *clock, twin_stamp stamp) { learn_run(clock, stamp, 1); }

void twin_release(twin_clock *into) {
    twin_lane *lane = twin_at.lane;
    twin_clock_join(into, &lane->view.clocks[VIEW_KNOWN]);
    twin_learn(into, twin_stamp_of(lane, AGENT_THREAD, lane->tick++));
}

/* All get one tick, which keeps them one step of a clock. */
void twin_release_together(twin_view *into, twin_lane *lanes, int count) {
    if (!tcc_twin_now.watched) return;
    uint32_t tick = 0;
    for (int i = 0; i < count; i++) {
        if (lanes[i].tick > tick) tick = lanes[i].tick;
        if (!i || memcmp(&lanes[i].view, &lanes[i - 1].view, sizeof(twin_view)) != 0)
            twin_view_join(into, &lanes[i].view);
    }
    for (int i = 0; i < count; i++) lanes[i].tick = tick + 1;
    learn_run(&into->clocks[VIEW_KNOWN], twin_stamp_of(lanes, AGENT_THREAD, tick), count);
}

void twin_acquire_together(const twin_view *all, twin_lane *lanes, int count) {
    for (int i = 0; tcc_twin_now.watched && i < count; i++) twin_view_copy(&lanes[i].view, all);
}

void twin_order_atomic(twin_clock *word) {
    twin_clock *clocks = twin_at.lane->view.clocks;
    twin_clock_join(&clocks[VIEW_SEEN_IN_DEVICE], word);
    twin_clock_join(word, &clocks[VIEW_RELEASED]);
}

static void acquire_up_to(twin_view_clock widest) {
    twin_clock *clocks = twin_at.lane->view.clocks;
    for (int i = VIEW_SEEN_IN_CLUSTER; i <= (int)widest; i++) twin_clock_join(&clocks[VIEW_KNOWN], &clocks[i]);
    if (widest == VIEW_SEEN_IN_SYSTEM) twin_clock_join(&twin_at.launch->acquired, &clocks[widest]);
    if (widest != VIEW_SEEN_IN_CLUSTER) twin_release(&clocks[VIEW_RELEASED]);
}

/* For shared memory the fence covers only the thread's own accesses: one after the barrier is reported to race
 * (pytorch/ao#4278). */
static void fence_async_shared(twin_lane *lane) {
    twin_clock *fenced = &lane->view.clocks[VIEW_ASYNC_SHARED];
    twin_learn(fenced, twin_stamp_of(lane, AGENT_THREAD, lane->tick++));
    twin_learn(fenced, twin_stamp_of(lane, AGENT_COPIES, lane->counts.copy_groups_done));
}

void tcc_twin_fence(tcc_twin_fence_kind kind) {
    twin_lane *lane = twin_at.lane;
    twin_clock *clocks = lane->view.clocks;
    if (kind != TCC_TWIN_FENCE_DEVICE && kind != TCC_TWIN_FENCE_SYSTEM && kind != TCC_TWIN_FENCE_ALIAS)
        twin_need_arch(90, "a fence for clusters or the copy engine");
    if (!tcc_twin_now.watched) return;
    switch (kind) {
    case TCC_TWIN_FENCE_CLUSTER: acquire_up_to(VIEW_SEEN_IN_CLUSTER); break;
    case TCC_TWIN_FENCE_DEVICE: acquire_up_to(VIEW_SEEN_IN_DEVICE); break;
    case TCC_TWIN_FENCE_SYSTEM: acquire_up_to(VIEW_SEEN_IN_SYSTEM); break;
    case TCC_TWIN_FENCE_ALIAS: twin_release(&clocks[VIEW_ALIAS]); break;
    case TCC_TWIN_FENCE_ASYNC_SHARED: fence_async_shared(lane); break;
    case TCC_TWIN_FENCE_ASYNC_GLOBAL:
        twin_learn(&clocks[VIEW_KNOWN], twin_stamp_of(lane, AGENT_STORE_WRITES, lane->counts.stores_done));
        twin_release(&clocks[VIEW_ASYNC_GLOBAL]);
        break;
    }
}

void twin_need_predecessor(const char *what) {
    const twin_launch *launch = twin_at.launch;
    if (launch->work->dependent && tcc_twin_now.watched &&
        twin_clock_at(&twin_at.lane->view.clocks[VIEW_KNOWN], launch->name.stream) + 1 < launch->name.tick)
        twin_kernel_fault("dependent launch", "%s before tcc_await_predecessor", what);
}

void tcc_twin_await_predecessor(void) {
    twin_launch *launch = twin_at.launch;
    twin_clock *clocks = twin_at.lane->view.clocks;
    launch->awaits_predecessor = true;
    if (!launch->work->dependent || !tcc_twin_now.watched) return;
    twin_clock_join(&clocks[VIEW_KNOWN], &launch->op->stream->before_work);
    twin_clock_join(&clocks[VIEW_ASYNC_GLOBAL], &launch->op->stream->before_work);
    twin_clock_join(&clocks[VIEW_ALIAS], &launch->op->stream->before_work);
}

void tcc_twin_release_successor(void) { twin_need_predecessor("lets the next kernel start"); }
