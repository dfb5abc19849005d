#include "runtime/listing/room.h"
#include "runtime/each.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t start, end;
} gap;

typedef struct {
    gap *gaps; /* in order, none touching another or the top */
    int count;
    int64_t top;
} heap;

static int64_t take(heap *from, int64_t bytes) {
    gap *best = NULL;
    TCC_FOR_EACH (next, from->gaps, from->count)
        if (next->end - next->start >= bytes && (!best || next->end - next->start < best->end - best->start))
            best = next;
    if (!best) return (from->top += bytes) - bytes;
    int64_t start = best->start;
    best->start += bytes;
    if (best->start == best->end) memmove(best, best + 1, (size_t)(from->gaps + --from->count - best) * sizeof *best);
    return start;
}

static void give_back(heap *to, gap freed) {
    int kept = 0, at = 0;
    TCC_FOR_EACH (next, to->gaps, to->count) {
        if (next->end == freed.start)
            freed.start = next->start;
        else if (next->start == freed.end)
            freed.end = next->end;
        else
            at += (to->gaps[kept++] = *next).start < freed.start;
    }
    to->count = kept;
    if (freed.end == to->top) {
        to->top = freed.start;
        return;
    }
    memmove(to->gaps + at + 1, to->gaps + at, (size_t)(to->count++ - at) * sizeof freed);
    to->gaps[at] = freed;
}

/* Of those that come together, the one that stays longest goes lowest. Two that compare equal can trade places. */
static int by_arrival(const void *a, const void *b) {
    const tcc_tenant *x = *(tcc_tenant *const *)a, *y = *(tcc_tenant *const *)b;
    if (x->first_use != y->first_use) return x->first_use - y->first_use;
    if (x->last_use != y->last_use) return y->last_use - x->last_use;
    return (x->bytes < y->bytes) - (x->bytes > y->bytes);
}

static int by_departure(const void *a, const void *b) {
    return (*(tcc_tenant *const *)a)->last_use - (*(tcc_tenant *const *)b)->last_use;
}

bool tcc_house(tcc_tenant *tenants, int count, tcc_room *room) {
    tcc_tenant **coming = (tcc_tenant **)calloc(2 * (size_t)count + 1, sizeof *coming);
    gap *gaps = calloc(2 * (size_t)count + 1, sizeof *gaps);
    bool has_memory = coming && gaps;
    *room = (tcc_room){0};
    if (has_memory) {
        tcc_tenant **going = coming + count;
        heap heaps[2] = {{.gaps = gaps}, {.gaps = gaps + count}};
        for (int i = 0; i < count; i++) coming[i] = going[i] = &tenants[i];
        qsort((void *)coming, (size_t)count, sizeof *coming, by_arrival);
        qsort((void *)going, (size_t)count, sizeof *going, by_departure);
        for (int i = 0; i < count; i++) {
            tcc_tenant *next = coming[i];
            for (; (*going)->last_use < next->first_use; going++)
                if ((*going)->bytes)
                    give_back(&heaps[(*going)->is_symmetric],
                              (gap){(*going)->offset, (*going)->offset + (*going)->bytes});
            heap *own = &heaps[next->is_symmetric];
            next->offset = next->bytes ? take(own, next->bytes) : 0;
            if (own->top > room->bytes[next->is_symmetric])
                room->bytes[next->is_symmetric] = own->top, room->peak_at = next->first_use;
        }
    }
    free((void *)coming);
    free(gaps);
    return has_memory;
}
