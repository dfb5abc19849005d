/* Estimated times of collective matmuls. docs/overlap.md has the model and its error. */
#ifndef TCC_CODEGEN_OVERLAP_COST_H
#define TCC_CODEGEN_OVERLAP_COST_H

#include "codegen/matmul/cost.h"

enum { MAX_SITE_MATMULS = 6 };

typedef struct {
    bool scatters;
    int members;
    int64_t slot_bytes;
    Link link;          /* from member to member */
    int64_t exposed_ns; /* the wait for the collective, if it stays outside */
    int count;
    int pieces;                   /* of each slot; 0 is as 1 */
    Gemm slots[MAX_SITE_MATMULS]; /* each matmul, cut to one slot */
    Gemm wholes[MAX_SITE_MATMULS];
    int hopper_count; /* launches that `kernel` takes on Hopper; 0 elsewhere */
    HopperWork hoppers[MAX_SITE_MATMULS];
} SiteShape;

int64_t site_matmuls_ns(const Target *target, const SiteShape *site); /* uncut, and without communication */
/* From start to end, with what the sum of a scatter's slots adds to the kernel after it. */
int64_t site_ns(const Target *target, const SiteShape *site, Strategy strategy);

int64_t final_sum_ns(const Target *target, const SiteShape *site); /* that part of it */

SiteShape shape_of_site(const Plan *plan, const Step *step); /* once its matmuls are placed */

#endif
