#include "runtime/host/memory.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* An allocation begins this far into its mapping, so that it is aligned no better than CUDA promises. */
enum { ALIGNMENT = 256, BACKED_BYTES = 1 << 20, IPC_UNIT = 2 << 20, POISON = 0xff /* a NaN in every float type */ };

static TWIN_LIST(twin_allocation *) allocations; /* by address */

static int first_above(uintptr_t address) {
    int low = 0, high = allocations.count;
    while (low < high) {
        int middle = (low + high) / 2;
        if ((uintptr_t)allocations.items[middle]->begin <= address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

twin_allocation *twin_find_allocation(uintptr_t address) {
    int above = first_above(address);
    twin_allocation *found = above ? allocations.items[above - 1] : NULL;
    return found && address - (uintptr_t)found->begin < (uintptr_t)found->bytes ? found : NULL;
}

bool twin_can_reach(int device, const twin_allocation *allocation) {
    return allocation->device == device || allocation->device == TWIN_HOST || allocation->imported ||
           (allocation->device >= 0 && twin.devices[device].maps_peer[allocation->device]);
}

bool twin_is_backed(const void *begin, int64_t bytes) {
    const twin_allocation *allocation =
        twin.config.mode == TCC_TWIN_DRY ? twin_find_allocation((uintptr_t)begin) : NULL;
    return !allocation || (const char *)begin - allocation->begin + bytes <= BACKED_BYTES;
}

static size_t mapped_bytes(int64_t bytes) { return (size_t)bytes + ALIGNMENT; }

static twin_allocation *map(int64_t bytes, int device, int file) {
    int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    char *mapping = mmap(NULL, mapped_bytes(bytes), PROT_READ | PROT_WRITE, flags, file, 0);
    if (mapping == MAP_FAILED) return NULL;
    twin_allocation *allocation = twin_zeroed(sizeof *allocation);
    *allocation =
        (twin_allocation){.begin = mapping + ALIGNMENT, .bytes = bytes, .device = device, .holders = 1, .file = -1};
    int place = first_above((uintptr_t)mapping), moved = allocations.count - place;
    (void)TWIN_PUSH(allocations);
    memmove(allocations.items + place + 1, allocations.items + place, sizeof(twin_allocation *) * (size_t)moved);
    allocations.items[place] = allocation;
    twin_count_object(TWIN_ALLOCATION, 1);
    return allocation;
}

twin_allocation *twin_reserve(int64_t bytes) {
    twin_allocation *allocation = map(bytes, TWIN_NOWHERE, -1);
    if (!allocation) twin_out_of_memory();
    return allocation;
}

twin_allocation *twin_hold(const void *begin) {
    twin_allocation *allocation = twin_find_allocation((uintptr_t)begin);
    allocation->holders++;
    return allocation;
}

void twin_let_go(twin_allocation *allocation) {
    if (--allocation->holders) return;
    int above = first_above((uintptr_t)allocation->begin), moved = allocations.count-- - above;
    memmove(allocations.items + above - 1, allocations.items + above, sizeof(twin_allocation *) * (size_t)moved);
    munmap(allocation->begin - ALIGNMENT, mapped_bytes(allocation->bytes));
    if (allocation->file >= 0) close(allocation->file);
    twin_forget_flags(allocation);
    for (int i = 0; i < allocation->uses.count; i++) twin_release_shadow(allocation->uses.items[i].shadow);
    free(allocation->uses.items);
    free(allocation);
    twin_count_object(TWIN_ALLOCATION, -1);
}

static cudaError_t allocate(void **pointer, size_t bytes, int device) {
    *pointer = NULL;
    if (!bytes) return cudaSuccess;
    int64_t available = twin.config.memory_bytes - (device == TWIN_HOST ? 0 : twin.devices[device].allocated_bytes);
    twin_allocation *allocation = bytes <= (size_t)available ? map((int64_t)bytes, device, -1) : NULL;
    if (!allocation) return CUDA_REFUSE(cudaErrorMemoryAllocation, "no room for %zu bytes", bytes);
    if (device != TWIN_HOST) twin.devices[device].allocated_bytes += allocation->bytes;
    if (twin.config.mode != TCC_TWIN_DRY) memset(allocation->begin, POISON, bytes);
    *pointer = allocation->begin;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    CUDA_CALL;
    CUDA_OUTSIDE_CAPTURE(NULL);
    twin_stall_for_peers(__func__, twin.self->device);
    return allocate(pointer, bytes, twin.self->device);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned int flags) {
    (void)flags;
    CUDA_CALL;
    CUDA_OUTSIDE_CAPTURE(NULL);
    return allocate(pointer, bytes, TWIN_HOST);
}

/* Freeing waits for the device, as it does on a GPU. */
static cudaError_t release(const char *call, void *pointer, bool host, bool imported) {
    if (!pointer) return cudaSuccess;
    twin_allocation *allocation = twin_find_allocation((uintptr_t)pointer);
    if (!allocation || allocation->begin != pointer || (allocation->device == TWIN_HOST) != host ||
        allocation->imported != imported)
        return CUDA_REFUSE(cudaErrorInvalidValue, "%s of a pointer that is not its to free", call);
    if (twin_refuse_in_capture(call, NULL)) return cudaErrorStreamCaptureUnsupported;
    int device = host || imported || allocation->device >= twin.config.devices ? twin.self->device : allocation->device;
    twin_finish_device(call, device);
    twin_stall_for_peers(call, device);
    if (!host && !imported) twin.devices[device].allocated_bytes -= allocation->bytes;
    twin_let_go(allocation);
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    TWIN_LOCKED;
    return release(__func__, pointer, false, false);
}

cudaError_t cudaFreeHost(void *pointer) {
    TWIN_LOCKED;
    return release(__func__, pointer, true, false);
}

cudaError_t cudaIpcCloseMemHandle(void *pointer) {
    TWIN_LOCKED;
    return release(__func__, pointer, false, true);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    CUDA_CALL;
    *total = (size_t)twin.config.memory_bytes;
    *available = *total - (size_t)twin.devices[twin.self->device].allocated_bytes;
    return cudaSuccess;
}

typedef struct {
    int64_t bytes;
    int process, file, device;
} exported_memory;

/* Moves the allocation's pages into a file that other processes can open. */
static bool share(twin_allocation *allocation) {
    char *mapping = allocation->begin - ALIGNMENT;
    size_t bytes = mapped_bytes(allocation->bytes);
    size_t kept = twin.config.mode == TCC_TWIN_DRY && bytes > BACKED_BYTES ? BACKED_BYTES : bytes;
    int file = memfd_create("tcc-twin", MFD_CLOEXEC);
    if (file < 0) return false;
    if (ftruncate(file, (off_t)bytes) || write(file, mapping, kept) != (ssize_t)kept ||
        mmap(mapping, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) {
        close(file);
        return false;
    }
    allocation->file = file;
    return true;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer) {
    CUDA_CALL;
    twin_allocation *allocation = twin_find_allocation((uintptr_t)pointer);
    if (!allocation || allocation->begin != pointer || allocation->device == TWIN_HOST)
        return CUDA_REFUSE(cudaErrorInvalidValue, "only the start of a device allocation can be exported");
    if (allocation->bytes % IPC_UNIT)
        return CUDA_REFUSE(cudaErrorInvalidValue, "exporting part of a 2 MiB page exposes other allocations");
    if (allocation->file < 0 && !share(allocation)) return CUDA_REFUSE(cudaErrorNotSupported, "no shared memory");
    exported_memory exported = {allocation->bytes, getpid(), allocation->file, allocation->device};
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &exported, sizeof exported);
    return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned int flags) {
    (void)flags;
    CUDA_CALL;
    exported_memory exported;
    memcpy(&exported, &handle, sizeof exported);
    if (exported.process == getpid()) return CUDA_REFUSE(cudaErrorInvalidValue, "the memory is this process's own");
    if (twin_has_bit(twin.config.without_peer_access, twin.self->device))
        return CUDA_REFUSE(cudaErrorPeerAccessUnsupported, "no link to device %d", exported.device);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", exported.process, exported.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    twin_allocation *allocation = file < 0 ? NULL : map(exported.bytes, exported.device, file);
    if (file >= 0) close(file);
    if (!allocation) return CUDA_REFUSE(cudaErrorInvalidValue, "cannot map %s", path);
    allocation->imported = true;
    *pointer = allocation->begin;
    return cudaSuccess;
}
