#include "ir/partition/replicas.h"

static AxisSet replicating(const Port *port) {
    AxisSet named = set_of_axes(port->sharding.partial);
    for (int d = 0; d < port->shape.rank; d++) named |= set_of_axes(port->sharding.dims[d]);
    return ~named;
}

static AxisSet spanned(const Node *node) {
    if (op_table[node->op].class != CLASS_COLLECTIVE) return 0;
    return node->attrs->group.ranks ? ~0u : set_of_axes(node->attrs->group.axes);
}

/* A permute or an exchange is not among these: it may leave copies where its operand had none. */
static bool tells_members_apart(const Node *node) {
    return node->op == OP_AXIS_INDEX || node->op == OP_REDUCE_SCATTER || node->op == OP_ALL_TO_ALL ||
           node->op == OP_REDUCE;
}

AxisSet *find_replicas(Arena *arena, const Graph *program) {
    int count = program->nodes.count;
    AxisSet *same = arena_array(arena, AxisSet, count), *promised = arena_array(arena, AxisSet, count);
    FOR_EACH (input, program->inputs) same[input->node] = replicating(input);
    for (int i = 0; i < count; i++) {
        const Node *node = graph_node(program, i);
        if (node->op != OP_INPUT) same[i] = ~0u;
        for (int a = 0; a < node->arg_count; a++) same[i] &= same[node->args[a]];
        same[i] |= spanned(node);
        if (tells_members_apart(node)) same[i] &= ~set_of_axes(node->attrs->group.axes);
    }
    /* A manual graph can make equal values from unequal ones, in ways that only its outputs show. */
    FOR_EACH (output, program->outputs) promised[output->node] |= replicating(output);
    for (int i = count - 1; i >= 0; i--) {
        const Node *node = graph_node(program, i);
        for (int a = 0; a < node->arg_count; a++) promised[node->args[a]] |= promised[i] & ~spanned(node);
        same[i] |= promised[i];
    }
    return same;
}
