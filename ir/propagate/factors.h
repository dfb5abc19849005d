/* What an op lets a mesh axis do. Each op is described as an einsum would be: by factors, and by the factor that each
 * dim of its operands and its result belongs to. A dim that has none must be whole. On each axis a node has a label:
 * it cuts one factor, passes a pending sum, or does the same work on every rank. The roles of its operands and its
 * result follow from that, with no further knowledge of the op. */
#ifndef TCC_IR_FACTORS_H
#define TCC_IR_FACTORS_H

#include "ir/propagate/sharding.h"

typedef enum {
    FACTOR_PARALLEL, /* the result has it */
    FACTOR_SUMMED,   /* cut, it leaves a pending sum */
    FACTOR_COMBINED, /* cut, the node combines a few numbers across ranks itself */
    FACTOR_SHIFTED,  /* of a slice, pad or concat: see label_shifts */
} FactorKind;

typedef struct {
    int64_t size;
    int64_t grain; /* what one step of its outermost dims is worth */
    FactorKind kind;
    int64_t period; /* of a pad or concat: it divides the size and the place of every piece */
} Factor;

enum { NO_FACTOR = -1, RESULT = -1, EVERY_OPERAND = -1 };
enum { FACTOR_OF_HEADS = 1, FACTOR_OF_QUERIES, FACTOR_OF_KEYS }; /* of attention */

/* A factor that a reshape splits has several dims in one operand. */
typedef struct {
    int64_t inner; /* what one step of this dim is worth in the factor */
    int factor;
    bool outermost;
} DimUse;

typedef struct {
    Factor *factors;
    DimUse **dims; /* by operand, or RESULT */
    int factor_count;
} Rule;

typedef enum { ROLE_WHOLE, ROLE_CUT, ROLE_PARTIAL, ROLE_UNKNOWN } RoleKind;

/* What one axis does to a value. As a node's label, `dim` is the factor that is cut, or the operand whose pending sum
 * passes, which may be EVERY_OPERAND. */
typedef struct {
    int64_t stride, unit;
    int source; /* 1 + the node whose annotation it comes from, or 0 */
    int16_t dim;
    uint8_t kind;
    bool strict; /* a pending sum that must be one already, and not be made of a whole value */
} Role;
typedef Role Label;

typedef struct Shardings {
    const Graph *graph;
    Rule *rules;             /* by node */
    Label *labels[MAX_AXES]; /* by node; NULL for an axis that does nothing */
    AxisSet settled;         /* the axes whose labels are final, and which other labels must agree with */
    bool over_time;          /* the one axis is that of microbatches, which cannot exchange rows */
} Shardings;

Shardings *shardings_begin(Arena *arena, const Graph *graph, bool over_time);
Rule rule_of(Arena *arena, const Graph *graph, const Node *node, bool over_time);

static inline bool role_equal(const Role *a, const Role *b) {
    return a->kind == b->kind &&
           (a->kind != ROLE_CUT || (a->dim == b->dim && a->stride == b->stride && a->unit == b->unit));
}
/* " (from 'x')", or nothing. */
const char *source_text(Arena *arena, const Shardings *shardings, int source);
Role role_in(const Sharding *sharding, int axis, int source);

/* A second result is sharded as the first is, and has no label of its own. */
static inline int producer_of(const Graph *graph, int value) {
    const Node *node = graph_node(graph, value);
    return node->op == OP_RESULT ? node->args[0] : value;
}
static inline bool is_heavy(const Node *node) {
    return op_table[node->op].class == CLASS_CONTRACTION || op_table[node->op].class == CLASS_GROUPED ||
           op_table[node->op].class == CLASS_ATTENTION;
}
/* An iota or a constant of one value, which a rank makes in whatever sharding is wanted. */
static inline bool is_generated(const Node *node) {
    return node->op == OP_IOTA || (node->op == OP_CONSTANT && !node->attrs->values);
}

/* A slice, pad or concat works within each block where the rows that it keeps stay on their ranks. Under any other cut
 * of its dim it shifts: each operand has its own even blocks, and it exchanges the rows that change hands. */
bool label_shifts(const Shardings *shardings, int node, int axis, const Label *label);
/* The role that a label gives to an operand or the RESULT. */
Role role_under(const Shardings *shardings, int node, int axis, const Label *label, int operand);
/* The label that gives it this role, if there is one that agrees with the node's labels on the other axes. */
bool label_for(const Shardings *shardings, int node, int axis, int operand, const Role *role, Label *label);
/* A label that cuts this factor into blocks as even as it allows. */
bool even_label(const Shardings *shardings, int node, int axis, int factor, Label *label);

Sharding sharding_under(const Shardings *shardings, int node, int operand);

/* A reshape that both merges and splits a run of dims becomes two, so that a reshard can stand between them. */
Graph *split_reshapes(Arena *arena, const Graph *graph);
/* The graph with work on a flattened dim done on its parts, where these axes may cut one unevenly; NULL if none is. */
Graph *unflatten_uneven_dims(Arena *arena, const Graph *graph, AxisList axes);
/* The graph with key and value heads repeated where these labels leave ranks idle in attention; NULL if none do. */
Graph *repeat_key_heads(Arena *arena, const Shardings *shardings);
/* The graph with additions regrouped where these labels reduce several addends of one sum; NULL if none do. */
Graph *regroup_sums(Arena *arena, const Shardings *shardings);

#endif
