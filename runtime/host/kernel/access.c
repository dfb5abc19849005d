/* The checks of one access by a kernel: alignment, bounds, and races in shared memory or with other streams. */
#include "runtime/host/kernel/kernel.h"

enum { SEVERAL_LANES = 0x8000, SEVERAL_WARPS = 0x4000 };

static const char *verb(bool written) { return written ? "writes" : "reads"; }

static bool in_my_warp(twin_shared_use use) {
    return !(use.lane & SEVERAL_WARPS) && (use.lane & ~SEVERAL_LANES) / TWIN_WARP == twin_at.lane->index / TWIN_WARP;
}

static bool shared_use_is_over(twin_shared_use use) {
    return use.epoch != twin_at.block->epoch || use.lane == twin_at.lane->index ||
           (use.warp_syncs != twin_at.lane->warp_syncs && in_my_warp(use));
}

void twin_check_shared(uintptr_t address, int bytes, bool written) {
    twin_block *block = twin_at.block;
    int64_t offset = (int64_t)(address - (uintptr_t)block->shared);
    if (offset < 0 || offset + bytes > twin_at.launch->shared_bytes)
        twin_kernel_fault("out of bounds", "%s %d bytes at byte %lld of shared memory (%d bytes)", verb(written), bytes,
                          (long long)offset, twin_at.launch->shared_bytes);
    if (offset & (bytes - 1))
        twin_kernel_fault("misaligned access", "%s %d bytes at byte %lld of shared memory", verb(written), bytes,
                          (long long)offset);
    twin_shared_use mine = {block->epoch, (uint16_t)twin_at.lane->index, twin_at.lane->warp_syncs};
    for (int64_t at = offset; at < offset + bytes; at++) {
        twin_shared_use *write = &block->shared_writes[at], *read = &block->shared_reads[at];
        bool after_write = shared_use_is_over(*write), after_read = shared_use_is_over(*read);
        if (!after_write || (written && !after_read))
            twin_kernel_fault("race in shared memory", "%s byte %lld, which another %s, with no barrier between",
                              verb(written), (long long)at, verb(!after_write));
        uint16_t others = 0;
        if (!written && !after_read) others = in_my_warp(*read) ? SEVERAL_LANES : SEVERAL_LANES | SEVERAL_WARPS;
        *(written ? write : read) = (twin_shared_use){mine.epoch, mine.lane | others, mine.warp_syncs};
    }
}

