/* NCCL moves dense buffers. Within one member's slot any order will do, so long as both ends have the same. */
#include "codegen/grouped/grouped.h"
#include "codegen/layout/place.h"

static bool has_slots(const Node *node) {
    return node->op == OP_ALL_GATHER || node->op == OP_REDUCE_SCATTER || node->op == OP_ALL_TO_ALL ||
           node->op == OP_EXCHANGE;
}

static int64_t slot_count(const Node *collective, const Shape *shape) {
    return has_slots(collective) ? shape->dims[0] : 1;
}

static int64_t slot_elements(const Node *collective) {
    return shape_elements(&collective->shape) / slot_count(collective, &collective->shape);
}

static Layout slot_order(const Node *collective, const Shape *shape, const Layout *layout) {
    Layout inner;
    DimLayout dims;
    int64_t slots = slot_count(collective, shape), elements = slot_elements(collective);
    if (!layout_by_dim(layout, shape, &dims) || !layout_of_slot(layout, slots, elements, &inner))
        return layout_row_major(elements);
    return inner;
}

static Layout in_slots(const Node *collective, const Shape *shape, const Layout *inner) {
    return layout_in_slots(inner, slot_count(collective, shape), slot_elements(collective));
}

static bool can_send(const Node *collective, const Shape *shape, const Layout *layout) {
    Layout inner = slot_order(collective, shape, layout), dense = in_slots(collective, shape, &inner);
    return layout_equal(layout, &dense);
}

typedef enum { CONTRACTED, FREE, BATCH, DIM_ROLES } DimRole; /* as a matmul likes them, innermost first */

static DimRole role_of(const Graph *graph, const Node *contraction, int side, int dim) {
    const Contraction *labels = contraction->attrs->contraction;
    int8_t label = (side ? labels->b : labels->a)[dim];
    if (!memchr(labels->result, label, (size_t)contraction->shape.rank)) return CONTRACTED;
    return memchr(side ? labels->a : labels->b, label, (size_t)graph_arg(graph, contraction, !side)->shape.rank) ? BATCH
                                                                                                                 : FREE;
}

/* What one step in memory is worth in the element's number. */
static int64_t innermost_step(const Layout *layout) {
    int64_t step = 1;
    for (int i = layout->count - 1; i >= 0 && layout->factors[i].stride != 1; i--) step *= layout->factors[i].size;
    return step;
}

void wish_for_gathered_operand(Plan *plan, int contraction, int side) {
    const Graph *graph = plan->graph;
    const Node *node = graph_node(graph, contraction), *operand = graph_arg(graph, node, side);
    Value *gather = &plan->values[operand->root];
    if (graph_node(graph, operand->root)->op != OP_ALL_GATHER || gather->layout) return;
    int64_t strides[MAX_DIMS], stride = 1, matrix = 1;
    for (DimRole role = CONTRACTED; role < DIM_ROLES; role++) {
        matrix = stride;
        for (int d = operand->shape.rank - 1; d >= 0; d--) {
            if (role_of(graph, node, side, d) != role) continue;
            strides[d] = stride;
            stride *= operand->shape.dims[d];
        }
    }
    Layout layout = layout_from_strides(&operand->shape, strides);
    for (const Node *view = operand; node_class(view) == CLASS_VIEW; view = graph_arg(graph, view, 0))
        if (!layout_before_view(view, &layout)) return;
    bool ends_in_batch = layout.count && layout.factors[layout.count - 1].stride >= matrix;
    if (dtype_is_fp8(operand->dtype) || ends_in_batch) gather->layout = keep_layout(plan, &layout);
}

void layout_for_collective(const Plan *plan, int collective, Layout *layout) {
    const Node *node = plan_node(plan, collective);
    const Value *result = &plan->values[collective];
    const Shape *shape = &graph_arg(plan->graph, node, 0)->shape;
    bool pinned = result->buffer && can_send(node, &node->shape, result->layout);
    Layout inner = pinned ? slot_order(node, &node->shape, result->layout) : slot_order(node, shape, layout);
    if (result->layout && !result->buffer) {
        Layout wished = slot_order(node, &node->shape, result->layout);
        if (innermost_step(&wished) != innermost_step(&inner)) inner = wished;
    }
    *layout = in_slots(node, shape, &inner);
}

