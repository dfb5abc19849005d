/* Sorts rows into tiles by their groups, and moves them to their slots and back. ir/grouped.h describes the table.
 *
 * A warp takes one group and one part of the rows. A first launch counts, and a second gives out the slots, in the
 * order of the rows, so nothing depends on which warp comes first. The generated problem P has the sizes, and the
 * pointers groups(), counts() and table(). */
#ifndef TCC_ROUTING_CUH
#define TCC_ROUTING_CUH

#include "tcc_kernels.cuh"
#include "tcc_peers.cuh"

enum { TCC_PADDING_SLOT = -1, TCC_UNUSED_SLOT = -2 };

TCC_INLINE int tcc_warp_number() { return (int)(blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32); }

TCC_INLINE int tcc_warp_total(int own) {
#pragma unroll
    for (int mask = 16; mask; mask /= 2) own += tcc_shuffle_xor(own, mask);
    return own;
}

template <class P> TCC_INLINE void tcc_count_groups(const P &p) {
    const int warp = tcc_warp_number(), first = warp % P::parts * P::part_rows;
    if (warp >= P::group_count * P::parts) return;
    int count = 0;
#pragma unroll 8
    for (int row = first + (int)threadIdx.x % 32; row < min(first + P::part_rows, P::rows); row += 32)
        count += tcc_fetch_one(p.groups() + row) == warp / P::parts;
    count = tcc_warp_total(count);
    if (threadIdx.x % 32 == 0) tcc_put(p.counts() + warp, count);
}

template <class P> TCC_INLINE int tcc_rows_before(const P &p, int group, int part) {
    int count = 0;
#pragma unroll 8
    for (int i = 0; i < part; i++) count += tcc_fetch_one(p.counts() + group * P::parts + i);
    return count;
}

template <class P> TCC_INLINE int tcc_whole_tiles(int rows) {
    return (rows + P::tile_rows - 1) / P::tile_rows * P::tile_rows;
}

/* Slots [first, end) are empty, and the warps of one group share out the work. */
template <class P> TCC_INLINE void tcc_mark_slots(const P &p, int first, int end, int mark, int part) {
    for (int slot = first + part * 32 + (int)threadIdx.x % 32; slot < end; slot += 32 * P::parts)
        tcc_put(p.table() + P::rows_at + slot, mark);
}

template <class P> TCC_INLINE void tcc_mark_tiles(const P &p, int first, int end, int group, int part) {
    for (int tile = first / P::tile_rows + part * 32 + (int)threadIdx.x % 32; tile < end / P::tile_rows;
         tile += 32 * P::parts)
        tcc_put(p.table() + P::groups_at + tile, group);
}

template <class P> TCC_INLINE void tcc_assign_slots(const P &p) {
    const int group = tcc_warp_number() / P::parts, part = tcc_warp_number() % P::parts, lane = (int)threadIdx.x % 32;
    if (group >= P::group_count) return;
    int start = 0;
    for (int earlier = lane; earlier < group; earlier += 32)
        start += tcc_whole_tiles<P>(tcc_rows_before(p, earlier, P::parts));
    start = tcc_warp_total(start);
    const int count = tcc_rows_before(p, group, P::parts), end = start + tcc_whole_tiles<P>(count);
    int next = start + tcc_rows_before(p, group, part);
#pragma unroll 4
    for (int first = part * P::part_rows; first < min((part + 1) * P::part_rows, P::rows); first += 32) {
        const int row = first + lane;
        const int64_t chosen = row < P::rows ? tcc_fetch_one(p.groups() + row) : P::group_count;
        const uint32_t matches = tcc_or_lanes((uint32_t)(chosen == group) << lane);
        const int slot = next + __popc(matches & ((1u << lane) - 1));
        if (chosen == group) tcc_put(p.table() + row, slot), tcc_put(p.table() + P::rows_at + slot, row);
        if (!group && row < P::rows && (chosen < 0 || chosen >= P::group_count)) tcc_put(p.table() + row, -1);
        next += __popc(matches);
    }
    tcc_mark_slots(p, start + count, end, TCC_PADDING_SLOT, part);
    tcc_mark_tiles(p, start, end, group, part);
    if (!part && !lane) tcc_put(p.table() + P::starts_at + group, start);
    if (group < P::group_count - 1) return;
    if (!part && !lane) tcc_put(p.table() + P::starts_at + P::group_count, end);
    tcc_mark_slots(p, end, P::slots, TCC_UNUSED_SLOT, part);
    tcc_mark_tiles(p, end, P::slots, -1, part);
}

TCC_INLINE void tcc_await_count(const tcc_peers &peers, const uint32_t *counter, uint32_t count) {
    tcc_await(counter, count, peers.alarm, peers.timeout_ms);
}

/* By a warp, with so many loads in flight as divide the row, up to four. Without a source, the row becomes zeros. */
template <int BYTES> TCC_INLINE void tcc_move_row(void *to, const void *from) {
    typedef tcc_f8e4m3 byte;
    constexpr int each = BYTES % 16 == 0 ? 16 : BYTES % 4 == 0 ? 4 : 1, span = 32 * each;
    constexpr int in_flight = BYTES % (4 * span) == 0 ? 4 : BYTES % (2 * span) == 0 ? 2 : 1;
#pragma unroll 1
    for (int at = (int)threadIdx.x % 32 * each; at < BYTES; at += in_flight * span) {
        tcc_pack<byte, each> held[in_flight] = {};
#pragma unroll
        for (int i = 0; i < in_flight && from; i++)
            held[i] = tcc_load_coherent<each>((const byte *)from + at + i * span);
#pragma unroll
        for (int i = 0; i < in_flight; i++) tcc_store((byte *)to + at + i * span, held[i]);
    }
}

/* Row i of to() is row sources()[i] / each of from(). */
template <class P> TCC_INLINE void tcc_move_rows(const P &p) {
    const int64_t row = tcc_warp_number();
    const int source = row < P::rows ? tcc_fetch_one(p.sources() + row) : TCC_UNUSED_SLOT;
    if (source == TCC_UNUSED_SLOT) return;
    tcc_move_row<P::row_bytes>((char *)p.to() + row * P::row_bytes,
                               source < 0 ? nullptr
                                          : (const char *)p.from() + (int64_t)(source / P::each) * P::row_bytes);
}

#endif
