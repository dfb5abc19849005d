/* Adds up each stage's steps, and picks the stage that the report is about. */
#include "codegen/grouped/grouped.h"
#include "codegen/overlap/collective.h"
#include "codegen/thin/thin.h"

int step_repeats(const Plan *plan, const Step *step) {
    Section section = plan_node(plan, step->node)->section;
    return section == SECTION_FORWARD || section == SECTION_BACKWARD ? plan->graph->pipeline.microbatches : 1;
}

/* The bytes that each member sends, by position in the group; NULL if all send the same. */
static int64_t *bytes_by_member(Arena *arena, const Node *node, Strategy strategy) {
    int members = node->attrs->group.size;
    bool two_shot = node->op == OP_ALL_REDUCE && strategy == STRATEGY_PEER;
    if (node->op != OP_EXCHANGE && node->op != OP_REDUCE && node->op != OP_BROADCAST && !two_shot) return NULL;
    int64_t *sent = arena_array(arena, int64_t, members);
    int64_t bytes = node_bytes(node), part = two_shot_part(node);
    for (int m = 0; m < members && node->op != OP_EXCHANGE; m++) {
        if (two_shot)
            sent[m] = bytes + (members - 2) * max64(0, min64(part, bytes - m * part));
        else if ((m == node->attrs->root) == (node->op == OP_BROADCAST))
            sent[m] = bytes;
    }
    FOR_EACH_OF (t, node->attrs->transfers, node->attrs->transfer_count)
        if (t->from != t->to) sent[t->from] += t->rows * (bytes / node->shape.dims[0]);
    return sent;
}

typedef struct {
    const Plan *plan;
    int stage;
    Totals *totals;
    int64_t compute_ns;
    int64_t *ranks; /* what only some send; made when the first collective needs it */
} Tally;

static void add_collective(Tally *t, const Step *step, const Collective *collective, int64_t repeats) {
    const Plan *plan = t->plan;
    const Mesh *mesh = &plan->graph->mesh;
    const Node *node = plan_node(plan, collective->node);
    if (collective->keeps_own_slot && step->strategy != STRATEGY_RING) { /* the ring sends it to itself */
        t->totals->kernels += repeats;
        t->totals->kernel_bytes += repeats * 2 * node_bytes(plan_node(plan, node->args[0]));
    }
    if (step->kind == STEP_COLLECTIVE && step->strategy) { /* the runtime's own kernels */
        t->totals->kernels += repeats * (step->strategy == STRATEGY_PEER ? 2 : 1);
        t->totals->kernel_bytes += repeats * 2 * node_bytes(node);
    }
    Arena scratch = {0};
    const int64_t *sent = bytes_by_member(&scratch, node, step->strategy);
    if (sent && !t->ranks) t->ranks = arena_array(plan->arena, int64_t, mesh_ranks(mesh));
    for (int i = 0; sent && i < mesh_ranks(mesh); i++) {
        const Group *group = &node->attrs->group;
        t->ranks[group->ranks ? group->ranks[i] : i] +=
            repeats * sent[group->ranks ? i % group->size : group_position(mesh, group, i)];
    }
    bool receives = node->op == OP_SEND && !step_sends_from(plan, step, t->stage);
    if (!sent && !receives) t->totals->bytes_sent += repeats * node_bytes_sent(plan->graph, node);
    arena_free(&scratch);
}

static void add_step(Tally *t, const Step *step) {
    const Plan *plan = t->plan;
    Totals *totals = t->totals;
    int64_t repeats = step_repeats(plan, step);
    totals->kernels += repeats * step->launches.count;
    FOR_EACH (launch, step->launches) totals->kernel_bytes += repeats * (launch->bytes_read + launch->bytes_written);
    if (step->exchange)
        totals->bytes_sent += repeats * exchanged_bytes(plan, step, false);
    else
        FOR_EACH (collective, step->collectives) add_collective(t, step, collective, repeats);
    totals->depends_on_routing |= step->exchange != NULL;
    if (step->peer_sum) totals->bytes_sent += repeats * step_bytes_sent(plan, step);
    FOR_EACH (matmul, step->matmuls) {
        if (!has_portable_matmul(step)) break;
        totals->kernels += repeats;
        totals->matmul_kernels += repeats;
        for (int operand = 0; operand < MM_OPERANDS; operand++)
            if ((*matmul)->holders[operand] != NO_NODE)
                totals->kernel_bytes += repeats * node_bytes(plan_node(plan, (*matmul)->holders[operand]));
    }
    if (step->launches.count && plan->kernels.items[step->launches.items[0].kernel].maps)
        totals->matmul_kernels += repeats * (step->launches.count - step->fallbacks.count);
    totals->matmuls += step->thin ? step->thin->products.count : step->matmuls.count;
    totals->collectives += step->collectives.count + !!step->peer_sum;
    t->compute_ns += repeats * step_compute_ns(plan, step);
    totals->estimated_ns = max64(totals->estimated_ns, step->start_ns + step->duration_ns);
}

/* Returns the time that the stage would take if communication were free. */
static int64_t add_up_stage(const Plan *plan, int index) {
    Stage *stage = &plan->stages[index];
    Tally tally = {plan, index, .totals = &stage->totals};
    FOR_EACH (step, stage->steps) add_step(&tally, *step);
    int64_t most = 0;
    for (int rank = 0; tally.ranks && rank < mesh_ranks(&plan->graph->mesh); rank++)
        most = max64(most, tally.ranks[rank]);
    stage->totals.bytes_sent += most;
    return tally.compute_ns;
}

bool estimate(Plan *plan) {
    int64_t busiest_ns = -1, most_sent = -1;
    for (int index = 0; index < plan->stage_count; index++) {
        Stage *stage = &plan->stages[index];
        Totals *totals = &stage->totals;
        int64_t compute_ns = add_up_stage(plan, index);
        totals->stage = index;
        if (plan->graph->pipeline.enabled) totals->estimated_ns = plan->pipeline_ns;
        totals->exposed_comm_ns = max64(0, totals->estimated_ns - compute_ns);
        totals->workspace_bytes =
            stage->bytes[SPACE_WORKSPACE] + stage->bytes[SPACE_SYMMETRIC] + stage->bytes[SPACE_COUNTERS];
        if (totals->bytes_sent < most_sent || (totals->bytes_sent == most_sent && compute_ns <= busiest_ns)) continue;
        most_sent = totals->bytes_sent;
        busiest_ns = compute_ns;
        plan->busiest_stage = index;
    }
    return true;
}
