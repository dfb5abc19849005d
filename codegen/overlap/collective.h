/* What collectives send and how long they take, whichever kind of step runs them. */
#ifndef TCC_CODEGEN_COLLECTIVE_H
#define TCC_CODEGEN_COLLECTIVE_H

#include "codegen/report/describe.h"
#include "ir/cost.h"

/* The `kernel` strategy moves its data itself. */
static inline bool uses_collective_stream(const Step *step) {
    return is_transfer(step) || (step->collectives.count && step->strategy != STRATEGY_KERNEL);
}

/* A lone all-reduce or reduce. */
int64_t reduction_ns(const Target *target, const Graph *graph, const Node *node, Strategy strategy);
int64_t two_shot_part(const Node *node);                  /* the bytes that one member reduces */
int64_t step_link_ns(const Plan *plan, const Step *step); /* what its collectives would take alone */
int64_t peer_sum_ns(const Plan *plan, const Step *step);  /* of the all-reduce that its kernel does */
int64_t step_bytes_sent(const Plan *plan, const Step *step);

void explain_collective(StepFacts *facts, const Plan *plan, const Step *step, const Collective *collective);
void describe_collectives(const Plan *plan, const Step *step, StepFacts *facts);

#endif
