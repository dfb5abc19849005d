#include "runtime/host/stream.h"

/* By id. A free id keeps its last tick, which its next stream goes on from. */
typedef struct {
    cudaStream_t stream;
    uint32_t last_tick;
} stream_slot;

static TWIN_LIST(stream_slot) slots;
enum { FEW_STREAMS = 128 };

static size_t op_bytes(size_t work_bytes, int region_count) {
    return sizeof(twin_op) + work_bytes + sizeof(tcc_region) * (size_t)region_count;
}

twin_op *twin_new_op(const twin_op_kind *kind, size_t work_bytes) {
    const twin_thread *self = twin.self;
    work_bytes = (work_bytes + 15) / 16 * 16;
    twin_op *op = twin_zeroed(op_bytes(work_bytes, self->region_count));
    op->kind = kind, op->step = self->step, op->region_count = self->region_count, op->work_bytes = work_bytes;
    if (op->region_count) memcpy(op->work + work_bytes, self->regions, sizeof(tcc_region) * (size_t)op->region_count);
    return op;
}

twin_op *twin_copy_op(const twin_op *op) {
    size_t bytes = op_bytes(op->work_bytes, op->region_count);
    return memcpy(twin_resize(NULL, bytes), op, bytes);
}

void twin_free_op(twin_op *op) {
    if (op->state) op->kind->release(op);
    twin_clock_clear(&op->host);
    free(op);
}

cudaStream_t twin_new_stream(int device) {
    int id = 0;
    while (id < slots.count && slots.items[id].stream) id++;
    if (id == slots.count) *TWIN_PUSH(slots) = (stream_slot){0};
    cudaStream_t stream = slots.items[id].stream = twin_zeroed(sizeof *stream);
    stream->id = id, stream->device = device;
    stream->tick = slots.items[id].last_tick;
    twin_clock_set(&stream->clock, id, stream->tick);
    twin_count_object(TWIN_STREAM, 1);
    return stream;
}

cudaStream_t twin_stream(cudaStream_t stream) {
    if (stream) return stream;
    twin_device *device = &twin.devices[twin.self->device];
    if (!device->default_stream) {
        device->default_stream = twin_new_stream(twin.self->device);
        twin_count_object(TWIN_STREAM, -1);
    }
    return device->default_stream;
}

static void pop(cudaStream_t stream) {
    twin_op *op = stream->first;
    stream->first = op->next;
    twin.devices[stream->device].finished++;
    twin.devices[stream->device].fillers -= op->fills_the_sms, stream->fillers -= op->fills_the_sms;
    twin_free_op(op);
}

static void free_if_over(cudaStream_t stream) {
    if (!stream->destroyed || stream->first) return;
    slots.items[stream->id] = (stream_slot){NULL, stream->tick};
    twin_clock_join(&twin.devices[stream->device].retired, &stream->clock);
    twin_clock_clear(&stream->clock);
    twin_clock_clear(&stream->before_work);
    twin_clock_clear(&stream->before_earlier_work);
    free(stream);
}

static void append(cudaStream_t stream, twin_op *op) {
    op->stream = stream;
    op->sequence = twin.devices[stream->device].enqueued++;
    twin.devices[stream->device].fillers += op->fills_the_sms, stream->fillers += op->fills_the_sms;
    twin_clock_join(&op->host, &twin.self->clock);
    *(stream->first ? &stream->last->next : &stream->first) = op;
    stream->last = op;
}

void twin_release_mark(twin_mark *mark) {
    if (!mark || --mark->references) return;
    twin_clock_clear(&mark->clock);
    free(mark);
}

static void release_mark(twin_op *op) { twin_release_mark(op->state); }

static twin_progress reach_mark(twin_op *op) {
    twin_mark *mark = op->state;
    twin_clock_join(&mark->clock, &op->stream->clock);
    mark->reached = true;
    if (twin.config.clock_ms) mark->time_ms = twin.config.clock_ms(op->stream->device);
    return TWIN_DONE;
}

static twin_progress wait_for_mark(twin_op *op) {
    twin_mark *mark = op->state;
    if (!mark->reached) return TWIN_STUCK;
    twin_clock_join(&op->stream->clock, &mark->clock);
    return TWIN_DONE;
}

static twin_progress delay(twin_op *op) { return ((twin_mark *)op->state)->reached ? TWIN_DONE : TWIN_STUCK; }

