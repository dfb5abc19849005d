#ifndef TCC_IR_RANDOM_H
#define TCC_IR_RANDOM_H

#include "ir/build.h"

/* A `random` node as core ops, with its operands in the builder's graph. */
int build_random(Builder *b, const Node *node, int seed, int stream);

#endif
