#include "cmd/tcc/execute.h"

#include "cmd/driver/protocol.h"
#include "lib/file.h"
#include "runtime/include/tcc_checkpoint.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static const char *driver_path(Arena *arena, Device device) {
    return installed(arena, device == DEVICE_HOST ? "libexec/tcc/run-host" : "libexec/tcc/run-cuda");
}

Device choose_device(const Command *command) {
    if (command->device != DEVICE_AUTO) return command->device;
    int needed = command->share_gpu || command->processes ? 1 : mesh_ranks(&command->graph->mesh);
    bool has_driver =
        !access("/dev/nvidiactl", F_OK) || !access("/dev/dxg", F_OK); /* spares loading CUDA's libraries */
    return !command->dry && has_driver && find_gpus(command->arena).count >= needed ? DEVICE_CUDA : DEVICE_HOST;
}

static double memory_limit(Arena *arena) {
    static const char *const groups[] = {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"};
    double limit = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    struct rlimit own;
    if (!getrlimit(RLIMIT_AS, &own)) limit = fmin(limit, (double)own.rlim_cur);
    for (int i = 0; i < COUNT(groups); i++) {
        Text text = {.arena = arena};
        double bytes = read_file(groups[i], 1 << 16, &text) ? strtod(text_string(&text), NULL) : 0;
        if (bytes > 0) limit = fmin(limit, bytes);
    }
    return limit;
}

static double port_bytes(const Graph *graph, const Port *port) {
    Shape local = port_local_shape(&graph->mesh, port);
    return (double)shape_elements(&local) * dtype_bytes(port->dtype);
}

static bool fits_in_memory(const Execution *execution, double bytes) {
    Command *command = execution->command;
    const Graph *graph = plan_spmd(command->plan);
    double ranks = mesh_ranks(&graph->mesh), on_device = (double)plan_totals(command->plan).workspace_bytes;
    double stages = graph->pipeline.enabled ? graph->mesh.axes[graph->pipeline.axis].size : 1,
           runs = (double)max64(command->runs, 1);
    FOR_EACH (port, graph->inputs) on_device += runs * port_bytes(graph, port) / stages;
    FOR_EACH (port, graph->outputs) {
        if (port->alias < 0) on_device += runs * port_bytes(graph, port) / stages;
        bytes +=
            runs * (ranks * port_bytes(graph, port) / stages +
                    2 * (double)shape_elements(&port->shape) * dtype_bytes(port->dtype)); /* the driver's, and ours */
    }
    if (execution->device == DEVICE_HOST) bytes += (command->processes ? 1 : ranks) * on_device;
    double limit = memory_limit(command->arena);
    return bytes <= limit || complain(command,
                                      "this needs about %.1f GB of memory, and the machine has %.1f; make the sizes "
                                      "smaller with -D or --small%s",
                                      bytes / 1e9, limit / 1e9, command->subcommand == CHECK ? ", or use --dry" : "");
}

bool open_execution(Command *command, double extra_bytes, Execution *execution) {
    *execution = (Execution){.command = command, .device = choose_device(command)};
    if (access(driver_path(command->arena, execution->device), X_OK))
        return execution->device == DEVICE_CUDA
                   ? complain(command, "this tcc was built without the CUDA toolkit; use --device host")
                   : complain(command, "%s is missing; run make, or install tcc again",
                              driver_path(command->arena, DEVICE_HOST));
    if (execution->device == DEVICE_CUDA && !(execution->gpus = find_gpus(command->arena)).count)
        return complain(command, "there is no GPU here; use --device host");
    if (!command->dry && !fits_in_memory(execution, extra_bytes)) return false;
    if (!cache_open(command->arena, &execution->cache))
        return complain(command, "cannot make a temporary directory: %s", strerror(errno));
    return build_library(execution);
}

void close_execution(Execution *execution) {
    show_progress(NULL);
    cache_close(&execution->cache);
}

const char *work_file(const Execution *execution, const char *name) {
    return arena_printf(execution->command->arena, "%s/%s", execution->cache.work.path, name);
}

SavedTensor saved_port(const Port *port) {
    return (SavedTensor){port->name,
                         tcc_safetensors_dtype((tcc_dtype)port->dtype),
                         port->shape.rank,
                         port->shape.dims,
                         dtype_bytes(port->dtype),
                         NULL};
}

AxisList pipeline_axes(const Graph *graph) {
    return (AxisList){graph->pipeline.enabled, {(int8_t)graph->pipeline.axis}};
}

static void take_counts(Execution *execution, const int64_t *c, int64_t least_mma) {
    Totals planned = plan_totals(execution->command->plan);
    double efficiency = c[COUNTED_SECTOR_BYTES] ? (double)c[COUNTED_REQUESTED] / (double)c[COUNTED_SECTOR_BYTES] : 1;
    execution->measured =
        (Measured){c[COUNTED_LAUNCHES],  c[COUNTED_MATMULS],   c[COUNTED_KERNEL_BYTES], c[COUNTED_SENT], efficiency,
                   c[COUNTED_CONFLICTS], c[COUNTED_NCCL_SENT], c[COUNTED_MMA],          least_mma};
    execution->counted = true;
    if (execution->command->dry) planned.kernels -= planned.matmul_kernels;
    execution->matches_plan = bucket_count(execution->command->plan) /* whose copies vary */ ||
                              (c[COUNTED_LAUNCHES] == planned.kernels &&
                               (c[COUNTED_SENT] == planned.bytes_sent || planned.depends_on_routing));
}

/* Each figure is the largest over a stage's ranks. The plan describes one of the stages. */
static void read_counters(Execution *execution, char *text) {
    const Graph *graph = execution->command->graph;
    AxisList pipeline = pipeline_axes(graph);
    int stages = axes_size(&graph->mesh, &pipeline);
    int64_t *most = arena_array(execution->command->arena, int64_t, stages * COUNTED_FIELDS);
    int64_t least_mma = INT64_MAX;
    for (int rank = 0; rank < mesh_ranks(&graph->mesh); rank++) {
        int64_t *counts = &most[axes_position(&graph->mesh, &pipeline, rank) * COUNTED_FIELDS];
        for (int i = 0; i < COUNTED_FIELDS; i++) {
            int64_t count = strtoll(text, &text, 10);
            counts[i] = max64(counts[i], count);
            if (i == COUNTED_MMA) least_mma = min64(least_mma, count);
        }
    }
    take_counts(execution, &most[plan_totals(execution->command->plan).stage * COUNTED_FIELDS], least_mma);
}

bool execute(Execution *execution, int64_t seed, const Words *arguments, Text *output) {
    Command *command = execution->command;
    Arena *arena = command->arena;
    const Target *target = &command->target;
    Words words = {0};
    ADD_WORDS(arena, &words, driver_path(arena, execution->device), execution->library, command->graph->name);
#define SETTING(key, value) ADD_WORDS(arena, &words, arena_printf(arena, key "=%lld", (long long)(value)))
    SETTING("seed", seed);
    /* The twin cannot watch a user's kernel, which uses its pointers directly. */
    SETTING("watch",
            !command->links.count && (command->subcommand == CHECK || (command->subcommand == RUN && command->report)));
    SETTING("find_nan", command->find_nan && !command->graph->sizing);
    SETTING("random_inputs", command->subcommand != RUN);
    SETTING("share", command->share_gpu);
    SETTING("replay", command->replay);
    SETTING("held_back", command->held_back);
    SETTING("timeout", command->timeout_ms);
    SETTING("arch", target->arch);
    SETTING("sms", target->sms);
    SETTING("threads_per_sm", target->threads_per_sm);
    SETTING("shared_bytes_per_sm", target->shared_bytes_per_sm);
    SETTING("shared_bytes_per_block", target->shared_bytes_per_block);
    SETTING("l2_bytes", target->l2_bytes);
    SETTING("memory_bytes", target->memory_bytes);
    for (int s = 0; s < command->size_count; s++)
        ADD_WORDS(arena, &words, arena_printf(arena, "size%d=%lld", s, (long long)command->sizes[s]));
    if (command->processes) SETTING("rank", command->rank);
    if (command->processes) SETTING("local_rank", command->local_rank);
    FOR_EACH (word, *arguments) vec_push(arena, &words, *word);
    show_progress(execution->device == DEVICE_HOST ? "running on the host twin" : "running");
    Text printed = {.arena = arena};
    int status = run_program(&words, output ? output : &printed, false);
    show_progress(NULL);
    if (status == CANNOT_START) return complain(command, "cannot start %s", words.items[0]);
    if (status > KILLED_BY)
        return complain(command, "the run ended with the signal '%s'", strsignal(status - KILLED_BY));
    if (execution->device == DEVICE_HOST && printed.length && !command->links.count)
        read_counters(execution, printed.data);
    return !status;
}
