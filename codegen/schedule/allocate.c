/* Places each stage's buffers in its workspace, reusing the room of those that are dead.
 *
 * The runtime orders any two steps that touch the same bytes, so reuse is always safe, but too early a reuse would
 * make a kernel wait for a collective. A collective therefore keeps its buffers until it is estimated to be over. */
#include "codegen/kinds.h"
#include "runtime/listing/room.h"

enum { MOST_STEPS_IN_FLIGHT = 64, LISTED_BUFFERS = 8 };

int64_t placement_stride(const Plan *plan, const Placement *placement) {
    return round_up(plan_buffer(plan, placement->buffer)->bytes, TCC_ALIGNMENT);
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
        stage->steps.items[position]->steps_beside = over - position;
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

/* The runtime does the same again, so that generated files need no offsets. Returns the position of the peak. */
static int place_buffers(Plan *plan, Stage *stage) {
    tcc_tenant *tenants = arena_array(plan->arena, tcc_tenant, stage->buffers.count), *next = tenants;
    FOR_EACH (placement, stage->buffers) {
        Space space = plan_buffer(plan, placement->buffer)->space;
        if (space == SPACE_COUNTERS) stage->bytes[SPACE_COUNTERS] = placement_bytes(plan, placement);
        *next++ = (tcc_tenant){is_reused(plan, placement) ? placement_bytes(plan, placement) : 0,
                               space == SPACE_SYMMETRIC, placement->first_use, .last_use = placement->last_use};
    }
    tcc_room room;
    if (!tcc_house(tenants, stage->buffers.count, &room)) out_of_memory();
    for (int i = 0; i < stage->buffers.count; i++) stage->buffers.items[i].offset = tenants[i].offset;
    stage->bytes[SPACE_WORKSPACE] = room.bytes[0], stage->bytes[SPACE_SYMMETRIC] = room.bytes[1];
    return room.peak_at;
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