static const twin_op_kind delay_kind = {"another branch of its graph", delay, release_mark};
static const twin_op_kind mark_kind = {"an event", reach_mark, release_mark};
static const twin_op_kind wait_kind = {"a wait for an event", wait_for_mark, release_mark};

static twin_op *mark_op(const twin_op_kind *kind, twin_mark *mark) {
    twin_op *op = twin_new_op(kind, 0);
    op->state = mark;
    mark->references++;
    return op;
}

static void order_after(cudaStream_t stream, cudaStream_t earlier) {
    twin_mark *mark = twin_zeroed(sizeof *mark);
    append(earlier, mark_op(&mark_kind, mark));
    append(stream, mark_op(&wait_kind, mark));
}

/* The default stream and the streams made without cudaStreamNonBlocking take turns. */
static void order_with_default_stream(cudaStream_t stream) {
    cudaStream_t legacy = twin.devices[stream->device].default_stream;
    if (legacy && stream->waits_for_default) order_after(stream, legacy);
    for (int id = 0; stream == legacy && id < slots.count; id++) {
        cudaStream_t other = slots.items[id].stream;
        if (other && other->device == stream->device && other->waits_for_default) order_after(stream, other);
    }
}

void twin_enqueue(cudaStream_t stream, twin_op *op) {
    if (stream->partition) op->partition = stream->partition;
    if (stream->capture) {
        twin_capture_op(stream, op);
        return;
    }
    order_with_default_stream(stream);
    append(stream, op);
    twin_yield();
}

twin_mark *twin_enqueue_mark(cudaStream_t stream) {
    twin_mark *mark = twin_zeroed(sizeof *mark);
    mark->references = 1;
    twin_enqueue(stream, mark_op(&mark_kind, mark));
    return mark;
}

void twin_enqueue_wait(cudaStream_t stream, twin_mark *mark) { twin_enqueue(stream, mark_op(&wait_kind, mark)); }

void twin_enqueue_delay(cudaStream_t stream, twin_mark *mark) { twin_enqueue(stream, mark_op(&delay_kind, mark)); }

/* The running kernel that keeps the operation from starting, or NULL. */
static const twin_op *starver_of(const twin_op *op) {
    if (op->started || !op->needs_an_sm || !twin.devices[op->stream->device].fillers) return NULL;
    for (int id = 0; id < slots.count; id++) {
        const twin_op *other = slots.items[id].stream ? slots.items[id].stream->first : NULL;
        if (other && other->started && other->fills_the_sms && other->stream->device == op->stream->device &&
            (other->partition == TWIN_ALL_SMS || other->partition == op->partition))
            return other;
    }
    return NULL;
}

static bool gives_way(const twin_op *op) {
    return !op->started && op->needs_an_sm && !op->stream->fillers && twin.devices[op->stream->device].fillers;
}

static void begin(twin_op *op) {
    cudaStream_t stream = op->stream;
    twin_clock_join(&stream->clock, &op->host);
    if (op->kind != &mark_kind && op->kind != &wait_kind && op->kind != &delay_kind) {
        twin_clock_copy(&stream->before_earlier_work, &stream->before_work);
        twin_clock_copy(&stream->before_work, &stream->clock);
    }
    twin_clock_set(&stream->clock, stream->id, ++stream->tick);
    op->started = true;
}

static bool advance(cudaStream_t stream, bool fillers_first) {
    twin_op *op = stream->first;
    const twin_device *device = &twin.devices[stream->device];
    if (!op || twin.failed || (device->one_queue && op->sequence != device->finished)) return false;
    if ((fillers_first && gives_way(op)) || starver_of(op)) return false;
    if (!op->started) begin(op);
    twin_progress progress = op->kind->advance(op);
    if (progress == TWIN_DONE) pop(stream);
    return progress != TWIN_STUCK;
}

/* Among very many streams most are stuck, and a search from a random one would poll them all for each move. So it
 * usually goes on from where the last one ended. */
static bool advance_any(bool held_back_too, bool fillers_first) {
    static int last_moved;
    bool goes_on = slots.count > FEW_STREAMS && twin_random((uint32_t)slots.count);
    for (int i = 0, first = goes_on ? last_moved : (int)twin_random((uint32_t)slots.count); i < slots.count; i++) {
        cudaStream_t stream = slots.items[(first + i) % slots.count].stream;
        if (!stream || (!held_back_too && twin_has_bit(twin.config.held_back, stream->device))) continue;
        if (!advance(stream, fillers_first)) continue;
        while (twin_random(4) && advance(stream, fillers_first)) continue;
        last_moved = stream->id;
        free_if_over(stream);
        return true;
    }
    return false;
}

