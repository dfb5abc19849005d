/* Joins nests into kernels.
 *
 * Each statement starts as a nest of its own. In order of depth, a nest then joins those that compute what it reads or
 * that read the same tensor, the largest shared tensor first: that tensor's strides say which loop is which, whatever
 * views lie between. A join stands if some tiling suits all the statements and is estimated to be quicker than two.
 * Reductions are still whole here, so they have the loops of their neighbours. */
#include "codegen/fuse/nest.h"
#include "codegen/kinds.h"
#include "codegen/steps.h"

enum { RECENT_READERS = 4, MAX_LINKS = 6, MAX_KERNEL_OPERATIONS = 1200, SCRATCH_BUFFERS = 2, LINK_RATIO = 16 };

typedef struct {
    Step *steps[RECENT_READERS];
} Readers;

typedef struct {
    Step *other;
    int walk;
    int64_t bytes;
} Link;

typedef struct {
    Plan *plan;
    Readers *readers; /* for each node */
} Fusion;

static Nest *nest_of(const Step *step) { return step->nests.items[0]; }

typedef struct {
    bool alone, forward, recomputed;
    int peer_sums;
} Traits;

static Traits traits_of(const Plan *plan, const Nest *nest) {
    Traits traits = {0};
    FOR_EACH (walk, nest->walks) {
        if (walk->kind != WALK_DOMAIN) continue;
        const Node *node = plan_node(plan, walk->node);
        traits.alone |= plan->values[walk->node].alone;
        traits.recomputed |= is_recomputed(node);
        traits.peer_sums += plan->values[walk->node].over_peers;
        traits.forward |= !node->backward && !node->instance;
    }
    return traits;
}

const char *why_not_together(const Plan *plan, const Step *a, const Step *b) {
    const Node *node_a = plan_node(plan, a->node), *node_b = plan_node(plan, b->node);
    if (node_a->stage != node_b->stage || node_a->section != node_b->section)
        return "they run in different parts of the pipeline";
    Traits of_a = traits_of(plan, nest_of(a)), of_b = traits_of(plan, nest_of(b));
    if (of_a.peer_sums && of_b.peer_sums) return "each waits for its peers";
    if ((of_a.recomputed && of_b.forward) || (of_b.recomputed && of_a.forward))
        return "one is recomputed for the backward pass";
    return NULL;
}

static int matching_walk(const Nest *nest, const Walk *link) {
    int found = -1;
    for (int w = 0; w < nest->walks.count; w++) {
        const Walk *walk = &nest->walks.items[w];
        if (walk->node != link->node || walk->kind == WALK_DOMAIN || !walk->exact) continue;
        if (walk->kind == WALK_WRITE) return w;
        if (found < 0 && walk->offset == link->offset) found = w;
    }
    return found;
}

static const char *judge(Plan *plan, const Nest *a, const Nest *b, Nest *joined) {
    if (!joined) return "they walk their shared tensor in ways that do not line up";
    find_memory_walks(plan, joined);
    if (joined->operations > MAX_KERNEL_OPERATIONS || nest_buffers(joined) > MAX_STEP_BUFFERS - SCRATCH_BUFFERS)
        return "the kernel would be too long";
    FOR_EACH (walk, joined->walks)
        if (walk->kind == WALK_READ && plan->values[walk->statement].over_peers &&
            nest_find(joined, WALK_WRITE, walk->node))
            return "the peers read what one of them computes";
    if (!nest_overwrites_safely(plan, joined, 0)) return "one overwrites an input that the other reads elsewhere";
    const char *fault = tile_nest(plan, joined, (TilingRequest){0}, &joined->tiling);
    if (fault) return fault;
    const Target *target = plan->target;
    if (tiling_cost(target, &joined->tiling) > tiling_cost(target, &a->tiling) + tiling_cost(target, &b->tiling))
        return "one tiling for both would leave the GPU idle, or make the second stage large";
    return NULL;
}

/* On success the joined nest replaces the other step's. */
static const char *try_join(Plan *plan, Step *step, const Link *link) {
    Nest *own = nest_of(step), *other = nest_of(link->other);
    const char *fault = why_not_together(plan, step, link->other);
    if (fault) return fault;
    if (traits_of(plan, own).alone || traits_of(plan, other).alone) return "one updates a buffer in place";
    int level = merged_level((Step *[]){step, link->other}, 2),
        walk = matching_walk(other, &own->walks.items[link->walk]);
    if (level < 0) return "another step has to run between them";
    if (walk < 0 || !own->walks.items[link->walk].exact) return "one reads their shared tensor at computed positions";

    Nest *joined = nest_join(&plan->scratch, other, walk, own, link->walk);
    fault = judge(plan, other, own, joined);
    if (!fault) {
        Nest grown = *joined;
        grown.walks = other->walks;
        grown.walks.count = 0;
        FOR_EACH (kept, joined->walks) vec_push(plan->arena, &grown.walks, *kept);
        *other = grown;
        link->other->node = (int)max64(link->other->node, step->node);
        merge_steps(plan, link->other, step, level);
    }
    arena_reset(&plan->scratch);
    return fault;
}

