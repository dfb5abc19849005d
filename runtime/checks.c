/* The host's side of a graph's checks. The graph itself keeps the first failure, so a run needs nothing from here. */
#include "runtime/plan.h"

tcc_status tcc_take_verdict(tcc_plan *plan, cudaStream_t stream) {
    int32_t failed = 0, none = 0;
    if (!plan->program->checks) return TCC_OK;
    char *verdict = (char *)plan->bases[BASE_COUNTERS] + plan->stage->counter_bytes - sizeof failed;
    TRY_CUDA(cudaMemcpyAsync(&failed, verdict, sizeof failed, cudaMemcpyDeviceToHost, stream));
    TRY_CUDA(cudaStreamSynchronize(stream));
    if (!failed) return TCC_OK;
    TRY_CUDA(cudaMemcpyAsync(verdict, &none, sizeof none, cudaMemcpyHostToDevice, stream));
    TRY_CUDA(cudaStreamSynchronize(stream));
    return tcc_fail(TCC_ERROR_CHECK, "%s", plan->program->checks[failed - 1]);
}
