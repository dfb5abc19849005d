/* Puts a pipelined program in order: when each node runs, and which values are sent between stages.
 *
 * Every stage can read an input. Any other value is sent to each stage that reads it, once and directly. Within a
 * microbatch, forward values may only go to later stages and backward ones to earlier stages, which is what lets any
 * schedule run without a deadlock. */
#include "ir/build.h"
#include "ir/pipeline.h"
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

typedef struct {
    Builder b;
    Diag *diag;
    Arena scratch;
    Map sent; /* by value and stage */
} Connector;

static int on_stage(Connector *connector, int value, const Node *user) {
    Builder *b = &connector->b;
    const Node *node = graph_node(b->graph, value);
    if (node->stage == user->stage || node->op == OP_INPUT) return value;
    Section section = section_of_value(node);
    if (in_microbatch_loop(section) && (section == SECTION_FORWARD) != (user->stage > node->stage)) {
        if (section == SECTION_FORWARD && user->section == SECTION_BACKWARD) {
            section = SECTION_BACKWARD;
        } else {
            error_at(connector->diag, user->pos,
                     "'%s' on stage %d reads '%s' from stage %d, but the %s pass runs %s the stages", user->name,
                     user->stage, node->name, node->stage, section == SECTION_FORWARD ? "forward" : "backward",
                     section == SECTION_FORWARD ? "up" : "down");
            return NO_NODE;
        }
    }
    int key[] = {value, user->stage}, *slot = map_slot(&connector->sent, key, sizeof key);
    if (*slot != MAP_ABSENT) return *slot;
    b->origin = *node;
    b->origin.stage = user->stage;
    b->origin.section = section;
    const char *why = arena_printf(b->graph->arena, "'%s' is on stage %d, and '%s' needs it on stage %d", node->name,
                                   node->stage, user->name, user->stage);
    return *slot = build_collective(b, OP_SEND, value, NULL, why);
}

Graph *connect_stages(PassContext *context, const Graph *given) {
    Graph *program = simplify(context, given);
    assign_sections(program);
    Connector connector = {
        .b = build_begin(context->arena, program), .diag = context->diag, .sent = {.arena = &connector.scratch}};
    int *map = arena_array(&connector.scratch, int, program->nodes.count);
    bool connected = true;
    for (int i = 0; i < program->nodes.count && connected; i++) {
        Node node = *graph_node(program, i);
        int *args = arena_array(&connector.scratch, int, node.arg_count);
        for (int k = 0; k < node.arg_count && connected; k++)
            connected = (args[k] = on_stage(&connector, map[node.args[k]], &node)) != NO_NODE;
        node.args = args;
        map[i] = graph_add(connector.b.graph, node);
    }
    Graph *result = connected ? build_end(&connector.b, map) : NULL;
    arena_free(&connector.scratch);
    return result;
}
