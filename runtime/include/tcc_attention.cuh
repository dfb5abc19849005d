/* Flash attention on mma.sync, forward and backward. No score leaves the chip, and sums have a fixed order.
 *
 * For one batch entry and one group, the queries of all its heads are the rows of one matrix. A block owns some rows
 * of that or of the keys, 16 for each warp, and walks through the other side's rows a tile at a time. Before it does,
 * it surveys the tiles, so that those wholly masked are never loaded and those wholly visible need no mask.
 *
 * Beyond what tcc_scores.cuh lists, the problem gives warps, tile_rows, stages and parts. */
#ifndef TCC_ATTENTION_CUH
#define TCC_ATTENTION_CUH

#include "tcc_splits.cuh"

enum { TCC_SURVEYED_TILES = 128 };

/* Rows of SIZE elements in shared memory, with zeros up to a multiple of 16, and 16 bytes more against bank conflicts.
 */
template <class T, int SIZE> struct tcc_rows {
    static constexpr int padded = (SIZE + 15) / 16 * 16, vector = 16 / sizeof(T), pitch = padded + vector;
    T *base;

    TCC_METHOD T *at(int row, int column) const { return base + row * pitch + column; }

    /* `source` gives a row's start. Rows from `valid` on are zeros, as are those of a page that does not exist. */
    template <int ROWS, int THREADS, class P, class Source> TCC_METHOD void fill(int valid, Source source) const {
        constexpr int width = P::aligned ? vector : 1, across = padded / width;
#pragma unroll 4
        for (int i = threadIdx.x; i < ROWS * across; i += THREADS) {
            const int row = i / across, column = i % across * width;
            const T *start = source(row < valid ? row : 0);
            const bool real = row < valid && column < SIZE && (!P::paged || start);
            const T *from = start + (real ? column : 0);
            if constexpr (P::aligned)
                tcc_copy_async(at(row, column), from, real ? 16 : 0);
            else
                tcc_store_shared(at(row, column), real ? tcc_load<1>(from) : tcc_pack<T, 1>());
        }
    }
};

/* A warp's 16 rows by 8 * COUNT columns, as mma.sync holds them: element [n][i] is in row lane / 4 + 8 * (i / 2) and
 * column 8 * n + 2 * (lane % 4) + i % 2. */
