/* Races in global memory within one launch. Each byte remembers its last writer and a reader: a thread, and the phase
 * that it was in. Within a block, a barrier orders two accesses. Between blocks it takes a release (a fence after the
 * access, then an atomic) and an acquire (a later atomic on that word, then a fence). */
#include "runtime/host/kernel/kernel.h"

/* A cell is 0, or phase << PHASE_SHIFT | ATOMIC | lane. */
enum { LANE_MASK = 0x7ff, SEVERAL_LANES = LANE_MASK, ATOMIC = 0x800, PHASE_SHIFT = 12, MAX_PHASES = 1 << 20 };

typedef struct {
    int32_t block;
    uint32_t epoch;
    uint16_t fences;
} phase;

typedef struct {
    uintptr_t word;
    uint32_t order, epoch; /* it covers all earlier epochs, and each lane's accesses before so many fences */
    uint16_t *fences, fewest_fences;
    int previous; /* of the same block, from 1 */
} release;

typedef struct {
    uintptr_t address;
    uint32_t number;
    uint32_t *cells[2]; /* readers, writers */
} page;

struct twin_shadow {
    page *pages; /* a hash table */
    uint32_t page_count, capacity, atomics;
    TWIN_LIST(phase) phases;
    TWIN_LIST(release) releases;
    int *last_release; /* by block, from 1 */
};

struct twin_shadow *twin_new_shadow(void) {
    struct twin_shadow *shadow = twin_zeroed(sizeof *shadow);
    shadow->capacity = 16;
    shadow->pages = twin_zeroed(sizeof(page) * shadow->capacity);
    *TWIN_PUSH(shadow->phases) = (phase){.block = -1};
    return shadow;
}

void twin_free_shadow(struct twin_shadow *shadow) {
    if (!shadow) return;
    for (uint32_t i = 0; i < shadow->capacity; i++) free(shadow->pages[i].cells[0]), free(shadow->pages[i].cells[1]);
    for (int i = 0; i < shadow->releases.count; i++) free(shadow->releases.items[i].fences);
    free(shadow->pages);
    free(shadow->phases.items);
    free(shadow->releases.items);
    free(shadow->last_release);
    free(shadow);
}

static page *slot_of(const struct twin_shadow *shadow, uintptr_t address) {
    address -= address % TWIN_PAGE;
    for (uint32_t i = (uint32_t)(address / TWIN_PAGE * 0x9e3779b97f4a7c15 >> 32);; i++) {
        page *slot = &shadow->pages[i & (shadow->capacity - 1)];
        if (slot->address == address || !slot->address) return slot;
    }
}

static page *page_of(struct twin_shadow *shadow, uintptr_t address) {
    page *slot = slot_of(shadow, address);
    if (slot->address) return slot;
    *slot = (page){.address = address - address % TWIN_PAGE, .number = shadow->page_count++};
    if (2 * shadow->page_count < shadow->capacity) return slot;
    page *old = shadow->pages;
    shadow->capacity *= 2;
    shadow->pages = twin_zeroed(sizeof(page) * shadow->capacity);
    for (uint32_t i = 0; i < shadow->capacity / 2; i++)
        if (old[i].address) *slot_of(shadow, old[i].address) = old[i];
    free(old);
    return slot_of(shadow, address);
}

/* Past MAX_PHASES, accesses get phase 0, which races with nothing. */
static uint32_t my_cell(struct twin_shadow *shadow) {
    twin_block *block = twin_at.block;
    const twin_lane *lane = twin_at.lane;
    uint32_t *cached = &block->phases[lane->fences % 2];
    const phase *last = &shadow->phases.items[*cached];
    if (last->block != block->index || last->epoch != block->epoch || last->fences != lane->fences) {
        if (shadow->phases.count == MAX_PHASES) return SEVERAL_LANES;
        *cached = (uint32_t)shadow->phases.count;
        *TWIN_PUSH(shadow->phases) = (phase){(int32_t)block->index, block->epoch, lane->fences};
    }
    return *cached << PHASE_SHIFT | (uint32_t)lane->index;
}

static bool fenced_since(const twin_observation *seen, const twin_lane *lane) {
    return seen->lane == lane->index ? lane->fence_order >= seen->order : lane->fence_epoch > seen->epoch;
}

static bool has_acquired(const release *released) {
    const twin_block *block = twin_at.block;
    for (int i = 0; i < twin_min(block->observation_count, TWIN_OBSERVATIONS); i++) {
        const twin_observation *seen = &block->observations[i];
        if (seen->word == released->word && seen->order > released->order &&
            (seen->fenced_epoch < block->epoch || fenced_since(seen, twin_at.lane)))
            return true;
    }
    return false;
}

