/* Runs llama_mlp with one thread for each GPU, on the inputs in a checkpoint. */
#include "llama_mlp.h"
#include "tcc_checkpoint.h"
#include "tcc_small_float.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static const tcc_signature *const signature = &llama_mlp_signature;
static tcc_checkpoint *checkpoint;

static void require(int holds, const char *(*why)(void)) {
    if (holds) return;
    fprintf(stderr, "host: %s\n", why());
    exit(1);
}

static const char *cuda_error(void) { return cudaGetErrorString(cudaGetLastError()); }
static const char *usage(void) { return "usage: host CHECKPOINT, with a GPU for each of 1 to 8 ranks"; }

static void *run_rank(void *world) {
    int rank;
    cudaStream_t stream;
    ncclCommUserRank(world, &rank);
    require(!cudaSetDevice(rank) && !cudaStreamCreate(&stream), cuda_error);

    /* The arguments are this rank's blocks, in the signature's order: inputs, then outputs. */
    union {
        llama_mlp_args named;
        void *each[sizeof(llama_mlp_args) / sizeof(void *)];
    } args = {{0}};
    int count = signature->input_count + signature->output_count;
    for (int i = 0; i < count; i++) {
        size_t bytes = (size_t)signature->tensors[i].bytes;
        void *block = calloc(bytes, 1);
        if (i < signature->input_count)
            require(tcc_checkpoint_read(checkpoint, signature, i, rank, block), tcc_checkpoint_error);
        require(!cudaMalloc(&args.each[i], bytes) && !cudaMemcpy(args.each[i], block, bytes, cudaMemcpyHostToDevice),
                cuda_error);
        free(block);
    }

    llama_mlp_plan *plan;
    require(llama_mlp_create(&plan, world, NULL) == TCC_OK, tcc_last_error);
    require(llama_mlp_run(plan, &args.named, stream) == TCC_OK, tcc_last_error);
    require(llama_mlp_wait(plan, stream, 60000) == TCC_OK, tcc_last_error);

    uint16_t first;
    require(!cudaMemcpy(&first, args.named.y, sizeof first, cudaMemcpyDeviceToHost), cuda_error);
    printf("rank %d: its block of y begins with %g\n", rank, tcc_decode_float(TCC_BF16, first));

    llama_mlp_destroy(plan);
    for (int i = 0; i < count; i++) cudaFree(args.each[i]);
    cudaStreamDestroy(stream);
    ncclCommDestroy(world);
    return NULL;
}

int main(int argc, char **argv) {
    ncclComm_t worlds[8];
    pthread_t threads[8];
    require(argc == 2 && signature->ranks <= 8 && ncclCommInitAll(worlds, signature->ranks, NULL) == ncclSuccess,
            usage);
    checkpoint = tcc_checkpoint_create();
    require(checkpoint && tcc_checkpoint_add(checkpoint, argv[1]), tcc_checkpoint_error);
    for (int rank = 0; rank < signature->ranks; rank++) pthread_create(&threads[rank], NULL, run_rank, worlds[rank]);
    for (int rank = 0; rank < signature->ranks; rank++) pthread_join(threads[rank], NULL);
    tcc_checkpoint_destroy(checkpoint);
    return 0;
}
