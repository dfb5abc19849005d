#include "codegen/kinds.h"

const StepKindInfo *const step_kinds[STEP_KINDS] = {
    [STEP_KERNEL] = &kernel_kind,         [STEP_MATMUL] = &matmul_kind,
    [STEP_COLLECTIVE] = &collective_kind, [STEP_COLLECTIVE_MATMUL] = &collective_matmul_kind,
    [STEP_ATTENTION] = &attention_kind,
};

const StepKindInfo *kind_for(const Node *node) {
    for (int kind = 0; kind < STEP_KINDS; kind++)
        if (step_kinds[kind]->accepts && step_kinds[kind]->accepts(node)) return step_kinds[kind];
    return NULL;
}

int64_t step_compute_ns(const Plan *plan, const Step *step) {
    return kind_of(step)->compute_ns ? kind_of(step)->compute_ns(plan, step) : 0;
}

int64_t step_ns(const Plan *plan, const Step *step) {
    return kind_of(step)->whole_ns ? kind_of(step)->whole_ns(plan, step) : step_compute_ns(plan, step);
}
