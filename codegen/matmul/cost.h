/* Estimated times of matmuls and of collective matmuls. docs/overlap.md has the model and its error. */
#ifndef TCC_CODEGEN_COST_H
#define TCC_CODEGEN_COST_H

#include "codegen/plan.h"
#include "ir/cost.h"

/* `calls` equal cuBLASLt calls. */
typedef struct {
    Dtype dtype; /* of the operands */
    int64_t m, n, k, batch, calls;
    int result_bytes; /* moved for each element of the result: twice its size where it is also read */
} Gemm;

/* Launches included. With `tails_overlap`, the next call fills the SMs that this one's last wave leaves idle. */
int64_t gemm_ns(const Target *target, const Gemm *gemm, bool tails_overlap);
/* The calls of one slot, or of all where the matmul has no slots. */
Gemm matmul_gemm(const Graph *graph, const Matmul *matmul);
int64_t matmul_step_ns(const Target *target, const Graph *graph, const Matmul *matmul);

/* The side of a block's tile in the `kernel` strategy. */
int own_matmul_tile(const Target *target, const Gemm *slot, int members);

enum { MAX_SITE_MATMULS = 6 };

typedef struct {
    bool scatters;
    int members;
    int64_t slot_bytes;
    Link link;
    int count;
    int pieces;                   /* of each slot; 0 is as 1 */
    Gemm slots[MAX_SITE_MATMULS]; /* each matmul, cut to one slot */
    Gemm wholes[MAX_SITE_MATMULS];
} SiteShape;

int64_t site_matmuls_ns(const Target *target, const SiteShape *site); /* uncut, and without communication */
/* From start to end, with what the sum of a scatter's slots adds to the kernel after it. */
int64_t site_ns(const Target *target, const SiteShape *site, Strategy strategy);

/* A lone all-reduce or reduce. */
int64_t reduction_ns(const Target *target, const Graph *graph, const Node *node, Strategy strategy);

int64_t step_ns(const Plan *plan, const Step *step);
int64_t step_compute_ns(const Plan *plan, const Step *step); /* what it would take if communication were free */
int64_t step_link_ns(const Plan *plan, const Step *step);    /* what its collectives would take alone */
int64_t step_flops(const Plan *plan, const Step *step);
int64_t step_bytes_sent(const Plan *plan, const Step *step);
int64_t two_shot_part(const Node *node); /* the bytes that one member reduces */

#endif
