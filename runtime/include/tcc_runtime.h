/* libtccrt: what a host program needs beside a generated header. */
#ifndef TCC_RUNTIME_H
#define TCC_RUNTIME_H

#include "tcc_signature.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
    TCC_OK,
    TCC_ERROR_ARGUMENT,
    TCC_ERROR_MEMORY,
    TCC_ERROR_CUDA,
    TCC_ERROR_NCCL,
    TCC_ERROR_CUBLAS,
    TCC_ERROR_TIMEOUT,
    TCC_ERROR_UNSUPPORTED, /* this GPU or this runtime cannot run the program */
    TCC_ERROR_MISMATCH,    /* the ranks do not agree */
    TCC_ERROR_CHECK,       /* one of the graph's checks failed; the plan stays usable */
} tcc_status;

typedef enum { TCC_STRATEGY_NONE, TCC_STRATEGY_RING, TCC_STRATEGY_PEER, TCC_STRATEGY_KERNEL } tcc_strategy;

/* Stands in for NCCL, which refuses two ranks on one GPU: ranks are threads, and collectives are copies. It is for
 * checking a plan on one GPU, as `run` then waits on the host for the other ranks. Destroy it after its plans. */
typedef struct tcc_local_world tcc_local_world;
tcc_status tcc_local_world_create(tcc_local_world **world, int ranks);
void tcc_local_world_destroy(tcc_local_world *world);

/* For `replay_graph`: a promise that whenever one rank's arguments are new, or those of an earlier run, so are all's.
 */
enum { TCC_REPLAY_TOGETHER = 2 };

typedef struct tcc_plan tcc_plan;

/* Set `size` to sizeof(tcc_options). A zero field means the default. */
typedef struct {
    size_t size;
    int timeout_ms; /* for create, if `world` is nonblocking, and for a kernel that waits on a peer; ten minutes */
    int local_rank;
    tcc_local_world *local_world; /* with `world` NULL */
    /* Device memory of the caller's, aligned to 256 bytes, of at least the signature's workspace_bytes. Plans that
     * never run at the same time may share it. */
    void *workspace;
    size_t workspace_bytes;
    int replay_graph;      /* run launches one CUDA graph; with NCCL, 1 refuses arguments that have moved */
    int nvtx_ranges;       /* a range for each step, with its name */
    int communication_sms; /* keeps so many SMs for NCCL, with green contexts */
    /* For each step, which of cuBLASLt's suggestions its matmuls take: 0 is the first, and one too high the last. */
    const uint8_t *matmul_algorithms;
    size_t matmul_algorithm_count;
    /* Like the workspace, of at least the signature's state_bytes, but this plan's alone. */
    void *state;
    size_t state_bytes;
    /* An idle plan of the same world, whose communicators this one uses, and its symmetric memory if that is large
     * enough. Their runs must be ordered, and if one fails all do. They may be destroyed in any order that all ranks
     * keep. */
    tcc_plan *share_with;
} tcc_options;

/* For a kernel of the user's, `int symbol(const tcc_call *)`, which enqueues its work and returns 0 or a cudaError_t.
 * The tensors are this rank's blocks, dense and row-major. Lists are in the order of the graph's declaration. */
typedef struct {
    cudaStream_t stream;
    const void *const *operands;
    void *const *results;
    void *workspace;
    const int64_t *sizes; /* of the factors */
    const double *numbers;
} tcc_call;

/* A NAME_plan is a tcc_plan. Its steps are those of this rank's stage, in the order of the report. */
typedef struct {
    const char *name;
    tcc_strategy asked, strategy; /* they differ where create fell back */
    const char *why;              /* and then this is the reason */
    int multimem;                 /* its kernel has a multicast address to reduce through */
} tcc_step_info;

int tcc_plan_step_count(const tcc_plan *plan);
tcc_step_info tcc_plan_step(const tcc_plan *plan, int step);

/* Runs the plan a step at a time, waits, and gives each step's milliseconds, summed over microbatches. Collective. */
tcc_status tcc_plan_time_steps(tcc_plan *plan, const void *const *args, cudaStream_t stream, float *milliseconds);

/* This thread's message for the last call that failed. */
const char *tcc_last_error(void);

typedef struct {
    const char *value; /* NULL if there was none */
    int step;          /* -1 if the value is an input */
} tcc_special;

/* Collective. A run, one step at a time, that finds where this rank first stores a NaN, and an infinity. It reads the
 * inputs' padding too. */
tcc_status tcc_plan_find_specials(tcc_plan *plan, const void *const *args, cudaStream_t stream, tcc_special *nan,
                                  tcc_special *infinity);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
