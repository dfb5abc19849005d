/* libtccrt: what a host program needs beside a generated header. */
#ifndef TCC_RUNTIME_H
#define TCC_RUNTIME_H

#include "tcc_signature.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#ifdef __cplusplus
extern "C" {
#endif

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
} tcc_status;

typedef enum { TCC_STRATEGY_NONE, TCC_STRATEGY_RING, TCC_STRATEGY_PEER, TCC_STRATEGY_KERNEL } tcc_strategy;

/* Stands in for NCCL, which refuses two ranks on one GPU: ranks are threads, and collectives are copies. It is for
 * checking a plan on one GPU, as `run` then waits on the host for the other ranks. Destroy it after its plans. */
typedef struct tcc_local_world tcc_local_world;
tcc_status tcc_local_world_create(tcc_local_world **world, int ranks);
void tcc_local_world_destroy(tcc_local_world *world);

/* Set `size` to sizeof(tcc_options). A zero field means the default. */
typedef struct {
    size_t size;
    int timeout_ms; /* for create, if `world` is nonblocking, and for a kernel that waits on a peer; ten minutes */
    int local_rank;
    tcc_local_world *local_world; /* with `world` NULL */
} tcc_options;

typedef struct tcc_plan tcc_plan;

/* This thread's message for the last call that failed. */
const char *tcc_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
