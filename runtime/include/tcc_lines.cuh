/* Scans and sorts. The generated problem P has `lines` of `length` elements of type T. It gives them by
 * value(line, column, results), and takes the results by put_value(line, column, pack). For a sort it has the same for
 * positions. The order of every combination is fixed, so results repeat bit for bit. */
#ifndef TCC_LINES_CUH
#define TCC_LINES_CUH

#include "tcc_kernels.cuh"

template <class T> struct tcc_product {
    T total = 1;
    TCC_METHOD tcc_product add(T x) const {
        if constexpr (tcc_same<T, float>)
            return {__fmul_rn(total, x)};
        else
            return {tcc_mul(total, x)};
    }
    TCC_METHOD tcc_product merge(tcc_product other) const { return add(other.total); }
    TCC_METHOD T first() const { return total; }
};

/* That of the thread whose number differs in `bit`. The whole block takes part. */
template <unsigned THREADS, class A> TCC_INLINE A tcc_trade(A own, unsigned bit) {
    if (bit >= 32) {
        tcc_put_words<TCC_SHARED>(tcc_scratch() + threadIdx.x, THREADS, own);
        tcc_sync_block();
        own = tcc_get_words<TCC_SHARED, A>(tcc_scratch() + (threadIdx.x ^ bit), THREADS);
        tcc_sync_block();
        return own;
    }
    tcc_words<A> bits = tcc_same_bits<tcc_words<A>>(own);
#pragma unroll
    for (int i = 0; i < bits.count; i++) bits.words[i] = tcc_shuffle_word_xor(bits.words[i], (int)bit);
    return tcc_same_bits<A>(bits);
}

/* A line's `parts` threads are `lanes` apart. In each step along it, a thread takes `vectors` of `width` elements, and
 * learns the total of those before them by trading with the others. */
template <class P> TCC_INLINE void tcc_scan(const P &p) {
    typedef typename P::T T;
    typedef typename P::Index Index;
    typedef typename P::Total Total;
    constexpr unsigned team = P::lanes * P::parts, items = P::vectors * P::width;
    const Index line =
        ((Index)blockIdx.x * (P::threads / team) + threadIdx.x / team) * P::lanes + threadIdx.x % P::lanes;
    Total carried;
    for (Index start = 0; start < P::length; start += P::parts * items) {
        const Index first = start + threadIdx.x % team / P::lanes * items;
        tcc_value<T> values[P::vectors][P::width];
        Total total, before;
#pragma unroll
        for (unsigned v = 0; v < P::vectors; v++) {
            tcc_pack<T, P::width> pack[1] = {};
            if (line < P::lines && first + v * P::width < P::length) p.value(line, first + v * P::width, pack);
            tcc_unpack(pack[0], values[v]);
#pragma unroll
            for (unsigned i = 0; i < P::width; i++) total = total.add(values[v][i]);
        }
#pragma unroll
        for (unsigned bit = P::lanes; bit < team; bit *= 2) {
            const Total other = tcc_trade<P::threads>(total, bit);
            if (threadIdx.x & bit) before = other.merge(before);
            total = threadIdx.x & bit ? other.merge(total) : total.merge(other);
        }
        before = carried.merge(before), carried = carried.merge(total);
#pragma unroll
        for (unsigned v = 0; v < P::vectors; v++) {
#pragma unroll
            for (unsigned i = 0; i < P::width; i++) before = before.add(values[v][i]), values[v][i] = before.first();
            if (line < P::lines && first + v * P::width < P::length)
                p.put_value(line, first + v * P::width, tcc_repack<T>(values[v]));
        }
    }
}

/* A value and its position, as words that rise in the order that is wanted. The last has the position, and below it
 * the sign of a zero, which takes no part in the order. Padding is all ones. */
