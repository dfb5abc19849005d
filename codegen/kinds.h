/* The kinds of step. What a pass needs to know of one is in its row, and a row's functions are in its kind's folder. */
#ifndef TCC_CODEGEN_KINDS_H
#define TCC_CODEGEN_KINDS_H

#include "codegen/plan.h"

struct Emitter;
struct StepFacts;

/* A function is NULL where the kind has nothing to do. */
typedef struct {
    const char *name; /* in the report */
    bool is_transfer; /* it runs beside the others, on the stream of collectives */

    /* Whether the node becomes such a step; and if so, making the step and giving its operands and results buffers. */
    bool (*accepts)(const Node *node);
    bool (*place)(Plan *plan, int node);
    /* Adds the reads of what it computes inline, once fusion has chosen which values are stored. */
    void (*add_inline_reads)(Plan *plan, Step *step);
    /* For a step that both reads an input and overwrites it. */
    bool (*overwrites_safely)(const Plan *plan, const Step *step, int input);

    int64_t (*compute_ns)(const Plan *plan, const Step *step); /* if communication were free */
    int64_t (*whole_ns)(const Plan *plan, const Step *step);   /* where that is more */

    void (*emit)(struct Emitter *emitter, Step *step); /* its kernels */
    void (*describe)(const Plan *plan, const Step *step, struct StepFacts *facts);
} StepKindInfo;

extern const StepKindInfo *const step_kinds[STEP_KINDS];
extern const StepKindInfo kernel_kind, matmul_kind, collective_kind, collective_matmul_kind, attention_kind,
    thin_matmul_kind, add_rows_kind, lines_kind, call_kind, grouped_matmul_kind, routing_kind;

static inline const StepKindInfo *kind_of(const Step *step) { return step_kinds[step->kind]; }
static inline bool is_transfer(const Step *step) { return kind_of(step)->is_transfer; }
/* NULL for a node that generated kernels compute. */
const StepKindInfo *kind_for(const Node *node);

/* Of a step that only calls libraries. */
int64_t library_bytes_read(const Plan *plan, const Step *step);
int64_t library_bytes_written(const Plan *plan, const Step *step);
/* Of one that computes operands of this shape inline. It leaves out `except`, which may be NO_NODE. */
int64_t inline_bytes_read(const Plan *plan, const Step *step, const Shape *shape, int except);

int64_t step_compute_ns(const Plan *plan, const Step *step);
int64_t step_ns(const Plan *plan, const Step *step);

#endif
