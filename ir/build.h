/* Makes core nodes and works out their types. Nodes are indices, and each function returns the one that holds its
 * result, which is the operand itself where there is nothing to do. Nothing is checked or merged here. */
#ifndef TCC_IR_BUILD_H
#define TCC_IR_BUILD_H

#include "ir/graph.h"

typedef struct {
    Graph *graph;
    Node origin; /* new nodes take its name, pos, instance, serial, stage, section, recompute and backward */
} Builder;

#define SHAPE(...) ((Shape){COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})
Shape shape_with(Shape shape, int dim, int64_t size);
Shape shape_insert(Shape shape, int dim, int64_t size);
Shape shape_remove(Shape shape, int dim);
Shape shape_reduced(Shape shape, uint32_t dims, bool keepdim);
Shape shape_broadcast(Shape a, Shape b);

/* By value, since adding a node may move the others. */
static inline Shape shape_of(const Builder *b, int x) { return graph_node(b->graph, x)->shape; }
static inline Dtype dtype_of(const Builder *b, int x) { return graph_node(b->graph, x)->dtype; }

/* Begins a pass: an empty graph like `from`, with room for about as many nodes. */
Builder build_begin(Arena *arena, const Graph *from);
/* Ends it: points the ports at their new nodes, `map[old]`. */
Graph *build_end(Builder *b, const int *map);
/* `node` of another graph, tags and all, with `map[arg]` for each operand. */
int build_copy(Builder *b, const Node *node, const int *map);

/* `attrs` may be NULL, and is copied. */
int build_node(Builder *b, Op op, Dtype dtype, Shape shape, int arg_count, const int *args, const Attrs *attrs);

int build_fill(Builder *b, Dtype dtype, Shape shape, Scalar value);
int build_number(Builder *b, Dtype dtype, double value); /* a scalar, as a number in `args` would be */
int build_integer(Builder *b, Dtype dtype, int64_t value);
/* The elements along `dims`, with `less` fewer, or 0. Each size is an exact constant, as it may be given at run time.
 */
int build_count(Builder *b, Dtype dtype, Shape shape, uint32_t dims, int64_t less);
int build_zeros(Builder *b, Dtype dtype, Shape shape);
int build_iota(Builder *b, Dtype dtype, Shape shape, int dim);
int build_axis_index(Builder *b, const Group *group);

int build_unary(Builder *b, Op op, int x);
int build_binary(Builder *b, Op op, int x, int y);
int build_with_number(Builder *b, Op op, int x, double y);
int build_with_integer(Builder *b, Op op, int x, int64_t y);
int build_where(Builder *b, int condition, int x, int y);
int build_where_else(Builder *b, int condition, int x, double otherwise);
int build_is_index(Builder *b, int x, int64_t size);             /* 0 <= x < size */
int build_clamp(Builder *b, int x, int64_t least, int64_t most); /* as an i64 */
int build_cast(Builder *b, int x, Dtype dtype);
int build_soft_cast(Builder *b, int x, Dtype dtype); /* soft if to a 16-bit float */

int build_reduction(Builder *b, Op op, int x, int mask /* or NO_NODE */, uint32_t dims, bool keepdim);
int build_second_result(Builder *b, int x);
int build_scan(Builder *b, Op op, int x, int dim);
int build_order(Builder *b, int x, int positions, const Attrs *attrs, int64_t size);

int build_identity(Builder *b, int x); /* always a new node: a reshape to the same shape */
int build_reshape(Builder *b, int x, Shape shape);
int build_along(Builder *b, int x, int dim, int rank); /* a vector, as dim `dim` of `rank`, ready to broadcast */
int build_transpose(Builder *b, int x, const int8_t *perm);
int build_move_dim(Builder *b, int x, int from, int to);
int build_expand(Builder *b, int x, Shape shape);
int build_slice(Builder *b, int x, int dim, int64_t start, int64_t size);
int build_pad(Builder *b, int x, int dim, int64_t before, int64_t after); /* with zeros */
int build_pad_with(Builder *b, int x, int dim, int64_t before, int64_t after, Scalar value);
int build_resize(Builder *b, int x, int dim, int64_t size);   /* cuts or pads the end */
int build_fill_out(Builder *b, int x, int dim, int64_t size); /* the same, with padding that may hold anything */
int build_dynamic_slice(Builder *b, int x, int start, int dim, int64_t size);
int build_take(Builder *b, int x, int indices, int dim);
int build_gather(Builder *b, int x, int indices, int dim); /* of one shape, but for `dim` */

int build_contract(Builder *b, int x, int y, const Contraction *labels, Dtype dtype);

Group group_over(const Mesh *mesh, AxisList axes);
/* A collective that keeps its operand's shape, or one in the slot form of lower_collectives. */
int build_collective(Builder *b, Op op, int x, const Attrs *attrs, const char *why);

#endif
