/* A graph's checks, as ordinary nodes between hidden ports, so that no other pass knows of them. Without checks, the
 * passes return the graph that they were given. */
#ifndef TCC_IR_REWRITE_CHECKS_H
#define TCC_IR_REWRITE_CHECKS_H

#include "ir/passes.h"

/* The first pass. Appends an output for each check, with its message: a replicated bool, true if all elements are. */
Graph *reduce_checks(PassContext *context, const Graph *graph);
/* The last pass. Replaces those outputs by a last input, the verdict, which every stage updates in place: an i32 that
 * is 0 until a check fails, and from then on that check's number, counted from 1. */
Graph *record_checks(PassContext *context, const Graph *graph);
/* For a graph between the two: the same, with those outputs as its checks again. */
const Graph *restore_checks(Arena *arena, const Graph *graph);

#endif
