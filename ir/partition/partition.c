/* From a global graph and its labels to the program of one rank. Each node asks for its operands in the shardings that
 * its labels imply, and then works on blocks. A value is resharded once for all the users that want it alike, and a
 * sharding that is a slice of another is taken from that one. */
#include "ir/partition/partitioner.h"
#include "ir/partition/pipeline.h"

/* A value in one sharding. */
typedef struct Version {
    const Sharding *sharding;
    int node; /* NO_NODE while it is only wanted */
    int stage;
    struct Version *next;
} Version;

typedef struct {
    Partitioner p;
    const Target *target;
    const Graph *graph;
    const Shardings *shardings;
    int *local;         /* each value's block, in the sharding that its node gives it */
    int *second;        /* by node: its second result, if the node's work made that already */
    const Port **ports; /* by node: an input's */
    Version **others;   /* by value */
} Writer;

/* Who wants a value, and how. */
typedef struct {
    Sharding sharding;
    const Node *user; /* an output stands for its own value's node */
    int user_index;   /* NO_NODE for an output */
    const Port *port;
} Want;

static Sharding own_sharding(const Writer *w, int value) {
    const Port *port = w->ports[value];
    if (port) return sharding_from_declared(&w->graph->mesh, &port->sharding, &port->shape);
    return sharding_under(w->shardings, value, RESULT);
}

static Version *add_version(Writer *w, int value, const Sharding *sharding, int node) {
    Version *version = arena_new(w->p.scratch, Version);
    *version =
        (Version){arena_copy(w->p.scratch, sharding, sizeof *sharding), node, w->p.b.origin.stage, w->others[value]};
    return w->others[value] = version;
}

static void announce(Writer *w, int value, const Sharding *wanted) {
    Sharding own = own_sharding(w, value);
    if (sharding_refines(wanted, &own)) return;
    for (const Version *version = w->others[value]; version; version = version->next)
        if (sharding_equal(version->sharding, wanted)) return;
    add_version(w, value, wanted, NO_NODE);
}

/* The annotation behind the node's label, on an axis where the two shardings differ. */
static int source_behind(const Writer *w, int node, const Reshard *reshard) {
    for (int axis = 0; axis < w->graph->mesh.count; axis++) {
        Role from = role_in(&reshard->from, axis, 0), to = role_in(&reshard->to, axis, 0);
        if (w->shardings->labels[axis] && !role_equal(&from, &to) && w->shardings->labels[axis][node].source)
            return w->shardings->labels[axis][node].source;
    }
    return 0;
}

static const char *described(const Writer *w, const Sharding *sharding, const Shape *shape, int source) {
    const char *text = sharding_text(w->p.scratch, &w->graph->mesh, sharding, shape);
    return arena_printf(w->p.scratch, "%s%s", text, source_text(w->p.scratch, w->shardings, source));
}

static const char *explanation(const Writer *w, int value, const Want *want, const Reshard *reshard) {
    const Node *node = graph_node(w->graph, value);
    int from = source_behind(w, producer_of(w->graph, value), reshard);
    int to = want->port ? 0 : source_behind(w, want->user_index, reshard);
    if (from == value + 1) from = 0;
    const char *has = described(w, &reshard->from, &node->shape, from),
               *needs = described(w, &reshard->to, &node->shape, to);
    const char *user = want->port ? "the output " : want->user->backward ? "the backward pass of " : "";
    return arena_printf(w->p.scratch, "%s'%s' is %s, and %s'%s' needs it %s",
                        node->backward ? "a backward value of " : "", node->name, has, user,
                        want->port ? want->port->name : want->user->name, needs);
}

/* An iota or a constant, made in place. */
static int generate(Writer *w, const Node *node, const Sharding *sharding) {
    Builder *b = &w->p.b;
    Shape shape = local_shape(sharding, &node->shape);
    int dim = node->attrs->dim;
    if (node->op == OP_CONSTANT || !sharding_on(sharding, 1u << dim).count)
        return build_node(b, node->op, node->dtype, shape, 0, NULL, node->attrs);
    int64_t size = node->shape.dims[dim];
    int i = global_index(&w->p, build_iota(b, index_dtype(sharding, dim, size), SHAPE(shape.dims[dim]), 0), sharding,
                         dim, size);
    return build_expand(b, build_along(b, build_cast(b, i, node->dtype), dim, shape.rank), shape);
}

