/* The cells of the global memory that one launch touched, by pages. */
#include "runtime/host/kernel/shadow.h"

enum { PAGE_CHUNKS = TWIN_PAGE / TWIN_CHUNK, PAGE_WORDS = TWIN_PAGE / sizeof(uint32_t) };

typedef struct {
    uintptr_t address;
    int64_t number;
    twin_cell *cells;
    twin_clock *words;
} page;

struct twin_shadow {
    int references;
    page *pages; /* a hash table */
    uint32_t page_count, capacity;
    twin_history history;
};

struct twin_shadow *twin_new_shadow(twin_launch_name launch) {
    struct twin_shadow *shadow = twin_zeroed(sizeof *shadow);
    shadow->references = 1, shadow->capacity = 16;
    shadow->pages = twin_zeroed(sizeof(page) * shadow->capacity);
    twin_start_history(&shadow->history, launch);
    return shadow;
}

void twin_release_shadow(struct twin_shadow *shadow) {
    if (!shadow || --shadow->references) return;
    TCC_FOR_EACH (one, shadow->pages, shadow->capacity) {
        for (int i = 0; one->words && i < PAGE_WORDS; i++) twin_clock_clear(&one->words[i]);
        free(one->words);
        free(one->cells);
    }
    twin_free_history(&shadow->history);
    free(shadow->pages);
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
    *slot =
        (page){address - address % TWIN_PAGE, shadow->page_count++, twin_zeroed(sizeof(twin_cell) * PAGE_CHUNKS), NULL};
    if (2 * shadow->page_count < shadow->capacity) return slot;
    page *old = shadow->pages;
    shadow->capacity *= 2;
    shadow->pages = twin_zeroed(sizeof(page) * shadow->capacity);
    for (uint32_t i = 0; i < shadow->capacity / 2; i++)
        if (old[i].address) *slot_of(shadow, old[i].address) = old[i];
    free(old);
    return slot_of(shadow, address);
}

int64_t twin_shadow_access(struct twin_shadow *shadow, uintptr_t address, int bytes, twin_access *access,
                           twin_conflict *conflict) {
    const page *in = page_of(shadow, address);
    if (twin_record_access(&shadow->history, in->cells, address % TWIN_PAGE, bytes, access, conflict))
        return in->number * TWIN_PAGE + (int64_t)(address % TWIN_PAGE);
    conflict->at += in->address;
    return -1;
}

twin_clock *twin_word_clock(struct twin_shadow *shadow, uintptr_t word) {
    page *in = page_of(shadow, word);
    if (!in->words) in->words = twin_zeroed(sizeof(twin_clock) * PAGE_WORDS);
    return &in->words[word % TWIN_PAGE / sizeof(uint32_t)];
}

static bool check_page(const struct twin_shadow *shadow, const page *in, twin_range range, const twin_access *access,
                       twin_conflict *conflict) {
    if (!in->address) return true;
    int64_t begin = (int64_t)(range.begin - in->address);
    for (int64_t run = range.count > 1 && begin < 0 ? -begin / range.stride : 0; run < range.count; run++) {
        int64_t start = begin + run * range.stride, first = twin_max(start, 0),
                end = twin_min(start + range.width, TWIN_PAGE);
        if (start >= TWIN_PAGE) break;
        if (first >= end ||
            twin_check_history(&shadow->history, in->cells, (uintptr_t)first, (int)(end - first), access, conflict))
            continue;
        conflict->at += in->address;
        return false;
    }
    return true;
}

bool twin_check_shadow(const struct twin_shadow *shadow, twin_range range, const twin_access *access,
                       twin_conflict *conflict) {
    if (range.begin / TWIN_PAGE == (twin_range_end(range) - 1) / TWIN_PAGE)
        return check_page(shadow, slot_of(shadow, range.begin), range, access, conflict);
    for (uint32_t i = 0; i < shadow->capacity; i++)
        if (!check_page(shadow, &shadow->pages[i], range, access, conflict)) return false;
    return true;
}

/* Gathers bytes into runs, and runs of one width and stride into ranges. */
typedef struct {
    const twin_op *op;
    struct twin_shadow *kept;
    bool written;
    twin_range range, run;
} publisher;

static void list_range(const publisher *p) {
    twin_allocation *allocation = twin_find_allocation(p->range.begin);
    if (!allocation) return;
    if (p->kept) p->kept->references++;
    twin_list_use(p->op, allocation, p->range, p->written, p->kept);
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

static void publish_page(publisher *p, const twin_history *history, const page *from) {
    for (uintptr_t chunk = 0; chunk < PAGE_CHUNKS; chunk++)
        for (uint32_t bytes = twin_touched_bytes(history, from->cells[chunk], p->written); bytes;) {
            int first = __builtin_ctz(bytes), width = __builtin_ctz(~(bytes >> first));
            uintptr_t begin = from->address + chunk * TWIN_CHUNK + (uintptr_t)first;
            if (p->run.begin + (uintptr_t)p->run.width != begin) {
                end_run(p);
                p->run = (twin_range){begin, 0, 0, 1};
            }
            p->run.width += width;
            bytes &= ~0u << (first + width);
        }
}

static int by_address(const void *a, const void *b) {
    uintptr_t left = ((const page *)a)->address, right = ((const page *)b)->address;
    return (left > right) - (left < right);
}

void twin_publish_uses(const twin_op *op, struct twin_shadow *shadow, bool keep_shadow) {
    page *sorted = twin_resize(NULL, sizeof(page) * shadow->page_count);
    uint32_t count = 0;
    for (uint32_t i = 0; i < shadow->capacity; i++)
        if (shadow->pages[i].address) sorted[count++] = shadow->pages[i];
    qsort(sorted, count, sizeof(page), by_address);
    for (int written = 0; written < 2; written++) {
        publisher p = {.op = op, .kept = keep_shadow ? shadow : NULL, .written = written};
        for (uint32_t i = 0; i < count; i++) publish_page(&p, &shadow->history, &sorted[i]);
        end_run(&p);
        if (p.range.count) list_range(&p);
    }
    free(sorted);
}
