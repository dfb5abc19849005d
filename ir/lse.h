/* Makes and uses attend's second result, each query's log-sum-exp. */
#ifndef TCC_IR_LSE_H
#define TCC_IR_LSE_H

#include "ir/build.h"

/* The two parts of an lse lie along its last dim, which each keeps. */
typedef struct {
    int top, log_total;
} Lse;

Lse split_lse(Builder *b, int lse);
/* From the greatest score, and the sum of exponentials relative to it, which is 0 if the query is blind. */
int build_lse(Builder *b, int top, int total);
/* exp(x - lse) */
int build_share(Builder *b, int x, Lse lse);

#endif