/* Keeps the largest link to each other step, and the largest of those in order. */
static void offer(Link *links, int *count, Link link) {
    int at = 0;
    while (at < *count && links[at].other != link.other) at++;
    if (at == *count && *count < MAX_LINKS) links[(*count)++].bytes = -1;
    at = (int)min64(at, MAX_LINKS - 1);
    if (links[at].bytes >= link.bytes) return;
    for (; at && links[at - 1].bytes < link.bytes; at--) links[at] = links[at - 1];
    links[at] = link;
}

/* Only the newest statement's reads are followed: the others have had their turn. */
static int find_links(const Fusion *f, Step *step, int statement, Link *links) {
    const Nest *nest = nest_of(step);
    int count = 0;
    for (int w = 0; w < nest->walks.count; w++) {
        const Walk *walk = &nest->walks.items[w];
        if (walk->kind != WALK_READ || walk->statement != statement) continue;
        int64_t bytes = walk_bytes(f->plan, nest, walk);
        Step *maker = f->plan->values[walk->node].step;
        if (maker && maker->kind == STEP_KERNEL && merged_step(maker) != step)
            offer(links, &count, (Link){merged_step(maker), w, 2 * bytes});
        /* A shared scale or bias saves too little to be a reason. */
        for (int r = 0; r < RECENT_READERS && walk->loops && bytes * LINK_RATIO >= nest->tiling.traffic; r++) {
            Step *reader = f->readers[walk->node].steps[r];
            if (reader && merged_step(reader) != step) offer(links, &count, (Link){merged_step(reader), w, bytes});
        }
    }
    return count;
}

static void remember_reads(Fusion *f, Step *step, int statement) {
    FOR_EACH (walk, nest_of(step)->walks) {
        if (walk->kind != WALK_READ || walk->statement != statement) continue;
        Step **recent = f->readers[walk->node].steps;
        int at = 0;
        while (at < RECENT_READERS - 1 && recent[at] && merged_step(recent[at]) != step) at++;
        for (; at; at--) recent[at] = recent[at - 1];
        recent[0] = step;
    }
}

static void fuse_step(Fusion *f, Step *step) {
    Plan *plan = f->plan;
    int statement = step->node;
    for (bool joined = true; joined;) {
        Link links[MAX_LINKS];
        int count = find_links(f, step, statement, links);
        joined = false;
        for (int i = 0; i < count && !joined; i++) {
            const char *fault = try_join(plan, step, &links[i]);
            joined = !fault;
            if (joined) step = links[i].other;
            if (fault && !i) step->apart = (Apart){links[i].other, fault};
        }
    }
    remember_reads(f, step, statement);
}

static bool is_wanted(const Plan *plan, int node) {
    const Value *value = &plan->values[node], *second = &plan->values[value->second ? value->second : node];
    return value->buffer || value->readers || second->buffer || second->readers;
}

static bool add_kernel_steps(Plan *plan) {
    int library_steps = plan->steps.count;
    FOR_EACH (step, plan->steps)
        if (kind_of(*step)->add_inline_reads) kind_of(*step)->add_inline_reads(plan, *step);
    /* Backwards, so that a statement which turns out to have no reader is known before its nest is made. */
    for (int i = plan->graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = plan_node(plan, i);
        bool is_second = node->op == OP_RESULT && is_whole_reduction(plan, node->args[0]);
        if (plan->values[i].made != MADE_IN_KERNEL || is_second || !is_wanted(plan, i)) continue;
        Step *step = plan_add_step(plan, STEP_KERNEL, i);
        Nest *nest = nest_for(plan, i);
        vec_push(plan->arena, &step->nests, nest);
    }
    for (int first = library_steps, last = plan->steps.count - 1; first < last; first++, last--) {
        Step *kept = plan->steps.items[first];
        plan->steps.items[first] = plan->steps.items[last];
        plan->steps.items[last] = kept;
    }

    FOR_EACH (step, plan->steps) {
        const Node *node = plan_node(plan, (*step)->node);
        if (!(*step)->nests.count) continue;
        find_memory_walks(plan, nest_of(*step));
        const char *fault = tile_nest(plan, nest_of(*step), (TilingRequest){0}, &nest_of(*step)->tiling);
        if (fault)
            return error_at(plan->diag, node->pos, "'%s' does not fit the target %s: %s", node->name,
                            plan->target->name, fault);
    }
    return true;
}

static bool order_steps(Plan *plan) {
    link_steps(plan);
    return sort_steps(plan) == plan->steps.count ||
           error_at(plan->diag, (Pos){0}, "internal error: the steps depend on each other in a cycle");
}

bool make_nests(Plan *plan) {
    if (!add_kernel_steps(plan)) return false;
    settle_steps(plan);
    return order_steps(plan);
}

bool fuse(Plan *plan) {
    if (!order_steps(plan)) return false;
    Fusion f = {plan, arena_array(plan->arena, Readers, plan->graph->nodes.count)};
    FOR_EACH (step, plan->steps) {
        admit_step(plan, *step);
        if ((*step)->kind == STEP_KERNEL && !plan->options.unoptimised) fuse_step(&f, *step);
    }
    settle_steps(plan);
    FOR_EACH (step, plan->steps)
        FOR_EACH (node, (*step)->writes)
            if (!plan->values[*node].buffer) plan_give_buffer(plan, *node);
    return true;
}
