/* For tests of the passes: runs them as the compiler does, and holds the result against the evaluator. */
#ifndef TCC_IR_TESTING_HARNESS_H
#define TCC_IR_TESTING_HARNESS_H

#include "ir/format/read.h"
#include "ir/passes.h"

typedef struct {
    const char *target; /* h100 if NULL */
    ContextParallel context_parallel;

    bool exact; /* values must match with no allowance for rounding */
    ReadOptions read;
} Setting;

typedef struct {
    const Graph *core;    /* the whole graph, decomposed and no more */
    const Graph *spmd;    /* partitioned */
    const Graph *lowered; /* with its collectives and attention lowered */
    const char *notes;
    const char *error;   /* what was reported if a step failed, else NULL */
    bool proves_nothing; /* set by find_mismatch: almost any value of some output would have passed */
} Outcome;

/* `source` is a graph's text, or a path if it ends in ".yaml". `setting` may be NULL. */
Outcome run_passes(Arena *arena, const char *source, const Setting *setting);
/* NULL if every rank's program gives the whole graph's values, else what is wrong. */
const char *find_mismatch(Arena *arena, Outcome *outcome, const Setting *setting, uint64_t seed);
/* Both of those. Prints the graph and the fault, if there is one; to prove nothing is one too. */
bool passes_keep_values(const char *source, const Setting *setting);

int count_ops(const Graph *graph, Op op);
/* The collectives in order, as "all_gather(tp) reduce_scatter(tp)". */
const char *collectives_text(Arena *arena, const Graph *graph);
/* By a rank of the busiest stage, over all microbatches. */
int64_t total_bytes_sent(const Graph *graph);

#endif
