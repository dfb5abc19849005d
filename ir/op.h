/* The op table: everything about an op is in its row. */
#ifndef TCC_IR_OP_H
#define TCC_IR_OP_H

#include "ir/type.h"

/* clang-format off */
typedef enum {
    /* Sources. A number in `args` is read as a constant of no dims. */
    OP_INPUT, OP_CONSTANT, OP_IOTA, OP_AXIS_INDEX,

    /* Elementwise. Operands broadcast as in NumPy, in core graphs too. */
    OP_NEG, OP_ABS, OP_SIGN, OP_RELU, OP_EXP, OP_LOG, OP_SQRT, OP_RSQRT, OP_SIN, OP_COS, OP_TANH, OP_ERF, OP_SIGMOID,
    OP_SILU, OP_FLOOR, OP_CEIL, OP_ROUND, OP_ADD, OP_SUB, OP_MUL, OP_DIV, OP_MOD, OP_POW, OP_MAXIMUM, OP_MINIMUM,
    OP_EQ, OP_NE, OP_LT, OP_LE, OP_GT, OP_GE, OP_AND, OP_OR, OP_NOT, OP_WHERE, OP_CAST,
    OP_EXPM1, OP_LOG1P, OP_ERFC, OP_ASIN, OP_ACOS, OP_ASINH, OP_ACOSH, OP_ATAN2,
    OP_BITWISE_AND, OP_BITWISE_OR, OP_BITWISE_XOR, OP_BITWISE_NOT, OP_SHIFT_LEFT, OP_SHIFT_RIGHT,
    OP_GELU_ERF, OP_GELU_TANH, /* internal: gelu's two forms */
    OP_ORDER_KEY,   /* internal: f32 to an i32 that sorts as it does, NaN greatest, since NCCL's max drops NaN */
    OP_FROM_KEY,    /* internal: the way back */
    OP_PHILOX,      /* internal: (seed, stream, counter) to that word of the stream's random bits, as an i64 */

    /* Reductions: (x) or, in core graphs, (x, mask), where the bool mask broadcasts to x and false skips an element.
     * With every element skipped the result is the identity: 0, the dtype's lowest or highest value, or as stated. */
    OP_SUM, OP_MAX, OP_MIN,
    OP_ARGMAX,      /* one dim. Result 0: the i64 index (0 if none); 1: the greatest value, in x's dtype */
    OP_WELFORD,     /* internal, f32. Result 0: the mean; 1: the sum of squared deviations from it (0 and 0 if none) */
    OP_MAX_SUM_EXP, /* internal, f32. Result 0: m = max(x); 1: sum(exp(x - m)), which is 0 where m is -inf */

    /* Along one dim, of which a rank holds all, or for a sort that keeps only a few elements, any part. */
    OP_CUMSUM, OP_CUMPROD, OP_CUMMAX, OP_CUMMIN,
    /* internal: (x, i32 positions of the same shape), by x and then by position. A negative position marks padding,
     * which comes last. Result 0: the first values; 1: their positions. */
    OP_ORDER,

    /* Views and indexing. */
    OP_RESHAPE, OP_TRANSPOSE, OP_EXPAND, OP_SLICE, OP_CONCAT, OP_PAD, OP_DYNAMIC_SLICE, OP_DYNAMIC_UPDATE, OP_TAKE,
    OP_INDEX_ADD, OP_GATHER, OP_SCATTER, OP_SCATTER_ADD,

    /* internal: (a, b), or (fp8 a, fp8 b, f32 sa, f32 sb), where each scale broadcasts to the result: sa does not vary
     * along b's free labels, nor sb along a's. */
    OP_CONTRACT,

    /* internal. Each list of operands goes on with i32 q_positions [S] and k_positions [T] if `causal` (a query sees
     * the keys whose position is not past its own), then the mask if `masked`, and the bias if `biased`. */
    /* (q, k, v), and last perhaps sinks. Result 1 is lse, f32 [B,H,S,2]: a query's greatest score, or +inf if it is blind,
     * and what its log-sum-exp has beyond that. Added up, a huge score would absorb the second. */
    OP_ATTEND,
    OP_ATTEND_DQ,  /* (q, k, v, dout, lse, delta), where delta is the f32 sum(dout * out) [B,H,S] */
    OP_ATTEND_DKV, /* the same operands. Result 0: dk; 1: dv */
    /* The same, and last f32 weights and integer bins, which broadcast to the scores. f32 [B,H,S,N]: for each query and bin,
     * the sum of the weighted gradients of its biased scores. */
    OP_ATTEND_DBIAS,
    OP_ATTEND_DBIAS_KEYS, /* the same for each key, over the queries of its group: f32 [B,G,T,N] */

    /* (x [..., K], w [G, K, N], groups [...]), and for fp8 the scales of x and w. After decompose the groups have all of
     * the result's leading dims, x lacks only the last of them, and the scales are [..., KB] and [G, KB, NB]. Its `group`
     * is then of the ranks that share out the G matrices. Partition leaves only soft ones, whose rows are tiles
     * [tiles, rows, K] with groups [tiles, 1]; a tile of group -1 may then give anything. */
    OP_GROUPED,
    /* internal: (x [..., K], y [..., N], groups) to [G, K, N], the sum over each group's rows of their outer products.
     * A soft one also has the route's starts, and zeros in the padding of both. */
    OP_GROUPED_OUTER,
    OP_BLOCK_PRODUCT, /* internal, until partition: fp8 [B, M, K] and [B, K, N], and scales as above */
    /* internal: grouped.h. (groups) to a route; (rows, route) to slots, where n rows stand for n runs of the route's; and back. */
    OP_ROUTE, OP_DISPATCH, OP_RETURN,

    /* Result `index` of a kernel of the user's. Each is a node of its own, until legalize joins those of one call. */
    OP_CALL,
    OP_CALL_RESULT, /* (a call): read as an OP_CALL */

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
    OP_PROD, OP_ARGMIN, OP_SORT, OP_ARGSORT, OP_RANDOM,
    OP_EQUIVALENT, OP_RESULT_GRADIENT, OP_WITH_GRADIENT,

    OP_COUNT
} Op;
/* clang-format on */

