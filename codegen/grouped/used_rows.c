/* Buffers of tiles are sized for the worst routing, and the tiles in use come first. A kernel of whose results only
 * those tiles are ever read stops at their end. */
#include "codegen/fuse/nest.h"
#include "codegen/grouped/grouped.h"

enum { UNREAD, READ_WHOLE = -1 }; /* or else the route, which is never node 0 */

static int64_t slots_of(const Plan *plan, int route) { return routing_of(plan->graph, plan_node(plan, route)).slots; }

static int route_of(const Plan *plan, const Node *node, int operand) {
    const Node *route = route_behind(plan->graph, node, operand);
    return route ? (int)(route - plan->graph->nodes.items) : READ_WHOLE;
}

/* Its indices are from the first part of a route's table, which has each row's slot. */
static int route_of_take(const Plan *plan, const Node *take) {
    int route = route_of(plan, take, 1);
    if (route == READ_WHOLE || take->attrs->dim) return READ_WHOLE;
    const Node *part = NULL;
    for (const Node *view = graph_arg(plan->graph, take, 1); view->op != OP_ROUTE;
         view = graph_arg(plan->graph, view, 0))
        if (view->op != OP_RESHAPE) part = view;
    Routing r = routing_of(plan->graph, plan_node(plan, route));
    bool has_slots = part && part->op == OP_SLICE && part->shape.rank == 1 && part->attrs->step == 1 &&
                     part->attrs->start + part->shape.dims[0] <= r.rows;
    return has_slots && graph_arg(plan->graph, take, 0)->shape.dims[0] == r.slots ? route : READ_WHOLE;
}

/* How many equal runs of the result each come from the same run of this operand alone. */
static int64_t separate_runs(const Node *node, const Shape *operand) {
    int dims = 0;
    if (node->op == OP_RESHAPE || node->op == OP_RESULT) return shape_elements(&node->shape);
    if (node->op == OP_SLICE || node->op == OP_PAD || node->op == OP_CONCAT) dims = node->attrs->dim;
    if (node_class(node) == CLASS_REDUCTION && node->arg_count == 1 && node->attrs->dims)
        dims = __builtin_ctz(node->attrs->dims);
    if (node_class(node) == CLASS_ELEMENTWISE || node->op == OP_EXPAND)
        while (operand->rank == node->shape.rank && dims < operand->rank &&
               operand->dims[dims] == node->shape.dims[dims])
            dims++;
    return shape_elements_in(operand, 0, dims);
}

/* The route in whose used slots alone a node reads an operand, given that in which its own result is read. */
static int reads_by(const Plan *plan, const Node *node, int operand, int own) {
    switch (node->op) {
    case OP_GROUPED:
        return operand == GROUPED_X || operand == GROUPED_X_SCALES ? route_of(plan, node, GROUPED_GROUPS) : READ_WHOLE;
    case OP_GROUPED_OUTER: return operand < GROUPED_GROUPS ? route_of(plan, node, GROUPED_GROUPS) : READ_WHOLE;
    case OP_RETURN: return operand ? READ_WHOLE : route_of(plan, node, 1);
    case OP_TAKE: return operand ? READ_WHOLE : route_of_take(plan, node);
    default: break;
    }
    if (own <= UNREAD) return READ_WHOLE;
    return separate_runs(node, &graph_arg(plan->graph, node, operand)->shape) % slots_of(plan, own) ? READ_WHOLE : own;
}

/* For each node, the route in whose used slots alone it is read. */
static const int *find_readings(Plan *plan) {
    const Graph *graph = plan->graph;
    int *routes = arena_array(plan->arena, int, graph->nodes.count);
    FOR_EACH (port, graph->outputs) routes[port->node] = READ_WHOLE;
    for (int index = graph->nodes.count - 1; index >= 0; index--) {
        const Node *node = graph_node(graph, index);
        for (int i = 0; i < node->arg_count; i++) {
            int route = reads_by(plan, node, i, routes[index]), *known = &routes[node->args[i]];
            *known = *known == UNREAD || *known == route ? route : READ_WHOLE;
        }
    }
    return routes;
}

