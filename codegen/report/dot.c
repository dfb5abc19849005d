/* The plan as a picture, for Graphviz. */
#include "codegen/report/describe.h"
#include "lib/escape.h"

enum { LISTED_NODES = 6 };

/* One line of a label. Graphviz reads backslashes and, in labels, HTML entities. */
static void add_label_line(Text *out, const char *text) {
    for (const char *c = escape_terminal(out->arena, text); *c; c++) {
        if (*c == '&')
            text_add(out, "&amp;");
        else
            text_printf(out, *c == '"' || *c == '\\' ? "\\%c" : "%c", *c);
    }
    text_add(out, "\\n");
}

static void add_port(Text *out, const Graph *graph, const char *id, int index, const Port *port) {
    text_printf(out, "  %s%d [shape=ellipse, fillcolor=white, label=\"", id, index);
    add_label_line(out, port->name);
    add_label_line(out,
                   arena_printf(out->arena, "%s%s", dtype_name(port->dtype), shape_text(out->arena, &port->shape)));
    if (graph->mesh.count) add_label_line(out, port_sharding_text(out->arena, &graph->mesh, port));
    text_add(out, "\"];\n");
}

static void add_step(Text *out, const Plan *plan, const Step *step) {
    static const char *const colours[2][2] = {{"#d9ead3", "#cfe2f3"}, {"#fce5cd", "#ead1dc"}};
    Arena *arena = out->arena;
    StepFacts facts = describe_step(arena, plan, step);
    text_printf(out, "  step%d [fillcolor=\"%s\", label=\"", step->id,
                colours[step->collectives.count > 0][step->matmuls.count > 0]);
    add_label_line(out, facts.kind);
    if (facts.collective) {
        const char *group = group_text(arena, plan, plan_node(plan, facts.collective_node));
        const char *how = facts.strategy ? arena_printf(arena, " by %s", strategy_name(facts.strategy)) : "";
        add_label_line(
            out, arena_printf(arena, "%s %s%s, %s", facts.collective, group, how, bytes_text(arena, facts.bytes_sent)));
    }
    Text nodes = {.arena = arena};
    for (int i = 0; i < facts.nodes.count && i <= LISTED_NODES; i++)
        text_printf(&nodes, "%s%s", i ? ", " : "",
                    i < LISTED_NODES ? plan_node(plan, facts.nodes.items[i])->name : "...");
    add_label_line(out, text_string(&nodes));
    text_add(out, "\"];\n");
}

static void add_edges(Text *out, const Plan *plan, const Step *step) {
    FOR_EACH (read, step->reads) {
        const Value *value = &plan->values[*read];
        const Node *node = plan_node(plan, *read);
        bool repeated = false;
        for (const int *earlier = step->reads.items; earlier < read; earlier++) repeated |= *earlier == *read;
        if (repeated || value->step == step) continue;
        if (value->step)
            text_printf(out, "  step%d -> step%d [label=\" %s%s\"];\n", value->step->id, step->id,
                        dtype_name(node->dtype), shape_text(out->arena, &node->shape));
        else if (node->op == OP_INPUT)
            text_printf(out, "  input%d -> step%d;\n", plan_buffer(plan, value->buffer)->argument, step->id);
    }
}

void print_dot(Text *out, const Plan *plan) {
    const Graph *graph = plan->graph;
    text_printf(out,
                "digraph \"%s\" {\n  node [shape=box, style=\"filled,rounded\", fontname=Helvetica, fontsize=11];\n",
                graph->name);
    text_add(out, "  edge [fontname=Helvetica, fontsize=9];\n");
    for (int i = 0; i < graph->inputs.count; i++) add_port(out, graph, "input", i, &graph->inputs.items[i]);
    FOR_EACH (step, plan->steps) {
        add_step(out, plan, *step);
        add_edges(out, plan, *step);
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        int node = graph->outputs.items[i].node;
        add_port(out, graph, "output", i, &graph->outputs.items[i]);
        while (!plan->values[node].buffer) node = plan_node(plan, node)->args[0];
        if (plan->values[node].step) text_printf(out, "  step%d -> output%d;\n", plan->values[node].step->id, i);
    }
    text_add(out, "}\n");
}
