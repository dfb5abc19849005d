#include "runtime/host/stream.h"

void tcc_platform_begin_step(const char *name, const tcc_region *regions, int count, bool for_profiler) {
    (void)for_profiler;
    TWIN_LOCKED;
    twin.self->step = name;
    twin.self->regions = regions;
    twin.self->region_count = twin.config.mode == TCC_TWIN_FAST ? 0 : count;
}

void tcc_platform_end_step(bool for_profiler) { tcc_platform_begin_step(NULL, NULL, 0, for_profiler); }

bool tcc_platform_await(bool (*ready)(void *), void *context, int timeout_ms) {
    TWIN_LOCKED;
    return twin_await("libtccrt", ready, context, timeout_ms);
}

const char *tcc_platform_detail(void) {
    TWIN_LOCKED;
    return twin.failed ? twin.error : twin.self->detail;
}

bool tcc_platform_runs_kernels(void) {
    TWIN_LOCKED;
    return twin.config.mode != TCC_TWIN_DRY;
}

/* The twin has no SMs to divide, only the arithmetic of it. */
struct tcc_partition {
    int reserved, others;
};

struct tcc_partition *tcc_platform_partition(int device, int reserved, int *others) {
    TWIN_LOCKED;
    (void)device;
    struct tcc_partition *partition = twin_zeroed(sizeof *partition);
    partition->reserved = reserved;
    *others = partition->others = twin.config.sms - reserved;
    return partition;
}

cudaError_t tcc_platform_partition_stream(struct tcc_partition *partition, bool reserved, cudaStream_t *stream) {
    cudaError_t error = cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
    if (error) return error;
    (*stream)->partition = reserved ? TWIN_RESERVED_SMS : TWIN_OTHER_SMS;
    (*stream)->sms = reserved ? partition->reserved : partition->others;
    return cudaSuccess;
}

void tcc_platform_free_partition(struct tcc_partition *partition) { free(partition); }

void tcc_platform_rehearse(bool rehearses) {
    TWIN_LOCKED;
    twin.self->rehearses = rehearses;
}

/* What would hold up only that thread returns at once. */
void tcc_platform_detach(void (*work)(void *), void *context, int patience_ms) {
    (void)patience_ms;
    TWIN_LOCKED;
    twin.self->detached = true;
    work(context);
    twin.self->detached = false;
}
