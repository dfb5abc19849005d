/* What libtccrt needs beyond CUDA, NCCL and cuBLASLt. cuda/platform.c has it for GPUs, and host/platform.c for the
 * twin. */
#ifndef TCC_PLATFORM_H
#define TCC_PLATFORM_H

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <stdbool.h>
#include <stdint.h>
#include <tcc_tensor_map.h>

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

/* Runs `work` on another thread, with this one's device, and waits for it no longer than `patience_ms`. */
void tcc_platform_detach(void (*work)(void *), void *context, int patience_ms);

/* While this is set, nothing will read the results of this thread's matmuls. */
void tcc_platform_rehearse(bool rehearses);

/* More about this thread's last failure, or "". */
const char *tcc_platform_detail(void);

/* Splits a device's SMs into at least `reserved`, and the `others`. NULL if it cannot. Its streams go before it does.
 */
struct tcc_partition *tcc_platform_partition(int device, int reserved, int *others);
cudaError_t tcc_platform_partition_stream(struct tcc_partition *partition, bool reserved, cudaStream_t *stream);
void tcc_platform_free_partition(struct tcc_partition *partition);

/* Memory that NCCL can put in a window, or NULL. */
void *tcc_platform_window_memory(size_t bytes);
void tcc_platform_free_window_memory(void *memory);
/* Collective. Gives the multicast address, then each member's. If it sets `window`, even in failing, that owns `comm`.
 */
struct tcc_window;
bool tcc_platform_open_window(struct tcc_window **window, ncclComm_t comm, void *memory, size_t bytes,
                              cudaStream_t stream, int timeout_ms, char **addresses);
void tcc_platform_close_window(struct tcc_window *window);

/* False if the copy engine cannot describe such a tensor. */
bool tcc_platform_encode_map(tcc_tensor_map *map, const void *address, const tcc_tensor_shape *shape);

/* False in a dry run, where a step's kernel neither signals nor waits. */
bool tcc_platform_runs_kernels(void);

#ifdef __cplusplus
}
#endif

#endif
