/* tcc bench: each step beside its roofline, and the whole beside the plans without overlap and without fusion. */
#include "cmd/tcc/measure.h"
#include "ir/sizes/sizing.h"
#include "lib/document.h"
#include "lib/escape.h"

#include <math.h>

enum { VARIANTS = 3, UNTIMED = -1 };
static const char *const variant_names[VARIANTS] = {"this plan", "--overlap none", "-O0"};

static double figure(const Doc *map, const char *key) {
    const Doc *doc = doc_get(map, key);
    return !doc ? 0 : doc->kind == DOC_FLOAT ? doc->number : (double)doc->integer;
}

/* The dtype that each node multiplies in, by its name. */
static Map product_dtypes(Arena *arena, const Graph *graph) {
    Map dtypes = {.arena = arena};
    FOR_EACH (node, graph->nodes) {
        if (node->op == OP_CONTRACT || op_table[node->op].class == CLASS_GROUPED ||
            op_table[node->op].class == CLASS_ATTENTION)
            *map_slot_string(&dtypes, node->name) = (int)graph_arg(graph, node, 0)->dtype;
    }
    return dtypes;
}

/* The time that memory, arithmetic or the link needs, whichever is longest. */
static double roofline_us(const Target *target, const Map *dtypes, const Doc *step) {
    const Doc *nodes = doc_get(step, "nodes");
    int64_t gflops = target->f32_gflops;
    for (int i = 0; i < nodes->count; i++) {
        int dtype = map_get_string(dtypes, nodes->items[i].text);
        if (dtype > DT_F32)
            gflops = dtype_is_fp8((Dtype)dtype) && target->fp8_gflops ? target->fp8_gflops : target->half_gflops;
    }
    double memory = (figure(step, "bytes_read") + figure(step, "bytes_written")) / (double)target->memory_gb_per_s;
    double link = figure(step, "bytes_sent") / (double)max64(target->link_gb_per_s, target->copy_gb_per_s);
    return fmax(fmax(memory, link), figure(step, "flops") / (double)gflops) / 1000;
}

static void print_steps(Text *out, const Command *command, const Timing *timing) {
    Arena *arena = command->arena;
    Text report = {.arena = arena};
    print_report(&report, command->plan, NULL);
    const Doc *root = parse_document(arena, report.data, report.length, &(Diag){.messages = {.arena = arena}});
    const Doc *steps = root ? doc_get(root, "steps") : NULL;
    Map dtypes = product_dtypes(arena, plan_spmd(command->plan));
    if (!command->json) text_printf(out, "%-18s %12s %12s  %s\n", "step", "us", "roofline", "name");
    for (int i = 0; steps && i < steps->count; i++) {
        const Doc *step = &steps->items[i];
        const char *kind = doc_get(step, "kind")->text, *name = doc_get(step, "name")->text;
        double us =
            timing->steps ? (double)timing->steps[(int)figure(root, "stage")][i] / 1000 : figure(step, "estimated_us");
        double roofline = roofline_us(&command->target, &dtypes, step);
        if (!command->json)
            text_printf(out, "%-18s %12.1f %12.1f  %s\n", kind, us, roofline, escape_terminal(arena, name));
        else
            text_printf(out, "%s\n    {\"kind\": \"%s\", \"name\": %s, \"us\": %.1f, \"roofline_us\": %.1f}",
                        i ? "," : "", kind, escape_json(arena, name), us, roofline);
    }
}

static void print_results(Text *out, const Command *command, const char *clock, const Timing *timings) {
    const char *source = clock ? clock : "estimated by the model, not timed";
    if (command->json)
        text_printf(out, "{\n  \"name\": \"%s\",\n  \"source\": \"%s\",\n  \"steps\": [", command->graph->name, source);
    else
        text_printf(out, "%s, for %s: %s\n\n", command->graph->name, command->target.name, source);
    print_steps(out, command, timings);
    text_add(out, command->json ? "\n  ],\n  \"whole\": {" : "\n");
    for (int v = 0; v < VARIANTS; v++) {
        if (timings[v].median == UNTIMED) {
            if (!command->json) text_printf(out, "%-18s not timed: it does not fit in memory\n", variant_names[v]);
            continue;
        }
        double median = (double)timings[v].median / 1000, spread = (double)(timings[v].high - timings[v].low) / 1000;
        if (command->json)
            text_printf(out, "%s\n    \"%s\": {\"us\": %.1f, \"spread_us\": %.1f}", v ? "," : "", variant_names[v],
                        median, spread);
        else if (clock)
            text_printf(out, "%-18s %12.1f  median, with quartiles %.1f apart\n", variant_names[v], median, spread);
        else
            text_printf(out, "%-18s %12.1f\n", variant_names[v], median);
    }
    if (command->json) text_add(out, "\n  }\n}\n");
}

static bool time_variants(Command *command, Execution *execution, Timing *timings) {
    for (int v = 0; v < VARIANTS; v++) {
        CompileOptions options = {.target = &command->target,
                                  .overlap = OVERLAP_NONE,
                                  .unoptimised = v == 2,
                                  .no_hopper = command->compile.no_hopper,
                                  .without_calls = command->compile.without_calls,
                                  .context_parallel = command->compile.context_parallel};
        if (v && !(command->plan = compile(command->arena, command->graph, &options, command->diag))) return false;
        timings[v].median = timings[v].low = timings[v].high = plan_totals(command->plan).estimated_ns;
        /* Without fusion, attention stores its scores. */
        if (execution && v && plan_totals(command->plan).workspace_bytes > command->target.memory_bytes)
            timings[v].median = UNTIMED;
        else if (execution && !((!v || build_library(execution)) && measure(execution, "out", &timings[v])))
            return false;
    }
    return true;
}

static bool bench(Command *command, Text *out) {
    const Plan *plan = command->plan;
    const char *clock = clock_name(command);
    Execution execution = {0};
    Timing timings[VARIANTS] = {0};
    bool done =
        (!clock || open_measuring(command, &execution)) && time_variants(command, clock ? &execution : NULL, timings);
    close_execution(&execution);
    command->plan = plan;
    if (done) print_results(out, command, clock, timings);
    return done;
}

/* Each at its own sizes. The other variants are of a graph that is fixed at those. */
static bool bench_buckets(Command *command, Text *out) {
    if (command->json) text_add(out, "{\"buckets\": [\n");
    for (int i = 0; i < bucket_count(command->plan); i++) {
        const int64_t *least, *most;
        const Plan *bucket = bucket_at(command->plan, i, &least, &most);
        const char *sizes = sizes_text(command->arena, command->graph->sizing, most);
        Command fixed;
        if (command->json)
            text_printf(out, "%s{\"sizes\": %s, \"bench\": ", i ? ", " : "", escape_json(command->arena, sizes));
        else
            text_printf(out, "%sWith %s\n", i ? "\n" : "", escape_terminal(command->arena, sizes));
        if (!fix_sizes(command, bucket, most, &fixed) || !bench(&fixed, out)) return false;
        if (command->json) text_add(out, "}");
    }
    if (command->json) text_add(out, "]}\n");
    return true;
}

bool command_bench(Command *command) {
    if (!load_plan(command) ||
        !(bucket_count(command->plan) ? bench_buckets : bench)(command, add_output(command, NULL)))
        return false;
    add_report(command, NULL);
    return true;
}