char *twin_shared_at(uint32_t at, int bytes, int alignment) {
    int64_t offset = (int64_t)at - TCC_TWIN_SHARED_START;
    if (offset < 0 || offset + bytes > twin_at.launch->shared_bytes)
        twin_kernel_fault("out of bounds", "uses %d bytes at byte %lld of shared memory (%d bytes)", bytes,
                          (long long)offset, twin_at.launch->shared_bytes);
    if (at & (uint32_t)(alignment - 1))
        twin_kernel_fault("misaligned access", "uses address %u of shared memory, which is no multiple of %d", at,
                          alignment);
    return twin_at.block->shared + offset;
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

/* Again each time that the launch resumes, as other streams have moved meanwhile. */
static void learn_unordered_uses(const twin_launch *launch, twin_window *window) {
    const struct CUstream_st *stream = launch->op->stream;
    const twin_allocation *allocation = window->allocation;
    if (twin_find_allocation(window->begin) != allocation) twin_kernel_fault("out of bounds", "uses freed memory");
    if (!twin_can_reach(stream->device, allocation))
        twin_kernel_fault("no peer access", "uses %s, which is on device %d", twin_locate(launch->op, window->begin),
                          allocation->device);
    twin_range whole = {window->begin, (int64_t)window->bytes, (int64_t)window->bytes, 1};
    window->unordered.count = 0;
    for (int i = 0; i < allocation->uses.count; i++) {
        const twin_use *use = &allocation->uses.items[i];
        if (use->tick > twin_clock_at(&stream->clock, use->stream) && twin_ranges_overlap(whole, use->range))
            *TWIN_PUSH(window->unordered) = *use;
    }
    window->knows_unordered = true;
}

static void check_other_streams(const twin_window *window, uintptr_t address, int bytes, bool written) {
    for (int i = 0; i < window->unordered.count; i++) {
        const twin_use *use = &window->unordered.items[i];
        if (!(written || use->written) || use->tick <= twin_clock_at(&twin_at.block->acquired, use->stream) ||
            use->tick <= twin_clock_at(&twin_at.lane->acquired, use->stream) ||
            !twin_ranges_overlap((twin_range){address, bytes, bytes, 1}, use->range))
            continue;
        if (!twin_report_race(twin_at.launch->op, address, written, use)) twin_pause();
    }
}

void twin_touch_global(uintptr_t address, int bytes, int alignment, tcc_twin_access access) {
    twin_launch *launch = twin_at.launch;
    bool written = access >= TCC_TWIN_WRITE;
    twin_window *window = find_window(launch, address, bytes, written);
    if (address & (uintptr_t)(alignment - 1))
        twin_kernel_fault("misaligned access", "%s %d bytes at %s", verb(written), alignment,
                          twin_locate(launch->op, address));
    if (!window->knows_unordered) learn_unordered_uses(launch, window);
    check_other_streams(window, address, bytes, written);
    uint64_t place = (uint64_t)twin_shadow_access(address, bytes, access) * TWIN_SECTOR + address % TWIN_SECTOR;
    const twin_allocation *allocation = window->allocation;
    if (allocation->device == TWIN_HOST) return;
    if (allocation->device == launch->op->stream->device && !allocation->imported) {
        twin_log_access((int)(window - launch->windows.items), place, bytes, written);
    } else if (written || allocation->imported) {
        twin_counters(launch->op)->bytes_sent += bytes;
    } else {
        twin.devices[allocation->device].counters.bytes_sent += bytes;
    }
}

void twin_touch_bulk(uintptr_t address, int bytes, bool written) {
    twin_launch *launch = twin_at.launch;
    twin_window *window = find_window(launch, address, bytes, written);
    if (!window->knows_unordered) learn_unordered_uses(launch, window);
    check_other_streams(window, address, bytes, written);
    const twin_allocation *allocation = window->allocation;
    if (allocation->device == launch->op->stream->device && !allocation->imported) {
        for (int done = 0; done < bytes; done += TWIN_CHUNK) {
            uintptr_t at = address + (uintptr_t)done;
            int part = (int)twin_min(TWIN_CHUNK, bytes - done);
            uint64_t sector = twin_shadow_access(at, part, written ? TCC_TWIN_WRITE : TCC_TWIN_COHERENT_READ);
            twin_log_bulk(sector * TWIN_SECTOR + at % TWIN_SECTOR, part, written);
        }
    } else {
        for (int done = 0; done < bytes; done += TWIN_CHUNK)
            twin_shadow_access(address + (uintptr_t)done, (int)twin_min(TWIN_CHUNK, bytes - done),
                               written ? TCC_TWIN_WRITE : TCC_TWIN_COHERENT_READ);
        (written || allocation->imported ? twin_counters(launch->op) : &twin.devices[allocation->device].counters)
            ->bytes_sent += bytes;
    }
}

/* The GPU may answer from a cache that knows nothing of this launch's writes. */
static void check_unchanging(uintptr_t address, int bytes) {
    const twin_launch *launch = twin_at.launch;
    for (int i = 0; launch->op->region_count && i < launch->windows.count; i++)
        if (launch->windows.items[i].writable && holds(&launch->windows.items[i], address, bytes))
            twin_kernel_fault("unchanging read of a written buffer", "reads %d bytes at %s", bytes,
                              twin_locate(launch->op, address));
}

void tcc_twin_touch(const void *address, int bytes, tcc_twin_access access) {
    if (access == TCC_TWIN_UNCHANGING_READ) {
        check_unchanging((uintptr_t)address, bytes);
        access = TCC_TWIN_READ;
    }
    if (access != TCC_TWIN_SHARED_READ && access != TCC_TWIN_SHARED_WRITE) {
        twin_touch_global((uintptr_t)address, bytes, bytes, access);
        return;
    }
    twin_check_shared((uintptr_t)address, bytes, access == TCC_TWIN_SHARED_WRITE);
    twin_log_access(-1, (uint64_t)((const char *)address - twin_at.block->shared), bytes,
                    access == TCC_TWIN_SHARED_WRITE);
}
