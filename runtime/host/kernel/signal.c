/* Flags in global memory, which order a kernel's threads with other blocks, streams and devices. */
#include "runtime/host/kernel/kernel.h"

/* A thread that peeks in vain so often in a row is taken to spin, and sleeps until some flag changes. */
enum { SPINNING_PEEKS = 1024 };

static void check_flag(const uint32_t *flag) {
    twin_at.launch->signals = true;
    const twin_allocation *allocation = twin_find_allocation((uintptr_t)flag);
    if (!allocation || !twin_can_reach(twin_at.launch->op->stream->device, allocation))
        twin_kernel_fault("out of bounds", "uses a flag that its device cannot reach");
}

void tcc_twin_signal(uint32_t *flag, uint32_t value, int adds) {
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
    twin_at.lane->vain_peeks = 0;
    twin_set_flag(flag, value, adds, &known);
    twin_clock_clear(&known);
}

static bool has_come(const twin_lane *lane) {
    return (int32_t)(__atomic_load_n(lane->flag, __ATOMIC_ACQUIRE) - lane->awaited) >= 0;
}

static bool wait_is_over(const twin_lane *lane) {
    return has_come(lane) || (lane->alarm ? *lane->alarm : lane->flag_writes != twin.flag_writes);
}

bool twin_poll_flags(twin_warp *warp) {
    for (uint32_t left = warp->polling; left; left &= left - 1)
        if (wait_is_over(&warp->lanes[__builtin_ctz(left)])) warp->ready |= left & -left;
    warp->polling &= ~warp->ready;
    return warp->ready;
}

static void sleep_on_flag(const twin_lane *lane) {
    twin_at.block->warps[lane->index / TWIN_WARP].polling |= 1u << lane->index % TWIN_WARP;
    twin_pause();
}

int tcc_twin_await(const uint32_t *flag, uint32_t epoch, const uint32_t *alarm) {
    check_flag(flag);
    twin_lane *lane = twin_at.lane;
    lane->flag = flag, lane->awaited = epoch, lane->alarm = alarm;
    if (!wait_is_over(lane)) sleep_on_flag(lane);
    if (*alarm) twin.ignores_races = true;
    const twin_clock *told = twin_flag_clock(flag);
    if (told) twin_clock_join(&lane->acquired, told);
    if (told) twin_clock_join(&twin_at.launch->acquired, told);
    return has_come(lane);
}

int tcc_twin_peek(const uint32_t *flag, uint32_t epoch) {
    check_flag(flag);
    twin_lane *lane = twin_at.lane;
    lane->flag = flag, lane->awaited = epoch, lane->alarm = NULL, lane->flag_writes = twin.flag_writes;
    if (!has_come(lane) && ++lane->vain_peeks % SPINNING_PEEKS == 0) sleep_on_flag(lane);
    if (!has_come(lane)) return false;
    lane->vain_peeks = 0;
    return true;
}
