/* Puts the steps in the one order in which every rank issues them.
 *
 * Work follows the graph's order, with four changes. What needs only inputs, and what is recomputed, waits until it
 * is wanted, so that it holds no memory before then. A collective starts as soon as its operand is there, or, if that
 * is an input, just early enough to hide behind the work before its user. A step that would wait for a collective
 * lets the next few go ahead of it. And a matmul that leads to no collective lets one that feeds a collective go first,
 * so as to hide it. */
#include "codegen/fuse/nest.h"
#include "codegen/overlap/collective.h"
#include "codegen/steps.h"

enum { LOOKAHEAD = 8, MOST_PREFETCH_STEPS = 24, MAX_GROUP = 16 };

typedef struct {
    Plan *plan;
    int count;
    int64_t *priority; /* by step id; the least goes first */
    bool *lazy;
    Step **order;
} Schedule;

static const Node *node_of(const Plan *plan, const Step *step) { return plan_node(plan, step->node); }

static bool goes_first(const Schedule *s, const Step *a, const Step *b) {
    Section first = node_of(s->plan, a)->section, second = node_of(s->plan, b)->section;
    if (first != second) return first < second;
    if (s->priority[a->id] != s->priority[b->id]) return s->priority[a->id] < s->priority[b->id];
    return a->node != b->node ? a->node < b->node : a->id < b->id;
}

static void heap_push(const Schedule *s, StepVec *heap, Step *step) {
    vec_push(s->plan->arena, heap, step);
    int at = heap->count - 1;
    for (; at && goes_first(s, step, heap->items[(at - 1) / 2]); at = (at - 1) / 2)
        heap->items[at] = heap->items[(at - 1) / 2];
    heap->items[at] = step;
}

static Step *heap_pop(const Schedule *s, StepVec *heap) {
    Step *top = heap->items[0], *last = heap->items[--heap->count];
    int at = 0;
    for (int child = 1; child < heap->count; at = child, child = 2 * at + 1) {
        child += child + 1 < heap->count && goes_first(s, heap->items[child + 1], heap->items[child]);
        if (!goes_first(s, heap->items[child], last)) break;
        heap->items[at] = heap->items[child];
    }
    heap->items[at] = last;
    return top;
}

static void order_by_priority(Schedule *s) {
    int *waiting = arena_array(s->plan->arena, int, s->count), placed = 0;
    StepVec ready = {0};
    FOR_EACH (step, s->plan->steps)
        if (!(waiting[(*step)->id] = (*step)->before.count)) heap_push(s, &ready, *step);
    while (ready.count) {
        Step *step = s->order[placed++] = heap_pop(s, &ready);
        FOR_EACH (later, step->after)
            if (!--waiting[(*later)->id]) heap_push(s, &ready, *later);
    }
}

/* A copy for an output stands at the end of the graph, but belongs with its value. */
static int place_in_graph(const Plan *plan, const Step *step) {
    if (!step->nests.count) return step->node;
    int place = 0;
    FOR_EACH (walk, step->nests.items[0]->walks)
        if (walk->kind == WALK_DOMAIN) place = (int)max64(place, view_root(plan->graph, walk->node));
    return place;
}

static bool is_lazy(const Schedule *s, const Step *step) {
    if (!step->after.count) return false;
    if (is_recomputed(node_of(s->plan, step))) return true;
    bool only_inputs = step->kind == STEP_KERNEL || is_transfer(step);
    FOR_EACH (earlier, step->before)
        only_inputs &= s->lazy[(*earlier)->id] && is_transfer(step) && (*earlier)->kind == STEP_KERNEL;
    return only_inputs;
}

/* plan->steps is in order of depth, so walking it backwards reaches a step after all that need it. */
static void defer_lazy_steps(Schedule *s, bool collectives_too) {
    for (int i = s->count - 1; i >= 0; i--) {
        const Step *step = s->plan->steps.items[i];
        if (!s->lazy[i] || (is_transfer(step) && !collectives_too)) continue;
        s->priority[i] = INT64_MAX;
        FOR_EACH (later, step->after) s->priority[i] = min64(s->priority[i], s->priority[(*later)->id]);
    }
}

static void first_priorities(Schedule *s) {
    FOR_EACH (entry, s->plan->steps) {
        Step *step = *entry;
        step->duration_ns = step_ns(s->plan, step);
        s->lazy[step->id] = is_lazy(s, step);
        s->priority[step->id] = place_in_graph(s->plan, step);
    }
    defer_lazy_steps(s, true);
    for (int i = s->count - 1; i >= 0 && !s->plan->options.unoptimised; i--) {
        const Step *step = s->plan->steps.items[i];
        bool only_feeds_collectives = step->kind == STEP_KERNEL && step->after.count;
        FOR_EACH (later, step->after) only_feeds_collectives &= is_transfer(*later) && !(*later)->after.count;
        if (!s->lazy[i] && (is_transfer(step) || only_feeds_collectives)) s->priority[i] = -1;
    }
}

