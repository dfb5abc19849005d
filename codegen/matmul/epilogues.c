/* Chooses, after fusion, the kernels whose work moves into the matmuls before them, on Hopper.
 *
 * A kernel joins the step of the last product that it reads, and of a second one of the same operand, as a gate needs.
 * It does so if it fits, and if one launch of tcc's own matmul is estimated quicker than what it replaces. Each matmul
 * of a `kernel` strategy or with groups that is left over gets a launch with no epilogue. Any other stays with
 * cuBLASLt. */
#include "codegen/grouped/grouped.h"
#include "codegen/steps.h"
#include "codegen/tuning.h"

enum { LIBRARY_POINTERS = 14 }; /* two products' operands, what a collective moves, and the counters */

typedef struct {
    Plan *plan;
    int *readers;          /* for each node: the steps that read it */
    const Matmul **makers; /* for each node: the matmul that writes it, while that could take an epilogue */
} Search;

static Step *step_of(const Plan *plan, int node) {
    return plan->values[node].step ? merged_step(plan->values[node].step) : NULL;
}

static bool overwrites_input(const Plan *plan, const Step *step) {
    FOR_EACH (node, step->writes)
        if (replaces_input(plan, plan->values[*node].buffer)) return true;
    return false;
}

static void offer_matmuls(Search *s, const Step *step) {
    if (step->site ? step->strategy != STRATEGY_KERNEL || step->site->scatters : overwrites_input(s->plan, step))
        return;
    FOR_EACH (matmul, step->matmuls) {
        Gemm gemm = matmul_gemm(s->plan->graph, *matmul);
        if ((*matmul)->grouping ? suits_hopper(s->plan, *matmul)
                                : !obstacle_in_types(s->plan, &gemm, &gemm) && !obstacle_in_layouts(s->plan, *matmul))
            s->makers[(*matmul)->holders[MM_D]] = *matmul;
    }
}

/* Work that waits for the backward pass must not move into the forward one. */
static bool run_together(const Plan *plan, const Step *kernel, const Matmul *matmul) {
    const Node *a = plan_node(plan, kernel->node), *b = plan_node(plan, matmul->node);
    return a->stage == b->stage && a->section == b->section && (is_recomputed(b) || a->backward == b->backward) &&
           (is_recomputed(b) || !is_recomputed(a) || b->backward);
}

static int find_products(const Search *s, const Step *kernel, const Matmul *products[MAX_PRODUCTS]) {
    const Plan *plan = s->plan;
    const Matmul *last = NULL, *partner = NULL;
    FOR_EACH (node, kernel->reads) {
        const Matmul *matmul = s->makers[*node];
        if (!matmul || !run_together(plan, kernel, matmul)) continue;
        if (!last || step_of(plan, *node)->level >= step_of(plan, last->holders[MM_D])->level) last = matmul;
    }
    if (!last) return 0;
    const Step *step = step_of(plan, last->holders[MM_D]);
    FOR_EACH (node, kernel->reads) {
        const Matmul *matmul = s->makers[*node];
        if (matmul && matmul != last && matmul->holders[MM_A] == last->holders[MM_A] &&
            run_together(plan, kernel, matmul) && step_of(plan, *node)->site == step->site)
            partner = matmul;
    }
    products[0] = last, products[1] = partner;
    return partner ? 2 : 1;
}

static bool is_result_of(const Matmul *const *products, int count, int node) {
    return node == products[0]->holders[MM_D] || node == products[count - 1]->holders[MM_D];
}

/* Within the launch, nothing that the steps write can be read but the products, and those only by the epilogue. */
static bool reads_too_early(const Plan *plan, Step *const *steps, const Matmul *const *products, int count) {
    FOR_EACH (node, steps[count]->reads)
        if (!is_result_of(products, count, *node) &&
            (step_of(plan, *node) == steps[0] || step_of(plan, *node) == steps[count - 1]))
            return true;
    for (int i = 0; i < count; i++)
        for (int operand = 0; operand < MM_OPERANDS; operand++)
            if (operand != MM_D && is_result_of(products, count, products[i]->holders[operand])) return true;
    return false;
}

