/* The host's calls about a kernel: its attributes, and the limits of a launch. */
#include "runtime/host/kernel/kernel.h"

enum { DEFAULT_SHARED_BYTES = 48 << 10, MAX_PARAMETER_BYTES = 4096, MOST_BLOCKS_PER_SM = 32 };

typedef struct {
    const void *kernel;
    int device, bytes;
} shared_limit;

static TWIN_LIST(shared_limit) raised_limits;

/* See TCC_TWIN_MARK. Padding between functions may hold a few no-ops too, but never a warp's worth. */
static int mark_of(const tcc_twin_kernel *kernel) {
#if defined(__x86_64__)
    const uint8_t *entry = kernel->entry(), no_op = 0x90;
#else
    const uint32_t *entry = kernel->entry(), no_op = 0xd503201f;
#endif
    int count = 0;
    while (entry[-1 - count] == no_op) count++;
    return count / TWIN_WARP * TWIN_WARP;
}

static bool has_sm90a(void) {
    return twin.config.arch == 90 && !twin_has_bit(twin.config.without_sm90a, twin.self->device);
}

static int thread_bound(int mark) {
    if (mark > TCC_TWIN_FOR_HOPPER) return has_sm90a() ? mark - TCC_TWIN_FOR_HOPPER : 1;
    return mark ? mark : TWIN_MAX_THREADS;
}

static shared_limit *raised_limit(const void *kernel) {
    for (int i = 0; i < raised_limits.count; i++)
        if (raised_limits.items[i].kernel == kernel && raised_limits.items[i].device == twin.self->device)
            return &raised_limits.items[i];
    return NULL;
}

static int most_shared_bytes(const void *kernel) {
    const shared_limit *raised = raised_limit(kernel);
    return raised ? raised->bytes : (int)twin_min(DEFAULT_SHARED_BYTES, twin.config.shared_bytes_per_block);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    CUDA_CALL;
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = thread_bound(mark_of(function)),
                                              .ptxVersion = twin.config.arch,
                                              .binaryVersion = twin.config.arch,
                                              .maxDynamicSharedSizeBytes = most_shared_bytes(function)};
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
    CUDA_CALL;
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout)
        return value >= -1 && value <= 100 ? cudaSuccess
                                           : CUDA_REFUSE(cudaErrorInvalidValue, "a carveout of %d%%", value);
    if (value > twin.config.shared_bytes_per_block)
        return CUDA_REFUSE(cudaErrorInvalidValue, "%d bytes of shared memory; a block may have %lld", value,
                           (long long)twin.config.shared_bytes_per_block);
    shared_limit *limit = raised_limit(function);
    if (!limit && value <= DEFAULT_SHARED_BYTES) return cudaSuccess;
    *(limit ? limit : TWIN_PUSH(raised_limits)) = (shared_limit){function, twin.self->device, value};
    return cudaSuccess;
}

static twin_launch_work describe(const cudaLaunchConfig_t *config, const tcc_twin_kernel *kernel) {
    int mark = mark_of(kernel);
    twin_launch_work work = {.kernel = kernel,
                             .blocks = config->gridDim.x,
                             .threads = (int)config->blockDim.x,
                             .shared_bytes = (int)config->dynamicSmemBytes,
                             .cluster_size = 1,
                             .bound = thread_bound(mark),
                             .for_hopper = mark > TCC_TWIN_FOR_HOPPER};
    for (int i = 0; i < kernel->parameter_count; i++) {
        int alignment = kernel->parameter_alignments[i];
        work.offsets[i] = (unsigned short)((work.parameter_bytes + alignment - 1) / alignment * alignment);
        work.parameter_bytes = work.offsets[i] + kernel->parameter_bytes[i];
    }
    return work;
}

