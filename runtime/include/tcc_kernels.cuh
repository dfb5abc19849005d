/* What generated kernels are made of: accumulators, their reduction across threads and blocks, transposed tiles, and
 * rows that wait on chip. Every order of combination is fixed, so results repeat bit for bit. */
#ifndef TCC_KERNELS_CUH
#define TCC_KERNELS_CUH

#include "tcc_math.cuh"

#include <math.h>
#include <string.h>

/* The tables after the kernels leave out the fields that are zero. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#define TCC_METHOD __device__ __forceinline__

/* Accumulators start empty. `add` takes an element and `merge` another accumulator; both return the new one. */

template <class T> struct tcc_sum {
    T total = 0;
    TCC_METHOD tcc_sum add(T x) const { return {tcc_add(total, x)}; }
    TCC_METHOD tcc_sum merge(tcc_sum other) const { return add(other.total); }
    TCC_METHOD T first() const { return total; }
};

template <class T> TCC_INLINE constexpr T tcc_lowest() {
    if constexpr (tcc_same<T, float>)
        return -INFINITY;
    else
        return (T)(sizeof(T) == 8 ? INT64_MIN : INT32_MIN);
}

template <class T> TCC_INLINE constexpr T tcc_highest() {
    if constexpr (tcc_same<T, float>)
        return INFINITY;
    else
        return (T)(sizeof(T) == 8 ? INT64_MAX : INT32_MAX);
}

/* A maximum or a minimum. Its key is greater the more extreme it is, NaN most of all, and is never less than the 0
 * that counters start with. */
template <class T, bool GREATEST> struct tcc_extreme {
    T best = GREATEST ? tcc_lowest<T>() : tcc_highest<T>();
    TCC_METHOD tcc_extreme add(T x) const { return {GREATEST ? tcc_max(best, x) : tcc_min(best, x)}; }
    TCC_METHOD tcc_extreme merge(tcc_extreme other) const { return add(other.best); }
    TCC_METHOD T first() const { return best; }
    TCC_METHOD uint32_t key() const {
        if constexpr (tcc_same<T, float>)
            return (uint32_t)tcc_order_key(GREATEST ? best : -best) ^ 0x80000000u;
        else
            return (uint32_t)(GREATEST ? best : ~best) ^ 0x80000000u;
    }
    static TCC_METHOD tcc_extreme from_key(uint32_t key) {
        int32_t ordered = (int32_t)(key ^ 0x80000000u);
        if constexpr (tcc_same<T, float>)
            return {GREATEST ? tcc_from_key(ordered) : -tcc_from_key(ordered)};
        else
            return {GREATEST ? ordered : ~ordered};
    }
};
template <class T> using tcc_maximum = tcc_extreme<T, true>;
template <class T> using tcc_minimum = tcc_extreme<T, false>;

/* The lowest position wins a tie, and NaN is greatest. */
template <class T, class Position> struct tcc_argmax {
    T best = tcc_lowest<T>();
    Position position = tcc_highest<Position>();
    TCC_METHOD tcc_argmax add(T x, int64_t at) const { return merge({x, (Position)at}); }
    TCC_METHOD tcc_argmax merge(tcc_argmax other) const {
        bool own_nan = best != best, other_nan = other.best != other.best;
        bool ties = other.best == best || (own_nan && other_nan);
        bool loses = ties ? other.position < position : other.best > best || other_nan;
        return {loses ? other.best : best, loses ? other.position : position};
    }
    TCC_METHOD int64_t first() const { return position == tcc_highest<Position>() ? 0 : position; }
    TCC_METHOD T second() const { return best; }
};

/* The mean and the sum of squared deviations from it, without the cancellation of summing squares. */
struct tcc_welford {
    float count = 0, mean = 0, squares = 0;
    TCC_METHOD tcc_welford add(float x) const {
        float step = x - mean, moved = fmaf(step, 1.0f / (count + 1), mean);
        return {count + 1, moved, fmaf(step, x - moved, squares)};
    }
    TCC_METHOD tcc_welford merge(tcc_welford other) const {
        if (count == 0 || other.count == 0) return count == 0 ? other : *this;
        float both = count + other.count, share = other.count / both, step = other.mean - mean;
        return {both, fmaf(step, share, mean), fmaf(step * share, step * count, squares + other.squares)};
    }
    TCC_METHOD float first() const { return mean; }
    TCC_METHOD float second() const { return squares; }
};

