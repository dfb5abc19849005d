/* The steps that make a route, and that move rows by one. */
#include "codegen/grouped/grouped.h"
#include "codegen/layout/place.h"
#include "codegen/report/describe.h"

enum { WARPS = 4, PART_ROWS = 256, MOST_PARTS = 64 };

static bool accepts(const Node *node) { return node_class(node) == CLASS_ROUTING; }

static bool place(Plan *plan, int index) {
    place_densely(plan, plan_add_step(plan, STEP_ROUTING, index), 1, "routing takes dense rows");
    return true;
}

int held_operand(const Plan *plan, const Step *step, int operand) {
    return plan->values[plan_node(plan, step->node)->args[operand]].held_by;
}

Routing routing_for(const Plan *plan, const Node *moves) {
    return routing_of(plan->graph, route_behind(plan->graph, moves, 1));
}

int64_t row_bytes(const Node *moves) { return moves->shape.dims[1] * dtype_bytes(moves->dtype); }

/* For even routing. */
static Launch traffic(const Plan *plan, const Node *node) {
    if (node->op == OP_ROUTE)
        return (Launch){.bytes_read = node_bytes(graph_arg(plan->graph, node, 0)), .bytes_written = node_bytes(node)};
    Routing routing = routing_for(plan, node);
    int64_t used = min64(routing.slots, routing.expected_tiles * routing.tile_rows) * row_bytes(node);
    return (Launch){.bytes_read = min64(used, node_bytes(graph_arg(plan->graph, node, 0))),
                    .bytes_written = node->op == OP_DISPATCH ? used : node_bytes(node)};
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    const Node *node = plan_node(plan, step->node);
    Launch moved = traffic(plan, node);
    return plan->target->launch_ns * (node->op == OP_ROUTE ? 2 : 1) +
           memory_ns(plan->target, moved.bytes_read + moved.bytes_written);
}

static void add_launch(Emitter *e, Writer *w, Step *step, const char *name, int64_t warps, Launch launch) {
    KernelForm form = {name, {&step->node, 1, 1}, .solver = phrase(w, "tcc_%s", name), .header = "tcc_routing.cuh"};
    launch.blocks = ceil_div(warps, WARPS), launch.threads = 32 * WARPS;
    launch = finish_kernel(e, w, launch, &form);
    vec_push(e->plan->arena, &step->launches, launch);
}

static void emit_route(Emitter *e, Step *step) {
    Plan *plan = e->plan;
    const Node *node = plan_node(plan, step->node);
    Routing r = routing_of(plan->graph, node);
    int64_t part_rows = max64(PART_ROWS, round_up(ceil_div(r.rows, MOST_PARTS), 32)),
            parts = ceil_div(r.rows, part_rows);
    int counts = plan_add_buffer(plan, (Buffer){arena_printf(plan->arena, "%s counts", node->name), SPACE_WORKSPACE,
                                                4 * r.groups * parts, .node = NO_NODE});
    for (int assigns = 0; assigns < 2; assigns++) {
        Writer w = new_writer(plan);
        line(&w, "static constexpr int rows = %lld, group_count = %lld, parts = %lld, part_rows = %lld;", LL(r.rows),
             LL(r.groups), LL(parts), LL(part_rows));
        emit_pointer(&w, "groups", held_operand(plan, step, 0), 0, false);
        line(&w, "TCC_METHOD auto counts() const { return %s; }", buffer_parameter(&w, counts, "int32_t", !assigns));
        if (assigns) {
            line(&w,
                 "static constexpr int tile_rows = %lld, slots = %lld, rows_at = %lld, groups_at = %lld, starts_at = "
                 "%lld;",
                 LL(r.tile_rows), LL(r.slots), LL(r.rows_at), LL(r.groups_at), LL(r.starts_at));
            emit_pointer(&w, "table", step->node, 0, true);
        }
        add_launch(e, &w, step, assigns ? "assign_slots" : "count_groups", r.groups * parts,
                   assigns ? traffic(plan, node) : (Launch){0});
    }
}

static void emit(Emitter *e, Step *step) {
    Plan *plan = e->plan;
    const Node *node = plan_node(plan, step->node);
    if (node->op == OP_ROUTE) return emit_route(e, step);
    Routing r = routing_for(plan, node);
    Writer w = new_writer(plan);
    line(&w, "static constexpr int rows = %lld, row_bytes = %lld, each = %lld;", LL(node->shape.dims[0]),
         LL(row_bytes(node)),
         node->op == OP_DISPATCH ? LL(r.rows / graph_arg(plan->graph, node, 0)->shape.dims[0]) : 1);
    emit_pointer(&w, "sources", held_operand(plan, step, 1), node->op == OP_DISPATCH ? r.rows_at : 0, false);
    emit_pointer(&w, "from", held_operand(plan, step, 0), 0, false);
    emit_pointer(&w, "to", step->node, 0, true);
    add_launch(e, &w, step, "move_rows", node->shape.dims[0], traffic(plan, node));
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    const Node *node = plan_node(plan, step->node);
    describe_launches(plan, step, facts);
    list_node(facts, plan, step->node);
    list_form(facts, short_op_name(node->op));
    if (node->op != OP_ROUTE) {
        sentence(facts, node->op == OP_DISPATCH ? "copies rows into their tiles" : "copies rows out of their tiles");
        return;
    }
    Routing r = routing_of(plan->graph, node);
    sentence(facts,
             "sorts %lld rows into tiles of %lld for %lld groups: %lld tiles if they choose evenly, and at most %lld",
             LL(r.rows), LL(r.tile_rows), LL(r.groups), LL(r.expected_tiles), LL(r.tiles));
}

const StepKindInfo routing_kind = {"kernel",     .accepts = accepts,  .place = place, .compute_ns = compute_ns,
                                   .emit = emit, .describe = describe};
