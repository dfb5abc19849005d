#include "runtime/platform.h"

#include <nvtx3/nvToolsExt.h>
#include <sched.h>
#include <time.h>

enum { EAGER_MS = 2, PAUSE_NS = 50000 };

void tcc_platform_begin_step(const char *name, const tcc_region *regions, int count, bool for_profiler) {
    (void)regions, (void)count;
    if (for_profiler) nvtxRangePushA(name);
}

void tcc_platform_end_step(bool for_profiler) {
    if (for_profiler) nvtxRangePop();
}

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
}

bool tcc_platform_await(bool (*ready)(void *), void *context, int timeout_ms) {
    for (int64_t start = now_ms(); !ready(context);) {
        int64_t waited = now_ms() - start;
        if (timeout_ms && waited > timeout_ms) return false;
        if (waited < EAGER_MS) {
            sched_yield();
        } else {
            nanosleep(&(struct timespec){0, PAUSE_NS}, NULL);
        }
    }
    return true;
}

const char *tcc_platform_detail(void) { return ""; }

bool tcc_platform_runs_kernels(void) { return true; }
