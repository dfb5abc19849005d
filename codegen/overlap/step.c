/* The step that runs collectives inside matmuls. Placing the two makes it. */
#include "codegen/matmul/hopper.h"
#include "codegen/overlap/collective.h"
#include "codegen/overlap/cost.h"

static int64_t compute_ns(const Plan *plan, const Step *step) {
    if (step->hoppers.count) return matmul_kind.compute_ns(plan, step);
    SiteShape site = shape_of_site(plan, step);
    return site_matmuls_ns(plan->target, &site);
}

static int64_t whole_ns(const Plan *plan, const Step *step) {
    SiteShape site = shape_of_site(plan, step);
    /* The kernel that sums a scatter's slots is a step of its own. */
    return site_ns(plan->target, &site, step->strategy) - final_sum_ns(plan->target, &site);
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    describe_collectives(plan, step, facts);
    sentence(facts, "hidden by %s (%s)", strategy_name(step->strategy), step->site->why);
    matmul_kind.describe(plan, step, facts);
}

const StepKindInfo collective_matmul_kind = {"collective_matmul", .compute_ns = compute_ns, .whole_ns = whole_ns,
                                             .emit = emit_matmul_step, .describe = describe};
