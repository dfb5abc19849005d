#include "cmd/driver/driver.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct {
    pthread_t thread;
    Job *job;
    int rank;
} Thread;

static void *thread_main(void *context) {
    const Thread *self = context;
    run_rank(self->rank, self->job);
    return NULL;
}

void device_run_ranks(Job *job) {
    Thread *threads = arena_array(&job->arena, Thread, job->signature->ranks);
    for (int rank = 0; rank < job->signature->ranks; rank++) {
        threads[rank] = (Thread){.job = job, .rank = rank};
        if (pthread_create(&threads[rank].thread, NULL, thread_main, &threads[rank]) &&
            !fail(job, "cannot start a thread"))
            _Exit(1);
    }
    for (int rank = 0; rank < job->signature->ranks; rank++) pthread_join(threads[rank].thread, NULL);
}

/* Only the twin is configured, counts and knows of faults. */
void device_prepare(Job *job) { (void)job; }
void device_start_counting(const Job *job, int rank) { (void)job, (void)rank; }
const char *device_fault(void) { return NULL; }
void device_finish(Job *job) { (void)job; }
