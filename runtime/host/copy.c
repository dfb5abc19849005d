/* cudaMemcpy and cudaMemset. */
#include "runtime/host/memory.h"

typedef struct {
    void *to;
    const void *from; /* NULL to fill with `value` */
    int64_t bytes;
    int value;
    bool to_device, from_device;
    bool staged; /* pageable memory is read at the call, into `data` */
    char data[];
} copy_work;

static void count(const twin_op *op, const copy_work *copy) {
    if (!copy->to_device || (copy->from && !copy->from_device)) return;
    const twin_allocation *to = twin_find_allocation((uintptr_t)copy->to);
    const twin_allocation *from = twin_find_allocation((uintptr_t)copy->from);
    if (copy->bytes == sizeof(uint32_t) && copy->from && op->step && !op->region_count) {
        twin_counters(op)->signal_launches++;
    } else if (to && from && (to->device != from->device || to->imported)) {
        (from->imported ? twin_counters(op) : &twin.devices[from->device].counters)->bytes_sent += copy->bytes;
    } else {
        twin_counters(op)->kernel_launches++;
        twin_counters(op)->kernel_bytes += copy->from ? 2 * copy->bytes : copy->bytes;
    }
}

static twin_progress run_copy(twin_op *op) {
    const copy_work *copy = (const void *)op->work;
    if (copy->from_device && !twin_use_range(op, twin_bytes(copy->from, copy->bytes), false)) return TWIN_DONE;
    if (copy->to_device && !twin_use_range(op, twin_bytes(copy->to, copy->bytes), true)) return TWIN_DONE;
    count(op, copy);
    if (!twin_is_backed(copy->to, copy->bytes) || !twin_is_backed(copy->from, copy->bytes)) return TWIN_DONE;
    if (!copy->from) {
        memset(copy->to, copy->value, (size_t)copy->bytes);
    } else if (copy->bytes == sizeof(uint32_t) && copy->from_device && copy->to_device &&
               ((uintptr_t)copy->to | (uintptr_t)copy->from) % sizeof(uint32_t) == 0) {
        twin_set_flag(copy->to, *(const uint32_t *)copy->from, false, &op->stream->clock);
    } else {
        memcpy(copy->to, copy->staged ? copy->data : copy->from, (size_t)copy->bytes);
    }
    return TWIN_DONE;
}

static const twin_op_kind copy_kind = {"a copy", run_copy, NULL}, fill_kind = {"a memset", run_copy, NULL};

static bool is_on_device(const void *pointer) {
    const twin_allocation *allocation = twin_find_allocation((uintptr_t)pointer);
    return allocation && allocation->device != TWIN_HOST;
}

/* Such a copy starved on an H100. Those between devices, and memsets, are reported to take no SM. */
static bool is_within_a_device(const copy_work *copy) {
    const twin_allocation *to = twin_find_allocation((uintptr_t)copy->to);
    const twin_allocation *from = twin_find_allocation((uintptr_t)copy->from);
    return copy->to_device && copy->from_device && (!to || !from || to->device == from->device);
}

static cudaError_t enqueue_copy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream,
                                bool wait) {
    if (!bytes) return cudaSuccess;
    copy_work copy = {.to = to, .from = from, .bytes = (int64_t)bytes};
    copy.to_device = kind == cudaMemcpyDefault ? is_on_device(to) : kind != cudaMemcpyDeviceToHost;
    copy.from_device = kind == cudaMemcpyDefault ? is_on_device(from) : kind != cudaMemcpyHostToDevice;
    if (!to || !from || twin_ranges_overlap(twin_bytes(to, copy.bytes), twin_bytes(from, copy.bytes)))
        return CUDA_REFUSE(cudaErrorInvalidValue, "a copy's ends are null or overlap");
    bool to_pageable = !copy.to_device && !twin_find_allocation((uintptr_t)to);
    wait |= to_pageable && !stream->capture;
    copy.staged = !wait && !copy.from_device && !twin_find_allocation((uintptr_t)from);
    twin_op *op = twin_new_op(&copy_kind, sizeof copy + (copy.staged ? bytes : 0));
    memcpy(op->work, &copy, sizeof copy);
    if (copy.staged) memcpy(op->work + offsetof(copy_work, data), from, bytes);
    op->needs_an_sm = is_within_a_device(&copy);
    twin_enqueue(stream, op);
    return wait ? twin_finish_stream("cudaMemcpy", stream) : cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    CUDA_CALL;
    return enqueue_copy(to, from, bytes, kind, twin_stream(stream), false);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    CUDA_CALL;
    CUDA_OUTSIDE_CAPTURE(NULL);
    return enqueue_copy(to, from, bytes, kind, twin_stream(NULL), true);
}

static cudaError_t enqueue_fill(void *to, int value, size_t bytes, cudaStream_t stream) {
    if (!bytes) return cudaSuccess;
    twin_op *op = twin_new_op(&fill_kind, sizeof(copy_work));
    *(copy_work *)(void *)op->work = (copy_work){.to = to, .bytes = (int64_t)bytes, .value = value, .to_device = true};
    twin_enqueue(twin_stream(stream), op);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    CUDA_CALL;
    return enqueue_fill(to, value, bytes, stream);
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
    CUDA_CALL;
    return enqueue_fill(to, value, bytes, NULL);
}
