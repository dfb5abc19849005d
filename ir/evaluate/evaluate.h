/* The reference evaluator: any graph, op by op, in double precision, with a bound on how far each element of a right
 * result may stray. docs/checking.md says how the bounds are made. */
#ifndef TCC_IR_EVALUATE_H
#define TCC_IR_EVALUATE_H

#include "ir/graph.h"

typedef struct {
    Scalar value;
    double error;   /* 0: only this value is right. INFINITY: anything is, NaN included */
    double addends; /* if ranks may hold the value as a pending sum, the size of its parts; else 0 */
} Element;

/* Row-major. A `partial` input may hold its addends, one whole tensor after another. */
typedef struct {
    Dtype dtype;
    Shape shape;
    int parts;
    Element *elements;
} Tensor;

/* A whole tensor for each input, drawn by its hints. Partial inputs are split at random. */
Tensor *draw_inputs(Arena *arena, const Graph *graph, uint64_t seed);

/* A whole tensor for each output, or NULL after reporting an error. A manual-mode graph runs on all its ranks, stages
 * and microbatches, with NaN or a wild integer in all padding; ranks that should agree and do not are an error.
 * A graph that has `grad` nodes goes through decompose() first: that is the caller's job. */
Tensor *evaluate(Arena *arena, const Graph *graph, const Tensor *inputs, Diag *diag);
/* The same, with each op's result moved as its roundings might move it and then rounded, and so with no bounds. Each
 * `draw` moves them differently, and draw 0 only rounds. */
Tensor *evaluate_rounded(Arena *arena, const Graph *graph, const Tensor *inputs, int draw, Diag *diag);

/* NULL if the bounds of `expected` allow the values of `got`, else what is wrong. */
const char *compare_tensors(Arena *arena, const Tensor *got, const Tensor *expected);

/* As shares of a tensor's root mean square: that of its errors, and the part of them that one factor explains. */
typedef struct {
    double whole, scale;
} Distance;

/* A graph's outputs on some inputs, and how far rounding has been seen to move each. */
typedef struct {
    const Graph *graph;
    const Tensor *inputs, *expected;
    Distance *farthest; /* by output */
    int draws;
} Reference;

/* NULL after reporting an error. The graph and the inputs must outlive it. */
Reference *make_reference(Arena *arena, const Graph *graph, const Tensor *inputs, Diag *diag);
/* NULL if `got` is within the output's bounds, and as a whole about as near as random roundings leave it; else what is
 * wrong. */
const char *compare_output(Arena *arena, Reference *reference, int output, const Tensor *got);
/* NULL if those tests could tell the output from a wrong one, else why not. */
const char *why_unproven(Reference *reference, int output);

#endif
