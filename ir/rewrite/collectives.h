/* What the passes that rewrite lowered collectives, so that they can overlap, have in common. */
#ifndef TCC_IR_REWRITE_COLLECTIVES_H
#define TCC_IR_REWRITE_COLLECTIVES_H

#include "ir/build.h"
#include "ir/passes.h"
#include "lib/map.h"

/* The lists of ranks that a rewrite has made, so that equal groups share one. */
typedef struct {
    Map by_digits;
    Vec(const int *) ranks;
} RankLists;

/* Each array is by node. */
typedef struct {
    const PassContext *context;
    const Graph *graph;
    const int *users;
    bool *follows_matmul; /* it is a matmul, or views and elementwise ops of one */
    bool *read_by_matmul; /* through views, in the same stage and section */
    bool *read_as_scales;
    bool *read_by_kernel; /* which computes from it or puts it in another order, and could join its parts for nothing */
    RankLists *lists;
} Surroundings;

/* How long the rank waits for a collective that is left as it is. */
int64_t exposed_ns(const Surroundings *s, int collective);
/* A gather that a matmul reads, or a reduce-scatter of a matmul's result. */
bool can_run_inside_matmul(const Surroundings *s, int collective);

/* Replaces each collective to which the rewrite applies. `map` has the new nodes of those before it. */
Graph *rewrite_collectives(PassContext *context, const Graph *graph,
                           bool applies(const Surroundings *s, int collective),
                           int rewrite(const Surroundings *s, Builder *b, const int *map, int collective));

#endif