static int fetch_generated(Writer *w, const Node *node, const Want *want) {
    w->p.b.origin = *node;
    w->p.b.origin.stage = want->user->stage;
    int x = generate(w, node, &want->sharding);
    if (!want->sharding.partial || (node->op == OP_CONSTANT && !node->attrs->value.i)) return x;
    Reshard request = {node->shape, node->dtype, want->sharding, want->sharding, NULL};
    request.from.partial = 0;
    return reshard(&w->p, x, &request);
}

static int resharded(Writer *w, int value, const Want *want, const Version *from, const Sharding *to) {
    const Node *node = graph_node(w->graph, value);
    Reshard request = {node->shape, node->dtype, *from->sharding, *to, NULL};
    if (!sharding_refines(to, from->sharding)) request.why = explanation(w, value, want, &request);
    return add_version(w, value, to, reshard(&w->p, from->node, &request))->node;
}

/* On the stage of the builder's origin. */
static int fetch_here(Writer *w, int value, const Want *want) {
    Sharding sharding = own_sharding(w, value);
    if (sharding_equal(&sharding, &want->sharding)) return w->local[value];
    const Version own = {.sharding = &sharding, .node = w->local[value]};
    const Version *source = &own, *widest = NULL;
    for (const Version *version = w->others[value]; version; version = version->next) {
        bool covers = sharding_refines(&want->sharding, version->sharding);
        if (covers && (!widest || version->sharding->count < widest->sharding->count)) widest = version;
        if (version->node == NO_NODE || version->stage != w->p.b.origin.stage) continue;
        if (sharding_equal(version->sharding, &want->sharding)) return version->node;
        bool is_reduced = own.sharding->partial && !version->sharding->partial && !want->sharding.partial;
        if (!sharding_refines(&want->sharding, source->sharding) && (covers || is_reduced)) source = version;
    }
    if (widest && widest->sharding->count < want->sharding.count &&
        !sharding_refines(&want->sharding, source->sharding)) {
        resharded(w, value, want, source, widest->sharding);
        source = w->others[value];
    }
    return resharded(w, value, want, source, &want->sharding);
}

static int fetch_in_shares(Writer *w, int value, const Want *want, const Sharding *shares) {
    const Node *node = graph_node(w->graph, value);
    for (const Version *version = w->others[value]; version; version = version->next)
        if (version->node != NO_NODE && version->stage == want->user->stage &&
            sharding_equal(version->sharding, &want->sharding))
            return version->node;
    int share = fetch_here(w, value, &(Want){*shares, want->user, want->user_index, NULL});
    w->p.b.origin.stage = want->user->stage;
    const char *why = arena_printf(
        w->p.scratch, "'%s' comes from stage %d as %s, so that ranks with the same value share the sending", node->name,
        node->stage, described(w, shares, &node->shape, 0));
    Reshard request = {node->shape, node->dtype, *shares, want->sharding, why};
    return add_version(w, value, &want->sharding, reshard(&w->p, share, &request))->node;
}

static bool grows(const Writer *w, int value, const Sharding *wanted) {
    const Shape *shape = &graph_node(w->graph, value)->shape;
    Sharding own = own_sharding(w, value);
    Shape before = local_shape(&own, shape), after = local_shape(wanted, shape);
    return shape_elements(&after) > shape_elements(&before);
}

/* In a pipeline, the smaller of the two forms is the one that crosses between stages, or else these shares of it. */
static bool crosses_in_shares(const Writer *w, int value, const Want *want, Sharding *shares) {
    const Node *node = graph_node(w->graph, value);
    if (node->op == OP_INPUT || node->stage == want->user->stage || w->p.over_microbatches) return false;
    *shares = grows(w, value, &want->sharding) ? own_sharding(w, value) : want->sharding;
    return cut_into_shares(w->target, w->graph, node, shares);
}

static int fetch(Writer *w, int value, const Want *want) {
    const Node *node = graph_node(w->graph, value);
    if (is_generated(node)) return fetch_generated(w, node, want);
    w->p.b.origin = *node;
    w->p.b.origin.backward |= want->user->backward;
    Sharding shares;
    if (crosses_in_shares(w, value, want, &shares)) return fetch_in_shares(w, value, want, &shares);
    if (node->stage != want->user->stage && (node->op == OP_INPUT || grows(w, value, &want->sharding)))
        w->p.b.origin.stage = want->user->stage;
    return fetch_here(w, value, want);
}