static cudaError_t check_limits(const cudaLaunchConfig_t *config, const twin_launch_work *work) {
    dim3 grid = config->gridDim, block = config->blockDim;
    if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1)
        return CUDA_REFUSE(cudaErrorNotSupported, "the twin launches in one dim");
    if (!grid.x || grid.x > INT32_MAX || !block.x || block.x > twin_min(TWIN_MAX_THREADS, twin.config.threads_per_sm))
        return CUDA_REFUSE(cudaErrorInvalidConfiguration, "%u blocks of %u threads", grid.x, block.x);
    if (work->for_hopper && !has_sm90a()) return CUDA_REFUSE(cudaErrorInvalidValue, "the kernel needs sm_90a");
    if (work->threads > work->bound)
        return CUDA_REFUSE(cudaErrorInvalidValue, "%d threads; the kernel's launch bounds allow %d", work->threads,
                           work->bound);
    if (config->dynamicSmemBytes > (size_t)most_shared_bytes(work->kernel))
        return CUDA_REFUSE(cudaErrorInvalidValue, "%zu bytes of shared memory; this kernel's limit is %d",
                           config->dynamicSmemBytes, most_shared_bytes(work->kernel));
    if (work->parameter_bytes > MAX_PARAMETER_BYTES)
        return CUDA_REFUSE(cudaErrorInvalidValue, "%d bytes of parameters; a kernel may have %d", work->parameter_bytes,
                           MAX_PARAMETER_BYTES);
    if (twin_stream(config->stream)->device != twin.self->device)
        return CUDA_REFUSE(cudaErrorInvalidResourceHandle, "the stream is not on the current device");
    return cudaSuccess;
}

int64_t twin_blocks_per_sm(const twin_launch_work *work) {
    int threads = (work->threads + TWIN_WARP - 1) / TWIN_WARP * TWIN_WARP;
    int64_t blocks = twin_min(MOST_BLOCKS_PER_SM, twin.config.threads_per_sm / threads);
    if (work->shared_bytes) blocks = twin_min(blocks, twin.config.shared_bytes_per_sm / work->shared_bytes);
    return twin_max(1, blocks);
}

/* The blocks that a stream's SMs hold, however many registers nvcc gives each thread. */
static int64_t sure_to_fit(const twin_launch_work *work, cudaStream_t stream) {
    int64_t by_registers = twin_max(1, TWIN_SM_REGISTERS / TWIN_MOST_REGISTERS / work->threads);
    return twin_min(by_registers, twin_blocks_per_sm(work)) * (stream->sms ? stream->sms : twin.config.sms);
}

static cudaError_t take_attribute(twin_launch_work *work, const cudaLaunchAttribute *attribute, cudaStream_t stream) {
    const cudaLaunchAttributeValue *value = &attribute->val;
    if (attribute->id == cudaLaunchAttributeCooperative) {
        work->cooperative = value->cooperative;
        if (!work->cooperative || work->blocks <= sure_to_fit(work, stream)) return cudaSuccess;
        return CUDA_REFUSE(cudaErrorCooperativeLaunchTooLarge, "%lld blocks may not all be resident",
                           (long long)work->blocks);
    }
    if (twin.config.arch < 90)
        return CUDA_REFUSE(cudaErrorNotSupported, "launch attribute %d needs sm_90", attribute->id);
    if (attribute->id == cudaLaunchAttributeProgrammaticStreamSerialization) {
        work->dependent = value->programmaticStreamSerializationAllowed;
        return cudaSuccess;
    }
    if (attribute->id != cudaLaunchAttributeClusterDimension)
        return CUDA_REFUSE(cudaErrorNotSupported, "the twin has no launch attribute %d", attribute->id);
    unsigned size = value->clusterDim.x;
    if (!size || size > TWIN_MAX_CLUSTER || work->blocks % size || value->clusterDim.y != 1 || value->clusterDim.z != 1)
        return CUDA_REFUSE(cudaErrorInvalidClusterSize, "%lld blocks in clusters of %u", (long long)work->blocks, size);
    work->cluster_size = (int)size;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **parameters) {
    CUDA_CALL;
    twin_launch_work described = describe(config, function);
    cudaStream_t stream = twin_stream(config->stream);
    cudaError_t error = check_limits(config, &described);
    for (unsigned i = 0; !error && i < config->numAttrs; i++)
        error = take_attribute(&described, &config->attrs[i], stream);
    if (error) return error;
    twin_op *op = twin_new_op(&twin_launch_kind, sizeof described + (size_t)described.parameter_bytes);
    twin_launch_work *work = memcpy(op->work, &described, sizeof described);
    for (int i = 0; i < work->kernel->parameter_count; i++)
        memcpy(work->parameters + work->offsets[i], parameters[i], work->kernel->parameter_bytes[i]);
    op->needs_an_sm = true, op->fills_the_sms = work->blocks >= sure_to_fit(work, stream);
    twin_enqueue(stream, op);
    return cudaSuccess;
}
