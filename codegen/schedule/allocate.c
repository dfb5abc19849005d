/* Places each stage's buffers in its workspace, reusing the room of those that are dead.
 *
 * The runtime orders any two steps that touch the same bytes, so reuse is always safe, but too early a reuse would
 * make a kernel wait for a collective. A collective therefore keeps its buffers until it is estimated to be over. */
#include "codegen/kinds.h"

#include <string.h>

enum { ALIGNMENT = 256, MOST_STEPS_IN_FLIGHT = 64, LISTED_BUFFERS = 8 };

typedef struct {
    int64_t start, end;
} Gap;

typedef struct {
    Vec(Gap) gaps; /* in order, none touching another or the top */
    int64_t top, peak;
} Heap;

static int64_t take(Heap *heap, int64_t bytes) {
    Gap *best = NULL;
    FOR_EACH (gap, heap->gaps)
        if (gap->end - gap->start >= bytes && (!best || gap->end - gap->start < best->end - best->start)) best = gap;
    if (!best) {
        heap->peak = max64(heap->peak, heap->top += bytes);
        return heap->top - bytes;
    }
    int64_t start = best->start;
    best->start += bytes;
    if (best->start == best->end)
        memmove(best, best + 1, (size_t)(heap->gaps.items + --heap->gaps.count - best) * sizeof *best);
    return start;
}

static void give_back(Arena *arena, Heap *heap, Gap freed) {
    int kept = 0, at = 0;
    FOR_EACH (gap, heap->gaps) {
        if (gap->end == freed.start)
            freed.start = gap->start;
        else if (gap->start == freed.end)
            freed.end = gap->end;
        else
            at += (heap->gaps.items[kept++] = *gap).start < freed.start;
    }
    heap->gaps.count = kept;
    if (freed.end == heap->top) {
        heap->top = freed.start;
        return;
    }
    vec_push(arena, &heap->gaps, freed);
    memmove(heap->gaps.items + at + 1, heap->gaps.items + at, (size_t)(kept - at) * sizeof freed);
    heap->gaps.items[at] = freed;
}

int64_t placement_stride(const Plan *plan, const Placement *placement) {
    return round_up(plan_buffer(plan, placement->buffer)->bytes, ALIGNMENT);
}

static int64_t placement_bytes(const Plan *plan, const Placement *placement) {
    return placement_stride(plan, placement) * max64(1, placement->copies);
}

static int position_when_over(const Stage *stage, int position) {
    const Step *step = stage->steps.items[position];
    int last = position;
    while (is_transfer(step) && last + 1 < stage->steps.count && last < position + MOST_STEPS_IN_FLIGHT &&
           stage->steps.items[last + 1]->start_ns < step->start_ns + step->duration_ns)
        last++;
    return last;
}

static void find_lifetimes(Plan *plan, int index) {
    Stage *stage = &plan->stages[index];
    int *placements = arena_array(plan->arena, int, plan->buffers.count);
    for (int position = 0; position < stage->steps.count; position++) {
        IntVec buffers = step_buffers(&plan->scratch, plan, stage->steps.items[position], index);
        int over = plan->graph->pipeline.enabled ? position : position_when_over(stage, position);
        FOR_EACH (buffer, buffers) {
            if (!placements[*buffer]) {
                vec_push(plan->arena, &stage->buffers, (Placement){*buffer, .first_use = position});
                placements[*buffer] = stage->buffers.count;
            }
            Placement *placement = &stage->buffers.items[placements[*buffer] - 1];
            placement->last_use = (int)max64(placement->last_use, over);
        }
        arena_reset(&plan->scratch);
    }
    if (plan->graph->pipeline.enabled) keep_across_turns(plan, index);
}

static bool is_reused(const Plan *plan, const Placement *placement) {
    Space space = plan_buffer(plan, placement->buffer)->space;
    return space == SPACE_WORKSPACE || space == SPACE_SYMMETRIC;
}

/* Returns the position at which the workspace reaches its size. */
static int place_buffers(Plan *plan, Stage *stage) {
    IntVec *born = arena_array(plan->arena, IntVec, stage->steps.count),
           *dead = arena_array(plan->arena, IntVec, stage->steps.count);
    for (int i = 0; i < stage->buffers.count; i++) {
        const Placement *placement = &stage->buffers.items[i];
        const Buffer *buffer = plan_buffer(plan, placement->buffer);
        if (buffer->space == SPACE_COUNTERS) stage->bytes[SPACE_COUNTERS] = placement_bytes(plan, placement);
        if (!is_reused(plan, placement)) continue;
        vec_push(plan->arena, &born[placement->first_use], i);
        vec_push(plan->arena, &dead[placement->last_use], i);
    }
    Heap heaps[SPACE_CONSTANT + 1] = {0};
    int peak_at = 0;
    for (int position = 0; position < stage->steps.count; position++) {
        FOR_EACH (i, born[position]) {
            Placement *placement = &stage->buffers.items[*i];
            Space space = plan_buffer(plan, placement->buffer)->space;
            placement->offset = take(&heaps[space], placement_bytes(plan, placement));
            if (heaps[space].peak > stage->bytes[space]) peak_at = position;
            stage->bytes[space] = heaps[space].peak;
        }
        FOR_EACH (i, dead[position]) {
            const Placement *placement = &stage->buffers.items[*i];
            Gap gap = {placement->offset, placement->offset + placement_bytes(plan, placement)};
            give_back(plan->arena, &heaps[plan_buffer(plan, placement->buffer)->space], gap);
        }
    }
    return peak_at;
}

static bool refuse(Plan *plan, const Stage *stage, int position, int64_t bytes) {
    const Node *node = plan_node(plan, stage->steps.items[position]->node);
    error_at(plan->diag, node->pos, "the workspace needs %lld bytes, over the limit of %lld; its peak is at '%s'",
             (long long)bytes, (long long)plan->options.memory_limit, node->name);
    bool *listed = arena_array(plan->arena, bool, stage->buffers.count);
    for (int count = 0; count < LISTED_BUFFERS; count++) {
        const Placement *largest = NULL;
        FOR_EACH (placement, stage->buffers) {
            bool live =
                is_reused(plan, placement) && placement->first_use <= position && position <= placement->last_use;
            if (live && !listed[placement - stage->buffers.items] &&
                (!largest || placement_bytes(plan, placement) > placement_bytes(plan, largest)))
                largest = placement;
        }
        if (!largest) break;
        listed[largest - stage->buffers.items] = true;
        const Buffer *buffer = plan_buffer(plan, largest->buffer);
        note_at(plan->diag, buffer->node == NO_NODE ? node->pos : plan_node(plan, buffer->node)->pos,
                "'%s' is live there, with %lld bytes", buffer->name, (long long)placement_bytes(plan, largest));
    }
    return false;
}

bool allocate(Plan *plan) {
    for (int index = 0; index < plan->stage_count; index++) {
        Stage *stage = &plan->stages[index];
        find_lifetimes(plan, index);
        int peak_at = place_buffers(plan, stage);
        int64_t bytes = stage->bytes[SPACE_WORKSPACE] + stage->bytes[SPACE_SYMMETRIC];
        if (!plan->options.memory_limit || bytes <= plan->options.memory_limit) continue;
        if (plan->thrift == THRIFT_MOST) return refuse(plan, stage, peak_at, bytes);
        plan->thrift++;
        return plan->again = true;
    }
    return true;
}
