/* The two passes that fill a thin matmul's launch. Once the statements are known, products of one x are joined and get
 * their prologue. Once each statement has a nest, and before any are fused, those that fit become epilogues. */
#include "codegen/sparse/sparse.h"
#include "codegen/steps.h"
#include "codegen/thin/thin.h"

enum { MOST_PRODUCTS = 4, MOST_WEIGHT_BUFFERS = 13, MOST_EPILOGUES = 12, SEARCHED_STEPS = 8 };

static bool run_together(const Plan *plan, int first, int second) {
    const Node *a = plan_node(plan, first), *b = plan_node(plan, second);
    return a->stage == b->stage && a->section == b->section && a->backward == b->backward && a->instance == b->instance;
}

static bool try_share(Plan *plan, Step *step, Step *into) {
    ThinMatmul *thin = into->thin;
    const ThinProduct *product = step->thin->products.items;
    if (thin->products.count == MOST_PRODUCTS ||
        (thin->products.count + 1) * thin->stream_count + thin->table_count > MOST_WEIGHT_BUFFERS ||
        !run_together(plan, step->node, into->node) || !have_one_x(plan, product, thin->products.items) ||
        strcmp(thin->weight_code, step->thin->weight_code) != 0)
        return false;
    vec_push(plan->arena, &thin->products, *product);
    plan->values[into->node = product->node].step = step->merged_into = into;
    return true;
}

bool choose_thin_prologues(Plan *plan) {
    StepVec launches = {0};
    FOR_EACH (step, plan->steps) {
        if (!(*step)->thin) continue;
        for (int i = launches.count - 1; i >= max64(0, launches.count - SEARCHED_STEPS) && !(*step)->merged_into; i--)
            try_share(plan, *step, launches.items[i]);
        if (!(*step)->merged_into) vec_push(plan->arena, &launches, *step);
    }
    settle_steps(plan);
    /* One's choice may add a statement, which another then reads. */
    FOR_EACH (step, launches) choose_prologue(plan, (*step)->thin);
    FOR_EACH (step, launches) {
        list_thin_accesses(plan, *step);
        FOR_EACH (node, (*step)->reads) plan->values[*node].readers++;
    }
    return true;
}

typedef struct {
    Plan *plan;
    int *readers;       /* for each node: the steps that read it from memory */
    StepVec *touching;  /* for each buffer that replaces an input: the steps that read it */
    int *visits, visit; /* for each step: the last search that reached it */
    StepVec pending;
} Search;

/* Levels rise along every dependency, so nothing at or below the earlier one's needs looking at. */
static bool depends_on(Search *s, Step *later, const Step *earlier) {
    s->pending.count = 0;
    vec_push(s->plan->arena, &s->pending, later);
    while (s->pending.count) {
        Step *step = merged_step(s->pending.items[--s->pending.count]);
        if (step == earlier) return true;
        if (step->level <= earlier->level || s->visits[step->id] == s->visit) continue;
        s->visits[step->id] = s->visit;
        FOR_EACH (before, step->before) vec_push(s->plan->arena, &s->pending, *before);
    }
    return false;
}

static void raise_levels(Search *s, Step *step) {
    FOR_EACH (before, step->before) step->level = (int)max64(step->level, merged_step(*before)->level + 1);
    s->pending.count = 0;
    vec_push(s->plan->arena, &s->pending, step);
    for (int next = 0; next < s->pending.count; next++) {
        const Step *raised = s->pending.items[next];
        FOR_EACH (after, raised->after) {
            Step *later = merged_step(*after);
            if (later->level > raised->level) continue;
            later->level = raised->level + 1;
            vec_push(s->plan->arena, &s->pending, later);
        }
    }
}

static bool can_be_epilogue(const Plan *plan, int statement) {
    const Node *node = plan_node(plan, statement);
    const Value *value = &plan->values[statement];
    if (is_whole_reduction(plan, statement) || value->over_peers) return false;
    if (node->op == OP_SCATTER) return statement_domain(plan, statement)->dims[node->attrs->dim] <= FEW_SCATTERED;
    return !value->alone || node->op == OP_DYNAMIC_UPDATE;
}

static bool reads_older(const Plan *plan, const Step *step, int written) {
    FOR_EACH (node, step->reads)
        if (*node < written && plan->values[*node].buffer == plan->values[written].buffer) return true;
    return false;
}

