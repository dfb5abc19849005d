#include "runtime/host/stream.h"

static cudaError_t create(cudaEvent_t *event, unsigned flags) {
    *event = twin_zeroed(sizeof **event);
    (*event)->device = twin.self->device;
    (*event)->timed = !(flags & cudaEventDisableTiming);
    twin_count_object(TWIN_EVENT, 1);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    CUDA_CALL;
    return create(event, cudaEventDefault);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned int flags) {
    CUDA_CALL;
    return create(event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    TWIN_LOCKED;
    twin_release_mark(event->mark);
    free(event);
    twin_count_object(TWIN_EVENT, -1);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    CUDA_CALL;
    stream = twin_stream(stream);
    if (event->device != stream->device)
        return CUDA_REFUSE(cudaErrorInvalidResourceHandle, "the event and the stream are on different devices");
    twin_mark *mark = stream->capture ? NULL : twin_enqueue_mark(stream);
    twin_release_mark(event->mark);
    event->mark = mark;
    event->capture_id = 0;
    if (stream->capture) twin_capture_record(stream, event);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
    (void)flags;
    CUDA_CALL;
    stream = twin_stream(stream);
    if (event->capture_id || (event->mark && stream->capture)) return twin_capture_wait(stream, event);
    if (event->mark) twin_enqueue_wait(stream, event->mark);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    CUDA_CALL;
    if (event->capture_id) return CUDA_REFUSE(cudaErrorCapturedEvent, "the event was recorded in a capture");
    return event->mark ? twin_finish_mark(__func__, event->mark) : cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    CUDA_CALL;
    if (!start->timed || !end->timed || !start->mark || !end->mark)
        return CUDA_REFUSE(cudaErrorInvalidResourceHandle, "both events must be timed, and recorded outside a capture");
    if (!start->mark->reached || !end->mark->reached) return cudaErrorNotReady;
    *ms = (float)(end->mark->time_ms - start->mark->time_ms);
    return cudaSuccess;
}
