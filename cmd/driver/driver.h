/* The driver: the host program behind `tcc run` and `tcc check`. It loads a compiled graph, gives each rank its blocks,
 * runs them, and writes whole outputs. It is built twice: with twin.c for the host twin, and with gpu.c for GPUs.
 *
 *   run-host LIBRARY NAME [KEY=VALUE]... [[-i INPUTS]... -o OUTPUTS]...      each -o ends one run
 */
#ifndef TCC_CMD_DRIVER_DRIVER_H
#define TCC_CMD_DRIVER_DRIVER_H

#include "cmd/driver/protocol.h"
#include "lib/process.h"
#include "tcc_checkpoint.h"
#include "tcc_tables.h"

typedef struct {
    tcc_checkpoint *inputs;
    int32_t *orders[TCC_MAX_AXES];
    const char *output;
    void **blocks; /* [rank][output], on the host */
} Run;

/* A rank's, in milliseconds. The steps follow the runs in one array. */
typedef struct {
    float *runs, *steps;
    int step_count;
} Times;

/* Where a rank first stored a NaN or an infinity, in words; NULL if it did not. */
typedef struct {
    char *place;
    int step;
} Sighting;

typedef struct {
    Arena arena;
    Words settings;
    const tcc_program *program;
    const tcc_signature *signature; /* at the sizes, once the first run's inputs are known */
    int64_t sizes[TCC_MAX_SIZES];
    Vec(Run) runs;
    ncclUniqueId id;
    tcc_local_world *local_world;
    int devices, timed_runs;
    Times *times;
    Sighting (*sightings)[2]; /* by rank, with find_nan */
    int process_rank;         /* under a launcher, this process's only rank; else -1 */
    _Atomic int arrivals;     /* at meet_ranks, in all */
    _Atomic bool failed;
} Job;

const char *text_setting(const Job *job, const char *key); /* "" if it is not given */
int64_t setting(const Job *job, const char *key, int64_t fallback);
/* Prints the first failure of the job, since the later ones follow from it. Returns false. */
bool fail(Job *job, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Gives every process of a launcher the id that rank 0 has. */
bool share_id(Job *job);
void run_rank(int rank, void *job);
void print_sightings(Job *job);
void print_times(const Job *job);
bool write_outputs(Job *job, const Run *run);

/* twin.c or gpu.c */
void device_prepare(Job *job);
void device_run_ranks(Job *job);
void device_start_counting(const Job *job, int rank);
/* What the device knows to be the cause of a failure, or NULL. */
const char *device_fault(void);
void device_finish(Job *job);

#endif
