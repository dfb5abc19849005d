/* The calls from a kernel into the twin. tcc_ptx.cuh and tcc_hopper_ptx.cuh make them, and nothing else should. */
#ifndef TCC_TWIN_DEVICE_H
#define TCC_TWIN_DEVICE_H

#include <cuda_runtime_api.h>
#include <tcc_tensor_map.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define TCC_INLINE static inline __attribute__((always_inline, unused))
#define TCC_TWIN_MAX_PARAMETERS 32

/* Launch bounds stand where only an attribute can, and C++ cannot ask a function for its attributes. So they become
 * so many no-ops in front of the function's entry, which the twin counts: one a thread, in whole warps, and
 * TCC_TWIN_FOR_HOPPER more if the kernel needs sm_90a. Clang wants a count that depends on no template parameter. */
#define TCC_TWIN_MARK(count) __attribute__((noinline, patchable_function_entry(count, count)))
#define TCC_TWIN_BOUNDS(threads, ...) TCC_TWIN_MARK(((threads) + 31) / 32 * 32)
#define TCC_TWIN_FOR_HOPPER 1024

/* What TCC_KERNEL points at. */
typedef struct {
    void (*call)(void *const *parameters);
    const void *(*entry)(void);
    int parameter_count;
    unsigned short parameter_bytes[TCC_TWIN_MAX_PARAMETERS], parameter_alignments[TCC_TWIN_MAX_PARAMETERS];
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

typedef enum {
    TCC_TWIN_FENCE_CLUSTER,
    TCC_TWIN_FENCE_DEVICE,
    TCC_TWIN_FENCE_SYSTEM,
    TCC_TWIN_FENCE_ALIAS,
    TCC_TWIN_FENCE_ASYNC_SHARED,
    TCC_TWIN_FENCE_ASYNC_GLOBAL,
} tcc_twin_fence_kind;

/* Of the thread that is running. */
typedef struct {
    uint3 thread, block, block_size, grid_size;
    char *shared;
    int watched;
    uint32_t product_fences;
} tcc_twin_position;

/* The address of a block's dynamic shared memory, aligned no better than CUDA promises. */
#define TCC_TWIN_SHARED_START 1040

/* Of a thread's sums, or of an operand in its registers. */
typedef struct {
    enum { TCC_TWIN_FREE, TCC_TWIN_IN_FLIGHT, TCC_TWIN_UNPINNED } state;
    uint32_t touched_at; /* the thread's count of product fences */
} tcc_twin_registers;

typedef enum { TCC_TWIN_BF16, TCC_TWIN_F16, TCC_TWIN_E4M3, TCC_TWIN_E5M2 } tcc_twin_operand_type;

typedef struct {
    uint64_t descriptor;
    tcc_twin_operand_type type;
    int transposed;
} tcc_twin_operand;

typedef struct {
    tcc_twin_operand a, b;
    int columns, adds;
    float *sums;
    const uint32_t *held; /* or NULL, if a is in shared memory */
    tcc_twin_registers *sums_registers, *held_registers;
} tcc_twin_product;

extern tcc_twin_position tcc_twin_now;

/* Gives the address to use: that of a watched kernel's pointer is none. */
void *tcc_twin_touch(const void *address, int bytes, tcc_twin_access access);
void tcc_twin_sync_block(int line);
void tcc_twin_sync_warp(void);
void tcc_twin_fence(tcc_twin_fence_kind kind);
uint32_t tcc_twin_shuffle(uint32_t x, int lane);
void tcc_twin_signal(uint32_t *flag, uint32_t value, int adds);
int tcc_twin_peek(const uint32_t *flag, uint32_t epoch);
int tcc_twin_await(const uint32_t *flag, uint32_t epoch, const uint32_t *alarm);
void tcc_twin_multicast_sum(uint32_t *out, const void *address, int is_half, int is_bf16);
void tcc_twin_copy_async(void *shared, const void *from, int bytes);
void tcc_twin_prefetch(const void *from, int bytes);
void tcc_twin_commit_copies(void);
void tcc_twin_await_copies(int pending);
void tcc_twin_load_matrices(uint32_t *out, const void *shared_row, int transposed, int line);
void tcc_twin_store_matrices(void *shared_row, const uint32_t *in, int line);
void tcc_twin_mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1, int is_bf16, int line);

void tcc_twin_named_barrier(int id, int threads, int waits, int line);
void tcc_twin_trade_registers(int count, int grows, int line);
void tcc_twin_barrier_init(uint32_t barrier, int arrivals);
void tcc_twin_publish_barriers(void);
void tcc_twin_barrier_arrive(uint32_t barrier, int bytes);
void tcc_twin_barrier_await(uint32_t barrier, int parity);
void tcc_twin_load_box(uint32_t at, const tcc_tensor_map *map, const int *corner, uint32_t barrier);
void tcc_twin_load_bulk(uint32_t at, const void *from, int bytes, uint32_t barrier);
void tcc_twin_store_box(uint32_t at, const tcc_tensor_map *map, const int *corner);
void tcc_twin_await_stores(int pending, int only_read);
void tcc_twin_begin_products(void);
void tcc_twin_multiply(tcc_twin_product *product, int line);
void tcc_twin_commit_products(void);
void tcc_twin_await_products(int pending, int line);
void tcc_twin_refuse_registers(const tcc_twin_registers *registers);

int tcc_twin_cluster_rank(void);
void tcc_twin_cluster_barrier(int orders, int line);
void *tcc_twin_touch_cluster(uint32_t at, int rank, int bytes, int written);
void tcc_twin_barrier_arrive_in(uint32_t barrier, int rank);
void tcc_twin_await_predecessor(void);
void tcc_twin_release_successor(void);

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

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#include "tcc_soft_floats.h"

#endif
