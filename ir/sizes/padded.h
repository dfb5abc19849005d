/* What the parts of bucket_graph share: where the true elements of a padded dim lie. */
#ifndef TCC_IR_PADDED_H
#define TCC_IR_PADDED_H

#include "ir/build.h"
#include "ir/sizes/sizing.h"

/* One of `parts` blocks holds ceil(length / parts) elements, and then padding. A digit of fixed length has 0 parts. */
typedef struct {
    Length length;
    int64_t padded;
    int parts;
} Digit;

/* A reshape leaves each digit's padding where it is, so a dim is a list of them, outermost first. */
typedef struct {
    Length length;
    int64_t padded;
    bool varies;
    Vec(Digit) digits;
} PaddedDim;

typedef struct {
    int node;
    int raw;    /* the op itself, where `node` is made from its first result */
    int second; /* its second result, where that is no OP_RESULT; else 0 */
    const PaddedDim *dims[MAX_DIMS];
} Padded;

typedef struct {
    Builder b;
    Arena *scratch;
    Diag *diag;
    const Sizing *sizing;
    const Graph *const *probes;
    const Bucket *bucket;
    int sizes; /* their input */
    Padded *values;
    Vec(const PaddedDim *) usual; /* for each length, what a new dim of it is like */
} Padder;

/* padded_dims.c. Indices and positions are i32, and -1 stands for none. */
int build_length(Padder *p, const Length *length, Dtype dtype); /* a scalar of i32, i64 or f32 */
const PaddedDim *dim_of_digits(Padder *p, const Digit *digits, int count);
const PaddedDim *simple_dim(Padder *p, const Length *length, int parts);
const PaddedDim *usual_dim(Padder *p, const Length *length);
void make_usual(Padder *p, const PaddedDim *dim); /* unless one of its length is */
bool padded_alike(const Padder *p, const PaddedDim *a, const PaddedDim *b);
bool is_compact(const PaddedDim *dim); /* all its padding is at the end */
int index_at(Padder *p, const PaddedDim *dim, int position);
int position_of(Padder *p, const PaddedDim *dim, int index /* any integers */);
int all_indices(Padder *p, const PaddedDim *dim);   /* a vector */
int real_elements(Padder *p, const PaddedDim *dim); /* a bool vector, or NO_NODE if this bucket has no padding there */
/* x with `fill`, a scalar, in the padding of these dims. */
int with_padding(Padder *p, const Padded *x, uint32_t dims, int fill);
/* Along `dim`, element i of the result is element i + offset of x, or `otherwise`. Either may be NO_NODE. */
int laid_out_as(Padder *p, const Padded *x, int dim, const PaddedDim *as, int offset, int otherwise);

/* padded_ops.c. False after an error. */
bool pad_node(Padder *p, int index);

#endif
