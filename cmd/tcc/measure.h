/* Timing a plan on random inputs, for bench and tune. */
#ifndef TCC_CMD_TCC_MEASURE_H
#define TCC_CMD_TCC_MEASURE_H

#include "cmd/tcc/execute.h"

/* In nanoseconds. A run's time is that of its slowest rank. */
typedef struct {
    int64_t median, low, high; /* the last two are the quartiles */
    int64_t cublas_version;
    int64_t **steps; /* [stage][step], for bench */
} Timing;

/* NULL if nothing can be timed here, else the words for the source of the times. */
const char *clock_name(const Command *command);
/* Builds the command's plan and writes its inputs. Call close_execution whatever this returns. */
bool open_measuring(Command *command, Execution *execution);
/* Runs the library that was built last, once into the work file `output`, and then for time. */
bool measure(Execution *execution, const char *output, Timing *timing);

#endif
