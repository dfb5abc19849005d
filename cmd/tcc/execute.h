/* Builds a plan into a shared library, with the system's compiler, and has the driver run it. */
#ifndef TCC_CMD_TCC_EXECUTE_H
#define TCC_CMD_TCC_EXECUTE_H

#include "cmd/tcc/cache.h"
#include "cmd/tcc/command.h"
#include "lib/safetensors.h"

typedef struct {
    Command *command;
    Device device; /* never auto */
    IntVec gpus;   /* their architectures */
    Cache cache;
    const char *library;
    Measured measured; /* of the last run on the twin, on the rank that the plan describes */
    bool counted, matches_plan;
} Execution;

/* GPUs if there are enough of them, unless the user chose. */
Device choose_device(const Command *command);
/* `extra_bytes` is what the caller needs in memory besides. Call close_execution whatever this returns. */
bool open_execution(Command *command, double extra_bytes, Execution *execution);
void close_execution(Execution *execution);
const char *work_file(const Execution *execution, const char *name);

/* `arguments` are the driver's (cmd/driver/driver.h); with no files among them, the run is dry. */
bool execute(Execution *execution, int64_t seed, const Words *arguments, Text *output);

SavedTensor saved_port(const Port *port);
/* The pipeline's axis, or none. */
AxisList pipeline_axes(const Graph *graph);

/* dump.c. The graph whose outputs are the values to dump, or NULL if there are none beyond the outputs. */
bool choose_dumps(Command *command, const Graph **dumping);
/* `outputs` is the file of the run that is over, which left its sizes in the work file `sizes`. */
bool look_inside(const Execution *execution, const Words *inputs, const char *outputs);

/* build.c */
bool build_library(Execution *execution);

/* A line on a terminal that says what is going on and for how long, once that is over a second. NULL clears it. */
void show_progress(const char *activity);

#endif
