/* Chooses a sharding for every value, to make the estimated time least.
 *
 * Weights that are left to the compiler are cut first (weights.c), and then count as annotated.
 * Each axis is planned by itself: cuts spread from the annotations (spread.c), and then the reshards between them move
 * to where they are cheapest (improve.c). Where a weight's cut meets an activation's in a matmul, the axis is planned
 * twice, keeping the weights and gathering them. Gathering wins if it halves the communication, or makes that and the
 * matmuls together a fifth faster. That is what tells a tensor-parallel axis from one of fully sharded weights. Last,
 * the work between all-reduces and matmuls is sharded (scatter.c). An axis's costs depend on how the others cut the
 * tensors, so with several axes a rough round goes first. */
#include "ir/partition/pipeline.h"
#include "ir/propagate/planner.h"
#include "lib/map.h"

static AxisSet axes_used(const Graph *graph, const DeclaredSharding *declared, const Shape *shape) {
    Sharding sharding = sharding_from_declared(&graph->mesh, declared, shape);
    return sharding.partial | set_of_axes(axes_of_cuts(&sharding));
}

static AxisList annotated_axes(const Graph *graph) {
    AxisSet axes = 0;
    FOR_EACH (port, graph->inputs) axes |= axes_used(graph, &port->sharding, &port->shape);
    FOR_EACH (port, graph->outputs) axes |= axes_used(graph, &port->sharding, &port->shape);
    FOR_EACH (node, graph->nodes)
        if (node->sharding) axes |= axes_used(graph, node->sharding, &node->shape);
    return axes_of_set(axes);
}

static void plan_axis(Planner *planner, int axis, bool roughly) {
    Label **labels = &planner->shardings->labels[axis];
    size_t bytes = sizeof(Label) * (size_t)planner->graph->nodes.count;
    if (!*labels) *labels = arena_alloc(planner->context->arena, bytes, 1);
    planner_price(planner, axis);
    bool met_weight = spread_labels(planner, false);
    if (!roughly) improve_labels(planner);
    if (!met_weight) return;

    int64_t keeping = planner_overhead_ns(planner);
    Labelling kept = planner_save(planner);
    spread_labels(planner, true);
    if (!roughly) improve_labels(planner);
    int64_t gathering = planner_overhead_ns(planner);
    bool gathers = gathering < keeping / 2 || keeping - gathering > (keeping + planner_matmul_ns(planner)) / 5;
    if (!gathers) planner_restore(planner, &kept);
    if (!roughly && planner->context->notes)
        text_printf(
            planner->context->notes,
            "over %s, matmuls %s: communication and repeated work are estimated at %lld us if they keep them, and "
            "%lld us if they gather them\n",
            planner->graph->mesh.axes[axis].name, gathers ? "gather their weights" : "keep their weights sharded",
            (long long)keeping / 1000, (long long)gathering / 1000);
}

void settle_port(const PassContext *context, const Graph *graph, Port *port, DeclaredSharding chosen) {
    chosen.pos = port->sharding.pos;
    chosen.partial = port->sharding.partial;
    chosen.auto_axes = (AxisList){0};
    port->sharding = chosen;
    if (!context->notes) return;
    Sharding sharding = sharding_from_declared(&graph->mesh, &chosen, &port->shape);
    text_printf(context->notes, "'%s' is auto, and becomes %s\n", port->name,
                sharding_text(context->arena, &graph->mesh, &sharding, &port->shape));
}

static DeclaredSharding nearest_declared(const Shardings *shardings, const Port *port) {
    Sharding sharding = shardings ? sharding_under(shardings, port->node, RESULT) : (Sharding){0};
    for (int i = 0; i < port->sharding.partial.count; i++) {
        const Cut *cut = sharding_cut_of(&sharding, port->sharding.partial.axes[i]);
        if (cut) sharding_remove(&sharding, cut);
    }
    return shardings ? sharding_to_declared(shardings->graph, &sharding, &port->shape) : (DeclaredSharding){0};
}

