#include "ir/rewrite/checks.h"

#include "ir/build.h"

/* Counts the failures, since a sum can stay pending over all microbatches; in a float, which cannot wrap to 0. */
static int all_hold(Builder *b, int condition) {
    const Mesh *mesh = &b->graph->mesh;
    int failures = build_cast(b, build_unary(b, OP_NOT, condition), DT_F32), rank = shape_of(b, condition).rank;
    if (rank) failures = build_reduction(b, OP_SUM, failures, NO_NODE, (1u << rank) - 1, false);
    if (b->graph->manual && mesh_ranks(mesh) > 1) {
        Attrs attrs = {.group = group_over(mesh, (AxisList){(int8_t)mesh->count, {0, 1, 2, 3, 4, 5, 6, 7}})};
        failures = build_collective(b, OP_ALL_REDUCE, failures, &attrs, "a check fails on all ranks together");
    }
    return build_with_number(b, OP_EQ, failures, 0);
}

Graph *reduce_checks(PassContext *context, const Graph *graph) {
    if (!graph->checks.count) return (Graph *)graph;
    Builder b = build_begin(context->arena, graph);
    FOR_EACH (node, graph->nodes) graph_add(b.graph, *node);
    FOR_EACH (check, graph->checks) {
        b.origin = *graph_node(graph, check->node);
        b.origin.pos = check->pos;
        b.origin.recompute = false;
        Port output = *check;
        output.name = b.origin.name, output.node = all_hold(&b, check->node), output.dtype = DT_BOOL;
        output.alias = output.microbatch_dim = -1;
        vec_push(context->arena, &b.graph->outputs, output);
    }
    return b.graph;
}

const Graph *restore_checks(Arena *arena, const Graph *graph) {
    Graph *restored = arena_copy(arena, graph, sizeof *graph);
    restored->outputs.count = restored->outputs.capacity = 0;
    restored->outputs.items = NULL;
    FOR_EACH (port, graph->outputs) {
        if (port->message)
            vec_push(arena, &restored->checks, *port);
        else
            vec_push(arena, &restored->outputs, *port);
    }
    return restored;
}

static int on_this_stage(Builder *b, int value) {
    if (graph_node(b->graph, value)->stage == b->origin.stage) return value;
    return build_collective(b, OP_SEND, value, NULL, "a check fails on all stages together");
}

Graph *record_checks(PassContext *context, const Graph *given) {
    const Graph *graph = restore_checks(context->arena, given);
    if (!graph->checks.count) return (Graph *)given;
    const Port *last = &graph->checks.items[graph->checks.count - 1];
    Builder b = build_begin(context->arena, graph);
    FOR_EACH (node, graph->nodes) graph_add(b.graph, *node);
    b.origin = (Node){.name = "checks", .pos = last->pos};
    Port verdict = {.name = "checks", .dtype = DT_I32, .alias = -1, .microbatch_dim = -1, .pos = last->pos};
    int so_far = verdict.node = build_node(&b, OP_INPUT, DT_I32, verdict.shape, 0, NULL, NULL);
    vec_push(context->arena, &b.graph->inputs, verdict);

    b.origin.stage = graph_node(graph, last->node)->stage;
    b.origin.section = graph->pipeline.enabled ? SECTION_AFTER : SECTION_BEFORE;
    int failed = build_integer(&b, DT_I32, 0);
    for (int i = graph->checks.count; i > 0; i--) {
        int holds = on_this_stage(&b, graph->checks.items[i - 1].node);
        failed = build_where(&b, holds, failed, build_integer(&b, DT_I32, i));
    }
    int stages = graph->pipeline.enabled ? graph->mesh.axes[graph->pipeline.axis].size : 1;
    verdict.alias = graph->inputs.count;
    for (b.origin.stage = 0; b.origin.stage < stages; b.origin.stage++) {
        int now = on_this_stage(&b, failed);
        verdict.node = build_where(&b, build_with_integer(&b, OP_NE, so_far, 0), so_far, now);
        vec_push(context->arena, &b.graph->outputs, verdict);
    }
    return b.graph;
}
