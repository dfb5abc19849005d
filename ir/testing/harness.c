#include "ir/testing/harness.h"

#include "ir/cost.h"
#include "ir/evaluate/evaluate.h"
#include "ir/format/print.h"
#include "ir/partition/pipeline.h"
#include "ir/verify.h"

#include <stdio.h>
#include <string.h>

static const Graph *after(PassContext *context, Graph *(*pass)(PassContext *, const Graph *), const char *name,
                          const Graph *graph) {
    graph = graph ? pass(context, graph) : NULL;
    return graph && graph_verify(graph, name, context->diag) ? graph : NULL;
}
#define AFTER(pass, graph) after(&context, pass, #pass, graph)

Outcome run_passes(Arena *arena, const char *source, const Setting *setting) {
    setting = setting ? setting : arena_new(arena, Setting);
    Diag diag = {.file = "graph", .messages = {.arena = arena}};
    Text notes = {.arena = arena};
    Target target;
    PassContext context = {.arena = arena,
                           .diag = &diag,
                           .target = &target,
                           .context_parallel = setting->context_parallel,

                           .notes = &notes};
    size_t length = strlen(source);
    const Graph *graph = length > 5 && !strcmp(source + length - 5, ".yaml")
                             ? read_graph_file(arena, source, &setting->read, &diag)
                             : read_graph(arena, source, length, &setting->read, &diag);
    Outcome outcome = {0};
    if (target_load(arena, setting->target ? setting->target : "h100", &target, &diag))
        outcome.core = AFTER(decompose, graph);
    const Graph *rewritten = AFTER(push_slices, AFTER(find_matmuls, AFTER(simplify, outcome.core)));
    outcome.spmd = AFTER(simplify, AFTER(partition, AFTER(propagate, rewritten)));
    outcome.lowered = AFTER(simplify, AFTER(lower_attention, AFTER(lower_collectives, outcome.spmd)));
    outcome.notes = text_string(&notes);
    outcome.error = outcome.lowered ? NULL : text_string(&diag.messages);
    return outcome;
}

/* What `--emit spmd` prints is what is evaluated, so that it is known to mean the same. */
static const Graph *read_back(Arena *arena, const Graph *program, Diag *diag) {
    if (program->pipeline.enabled) return program;
    Text text = {.arena = arena};
    print_graph(&text, program);
    return read_graph(arena, text.data, text.length, NULL, diag);
}

const char *find_mismatch(Arena *arena, Outcome *outcome, const Setting *setting, uint64_t seed) {
    if (outcome->error) return outcome->error;
    Diag diag = {.file = "graph", .messages = {.arena = arena}};
    const Tensor *inputs = draw_inputs(arena, outcome->core, seed);
    Reference *reference = make_reference(arena, outcome->core, inputs, &diag);
    const Tensor *expected = reference ? reference->expected : NULL;
    const Graph *programs[] = {read_back(arena, outcome->spmd, &diag), outcome->lowered};
    for (int p = 0; p < COUNT(programs); p++) {
        const Tensor *got = expected && programs[p] ? evaluate(arena, programs[p], inputs, &diag) : NULL;
        if (!got) return text_string(&diag.messages);
        for (int i = 0; i < outcome->core->outputs.count; i++) {
            for (int64_t k = 0; setting && setting->exact && k < shape_elements(&expected[i].shape); k++)
                expected[i].elements[k].error = 0;
            const char *wrong = compare_output(arena, reference, i, &got[i]);
            outcome->proves_nothing |= why_unproven(reference, i) != NULL;
            if (wrong)
                return arena_printf(arena, "%s, '%s': %s", p ? "lowered" : "partitioned",
                                    outcome->core->outputs.items[i].name, wrong);
        }
    }
    return NULL;
}

bool passes_keep_values(const char *source, const Setting *setting) {
    Arena arena = {0};
    Outcome outcome = run_passes(&arena, source, setting);
    const char *wrong = find_mismatch(&arena, &outcome, setting, 1);
    if (!wrong && outcome.proves_nothing) wrong = "this proves nothing";
    if (wrong) fprintf(stderr, "%s\n%s\n", source, wrong);
    arena_free(&arena);
    return !wrong;
}

int count_ops(const Graph *graph, Op op) {
    int count = 0;
    FOR_EACH (node, graph->nodes) count += node->op == op;
    return count;
}

const char *collectives_text(Arena *arena, const Graph *graph) {
    Text text = {.arena = arena};
    FOR_EACH (node, graph->nodes) {
        if (op_table[node->op].class != CLASS_COLLECTIVE) continue;
        const AxisList *axes = &node->attrs->group.axes;
        text_printf(&text, "%s%s(", text.length ? " " : "",
                    node->op == OP_EXCHANGE ? "exchange" : op_table[node->op].name);
        for (int i = 0; i < axes->count; i++)
            text_printf(&text, "%s%s", i ? "," : "", graph->mesh.axes[axes->axes[i]].name);
        text_add(&text, ")");
    }
    return text_string(&text);
}

int64_t total_bytes_sent(const Graph *graph) {
    int64_t most = 0;
    for (int stage = 0; stage < (graph->pipeline.enabled ? graph->mesh.axes[graph->pipeline.axis].size : 1); stage++) {
        int64_t bytes = 0;
        FOR_EACH (node, graph->nodes)
            if ((node->op == OP_SEND ? graph_arg(graph, node, 0) : node)->stage == stage)
                bytes += node_bytes_sent(graph, node) *
                         (in_microbatch_loop(node->section) ? graph->pipeline.microbatches : 1);
        most = max64(most, bytes);
    }
    return most;
}
