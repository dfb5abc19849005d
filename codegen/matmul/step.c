/* The step that runs a matmul with no collective inside it. */
#include "codegen/layout/place.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/matmul.h"
#include "codegen/report/describe.h"

static bool accepts(const Node *node) { return node->op == OP_CONTRACT; }

/* Only as its addend. */
static bool overwrites_safely(const Plan *plan, const Step *step, int input) {
    (void)plan;
    const Matmul *matmul = step->matmuls.items[0];
    for (int operand = 0; operand < MM_OPERANDS; operand++)
        if (operand != MM_C && matmul->holders[operand] == input) return false;
    bool same = !memcmp(&matmul->matrices[MM_C], &matmul->matrices[MM_D], sizeof(Matrix));
    for (int i = 0; i < matmul->loop_count; i++)
        same &= matmul->loops[i].strides[MM_C] == matmul->loops[i].strides[MM_D];
    return same;
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    return matmul_step_ns(plan->target, plan->graph, step->matmuls.items[0]);
}

static void explain_matmul(StepFacts *facts, const Plan *plan, const Matmul *mm) {
    sentence(facts, "'%s' is %lld call%s of [%lld, %lld] x [%lld, %lld]", plan_node(plan, mm->node)->name,
             LL(matmul_calls(mm)), matmul_calls(mm) > 1 ? "s" : "", LL(mm->m), LL(mm->k), LL(mm->k), LL(mm->n));
    if (mm->batch > 1) text_printf(&facts->why, " in a batch of %lld", LL(mm->batch));
    if (mm->pieces.count) text_printf(&facts->why, ", with each slot in %lld pieces", LL(mm->pieces.count));
    if (mm->extent.total) text_add(&facts->why, ", without the padding of k");
    if (mm->holders[MM_C] != NO_NODE)
        text_printf(&facts->why, ", added to '%s'", plan_node(plan, mm->holders[MM_C])->name);
    if (mm->holders[MM_BIAS] != NO_NODE)
        text_printf(&facts->why, ", with the bias '%s'", plan_node(plan, mm->holders[MM_BIAS])->name);
    if (mm->gelu) text_add(&facts->why, ", then gelu");
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    FOR_EACH (matmul, step->matmuls) {
        int node = (*matmul)->node;
        facts->flops += node_flops(plan->graph, plan_node(plan, node));
        for (; node != (*matmul)->holders[MM_D]; node = plan->values[node].last_user) list_node(facts, plan, node);
        list_node(facts, plan, node);
        explain_matmul(facts, plan, *matmul);
    }
    describe_operands(plan, step, facts);
}

const StepKindInfo matmul_kind = {"matmul",
                                  .accepts = accepts,
                                  .place = place_contraction,
                                  .overwrites_safely = overwrites_safely,
                                  .compute_ns = compute_ns,
                                  .describe = describe};
