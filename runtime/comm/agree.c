/* Waiting with a timeout, and decisions that all ranks take together. */
#include "runtime/plan.h"

#include <stdio.h>

typedef struct {
    tcc_plan *plan;
    cudaStream_t stream;
    cudaError_t error;
    bool transport_failed;
} stream_wait;

static bool stream_is_over(void *context) {
    stream_wait *wait = context;
    wait->error = cudaStreamQuery(wait->stream);
    if (wait->error != cudaErrorNotReady) return true;
    return wait->transport_failed = wait->plan->transport->check(wait->plan) != TCC_OK;
}

tcc_status tcc_await_stream(tcc_plan *plan, cudaStream_t stream, int timeout_ms) {
    stream_wait wait = {plan, stream, cudaErrorNotReady, false};
    if (!tcc_platform_await(stream_is_over, &wait, timeout_ms) || wait.transport_failed) {
        char detail[1024];
        snprintf(detail, sizeof detail, "%s", tcc_platform_detail());
        if (wait.transport_failed) TRY(plan->transport->check(plan));
        if ((wait.error = cudaStreamQuery(stream)) == cudaErrorNotReady)
            return tcc_fail(TCC_ERROR_TIMEOUT, "rank %d waited %d ms: another rank has failed or is late%s%s",
                            plan->rank, timeout_ms, *detail ? ": " : "", detail);
    }
    return tcc_check_cuda(wait.error, "cudaStreamQuery");
}

typedef struct {
    tcc_status status;
    char payload[TCC_VOTE_BYTES - sizeof(tcc_status)]; /* or the message of a failure */
} vote;

static tcc_status gather_votes(tcc_plan *plan, const vote *mine, vote *all) {
    cudaStream_t stream = plan->streams[LANE_COMM];
    size_t bytes = sizeof(vote) * (size_t)plan->ranks;
    tcc_message gather = {.kind = TCC_ALL_GATHER, .dtype = TCC_BOOL, .count = sizeof(vote)};
    gather.to = (char *)plan->bases[BASE_VOTES], gather.from = gather.to + bytes;
    TRY(tcc_meet_threads(plan));
    TRY_CUDA(cudaMemcpyAsync(gather.from, mine, sizeof(vote), cudaMemcpyHostToDevice, stream));
    TRY(plan->transport->exchange(plan, &gather, 1, stream));
    TRY(tcc_await_stream(plan, stream, plan->options.timeout_ms));
    TRY_CUDA(cudaMemcpyAsync(all, gather.to, bytes, cudaMemcpyDeviceToHost, stream));
    TRY_CUDA(cudaStreamSynchronize(stream));
    return TCC_OK;
}

tcc_status tcc_agree(tcc_plan *plan, tcc_status status, const void *mine, void *all, size_t bytes) {
    vote own = {.status = status}, *votes = calloc((size_t)plan->ranks, sizeof(vote));
    TRY_HOST_MEMORY(votes);
    char message[1024];
    snprintf(message, sizeof message, "%s", tcc_last_error());
    if (status) {
        snprintf(own.payload, sizeof own.payload, "%.*s", (int)sizeof own.payload - 1, message);
    } else if (bytes) {
        memcpy(own.payload, mine, bytes);
    }
    votes[0] = own;
    tcc_status result = plan->ranks > 1 ? gather_votes(plan, &own, votes) : TCC_OK;
    plan->broken |= result != TCC_OK;
    for (int rank = 0; rank < plan->ranks && !result; rank++) {
        if (votes[rank].status) result = tcc_fail(votes[rank].status, "rank %d failed: %s", rank, votes[rank].payload);
        if (bytes) memcpy((char *)all + (size_t)rank * bytes, votes[rank].payload, bytes);
    }
    free(votes);
    return status ? tcc_fail(status, "%s", message) : result;
}

tcc_status tcc_all_agree(tcc_plan *plan, bool here, bool *everywhere) {
    bool *all = calloc((size_t)plan->ranks, sizeof *all);
    TRY_HOST_MEMORY(all);
    tcc_status status = tcc_agree(plan, TCC_OK, &here, all, sizeof here);
    *everywhere = !status && !memchr(all, false, (size_t)plan->ranks);
    free(all);
    return status;
}
