/* Puts a pipelined program in order: when each node runs, and which values are sent between stages.
 *
 * Every stage can read an input. Any other value is sent to each stage that reads it, once and directly. */
#include "ir/build.h"
#include "ir/cost.h"
#include "ir/partition/pipeline.h"
#include "lib/map.h"

static Section section_of_value(const Node *node) {
    return node->op == OP_ACCUMULATE || node->op == OP_COLLECT ? SECTION_AFTER : node->section;
}

void assign_sections(Graph *graph) {
    FOR_EACH (node, graph->nodes) {
        bool starts_loop = node->op == OP_MICROBATCH || node->op == OP_MICROBATCH_INDEX;
        bool ends_loop = node->op == OP_ACCUMULATE || node->op == OP_COLLECT;
        node->section = starts_loop || ends_loop ? SECTION_FORWARD : SECTION_BEFORE;
        for (int k = 0; k < node->arg_count; k++)
            node->section = (Section)max64(node->section, section_of_value(graph_arg(graph, node, k)));
        if (node->section == SECTION_FORWARD && node->backward && !ends_loop) node->section = SECTION_BACKWARD;
    }
}

/* A further cut: of the first dim whose blocks it divides, or else of the longest that has none. */
static bool find_share(const Sharding *sharding, const Shape *shape, Cut *cut) {
    int longest = -1;
    for (cut->dim = 0; cut->dim < shape->rank; cut->dim++) {
        Sharding cuts = sharding_on(sharding, 1u << cut->dim);
        int64_t run = cuts.count ? cuts.cuts[cuts.count - 1].stride : shape->dims[cut->dim];
        cut->stride = run / cut->size;
        if (run % cut->size == 0 && sharding_admits(sharding, cut)) return true;
        if (!cuts.count && run > (longest < 0 ? cut->size : shape->dims[longest])) longest = cut->dim;
    }
    cut->dim = longest;
    if (longest >= 0) cut->stride = ceil_div(shape->dims[longest], cut->size);
    return longest >= 0;
}

static int64_t block_bytes(const Node *value, const Sharding *sharding) {
    Shape block = local_shape(sharding, &value->shape);
    return shape_elements(&block) * dtype_bytes(value->dtype);
}

bool cut_into_shares(const Target *target, const Graph *graph, const Node *value, Sharding *sharding) {
    const Mesh *mesh = &graph->mesh;
    Group stages = group_over(mesh, axes_of_set(1u << graph->pipeline.axis));
    Link between = group_link(target, mesh, &stages);
    int64_t whole = block_bytes(value, sharding), least = transfer_ns(between, whole);
    AxisSet sharers = 0, taken = sharding->partial | set_of_axes(axes_of_cuts(sharding)) | 1u << graph->pipeline.axis;
    for (int axis = mesh->count - 1; axis >= 0; axis--) {
        Cut cut = {.axis = axis, .size = mesh->axes[axis].size};
        if (taken >> axis & 1 || cut.size == 1 || !find_share(sharding, &value->shape, &cut)) continue;
        Sharding shared = *sharding;
        sharding_add(&shared, cut);
        Group group = group_over(mesh, axes_of_set(sharers | 1u << axis));
        int64_t share = block_bytes(value, &shared);
        int64_t ns = memory_ns(target, 2 * share) + transfer_ns(between, share) +
                     transfer_ns(collective_link(target, mesh, &group), (group.size - 1) * share);
        if (ns >= least) continue;
        least = ns;
        *sharding = shared;
        sharers |= 1u << axis;
    }
    return sharers;
}

static int on_stage(Builder *b, Map *sent, int value, const Node *user) {
    const Node *node = graph_node(b->graph, value);
    if (node->stage == user->stage || node->op == OP_INPUT) return value;
    Section section = section_of_value(node);
    /* What only the backward pass needs on an earlier stage travels with it. */
    if (section == SECTION_FORWARD && user->section == SECTION_BACKWARD && user->stage < node->stage)
        section = SECTION_BACKWARD;
    int key[] = {value, user->stage, (int)section}, *slot = map_slot(sent, key, sizeof key);
    if (*slot != MAP_ABSENT) return *slot;
    b->origin = *node;
    b->origin.stage = user->stage;
    b->origin.section = section;
    const char *why =
        arena_printf(b->graph->arena, "%s'%s' is on stage %d, and '%s' needs it on stage %d",
                     node->backward ? "a backward value of " : "", node->name, node->stage, user->name, user->stage);
    return *slot = build_collective(b, OP_SEND, value, NULL, why);
}

Graph *connect_stages(PassContext *context, const Graph *given) {
    Graph *program = simplify(context, given);
    assign_sections(program);
    Arena scratch = {0};
    Map sent = {.arena = &scratch};
    Builder b = build_begin(context->arena, program);
    int *map = arena_array(&scratch, int, program->nodes.count);
    for (int i = 0; i < program->nodes.count; i++) {
        Node node = *graph_node(program, i);
        int *args = arena_array(&scratch, int, node.arg_count);
        for (int k = 0; k < node.arg_count; k++) args[k] = on_stage(&b, &sent, map[node.args[k]], &node);
        node.args = args;
        map[i] = graph_add(b.graph, node);
    }
    Graph *result = build_end(&b, map);
    arena_free(&scratch);
    return result;
}

static int copy_on_stage(Builder *b, const Port *output, int stage) {
    b->origin = *graph_node(b->graph, output->node);
    bool is_input = b->origin.op == OP_INPUT;
    b->origin.stage = stage;
    b->origin.section = SECTION_AFTER;
    if (is_input) return build_identity(b, output->node);
    const char *why = arena_printf(b->graph->arena, "'%s' replaces '%s', which stage %d reads too", output->name,
                                   b->graph->inputs.items[output->alias].name, stage);
    return build_collective(b, OP_SEND, output->node, NULL, why);
}

Graph *repeat_aliased_outputs(PassContext *context, const Graph *given) {
    if (!given->pipeline.enabled) return (Graph *)given;
    Builder b = build_begin(context->arena, given);
    int *written_by = arena_array(context->arena, int, given->nodes.count); /* by input: one more than the output */
    for (int i = 0; i < given->outputs.count; i++)
        if (given->outputs.items[i].alias >= 0)
            written_by[given->inputs.items[given->outputs.items[i].alias].node] = i + 1;
    FOR_EACH (node, given->nodes) graph_add(b.graph, *node);
    Map done = {.arena = context->arena};
    for (int i = 0; i < b.graph->nodes.count; i++) { /* a copy may read an input too */
        Node reader = *graph_node(b.graph, i);
        for (int k = 0; k < reader.arg_count; k++) {
            int input = reader.args[k];
            if (input >= given->nodes.count || !written_by[input]) continue;
            Port output = given->outputs.items[written_by[input] - 1];
            int key[] = {input, reader.stage}, *slot = map_slot(&done, key, sizeof key);
            if (*slot != MAP_ABSENT || graph_node(given, output.node)->stage == reader.stage) continue;
            *slot = output.node = copy_on_stage(&b, &output, reader.stage);
            vec_push(context->arena, &b.graph->outputs, output);
        }
    }
    return b.graph;
}
