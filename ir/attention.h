/* What passes ask of an attend op. */
#ifndef TCC_IR_ATTENTION_H
#define TCC_IR_ATTENTION_H

#include "ir/graph.h"

typedef enum { SCORE_BATCH, SCORE_HEAD, SCORE_QUERY, SCORE_KEY, SCORE_DIMS, NO_SCORE_DIM = -1 } ScoreDim;

enum { MAX_ATTENTION_OPERANDS = 12, MAX_ATTENTION_BINS = 1024 };

static inline bool sums_in_bins(Op op) { return op == OP_ATTEND_DBIAS || op == OP_ATTEND_DBIAS_KEYS; }
/* Its result has a row for each key, and is a sum over the queries. */
static inline bool is_by_key(Op op) { return op == OP_ATTEND_DKV || op == OP_ATTEND_DBIAS_KEYS; }

enum { LARGEST_HEAD = 256 }; /* of the rows that a kernel adds up in registers */

/* How many of v's columns each kernel takes, going forward. */
static inline int64_t values_at_once(int64_t size) {
    return size <= LARGEST_HEAD ? size : round_up(ceil_div(size, ceil_div(size, LARGEST_HEAD)), 64);
}

/* Where each operand is among the node's, or 0 if it has none. The tensors are the first. */
typedef struct {
    int tensors;
    int query_positions, key_positions, mask, bias;
    int sinks;         /* forward */
    int weights, bins; /* of attend_dbias */
    int count;         /* that the node should have */
} AttendOperands;

AttendOperands attend_operands(const Node *node);
/* The operands from `tensors` on are worked out inside the kernel. This is the dim of the scores that dim `dim` of one
 * stands for. */
ScoreDim score_dim_of(const Graph *graph, const Node *node, int operand, int dim);

/* A value that the scores depend on, with the dim of theirs that each of its dims follows. One of size 1 follows none.
 */
typedef struct {
    int node;
    int8_t dims[MAX_DIMS];
} ScoreTerm;

ScoreTerm score_term(const Graph *graph, const Node *attend, int operand);
/* An operand of an elementwise op, or of a view that only moves or repeats dims. False for any other op. */
bool term_operand(const Graph *graph, const ScoreTerm *term, int operand, ScoreTerm *result);

/* Query i sees no key before i - behind, nor after i + ahead. */
typedef struct {
    int64_t behind, ahead;
} Window;

/* Whether queries and keys are one sequence, and the positions and the mask prove such a window. */
bool find_window(const Graph *graph, const Node *node, Window *window);

#endif
