/* Timing each step by itself: all lanes meet between steps, so nothing overlaps but what is within one. */
#include "runtime/plan.h"

typedef struct {
    int step; /* that ends at the event */
    cudaEvent_t event;
} step_end;

typedef TCC_LIST(step_end) timeline;

static tcc_status mark(tcc_plan *plan, timeline *marks, int step, cudaStream_t stream) {
    TCC_APPEND(*marks, (step_end){step, NULL});
    cudaEvent_t *event = &marks->items[marks->count - 1].event;
    TRY_CUDA(cudaEventCreate(event));
    for (int lane = LANE_COMM; lane < LANES; lane++) TRY(tcc_order_streams(plan, plan->streams[lane], stream));
    TRY_CUDA(cudaEventRecord(*event, stream));
    for (int lane = LANE_COMM; lane < LANES; lane++) TRY_CUDA(cudaStreamWaitEvent(plan->streams[lane], *event, 0));
    return TCC_OK;
}

static tcc_status time_steps(tcc_plan *plan, timeline *marks, cudaStream_t stream, float *milliseconds) {
    for (int first = 0, end = 0; first < plan->actions.count; first = end) {
        int step = plan->actions.items[first].step;
        while (end < plan->actions.count && plan->actions.items[end].step == step) end++;
        TRY(tcc_enqueue(plan, first, end, stream));
        TRY(mark(plan, marks, step, stream));
    }
    TRY(tcc_finish_runs(plan, stream, plan->options.timeout_ms));
    for (int step = 0; step < plan->steps.count; step++) milliseconds[step] = 0;
    for (int i = 1; i < marks->count; i++) {
        float elapsed = 0;
        TRY_CUDA(cudaEventElapsedTime(&elapsed, marks->items[i - 1].event, marks->items[i].event));
        if (marks->items[i].step >= 0) milliseconds[marks->items[i].step] += elapsed;
    }
    return TCC_OK;
}

tcc_status tcc_plan_time_steps(tcc_plan *plan, const void *const *args, cudaStream_t stream, float *milliseconds) {
    tcc_plan *whole = plan;
    const void *const *given = args;
    TRY(tcc_enter_bucket(&plan, &args, stream));
    TRY(tcc_bind_arguments(plan, args));
    timeline marks = {0};
    tcc_status status = time_steps(plan, &marks, stream, milliseconds);
    if (status) tcc_break_plan(plan);
    for (int i = 0; i < marks.count; i++)
        if (marks.items[i].event) cudaEventDestroy(marks.items[i].event);
    free(marks.items);
    return status ? status : tcc_leave_bucket(whole, given, stream);
}
