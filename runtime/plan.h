/* A plan is one rank's steps, lowered at create to a flat list of actions, each one call on one of three streams. Each
 * action lists the bytes that it touches, and from those alone waits.c derives the events between the streams. */
#ifndef TCC_PLAN_H
#define TCC_PLAN_H

#include "runtime/each.h"
#include "runtime/listing/room.h"
#include "runtime/platform.h"
#include "runtime/status.h"

#include <stdlib.h>
#include <string.h>
#include <tcc_tables.h>

#define TCC_ARGUMENT_ALIGNMENT 16

#define TCC_LIST(T)                                                                                                    \
    struct {                                                                                                           \
        T *items;                                                                                                      \
        int count, capacity;                                                                                           \
    }
/* Returns from the caller if there is no memory. */
#define TCC_APPEND(list, ...)                                                                                          \
    do {                                                                                                               \
        if ((list).count == (list).capacity) {                                                                         \
            void *grown = realloc((list).items, sizeof(__typeof__(*(list).items)) * (2 * (size_t)(list).count + 8));   \
            TRY_HOST_MEMORY(grown);                                                                                    \
            (list).items = grown, (list).capacity = 2 * (list).count + 8;                                              \
        }                                                                                                              \
        (list).items[(list).count] = __VA_ARGS__;                                                                      \
        (list).count++;                                                                                                \
    } while (0)

static inline int64_t tcc_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tcc_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t tcc_round_up(int64_t x, int64_t unit) { return (x + unit - 1) / unit * unit; }

static inline uint64_t tcc_hash_text(uint64_t hash, const char *text) {
    while (*text) hash = (hash ^ (unsigned char)*text++) * 0x100000001b3;
    return hash;
}

static inline int tcc_element_bytes(tcc_dtype dtype) {
    static const int bytes[] = {4, 2, 2, 1, 1, 4, 8, 1, 1, 1};
    return bytes[dtype];
}

/* The caller's stream, one for collectives, and one for every other chunk of a collective matmul. */
typedef enum { LANE_MAIN, LANE_COMM, LANE_SIDE, LANES } tcc_lane;

/* What offsets count from. Argument i is BASE_ARGUMENTS + i. */
enum {
    BASE_ADDRESS, /* 0: flags and peers' memory, which signals order and events do not */
    BASE_WORKSPACE,
    BASE_SYMMETRIC,
    BASE_COUNTERS,
    BASE_CONSTANTS,
    BASE_GATHERED, /* the members' buffers, for a kernel that cannot map them */
    BASE_ZEROS,
    BASE_CUBLAS,
    BASE_VOTES,
    BASE_ARGUMENTS,
};

typedef struct {
    const char *name;
    int64_t offset, bytes;
    int base;
    bool written;
    bool unordered; /* other actions stand for it in waits.c */
    bool is_value;  /* of the graph, and so of `dtype` */
    tcc_dtype dtype;
} tcc_span;

/* One NCCL call: not an all-to-all or an exchange, which are sends and receives. `peer` is the root where there is one.
 */
typedef struct {
    tcc_collective_kind kind;
    int team, peer;
    tcc_dtype dtype;
    tcc_reduce_op reduce;
    int64_t count;
    char *from, *to; /* set at each run */
} tcc_message;

enum { MATMUL_OPERANDS = TCC_MATMUL_SCALE_B + 1 };

/* An address within a launch's last parameter, which must follow an argument that moves: a pointer, or a tensor map. */
typedef struct {
    void *at;
    tcc_span span;
    tcc_tensor_shape shape; /* of a map */
    const char *address;    /* that it holds */
} tcc_patch;

typedef enum {
    ACTION_NOTHING,
    ACTION_LAUNCH,
    ACTION_MATMUL,
    ACTION_MESSAGES,
    ACTION_COPY,
    ACTION_CALL
} tcc_action_kind;

typedef struct {
    tcc_action_kind kind;
    tcc_lane lane;
    int step; /* or -1 */
    int first_span, span_count;
    bool hides_spans; /* from the twin: they say what a signal orders, not what it touches */
    int after;        /* an action to wait for whatever the spans say; 0 is the start of the run */
    int waits[LANES]; /* the event to wait for from each other lane, or -1 */
    int event;        /* to record after it, or -1 */
    union {
        struct {
            const void *function;
            int64_t blocks;
            int threads, shared_bytes;
            int pointers; /* its first spans are its first parameters */
            int first_patch, patch_count;
            int cluster;
            bool takes_place, awaits, is_dependent;
            tcc_place place;
            void *last_parameter; /* owned, or NULL */
        } launch;
        struct {
            int gemm;
            int64_t offsets[MATMUL_OPERANDS]; /* of each operand in its span, in bytes */
        } matmul;
        struct {
            int first, count; /* two spans each: from, to */
        } messages;
        const tcc_callee *callee;
    };
} tcc_action;