static void settle_auto_ports(const PassContext *context, Graph *graph) {
    FOR_EACH (port, graph->inputs)
        if (port->sharding.is_auto) settle_port(context, graph, port, nearest_declared(context->shardings, port));
    FOR_EACH (port, graph->outputs)
        if (port->sharding.is_auto)
            settle_port(context, graph, port,
                        input_followed_by(port) < 0 ? nearest_declared(context->shardings, port)
                                                    : graph->inputs.items[input_followed_by(port)].sharding);
}

/* An `auto` input stays replicated if its buffer is laid out already, or all ranks need it. */
static void settle_bound_inputs(const PassContext *context, Graph *graph) {
    FOR_EACH_OF (axis, graph->mesh.axes, graph->mesh.count)
        if (axis->balance == BALANCE_INPUT) graph->inputs.items[axis->balance_input].sharding.is_auto = false;
    FOR_EACH (port, graph->inputs)
        if (port->sharding.is_auto && port->has_strides) settle_port(context, graph, port, (DeclaredSharding){0});
    FOR_EACH (port, graph->outputs) {
        int input = input_followed_by(port);
        if (port->sharding.is_auto && input >= 0 && !graph->inputs.items[input].sharding.is_auto)
            settle_port(context, graph, port, graph->inputs.items[input].sharding);
    }
}

/* Several nodes may have one name: the user's value is the last of those in the pass in which the name first came. */
static void note_shardings(const PassContext *context, Arena *scratch, const Graph *graph) {
    Map last = {.arena = scratch};
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (is_generated(node)) continue;
        int *known = map_slot_string(&last, node->name);
        if (*known == MAP_ABSENT || graph_node(graph, *known)->backward == node->backward) *known = i;
    }
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (map_get_string(&last, node->name) != i) continue;
        Sharding sharding = sharding_under(context->shardings, i, RESULT);
        text_printf(context->notes, "'%s' %s%s is %s\n", node->name, dtype_name(node->dtype),
                    shape_text(scratch, &node->shape), sharding_text(scratch, &graph->mesh, &sharding, &node->shape));
    }
}

static void plan_axes(PassContext *context, const Graph *graph, AxisList axes) {
    Arena scratch = {0};
    context->shardings = shardings_begin(context->arena, graph, false);
    Planner planner = planner_begin(context, &scratch, context->shardings);
    for (int i = 0; i < axes.count && axes.count > 1; i++) plan_axis(&planner, axes.axes[i], true);
    for (int i = 0; i < axes.count; i++) {
        plan_axis(&planner, axes.axes[i], false);
        scatter_sums(&planner);
        context->shardings->settled |= 1u << axes.axes[i];
    }
    if (context->notes) note_shardings(context, &scratch, graph);
    arena_free(&scratch);
}

/* A plan may show that the graph is better written another way, which is then planned anew. */
static Graph *plan_and_rewrite(PassContext *context, Graph *graph, AxisList axes) {
    static Graph *(*const rewrites[])(Arena *, const Shardings *) = {repeat_key_heads, regroup_sums};
    size_t noted = context->notes ? context->notes->length : 0;
    plan_axes(context, graph, axes);
    for (int i = 0; i < COUNT(rewrites); i++) {
        const Graph *rewritten = rewrites[i](context->arena, context->shardings);
        if (!rewritten) continue;
        if (context->notes && context->notes->data) context->notes->data[context->notes->length = noted] = 0;
        graph = simplify(context, rewritten);
        plan_axes(context, graph, axes);
    }
    return graph;
}

Graph *propagate(PassContext *context, const Graph *given) {
    context->shardings = NULL;
    if (given->manual) return (Graph *)given;
    given = cut_weights(context, given, set_of_axes(annotated_axes(given)));
    if (given->pipeline.enabled) given = cut_microbatches(context, given);
    if (!given) return NULL;
    AxisList axes = annotated_axes(given);
    const Graph *unflattened = unflatten_uneven_dims(context->arena, given, axes);
    Graph *graph = split_reshapes(context->arena, unflattened ? simplify(context, unflattened) : given);
    settle_bound_inputs(context, graph);
    if (axes.count) graph = plan_and_rewrite(context, graph, axes);
    settle_auto_ports(context, graph);
    return graph;
}
