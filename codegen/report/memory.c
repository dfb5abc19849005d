#include "codegen/report/memory.h"

#include "codegen/buckets.h"
#include "runtime/listing/room.h"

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

static int64_t aligned(int64_t bytes) { return round_up(bytes, TCC_ALIGNMENT); }

static int64_t held_bytes(const Plan *plan, int node) {
    return node == NO_NODE ? 0 : aligned(plan_buffer(plan, plan->values[node].buffer)->bytes) + TCC_ALIGNMENT;
}

/* What runtime/warm_up.c takes for the step: room for a matmul's result and largest operand, or for its messages. */
static int64_t warm_up_bytes(const Plan *plan, const Step *step) {
    int64_t messages = 0, most = 0;
    FOR_EACH (matmul, step->matmuls)
        for (int i = 0; i < MM_OPERANDS; i++)
            if (i != MM_D)
                most =
                    max64(most, held_bytes(plan, (*matmul)->holders[MM_D]) + held_bytes(plan, (*matmul)->holders[i]));
    FOR_EACH (collective, step->collectives) {
        const Node *node = plan_node(plan, collective->node);
        int64_t parts = node->attrs->group.size + node->attrs->transfer_count;
        messages += held_bytes(plan, collective->source) * (node->op == OP_EXCHANGE ? node->attrs->group.size : 1) +
                    held_bytes(plan, collective->node) + 4 * parts * TCC_ALIGNMENT;
    }
    if (step->peer_sum) {
        const Node *sum = plan_node(plan, step->peer_sum);
        messages += held_bytes(plan, plan->values[sum->args[0]].held_by) * (sum->attrs->group.size + 1);
    }
    return mesh_ranks(&plan->graph->mesh) > 1 ? max64(most, messages) : 0;
}

/* It holds whichever way the runtime falls back. */
static Provision stage_provision(const Plan *plan, const Stage *stage) {
    int ranks = mesh_ranks(&plan->graph->mesh);
    int64_t cublas_streams = 0, copies = 0, zeros = 0, flag_rows = 0, pieces = 1, constants = 0, warm_up = 0;
    FOR_EACH (entry, stage->steps) {
        const Step *step = *entry;
        FOR_EACH (matmul, step->matmuls) {
            if ((*matmul)->grouping) continue;
            cublas_streams = max64(cublas_streams, 1 + (step->strategy != STRATEGY_NONE));
            pieces = max64(pieces, (*matmul)->pieces.count);
            if ((*matmul)->extent.total) zeros = max64(zeros, max64((*matmul)->m, (*matmul)->n) * TCC_EMPTY_K * 4);
        }
        int rows = step->strategy >= STRATEGY_PEER ? step->collectives.count : 0;
        FOR_EACH (launch, step->launches) {
            const Node *sum = launch->peer_sum ? plan_node(plan, launch->peer_sum) : NULL;
            if (!sum) continue;
            int buffer = summed_buffer(plan, launch->peer_sum);
            rows++, copies = max64(copies, aligned(plan_buffer(plan, buffer)->bytes) * sum->attrs->group.size);
        }
        warm_up = max64(warm_up, warm_up_bytes(plan, step));
        flag_rows += (int64_t)rows * step_repeats(plan, step);
    }
    FOR_EACH (placement, stage->buffers)
        if (plan_buffer(plan, placement->buffer)->space == SPACE_CONSTANT)
            constants += aligned(plan_buffer(plan, placement->buffer)->bytes);
    int64_t flags = tcc_flag_bytes(flag_rows, pieces);
    return (Provision){
        stage->bytes[SPACE_WORKSPACE] + copies + cublas_streams * TCC_CUBLAS_BYTES,
        stage->bytes[SPACE_COUNTERS] + constants + aligned(zeros) + (ranks > 1) * TCC_VOTE_BYTES * ((int64_t)ranks + 1),
        round_up(stage->bytes[SPACE_SYMMETRIC] + flags + (flags ? TCC_SPARE_FLAG_BYTES : 0), TCC_IPC_UNIT), warm_up,
        flags};
}

Provision plan_provision(const Plan *plan) {
    Provision most = {0};
    for (int s = 0; s < plan->stage_count; s++) {
        Provision own = stage_provision(plan, &plan->stages[s]);
        most =
            (Provision){max64(most.workspace, own.workspace), max64(most.state, own.state),
                        max64(most.mapped, own.mapped), max64(most.warm_up, own.warm_up), max64(most.flags, own.flags)};
    }
    return most;
}

/* The copies of the arguments follow the largest workspace, and the flags of all come before the largest symmetric
 * memory. */
Provision whole_provision(const Plan *plan) {
    if (!plan->buckets) return plan_provision(plan);
    const Graph *ports = plan->buckets->interface;
    Provision all = {0};
    int64_t symmetric = 0, copies = 0;
    FOR_EACH (each, plan->buckets->plans) {
        Provision own = plan_provision(each->plan);
        int64_t own_copies = TCC_ALIGNMENT; /* the sizes */
        for (int i = 0; i < ports->inputs.count + ports->outputs.count; i++)
            if (i < ports->inputs.count || ports->outputs.items[i - ports->inputs.count].alias < 0)
                own_copies += aligned(staged_bytes(each->plan, i));
        for (int s = 0; s < plan->stage_count; s++)
            symmetric = max64(symmetric, each->plan->stages[s].bytes[SPACE_SYMMETRIC]);
        all.workspace = max64(all.workspace, aligned(own.workspace)), copies = max64(copies, own_copies);
        all.state += aligned(own.state), all.flags += own.flags, all.warm_up = max64(all.warm_up, own.warm_up);
    }
    all.workspace += copies;
    all.mapped = round_up(symmetric + all.flags + (all.flags ? TCC_SPARE_FLAG_BYTES : 0), TCC_IPC_UNIT);
    return all;
}
