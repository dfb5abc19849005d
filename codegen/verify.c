/* What each pass must leave true of the plan. A check holds from its pass to the end. */
#include "codegen/fuse/nest.h"
#include "codegen/kinds.h"

typedef struct {
    const Plan *plan;
    Arena *arena;
    int node; /* that a fault is about */
} Check;

static const char *check_values(Check *c) {
    const Plan *plan = c->plan;
    int *users = arena_array(c->arena, int, plan->graph->nodes.count);
    FOR_EACH (node, plan->graph->nodes)
        for (int a = 0; a < node->arg_count; a++) users[node->args[a]]++;
    for (c->node = 0; c->node < plan->graph->nodes.count; c->node++)
        if (plan->values[c->node].users != users[c->node]) return "its users are miscounted";
    return NULL;
}

static const char *check_layouts(Check *c) {
    const Plan *plan = c->plan;
    for (c->node = 0; c->node < plan->graph->nodes.count; c->node++) {
        const Value *value = &plan->values[c->node];
        if (!value->layout && value->made != MADE_ABSORBED) return "it has no layout";
        if (value->made == MADE_BY_STEP && (!value->buffer || !value->step)) return "it has no buffer or no step";
        if (value->buffer && layout_span(value->layout) * dtype_bytes(plan_node(plan, c->node)->dtype) >
                                 plan_buffer(plan, value->buffer)->bytes)
            return "it does not fit its buffer";
    }
    return NULL;
}

static const char *check_strategies(Check *c) {
    FOR_EACH (entry, c->plan->steps) {
        const Step *step = *entry;
        if (step->kind != STEP_COLLECTIVE_MATMUL) continue;
        c->node = step->node;
        if (!step->strategy || !step->matmuls.count || !step->collectives.count) return "it overlaps nothing";
        FOR_EACH (collective, step->collectives)
            if (step->strategy > STRATEGY_RING &&
                plan_buffer(c->plan, c->plan->values[collective->node].buffer)->space != SPACE_SYMMETRIC)
                return "peers cannot write to its destination";
    }
    return NULL;
}

static const char *check_nests(Check *c) {
    const Plan *plan = c->plan;
    FOR_EACH (entry, plan->steps) {
        const Step *step = *entry;
        c->node = step->node;
        if (step->merged_into || (step->kind == STEP_KERNEL) != (step->nests.count > 0)) return "its step is stale";
        FOR_EACH (read, step->reads) {
            const Value *value = &plan->values[c->node = *read];
            if (!value->buffer || (value->made != MADE_BEFORE && !value->step)) return "it is read but never written";
        }
        FOR_EACH (written, step->writes) {
            const Value *value = &plan->values[c->node = *written];
            if (!value->buffer || value->step != step) return "it does not know the step that writes it";
        }
    }
    return NULL;
}

static const char *check_bodies(Check *c) {
    FOR_EACH (step, c->plan->steps)
        FOR_EACH (nest, (*step)->nests) {
            c->node = (*step)->node;
            if (!(*nest)->body) return "its kernel has no body";
            if ((*nest)->tiling.shared_bytes > c->plan->target->shared_bytes_per_block)
                return "its kernel takes too much shared memory";
        }
    return NULL;
}

static const char *check_order(Check *c) {
    const Plan *plan = c->plan;
    for (int i = 0; i < plan->steps.count; i++) {
        c->node = plan->steps.items[i]->node;
        if (plan->steps.items[i]->id != i) return "its step has the wrong number";
        FOR_EACH (read, plan->steps.items[i]->reads) {
            const Step *maker = plan->values[c->node = *read].step;
            if (maker && maker->id > i) return "it is read before it is written";
        }
    }
    return NULL;
}

static const char *check_launches(Check *c) {
    FOR_EACH (step, c->plan->steps) {
        c->node = (*step)->node;
        if (!(*step)->launches.count && !(*step)->matmuls.count && !(*step)->collectives.count &&
            (*step)->kind != STEP_CALL)
            return "nothing runs it";
        FOR_EACH (launch, (*step)->launches)
            if (launch->buffer_count > MAX_STEP_BUFFERS) return "its kernel has too many buffers";
    }
    return NULL;
}

static bool collide(const Plan *plan, const Placement *a, const Placement *b) {
    return a->offset < b->offset + placement_stride(plan, b) * max64(1, b->copies) &&
           b->offset < a->offset + placement_stride(plan, a) * max64(1, a->copies);
}

/* Placements stand in the order of their first use. */
static const char *check_offsets(Check *c) {
    const Plan *plan = c->plan;
    FOR_EACH_OF (stage, plan->stages, plan->stage_count)
        FOR_EACH (a, stage->buffers) {
            const Buffer *buffer = plan_buffer(plan, a->buffer);
            if (buffer->space != SPACE_WORKSPACE && buffer->space != SPACE_SYMMETRIC) continue;
            c->node = stage->steps.items[a->first_use]->node;
            if (a->offset + buffer->bytes > stage->bytes[buffer->space]) return "a buffer lies outside its space";
            const Placement *end = stage->buffers.items + stage->buffers.count;
            for (const Placement *b = a + 1; b < end && b->first_use <= a->last_use; b++)
                if (plan_buffer(plan, b->buffer)->space == buffer->space && a->first_use <= b->last_use &&
                    collide(plan, a, b))
                    return "two live buffers overlap";
        }
    return NULL;
}

bool verify_plan(const Plan *plan, Progress progress, const char *pass) {
    static const char *(*const checks[])(Check *) = {
        [HAS_VALUES] = check_values,     [HAS_LAYOUTS] = check_layouts, [HAS_STRATEGIES] = check_strategies,
        [HAS_NESTS] = check_nests,       [HAS_BODIES] = check_bodies,   [HAS_ORDER] = check_order,
        [HAS_LAUNCHES] = check_launches, [HAS_OFFSETS] = check_offsets};
    Arena arena = {0};
    Check check = {plan, &arena, NO_NODE};
    const char *fault = NULL;
    for (Progress held = HAS_VALUES; held <= progress && !fault; held++) fault = checks[held](&check);
    arena_free(&arena);
    if (!fault) return true;
    const Node *node = plan_node(plan, check.node);
    return error_at(plan->diag, node->pos, "internal error: after the pass '%s', of '%s': %s", pass, node->name, fault);
}
