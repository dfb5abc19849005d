#include "codegen/kinds.h"

#include "ir/cost.h"

const StepKindInfo *const step_kinds[STEP_KINDS] = {
    [STEP_KERNEL] = &kernel_kind,
    [STEP_MATMUL] = &matmul_kind,
    [STEP_COLLECTIVE] = &collective_kind,
    [STEP_COLLECTIVE_MATMUL] = &collective_matmul_kind,
    [STEP_ATTENTION] = &attention_kind,
    [STEP_THIN_MATMUL] = &thin_matmul_kind,
    [STEP_ADD_ROWS] = &add_rows_kind,
    [STEP_LINES] = &lines_kind,
    [STEP_CALL] = &call_kind,
    [STEP_GROUPED_MATMUL] = &grouped_matmul_kind,
    [STEP_ROUTING] = &routing_kind,
};

const StepKindInfo *kind_for(const Node *node) {
    for (int kind = 0; kind < STEP_KINDS; kind++)
        if (step_kinds[kind]->accepts && step_kinds[kind]->accepts(node)) return step_kinds[kind];
    return NULL;
}

/* A matmul may read only a slice of the buffer. */
static int64_t bytes_read_of(const Plan *plan, const Step *step, int holder) {
    int64_t whole = node_bytes(plan_node(plan, holder)), most = 0;
    FOR_EACH (matmul, step->matmuls)
        for (int side = MM_A; side <= MM_B; side++)
            if ((*matmul)->holders[side] == holder)
                most = max64(most, node_bytes(graph_arg(plan->graph, plan_node(plan, (*matmul)->node),
                                                        side != (*matmul)->swapped)));
    return most ? min64(most, whole) : whole;
}

int64_t library_bytes_read(const Plan *plan, const Step *step) {
    int64_t bytes = 0;
    FOR_EACH (node, step->reads) bytes += bytes_read_of(plan, step, *node);
    return bytes;
}

int64_t library_bytes_written(const Plan *plan, const Step *step) {
    int64_t bytes = 0;
    FOR_EACH (node, step->writes) bytes += node_bytes(plan_node(plan, *node));
    return bytes;
}

int64_t inline_bytes_read(const Plan *plan, const Step *step, const Shape *shape, int except) {
    int64_t bytes = 0;
    FOR_EACH (read, step->reads) {
        const Node *source = plan_node(plan, *read);
        bool is_new = *read != except;
        for (const int *earlier = step->reads.items; earlier < read; earlier++) is_new &= *earlier != *read;
        if (is_new) bytes += min64(node_bytes(source), shape_elements(shape) * dtype_bytes(source->dtype));
    }
    return bytes;
}

/* Whatever else bounds a library's calls, their operands must pass through memory. */
static int64_t least_ns(const Plan *plan, const Step *step) {
    if (step->hoppers.count || step->kind == STEP_GROUPED_MATMUL || (!step->matmuls.count && !step->collectives.count))
        return 0;
    return memory_ns(plan->target, library_bytes_read(plan, step) + library_bytes_written(plan, step));
}

int64_t step_compute_ns(const Plan *plan, const Step *step) {
    if (!kind_of(step)->compute_ns) return 0;
    return max64(step->collectives.count ? 0 : least_ns(plan, step), kind_of(step)->compute_ns(plan, step));
}

int64_t step_ns(const Plan *plan, const Step *step) {
    return max64(least_ns(plan, step),
                 kind_of(step)->whole_ns ? kind_of(step)->whole_ns(plan, step) : step_compute_ns(plan, step));
}