static void prefetch(Schedule *s) {
    for (int i = 0; i < s->count; i++) s->priority[s->order[i]->id] = 2 * (int64_t)i;
    for (int i = 0; i < s->count; i++) {
        const Step *step = s->order[i];
        if (!is_transfer(step) || !s->lazy[step->id]) continue;
        int64_t needed = step->duration_ns * 3 / 2;
        int at = i;
        while (at > max64(0, i - MOST_PREFETCH_STEPS) && needed > 0) {
            const Step *passed = s->order[--at];
            if (node_of(s->plan, passed)->stage != node_of(s->plan, step)->stage) continue;
            needed -= is_transfer(passed) ? -passed->duration_ns : step_compute_ns(s->plan, passed);
        }
        s->priority[step->id] = 2 * (int64_t)at - 1;
    }
    defer_lazy_steps(s, false);
    order_by_priority(s);
}

/* What a step keeps from the others of its stage while it runs. */
enum { COMPUTE_STREAM, COLLECTIVE_STREAM, LINKS_IN_NODE, RESOURCES };

typedef struct {
    int64_t free_ns[RESOURCES];
} Clocks;

static bool crosses_only_the_network(const Plan *plan, const Step *step) {
    const Mesh *mesh = &plan->graph->mesh;
    bool only = is_transfer(step);
    FOR_EACH (collective, step->collectives) {
        const Node *node = plan_node(plan, collective->node);
        Group group =
            node->op == OP_SEND ? (Group){.axes = {1, {(int8_t)plan->graph->pipeline.axis}}} : node->attrs->group;
        only &= members_within_node(plan->target, mesh, &group) == 1 && group_spans_nodes(plan->target, mesh, &group);
    }
    return only;
}

static int64_t ready_ns(const Step *step, const bool *issued) {
    int64_t ns = 0;
    FOR_EACH (earlier, step->before) {
        if (!issued[(*earlier)->id]) return INT64_MAX;
        ns = max64(ns, (*earlier)->start_ns + (*earlier)->duration_ns);
    }
    return ns;
}

static void issue(const Plan *plan, Step *step, Clocks *clocks, bool *issued) {
    const bool holds[RESOURCES] = {!is_transfer(step), uses_collective_stream(step),
                                   step_communicates(step) && !crosses_only_the_network(plan, step)};
    step->start_ns = ready_ns(step, issued);
    for (int i = 0; i < RESOURCES; i++)
        if (holds[i]) step->start_ns = max64(step->start_ns, clocks->free_ns[i]);
    for (int i = 0; i < RESOURCES; i++)
        if (holds[i]) clocks->free_ns[i] = step->start_ns + step->duration_ns;
    issued[step->id] = true;
}

static bool feeds_transfer(const Step *step) {
    FOR_EACH (later, step->after)
        if (is_transfer(*later)) return true;
    return false;
}

static bool *find_steps_before_transfers(const Schedule *s) {
    bool *leads = arena_array(s->plan->arena, bool, s->count);
    for (int i = s->count - 1; i >= 0; i--)
        FOR_EACH (later, s->order[i]->after) leads[s->order[i]->id] |= is_transfer(*later) || leads[(*later)->id];
    return leads;
}

static int step_to_go_first(const Schedule *s, int next, const Clocks *clocks, const bool *issued,
                            const bool *leads_to_transfer) {
    const Step *first = s->order[next];
    const Node *own = node_of(s->plan, first);
    bool waits = ready_ns(first, issued) > clocks->free_ns[COMPUTE_STREAM];
    bool can_hide = (first->kind == STEP_MATMUL || first->thin) && !leads_to_transfer[first->id];
    if (is_transfer(first) || (!waits && !can_hide)) return next;
    for (int at = next + 1; at < s->count && at <= next + LOOKAHEAD; at++) {
        const Step *step = s->order[at];
        const Node *node = node_of(s->plan, step);
        if (node->stage != own->stage || node->section != own->section || is_recomputed(node)) continue;
        if (!step_communicates(step) && ready_ns(step, issued) <= clocks->free_ns[COMPUTE_STREAM] &&
            (waits || feeds_transfer(step)))
            return at;
        /* What a step that went ahead has made ready still starts at once. */
        if (is_transfer(step) && !s->lazy[step->id] && ready_ns(step, issued) != INT64_MAX) return at;
    }
    return next;
}

