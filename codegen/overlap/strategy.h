#ifndef TCC_CODEGEN_STRATEGY_H
#define TCC_CODEGEN_STRATEGY_H

#include "codegen/overlap/cost.h"

SiteShape shape_for(const Plan *plan, const Node *collective, bool scatters);
Site choose_strategy(const Plan *plan, const Node *collective, SiteShape *shape);
/* A small all-reduce or reduce is quicker over peer memory: `kernel` reads all of each member's operand, and `peer`
 * reduces a part on each rank and then collects the parts. */
void choose_for_reduction(Plan *plan, int index);
void choose_pieces(Plan *plan, Step *step);

#endif
