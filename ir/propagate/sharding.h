/* Shardings, in a form stronger than a file's.
 *
 * A cut gives one digit of a dim's index to a mesh axis: index i is on the ranks whose coordinate is
 * i / stride % size. What is left of the index, with those digits struck out, is the index in the rank's block.
 * So a dim is a list of factors, some local and some on axes:
 *     [B, S] on S over 4, reshaped to [B * S]     stride S / 4
 *     9 heads of 64 over 2                        stride 5 * 64
 * A dim is padded to a multiple of its widest span, stride * size. The padding is at the end of every block. */
#ifndef TCC_IR_SHARDING_H
#define TCC_IR_SHARDING_H

#include "ir/graph.h"

typedef struct {
    int axis, dim, size;
    int64_t stride;
    int64_t unit; /* if not 0, each span is first permuted by the axis's balance, in runs this long */
} Cut;

typedef unsigned AxisSet;

enum { PIECES_A_MEMBER = 16 }; /* about the most in which an exchange sends a block */

typedef struct {
    AxisSet partial;
    int count;
    Cut cuts[2 * MAX_AXES]; /* by dim, outermost first. An axis is here twice only in the middle of an all-to-all */
} Sharding;

static inline int64_t cut_span(const Cut *cut) { return cut->stride * cut->size; }
bool cut_equal(const Cut *a, const Cut *b);
/* Whether one value can have both: they are different digits, and a permuted dim has no other cut. */
bool cuts_nest(const Cut *a, const Cut *b);

bool sharding_admits(const Sharding *sharding, const Cut *cut);
void sharding_add(Sharding *sharding, Cut cut);
void sharding_remove(Sharding *sharding, const Cut *cut);
const Cut *sharding_cut_of(const Sharding *sharding, int axis); /* or NULL */
bool sharding_has(const Sharding *sharding, const Cut *cut);
bool sharding_equal(const Sharding *a, const Sharding *b);
/* Whether a rank gets `narrow` from `wide` by slicing alone. */
bool sharding_refines(const Sharding *narrow, const Sharding *wide);
/* The cuts of the dims in a set, and nothing partial. */
Sharding sharding_on(const Sharding *sharding, uint32_t dims);

AxisList axes_of_set(AxisSet set);
AxisSet set_of_axes(AxisList axes);
AxisList axes_of_cuts(const Sharding *sharding);

int64_t padded_size(const Sharding *sharding, int dim, int64_t size);
int64_t local_size(const Sharding *sharding, int dim, int64_t size);
Shape local_shape(const Sharding *sharding, const Shape *shape);
/* A cut's stride in a block that has `others` cut out of it already. */
int64_t local_stride(const Sharding *others, const Cut *cut);

Sharding sharding_from_declared(const Mesh *mesh, const DeclaredSharding *declared, const Shape *shape);
/* The nearest that a file can say, with no pending sum. */
DeclaredSharding sharding_to_declared(const Graph *graph, const Sharding *sharding, const Shape *shape);
const char *sharding_text(Arena *arena, const Mesh *mesh, const Sharding *sharding, const Shape *shape);

#endif
