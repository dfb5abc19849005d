/* Cuts the weights over the axes that are left to the compiler, where there is no neighbour to follow.
 *
 * Dims that the ops tie together form a class: the rows of an MLP's first weight, the columns of the activation and the
 * columns of its second weight are one. Cutting a class shares out its matmuls, and costs a collective wherever it is
 * summed over or must be whole. Classes are taken by their flops for each byte sent, as long as they cut no weight a
 * second time. So heads and hidden units are cut, and the residual's dim, which every weight has, is not.
 *
 * No time is estimated, so that a model's graphs for many tokens and for few can share their weights. */
#include "ir/build.h"
#include "ir/cost.h"
#include "ir/propagate/planner.h"

#include <stdlib.h>

enum { NO_CLASS = -1, UNCUT = -1 };
enum { LEFT_WHOLE = 16 }; /* small weights that are alone in their class may stay whole, up to this part of all bytes */

typedef struct {
    int input, dim;
} Member;

typedef struct {
    int id;
    int64_t flops, sent, bytes; /* bytes: of its weights that are still open */
    Vec(Member) weights;
    bool is_annotated, is_cut;
} Class;

typedef struct {
    Planner planner;
    Graph *graph;
    AxisSet *open; /* by input */
    AxisSet axes;  /* all of those */
    int *first;    /* by node: the number of its first factor */
    int *parent;   /* by factor */
    Class **classes;
    Vec(Class *) candidates;
    int *cut_dim; /* by input */
} Chooser;

static int root_of(Chooser *chooser, int factor) {
    int *parent = chooser->parent;
    while (parent[factor] != factor) factor = parent[factor] = parent[parent[factor]];
    return factor;
}

/* The even blocks of a dim are those of its factor only if it is the factor's outermost. */
static int factor_at(const Chooser *chooser, int node, int operand, int dim) {
    const DimUse *use = &chooser->planner.shardings->rules[node].dims[operand][dim];
    return use->factor == NO_FACTOR || !use->outermost ? NO_CLASS : chooser->first[node] + use->factor;
}

/* A broadcast can be made in any sharding, and so ties nothing together. */
static int factor_of_value(const Chooser *chooser, int value, int dim) {
    const Node *node = graph_node(chooser->graph, value);
    if (node->op == OP_EXPAND) {
        const Shape *from = &graph_arg(chooser->graph, node, 0)->shape;
        int own = dim - (node->shape.rank - from->rank);
        if (own < 0 || from->dims[own] == 1) return NO_CLASS;
    }
    return factor_at(chooser, producer_of(chooser->graph, value), RESULT, dim);
}

static Class *class_of(Chooser *chooser, int factor) {
    return factor == NO_CLASS ? NULL : chooser->classes[root_of(chooser, factor)];
}

static void tie_factors(Chooser *chooser) {
    const Graph *graph = chooser->graph;
    Arena *scratch = chooser->planner.scratch;
    int count = 0;
    chooser->first = arena_array(scratch, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        chooser->first[i] = count;
        count += chooser->planner.shardings->rules[i].factor_count;
    }
    chooser->parent = arena_array(scratch, int, count);
    chooser->classes = arena_array(scratch, Class *, count);
    for (int i = 0; i < count; i++) chooser->parent[i] = i;
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        for (int k = 0; k < node->arg_count; k++)
            for (int d = 0; d < graph_arg(graph, node, k)->shape.rank; d++) {
                int made = factor_of_value(chooser, node->args[k], d), used = factor_at(chooser, i, k, d);
                if (made != NO_CLASS && used != NO_CLASS)
                    chooser->parent[root_of(chooser, used)] = root_of(chooser, made);
            }
    }
}

/* An embedding's table counts too. */
static bool is_weight(const Chooser *chooser, const Port *port) {
    const Site *site = &chooser->planner.sites[port->node];
    FOR_EACH_OF (use, site->uses, site->use_count)
        if (!use->operand && graph_node(chooser->graph, use->node)->op == OP_TAKE && port->shape.rank > 1) return true;
    return site->is_weight;
}

static bool is_long_enough(const Chooser *chooser, int input, int dim) {
    AxisList axes = axes_of_set(chooser->open[input]);
    int64_t size = chooser->graph->inputs.items[input].shape.dims[dim], parts = axes_size(&chooser->graph->mesh, &axes);
    return size % parts == 0 || size > 2 * parts;
}

