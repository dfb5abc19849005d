/* Flags in global memory, which order a kernel's threads with other blocks, streams and devices. */
#include "runtime/host/kernel/kernel.h"

/* A thread that peeks in vain so often in a row is taken to spin, and sleeps until some flag changes. */
enum { SPINNING_PEEKS = 1024 };

typedef struct twin_flag_wait {
    const uint32_t *flag, *alarm; /* a peek has no alarm */
    uint32_t epoch;
    uint64_t flag_writes;
} flag_wait;

static uint32_t *open_flag(const uint32_t *given) {
    uint32_t *flag = twin_plain(given);
    twin_at.launch->uses_flags = true;
    const twin_allocation *allocation = twin_find_allocation((uintptr_t)flag);
    if (!allocation || !twin_can_reach(twin_at.launch->op->stream->device, allocation))
        twin_kernel_fault("out of bounds", "uses a flag that its device cannot reach");
    return flag;
}

void tcc_twin_signal(uint32_t *given, uint32_t value, int adds) {
    uint32_t *flag = open_flag(given);
    twin_need_predecessor("signals");
    twin_clock known = {0};
    twin_release(&known);
    twin_clock_join(&known, &twin_at.launch->before);
    twin_set_flag(flag, value, adds, &known);
    twin_clock_clear(&known);
    twin_at.launch->signals = true;
    twin_at.lane->counts.vain_peeks = 0;
}

static bool has_come(const flag_wait *wait) {
    return twin_has_reached(__atomic_load_n(wait->flag, __ATOMIC_ACQUIRE), wait->epoch);
}

static bool is_over(const flag_wait *wait) {
    return has_come(wait) || (wait->alarm ? *wait->alarm : wait->flag_writes != twin.flag_writes);
}

bool twin_poll_flags(twin_warp *warp) {
    for (uint32_t left = warp->polling; left; left &= left - 1)
        if (is_over(warp->lanes[__builtin_ctz(left)].flag_wait)) warp->ready |= left & -left;
    warp->polling &= ~warp->ready;
    return warp->ready;
}

static void sleep_on_flag(flag_wait *wait) {
    twin_lane *lane = twin_at.lane;
    lane->flag_wait = wait;
    twin_at.block->warps[lane->index / TWIN_WARP].polling |= 1u << lane->index % TWIN_WARP;
    twin_pause();
    lane->flag_wait = NULL;
}

int tcc_twin_await(const uint32_t *flag, uint32_t epoch, const uint32_t *alarm) {
    flag_wait wait = {open_flag(flag), twin_plain(alarm), epoch, 0};
    if (!is_over(&wait)) sleep_on_flag(&wait);
    if (*wait.alarm) twin.ignores_races = twin_at.launch->gave_up = true;
    twin_clock told = {0};
    twin_read_flag(wait.flag, epoch, &told);
    twin_clock_join(&twin_at.lane->view.clocks[VIEW_KNOWN], &told);
    twin_clock_join(&twin_at.launch->acquired, &told);
    twin_clock_clear(&told);
    return has_come(&wait);
}

int tcc_twin_peek(const uint32_t *flag, uint32_t epoch) {
    twin_lane *lane = twin_at.lane;
    flag_wait wait = {open_flag(flag), NULL, epoch, twin.flag_writes};
    if (!has_come(&wait) && ++lane->counts.vain_peeks % SPINNING_PEEKS == 0) sleep_on_flag(&wait);
    if (!has_come(&wait)) return false;
    lane->counts.vain_peeks = 0;
    twin_read_flag(wait.flag, epoch, &lane->view.clocks[VIEW_SEEN_IN_SYSTEM]);
    return true;
}