typedef enum {
    CLASS_SOURCE,
    CLASS_ELEMENTWISE,
    CLASS_REDUCTION,
    CLASS_SCAN,
    CLASS_ORDER,
    CLASS_VIEW,  /* reshape, transpose, expand, slice: one operand at a fixed function of the index */
    CLASS_INDEX, /* concat, pad, dynamic_slice, dynamic_update, take, index_add, gather, scatter */
    CLASS_CONTRACTION,
    CLASS_ATTENTION,
    CLASS_GROUPED,
    CLASS_ROUTING,
    CLASS_CALL,
    CLASS_RESULT,
    CLASS_COLLECTIVE,
    CLASS_PIPELINE,
    CLASS_COMPOSITE,
} OpClass;

/* The keys that a node may have in a file beside its name, op and args. */
/* clang-format off */
typedef enum {
    ATTR_DTYPE, ATTR_VALUE, ATTR_SHAPE, ATTR_DIM, ATTR_DIMS, ATTR_KEEPDIM, ATTR_CORRECTION, ATTR_PERM, ATTR_START,
    ATTR_STOP, ATTR_STEP, ATTR_BEFORE, ATTR_AFTER, ATTR_SIZE, ATTR_MIN, ATTR_MAX, ATTR_APPROXIMATE, ATTR_SPEC, ATTR_EPS,
    ATTR_CAUSAL, ATTR_SCALE, ATTR_SOFTCAP, ATTR_AXES, ATTR_GROUPS, ATTR_REDUCE, ATTR_ROOT, ATTR_SPLIT_DIM, ATTR_CONCAT_DIM,
    ATTR_PAIRS, ATTR_DESCENDING, ATTR_DISTRIBUTION, ATTR_KERNEL, ATTR_INDEX,
    /* Only after "internal.", which may stand before any op's name. */
    ATTR_SOFT, ATTR_LITERAL, ATTR_MASKED, ATTR_BIASED, ATTR_EXTENT, ATTR_TRANSFERS, ATTR_SIZES,
    ATTR_COUNT, FIRST_INTERNAL_ATTR = ATTR_SOFT
} Attribute;
/* clang-format on */
typedef uint64_t AttributeSet;
#define ATTR(name) ((AttributeSet)1 << ATTR_##name)