static void add_weight(Chooser *chooser, int input) {
    const Port *port = &chooser->graph->inputs.items[input];
    for (int d = 0; d < port->shape.rank; d++) {
        if (!is_long_enough(chooser, input, d)) continue;
        int root = root_of(chooser, factor_of_value(chooser, port->node, d));
        if (!chooser->classes[root]) {
            chooser->classes[root] = arena_new(chooser->planner.scratch, Class);
            chooser->classes[root]->id = chooser->candidates.count;
            vec_push(chooser->planner.scratch, &chooser->candidates, chooser->classes[root]);
        }
        Class *class = chooser->classes[root];
        vec_push(chooser->planner.scratch, &class->weights, (Member){input, d});
        if (chooser->open[input]) {
            class->bytes = saturating_sum(class->bytes, node_bytes(graph_node(chooser->graph, port->node)));
        } else if (set_of_axes(port->sharding.dims[d]) & chooser->axes) {
            class->is_annotated = true;
            chooser->cut_dim[input] = d;
        }
    }
}

static void charge(Class *class, int64_t bytes) {
    if (class) class->sent = saturating_sum(class->sent, bytes);
}

static void price_node(Chooser *chooser, int index) {
    const Graph *graph = chooser->graph;
    const Node *node = graph_node(graph, index);
    const Rule *rule = &chooser->planner.shardings->rules[index];
    for (int f = 0; f < rule->factor_count; f++) {
        Class *class = class_of(chooser, chooser->first[index] + f);
        FactorKind kind = rule->factors[f].kind;
        if (class && is_heavy(node)) class->flops = saturating_sum(class->flops, node_flops(graph, node));
        if (kind != FACTOR_PARALLEL)
            charge(class, kind == FACTOR_SHIFTED ? node_bytes(node) / 2 : 2 * node_bytes(node));
    }
    for (int k = 0; k < node->arg_count && node->op != OP_RESULT; k++)
        for (int d = 0; d < graph_arg(graph, node, k)->shape.rank; d++)
            if (factor_at(chooser, index, k, d) == NO_CLASS)
                charge(class_of(chooser, factor_of_value(chooser, node->args[k], d)),
                       node_bytes(graph_arg(graph, node, k)));
}

static void price_classes(Chooser *chooser) {
    const Graph *graph = chooser->graph;
    for (int i = 0; i < graph->nodes.count; i++) price_node(chooser, i);
    FOR_EACH (port, graph->outputs)
        for (int d = 0; d < port->shape.rank && !port->sharding.is_auto && input_followed_by(port) < 0; d++)
            if (!(set_of_axes(port->sharding.dims[d]) & chooser->axes))
                charge(class_of(chooser, factor_of_value(chooser, port->node, d)),
                       node_bytes(graph_node(graph, port->node)));
}

static int compare_classes(const void *left, const void *right) {
    const Class *a = *(Class *const *)left, *b = *(Class *const *)right;
    if (a->is_annotated != b->is_annotated) return b->is_annotated - a->is_annotated;
    int64_t of_a = a->flops / max64(a->sent, 1), of_b = b->flops / max64(b->sent, 1);
    if (of_a != of_b) return of_a > of_b ? -1 : 1;
    return a->id - b->id;
}

static bool take_class(Chooser *chooser, const Class *class) {
    FOR_EACH (member, class->weights) {
        int cut = chooser->cut_dim[member->input];
        bool is_twice = member > class->weights.items && member[-1].input == member->input;
        if (is_twice || (cut != UNCUT && cut != member->dim)) return false;
    }
    FOR_EACH (member, class->weights)
        if (chooser->open[member->input]) chooser->cut_dim[member->input] = member->dim;
    return true;
}

/* Each would cost a collective of its own, as a table of positions or a patch embedding would. */
static void spare_small_weights(Chooser *chooser) {
    int64_t bytes = 0, count = 0, small = 0;
    FOR_EACH (class, chooser->candidates) {
        if (!(*class)->is_cut) continue;
        bytes = saturating_sum(bytes, (*class)->bytes);
        count += (*class)->weights.count;
    }
    for (int sparing = 0; sparing < 2 && small <= bytes / LEFT_WHOLE; sparing++)
        FOR_EACH (class, chooser->candidates) {
            if (!(*class)->is_cut || (*class)->weights.count > 1 || (*class)->bytes >= bytes / count) continue;
            if (sparing)
                (*class)->is_cut = false;
            else
                small = saturating_sum(small, (*class)->bytes);
        }
}

