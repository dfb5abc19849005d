#include "codegen/kinds.h"

void plan_count_users(Plan *plan) {
    const Graph *graph = plan->graph;
    plan->values = arena_array(plan->arena, Value, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        plan->values[i].lent_by = plan->values[i].next_copy = plan->values[i].last_user = NO_NODE;
        if (node->op == OP_RESULT) plan->values[node->args[0]].second = i;
        for (int a = 0; a < node->arg_count; a++) {
            plan->values[node->args[a]].users++;
            plan->values[node->args[a]].last_user = i;
        }
    }
}

int plan_add_buffer(Plan *plan, Buffer buffer) {
    vec_push(plan->arena, &plan->buffers, buffer);
    return plan->buffers.count - 1;
}

void plan_give_buffer(Plan *plan, int node) {
    const Node *made = plan_node(plan, node);
    Value *value = &plan->values[node];
    int64_t bytes = layout_span(value->layout) * dtype_bytes(made->dtype);
    value->buffer = plan_add_buffer(plan, (Buffer){made->name, SPACE_WORKSPACE, bytes, .node = node});
}

Step *plan_add_step(Plan *plan, StepKind kind, int node) {
    Step *step = arena_new(plan->arena, Step);
    *step = (Step){.kind = kind, .id = plan->steps.count, .node = node};
    vec_push(plan->arena, &plan->steps, step);
    return step;
}

int view_root(const Graph *graph, int node) { return graph_node(graph, node)->root; }

bool is_fixed(const Plan *plan, int node) {
    const Buffer *buffer = plan_buffer(plan, plan->values[node].buffer);
    if (plan->values[node].made != MADE_BEFORE) return false;
    FOR_EACH (output, plan->graph->outputs)
        if (buffer->space == SPACE_ARGUMENT && output->alias == buffer->argument) return false;
    return true;
}

int update_base(const Plan *plan, int node) {
    if (!plan->values[node].updates) return NO_NODE;
    int base = plan_node(plan, node)->args[0];
    if (!plan->values[base].buffer) base = view_root(plan->graph, base);
    return plan->values[base].made == MADE_BEFORE ? NO_NODE : base;
}

bool is_library_op(const Node *node) { return kind_for(node); }

bool step_communicates(const Step *step) { return step->collectives.count > 0; }

bool step_sends_from(const Plan *plan, const Step *step, int stage) {
    const Node *node = plan_node(plan, step->node);
    return node->op == OP_SEND && node->stage != stage;
}

IntVec step_buffers(Arena *arena, const Plan *plan, const Step *step, int stage) {
    IntVec buffers = {0};
    bool sends = step_sends_from(plan, step, stage), receives = !sends && plan_node(plan, step->node)->op == OP_SEND;
    for (int i = 0; i < step->reads.count && !receives; i++)
        vec_push(arena, &buffers, plan->values[step->reads.items[i]].buffer);
    for (int i = 0; i < step->writes.count && !sends; i++)
        vec_push(arena, &buffers, plan->values[step->writes.items[i]].buffer);
    FOR_EACH (launch, step->launches)
        for (int i = 0; i < launch->buffer_count; i++) vec_push(arena, &buffers, launch->buffers[i]);
    FOR_EACH (launch, step->fallbacks)
        for (int i = 0; i < launch->buffer_count; i++) vec_push(arena, &buffers, launch->buffers[i]);
    return buffers;
}

const char *strategy_name(Strategy strategy) { return (const char *[]){"none", "ring", "peer", "kernel"}[strategy]; }

const Graph *plan_spmd(const Plan *plan) { return plan->spmd; }

Totals plan_totals(const Plan *plan) { return plan->stages[plan->busiest_stage].totals; }