/* The launch will have to wait for all that the kernel does, and for the readers of any input that it overwrites. */
static bool makes_a_cycle(Search *s, Step *kernel, const Step *step) {
    const Plan *plan = s->plan;
    int buffer = plan->values[kernel->node].buffer;
    s->visit++;
    FOR_EACH (before, kernel->before)
        if (merged_step(*before) != step && depends_on(s, *before, step)) return true;
    FOR_EACH (reader, s->touching[buffer])
        if (reads_older(plan, *reader, kernel->node) &&
            (*reader == kernel ? !nest_overwrites_safely(plan, kernel->nests.items[0], buffer)
                               : depends_on(s, *reader, step)))
            return true;
    FOR_EACH (written, step->writes)
        if (buffer && plan->values[*written].buffer == buffer) return true;
    return false;
}

static int count_buffers(const Step *step, const Step *kernel) {
    return step->reads.count + step->writes.count + kernel->reads.count + 1;
}

static void absorb(Search *s, Step *kernel, Step *step) {
    Plan *plan = s->plan;
    FOR_EACH (node, kernel->reads) {
        bool is_own = plan->values[*node].step == step, is_listed = is_own;
        s->readers[*node] -= is_own;
        FOR_EACH (read, step->reads) is_listed |= *read == *node;
        if (!is_listed) vec_push(plan->arena, &step->reads, *node);
    }
    vec_push(plan->arena, &step->writes, kernel->node);
    plan->values[step->node = kernel->node].step = step;
    merge_steps(plan, step, kernel, step->level);
    raise_levels(s, step);
}

static void try_epilogue(Search *s, Step *kernel) {
    Plan *plan = s->plan;
    Step *step = NULL;
    FOR_EACH (node, kernel->reads) {
        Step *maker = plan->values[*node].step;
        if (maker && maker->thin && (!step || maker->level >= step->level)) step = maker;
    }
    if (step && step->thin->epilogues.count < MOST_EPILOGUES && can_be_epilogue(plan, kernel->node) &&
        run_together(plan, kernel->node, step->node) && count_buffers(step, kernel) <= MAX_STEP_BUFFERS &&
        !makes_a_cycle(s, kernel, step) && add_epilogue(plan, step, kernel))
        absorb(s, kernel, step);
}

/* Returns whether it is stored. */
static bool settle_result(Search *s, int node) {
    Plan *plan = s->plan;
    Value *value = &plan->values[node];
    bool is_stored = s->readers[node] || value->updates || plan_buffer(plan, value->buffer)->space == SPACE_ARGUMENT;
    value->made = is_stored ? MADE_BY_STEP : MADE_ABSORBED;
    if (!is_stored) value->buffer = NO_BUFFER;
    if (is_stored && !value->buffer) plan_give_buffer(plan, node);
    return is_stored;
}

bool choose_thin_epilogues(Plan *plan) {
    Search s = {plan, arena_array(plan->arena, int, plan->graph->nodes.count),
                arena_array(plan->arena, StepVec, plan->buffers.count),
                .visits = arena_array(plan->arena, int, plan->steps.count)};
    FOR_EACH (step, plan->steps) {
        admit_step(plan, *step);
        FOR_EACH (node, (*step)->reads) {
            int buffer = plan->values[*node].buffer;
            s.readers[*node]++;
            if (replaces_input(plan, buffer)) vec_push(plan->arena, &s.touching[buffer], *step);
        }
    }
    FOR_EACH (step, plan->steps)
        if ((*step)->kind == STEP_KERNEL) try_epilogue(&s, *step);
    FOR_EACH (step, plan->steps) {
        ThinMatmul *thin = (*step)->thin;
        if (!thin) continue;
        for (int i = 0; i < thin->products.count; i++)
            thin->stored |= (uint32_t)settle_result(&s, thin->products.items[i].node) << i;
        FOR_EACH (epilogue, thin->epilogues) epilogue->is_stored = settle_result(&s, epilogue->node);
        settle_parts(plan, thin);
    }
    FOR_EACH (step, plan->steps)
        if ((*step)->thin) list_thin_accesses(plan, *step);
    settle_steps(plan);
    return true;
}
