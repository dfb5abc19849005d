/* The calls from a kernel into the twin. tcc_ptx.cuh makes them, and nothing else should. */
#ifndef TCC_TWIN_DEVICE_H
#define TCC_TWIN_DEVICE_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TCC_INLINE static inline __attribute__((always_inline, unused))
#define TCC_TWIN_MAX_PARAMETERS 32

/* What TCC_KERNEL points at. */
typedef struct {
    void (*call)(void *const *parameters);
    int parameter_count;
    unsigned short parameter_bytes[TCC_TWIN_MAX_PARAMETERS];
} tcc_twin_kernel;

typedef enum {
    TCC_TWIN_READ,
    TCC_TWIN_COHERENT_READ,
    TCC_TWIN_SHARED_READ,
    TCC_TWIN_UNCHANGING_READ,
    TCC_TWIN_WRITE,
    TCC_TWIN_ATOMIC,
    TCC_TWIN_SHARED_WRITE,
} tcc_twin_access;

/* Of the thread that is running. */
typedef struct {
    uint3 thread, block, block_size, grid_size;
    char *shared;
    int watched;
} tcc_twin_position;

extern tcc_twin_position tcc_twin_now;

void tcc_twin_touch(const void *address, int bytes, tcc_twin_access access);
void tcc_twin_sync_block(int line);
void tcc_twin_sync_warp(void);
void tcc_twin_fence(void);
uint32_t tcc_twin_shuffle(uint32_t x, int lane);
void tcc_twin_signal(uint32_t *flag, uint32_t epoch);
int tcc_twin_await(const uint32_t *flag, uint32_t epoch, const uint32_t *alarm);
void tcc_twin_multicast_sum(uint32_t *out, const void *address, int is_half, int is_bf16);
void tcc_twin_copy_async(void *shared, const void *from, int bytes);
void tcc_twin_commit_copies(void);
void tcc_twin_await_copies(int pending);
void tcc_twin_load_matrices(uint32_t *out, const void *shared_row, int transposed);
void tcc_twin_mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1, int is_bf16);

TCC_INLINE uint32_t __float_as_uint(float x) {
    uint32_t bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return bits;
}

TCC_INLINE float __uint_as_float(uint32_t bits) {
    float x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
}

#ifdef __cplusplus
}
#endif

#include "tcc_soft_floats.h"

#endif
