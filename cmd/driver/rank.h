/* One rank of a job. A call that returns false has reported why. */
#ifndef TCC_CMD_DRIVER_RANK_H
#define TCC_CMD_DRIVER_RANK_H

#include "cmd/driver/driver.h"

typedef struct {
    Job *job;
    int rank, runs, tensors, timeout_ms;
    ncclComm_t world;
    cudaStream_t stream;
    tcc_plan *plan;
    void **buffers; /* [run][tensor] */
} Rank;

bool cuda_ok(const Rank *self, cudaError_t error, const char *call);
#define CUDA(call) cuda_ok(self, call, #call)
bool tcc_ok(const Rank *self, tcc_status status);
bool finish_stream(const Rank *self);
bool time_rank(const Rank *self);

#endif