typedef enum {
    FLOATS = 1 << DT_F32 | 1 << DT_BF16 | 1 << DT_F16,
    FP8 = 1 << DT_F8E4M3 | 1 << DT_F8E5M2,
    INDICES = 1 << DT_I32 | 1 << DT_I64,
    INTEGERS = INDICES | 1 << DT_I8 | 1 << DT_U8,
    BOOLS = 1 << DT_BOOL,
    NUMBERS = FLOATS | INTEGERS,
    ORDERED = NUMBERS | BOOLS,
    ANY_DTYPE = ORDERED | FP8,
} DtypeSet;

/* In which of its value operands an op is linear, so that a pending sum may pass through it. Whether it passes a
 * factor depends on the other one: see ir/propagate/labels.c. */
typedef enum { LINEAR_IN_NONE, LINEAR_JOINTLY, LINEAR_AS_A_FACTOR } Linearity;

struct Graph;
struct Node;
/* Completes the node's type from its operands. Returns NULL, or what is wrong. */
typedef const char *TypeRule(const struct Graph *graph, struct Node *node);

typedef struct {
    const char *name; /* as a file spells it; internal ops begin with "internal." */
    OpClass class;
    /* A letter an operand, a capital if it is optional. v: a value, all of one dtype that is in `dtypes`; i: indices;
     * b: bool; m: bool or floats; f: f32; q: fp8; x: anything. A last * repeats the letter before it. */
    const char *operands;
    DtypeSet dtypes;
    TypeRule *type;
    AttributeSet needs, takes; /* required and optional */
    int default_dim;
    double default_eps;
    int extra_results;
    /* Elementwise: the C for one element, with $0, $1, $2 for operands, which are plain variables or literals of type
     * float, int32_t, int64_t or bool. `c_integer` replaces `c` where the operands are integers, if it is set. A cast
     * has neither: it is tcc_convert<To>(x) between those four types, and then tcc_round<T> for a narrow float. */
    const char *c, *c_integer;
    int cost; /* elementwise: rough instructions for one element */
    Op folds; /* a scan's elementwise op */
    Linearity linear;
    /* Elementwise: each operand's gradient in prefix notation, or NULL if it is zero. a, b and c are the operands, y is
     * the result and d its gradient; "=" names what follows it t. */
    const char *gradient[3];
} OpInfo;

extern const OpInfo op_table[OP_COUNT];
extern const char *const attribute_names[ATTR_COUNT];

typedef enum { RANDOM_UNIFORM, RANDOM_NORMAL, RANDOM_EXPONENTIAL, RANDOM_BITS } Distribution;
extern const char *const distribution_names[]; /* ends with NULL */

/* Operand i's letter, in lower case, or 0 past the last that the op takes. */
char operand_role(Op op, int i);

/* Sets the dtype and shape of a node whose operands are in `graph`. Returns NULL, or what is wrong with the node.
 * What the operands do not settle, the caller sets first:
 *   the dtype  of input, constant, iota, cast, contract, matmul, linear, einsum and scaled_matmul;
 *   the shape  of input, constant, iota, random, reshape and expand;
 *   shape.dims[dim]  of slice, pad, dynamic_slice, the sorts and exchange (whose dim is 0). */
const char *infer_type(const struct Graph *graph, struct Node *node);

/* Widens `shape` as NumPy would to take `other` too. False if they do not fit. */
bool broadcast_with(Shape *shape, const Shape *other);

#endif
