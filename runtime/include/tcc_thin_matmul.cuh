/* Products of at most 16 tokens with weights, whose time is that of reading the weights once.
 *
 * A block takes 8 * tiles *units* of two weight rows each, one on either *side*, so that an epilogue can combine two
 * results. Its warps take turns along k, in batches. A batch's weights go straight to registers, as they lie in memory,
 * and its part of x to the warp's own shared memory. In each step of a batch, a lane has one *chunk* of each of its
 * rows: usually 16 bytes. It widens that in *pieces* of eight weights, and multiplies them on the tensor cores.
 *
 * The generated problem P has the sizes, and these functions:
 *   source_of(block, side, unit)       where a row lies; the next tiles - 1 follow it
 *   fetch_row(source, row)             what a whole row shares, such as its scale
 *   fetch_chunk(source, row, chunk)
 *   widen(shared, raw, row, chunk, piece)
 *   x_address(token, k)                if it `copies_x`, and otherwise:
 *   x(token, k, kept, results)         `x_width` elements, given what take_totals has kept for the token
 *   take_totals(token, across, keeps, kept)
 *   finish(block, token, unit, sums) */
#ifndef TCC_THIN_MATMUL_CUH
#define TCC_THIN_MATMUL_CUH

#include "tcc_kernels.cuh"

#include <tcc_hopper_ptx.cuh>

/* Eight weights. 16-bit ones stand in pairs whose k differ by the problem's `pair_distance`. */
template <class T> struct tcc_piece {
    static_assert(sizeof(T) > 1, "fp8 is widened first");
    uint32_t words[2 * sizeof(T)];
};

template <class T> TCC_INLINE tcc_piece<T> tcc_piece_of(const float (&weights)[8]) {
    tcc_piece<T> piece;
#pragma unroll
    for (unsigned i = 0; i < 2 * sizeof(T); i++) {
        if constexpr (tcc_same<T, float>)
            piece.words[i] = __float_as_uint(weights[i]);
        else
            piece.words[i] = tcc_narrow_pair<T>(weights[2 * i], weights[2 * i + 1]);
    }
    return piece;
}

/* Narrow floats are widened in twos, so two calls for one pair cost one conversion. */
template <int LANE, class T, int N> TCC_INLINE tcc_value<T> tcc_lane(tcc_pack<T, N> pack) {
    constexpr int count = N > 1 ? 2 : 1, first = LANE / count * count * sizeof(T);
    tcc_pack<T, count> part;
#pragma unroll
    for (unsigned i = 0; i < sizeof part / 4; i++) part.words[i] = pack.words[first / 4 + i] >> first % 4 * 8;
    tcc_value<T> values[count];
    tcc_unpack(part, values);
    return values[LANE % count];
}

/* A lane and the next, as a pair of T, which holds every value of theirs. */
template <class T, int LANE, class From, int N> TCC_INLINE uint32_t tcc_lane_pair(tcc_pack<From, N> pack) {
    const uint32_t bits = pack.words[LANE * sizeof(From) / 4] >> LANE * sizeof(From) % 4 * 8;
    if constexpr (tcc_same<T, From>)
        return bits;
    else if constexpr (tcc_same<T, tcc_f16> && tcc_same<From, tcc_f8e4m3>)
        return tcc_e4m3x2_to_f16x2(bits);
    else
        return tcc_narrow_pair<T>(tcc_lane<LANE>(pack), tcc_lane<LANE + 1>(pack));
}

/* Each rounds once, and the sign of a zero is right. */
template <class T> TCC_INLINE uint32_t tcc_twice(float x) { return tcc_narrow_pair<T>(x, x); }
template <class T> TCC_INLINE uint32_t tcc_mul_pairs(uint32_t a, uint32_t b) {
    return tcc_fma_pairs<T>(a, b, 0x80008000u);
}
template <class T> TCC_INLINE uint32_t tcc_add_pairs(uint32_t a, uint32_t b) {
    return tcc_fma_pairs<T>(b, tcc_same<T, tcc_bf16> ? 0x3f803f80u : 0x3c003c00u, a);
}
template <class T> TCC_INLINE uint32_t tcc_sub_pairs(uint32_t a, uint32_t b) {
    return tcc_fma_pairs<T>(b, tcc_same<T, tcc_bf16> ? 0xbf80bf80u : 0xbc00bc00u, a);
}

/* (the low BITS of each half of `word` ^ FLIP) + addend. The bits become the low mantissa of 128 in bf16, or of 1024 in
 * f16, where a unit is 1. That takes no conversion. */
