/* A row that is spread over the blocks of a cluster. In a build for a GPU that has no clusters, such a kernel admits
 * one thread, which `create` sees. */
#ifndef TCC_CLUSTER_ROWS_CUH
#define TCC_CLUSTER_ROWS_CUH

#include "tcc_kernels.cuh"

#include <tcc_hopper_ptx.cuh>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#define TCC_CLUSTER_BOUNDS(...) __launch_bounds__(1)
template <bool AGAIN> TCC_INLINE void tcc_prepare_cluster() {}
template <int COUNT, int THREADS, class... A> TCC_INLINE void tcc_reduce_cluster(uint32_t *, A &...) {}
#else
#define TCC_CLUSTER_BOUNDS(...) __launch_bounds__(__VA_ARGS__)

/* A block may write to another once that has started, and if it writes AGAIN, once that has read. */
template <bool AGAIN> TCC_INLINE void tcc_prepare_cluster() { AGAIN ? tcc_sync_cluster() : tcc_meet_cluster(); }

template <int PARTS, class A> TCC_INLINE void tcc_send_part(int rank, uint32_t *to, A part) {
    const tcc_words<A> bits = tcc_same_bits<tcc_words<A>>(part);
#pragma unroll
    for (int i = 0; i < bits.count; i++)
        tcc_store_shared_of(rank, tcc_shared_address(to + i * PARTS), tcc_pack<uint32_t, 1>{{bits.words[i]}});
}

/* By halves, since some merges need operands that stand for equally many elements. */
template <int PARTS, int COUNT, class A> TCC_INLINE A tcc_merge_parts(const uint32_t *from) {
    if constexpr (COUNT > 32)
        return tcc_merge_parts<PARTS, COUNT / 2, A>(from).merge(tcc_merge_parts<PARTS, COUNT / 2, A>(from + COUNT / 2));
    else
        return tcc_get_words<TCC_SHARED, A>(from, PARTS);
}

/* As tcc_reduce_together, across the COUNT threads of a cluster. Each warp sends its totals to every block. */
template <int COUNT, int THREADS, class... A> TCC_INLINE void tcc_reduce_cluster(uint32_t *room, A &...own) {
    constexpr int parts = COUNT / 32, lanes = parts < 32 ? parts : 32;
    const unsigned lane = threadIdx.x % 32;
    ((own = tcc_reduce_lanes<1, 32>(own)), ...);
    uint32_t *to = room + tcc_cluster_rank() * (THREADS / 32) + threadIdx.x / 32, *from = room + lane % lanes;
    if (lane < COUNT / THREADS) ((tcc_send_part<parts>(lane, to, own), to += sizeof own / 4 * parts), ...);
    tcc_sync_cluster();
    ((own = tcc_merge_parts<parts, parts, A>(from), from += sizeof own / 4 * parts), ...);
    ((own = tcc_reduce_lanes<1, lanes>(own)), ...);
}
#endif

#endif
