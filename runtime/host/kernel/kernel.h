/* A kernel as it runs. launch.c admits blocks and block.c runs their threads; access.c checks each access, with
 * shadow.c for races in global memory; traffic.c counts. */
#ifndef TCC_HOST_KERNEL_H
#define TCC_HOST_KERNEL_H

#include "runtime/host/kernel/fiber.h"
#include "runtime/host/memory.h"

#include <tcc_twin_device.h>

enum { TWIN_WARP = 32, TWIN_WARPGROUP = 128, TWIN_MAX_THREADS = 1024, TWIN_NAMED_BARRIERS = 16 };
enum { TWIN_CHUNK = 16, TWIN_SECTOR = 32, TWIN_PAGE = 4096, TWIN_OBSERVATIONS = 8 };

typedef struct twin_warp twin_warp;

/* Runs once, on the last lane to come, when all of a warp have. The lanes then go on, unless it parks them. */
typedef void twin_warp_op(twin_warp *warp);

typedef struct {
    void *to;
    const void *from;
    int bytes, group;
} twin_async_copy;

/* One thread of a block. */
typedef struct {
    twin_fiber *fiber;
    int index, line;
    twin_warp_op *warp_op;
    void *brought;
    const uint32_t *flag, *alarm;
    uint32_t awaited;
    int vain_peeks;
    uint64_t flag_writes; /* the twin's count of them, when it fell asleep in a peek */
    uint32_t product_fences, product_groups;
    uint16_t warp_syncs;
    uint16_t fences, fences_at_barrier;
    uint32_t fence_epoch, fence_order; /* the block's epoch and the launch's count of atomics, at its last fence */
    twin_clock acquired;               /* through flags, since the last barrier */
    int copy_groups;
    TWIN_LIST(twin_async_copy) copies;
} twin_lane;

/* A bit a lane. One that is in no set but `all` sleeps, until what it waits for wakes it. */
struct twin_warp {
    twin_lane *lanes;
    int index;
    uint32_t all, ready, met, polling, exited;
};

/* Barrier 0 is the whole block's. */
typedef struct {
    int arrived, expected, line;
    uint32_t come, waiting; /* a bit a warp */
} twin_named_barrier;

typedef struct {
    uint32_t at, phase;
    int arrivals, missing, bytes, copies; /* `bytes` are those expected, less those that came */
    TWIN_LIST(int) waiters;
} twin_mbarrier;

/* A load by the copy engine that its barrier has not counted yet. */
typedef struct {
    int barrier, bytes;
} twin_landing;

/* An atomic that may have told its block of other blocks' fenced writes. */
typedef struct {
    uintptr_t word;
    uint32_t order, epoch, fenced_epoch;
    int lane;
} twin_observation;

typedef struct {
    uint32_t epoch;
    uint16_t lane, warp_syncs;
} twin_shared_use;

typedef struct {
    int64_t index;
    int running; /* threads that have not exited */
    /* Counts barriers, from 1. It goes on from one block to the next that takes this one's place, and so makes the
     * uses of shared memory by the last block old. */
    uint32_t epoch;
    twin_lane *lanes;
    twin_warp warps[TWIN_MAX_THREADS / TWIN_WARP];
    twin_named_barrier named[TWIN_NAMED_BARRIERS];
    TWIN_LIST(twin_mbarrier) mbarriers;
    TWIN_LIST(twin_landing) landings;
    struct twin_warpgroups *warpgroups;
    char *shared;
    twin_shared_use *shared_writes, *shared_reads; /* by byte */
    twin_clock acquired;
    bool has_fenced;
    uint32_t phases[2]; /* the last ones used, by the parity of a lane's fences */
    int observation_count;
    twin_observation observations[TWIN_OBSERVATIONS];
} twin_block;

/* Memory that the launch may touch. */
typedef struct {
    uintptr_t begin, bytes;
    bool writable;
    twin_allocation *allocation;
    bool knows_unordered;
    TWIN_LIST(twin_use) unordered; /* other streams' uses that the launch's stream has not waited for */
} twin_window;

/* What cudaLaunchKernelExC enqueues. The parameters lie as a struct's members would. */
typedef struct {
    const tcc_twin_kernel *kernel;
    int64_t blocks;
    int threads, shared_bytes, parameter_bytes;
    int bound; /* on the threads */
    bool for_hopper;
    unsigned short offsets[TCC_TWIN_MAX_PARAMETERS];
    char parameters[];
} twin_launch_work;

