/* Gives a memory order to every value, and a buffer and a step to whatever a library reads or writes.
 *
 * Inputs and outputs are pinned, and an output lends its buffer to the value above it, which is then made in place.
 * Then, in order, each library op takes its operands as they lie or tells the kernel before it what to write, and each
 * other value follows the order of its operands. So rows gathered as (rank, batch, row) stay in that order through a
 * matmul, an activation and a second matmul, and are ready for the reduce-scatter with no copy. */
#include "codegen/kinds.h"
#include "codegen/layout/place.h"

static void pin(Plan *plan, const Port *port, int buffer) {
    int64_t strides[MAX_FILE_DIMS];
    Shape shape = port_local_shape(&plan->graph->mesh, port);
    port_strides(&plan->graph->mesh, port, strides);
    Layout layout = layout_from_strides(&shape, strides);
    Value *value = &plan->values[port->node];
    value->layout = keep_layout(plan, &layout);
    value->buffer = buffer;
}

static void pin_argument(Plan *plan, const Port *port, int argument) {
    pin(plan, port, plan->buffers.count);
    int64_t bytes = layout_span(plan->values[port->node].layout) * dtype_bytes(port->dtype);
    plan_add_buffer(plan, (Buffer){port->name, SPACE_ARGUMENT, bytes, .node = port->node, .argument = argument});
}

static bool lies_in(const Plan *plan, int use, int buffer, const Layout *layout) {
    Operand places[MAX_PLACES];
    if (!find_places(plan, plan_node(plan, use)->args[0], places)) return false;
    const Value *holder = &plan->values[places[0].node];
    return holder->buffer == buffer && (holder->made == MADE_BEFORE || holder->updates) &&
           layout_equal(&places[0].layout, layout);
}

/* Where one update follows another, from an input to the output that replaces it, all of them work in its buffer. */
static void chain_updates(Plan *plan, int last, int input) {
    for (int assigns = 0; assigns < 2; assigns++) {
        Layout layout = *plan->values[last].layout;
        int node = last;
        for (DimLayout dims; node != input; node = plan_node(plan, node)->args[0]) {
            const Node *link = plan_node(plan, node);
            Value *value = &plan->values[node];
            if (node != last && value->buffer) return;
            if (is_reordering(link) ? !layout_before_view(link, &layout)
                                    : !is_update(link) || !layout_by_dim(&layout, &link->shape, &dims))
                return;
            if (!assigns || !is_update(link) || node == last) continue;
            value->buffer = plan->values[input].buffer;
            value->layout = keep_layout(plan, &layout);
            value->made = MADE_IN_KERNEL;
        }
        if (!layout_equal(&layout, plan->values[input].layout)) return;
    }
}

static void pin_output(Plan *plan, int index) {
    const Graph *graph = plan->graph;
    const Port *output = &graph->outputs.items[index];
    Value *value = &plan->values[output->node];
    value->note = "it is an output, and its value lies in another buffer or another order";
    if (output->alias < 0) {
        pin_argument(plan, output, graph->inputs.count + index);
    } else {
        const Value *input = &plan->values[graph->inputs.items[output->alias].node];
        value->layout = input->layout;
        if (lies_in(plan, output->node, input->buffer, input->layout)) return;
        value->buffer = input->buffer;
    }
    if (!plan->copied_aliases[index]) {
        int holder = lend_buffer(plan, output->node);
        if (output->alias >= 0 && is_update(plan_node(plan, holder)))
            chain_updates(plan, holder, graph->inputs.items[output->alias].node);
        return;
    }
    int staged = plan_node(plan, output->node)->args[0];
    value->made = plan->values[staged].made = MADE_IN_KERNEL;
    value->alone = true;
    value->note = "the input that it replaces is still needed when it is computed";
    plan->values[staged].layout = value->layout;
    plan_give_buffer(plan, staged);
}

/* A microbatch's part of an input is read where it lies, if it is as well aligned as the whole. */
static void place_microbatch(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Value *value = &plan->values[index];
    Operand places[MAX_PLACES];
    DimLayout dims;
    int dim = node->attrs->dim;
    if (value->buffer || !find_places(plan, node->args[0], places) || plan_node(plan, places[0].node)->op != OP_INPUT ||
        !layout_by_dim(&places[0].layout, &graph_arg(plan->graph, node, 0)->shape, &dims) ||
        dims.first[dim + 1] != dims.first[dim] + 1)
        return;
    Buffer part = *plan_buffer(plan, plan->values[places[0].node].buffer);
    Factor *cut = &dims.layout.factors[dims.first[dim]];
    cut->size = node->shape.dims[dim];
    part.microbatch_stride = cut->size * cut->stride * dtype_bytes(node->dtype);
    bool is_overwritten = false;
    FOR_EACH (output, plan->graph->outputs) is_overwritten |= output->alias == part.argument;
    if (is_overwritten || !part.microbatch_stride || part.microbatch_stride % 16) return;
    Layout layout = {.offset = dims.layout.offset};
    for (int f = 0; f < dims.layout.count; f++) layout_append(&layout, dims.layout.factors[f]);
    part.bytes = layout_span(&layout) * dtype_bytes(node->dtype);
    value->layout = keep_layout(plan, &layout);
    value->buffer = plan_add_buffer(plan, part);
    value->made = MADE_BEFORE;
}

