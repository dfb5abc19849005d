/* Which ranks must compute a value to the same bits. */
#ifndef TCC_IR_PARTITION_REPLICAS_H
#define TCC_IR_PARTITION_REPLICAS_H

#include "ir/propagate/sharding.h"

/* For each node of one rank's program, the mesh axes along which it may be replicated. In doubt it is. */
AxisSet *find_replicas(Arena *arena, const Graph *program);

#endif
