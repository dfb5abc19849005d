/* A gather that a matmul makes itself: some of its warps push this rank's slot to each member in turn, and a tile waits
 * for the slot that it needs.
 *
 * Warps claim chunks from one counter, so any that are resident finish the job. Nothing that a waiting block needs can
 * therefore be kept from an SM by it, as a copy beside the kernel could. Chunks are counted on this GPU, and the peer's
 * flag is a plain store, since not every link has atomics. */
#ifndef TCC_GATHER_CUH
#define TCC_GATHER_CUH

#include "tcc_peers.cuh"

/* The member whose slot a gather multiplies in this round, which is also when it is pushed here. */
TCC_INLINE int tcc_gathered_slot(const tcc_peers &peers, int round) {
    return peers.position - round + (round > peers.position ? peers.size : 0);
}

TCC_INLINE uint32_t tcc_epoch(const tcc_peers &peers) { return tcc_get_coherent(peers.own_flags + TCC_FLAG_EPOCH); }

template <class T, int N> TCC_INLINE void tcc_push_bytes(char *to, const char *from, int bytes) {
    constexpr int each = N * sizeof(T), in_flight = 4;
#pragma unroll 1
    for (int at = (int)threadIdx.x % 32 * each; at < bytes; at += in_flight * 32 * each) {
        tcc_pack<T, N> held[in_flight] = {};
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            if (at + i * 32 * each < bytes) held[i] = tcc_load_coherent<N>((const T *)(from + at + i * 32 * each));
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            if (at + i * 32 * each < bytes) tcc_store((T *)(to + at + i * 32 * each), held[i]);
    }
}

/* By a whole warp. False once every chunk has been claimed. */
TCC_INLINE bool tcc_push_chunk(const tcc_gather &gather) {
    const tcc_peers &peers = gather.peers;
    const bool leads = threadIdx.x % 32 == 0;
    if (!gather.chunks) return false;
    const uint32_t claim = tcc_shuffle_word(leads ? tcc_atomic_add(peers.own_flags + TCC_FLAG_COUNTER, 1) : 0, 0);
    const int round = (int)(claim / gather.chunks) + 1, chunk = (int)(claim % gather.chunks);
    if (round >= peers.size) return false;

    const int member = (peers.position + round) % peers.size;
    const tcc_parcel &parcel = gather.parcels[chunk >= gather.parcels[1].first_chunk];
    const int64_t start = (int64_t)(chunk - parcel.first_chunk) * gather.chunk_bytes;
    const int bytes = (int)min(parcel.bytes - start, (int64_t)gather.chunk_bytes);
    char *to = (char *)peers.flags[member] + parcel.offset + start;
    if (((uintptr_t)parcel.from | (uintptr_t)to | (uintptr_t)bytes) % 16 == 0) {
        tcc_push_bytes<uint32_t, 4>(to, parcel.from + start, bytes);
    } else {
        tcc_push_bytes<tcc_f8e4m3, 1>(to, parcel.from + start, bytes);
    }
    tcc_fence_system();
    tcc_sync_warp();
    uint32_t *pushed = peers.own_flags + tcc_flag_index(peers, TCC_ROW_PUSHED, member);
    if (leads && tcc_atomic_add(pushed, 1) == gather.chunks - 1) {
        tcc_fence_system();
        tcc_put(pushed, 0u);
        tcc_signal(peers.flags[member] + tcc_flag_index(peers, TCC_ROW_ARRIVED, peers.position), tcc_epoch(peers));
    }
    return true;
}

TCC_INLINE void tcc_await_slot(const tcc_peers &peers, int slot) {
    tcc_await_member(peers, TCC_ROW_ARRIVED, slot, tcc_epoch(peers));
}

/* For a kernel with no warps set aside for pushing: a whole warp pushes for as long as it would have to wait. */
TCC_INLINE void tcc_push_until_arrival(const tcc_gather &gather, int slot) {
    const tcc_peers &peers = gather.peers;
    const uint32_t *flag = peers.own_flags + tcc_flag_index(peers, TCC_ROW_ARRIVED, slot);
    const bool leads = threadIdx.x % 32 == 0;
    while (!tcc_shuffle_word(leads && tcc_peek(flag, tcc_epoch(peers)), 0) && tcc_push_chunk(gather)) continue;
    if (leads) tcc_await_slot(peers, slot);
}

#endif
