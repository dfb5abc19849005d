/* What a nest computes for one point of its loops: scalar expressions, with every view turned into index arithmetic. */
#ifndef TCC_CODEGEN_BODY_H
#define TCC_CODEGEN_BODY_H

#include "codegen/fuse/nest.h"

enum { NO_EXPR = -1, EXPR_ARGS = 4 };

typedef enum {
    EXPR_CONSTANT,
    EXPR_INDEX,   /* `index` as a number */
    EXPR_INSIDE,  /* index >= 0, or the opposite if `constant` is set */
    EXPR_LOAD,    /* (guard): `node` at `index`, or 0 if the guard is false; summed over `constant` peers, if set */
    EXPR_OP,      /* an elementwise op; with `constant` set, an exp that may be quick */
    EXPR_CONVERT, /* (x) to the type in which `dtype` is computed */
    EXPR_ROUND,   /* (x) to `dtype` */
    EXPR_BOUND,   /* (x) clamped to [0, constant], for use in an index */
    EXPR_FOLD,    /* (accumulator or none, x, mask or none, position or none): one step of `node`, unrolled */
    EXPR_TOTAL,   /* the finished accumulator of reduction number `constant` */
    EXPR_SEGMENT, /* (x, mask or none, position or none): the finished accumulator of `node` over this segment */
    EXPR_RESULT,  /* (accumulator): its result number `constant` */
} ExprKind;

typedef struct {
    ExprKind kind;
    Dtype dtype;
    Op op;
    int node;
    int args[EXPR_ARGS];
    const Index *index;
    Scalar constant;

    /* What follows is no part of its identity. */
    int origin;         /* the node that it was first made for */
    int statement;      /* likewise */
    uint32_t variables; /* of index.h */
    int pass;           /* how many passes over a row must be over before it is known */
    bool overwritten;   /* a load of a buffer that the kernel also writes */
    bool transposed;    /* a load through a tile of shared memory */
} Expr;

typedef struct {
    int node, statement;
    int value, guard;
    const Index *offset;
    Span span;
    bool transposed;
} Store;

typedef struct {
    int node;
    int value, mask, position;
    Span domain, span;
    int total;       /* its EXPR_TOTAL */
    bool two_passes; /* one for the mean or the maximum, and the next for what depends on that */
    /* A maximum or minimum, or such a first pass, takes `value` rounded to `pair_dtype`, two elements at a time. */
    bool in_pairs, of_magnitudes;
    Dtype pair_dtype;
} Reduction;

typedef struct Body {
    IndexPool pool;
    Vec(Expr) exprs; /* each follows those that it uses */
    Vec(Store) stores;
    Vec(Reduction) reductions;
    int owner; /* an update in order: the target's index, if a whole row has one; else NO_EXPR */

    IntVec statement_values; /* of those that span both rows and columns */

    bool *held;          /* for each expression: it waits on chip from one pass over a row to the next */
    int passes;          /* over each row */
    uint32_t *needed_in; /* for each expression, a bit for each pass */
    bool *varies;        /* for each expression: it differs between the columns that a thread takes at once */
} Body;

/* With a tiling, indices are in its rows and columns and only statements that have buffers are stored. */
Body *build_body(Arena *arena, Plan *plan, const Nest *nest, const Tiling *tiling);
/* The shape over which a statement loops. */
const Shape *statement_domain(const Plan *plan, int node);

/* Fills in the body's last four fields, for threads that take `width` columns at once and may or may not hold rows. */
void study_body(Arena *arena, const Plan *plan, Body *body, const Tiling *tiling, int width, bool holds);
Dtype held_dtype(const Expr *expr);
bool is_vector_access(const Body *body, const Index *offset, int guard, int width);
/* After the study: takes extremes of 16-bit values in pairs. */
void pair_extremes(const Plan *plan, Body *body, int width);
int reduction_pass(const Body *body, const Reduction *reduction); /* its first */
bool adds_in_pass(const Body *body, const Reduction *reduction, int pass);
int store_pass(const Plan *plan, const Body *body, const Store *store);
int stored_value(const Plan *plan, const Body *body, const Store *store); /* without a rounding that the store does */

/* Those that some store or reduction needs. Others may have been made for a side of a concat that is never taken. */
bool *live_exprs(Arena *arena, const Body *body);
/* For a step that computes operands inline: it reads what the body loads. */
void add_body_reads(Plan *plan, Step *step, const Body *body);
/* Each marks the expressions that something uses directly. */
void mark_index(const Index *index, bool *needed);
void mark_store(const Plan *plan, const Body *body, const Store *store, bool *needed);
void mark_addend(const Reduction *reduction, bool *needed);
void mark_pass(const Plan *plan, const Body *body, int pass, bool *needed);
/* Marks all that the marked ones need in turn, stopping at reductions and at what is `known`, which may be NULL. */
void mark_needed(const Body *body, bool *needed, const bool *known);

#endif
