/* Cuts a pipelined graph into microbatches, by partitioning it over one more axis, which is time.
 *
 * The cut spreads forwards from the inputs that have a `microbatch_dim`, and then backwards into whatever only its
 * users need, such as a mask made from the row's index. A pending sum over this axis is accumulated, what it does not
 * cut is done once, and any other reshard is refused: a microbatch cannot see the ones that come after it. Only what
 * takes no matmul or attention to make, such as a count of the labels, is made from the whole batch beforehand. */
#include "ir/partition/partitioner.h"
#include "ir/partition/pipeline.h"

typedef struct {
    PassContext *context;
    const Graph *graph; /* with time as its one axis */
    Shardings *shardings;
    Role *roles;     /* an early value's is only a wish: it can be read in any cut */
    bool *is_early;  /* it is there, whole, before the first microbatch */
    bool *is_late;   /* it needs every microbatch */
    bool *is_costly; /* a matmul or attention on microbatches leads to it */
} Cutter;

/* Inputs with one batch size are cut alike, within the smallest of their blocks. */
static bool cut_inputs(Cutter *cutter, const Graph *given) {
    Map blocks = {.arena = cutter->context->arena};
    int64_t count = given->pipeline.microbatches;
    for (int round = 0; round < 2; round++)
        for (int i = 0; i < given->inputs.count; i++) {
            const Port *port = &given->inputs.items[i];
            int dim = port->microbatch_dim;
            if (dim < 0) continue;
            int *finest = map_slot(&blocks, &port->shape.dims[dim], sizeof(int64_t));
            int64_t block = port_local_shape(&given->mesh, port).dims[dim], least = block;
            if (block % count)
                return error_at(cutter->context->diag, port->pos,
                                "a rank's %lld rows of '%s' do not make %lld equal microbatches", (long long)block,
                                port->name, (long long)count);
            if (*finest != MAP_ABSENT) {
                const Port *other = &given->inputs.items[*finest];
                least = min64(block, port_local_shape(&given->mesh, other).dims[other->microbatch_dim]);
            }
            if (least == block) *finest = i;
            cutter->roles[port->node] = (Role){least / count, 0, port->node + 1, (int16_t)dim, ROLE_CUT, false};
        }
    return true;
}

static bool refuse(const Cutter *cutter, const Node *node, const char *reason, int operand) {
    return error_at(cutter->context->diag, node->pos,
                    "%s'%s' cannot be cut into microbatches without changing its result: it %s '%s'",
                    node->backward ? "the gradient of " : "", node->name, reason,
                    graph_arg(cutter->graph, node, operand)->name);
}

/* The operand whose cut a node takes, or -1. Only an early value's gives way to another's. */
static int leading_operand(const Cutter *cutter, const Node *node) {
    int leader = -1;
    for (int k = node->arg_count - 1; k >= 0; k--)
        if (cutter->roles[node->args[k]].kind == ROLE_CUT && (leader < 0 || !cutter->is_early[node->args[k]]))
            leader = k;
    return leader;
}

static void make_early(Cutter *cutter, int value) {
    IntVec pending = {0};
    vec_push(cutter->context->arena, &pending, value);
    while (pending.count) {
        int index = pending.items[--pending.count];
        const Node *node = graph_node(cutter->graph, index);
        Role *role = &cutter->roles[index];
        if (cutter->is_early[index] || (role->kind == ROLE_WHOLE && !cutter->is_late[index])) continue;
        cutter->is_early[index] = true;
        cutter->is_late[index] = false;
        cutter->shardings->labels[0][index] = (Label){.kind = ROLE_WHOLE};
        if (role->kind != ROLE_CUT) role->kind = ROLE_WHOLE;
        for (int k = 0; k < node->arg_count; k++) vec_push(cutter->context->arena, &pending, node->args[k]);
    }
}

static bool cut_forwards(Cutter *cutter, int index) {
    const Node *node = graph_node(cutter->graph, index);
    Label *label = &cutter->shardings->labels[0][index];
    cutter->is_early[index] = node->op == OP_INPUT;
    int leader = leading_operand(cutter, node);
    for (int k = 0; k < node->arg_count; k++) {
        cutter->is_late[index] |= cutter->is_late[node->args[k]];
        cutter->is_costly[index] |= cutter->is_costly[node->args[k]] || (leader >= 0 && is_heavy(node));
    }
    if (leader < 0) return true;
    cutter->roles[index] = cutter->roles[node->args[0]];
    if (node->op == OP_RESULT) return true;
    bool fits = label_for(cutter->shardings, index, 0, leader, &cutter->roles[node->args[leader]], label);
    if (!fits) return refuse(cutter, node, "mixes the rows of", leader);
    for (int k = 0; k < node->arg_count; k++) {
        int value = node->args[k];
        if (cutter->is_late[value] && cutter->is_costly[value]) return refuse(cutter, node, "needs all of them for", k);
        if (cutter->is_late[value]) make_early(cutter, value);
        Role wanted = role_under(cutter->shardings, index, 0, label, k);
        bool is_cut = cutter->roles[value].kind == ROLE_CUT && !cutter->is_early[value];
        if (is_cut && !role_equal(&wanted, &cutter->roles[value]))
            return refuse(cutter, node, "needs other rows of", k);
    }
    cutter->roles[index] = role_under(cutter->shardings, index, 0, label, RESULT);
    cutter->is_late[index] = cutter->roles[index].kind != ROLE_CUT;
    return true;
}