static bool is_ordered(const struct twin_shadow *shadow, uint32_t cell) {
    const phase *then = &shadow->phases.items[cell >> PHASE_SHIFT];
    int lane = (int)(cell & LANE_MASK);
    if (then->block < 0) return true;
    if (then->block == twin_at.block->index)
        return lane == twin_at.lane->index || then->epoch < twin_at.block->epoch ||
               (twin_at.lane->warp_syncs && lane / TWIN_WARP == twin_at.lane->index / TWIN_WARP);
    for (int i = shadow->last_release ? shadow->last_release[then->block] : 0; i;) {
        const release *released = &shadow->releases.items[i - 1];
        uint16_t fences = lane == SEVERAL_LANES ? released->fewest_fences : released->fences[lane];
        if ((then->epoch < released->epoch || then->fences < fences) && has_acquired(released)) return true;
        i = released->previous;
    }
    return false;
}

void twin_shadow_fence(void) {
    twin_block *block = twin_at.block;
    twin_lane *lane = twin_at.lane;
    lane->fences++;
    lane->fence_epoch = block->epoch, lane->fence_order = twin_at.launch->shadow->atomics;
    block->has_fenced = true;
    for (int i = 0; i < twin_min(block->observation_count, TWIN_OBSERVATIONS); i++) {
        twin_observation *seen = &block->observations[i];
        if (seen->fenced_epoch > block->epoch && fenced_since(seen, lane)) seen->fenced_epoch = block->epoch;
    }
}

static void add_release(struct twin_shadow *shadow, uintptr_t word) {
    const twin_launch *launch = twin_at.launch;
    const twin_block *block = twin_at.block;
    if (!shadow->last_release) shadow->last_release = twin_zeroed(sizeof(int) * (size_t)launch->blocks);
    release *released = TWIN_PUSH(shadow->releases);
    *released = (release){word, shadow->atomics, 0, NULL, UINT16_MAX, shadow->last_release[block->index]};
    released->fences = twin_resize(NULL, sizeof(uint16_t) * (size_t)launch->threads);
    shadow->last_release[block->index] = shadow->releases.count;
    for (const twin_lane *lane = block->lanes; lane < block->lanes + launch->threads; lane++) {
        uint16_t fences = released->fences[lane->index] = lane == twin_at.lane ? lane->fences : lane->fences_at_barrier;
        if (fences < released->fewest_fences) released->fewest_fences = fences;
        if (fences == lane->fences && lane->fence_epoch > released->epoch) released->epoch = lane->fence_epoch;
    }
}

static void note_atomic(struct twin_shadow *shadow, uintptr_t word) {
    twin_block *block = twin_at.block;
    shadow->atomics++;
    if (block->has_fenced) add_release(shadow, word);
    if (!shadow->releases.count) return;
    block->observations[block->observation_count++ % TWIN_OBSERVATIONS] =
        (twin_observation){word, shadow->atomics, block->epoch, UINT32_MAX, twin_at.lane->index};
}

static void check_cell(const struct twin_shadow *shadow, uint32_t cell, bool was_written, uintptr_t address,
                       tcc_twin_access access) {
    if (cell & ATOMIC && access == TCC_TWIN_ATOMIC) return;
    int other = shadow->phases.items[cell >> PHASE_SHIFT].block;
    bool mine = other == twin_at.block->index;
    if (!is_ordered(shadow, cell))
        twin_kernel_fault("race within a kernel", "%s %s, which a thread of block %d %s, with no %s between",
                          access >= TCC_TWIN_WRITE ? "writes" : "reads", twin_locate(twin_at.launch->op, address),
                          other, was_written ? "writes" : "reads", mine ? "barrier" : "fences and atomics");
    if (!mine && other >= 0 && access == TCC_TWIN_READ)
        twin_kernel_fault("stale read", "reads %s, which block %d wrote, without a coherent load",
                          twin_locate(twin_at.launch->op, address), other);
}

static void check_cells(const struct twin_shadow *shadow, const page *in, bool writers, uintptr_t address, int bytes,
                        tcc_twin_access access) {
    if (!in->cells[writers]) return;
    const uint32_t *cells = in->cells[writers] + address % TWIN_PAGE;
    for (int i = 0; i < bytes; i++)
        if (cells[i] && (!i || cells[i] != cells[i - 1]))
            check_cell(shadow, cells[i], writers, address + (uintptr_t)i, access);
}

