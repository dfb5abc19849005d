/* What a rank of one stage holds. */
#ifndef TCC_CODEGEN_MEMORY_H
#define TCC_CODEGEN_MEMORY_H

#include "codegen/plan.h"

typedef struct {
    int64_t inputs, outputs; /* an aliased output counts with its input */
    int64_t workspace;
    int peak; /* the position of the step at which the most of the workspace is live */
} RankMemory;

RankMemory rank_memory(const Plan *plan, int stage);
static inline int64_t memory_total(RankMemory memory) { return memory.inputs + memory.outputs + memory.workspace; }
/* 0 unless it is in the workspace and live at that step. */
int64_t bytes_live_at(const Plan *plan, const Placement *placement, int position);
int64_t port_block_bytes(const Graph *graph, const Port *port);

/* The most that the runtime takes on any rank, as the signature states it. */
typedef struct {
    int64_t workspace, state, mapped, warm_up;
    int64_t flags; /* among the mapped */
} Provision;

/* With buckets, for all of them. */
Provision whole_provision(const Plan *plan);
Provision plan_provision(const Plan *plan);

#endif
