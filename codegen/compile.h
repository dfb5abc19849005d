/* The compiler as the command line sees it: a graph in, a plan out, and the plan in each of its printed forms. */
#ifndef TCC_CODEGEN_COMPILE_H
#define TCC_CODEGEN_COMPILE_H

#include "ir/passes.h"

typedef enum { OVERLAP_AUTO, OVERLAP_NONE, OVERLAP_RING, OVERLAP_PEER, OVERLAP_KERNEL } Overlap;

typedef struct {
    const Target *target;
    Overlap overlap;
    bool unoptimised;   /* -O0 */
    bool verify;        /* check the IR between passes */
    bool explain;       /* keep the passes' notes, for print_explanation */
    bool multimem;      /* allow reduction inside the switch */
    bool no_hopper;     /* leave out the kernels that only Hopper runs */
    bool is_decomposed; /* the graph has been, and its checks are outputs */
    bool without_calls; /* their equivalents stand for the user's kernels */
    ContextParallel context_parallel;
    int64_t memory_limit;  /* bytes of workspace; 0 for no limit */
    struct Tuning *tuning; /* measured choices, or NULL; the passes record there what they ask */
    Text *pass_times;      /* if not NULL, gets a line for each pass */
} CompileOptions;

/* What the host twin counted, on the busiest rank. */
typedef struct {
    int64_t kernel_launches, matmul_calls, kernel_bytes, bytes_sent;
    double sector_efficiency;
    int64_t bank_conflicts, nccl_bytes_sent;
    int64_t mma_instructions, least_mma_instructions; /* the latter on the idlest rank */
} Measured;

typedef struct {
    int64_t kernels, matmuls, collectives, kernel_bytes, bytes_sent, workspace_bytes;
    int64_t matmul_kernels; /* how many fewer a dry run launches, as it runs neither Hopper's kernels nor tcc's own
                               matmuls */
    int64_t estimated_ns, exposed_comm_ns;
    bool depends_on_routing; /* the bytes sent are those of even routing */
    int stage;               /* of a pipeline, that these are of */
} Totals;

typedef struct Plan Plan;

/* NULL after reporting an error. The plan lives in `arena`. */
Plan *compile(Arena *arena, const Graph *graph, const CompileOptions *options, Diag *diag);

enum { WARN_UNUSED, WARN_ALIAS, WARN_GATHER, WARN_MEMORY, WARNING_KINDS };
void warn_of_graph(const Graph *given, const Plan *plan, const bool silenced[WARNING_KINDS]);

/* With sizes at run time, `compile` gives the largest bucket's plan, and each of them prints the file of all. 0
 * without. */
int bucket_count(const Plan *plan);
const Plan *bucket_at(const Plan *plan, int index, const int64_t **least, const int64_t **most);

const Graph *plan_spmd(const Plan *plan); /* the partitioned graph, whose ports have no `auto` left */
Totals plan_totals(const Plan *plan);

/* `header_name` is what the .cu includes; with NULL it holds the header's text itself. */
void print_cuda(Text *out, const Plan *plan, const char *header_name);
void print_cuda_for_driver(Text *out, const Plan *plan); /* it exports only NAME_program */
void print_header(Text *out, const Plan *plan);
void print_report(Text *out, const Plan *plan, const Measured *measured); /* measured may be NULL */
void print_explanation(Text *out, const Plan *plan);
void print_plan_ir(Text *out, const Plan *plan);
void print_dot(Text *out, const Plan *plan);
void print_trace(Text *out, const Plan *plan);
void print_timeline(Text *out, const Plan *plan); /* as SVG */

#endif
