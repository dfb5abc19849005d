/* What orders a kernel's accesses. Each access carries a stamp: an agent and its tick. Each thread has a view: clocks
 * of the stamps that it knows to be over. An access races with an earlier one whose stamp is not in its view.
 *
 * An asynchronous operation has a stamp of its own, which only the wait for it puts in a view. So it holds its bytes
 * from its issue until then, whenever the twin happens to move them. */
#ifndef TCC_HOST_ORDER_H
#define TCC_HOST_ORDER_H

#include "runtime/host/twin.h"

/* Each kind is numbered by its thread within the launch, but for the last two. */
typedef enum {
    AGENT_THREAD = 1,   /* ticks whenever the thread hands its view on */
    AGENT_COPIES,       /* a thread's cp.async, by groups */
    AGENT_STORE_READS,  /* a thread's stores by the copy engine, one by one: their sources */
    AGENT_STORE_WRITES, /* and their destinations */
    AGENT_PRODUCTS,     /* a warpgroup's, one by one */
    AGENT_LOADS,        /* by the copy engine: those of one barrier, by its phases */
    AGENT_LAUNCH,       /* over only when the whole launch is */
} twin_agent_kind;

typedef struct {
    uint32_t number, tick;
    twin_agent_kind kind;
} twin_stamp;

/* The clocks of a view. Barriers hand on all of them, and flags only the first. */
typedef enum {
    VIEW_KNOWN,
    VIEW_RELEASED, /* as of a device-wide fence, and so given to the word of each atomic */
    /* Seen in another block's arrival, an atomic or a peek. A fence of that scope makes it known. */
    VIEW_SEEN_IN_CLUSTER,
    VIEW_SEEN_IN_DEVICE,
    VIEW_SEEN_IN_SYSTEM,
    /* As of a proxy fence. Accesses through that proxy go by this clock. */
    VIEW_ASYNC_SHARED,
    VIEW_ASYNC_GLOBAL,
    VIEW_ALIAS,
    VIEW_CLOCKS
} twin_view_clock;

typedef struct {
    twin_clock clocks[VIEW_CLOCKS];
} twin_view;

void twin_view_join(twin_view *view, const twin_view *other);
void twin_view_copy(twin_view *view, const twin_view *other);
void twin_view_clear(twin_view *view);

/* A launch, as clocks name it. */
typedef struct {
    int stream, threads;
    uint32_t tick;
} twin_launch_name;

static inline uint64_t twin_agent_of(const twin_launch_name *launch, twin_stamp stamp) {
    return twin_agent(launch->stream, (uint64_t)stamp.kind << 32 | stamp.number);
}

static inline bool twin_knows(const twin_clock *clock, const twin_launch_name *launch, twin_stamp stamp) {
    return twin_clock_read(clock, twin_agent_of(launch, stamp)) >= twin_time(launch->tick, stamp.tick);
}

#endif
