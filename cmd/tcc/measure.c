#include "cmd/tcc/measure.h"

#include "ir/evaluate/evaluate.h"
#include "lib/safetensors.h"
#include "runtime/include/tcc_checkpoint.h"

#include <stdlib.h>
#include <string.h>

enum { USUAL_RUNS = 20, DRAWN_ELEMENTS = 65537 }; /* a prime, so that rows and blocks differ */

const char *clock_name(const Command *command) {
    if (choose_device(command) == DEVICE_CUDA)
        return command->share_gpu ? "timed with all ranks on one GPU" : "timed on GPUs";
    return getenv("TCC_TWIN_CLOCK") ? "by the twin's injected clock, not timed" : NULL;
}

/* A large input repeats what was drawn for it, unless its order matters. */
static bool write_inputs(const Execution *execution) {
    Command *command = execution->command;
    Arena scratch = {0};
    Graph *small = graph_like(&scratch, command->graph);
    SavedTensor *saved = arena_array(&scratch, SavedTensor, small->inputs.count);
    for (int i = 0; i < small->inputs.count; i++) {
        Port *port = &small->inputs.items[i];
        saved[i] = saved_port(&command->graph->inputs.items[i]);
        port->sharding.partial.count = 0;
        if (dtype_is_float(port->dtype) && !port->hints.sorted)
            port->shape = (Shape){1, {min64(shape_elements(&port->shape), DRAWN_ELEMENTS)}};
    }
    const Tensor *drawn = draw_inputs(&scratch, small, (uint64_t)command->seed);
    Text file = lay_out_safetensors(&scratch, saved, small->inputs.count);
    for (int i = 0; i < small->inputs.count; i++) {
        int64_t bytes = saved[i].element_bytes, count = shape_elements(&drawn[i].shape),
                total = shape_elements(&command->graph->inputs.items[i].shape);
        for (int64_t e = 0; e < count; e++)
            scalar_store(drawn[i].dtype, drawn[i].elements[e].value, saved[i].data + e * bytes);
        for (int64_t e = count; e < total; e += count)
            memcpy(saved[i].data + e * bytes, saved[i].data, (size_t)(min64(count, total - e) * bytes));
    }
    bool written = write_work_file(command, work_file(execution, "in"), &file);
    arena_free(&scratch);
    return written;
}

bool open_measuring(Command *command, Execution *execution) {
    double bytes = 0;
    FOR_EACH (port, command->graph->inputs) bytes += (double)shape_elements(&port->shape) * dtype_bytes(port->dtype);
    return open_execution(command, bytes, execution) && write_inputs(execution);
}

static int by_time(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static void keep_slowest(char **text, int64_t *times, int64_t count) {
    for (int64_t i = 0; i < count; i++) times[i] = max64(times[i], strtoll(*text, text, 10));
}

bool measure(Execution *execution, const char *output, Timing *timing) {
    Command *command = execution->command;
    Arena *arena = command->arena;
    const Graph *graph = command->graph;
    int64_t count = command->timed_runs ? command->timed_runs : USUAL_RUNS, *runs = arena_array(arena, int64_t, count);
    Words arguments = {0};
    Text printed = {.arena = arena};
    ADD_WORDS(arena, &arguments, arena_printf(arena, "time=%lld", (long long)count),
              command->subcommand == BENCH ? "steps=1" : "steps=0", "-i", work_file(execution, "in"), "-o",
              work_file(execution, output));
    if (!execute(execution, command->seed, &arguments, &printed) || !printed.length) return false;
    char *text = printed.data;
    AxisList pipeline = pipeline_axes(graph);
    timing->cublas_version = strtoll(text, &text, 10);
    timing->steps = arena_array(arena, int64_t *, axes_size(&graph->mesh, &pipeline));
    for (int rank = 0; rank < mesh_ranks(&graph->mesh); rank++) {
        int64_t step_count = strtoll(text, &text, 10),
                **steps = &timing->steps[axes_position(&graph->mesh, &pipeline, rank)];
        if (!*steps) *steps = arena_array(arena, int64_t, step_count);
        keep_slowest(&text, runs, count);
        keep_slowest(&text, *steps, step_count);
    }
    qsort(runs, (size_t)count, sizeof *runs, by_time);
    timing->low = runs[count / 4], timing->median = runs[count / 2], timing->high = runs[3 * count / 4];
    return true;
}
