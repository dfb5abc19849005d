#include "codegen/report/describe.h"

const char *bytes_text(Arena *arena, int64_t bytes) {
    static const char *const units[] = {"kB", "MB", "GB", "TB"};
    if (bytes < 10000) return arena_printf(arena, "%lld bytes", LL(bytes));
    int unit = 0;
    int64_t tenths = bytes / 100;
    for (; tenths >= 10000 && unit + 1 < COUNT(units); tenths /= 1000) unit++;
    return arena_printf(arena, "%lld.%lld %s", LL(tenths / 10), LL(tenths % 10), units[unit]);
}

const char *time_text(Arena *arena, int64_t ns) {
    return arena_printf(arena, "%lld.%lld", LL(ns / 1000), LL(ns / 100 % 10));
}

static void add_axes(Text *text, const Mesh *mesh, const AxisList *axes) {
    for (int i = 0; i < axes->count; i++) text_printf(text, "%s%s", i ? ", " : "", mesh->axes[axes->axes[i]].name);
}

const char *port_sharding_text(Arena *arena, const Mesh *mesh, const Port *port) {
    Text text = {.arena = arena};
    text_add(&text, "[");
    for (int d = 0; d < port->shape.rank; d++) {
        const AxisList *axes = &port->sharding.dims[d];
        text_printf(&text, "%s%s", d ? ", " : "", !axes->count ? "null" : axes->count > 1 ? "[" : "");
        add_axes(&text, mesh, axes);
        text_add(&text, axes->count > 1 ? "]" : "");
    }
    text_add(&text, port->sharding.partial.count ? "], partial over " : "]");
    add_axes(&text, mesh, &port->sharding.partial);
    return text_string(&text);
}

const char *group_text(Arena *arena, const Plan *plan, const Node *node) {
    if (node->op == OP_SEND)
        return arena_printf(arena, "from stage %d to stage %d", graph_arg(plan->graph, node, 0)->stage, node->stage);
    if (node->attrs->group.ranks) return arena_printf(arena, "in listed groups of %d", node->attrs->group.size);
    Text text = {.arena = arena};
    text_add(&text, "over ");
    add_axes(&text, &plan->graph->mesh, &node->attrs->group.axes);
    return text_string(&text);
}

const char *collective_name(const Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    if (node->op == OP_ALL_TO_ALL && plan->values[index].site) return "reduce_scatter";
    if (node->op == OP_EXCHANGE)
        return node->shape.dims[0] == 1 && graph_arg(plan->graph, node, 0)->shape.dims[0] == 1 ? "permute" : "exchange";
    return node->op == OP_SEND ? "send" : op_table[node->op].name;
}

void sentence(StepFacts *facts, const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (facts->why.length) text_add(&facts->why, "\n");
    text_vprintf(&facts->why, format, args);
    va_end(args);
}

void list_node(StepFacts *facts, const Plan *plan, int node) {
    FOR_EACH (listed, facts->nodes)
        if (!strcmp(plan_node(plan, *listed)->name, plan_node(plan, node)->name)) return;
    vec_push(facts->why.arena, &facts->nodes, node);
}

void list_form(StepFacts *facts, const char *form) {
    FOR_EACH (listed, facts->forms)
        if (!strcmp(*listed, form)) return;
    vec_push(facts->why.arena, &facts->forms, form);
}

void describe_launches(const Plan *plan, const Step *step, StepFacts *facts) {
    facts->name = plan->kernels.items[step->launches.items[0].kernel].name;
    FOR_EACH (launch, step->launches) {
        facts->bytes_read += launch->bytes_read;
        facts->bytes_written += launch->bytes_written;
    }
}

void describe_operands(const Plan *plan, const Step *step, StepFacts *facts) {
    facts->bytes_read += library_bytes_read(plan, step);
    facts->bytes_written += library_bytes_written(plan, step);
}

StepFacts describe_step(Arena *arena, const Plan *plan, const Step *step) {
    StepFacts facts = {kind_of(step)->name, plan_node(plan, step->node)->name, .strategy = step->strategy,
                       .why = {.arena = arena}};
    kind_of(step)->describe(plan, step, &facts);
    if (facts.collective_node && !facts.collective) facts.collective = collective_name(plan, facts.collective_node);
    return facts;
}