/* For each node, whether it comes after that route in any order of the steps, so that its kernel can read the table. */
static const bool *find_followers(Plan *plan, const int *routes) {
    bool *follows = arena_array(plan->arena, bool, plan->graph->nodes.count);
    for (int index = 0; index < plan->graph->nodes.count; index++) {
        const Node *node = plan_node(plan, index);
        for (int i = 0; i < node->arg_count && routes[index] > UNREAD; i++)
            follows[index] |= route_of(plan, node, i) == routes[index] ||
                              (follows[node->args[i]] && routes[node->args[i]] == routes[index]);
    }
    return follows;
}

/* A statement's loops are those of its result, or of an operand whose slots it keeps apart. */
static bool loops_over_slots(const Plan *plan, int statement, int route) {
    const Node *node = plan_node(plan, statement);
    return node_class(node) == CLASS_REDUCTION ? reads_by(plan, node, 0, route) == route
                                               : statement_domain(plan, statement) == &node->shape;
}

/* The group's first loops are the statement's outermost, down to the slots or to the group's end. */
static bool counts_slots(const Plan *plan, const Nest *nest, const LoopGroup *group, int statement, int64_t slots) {
    const Walk *domain = nest_find(nest, WALK_DOMAIN, statement);
    int64_t elements = shape_elements(statement_domain(plan, statement)), count = 1;
    for (int i = 0; i < group->count && count % slots; i++)
        if (domain->strides[group->loops[i]] * (count *= group->sizes[i]) != elements) return false;
    return count > 1;
}

static UsedRows used_rows_of(const Plan *plan, const Nest *nest, const int *routes, const bool *follows) {
    const Tiling *t = &nest->tiling;
    if (t->in_order || t->cluster || t->partial_bytes || t->key_bytes || t->words[SPAN_COLUMN] || t->words[SPAN_SCALAR])
        return (UsedRows){0};
    int route = UNREAD;
    bool is_later = false, by_rows = true, by_columns = t->column_groups > 1;
    FOR_EACH (walk, nest->walks) {
        if (walk->kind != WALK_WRITE || !walk->in_memory) continue;
        if (routes[walk->node] <= UNREAD || (route && routes[walk->node] != route)) return (UsedRows){0};
        route = routes[walk->node], is_later |= follows[walk->node];
        if (!loops_over_slots(plan, walk->statement, route)) return (UsedRows){0};
        by_rows &= counts_slots(plan, nest, &t->rows, walk->statement, slots_of(plan, route));
        by_columns &= counts_slots(plan, nest, &t->columns, walk->statement, slots_of(plan, route));
    }
    if (!is_later || !(by_rows || by_columns)) return (UsedRows){0};
    Routing r = routing_of(plan->graph, plan_node(plan, route));
    return (UsedRows){route, !by_rows, r.starts_at + r.groups, r.slots, min64(r.slots, r.expected_tiles * r.tile_rows)};
}

/* Each block first waits for a load, which a kernel of one wave would feel. */
static bool pays(const Plan *plan, const Nest *nest) {
    return 8 * nest->used.expected_slots < 7 * nest->used.slots && tiling_blocks(&nest->tiling) > plan->target->sms;
}

bool stop_at_used_rows(Plan *plan) {
    bool has_routes = false;
    FOR_EACH (step, plan->steps) has_routes |= (*step)->kind == STEP_ROUTING;
    if (!has_routes || plan->options.unoptimised) return true;
    const int *routes = find_readings(plan);
    const bool *follows = find_followers(plan, routes);
    FOR_EACH (entry, plan->steps) {
        Step *step = *entry;
        if (step->kind != STEP_KERNEL || step->peer_sum ||
            step->reads.count + step->writes.count + 3 > MAX_STEP_BUFFERS)
            continue;
        Nest *nest = step->nests.items[0];
        Tiling *t = &nest->tiling;
        nest->used = used_rows_of(plan, nest, routes, follows);
        if (!pays(plan, nest)) {
            nest->used = (UsedRows){0};
            continue;
        }
        vec_push(plan->arena, &step->reads, nest->used.route);
        /* Blocks enough for even routing. They take more tiles if there are more. */
        if (!nest->used.by_columns)
            t->row_groups = min64(t->row_groups, ceil_div(max64(1, expected_part(nest, t->rows.size)), t->tile_rows));
    }
    return true;
}
