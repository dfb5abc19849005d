/* What the layout pass's parts share: finding the memory that already holds a value, and giving a use its own. */
#ifndef TCC_CODEGEN_PLACE_H
#define TCC_CODEGEN_PLACE_H

#include "codegen/plan.h"

enum { MAX_PLACES = 4 };

/* The buffers that hold `node` already, with the layout that it has in each. Returns how many. */
int find_places(const Plan *plan, int node, Operand places[MAX_PLACES]);
/* Whether giving this use a buffer would take a copy, and not just tell a kernel what to write. */
bool placing_copies(const Plan *plan, int use);
/* Has a kernel write `use` in this layout. `why` explains the copy, if it is one. */
Operand place_use(Plan *plan, int use, const Layout *layout, const char *why);
/* For a result of `step`: keeps the output buffer that it was lent, or else gives it a buffer of this layout. */
void place_result(Plan *plan, int node, const Layout *layout, Step *step);
/* Row-major operands, each noted in its use's `held_by`, and row-major results: the step's node and those after it. */
void place_densely(Plan *plan, Step *step, int results, const char *why);
/* Passes the buffer of a use up to the value above it, if that has none. Returns the node that ends up with it. */
int lend_buffer(Plan *plan, int use);
const Layout *keep_layout(Plan *plan, const Layout *layout);

/* The library op that is the only user of `node`, through reshapes and transposes; else NO_NODE. */
int sole_consumer(const Plan *plan, int node);
/* An fp8 operand must run along k, and none may run along a batch. If it is gathered, another order is cheapest to make
 * before it travels, so the gather is given the one that would suit. */
void wish_for_gathered_operand(Plan *plan, int contraction, int side);
/* Adjusts the layout of the operand of a collective to one that it can send as it is. */
void layout_for_collective(const Plan *plan, int collective, Layout *layout);

/* Peers can map the plan's own memory, but not the caller's. */
bool can_be_symmetric(const Plan *plan, int node);
void make_symmetric(const Plan *plan, int node);

bool place_collective(Plan *plan, int node);
bool place_contraction(Plan *plan, int node);

#endif
