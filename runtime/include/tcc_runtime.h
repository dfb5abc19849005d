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

/* Set `size` to sizeof(tcc_options). A zero field means the default. */
typedef struct {
    size_t size;
    int timeout_ms; /* for create, if `world` is nonblocking */
} tcc_options;

typedef struct tcc_plan tcc_plan;

/* This thread's message for the last call that failed. */
const char *tcc_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
