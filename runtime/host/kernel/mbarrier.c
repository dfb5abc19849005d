/* Barriers in shared memory. Their state is in a table beside it, and each goes by its byte in messages. */
#include "runtime/host/kernel/kernel.h"

enum { BARRIER_BYTES = 8, COUNT_LIMIT = 1 << 20 };

static int byte_of(const twin_mbarrier *barrier) { return (int)barrier->at - TCC_TWIN_SHARED_START; }

static twin_mbarrier *find(const twin_block *block, uint32_t at) {
    for (int i = 0; i < block->mbarriers.count; i++)
        if (block->mbarriers.items[i].at == at) return &block->mbarriers.items[i];
    return NULL;
}

static twin_mbarrier *use(const twin_block *block, uint32_t at) {
    twin_mbarrier *barrier = find(block, at);
    if (!barrier)
        twin_kernel_fault("misused barrier", "uses byte %d of shared memory, where no barrier has been initialised",
                          (int)at - TCC_TWIN_SHARED_START);
    return barrier;
}

void tcc_twin_barrier_init(uint32_t at, int arrivals) {
    twin_need_arch(90, "a barrier in shared memory");
    twin_shared_at(at, BARRIER_BYTES, BARRIER_BYTES);
    const twin_mbarrier *old = find(twin_at.block, at);
    if (old) twin_kernel_fault("misused barrier", "initialises the one at byte %d again", byte_of(old));
    if (arrivals < 1 || arrivals >= COUNT_LIMIT) twin_kernel_fault("misused barrier", "asks for %d arrivals", arrivals);
    *TWIN_PUSH(twin_at.block->mbarriers) = (twin_mbarrier){.at = at, .arrivals = arrivals, .missing = arrivals};
}

void tcc_twin_publish_barriers(void) {}

static void end_phase_if_whole(twin_block *block, twin_mbarrier *barrier) {
    if (barrier->missing || barrier->bytes) return;
    if (barrier->copies)
        twin_fault_in_block("misused barrier", "the one at byte %d expects too few bytes: %d loads outlast its phase",
                            byte_of(barrier), barrier->copies);
    barrier->phase++;
    barrier->missing = barrier->arrivals;
    block->epoch++;
    while (barrier->waiters.count) twin_wake(block, barrier->waiters.items[--barrier->waiters.count]);
}

void tcc_twin_barrier_arrive(uint32_t at, int bytes) {
    twin_mbarrier *barrier = use(twin_at.block, at);
    if (bytes < 0 || barrier->bytes + bytes >= COUNT_LIMIT)
        twin_kernel_fault("misused barrier", "makes the one at byte %d expect %d bytes", byte_of(barrier), bytes);
    if (!barrier->missing)
        twin_kernel_fault("misused barrier",
                          "arrives at the one at byte %d, which has all its arrivals and lacks %d bytes",
                          byte_of(barrier), barrier->bytes);
    barrier->bytes += bytes;
    barrier->missing--;
    end_phase_if_whole(twin_at.block, barrier);
}

void tcc_twin_barrier_await(uint32_t at, int parity) {
    if (parity & ~1) twin_kernel_fault("misused barrier", "waits for parity %d", parity);
    twin_mbarrier *barrier = use(twin_at.block, at);
    if (barrier->phase % 2 != (uint32_t)parity) return;
    *TWIN_PUSH(barrier->waiters) = twin_at.lane->index;
    twin_pause();
}

void twin_count_on_barrier(uint32_t at, int bytes) {
    twin_block *block = twin_at.block;
    twin_mbarrier *barrier = use(block, at);
    barrier->copies++;
    *TWIN_PUSH(block->landings) = (twin_landing){(int)(barrier - block->mbarriers.items), bytes};
}

void twin_land_a_copy(twin_block *block) {
    twin_landing *landing = &block->landings.items[twin_random((uint32_t)block->landings.count)];
    twin_mbarrier *barrier = &block->mbarriers.items[landing->barrier];
    barrier->bytes -= landing->bytes;
    barrier->copies--;
    *landing = block->landings.items[--block->landings.count];
    end_phase_if_whole(block, barrier);
}

void twin_describe_mbarriers(const twin_block *block, char *message) {
    for (int i = 0; i < block->mbarriers.count; i++) {
        const twin_mbarrier *barrier = &block->mbarriers.items[i];
        if (barrier->waiters.count)
            twin_append(
                message,
                "; thread %d waits at the barrier at byte %d, whose phase %u lacks %d of %d arrivals and %d bytes",
                barrier->waiters.items[0], byte_of(barrier), barrier->phase, barrier->missing, barrier->arrivals,
                barrier->bytes);
    }
}

void twin_clear_mbarriers(twin_block *block) {
    for (int i = 0; i < block->mbarriers.count; i++) free(block->mbarriers.items[i].waiters.items);
    TWIN_CLEAR(block->mbarriers);
    TWIN_CLEAR(block->landings);
}
