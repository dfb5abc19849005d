#include "runtime/platform.h"

#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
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

typedef struct {
    void (*work)(void *);
    void *context;
    int device;
} detached_work;

static void *work_apart(void *owned) {
    detached_work job = *(detached_work *)owned;
    free(owned);
    cudaSetDevice(job.device);
    job.work(job.context);
    return NULL;
}

static bool has_joined(void *thread) { return !pthread_tryjoin_np(*(pthread_t *)thread, NULL); }

void tcc_platform_detach(void (*work)(void *), void *context, int patience_ms) {
    pthread_t thread;
    detached_work *job = malloc(sizeof *job);
    if (job) *job = (detached_work){work, context, 0};
    if (!job || cudaGetDevice(&job->device) || pthread_create(&thread, NULL, work_apart, job)) {
        free(job);
        work(context);
    } else if (!tcc_platform_await(has_joined, &thread, patience_ms)) {
        pthread_detach(thread);
    }
}

void tcc_platform_rehearse(bool rehearses) { (void)rehearses; }

const char *tcc_platform_detail(void) { return ""; }

bool tcc_platform_runs_kernels(void) { return true; }
