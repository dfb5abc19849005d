/* The runtime's own kernels, each as cudaLaunchKernelExC takes it. */
#ifndef TCC_KERNELS_H
#define TCC_KERNELS_H

#include <tcc_tables.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TCC_SIGNAL_THREADS = 32, TCC_FOLD_THREADS = 256 };

/* One thread a member: it tells that member, then waits for it, in `row` of the flags, as the two masks of members
 * say. A launch that tells starts the step's next epoch, and zeroes its counter. Takes a tcc_signals. */
extern const void *const tcc_signal_kernel;
typedef struct {
    tcc_peers peers;
    int row;
    uint32_t told, awaited;
} tcc_signals;

/* For i in [first, first + count), to[i] is the reduction of the members' elements i, in their order and rounded once.
 * With `part`, it is instead element i of member i / part, and this rank's part is skipped. Takes `to` and a tcc_fold.
 */
extern const void *const tcc_fold_kernels[TCC_U8 + 1];
typedef struct {
    tcc_peers peers;
    int64_t first, count, part;
    tcc_reduce_op reduce;
} tcc_fold;

/* Copies tensors between the caller's dense blocks and a bucket's padded ones, and with `sizes_at` stores the sizes.
 * Along each dim, index i lies at i / block * padded_block + i % block in the padded one. Takes a tcc_staging_work. */
extern const void *const tcc_staging_kernel;
enum { TCC_STAGED_TENSORS = 6, TCC_STAGING_THREADS = 256 };

typedef struct {
    uint32_t count, block, padded_block;
    int64_t dense_stride, padded_stride; /* in bytes */
} tcc_staged_dim;

typedef struct {
    char *dense, *padded;
    int64_t units;
    int unit_bytes, dim_count;
    tcc_staged_dim dims[TCC_MAX_DIMS + 1]; /* innermost first */
} tcc_staged_tensor;

typedef struct {
    int count, outwards;
    int32_t *sizes_at, sizes[TCC_MAX_SIZES];
    tcc_staged_tensor tensors[TCC_STAGED_TENSORS];
} tcc_staging_work;

#ifdef __cplusplus
}
#endif

#endif
