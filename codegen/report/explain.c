/* The plan in words, for `tcc explain`, and as a listing, for `--emit ir`. */
#include "codegen/buckets.h"
#include "codegen/report/describe.h"
#include "codegen/report/memory.h"
#include "lib/digest.h"
#include "lib/escape.h"

enum { SUMMARY_ROWS = 4 };

static void add_lines(Text *out, const char *indent, const char *lines) {
    while (*lines) {
        size_t length = strcspn(lines, "\n");
        text_printf(out, "%s%s\n", indent,
                    escape_terminal(out->arena, arena_printf(out->arena, "%.*s", (int)length, lines)));
        lines += length + (lines[length] != '\0');
    }
}

static Digest new_digest(Arena *arena, const Series *series) { return (Digest){series, .numbers = {.arena = arena}}; }

static void add_digest(Text *out, const char *title, const Digest *digest) {
    if (digest->entries.count) text_printf(out, "%s\n", title);
    FOR_EACH (entry, digest->entries) add_lines(out, "  ", digest_text(out->arena, entry));
}

static void add_ports(Text *out, const Graph *graph, const Series *series, const char *title, const Port *ports,
                      int count) {
    Arena *arena = out->arena;
    Digest digest = new_digest(arena, series);
    FOR_EACH_OF (port, ports, count) {
        Shape local = port_local_shape(&graph->mesh, port);
        const char *type =
            arena_printf(arena, "%s: %s%s", port->name, dtype_name(port->dtype), shape_text(arena, &port->shape));
        if (graph->mesh.count)
            type = arena_printf(arena, "%s, sharded %s; a rank holds %s", type,
                                port_sharding_text(arena, &graph->mesh, port), shape_text(arena, &local));
        digest_add(&digest, type, 0);
    }
    add_digest(out, title, &digest);
}

static const char *step_text(Arena *arena, const Plan *plan, const Step *step, const StepFacts *facts) {
    Text text = {.arena = arena};
    text_printf(&text, "%s %s (", facts->kind, facts->name);
    if (facts->bytes_sent) text_printf(&text, "sends %s, ", bytes_text(arena, facts->bytes_sent));
    if (step->launches.count)
        text_printf(&text, "moves %s, ", bytes_text(arena, facts->bytes_read + facts->bytes_written));
    text_printf(&text, "estimated %s us%s)", time_text(arena, step->duration_ns),
                step_repeats(plan, step) > 1 ? ", for each microbatch" : "");
    for (int i = 0; step->launches.count && i < facts->nodes.count; i++)
        text_printf(&text, "%s%s", i ? ", " : "\n     computes ", plan_node(plan, facts->nodes.items[i])->name);
    for (const char *at = text_string(&facts->why); *at; at += *at == '\n') {
        text_printf(&text, "\n     %.*s", (int)strcspn(at, "\n"), at);
        at += strcspn(at, "\n");
    }
    return text_string(&text);
}

static void add_steps(Text *out, const Plan *plan, const Series *series, const Stage *stage) {
    Digest digest = new_digest(out->arena, series);
    Arena scratch = {0};
    FOR_EACH (step, stage->steps) {
        StepFacts facts = describe_step(&scratch, plan, *step);
        digest_add(&digest, step_text(&scratch, plan, *step, &facts), 0);
        arena_reset(&scratch);
    }
    arena_free(&scratch);
    FOR_EACH (entry, digest.entries)
        add_lines(out, "  ", arena_printf(out->arena, "%d. %s", entry->position + 1, digest_text(out->arena, entry)));
}

static void add_totals(Text *out, const Totals *totals) {
    Arena *arena = out->arena;
    text_printf(out, "  estimated time: %s us", time_text(arena, totals->estimated_ns));
    if (totals->collectives)
        text_printf(out, ", of which %s us is exposed communication", time_text(arena, totals->exposed_comm_ns));
    text_printf(out, "\n  kernel launches: %lld, moving %s\n", LL(totals->kernels),
                bytes_text(arena, totals->kernel_bytes));
    text_printf(out, "  matmuls: %lld\n  collectives: %lld, sending %s\n", LL(totals->matmuls), LL(totals->collectives),
                bytes_text(arena, totals->bytes_sent));
}

static void add_weighted(Text *out, const char *title, Digest *digest, const char *(*amount)(Arena *, int64_t),
                         const char *unit) {
    digest_sort(digest);
    if (digest->entries.count) text_add(out, title);
    FOR_EACH_OF (entry, digest->entries.items, min64(digest->entries.count, SUMMARY_ROWS))
        add_lines(out, "    ",
                  arena_printf(out->arena, "%s%s: %s", amount(out->arena, entry->weight), unit,
                               digest_text(out->arena, entry)));
}

