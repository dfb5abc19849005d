/* Overlap is chosen for the step as a whole: `auto` plans it in a few ways, and takes the one that ends first. */
#ifndef TCC_CODEGEN_APPROACH_H
#define TCC_CODEGEN_APPROACH_H

#include "codegen/plan.h"

/* Takes a copy of the plan as far as a schedule, in an arena of its own. NULL if that fails. */
typedef Plan *Attempt(const Plan *plan, Approach approach);

/* The quickest attempt, or NULL if all failed. The others are freed. */
Plan *quickest_attempt(const Plan *plan, Attempt *attempt);

#endif
