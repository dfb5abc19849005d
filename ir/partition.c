#include "ir/build.h"
#include "ir/passes.h"

Graph *propagate(PassContext *context, const Graph *graph) {
    if (graph->manual || mesh_ranks(&graph->mesh) == 1) return (Graph *)graph;
    error_at(context->diag, (Pos){0}, "sharded graphs in global mode are not supported yet");
    return NULL;
}

Graph *partition(PassContext *context, const Graph *graph) {
    Graph *local = arena_copy(context->arena, graph, sizeof *graph);
    local->manual = true;
    FOR_EACH (node, local->nodes) node->sharding = NULL;
    FOR_EACH (port, local->inputs) port->sharding.is_auto = false;
    FOR_EACH (port, local->outputs) port->sharding.is_auto = false;
    return local;
}