/* Which of a block's warps runs next. A fixed order starves either a kernel's producers or its consumers. */
typedef enum { WARPS_AT_RANDOM, FIRST_WARP_FIRST, LAST_WARP_FIRST, WARP_ORDERS } twin_warp_order;

typedef struct twin_launch {
    struct twin_launch *next_running;
    twin_op *op;
    const twin_launch_work *work;
    char *parameter_block;
    void *parameters[TCC_TWIN_MAX_PARAMETERS];
    int64_t blocks, admitted, order_step, order_start;
    int threads, warps, shared_bytes, most_resident;
    twin_warp_order warp_order;
    bool signals, lanes_descend;
    TWIN_LIST(twin_block *) resident;
    twin_block *spare;
    twin_clock acquired;
    TWIN_LIST(twin_window) windows;
    struct twin_shadow *shadow;
    struct twin_traffic *traffic;
} twin_launch;

typedef struct {
    twin_launch *launch;
    twin_block *block;
    twin_lane *lane;
} twin_running;

extern twin_running twin_at;

/* block.c */
twin_block *twin_start_block(twin_launch *launch, int64_t index);
twin_progress twin_run_block(twin_launch *launch, twin_block *block);
void twin_free_block(const twin_launch *launch, twin_block *block);
/* Returns when all 32 lanes have called it from one line, and `op` has run. */
void twin_join_warp(twin_warp_op *op, void *brought, int line);
void twin_wake(twin_block *block, int thread);
void twin_need_arch(int arch, const char *what);
bool twin_fault_in_block(const char *what, const char *format, ...) TWIN_PRINTF(2);
/* Reports a fault of the running thread, and ends it. */
_Noreturn void twin_kernel_fault(const char *what, const char *format, ...) TWIN_PRINTF(2);

/* barrier.c, mbarrier.c, warpgroup.c: each adds to `message` what the block's threads wait for. */
void twin_describe_named_barriers(const twin_block *block, char *message);
void twin_describe_mbarriers(const twin_block *block, char *message);
void twin_describe_warpgroups(const twin_block *block, char *message);
/* barrier.c: the only instruction that a last, partial warp may meet in. */
twin_warp_op twin_meet_block;

/* mbarrier.c */
void twin_count_on_barrier(uint32_t barrier, int bytes);
void twin_land_a_copy(twin_block *block);
void twin_clear_mbarriers(twin_block *block);

/* warpgroup.c */
void twin_free_warpgroups(twin_block *block);

/* signal.c: wakes the lanes whose flags have come. */
bool twin_poll_flags(twin_warp *warp);

/* launch.c */
extern const twin_op_kind twin_launch_kind;

/* access.c: so many bytes of the block's shared memory, by their address. */
char *twin_shared_at(uint32_t at, int bytes, int alignment);
void twin_touch_bulk(uintptr_t address, int bytes, bool written);

/* access.c. The second is not counted as a request. */
void twin_touch_global(uintptr_t address, int bytes, int alignment, tcc_twin_access access);
void twin_check_shared(uintptr_t address, int bytes, bool written);

/* shadow.c */
struct twin_shadow *twin_new_shadow(void);
void twin_free_shadow(struct twin_shadow *shadow);
/* Returns the number of the access's sector among those of the pages touched. */
uint32_t twin_shadow_access(uintptr_t address, int bytes, tcc_twin_access access);
void twin_shadow_fence(void);
/* Lists the launch's uses with their allocations: all, or those that are ordered before the running thread. */
void twin_publish_uses(twin_launch *launch, bool all);
bool twin_check_shadow(const twin_launch *launch, const twin_use *use);

/* launch.c: an unfinished kernel's unpublished uses are ordered with nothing. */
bool twin_check_running_kernels(const twin_op *op, const twin_use *use);

/* traffic.c */
struct twin_traffic *twin_new_traffic(const twin_launch *launch);
void twin_free_traffic(struct twin_traffic *traffic);
/* `place` is a byte of shared memory if `window` is -1, else a byte of the numbered sectors. */
void twin_log_access(int window, uint64_t place, int bytes, bool written);
/* Adds a run of bytes that the copy engine moves to the running warp's requests. */
void twin_log_bulk(uint64_t place, int bytes, bool written);
/* Makes requests of what the warp's lanes have logged since they last met. */
void twin_count_requests(twin_launch *launch, const twin_block *block, int warp);
int64_t twin_memory_bytes(const twin_launch *launch);

#endif
