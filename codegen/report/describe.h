/* A step as the report, `explain` and the pictures name it. */
#ifndef TCC_CODEGEN_DESCRIBE_H
#define TCC_CODEGEN_DESCRIBE_H

#include "codegen/kinds.h"

const char *port_sharding_text(Arena *arena, const Mesh *mesh, const Port *port); /* "[null, tp]" */
const char *group_text(Arena *arena, const Plan *plan, const Node *collective);   /* "over tp" */
const char *bytes_text(Arena *arena, int64_t bytes);                              /* "1.5 MB" */
const char *time_text(Arena *arena, int64_t ns);                                  /* microseconds, as a number */
const char *collective_name(const Plan *plan, int node);

typedef struct StepFacts {
    const char *kind, *name;
    const char *collective; /* or NULL */
    int collective_node;
    Strategy strategy;
    IntVec nodes; /* one for each of the user's names */
    int64_t bytes_read, bytes_written, bytes_sent, flops;
    int64_t most_flops, most_bytes_sent; /* where those are for even routing; else 0 */
    Vec(const char *) forms;             /* the shapes of code that its kernels take, whatever they compute */
    Text why;                            /* a line for each sentence. Its arena is that of all the facts */
} StepFacts;

StepFacts describe_step(Arena *arena, const Plan *plan, const Step *step);

/* For a kind's `describe`. */
void sentence(StepFacts *facts, const char *format, ...) __attribute__((format(printf, 2, 3)));
void list_node(StepFacts *facts, const Plan *plan, int node);
void list_form(StepFacts *facts, const char *form);
void describe_launches(const Plan *plan, const Step *step, StepFacts *facts); /* its name and bytes are theirs */
void describe_operands(const Plan *plan, const Step *step, StepFacts *facts); /* it moves each operand once */

#endif
