/* Green contexts and tensor maps. They are in the driver's API, whose calls are looked up so that libtccrt links
 * without a driver. */
#include "runtime/platform.h"

#include <cuda.h>
#include <pthread.h>
#include <stdlib.h>

enum { DRIVER_VERSION = 12050 };

struct tcc_partition {
    CUgreenCtx contexts[2]; /* the others, the reserved */
};

static void *find(const char *name) {
    void *function = NULL;
    if (cudaGetDriverEntryPointByVersion(name, &function, DRIVER_VERSION, cudaEnableDefault, NULL)) cudaGetLastError();
    return function;
}

#define DRIVER(name, ...) (find(#name) ? ((__typeof__(name) *)find(#name))(__VA_ARGS__) : CUDA_ERROR_NOT_SUPPORTED)

static bool make_context(CUgreenCtx *context, CUdevResource *sms, CUdevice device) {
    CUdevResourceDesc description = NULL;
    return !DRIVER(cuDevResourceGenerateDesc, &description, sms, 1) &&
           !DRIVER(cuGreenCtxCreate, context, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
}

struct tcc_partition *tcc_platform_partition(int ordinal, int reserved, int *others) {
    struct tcc_partition *partition = calloc(1, sizeof *partition);
    CUdevice device = 0;
    CUdevResource all = {0}, kept = {0}, rest = {0};
    unsigned groups = 1;
    if (!partition) return NULL;
    if (DRIVER(cuDeviceGet, &device, ordinal) ||
        DRIVER(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM) ||
        DRIVER(cuDevSmResourceSplitByCount, &kept, &groups, &all, &rest, 0, (unsigned)reserved) ||
        !make_context(&partition->contexts[0], &rest, device) ||
        !make_context(&partition->contexts[1], &kept, device)) {
        tcc_platform_free_partition(partition);
        return NULL;
    }
    *others = (int)rest.sm.smCount;
    return partition;
}

cudaError_t tcc_platform_partition_stream(struct tcc_partition *partition, bool reserved, cudaStream_t *stream) {
    CUresult result = DRIVER(cuGreenCtxStreamCreate, stream, partition->contexts[reserved], CU_STREAM_NON_BLOCKING, 0);
    return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorNotSupported;
}

void tcc_platform_free_partition(struct tcc_partition *partition) {
    for (int i = 0; i < 2; i++)
        if (partition->contexts[i]) (void)DRIVER(cuGreenCtxDestroy, partition->contexts[i]);
    free(partition);
}

static __typeof__(cuTensorMapEncodeTiled) *encode_tiled;

static void find_encoder(void) { encode_tiled = (__typeof__(encode_tiled))find("cuTensorMapEncodeTiled"); }

bool tcc_platform_encode_map(tcc_tensor_map *map, const void *address, const tcc_tensor_shape *shape) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_encoder);
    CUtensorMapDataType type = shape->element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                               : shape->element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                           : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const cuuint32_t box[] = {TCC_BOX_ROW_BYTES / shape->element_bytes, shape->box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
    return encode_tiled && !encode_tiled((CUtensorMap *)map, type, 4, (void *)address, (const cuuint64_t *)shape->sizes,
                                         (const cuuint64_t *)shape->strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}
