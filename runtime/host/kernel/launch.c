/* Kernel launches. Blocks start in a random order, and another starts only while all that are resident wait. */
#include "runtime/host/kernel/kernel.h"

enum { MAX_THREADS = 1024, DEFAULT_SHARED_BYTES = 48 << 10, PARAMETER_ALIGNMENT = 16 };

typedef struct {
    const tcc_twin_kernel *kernel;
    int64_t blocks;
    int threads, shared_bytes;
    _Alignas(PARAMETER_ALIGNMENT) char parameters[];
} launch_work;

typedef struct {
    const void *kernel;
    int device, bytes;
} shared_limit;

static TWIN_LIST(shared_limit) raised_limits;
static twin_launch *running_launches;

static size_t padded(size_t bytes) {
    return (bytes + PARAMETER_ALIGNMENT - 1) / PARAMETER_ALIGNMENT * PARAMETER_ALIGNMENT;
}

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b, b = rest;
    }
    return a;
}

static void open_declared_windows(twin_launch *launch) {
    const twin_op *op = launch->op;
    for (const tcc_region *region = twin_regions(op); region < twin_regions(op) + op->region_count; region++) {
        twin_allocation *allocation = twin_find_allocation((uintptr_t)region->begin);
        if (!allocation) continue;
        int64_t bytes = twin_min(region->bytes, allocation->begin + allocation->bytes - (const char *)region->begin);
        *TWIN_PUSH(launch->windows) = (twin_window){.begin = (uintptr_t)region->begin,
                                                    .bytes = (uintptr_t)bytes,
                                                    .writable = region->written,
                                                    .allocation = allocation};
    }
}

static twin_launch *start(twin_op *op) {
    launch_work *work = (void *)op->work;
    twin_launch *launch = twin_zeroed(sizeof *launch);
    *launch = (twin_launch){.next_running = running_launches, .op = op, .kernel = work->kernel, .blocks = work->blocks};
    launch->threads = work->threads, launch->shared_bytes = work->shared_bytes;
    char *parameter = work->parameters;
    for (int i = 0; i < work->kernel->parameter_count; i++) {
        launch->parameters[i] = parameter;
        parameter += padded(work->kernel->parameter_bytes[i]);
    }
    launch->most_resident = 1 + (int)twin_random(3);
    launch->lanes_descend = twin_random(2);
    launch->order_start = twin_random((uint32_t)work->blocks);
    launch->order_step = twin.config.mode == TCC_TWIN_FAST ? 1 : 1 + twin_random((uint32_t)work->blocks);
    while (common_divisor(launch->order_step, work->blocks) != 1) launch->order_step++;
    if (twin.config.mode != TCC_TWIN_FAST) {
        open_declared_windows(launch);
        launch->shadow = twin_new_shadow();
        launch->traffic = twin_new_traffic(launch);
    }
    return running_launches = launch;
}

static void release_launch(twin_op *op) {
    twin_launch *launch = op->state, **link = &running_launches;
    while (*link != launch) link = &(*link)->next_running;
    *link = launch->next_running;
    for (int i = 0; i < launch->resident.count; i++) twin_free_block(launch, launch->resident.items[i]);
    twin_free_block(launch, launch->spare);
    for (int i = 0; i < launch->windows.count; i++) free(launch->windows.items[i].unordered.items);
    free(launch->windows.items);
    free(launch->resident.items);
    twin_free_shadow(launch->shadow);
    twin_free_traffic(launch->traffic);
    twin_clock_clear(&launch->acquired);
    free(launch);
}

bool twin_check_running_kernels(const twin_op *op, const twin_use *use) {
    for (const twin_launch *launch = running_launches; launch; launch = launch->next_running)
        if (launch->op != op && launch->shadow && !twin_check_shadow(launch, use)) return false;
    return true;
}

static bool run_resident_blocks(twin_launch *launch) {
    bool moved = false;
    for (int i = 0; i < launch->resident.count && !twin.failed; i++) {
        twin_block *block = launch->resident.items[i];
        twin_progress progress = twin_run_block(launch, block);
        moved |= progress != TWIN_STUCK;
        if (progress != TWIN_DONE) continue;
        twin_free_block(launch, launch->spare);
        launch->spare = block;
        launch->resident.items[i--] = launch->resident.items[--launch->resident.count];
    }
    return moved;
}

static bool admit_a_block(twin_launch *launch) {
    if (launch->admitted == launch->blocks || launch->resident.count == launch->most_resident) return false;
    int64_t index = (launch->order_start + launch->admitted++ * launch->order_step) % launch->blocks;
    *TWIN_PUSH(launch->resident) = twin_start_block(launch, index);
    return true;
}

