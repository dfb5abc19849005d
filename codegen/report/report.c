/* The report: the busiest rank's plan as JSON. docs/report.md has the keys. */
#include "codegen/buckets.h"
#include "codegen/report/describe.h"
#include "codegen/report/memory.h"
#include "ir/cost.h"
#include "lib/escape.h"

static void add_axes(Text *out, const Mesh *mesh, const AxisList *axes) {
    text_add(out, "[");
    for (int i = 0; i < axes->count; i++)
        text_printf(out, "%s%s", i ? ", " : "", escape_json(out->arena, mesh->axes[axes->axes[i]].name));
    text_add(out, "]");
}

static void add_port(Text *out, const Mesh *mesh, const Port *port) {
    Shape local = port_local_shape(mesh, port);
    text_printf(out, "    {\"name\": %s, \"dtype\": \"%s\", \"shape\": %s, \"sharding\": [",
                escape_json(out->arena, port->name), dtype_name(port->dtype), shape_text(out->arena, &port->shape));
    for (int d = 0; d < port->shape.rank; d++) {
        const AxisList *axes = &port->sharding.dims[d];
        text_add(out, d ? ", " : "");
        if (axes->count > 1)
            add_axes(out, mesh, axes);
        else
            text_add(out, axes->count ? escape_json(out->arena, mesh->axes[axes->axes[0]].name) : "null");
    }
    text_add(out, "], \"partial\": ");
    add_axes(out, mesh, &port->sharding.partial);
    text_printf(out, ", \"local_shape\": %s}", shape_text(out->arena, &local));
}

static void add_ports(Text *out, const Mesh *mesh, const char *key, const Port *ports, int count) {
    text_printf(out, "  \"%s\": [", key);
    for (int i = 0; i < count; i++) {
        text_add(out, i ? ",\n" : "\n");
        add_port(out, mesh, &ports[i]);
    }
    text_add(out, "\n  ],\n");
}

static void add_step(Text *out, const Plan *plan, const Step *step) {
    Arena arena = {0};
    StepFacts facts = describe_step(&arena, plan, step);
    const Node *node = plan_node(plan, step->node);
    if (node->op == OP_SEND && !step_sends_from(plan, step, plan->busiest_stage)) facts.bytes_sent = 0;
    int64_t repeats = step_repeats(plan, step);
    text_printf(out, "    {\"kind\": \"%s\", \"name\": %s, \"nodes\": [", facts.kind, escape_json(&arena, facts.name));
    FOR_EACH (named, facts.nodes)
        text_printf(out, "%s%s", named > facts.nodes.items ? ", " : "",
                    escape_json(&arena, plan_node(plan, *named)->name));
    text_printf(out,
                "],\n     \"bytes_read\": %lld, \"bytes_written\": %lld, \"bytes_sent\": %lld, \"flops\": %lld, "
                "\"estimated_us\": %s,\n",
                LL(repeats * facts.bytes_read), LL(repeats * facts.bytes_written), LL(repeats * facts.bytes_sent),
                LL(saturating_product(repeats, facts.flops)), time_text(&arena, repeats * step->duration_ns));
    if (facts.most_flops)
        text_printf(out, "     \"most_flops\": %lld, \"most_bytes_sent\": %lld,\n",
                    LL(saturating_product(repeats, facts.most_flops)), LL(repeats * facts.most_bytes_sent));
    if (repeats > 1) text_printf(out, "     \"repeats\": %lld,\n", LL(repeats));
    if (facts.collective) {
        const Node *collective = plan_node(plan, facts.collective_node);
        AxisList stages = {1, {(int8_t)plan->graph->pipeline.axis}};
        text_printf(out, "     \"collective\": \"%s\", \"axes\": ", facts.collective);
        add_axes(out, &plan->graph->mesh, collective->op == OP_SEND ? &stages : &collective->attrs->group.axes);
        text_printf(out, ", \"strategy\": \"%s\",\n", strategy_name(facts.strategy));
    }
    FOR_EACH (form, facts.forms)
        text_printf(out, "%s\"%s\"", form == facts.forms.items ? "     \"forms\": [" : ", ", *form);
    if (facts.forms.count) text_add(out, "],\n");
    Text why = {.arena = &arena};
    for (const char *c = text_string(&facts.why); *c; c++) *c == '\n' ? text_add(&why, "; ") : text_append(&why, c, 1);
    text_printf(out, "     \"why\": %s}", escape_json(&arena, text_string(&why)));
    arena_free(&arena);
}

