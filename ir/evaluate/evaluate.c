/* The evaluator's walk: node by node, each on every rank and microbatch, freeing a value after its last use. */
#include "ir/evaluate/evaluator.h"
#include "lib/random.h"

#include <string.h>

enum { CHUNKS = 8 }; /* the roundings that a product may have on one device */
enum { NO_DRAW = -1 };

typedef struct {
    Arena arena;
    int copies;       /* one for each microbatch, or one for all */
    Results *results; /* [copy][rank] */
    int last_use;
} Value;

typedef struct {
    const Graph *graph;
    const Tensor *inputs;
    Value *values;
    int *input_of; /* by node */
    int ranks;
    bool staged;      /* the graph is a pipeline's program */
    bool distributed; /* the graph is global, and will be spread out */
    int draw;         /* or NO_DRAW */
} Run;

static Results *result_of(const Run *run, int node, int copy, int rank) {
    const Value *value = &run->values[node];
    return &value->results[(value->copies > 1 ? copy : 0) * run->ranks + rank];
}

static int rank_on_stage(const Run *run, int rank, int stage) {
    Group stages = {.axes = {1, {(int8_t)run->graph->pipeline.axis}}};
    return run->staged ? group_rank(&run->graph->mesh, &stages, rank, stage) : rank;
}

static Tensor whole_input(const Evaluator *e, const Tensor *input) {
    if (input->parts <= 1) return *input;
    Tensor *parts = arena_array(e->arena, Tensor, input->parts);
    for (int i = 0; i < input->parts; i++)
        parts[i] = (Tensor){input->dtype, input->shape, 1, input->elements + i * tensor_size(input)};
    return combined(e, REDUCE_SUM, parts, input->parts);
}

static Tensor evaluate_source(const Evaluator *e, const Run *run, int index, int copy, int rank) {
    const Graph *graph = run->graph;
    const Node *node = graph_node(graph, index);
    const Attrs *attrs = node->attrs;
    if (node->op == OP_INPUT)
        return graph->manual ? cut_block(e, graph, run->inputs, run->input_of[index], rank)
                             : whole_input(e, &run->inputs[run->input_of[index]]);
    Tensor result =
        filled(e, node->op == OP_IOTA ? DT_I64 : node->dtype, node->shape, (Element){.value = attrs->value});
    if (node->op == OP_AXIS_INDEX) result.elements->value.i = group_position(&graph->mesh, &attrs->group, rank);
    if (node->op == OP_MICROBATCH_INDEX) result.elements->value.i = copy;
    for (int64_t i = 0, n = attrs->values ? tensor_size(&result) : 0; i < n; i++)
        result.elements[i].value = attrs->values[i];
    if (node->op != OP_IOTA) return result;
    int64_t inner = 1;
    for (int d = attrs->dim + 1; d < node->shape.rank; d++) inner *= node->shape.dims[d];
    for (int64_t i = 0, n = tensor_size(&result); i < n; i++)
        result.elements[i].value.i = i / inner % node->shape.dims[attrs->dim];
    return converted(e, result, node->dtype, true);
}

static Tensor evaluate_across(const Evaluator *e, const Run *run, const Node *node, int copy, int rank) {
    const Graph *graph = run->graph;
    const Attrs *attrs = node->attrs;
    int x = node->args[0];
    if (node->op == OP_SEND)
        return result_of(run, x, copy, rank_on_stage(run, rank, graph_node(graph, x)->stage))->first;
    if (node->op == OP_MICROBATCH) {
        int64_t size = node->shape.dims[attrs->dim];
        return sliced(e, result_of(run, x, copy, rank)->first, attrs->dim, copy * size, size, 1);
    }
    bool over_ranks = op_table[node->op].class == CLASS_COLLECTIVE;
    int count = over_ranks ? attrs->group.size : graph->pipeline.microbatches;
    Tensor *parts = arena_array(e->arena, Tensor, count);
    for (int i = 0; i < count; i++)
        parts[i] = over_ranks ? result_of(run, x, copy, group_rank(&graph->mesh, &attrs->group, rank, i))->first
                              : result_of(run, x, i, rank)->first;
    if (over_ranks) return evaluate_collective(e, node, parts, group_position(&graph->mesh, &attrs->group, rank));
    return node->op == OP_COLLECT ? concatenated(e, parts, count, attrs->dim)
                                  : combined(e, attrs->reduce, parts, count);
}