/* The maximum m and the sum of exp(x - m), in one pass and with one exp for each element. */
struct tcc_max_sum_exp {
    float best = -INFINITY, total = 0;
    TCC_METHOD tcc_max_sum_exp add(float x) const { return merge({x, 1}); }
    TCC_METHOD tcc_max_sum_exp merge(tcc_max_sum_exp other) const {
        if (other.best == -INFINITY) return *this;
        float ratio = expf(-fabsf(other.best - best));
        bool rises = other.best > best;
        return {tcc_max(best, other.best), fmaf(rises ? total : other.total, ratio, rises ? other.total : total)};
    }
    TCC_METHOD float first() const { return best; }
    TCC_METHOD float second() const { return best == INFINITY ? NAN : total; }
};

template <class A> struct tcc_words {
    static constexpr int count = sizeof(A) / 4;
    uint32_t words[count];
};

template <class To, class From> TCC_INLINE To tcc_same_bits(const From &from) {
    To to;
    memcpy((void *)&to, &from, sizeof to);
    return to;
}

/* Accumulators lie in memory word by word, `pitch` words apart, so that a warp's accesses are dense. */
template <tcc_memory M, class A> TCC_INLINE void tcc_put_words(uint32_t *to, uint64_t pitch, A accumulator) {
    tcc_words<A> bits = tcc_same_bits<tcc_words<A>>(accumulator);
#pragma unroll
    for (int i = 0; i < bits.count; i++) {
        if constexpr (M == TCC_SHARED)
            tcc_put_shared(to + i * pitch, bits.words[i]);
        else
            tcc_put(to + i * pitch, bits.words[i]);
    }
}

template <tcc_memory M, class A> TCC_INLINE A tcc_get_words(const uint32_t *from, uint64_t pitch) {
    tcc_words<A> bits;
#pragma unroll
    for (int i = 0; i < bits.count; i++) bits.words[i] = tcc_only_element(tcc_load_from<M, 1>(from + i * pitch));
    return tcc_same_bits<A>(bits);
}

/* Shared memory begins with a flag, and then has room for reductions. */
TCC_INLINE uint32_t *tcc_scratch() { return (uint32_t *)(tcc_shared() + 16); }

/* Across the lanes that differ in the bits from FIRST up to END. Both partners merge in the same order. */
template <int FIRST, int END, class A> TCC_INLINE A tcc_reduce_lanes(A own) {
#pragma unroll
    for (int bit = FIRST; bit < END; bit *= 2) {
        tcc_words<A> bits = tcc_same_bits<tcc_words<A>>(own);
#pragma unroll
        for (int i = 0; i < bits.count; i++) bits.words[i] = tcc_shuffle_xor(bits.words[i], bit);
        A other = tcc_same_bits<A>(bits);
        bool is_upper = threadIdx.x & bit;
        A lower = is_upper ? other : own, upper = is_upper ? own : other;
        own = lower.merge(upper);
    }
    return own;
}

/* Across each run of COUNT threads, all of which get the result. The whole block takes part. */
template <int COUNT, int THREADS, class A> TCC_INLINE A tcc_reduce_row(A own) {
    own = tcc_reduce_lanes<1, (COUNT < 32 ? COUNT : 32)>(own);
    if constexpr (COUNT > 32) {
        constexpr unsigned warps = COUNT / 32;
        const unsigned warp = threadIdx.x / 32;
        if (threadIdx.x % 32 == 0) tcc_put_words<TCC_SHARED>(tcc_scratch() + warp, THREADS / 32, own);
        tcc_sync_block();
        own = tcc_get_words<TCC_SHARED, A>(tcc_scratch() + warp / warps * warps + threadIdx.x % warps, THREADS / 32);
        tcc_sync_block();
        own = tcc_reduce_lanes<1, warps>(own);
    }
    return own;
}

/* Combines the PARTS partials of one of ELEMENTS results, which lie as [word][part][element]. Threads that are WIDTH
 * apart share the work, and the first WIDTH threads get the results. */
template <int WIDTH, int THREADS, class A>
TCC_INLINE A tcc_reduce_partials(const uint32_t *partials, uint64_t element, uint64_t elements, unsigned parts) {
    A own;
    if (element < elements) {
#pragma unroll 4
        for (unsigned part = threadIdx.x / WIDTH; part < parts; part += THREADS / WIDTH)
            own = own.merge(tcc_get_words<TCC_COHERENT, A>(partials + part * elements + element, parts * elements));
    }
    if constexpr (WIDTH == 1) {
        own = tcc_reduce_row<THREADS, THREADS>(own);
    } else if constexpr (WIDTH < THREADS) {
        constexpr unsigned step = WIDTH < 32 ? 32 : WIDTH;
        own = tcc_reduce_lanes<WIDTH, 32>(own);
        tcc_put_words<TCC_SHARED>(tcc_scratch() + threadIdx.x, THREADS, own);
        tcc_sync_block();
        for (unsigned other = threadIdx.x + step; threadIdx.x < WIDTH && other < THREADS; other += step)
            own = own.merge(tcc_get_words<TCC_SHARED, A>(tcc_scratch() + other, THREADS));
        tcc_sync_block();
    }
    return own;
}