static void add_measured(Text *out, const Measured *measured) {
    const struct {
        const char *key;
        int64_t count;
    } counts[] = {
        {"kernel_launches", measured->kernel_launches},   {"matmul_calls", measured->matmul_calls},
        {"kernel_bytes", measured->kernel_bytes},         {"bytes_sent", measured->bytes_sent},
        {"nccl_bytes_sent", measured->nccl_bytes_sent},   {"bank_conflicts", measured->bank_conflicts},
        {"mma_instructions", measured->mma_instructions}, {"least_mma_instructions", measured->least_mma_instructions}};
    text_add(out, ",\n  \"measured\": {\n");
    for (int i = 0; i < COUNT(counts); i++) text_printf(out, "    \"%s\": %lld,\n", counts[i].key, LL(counts[i].count));
    int thousandths = (int)(measured->sector_efficiency * 1000 + 0.5);
    text_printf(out, "    \"sector_efficiency\": %d.%03d\n  }", thousandths / 1000, thousandths % 1000);
}

static void add_steps_and_totals(Text *out, const Plan *plan) {
    const Stage *stage = &plan->stages[plan->busiest_stage];
    const Totals *totals = &stage->totals;
    text_add(out, "  \"steps\": [");
    FOR_EACH (step, stage->steps) {
        text_add(out, step > stage->steps.items ? ",\n" : "\n");
        add_step(out, plan, *step);
    }
    text_printf(out,
                "\n  ],\n  \"totals\": {\n    \"kernels\": %lld,\n    \"matmuls\": %lld,\n    \"collectives\": %lld,\n",
                LL(totals->kernels), LL(totals->matmuls), LL(totals->collectives));
    text_printf(out, "    \"kernel_bytes\": %lld,\n    \"bytes_sent\": %lld,\n    \"workspace_bytes\": %lld,\n",
                LL(totals->kernel_bytes), LL(totals->bytes_sent), LL(totals->workspace_bytes));
    RankMemory memory = rank_memory(plan, plan->busiest_stage);
    text_printf(out, "    \"input_bytes\": %lld,\n    \"output_bytes\": %lld,\n", LL(memory.inputs),
                LL(memory.outputs));
    text_printf(out, "    \"estimated_us\": %s,\n", time_text(out->arena, totals->estimated_ns));
    text_printf(out, "    \"estimated_exposed_comm_us\": %s\n  }", time_text(out->arena, totals->exposed_comm_ns));
}

static void add_bucket(Text *out, const Buckets *all, const BucketPlan *each) {
    const Graph *ports = all->interface;
    text_add(out, each > all->plans.items ? ", {\n  \"sizes\": {" : "{\n  \"sizes\": {");
    for (int s = 0; s < all->sizing->count; s++)
        text_printf(out, "%s%s: %lld", s ? ", " : "", escape_json(out->arena, all->sizing->sizes[s].name),
                    LL(each->bucket.most[s]));
    text_add(out, "},\n  \"copies\": [");
    for (int i = 0, listed = 0; i < ports->inputs.count + ports->outputs.count; i++) {
        const Port *port =
            i < ports->inputs.count ? &ports->inputs.items[i] : &ports->outputs.items[i - ports->inputs.count];
        if (staged_bytes(each->plan, i))
            text_printf(out, "%s{\"name\": %s, \"bytes\": %lld}", listed++ ? ", " : "",
                        escape_json(out->arena, port->name), LL(staged_bytes(each->plan, i)));
    }
    text_add(out, "],\n");
    add_steps_and_totals(out, each->plan);
    text_add(out, "}");
}

void print_report(Text *out, const Plan *plan, const Measured *measured) {
    const Graph *graph = interface_of(plan);
    text_printf(out, "{\n  \"version\": 1,\n  \"name\": \"%s\",\n  \"target\": %s,\n  \"ranks\": %d,\n", graph->name,
                escape_json(out->arena, plan->target->name), mesh_ranks(&graph->mesh));
    if (graph->pipeline.enabled) text_printf(out, "  \"stage\": %d,\n", plan->busiest_stage);
    add_ports(out, &graph->mesh, "inputs", graph->inputs.items, graph->inputs.count);
    add_ports(out, &graph->mesh, "outputs", graph->outputs.items, graph->outputs.count);
    add_steps_and_totals(out, plan);
    if (plan->buckets) {
        text_add(out, ",\n  \"buckets\": [");
        FOR_EACH (each, plan->buckets->plans) add_bucket(out, plan->buckets, each);
        text_add(out, "]");
    }
    if (measured) add_measured(out, measured);
    text_add(out, "\n}\n");
}