/* Of two readers that nothing orders, keeps one that a later write by the second would race with. */
static uint32_t reader_to_keep(const struct twin_shadow *shadow, uint32_t old, uint32_t mine) {
    if (!old || is_ordered(shadow, old)) return mine;
    return shadow->phases.items[old >> PHASE_SHIFT].block == twin_at.block->index ? mine | SEVERAL_LANES : old;
}

uint32_t twin_shadow_access(uintptr_t address, int bytes, tcc_twin_access access) {
    struct twin_shadow *shadow = twin_at.launch->shadow;
    bool written = access >= TCC_TWIN_WRITE;
    page *in = page_of(shadow, address);
    uint32_t mine = my_cell(shadow) | (access == TCC_TWIN_ATOMIC ? ATOMIC : 0);
    check_cells(shadow, in, true, address, bytes, access);
    if (written) check_cells(shadow, in, false, address, bytes, access);
    if (access == TCC_TWIN_ATOMIC) note_atomic(shadow, address);
    if (!in->cells[written]) in->cells[written] = twin_zeroed(sizeof(uint32_t) * TWIN_PAGE);
    uint32_t *cells = in->cells[written] + address % TWIN_PAGE, old = 0, kept = mine;
    for (int i = 0; i < bytes; i++) {
        if (!written && cells[i] != old) kept = reader_to_keep(shadow, old = cells[i], mine);
        cells[i] = kept;
    }
    return in->number * (TWIN_PAGE / TWIN_SECTOR) + (uint32_t)(address % TWIN_PAGE / TWIN_SECTOR);
}

/* Gathers bytes into runs, and runs of one width and stride into ranges. */
typedef struct {
    const twin_op *op;
    bool written;
    twin_range range, run;
} publisher;

static void list_range(const publisher *p) {
    twin_allocation *allocation = twin_find_allocation(p->range.begin);
    if (allocation) twin_list_use(p->op, allocation, p->range, p->written);
}

static void end_run(publisher *p) {
    twin_range *range = &p->range;
    int64_t distance = (int64_t)(p->run.begin - range->begin);
    if (range->count == 1) range->stride = distance;
    if (range->count && range->width == p->run.width && distance == range->count * range->stride &&
        twin_find_allocation(range->begin) == twin_find_allocation(p->run.begin)) {
        range->count++;
        return;
    }
    if (range->count) list_range(p);
    *range = p->run;
}

static void publish_page(publisher *p, const struct twin_shadow *shadow, const page *from, bool all) {
    uint32_t *cells = from->cells[p->written];
    for (uintptr_t i = 0; cells && i < TWIN_PAGE; i++) {
        if (!cells[i] || (!all && !is_ordered(shadow, cells[i]))) continue;
        if (!all) cells[i] = 0;
        if (p->run.begin + (uintptr_t)p->run.width != from->address + i) {
            end_run(p);
            p->run = (twin_range){from->address + i, 0, 0, 1};
        }
        p->run.width++;
    }
}

static int by_address(const void *a, const void *b) {
    uintptr_t left = ((const page *)a)->address, right = ((const page *)b)->address;
    return (left > right) - (left < right);
}

void twin_publish_uses(twin_launch *launch, bool all) {
    const struct twin_shadow *shadow = launch->shadow;
    page *sorted = twin_resize(NULL, sizeof(page) * shadow->page_count);
    uint32_t count = 0;
    for (uint32_t i = 0; i < shadow->capacity; i++)
        if (shadow->pages[i].address) sorted[count++] = shadow->pages[i];
    qsort(sorted, count, sizeof(page), by_address);
    for (int written = 0; written < 2; written++) {
        publisher p = {.op = launch->op, .written = written};
        for (uint32_t i = 0; i < count; i++) publish_page(&p, shadow, &sorted[i], all);
        end_run(&p);
        if (p.range.count) list_range(&p);
    }
    free(sorted);
}

static bool check_page(const twin_launch *launch, const page *in, const twin_use *use) {
    for (int written = !use->written; written < 2; written++)
        for (uintptr_t i = 0; in->cells[written] && i < TWIN_PAGE; i++)
            if (in->cells[written][i] && twin_ranges_overlap((twin_range){in->address + i, 1, 1, 1}, use->range))
                return twin_report_race(launch->op, in->address + i, written, use);
    return true;
}

bool twin_check_shadow(const twin_launch *launch, const twin_use *use) {
    for (uint32_t i = 0; i < launch->shadow->capacity; i++) {
        const page *in = &launch->shadow->pages[i];
        if (in->address && twin_ranges_overlap((twin_range){in->address, TWIN_PAGE, TWIN_PAGE, 1}, use->range) &&
            !check_page(launch, in, use))
            return false;
    }
    return true;
}
