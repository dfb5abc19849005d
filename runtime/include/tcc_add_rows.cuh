/* base[keys[i]] += scale * rows[i], for keys that may repeat. A warp takes one i. If its key has come before, it has
 * nothing to do. Otherwise it sums that key's rows in their order, and touches the base once. So nothing is added
 * atomically, and a 16-bit result is rounded once.
 *
 * Equal keys lie in one `segment` of positions, and a negative one is dropped. The generated problem P has the sizes,
 * key(i), addend(i, column, results) and target(key, column), each for `width` columns. */
#ifndef TCC_ADD_ROWS_CUH
#define TCC_ADD_ROWS_CUH

#include "tcc_kernels.cuh"

/* `vectors` for each lane, from `column` on. */
template <class P>
TCC_INLINE void tcc_add_span(const P &p, int32_t key, unsigned first, unsigned last, unsigned column) {
    typedef typename P::T T;
    float sums[P::vectors][P::width] = {}, values[P::width];
    for (unsigned at = first; at <= last; at += 32) {
        const unsigned own = at + threadIdx.x % 32;
        uint32_t matches =
            first == last ? 1 : tcc_or_lanes((uint32_t)(own <= last && p.key(own) == key) << threadIdx.x % 32);
        for (; matches; matches &= matches - 1) {
#pragma unroll
            for (unsigned v = 0; v < P::vectors; v++) {
                tcc_pack<T, P::width> addend[1] = {};
                if (column + v * 32 * P::width < P::columns)
                    p.addend(at + __ffs((int)matches) - 1, column + v * 32 * P::width, addend);
                tcc_unpack(addend[0], values);
#pragma unroll
                for (unsigned i = 0; i < P::width; i++) sums[v][i] += values[i];
            }
        }
    }
    tcc_pack<T, P::width> old[P::vectors] = {};
#pragma unroll
    for (unsigned v = 0; v < P::vectors; v++)
        if (column + v * 32 * P::width < P::columns)
            old[v] = tcc_load<P::width>(p.target(key, column + v * 32 * P::width));
#pragma unroll
    for (unsigned v = 0; v < P::vectors; v++) {
        if (column + v * 32 * P::width >= P::columns) break;
        tcc_unpack(old[v], values);
#pragma unroll
        for (unsigned i = 0; i < P::width; i++) values[i] += __fmul_rn(sums[v][i], P::scale);
        tcc_store(p.target(key, column + v * 32 * P::width), tcc_repack<T>(values));
    }
}

template <class P> TCC_INLINE void tcc_add_rows(const P &p) {
    constexpr unsigned span = 32 * P::vectors * P::width,
                       groups = (P::columns + P::spans * span - 1) / (P::spans * span);
    const unsigned lane = threadIdx.x % 32, position = blockIdx.x / groups * (blockDim.x / 32) + threadIdx.x / 32;
    const int32_t key = position < P::positions ? p.key(position) : -1;
    if (key < 0) return;
    tcc_minimum<int32_t> first;
    tcc_maximum<int32_t> last;
#pragma unroll 8
    for (unsigned i = lane; i < P::segment; i += 32) {
        const unsigned other = position / P::segment * P::segment + i;
        if (p.key(other) == key) first = first.add(other), last = last.add(other);
    }
    first = tcc_reduce_lanes<1, 32>(first), last = tcc_reduce_lanes<1, 32>(last);
    if ((unsigned)first.best < position) return;
    for (unsigned i = 0, column = blockIdx.x % groups * P::spans * span; i < P::spans && column < P::columns;
         i++, column += span)
        tcc_add_span(p, key, position, last.best, column + lane * P::width);
}

#endif