static void pin_ports(Plan *plan) {
    const Graph *graph = plan->graph;
    plan->buffers.count = 0;
    plan_add_buffer(plan, (Buffer){.name = "", .node = NO_NODE});
    for (int i = 0; i < graph->inputs.count; i++) {
        pin_argument(plan, &graph->inputs.items[i], i);
        plan->values[graph->inputs.items[i].node].made = MADE_BEFORE;
    }
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (node->op != OP_CONSTANT || !node->attrs->values) continue;
        Layout layout = layout_row_major(shape_elements(&node->shape));
        plan->values[i].layout = keep_layout(plan, &layout);
        plan->values[i].made = MADE_BEFORE;
        plan_give_buffer(plan, i);
        plan_buffer(plan, plan->values[i].buffer)->space = SPACE_CONSTANT;
    }
    for (int i = 0; i < graph->outputs.count; i++) pin_output(plan, i);
}

static bool is_row_major(const Layout *layout) {
    return !layout->offset && (!layout->count || (layout->count == 1 && layout->factors[0].stride == 1));
}

/* The operand whose order an elementwise op follows: a full-sized one, and one with an order of its own if any has. */
static int leading_operand(const Plan *plan, const Node *node) {
    int leading = node->args[0];
    for (int i = node->arg_count - 1; i >= 0; i--) {
        int arg = node->args[i];
        if (shape_elements(&plan_node(plan, arg)->shape) < shape_elements(&node->shape)) continue;
        bool too_small = shape_elements(&plan_node(plan, leading)->shape) < shape_elements(&node->shape);
        if (too_small || is_row_major(plan->values[leading].layout)) leading = arg;
    }
    return leading;
}

static const Layout *follow_operands(Plan *plan, const Node *node) {
    int64_t elements = shape_elements(&node->shape);
    Layout layout = layout_row_major(elements);
    if (!node->arg_count) return keep_layout(plan, &layout);
    int arg = node_class(node) == CLASS_ELEMENTWISE ? leading_operand(plan, node) : node->args[0];
    const Shape *from = &plan_node(plan, arg)->shape;
    const Layout *above = plan->values[arg].layout;
    if (is_row_major(above) && node->op != OP_TRANSPOSE)
        return shape_elements(from) == elements ? above : keep_layout(plan, &layout);

    Layout followed = layout_densify(above);
    Shape to = node->shape;
    if (node_class(node) == CLASS_REDUCTION) {
        to = *from;
        for (int d = 0; d < to.rank; d++) to.dims[d] = node->attrs->dims >> d & 1 ? 1 : to.dims[d];
    }
    bool follows = is_reordering(node)                ? layout_through_view(plan->graph, node, &followed)
                   : shape_elements(from) == elements ? node->op != OP_TAKE
                                                      : layout_resize(&followed, from, &to);
    DimLayout dims;
    if (follows && layout_by_dim(&followed, &node->shape, &dims)) layout = followed;
    return layout_equal(&layout, above) ? above : keep_layout(plan, &layout);
}

/* An update writes into a buffer that holds its base: the aliased input itself, or else a copy. */
static void place_update(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Value *value = &plan->values[index], *base = &plan->values[node->args[0]];
    bool in_place = value->buffer && lies_in(plan, node->args[0], value->buffer, value->layout);
    if (node->op == OP_DYNAMIC_UPDATE && !in_place) return;
    if (!value->buffer) plan_give_buffer(plan, index);
    if (value->made == MADE_INLINE) value->made = MADE_IN_KERNEL;
    value->updates = value->alone = true;
    if (in_place) return;
    base->made = MADE_IN_KERNEL;
    base->buffer = value->buffer;
    base->layout = value->layout;
    base->note = "the update after it works in place";
}

/* What matmuls read in chunks is written once, by one kernel or epilogue, and not by one for each. */
static void store_for_chunks(Plan *plan, const Node *slice) {
    Value *whole = &plan->values[slice->root];
    if (whole->buffer || whole->made != MADE_INLINE || !plan_node(plan, slice->root)->arg_count) return;
    Layout sliced =
        layout_row_major(shape_elements(&plan_node(plan, slice->root)->shape)); /* strides can cut any dim */
    whole->layout = keep_layout(plan, &sliced);
    whole->made = MADE_IN_KERNEL;
    plan_give_buffer(plan, slice->root);
}

bool choose_layouts(Plan *plan) {
    plan->steps.count = 0;
    pin_ports(plan);
    for (int i = 0; i < plan->graph->nodes.count; i++)
        for (int side = 0; side < 2 && plan_node(plan, i)->op == OP_CONTRACT; side++)
            wish_for_gathered_operand(plan, i, side);
    for (int i = 0; i < plan->graph->nodes.count; i++) {
        const Node *node = plan_node(plan, i);
        if (kind_for(node) && !kind_for(node)->place(plan, i)) return false;
        if (node->op == OP_MICROBATCH) place_microbatch(plan, i);
        if (node->op == OP_SLICE && node->attrs->soft) store_for_chunks(plan, node);
        if (plan->values[i].made == MADE_ABSORBED || plan->values[i].buffer) continue;
        plan->values[i].layout = follow_operands(plan, node);
    }
    for (int i = 0; i < plan->graph->nodes.count; i++)
        if (is_update(plan_node(plan, i))) place_update(plan, i);
    return true;
}
