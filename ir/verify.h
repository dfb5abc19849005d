/* What holds of every graph, checked between passes. */
#ifndef TCC_IR_VERIFY_H
#define TCC_IR_VERIFY_H

#include "ir/graph.h"

/* Operands come first, types follow from them, collectives are in manual mode only, and ports fit their nodes.
 * Reports the first fault as an internal error of `pass`. */
bool graph_verify(const Graph *graph, const char *pass, Diag *diag);

#endif