static void write_node(Writer *w, int index) {
    const Node *node = graph_node(w->graph, index);
    Builder *b = &w->p.b;
    if (is_generated(node) || node->op == OP_INPUT) return;
    if (node->op == OP_RESULT) {
        int made = w->second[node->args[0]];
        w->local[index] = made != NO_NODE ? made : build_second_result(b, w->local[node->args[0]]);
        return;
    }
    int *args = arena_array(w->p.scratch, int, node->arg_count);
    for (int k = 0; k < node->arg_count; k++)
        args[k] = fetch(w, node->args[k], &(Want){sharding_under(w->shardings, index, k), node, index, NULL});
    b->origin = *node;
    LocalResults results = local_op(&w->p, w->shardings, index, args);
    w->local[index] = results.first;
    w->second[index] = results.second;
}

static void write_inputs(Writer *w) {
    Graph *program = w->p.b.graph;
    for (int i = 0; i < program->inputs.count; i++) {
        const Port *port = &w->graph->inputs.items[i];
        Node input = *graph_node(w->graph, port->node);
        input.shape = port_local_shape(&program->mesh, port);
        w->ports[port->node] = port;
        program->inputs.items[i].node = w->local[port->node] = graph_add(program, input);
    }
    for (int axis = 0; axis < program->mesh.count; axis++)
        if (program->mesh.axes[axis].balance == BALANCE_INPUT)
            w->p.balance_inputs[axis] = program->inputs.items[program->mesh.axes[axis].balance_input].node;
}

static Want output_want(const Writer *w, const Port *port) {
    Sharding sharding = sharding_from_declared(&w->graph->mesh, &port->sharding, &port->shape);
    return (Want){sharding, graph_node(w->graph, port->node), NO_NODE, port};
}

static void announce_all(Writer *w) {
    for (int i = 0; i < w->graph->nodes.count; i++) {
        const Node *node = graph_node(w->graph, i);
        for (int k = 0; k < node->arg_count && node->op != OP_RESULT; k++) {
            Want want = {sharding_under(w->shardings, i, k), node, i, NULL};
            Sharding shares;
            announce(w, node->args[k], crosses_in_shares(w, node->args[k], &want, &shares) ? &shares : &want.sharding);
        }
    }
    FOR_EACH (port, w->graph->outputs) {
        Want want = output_want(w, port);
        announce(w, port->node, &want.sharding);
    }
}

Graph *write_rank_program(const PassContext *context, const Shardings *shardings) {
    Arena scratch = {0};
    const Graph *graph = shardings->graph;
    int count = graph->nodes.count, errors = context->diag->errors;
    Writer w = {.target = context->target, .graph = graph, .shardings = shardings};
    w.p = (Partitioner){.b = build_begin(context->arena, graph),
                        .scratch = &scratch,
                        .diag = context->diag,
                        .over_microbatches = shardings->over_time,
                        .reordering_of = {.arena = &scratch}};
    w.local = arena_array(&scratch, int, count);
    w.second = arena_array(&scratch, int, count);
    w.ports = arena_array(&scratch, const Port *, count);
    w.others = arena_array(&scratch, Version *, count);
    write_inputs(&w);
    announce_all(&w);
    /* An output is resharded right behind its node, so that a gradient's collective can start while later ones are
     * made. */
    IntVec *outputs = arena_array(&scratch, IntVec, count);
    for (int i = 0; i < graph->outputs.count; i++) vec_push(&scratch, &outputs[graph->outputs.items[i].node], i);
    for (int i = 0; i < count; i++) {
        write_node(&w, i);
        FOR_EACH (output, outputs[i]) {
            Want want = output_want(&w, &graph->outputs.items[*output]);
            w.p.b.graph->outputs.items[*output].node = fetch(&w, i, &want);
        }
    }
    arena_free(&scratch);
    return context->diag->errors > errors ? NULL : w.p.b.graph;
}

Graph *partition(PassContext *context, const Graph *graph) {
    if (graph->manual) return route_rows(context, graph);
    const Shardings *shardings = context->shardings;
    Graph *program = write_rank_program(context, shardings ? shardings : shardings_begin(context->arena, graph, false));
    if (!program) return NULL;
    program->manual = true;
    if (graph->pipeline.enabled) program = connect_stages(context, program);
    return program ? route_rows(context, program) : NULL;
}

static const Node *first_past_limit(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if (shape_elements(&node->shape) > MAX_ELEMENTS) return node;
    return NULL;
}

bool blocks_are_within_limit(const Graph *given, const Graph *program, Diag *diag) {
    const Node *node = first_past_limit(given) ? first_past_limit(program) : NULL;
    return !node || error_at(diag, node->pos,
                             "a rank would hold %s of '%s', which is past the limit of 2^40 elements in a tensor",
                             shape_text(program->arena, &node->shape), node->name);
}