/* Replaces by zeros what lies past this rank's extent, which a contraction never reads. */
static void drop_padding(const Evaluator *e, const Mesh *mesh, const Contraction *spec, int rank, Tensor *args) {
    const Extent *extent = &spec->extent;
    int64_t real =
        min64(max64(extent->total - axes_position(mesh, &extent->axes, rank) * extent->block, 0), extent->block);
    for (int i = 0; i < 2; i++) {
        int dim = 0;
        while ((i ? spec->b : spec->a)[dim] != spec->extent_label) dim++;
        Shape rest = args[i].shape;
        if ((rest.dims[dim] -= real) <= 0) continue;
        args[i] = concatenated(e, (Tensor[]){sliced(e, args[i], dim, 0, real, 1), new_tensor(e, args[i].dtype, rest)},
                               2, dim);
    }
}

static Results evaluate_node(const Evaluator *e, const Run *run, int index, int copy, int rank) {
    const Node *node = graph_node(run->graph, index);
    if (!node->arg_count) return (Results){.first = evaluate_source(e, run, index, copy, rank)};
    Tensor *args = arena_array(e->arena, Tensor, node->arg_count);
    for (int i = 0; i < node->arg_count; i++) args[i] = result_of(run, node->args[i], copy, rank)->first;
    if (node->op == OP_CONTRACT && node->attrs->contraction->extent.total)
        drop_padding(e, &run->graph->mesh, node->attrs->contraction, rank, args);
    switch (op_table[node->op].class) {
    case CLASS_ELEMENTWISE:
        if (node->op == OP_CAST) return (Results){.first = converted(e, args[0], node->dtype, node->attrs->soft)};
        return (Results){.first = elementwise(e, node->op, args, node->arg_count)};
    case CLASS_VIEW:
    case CLASS_INDEX: return (Results){.first = evaluate_indexing(e, node, args)};
    case CLASS_ROUTING: return (Results){.first = evaluate_routing(e, run->graph, node, args)};
    case CLASS_RESULT: return (Results){.first = result_of(run, node->args[0], copy, rank)->second};
    case CLASS_COLLECTIVE:
    case CLASS_PIPELINE: return (Results){.first = evaluate_across(e, run, node, copy, rank)};
    default: return evaluate_composite(e, node, args);
    }
}

static Tensor kept_in(Arena *arena, Tensor x, bool with_addends) {
    if (!x.elements) return x;
    x.elements = arena_copy(arena, x.elements, (size_t)tensor_size(&x) * sizeof(Element));
    for (int64_t i = 0, n = with_addends ? 0 : tensor_size(&x); i < n; i++) x.elements[i].addends = 0;
    return x;
}

/* Spends each bound on a random move, the same for equal values, as a real rounding is. A narrow float moves by one
 * standard deviation or so. An f32 moves by its whole bound, which leaves room for a library or a tensor core that
 * always errs one way. */
static void round_at_random(Tensor *x, int draw) {
    double reach = !draw ? 0 : x->dtype == DT_F32 ? 1 : sqrt(3) / BOUND_DEVIATIONS;
    for (int64_t i = 0, n = x->elements && dtype_is_float(x->dtype) ? tensor_size(x) : 0; i < n; i++) {
        Element *element = &x->elements[i];
        if (!element->error || isinf(element->error)) continue;
        uint64_t state;
        memcpy(&state, &element->value, sizeof state);
        state = random_bits(&state) + (uint64_t)draw;
        double moved = element->value.f + reach * element->error * (2 * random_fraction(&state) - 1);
        /* Rounded parts that nearly cancel leave a multiple of their last place, so an exact 0 is no rarity. */
        double part = draw ? dtype_round(x->dtype, element->addends * random_fraction(&state)) : 0;
        bool cancels = part && dtype_round(x->dtype, moved - part) == -part;
        element->value.f = cancels ? 0 : dtype_round(x->dtype, moved);
        element->error = 0;
    }
}

static Tensor kept_result(const Run *run, Value *value, Tensor x) {
    x = kept_in(&value->arena, x, run->distributed);
    if (run->draw != NO_DRAW) round_at_random(&x, run->draw);
    return x;
}

/* A bound allows for a rounding after every microbatch. A draw has the f32 sum that tcc keeps of them. */
static Evaluator evaluator_in(Arena *arena, const Run *run) {
    const Pipeline *pipeline = &run->graph->pipeline;
    int64_t parts = mesh_ranks(&run->graph->mesh);
    if (pipeline->enabled && run->draw == NO_DRAW) parts *= pipeline->microbatches;
    return (Evaluator){arena, (int)min64(max64(CHUNKS, parts), INT32_MAX)};
}

static bool joins_microbatches(const Node *node) { return node->op == OP_ACCUMULATE || node->op == OP_COLLECT; }

