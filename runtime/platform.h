/* What libtccrt needs beyond CUDA, NCCL and cuBLASLt. cuda/platform.c has it for GPUs, and host/platform.c for the
 * twin. */
#ifndef TCC_PLATFORM_H
#define TCC_PLATFORM_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const char *name;
    const void *begin;
    int64_t bytes;
    bool written;
} tcc_region;

/* The work that this thread enqueues until tcc_platform_end_step belongs to the step `name`, and touches only these
 * regions; with none, it may touch anything. Names must outlive the work. */
void tcc_platform_begin_step(const char *name, const tcc_region *regions, int count, bool for_profiler);
void tcc_platform_end_step(bool for_profiler);

/* Polls until `ready`, which another thread may be the one to call. False after `timeout_ms`, unless that is 0. */
bool tcc_platform_await(bool (*ready)(void *), void *context, int timeout_ms);

/* More about this thread's last failure, or "". */
const char *tcc_platform_detail(void);

/* Splits a device's SMs into at least `reserved`, and the `others`. NULL if it cannot. Its streams go before it does.
 */
struct tcc_partition *tcc_platform_partition(int device, int reserved, int *others);
cudaError_t tcc_platform_partition_stream(struct tcc_partition *partition, bool reserved, cudaStream_t *stream);
void tcc_platform_free_partition(struct tcc_partition *partition);

/* False in a dry run, where a step's kernel neither signals nor waits. */
bool tcc_platform_runs_kernels(void);

#ifdef __cplusplus
}
#endif

#endif
