/* A kernel as it runs. launch.c admits clusters of blocks, and block.c runs their threads. order.h says what orders two
 * accesses, access.c checks each, and traffic.c counts them. The other files have the instructions. */
#ifndef TCC_HOST_KERNEL_H
#define TCC_HOST_KERNEL_H

#include "runtime/host/kernel/fiber.h"
#include "runtime/host/kernel/shadow.h"

#include <tcc_twin_device.h>

enum { TWIN_WARP = 32, TWIN_WARPGROUP = 128, TWIN_MAX_THREADS = 1024, TWIN_MAX_CLUSTER = 8, TWIN_NAMED_BARRIERS = 16 };
enum { TWIN_SM_REGISTERS = 65536, TWIN_MOST_REGISTERS = 256 };

typedef struct twin_warp twin_warp;

/* Runs once, on the last lane to come, when all of a warp have. The lanes then go on, unless it parks them. */
typedef void twin_warp_op(twin_warp *warp);

/* One thread of a block. */
typedef struct {
    twin_fiber *fiber;
    int index;
    uint32_t number, tick; /* its number is within the launch */
    struct twin_lane_counts {
        uint32_t copy_groups, copy_groups_done, stores, stores_done, product_fences, product_groups, products,
            vain_peeks;
    } counts;
    int line;
    twin_warp_op *warp_op;
    void *brought;
    twin_view view;
    struct twin_flag_wait *flag_wait;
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
    twin_view view;
} twin_named_barrier;

typedef struct {
    int64_t index;
    int running; /* threads that have not exited */
    twin_lane *lanes;
    twin_warp warps[TWIN_MAX_THREADS / TWIN_WARP];
    twin_named_barrier named[TWIN_NAMED_BARRIERS];
    TWIN_LIST(struct twin_mbarrier) mbarriers;
    TWIN_LIST(struct twin_landing) landings; /* loads by the copy engine that their barriers have not counted yet */
    struct twin_warpgroups *warpgroups;
    char *shared;
    twin_cell *shared_cells;
    twin_history shared_history;
    /* Its threads must know of all that the copy engine and other blocks do to its shared memory, by their exits. */
    twin_clock loads, visits, known_at_exit;
} twin_block;

/* Blocks that are resident together: one, unless the launch asks for more. */
typedef struct {
    int arrived, meetings;
    twin_view view;
    twin_block blocks[];
} twin_cluster;

/* Memory that the launch may touch. */
typedef struct {
    uintptr_t begin, bytes;
    bool writable;
    twin_allocation *allocation;
    bool knows_unordered;
    TWIN_LIST(twin_use) unordered; /* other operations' uses that were not over when the launch began */
} twin_window;

/* What cudaLaunchKernelExC enqueues. The parameters lie as a struct's members would. */
typedef struct {
    const tcc_twin_kernel *kernel;
    int64_t blocks;
    int threads, shared_bytes, parameter_bytes, cluster_size;
    int bound; /* on the threads */
    bool for_hopper, cooperative, dependent;
    unsigned short offsets[TCC_TWIN_MAX_PARAMETERS];
    char parameters[];
} twin_launch_work;

/* Which of a block's warps runs next. A fixed order starves either a kernel's producers or its consumers. */
typedef enum { WARPS_AT_RANDOM, FIRST_WARP_FIRST, LAST_WARP_FIRST, WARP_ORDERS } twin_warp_order;

typedef struct twin_launch {
    struct twin_launch *next_running;
    twin_op *op;
    const twin_launch_work *work;
    twin_launch_name name;
    char *parameter_block;
    void *parameters[TCC_TWIN_MAX_PARAMETERS];
    int64_t blocks, clusters, admitted, order_step, order_start, most_resident;
    int threads, warps, shared_bytes;
    twin_warp_order warp_order;
    bool lanes_descend, uses_flags, signals, gave_up, awaits_predecessor;
    TWIN_LIST(twin_cluster *) resident;
    twin_cluster *spare;
    twin_clock before, acquired; /* what was over when it began, and what any of its threads learned from a flag */
    TWIN_LIST(twin_window) windows;
    struct twin_shadow *shadow;
    struct twin_traffic *traffic;
} twin_launch;

