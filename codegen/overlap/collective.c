#include "codegen/overlap/collective.h"

#include "codegen/fuse/body.h"
#include "codegen/layout/place.h"
#include "codegen/matmul/cost.h"

/* In percent of a copy engine's. */
enum {
    PEER_LOAD_SPEED = 70,
    ONE_SHOT_LATENCY = 300, /* a launch and two rounds of signals */
    TWO_SHOT_LATENCY = 430,
};

static int64_t bytes_sent_by(const Graph *graph, const Node *node, Strategy strategy) {
    bool one_shot = node->op == OP_ALL_REDUCE && strategy == STRATEGY_KERNEL;
    return one_shot ? (node->attrs->group.size - 1) * node_bytes(node) : node_bytes_sent(graph, node);
}

int64_t reduction_ns(const Target *target, const Graph *graph, const Node *node, Strategy strategy) {
    if (strategy == STRATEGY_NONE) return collective_ns(target, graph, node);
    int64_t read =
        strategy == STRATEGY_KERNEL ? (node->attrs->group.size - 1) * node_bytes(node) : node_bytes_sent(graph, node);
    int64_t latency =
        percent(target->copy_latency_ns, strategy == STRATEGY_KERNEL ? ONE_SHOT_LATENCY : TWO_SHOT_LATENCY);
    return transfer_ns((Link){percent(target->copy_gb_per_s, PEER_LOAD_SPEED), latency}, read);
}

/* More than one only where a row is too long to hold. */
static int peer_fetches(const Step *step) {
    const Body *body = step->nests.items[0]->body;
    for (int i = 0; i < body->exprs.count; i++)
        if (body->exprs.items[i].kind == EXPR_LOAD && body->exprs.items[i].constant.i && !body->held[i])
            return __builtin_popcount(body->needed_in[i]);
    return 1;
}

int64_t peer_sum_ns(const Plan *plan, const Step *step) {
    return peer_fetches(step) *
           reduction_ns(plan->target, plan->graph, plan_node(plan, step->peer_sum), STRATEGY_KERNEL);
}

int64_t step_bytes_sent(const Plan *plan, const Step *step) {
    int64_t bytes = step->peer_sum ? peer_fetches(step) *
                                         bytes_sent_by(plan->graph, plan_node(plan, step->peer_sum), STRATEGY_KERNEL)
                                   : 0;
    FOR_EACH (collective, step->collectives)
        bytes += bytes_sent_by(plan->graph, plan_node(plan, collective->node), step->strategy);
    return bytes;
}

int64_t two_shot_part(const Node *node) {
    return round_up(ceil_div(shape_elements(&node->shape), max64(1, node->attrs->group.size)), 16) *
           dtype_bytes(node->dtype);
}

/* A group pays one latency. */
int64_t step_link_ns(const Plan *plan, const Step *step) {
    int64_t ns = 0, latency = 0;
    FOR_EACH (collective, step->collectives) {
        const Node *node = plan_node(plan, collective->node);
        int64_t whole = collective_ns(plan->target, plan->graph, node);
        int64_t own =
            node->op == OP_SEND ? 0 : group_link(plan->target, &plan->graph->mesh, &node->attrs->group).latency_ns;
        ns += whole - own;
        latency = max64(latency, own);
    }
    return ns + latency;
}

void explain_collective(StepFacts *facts, const Plan *plan, const Step *step, const Collective *collective) {
    const Node *node = plan_node(plan, collective->node);
    sentence(facts, "%s %s: %s", collective_name(plan, collective->node), group_text(facts->why.arena, plan, node),
             node->why ? node->why : arena_printf(facts->why.arena, "'%s', as written", node->name));
    if (collective->keeps_own_slot) sentence(facts, "later steps read it too, so this rank's slot is copied in");
    const char *note = plan->values[collective->node].note;
    Strategy strategy = plan->values[collective->node].strategy;
    if (strategy)
        sentence(facts, "%s over peer memory (%s)", strategy == STRATEGY_KERNEL ? "one-shot" : "two-shot", note);
    else if (step->kind == STEP_COLLECTIVE && note)
        sentence(facts, "left to NCCL: %s", note);
}

void describe_collectives(const Plan *plan, const Step *step, StepFacts *facts) {
    facts->collective_node = step->collectives.items[0].node;
    facts->bytes_sent = step_bytes_sent(plan, step);
    FOR_EACH (collective, step->collectives) {
        list_node(facts, plan, collective->node);
        explain_collective(facts, plan, step, collective);
    }
}

static bool accepts(const Node *node) { return node_class(node) == CLASS_COLLECTIVE || node->op == OP_SEND; }

static int64_t whole_ns(const Plan *plan, const Step *step) {
    if (!step->strategy) return step_link_ns(plan, step);
    return reduction_ns(plan->target, plan->graph, plan_node(plan, step->node), step->strategy);
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    describe_collectives(plan, step, facts);
    describe_operands(plan, step, facts);
}

const StepKindInfo collective_kind = {"collective",         .is_transfer = true,
                                      .accepts = accepts,   .place = place_collective,
                                      .whole_ns = whole_ns, .describe = describe};