/* A weight's bias, its scales and its optimiser's state are in its class. The new axes are the dim's major ones. */
static void cut_input(Chooser *chooser, int input) {
    Port *port = &chooser->graph->inputs.items[input];
    for (int d = 0; d < port->shape.rank; d++) {
        const Class *class = class_of(chooser, factor_of_value(chooser, port->node, d));
        if (!class || !class->is_cut || !is_long_enough(chooser, input, d)) continue;
        DeclaredSharding chosen = {0};
        if (!port->sharding.is_auto) chosen = port->sharding;
        AxisList axes = axes_of_set(chooser->open[input]);
        for (int i = 0; i < chosen.dims[d].count; i++) axes.axes[axes.count++] = chosen.dims[d].axes[i];
        chosen.dims[d] = axes;
        settle_port(chooser->planner.context, chooser->graph, port, chosen);
        return;
    }
}

/* Plain `auto` follows the annotated axes, and takes the others only if no weight is sharded by hand. */
static void find_open_axes(Chooser *chooser, AxisSet annotated) {
    const Graph *graph = chooser->graph;
    AxisSet usable = 0;
    for (int axis = 0; axis < graph->mesh.count; axis++) {
        bool has_stages = graph->pipeline.enabled && graph->pipeline.axis == axis;
        if (graph->mesh.axes[axis].size > 1 && !graph->mesh.axes[axis].balance && !has_stages) usable |= 1u << axis;
    }
    AxisSet idle = ~annotated;
    FOR_EACH (port, graph->inputs)
        for (int d = 0; d < port->shape.rank; d++)
            if (port->sharding.dims[d].count && is_weight(chooser, port)) idle = 0;
    for (int i = 0; i < graph->inputs.count; i++) {
        const Port *port = &graph->inputs.items[i];
        AxisSet open =
            port->sharding.is_auto && is_weight(chooser, port) ? idle : set_of_axes(port->sharding.auto_axes);
        if (port->microbatch_dim < 0 && !port->has_strides)
            chooser->open[i] = open & usable & ~set_of_axes(port->sharding.partial);
        chooser->axes |= chooser->open[i];
    }
    FOR_EACH_OF (axis, graph->mesh.axes, graph->mesh.count)
        if (axis->balance == BALANCE_INPUT) chooser->open[axis->balance_input] = 0;
}

static void choose(Chooser *chooser) {
    const Graph *graph = chooser->graph;
    tie_factors(chooser);
    for (int i = 0; i < graph->inputs.count; i++) {
        chooser->cut_dim[i] = UNCUT;
        if (is_weight(chooser, &graph->inputs.items[i])) add_weight(chooser, i);
    }
    if (!chooser->candidates.count) return;
    price_classes(chooser);
    qsort((void *)chooser->candidates.items, (size_t)chooser->candidates.count, sizeof(Class *), compare_classes);
    FOR_EACH (class, chooser->candidates) (*class)->is_cut = (*class)->bytes && take_class(chooser, *class);
    spare_small_weights(chooser);
    for (int i = 0; i < graph->inputs.count; i++)
        if (chooser->open[i]) cut_input(chooser, i);
}

const Graph *cut_weights(const PassContext *context, const Graph *given, AxisSet annotated) {
    bool any = false;
    FOR_EACH (port, given->inputs) any |= port->sharding.is_auto || port->sharding.auto_axes.count;
    if (!any) return given;
    Arena scratch = {0};
    Graph *graph = split_reshapes(context->arena, given);
    Chooser chooser = {.planner = planner_begin(context, &scratch, shardings_begin(&scratch, graph, false)),
                       .graph = graph,
                       .open = arena_array(&scratch, AxisSet, graph->inputs.count),
                       .cut_dim = arena_array(&scratch, int, graph->inputs.count)};
    find_open_axes(&chooser, annotated);
    if (chooser.axes) choose(&chooser);
    FOR_EACH (port, graph->inputs) port->sharding.auto_axes = (AxisList){0};
    FOR_EACH (port, graph->outputs)
        if (port->sharding.auto_axes.count)
            settle_port(context, graph, port, graph->inputs.items[input_followed_by(port)].sharding);
    arena_free(&scratch);
    return graph;
}
