/* Moves a dispatch and a return into the Hopper kernel between them, where peers' memory can carry the rows. NCCL's
 * gather and scatter, which must be sized for the worst case, then run only as its fallback. */
#include "codegen/grouped/grouped.h"
#include "codegen/layout/place.h"
#include "codegen/steps.h"

enum { BAND_TILES = 8 }; /* of rows, which the first wave awaits and the last leaves to be sent */

static bool has_peers(const Plan *plan, const Node *collective) {
    Overlap wanted = plan->approach.strategy;
    return uses_hopper(plan) && (wanted == OVERLAP_AUTO || wanted == OVERLAP_KERNEL) &&
           collective->attrs->group.size <= MAX_PEERS &&
           !group_spans_nodes(plan->target, &plan->graph->mesh, &collective->attrs->group);
}

bool wants_exchange(const Plan *plan, int gather) {
    int consumer = sole_consumer(plan, gather);
    return plan_node(plan, gather)->op == OP_ALL_GATHER && consumer != NO_NODE &&
           plan_node(plan, consumer)->op == OP_DISPATCH && has_peers(plan, plan_node(plan, gather));
}

static bool is_lone(const Plan *plan, const Step *step, Op op) {
    return step && step->kind == STEP_COLLECTIVE && step->collectives.count == 1 &&
           plan_node(plan, step->node)->op == op && has_peers(plan, plan_node(plan, step->node));
}

static bool is_dense(const Plan *plan, int node) {
    Layout dense = layout_row_major(shape_elements(&plan_node(plan, node)->shape));
    return layout_equal(plan->values[node].layout, &dense);
}

static bool takes_exchange(const Plan *plan, const Step *step, const Node *moves, const Node *collective) {
    if (!step || step->kind != STEP_GROUPED_MATMUL || step->hoppers.count != 1) return false;
    const Matmul *mm = step->matmuls.items[0];
    const Node *product = plan_node(plan, mm->node);
    const Group *group = &collective->attrs->group,
                *other = step->exchange ? &plan_node(plan, step->collectives.items->node)->attrs->group : group;
    return !mm->grouping->by_depth &&
           route_behind(plan->graph, product, GROUPED_GROUPS) == route_behind(plan->graph, moves, 1) &&
           product->section == moves->section && product->section == collective->section &&
           axes_equal(&group->axes, &other->axes);
}

static bool join(Plan *plan, Step *matmul, Step *moves, Step *collective) {
    int level = merged_level((Step *[]){matmul, moves, collective}, 3), node = matmul->node;
    if (level < 0) return false;
    if (!matmul->exchange) matmul->exchange = arena_new(plan->arena, Exchange);
    vec_push(plan->arena, &matmul->collectives, collective->collectives.items[0]);
    absorb_step(plan, matmul, moves, level);
    absorb_step(plan, matmul, collective, level);
    matmul->node = node, matmul->strategy = STRATEGY_KERNEL;
    return true;
}

static void join_dispatch(Plan *plan, Step *moves) {
    const Node *node = plan_node(plan, moves->node);
    int gathered = held_operand(plan, moves, 0);
    Step *gather = plan->values[gathered].step;
    if (!is_lone(plan, gather, OP_ALL_GATHER) || !wants_exchange(plan, gathered)) return;
    int source = gather->collectives.items->source;
    if (!can_be_symmetric(plan, source) || !is_dense(plan, source)) return;
    FOR_EACH (later, moves->after) {
        Step *matmul = merged_step(*later);
        if (!takes_exchange(plan, matmul, node, plan_node(plan, gathered)) || matmul->exchange ||
            matmul->matmuls.items[0]->holders[MM_A] != moves->node || !join(plan, matmul, moves, gather))
            continue;
        matmul->exchange->dispatch = moves;
        make_symmetric(plan, source);
        return;
    }
}

static void join_return(Plan *plan, Step *moves) {
    int results = held_operand(plan, moves, 0);
    Step *matmul = plan->values[results].step, *scatter = moves->after.count == 1 ? moves->after.items[0] : NULL;
    if (!is_lone(plan, scatter, OP_REDUCE_SCATTER) || scatter->collectives.items->source != moves->node ||
        !can_be_symmetric(plan, scatter->node) || !is_dense(plan, scatter->node) ||
        !takes_exchange(plan, matmul, plan_node(plan, moves->node), plan_node(plan, scatter->node)) ||
        (matmul->exchange && matmul->exchange->homecoming))
        return;
    /* A tile's results must be the rows of that same tile. */
    const HopperMatmul *h = matmul->hoppers.items[0];
    const Access *stored = h->results;
    while (stored < h->results + h->result_count && stored->node != results) stored++;
    int64_t width = plan_node(plan, moves->node)->shape.dims[1];
    if (stored == h->results + h->result_count || h->sizes[BY_COLUMN] != width || stored->strides[BY_ROW] != width ||
        !join(plan, matmul, moves, scatter))
        return;
    matmul->exchange->homecoming = moves;
    make_symmetric(plan, scatter->node);
}

bool choose_exchanges(Plan *plan) {
    StepVec moves[2] = {{0}};
    FOR_EACH (step, plan->steps) {
        Op op = plan_node(plan, (*step)->node)->op;
        if ((*step)->kind == STEP_ROUTING && op != OP_ROUTE) vec_push(plan->arena, &moves[op == OP_RETURN], *step);
    }
    if (!moves[0].count && !moves[1].count) return true;
    link_steps(plan);
    sort_steps(plan);
    FOR_EACH (step, plan->steps) admit_step(plan, *step);
    FOR_EACH (step, moves[0]) join_dispatch(plan, *step);
    FOR_EACH (step, moves[1]) join_return(plan, *step);
    settle_steps(plan);
    return true;
}

static int64_t moved_bytes(const Plan *plan, const Step *step, const Step *moves, int64_t tiles) {
    if (!moves) return 0;
    const Node *node = plan_node(plan, moves->node);
    Routing routing = routing_for(plan, node);
    int64_t members = plan_node(plan, step->collectives.items->node)->attrs->group.size;
    int64_t rows = tiles ? min64(tiles * routing.tile_rows, routing.rows / members) : routing.rows;
    return rows * row_bytes(node) * (members - 1) / members;
}

int64_t exchanged_bytes(const Plan *plan, const Step *step, bool at_worst) {
    int64_t tiles = at_worst ? 0 : step->matmuls.items[0]->batch;
    return moved_bytes(plan, step, step->exchange->dispatch, tiles) +
           moved_bytes(plan, step, step->exchange->homecoming, tiles);
}

int64_t exposed_exchange_ns(const Plan *plan, const Step *step, int64_t compute_ns) {
    const Node *collective = plan_node(plan, step->collectives.items->node);
    Link link = group_link(plan->target, &plan->graph->mesh, &collective->attrs->group);
    int64_t ends = moved_bytes(plan, step, step->exchange->dispatch, BAND_TILES) +
                   moved_bytes(plan, step, step->exchange->homecoming, BAND_TILES);
    /* Each of the two barriers is a launch and a link's latency. */
    return 2 * plan->target->launch_ns + link.latency_ns +
           max64(transfer_ns(link, ends), transfer_ns(link, exchanged_bytes(plan, step, false)) - compute_ns);
}
