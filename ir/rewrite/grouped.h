/* Grouped and block-scaled products, in the forms that the later passes take. */
#ifndef TCC_IR_REWRITE_GROUPED_H
#define TCC_IR_REWRITE_GROUPED_H

#include "ir/rewrite/gradient.h"

/* `args` are the node's operands in the builder's graph. */
int build_grouped(Builder *b, const Node *node, const int *args);
int build_block_product(Builder *b, const Node *node, const int *args);
int grouped_gradient(Derivation *step, int operand);

#endif