static bool check_node(const Run *run, const Node *node, int copies, Diag *diag) {
    if (node->op == OP_GRAD) return error_at(diag, node->pos, "internal error: the evaluator met a gradient");
    if (node->op == OP_CALL)
        return error_at(diag, node->pos, "there is nothing to compare the call '%s' with; give it an equivalent",
                        node->name);
    for (int i = 0; i < node->arg_count && run->staged; i++) {
        const Node *arg = graph_arg(run->graph, node, i);
        bool away = arg->arg_count && arg->stage != node->stage && node->op != OP_SEND;
        if (away || (run->values[node->args[i]].copies > copies && !joins_microbatches(node)))
            return error_at(diag, node->pos, "internal error: '%s' reads '%s' of another %s", node->name, arg->name,
                            away ? "stage" : "section");
    }
    return true;
}

static bool run_node(Run *run, int index, Diag *diag) {
    const Node *node = graph_node(run->graph, index);
    Value *value = &run->values[index];
    bool repeats = run->staged && (node->section == SECTION_FORWARD || node->section == SECTION_BACKWARD) &&
                   !joins_microbatches(node);
    value->copies = repeats ? run->graph->pipeline.microbatches : 1;
    if (!check_node(run, node, value->copies, diag)) return false;
    value->results = arena_array(&value->arena, Results, value->copies * run->ranks);
    for (int copy = 0; copy < value->copies; copy++)
        for (int rank = 0; rank < run->ranks; rank++) {
            if (node->arg_count && rank_on_stage(run, rank, node->stage) != rank) continue;
            Arena scratch = {0};
            Evaluator e = evaluator_in(&scratch, run);
            Results results = evaluate_node(&e, run, index, copy, rank), *kept = result_of(run, index, copy, rank);
            kept->first = kept_result(run, value, results.first);
            if (op_table[node->op].extra_results) kept->second = kept_result(run, value, results.second);
            arena_free(&scratch);
        }
    for (int i = 0; i < node->arg_count; i++)
        if (run->values[node->args[i]].last_use == index) arena_free(&run->values[node->args[i]].arena);
    return true;
}

static bool take_output(Arena *arena, const Run *run, const Port *port, Tensor *output, Diag *diag) {
    Arena scratch = {0};
    Evaluator e = evaluator_in(&scratch, run);
    Tensor *blocks = arena_array(&scratch, Tensor, run->ranks);
    for (int rank = 0; rank < run->ranks; rank++) blocks[rank] = result_of(run, port->node, 0, rank)->first;
    *output = blocks[0];
    bool joined = !run->graph->manual || join_blocks(&e, run->graph, run->inputs, port, blocks, output, diag);
    *output = kept_in(arena, *output, false);
    if (run->draw != NO_DRAW) round_at_random(output, run->draw); /* the sum of a partial output */
    arena_free(&scratch);
    return joined;
}

Tensor *evaluate_rounded(Arena *arena, const Graph *graph, const Tensor *inputs, int draw, Diag *diag) {
    int count = graph->nodes.count;
    Run run = {.graph = graph, .inputs = inputs, .draw = draw, .ranks = graph->manual ? mesh_ranks(&graph->mesh) : 1};
    run.values = arena_array(arena, Value, count);
    run.input_of = arena_array(arena, int, count);
    run.staged = graph->manual && graph->pipeline.enabled;
    run.distributed = !graph->manual && (mesh_ranks(&graph->mesh) > 1 || graph->pipeline.enabled);
    for (int i = 0; i < graph->inputs.count; i++) run.input_of[graph->inputs.items[i].node] = i;
    FOR_EACH (port, graph->outputs) run.values[port->node].last_use = count;
    for (int i = count - 1; i >= 0; i--) /* a node that keeps last_use 0 is not needed */
        for (int a = 0; run.values[i].last_use && a < graph_node(graph, i)->arg_count; a++) {
            Value *operand = &run.values[graph_node(graph, i)->args[a]];
            operand->last_use = (int)max64(operand->last_use, i);
        }
    bool done = true;
    for (int i = 0; i < count && done; i++) done = !run.values[i].last_use || run_node(&run, i, diag);
    Tensor *outputs = arena_array(arena, Tensor, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count && done; i++)
        done = take_output(arena, &run, &graph->outputs.items[i], &outputs[i], diag);
    for (int i = 0; i < count; i++) arena_free(&run.values[i].arena);
    return done ? outputs : NULL;
}

Tensor *evaluate(Arena *arena, const Graph *graph, const Tensor *inputs, Diag *diag) {
    return evaluate_rounded(arena, graph, inputs, NO_DRAW, diag);
}
