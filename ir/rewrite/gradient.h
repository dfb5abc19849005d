/* The parts of decompose that make the backward pass. */
#ifndef TCC_IR_GRADIENT_H
#define TCC_IR_GRADIENT_H

#include "ir/build.h"
#include "lib/map.h"

enum { BACKWARD_INSTANCE = 1 };

/* What a gradient rule is given. Its builder has the tags of the node's backward work. */
typedef struct {
    Builder *b;
    int index;
    Node node;
    int d, d_second; /* the gradients of its results; one of them may be NO_NODE */
    /* What a rule carries from one operand to the next. */
    int shared; /* a node, or NO_NODE */
    int passed; /* how many operands `offset` counts */
    int64_t offset;
    struct Differentiator *state;
} Derivation;

bool has_gradient_rule(const Node *node);
/* What a node adds to the gradient of one operand, in that operand's type, or NO_NODE for nothing. */
int operand_gradient(Derivation *step, int operand);
/* In f32, and before it is summed over what the operand is broadcast to. */
int elementwise_gradient(const Derivation *step, int operand);
int summed_to(Builder *b, int x, Shape shape); /* the transpose of broadcasting from `shape` */
int attention_gradient(Derivation *step, int operand);

/* A gradient that the graph spells out: the nodes that depend on `placeholder` are a pattern for the backward pass. */
typedef struct {
    int placeholder, count;
    int *operands, *gradients;
} GivenGradient;

typedef struct {
    int visit;     /* the last backward pass that reached the node */
    int gradient;  /* in that pass, or NO_NODE */
    int second;    /* the gradient of its second result */
    bool active;   /* it depends on a value whose gradient is wanted */
    bool wanted;   /* it is such a value */
    bool is_fixed; /* a stop_gradient */
    const GivenGradient *given;
} Adjoint;

typedef struct Differentiator {
    Builder *b;
    Diag *diag;
    Arena *scratch;
    Vec(Adjoint) adjoints; /* by node */
    int visit;
    int most_nodes;
    /* Flash attention's backward ops have no gradient. A pass that meets one fails silently, and asks for a new start
     * with attention written as contractions and a softmax. */
    bool needs_plain_attention;
    bool stores_scores; /* for the gradient of a bias */
} Differentiator;

/* For a rule that passes a gradient on beyond the node's operands. */
bool is_active(Differentiator *state, int node);
bool is_wanted(Differentiator *state, int node);
void add_gradient(Differentiator *state, int node, int addend);

/* x, through which no gradient passes. */
int stop_gradient(Differentiator *state, int x);
/* x, whose gradient goes only to the first of each pair, as the second says. */
int with_gradient(Differentiator *state, int x, int placeholder, const int *pairs, int count);
/* Appends one backward pass for the `grad` node that is the builder's origin, and replaces each of `xs` by its
 * gradient. dy may be NO_NODE. */
bool differentiate(Differentiator *state, int y, int dy, int *xs, int count);

/* An attend op, whose operands are in the builder's graph, as contractions and a softmax. NO_NODE after an error. */
int build_plain_attention(Builder *b, Diag *diag, const Node *node, const int *args, int *second_result);
/* The gradients of the changed scores, f32 [B, H, S, T], from the operands of a backward op. */
int build_score_gradients(Builder *b, const Attrs *attrs, const int *args, int count);

/* Makes backward nodes read copies of the values that are marked `recompute`. */
Graph *copy_recomputed(Arena *arena, const Graph *graph);

#endif
