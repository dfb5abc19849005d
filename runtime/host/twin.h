/* The twin's state. One lock guards all of it: every entry point holds that lock, and device work runs under it, on
 * whichever host thread is waiting. */
#ifndef TCC_HOST_TWIN_H
#define TCC_HOST_TWIN_H

#include "runtime/each.h"
#include "runtime/host/clock.h"
#include "runtime/platform.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <tcc_twin.h>

#define TWIN_MESSAGE_BYTES 1024
#define TWIN_PRINTF(at) __attribute__((format(printf, (at), (at) + 1)))

typedef struct twin_thread {
    int depth, device;
    bool takes_turns, rehearses, detached;
    pthread_cond_t turn_came;
    twin_clock clock; /* the device work that it has waited for */

    bool (*ready)(void *); /* set while it waits */
    void *ready_context;
    const char *waits_in;
    int64_t deadline_ms;
    bool timed_out;

    int calls_until_failure;
    const char *failed_call;
    cudaError_t last_error;
    char detail[TWIN_MESSAGE_BYTES];

    const char *step;
    const tcc_region *regions;
    int region_count;
    struct twin_group *group; /* NCCL calls that are not yet on a stream */
} twin_thread;

typedef struct {
    tcc_twin_counters counters;
    int64_t allocated_bytes;
    int64_t enqueued, finished; /* operations, over all its streams */
    int fillers;                /* queued kernels that may fill its SMs */
    bool one_queue;             /* its streams share one hardware queue */
    bool *maps_peer;
    cudaStream_t default_stream;
    twin_clock retired; /* the work of its destroyed streams */
} twin_device;

typedef struct {
    tcc_twin_config config;
    twin_device *devices;
    uint64_t random, flag_writes;
    twin_thread *self; /* on whose behalf the lock is held */
    bool failed, spans_processes;
    bool fillers_first; /* a kernel that may fill the SMs starts before other work for them, if it can */
    bool ignores_races; /* between streams: clocks do not cross processes, and a wait that is given up orders nothing */
    char error[TWIN_MESSAGE_BYTES];
} twin_state;

extern twin_state twin;

typedef enum { TWIN_ALLOCATION, TWIN_STREAM, TWIN_EVENT, TWIN_GRAPH, TWIN_COMM, TWIN_CUBLAS, TWIN_KINDS } twin_kind;

void twin_count_object(twin_kind kind, int change);

/* The twin's own bookkeeping has no way to go on without memory. */
_Noreturn void twin_out_of_memory(void);
void *twin_zeroed(size_t bytes);
void *twin_resize(void *memory, size_t bytes);

#define TWIN_LIST(T)                                                                                                   \
    struct {                                                                                                           \
        T *items;                                                                                                      \
        int count, capacity;                                                                                           \
    }
/* A pointer to a new, uninitialised last item. */
#define TWIN_PUSH(list)                                                                                                \
    ((list).count == (list).capacity                                                                                   \
         ? (void)((list).items = twin_resize((list).items, sizeof(__typeof__(*(list).items)) *                         \
                                                               (size_t)((list).capacity = 2 * (list).capacity + 4)))   \
         : (void)0,                                                                                                    \
     &(list).items[(list).count++])
#define TWIN_CLEAR(list) (free((list).items), (list).items = NULL, (list).count = (list).capacity = 0)

uint32_t twin_random(uint32_t below);
static inline int64_t twin_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t twin_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline bool twin_has_bit(uint64_t bits, int device) { return device < 64 && bits >> device & 1; }

/* Records the first fault, which stops all device work. Returns false. */
bool twin_fault(const char *format, ...) TWIN_PRINTF(1);
/* Keeps the reason why a call is refused, and returns `status`. */
int twin_refuse(int status, const char *format, ...) TWIN_PRINTF(2);
void twin_append(char *message, const char *format, ...) TWIN_PRINTF(2);
#define CUDA_REFUSE(status, ...) (twin.self->last_error = (cudaError_t)twin_refuse(status, __VA_ARGS__))

/* Holds the lock until the end of the scope. It nests. */
int twin_lock(void);
void twin_unlock(const int *unused);
#define TWIN_LOCKED __attribute__((cleanup(twin_unlock), unused)) int twin_locked = twin_lock()

/* Opens a call that fails after a fault, or on request. */
bool twin_call_fails(const char *name);
#define TWIN_CALL(failure)                                                                                             \
    TWIN_LOCKED;                                                                                                       \
    if (twin_call_fails(__func__)) return failure
#define CUDA_CALL TWIN_CALL(twin.self->last_error = twin.failed ? cudaErrorLaunchFailure : cudaErrorUnknown)

void twin_start(const tcc_twin_config *config);

/* Runs devices and other ranks until `ready`. False after a fault or, unless it is 0, after `timeout_ms`. */
bool twin_await(const char *where, bool (*ready)(void *), void *context, int timeout_ms);
/* Lets the devices and other ranks move a little. */
void twin_yield(void);
/* For a query that says "not yet": something moves, so that polling ends. */
void twin_poll_pause(void);

#endif
