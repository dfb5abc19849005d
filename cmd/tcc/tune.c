/* tcc tune: takes the plan's choices one at a time, tries each alternative with the others as they stand, and keeps it
 * if it gives the first plan's results and is clearly faster. One process decides for all ranks, by the slowest. */
#include "cmd/tcc/measure.h"
#include "codegen/tuning.h"
#include "runtime/include/tcc_checkpoint.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    Execution execution;
    Tuning *tuning;
    Map tried; /* the generated files so far */
    Timing best;
    double tolerance;
} Search;

/* The evaluator is too slow at full size, so results are held to the first plan's, as closely as the graph's narrowest
 * computed floats allow. */
static double tolerance_of(const Graph *graph) {
    double tolerance = 1e-4;
    FOR_EACH (node, graph->nodes) {
        if (node->op != OP_INPUT)
            tolerance = fmax(tolerance, dtype_is_fp8(node->dtype) ? 0.1 : dtype_is_half(node->dtype) ? 0.03 : 0);
    }
    return tolerance;
}

/* By root mean square. For integers, and for what is not finite, the share of elements that differ. */
static bool is_close(const Port *port, const char *got, const char *expected, double tolerance) {
    double error = 0, size = 0, different = 0;
    int64_t count = shape_elements(&port->shape), bytes = dtype_bytes(port->dtype);
    for (int64_t i = 0; i < count; i++) {
        Scalar a = scalar_load(port->dtype, got + i * bytes), b = scalar_load(port->dtype, expected + i * bytes);
        if (!dtype_is_float(port->dtype))
            different += a.i != b.i;
        else if (isfinite(a.f - b.f))
            error += (a.f - b.f) * (a.f - b.f), size += b.f * b.f;
        else if (a.f != b.f && !(isnan(a.f) && isnan(b.f)))
            return false;
    }
    return error <= tolerance * tolerance * size && different <= tolerance * (double)count;
}

static bool agrees_with_first(const Search *s) {
    tcc_checkpoint *first = tcc_checkpoint_create(), *next = tcc_checkpoint_create();
    bool agrees = first && next && tcc_checkpoint_add(first, work_file(&s->execution, "first")) &&
                  tcc_checkpoint_add(next, work_file(&s->execution, "next"));
    FOR_EACH (port, s->execution.command->graph->outputs)
        agrees = agrees && is_close(port, tcc_checkpoint_find(next, port->name)->data,
                                    tcc_checkpoint_find(first, port->name)->data, s->tolerance);
    tcc_checkpoint_destroy(first);
    tcc_checkpoint_destroy(next);
    return agrees;
}

static bool is_new(Search *s) {
    Text source = {.arena = s->tried.arena};
    print_cuda(&source, s->execution.command->plan, NULL);
    uint64_t hash = hash_bytes(source.data, source.length);
    return ++*map_slot(&s->tried, &hash, sizeof hash) == 0;
}

/* A candidate that fails is no error of the command's, so its messages are dropped. */
static bool improves(Search *s, const char *key, const char *choice) {
    Command *command = s->execution.command;
    Diag kept = *command->diag;
    Timing timing = {0};
    command->diag->messages = (Text){.arena = command->arena};
    command->plan = compile(command->arena, command->graph, &command->compile, command->diag);
    bool is_candidate = command->plan && is_new(s),
         ran = is_candidate && build_library(&s->execution) && measure(&s->execution, "next", &timing);
    *command->diag = kept;
    if (!is_candidate) return false;
    bool right = ran && agrees_with_first(s),
         faster = right && timing.high < s->best.low && timing.median < s->best.median - s->best.median / 200;
    if (right)
        fprintf(stderr, "%s = %s: %.1f us%s\n", key, choice, (double)timing.median / 1000, faster ? ", kept" : "");
    else
        fprintf(stderr, "%s = %s: rejected, as %s\n", key, choice, ran ? "its results differ" : "it did not run");
    if (faster) s->best = timing;
    return faster;
}

/* A new choice can bring new knobs, which join the end of the list. */
static void try_knobs(Search *s) {
    Arena *arena = s->execution.command->arena;
    for (int k = 0; k < s->tuning->knobs.count; k++) {
        Words options = {0};
        if (s->tuning->knobs.items[k].options) add_split(arena, &options, s->tuning->knobs.items[k].options);
        FOR_EACH (option, options) {
            const char *before = s->tuning->knobs.items[k].choice;
            s->tuning->knobs.items[k].choice = *option;
            if (!improves(s, s->tuning->knobs.items[k].key, *option)) s->tuning->knobs.items[k].choice = before;
        }
    }
}

/* Adds the times of the first plan and of the best. */
static bool search(Command *command, Search *s, int64_t times[2]) {
    bool ran = open_measuring(command, &s->execution) && (is_new(s), measure(&s->execution, "first", &s->best));
    if (ran) {
        fprintf(stderr, "the model's plan: %.1f us\n", (double)s->best.median / 1000);
        s->tuning->cublas_version = s->best.cublas_version, times[0] += s->best.median;
        try_knobs(s);
        times[1] += s->best.median;
    }
    close_execution(&s->execution);
    return ran;
}

static void forget_options(Tuning *tuning) {
    FOR_EACH (knob, tuning->knobs) knob->options = NULL;
}

/* A choice is named by its shapes, so one that is timed in a graph fixed at a bucket's sizes serves the bucket. */
static bool search_buckets(Command *command, Search *s, int64_t times[2]) {
    for (int i = 0; i < bucket_count(command->plan); i++) {
        const int64_t *least, *most;
        const Plan *bucket = bucket_at(command->plan, i, &least, &most);
        Command fixed;
        forget_options(s->tuning);
        if (!fix_sizes(command, bucket, most, &fixed) ||
            !(fixed.plan = compile(command->arena, fixed.graph, &fixed.compile, command->diag)) ||
            !search(&fixed, s, times))
            return false;
    }
    return true;
}

bool command_tune(Command *command) {
    Tuning tuning = {.keys = {.arena = command->arena}};
    int64_t times[2] = {0};
    command->compile.tuning = &tuning;
    if (!load_plan(command)) return false;
    const char *clock = clock_name(command);
    if (!clock) return complain(command, "tuning needs a GPU for each rank; the host twin says nothing about time");
    Search s = {.tuning = &tuning, .tried = {.arena = command->arena}, .tolerance = tolerance_of(command->graph)};
    if (!(bucket_count(command->plan) ? search_buckets : search)(command, &s, times)) return false;
    forget_options(&tuning); /* so that only what the last plan asks for is written */
    if (!(command->plan = compile(command->arena, command->graph, &command->compile, command->diag))) return false;
    print_cuda(&(Text){.arena = command->arena}, command->plan, NULL); /* the matmuls' choices are asked for there */
    print_tuning(add_output(command, command->output), &tuning, &command->target,
                 arena_printf(command->arena, "tcc tune took %s from %.1f to %.1f us%s, %s.", command->graph->name,
                              (double)times[0] / 1000, (double)times[1] / 1000,
                              bucket_count(command->plan) ? " over all buckets" : "", clock));
    add_report(command, NULL);
    return true;
}
