/* What the twin's NCCL refuses, reports and computes. */
#include "lib/test.h"

#include <math.h>
#include <nccl.h>
#include <tcc_twin.h>

enum { RANKS = 2 };

typedef void rank_calls(int rank, ncclComm_t comm, float *x);

static ncclComm_t comms[RANKS];

static void call_and_wait(int rank, void *calls) {
    float *x = NULL;
    cudaMalloc((void **)&x, 16 * sizeof(float));
    (*(rank_calls **)calls)(rank, comms[rank], x);
    cudaDeviceSynchronize();
    cudaFree(x);
    ncclCommDestroy(comms[rank]);
}

static const char *fault_of(rank_calls *calls) {
    tcc_twin_configure(&(tcc_twin_config){.arch = 80});
    ncclCommInitAll(comms, RANKS, NULL);
    tcc_twin_run_ranks(RANKS, call_and_wait, (void *)&calls);
    CHECK_EQ(tcc_twin_live_objects(), 0);
    return tcc_twin_error();
}

static void other_counts(int rank, ncclComm_t comm, float *x) {
    ncclAllReduce(x, x, 4 + (size_t)rank, ncclFloat32, ncclSum, comm, NULL);
}
static void other_ops(int rank, ncclComm_t comm, float *x) {
    ncclAllReduce(x, x, 4, ncclFloat32, rank ? ncclSum : ncclMax, comm, NULL);
}
static void other_roots(int rank, ncclComm_t comm, float *x) { ncclBroadcast(x, x, 4, ncclFloat32, rank, comm, NULL); }

static void other_types(int rank, ncclComm_t comm, float *x) {
    if (rank) ncclSend(x, 4, ncclFloat32, 0, comm, NULL);
    if (!rank) ncclRecv(x, 4, ncclInt32, 1, comm, NULL);
}

static void one_captures(int rank, ncclComm_t comm, float *x) {
    cudaStream_t stream = NULL;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    cudaStreamCreate(&stream);
    if (rank) cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    ncclAllReduce(x, x, 4, ncclFloat32, ncclSum, comm, stream);
    if (rank) {
        cudaStreamEndCapture(stream, &graph);
        cudaGraphInstantiate(&executable, graph, 0);
        cudaGraphLaunch(executable, stream);
        cudaGraphExecDestroy(executable);
        cudaGraphDestroy(graph);
    }
    cudaStreamDestroy(stream);
}

static void mismatches_are_reported(void) {
    CHECK_CONTAINS(fault_of(one_captures), "from capture 1");
    CHECK_CONTAINS(fault_of(other_counts), "mismatched collectives");
    CHECK_CONTAINS(fault_of(other_ops), "mismatched collectives");
    CHECK_CONTAINS(fault_of(other_roots), "mismatched collectives");
    CHECK_CONTAINS(fault_of(other_types), "mismatched collectives");
}

static void both_send_first(int rank, ncclComm_t comm, float *x) {
    ncclSend(x, 4, ncclFloat32, 1 - rank, comm, NULL);
    ncclRecv(x + 4, 4, ncclFloat32, 1 - rank, comm, NULL);
}

static void both_send_in_a_group(int rank, ncclComm_t comm, float *x) {
    ncclGroupStart();
    both_send_first(rank, comm, x);
    ncclGroupEnd();
}

static void one_stays_away(int rank, ncclComm_t comm, float *x) {
    if (rank) ncclAllGather(x, x + 4, 2, ncclFloat32, comm, NULL);
}

static void communicators_cross(int rank, ncclComm_t comm, float *x) {
    ncclComm_t pair[2] = {comm, NULL};
    ncclCommSplit(comm, 0, rank, &pair[1], NULL);
    for (int i = 0; i < 2; i++) ncclAllReduce(x, x, 4, ncclFloat32, ncclSum, pair[rank ^ i], NULL);
    ncclCommDestroy(pair[1]);
}

static void deadlocks_are_reported(void) {
    CHECK(!fault_of(both_send_in_a_group));
    CHECK_CONTAINS(fault_of(both_send_first), "deadlock");
    CHECK_CONTAINS(fault_of(one_stays_away), "device 1 waits in an NCCL call");
    CHECK_CONTAINS(fault_of(communicators_cross), "deadlock");
}

static void gather_in_place(int rank, ncclComm_t comm, float *x) {
    ncclAllGather(x + 4 * (size_t)rank, x, 4, ncclFloat32, comm, NULL);
}
static void gather_overlapping(int rank, ncclComm_t comm, float *x) {
    ncclAllGather(x + 1 + rank, x, 4, ncclFloat32, comm, NULL);
}
static void gather_too_much(int rank, ncclComm_t comm, float *x) {
    ncclAllGather(x, x + 8 + rank, 4, ncclFloat32, comm, NULL);
}

static void buffers_are_checked(void) {
    CHECK(!fault_of(gather_in_place));
    CHECK_CONTAINS(fault_of(gather_overlapping), "overlapping buffers");
    CHECK_CONTAINS(fault_of(gather_too_much), "out of bounds");
}

static void refused_calls(int rank, ncclComm_t comm, float *x) {
    CHECK_EQ(ncclSend(x, 1, ncclFloat32, RANKS + rank, comm, NULL), ncclInvalidArgument);
    CHECK_EQ(ncclAllReduce(x, x, 1, ncclFloat8e4m3, ncclSum, comm, NULL), ncclInvalidArgument);
    CHECK_EQ(ncclGroupEnd(), ncclInvalidUsage);
}

static void calls_are_refused(void) {
    CHECK(!fault_of(refused_calls));
    CHECK_EQ(ncclCommInitAll(comms, RANKS, (const int[]){3, 3}), ncclInvalidUsage);
}

static void max_with_nan(int rank, ncclComm_t comm, float *x) {
    x[0] = rank ? NAN : 3;
    ncclAllReduce(x, x, 1, ncclFloat32, ncclMax, comm, NULL);
    cudaDeviceSynchronize();
    CHECK(x[0] == 3);
}

static void split_by_key(int rank, ncclComm_t comm, float *x) {
    (void)x;
    ncclComm_t reversed = NULL, alone = NULL;
    int new_rank = -1;
    ncclCommSplit(comm, 7, -rank, &reversed, NULL);
    ncclCommSplit(comm, rank ? NCCL_SPLIT_NOCOLOR : 0, 0, &alone, NULL);
    ncclCommUserRank(reversed, &new_rank);
    CHECK(new_rank == 1 - rank && (alone == NULL) == rank);
    ncclCommDestroy(reversed);
    ncclCommDestroy(alone);
}

static void it_has_nccls_habits(void) { CHECK(!fault_of(max_with_nan) && !fault_of(split_by_key)); }

int main(void) {
    RUN(mismatches_are_reported);
    RUN(deadlocks_are_reported);
    RUN(buffers_are_checked);
    RUN(calls_are_refused);
    RUN(it_has_nccls_habits);
    return test_summary();
}
