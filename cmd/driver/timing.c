/* Times a plan that has just run: each time from a flushed L2, between two events. */
#include "cmd/driver/rank.h"

#include <cublasLt.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARM_UP_RUNS = 3 };

static bool time_runs(const Rank *self, void *flushed, size_t bytes, const cudaEvent_t events[2], Times *times) {
    const void *const *args = (const void *const *)self->buffers;
    float *each = times->steps + times->step_count;
    for (int run = -WARM_UP_RUNS; run < self->job->timed_runs; run++) {
        float elapsed = 0;
        if (!CUDA(cudaMemsetAsync(flushed, 0, bytes, self->stream)) ||
            !CUDA(cudaEventRecord(events[0], self->stream)) ||
            !tcc_ok(self, tcc_plan_run(self->plan, args, self->stream)) ||
            !CUDA(cudaEventRecord(events[1], self->stream)) || !finish_stream(self) ||
            !CUDA(cudaEventElapsedTime(&elapsed, events[0], events[1])))
            return false;
        if (run >= 0) times->runs[run] = elapsed;
    }
    for (int run = 0; run < WARM_UP_RUNS && setting(self->job, "steps", 0); run++) {
        if (!CUDA(cudaMemsetAsync(flushed, 0, bytes, self->stream)) ||
            !tcc_ok(self, tcc_plan_time_steps(self->plan, args, self->stream, each)))
            return false;
        for (int step = 0; step < times->step_count; step++)
            if (!run || each[step] < times->steps[step]) times->steps[step] = each[step];
    }
    return true;
}

bool time_rank(Rank *self) {
    Times *times = &self->job->times[self->rank];
    times->step_count = tcc_plan_step_count(self->plan);
    times->runs = calloc((size_t)self->job->timed_runs + 2 * (size_t)times->step_count, sizeof(float));
    if (!times->runs) return fail(self->job, "out of memory");
    times->steps = times->runs + self->job->timed_runs;
    size_t bytes = 2 * (size_t)setting(self->job, "l2_bytes", 1);
    void *flushed = NULL;
    cudaEvent_t events[2];
    return CUDA(cudaMalloc(&flushed, bytes)) && CUDA(cudaEventCreate(&events[0])) &&
           CUDA(cudaEventCreate(&events[1])) && meet_ranks(self) && time_runs(self, flushed, bytes, events, times) &&
           meet_ranks(self) && CUDA(cudaEventDestroy(events[0])) && CUDA(cudaEventDestroy(events[1])) &&
           CUDA(cudaFree(flushed));
}

void print_times(const Job *job) {
    printf("%zu\n", cublasLtGetVersion());
    FOR_EACH_OF (times, job->times, job->signature->ranks) {
        printf("%d", times->step_count);
        for (int i = 0; i < job->timed_runs + times->step_count; i++)
            printf(" %lld", (long long)(times->runs[i] * 1e6 + 0.5));
        printf("\n");
    }
}
