/* The tables that libtccrt walks. Generated code fills them by position, and a zero field means
 * "none". The compiler states what runs and in which order; the runtime derives every wait between streams from the
 * bytes that the steps read and write. */
#ifndef TCC_TABLES_H
#define TCC_TABLES_H

#include "tcc_runtime.h"
#include "tcc_tensor_map.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TCC_TABLES_VERSION 3
#define TCC_MAX_STEP_BUFFERS 24
#define TCC_MAX_LOOPS 3
#define TCC_MAX_PEERS 16
#define TCC_MAX_PIECES 4
#define TCC_MAX_PARCELS 2

typedef enum {
    TCC_NO_BUFFER, /* row 0 of each buffer table */
    TCC_ARGUMENT,  /* the caller's pointer number `argument` */
    TCC_WORKSPACE, /* holds nothing from one run to the next */
    TCC_SYMMETRIC, /* likewise, but peers may map it */
    TCC_COUNTERS,  /* zeroed by create; whatever uses it leaves it zero again */
    TCC_CONSTANT,  /* create copies `data` to the device */
} tcc_space;

/* For microbatch i the buffer begins at offset + (i % copies) * copy_stride in its space; without copies, at offset.
 * Sizes are in bytes. Offsets are multiples of 256, except in arguments and in parts of a larger buffer. */
typedef struct {
    const char *name;
    tcc_space space;
    int64_t offset, bytes;
    int argument;
    int copies;
    int64_t copy_stride;
    const void *data;
    tcc_dtype dtype;
} tcc_buffer;

/* Passed by value, after the buffers, to a kernel that asks for it. */
typedef struct {
    int rank, microbatch;
} tcc_place;

/* Where a kernel finds the members of its group. tcc_peers.cuh uses it. */
typedef struct {
    const char *data[TCC_MAX_PEERS];
    const char *multicast; /* all of `data` at once, or NULL */
    uint32_t *flags[TCC_MAX_PEERS];
    uint32_t *own_flags; /* NULL if the runtime orders the ranks itself */
    uint32_t *alarm;
    int size, position, timeout_ms;
    int gave_up; /* the index, from a member's flags, of the word that tells it that a peer stopped waiting */
} tcc_peers;

/* The words of a step's flags: a count of its runs, a counter for its kernel, then rows of one word a member. */
enum { TCC_FLAG_EPOCH, TCC_FLAG_COUNTER, TCC_FLAG_ROWS };
/* The member has reached the step; its slot, or that piece of it, is here; the chunks that a kernel has pushed to it.
 */
enum { TCC_ROW_REACHED, TCC_ROW_ARRIVED, TCC_ROW_PUSHED };

/* A gather that a matmul's kernel makes itself, as tcc_gather.cuh says: a slot of rows, and perhaps their scales. */
typedef struct {
    const char *from;
    int64_t offset, bytes; /* where it goes, counted from a member's flags */
    int first_chunk;
} tcc_parcel;

typedef struct {
    tcc_peers peers;
    tcc_parcel parcels[TCC_MAX_PARCELS];
    uint32_t chunks; /* for each member; 0 if another launch pushes */
    int chunk_bytes;
    int only_pushes;
} tcc_gather;

/* Each chunk costs a fence, and a slot should have one for each of an SM's three warps, so that the first comes early.
 */
static inline int tcc_chunk_bytes(int64_t slot_bytes, int sms) {
    int64_t pages = slot_bytes / (3 * (int64_t)sms) / 4096 + 1;
    return 4096 * (int)(pages < 16 ? pages : 16);
}

/* The ranks that differ only along `axes`, or else the lists of `size` ranks in `ranks`, which cover the mesh. */
typedef struct {
    tcc_axes axes;
    int size;
    const int *ranks;
} tcc_group;

/* A step's buffers are the kernel's pointer arguments: first `reads` that it only reads, then `writes` that it writes
 * and may read. Grid and block have one dim. */
typedef struct {
    const void *function; /* TCC_KERNEL(name) */
    int64_t blocks;
    int threads, shared_bytes;
    int reads, writes;
    int takes_place;
    /* With a group it also takes a tcc_peers, last, to read each member's copy of the step's buffer number
     * `peer_buffer`, which is TCC_SYMMETRIC and not written. tcc_peers.cuh says how. */
    const tcc_group *group;
    int peer_buffer;
    uint32_t fingerprint; /* of its text; kept here so that a change to one kernel changes no other line */
    int awaits;           /* it keeps the rules of tcc_await_predecessor, after any kernel of its program */
    int cluster;          /* its blocks run in clusters of so many */
} tcc_kernel;

/* In elements. One of `row` and `column` is 1; the other is the leading dim. */
typedef struct {
    int64_t offset, row, column, batch;
} tcc_matrix;

/* Repeats a matmul with each operand moved by so many elements. Where d moves by 0, the products add up in it: the
 * addend and the bias then count once, and there is no activation. */
