/* What the three files that build a body share. Expressions are numbers within it. */
#ifndef TCC_CODEGEN_BODY_BUILDER_H
#define TCC_CODEGEN_BODY_BUILDER_H

#include "codegen/fuse/body.h"

typedef struct {
    const Index *dims[MAX_DIMS];
} Point;

typedef struct {
    int node, expr;
} Defined;

typedef struct BodyBuilder {
    Arena *arena;
    const Plan *plan;
    const Nest *nest;
    const Tiling *tiling;
    Body *body;
    IndexPool *pool;
    Map expr_ids, evaluated;
    Vec(Defined) defined;
    int statement, origin;
    /* If set, it is asked first for every value, and may answer NO_EXPR. */
    int (*intercept)(struct BodyBuilder *b, int node, const Point *at, int guard);
    void *context;
} BodyBuilder;

/* The body lives in `arena`. Attention's have no nest and no tiling. */
BodyBuilder new_body_builder(Arena *arena, Arena *scratch, const Plan *plan, const Nest *nest, const Tiling *tiling);

int add_total(BodyBuilder *b, Reduction reduction); /* returns its finished accumulator */
void add_update(BodyBuilder *b, int node, const Point *at);

/* body_expr.c */
Expr blank_expr(ExprKind kind, Dtype dtype, int first, int second, int third);
const Index *in_tiling(BodyBuilder *b, const Index *index);
int make_expr(BodyBuilder *b, Expr expr);
int make_with_constant(BodyBuilder *b, ExprKind kind, Dtype dtype, int arg, Scalar constant);
int make_constant(BodyBuilder *b, Dtype dtype, Scalar value);
int make_with_index(BodyBuilder *b, ExprKind kind, Dtype dtype, const Index *index);
int make_op(BodyBuilder *b, Op op, Dtype dtype, int first, int second, int third);
int make_rounded(BodyBuilder *b, Dtype dtype, int x);
int make_converted(BodyBuilder *b, Dtype dtype, int x);
/* NO_EXPR is a guard that always holds. */
int make_and(BodyBuilder *b, int first, int second);
int make_within(BodyBuilder *b, const Index *index, int64_t size);
int make_choice(BodyBuilder *b, Dtype dtype, int condition, int then, int otherwise);
const Index *make_bounded(BodyBuilder *b, int x, int64_t size);
int make_is_index(BodyBuilder *b, int x, int64_t size);
const Index *flatten_point(BodyBuilder *b, const Index *const *at, const int64_t *sizes, int count);
/* The outermost index takes no remainder, so that one which is out of range stays so. */
void unflatten_point(BodyBuilder *b, const Index *flat, const int64_t *sizes, int count, const Index **at);
const Index *offset_in(BodyBuilder *b, const Layout *layout, const Shape *shape, const Point *at);
const Index *offset_of(BodyBuilder *b, int node, const Point *at);
bool goes_through_tile(const BodyBuilder *b, WalkKind kind, int node, const Index *offset);
int make_load(BodyBuilder *b, int node, const Point *at, int guard);

/* body_value.c */
int operand_at(BodyBuilder *b, int node, const Shape *shape, const Point *at, int guard);
const Index *window_start(BodyBuilder *b, int start, int64_t whole, int64_t part);
const Index *microbatch_index(BodyBuilder *b);
/* For take and index_add, gather and scatter: the point of x that a point of the picked elements stands for. Returns
 * whether the index is in range. */
int picked_point(BodyBuilder *b, const Node *node, const Point *at, int guard, Point *in_x, int *picked);
/* The operands of a reduction at one point of its domain. */
Reduction addend_at(BodyBuilder *b, int index, const Point *at, int guard);
int result_of(BodyBuilder *b, int node, int accumulator);
/* A value that is also stored or compared is the same wherever it is used. */
int settled_value(BodyBuilder *b, int node, int value);
int compute_at(BodyBuilder *b, int index, const Point *at, int guard);
int value_at(BodyBuilder *b, int node, const Point *at, int guard);

#endif