typedef struct {
    twin_launch *launch;
    twin_cluster *cluster;
    twin_block *block;
    twin_lane *lane;
} twin_running;

extern twin_running twin_at;

/* launch.c */
extern const twin_op_kind twin_launch_kind;
extern twin_launch *twin_running_launches;
/* The memory that a running kernel may touch, as a use that only its shadow knows more of. */
twin_use twin_use_by_running(const twin_launch *launch, const twin_window *window);

/* function.c: how many of its blocks an SM holds, if registers are no limit. */
int64_t twin_blocks_per_sm(const twin_launch_work *work);

/* block.c */
twin_cluster *twin_start_cluster(twin_launch *launch, int64_t index);
twin_progress twin_run_cluster(twin_launch *launch, twin_cluster *cluster);
void twin_free_cluster(const twin_launch *launch, twin_cluster *cluster);
/* Returns when all 32 lanes have called it from one line, and `op` has run. */
void twin_join_warp(twin_warp_op *op, void *brought, int line);
void twin_need_arch(int arch, const char *what);
void twin_fault_in_block(const char *what, const char *format, ...) TWIN_PRINTF(2);
/* Reports a fault of the running thread, and ends it. */
_Noreturn void twin_kernel_fault(const char *what, const char *format, ...) TWIN_PRINTF(2);

/* order.c */
static inline twin_stamp twin_stamp_of(const twin_lane *lane, twin_agent_kind kind, uint32_t tick) {
    return (twin_stamp){lane->number, tick, kind};
}
void twin_learn(twin_clock *clock, twin_stamp stamp);
/* Adds all that the running thread knows, and its own accesses so far. */
void twin_release(twin_clock *into);
void twin_release_together(twin_view *into, twin_lane *lanes, int count);
/* `all` holds these threads' own views. */
void twin_acquire_together(const twin_view *all, twin_lane *lanes, int count);
void twin_order_atomic(twin_clock *word);
void twin_need_predecessor(const char *what);

/* access.c. An access by the running thread, or on its behalf. */
twin_access twin_access_by(twin_agent_kind kind, uint32_t tick, bool written, twin_view_clock clock);
/* One lane's part of a request. */
void twin_touch_global(uintptr_t address, int bytes, int alignment, twin_access *access);
void *twin_touch_shared(const void *pointer, int bytes, twin_access *access);
/* The copy engine's. */
void twin_touch_bulk(uintptr_t address, int bytes, twin_access *access);
/* A block's shared memory by its address. This is counted as no request, and without `access` checks only bounds. */
char *twin_shared_at(twin_block *block, uint32_t at, int bytes, int alignment, twin_access *access);

/* pointers.c. While it is watched, a kernel's pointers fault unless they pass through twin_plain. */
#define TWIN_POINTER_TAG ((uintptr_t)1 << 54)
static inline void *twin_plain(const void *pointer) {
    return (char *)pointer - ((uintptr_t)pointer & TWIN_POINTER_TAG);
}
void twin_guard_pointers(twin_launch *launch);
void twin_stop_guarding_pointers(void);

/* barrier.c, mbarrier.c, warpgroup.c: each adds to `message` what the block's threads wait for. */
void twin_describe_named_barriers(const twin_block *block, char *message);
void twin_describe_mbarriers(const twin_block *block, char *message);
void twin_describe_warpgroups(const twin_block *block, char *message);

/* barrier.c: the only instruction that a last, partial warp may meet in. */
twin_warp_op twin_meet_block;

/* cluster.c: the block of that rank, whose shared memory the running thread is about to use. */
twin_block *twin_visit_block(int rank);

/* mbarrier.c. The first gives the stamp of a load that counts on the barrier. */
twin_stamp twin_count_on_barrier(uint32_t barrier, int bytes);
void twin_land_a_copy(twin_block *block);
void twin_clear_mbarriers(twin_block *block);

/* warpgroup.c */
void twin_free_warpgroups(twin_block *block);

/* signal.c: wakes the lanes whose flags have come. */
bool twin_poll_flags(twin_warp *warp);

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
