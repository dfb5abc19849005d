/* The plan for Graphviz, and its predicted timeline for Perfetto. */
#include "codegen/cost.h"
#include "codegen/emit.h"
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
    static const char *const colours[] = {"#d9ead3", "#cfe2f3", "#fce5cd", "#ead1dc", "#d9ead3"};
    Arena *arena = out->arena;
    StepFacts facts = describe_step(arena, plan, step);
    text_printf(out, "  step%d [fillcolor=\"%s\", label=\"", step->id, colours[step->kind]);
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

static void add_event(Text *out, const StepFacts *facts, int stage, int track, int64_t start_ns, int64_t duration_ns) {
    const char *name = track ? arena_printf(out->arena, "%s %s", facts->collective, facts->name) : facts->name;
    text_printf(out, ",\n  {\"ph\": \"X\", \"pid\": %d, \"tid\": %d, \"cat\": \"%s\", \"name\": %s, \"ts\": %s, ",
                stage, track, facts->kind, escape_json(out->arena, name), time_text(out->arena, start_ns));
    text_printf(out, "\"dur\": %s, \"args\": {\"why\": %s}}", time_text(out->arena, duration_ns),
                escape_json(out->arena, facts->why));
}

static void add_events(Text *out, const Plan *plan, int stage, const Step *step, int64_t start_ns) {
    StepFacts facts = describe_step(out->arena, plan, step);
    if (step->kind != STEP_COLLECTIVE) add_event(out, &facts, stage, 0, start_ns, step->duration_ns);
    if (!step_communicates(step)) return;
    int64_t link_ns =
        step->kind == STEP_COLLECTIVE ? step->duration_ns : min64(step_link_ns(plan, step), step->duration_ns);
    bool ends_with_step = step->kind == STEP_COLLECTIVE_MATMUL && step->site->scatters;
    add_event(out, &facts, stage, 1, start_ns + (ends_with_step ? step->duration_ns - link_ns : 0), link_ns);
}

void print_trace(Text *out, const Plan *plan) {
    text_add(out, "{\"displayTimeUnit\": \"ms\", \"traceEvents\": [");
    for (int s = 0; s < plan->stage_count; s++) {
        const Stage *stage = &plan->stages[s];
        text_printf(out,
                    "%s\n  {\"ph\": \"M\", \"pid\": %d, \"name\": \"process_name\", \"args\": {\"name\": \"%s, stage "
                    "%d (estimated)\"}}",
                    s ? "," : "", s, plan->graph->name, s);
        for (int track = 0; track < 2; track++)
            text_printf(out,
                        ",\n  {\"ph\": \"M\", \"pid\": %d, \"tid\": %d, \"name\": \"thread_name\", \"args\": "
                        "{\"name\": \"%s\"}}",
                        s, track, track ? "communication" : "compute");
        for (int i = 0; i < stage->steps.count && !stage->turns.count; i++)
            add_events(out, plan, s, stage->steps.items[i], stage->steps.items[i]->start_ns);
        FOR_EACH (turn, stage->turns) {
            Step *const *steps = &stage->steps.items[turn->first];
            for (int i = 0; i < turn->count; i++)
                add_events(out, plan, s, steps[i], turn->start_ns + max64(0, steps[i]->start_ns - steps[0]->start_ns));
        }
    }
    text_add(out, "\n]}\n");
}