static void finish(twin_launch *launch) {
    tcc_twin_counters *counters = twin_counters(launch->op);
    bool only_signals = launch->signals && !launch->op->region_count && launch->blocks == 1;
    ++*(only_signals ? &counters->signal_launches : &counters->kernel_launches);
    if (!launch->shadow) return;
    if (!only_signals) counters->kernel_bytes += twin_memory_bytes(launch);
    twin_clock_join(&launch->op->stream->clock, &launch->acquired);
    twin_publish_uses(launch, true);
}

static twin_progress run_dry(const twin_op *op) {
    twin_counters(op)->kernel_launches++;
    for (const tcc_region *region = twin_regions(op); region < twin_regions(op) + op->region_count; region++) {
        if (!twin_use_range(op, twin_bytes(region->begin, region->bytes), region->written)) break;
        const twin_allocation *allocation = twin_find_allocation((uintptr_t)region->begin);
        bool remote = allocation && (allocation->imported || allocation->device != op->stream->device);
        *(remote ? &twin_counters(op)->bytes_sent : &twin_counters(op)->kernel_bytes) += region->bytes;
    }
    return TWIN_DONE;
}

static twin_progress advance_launch(twin_op *op) {
    if (twin.config.mode == TCC_TWIN_DRY && op->region_count) return run_dry(op);
    if (!op->state) op->state = start(op);
    twin_launch *launch = op->state;
    for (int i = 0; i < launch->windows.count; i++) launch->windows.items[i].knows_unordered = false;
    bool moved = false;
    while (!twin.failed && (run_resident_blocks(launch) || admit_a_block(launch))) moved = true;
    if (twin.failed) return TWIN_DONE;
    if (launch->resident.count) return moved ? TWIN_MOVED : TWIN_STUCK;
    finish(launch);
    return TWIN_DONE;
}

static const twin_op_kind launch_kind = {"a kernel", advance_launch, release_launch};

static shared_limit *raised_limit(const void *kernel) {
    for (int i = 0; i < raised_limits.count; i++)
        if (raised_limits.items[i].kernel == kernel && raised_limits.items[i].device == twin.self->device)
            return &raised_limits.items[i];
    return NULL;
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
    (void)attribute;
    CUDA_CALL;
    if (value > twin.config.shared_bytes_per_block)
        return CUDA_REFUSE(cudaErrorInvalidValue, "%d bytes of shared memory; a block may have %lld", value,
                           (long long)twin.config.shared_bytes_per_block);
    shared_limit *limit = raised_limit(function);
    if (!limit && value <= DEFAULT_SHARED_BYTES) return cudaSuccess;
    *(limit ? limit : TWIN_PUSH(raised_limits)) = (shared_limit){function, twin.self->device, value};
    return cudaSuccess;
}

static cudaError_t check_limits(const cudaLaunchConfig_t *config, const void *function) {
    dim3 grid = config->gridDim, block = config->blockDim;
    if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1 || config->numAttrs)
        return CUDA_REFUSE(cudaErrorNotSupported, "the twin launches in one dim, without attributes");
    if (!grid.x || grid.x > INT32_MAX || !block.x || block.x > twin_min(MAX_THREADS, twin.config.threads_per_sm))
        return CUDA_REFUSE(cudaErrorInvalidConfiguration, "%u blocks of %u threads", grid.x, block.x);
    const shared_limit *raised = raised_limit(function);
    int64_t limit = raised ? raised->bytes : twin_min(DEFAULT_SHARED_BYTES, twin.config.shared_bytes_per_block);
    if (config->dynamicSmemBytes > (size_t)limit)
        return CUDA_REFUSE(cudaErrorInvalidValue, "%zu bytes of shared memory; this kernel's limit is %lld",
                           config->dynamicSmemBytes, (long long)limit);
    if (twin_stream(config->stream)->device != twin.self->device)
        return CUDA_REFUSE(cudaErrorInvalidResourceHandle, "the stream is not on the current device");
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **parameters) {
    CUDA_CALL;
    cudaError_t error = check_limits(config, function);
    if (error) return error;
    const tcc_twin_kernel *kernel = function;
    size_t bytes = 0;
    for (int i = 0; i < kernel->parameter_count; i++) bytes += padded(kernel->parameter_bytes[i]);
    twin_op *op = twin_new_op(&launch_kind, sizeof(launch_work) + bytes);
    launch_work *work = (void *)op->work;
    *work = (launch_work){kernel, config->gridDim.x, (int)config->blockDim.x, (int)config->dynamicSmemBytes};
    bytes = 0;
    for (int i = 0; i < kernel->parameter_count; i++) {
        memcpy(work->parameters + bytes, parameters[i], kernel->parameter_bytes[i]);
        bytes += padded(kernel->parameter_bytes[i]);
    }
    twin_enqueue(twin_stream(config->stream), op);
    return cudaSuccess;
}
