/* Adds up each stage's steps, and picks the stage that the report is about. */
#include "codegen/cost.h"

int step_repeats(const Plan *plan, const Step *step) {
    Section section = plan_node(plan, step->node)->section;
    return section == SECTION_FORWARD || section == SECTION_BACKWARD ? plan->graph->pipeline.microbatches : 1;
}

static void add_step(const Plan *plan, int stage, const Step *step, Totals *totals, int64_t *compute_ns) {
    int64_t repeats = step_repeats(plan, step), copied;
    bool receives = plan_node(plan, step->node)->op == OP_SEND && !step_sends_from(plan, step, stage);
    totals->kernels += repeats * (step->launches.count + step_copies(plan, step, &copied));
    totals->kernel_bytes += repeats * 2 * copied;
    if (step->kind == STEP_COLLECTIVE && step->strategy) { /* the runtime's own kernels */
        totals->kernels += repeats * (step->strategy == STRATEGY_PEER ? 2 : 1);
        totals->kernel_bytes += repeats * 2 * node_bytes(plan_node(plan, step->node));
    }
    FOR_EACH (launch, step->launches) totals->kernel_bytes += repeats * (launch->bytes_read + launch->bytes_written);
    totals->matmuls += step->matmuls.count;
    totals->collectives += step->collectives.count + !!step->peer_sum;
    totals->bytes_sent += receives ? 0 : repeats * step_bytes_sent(plan, step);
    *compute_ns += repeats * step_compute_ns(plan, step);
    totals->estimated_ns = max64(totals->estimated_ns, step->start_ns + step->duration_ns);
}

bool estimate(Plan *plan) {
    int64_t busiest_ns = -1, most_sent = -1;
    for (int index = 0; index < plan->stage_count; index++) {
        Stage *stage = &plan->stages[index];
        Totals *totals = &stage->totals;
        int64_t compute_ns = 0;
        FOR_EACH (step, stage->steps) add_step(plan, index, *step, totals, &compute_ns);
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
