/* Barriers in shared memory. Their state is in a table beside it, and each goes by its byte in messages. */
#include "runtime/host/kernel/kernel.h"

enum { BARRIER_BYTES = 8, COUNT_LIMIT = 1 << 20, MOST_BARRIERS = 1024 };

/* A wait is known to be over with its thread, or with the next product of its warpgroup. */
typedef struct {
    twin_stamp thread, product;
} passed_wait;

typedef struct twin_mbarrier {
    uint32_t at, number, phase;
    int arrivals, missing, bytes, copies; /* `bytes` are those expected, less those that came */
    twin_stamp made;
    bool published;
    twin_view arrived, completed;
    TWIN_LIST(int) waiters;
    TWIN_LIST(passed_wait) passed; /* for the last phase that ended */
} mbarrier;

struct twin_landing {
    int barrier, bytes;
};

static int byte_of(const mbarrier *barrier) { return (int)barrier->at - TCC_TWIN_SHARED_START; }

static twin_stamp now(const twin_lane *lane) { return twin_stamp_of(lane, AGENT_THREAD, lane->tick); }

static mbarrier *find(const twin_block *block, uint32_t at) {
    for (int i = 0; i < block->mbarriers.count; i++)
        if (block->mbarriers.items[i].at == at) return &block->mbarriers.items[i];
    return NULL;
}

/* The copy engine and other blocks see a barrier only once it is published. */
static mbarrier *use(const twin_block *block, uint32_t at, bool from_outside) {
    const twin_lane *lane = twin_at.lane;
    mbarrier *barrier = find(block, at);
    if (!barrier || (tcc_twin_now.watched && barrier->made.number != lane->number &&
                     !twin_knows(&lane->view.clocks[VIEW_KNOWN], &twin_at.launch->name, barrier->made)))
        twin_kernel_fault("misused barrier", "uses one at byte %d, which may not have been initialised and published",
                          (int)at - TCC_TWIN_SHARED_START);
    if (from_outside && !barrier->published)
        twin_kernel_fault("missing fence", "uses the barrier at byte %d with no tcc_publish_barriers",
                          byte_of(barrier));
    return barrier;
}

void tcc_twin_barrier_init(uint32_t at, int arrivals) {
    twin_block *block = twin_at.block;
    twin_need_arch(90, "a barrier in shared memory");
    if (find(block, at) || block->mbarriers.count == MOST_BARRIERS)
        twin_kernel_fault("misused barrier", "initialises one twice, or more than the twin's %d", MOST_BARRIERS);
    if (arrivals < 1 || arrivals >= COUNT_LIMIT) twin_kernel_fault("misused barrier", "asks for %d arrivals", arrivals);
    twin_access for_good = twin_access_by(AGENT_LAUNCH, 1, true, VIEW_KNOWN);
    twin_shared_at(block, at, BARRIER_BYTES, BARRIER_BYTES, &for_good);
    uint32_t number = (uint32_t)(block->index * MOST_BARRIERS + block->mbarriers.count);
    *TWIN_PUSH(block->mbarriers) =
        (mbarrier){.at = at, .number = number, .arrivals = arrivals, .missing = arrivals, .made = now(twin_at.lane)};
}

void tcc_twin_publish_barriers(void) {
    for (int i = 0; i < twin_at.block->mbarriers.count; i++) {
        mbarrier *barrier = &twin_at.block->mbarriers.items[i];
        if (barrier->published || barrier->made.number != twin_at.lane->number) continue;
        barrier->published = true, barrier->made = now(twin_at.lane);
    }
}

static void pass(mbarrier *barrier, twin_lane *lane) {
    if (!tcc_twin_now.watched) return;
    twin_view_join(&lane->view, &barrier->completed);
    const twin_lane *first = lane - lane->index % TWIN_WARPGROUP;
    *TWIN_PUSH(barrier->passed) =
        (passed_wait){now(lane), twin_stamp_of(first, AGENT_PRODUCTS, lane->counts.products + 1)};
}

/* A wait names only a parity, so it would miss its phase if the next could end first. */
static void check_passed_waits(const mbarrier *barrier) {
    const twin_launch_name *name = &twin_at.launch->name;
    twin_clock known = {0};
    twin_clock_join(&known, &barrier->arrived.clocks[VIEW_KNOWN]);
    twin_clock_join(&known, &barrier->arrived.clocks[VIEW_SEEN_IN_CLUSTER]);
    for (int i = 0; i < barrier->passed.count; i++) {
        const passed_wait *wait = &barrier->passed.items[i];
        if (!twin_knows(&known, name, wait->product) && !twin_knows(&known, name, wait->thread))
            twin_fault_in_block("misused barrier", "thread %u can fall two phases behind the one at byte %d",
                                wait->thread.number % (uint32_t)name->threads, byte_of(barrier));
    }
    twin_clock_clear(&known);
}

