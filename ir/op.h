/* The op table: everything about an op is in its row. */
#ifndef TCC_IR_OP_H
#define TCC_IR_OP_H

#include <stdbool.h>

/* clang-format off */
typedef enum {
    /* Sources. A number in `args` is read as a constant of no dims. */
    OP_INPUT, OP_CONSTANT, OP_IOTA, OP_AXIS_INDEX,

    /* Elementwise. Operands broadcast as in NumPy, in core graphs too. */
    OP_NEG, OP_ABS, OP_SIGN, OP_RELU, OP_EXP, OP_LOG, OP_SQRT, OP_RSQRT, OP_SIN, OP_COS, OP_TANH, OP_ERF, OP_SIGMOID,
    OP_SILU, OP_FLOOR, OP_CEIL, OP_ROUND, OP_ADD, OP_SUB, OP_MUL, OP_DIV, OP_MOD, OP_POW, OP_MAXIMUM, OP_MINIMUM,
    OP_EQ, OP_NE, OP_LT, OP_LE, OP_GT, OP_GE, OP_AND, OP_OR, OP_NOT, OP_WHERE, OP_CAST,
    OP_GELU_ERF, OP_GELU_TANH, /* internal: gelu's two forms */
    OP_ORDER_KEY,   /* internal: f32 to an i32 that sorts as it does, NaN greatest, since NCCL's max drops NaN */
    OP_FROM_KEY,    /* internal: the way back */

    /* Reductions: (x) or, in core graphs, (x, mask), where the bool mask broadcasts to x and false skips an element.
     * With every element skipped the result is the identity: 0, the dtype's lowest or highest value, or as stated. */
    OP_SUM, OP_MAX, OP_MIN,
    OP_ARGMAX,      /* one dim. Result 0: the i64 index (0 if none); 1: the greatest value, in x's dtype */
    OP_WELFORD,     /* internal, f32. Result 0: the mean; 1: the sum of squared deviations from it (0 and 0 if none) */
    OP_MAX_SUM_EXP, /* internal, f32. Result 0: m = max(x); 1: sum(exp(x - m)), which is 0 where m is -inf */

    /* Views and indexing. */
    OP_RESHAPE, OP_TRANSPOSE, OP_EXPAND, OP_SLICE, OP_CONCAT, OP_PAD, OP_DYNAMIC_SLICE, OP_DYNAMIC_UPDATE, OP_TAKE,
    OP_INDEX_ADD, OP_GATHER, OP_SCATTER,

    /* internal: (a, b), or (fp8 a, fp8 b, f32 sa, f32 sb), where each scale broadcasts to the result: sa is one value
     * or varies only along a's free labels, and sb likewise with b's. */
    OP_CONTRACT,

    /* internal. Each list of operands goes on with i32 q_positions [S] and k_positions [T] if `causal` (a query sees
     * the keys whose position is not past its own), and then with the mask if `masked`. */
    OP_ATTEND,     /* (q, k, v). Result 0: the output; 1: lse, each query's f32 log-sum-exp [B,H,S], +inf if blind */
    OP_ATTEND_DQ,  /* (q, k, v, dout, lse, delta), where delta is the f32 sum(dout * out) [B,H,S] */
    OP_ATTEND_DKV, /* the same operands. Result 0: dk; 1: dv */

    OP_RESULT, /* internal: result `index` >= 1 of its operand. A node with several results is itself result 0 */

    /* Collectives. */
    OP_ALL_REDUCE, OP_REDUCE, OP_BROADCAST, OP_ALL_GATHER, OP_REDUCE_SCATTER, OP_ALL_TO_ALL, OP_PERMUTE,
    OP_EXCHANGE, /* internal: moves rows along dim 0 by `transfers`. Rows that nothing fills are padding */

    /* internal, in pipelined programs. Every operand is on its user's stage, except that of OP_SEND. */
    OP_MICROBATCH_INDEX, /* i32 scalar */
    OP_MICROBATCH,       /* (x): this microbatch's equal part of x along `dim` */
    OP_ACCUMULATE,       /* (x): `reduce` over all microbatches; in x's section, and read only in SECTION_AFTER */
    OP_COLLECT,          /* (x): all microbatches concatenated along `dim`; likewise */
    OP_SEND,             /* (x): x, moved from its stage to this node's */

    /* Composite: decompose and differentiate remove them. */
    OP_GELU, OP_CLAMP, OP_MEAN, OP_VAR, OP_MATMUL, OP_LINEAR, OP_EINSUM, OP_SCALED_MATMUL, OP_SOFTMAX, OP_LOG_SOFTMAX,
    OP_RMS_NORM, OP_LAYER_NORM, OP_CROSS_ENTROPY, OP_ATTENTION, OP_GRAD, OP_STOP_GRADIENT,

    OP_COUNT
} Op;
/* clang-format on */

typedef enum {
    CLASS_SOURCE,
    CLASS_ELEMENTWISE,
    CLASS_REDUCTION,
    CLASS_VIEW,  /* reshape, transpose, expand, slice: one operand at a fixed function of the index */
    CLASS_INDEX, /* concat, pad, dynamic_slice, dynamic_update, take, index_add, gather, scatter */
    CLASS_CONTRACTION,
    CLASS_ATTENTION,
    CLASS_RESULT,
    CLASS_COLLECTIVE,
    CLASS_PIPELINE,
    CLASS_COMPOSITE,
} OpClass;

typedef struct {
    const char *name; /* as a file spells it; internal ops begin with "internal." */
    OpClass class;
    /* Elementwise: the C for one element, with $0, $1, $2 for operands, which are plain variables or literals of type
     * float, int32_t, int64_t or bool. `c_integer` replaces `c` where the operands are integers, if it is set. A cast
     * has neither: it is tcc_convert<To>(x) between those four types, and then tcc_round<T> for a narrow float. */
    const char *c, *c_integer;
    int cost; /* elementwise: rough instructions for one element */
} OpInfo;

extern const OpInfo op_table[OP_COUNT];

#endif
