/* Once the matmuls are fitted to their layouts, gives each site the strategy that it chose, or the next that can serve.
 */
#include "codegen/layout/place.h"
#include "codegen/overlap/strategy.h"

static const char *obstacle_to_kernel(const Matmul *mm) {
    if (mm->loop_count) return "the matmul takes several calls for each slot";
    if (!mm->slots.strides[MM_D]) return "the slots add up";
    int64_t moves = 0;
    for (int operand = MM_A; operand <= MM_D; operand++) {
        const Matrix *matrix = &mm->matrices[operand];
        moves |= matrix->offset | max64(matrix->row, matrix->column) | matrix->batch | mm->slots.strides[operand];
    }
    return moves % 8 || mm->m == 1 || mm->n == 1 || mm->k == 1 ? "an operand's rows are not aligned to 16 bytes" : NULL;
}

static void hand_on(Plan *plan, Step *step, Strategy to, const char *fault) {
    step->site->why =
        arena_printf(plan->arena, "handed on, as %s cannot serve: %s", strategy_name(step->strategy), fault);
    step->strategy = to;
}

static void settle_strategy(Plan *plan, Step *step) {
    step->strategy = step->site->strategy;
    if (step->strategy <= STRATEGY_RING) return;
    FOR_EACH (collective, step->collectives) {
        if (can_be_symmetric(plan, collective->node)) continue;
        hand_on(plan, step, STRATEGY_RING, "peers cannot write to an output");
        return;
    }
    FOR_EACH (matmul, step->matmuls)
        if (step->strategy == STRATEGY_KERNEL && obstacle_to_kernel(*matmul))
            hand_on(plan, step, STRATEGY_PEER, obstacle_to_kernel(*matmul));
    FOR_EACH (collective, step->collectives) make_symmetric(plan, collective->node);
}

bool settle_overlap(Plan *plan) {
    FOR_EACH (step, plan->steps) {
        if (!(*step)->site) continue;
        if ((*step)->matmuls.count) {
            settle_strategy(plan, *step);
            choose_pieces(plan, *step);
            continue;
        }
        FOR_EACH (collective, (*step)->collectives)
            plan->values[collective->node].note = "its matmul cannot be cut into the members' slots";
    }
    return true;
}