template <class T, int BITS, uint32_t FLIP> TCC_INLINE uint32_t tcc_field_pair(uint32_t word, int addend) {
    constexpr bool is_bf16 = tcc_same<T, tcc_bf16>;
    const uint32_t biased =
        tcc_and_xor(word, ((1u << BITS) - 1) * 0x10001, ((is_bf16 ? 0x4300 : 0x6400) | FLIP) * 0x10001);
    return tcc_add_pairs<T>(biased, tcc_twice<T>((float)(addend - (is_bf16 ? 128 : 1024))));
}

/* The same for one field from bit SHIFT on. Within its half it stays in place, under a float whose unit is there. */
template <int SHIFT, int BITS, uint32_t FLIP> TCC_INLINE float tcc_field(uint32_t word, int addend) {
    constexpr int at = SHIFT % 16;
    const uint32_t biased = tcc_and_xor(word >> (SHIFT - at), ((1u << BITS) - 1) << at, (150 - at) << 23 | FLIP << at);
    return __uint_as_float(biased) + (float)(addend - (1 << (23 - at)));
}

template <class P> struct tcc_thin {
    typedef typename P::T T;
    static constexpr bool is_f32 = tcc_same<T, float>, copies_x = P::copies_x != 0;
    static constexpr unsigned tokens = P::tokens, tiles = P::tiles, steps = P::steps, units = 8 * tiles;
    static constexpr unsigned chunk_size = P::run * P::folds, chunks = (P::depth + chunk_size - 1) / chunk_size;
    static constexpr unsigned batch_chunks = 4 * steps, batches = (chunks + batch_chunks - 1) / batch_chunks;

    /* x is staged in slots of 16 bytes. A token's are in the order (step, slot of a chunk, lane % 4), and padded so
     * that two tokens fill the banks. Afterwards the warp's sums take their place. */
    static constexpr unsigned slot_size = 16 / sizeof(T), chunk_slots = chunk_size / slot_size;
    static constexpr unsigned token_slots = batch_chunks * chunk_slots, x_pitch = 16 * (token_slots | 4);
    static constexpr unsigned sum_pitch = 2 * units + 4;
    static constexpr unsigned warp_bytes = tokens * (x_pitch > 4 * sum_pitch ? x_pitch : 4 * sum_pitch);
    static constexpr unsigned kept_at = 16 + 16 * P::warps,
                              warps_at = kept_at + (tokens * P::kept_bytes + 15) / 16 * 16;
    static_assert(warps_at + P::warps * warp_bytes == P::shared_bytes, "the compiler lays shared memory out alike");

    /* A lane's sums for one tile: mma's fragments for eight tokens each, or in f32 its own part for every token. */
    static constexpr unsigned groups = is_f32 ? tokens : (tokens + 7) / 8;
    float sums[tiles][groups][is_f32 ? 2 : 4];
    typename P::source sources[2];
    typename P::row_data rows[2][tiles];
    typename P::chunk_data raw[2][tiles][steps];

    static TCC_METHOD unsigned lane() { return threadIdx.x % 32; }
    static TCC_METHOD char *memory_of(unsigned warp) { return tcc_shared() + warps_at + warp * warp_bytes; }
    static TCC_METHOD char *kept_for(unsigned token) { return tcc_shared() + kept_at + token * P::kept_bytes; }
    static TCC_METHOD bool has_step(unsigned batch, unsigned step) {
        return chunks % batch_chunks == 0 || batch * batch_chunks + 4 * step < chunks;
    }
    static TCC_METHOD bool has_chunk(uint64_t chunk) { return chunks % 4 == 0 || chunk < chunks; }
    static TCC_METHOD uint64_t chunk_of(unsigned batch, unsigned step) {
        return (uint64_t)(batch * batch_chunks + lane() % 4) + 4 * step;
    }

    /* A chunk is `folds` runs of k that lie `fold_distance` apart, as when a byte holds weights of both halves of a
     * row. */
    static TCC_METHOD unsigned k_of(unsigned chunk, unsigned element) {
        if constexpr (P::folds == 1) {
            return chunk * P::run + element;
        } else {
            constexpr unsigned runs = P::fold_distance / P::run;
            return (chunk / runs * P::folds + element / P::run) * P::fold_distance + chunk % runs * P::run +
                   element % P::run;
        }
    }

    TCC_METHOD void fetch_batch(const P &p, unsigned batch) {
#pragma unroll
        for (unsigned i = 0; i < 2 * tiles; i++) {
#pragma unroll
            for (unsigned step = 0; step < steps; step++) {
                const auto &source = sources[i % 2];
                const uint64_t chunk = chunk_of(batch, step);
                raw[i % 2][i / 2][step] = {};
                if (has_step(batch, step) && has_chunk(chunk))
                    raw[i % 2][i / 2][step] = p.fetch_chunk(source, source.row + i / 2, chunk);
            }
        }
    }

    static TCC_METHOD void stage_slot(const P &p, unsigned token, unsigned k, T *to) {
        constexpr bool ragged = P::depth % (batch_chunks * chunk_size) != 0;
        if constexpr (copies_x) {
            const bool inside = !ragged || k < P::depth;
            tcc_copy_async(to, p.x_address(token, inside ? k : 0), inside ? 16 : 0);
        } else {
#pragma unroll
            for (unsigned i = 0; i < slot_size; i += P::x_width) {
                tcc_pack<T, P::x_width> results[1] = {};
                if (!ragged || k + i < P::depth) p.x(token, k + i, kept_for(token), results);
                tcc_store_shared(to + i, results[0]);
            }
        }
    }

    static TCC_METHOD void stage_batch(const P &p, unsigned batch) {
        constexpr unsigned across = token_slots < 32 ? token_slots : 32;
#pragma unroll
        for (unsigned first = 0; first < token_slots; first += across) {
            const unsigned slot = first + lane() % across, step = slot / (4 * chunk_slots);
            const unsigned k = k_of(batch * batch_chunks + 4 * step + slot % 4, slot / 4 % chunk_slots * slot_size);
#pragma unroll(copies_x ? 1 : 2)
            for (unsigned token = lane() / across; token < tokens; token += 32 / across)
                stage_slot(p, token, k, (T *)(memory_of(threadIdx.x / 32) + token * x_pitch + 16 * slot));
        }
        if constexpr (copies_x) tcc_commit_copies();
    }

    /* This lane's piece of x, in the order of the weights. */
    static TCC_METHOD tcc_piece<T> staged(unsigned token, unsigned step, unsigned piece) {
        constexpr unsigned slots = 8 / slot_size;
        const char *first = memory_of(threadIdx.x / 32) + token * x_pitch + 16 * (lane() % 4);
        tcc_piece<T> x;
#pragma unroll
        for (unsigned i = 0; i < slots; i++)
            tcc_read_words<TCC_SHARED, 16>(first + 64 * (step * chunk_slots + piece * slots + i), x.words + 4 * i);
        if constexpr (P::pair_distance == 1) {
            return x;
        } else {
            constexpr unsigned b = P::pair_distance / 2, c = 3 - b; /* the first word's partner, and the other pair's */
            return {{tcc_low_halves(x.words[0], x.words[b]), tcc_high_halves(x.words[0], x.words[b]),
                     tcc_low_halves(x.words[c], x.words[3]), tcc_high_halves(x.words[c], x.words[3])}};
        }
    }

    TCC_METHOD tcc_piece<T> widened(const P &p, unsigned side, unsigned tile, unsigned batch, unsigned step,
                                    unsigned piece) const {
        const uint64_t chunk = chunk_of(batch, step);
        if (!has_chunk(chunk)) return {};
        return p.widen(rows[side][tile], raw[side][tile][step], sources[side].row + tile, chunk, piece);
    }

    /* Which eight values of k a piece has does not matter to mma, so long as x and the weights have the same. */
    TCC_METHOD void multiply_piece(const P &p, unsigned batch, unsigned step, unsigned piece) {
        tcc_piece<T> x[groups];
#pragma unroll
        for (unsigned i = 0; i < groups; i++) x[i] = staged(min(8 * i + lane() / 4, tokens - 1), step, piece);
#pragma unroll
        for (unsigned tile = 0; tile < tiles; tile++) {
            const tcc_piece<T> a = widened(p, 0, tile, batch, step, piece), b = widened(p, 1, tile, batch, step, piece);
#pragma unroll
            for (unsigned i = 0; i < 2 * groups; i++) {
                const unsigned at = i % 2 * 2;
                const uint32_t weights[4] = {a.words[at], b.words[at], a.words[at + 1], b.words[at + 1]};
                tcc_mma<T>(sums[tile][i / 2], weights, x[i / 2].words[at], x[i / 2].words[at + 1]);
            }
        }
    }

    TCC_METHOD void multiply_f32_piece(const P &p, unsigned batch, unsigned step, unsigned piece) {
        tcc_piece<T> weights[2 * tiles];
#pragma unroll
        for (unsigned i = 0; i < 2 * tiles; i++) weights[i] = widened(p, i % 2, i / 2, batch, step, piece);
#pragma unroll
        for (unsigned token = 0; token < tokens; token++) {
            const tcc_piece<T> x = staged(token, step, piece);
#pragma unroll
            for (unsigned i = 0; i < 2 * tiles; i++) {
                float &sum = sums[i / 2][token][i % 2];
#pragma unroll
                for (unsigned k = 0; k < 8; k++)
                    sum += __uint_as_float(weights[i].words[k]) * __uint_as_float(x.words[k]);
            }
        }
    }

    TCC_METHOD void multiply_batch(const P &p, unsigned batch) {
#pragma unroll
        for (unsigned step = 0; step < steps; step++) {
            if (!has_step(batch, step)) break;
#pragma unroll
            for (unsigned piece = 0; piece < chunk_size / 8; piece++) {
                if constexpr (is_f32)
                    multiply_f32_piece(p, batch, step, piece);
                else
                    multiply_piece(p, batch, step, piece);
            }
        }
    }

    static TCC_METHOD float *sum_at(unsigned warp, unsigned token, unsigned side, unsigned unit) {
        return (float *)memory_of(warp) + token * sum_pitch + side * units + unit % tiles * 8 + unit / tiles;
    }

    /* In f32 four lanes have parts of each sum. Even ones add up the first side's, and odd ones the second's. */
    TCC_METHOD void leave_sums() const {
        const unsigned warp = threadIdx.x / 32, side = lane() % 2;
#pragma unroll
        for (unsigned i = 0; i < tiles * groups; i++) {
            const unsigned group = i % groups, unit = lane() / 4 * tiles + i / groups;
            const auto &own = sums[i / groups][group];
            if constexpr (is_f32) {
                float sum = (side ? own[1] : own[0]) + tcc_shuffle_xor(side ? own[0] : own[1], 1);
                sum += tcc_shuffle_xor(sum, 2);
                if (lane() % 4 < 2) tcc_put_shared(sum_at(warp, group, side, unit), sum);
            } else {
#pragma unroll
                for (unsigned e = 0; e < 4; e++) {
                    const unsigned token = 8 * group + lane() % 4 * 2 + e % 2;
                    if (token < tokens) tcc_put_shared(sum_at(warp, token, e / 2, unit), own[e]);
                }
            }
        }
    }

    /* The warps' sums are added in their order, so bits repeat. */
    static TCC_METHOD void finish(const P &p) {
        for (unsigned item = threadIdx.x; item < tokens * units; item += 32 * P::warps) {
            float totals[2] = {};
#pragma unroll
            for (unsigned i = 0; i < 2 * P::warps; i++)
                totals[i % 2] += tcc_get_shared(sum_at(i / 2, item / units, i % 2, item % units));
            p.finish(blockIdx.x, item / units, item % units, totals);
        }
    }
};