template <class P> struct tcc_entry {
    typedef typename P::T T;
    static constexpr int last = sizeof(T) == 8 ? 2 : 1;
    static constexpr uint32_t flip = P::descending ? ~0u : 0u, top = 0x80000000u;
    uint32_t words[last + 1];

    static TCC_METHOD tcc_entry padding() {
        tcc_entry entry;
#pragma unroll
        for (int i = 0; i <= last; i++) entry.words[i] = ~0u;
        return entry;
    }
    static TCC_METHOD tcc_entry at(const P &p, typename P::Index line, typename P::Index column) {
        tcc_pack<T, 1> value[1];
        tcc_pack<int32_t, 1> position[1];
        p.value(line, column, value), p.position(line, column, position);
        const tcc_value<T> x = tcc_only_element(value[0]);
        tcc_entry entry;
        entry.words[last] = position[0].words[0] << 1;
        if constexpr (tcc_same<tcc_value<T>, float>) {
            entry.words[0] = (uint32_t)tcc_order_key(x == 0 ? 0.0f : x) ^ top ^ flip;
            entry.words[last] |= __float_as_uint(x) == top;
        } else {
            entry.words[0] = (uint32_t)((int64_t)x >> 32 * (last - 1)) ^ top ^ flip;
            if constexpr (last == 2) entry.words[1] = (uint32_t)x ^ flip;
        }
        return position[0].words[0] & top ? padding() : entry;
    }
    TCC_METHOD void put(const P &p, typename P::Index line, typename P::Index column) const {
        const int32_t key = (int32_t)(words[0] ^ top ^ flip);
        if constexpr (tcc_same<tcc_value<T>, float>)
            p.put_value(line, column, tcc_pack_one<T>(words[last] & 1 ? -0.0f : tcc_from_key(key)));
        else if constexpr (last == 2)
            p.put_value(line, column, tcc_pack<T, 1>{{words[1] ^ flip, (uint32_t)key}});
        else
            p.put_value(line, column, tcc_pack_one<T>(key));
        p.put_position(line, column, tcc_pack_one<int32_t>(words[last] == ~0u ? -1 : (int32_t)(words[last] >> 1)));
    }
    TCC_METHOD bool precedes(tcc_entry other) const {
        bool less = false;
#pragma unroll
        for (int i = last; i >= 0; i--) less = words[i] == other.words[i] ? less : words[i] < other.words[i];
        return less;
    }
};

/* A bitonic network over a line's `parts` threads, each of which holds one entry. */
template <class P> TCC_INLINE void tcc_sort(const P &p) {
    typedef tcc_entry<P> Entry;
    const typename P::Index line = (typename P::Index)blockIdx.x * (P::threads / P::parts) + threadIdx.x / P::parts;
    const unsigned column = threadIdx.x % P::parts;
    Entry own = line < P::lines && column < P::length ? Entry::at(p, line, column) : Entry::padding();
#pragma unroll
    for (unsigned size = 2; size <= P::parts; size *= 2) {
#pragma unroll
        for (unsigned bit = size / 2; bit; bit /= 2) {
            const Entry other = tcc_trade<P::threads>(own, bit);
            if (other.precedes(own) == (!(column & bit) == !(column & size))) own = other;
        }
    }
    if (line < P::lines && column < P::kept) own.put(p, line, column);
}

/* A line is sorted runs. A thread takes one entry, and counts those before it in every run, by bisecting all at once.
 * Only padding is ever equal, and then the earlier run comes first. */
template <class P> TCC_INLINE void tcc_merge(const P &p) {
    typedef tcc_entry<P> Entry;
    constexpr unsigned runs = P::length / P::run;
    const typename P::Index at = (typename P::Index)blockIdx.x * P::threads + threadIdx.x, line = at / P::length;
    if (line >= P::lines) return;
    const unsigned column = (unsigned)(at % P::length), own_run = column / P::run;
    const Entry own = Entry::at(p, line, column);
    unsigned counts[runs] = {}, place = 0;
    for (unsigned left = P::run + 1; left > 1; left -= left / 2) { /* a count has `left` possible values */
#pragma unroll
        for (unsigned r = 0; r < runs; r++) {
            const Entry other = Entry::at(p, line, r * P::run + counts[r] + left / 2 - 1);
            if (r < own_run ? !own.precedes(other) : other.precedes(own)) counts[r] += left / 2;
        }
    }
#pragma unroll
    for (unsigned r = 0; r < runs; r++) place += r == own_run ? column % P::run : counts[r];
    if (place < P::kept) own.put(p, line, place);
}

#endif