static int64_t apart_ns(Plan *plan, const Step *kernel, const Matmul *const *products, int count) {
    int64_t ns = step_ns(plan, kernel);
    for (int i = 0; i < count; i++)
        ns += products[i]->slots.count || products[i]->grouping
                  ? hopper_ns(plan->target, &plain_hopper_matmul(plan, products[i])->work)
                  : matmul_step_ns(plan->target, plan->graph, products[i]);
    return ns;
}

static bool try_products(Search *s, Step *kernel, const Matmul *const *products, int count) {
    Plan *plan = s->plan;
    Step *steps[MAX_PRODUCTS + 1];
    for (int i = 0; i < count; i++) steps[i] = step_of(plan, products[i]->holders[MM_D]);
    steps[count] = kernel;
    int level = merged_level(steps, count + 1);
    if (level < 0 || reads_too_early(plan, steps, products, count)) return false;
    HopperMatmul *hopper = fit_epilogue(plan, kernel, products, count, s->readers);
    if (!hopper) return false;
    const Gemm *gemm = &hopper->work.slot;
    bool pays = hopper_ns(plan->target, &hopper->work) < apart_ns(plan, kernel, products, count);
    const char *choice = tuned(plan->options.tuning, pays ? "inside" : "apart", "inside apart",
                               "epilogue of %d instructions after %d of %s %lld x %lld x %lld",
                               hopper->work.instructions, hopper->product_count, dtype_name(gemm->dtype),
                               LL(hopper->work.slots * gemm->batch * gemm->m), LL(gemm->n), LL(gemm->k));
    if (!strcmp(choice, "apart")) return false;
    for (int i = 0; i < count; i++) s->makers[products[i]->holders[MM_D]] = NULL;
    Step *into = steps[count - 1];
    vec_push(plan->arena, &into->hoppers, hopper);
    absorb_step(plan, into, steps[0], level);
    absorb_step(plan, into, kernel, level);
    return true;
}

static void place_epilogue(Search *s, Step *kernel) {
    const Matmul *products[MAX_PRODUCTS];
    if (kernel->peer_sum || overwrites_input(s->plan, kernel) ||
        nest_buffers(kernel->nests.items[0]) > MAX_STEP_BUFFERS - LIBRARY_POINTERS)
        return;
    for (int count = find_products(s, kernel, products); count; count--)
        if (try_products(s, kernel, products, count)) return;
}

static bool has_launch(const Step *step, const Matmul *matmul) {
    FOR_EACH (hopper, step->hoppers)
        if ((*hopper)->products[0].matmul == matmul || (*hopper)->products[1].matmul == matmul) return true;
    return false;
}

static void tune_tile(const Plan *plan, HopperMatmul *hopper) {
    HopperWork *work = &hopper->work;
    if (hopper->fits_narrow && hopper->fits_wide)
        work->tile_columns = tuned_number(
            plan->options.tuning, work->tile_columns, "128 256", "columns of a tile for %d of %s %lld x %lld x %lld",
            work->products, dtype_name(work->slot.dtype), LL(work->slots * work->slot.batch * work->slot.m),
            LL(work->slot.n), LL(work->slot.k));
}

bool choose_epilogues(Plan *plan) {
    if (!uses_hopper(plan)) return true;
    Search s = {plan, arena_array(plan->arena, int, plan->graph->nodes.count),
                arena_array(plan->arena, const Matmul *, plan->graph->nodes.count)};
    link_steps(plan);
    sort_steps(plan);
    FOR_EACH (step, plan->steps) {
        admit_step(plan, *step);
        offer_matmuls(&s, *step);
        FOR_EACH (node, (*step)->reads) s.readers[*node]++;
    }
    FOR_EACH (step, plan->steps)
        if ((*step)->kind == STEP_KERNEL) place_epilogue(&s, *step);
    settle_steps(plan);
    FOR_EACH (step, plan->steps) {
        FOR_EACH (matmul, (*step)->matmuls) {
            bool is_own = (*matmul)->grouping ? suits_hopper(plan, *matmul) : (*step)->strategy == STRATEGY_KERNEL;
            if (!is_own || has_launch(*step, *matmul)) continue;
            HopperMatmul *plain = plain_hopper_matmul(plan, *matmul);
            vec_push(plan->arena, &(*step)->hoppers, plain);
        }
        FOR_EACH (hopper, (*step)->hoppers) tune_tile(plan, *hopper);
    }
    return true;
}
