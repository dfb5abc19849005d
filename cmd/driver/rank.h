/* One rank of a job. A call that returns false has reported why. */
#ifndef TCC_CMD_DRIVER_RANK_H
#define TCC_CMD_DRIVER_RANK_H

#include "cmd/driver/driver.h"

typedef struct {
    Job *job;
    int rank, runs, tensors, timeout_ms, meetings;
    ncclComm_t world;
    cudaStream_t stream;
    tcc_plan *plan;
    void **buffers; /* [run][tensor], and after each run's tensors its sizes */
} Rank;

bool cuda_ok(const Rank *self, cudaError_t error, const char *call);
#define CUDA(call) cuda_ok(self, call, #call)
bool tcc_ok(const Rank *self, tcc_status status);
bool finish_stream(const Rank *self);
/* Waits on the host for this process's other ranks. Allocating or freeing may wait for a peer's GPU, and so for a
 * kernel that is waiting for this rank: no rank may do either while another has work in flight. */
bool meet_ranks(Rank *self);
bool search_rank(Rank *self); /* a run that fills in its sightings */
bool time_rank(Rank *self);

#endif
