/* The parts of partition: they write one rank's program, in which each value is that rank's padded block. */
#ifndef TCC_IR_PARTITIONER_H
#define TCC_IR_PARTITIONER_H

#include "ir/build.h"
#include "ir/passes.h"
#include "ir/propagate/factors.h"
#include "lib/map.h"

/* A dim put into the order of a balance, or back. */
typedef struct {
    int source;
    Cut cut;
    bool back;
} Reordering;

typedef struct {
    Builder b;
    Arena *scratch;
    Diag *diag;
    bool over_microbatches; /* the one axis is time: its collectives are the pipeline ops */
    int balance_inputs[MAX_AXES];
    Vec(Reordering) reorderings;
    Map reordering_of; /* by node */
} Partitioner;

Graph *write_rank_program(const PassContext *context, const Shardings *shardings);

/* blocks.c: index arithmetic. `size` is the dim's global size. */
int rank_position(Partitioner *p, AxisList axes);
Dtype index_dtype(const Sharding *sharding, int dim, int64_t size);
/* For indices into a block, those into the whole dim. Padding gives `size` or more, unless the dim is balanced. */
int global_index(Partitioner *p, int local, const Sharding *sharding, int dim, int64_t size);
/* The way back, or -1 for an index that this rank does not hold. */
int local_index(Partitioner *p, int global, const Sharding *sharding, int dim, int64_t size);
/* False in the padding of these dims; it broadcasts to the block. NO_NODE if they have none. */
int padding_mask(Partitioner *p, const Sharding *sharding, const Shape *shape, uint32_t dims);
/* A whole dim in the order of the cut's balance, or back. Doing and undoing cancel. */
int reorder(Partitioner *p, int x, const Cut *cut, bool back);
const Reordering *reordering_of(const Partitioner *p, int x); /* or NULL */

/* reshard.c */
typedef struct {
    Shape shape; /* global */
    Dtype dtype;
    Sharding from, to;
    const char *why;
} Reshard;

int reshard(Partitioner *p, int x, const Reshard *request);
int reduce_across(Partitioner *p, int x, AxisList axes, ReduceOp reduce, const char *why);
/* Adds what the collective sends to the reason for it. */
int communicate(Partitioner *p, Op op, int x, Shape shape, const Attrs *attrs, const char *why);

/* exchange.c: NO_NODE where the blocks would meet in too many pieces. Both shardings cut only this dim. */
int exchange_dim(Partitioner *p, int x, int dim, int64_t size, const Sharding *from, const Sharding *to,
                 const char *why);
/* Blocks that only change hands: the two have the same cuts, with the axes in another order. */
int permute_blocks(Partitioner *p, int x, const Sharding *from, const Sharding *to, const char *why);

/* shift.c. `count` rows of an operand along some dim, `step` apart from `start` on, which become those from `place` on.
 */
typedef struct {
    int x;
    int64_t start, step, count, place;
    bool is_whole; /* else x is a block of an even cut */
} Piece;

/* This rank's block of the pieces put together, under a cut into even blocks. */
int shift_rows(Partitioner *p, const Piece *pieces, int count, const Cut *cut, const char *why);

/* routing.c: a rank's program with its grouped and block-scaled products done on tiles. */
Graph *route_rows(PassContext *context, const Graph *program);

/* local_ops.c: a node's work on blocks. `args` are its operands, each sharded as its labels ask. */
typedef struct {
    int first, second; /* second is NO_NODE if it is simply the first's second result */
} LocalResults;

LocalResults local_op(Partitioner *p, const Shardings *shardings, int node, int *args);

#endif