static void add_heaviest_steps(Text *out, const Plan *plan, const Series *series, const Stage *stage) {
    Digest transfers = new_digest(out->arena, series), times = transfers;
    Arena scratch = {0};
    FOR_EACH (step, stage->steps) {
        StepFacts facts = describe_step(&scratch, plan, *step);
        int repeats = step_repeats(plan, *step);
        digest_add(&times, arena_printf(&scratch, "%s for '%s'", facts.kind, plan_node(plan, (*step)->node)->name),
                   repeats * (*step)->duration_ns);
        if (facts.collective)
            digest_add(&transfers,
                       arena_printf(&scratch, "%s %s by %s", facts.collective,
                                    group_text(&scratch, plan, plan_node(plan, facts.collective_node)),
                                    facts.strategy ? strategy_name(facts.strategy) : "NCCL"),
                       repeats * facts.bytes_sent);
        arena_reset(&scratch);
    }
    arena_free(&scratch);
    add_weighted(out, "", &transfers, bytes_text, "");
    add_weighted(out, "  the longest steps:\n", &times, time_text, " us");
}

static void add_memory(Text *out, const Plan *plan, const Series *series, int index) {
    Arena *arena = out->arena;
    const Stage *stage = &plan->stages[index];
    RankMemory memory = rank_memory(plan, index);
    text_printf(out, "  memory: %s of %s, as %s of inputs, %s of outputs and %s of workspace\n",
                bytes_text(arena, memory_total(memory)), bytes_text(arena, plan->target->memory_bytes),
                bytes_text(arena, memory.inputs), bytes_text(arena, memory.outputs),
                bytes_text(arena, memory.workspace));
    Digest live = new_digest(arena, series);
    FOR_EACH (placement, stage->buffers)
        if (bytes_live_at(plan, placement, memory.peak))
            digest_add(&live, plan_buffer(plan, placement->buffer)->name, bytes_live_at(plan, placement, memory.peak));
    add_weighted(out, arena_printf(arena, "  live at the workspace's peak, in step %d:\n", memory.peak + 1), &live,
                 bytes_text, "");
}

static void explain_plan(Text *out, const Plan *plan) {
    const Graph *graph = plan->graph;
    Arena *arena = out->arena;
    Series series = series_new(arena);
    FOR_EACH (node, plan->spmd->nodes) series_add(&series, node->name);
    FOR_EACH (port, graph->outputs) series_add(&series, port->name);
    Text title = {.arena = arena};
    text_printf(&title, "%s on %d x %s", graph->name, mesh_ranks(&graph->mesh), plan->target->name);
    for (int i = 0; i < graph->mesh.count; i++)
        text_printf(&title, "%s%s = %d", i ? ", " : ": ", graph->mesh.axes[i].name, graph->mesh.axes[i].size);
    add_lines(out, "", text_string(&title));
    text_add(out, graph->pipeline.enabled
                      ? arena_printf(arena, "\nA rank of stage %d, which sends the most\n", plan->busiest_stage)
                      : "\nA rank\n");
    add_totals(out, &plan->stages[plan->busiest_stage].totals);
    add_heaviest_steps(out, plan, &series, &plan->stages[plan->busiest_stage]);
    add_memory(out, plan, &series, plan->busiest_stage);
    add_ports(out, graph, &series, "\nInputs", graph->inputs.items, graph->inputs.count);
    add_ports(out, graph, &series, "\nOutputs", graph->outputs.items, graph->outputs.count);
    Digest notes = new_digest(arena, &series);
    char *lines = arena_strdup(arena, text_string(&plan->notes));
    for (const char *line; (line = strsep(&lines, "\n")) && *line;) digest_add(&notes, line, 0);
    add_digest(out, "\nShardings", &notes);
    for (int s = 0; s < plan->stage_count; s++) {
        if (graph->pipeline.enabled) {
            text_printf(out, "\nStage %d\n", s);
            add_totals(out, &plan->stages[s].totals);
            add_memory(out, plan, &series, s);
        }
        text_add(out, graph->pipeline.enabled ? arena_printf(arena, "\nSteps of stage %d\n", s) : "\nSteps\n");
        add_steps(out, plan, &series, &plan->stages[s]);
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
    FOR_EACH (step, plan->steps) {
        Arena scratch = {0};
        StepFacts facts = describe_step(&scratch, plan, *step);
        add_lines(out, "  ",
                  arena_printf(&scratch, "%d. %s", (*step)->id + 1, step_text(&scratch, plan, *step, &facts)));
        arena_free(&scratch);
    }
}

void print_explanation(Text *out, const Plan *plan) {
    const Buckets *all = plan->buckets;
    if (!all) return explain_plan(out, plan);
    text_add(out, "Buckets\n");
    FOR_EACH (each, all->plans) {
        int64_t copied = 0;
        for (int i = 0; i < all->interface->inputs.count + all->interface->outputs.count; i++)
            copied += staged_bytes(each->plan, i);
        add_lines(out, "  ",
                  arena_printf(out->arena, "up to %s: estimated %s us; smaller sizes also copy up to %s of arguments",
                               sizes_text(out->arena, all->sizing, each->bucket.most),
                               time_text(out->arena, plan_totals(each->plan).estimated_ns),
                               bytes_text(out->arena, copied)));
    }
    FOR_EACH (each, all->plans) {
        add_lines(out, "",
                  arena_printf(out->arena, "\nUp to %s", sizes_text(out->arena, all->sizing, each->bucket.most)));
        explain_plan(out, each->plan);
    }
}