static void add_wish(Role *wishes, int value, Role role) {
    wishes[value] =
        wishes[value].kind == ROLE_UNKNOWN || role_equal(&wishes[value], &role) ? role : (Role){.kind = ROLE_WHOLE};
}

static void cut_backwards(Cutter *cutter) {
    const Graph *graph = cutter->graph;
    Role *wishes = arena_array(cutter->context->arena, Role, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) wishes[i].kind = ROLE_UNKNOWN;
    FOR_EACH (port, graph->outputs) wishes[port->node].kind = ROLE_WHOLE;
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph_node(graph, i);
        Label *label = &cutter->shardings->labels[0][i], wished;
        bool is_open =
            label->kind == ROLE_WHOLE && wishes[i].kind == ROLE_CUT && node->arg_count && node->op != OP_RESULT;
        if (is_open && label_for(cutter->shardings, i, 0, RESULT, &wishes[i], &wished)) *label = wished;
        for (int k = 0; k < node->arg_count; k++)
            add_wish(wishes, node->args[k],
                     node->op == OP_RESULT ? wishes[i] : role_under(cutter->shardings, i, 0, label, k));
    }
}

static Graph *over_time(Arena *arena, const Graph *given) {
    Graph *graph = graph_like(arena, given);
    FOR_EACH (node, given->nodes) vec_push(arena, &graph->nodes, *node);
    graph->mesh = (Mesh){1, {{.name = "microbatches", .size = given->pipeline.microbatches}}};
    FOR_EACH (port, graph->inputs) port->sharding = (DeclaredSharding){0};
    FOR_EACH (port, graph->outputs) port->sharding = (DeclaredSharding){0};
    return graph;
}

/* A balance orders the whole batch, so a constraint cannot ask for it within a microbatch. */
static void release_balanced_cuts(Arena *arena, const Cutter *cutter, const Mesh *mesh) {
    for (int i = 0; i < cutter->graph->nodes.count; i++) {
        Node *node = graph_node(cutter->graph, i);
        const Label *label = &cutter->shardings->labels[0][i];
        if (!node->sharding || label->kind != ROLE_CUT) continue;
        DeclaredSharding *sharding = arena_copy(arena, node->sharding, sizeof *sharding);
        AxisList *axes = &sharding->dims[label->dim];
        if (axes->count == 1 && mesh->axes[axes->axes[0]].balance != BALANCE_NONE) axes->count = 0;
        node->sharding = sharding;
    }
}

Graph *cut_microbatches(PassContext *context, const Graph *given) {
    int count = given->nodes.count;
    Cutter cutter = {.context = context, .graph = over_time(context->arena, given)};
    cutter.shardings = shardings_begin(context->arena, cutter.graph, true);
    cutter.shardings->labels[0] = arena_array(context->arena, Label, count);
    cutter.roles = arena_array(context->arena, Role, count);
    cutter.is_early = arena_array(context->arena, bool, count);
    cutter.is_late = arena_array(context->arena, bool, count);
    cutter.is_costly = arena_array(context->arena, bool, count);
    if (given->pipeline.microbatches > 1 && !cut_inputs(&cutter, given)) return NULL;
    for (int i = 0; i < count; i++)
        if (!cut_forwards(&cutter, i)) return NULL;
    cut_backwards(&cutter);
    release_balanced_cuts(context->arena, &cutter, &given->mesh);
    Graph *graph = write_rank_program(context, cutter.shardings);
    if (!graph) return NULL;
    graph->mesh = given->mesh;
    for (int i = 0; i < graph->inputs.count; i++) graph->inputs.items[i].sharding = given->inputs.items[i].sharding;
    for (int i = 0; i < graph->outputs.count; i++) graph->outputs.items[i].sharding = given->outputs.items[i].sharding;
    graph = simplify(context, graph);
    assign_sections(graph);
    return graph;
}
