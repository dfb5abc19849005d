/* The checks of one access by a kernel: alignment, bounds, and races within the launch or with other streams. */
#include "runtime/host/kernel/kernel.h"

static const char *verb(bool written) { return written ? "writes" : "reads"; }

twin_access twin_access_by(twin_agent_kind kind, uint32_t tick, bool written, twin_view_clock clock) {
    const twin_lane *lane = twin_at.lane;
    return (twin_access){.stamp = twin_stamp_of(lane, kind, tick),
                         .written = written,
                         .clock = clock,
                         .thread = lane->number,
                         .view_count = 1,
                         .views = &lane->view,
                         .before = &twin_at.launch->before};
}

static const char *const fences[VIEW_CLOCKS] = {[VIEW_ASYNC_SHARED] = "tcc_fence_async_shared",
                                                [VIEW_ASYNC_GLOBAL] = "tcc_fence_async_global",
                                                [VIEW_ALIAS] = "tcc_fence_alias"};

static _Noreturn void report(const char *race, const char *place, const twin_access *access, twin_conflict conflict) {
    static const struct {
        const char *name, *wait;
    } agents[] = {
        [AGENT_THREAD] = {"", "barrier, flag, or fences and atomics"},
        [AGENT_COPIES] = {"a cp.async of ", "tcc_await_copies"},
        [AGENT_STORE_READS] = {"a box stored by ", "tcc_await_stores_read"},
        [AGENT_STORE_WRITES] = {"a box stored by ", "tcc_await_stores_done and tcc_fence_async_global"},
        [AGENT_PRODUCTS] = {"a product of ", "tcc_await_products"},
        [AGENT_LOADS] = {"a load by the copy engine", "tcc_barrier_await"},
    };
    const char *does = verb(access->written);
    twin_stamp stamp = conflict.stamp;
    if (stamp.kind == AGENT_LAUNCH || access->stamp.kind == AGENT_LAUNCH)
        twin_kernel_fault(race, "%s %s, which %s", does, place,
                          access->stamp.kind == AGENT_LAUNCH
                              ? "nothing else in the launch may write or, for a barrier, read"
                          : conflict.written ? "holds a barrier"
                                             : "the launch reads as unchanging");
    char other[TWIN_MESSAGE_BYTES] = "";
    uint32_t threads = (uint32_t)twin_at.launch->threads;
    twin_append(other, "%s", agents[stamp.kind].name);
    if (stamp.kind != AGENT_LOADS)
        twin_append(other, "thread %u of block %u", stamp.number % threads, stamp.number / threads);
    if (conflict.kind == TWIN_STALE)
        twin_kernel_fault("stale read", "reads %s, which %s wrote, without a coherent load", place, other);
    bool is_race = conflict.kind == TWIN_RACE;
    twin_kernel_fault(is_race ? race : "missing fence", "%s %s, which %s %s, with no %s between", does, place, other,
                      verb(conflict.written), is_race ? agents[stamp.kind].wait : fences[access->clock]);
}

static char *shared_bytes(twin_block *block, int64_t offset, int bytes, int alignment, twin_access *access) {
    const char *does = access ? verb(access->written) : "uses";
    if (offset < 0 || offset + bytes > twin_at.launch->shared_bytes)
        twin_kernel_fault("out of bounds", "%s %d bytes at byte %lld of shared memory (%d bytes)", does, bytes,
                          (long long)offset, twin_at.launch->shared_bytes);
    if ((offset + TCC_TWIN_SHARED_START) & (alignment - 1))
        twin_kernel_fault("misaligned access", "%s byte %lld of shared memory, whose address is no multiple of %d",
                          does, (long long)offset, alignment);
    twin_conflict conflict;
    if (access && tcc_twin_now.watched &&
        !twin_record_access(&block->shared_history, block->shared_cells, (uintptr_t)offset, bytes, access, &conflict)) {
        char place[TWIN_MESSAGE_BYTES] = "";
        twin_append(place, "byte %lld", (long long)conflict.at);
        report("race in shared memory", place, access, conflict);
    }
    return block->shared + offset;
}

