/* For tests: runs tcc as a user would, and reads its report. */
#ifndef TCC_CODEGEN_TESTING_TOOL_H
#define TCC_CODEGEN_TESTING_TOOL_H

#include "lib/document.h"

typedef struct {
    int status;
    const char *said;  /* on both streams */
    const Doc *report; /* NULL unless it succeeded */
} Answer;

/* `command` is "check", "run" or "compile" and then flags. `graph` is a graph's text or a workload's name. */
Answer ask_tcc(Arena *arena, const char *graph, const char *command, ...) __attribute__((format(printf, 3, 4)));
/* The same, but a failure ends the test program, with the graph and the message. */
const Doc *report_of(Arena *arena, const char *graph, const char *command, ...) __attribute__((format(printf, 3, 4)));

const char *explanation(Arena *arena, const char *graph);

/* Runs a graph at full speed, into the scratch file "out". Returns one output's bytes, unless that is NULL. */
const void *run_for(Arena *arena, const char *graph, const char *flags, const char *output);
const void *last_output(Arena *arena, const char *output);

/* The path of a file that is removed at exit. */
const char *scratch_file(Arena *arena, const char *name);
const char *save_text(Arena *arena, const char *name, const char *text); /* in a scratch file */
/* A scratch file with one tensor of one dim. */
const char *save_tensor(Arena *arena, const char *name, const char *dtype, int64_t size, int element_bytes,
                        const void *data);
const char *file_text(Arena *arena, const char *path);
const char *workload_text(Arena *arena, const char *name);
/* With every `old` replaced. There must be one. */
const char *replaced(Arena *arena, const char *text, const char *old, const char *new);
int occurrences(const char *text, const char *part);
/* With its nodes, one a line, in another order in which each still follows its operands. */
const char *shuffled(Arena *arena, const char *graph, uint64_t seed);

/* A graph of many independent cases, which then share one build. */
typedef struct {
    Arena *arena;
    const char *header;
    int cases;
    Text lists[3];
} Batch;

/* Adds a line for each input, node and output. A line is the inside of a YAML map after "in: ", "node: "
 * or "out: ", its name first and without the key. A # stands for the case's number, which is returned. */
int add_case(Batch *batch, const char *lines, ...) __attribute__((format(printf, 2, 3)));
const char *batch_text(const Batch *batch);

/* By a path such as "totals.kernels". */
const Doc *field(const Doc *report, const char *path);
static inline int64_t figure(const Doc *report, const char *path) { return field(report, path)->integer; }
static inline double microseconds(const Doc *step_or_totals) { return field(step_or_totals, "estimated_us")->number; }
/* The steps whose `key` is `value`, or is a list that holds it. */
int count_steps(const Doc *report, const char *key, const char *value);
/* The step that has this node's matmul. */
const Doc *matmul_step(const Doc *report, const char *node);
bool step_has(const Doc *step, const char *key, const char *value);
#define FOR_EACH_STEP(step, report)                                                                                    \
    for (const Doc *steps_ = field(report, "steps"), *step = steps_->items; step < steps_->items + steps_->count;      \
         step++)

/* Builds what the last compile wrote. Returns nvcc's complaints, a spill among them, or NULL. */
const char *nvcc_faults(Arena *arena, int arch);
/* Without the few words that ptxas chooses to spill so that one more block fits: a kernel may take all the registers
 * that its own bounds leave it. */
const char *nvcc_forced_faults(Arena *arena, int arch);
/* What the last compile wrote, as PTX. */
const char *nvcc_ptx(Arena *arena, int arch);
bool has_nvcc(void);
bool is_soak(void);

#endif