template <int COUNT> struct tcc_fragments {
    float at[COUNT][4];

    static TCC_METHOD int row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
    static TCC_METHOD int column(int n, int i) { return 8 * n + 2 * (threadIdx.x % 4) + i % 2; }

    template <class Visit> TCC_METHOD void each(Visit visit) {
#pragma unroll
        for (int n = 0; n < COUNT; n++)
#pragma unroll
            for (int i = 0; i < 4; i++) visit(at[n][i], n, i);
    }

    /* += own * transpose(other) */
    template <class T, int SIZE> TCC_METHOD void add_dots(tcc_rows<T, SIZE> own, tcc_rows<T, SIZE> other) {
        if constexpr (tcc_same<T, float>) {
#pragma unroll 1
            for (int k = 0; k < SIZE; k += 4) {
                float a[2][4], b[4];
                tcc_unpack(tcc_load_shared<4>(own.at(row(0), k)), a[0]);
                tcc_unpack(tcc_load_shared<4>(own.at(row(1), k)), a[1]);
#pragma unroll
                for (int j = 0; j < 2 * COUNT; j++) {
                    tcc_unpack(tcc_load_shared<4>(other.at(column(j / 2, j), k)), b);
#pragma unroll
                    for (int e = 0; e < 8; e++)
                        at[j / 2][e / 4 * 2 + j % 2] = fmaf(a[e / 4][e % 4], b[e % 4], at[j / 2][e / 4 * 2 + j % 2]);
                }
            }
        } else {
            const int lane = threadIdx.x % 32;
#pragma unroll
            for (int k = 0; k < own.padded; k += 16) {
                uint32_t a[4], b[4];
                tcc_load_matrices<false>(a, own.at(threadIdx.x / 32 * 16 + lane % 16, k + lane / 16 * 8));
#pragma unroll
                for (int n = 0; n < COUNT; n += 2) {
                    tcc_load_matrices<false>(b, other.at(8 * n + lane / 16 * 8 + lane % 8, k + lane / 8 % 2 * 8));
                    tcc_mma<T>(at[n], a, b[0], b[1]);
                    tcc_mma<T>(at[n + 1], a, b[2], b[3]);
                }
            }
        }
    }

    /* += weights * other. With 16-bit rows, the weights are rounded to that type. */
    template <class T, int SIZE, int INNER>
    TCC_METHOD void add_product(const tcc_fragments<INNER> &weights, tcc_rows<T, SIZE> other) {
        const int lane = threadIdx.x % 32;
        if constexpr (tcc_same<T, float>) {
#pragma unroll
            for (int j = 0; j < 2 * INNER; j++) {
#pragma unroll 1
                for (int holder = 0; holder < 4; holder++) {
                    const float upper = tcc_shuffle(weights.at[j / 2][j % 2], lane / 4 * 4 + holder);
                    const float lower = tcc_shuffle(weights.at[j / 2][2 + j % 2], lane / 4 * 4 + holder);
#pragma unroll
                    for (int n = 0; n < COUNT; n++) {
                        float b[2];
                        tcc_unpack(tcc_load_shared<2>(other.at(j / 2 * 8 + 2 * holder + j % 2, column(n, 0))), b);
#pragma unroll
                        for (int i = 0; i < 4; i++) at[n][i] = fmaf(i < 2 ? upper : lower, b[i % 2], at[n][i]);
                    }
                }
            }
        } else {
#pragma unroll
            for (int k = 0; k < INNER; k += 2) {
                uint32_t a[4], b[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    a[i] = tcc_narrow_pair<T>(weights.at[k + i / 2][i % 2 * 2], weights.at[k + i / 2][i % 2 * 2 + 1]);
#pragma unroll
                for (int n = 0; n < COUNT; n += 2) {
                    tcc_load_matrices<true>(b, other.at(8 * k + lane % 16, 8 * n + lane / 16 * 8));
                    tcc_mma<T>(at[n], a, b[0], b[1]);
                    tcc_mma<T>(at[n + 1], a, b[2], b[3]);
                }
            }
        }
    }

    template <int SIZE, bool ALIGNED, class U> TCC_METHOD void store_row(int half, U *to, float factor) const {
#pragma unroll
        for (int n = 0; n < (SIZE + 7) / 8; n++)
            tcc_store_pair<SIZE, ALIGNED>(to, column(n, 0), at[n][2 * half] * factor, at[n][2 * half + 1] * factor);
    }
};

/* One block's walk. It owns keys where its result has a row for each, and queries otherwise. */
template <class P, bool OWNS_KEYS, bool BACKWARD> struct tcc_attention_walk {
    typedef typename P::T T;
    typedef tcc_rows<T, P::qk_size> QkRows;
    typedef tcc_rows<T, P::v_size> VRows;
    typedef tcc_fragments<P::tile_rows / 8> Scores;
    static constexpr int threads = 32 * P::warps, own_rows = 16 * P::warps, tile_rows = P::tile_rows;
    static constexpr int queries = P::heads / P::groups * P::queries;
    static constexpr int own_count = OWNS_KEYS ? P::keys : queries, other_count = OWNS_KEYS ? queries : P::keys;
    static constexpr int own_blocks = (own_count + own_rows - 1) / own_rows,
                         tiles = (other_count + tile_rows - 1) / tile_rows;
    static constexpr int splits = BACKWARD ? 1 : P::parts; /* which take the tiles in turn */

    /* Shared memory: the survey, the own rows, and for each stage the other side's rows and their statistics. */
    static constexpr int row_bytes = (QkRows::pitch + VRows::pitch) * sizeof(T);
    static constexpr int stages_at = TCC_SURVEYED_TILES + own_rows * (BACKWARD ? row_bytes : QkRows::pitch * sizeof(T));
    static constexpr int stage_bytes = tile_rows * (row_bytes + OWNS_KEYS * sizeof(tcc_statistics));
    static constexpr int shared_bytes = stages_at + P::stages * stage_bytes;
    static_assert(shared_bytes <= P::shared_bytes, "the compiler lays out shared memory alike");

    /* A hidden score is -inf. */
    struct Tile {
        int first, stage;
        Scores scores, slopes;
    };

    const P &p;
    int first, group, batch, part; /* part: which share of the keys, or which of the two gradients */

    TCC_METHOD explicit tcc_attention_walk(const P &problem) : p(problem) {
        /* Under a causal mask the last queries have the most work, and so start first. */
        const int outer = blockIdx.x / (P::parts * P::groups * P::batch);
        first = (OWNS_KEYS ? outer : own_blocks - 1 - outer) * own_rows;
        part = blockIdx.x % P::parts;
        group = blockIdx.x / P::parts % P::groups;
        batch = blockIdx.x / (P::parts * P::groups) % P::batch;
    }

    TCC_METHOD int head(int query) const { return group * (P::heads / P::groups) + query / P::queries; }
    static TCC_METHOD QkRows own_qk() { return {(T *)(tcc_shared() + TCC_SURVEYED_TILES)}; }
    static TCC_METHOD VRows own_v() { return {own_qk().at(own_rows, 0)}; }
    static TCC_METHOD QkRows other_qk(int stage) { return {(T *)(tcc_shared() + stages_at + stage * stage_bytes)}; }
    static TCC_METHOD VRows other_v(int stage) { return {other_qk(stage).at(tile_rows, 0)}; }
    static TCC_METHOD uint32_t *statistics(int stage) { return (uint32_t *)other_v(stage).at(tile_rows, 0); }
    static TCC_METHOD tcc_statistics staged(int stage, int query) {
        return tcc_get_words<TCC_SHARED, tcc_statistics>(statistics(stage) + query, tile_rows);
    }

    template <int ROWS> TCC_METHOD void fill_keys(QkRows k, VRows v, int from) const {
        k.template fill<ROWS, threads, P>(P::keys - from, [&](int row) { return p.k(batch, group, from + row); });
        v.template fill<ROWS, threads, P>(P::keys - from, [&](int row) { return p.v(batch, group, from + row); });
    }

    template <int ROWS> TCC_METHOD void fill_queries(QkRows q, [[maybe_unused]] VRows dout, int from) const {
        q.template fill<ROWS, threads, P>(
            queries - from, [&](int row) { return p.q(batch, head(from + row), (from + row) % P::queries); });
        if constexpr (BACKWARD)
            dout.template fill<ROWS, threads, P>(
                queries - from, [&](int row) { return p.dout(batch, head(from + row), (from + row) % P::queries); });
    }

    TCC_METHOD tcc_statistics statistics_of(int query) const {
        return query < queries ? tcc_statistics_of(p, batch, head(query), query % P::queries) : tcc_statistics();
    }

    TCC_METHOD void fill_tile(int tile, int stage) const {
        if constexpr (OWNS_KEYS) {
            fill_queries<tile_rows>(other_qk(stage), other_v(stage), tile * tile_rows);
            for (int row = threadIdx.x; row < tile_rows; row += threads)
                tcc_put_words<TCC_SHARED>(statistics(stage) + row, tile_rows, statistics_of(tile * tile_rows + row));
        } else {
            fill_keys<tile_rows>(other_qk(stage), other_v(stage), tile * tile_rows);
        }
    }

    /* work(query, key), for rows that may not exist. */
    template <class Work> TCC_METHOD auto with_pair(int own, int other, Work work) const {
        const int row = OWNS_KEYS ? other : own, real = min(row, queries - 1);
        tcc_query<P> query = tcc_query_at<1>(p, batch, head(real), real % P::queries);
        query.exists = row < queries;
        return work(query, tcc_key_at<64>(p, batch, head(real), OWNS_KEYS ? own : other));
    }

    TCC_METHOD bool sees(int own, int other) const {
        return with_pair(own, other, [&](const auto &query, const auto &key) { return tcc_sees(p, query, key); });
    }

    /* An order in which the own side sees the other where its number is not less. */
    TCC_METHOD int order(int row, bool is_key) const {
        if constexpr (P::causal)
            return (OWNS_KEYS ? -1 : 1) *
                   (is_key ? p.of_key(0, 0, row).position : p.of_query(0, 0, row % P::queries).position);
        return 0;
    }

    TCC_METHOD int tile_at(int turn) const { return splits > 1 ? turn * splits + part : turn; }

    TCC_METHOD void survey(int first_turn, int count) const {
        const int lane = threadIdx.x % 32, own_end = tcc_min(first + own_rows, own_count);
        tcc_maximum<int32_t> latest;
        tcc_minimum<int32_t> earliest;
        for (int own = first + lane; own < own_end; own += 32) {
            latest = latest.add(order(own, OWNS_KEYS));
            earliest = earliest.add(order(own, OWNS_KEYS));
        }
        latest = tcc_reduce_lanes<1, 32>(latest);
        earliest = tcc_reduce_lanes<1, 32>(earliest);
        for (int tile = threadIdx.x / 32; tile < count; tile += P::warps) {
            bool any = false, all = true;
            for (int row = lane; row < tile_rows; row += 32) {
                const int other = tile_at(first_turn + tile) * tile_rows + row;
                const int place = other < other_count ? order(other, !OWNS_KEYS) : INT32_MAX;
                all &= place <= earliest.best;
                any |= !P::masked && place <= latest.best;
                for (int own = first; P::masked && place <= latest.best && own < own_end && (all || !any); own++) {
                    const bool seen = sees(own, other);
                    any |= seen;
                    all &= seen;
                }
            }
            const int votes = tcc_reduce_lanes<1, 32>(tcc_sum<int32_t>{(int)any + 64 * (int)!all}).total;
            const uint32_t state = votes % 64 == 0 ? TCC_TILE_HIDDEN : votes < 64 ? TCC_TILE_VISIBLE : TCC_TILE_PARTIAL;
            if (lane == 0) tcc_store_shared((bool *)tcc_shared() + tile, tcc_pack<bool, 1>{{state}});
        }
    }

    static TCC_METHOD uint32_t state_of(int tile) {
        return tcc_load_shared<1>((const bool *)tcc_shared() + tile).words[0] & 3;
    }

    static TCC_METHOD int next_tile(int tile, int count) {
        while (tile < count && state_of(tile) == TCC_TILE_HIDDEN) tile++;
        return tile;
    }

    TCC_METHOD Tile scored(int tile, int stage, bool is_partial) const {
        Tile t = {tile * tile_rows, stage, {}, {}};
        t.scores.add_dots(own_qk(), other_qk(stage));
        t.scores.each([&](float &x, int n, int i) {
            auto score_of = [&](const tcc_query<P> &query, const tcc_key<P> &key) {
                return tcc_score_of(p, x, query, key);
            };
            const tcc_score score =
                P::biased ? with_pair(first + Scores::row(i / 2), t.first + Scores::column(n, i), score_of)
                          : score_of({}, {});
            x = score.value, t.slopes.at[n][i] = score.slope;
        });
        if (is_partial)
            t.scores.each([&](float &x, int n, int i) {
                if (!sees(first + Scores::row(i / 2), t.first + Scores::column(n, i))) x = -INFINITY;
            });
        return t;
    }

    /* Calls work(tile) for each with something to see. */
    template <class Work> TCC_METHOD void walk(Work work) const {
        if constexpr (OWNS_KEYS)
            fill_keys<own_rows>(own_qk(), own_v(), first);
        else
            fill_queries<own_rows>(own_qk(), own_v(), first);
        constexpr int end = (tiles + splits - 1) / splits;
        for (int begin = 0; begin < end; begin += TCC_SURVEYED_TILES) {
            const int count = tcc_min(end - begin, (int)TCC_SURVEYED_TILES);
            survey(begin, count);
            tcc_sync_block();
            int tile = next_tile(0, count), stage = 0;
            if (tile < count) fill_tile(tile_at(begin + tile), 0);
            while (tile < count) {
                const int next = next_tile(tile + 1, count);
                tcc_commit_copies();
                tcc_await_copies<0>();
                tcc_sync_block();
                if (P::stages > 1 && next < count) fill_tile(tile_at(begin + next), stage ^ 1);
                work(scored(tile_at(begin + tile), stage, state_of(tile) == TCC_TILE_PARTIAL));
                if constexpr (P::stages > 1) {
                    stage ^= 1;
                } else {
                    tcc_sync_block();
                    if (next < count) fill_tile(tile_at(begin + next), 0);
                }
                tile = next;
            }
            tcc_sync_block();
        }
        tcc_commit_copies();
        tcc_await_copies<0>();
    }
};

template <class P> TCC_INLINE void tcc_attend(const P &p) {
    typedef tcc_attention_walk<P, false, false> Walk;
    const Walk walk(p);
    tcc_fragments<Walk::VRows::padded / 8> out = {};
    float top[2] = {TCC_LEAST_SCORE, TCC_LEAST_SCORE}, total[2] = {0, 0};
    walk.walk([&](typename Walk::Tile tile) {
        float most[2] = {top[0], top[1]}, shrink[2];
        tile.scores.each([&](float &x, int, int i) { most[i / 2] = fmaxf(most[i / 2], x); });
#pragma unroll
        for (int half = 0; half < 2; half++) {
            most[half] = tcc_reduce_lanes<1, 4>(tcc_maximum<float>{most[half]}).best;
            shrink[half] = tcc_fast_exp(top[half] - most[half]);
            total[half] *= shrink[half];
            top[half] = most[half];
        }
        tile.scores.each([&](float &x, int, int i) { total[i / 2] += x = tcc_fast_exp(x - top[i / 2]); });
        out.each([&](float &x, int, int i) { x *= shrink[i / 2]; });
        out.add_product(tile.scores, Walk::other_v(tile.stage));
    });
    [[maybe_unused]] const tcc_splits<P, Walk::own_rows> splits = {p, (int)(blockIdx.x / P::parts), walk.batch,
                                                                   walk.group, walk.first};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float sum = tcc_reduce_lanes<1, 4>(tcc_sum<float>{total[half]}).total;
        const int query = walk.first + out.row(half);
        if (query >= Walk::queries) continue;
        if constexpr (P::parts > 1) {
#pragma unroll
            for (int n = 0; n < (P::v_size + 7) / 8; n++)
                if (out.column(n, 0) < P::v_size)
                    splits.put(out.row(half), out.column(n, 0),
                               {top[half], sum, {out.at[n][2 * half], out.at[n][2 * half + 1]}});
        } else {
            const int head = walk.head(query), at = query % P::queries;
            const float factor = tcc_finish_query(p, walk.batch, head, at, top[half], sum, threadIdx.x % 4 == 0);
            out.template store_row<P::v_size, P::aligned>(half, p.first_result(walk.batch, head, at), factor);
        }
    }
    if constexpr (P::parts > 1) splits.merge_if_last();
}

