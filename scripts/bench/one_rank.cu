/* Times one rank's side of each Hopper collective matmul of a generated file, with this GPU's own memory standing in
 * for its peers'. A gather runs with and without its pushes, and finds its slots already there. Nothing crosses a link.
 *
 *     nvcc -I. -include kernels.cu scripts/bench/one_rank.cu ...      as one_rank.sh does */
#include "runtime/platform.h"

#include <algorithm>
#include <stdio.h>
#include <stdlib.h>
#include <vector>

#define MUST(call)                                                                                                     \
    if (call) fprintf(stderr, "one_rank: %s failed\n", #call), exit(1)

enum { FLAG_BYTES = 4096, RUNS = 15 };

/* Bytes that are small numbers in bf16, f16 and e4m3. Zeros would multiply faster than real data. */
static __global__ void randomise(uint32_t *words, size_t count) {
    for (size_t i = blockIdx.x * 256ull + threadIdx.x; i < count; i += gridDim.x * 256ull) {
        uint64_t z = (i + 1) * 0x9e3779b97f4a7c15ull;
        words[i] = ((uint32_t)((z ^ z >> 29) * 0xbf58476d1ce4e5b9ull >> 32) & 0x83ff83ff) | 0x3c003c00;
    }
}

/* A chip that is held at its power limit slows down, so it rests between runs. */
static __global__ void rest() {
    for (long long start = clock64(); clock64() - start < 4000000;) __nanosleep(1000);
}

static char *allocate(size_t bytes, bool zeroed) {
    char *memory;
    MUST(cudaMalloc(&memory, bytes));
    MUST(cudaMemset(memory, 0, bytes));
    if (!zeroed) randomise<<<1024, 256>>>((uint32_t *)memory, bytes / 4);
    return memory;
}

static int multiprocessors() {
    int count;
    MUST(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
    return count;
}

static float median_us(const tcc_kernel &kernel, void **parameters, uint32_t *flags) {
    cudaEvent_t start, end;
    std::vector<float> times(RUNS);
    MUST(cudaEventCreate(&start) || cudaEventCreate(&end));
    MUST(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes));
    for (float &ms : times) {
        MUST(cudaMemsetAsync(flags, 0, FLAG_BYTES));
        rest<<<1, 1>>>();
        MUST(cudaEventRecord(start));
        MUST(cudaLaunchKernel(kernel.function, std::min<int>(multiprocessors(), kernel.blocks), kernel.threads,
                              parameters, kernel.shared_bytes));
        MUST(cudaEventRecord(end) || cudaEventSynchronize(end) || cudaEventElapsedTime(&ms, start, end));
    }
    std::sort(times.begin(), times.end());
    return 1000 * times[RUNS / 2];
}

static void time_step(const tcc_step &row, const tcc_collective &collective) {
    const tcc_hopper_kernel &hopper = *(const tcc_hopper_kernel *)row.what;
    const int size = collective.group->size, count = hopper.kernel.reads + hopper.kernel.writes;
    const int64_t slot_bytes = collective.count * (collective.dtype >= TCC_F8E4M3 ? 1 : 2);
    static tcc_hopper_launch<TCC_MAX_STEP_BUFFERS> launch;
    tcc_gather &gather = launch.head.gather;
    launch.head = {{}, 2};
    gather.peers.size = size;
    for (int i = 0; i < size; i++) gather.peers.flags[i] = (uint32_t *)allocate(FLAG_BYTES + slot_bytes, true);
    gather.peers.own_flags = gather.peers.flags[0];

    char *buffers[TCC_MAX_STEP_BUFFERS];
    void *parameters[TCC_MAX_STEP_BUFFERS + 1];
    for (int i = 0; i < count; i++) {
        const tcc_buffer &buffer = stages[0].buffers[row.buffers[i]];
        parameters[i] = &(buffers[i] = allocate(buffer.bytes, buffer.space == TCC_COUNTERS));
    }
    parameters[count] = &launch;
    for (int i = 0; i < hopper.map_count; i++) {
        const tcc_map &map = hopper.maps[i];
        for (int member = 0; member < (map.is_scattered ? size : 1); member++) {
            char *start = map.is_scattered ? (char *)gather.peers.flags[member] + FLAG_BYTES : buffers[map.buffer];
            MUST(!tcc_platform_encode_map(&launch.maps[i + member], start + map.offset, &map.shape));
        }
    }
    printf("%s: %.1f us", row.name, median_us(hopper.kernel, parameters, gather.peers.own_flags));
    if (collective.kind == TCC_ALL_GATHER) {
        gather.chunk_bytes = tcc_chunk_bytes(slot_bytes, multiprocessors());
        gather.chunks = (uint32_t)((slot_bytes + gather.chunk_bytes - 1) / gather.chunk_bytes);
        gather.parcels[0] = {allocate(slot_bytes, false), FLAG_BYTES, slot_bytes, 0};
        gather.parcels[1].first_chunk = (int)gather.chunks;
        printf(" alone, and %.1f us while it pushes", median_us(hopper.kernel, parameters, gather.peers.own_flags));
    }
    printf("\n");
}

int main() {
    for (const tcc_step *row = stages[0].steps; row < stages[0].steps + stages[0].step_count; row++) {
        if (row->kind != TCC_STEP_HOPPER) continue;
        for (const tcc_step *next = row + 1; next < stages[0].steps + stages[0].step_count && next->kind & TCC_JOINED;
             next++)
            if (next->kind == (TCC_STEP_COLLECTIVE | TCC_JOINED)) time_step(*row, *(const tcc_collective *)next->what);
    }
}