typedef struct {
    int64_t count;
    int64_t a, b, d, c, bias, scale_a, scale_b;
} tcc_loop;

/* This rank's true size of a padded dim: clamp(total - position * block, 0, block), by its position over `axes`. */
typedef struct {
    int64_t total, block;
    tcc_axes axes;
} tcc_extent;

typedef enum { TCC_NO_ACTIVATION, TCC_GELU_TANH } tcc_activation;
typedef enum { TCC_NO_SCALES, TCC_TENSOR_SCALES, TCC_ROW_SCALES /* m values for a, n for b */ } tcc_scaling;
enum {
    TCC_MATMUL_A,
    TCC_MATMUL_B,
    TCC_MATMUL_D,
    TCC_MATMUL_C,
    TCC_MATMUL_BIAS,
    TCC_MATMUL_SCALE_A,
    TCC_MATMUL_SCALE_B
};

/* For the `kernel` strategy without Hopper: TCC_MATMUL_KERNEL of tcc_matmul.cuh. */
typedef struct {
    const void *function;
    int tile, shared_bytes;
} tcc_matmul_kernel;

/* That kernel's parameter, with the operands of each round; c and the bias may be NULL. */
#define TCC_MATMUL_THREADS 128
typedef struct {
    char *operands[TCC_MAX_PEERS][TCC_MATMUL_BIAS + 1];
    int64_t leading[TCC_MATMUL_C + 1], batch_strides[TCC_MATMUL_C + 1];
    int m, n, k, batch;
    tcc_activation activation;
    int pushing_blocks; /* which come before those that multiply */
    tcc_gather gather;
} tcc_matmul_launch;

/* A tensor map of the row's buffer number `buffer`. */
typedef struct {
    int buffer;
    int64_t offset; /* in bytes */
    tcc_tensor_shape shape;
    int is_scattered; /* it stands for one map on each member, of the slot that this rank fills there */
    int padded_dim;   /* whose size the extent replaces, if it has a total */
    tcc_extent extent;
} tcc_map;

/* A kernel that only a build for sm_90a has. Its grid is `blocks` or one an SM, whichever is less. Its last parameter
 * is a tcc_hopper_launch. */
typedef struct {
    tcc_kernel kernel;
    int map_count;
    const tcc_map *maps;
} tcc_hopper_kernel;

typedef struct {
    tcc_gather gather; /* a scatter has only its peers */
    uint32_t patience; /* for tcc_barrier_await */
} __attribute__((aligned(128))) tcc_hopper_head;

#ifdef __cplusplus
extern "C++" template <int MAPS> struct tcc_hopper_launch {
    tcc_hopper_head head;
    tcc_tensor_map maps[MAPS];
};
#endif

/* d[m,n] = activation(scale_a * scale_b * a[m,k] b[k,n] + c[m,n] + bias[n]), with the step's buffers in the order of
 * the enum above. d and c have column == 1 and d's dtype; c may be d itself. The compiler keeps cuBLASLt's rules. */
typedef struct {
    tcc_dtype a_dtype, b_dtype, d_dtype;
    int64_t m, n, k, batch;
    tcc_matrix a, b, d, c;
    tcc_activation activation;
    tcc_scaling scaling;
    tcc_extent k_extent;           /* if total is not 0, replaces k; it may be 0 on a rank */
    tcc_loop slots, pieces;        /* in a collective matmul: over the group's members, and within one's slot */
    tcc_loop loops[TCC_MAX_LOOPS]; /* over the dims that one call cannot take */
    int accumulates;               /* for each microbatch but the first, d is its own addend */
    const tcc_matmul_kernel *kernel;
    int algorithm, cublas_version; /* which of cuBLASLt's suggestions to take, if the library is of that version */
} tcc_matmul;

typedef enum {
    TCC_ALL_GATHER,     /* count in, size * count out */
    TCC_REDUCE_SCATTER, /* size * count in, count out */
    TCC_ALL_TO_ALL,     /* size * count in and out */
    TCC_ALL_REDUCE,
    TCC_REDUCE, /* writes only on the root */
    TCC_BROADCAST,
    TCC_EXCHANGE, /* by `transfers` */
    TCC_SEND,     /* to the member `root`; the step has only a source */
    TCC_RECEIVE,  /* from the member `root`; the step has only a destination */
} tcc_collective_kind;

typedef enum { TCC_SUM, TCC_MAX, TCC_MIN } tcc_reduce_op;

/* Members by position in the group; offsets and counts in elements. `from` may equal `to`. */
typedef struct {
    int from, to;
    int64_t from_offset, to_offset, count;
} tcc_transfer;

/* The step's buffers are {source, destination}, which do not overlap. */
typedef struct {
    tcc_collective_kind kind;
    const tcc_group *group;
    tcc_dtype dtype;
    int64_t count;
    tcc_reduce_op reduce;
    int root;
    tcc_strategy strategy;
    int keeps_own_slot; /* an overlapped gather: later steps read the destination, so the own slot is copied there */
    int transfer_count;
    const tcc_transfer *transfers;
} tcc_collective;