template <class P> TCC_INLINE void tcc_attend_dq(const P &p) {
    typedef tcc_attention_walk<P, false, true> Walk;
    const Walk walk(p);
    tcc_fragments<Walk::QkRows::padded / 8> dq = {};
    const tcc_statistics own[] = {walk.statistics_of(walk.first + dq.row(0)),
                                  walk.statistics_of(walk.first + dq.row(1))};
    walk.walk([&](typename Walk::Tile tile) {
        typename Walk::Scores dweights = {};
        dweights.add_dots(Walk::own_v(), Walk::other_v(tile.stage));
        tile.scores.each([&](float &x, int n, int i) {
            x = tcc_score_gradient(tcc_weight_of(x, own[i / 2]), dweights.at[n][i], own[i / 2].delta,
                                   tile.slopes.at[n][i]);
        });
        dq.add_product(tile.scores, Walk::other_qk(tile.stage));
    });
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int query = walk.first + dq.row(half);
        if (query < Walk::queries)
            dq.template store_row<P::qk_size, P::aligned>(
                half, p.first_result(walk.batch, walk.head(query), query % P::queries), P::scale);
    }
}

/* Each own row's sums of its scores' gradients, times the problem's weight(), by its bin(). They grow in shared memory,
 * where `sharers` of the row's four threads have one set of `bins` words, and add to it in turn. */
