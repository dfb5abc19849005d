/* tcc check: random inputs through the compiled graph and through the evaluator. */
#include "cmd/driver/protocol.h"
#include "cmd/tcc/execute.h"
#include "ir/evaluate/evaluate.h"
#include "ir/sizes/sizing.h"
#include "lib/map.h"
#include "lib/safetensors.h"
#include "runtime/include/tcc_checkpoint.h"

#include <math.h>

typedef struct {
    Reference *reference;
    const char *output;
} Trial;

static const Graph *reference_graph(Command *command) {
    PassContext context = {
        .arena = command->arena, .diag = command->diag, .target = &command->target, .without_calls = true};
    FOR_EACH (node, command->graph->nodes) {
        if (node->op == OP_GRAD || node->op == OP_EQUIVALENT || node->op == OP_RESULT_GRADIENT)
            return decompose(&context, command->graph);
    }
    return command->graph;
}

/* The evaluator keeps the ports, and a few copies of the largest value or attention matrix. */
static double evaluator_bytes(const Command *command) {
    const Graph *graph = command->graph;
    double largest = 0, ports = 0;
    FOR_EACH (node, graph->nodes) {
        double elements = (double)shape_elements(&node->shape);
        if (op_table[node->op].takes & ATTR(CAUSAL))
            elements *= fmax(1, 2 * (double)graph_arg(graph, node, 1)->shape.dims[2] / (double)node->shape.dims[3]);
        largest = fmax(largest, elements);
    }
    FOR_EACH (port, graph->inputs) ports += (double)shape_elements(&port->shape);
    FOR_EACH (port, graph->outputs) ports += (double)shape_elements(&port->shape);
    return sizeof(Element) * (6 * largest + 2 * ports * (double)command->runs);
}

/* Strides may lay several elements on one place; all of them then take the value that is written there last. */
static void share_overlapping(Arena *arena, const Mesh *mesh, const Port *port, Tensor *input) {
    Map places = {.arena = arena};
    int64_t size = shape_elements(&port->shape);
    for (int64_t i = size - 1; i >= 0 && port->has_strides; i--) {
        int64_t key[MAX_FILE_DIMS + 1] = {0}, rest = i; /* the offset, and the block along each dim */
        for (int d = port->shape.rank - 1; d >= 0; rest /= port->shape.dims[d--]) {
            int64_t index = rest % port->shape.dims[d];
            int64_t block = ceil_div(port->shape.dims[d], axes_size(mesh, &port->sharding.dims[d]));
            key[0] += index % block * port->strides[d];
            key[d + 1] = port->strides[d] ? index / block : 0;
        }
        int *last = map_slot(&places, key, sizeof key);
        if (*last == MAP_ABSENT) *last = (int)i;
        for (int part = 0; part < input->parts; part++)
            input->elements[part * size + i] = input->elements[part * size + *last];
    }
}

static bool save_inputs(Command *command, const Tensor *inputs, const char *path) {
    Arena scratch = {0};
    Vec(SavedTensor) saved = {0};
    for (int i = 0; i < command->graph->inputs.count; i++)
        for (int part = 0; part < inputs[i].parts; part++) {
            const Port *port = &command->graph->inputs.items[i];
            vec_push(&scratch, &saved, saved_port(port));
            if (part) saved.items[saved.count - 1].name = arena_printf(&scratch, ADDEND_NAME, port->name, part);
        }
    Text file = lay_out_safetensors(&scratch, saved.items, saved.count);
    const SavedTensor *next = saved.items;
    for (const Tensor *input = inputs; next && input < inputs + command->graph->inputs.count; next += input++->parts)
        for (int64_t size = shape_elements(&input->shape), i = 0; i < size * input->parts; i++)
            scalar_store(input->dtype, input->elements[i].value, next[i / size].data + i % size * next->element_bytes);
    bool written = write_work_file(command, path, &file);
    arena_free(&scratch);
    return written;
}

static bool prepare_trials(Execution *execution, Trial *trials, Words *files) {
    Command *command = execution->command;
    Arena *arena = command->arena;
    const Graph *reference = reference_graph(command);
    show_progress("evaluating the reference");
    for (int run = 0; run < command->runs && reference; run++) {
        Tensor *inputs = draw_inputs(arena, command->graph, (uint64_t)command->seed + ((uint64_t)run << 32));
        for (int i = 0; i < command->graph->inputs.count; i++)
            share_overlapping(arena, &command->graph->mesh, &command->graph->inputs.items[i], &inputs[i]);
        const char *path = work_file(execution, arena_printf(arena, "in%d", run));
        trials[run] = (Trial){make_reference(arena, reference, inputs, command->diag),
                              work_file(execution, arena_printf(arena, "out%d", run))};
        if (!trials[run].reference || !save_inputs(command, inputs, path)) return false;
        ADD_WORDS(arena, files, "-i", path, "-o", trials[run].output);
    }
    return reference;
}

