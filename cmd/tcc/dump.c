/* tcc run --dump. Most values never reach memory, so a second plan computes them, and the first stays as it was.
 * A bucket's padding may hold NaN, so there --find-nan takes a second plan too, at the run's own sizes. */
#include "cmd/tcc/execute.h"
#include "ir/build.h"
#include "lib/file.h"
#include "lib/map.h"
#include "lib/suggest.h"
#include "runtime/include/tcc_checkpoint.h"

#include <fnmatch.h>

/* In manual mode, the ranks' values are stacked along a new first dim. */
static void add_dumped(Builder *b, const char *name, int index) {
    const Node node = b->origin = *graph_node(b->graph, index);
    const Mesh *mesh = &b->graph->mesh;
    Port port = {name, index, node.dtype, node.shape, .alias = -1, .microbatch_dim = -1, .pos = node.pos};
    if (b->graph->manual) {
        port.node = build_reshape(b, index, shape_insert(node.shape, 0, 1));
        port.shape = shape_insert(node.shape, 0, mesh_ranks(mesh));
        for (int8_t a = 0; a < mesh->count; a++) port.sharding.dims[0].axes[port.sharding.dims[0].count++] = a;
    }
    port.sharding.is_auto = !b->graph->manual;
    for (int d = 0; d < MAX_FILE_DIMS; d++) port.layout[d] = d;
    vec_push(b->graph->arena, &b->graph->outputs, port);
}

bool choose_dumps(Command *command, const Graph **dumping) {
    const Graph *graph = command->graph;
    Arena *arena = command->arena;
    Builder b = build_begin(arena, graph);
    Map values = {.arena = arena}, written = values; /* of the nodes that share a name, the last is the user's */
    Words names = {0};
    FOR_EACH (node, graph->nodes) {
        if (map_get_string(&values, node->name) == MAP_ABSENT) vec_push(arena, &names, node->name);
        *map_slot_string(&values, node->name) = graph_add(b.graph, *node);
    }
    FOR_EACH (other, graph->other_names) {
        int node = map_get_string(&values, other->node);
        if (node == MAP_ABSENT) continue;
        *map_slot_string(&values, other->name) = node;
        vec_push(arena, &names, other->name);
    }
    FOR_EACH (port, graph->outputs) *map_slot_string(&written, port->name) = true;
    b.graph->outputs.count = b.graph->checks.count = 0;
    FOR_EACH (pattern, command->dumps) {
        Suggestion near = {.arena = arena, .word = *pattern};
        bool is_exact = map_get_string(&values, *pattern) != MAP_ABSENT, found = false;
        FOR_EACH (name, names) {
            int node = map_get_string(&values, *name);
            suggest(&near, *name);
            if (is_exact ? strcmp(*pattern, *name) : fnmatch(*pattern, *name, 0)) continue;
            if (graph_node(graph, node)->shape.rank + graph->manual > MAX_FILE_DIMS)
                return complain(command, "--dump: '%s' has too many dims for an output", *name);
            if (map_get_string(&written, *name) == MAP_ABSENT) add_dumped(&b, *name, node);
            *map_slot_string(&written, *name) = found = true;
        }
        if (!found) return complain(command, "--dump: no value is called '%s'%s", *pattern, suggestion_text(&near));
    }
    *dumping = b.graph->outputs.count ? b.graph : NULL;
    return true;
}

static bool merge_files(Command *command, const char *first, const char *second, Text *merged) {
    tcc_checkpoint *both = tcc_checkpoint_create();
    bool read = both && tcc_checkpoint_add(both, first) && tcc_checkpoint_add(both, second);
    Vec(SavedTensor) saved = {0};
    for (const tcc_stored *t; read && (t = tcc_checkpoint_at(both, (size_t)saved.count));) {
        size_t elements = 1;
        for (int d = 0; d < t->dims; d++) elements *= (size_t)t->shape[d];
        vec_push(command->arena, &saved,
                 (SavedTensor){t->name, t->dtype, t->dims, t->shape, (int)(t->bytes / elements), NULL});
    }
    if (read) *merged = lay_out_safetensors(command->arena, saved.items, saved.count);
    for (int i = 0; i < saved.count; i++)
        memcpy(saved.items[i].data, tcc_checkpoint_at(both, (size_t)i)->data,
               tcc_checkpoint_at(both, (size_t)i)->bytes);
    tcc_checkpoint_destroy(both);
    return read || complain(command, "%s", tcc_checkpoint_error());
}

static bool run_again(Execution execution, Command command, const Words *inputs, const char *output) {
    Words words = {0};
    FOR_EACH (word, *inputs) vec_push(command.arena, &words, *word);
    ADD_WORDS(command.arena, &words, "-o", output);
    command.report = NULL, execution.command = &command;
    command.compile.tuning = NULL, command.compile.memory_limit = 0, command.compile.pass_times = NULL;
    command.plan = compile(command.arena, command.graph, &command.compile, command.diag);
    return command.plan && build_library(&execution) && execute(&execution, command.seed, &words, NULL);
}

static bool fix_at_last_sizes(const Execution *execution, Command *fixed) {
    Command *command = execution->command;
    Text sizes = {.arena = command->arena};
    if (!read_file(work_file(execution, "sizes"), 1 << 10, &sizes)) return complain(command, "the run left no sizes");
    return fix_sizes(command, NULL, arena_copy(command->arena, sizes.data, sizes.length), fixed);
}

bool look_inside(const Execution *execution, const Words *inputs, const char *outputs) {
    Command *command = execution->command, second = *command;
    const char *values = work_file(execution, "values");
    const Graph *dumping = NULL;
    if (command->graph->sizing && !fix_at_last_sizes(execution, &second)) return false;
    if (command->graph->sizing && command->find_nan && !run_again(*execution, second, inputs, values)) return false;
    if (!choose_dumps(&second, &dumping)) return false;
    second.graph = dumping, second.find_nan = false;
    return (!dumping || run_again(*execution, second, inputs, values)) &&
           merge_files(command, outputs, dumping ? values : outputs, add_output(command, command->output));
}
