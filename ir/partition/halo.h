#ifndef TCC_IR_HALO_H
#define TCC_IR_HALO_H

#include "ir/attention.h"
#include "ir/partition/partitioner.h"

typedef struct {
    Partitioner *p;
    const Shardings *shardings;
    int node;
    Sharding cuts; /* of the sequence */
    int64_t size, block;
    Window window;
    bool is_everything;
    const char *why;
} Halo;

/* False unless the attend op's keys are cut as its queries are. */
bool find_halo(Partitioner *p, const Shardings *shardings, int node, Halo *halo);
/* A block of k or v, whose padding is zero, with its halo. Rows outside the sequence are zero too. */
int with_halo_rows(const Halo *halo, int x, int operand);
/* Of a value that has all keys along `dim`, those of the widened block. Outside the sequence it is zero, or false. */
int at_halo_keys(const Halo *halo, int x, int dim);
/* From the gradient of a widened block to that of the block. */
int return_halo_rows(const Halo *halo, int gradient, int operand);

#endif
