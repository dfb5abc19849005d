/* What the printers of the header, the source and the reports share. */
#ifndef TCC_CODEGEN_EMIT_H
#define TCC_CODEGEN_EMIT_H

#include "codegen/plan.h"

uint64_t interface_fingerprint(const Plan *plan);
void emit_declarations(Text *out, const Plan *plan); /* the header, within its guard */
void emit_signature(Text *out, const Plan *plan);
/* The kernels, and every table up to `stages`. Returns the fingerprint of the tables. */
uint64_t emit_stages(Text *out, const Plan *plan);
const char *axes_initializer(Arena *arena, const AxisList *axes);
const char *dtype_constant(Dtype dtype);

const char *port_sharding_text(Arena *arena, const Mesh *mesh, const Port *port); /* "[null, tp]" */
const char *group_text(Arena *arena, const Plan *plan, const Node *collective);   /* "over tp" */
const char *bytes_text(Arena *arena, int64_t bytes);                              /* "1.5 MB" */
const char *time_text(Arena *arena, int64_t ns);                                  /* microseconds, as a number */

/* describe.c: a step as the report, `explain` and the pictures name it. */
typedef struct {
    const char *kind, *name;
    const char *collective; /* or NULL */
    int collective_node;
    Strategy strategy;
    IntVec nodes; /* one for each of the user's names */
    int64_t bytes_read, bytes_written, bytes_sent, flops;
    const char *why;
} StepFacts;

StepFacts describe_step(Arena *arena, const Plan *plan, const Step *step);
const char *collective_name(const Plan *plan, int node);

/* forms.c: the shapes of code that a step's kernels take, whatever they compute. */
typedef Vec(const char *) Forms;
Forms step_forms(Arena *arena, const Plan *plan, const Step *step);

#endif