bool twin_advance_a_stream(bool held_back_too) {
    bool any_fillers = false;
    for (int i = 0; twin.fillers_first && i < twin.config.devices; i++) any_fillers |= twin.devices[i].fillers > 0;
    return (any_fillers && advance_any(held_back_too, true)) || advance_any(held_back_too, false);
}

void twin_describe_streams(char *message) {
    for (int id = 0; id < slots.count; id++) {
        const twin_op *op = slots.items[id].stream ? slots.items[id].stream->first : NULL;
        const twin_op *starver = op ? starver_of(op) : NULL;
        if (starver)
            twin_append(message, "; on device %d %s needs an SM, and '%s' may fill them all", op->stream->device,
                        op->kind->name, twin_op_name(starver));
        if (!op || !op->started || op->kind == &wait_kind || op->kind == &delay_kind) continue;
        twin_append(message, "; device %d waits in %s", op->stream->device, op->kind->name);
        if (op->step) twin_append(message, " of '%s'", op->step);
    }
}

void twin_reset_streams(void) {
    for (int id = 0; id < slots.count; id++) {
        cudaStream_t stream = slots.items[id].stream;
        if (!stream) continue;
        while (stream->first) pop(stream);
        if (stream == twin.devices[stream->device].default_stream) stream->destroyed = true;
        free_if_over(stream);
    }
}

static bool is_reached(void *mark) { return ((twin_mark *)mark)->reached; }

/* Takes over a reference. */
static cudaError_t finish_held_mark(const char *where, twin_mark *mark) {
    bool reached = twin_await(where, is_reached, mark, 0);
    twin_clock_join(&twin.self->clock, &mark->clock);
    twin_release_mark(mark);
    return reached ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t twin_finish_mark(const char *where, twin_mark *mark) {
    mark->references++;
    return finish_held_mark(where, mark);
}

cudaError_t twin_finish_stream(const char *where, cudaStream_t stream) {
    return finish_held_mark(where, twin_enqueue_mark(stream));
}

static bool is_idle(void *device) { return ((twin_device *)device)->finished == ((twin_device *)device)->enqueued; }

cudaError_t twin_finish_device(const char *where, int device) {
    if (!twin_await(where, is_idle, &twin.devices[device], 0)) return cudaErrorLaunchFailure;
    twin_clock_join(&twin.self->clock, &twin.devices[device].retired);
    for (int id = 0; id < slots.count; id++) {
        cudaStream_t stream = slots.items[id].stream;
        if (stream && stream->device == device) twin_clock_join(&twin.self->clock, &stream->clock);
    }
    return cudaSuccess;
}

void twin_stall_for_peers(const char *where, int device) {
    TCC_FOR_EACH (peer, twin.devices, twin.config.devices)
        if (peer->maps_peer[device] && !is_idle(peer)) twin_await(where, is_idle, peer, 0);
}

bool twin_any_queued_op(twin_op_test *test, const void *context) {
    for (int id = 0; id < slots.count; id++)
        for (const twin_op *op = slots.items[id].stream ? slots.items[id].stream->first : NULL; op; op = op->next)
            if (test(op, context)) return true;
    return false;
}

static cudaError_t create(cudaStream_t *stream, unsigned flags) {
    *stream = twin_new_stream(twin.self->device);
    (*stream)->waits_for_default = !(flags & cudaStreamNonBlocking);
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    CUDA_CALL;
    return create(stream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned int flags) {
    CUDA_CALL;
    return create(stream, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned int flags, int priority) {
    CUDA_CALL;
    create(stream, flags);
    (*stream)->priority = priority;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    TWIN_LOCKED;
    if (!stream) return CUDA_REFUSE(cudaErrorInvalidResourceHandle, "the default stream cannot be destroyed");
    stream->destroyed = true;
    stream->waits_for_default = false;
    twin_count_object(TWIN_STREAM, -1);
    free_if_over(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    CUDA_CALL;
    CUDA_OUTSIDE_CAPTURE(twin_stream(stream));
    return twin_finish_stream(__func__, twin_stream(stream));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    CUDA_CALL;
    stream = twin_stream(stream);
    CUDA_OUTSIDE_CAPTURE(stream);
    if (stream->first) twin_poll_pause();
    if (stream->first) return cudaErrorNotReady;
    twin_clock_join(&twin.self->clock, &stream->clock);
    return cudaSuccess;
}
