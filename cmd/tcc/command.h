/* What the subcommands share. Each returns whether it succeeded, having put its errors in `diag`. */
#ifndef TCC_CMD_TCC_COMMAND_H
#define TCC_CMD_TCC_COMMAND_H

#include "codegen/compile.h"
#include "ir/format/read.h"
#include "lib/process.h"
#include "lib/write.h"

typedef enum { DEVICE_AUTO, DEVICE_CUDA, DEVICE_HOST } Device;
typedef enum { EMIT_CUDA, EMIT_SPMD, EMIT_IR, EMIT_DOT, EMIT_TRACE, EMIT_TIMELINE, EMIT_RUNTIME, EMIT_SCHEMA } Emit;
typedef enum { COMPILE, RUN, CHECK, EXPLAIN, BENCH, TUNE, DIFF, INSPECT, SUBCOMMAND_COUNT } Subcommand;

typedef struct {
    Arena *arena;
    Diag *diag;
    Subcommand subcommand;
    const char *file, *second_file, *output, *report, *tuning_file, *depfile;
    const char *target_name; /* NULL for the default */
    Words inputs, statistics, links, dumps;
    ReadOptions read;
    CompileOptions compile;
    Emit emit;
    Device device;
    int64_t seed, seeds, runs, timed_runs, held_back, timeout_ms;
    bool diff, dry, time_passes, share_gpu, replay, find_nan, json, cflags, nvcc_flags, libs, help, version;

    bool warnings_are_errors, silenced[WARNING_KINDS];
    bool found_differences; /* the outputs are written, and the status is 1 */

    /* Under a launcher, `tcc run` is one rank of `processes`. Else that is 0. */
    int processes, rank, local_rank;

    /* outputs.c's. */
    struct Claim *claims;
    Vec(NewFile *) outputs;

    const Doc *document; /* the file, if it has been read already */

    /* Set by load_plan. */
    Target target;
    const Graph *graph;
    const Plan *plan;
    const int64_t *sizes; /* of one run of a graph with buckets, where the inputs are not to give them */
    int size_count;
} Command;

/* False after printing what is wrong with the usage. */
bool parse_options(Command *command, char **argv);
void print_help(Text *out);

/* An error that belongs to no file. Returns false. */
bool complain(Command *command, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool load_target(Command *command);
bool load_plan(Command *command);
/* The command for one run of a graph with buckets: its graph is fixed at these sizes. */
bool fix_sizes(const Command *command, const Plan *bucket, const int64_t *sizes, Command *fixed);

/* outputs.c. A claim fails if an output would be an input or another output. `role` names the file to the user, and
 * `path` may be NULL. */
bool claim_named_files(Command *command);
bool claim_input(Command *command, const char *role, const char *path);
bool claim_output(Command *command, const char *role, const char *path);
/* The text to fill, for write_outputs. NULL is standard output. */
Text *add_output(Command *command, const char *path);
/* If one was asked for. */
void add_report(Command *command, const Measured *measured);
/* All of them or none; with --diff, only how they would change. */
bool write_outputs(Command *command);
/* At once, in the work directory. */
bool write_work_file(Command *command, const char *path, const Text *text);

/* depfile.c */
bool add_depfile(Command *command);
bool mark_up_to_date(Command *command);

bool command_compile(Command *command);
bool command_explain(Command *command);
bool command_run(Command *command);
bool command_check(Command *command);
bool command_bench(Command *command);
bool command_tune(Command *command);
bool command_diff(Command *command);
bool command_inspect(Command *command);
bool command_emit_runtime(Command *command);

/* gpus.c. The architecture of each of this machine's GPUs, such as 90. */
IntVec find_gpus(Arena *arena);
void add_arch_flags(Arena *arena, Words *flags, const IntVec *archs);

/* installation.c: the files that come with the program, in a build tree or under a prefix. */
const char *installed(Arena *arena, const char *relative);
const char *cuda_home(Arena *arena);
void add_compile_flags(Arena *arena, Words *flags, Device device);
bool command_flags(Command *command);

#endif
