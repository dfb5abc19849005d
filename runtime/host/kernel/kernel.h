/* A kernel as it runs. launch.c admits blocks and block.c runs their threads; access.c checks each access, with
 * shadow.c for races in global memory; traffic.c counts. */
#ifndef TCC_HOST_KERNEL_H
#define TCC_HOST_KERNEL_H

#include "runtime/host/kernel/fiber.h"
#include "runtime/host/memory.h"

#include <tcc_twin_device.h>

enum { TWIN_WARP = 32, TWIN_PAGE = 4096, TWIN_SECTOR = 32, TWIN_OBSERVATIONS = 8 };

typedef enum { LANE_READY, LANE_AT_BARRIER, LANE_IN_WARP_OP, LANE_AWAITS_FLAG, LANE_EXITED } twin_lane_state;

/* Runs once, with what each lane brought, when all of a warp have come. */
typedef void twin_warp_op(void *const *lanes);

typedef struct {
    void *to;
    const void *from;
    int bytes, group;
} twin_async_copy;

/* One thread of a block. */
typedef struct {
    twin_fiber *fiber;
    twin_lane_state state;
    int index, barrier_line;
    twin_warp_op *warp_op;
    void *brought;
    const uint32_t *flag, *alarm;
    uint32_t awaited;
    uint16_t warp_syncs;
    uint16_t fences, fences_at_barrier;
    uint32_t fence_epoch, fence_order; /* the block's epoch and the launch's count of atomics, at its last fence */
    twin_clock acquired;               /* through flags, since the last barrier */
    int copy_groups;
    TWIN_LIST(twin_async_copy) copies;
} twin_lane;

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

typedef struct twin_launch {
    struct twin_launch *next_running;
    twin_op *op;
    const tcc_twin_kernel *kernel;
    void *parameters[TCC_TWIN_MAX_PARAMETERS];
    int64_t blocks, admitted, order_step, order_start;
    int threads, shared_bytes, most_resident;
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
void twin_join_warp(twin_warp_op *op, void *brought);
/* Reports a fault of the running thread, and ends it. */
_Noreturn void twin_kernel_fault(const char *what, const char *format, ...) TWIN_PRINTF(2);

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
/* Makes requests of what the warp's lanes have logged since they last met. */
void twin_count_requests(twin_launch *launch, const twin_block *block, int warp);
int64_t twin_memory_bytes(const twin_launch *launch);

#endif
