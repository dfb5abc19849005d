#include "codegen/steps.h"

#include "codegen/fuse/nest.h"

enum { MAX_NEIGHBOURS = 256 };

void add_dependency(Plan *plan, Step *earlier, Step *later) {
    if (!earlier || earlier == later ||
        (earlier->after.count && earlier->after.items[earlier->after.count - 1] == later))
        return;
    vec_push(plan->arena, &earlier->after, later);
    vec_push(plan->arena, &later->before, earlier);
}

void link_steps(Plan *plan) {
    FOR_EACH (step, plan->steps) (*step)->before.count = (*step)->after.count = 0;
    FOR_EACH (step, plan->steps)
        FOR_EACH (node, (*step)->reads) add_dependency(plan, plan->values[*node].step, *step);
}

int sort_steps(Plan *plan) {
    int count = plan->steps.count, sorted = 0, *waiting = arena_array(plan->arena, int, count);
    Step **order = arena_array(plan->arena, Step *, count);
    FOR_EACH (step, plan->steps)
        if (!(waiting[(*step)->id] = (*step)->before.count)) order[sorted++] = *step;
    for (int next = 0; next < sorted; next++)
        FOR_EACH (later, order[next]->after)
            if (!--waiting[(*later)->id]) order[sorted++] = *later;
    int placed = sorted;
    FOR_EACH (step, plan->steps)
        if (waiting[(*step)->id]) order[placed++] = *step;
    for (int i = 0; i < count; i++) (plan->steps.items[i] = order[i])->id = i;
    return sorted;
}

Step *merged_step(Step *step) {
    Step *root = step;
    while (root->merged_into) root = root->merged_into;
    if (root != step) step->merged_into = root;
    return root;
}

void admit_step(Plan *plan, Step *step) {
    step->level = 0;
    step->after.count = 0;
    FOR_EACH (earlier, step->before) {
        Step *merged = merged_step(*earlier);
        step->level = (int)max64(step->level, merged->level + 1);
        vec_push(plan->arena, &merged->after, step);
    }
}

static bool is_among(Step *step, Step *const *steps, int count) {
    for (int i = 0; i < count; i++)
        if (merged_step(step) == steps[i]) return true;
    return false;
}

int merged_level(Step *const *steps, int count) {
    int level = 0;
    for (int i = 0; i < count; i++) {
        if (steps[i]->before.count + steps[i]->after.count > MAX_NEIGHBOURS) return -1;
        FOR_EACH (earlier, steps[i]->before)
            if (!is_among(*earlier, steps, count)) level = (int)max64(level, merged_step(*earlier)->level + 1);
    }
    for (int i = 0; i < count; i++)
        FOR_EACH (later, steps[i]->after)
            if (!is_among(*later, steps, count) && merged_step(*later)->level <= level) return -1;
    return level;
}

static void unite(Plan *plan, Step *owner, StepVec *list, const StepVec *more) {
    FOR_EACH (step, *more) vec_push(plan->arena, list, *step);
    int kept = 0;
    FOR_EACH (step, *list) {
        Step *merged = merged_step(*step);
        int seen = 0;
        while (seen < kept && list->items[seen] != merged) seen++;
        if (seen == kept && merged != owner) list->items[kept++] = merged;
    }
    list->count = kept;
}

void merge_steps(Plan *plan, Step *into, Step *from, int level) {
    from->merged_into = into;
    into->level = level;
    unite(plan, into, &into->before, &from->before);
    unite(plan, into, &into->after, &from->after);
}

void absorb_step(Plan *plan, Step *into, Step *from, int level) {
    if (from == into) return;
    FOR_EACH (matmul, from->matmuls) vec_push(plan->arena, &into->matmuls, *matmul);
    FOR_EACH (node, from->reads) vec_push(plan->arena, &into->reads, *node);
    FOR_EACH (node, from->writes) {
        vec_push(plan->arena, &into->writes, *node);
        plan->values[*node].step = into;
    }
    into->node = (int)max64(into->node, from->node);
    merge_steps(plan, into, from, level);
}

static void list_accesses(Plan *plan, Step *step, const Nest *nest) {
    FOR_EACH (walk, nest->walks) {
        Value *value = &plan->values[walk->node];
        if (walk->kind == WALK_WRITE) value->step = step;
        if (walk->kind == WALK_DOMAIN && value->over_peers) step->peer_sum = walk->node;
        if (!walk->leads) continue;
        vec_push(plan->arena, walk->kind == WALK_READ ? &step->reads : &step->writes, walk->node);
        int base = walk->kind == WALK_WRITE ? update_base(plan, walk->node) : NO_NODE;
        if (base != NO_NODE) vec_push(plan->arena, &step->reads, base);
    }
}

void settle_steps(Plan *plan) {
    int kept = 0;
    FOR_EACH (entry, plan->steps) {
        Step *step = *entry;
        if (step->merged_into) continue;
        plan->steps.items[step->id = kept++] = step;
        if (step->kind != STEP_KERNEL) continue;
        step->reads.count = step->writes.count = 0;
        FOR_EACH (nest, step->nests) list_accesses(plan, step, *nest);
    }
    plan->steps.count = kept;
}
