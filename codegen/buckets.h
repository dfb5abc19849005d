/* A graph with sizes that are given at run time: a plan for each bucket, behind one interface. */
#ifndef TCC_CODEGEN_BUCKETS_H
#define TCC_CODEGEN_BUCKETS_H

#include "codegen/plan.h"
#include "ir/sizes/sizing.h"

typedef struct {
    Bucket bucket;
    Plan *plan;
} BucketPlan;

struct Buckets {
    const Sizing *sizing;
    const Graph *interface; /* the ports at the largest sizes, with `auto` settled */
    PortLengths lengths;
    int8_t (*lengths_of)[MAX_FILE_DIMS]; /* for each port and dim: its place among those, from 1, or 0 if it is fixed */
    Vec(BucketPlan) plans;               /* in rising order; the last size varies fastest */
};

Plan *compile_buckets(Arena *arena, const Graph *graph, const CompileOptions *options, Diag *diag);
static inline const Graph *interface_of(const Plan *plan) {
    return plan->buckets ? plan->buckets->interface : plan->graph;
}
/* A rank's padded block of a port whose shape varies, which the runtime copies unless the sizes fill it; else 0. */
int64_t staged_bytes(const Plan *plan, int port);

#endif
