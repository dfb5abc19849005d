/* Runs own_kernel.yaml with a thread for each GPU. Every input is 1/8, so every result is 16. */
#include "block.h"
#include "tcc_small_float.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { RANKS = 4, TENSORS = 5, MOST_ELEMENTS = 4096 };

#define REQUIRE(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "%s failed. %s\n", #call, tcc_last_error()), exit(1)))

static void *run_rank(void *world) {
    int rank;
    uint16_t values[MOST_ELEMENTS];
    void *blocks[TENSORS];
    cudaStream_t stream;
    block_plan *plan;
    REQUIRE(ncclCommUserRank(world, &rank) || cudaSetDevice(rank) || cudaStreamCreate(&stream));
    for (int i = 0; i < MOST_ELEMENTS; i++) values[i] = (uint16_t)tcc_encode_float(TCC_BF16, 0.125);
    for (int i = 0; i < TENSORS; i++)
        REQUIRE(cudaMalloc(&blocks[i], sizeof values) ||
                cudaMemcpy(blocks[i], values, sizeof values, cudaMemcpyHostToDevice));
    block_args args = {.x = blocks[0], .w_gate = blocks[1], .w_up = blocks[2], .w_down = blocks[3], .y = blocks[4]};

    REQUIRE(block_create(&plan, world, NULL) || block_run(plan, &args, stream) || block_wait(plan, stream, 60000));
    REQUIRE(cudaMemcpy(values, args.y, sizeof *values, cudaMemcpyDeviceToHost));
    printf("rank %d: y begins with %g\n", rank, tcc_decode_float(TCC_BF16, *values));

    block_destroy(plan);
    for (int i = 0; i < TENSORS; i++) cudaFree(blocks[i]);
    cudaStreamDestroy(stream);
    ncclCommDestroy(world);
    return NULL;
}

int main(void) {
    ncclComm_t worlds[RANKS];
    pthread_t threads[RANKS];
    REQUIRE(ncclCommInitAll(worlds, RANKS, NULL));
    for (int rank = 0; rank < RANKS; rank++) pthread_create(&threads[rank], NULL, run_rank, worlds[rank]);
    for (int rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
    return 0;
}
