/* Streams are queues of operations, which run only when a host thread lets them. */
#ifndef TCC_HOST_STREAM_H
#define TCC_HOST_STREAM_H

#include "runtime/host/twin.h"

typedef struct twin_op twin_op;
typedef struct twin_capture twin_capture;
typedef enum { TWIN_STUCK, TWIN_MOVED, TWIN_DONE } twin_progress;

typedef enum { TWIN_ALL_SMS, TWIN_RESERVED_SMS, TWIN_OTHER_SMS } twin_partition;

typedef struct {
    const char *name;
    twin_progress (*advance)(twin_op *op);
    void (*release)(twin_op *op); /* frees `state`, whether or not the operation finished */
} twin_op_kind;

/* One block of memory, with its work and its regions, so that a graph can copy it. */
struct twin_op {
    twin_op *next;
    const twin_op_kind *kind;
    cudaStream_t stream;
    int64_t sequence; /* on its device */
    bool started;
    /* While a kernel that may fill its partition waits, nothing that needs one of those SMs can start. */
    bool needs_an_sm, fills_the_sms;
    twin_partition partition;
    twin_clock host; /* what the thread that enqueued it had waited for */
    void *state;
    const char *step;
    int region_count;
    size_t work_bytes;
    _Alignas(16) char work[];
};

struct CUstream_st {
    int id, device; /* `id` is its place in clocks */
    int priority;
    bool waits_for_default, destroyed;
    twin_op *first, *last;
    uint32_t tick; /* of the last operation that began */
    twin_clock clock;
    twin_clock before_work, before_earlier_work; /* as its last two operations began, not counting events and waits */
    twin_partition partition;
    int sms;     /* of its partition, or 0 */
    int fillers; /* queued kernels that may fill them */
    twin_capture *capture;
    int lane; /* in the capture */
};

/* A place in a stream, which others wait for. */
typedef struct {
    int references;
    bool reached;
    twin_clock clock;
    double time_ms;
} twin_mark;

struct CUevent_st {
    int device;
    bool timed;
    twin_mark *mark;
    int64_t capture_id; /* if it was last recorded in a capture */
    int capture_node;
};

/* Belongs to the step that this thread has begun. Fill in its `work` before enqueuing it. */
twin_op *twin_new_op(const twin_op_kind *kind, size_t work_bytes);
twin_op *twin_copy_op(const twin_op *op);
void twin_free_op(twin_op *op);
static inline const tcc_region *twin_regions(const twin_op *op) { return (const void *)(op->work + op->work_bytes); }
static inline const char *twin_op_name(const twin_op *op) { return op->step ? op->step : op->kind->name; }
static inline tcc_twin_counters *twin_counters(const twin_op *op) { return &twin.devices[op->stream->device].counters; }

/* NULL is the current device's default stream. */
cudaStream_t twin_stream(cudaStream_t stream);
cudaStream_t twin_new_stream(int device);
void twin_enqueue(cudaStream_t stream, twin_op *op);

/* The caller owns a reference to the new mark. */
twin_mark *twin_enqueue_mark(cudaStream_t stream);
void twin_enqueue_wait(cudaStream_t stream, twin_mark *mark);
/* Only delays the stream, as the hardware may choose to: it orders no access. */
void twin_enqueue_delay(cudaStream_t stream, twin_mark *mark);
void twin_release_mark(twin_mark *mark);

/* These also order this thread after the work that they waited for. */
cudaError_t twin_finish_mark(const char *where, twin_mark *mark);
cudaError_t twin_finish_stream(const char *where, cudaStream_t stream);
cudaError_t twin_finish_device(const char *where, int device);
/* Changing a device's memory or loading its kernels may wait for every device that maps it. That orders nothing. */
void twin_stall_for_peers(const char *where, int device);

typedef bool twin_op_test(const twin_op *op, const void *context);
bool twin_any_queued_op(twin_op_test *test, const void *context);
bool twin_any_captured_op(twin_op_test *test, const void *context);
/* 0 if the stream is not being captured. */
int64_t twin_capture_id(cudaStream_t stream);

bool twin_advance_a_stream(bool held_back_too);
void twin_describe_streams(char *message);
void twin_reset_streams(void);

void twin_capture_op(cudaStream_t stream, twin_op *op);
void twin_capture_record(cudaStream_t stream, cudaEvent_t event);
cudaError_t twin_capture_wait(cudaStream_t stream, cudaEvent_t event);
/* Refuses a call that would break a capture: any of `stream`, or with NULL, any that binds this thread. */
cudaError_t twin_refuse_in_capture(const char *call, cudaStream_t stream);
#define CUDA_OUTSIDE_CAPTURE(stream)                                                                                   \
    if (twin_refuse_in_capture(__func__, stream)) return cudaErrorStreamCaptureUnsupported

#endif
