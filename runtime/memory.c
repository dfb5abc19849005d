/* A plan's own device memory. */
#include "runtime/plan.h"

static bool take_from_caller(tcc_plan *plan, int base, int64_t bytes) {
    bool is_scratch = base == BASE_WORKSPACE || base == BASE_GATHERED || base == BASE_CUBLAS;
    void *given = is_scratch ? plan->options.workspace : plan->options.state;
    int64_t *used = is_scratch ? &plan->workspace_used : &plan->state_used;
    if (!given || (size_t)(*used + bytes) > (is_scratch ? plan->options.workspace_bytes : plan->options.state_bytes))
        return false;
    plan->bases[base] = (uintptr_t)given + (uintptr_t)*used;
    *used += tcc_round_up(bytes, TCC_ALIGNMENT);
    return true;
}

tcc_status tcc_allocate(tcc_plan *plan, int base, int64_t bytes, bool zeroed) {
    if (!bytes) return TCC_OK;
    if (base == BASE_SYMMETRIC || !take_from_caller(plan, base, bytes)) {
        TRY_CUDA(cudaMalloc(&plan->allocations[base], (size_t)bytes));
        plan->bases[base] = (uintptr_t)plan->allocations[base];
    }
    if (zeroed) TRY_CUDA(cudaMemsetAsync((void *)plan->bases[base], 0, (size_t)bytes, plan->streams[LANE_COMM]));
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
        char *to = (char *)plan->bases[BASE_CONSTANTS] + plan->constant_offsets[i];
        TRY_CUDA(
            cudaMemcpyAsync(to, buffer->data, (size_t)buffer->bytes, cudaMemcpyHostToDevice, plan->streams[LANE_COMM]));
    }
    return TCC_OK;
}

tcc_status tcc_check_memory(const char *what, const void *memory, size_t bytes, int64_t needed) {
    if (!memory || ((uintptr_t)memory % TCC_ALIGNMENT == 0 && bytes >= (size_t)needed)) return TCC_OK;
    return tcc_fail(TCC_ERROR_ARGUMENT, "the %s must be aligned to %d bytes and have %lld; it has %zu", what,
                    TCC_ALIGNMENT, (long long)needed, bytes);
}

tcc_status tcc_allocate_buffers(tcc_plan *plan) {
    const tcc_signature *signature = plan->program->signature;
    const tcc_options *options = &plan->options;
    TRY(tcc_check_memory("workspace", options->workspace, options->workspace_bytes,
                         tcc_max(signature->workspace_bytes, plan->stage->workspace_bytes)));
    TRY(tcc_check_memory("state", options->state, options->state_bytes, signature->state_bytes));
    TRY(tcc_allocate(plan, BASE_WORKSPACE, plan->stage->workspace_bytes, false));
    TRY(tcc_allocate(plan, BASE_COUNTERS, plan->stage->counter_bytes, true));
    TRY(upload_constants(plan));
    return tcc_allocate_symmetric(plan);
}
