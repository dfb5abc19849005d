/* Attention for a few queries against many keys, where memory is the limit: all queries of a group's heads are the 8 or
 * 16 rows of one product. Each of a block's eight warps takes 16 keys at a time straight into registers, and loads only
 * those that some query sees. The block then merges its warps' results.
 *
 * Beyond what tcc_scores.cuh lists, the problem gives `parts`, as tcc_splits.cuh has it, and k_pitch and v_pitch: the
 * distance between rows, within any 16 from a multiple of 16. */
#ifndef TCC_DECODE_ATTENTION_CUH
#define TCC_DECODE_ATTENTION_CUH

#include "tcc_splits.cuh"

#include <tcc_hopper_ptx.cuh>

/* In mma.sync's fragments, a lane's `quad` is lane / 4 and its `place` lane % 4. Any order of a head's values will do
 * if both operands have it, so each lane's are 16 bytes in a row. */
template <class P> struct tcc_decoder {
    typedef typename P::T T;
    typedef tcc_pack<T, 8> Vector;
    static constexpr int warps = 8, rows = P::heads / P::groups * P::queries, halves = (rows + 7) / 8;
    static constexpr int qk_vectors = P::qk_size / 32, v_vectors = P::v_size / 64;
    typedef tcc_splits<P, rows> Splits;

    /* Shared memory: a flag, q, and each warp's results. */
    static constexpr int q_pitch = P::qk_size | 32, results_at = 16 + 8 * halves * q_pitch * sizeof(T);
    static_assert(results_at + warps * rows * Splits::pitch * 4 == P::shared_bytes, "the compiler lays it out alike");
    static TCC_METHOD T *q_at(int row, int column) { return (T *)(tcc_shared() + 16) + row * q_pitch + column; }
    static TCC_METHOD float *result_of(int warp, int row) {
        return (float *)(tcc_shared() + results_at) + (warp * rows + row) * Splits::pitch;
    }

    /* 16 keys, and which of them are seen: by any query, and in bit 4 * half + i by this lane's. */
    struct Step {
        int first;
        uint32_t wanted, seen;
        const T *k, *v;
    };

    const P &p;
    const Splits splits;
    const int quad, place;
    Vector k[2][qk_vectors], v[4][v_vectors];
    float top[halves], total[halves], out[halves][4 * v_vectors][4];

    TCC_METHOD explicit tcc_decoder(const P &problem)
        : p(problem), splits{p, (int)(blockIdx.x / P::parts), (int)(blockIdx.x / P::parts / P::groups),
                             (int)(blockIdx.x / P::parts % P::groups), 0},
          quad(threadIdx.x % 32 / 4), place(threadIdx.x % 4), total{}, out{} {
        for (float &x : top) x = TCC_LEAST_SCORE;
    }

    /* A lane has the scores of four keys for each of its rows, and those keys' values. */
    TCC_METHOD int own_key(int i) const { return i / 2 * 8 + 2 * place + i % 2; }

    template <class Work> TCC_METHOD void each_pair(int first, Work work) const {
#pragma unroll
        for (int half = 0; half < halves; half++) {
            const int row = min(8 * half + quad, rows - 1), head = splits.head(row);
            const tcc_query<P> query = tcc_query_at<1>(p, splits.batch, head, row % P::queries);
#pragma unroll
            for (int i = 0; i < 4; i++) work(half, i, query, tcc_key_at<16>(p, splits.batch, head, first + own_key(i)));
        }
    }

    /* The warp's next step from `first` on in which something is seen. Steps are dealt out in turn, so that a cache
     * that is only partly filled is shared evenly. */
    TCC_METHOD Step find_step(int first) const {
        for (; first < P::keys; first += 16 * warps * P::parts) {
            uint32_t wanted = 0, seen = 0;
            each_pair(first, [&](int half, int i, const tcc_query<P> &query, const tcc_key<P> &key) {
                const uint32_t sees = tcc_sees(p, query, key);
                wanted |= sees << own_key(i), seen |= sees << (4 * half + i);
            });
            wanted = P::causal || P::masked || P::keys % 16 ? tcc_or_lanes(wanted) : 0xffff;
            if (wanted)
                return {first, wanted, seen, p.k(splits.batch, splits.group, first),
                        p.v(splits.batch, splits.group, first)};
        }
        return {first, 0, 0, nullptr, nullptr};
    }

    TCC_METHOD void load(const Step &step) {
        const uint32_t of_k = P::paged && !step.k ? 0 : step.wanted, of_v = P::paged && !step.v ? 0 : step.wanted;
#pragma unroll
        for (int i = 0; i < 2 * qk_vectors; i++) {
            const int key = i / qk_vectors * 8 + quad, column = i % qk_vectors * 32 + 8 * place;
            k[i / qk_vectors][i % qk_vectors] =
                of_k >> key & 1 ? tcc_load_coherent<8>(step.k + key * P::k_pitch + column) : Vector();
        }
#pragma unroll
        for (int i = 0; i < 4 * v_vectors; i++) {
            const int key = own_key(i / v_vectors), column = i % v_vectors * 64 + 8 * quad;
            v[i / v_vectors][i % v_vectors] =
                of_v >> key & 1 ? tcc_load_coherent<8>(step.v + key * P::v_pitch + column) : Vector();
        }
    }

    TCC_METHOD void bring_queries() const {
        for (int i = threadIdx.x; i < halves * P::qk_size; i += 32 * warps) {
            const int row = i / (P::qk_size / 8), real = min(row, rows - 1), column = i % (P::qk_size / 8) * 8;
            tcc_store_shared(q_at(row, column),
                             tcc_load<8>(p.q(splits.batch, splits.head(real), real % P::queries) + column));
        }
        tcc_sync_block();
    }

    TCC_METHOD void find_scores(const Step &step, float (&scores)[halves][4]) const {
        float products[2][4] = {};
#pragma unroll
        for (int c = 0; c < qk_vectors; c++) {
            const Vector upper = tcc_load_shared<8>(q_at(quad, 32 * c + 8 * place));
            const Vector lower = halves > 1 ? tcc_load_shared<8>(q_at(8 + quad, 32 * c + 8 * place)) : Vector();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int w = i / 2 * 2;
                const uint32_t a[] = {upper.words[w], lower.words[w], upper.words[w + 1], lower.words[w + 1]};
                tcc_mma<T>(products[i % 2], a, k[i % 2][c].words[w], k[i % 2][c].words[w + 1]);
            }
        }
        each_pair(step.first, [&](int half, int i, const tcc_query<P> &query, const tcc_key<P> &key) {
            const float score = tcc_score_of(p, products[i / 2][2 * half + i % 2], query, key).value;
            scores[half][i] = step.seen >> (4 * half + i) & 1 ? score : -INFINITY;
        });
    }

    /* The output is transposed, so that the weights are the narrow operand: out[half][i][e] is value
     * 64 * (i / 4) + 8 * quad + 2 * (i % 4) + e / 2 of row 2 * place + e % 2. */
    TCC_METHOD void add(int half, float (&s)[4]) {
        float most = fmaxf(fmaxf(top[half], fmaxf(s[0], s[1])), fmaxf(s[2], s[3]));
        most = fmaxf(most, tcc_shuffle_xor(most, 1));
        most = fmaxf(most, tcc_shuffle_xor(most, 2));
        const float shrink = tcc_fast_exp(top[half] - most);
        const float shrinks[] = {tcc_shuffle(shrink, 8 * place), tcc_shuffle(shrink, 8 * place + 4)};
        top[half] = most, total[half] *= shrink;
#pragma unroll
        for (int i = 0; i < 4; i++) total[half] += s[i] = tcc_fast_exp(s[i] - most);
#pragma unroll
        for (int i = 0; i < 4 * v_vectors; i++) {
            uint32_t a[4];
#pragma unroll
            for (int e = 0; e < 4; e++) {
                const uint32_t even = v[e / 2 * 2][i / 4].words[i % 4], odd = v[e / 2 * 2 + 1][i / 4].words[i % 4];
                a[e] = e % 2 ? even >> 16 | (odd & 0xffff0000u) : (even & 0xffffu) | odd << 16;
                out[half][i][e] *= shrinks[e % 2];
            }
            tcc_mma<T>(out[half][i], a, tcc_narrow_pair<T>(s[0], s[1]), tcc_narrow_pair<T>(s[2], s[3]));
        }
    }

    TCC_METHOD void share_results() const {
        const int warp = threadIdx.x / 32;
#pragma unroll
        for (int half = 0; half < halves; half++) {
            const float weight[] = {top[half], tcc_reduce_lanes<1, 4>(tcc_sum<float>{total[half]}).total};
            if (!place && 8 * half + quad < rows)
                tcc_store_shared(result_of(warp, 8 * half + quad), tcc_repack<float>(weight));
#pragma unroll
            for (int i = 0; i < 8 * v_vectors; i++) {
                const int row = 8 * half + 2 * place + i % 2, column = i / 8 * 64 + 8 * quad + i % 8 / 2 * 2;
                const float pair[] = {out[half][i / 2][i % 2], out[half][i / 2][2 + i % 2]};
                if (row < rows) tcc_store_shared(result_of(warp, row) + 2 + column, tcc_repack<float>(pair));
            }
        }
        tcc_sync_block();
    }

    TCC_METHOD void run() {
        tcc_await_predecessor();
        tcc_release_successor();
        Step step = find_step(16 * (blockIdx.x % P::parts * warps + threadIdx.x / 32));
        load(step);
        bring_queries();
#pragma unroll 1
        while (step.wanted) {
            const Step next = find_step(step.first + 16 * warps * P::parts); /* while the loads are under way */
            float scores[halves][4];
            find_scores(step, scores);
#pragma unroll
            for (int half = 0; half < halves; half++) add(half, scores[half]);
            load(step = next);
        }
        share_results();
        for (int i = threadIdx.x; i < rows * P::v_size / 2; i += 32 * warps) {
            const int row = i / (P::v_size / 2), column = i % (P::v_size / 2) * 2;
            const tcc_partial merged = tcc_merge<TCC_SHARED, warps>(result_of(0, row), rows * Splits::pitch, column);
            if constexpr (P::parts > 1)
                splits.put(row, column, merged);
            else
                splits.finish(row, column, merged);
        }
        if constexpr (P::parts > 1) splits.merge_if_last();
    }
};

template <class P> TCC_INLINE void tcc_decode_attention(const P &p) { tcc_decoder<P>(p).run(); }

#endif