/* This rank's group of a tcc_group. */
typedef struct {
    const tcc_group *group;
    int size, position;
    int *ranks;
    ncclComm_t comm;
    bool wants_peers, has_peers;
    struct tcc_window *window;
    char *multicast; /* all members' symmetric memory at once, or NULL */
} tcc_team;

typedef struct {
    tcc_status (*open)(tcc_plan *plan, tcc_team *team);
    /* The messages may depend on each other in any order, as in an NCCL group. */
    tcc_status (*exchange)(tcc_plan *plan, const tcc_message *messages, int count, cudaStream_t stream);
    tcc_status (*check)(tcc_plan *plan);
    void (*close)(tcc_plan *plan);
} tcc_transport;

extern const tcc_transport tcc_nccl_transport, tcc_local_transport;

typedef struct {
    char *memory; /* its flags, then its symmetric buffers */
    bool imported;
    struct tcc_held_memory *held;
} tcc_peer_mapping;

typedef struct {
    uint64_t machine, process, serial;
} tcc_home;

struct tcc_plan {
    const tcc_program *program;
    struct tcc_unfolded *unfolded; /* which then holds the program */
    const tcc_stage *stage;
    tcc_options options;
    int rank, ranks, tensor_count;
    int device, arch, sms, most_shared_bytes;
    const char *no_hopper; /* why no rank runs Hopper's kernels, or NULL */
    bool broken;           /* work may be stuck: nothing is to be waited for */

    const tcc_transport *transport;
    ncclComm_t world;
    bool nonblocking;           /* as `world` has shown itself to be */
    bool in_callers_graph;      /* which may outlive the plan */
    tcc_local_world *own_world; /* of a single rank */
    TCC_LIST(tcc_team) teams;   /* the first is of all ranks */
    char *scratch;              /* on the device, for create */
    tcc_home *homes;            /* by rank */
    int threads, meetings;      /* the ranks of this process, and how often they have met */
    struct tcc_meeting_place *meeting_place;

    uintptr_t *bases;
    void *allocations[BASE_ARGUMENTS];
    int64_t workspace_used, state_used; /* of what the caller gave */
    int64_t *constant_offsets;          /* by buffer */
    int64_t flag_bytes, flag_bytes_used, zero_bytes, cublas_bytes;
    struct tcc_held_memory *symmetric;
    void *window_memory;     /* which takes its place */
    tcc_peer_mapping *peers; /* by rank */
    bool peers_in_other_processes;
    uint32_t *alarm; /* mapped host memory; set, it ends every kernel's wait */

    TCC_LIST(tcc_action) actions;
    TCC_LIST(tcc_span) spans;
    TCC_LIST(tcc_message) messages;
    TCC_LIST(tcc_patch) patches;
    TCC_LIST(tcc_step_info) steps;
    tcc_region *regions; /* room for any action's */

    struct tcc_gemms *gemms;
    cudaStream_t streams[LANES]; /* the main one only for graphs, and where SMs are reserved */
    struct tcc_partition *partition;
    int event_count;
    cudaEvent_t *events; /* with one to spare, for tcc_order_streams */
    struct tcc_graphs *graphs;

    tcc_plan *lender;       /* which owns the communicators, or NULL */
    tcc_plan *memory_owner; /* of the symmetric memory, the mappings and the alarm: the lender, or the plan itself */
    int borrowers;
    bool is_destroyed;                  /* but it has borrowers still */
    int64_t symmetric_room, flags_lent; /* what the memory holds after its flags; and how far those are given out */
    void *own_program;                  /* of a bucket */
    bool has_buckets;
    struct tcc_buckets *buckets; /* a plan with these has nothing else but its program */
};

static inline char *tcc_address(const tcc_plan *plan, const tcc_span *span) {
    return (char *)(plan->bases[span->base] + (uintptr_t)span->offset);
}

static inline bool tcc_shares_device(const tcc_plan *plan) { return plan->options.local_world && plan->ranks > 1; }

static inline bool tcc_is_broken(const tcc_plan *plan) {
    return plan->broken || (plan->lender && plan->lender->broken);
}

/* create.c. With room, the symmetric memory has at least so much. A failure so far is put to the vote. */
typedef struct {
    tcc_status status;
    int64_t flag_bytes, symmetric_bytes;
} tcc_beginning;
tcc_status tcc_create_plan(tcc_plan **result, const tcc_program *program, ncclComm_t world, const tcc_options *options,
                           tcc_beginning beginning);