/* The step's buffers are the operands, the results, and perhaps a workspace. */
typedef struct {
    int (*function)(const tcc_call *call);
    int operands, results, has_workspace;
    int64_t sizes[16];
    double numbers[16];
} tcc_callee;

/* Kernels and matmuls run in order on the caller's stream, and collectives in order on a stream of the plan's.
 *
 * A row with TCC_JOINED belongs to the step of the row before it. A step of several rows computes what its rows would
 * compute one after another, and is one of:
 *   - collectives, independent of each other: one NCCL group;
 *   - all-gathers with a strategy, then matmuls: slot s of each matmul needs only slot s of each gather, and reads the
 *     rank's own slot from the gather's source;
 *   - matmuls that write one buffer, then an all-to-all of it with a strategy: slot s of the matmuls writes slot s of
 *     that buffer, and the rank's own slot goes straight to the destination. Nothing else reads the source.
 * With `pieces`, each slot of each collective is that many equal runs of memory, and piece i needs or makes run i.
 * Beyond `ring`, the collectives' destinations are TCC_SYMMETRIC. A lone all-reduce or reduce of a TCC_SYMMETRIC source
 * may have a strategy too: `kernel` reads all of each peer's copy (one-shot), and `peer`, for an all-reduce to a
 * TCC_SYMMETRIC destination, reduces a part on each rank and then collects the parts (two-shot).
 *
 * A step may begin with Hopper's kernels. Where every rank can run those, they replace all its other rows, and make its
 * collectives themselves. Those rows may then end in kernels, which follow the rest. If they have collectives and no
 * matmul, the one Hopper kernel reads and writes its symmetric buffers on every member of the group. */
typedef enum {
    TCC_STEP_KERNEL = 1,
    TCC_STEP_MATMUL,
    TCC_STEP_COLLECTIVE,
    TCC_STEP_HOPPER,
    TCC_STEP_CALL,
    TCC_JOINED = 16
} tcc_step_kind;

typedef struct {
    const char *name;
    int kind;
    const void *what; /* a tcc_kernel, tcc_matmul, tcc_collective, tcc_hopper_kernel or tcc_callee */
    int buffers[TCC_MAX_STEP_BUFFERS];
} tcc_step;

/* Rows [first, first + count) of a stage's steps, for one microbatch. */
typedef struct {
    int first, count, microbatch;
} tcc_turn;

typedef struct {
    int buffer_count;
    const tcc_buffer *buffers;
    int step_count;
    const tcc_step *steps;
    int64_t workspace_bytes, symmetric_bytes, counter_bytes;
    int turn_count; /* with none, the steps run once */
    const tcc_turn *turns;
} tcc_stage;

typedef struct {
    int tables_version;
    uint64_t fingerprint; /* of the tables. With the kernels' own, it must be the same on all ranks */
    const tcc_signature *signature;
    int arch; /* the least that the program needs: 80, 89, 90 */
    int stage_count;
    const tcc_stage *stages; /* a rank runs the one at its position along the pipeline's axis */
    int multimem; /* sums over peers may be taken inside the switch, in an order that can change from run to run */
    /* The messages of the graph's checks, or NULL. The last int32_t of a stage's counters is then 0, or the number of
     * the check that failed first, from 1. Only wait sets it to 0 again. */
    const char *const *checks;
    const struct tcc_listed_stage *listing; /* in place of `stages`, from a generated file: tcc_listing.h */
    int bucket_count;                       /* in place of both, for a graph with sizes at run time */
    const struct tcc_bucket *buckets;
} tcc_program;

/* A run takes the first whose sizes are all large enough. Its program has the signature's tensors, padded, and after
 * the inputs one more, of this name, that holds the sizes as i32. */
#define TCC_SIZES_INPUT "(sizes)"
typedef struct tcc_bucket {
    int64_t sizes[TCC_MAX_SIZES];
    const int64_t *padded; /* for each of the signature's lengths */
    int64_t workspace_bytes, state_bytes;
    const struct tcc_listed_stage *listing;
} tcc_bucket;

/* What NAME_create, NAME_run, NAME_wait and NAME_destroy call. A NAME_plan is a tcc_plan. */
#pragma GCC visibility push(default)
tcc_status tcc_plan_create(tcc_plan **plan, const tcc_program *program, ncclComm_t world, const tcc_options *options);
tcc_status tcc_plan_run(tcc_plan *plan, const void *const *args, cudaStream_t stream);
/* The same, but it refuses a plan that was made from another program. */
tcc_status tcc_plan_run_as(tcc_plan *plan, const tcc_program *program, const void *const *args, cudaStream_t stream);
tcc_status tcc_plan_wait(tcc_plan *plan, cudaStream_t stream, int timeout_ms);
void tcc_plan_destroy(tcc_plan *plan);
#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
