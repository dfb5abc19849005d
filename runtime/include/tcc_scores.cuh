/* What all attention kernels share: which keys a query sees, its scores, and what becomes of its total.
 *
 * A generated problem P gives
 *
 *     T, batch, heads, groups, queries, keys, qk_size, v_size, scale, softcap
 *     q, k, v, dout, lse, delta     from (batch, head or group, position) to the start of a row. With `paged`, k and v
 *                                   may give NULL for a row of zeros
 *     first_result, second_result   the same; the second only with `has_second_result`
 *     of_query, of_key              the facts that depend on one side alone, and with `causal` its position
 *     mask, bias                    with `masked` and `biased`: of the four indices and both sides' facts
 *     sink                          with `has_sinks`: of the head */
#ifndef TCC_SCORES_CUH
#define TCC_SCORES_CUH

#include "tcc_kernels.cuh"

#include <float.h>

#ifdef __NVCC__
#pragma nv_diag_suppress declared_but_not_referenced /* no kernel uses all that a problem declares */
#endif

enum tcc_attention_pass { TCC_FORWARD, TCC_DQ, TCC_DKV };
enum { TCC_TILE_HIDDEN, TCC_TILE_PARTIAL, TCC_TILE_VISIBLE };

constexpr float TCC_LOG2_E = 1.44269504f;
/* Where a query's maximum starts. It is finite, so that subtracting it from a hidden score gives no NaN. */
constexpr float TCC_LEAST_SCORE = -FLT_MAX;

TCC_INLINE float tcc_fast_exp(float x) { return tcc_exp2(x * TCC_LOG2_E); }

/* One that does not exist has the facts of the last that does. */
template <class P> struct tcc_query {
    int batch, head, at;
    bool exists;
    typename P::query_facts facts;
};
template <class P> struct tcc_key {
    int at;
    bool exists;
    typename P::key_facts facts;
};

/* TILE is the size of the tiles that `at` comes from: if it divides the count, all exist. */
template <int TILE, class P> TCC_INLINE tcc_query<P> tcc_query_at(const P &p, int batch, int head, int at) {
    const bool exists = P::queries % TILE == 0 || at < P::queries;
    if (!exists) at = P::queries - 1;
    return {batch, head, at, exists, p.of_query(batch, head, at)};
}
template <int TILE, class P> TCC_INLINE tcc_key<P> tcc_key_at(const P &p, int batch, int head, int at) {
    const bool exists = P::keys % TILE == 0 || at < P::keys;
    if (!exists) at = P::keys - 1;
    return {at, exists, p.of_key(batch, head, at)};
}

/* It has no branch, so that the loads of many calls overlap. */
template <class P> TCC_INLINE bool tcc_sees(const P &p, const tcc_query<P> &query, const tcc_key<P> &key) {
    bool sees = query.exists & key.exists;
    if constexpr (P::causal) sees &= key.facts.position <= query.facts.position;
    if constexpr (P::masked) sees &= p.mask(query.batch, query.head, query.at, key.at, query.facts, key.facts);
    return sees;
}

/* Whether scores are anything but a positive multiple of the products. */
template <class P> constexpr bool tcc_changes_scores = P::biased || P::softcap != 0 || !(P::scale > 0);

struct tcc_score {
    float value, slope; /* the cap's derivative */
};

/* The quick tanh is off by up to 2^-22, which the cap multiplies. So it serves only where weights are rounded by more.
 */
template <class P> TCC_INLINE float tcc_bent(float product) {
    constexpr float factor = (float)((double)P::scale / P::softcap);
    if constexpr (sizeof(typename P::T) == 2 && P::softcap <= 128)
        return fmaf(-2, __fdividef(1, 1 + tcc_exp2(product * (2 * TCC_LOG2_E * factor))), 1);
    else
        return tanhf(product * factor);
}

/* Each rounding is spelt out, so that all kernels find the same score. Only a bias needs the query and the key. */
template <class P>
TCC_INLINE tcc_score tcc_score_of([[maybe_unused]] const P &p, float product,
                                  [[maybe_unused]] const tcc_query<P> &query, [[maybe_unused]] const tcc_key<P> &key) {
    float x = product, factor = P::scale, slope = 1;
    if constexpr (P::softcap != 0) x = tcc_bent<P>(product), factor = P::softcap, slope = fmaf(-x, x, 1);
    if constexpr (P::biased)
        return {fmaf(x, factor, p.bias(query.batch, query.head, query.at, key.at, query.facts, key.facts)), slope};
    else
        return {__fmul_rn(x, factor), slope};
}

/* What the backward pass knows of a query. Its log-sum-exp is top + log_total. One that does not exist has no weights.
 */
struct tcc_statistics {
    float top = INFINITY, log_total = 0, delta = 0;
};

template <class P> TCC_INLINE tcc_statistics tcc_statistics_of(const P &p, int batch, int head, int at) {
    const float *lse = p.lse(batch, head, at);
    return {tcc_fetch_one(lse), tcc_fetch_one(lse + 1), tcc_fetch_one(p.delta(batch, head, at))};
}

/* If the forward pass ran another kernel, a huge score may have come out a little less there. */
TCC_INLINE float tcc_weight_of(float score, const tcc_statistics &query) {
    return score == -INFINITY ? 0 : tcc_fast_exp((score > query.top ? 0 : score - query.top) - query.log_total);
}

/* A score of no weight has no gradient, whatever dout * v is. */
TCC_INLINE float tcc_score_gradient(float weight, float dweight, float delta, float slope) {
    return weight == 0 ? 0 : weight * (dweight - delta) * slope;
}

/* From a query's greatest score and its sum of exponentials, the factor of its weighted sum. One thread `writes` lse.
 */
template <class P>
TCC_INLINE float tcc_finish_query([[maybe_unused]] const P &p, [[maybe_unused]] int batch, [[maybe_unused]] int head,
                                  [[maybe_unused]] int at, [[maybe_unused]] float top, float sum,
                                  [[maybe_unused]] bool writes) {
    float shrink = 1;
    if constexpr (P::has_sinks) {
        const float sink = p.sink(head), most = fmaxf(fmaxf(top, sink), TCC_LEAST_SCORE);
        shrink = tcc_fast_exp(top - most);
        sum = fmaf(sum, shrink, tcc_fast_exp(sink - most)), top = most;
    }
    if constexpr (P::has_second_result) {
        if (writes) tcc_put(p.second_result(batch, head, at), sum == 0 ? INFINITY : top);
        if (writes) tcc_put(p.second_result(batch, head, at) + 1, sum == 0 ? 0 : logf(sum));
    }
    return sum == 0 ? 0 : __fdividef(shrink, sum);
}

/* Two neighbours in a row of SIZE, as far as they exist. */
template <int SIZE, bool ALIGNED, class T> TCC_INLINE void tcc_store_pair(T *row, int column, float low, float high) {
    const float pair[] = {low, high};
    if (ALIGNED && column < SIZE) tcc_store(row + column, tcc_repack<T>(pair));
    if (!ALIGNED && column < SIZE) tcc_put(row + column, low);
    if (!ALIGNED && column + 1 < SIZE) tcc_put(row + column + 1, high);
}

#endif
