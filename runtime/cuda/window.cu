/* NCCL's windows, for their multicast address. Only a kernel can ask for a window's addresses in NCCL 2.28. */
#include "runtime/platform.h"

#include <stdlib.h>

#if NCCL_VERSION_CODE >= 22800
#include <nccl_device.h>

/* The process may have loaded an older NCCL, as PyTorch brings one. None of these is called then. */
#pragma weak ncclCommWindowRegister
#pragma weak ncclCommWindowDeregister
#pragma weak ncclDevCommCreate
#pragma weak ncclDevCommDestroy

struct tcc_window {
    ncclComm_t comm;
    ncclWindow_t window;
    ncclDevComm device_comm;
    bool has_device_comm;
};

void *tcc_platform_window_memory(size_t bytes) {
    void *memory = NULL;
    int version = 0;
    /* The device interface must be the very one that this was built with. */
    if (ncclGetVersion(&version) != ncclSuccess || version != NCCL_VERSION_CODE) return NULL;
    return ncclMemAlloc(&memory, bytes) == ncclSuccess ? memory : NULL;
}

void tcc_platform_free_window_memory(void *memory) { ncclMemFree(memory); }

static __global__ void find_addresses(ncclWindow_t window, ncclDevComm comm, char **addresses) {
    addresses[0] = (char *)ncclGetLsaMultimemPointer(window, 0, comm);
    for (int member = 0; member < comm.nRanks; member++)
        addresses[1 + member] = (char *)ncclGetLsaPointer(window, 0, member);
}

static bool has_settled(void *comm) {
    ncclResult_t state = ncclSuccess;
    return ncclCommGetAsyncError((ncclComm_t)comm, &state) != ncclSuccess || state != ncclInProgress;
}

static bool succeeds(ncclResult_t result, ncclComm_t comm, int timeout_ms) {
    if (result != ncclSuccess && result != ncclInProgress) return false;
    return tcc_platform_await(has_settled, comm, timeout_ms) && ncclCommGetAsyncError(comm, &result) == ncclSuccess &&
           result == ncclSuccess;
}

static bool fetch_addresses(const tcc_window *window, cudaStream_t stream, char **addresses) {
    size_t bytes = sizeof(char *) * (1 + window->device_comm.nRanks);
    char **found = NULL;
    if (cudaHostAlloc((void **)&found, bytes, cudaHostAllocMapped) != cudaSuccess) return false;
    find_addresses<<<1, 1, 0, stream>>>(window->window, window->device_comm, found);
    bool fetched = cudaGetLastError() == cudaSuccess && cudaStreamSynchronize(stream) == cudaSuccess;
    if (fetched) memcpy(addresses, found, bytes);
    cudaFreeHost(found);
    return fetched;
}

bool tcc_platform_open_window(tcc_window **result, ncclComm_t comm, void *memory, size_t bytes, cudaStream_t stream,
                              int timeout_ms, char **addresses) {
    tcc_window *window = *result = (tcc_window *)calloc(1, sizeof *window);
    if (!window) return false;
    window->comm = comm;
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
    ncclDevCommRequirements requirements = {};
#endif
    requirements.lsaMultimem = true;
    window->has_device_comm = succeeds(ncclDevCommCreate(comm, &requirements, &window->device_comm), comm, timeout_ms);
    return window->has_device_comm && window->device_comm.lsaSize == window->device_comm.nRanks &&
           succeeds(ncclCommWindowRegister(comm, memory, bytes, &window->window, NCCL_WIN_COLL_SYMMETRIC), comm,
                    timeout_ms) &&
           window->window && fetch_addresses(window, stream, addresses);
}

void tcc_platform_close_window(tcc_window *window) {
    if (window->window) ncclCommWindowDeregister(window->comm, window->window);
    if (window->has_device_comm) ncclDevCommDestroy(window->comm, &window->device_comm);
    ncclCommAbort(window->comm);
    free(window);
}

#else

void *tcc_platform_window_memory(size_t) { return NULL; }
void tcc_platform_free_window_memory(void *) {}
bool tcc_platform_open_window(tcc_window **, ncclComm_t, void *, size_t, cudaStream_t, int, char **) { return false; }
void tcc_platform_close_window(tcc_window *) {}

#endif
