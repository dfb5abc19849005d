/* What is legal in a graph or its plan, and probably not meant. */
#include "codegen/report/describe.h"
#include "codegen/report/memory.h"

enum { LARGE_BYTES = 1 << 20 };

typedef struct {
    const Graph *given;
    const Plan *plan;
    Arena *arena;
    bool *trained; /* by input: the graph takes its gradient */
} Review;

/* Only the last of a chain of unused nodes is named. */
static void warn_of_unused(const Review *r) {
    const Graph *graph = r->given;
    int *users = graph_count_users(r->arena, graph);
    FOR_EACH (check, graph->checks) users[check->node]++;
    FOR_EACH_OF (axis, graph->mesh.axes, graph->mesh.count)
        if (axis->balance == BALANCE_INPUT) users[graph->inputs.items[axis->balance_input].node]++;
    FOR_EACH (input, graph->inputs) users[input->node] += input->hints.unused;
    FOR_EACH (output, graph->outputs)
        if (output->alias >= 0) users[graph->inputs.items[output->alias].node]++;
    FOR_EACH (node, graph->nodes)
        if (!users[node - graph->nodes.items])
            warning_at(r->plan->diag, node->pos,
                       node->op == OP_INPUT ? "nothing uses the input '%s'; remove it [-Wunused]"
                                            : "nothing uses '%s'; remove it, or make it an output [-Wunused]",
                       node->name);
}

/* A later state of an input: parts of it were overwritten, or a step of training was added to it. */
typedef struct {
    int input; /* from 1; 0 if the node has none */
    bool is_updated, decays, has_gradient;
} State;

static bool keeps_state(const Graph *graph, const Node *node, int operand) {
    if (shape_elements(&graph_arg(graph, node, operand)->shape) != shape_elements(&node->shape)) return false;
    if (node->op == OP_ADD || node->op == OP_MUL) return true;
    if (node->op == OP_WHERE) return operand;
    return !operand && (node->op == OP_SUB || node->op == OP_CAST || node->op == OP_RESHAPE || is_update(node));
}

/* A `where` that puts a row into a tensor overwrites it as an update does. One that fills in a number is a mask. */
static bool overwrites(const Graph *graph, const Node *node, int operand) {
    if (node->op != OP_WHERE) return is_update(node);
    const Node *other = graph_arg(graph, node, 3 - operand);
    return other->shape.rank && other->op != OP_CONSTANT &&
           shape_elements(&other->shape) < shape_elements(&node->shape);
}

/* A weight goes before the moment that is added to it. */
static int claim_of(const Review *r, State state) {
    return !state.input ? 0 : state.is_updated ? 4 : r->trained[state.input - 1] ? 3 : state.decays ? 2 : 1;
}

static State *find_states(const Review *r) {
    const Graph *graph = r->given;
    State *states = arena_array(r->arena, State, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        bool has_gradient = node->op == OP_GRAD;
        if (node->op == OP_INPUT) states[i].input = i + 1;
        for (int a = 0; a < node->arg_count; a++) {
            State own = states[node->args[a]];
            has_gradient |= own.has_gradient;
            if (!keeps_state(graph, node, a)) continue;
            if (overwrites(graph, node, a))
                own.is_updated = true;
            else if (node->op != OP_RESHAPE)
                own.is_updated = false;
            own.decays |= node->op == OP_MUL && !own.has_gradient && graph_arg(graph, node, !a)->op == OP_CONSTANT;
            if (claim_of(r, own) > claim_of(r, states[i])) states[i] = own;
        }
        states[i].has_gradient = has_gradient;
    }
    return states;
}

/* An alias has its input's sharding. */
static bool could_alias(const Port *output, const Port *input) {
    bool is_own = !output->sharding.is_auto && !input->sharding.is_auto &&
                  !shardings_equal(&output->sharding, &(DeclaredSharding){0});
    return output->alias < 0 && input->dtype == output->dtype && shape_equal(&input->shape, &output->shape) &&
           (!is_own || shardings_equal(&output->sharding, &input->sharding));
}

static void warn_of_copies(const Review *r) {
    const Graph *graph = r->plan->graph;
    const State *states = find_states(r);
    bool *aliased = arena_array(r->arena, bool, graph->inputs.count);
    FOR_EACH (output, graph->outputs)
        if (output->alias >= 0) aliased[output->alias] = true;
    for (int i = 0; i < r->given->outputs.count; i++) {
        const Port *output = &graph->outputs.items[i];
        State state = states[r->given->outputs.items[i].node];
        if (claim_of(r, state) < 2 || !(state.is_updated || state.has_gradient) || aliased[state.input - 1]) continue;
        const Port *input = &r->given->inputs.items[state.input - 1];
        if (could_alias(&r->given->outputs.items[i], input) && port_block_bytes(graph, output) >= LARGE_BYTES)
            warning_at(r->plan->diag, output->pos,
                       "'%s' is an updated copy of '%s', and takes %s more on each rank; to update that in place, add "
                       "'alias: %s' [-Walias]",
                       output->name, input->name, bytes_text(r->arena, port_block_bytes(graph, output)), input->name);
    }
}

static bool is_scaled(const Graph *graph, const Node *node) {
    return node->op == OP_MUL &&
           shape_elements(&graph_arg(graph, node, 1)->shape) < shape_elements(&graph_arg(graph, node, 0)->shape);
}

