/* For a kernel that reads a buffer of each rank of its group, such as an all-reduce fused with what follows it:
 *
 *     tcc_peers_arrive(peers);
 *     ... tcc_load_coherent<8>(tcc_peer<tcc_bf16>(peers, member) + i) ...
 *     tcc_peers_leave(peers);
 *
 * Every thread calls both, in blocks of whole warps. No block waits for another of its own launch, so it does not
 * matter which are resident. Flags only grow, by one for each run, so runs and graph replays need no reset between
 * them. */
#ifndef TCC_PEERS_CUH
#define TCC_PEERS_CUH

#include "tcc_device.cuh"
#include "tcc_tables.h"

template <class T> TCC_INLINE const T *tcc_peer(const tcc_peers &peers, int member) {
    return (const T *)peers.data[member];
}

/* The members' elements from i on, summed by the switch and rounded to T. Only where `peers.multicast` is set.
 * Two ranks that ask may get different bits, so only one may. */
template <class T> TCC_INLINE tcc_pack<T, 16 / sizeof(T)> tcc_sum_in_switch(const tcc_peers &peers, int64_t i) {
    tcc_pack<T, 16 / sizeof(T)> pack;
    tcc_multicast_sum<T>((const T *)peers.multicast + i, pack.words);
    return pack;
}

/* The same for N elements, without the switch. The members are added in order, so all get the same bits. */
template <class T, int N, int MEMBERS> TCC_INLINE tcc_pack<T, N> tcc_sum_over_peers(const tcc_peers &peers, int64_t i) {
    float total[N], addend[N];
    tcc_unpack(tcc_load_coherent<N>(tcc_peer<T>(peers, 0) + i), total);
#pragma unroll
    for (int member = 1; member < MEMBERS; member++) {
        tcc_unpack(tcc_load_coherent<N>(tcc_peer<T>(peers, member) + i), addend);
#pragma unroll
        for (int lane = 0; lane < N; lane++) total[lane] += addend[lane];
    }
    return tcc_repack<T>(total);
}

TCC_INLINE int tcc_flag_index(const tcc_peers &peers, int row, int member) {
    return TCC_FLAG_ROWS + row * peers.size + member;
}

TCC_INLINE void tcc_tell_member(const tcc_peers &peers, int row, int member, uint32_t epoch) {
    /* Constant indices keep the parameter out of local memory. */
    uint32_t *flags = nullptr;
#pragma unroll
    for (int i = 0; i < TCC_MAX_PEERS; i++) flags = i == member ? peers.flags[i] : flags;
    tcc_signal(flags + tcc_flag_index(peers, row, peers.position), epoch);
}

/* What a rank computes after giving up is wrong, so it first tells the members that may receive it. */
TCC_INLINE void tcc_await_member(const tcc_peers &peers, int row, int member, uint32_t epoch) {
    if (tcc_await(peers.own_flags + tcc_flag_index(peers, row, member), epoch, peers.alarm, peers.timeout_ms)) return;
#pragma unroll
    for (int i = 0; i < TCC_MAX_PEERS; i++)
        if (i < peers.size) tcc_signal(peers.flags[i] + peers.gave_up, 1);
    tcc_fence_system();
}

/* Returns when every member's buffer is complete. */
TCC_INLINE void tcc_peers_arrive(const tcc_peers &peers) {
    if (!peers.own_flags) return;
    int member = (int)threadIdx.x;
    if (member < peers.size) {
        uint32_t epoch = tcc_get_coherent(peers.own_flags + TCC_FLAG_EPOCH) + 1;
        tcc_tell_member(peers, 0, member, epoch);
        tcc_await_member(peers, 0, member, epoch);
    }
    tcc_sync_block();
    if (peers.multicast) tcc_fence_alias();
}

/* Keeps the launch from ending, and so this rank's buffer from changing, until every member has read it. */
TCC_INLINE void tcc_peers_leave(const tcc_peers &peers) {
    if (!peers.own_flags) return;
    tcc_sync_block();
    if (threadIdx.x != 0) return;
    uint32_t epoch = tcc_get_coherent(peers.own_flags + TCC_FLAG_EPOCH) + 1;
    tcc_fence_device();
    if (tcc_atomic_add(peers.own_flags + TCC_FLAG_COUNTER, 1) != gridDim.x - 1) return;
    tcc_fence_device();
    tcc_put(peers.own_flags + TCC_FLAG_COUNTER, 0u);
    tcc_put(peers.own_flags + TCC_FLAG_EPOCH, epoch);
    for (int member = 0; member < peers.size; member++) tcc_tell_member(peers, 1, member, epoch);
    for (int member = 0; member < peers.size; member++) tcc_await_member(peers, 1, member, epoch);
}

#endif
