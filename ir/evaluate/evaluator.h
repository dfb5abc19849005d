/* What the parts of the evaluator share: ops on whole tensors, each of which makes its result in the arena. */
#ifndef TCC_IR_EVALUATOR_H
#define TCC_IR_EVALUATOR_H

#include "ir/evaluate/evaluate.h"

#include <math.h>

/* An error bound is this many standard deviations, so that independent ones add as squares. */
enum { BOUND_DEVIATIONS = 8 };

typedef struct {
    Arena *arena;
    int hops; /* how often a sum may be rounded on its way: by ranks, microbatches or chunks */
} Evaluator;

typedef struct {
    Tensor first, second;
} Results;

static inline int64_t tensor_size(const Tensor *t) { return shape_elements(&t->shape); }
static inline double real_value(Dtype dtype, Scalar value) { return dtype_is_float(dtype) ? value.f : (double)value.i; }

/* view.c */
Tensor new_tensor(const Evaluator *e, Dtype dtype, Shape shape);
Tensor real_scalar(const Evaluator *e, double value);
Tensor filled(const Evaluator *e, Dtype dtype, Shape shape, Element element);
Element padding_element(Dtype dtype);
Tensor reshaped(Tensor x, Shape shape);
Tensor permuted(const Evaluator *e, Tensor x, const int8_t *perm);
Tensor broadcast_to(const Evaluator *e, Tensor x, Shape shape);
Tensor sliced(const Evaluator *e, Tensor x, int dim, int64_t start, int64_t size, int64_t step);
Tensor concatenated(const Evaluator *e, const Tensor *parts, int count, int dim);
Tensor gathered(const Evaluator *e, Tensor x, Tensor indices, int dim);
Tensor evaluate_indexing(const Evaluator *e, const Node *node, const Tensor *args);

/* element.c */
double unit_roundoff(Dtype dtype);
Element wrapped(Element integer, Dtype dtype);
/* Allows for one rounding of the value, and `partial_roundings` of its addends. */
void allow_rounding(Element *element, Dtype dtype, double partial_roundings);
Tensor elementwise(const Evaluator *e, Op op, const Tensor *args, int count);
Tensor unary(const Evaluator *e, Op op, Tensor x);
Tensor binary(const Evaluator *e, Op op, Tensor a, Tensor b);
Tensor selected(const Evaluator *e, Tensor condition, Tensor a, Tensor b);
/* A soft cast may or may not round. */
Tensor converted(const Evaluator *e, Tensor x, Dtype dtype, bool soft);

/* sum.c. A reduction keeps its dims, with size 1. `mask` may be NULL. */
Tensor reduced(const Evaluator *e, Op op, Tensor x, const Tensor *mask, uint32_t dims);
Tensor combined(const Evaluator *e, ReduceOp how, const Tensor *parts, int count);
Tensor contracted(const Evaluator *e, const Contraction *spec, Tensor a, Tensor b, Dtype dtype);
Tensor running_sums(const Evaluator *e, Tensor rows); /* along the last dim, in f32 */

/* lines.c: ops along one dim. A scan is named by its elementwise op, and gives f32 for any float. */
Tensor scanned(const Evaluator *e, Op op, Tensor x, int dim);
Results ordered(const Evaluator *e, const Attrs *attrs, Tensor x, const Tensor *positions /* or NULL */, int64_t size);

/* grouped.c */
Tensor scaled_by_blocks(const Evaluator *e, Tensor x, Tensor scales);
Tensor evaluate_grouped(const Evaluator *e, const Node *node, const Tensor *args);
Tensor evaluate_routing(const Evaluator *e, const Graph *graph, const Node *node, const Tensor *args);

/* random.c */
Tensor random_words(const Evaluator *e, const Tensor args[3]); /* seed, stream and counter */
Tensor drawn(const Evaluator *e, const Node *node, const Tensor *args);

/* composite.c: reductions, contractions, attention and composite ops. */
Results evaluate_composite(const Evaluator *e, const Node *node, const Tensor *args);

/* ranks.c. `members` are the operand on each member of the group. */
Tensor evaluate_collective(const Evaluator *e, const Node *node, const Tensor *members, int position);
Tensor cut_block(const Evaluator *e, const Graph *graph, const Tensor *inputs, int input, int rank);
/* `blocks` has one for each rank; those of another stage have no elements. */
bool join_blocks(const Evaluator *e, const Graph *graph, const Tensor *inputs, const Port *port, const Tensor *blocks,
                 Tensor *whole, Diag *diag);

#endif