char *twin_shared_at(twin_block *block, uint32_t at, int bytes, int alignment, twin_access *access) {
    return shared_bytes(block, (int64_t)at - TCC_TWIN_SHARED_START, bytes, alignment, access);
}

void *twin_touch_shared(const void *pointer, int bytes, twin_access *access) {
    int64_t offset = (int64_t)((uintptr_t)pointer - (uintptr_t)tcc_twin_now.shared);
    char *plain = shared_bytes(twin_at.block, offset, bytes, bytes, access);
    if (tcc_twin_now.watched) twin_log_access(-1, (uint64_t)offset, bytes, access->written);
    return plain;
}

static bool holds(const twin_window *window, uintptr_t address, int bytes) {
    return address - window->begin < window->bytes && address - window->begin + (uintptr_t)bytes <= window->bytes;
}

/* A launch outside a step declares nothing, and may touch any allocation. */
static twin_window *find_window(twin_launch *launch, uintptr_t address, int bytes, bool written) {
    bool read_only = false;
    for (twin_window *window = launch->windows.items, *end = window ? window + launch->windows.count : NULL;
         window != end; window++) {
        if (!holds(window, address, bytes)) continue;
        if (window->writable || !written) return window;
        read_only = true;
    }
    twin_allocation *allocation = launch->op->region_count ? NULL : twin_find_allocation(address);
    if (allocation && address + (uintptr_t)bytes <= (uintptr_t)(allocation->begin + allocation->bytes)) {
        twin_window *window = TWIN_PUSH(launch->windows);
        *window = (twin_window){.begin = (uintptr_t)allocation->begin, .bytes = (uintptr_t)allocation->bytes};
        window->writable = true, window->allocation = allocation;
        return window;
    }
    twin_kernel_fault(read_only ? "write to a buffer declared read-only" : "out of bounds", "%s %d bytes at %s",
                      verb(written), bytes, twin_locate(launch->op, address));
}

static void note_if_unordered(const twin_launch *launch, twin_window *window, twin_use use) {
    twin_range whole = {window->begin, (int64_t)window->bytes, (int64_t)window->bytes, 1};
    if ((window->writable || use.written) && twin_ranges_overlap(whole, use.range) &&
        use.tick > twin_clock_at(&launch->before, use.stream))
        *TWIN_PUSH(window->unordered) = use;
}

/* Again each time that the launch resumes, as other streams have moved meanwhile. */
static void learn_unordered_uses(const twin_launch *launch, twin_window *window) {
    const twin_allocation *allocation = window->allocation;
    if (twin_find_allocation(window->begin) != allocation) twin_kernel_fault("out of bounds", "uses freed memory");
    if (!twin_can_reach(launch->op->stream->device, allocation))
        twin_kernel_fault("no peer access", "uses %s, which is on device %d", twin_locate(launch->op, window->begin),
                          allocation->device);
    window->unordered.count = 0;
    for (int i = 0; i < allocation->uses.count; i++) note_if_unordered(launch, window, allocation->uses.items[i]);
    for (const twin_launch *other = twin_running_launches; other; other = other->next_running)
        for (int i = 0; other != launch && i < other->windows.count; i++)
            note_if_unordered(launch, window, twin_use_by_running(other, &other->windows.items[i]));
    window->knows_unordered = true;
}

static void check_other_streams(const twin_window *window, uintptr_t address, int bytes, const twin_access *access) {
    const twin_op *op = twin_at.launch->op;
    for (int i = 0; i < window->unordered.count && !twin.ignores_races; i++) {
        twin_use use = window->unordered.items[i];
        twin_conflict conflict = twin_conflict_with(&use, (twin_range){address, bytes, bytes, 1}, access);
        if (conflict.kind == TWIN_NO_PROXY_FENCE)
            twin_kernel_fault("missing fence", "%s %s, which '%s' on device %d %s, with no %s between",
                              verb(access->written), twin_locate(op, conflict.at), use.step, use.device,
                              verb(conflict.written), fences[access->clock]);
        if (!conflict.kind) continue;
        twin_report_race(op, access, &use, conflict);
        twin_pause();
    }
}

