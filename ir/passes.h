/* The passes from graph to graph. Each returns a new graph in `context->arena`, or NULL after reporting an error. */
#ifndef TCC_IR_PASSES_H
#define TCC_IR_PASSES_H

#include "ir/graph.h"
#include "ir/target.h"

typedef enum { CONTEXT_AUTO, CONTEXT_GATHER, CONTEXT_ALL_TO_ALL } ContextParallel;

typedef struct {
    Arena *arena;
    Diag *diag;
    const Target *target;
    ContextParallel context_parallel;
    struct Shardings *shardings; /* from propagate, for partition */
    Text *notes;                 /* if not NULL, passes add lines for `explain` */
    bool must_overlap;           /* a strategy was asked for, so overlap is worth a copy */
    bool without_calls;          /* take the second operand of each `equivalent` */
    const int64_t *exposed_ns;   /* by serial: how long a rank waits for each collective; NULL if for all of it */
} PassContext;

/* Leaves core ops only: gradients are written out, and recomputed values have their copies. */
Graph *decompose(PassContext *context, const Graph *graph);
/* Merges equal nodes, folds trivial ones and drops those that no output needs. Inputs all stay. */
Graph *simplify(PassContext *context, const Graph *graph);
/* Each returns its operand if it finds nothing to do. The first turns sums of broadcast products into contractions, the
 * second makes one total of a total of totals, and the third moves slices up through the work that makes their
 * operands. */
Graph *find_matmuls(PassContext *context, const Graph *graph);
Graph *join_totals(PassContext *context, const Graph *graph);
Graph *push_slices(PassContext *context, const Graph *graph);
/* Chooses a sharding for every value of a global graph, and settles the `auto` ports. */
Graph *propagate(PassContext *context, const Graph *graph);
/* One rank's program: a manual-mode graph. One that is manual already passes through. */
Graph *partition(PassContext *context, const Graph *graph);
/* The reader admits tensors past MAX_ELEMENTS if ranks and microbatches could share them out. Reports one that they do
 * not. */
bool blocks_are_within_limit(const Graph *given, const Graph *program, Diag *diag);
/* Leaves collectives only in the forms that NCCL has, none of them over a group of one:
 *   all_gather      [1, ...] to [p, ...] along dim 0
 *   reduce_scatter  [p, ...] to [1, ...] along dim 0
 *   all_to_all      [p, ...] to [p, ...], split and concatenated along dim 0
 *   all_reduce, broadcast, exchange, and a reduce whose result is padding off the root
 * `reduce` is a sum, or a max or min of integers. axis_index names axes, never lists of ranks. */
Graph *lower_collectives(PassContext *context, const Graph *graph);
/* Each of these rewrites lowered collectives so that they can overlap with matmuls, and returns its operand if none
 * gains by it. */
Graph *halve_all_reduces(PassContext *context, const Graph *graph);
Graph *split_across_nodes(PassContext *context, const Graph *graph);
Graph *align_scales(PassContext *context, const Graph *graph);
Graph *chunk_collectives(PassContext *context, const Graph *graph);
/* Makes an update of one layer of an aliased stack an update of the stack. Returns its operand if there is none. */
Graph *lift_updates(PassContext *context, const Graph *graph);
/* Rewrites the attend ops as contractions and a softmax. */
Graph *lower_attention(PassContext *context, const Graph *graph);
Graph *split_values(PassContext *context, const Graph *graph);
/* In a pipeline, appends an output for each further stage that reads an aliased input, to write it there too. These are
 * no part of the interface. */
Graph *repeat_aliased_outputs(PassContext *context, const Graph *graph);

#endif
