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

#ifdef __cplusplus
}
#endif

#endif
