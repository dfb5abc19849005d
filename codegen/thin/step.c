/* The step that runs a thin matmul: its time, and its description. */
#include "codegen/report/describe.h"
#include "codegen/thin/thin.h"
#include "ir/cost.h"

static int64_t flops_of(const Plan *plan, const ThinMatmul *thin) {
    int64_t flops = 0;
    FOR_EACH (p, thin->products) flops += node_flops(plan->graph, plan_node(plan, p->node));
    return flops;
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    const ThinMatmul *thin = step->thin;
    Dtype dtype = plan_node(plan, x_of(plan, thin->products.items))->dtype;
    return plan->target->launch_ns + max64(matmul_ns(plan->target, dtype, flops_of(plan, thin), 0),
                                           memory_ns(plan->target, thin->bytes_read + thin->bytes_written));
}

static void add_name(Arena *arena, const Plan *plan, IntVec *nodes, int node) {
    FOR_EACH (listed, *nodes)
        if (!strcmp(plan_node(plan, *listed)->name, plan_node(plan, node)->name)) return;
    vec_push(arena, nodes, node);
}

static void add_computed(Arena *arena, const Plan *plan, IntVec *nodes, const Body *body) {
    FOR_EACH (expr, body->exprs)
        if (expr->kind != EXPR_LOAD && expr->kind != EXPR_CONSTANT && plan_node(plan, expr->origin)->op != OP_INPUT)
            add_name(arena, plan, nodes, expr->origin);
}

IntVec thin_nodes(Arena *arena, const Plan *plan, const ThinMatmul *thin) {
    IntVec nodes = {0};
    int width;
    add_computed(arena, plan, &nodes, build_x(arena, plan, thin, &width));
    FOR_EACH (p, thin->products) {
        Weights weights;
        build_weights(arena, plan, p, thin->chunk, &weights);
        add_computed(arena, plan, &nodes, weights.body);
        add_name(arena, plan, &nodes, p->node);
    }
    FOR_EACH (part, thin->parts) add_computed(arena, plan, &nodes, build_epilogue(arena, plan, thin, part));
    FOR_EACH (epilogue, thin->epilogues) add_name(arena, plan, &nodes, epilogue->node);
    return nodes;
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    const ThinMatmul *thin = step->thin;
    const Launch *launch = step->launches.items;
    describe_launches(plan, step, facts);
    facts->name = plan_node(plan, step->node)->name;
    facts->nodes = thin_nodes(facts->why.arena, plan, thin);
    facts->flops = flops_of(plan, thin);
    list_form(facts, "thin matmul");
    FOR_EACH (p, thin->products)
        sentence(facts, "'%s' is [%lld, %lld] x [%lld, %lld]", plan_node(plan, p->node)->name, LL(p->tokens),
                 LL(p->depth), LL(p->depth), LL(p->columns));
    sentence(facts, "%lld block%s of %d threads stream the weights", LL(launch->blocks), launch->blocks > 1 ? "s" : "",
             launch->threads);
    if (thin->is_widened) {
        text_printf(&facts->why, ", and widen them in registers, %s at a time", thin->in_pairs ? "two" : "one");
        list_form(facts, thin->in_pairs ? "weights widened in pairs" : "weights widened singly");
    }
    if (thin->prologue.count) {
        sentence(facts, "each block takes the totals of '%s' itself",
                 plan_node(plan, view_root(plan->graph, x_of(plan, thin->products.items)))->name);
        list_form(facts, "totals in a prologue");
    }
    FOR_EACH (epilogue, thin->epilogues) {
        sentence(facts, "'%s' is computed from the sums", plan_node(plan, epilogue->node)->name);
        list_form(facts, epilogue->part.run               ? "epilogue of two columns"
                         : epilogue->part.range_count > 1 ? "epilogue of two products"
                                                          : "epilogue");
        if (plan->values[epilogue->node].updates) list_form(facts, "update in an epilogue");
    }
}

/* An epilogue is taken only if it is safe. */
static bool overwrites_safely(const Plan *plan, const Step *step, int input) {
    FOR_EACH (p, step->thin->products)
        if (plan->values[p->node].buffer == plan->values[input].buffer) return false;
    return true;
}

const StepKindInfo thin_matmul_kind = {"matmul", .overwrites_safely = overwrites_safely, .compute_ns = compute_ns,
                                       .emit = emit_thin_matmul, .describe = describe};
