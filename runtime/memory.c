/* A plan's own device memory. */
#include "runtime/plan.h"

tcc_status tcc_allocate(tcc_plan *plan, int base, int64_t bytes, bool zeroed) {
    if (!bytes) return TCC_OK;
    TRY_CUDA(cudaMalloc(&plan->allocations[base], (size_t)bytes));
    plan->bases[base] = (uintptr_t)plan->allocations[base];
    if (zeroed) TRY_CUDA(cudaMemsetAsync(plan->allocations[base], 0, (size_t)bytes, plan->streams[LANE_COMM]));
    return TCC_OK;
}

static tcc_status upload_constants(tcc_plan *plan) {
    const tcc_stage *stage = plan->stage;
    int64_t bytes = 0;
    TRY_HOST_MEMORY(plan->constant_offsets = calloc((size_t)stage->buffer_count + 1, sizeof(int64_t)));
    for (int i = 0; i < stage->buffer_count; i++) {
        plan->constant_offsets[i] = bytes;
        if (stage->buffers[i].space == TCC_CONSTANT) bytes += tcc_round_up(stage->buffers[i].bytes, TCC_ALIGNMENT);
    }
    TRY(tcc_allocate(plan, BASE_CONSTANTS, bytes, false));
    for (int i = 0; i < stage->buffer_count; i++) {
        const tcc_buffer *buffer = &stage->buffers[i];
        if (buffer->space != TCC_CONSTANT || !buffer->bytes) continue;
        char *to = (char *)plan->allocations[BASE_CONSTANTS] + plan->constant_offsets[i];
        TRY_CUDA(
            cudaMemcpyAsync(to, buffer->data, (size_t)buffer->bytes, cudaMemcpyHostToDevice, plan->streams[LANE_COMM]));
    }
    return TCC_OK;
}

static tcc_status find_workspace(tcc_plan *plan) {
    int64_t needed = plan->stage->workspace_bytes;
    uintptr_t given = (uintptr_t)plan->options.workspace;
    if (!given) return tcc_allocate(plan, BASE_WORKSPACE, needed, false);
    if (given % TCC_ALIGNMENT || plan->options.workspace_bytes < (size_t)needed)
        return tcc_fail(TCC_ERROR_ARGUMENT, "the workspace must be aligned to %d bytes and have %lld; it has %zu",
                        TCC_ALIGNMENT, (long long)needed, plan->options.workspace_bytes);
    plan->bases[BASE_WORKSPACE] = given;
    return TCC_OK;
}

tcc_status tcc_allocate_buffers(tcc_plan *plan) {
    TRY(find_workspace(plan));
    TRY(tcc_allocate(plan, BASE_COUNTERS, plan->stage->counter_bytes, true));
    TRY(upload_constants(plan));
    return tcc_allocate_symmetric(plan);
}
