/* Calls of the user's own kernels. */
#ifndef TCC_CODEGEN_CALL_H
#define TCC_CODEGEN_CALL_H

#include "codegen/kinds.h"
#include "ir/callee.h"

/* The graph with one node for each call, which its other results and its workspace follow directly, used or not. */
const Graph *join_calls(Plan *plan, const Graph *graph);
/* A step's operands, results and workspace. Returns how many. */
int call_buffers(const Plan *plan, const Step *step, int buffers[MAX_STEP_BUFFERS]);

#endif