/* For bytes within one page. */
static void touch_global(uintptr_t address, int bytes, twin_access *access, bool bulk) {
    twin_launch *launch = twin_at.launch;
    bool written = access->written;
    twin_window *window = find_window(launch, address, bytes, written);
    if (written) twin_need_predecessor("writes");
    if (!window->knows_unordered) learn_unordered_uses(launch, window);
    check_other_streams(window, address, bytes, access);
    twin_conflict conflict;
    int64_t place = twin_shadow_access(launch->shadow, address, bytes, access, &conflict);
    if (place < 0 && !launch->gave_up)
        report("race within a kernel", twin_locate(launch->op, conflict.at), access, conflict);
    const twin_allocation *allocation = window->allocation;
    if (allocation->device == TWIN_HOST || place < 0) return;
    if (allocation->device != launch->op->stream->device || allocation->imported) {
        (written || allocation->imported ? twin_counters(launch->op) : &twin.devices[allocation->device].counters)
            ->bytes_sent += bytes;
    } else if (bulk) {
        twin_log_bulk((uint64_t)place, bytes, written);
    } else {
        twin_log_access((int)(window - launch->windows.items), (uint64_t)place, bytes, written);
    }
}

void twin_touch_global(uintptr_t address, int bytes, int alignment, twin_access *access) {
    if (address & (uintptr_t)(alignment - 1))
        twin_kernel_fault("misaligned access", "%s %d bytes at %s", verb(access->written), alignment,
                          twin_locate(twin_at.launch->op, address));
    touch_global(address, bytes, access, false);
}

void tcc_twin_prefetch(const void *from, int bytes) {
    uintptr_t address = (uintptr_t)twin_plain(from);
    if ((address | (uintptr_t)bytes) % 16)
        twin_kernel_fault("misaligned access", "prefetches %d bytes at %s", bytes,
                          twin_locate(twin_at.launch->op, address));
    find_window(twin_at.launch, address, bytes, false);
}

void twin_touch_bulk(uintptr_t address, int bytes, twin_access *access) {
    for (int part; bytes; bytes -= part, address += (uintptr_t)part) {
        part = (int)twin_min(bytes, TWIN_PAGE - (int)(address % TWIN_PAGE));
        touch_global(address, part, access, true);
    }
}

/* The GPU may answer at any time during the launch, from a cache that knows of no write. */
static void make_unchanging(twin_access *access, uintptr_t address, int bytes) {
    static const twin_view nothing;
    const twin_launch *launch = twin_at.launch;
    for (int i = 0; launch->op->region_count && i < launch->windows.count; i++)
        if (launch->windows.items[i].writable && holds(&launch->windows.items[i], address, bytes))
            twin_kernel_fault("unchanging read of a written buffer", "reads %d bytes at %s", bytes,
                              twin_locate(launch->op, address));
    access->stamp = (twin_stamp){0, 1, AGENT_LAUNCH}, access->views = &nothing, access->thread = UINT32_MAX;
}

void *tcc_twin_touch(const void *pointer, int bytes, tcc_twin_access kind) {
    twin_access access = twin_access_by(AGENT_THREAD, twin_at.lane->tick, kind >= TCC_TWIN_WRITE, VIEW_KNOWN);
    if (kind == TCC_TWIN_SHARED_READ || kind == TCC_TWIN_SHARED_WRITE)
        return twin_touch_shared(pointer, bytes, &access);
    void *plain = twin_plain(pointer);
    access.cached = kind == TCC_TWIN_READ, access.atomic = kind == TCC_TWIN_ATOMIC;
    if (kind == TCC_TWIN_UNCHANGING_READ) make_unchanging(&access, (uintptr_t)plain, bytes);
    twin_touch_global((uintptr_t)plain, bytes, bytes, &access);
    if (access.atomic) twin_order_atomic(twin_word_clock(twin_at.launch->shadow, (uintptr_t)plain));
    return plain;
}
