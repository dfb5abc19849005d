/* The bytes that a launch reads and writes in device memory, as the report counts them. */
#ifndef TCC_CODEGEN_TRAFFIC_H
#define TCC_CODEGEN_TRAFFIC_H

#include "codegen/plan.h"

void count_traffic(const Plan *plan, const Step *step, Launch *launch);
/* One node for each of the user's names that a kernel step computes. */
IntVec step_nodes(Arena *arena, const Plan *plan, const Step *step);

#endif