/* The input of which a node is a view, a cast, a scaling or an update; or -1. Input i is node i. */
static int input_behind(const Graph *graph, int index) {
    for (const Node *node; (node = graph_node(graph, index))->op != OP_INPUT; index = node->args[0])
        if (!node->arg_count || (node->root == index && node->op != OP_CAST && node->op != OP_PAD && !is_update(node) &&
                                 !is_scaled(graph, node)))
            return -1;
    return index;
}

/* A product's second operand or a lookup's table, if it is a matrix; an updated input; keys that outnumber queries. */
static bool *find_weights_and_caches(const Review *r) {
    const Graph *graph = r->given;
    bool *found = arena_array(r->arena, bool, graph->inputs.count + 1) + 1;
    FOR_EACH (node, graph->nodes) {
        bool is_product =
            node->op == OP_LINEAR || node->op == OP_MATMUL || node->op == OP_SCALED_MATMUL || node->op == OP_EINSUM;
        bool is_gradient =
            is_product && graph_arg(graph, node, 0)->op == OP_TRANSPOSE && graph_arg(graph, node, 0)->shape.rank == 2;
        if (is_product && !is_gradient && (graph_arg(graph, node, 1)->shape.rank == 2 || node->op == OP_EINSUM))
            found[input_behind(graph, node->args[1])] = true;
        if (node->op == OP_TAKE || is_update(node)) found[input_behind(graph, node->args[0])] = true;
        if (node->op == OP_ATTENTION && graph_arg(graph, node, 1)->shape.dims[2] > node->shape.dims[2])
            found[input_behind(graph, node->args[1])] = found[input_behind(graph, node->args[2])] = true;
    }
    return found;
}

/* Training gathers sharded weights on purpose, and so does a program that is written by hand. Nor is the user
 * told of a sharding that was left to the compiler. */
static void warn_of_gathers(const Review *r) {
    const Graph *graph = r->plan->spmd;
    FOR_EACH (node, r->given->nodes)
        if (node->op == OP_GRAD || node->backward || r->given->manual) return;
    bool *candidates = find_weights_and_caches(r);
    int *inputs = arena_array(r->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->inputs.count; i++) inputs[graph->inputs.items[i].node] = i;
    FOR_EACH (node, graph->nodes) {
        int source =
            node->op == OP_ALL_GATHER && node_bytes(node) >= LARGE_BYTES ? input_behind(graph, node->args[0]) : -1;
        if (source < 0 || !candidates[inputs[source]]) continue;
        candidates[inputs[source]] = false;
        const Port *input = &r->given->inputs.items[inputs[source]];
        if (input->sharding.is_auto || input->sharding.auto_axes.count) continue;
        warning_at(r->plan->diag, input->sharding.pos,
                   "'%s' is gathered %s in every run, to %s on each rank; shard it as its users need, or replicate it "
                   "[-Wgather]",
                   input->name, group_text(r->arena, r->plan, node), bytes_text(r->arena, node_bytes(node)));
    }
}

static void warn_of_memory(const Review *r) {
    const Plan *plan = r->plan;
    Provision with_copies = plan->buckets ? whole_provision(plan) : (Provision){0};
    for (int stage = 0; stage < plan->stage_count; stage++) {
        RankMemory memory = rank_memory(plan, stage);
        if (plan->buckets) memory.workspace = with_copies.workspace + with_copies.mapped;
        if (memory_total(memory) <= plan->target->memory_bytes) continue;
        const Port *largest = r->given->outputs.items;
        FOR_EACH (port, r->given->inputs)
            if (port_block_bytes(r->given, port) > port_block_bytes(r->given, largest)) largest = port;
        bool is_workspace = memory.workspace > memory.inputs + memory.outputs;
        warning_at(plan->diag,
                   is_workspace ? plan_node(plan, plan->stages[stage].steps.items[memory.peak]->node)->pos
                                : largest->pos,
                   "a rank needs %s and the %s has %s: %s of inputs, %s of outputs and %s of workspace; %s [-Wmemory]",
                   bytes_text(r->arena, memory_total(memory)), plan->target->name,
                   bytes_text(r->arena, plan->target->memory_bytes), bytes_text(r->arena, memory.inputs),
                   bytes_text(r->arena, memory.outputs), bytes_text(r->arena, memory.workspace),
                   is_workspace ? "its peak is here, so try --memory-limit, 'recompute' or smaller sizes"
                                : "shard over more ranks");
        return;
    }
}

void warn_of_graph(const Graph *given, const Plan *plan, const bool silenced[WARNING_KINDS]) {
    static void (*const kinds[WARNING_KINDS])(const Review *) = {warn_of_unused, warn_of_copies, warn_of_gathers,
                                                                 warn_of_memory};
    Arena arena = {0};
    Review review = {given, plan, &arena, arena_array(&arena, bool, given->inputs.count)};
    FOR_EACH (node, given->nodes)
        if (node->op == OP_GRAD && graph_arg(given, node, 1)->op == OP_INPUT) review.trained[node->args[1]] = true;
    for (int kind = 0; kind < WARNING_KINDS; kind++)
        if (!silenced[kind]) kinds[kind](&review);
    arena_free(&arena);
}
