/* Cuts each slot of a collective matmul into pieces, where that is estimated to pay.
 *
 * When the link is the bottleneck, the last slot's matmul (or the first, in a scatter) is exposed. In a small group
 * that is a large part of the whole, and pieces shrink it, at the price of more steps. A piece must be one run of
 * memory in everything that travels, so the cut is along whichever of the batch, m and n is outermost there. */
#include "codegen/kinds.h"
#include "codegen/overlap/strategy.h"
#include "codegen/tuning.h"

enum { MOST_PIECES = 4, PIECE_MULTIPLE = 16 };

static bool travels(const Step *step, int holder) {
    FOR_EACH (collective, step->collectives)
        if (holder == (step->site->scatters ? collective->source : collective->node)) return true;
    return false;
}

static bool try_cut(const Step *step, Matmul *mm, int64_t *size, const int64_t strides[MM_OPERANDS], int64_t multiple,
                    int pieces) {
    if (*size % (pieces * multiple)) return false;
    for (int operand = 0; operand < MM_OPERANDS; operand++)
        if (mm->holders[operand] != NO_NODE && travels(step, mm->holders[operand]) &&
            (strides[operand] * *size != mm->slots.strides[operand] || mm->loop_count))
            return false;
    *size /= pieces;
    mm->pieces.count = pieces;
    for (int operand = 0; operand < MM_OPERANDS; operand++)
        mm->pieces.strides[operand] = mm->holders[operand] == NO_NODE ? 0 : strides[operand] * *size;
    return true;
}

static bool cut_matmul(const Step *step, Matmul *mm, int pieces) {
    const Matrix *x = mm->matrices;
    const int64_t by_batch[MM_OPERANDS] = {x[MM_A].batch, x[MM_B].batch, x[MM_D].batch, x[MM_C].batch};
    const int64_t by_m[MM_OPERANDS] = {x[MM_A].row, 0, x[MM_D].row, x[MM_C].row, 0, mm->row_scales, 0};
    const int64_t by_n[MM_OPERANDS] = {0, x[MM_B].column, 1, 1, 1, 0, mm->row_scales};
    return try_cut(step, mm, &mm->batch, by_batch, 1, pieces) ||
           try_cut(step, mm, &mm->m, by_m, PIECE_MULTIPLE, pieces) ||
           try_cut(step, mm, &mm->n, by_n, PIECE_MULTIPLE, pieces);
}

/* Leaves the step as it was if some matmul cannot be cut. */
static bool cut_step(Step *step, const Matmul *uncut, int pieces) {
    bool fits = true;
    for (int i = 0; i < step->matmuls.count; i++) {
        *step->matmuls.items[i] = uncut[i];
        fits &= pieces == 1 || cut_matmul(step, step->matmuls.items[i], pieces);
    }
    for (int i = 0; !fits && i < step->matmuls.count; i++) *step->matmuls.items[i] = uncut[i];
    return fits;
}

void choose_pieces(Plan *plan, Step *step) {
    if (step->strategy == STRATEGY_KERNEL) return;
    Matmul uncut[MAX_SITE_MATMULS];
    for (int i = 0; i < step->matmuls.count; i++) uncut[i] = *step->matmuls.items[i];
    int best = 1;
    int64_t best_ns = step_ns(plan, step);
    Text options = {.arena = plan->arena};
    text_add(&options, "1");
    for (int pieces = 2; pieces <= MOST_PIECES && cut_step(step, uncut, pieces); pieces *= 2) {
        int64_t ns = step_ns(plan, step);
        if (ns < best_ns) best = pieces;
        best_ns = min64(best_ns, ns);
        text_printf(&options, " %d", pieces);
    }
    if (options.length > 1)
        best =
            tuned_number(plan->options.tuning, best, options.data, "pieces by %s of %d slots, with %lld x %lld x %lld",
                         strategy_name(step->strategy), (int)uncut->slots.count, (long long)(uncut->batch * uncut->m),
                         (long long)uncut->n, (long long)uncut->k);
    cut_step(step, uncut, best);
}