static void wait_late(Schedule *s, bool reorders) {
    Clocks *clocks = arena_array(s->plan->arena, Clocks, s->plan->stage_count);
    bool *issued = arena_array(s->plan->arena, bool, s->count);
    const bool *leads_to_transfer = find_steps_before_transfers(s);
    for (int next = 0; next < s->count; next++) {
        Clocks *own = &clocks[node_of(s->plan, s->order[next])->stage];
        int at = reorders ? step_to_go_first(s, next, own, issued, leads_to_transfer) : next;
        Step *step = s->order[at];
        for (; at > next; at--) s->order[at] = s->order[at - 1];
        issue(s->plan, s->order[next] = step, own, issued);
    }
}

static bool is_small_collective(const Plan *plan, const Step *step) {
    if (!is_transfer(step) || step->strategy || node_of(plan, step)->op == OP_SEND) return false;
    Link link = group_link(plan->target, &plan->graph->mesh, &node_of(plan, step)->attrs->group);
    int64_t largest = 0;
    FOR_EACH (collective, step->collectives)
        largest = max64(largest, node_bytes_sent(plan->graph, plan_node(plan, collective->node)));
    return largest <= max64(link.latency_ns * link.gb_per_s, 1024);
}

static bool joins_group(Plan *plan, Step *group, Step *step) {
    if (!is_small_collective(plan, group) || !is_small_collective(plan, step) || group->collectives.count >= MAX_GROUP)
        return false;
    if (node_of(plan, group)->stage != node_of(plan, step)->stage ||
        node_of(plan, group)->section != node_of(plan, step)->section)
        return false;
    FOR_EACH (earlier, step->before)
        if (*earlier == group || (*earlier)->merged_into == group) return false;
    FOR_EACH (collective, step->collectives) vec_push(plan->arena, &group->collectives, *collective);
    FOR_EACH (node, step->reads) vec_push(plan->arena, &group->reads, *node);
    FOR_EACH (node, step->writes) {
        vec_push(plan->arena, &group->writes, *node);
        plan->values[*node].step = group;
    }
    step->merged_into = group;
    group->duration_ns = step_ns(plan, group);
    return true;
}

static void group_small_collectives(Schedule *s) {
    StepVec *steps = &s->plan->steps;
    steps->count = 0;
    for (int i = 0; i < s->count; i++) {
        if (steps->count && !s->plan->options.unoptimised &&
            joins_group(s->plan, steps->items[steps->count - 1], s->order[i]))
            continue;
        s->order[s->order[i]->id = steps->count] = steps->items[steps->count] = s->order[i];
        steps->count++;
    }
    if (steps->count == s->count) return;
    s->count = steps->count;
    link_steps(s->plan);
    wait_late(s, false);
}

static void find_kept_slots(Plan *plan) {
    FOR_EACH (reader, plan->steps) {
        FOR_EACH (node, (*reader)->reads) {
            Step *maker = plan->values[*node].step;
            if (!maker || maker == *reader || maker->kind != STEP_COLLECTIVE_MATMUL || maker->site->scatters) continue;
            FOR_EACH (collective, maker->collectives) collective->keeps_own_slot |= collective->node == *node;
        }
    }
    FOR_EACH (step, plan->steps) {
        FOR_EACH (collective, (*step)->collectives) {
            bool overlapped = (*step)->kind == STEP_COLLECTIVE_MATMUL && !(*step)->site->scatters;
            Value *value = &plan->values[collective->node];
            collective->keeps_own_slot |= overlapped && plan_buffer(plan, value->buffer)->space == SPACE_ARGUMENT;
        }
    }
}

bool schedule(Plan *plan) {
    Arena *arena = plan->arena;
    int count = plan->steps.count;
    Schedule s = {plan, count, arena_array(arena, int64_t, count), arena_array(arena, bool, count),
                  arena_array(arena, Step *, count)};
    const Graph *graph = plan->graph;
    plan->stage_count = graph->pipeline.enabled ? graph->mesh.axes[graph->pipeline.axis].size : 1;
    plan->stages = arena_array(arena, Stage, plan->stage_count);
    find_kept_slots(plan);
    first_priorities(&s);
    order_by_priority(&s);
    bool reorders = !plan->options.unoptimised && plan->thrift < THRIFT_NO_PREFETCH;
    if (reorders) prefetch(&s);
    wait_late(&s, reorders);
    group_small_collectives(&s);
    if (graph->pipeline.enabled) return schedule_pipeline(plan);
    plan->stages[0].steps = plan->steps;
    return true;
}
