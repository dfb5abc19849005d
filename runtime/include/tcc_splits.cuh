/* Attention whose keys are split among `parts` neighbouring blocks. Each leaves its results in the problem's
 * partials(), and the last to arrive at their word of counters() merges them in a fixed order. */
#ifndef TCC_SPLITS_CUH
#define TCC_SPLITS_CUH

#include "tcc_scores.cuh"

/* What some keys give a query: the greatest score, and relative to it the sum of weights and two of the weighted sums.
 * In memory a row has the first two, and then all of its weighted sums. */
struct tcc_partial {
    float top, total, sums[2];
};

template <tcc_memory M, int COUNT> TCC_INLINE tcc_partial tcc_merge(const float *row, int apart, int column) {
    tcc_partial all = {TCC_LEAST_SCORE, 0, {0, 0}};
#pragma unroll 16
    for (int i = 0; i < COUNT; i++) {
        float weight[2], sums[2];
        tcc_unpack(tcc_load_from<M, 2>(row + i * apart), weight);
        tcc_unpack(tcc_load_from<M, 2>(row + i * apart + 2 + column), sums);
        const float top = fmaxf(all.top, weight[0]), kept = tcc_fast_exp(all.top - top),
                    added = tcc_fast_exp(weight[0] - top);
        all = {top,
               fmaf(all.total, kept, weight[1] * added),
               {fmaf(all.sums[0], kept, sums[0] * added), fmaf(all.sums[1], kept, sums[1] * added)}};
    }
    return all;
}

/* A unit is ROWS of the queries of a group's heads, from `first` on. */
template <class P, int ROWS> struct tcc_splits {
    static constexpr int pairs = (P::v_size + 1) / 2, pitch = 2 + 2 * pairs;
    const P &p;
    int unit, batch, group, first;

    TCC_METHOD int head(int row) const { return group * (P::heads / P::groups) + (first + row) / P::queries; }
    TCC_METHOD float *partial(int row, int part) const {
        return p.partials() + ((unit * ROWS + row) * P::parts + part) * pitch;
    }

    TCC_METHOD void put(int row, int column, const tcc_partial &x) const {
        float *to = partial(row, blockIdx.x % P::parts);
        const float weight[] = {x.top, x.total};
        if (!column) tcc_store(to, tcc_repack<float>(weight));
        tcc_store(to + 2 + column, tcc_repack<float>(x.sums));
    }

    TCC_METHOD void finish(int row, int column, const tcc_partial &x) const {
        const int at = (first + row) % P::queries;
        const float factor = tcc_finish_query(p, batch, head(row), at, x.top, x.total, !column);
        tcc_store_pair<P::v_size, P::aligned>(p.first_result(batch, head(row), at), column, x.sums[0] * factor,
                                              x.sums[1] * factor);
    }

    TCC_METHOD void merge_if_last() const {
        if (!tcc_is_last_block(p.counters() + unit, P::parts)) return;
        const int rows = min(ROWS, P::heads / P::groups * P::queries - first);
        for (int i = threadIdx.x; i < rows * pairs; i += blockDim.x)
            finish(i / pairs, i % pairs * 2,
                   tcc_merge<TCC_COHERENT, P::parts>(partial(i / pairs, 0), pitch, i % pairs * 2));
    }
};

#endif