static Operand place_source(Plan *plan, int collective) {
    const Node *node = plan_node(plan, collective);
    int use = node->args[0];
    Layout wanted = *plan->values[use].layout;
    layout_for_collective(plan, collective, &wanted);
    bool is_fetched = wants_exchange(plan, collective); /* by peers, a row at a time */
    if (is_fetched) wanted = layout_row_major(shape_elements(&plan_node(plan, use)->shape));
    Operand places[MAX_PLACES];
    int count = find_places(plan, use, places);
    for (int i = 0; i < count; i++)
        if (layout_equal(&places[i].layout, &wanted) && (!is_fetched || can_be_symmetric(plan, places[i].node)))
            return places[i];
    /* One copy is needed either way, and a gather's source is the smaller end. */
    for (int i = 0; i < count && node->op != OP_ALL_GATHER; i++)
        if (can_send(node, &plan_node(plan, use)->shape, &places[i].layout)) return places[i];
    return place_use(plan, use, &wanted, "NCCL needs it dense, with each member's part in one piece");
}

static Step *step_for(Plan *plan, int node, int source) {
    Site *site = plan->values[node].site;
    if (site && site->scatters && (!site->step || plan->values[source].step != site->step)) {
        plan->values[node].note = "the matmul before it cannot write its slots directly";
        site = NULL;
    }
    if (!site) return plan_add_step(plan, STEP_COLLECTIVE, node);
    if (!site->step) site->step = plan_add_step(plan, STEP_COLLECTIVE, node);
    if (site->scatters) site->step->kind = STEP_COLLECTIVE_MATMUL;
    site->step->site = site;
    return site->step;
}

static Buffer *buffer_of(const Plan *plan, int node) { return plan_buffer(plan, plan->values[node].buffer); }

bool can_be_symmetric(const Plan *plan, int node) {
    Space space = plan->values[node].buffer ? buffer_of(plan, node)->space : SPACE_WORKSPACE;
    return space == SPACE_WORKSPACE || space == SPACE_SYMMETRIC;
}

void make_symmetric(const Plan *plan, int node) { buffer_of(plan, node)->space = SPACE_SYMMETRIC; }

static void place_peer_sum(Plan *plan, int index, const Operand *source) {
    Value *value = &plan->values[index], *use = &plan->values[plan_node(plan, index)->args[0]];
    use->held_by = source->node;
    use->layout = keep_layout(plan, &source->layout);
    value->over_peers = true;
    value->made = MADE_IN_KERNEL;
}

bool place_collective(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Value *value = &plan->values[index];
    Operand source = place_source(plan, index);
    if (value->strategy && (!can_be_symmetric(plan, source.node) ||
                            (value->strategy == STRATEGY_PEER && !can_be_symmetric(plan, index)))) {
        value->strategy = STRATEGY_NONE;
        value->note = "peers cannot map an input or an output";
    }
    if (value->strategy) make_symmetric(plan, source.node);
    if (value->strategy == STRATEGY_KERNEL && node->op == OP_ALL_REDUCE) {
        place_peer_sum(plan, index, &source);
        return true;
    }
    Layout inner = slot_order(node, &graph_arg(plan->graph, node, 0)->shape, &source.layout);
    Layout layout = in_slots(node, &node->shape, &inner);
    Step *step = step_for(plan, index, source.node);
    vec_push(plan->arena, &step->collectives, (Collective){.node = index, .source = source.node});
    vec_push(plan->arena, &step->reads, source.node);
    place_result(plan, index, &layout, step);
    if (!value->site) step->strategy = value->strategy;
    if (value->strategy == STRATEGY_PEER) make_symmetric(plan, index);
    return true;
}
