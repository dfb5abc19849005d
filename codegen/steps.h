/* The order among steps, and merging two without making a cycle.
 *
 * Each step has a level above those of the steps that it depends on. Two steps may merge if some level lies above all
 * that either needs and below all that needs either. That takes no search, so fusion stays linear. */
#ifndef TCC_CODEGEN_STEPS_H
#define TCC_CODEGEN_STEPS_H

#include "codegen/plan.h"

/* Fills in `before` and `after` from the steps' reads. */
void link_steps(Plan *plan);
void add_dependency(Plan *plan, Step *earlier, Step *later);
/* Puts plan->steps in order of depth. Returns how many have one; the rest, at the end, wait on a cycle. */
int sort_steps(Plan *plan);

/* For steps in order: sets the level, and enters it in the `after` of those before it. */
void admit_step(Plan *plan, Step *step);
Step *merged_step(Step *step);
/* The level that the steps would have together, or -1 if they cannot merge. */
int merged_level(Step *const *steps, int count);
void merge_steps(Plan *plan, Step *into, Step *from, int level);
/* The same, and `into` takes over its matmuls, reads and writes. */
void absorb_step(Plan *plan, Step *into, Step *from, int level);
/* Drops the merged steps, and sets the others' reads and writes by their nests. */
void settle_steps(Plan *plan);

#endif