template <class P> TCC_INLINE void tcc_thin_matmul(const P &p) {
    typedef tcc_thin<P> K;
    K kernel = {};
    unsigned batch = threadIdx.x / 32;
#pragma unroll
    for (unsigned side = 0; side < 2; side++) {
        const auto &source = kernel.sources[side] = p.source_of(blockIdx.x, side, K::lane() / 4 * K::tiles);
#pragma unroll
        for (unsigned tile = 0; tile < K::tiles; tile++)
            kernel.rows[side][tile] = p.fetch_row(source, source.row + tile);
    }
    /* In a dependent launch, the first loads overlap the end of the kernel before. ptxas would move them past the wait,
     * and the later ones to where they are used, but it cannot tell that these conditions hold. */
    const unsigned batches = K::batches + blockDim.x - 32 * P::warps;
    if (batch < batches) kernel.fetch_batch(p, batch);
    tcc_await_predecessor(); /* sync: the kernel before is over */
    tcc_release_successor();
    if constexpr (P::kept_bytes > 0) {
        const unsigned token = threadIdx.x / P::token_threads, across = threadIdx.x % P::token_threads;
        if (P::token_threads > 32 || threadIdx.x / 32 * 32 < K::tokens * P::token_threads)
            p.take_totals(min(token, K::tokens - 1), across, token < K::tokens && across == 0, K::kept_for(token));
        tcc_sync_block(); /* sync: the totals are kept */
    }
    for (K::stage_batch(p, batch); batch < batches;) {
        if constexpr (K::copies_x) tcc_await_copies<0>(); /* sync: this lane's copies have landed */
        tcc_sync_warp();                                  /* sync: x is staged */
        kernel.multiply_batch(p, batch);
        tcc_sync_warp(); /* sync: x is read */
        if ((batch += P::warps) < K::batches) {
            K::stage_batch(p, batch);
            kernel.fetch_batch(p, batch);
        }
    }
    kernel.leave_sums();
    tcc_sync_block(); /* sync: the sums are left */
    K::finish(p);
}

#endif