template <bool OWNS_KEYS, class P> TCC_INLINE void tcc_sum_in_bins(const P &p) {
    typedef tcc_attention_walk<P, OWNS_KEYS, true> Walk;
    typedef typename Walk::Scores Scores;
    constexpr int sets = Walk::threads / P::sharers;
    static_assert(Walk::shared_bytes + 8 * P::bins * sets == P::shared_bytes, "the compiler lays it out alike");
    const Walk walk(p);
    const int own_turn = threadIdx.x % P::sharers;
    auto sum_at = [](int bin, int half) {
        return (float *)(tcc_shared() + Walk::shared_bytes) + (2 * bin + half) * sets + threadIdx.x / P::sharers;
    };
    for (int i = own_turn; i < 2 * P::bins; i += P::sharers) tcc_put_shared(sum_at(i / 2, i % 2), 0.0f);
    tcc_statistics own[2];
    for (int half = 0; half < 2 && !OWNS_KEYS; half++) own[half] = walk.statistics_of(walk.first + Scores::row(half));
    walk.walk([&](typename Walk::Tile tile) {
        Scores dweights = {};
        dweights.add_dots(Walk::own_v(), Walk::other_v(tile.stage));
        tile.scores.each([&](float &x, int n, int i) {
            const tcc_statistics known = OWNS_KEYS ? Walk::staged(tile.stage, Scores::column(n, i)) : own[i / 2];
            const float gradient = tcc_score_gradient(tcc_weight_of(x, known), dweights.at[n][i], known.delta, 1);
            walk.with_pair(walk.first + Scores::row(i / 2), tile.first + Scores::column(n, i),
                           [&](const auto &query, const auto &key) {
                               const int64_t bin =
                                   p.bin(query.batch, query.head, query.at, key.at, query.facts, key.facts);
                               const float weight =
                                   p.weight(query.batch, query.head, query.at, key.at, query.facts, key.facts);
#pragma unroll 1
                               for (int turn = 0; turn < P::sharers; turn++) {
                                   if (turn == own_turn && gradient != 0 && bin >= 0 && bin < P::bins)
                                       tcc_put_shared(sum_at((int)bin, i / 2),
                                                      fmaf(gradient, weight, tcc_get_shared(sum_at((int)bin, i / 2))));
                                   if constexpr (P::sharers > 1) tcc_sync_warp();
                               }
                           });
        });
    });
    for (int i = own_turn; i < 2 * P::bins; i += P::sharers) {
        float sum = tcc_get_shared(sum_at(i / 2, i % 2));
        if constexpr (P::sharers == 1) sum = tcc_reduce_lanes<1, 4>(tcc_sum<float>{sum}).total;
        const int row = walk.first + Scores::row(i % 2);
        if (row >= Walk::own_count || threadIdx.x % 4 >= P::sharers) continue;
        float *sums = OWNS_KEYS ? p.first_result(walk.batch, walk.group, row)
                                : p.first_result(walk.batch, walk.head(row), row % P::queries);
        tcc_put(sums + i / 2, sum);
    }
}

