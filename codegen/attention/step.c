/* The step that runs one attend op. */
#include "codegen/attention/attention.h"
#include "codegen/report/describe.h"
#include "ir/cost.h"

enum { ATTENTION_SPEED = 45 }; /* percent of cuBLASLt's */

static bool accepts(const Node *node) { return node_class(node) == CLASS_ATTENTION; }

static int64_t compute_ns(const Plan *plan, const Step *step) {
    const Target *target = plan->target;
    const Node *node = plan_node(plan, step->node);
    int64_t bytes = 0, ns = matmul_ns(target, graph_arg(plan->graph, node, 0)->dtype, node_flops(plan->graph, node), 0);
    FOR_EACH (read, step->reads) bytes += node_bytes(plan_node(plan, *read));
    return target->launch_ns + max64(ns * 100 / ATTENTION_SPEED, memory_ns(target, bytes));
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    const Node *node = plan_node(plan, step->node);
    AttentionTiling t;
    tile_attention(plan->target, plan->graph, node, &t);
    describe_launches(plan, step, facts);
    list_node(facts, plan, step->node);
    facts->flops = node_flops(plan->graph, node);
    sentence(facts, "flash attention in %lld blocks of %d threads; no score is stored, and masked tiles are skipped",
             LL(step->launches.items[0].blocks), step->launches.items[0].threads);
    list_form(facts, node->op == OP_ATTEND      ? "attention"
                     : node->op == OP_ATTEND_DQ ? "attention dq"
                                                : "attention dk dv");
    if (t.parts > 1) list_form(facts, node->op == OP_ATTEND ? "key splits" : "dk apart from dv");
    if (node->attrs->causal) list_form(facts, "causal");
    if (node->attrs->masked) list_form(facts, "masked");
}

const StepKindInfo attention_kind = {"kernel",
                                     .accepts = accepts,
                                     .place = place_attention,
                                     .add_inline_reads = read_mask_sources,
                                     .compute_ns = compute_ns,
                                     .emit = emit_attention,
                                     .describe = describe};