tcc_status tcc_check_options(const tcc_options *options);
tcc_status tcc_check_memory(const char *what, const void *memory, size_t bytes, int64_t needed); /* of the caller's */

/* buckets.c. Around a call on the plan and the arguments that entering leaves; each does nothing without buckets. */
tcc_status tcc_create_buckets(tcc_plan *plan, const tcc_options *options);
tcc_status tcc_enter_bucket(tcc_plan **plan, const void *const **args, cudaStream_t stream);
tcc_status tcc_leave_bucket(tcc_plan *plan, const void *const *args, cudaStream_t stream);
tcc_plan *tcc_current_bucket(const tcc_plan *plan); /* of the last run, or at first the largest */
tcc_status tcc_wait_for_buckets(tcc_plan *plan, cudaStream_t stream, int timeout_ms);
void tcc_destroy_buckets(tcc_plan *plan);

/* listing/unfold.c */
tcc_status tcc_unfold(tcc_plan *plan);
void tcc_free_unfolded(struct tcc_unfolded *unfolded);

/* teams.c */
int64_t tcc_true_extent(const tcc_plan *plan, const tcc_extent *extent);
int tcc_position_along(const tcc_signature *signature, int rank, tcc_axes axes);
tcc_status tcc_add_team(tcc_plan *plan, const tcc_group *group);
tcc_status tcc_add_program_teams(tcc_plan *plan);
tcc_status tcc_open_team(tcc_plan *plan, tcc_team *team); /* or borrow it */
int tcc_team_of(const tcc_plan *plan, const tcc_group *group);

/* agree.c */
/* Collective. If `status` is a failure on any rank, fails on all. Otherwise `all` gets each rank's `bytes`. */
tcc_status tcc_agree(tcc_plan *plan, tcc_status status, const void *mine, void *all, size_t bytes);
tcc_status tcc_all_agree(tcc_plan *plan, bool here, bool *everywhere);
tcc_status tcc_await_stream(tcc_plan *plan, cudaStream_t stream, int timeout_ms);

/* processes.c. Finding is collective. */
tcc_status tcc_find_processes(tcc_plan *plan);
tcc_status tcc_meet_threads(tcc_plan *plan);
void tcc_leave_threads(tcc_plan *plan);

/* warm_up.c */
tcc_status tcc_warm_up_alone(tcc_plan *plan);
tcc_status tcc_warm_up_together(tcc_plan *plan);

/* memory.c */
tcc_status tcc_allocate(tcc_plan *plan, int base, int64_t bytes, bool zeroed);
tcc_status tcc_allocate_buffers(tcc_plan *plan);

/* symmetric.c. Mapping is collective, and leaves `has_peers` alike on all ranks. */
tcc_status tcc_allocate_symmetric(tcc_plan *plan);
tcc_status tcc_map_peers(tcc_plan *plan);
void tcc_release_symmetric(tcc_plan *plan);

/* windows.c. Collective; on success it leaves `window_memory` set on all ranks or on none. */
tcc_status tcc_try_windows(tcc_plan *plan);
void tcc_close_windows(tcc_plan *plan);

/* lower/. Choosing is collective. */
tcc_status tcc_choose_forms(tcc_plan *plan);
tcc_status tcc_apply_patch(const tcc_plan *plan, tcc_patch *patch);
tcc_status tcc_lower(tcc_plan *plan);
tcc_status tcc_derive_waits(tcc_plan *plan);
tcc_status tcc_find_dependents(tcc_plan *plan);

/* run.c. Enqueues actions [first, end), with the arguments that `bases` holds. */
tcc_status tcc_enqueue(tcc_plan *plan, int first, int end, cudaStream_t stream);
tcc_status tcc_check_health(const tcc_plan *plan);
tcc_status tcc_bind_arguments(tcc_plan *plan, const void *const *args);
tcc_status tcc_order_streams(const tcc_plan *plan, cudaStream_t first, cudaStream_t then);
void tcc_break_plan(tcc_plan *plan);
/* tcc_plan_wait, but it leaves a failed check for the next one. */
tcc_status tcc_finish_runs(tcc_plan *plan, cudaStream_t stream, int timeout_ms);

/* checks.c. For a stream that is idle. */
tcc_status tcc_take_verdict(tcc_plan *plan, cudaStream_t stream);

/* replay.c */
tcc_status tcc_check_replay(const tcc_plan *plan);
tcc_status tcc_replay(tcc_plan *plan, cudaStream_t stream);
void tcc_free_graphs(tcc_plan *plan);

#endif