template <class P> TCC_INLINE void tcc_attend_dbias(const P &p) { tcc_sum_in_bins<false>(p); }
template <class P> TCC_INLINE void tcc_attend_dbias_keys(const P &p) { tcc_sum_in_bins<true>(p); }

template <bool DK, bool DV, class P> TCC_INLINE void tcc_attend_keys(const P &p) {
    typedef tcc_attention_walk<P, true, true> Walk;
    const Walk walk(p);
    tcc_fragments<DK ? Walk::QkRows::padded / 8 : 1> dk = {};
    tcc_fragments<DV ? Walk::VRows::padded / 8 : 1> dv = {};
    walk.walk([&](typename Walk::Tile tile) {
        auto query = [&](int n, int i) { return Walk::staged(tile.stage, dk.column(n, i)); };
        tile.scores.each([&](float &x, int n, int i) { x = tcc_weight_of(x, query(n, i)); });
        if constexpr (DV) dv.add_product(tile.scores, Walk::other_v(tile.stage));
        if constexpr (DK) {
            typename Walk::Scores dweights = {};
            dweights.add_dots(Walk::own_v(), Walk::other_v(tile.stage));
            tile.scores.each([&](float &x, int n, int i) {
                x = tcc_score_gradient(x, dweights.at[n][i], query(n, i).delta, tile.slopes.at[n][i]);
            });
            dk.add_product(tile.scores, Walk::other_qk(tile.stage));
        }
    });
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int key = walk.first + dk.row(half);
        if (key >= P::keys) continue;
        if constexpr (DK)
            dk.template store_row<P::qk_size, P::aligned>(half, p.first_result(walk.batch, walk.group, key), P::scale);
        if constexpr (DV)
            dv.template store_row<P::v_size, P::aligned>(half, p.second_result(walk.batch, walk.group, key), 1);
    }
}

/* Where registers cannot hold both gradients, each has blocks of its own. */
template <class P> TCC_INLINE void tcc_attend_dkv(const P &p) {
    if constexpr (P::parts == 1)
        tcc_attend_keys<true, P::has_second_result>(p);
    else if (blockIdx.x % 2)
        tcc_attend_keys<false, P::has_second_result>(p);
    else
        tcc_attend_keys<true, false>(p);
}

#endif
