#include "ir/verify.h"

static const char *node_fault(const Graph *graph, int index) {
    const Node *node = graph_node(graph, index);
    if (!node->attrs || !node->name) return "it has no attributes or no name";
    for (int i = 0; i < node->arg_count; i++)
        if (node->args[i] < 0 || node->args[i] >= index) return "an operand does not come before it";
    if (op_table[node->op].class == CLASS_COLLECTIVE && !graph->manual) return "it is a collective in a global graph";
    if (node->stage < 0 || node->stage >= (graph->pipeline.enabled ? graph->mesh.axes[graph->pipeline.axis].size : 1))
        return "its stage does not exist";
    if (node->root != (op_table[node->op].class == CLASS_VIEW ? graph_arg(graph, node, 0)->root : index))
        return "its root is stale";
    Node typed = *node;
    const char *wrong = infer_type(graph, &typed);
    if (wrong || (typed.dtype == node->dtype && shape_equal(&typed.shape, &node->shape))) return wrong;
    return arena_printf(graph->arena, "it is %s%s, but its operands make it %s%s", dtype_name(node->dtype),
                        shape_text(graph->arena, &node->shape), dtype_name(typed.dtype),
                        shape_text(graph->arena, &typed.shape));
}

static bool port_fits(const Graph *graph, const Port *port, bool is_input) {
    if (port->node < 0 || port->node >= graph->nodes.count || (graph->manual && port->sharding.is_auto)) return false;
    const Node *node = graph_node(graph, port->node);
    Shape shape = graph->manual ? port_local_shape(&graph->mesh, port) : port->shape;
    return (!is_input || node->op == OP_INPUT) && node->dtype == port->dtype && shape_equal(&node->shape, &shape);
}

bool graph_verify(const Graph *graph, const char *pass, Diag *diag) {
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        const char *fault = node_fault(graph, i);
        if (fault)
            return error_at(diag, node->pos, "internal error after %s, in node %d ('%s', %s): %s", pass, i,
                            node->name ? node->name : "?", op_table[node->op].name, fault);
    }
    for (int i = 0; i < graph->inputs.count + graph->outputs.count; i++) {
        bool is_input = i < graph->inputs.count;
        const Port *port = is_input ? &graph->inputs.items[i] : &graph->outputs.items[i - graph->inputs.count];
        if (!port_fits(graph, port, is_input))
            return error_at(diag, port->pos, "internal error after %s: '%s' does not fit its node", pass, port->name);
    }
    return true;
}
