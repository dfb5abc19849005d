/* Scans and sorts, as launches of tcc_lines.cuh. A line is the elements along the op's dim. */
#ifndef TCC_CODEGEN_LINES_H
#define TCC_CODEGEN_LINES_H

#include "codegen/plan.h"
#include "ir/build.h"

/* Each writes a node of the rank's program as nodes that one launch can do, and returns the last. In an `order` node
 * that it makes, a `step` says that the operands are already sorted in runs of that length. */
int scan_in_stages(Builder *b, const Target *target, const Node *node, int x);
int order_in_stages(Builder *b, const Target *target, const Node *node, const int *args);

static inline int64_t power_of_two_from(int64_t least) {
    int64_t power = 1;
    while (power < least) power *= 2;
    return power;
}

/* The most threads of a block that trade entries of three words through shared memory. */
static inline int most_trading_threads(const Target *target) {
    int threads = 1024;
    while (16 + 12 * threads > target->shared_bytes_per_block && threads > 32) threads /= 2;
    return threads;
}

#endif
