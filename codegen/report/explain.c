/* The plan in words, for `tcc explain`, and as a listing, for `--emit ir`. */
#include "codegen/report/describe.h"
#include "lib/escape.h"

static void add_lines(Text *out, const char *indent, const char *lines) {
    while (*lines) {
        size_t length = strcspn(lines, "\n");
        text_printf(out, "%s%s\n", indent,
                    escape_terminal(out->arena, arena_printf(out->arena, "%.*s", (int)length, lines)));
        lines += length + (lines[length] != '\0');
    }
}

/* The passes say "(line 7)" or "(from line 7)", since no path may reach the generated code or the report. */
static const char *with_file(Arena *arena, const char *file, const char *words) {
    Text text = {.arena = arena};
    for (const char *at; file && (at = strstr(words, "line "));) {
        const char *number = at + strlen("line ");
        size_t digits = strspn(number, "0123456789");
        bool is_place = at > words && strchr("( ", at[-1]) && digits && number[digits] == ')';
        text_append(&text, words, (size_t)((is_place ? at : number) - words));
        if (is_place) text_printf(&text, "%s:", escape_terminal(arena, file));
        words = number;
    }
    text_add(&text, words);
    return text_string(&text);
}

static void add_ports(Text *out, const Graph *graph, const char *title, const Port *ports, int count) {
    Arena *arena = out->arena;
    text_printf(out, "\n%s\n", title);
    for (const Port *port = ports; port < ports + count; port++) {
        Shape local = port_local_shape(&graph->mesh, port);
        const char *type =
            arena_printf(arena, "%s: %s%s", port->name, dtype_name(port->dtype), shape_text(arena, &port->shape));
        if (graph->mesh.count)
            type = arena_printf(arena, "%s, sharded %s; a rank holds %s", type,
                                port_sharding_text(arena, &graph->mesh, port), shape_text(arena, &local));
        add_lines(out, "  ", type);
    }
}

static void add_step(Text *out, const Plan *plan, const Step *step, int number, const char *file) {
    Arena arena = {0};
    StepFacts facts = describe_step(&arena, plan, step);
    Text title = {.arena = &arena};
    text_printf(&title, "%d. %s %s (", number, facts.kind, facts.name);
    if (facts.bytes_sent) text_printf(&title, "sends %s, ", bytes_text(&arena, facts.bytes_sent));
    if (step->launches.count)
        text_printf(&title, "moves %s, ", bytes_text(&arena, facts.bytes_read + facts.bytes_written));
    text_printf(&title, "estimated %s us%s)", time_text(&arena, step->duration_ns),
                step_repeats(plan, step) > 1 ? ", for each microbatch" : "");
    add_lines(out, "  ", text_string(&title));
    if (step->launches.count) {
        Text nodes = {.arena = &arena};
        FOR_EACH (node, facts.nodes)
            text_printf(&nodes, "%s%s", nodes.length ? ", " : "computes ", plan_node(plan, *node)->name);
        add_lines(out, "       ", text_string(&nodes));
    }
    add_lines(out, "       ", with_file(&arena, file, text_string(&facts.why)));
    arena_free(&arena);
}

static void add_totals(Text *out, const Totals *totals) {
    Arena *arena = out->arena;
    text_printf(out, "\nTotals for a rank\n  kernel launches: %lld, moving %s\n", LL(totals->kernels),
                bytes_text(arena, totals->kernel_bytes));
    text_printf(out, "  matmuls: %lld\n  collectives: %lld, sending %s\n", LL(totals->matmuls), LL(totals->collectives),
                bytes_text(arena, totals->bytes_sent));
    text_printf(out, "  workspace: %s\n", bytes_text(arena, totals->workspace_bytes));
    text_printf(out, "  estimated time: %s us", time_text(arena, totals->estimated_ns));
    if (totals->collectives)
        text_printf(out, ", of which %s us is exposed communication", time_text(arena, totals->exposed_comm_ns));
    text_add(out, "\n");
}

void print_explanation(Text *out, const Plan *plan) {
    const Graph *graph = plan->graph;
    Text title = {.arena = out->arena};
    text_printf(&title, "%s on %d x %s", graph->name, mesh_ranks(&graph->mesh), plan->target->name);
    for (int i = 0; i < graph->mesh.count; i++)
        text_printf(&title, "%s%s = %d", i ? ", " : ": ", graph->mesh.axes[i].name, graph->mesh.axes[i].size);
    add_lines(out, "", text_string(&title));
    add_ports(out, graph, "Inputs", graph->inputs.items, graph->inputs.count);
    add_ports(out, graph, "Outputs", graph->outputs.items, graph->outputs.count);
    if (plan->notes.length) text_add(out, "\nShardings\n");
    add_lines(out, "  ", with_file(out->arena, plan->diag->file, text_string(&plan->notes)));
    for (int s = 0; s < plan->stage_count; s++) {
        const Stage *stage = &plan->stages[s];
        text_add(out, graph->pipeline.enabled ? arena_printf(out->arena, "\nSteps of stage %d\n", s) : "\nSteps\n");
        for (int i = 0; i < stage->steps.count; i++)
            add_step(out, plan, stage->steps.items[i], i + 1, plan->diag->file);
        add_totals(out, &stage->totals);
    }
}

static void add_value(Text *out, const Plan *plan, int index) {
    static const char *const made[] = {"inline", "given", "kernel", "step", "epilogue"};
    const Node *node = plan_node(plan, index);
    const Value *value = &plan->values[index];
    Text line = {.arena = out->arena};
    text_printf(&line, "%%%d %s = %s", index, node->name, op_table[node->op].name);
    for (int a = 0; a < node->arg_count; a++) text_printf(&line, " %%%d", node->args[a]);
    text_printf(&line, " : %s%s, %s", dtype_name(node->dtype), shape_text(out->arena, &node->shape), made[value->made]);
    if (value->step) text_printf(&line, " %d", value->step->id + 1);
    if (value->buffer) text_printf(&line, ", buffer %d as", value->buffer);
    for (int f = 0; value->buffer && f < value->layout->count; f++)
        text_printf(&line, " %lld:%lld", LL(value->layout->factors[f].size), LL(value->layout->factors[f].stride));
    add_lines(out, "", text_string(&line));
}

void print_plan_ir(Text *out, const Plan *plan) {
    text_add(out,
             "# value = op operands : type, where it is made, its buffer and layout (size:stride, outermost first)\n");
    for (int i = 0; i < plan->graph->nodes.count; i++) add_value(out, plan, i);
    text_add(out, "\n");
    FOR_EACH (step, plan->steps) add_step(out, plan, *step, (*step)->id + 1, NULL);
}