/* Reads a key that blocks have raised with tcc_atomic_max, and leaves it zero for the next launch. */
template <class A> TCC_INLINE A tcc_take_key(uint32_t *key) {
    A total = A::from_key(tcc_get_coherent(key));
    tcc_put(key, 0u);
    return total;
}

/* True in the block that arrives last, which then sees all that the others wrote. The counter is left zero. */
TCC_INLINE bool tcc_is_last_block(uint32_t *counter, unsigned blocks) {
    uint32_t *flag = (uint32_t *)tcc_shared();
    tcc_fence_device();
    tcc_sync_block();
    if (threadIdx.x == 0) {
        bool last = tcc_atomic_add(counter, 1u) == blocks - 1;
        tcc_fence_device();
        if (last) tcc_put(counter, 0u);
        tcc_put_shared(flag, (uint32_t)last);
    }
    tcc_sync_block();
    if (!tcc_get_shared(flag)) return false;
    tcc_fence_device();
    return true;
}

/* Moves e5m2 values without saturating them, since a copy must keep an infinity. */
template <int N> TCC_INLINE tcc_pack<tcc_f8e5m2, N> tcc_repack_unrounded(const float (&in)[N]) {
    tcc_pack<tcc_f8e5m2, N> pack = {};
#pragma unroll
    for (int i = 0; i < N; i++) pack.words[i / 4] |= (tcc_pack_one<tcc_f16>(in[i]).words[0] >> 8 & 0xffu) << i % 4 * 8;
    return pack;
}

/* ROWS rows of PITCH elements in shared memory. On one side threads move WIDTH neighbours in a row, and on the other
 * DEPTH neighbours in a column. Each group of DEPTH rows is skewed, so that neither side has a bank conflict. */
template <class T, int ROWS, int PITCH, int WIDTH, int DEPTH> struct tcc_tile {
    static constexpr int groups = ROWS / DEPTH;
    static constexpr int least_skew = WIDTH * sizeof(T) < 4 ? 4 : WIDTH * sizeof(T);
    static constexpr int skew = 128 / groups < least_skew ? least_skew : 128 / groups;
    char *base;

    TCC_METHOD T *at(unsigned row, unsigned column) const {
        return (T *)(base + row / DEPTH * skew) + row * PITCH + column;
    }
    TCC_METHOD tcc_pack<T, DEPTH> take_column(unsigned row, unsigned column) const {
        tcc_pack<T, DEPTH> pack = {};
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            tcc_pack<T, 1> one = tcc_load_shared<1>(at(row, column) + i * PITCH);
            pack.words[i * sizeof(T) / 4] |= one.words[0] << i * sizeof(T) % 4 * 8;
            if constexpr (sizeof(T) == 8) pack.words[2 * i + 1] = one.words[1];
        }
        return pack;
    }
    TCC_METHOD void put_column(unsigned row, unsigned column, tcc_pack<T, DEPTH> pack) const {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            tcc_pack<T, 1> one;
            one.words[0] = pack.words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
            if constexpr (sizeof(T) == 8) one.words[1] = pack.words[2 * i + 1];
            tcc_store_shared(at(row, column) + i * PITCH, one);
        }
    }
};

/* A thread's part of a row, between passes: the first IN_REGISTERS steps in registers, and the rest in shared memory.
 * Where some are in registers, the loop over the steps must be unrolled. */
template <class T, int WIDTH, int IN_REGISTERS, int THREADS> struct tcc_held_row {
    char *base;
    tcc_pack<T, WIDTH> held[IN_REGISTERS ? IN_REGISTERS : 1];

    TCC_METHOD T *slot(unsigned step) const {
        return (T *)base + ((step - IN_REGISTERS) * THREADS + threadIdx.x) * WIDTH;
    }
    TCC_METHOD void keep(int step, tcc_pack<T, WIDTH> pack) {
        if (step < IN_REGISTERS)
            held[IN_REGISTERS ? step : 0] = pack;
        else
            tcc_store_shared(slot(step), pack);
    }
    TCC_METHOD tcc_pack<T, WIDTH> at(int step) const {
        return step < IN_REGISTERS ? held[IN_REGISTERS ? step : 0] : tcc_load_shared<WIDTH>(slot(step));
    }
};

#endif
