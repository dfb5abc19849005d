/* The step that runs one attend op. */
#include "codegen/attention/attention.h"
#include "codegen/report/describe.h"
#include "ir/cost.h"

/* Percentages of cuBLASLt's speed. Hopper's were timed on an H100 with the prototypes of its kernels, not with them. */
enum { PORTABLE_SPEED = 45, HOPPER_SPEED = 84, HOPPER_FORWARD_SPEED_AT_64 = 55, HOPPER_BACKWARD_SPEED_AT_64 = 70 };

static bool accepts(const Node *node) { return node_class(node) == CLASS_ATTENTION; }

static int64_t speed(const Attention *a) {
    if (!has_hopper_form(a)) return PORTABLE_SPEED;
    int64_t padded = round_up(a->qk_size, 64) + round_up(a->v_size, 64);
    int whole = padded > 128               ? HOPPER_SPEED
                : a->node->op == OP_ATTEND ? HOPPER_FORWARD_SPEED_AT_64
                                           : HOPPER_BACKWARD_SPEED_AT_64;
    return whole * (a->qk_size + a->v_size) / padded;
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    const Target *target = plan->target;
    const Attention *a = step->attention;
    int64_t bytes = 0, ns = matmul_ns(target, a->dtype, node_flops(plan->graph, a->node), 0);
    int tensors = attention_tensors(a->node);
    /* Of a tensor's holder it reads only the tensor. A mask may have gaps, and Hopper's survey reads it first. */
    for (int i = 0; i < step->reads.count; i++)
        bytes += i < tensors
                     ? node_bytes(plan_node(plan, a->tensors[i].node))
                     : plan_buffer(plan, plan->values[step->reads.items[i]].buffer)->bytes * (1 + has_hopper_form(a));
    bytes += library_bytes_written(plan, step);
    return target->launch_ns + max64(ns * 100 / speed(a), memory_ns(target, bytes));
}

static void describe_portable(const Attention *a, StepFacts *facts, const char *when) {
    const AttentionTiling *t = &a->portable;
    sentence(facts, "%s%s in %lld blocks of %d threads", when,
             t->decodes ? "warps stream the keys that are seen," : "flash attention on mma.sync,", LL(t->blocks),
             32 * t->warps);
    if (a->node->op == OP_ATTEND && t->parts > 1)
        text_printf(&facts->why, "; the last of %d splits merges them", t->parts);
    if (*when) return;
    if (t->decodes) list_form(facts, "decode");
    if (t->parts > 1) list_form(facts, a->node->op == OP_ATTEND ? "key splits" : "dk apart from dv");
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    const Attention *a = step->attention;
    const Node *node = a->node;
    describe_launches(plan, step, facts);
    facts->name = plan->kernels.items[step->launches.items[step->launches.count - 1].kernel].name;
    list_node(facts, plan, step->node);
    facts->flops = node_flops(plan->graph, node);
    static const char *const passes[] = {"attention", "attention dq", "attention dk dv", "attention dbias",
                                         "attention dbias by keys"};
    list_form(facts, passes[node->op - OP_ATTEND]);
    sentence(facts, "no score is stored, and masked tiles are skipped");
    if (has_hopper_form(a)) {
        sentence(facts, "flash attention on wgmma, in %lld jobs with tiles of 128 x %d", LL(a->hopper.blocks),
                 a->hopper.tile_rows);
        list_form(facts, "wgmma");
    }
    if (step->launches.count > 1) {
        text_add(&facts->why, ", after a launch that surveys the mask");
        list_form(facts, "survey");
    }
    describe_portable(a, facts, has_hopper_form(a) ? "without Hopper, " : "");
    if (a->no_hopper) sentence(facts, "Hopper's kernel does not apply: %s", a->no_hopper);
    for (const Rows *rows = a->tensors + AT_K; rows <= a->tensors + AT_V; rows++) {
        if (rows->table == NO_NODE) continue;
        sentence(facts, "'%s' is read in place, by the table '%s'", plan_node(plan, rows->holder)->name,
                 plan_node(plan, rows->table)->name);
        list_form(facts, "pages");
    }
    if (node->attrs->causal) list_form(facts, "causal");
    if (node->attrs->masked) list_form(facts, "masked");
    if (node->attrs->biased) list_form(facts, "biased");
    if (node->attrs->softcap) list_form(facts, "capped");
    if (attend_operands(node).sinks) list_form(facts, "sinks");
}

const StepKindInfo attention_kind = {"kernel",
                                     .accepts = accepts,
                                     .place = place_attention,
                                     .add_inline_reads = add_attention_reads,
                                     .compute_ns = compute_ns,
                                     .emit = emit_attention,
                                     .describe = describe};
