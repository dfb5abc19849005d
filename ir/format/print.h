/* A graph as YAML. */
#ifndef TCC_IR_PRINT_H
#define TCC_IR_PRINT_H

#include "ir/graph.h"

/* The reader reads it back, unless it holds a partitioned pipeline, or internal ops outside manual mode. */
void print_graph(Text *out, const Graph *graph);

#endif
