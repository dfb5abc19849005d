/* Part of a dim's index, followed from one operand of a node to the others by the node's factors. */
#ifndef TCC_IR_DIGITS_H
#define TCC_IR_DIGITS_H

#include "ir/build.h"
#include "ir/propagate/factors.h"

enum { NO_DIM = -1 };

/* i / inner % size, for the index i along `dim`. */
typedef struct {
    int dim;
    int64_t inner, size;
} Digits;

/* The factor that these digits of an operand or the RESULT belong to, if the node treats every value of them alike;
 * else NO_FACTOR. */
int factor_of_digits(const Node *node, const Rule *rule, int operand, const Digits *digits);
/* Where the same digits are in `to`: in NO_DIM if it lacks them. False if they straddle its dims. */
bool follow_digits(const Graph *graph, const Node *node, const Rule *rule, int from, const Digits *digits, int to,
                   Digits *found);

/* How a window's indices depend on its batch. */
typedef enum {
    LISTS_BY_ROWS,    /* they are [batch, count], as of a gather */
    LISTS_BY_COLUMNS, /* they are [count, batch] */
    JOINT_LIST,       /* each is batch * size + digits, as of a take from both flattened; the batch shrinks to 1 */
} Batching;

/* The values that a slice keeps of some digits. */
typedef struct {
    Digits digits;
    int64_t start, step, count;
    int dynamic_start; /* or NO_NODE */
    bool is_chunk;     /* of an operand that is all used, and so is best stored once: the slice is `soft` */
    bool is_listed;    /* `dynamic_start` holds all the indices, as of a take */
    Digits batch;      /* more digits that the indices depend on, if it has a size */
    Batching batching;
} Window;

Shape shape_within(Shape shape, const Window *window);
int build_window(Builder *b, int x, const Window *window); /* x itself if it lacks the digits */

#endif
