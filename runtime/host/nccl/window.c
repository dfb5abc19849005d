/* Windows: the members' memory mapped on every device, and an address range that stands for all of it at once. */
#include "runtime/host/kernel/kernel.h"
#include "runtime/host/nccl/comm.h"

#include "runtime/host/floats.h"

struct tcc_window {
    struct tcc_window *next;
    ncclComm_t comm;
    twin_allocation *multicast; /* only its addresses matter */
    int size;
    twin_allocation *members[];
};

static struct tcc_window *windows;

void *tcc_platform_window_memory(size_t bytes) {
    void *memory = NULL;
    return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : NULL;
}

void tcc_platform_free_window_memory(void *memory) { cudaFree(memory); }

static bool all_have_offered(void *context) {
    const twin_clique *clique = context;
    for (int rank = 0; rank < clique->size; rank++)
        if (!clique->members[rank].window_memory) return false;
    return true;
}

bool tcc_platform_open_window(struct tcc_window **result, ncclComm_t comm, void *memory, size_t bytes,
                              cudaStream_t stream, int timeout_ms, char **addresses) {
    (void)stream;
    TWIN_LOCKED;
    twin_clique *clique = comm->clique;
    struct tcc_window *window = *result =
        twin_zeroed(sizeof *window + sizeof(twin_allocation *) * (size_t)clique->size);
    window->comm = comm, window->next = windows, windows = window;
    comm->window_memory = memory;
    if (clique->links || !twin_await(__func__, all_have_offered, clique, timeout_ms)) return false;
    for (int rank = 0; rank < clique->size; rank++) {
        const struct ncclComm *member = &clique->members[rank];
        if (!member->is_open ||
            twin_has_bit(twin.config.without_peer_access | twin.config.without_multicast, member->device))
            return false;
        window->members[window->size++] = twin_hold(addresses[1 + rank] = member->window_memory);
        twin.devices[comm->device].maps_peer[member->device] = true;
    }
    window->multicast = twin_reserve((int64_t)bytes);
    addresses[0] = window->multicast->begin;
    return true;
}

void tcc_platform_close_window(struct tcc_window *window) {
    TWIN_LOCKED;
    struct tcc_window **link = &windows;
    while (*link != window) link = &(*link)->next;
    *link = window->next;
    for (int i = 0; i < window->size; i++) twin_let_go(window->members[i]);
    if (window->multicast) twin_let_go(window->multicast);
    ncclCommAbort(window->comm);
    free(window);
}

/* The switch adds in f32, in an order that differs between the devices that ask, and rounds once. */
void tcc_twin_multicast_sum(uint32_t *out, const void *address, int is_half, int is_bf16) {
    enum { BYTES = 16, MOST = 8 };
    const struct tcc_window *window = windows;
    address = twin_plain(address);
    const twin_allocation *range = twin_find_allocation((uintptr_t)address);
    while (window && (!range || window->multicast != range)) window = window->next;
    if (!window || twin.config.arch < 90)
        twin_kernel_fault("illegal instruction", "uses multimem without a multicast address");
    cudaDataType_t type = is_bf16 ? CUDA_R_16BF : is_half ? CUDA_R_16F : CUDA_R_32F;
    int count = BYTES / twin_float_bytes(type);
    float sums[MOST], next[MOST];
    twin_access access = twin_access_by(AGENT_THREAD, twin_at.lane->tick, false, VIEW_ALIAS);
    for (int i = 0; i < window->size; i++) {
        const twin_allocation *member = window->members[(window->comm->rank + window->size - i) % window->size];
        const char *theirs = member->begin + ((const char *)address - range->begin);
        if (tcc_twin_now.watched) twin_touch_global((uintptr_t)theirs, BYTES, BYTES, &access);
        twin_widen(next, theirs, count, type);
        for (int j = 0; j < count; j++) sums[j] = i ? sums[j] + next[j] : next[j];
    }
    twin_narrow(out, sums, count, type);
    twin_counters(twin_at.launch->op)->multicast_loads++;
}
