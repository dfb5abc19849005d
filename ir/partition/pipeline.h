/* The two steps that make a pipelined program, one before propagation and one after partitioning. */
#ifndef TCC_IR_PIPELINE_H
#define TCC_IR_PIPELINE_H

#include "ir/passes.h"
#include "ir/propagate/sharding.h"

/* Still a global graph, in which the nodes that see the batch work on one microbatch. NULL after a refusal. */
Graph *cut_microbatches(PassContext *context, const Graph *graph);
/* Adds cuts over the axes that replicate a value, where sending shares to another stage and gathering them there is
 * quicker than sending it whole. Returns whether it has. */
bool cut_into_shares(const Target *target, const Graph *graph, const Node *value, Sharding *sharding);
/* Sends each value to the stages that read it. */
Graph *connect_stages(PassContext *context, const Graph *program);

/* Sets each node's section from what it reads. */
void assign_sections(Graph *graph);
static inline bool in_microbatch_loop(Section section) {
    return section == SECTION_FORWARD || section == SECTION_BACKWARD;
}

#endif
