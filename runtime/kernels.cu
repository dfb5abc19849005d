#include "runtime/kernels.h"

#include <tcc_peers.cuh>

static __global__ void tcc_signal_members(const tcc_signals signals) {
    const tcc_peers &peers = signals.peers;
    int member = (int)threadIdx.x;
    uint32_t epoch = tcc_get_coherent(peers.own_flags + TCC_FLAG_EPOCH) + (signals.told != 0);
    tcc_sync_block();
    if (signals.told && member == 0) {
        tcc_put(peers.own_flags + TCC_FLAG_EPOCH, epoch);
        tcc_put(peers.own_flags + TCC_FLAG_COUNTER, 0u);
    }
    if (signals.told >> member & 1) tcc_tell_member(peers, signals.row, member, epoch);
    if (signals.awaited >> member & 1) tcc_await_member(peers, signals.row, member, epoch);
}

template <class C> TCC_INLINE C combine(tcc_reduce_op reduce, C a, C b) {
    if (reduce != TCC_SUM) return a != a || (b == b && (reduce == TCC_MAX) == (a > b)) ? a : b;
    if constexpr (tcc_same<C, float>) {
        return a + b;
    } else {
        return (C)((uint64_t)a + (uint64_t)b);
    }
}

template <class T, int N> TCC_INLINE void fold_pack(T *to, const tcc_fold &fold, int64_t i) {
    int owner = fold.part ? (int)(i / fold.part) : -1;
    if (owner == fold.peers.position) return;
    if constexpr (N > 1) {
        if (fold.peers.multicast && fold.reduce == TCC_SUM)
            return tcc_store(to + i, tcc_sum_in_switch<T>(fold.peers, i));
    }
    /* All loads are in flight before the first is needed. */
    tcc_pack<T, N> packs[TCC_MAX_PEERS] = {};
#pragma unroll
    for (int member = 0; member < TCC_MAX_PEERS; member++) {
        if (member >= fold.peers.size || (owner >= 0 && member != owner)) continue;
        packs[member] = tcc_load_coherent<N>(tcc_peer<T>(fold.peers, member) + i);
    }
    tcc_value<T> total[N], next[N];
    tcc_unpack(packs[0], total);
#pragma unroll
    for (int member = 1; member < TCC_MAX_PEERS; member++) {
        if (member >= fold.peers.size || (owner >= 0 && member != owner)) continue;
        tcc_unpack(packs[member], next);
#pragma unroll
        for (int j = 0; j < N; j++) total[j] = owner >= 0 ? next[j] : combine(fold.reduce, total[j], next[j]);
    }
    tcc_store(to + i, tcc_repack<T>(total));
}

/* Only the types of a decode step's all-reduce are worth the code for whole packs. */
template <class T, int N>
static __global__ void __launch_bounds__(TCC_FOLD_THREADS, 1) tcc_fold_members(T *to, const tcc_fold fold) {
    uintptr_t bits = (uintptr_t)to | (uintptr_t)(fold.first | fold.part) * sizeof(T);
#pragma unroll
    for (int member = 0; member < TCC_MAX_PEERS; member++) bits |= (uintptr_t)fold.peers.data[member];
    int64_t packs = N > 1 && bits % 16 == 0 ? fold.count / N : 0;
    int64_t thread = (int64_t)blockIdx.x * blockDim.x + threadIdx.x, threads = (int64_t)gridDim.x * blockDim.x;
    tcc_peers_arrive(fold.peers);
    if constexpr (N > 1)
        for (int64_t i = thread; i < packs; i += threads) fold_pack<T, N>(to, fold, fold.first + i * N);
    for (int64_t i = packs * N + thread; i < fold.count; i += threads) fold_pack<T, 1>(to, fold, fold.first + i);
    tcc_peers_leave(fold.peers);
}

template <int BYTES> TCC_INLINE void copy_unit(char *to, const char *from) {
    tcc_store((tcc_f8e4m3 *)to, tcc_load<BYTES>((const tcc_f8e4m3 *)from));
}

static __global__ void tcc_stage_arguments(const __grid_constant__ tcc_staging_work work) {
    const int64_t thread = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (work.sizes_at && thread < TCC_MAX_SIZES) tcc_put(work.sizes_at + thread, work.sizes[thread]);
    for (const tcc_staged_tensor *t = work.tensors; t < work.tensors + work.count; t++)
        for (int64_t unit = thread; unit < t->units; unit += (int64_t)gridDim.x * blockDim.x) {
            char *dense = t->dense, *padded = t->padded;
            int64_t rest = unit;
            for (const tcc_staged_dim *dim = t->dims; dim < t->dims + t->dim_count; rest /= dim++->count) {
                const uint32_t i = (uint32_t)(rest % dim->count);
                dense += i * dim->dense_stride,
                    padded += (i / dim->block * dim->padded_block + i % dim->block) * dim->padded_stride;
            }
            char *to = work.outwards ? dense : padded, *from = work.outwards ? padded : dense;
            t->unit_bytes == 16  ? copy_unit<16>(to, from)
            : t->unit_bytes == 4 ? copy_unit<4>(to, from)
                                 : copy_unit<1>(to, from);
        }
}

const void *const tcc_staging_kernel = TCC_KERNEL(tcc_stage_arguments);
const void *const tcc_signal_kernel = TCC_KERNEL(tcc_signal_members);

const void *const tcc_fold_kernels[] = {
    TCC_KERNEL(tcc_fold_members<float, 4>),      TCC_KERNEL(tcc_fold_members<tcc_bf16, 8>),
    TCC_KERNEL(tcc_fold_members<tcc_f16, 8>),    TCC_KERNEL(tcc_fold_members<tcc_f8e4m3, 1>),
    TCC_KERNEL(tcc_fold_members<tcc_f8e5m2, 1>), TCC_KERNEL(tcc_fold_members<int32_t, 1>),
    TCC_KERNEL(tcc_fold_members<int64_t, 1>),    TCC_KERNEL(tcc_fold_members<bool, 1>),
    TCC_KERNEL(tcc_fold_members<int8_t, 1>),     TCC_KERNEL(tcc_fold_members<uint8_t, 1>),
};
