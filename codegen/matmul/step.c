/* The step that runs a matmul with no collective inside it. */
#include "codegen/emit/traffic.h"
#include "codegen/layout/place.h"
#include "codegen/matmul/hopper.h"
#include "codegen/matmul/matmul.h"
#include "codegen/report/describe.h"
#include "codegen/thin/thin.h"

static bool accepts(const Node *node) { return node->op == OP_CONTRACT; }

static bool place(Plan *plan, int node) { return place_thin_matmul(plan, node) || place_contraction(plan, node); }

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
    int64_t ns = 0;
    FOR_EACH (hopper, step->hoppers) ns += hopper_ns(plan->target, &(*hopper)->work);
    return step->hoppers.count ? ns : matmul_step_ns(plan->target, plan->graph, step->matmuls.items[0]);
}

static void explain_matmul(StepFacts *facts, const Plan *plan, const Matmul *mm, const char *when) {
    sentence(facts, "%s'%s' is %lld call%s of [%lld, %lld] x [%lld, %lld]", when, plan_node(plan, mm->node)->name,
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

void describe_hopper(const Plan *plan, const HopperMatmul *hopper, StepFacts *facts) {
    const Product *first = hopper->products, *last = first + hopper->product_count - 1;
    sentence(facts, "one launch of wgmma makes '%s'", plan_node(plan, first->matmul->node)->name);
    if (last->matmul != first->matmul) text_printf(&facts->why, " and '%s'", plan_node(plan, last->matmul->node)->name);
    text_printf(&facts->why, ", in tiles of 128 x %d", hopper->work.tile_columns);
    list_form(facts, "wgmma");
    if (!hopper->epilogue) return;
    IntVec nodes = step_nodes(facts->why.arena, plan, hopper->epilogue);
    FOR_EACH (node, nodes) {
        list_node(facts, plan, *node);
        text_printf(&facts->why, "%s'%s'", node == nodes.items ? ", and computes " : ", ",
                    plan_node(plan, *node)->name);
    }
    text_add(&facts->why, " on its accumulators");
    list_form(facts, hopper->product_count > 1 ? "epilogue of two products" : "epilogue");
    if (hopper->body->reductions.count) list_form(facts, "maximum in an epilogue");
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    FOR_EACH (matmul, step->matmuls) {
        int node = (*matmul)->node;
        facts->flops += node_flops(plan->graph, plan_node(plan, node));
        for (; node != (*matmul)->holders[MM_D]; node = plan->values[node].last_user) list_node(facts, plan, node);
        list_node(facts, plan, node);
    }
    FOR_EACH (hopper, step->hoppers) describe_hopper(plan, *hopper, facts);
    FOR_EACH (matmul, step->matmuls)
        explain_matmul(facts, plan, *matmul, step->hoppers.count ? "without Hopper, " : "");
    const char *name = facts->name;
    (step->launches.count ? describe_launches : describe_operands)(plan, step, facts);
    facts->name = name;
}

const StepKindInfo matmul_kind = {"matmul",
                                  .accepts = accepts,
                                  .place = place,
                                  .overwrites_safely = overwrites_safely,
                                  .compute_ns = compute_ns,
                                  .emit = emit_matmul_step,
                                  .describe = describe};