static void end_phase_if_whole(twin_block *block, mbarrier *barrier) {
    if (barrier->missing || barrier->bytes) return;
    if (barrier->copies)
        twin_fault_in_block("misused barrier", "the one at byte %d expects too few bytes: %d loads outlast its phase",
                            byte_of(barrier), barrier->copies);
    check_passed_waits(barrier);
    barrier->passed.count = 0;
    barrier->phase++;
    barrier->missing = barrier->arrivals;
    twin_learn(&barrier->arrived.clocks[VIEW_KNOWN], (twin_stamp){barrier->number, barrier->phase, AGENT_LOADS});
    twin_view_copy(&barrier->completed, &barrier->arrived);
    while (barrier->waiters.count) {
        int thread = barrier->waiters.items[--barrier->waiters.count];
        pass(barrier, &block->lanes[thread]);
        block->warps[thread / TWIN_WARP].ready |= 1u << thread % TWIN_WARP;
    }
}

static void arrive(twin_block *block, uint32_t at, int bytes) {
    bool remote = block != twin_at.block;
    mbarrier *barrier = use(block, at, remote);
    if (bytes < 0 || barrier->bytes + bytes >= COUNT_LIMIT)
        twin_kernel_fault("misused barrier", "makes the one at byte %d expect %d bytes", byte_of(barrier), bytes);
    if (!barrier->missing)
        twin_kernel_fault("misused barrier",
                          "arrives at the one at byte %d, which has all its arrivals and lacks %d bytes",
                          byte_of(barrier), barrier->bytes);
    if (remote) {
        twin_release(&barrier->arrived.clocks[VIEW_SEEN_IN_CLUSTER]);
    } else {
        twin_release_together(&barrier->arrived, twin_at.lane, 1);
    }
    barrier->bytes += bytes;
    barrier->missing--;
    end_phase_if_whole(block, barrier);
}

void tcc_twin_barrier_arrive(uint32_t at, int bytes) { arrive(twin_at.block, at, bytes); }
void tcc_twin_barrier_arrive_in(uint32_t at, int rank) { arrive(twin_visit_block(rank), at, 0); }

void tcc_twin_barrier_await(uint32_t at, int parity) {
    if (parity & ~1) twin_kernel_fault("misused barrier", "waits for parity %d", parity);
    mbarrier *barrier = use(twin_at.block, at, false);
    if (barrier->phase % 2 != (uint32_t)parity) {
        pass(barrier, twin_at.lane);
        return;
    }
    *TWIN_PUSH(barrier->waiters) = twin_at.lane->index;
    twin_pause();
}

twin_stamp twin_count_on_barrier(uint32_t at, int bytes) {
    twin_block *block = twin_at.block;
    mbarrier *barrier = use(block, at, true);
    barrier->copies++;
    *TWIN_PUSH(block->landings) = (struct twin_landing){(int)(barrier - block->mbarriers.items), bytes};
    twin_stamp stamp = {barrier->number, barrier->phase + 1, AGENT_LOADS};
    twin_learn(&block->loads, stamp);
    return stamp;
}

void twin_land_a_copy(twin_block *block) {
    struct twin_landing *landing = &block->landings.items[twin_random((uint32_t)block->landings.count)];
    mbarrier *barrier = &block->mbarriers.items[landing->barrier];
    barrier->bytes -= landing->bytes;
    barrier->copies--;
    *landing = block->landings.items[--block->landings.count];
    end_phase_if_whole(block, barrier);
}

void twin_describe_mbarriers(const twin_block *block, char *message) {
    for (int i = 0; i < block->mbarriers.count; i++) {
        const mbarrier *barrier = &block->mbarriers.items[i];
        if (barrier->waiters.count)
            twin_append(
                message,
                "; thread %d waits at the barrier at byte %d, whose phase %u lacks %d of %d arrivals and %d bytes",
                barrier->waiters.items[0], byte_of(barrier), barrier->phase, barrier->missing, barrier->arrivals,
                barrier->bytes);
    }
}

void twin_clear_mbarriers(twin_block *block) {
    for (int i = 0; i < block->mbarriers.count; i++) {
        mbarrier *barrier = &block->mbarriers.items[i];
        twin_view_clear(&barrier->arrived);
        twin_view_clear(&barrier->completed);
        free(barrier->waiters.items);
        free(barrier->passed.items);
    }
    TWIN_CLEAR(block->mbarriers);
    TWIN_CLEAR(block->landings);
}
