#include "codegen/report/memory.h"

int64_t port_block_bytes(const Graph *graph, const Port *port) {
    Shape local = port_local_shape(&graph->mesh, port);
    int64_t strides[MAX_FILE_DIMS];
    port_strides(&graph->mesh, port, strides);
    Layout layout = layout_from_strides(&local, strides);
    return layout_span(&layout) * dtype_bytes(port->dtype);
}

int64_t bytes_live_at(const Plan *plan, const Placement *placement, int position) {
    Space space = plan_buffer(plan, placement->buffer)->space;
    if ((space != SPACE_WORKSPACE && space != SPACE_SYMMETRIC) || position < placement->first_use ||
        position > placement->last_use)
        return 0;
    return placement_stride(plan, placement) * max64(1, placement->copies);
}

RankMemory rank_memory(const Plan *plan, int index) {
    const Graph *graph = plan->graph;
    const Stage *stage = &plan->stages[index];
    Arena scratch = {0};
    RankMemory memory = {.workspace = stage->totals.workspace_bytes};
    bool *used = arena_array(&scratch, bool, graph->inputs.count + graph->outputs.count);
    int64_t *changes = arena_array(&scratch, int64_t, stage->steps.count + 1), live = 0, most = 0;
    FOR_EACH (placement, stage->buffers) {
        const Buffer *buffer = plan_buffer(plan, placement->buffer);
        if (buffer->space == SPACE_ARGUMENT) used[buffer->argument] = true;
        int64_t bytes = bytes_live_at(plan, placement, placement->first_use);
        if (bytes) changes[placement->first_use] += bytes, changes[placement->last_use + 1] -= bytes;
    }
    for (int position = 0; position < stage->steps.count; position++)
        if ((live += changes[position]) > most) most = live, memory.peak = position;
    for (int i = 0; i < graph->inputs.count; i++)
        if (used[i] || !graph->pipeline.enabled) memory.inputs += port_block_bytes(graph, &graph->inputs.items[i]);
    for (int i = 0; i < graph->outputs.count; i++)
        if (graph->outputs.items[i].alias < 0 && (used[graph->inputs.count + i] || !graph->pipeline.enabled))
            memory.outputs += port_block_bytes(graph, &graph->outputs.items[i]);
    arena_free(&scratch);
    return memory;
}