static bool compare_outputs(Command *command, const Trial *trial, const char *occasion) {
    tcc_checkpoint *results = tcc_checkpoint_create();
    bool readable =
             (results && tcc_checkpoint_add(results, trial->output)) || complain(command, "%s", tcc_checkpoint_error()),
         right = readable;
    for (int i = 0; i < command->graph->outputs.count && readable; i++) {
        Arena scratch = {0};
        const Port *port = &command->graph->outputs.items[i];
        const tcc_stored *stored = tcc_checkpoint_find(results, port->name);
        int64_t size = shape_elements(&port->shape), bytes = dtype_bytes(port->dtype);
        const char *wrong = "is missing";
        if (stored && stored->bytes == (size_t)(size * bytes)) {
            Tensor got = {port->dtype, port->shape, 1, arena_array(&scratch, Element, size)};
            for (int64_t e = 0; e < size; e++)
                got.elements[e].value = scalar_load(port->dtype, (const char *)stored->data + e * bytes);
            wrong = compare_output(&scratch, trial->reference, i, &got);
        }
        if (wrong)
            right = error_at(command->diag, port->pos, "'%s' differs from the reference%s: %s", port->name, occasion,
                             wrong);
        arena_free(&scratch);
    }
    tcc_checkpoint_destroy(results);
    return right;
}

/* One run that proves something of an output is enough. */
static bool is_conclusive(Command *command, const Trial *trials) {
    bool conclusive = true;
    for (int i = 0; i < command->graph->outputs.count; i++) {
        const Port *port = &command->graph->outputs.items[i];
        const char *why = NULL;
        for (int run = 0; run < command->runs && (why = why_unproven(trials[run].reference, i));) run++;
        if (why)
            conclusive =
                error_at(command->diag, port->pos,
                         "the check proves nothing of '%s', since %s; choose other inputs with x-range or x-values",
                         port->name, why);
    }
    return conclusive;
}

static bool check_counters(const Execution *execution) {
    Totals planned = plan_totals(execution->command->plan);
    return !execution->counted || execution->matches_plan ||
           complain(execution->command,
                    "the plan has %lld launches and sends %lld bytes, but the twin counted %lld and %lld",
                    (long long)planned.kernels, (long long)planned.bytes_sent,
                    (long long)execution->measured.kernel_launches, (long long)execution->measured.bytes_sent);
}

static void announce(const Execution *execution) {
    Command *command = execution->command;
    const Graph *graph = command->graph;
    int ranks = mesh_ranks(&graph->mesh);
    if (command->report && descriptor_of(command->report) == descriptor_of("-")) return;
    Text *text = add_output(command, NULL);
    text_printf(text, "%s: %s on %d rank%s of %s", graph->name,
                command->dry ? "the schedule is sound" : "agrees with the reference", ranks, ranks == 1 ? "" : "s",
                execution->device == DEVICE_HOST ? "the host twin"
                : command->share_gpu             ? "one GPU"
                                                 : "GPUs");
    if (bucket_count(command->plan))
        text_printf(text, ", in each of %d buckets", bucket_count(command->plan));
    else if (execution->counted)
        text_printf(text, " (launches: %lld, matmul calls: %lld, bytes sent: %lld)",
                    (long long)execution->measured.kernel_launches, (long long)execution->measured.matmul_calls,
                    (long long)execution->measured.bytes_sent);
    text_add(text, "\n");
}

static bool check_runs(Execution *execution) {
    Command *command = execution->command;
    Trial *trials = arena_array(command->arena, Trial, command->runs);
    Words files = {0};
    if (!command->dry && !prepare_trials(execution, trials, &files)) return false;
    for (int64_t seed = command->seed; seed < command->seed + command->seeds; seed++) {
        bool right = execute(execution, seed, &files, NULL);
        for (int run = 0; run < command->runs && right && !command->dry; run++)
            right = compare_outputs(command, &trials[run],
                                    command->runs > 1 ? arena_printf(command->arena, " in run %d", run + 1) : "");
        if (right && check_counters(execution)) continue;
        return command->seeds > 1 && complain(command, "that was with the schedule of seed %lld", (long long)seed);
    }
    return command->dry || is_conclusive(command, trials);
}

/* Each is run full, and with padding. */
static bool check_buckets(Execution *execution) {
    Command *command = execution->command, fixed;
    const Sizing *sizing = command->graph->sizing;
    bool right = true;
    for (int i = 0; i < 2 * bucket_count(command->plan) && right; i++) {
        const int64_t *least, *most;
        const Plan *bucket = bucket_at(command->plan, i / 2, &least, &most);
        int64_t *sizes = arena_array(command->arena, int64_t, sizing->count);
        for (int s = 0; s < sizing->count; s++) sizes[s] = i % 2 ? most[s] : least[s] + (most[s] - least[s]) / 3;
        if (i % 2 == 0 && !memcmp(sizes, most, sizeof *sizes * (size_t)sizing->count)) continue;
        execution->command = &fixed;
        right = fix_sizes(command, bucket, sizes, &fixed) && check_runs(execution);
        execution->command = command;
        if (!right) complain(command, "that was with %s", sizes_text(command->arena, sizing, sizes));
    }
    return right;
}

static bool check(Execution *execution) {
    Command *command = execution->command;
    if (!(bucket_count(command->plan) ? check_buckets : check_runs)(execution)) return false;
    add_report(command, execution->counted ? &execution->measured : NULL);
    announce(execution);
    return true;
}

bool command_check(Command *command) {
    Execution execution;
    command->compile.verify = true;
    command->read.needs_hints = !command->dry;
    command->runs = max64(command->runs, 1);
    if (!load_plan(command)) return false;
    int last = (int)min64(mesh_ranks(&command->graph->mesh), 64) - 1; /* the twin's mask has 64 bits */
    if (command->held_back > last) return complain(command, "--hold-back needs a rank from 0 to %d", last);
    bool done = open_execution(command, evaluator_bytes(command), &execution) && check(&execution);
    close_execution(&execution);
    return done;
}
