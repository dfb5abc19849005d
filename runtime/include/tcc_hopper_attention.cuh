/* Flash attention on Hopper: one persistent block an SM, in which one warp loads by the copy engine and two warpgroups
 * multiply by wgmma. There is one kernel for the output, one for dq and one for dk and dv, so no sum is split among
 * blocks.
 *
 * A *job* is 128 rows of one head: keys for dk and dv, and else queries. The block holds those, 64 for each warpgroup,
 * and *visits* the other side's rows a tile at a time. Only the loader knows which tiles are hidden: it leaves a note
 * with each one that it loads. A test takes out each line that is marked "sync", and the twin must object.
 *
 * Beyond what tcc_scores.cuh lists, the generated problem gives
 *
 *     pass, tile_rows, stages
 *     q_box, k_box, ...   from (batch, head or group, position) to the corner of a box, of q_box_rows and so on
 *     claims()            a counter that is zero between launches
 *     surveyed, states    whether tcc_survey has run first; and a row of its table, with a byte for each tile
 *
 * Without a survey there is no mask, and positions rise by one. The tensor maps are q's, k's, v's and dout's. */
#ifndef TCC_HOPPER_ATTENTION_CUH
#define TCC_HOPPER_ATTENTION_CUH

#include "tcc_scores.cuh"

#include <tcc_hopper_ptx.cuh>

TCC_INLINE tcc_box tcc_box_at(uint64_t row, uint64_t outer, uint64_t page) {
    return {0, (int)row, (int)outer, (int)page};
}
/* A box of zeros. */
TCC_INLINE tcc_box tcc_nowhere() { return {0, -TCC_BOX_ROWS, 0, 0}; }

#if TCC_HOPPER

/* One instruction scales a product and subtracts the scaled maximum, or the lse, from it. That is rounded on its own,
 * which up to this size changes a weight by less than 2^-14. Past it they are subtracted first. */
constexpr float TCC_FOLDED_EXPONENT = 1024;

TCC_INLINE bool tcc_is_huge(const tcc_statistics &query) {
    return fabsf(query.top) > TCC_FOLDED_EXPONENT / TCC_LOG2_E && query.top != INFINITY;
}

/* Unless a query beside it is huge, `top` becomes its whole log-sum-exp, in base 2. */
TCC_INLINE void tcc_fold(tcc_statistics &query, bool huge) {
    if (!huge) query.top = (query.top + query.log_total) * TCC_LOG2_E;
}

template <class P> struct tcc_sides {
    static constexpr bool owns_keys = P::pass == TCC_DKV;
    static constexpr int own_count = owns_keys ? P::keys : P::queries, other_count = owns_keys ? P::queries : P::keys;
    static constexpr int own_tiles = (own_count + 127) / 128, tiles = (other_count + P::tile_rows - 1) / P::tile_rows;

    static TCC_METHOD auto own(const P &p, int batch, int head, int at) {
        if constexpr (owns_keys)
            return tcc_key_at<128>(p, batch, head, at);
        else
            return tcc_query_at<128>(p, batch, head, at);
    }
    static TCC_METHOD auto other(const P &p, int batch, int head, int at) {
        if constexpr (owns_keys)
            return tcc_query_at<P::tile_rows>(p, batch, head, at);
        else
            return tcc_key_at<P::tile_rows>(p, batch, head, at);
    }
    template <class Own, class Other> static TCC_METHOD bool sees(const P &p, const Own &own, const Other &other) {
        if constexpr (owns_keys)
            return tcc_sees(p, other, own);
        else
            return tcc_sees(p, own, other);
    }
    /* The survey has `surveyed_batch` entries and `surveyed_heads` heads: all, or one if the mask is the same for all.
     */
    static TCC_METHOD auto states(const P &p, int batch, int head, int own_tile) {
        const int64_t which = (P::surveyed_batch > 1) * batch * P::surveyed_heads + (P::surveyed_heads > 1) * head;
        return p.states(which * own_tiles + own_tile);
    }
};

/* A warp looks at a pair of tiles, four own rows in each lane, until it knows their state. */
template <class P> TCC_INLINE uint32_t tcc_survey_tile(const P &p, int batch, int head, int top, int first) {
    typedef tcc_sides<P> S;
    const int lane = threadIdx.x % 32;
    decltype(S::own(p, 0, 0, 0)) own[4];
#pragma unroll
    for (int i = 0; i < 4; i++) own[i] = S::own(p, batch, head, min(top + 4 * lane + i, S::own_count - 1));
    if constexpr (P::causal) {
        tcc_maximum<int32_t> query;
        tcc_minimum<int32_t> key;
        for (int i = 0; i < 4; i++) {
            const int other = S::other(p, batch, head, first + lane + 32 * i % P::tile_rows).facts.position;
            query = query.add(S::owns_keys ? other : own[i].facts.position);
            key = key.add(S::owns_keys ? own[i].facts.position : other);
        }
        if (tcc_reduce_lanes<1, 32>(key).best > tcc_reduce_lanes<1, 32>(query).best) return TCC_TILE_HIDDEN;
    }
    enum { SOME_SEEN = 1, SOME_HIDDEN = 2 };
    uint32_t found = 0;
#pragma unroll 1
    for (int row = first; row < first + P::tile_rows && found != (SOME_SEEN | SOME_HIDDEN); row += 16) {
        bool any = false, all = true;
#pragma unroll
        for (int j = 0; j < 16; j++) {
            const auto other = S::other(p, batch, head, row + j);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const bool seen = S::sees(p, own[i], other);
                any |= seen, all &= seen;
            }
        }
        found |= tcc_or_lanes(any * SOME_SEEN | !all * SOME_HIDDEN);
    }
    return found == SOME_SEEN ? TCC_TILE_VISIBLE : found == SOME_HIDDEN ? TCC_TILE_HIDDEN : TCC_TILE_PARTIAL;
}

/* A few heads at a time, so that what they visit stays in L2, and among those the longest jobs first. */
template <class P> struct tcc_job {
    typedef tcc_sides<P> S;
    static constexpr int group = P::heads / P::groups,
                         members = S::owns_keys ? group : 1; /* the heads that it visits */
    static constexpr unsigned heads = S::owns_keys ? P::groups : P::heads, all_heads = P::batch * heads;
    static constexpr unsigned count = all_heads * S::own_tiles, together = P::pass == TCC_FORWARD ? 8 : 16;
    int batch, head, top;

    TCC_METHOD explicit tcc_job(unsigned index) {
        constexpr unsigned last_few = all_heads % together ? all_heads % together : together;
        const unsigned first = index / (together * S::own_tiles) * together, within = index % (together * S::own_tiles);
        const bool is_last = first + together > all_heads;
        const unsigned which = first + (is_last ? within % last_few : within % together);
        const int tile = (int)(is_last ? within / last_few : within / together);
        batch = (int)(which / heads), head = (int)(which % heads);
        top = 128 * (S::owns_keys ? tile : S::own_tiles - 1 - tile);
    }
    TCC_METHOD int query_head(int member) const { return head * members + member; }
};

/* The tiles that a job visits in one head, from the last down. */
template <class P, bool SURVEYED = P::surveyed> struct tcc_route {
    typedef tcc_sides<P> S;
    int begin = 0, end = S::tiles, whole_begin = 0, whole_end = S::owns_keys ? S::tiles : P::keys / P::tile_rows;

    TCC_METHOD tcc_route([[maybe_unused]] const P &p, [[maybe_unused]] const tcc_job<P> &job, int) {
        if constexpr (P::causal) {
            const int lead = p.of_query(0, 0, 0).position - p.of_key(0, 0, 0).position;
            const int bottom = min(job.top + 128, S::own_count);
            if constexpr (S::owns_keys) {
                begin = max(job.top - lead, 0) / P::tile_rows;
                whole_begin = (max(bottom - 1 - lead, 0) + P::tile_rows - 1) / P::tile_rows;
            } else {
                end = min(end, (max(bottom + lead, 0) + P::tile_rows - 1) / P::tile_rows);
                whole_end = min(whole_end, max(job.top + lead + 1, 0) / P::tile_rows);
            }
        }
    }
    /* Negative if there is none. */
    TCC_METHOD int before(int tile) const { return min(tile, end) > begin ? min(tile, end) - 1 : -1; }
    TCC_METHOD bool is_partial(int tile) const { return tile < whole_begin || tile >= whole_end; }
};

template <class P> struct tcc_route<P, true> {
    const bool *states; /* zero where hidden, in whole runs of eight */

    TCC_METHOD tcc_route(const P &p, const tcc_job<P> &job, int head)
        : states(tcc_sides<P>::states(p, job.batch, head, job.top / 128)) {}
    TCC_METHOD int before(int tile) const {
#pragma unroll 1
        while (--tile >= 0) {
            const uint64_t eight = (uint64_t)tcc_fetch_one((const int64_t *)states + tile / 8) << (56 - tile % 8 * 8);
            if (eight) return tile - __clzll(eight) / 8;
            tile &= ~7;
        }
        return -1;
    }
    TCC_METHOD bool is_partial(int tile) const {
        return (tcc_fetch<1>(states + tile).words[0] & 3) != TCC_TILE_VISIBLE;
    }
};

/* The note that goes with a tile. */
struct tcc_visit {
    enum { LAST = 1, PARTIAL = 2, HUGE_SCORES = 4, FLAGS = 8 };
    uint32_t word; /* the flags, and above them the tile, counted through all members */
    TCC_METHOD bool is(int flag) const { return word & flag; }
};

/* Shared memory. Each side has two parts: q or k, and dout or v. A part lies in strips of 64 columns. In the forward
 * pass a stage's parts have barriers of their own, since k is done with before v is needed. */
template <class P> struct tcc_attention_ring {
    static constexpr bool backward = P::pass != TCC_FORWARD;
    static constexpr int rows = P::tile_rows, stages = P::stages, barriers = backward ? stages : 2 * stages;
    static constexpr int qk_strips = (P::qk_size + 63) / 64, v_strips = P::v_size > 128 ? 4 : (P::v_size + 63) / 64;
    static constexpr int qk_row = 128 * qk_strips, v_row = 128 * v_strips; /* bytes */
    static constexpr int own_bytes = 128 * (qk_row + backward * v_row), stage_bytes = rows * (qk_row + v_row);
    static constexpr int statistics_at = own_bytes + stages * stage_bytes;
    static constexpr int barriers_at = statistics_at + (P::pass == TCC_DKV) * stages * rows * 12;
    static_assert(1024 + barriers_at + 128 == P::shared_bytes, "the compiler lays out shared memory alike");
    uint32_t origin, patience;

    /* n counts the block's visits. */
    TCC_METHOD uint32_t own(int part) const { return origin + part * 128 * qk_row; }
    TCC_METHOD uint32_t other(unsigned n, int part) const {
        return origin + own_bytes + n % stages * stage_bytes + part * rows * qk_row;
    }
    TCC_METHOD uint32_t statistics(unsigned n, int field) const {
        return origin + statistics_at + (n % stages * 3 + field) * rows * 4;
    }
    TCC_METHOD uint32_t full(unsigned n, int part) const {
        return origin + barriers_at + (part * stages + n % stages) * 8;
    }
    TCC_METHOD uint32_t empty(unsigned n, int part) const { return full(n, part) + 8 * barriers; }
    TCC_METHOD uint32_t own_full() const { return origin + barriers_at + 16 * barriers; }
    TCC_METHOD uint32_t own_empty() const { return own_full() + 8; }
    TCC_METHOD uint32_t ticket() const { return own_full() + 16; }
    TCC_METHOD uint32_t note(unsigned n) const { return ticket() + 4 + n % stages * 4; }

    TCC_METHOD void await_full(unsigned n, int part) const {
        tcc_barrier_await(full(n, part), n / stages % 2, patience); /* sync: full stage */
    }
    TCC_METHOD void await_empty(unsigned n, int part) const {
        tcc_barrier_await(empty(n, part), ~(n / stages) % 2, patience); /* sync: empty stage */
    }
    static TCC_METHOD void release(uint32_t barrier) {
        tcc_sync_warp(); /* sync: lanes' reads */
        if (threadIdx.x % 32 == 0) tcc_barrier_arrive(barrier);
    }
    /* The shuffle tells nvcc that all lanes have the same. */
    static TCC_METHOD uint32_t word_at(uint32_t at) {
        return tcc_shuffle_word(tcc_load_shared_at<1, uint32_t>(at).words[0], 0);
    }
    /* The index of the block's next job, once its rows are in. */
    TCC_METHOD unsigned await_job(unsigned number) const {
        tcc_barrier_await(own_full(), number % 2, patience); /* sync: own rows */
        return word_at(ticket());
    }
};

/* Rows from COUNT on are zeros. */
template <int ROWS, int STRIPS, int BOX_ROWS, int COUNT, class Corner>
TCC_INLINE void tcc_load_rows(uint32_t at, const tcc_tensor_map &map, int first, uint32_t barrier, Corner corner) {
#pragma unroll 2
    for (int row = 0; row < ROWS; row += BOX_ROWS) {
        tcc_box box = COUNT % ROWS == 0 || first + row < COUNT ? corner(first + row) : tcc_nowhere();
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++, box.column += 64)
            tcc_load_box(at + (strip * ROWS + row) * TCC_BOX_ROW_BYTES, map, box, barrier);
    }
}

template <class P> struct tcc_attention_loader {
    typedef tcc_sides<P> S;
    typedef tcc_attention_ring<P> Ring;
    /* For dk and dv a whole warp brings the queries' statistics, which a box could not take as they lie. */
    static constexpr int lanes = S::owns_keys ? 32 : 1;
    const P &p;
    const Ring &ring;
    const tcc_tensor_map *maps;
    unsigned n;

    template <bool KEYS, int ROWS, int PART>
    TCC_METHOD void load(uint32_t at, int batch, int head, int first, uint32_t barrier) const {
        if constexpr (KEYS && !PART)
            tcc_load_rows<ROWS, Ring::qk_strips, P::k_box_rows, P::keys>(
                at, maps[1], first, barrier, [&](int row) { return p.k_box(batch, head, row); });
        else if constexpr (KEYS)
            tcc_load_rows<ROWS, Ring::v_strips, P::v_box_rows, P::keys>(
                at, maps[2], first, barrier, [&](int row) { return p.v_box(batch, head, row); });
        else if constexpr (!PART)
            tcc_load_rows<ROWS, Ring::qk_strips, P::q_box_rows, P::queries>(
                at, maps[0], first, barrier, [&](int row) { return p.q_box(batch, head, row); });
        else
            tcc_load_rows<ROWS, Ring::v_strips, P::dout_box_rows, P::queries>(
                at, maps[3], first, barrier, [&](int row) { return p.dout_box(batch, head, row); });
    }

    /* Takes the stage. Returns whether some scores are huge. */
    TCC_METHOD bool bring_statistics(int batch, int head, int first) const {
        tcc_statistics queries[Ring::rows / 32];
        bool huge = tcc_changes_scores<P>;
#pragma unroll
        for (int i = 0; i < Ring::rows / 32; i++)
            if (first + 32 * i + (int)threadIdx.x < P::queries)
                queries[i] = tcc_statistics_of(p, batch, head, first + 32 * i + threadIdx.x);
#pragma unroll
        for (int i = 0; i < Ring::rows / 32; i++) huge |= tcc_is_huge(queries[i]);
        huge = tcc_or_lanes(huge);
        ring.await_empty(n, 0);
#pragma unroll
        for (int i = 0; i < Ring::rows / 32; i++) {
            tcc_fold(queries[i], huge);
            const float fields[] = {queries[i].top, queries[i].log_total, queries[i].delta};
#pragma unroll
            for (int j = 0; j < 3; j++)
                tcc_store_shared_at(ring.statistics(n, j) + 4 * (32 * i + threadIdx.x), tcc_pack_one<float>(fields[j]));
        }
        tcc_sync_warp(); /* sync: statistics */
        return huge;
    }

    TCC_METHOD void load_tile(int batch, int head, int first, uint32_t note) const {
        if constexpr (S::owns_keys)
            note |= bring_statistics(batch, head, first) * tcc_visit::HUGE_SCORES;
        else
            ring.await_empty(n, 0);
        if (threadIdx.x) return;
        tcc_store_shared_at(ring.note(n), tcc_pack_one<uint32_t>(note));
        tcc_barrier_expect(ring.full(n, 0), Ring::backward ? Ring::stage_bytes : Ring::rows * Ring::qk_row);
        load<!S::owns_keys, Ring::rows, 0>(ring.other(n, 0), batch, head, first, ring.full(n, 0));
        if constexpr (!Ring::backward) {
            ring.await_empty(n, 1);
            tcc_barrier_expect(ring.full(n, 1), Ring::rows * Ring::v_row);
        }
        load<!S::owns_keys, Ring::rows, 1>(ring.other(n, 1), batch, head, first, ring.full(n, !Ring::backward));
    }

    /* A job that sees nothing in a head still visits one tile there, so that no other code has that case. */
    TCC_METHOD void load_tiles(const tcc_job<P> &job) {
#pragma unroll 1
        for (int member = 0; member < job.members; member++) {
            const tcc_route<P> route(p, job, job.query_head(member));
#pragma unroll 1
            for (int tile = max(route.before(S::tiles), 0), next; tile >= 0; tile = next, n++) {
                next = route.before(tile);
                const uint32_t note = (member * S::tiles + tile) * tcc_visit::FLAGS |
                                      route.is_partial(tile) * tcc_visit::PARTIAL |
                                      (next < 0 && member == job.members - 1) * tcc_visit::LAST;
                load_tile(job.batch, S::owns_keys ? job.query_head(member) : job.head / job.group, tile * Ring::rows,
                          note);
            }
        }
    }

    /* Jobs are claimed from a counter, so a block that NCCL's kernels keep from its SM holds nothing up. */
    TCC_METHOD unsigned claim_job(unsigned number) const {
        const unsigned index = tcc_atomic_add(p.claims(), 1);
        tcc_barrier_await(ring.own_empty(), ~number % 2, ring.patience); /* sync: own rows done with */
        tcc_store_shared_at(ring.ticket(), tcc_pack_one<uint32_t>(index));
        if (index >= tcc_job<P>::count) {
            if (index == tcc_job<P>::count + gridDim.x - 1) tcc_atomic_add(p.claims(), ~index); /* the last of all */
            tcc_barrier_arrive(ring.own_full());
            return index;
        }
        const tcc_job<P> job(index);
        tcc_barrier_expect(ring.own_full(), Ring::own_bytes);
        load<S::owns_keys, 128, 0>(ring.own(0), job.batch, job.head, job.top, ring.own_full());
        if constexpr (Ring::backward)
            load<S::owns_keys, 128, 1>(ring.own(1), job.batch, job.head, job.top, ring.own_full());
        return index;
    }

    TCC_METHOD void run() {
#pragma unroll 1
        for (unsigned number = 0;; number++) {
            unsigned index = threadIdx.x ? 0 : claim_job(number);
            if constexpr (lanes > 1) index = tcc_shuffle_word(index, 0);
            if (index >= tcc_job<P>::count) return;
            load_tiles(tcc_job<P>(index));
        }
    }
};

/* A warpgroup's half of a job. A thread has two rows, 8 apart: sum i is in row i / 2 % 2. */
template <class P> struct tcc_half_job {
    typedef tcc_sides<P> S;
    typedef tcc_attention_ring<P> Ring;
    typedef typename P::T T;
    static constexpr int rows = P::tile_rows;
    typedef tcc_sums<rows> Scores;
    typedef tcc_held_operand<rows> Weights;
    const P &p;
    const Ring &ring;
    int group;
    tcc_job<P> job;

    TCC_METHOD int row(int half) const {
        return job.top + 64 * group + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    }

    /* sums = own * transpose(other) */
    template <int PART> TCC_METHOD void start_dots(Scores &sums, unsigned n) const {
        const uint64_t a = tcc_box_operand(ring.own(PART) + group * TCC_BOX_BYTES),
                       b = tcc_box_operand(ring.other(n, PART));
        tcc_begin_products(); /* sync: dots' fence */
#pragma unroll
        for (int i = 0; i < ((PART ? P::v_size : P::qk_size) + 15) / 16; i++)
            tcc_multiply<T, T, false, false>(sums, a + i / 4 * 1024 + i % 4 * 2, b + i / 4 * rows * 8 + i % 4 * 2, i);
        tcc_commit_products();
    }

    /* sums += weights * other */
    template <int PART, int COLUMNS>
    TCC_METHOD void start_mix(tcc_sums<COLUMNS> &sums, const Weights &weights, unsigned n) const {
        const uint64_t b = tcc_box_operand(ring.other(n, PART), rows * TCC_BOX_ROW_BYTES);
        tcc_begin_products(); /* sync: mix's fence */
#pragma unroll
        for (int i = 0; i < rows / 16; i++) tcc_multiply_held<T, true>(sums, weights, i, b + i * 128, true);
        tcc_commit_products();
    }

    static TCC_METHOD void narrow(Weights &weights, Scores &scores) {
#pragma unroll
        for (int i = 0; i < rows / 4; i++) weights[i] = tcc_narrow_pair<T>(scores[2 * i], scores[2 * i + 1]);
    }

    /* Calls work(i, query, key) for each of the thread's scores. */
    template <class Work> TCC_METHOD void each_pair(tcc_visit visit, Work work) const {
        const unsigned tile = visit.word / tcc_visit::FLAGS;
        const int head = job.query_head(job.members > 1 ? tile / S::tiles : 0);
        const int first = (job.members > 1 ? tile % S::tiles : tile) * rows + threadIdx.x % 4 * 2;
        const decltype(S::own(p, 0, 0, 0)) own[] = {S::own(p, job.batch, head, row(0)),
                                                    S::own(p, job.batch, head, row(1))};
#pragma unroll
        for (int j = 0; j < rows / 4; j++) {
            const auto other = S::other(p, job.batch, head, first + j / 2 * 8 + j % 2);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                if constexpr (S::owns_keys)
                    work(j / 2 * 4 + 2 * half + j % 2, other, own[half]);
                else
                    work(j / 2 * 4 + 2 * half + j % 2, own[half], other);
            }
        }
    }

    /* Never, if the tiles are whole and nothing is hidden. */
    static TCC_METHOD bool is_partial(tcc_visit visit) {
        return (P::causal || P::masked || (!S::owns_keys && P::keys % rows)) && visit.is(tcc_visit::PARTIAL);
    }

    template <int SIZE, int COLUMNS>
    static TCC_METHOD void store_row(T *to, tcc_sums<COLUMNS> &sums, int half, float factor) {
#pragma unroll
        for (int j = 0; j < SIZE / 8; j++)
            tcc_store(to + 8 * j + threadIdx.x % 4 * 2,
                      tcc_pack<T, 2>{
                          {tcc_narrow_pair<T>(sums[4 * j + 2 * half] * factor, sums[4 * j + 2 * half + 1] * factor)}});
    }
};

template <int COLUMNS> TCC_INLINE void tcc_clear(tcc_sums<COLUMNS> &sums) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) sums[i] = 0;
}

/* The online softmax of a thread's two rows. The totals stay apart within a quad until the end. */
template <class P> struct tcc_softmax {
    /* Unless scores are changed, they stay products until the exponent. */
    static constexpr float unit = tcc_changes_scores<P> ? 1 : P::scale, to_exponent = unit * TCC_LOG2_E;
    float top[2] = {TCC_LEAST_SCORE, TCC_LEAST_SCORE}, total[2] = {0, 0}, shrink[2];

    /* Turns products into weights. */
    TCC_METHOD void take(const tcc_half_job<P> &half, tcc_visit visit, tcc_sums<P::tile_rows> &s) {
        constexpr int count = P::tile_rows / 2;
        if constexpr (tcc_changes_scores<P>)
            half.each_pair(visit, [&](int i, const auto &query, const auto &key) {
                s[i] = tcc_score_of(half.p, s[i], query, key).value;
            });
        if (half.is_partial(visit))
            half.each_pair(visit, [&](int i, const auto &query, const auto &key) {
                s[i] = tcc_sees(half.p, query, key) ? s[i] : -INFINITY;
            });
        float shift[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float most = top[r];
#pragma unroll
            for (int j = 0; j < count / 2; j++) most = fmaxf(most, s[j / 2 * 4 + 2 * r + j % 2]);
            most = fmaxf(most, tcc_shuffle_xor(most, 1));
            most = fmaxf(most, tcc_shuffle_xor(most, 2));
            shrink[r] = tcc_exp2((top[r] - most) * to_exponent);
            top[r] = most, shift[r] = most * to_exponent;
        }
        if (tcc_changes_scores<P> || fmaxf(fabsf(shift[0]), fabsf(shift[1])) > TCC_FOLDED_EXPONENT) {
#pragma unroll
            for (int i = 0; i < count; i++) s[i] -= top[i / 2 % 2];
            shift[0] = shift[1] = 0;
        }
        float sum[2];
#pragma unroll
        for (int i = 0; i < count; i++) {
            const int r = i / 2 % 2;
            s[i] = tcc_exp2(fmaf(s[i], to_exponent, -shift[r]));
            sum[r] = i == 2 * r ? s[i] : sum[r] + s[i];
        }
#pragma unroll
        for (int r = 0; r < 2; r++) total[r] = fmaf(total[r], shrink[r], sum[r]);
    }
};

/* A tile's softmax runs beside the last tile's product with v. The warpgroups take turns to issue, so that one's
 * softmax also runs beside the other's products. */
template <class P> TCC_INLINE void tcc_forward_job(const tcc_half_job<P> &half, unsigned &n) {
    const tcc_attention_ring<P> &ring = half.ring;
    tcc_sums<64 * tcc_attention_ring<P>::v_strips> y;
    tcc_sums<P::tile_rows> s;
    tcc_held_operand<P::tile_rows> weights;
    tcc_softmax<P> softmax;
    tcc_clear(y);
    ring.await_full(n, 0);
    half.template start_dots<0>(s, n);
    tcc_visit visit = {ring.word_at(ring.note(n))};
    tcc_await_products<0>(); /* sync: first scores */
    tcc_pin(s);
    ring.release(ring.empty(n, 0));
    softmax.take(half, visit, s);
    half.narrow(weights, s);
#pragma unroll 1
    while (!visit.is(tcc_visit::LAST)) {
        n++;
        tcc_sync_named(1 + half.group, 256); /* sync: turn */
        tcc_pin(y);
        ring.await_full(n, 0);
        half.template start_dots<0>(s, n);
        ring.await_full(n - 1, 1);
        half.template start_mix<1>(y, weights, n - 1);
        tcc_arrive_named(2 - half.group, 256);
        visit = {ring.word_at(ring.note(n))};
        tcc_await_products<1>(); /* sync: scores */
        tcc_pin(s);
        ring.release(ring.empty(n, 0));
        softmax.take(half, visit, s);
        tcc_await_products<0>(); /* sync: mix */
        tcc_pin(y), tcc_pin(s);
        ring.release(ring.empty(n - 1, 1));
        half.narrow(weights, s);
#pragma unroll
        for (int i = 0; i < 32 * ring.v_strips; i++) y[i] *= softmax.shrink[i / 2 % 2];
    }
    ring.release(ring.own_empty());
    tcc_pin(y);
    ring.await_full(n, 1);
    half.template start_mix<1>(y, weights, n);
    tcc_await_products<0>(); /* sync: last mix */
    tcc_pin(y);
    ring.release(ring.empty(n++, 1));
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float total = softmax.total[r];
        total += tcc_shuffle_xor(total, 1);
        total += tcc_shuffle_xor(total, 2);
        if (P::queries % 128 && half.row(r) >= P::queries) continue;
        const float factor = tcc_finish_query(half.p, half.job.batch, half.job.head, half.row(r),
                                              __fmul_rn(softmax.top[r], softmax.unit), total, threadIdx.x % 4 == 0);
        half.template store_row<P::v_size>(half.p.first_result(half.job.batch, half.job.head, half.row(r)), y, r,
                                           factor);
    }
}

/* The queries of a thread's scores: in registers if they are its two rows, and else with the tile. */
template <class P, bool OWNS_KEYS = P::pass == TCC_DKV> struct tcc_score_queries {
    tcc_statistics own[2];
    bool huge;

    TCC_METHOD explicit tcc_score_queries(const tcc_half_job<P> &half) {
#pragma unroll
        for (int r = 0; r < 2; r++)
            own[r] = tcc_statistics_of(half.p, half.job.batch, half.job.head, min(half.row(r), P::queries - 1));
        huge = tcc_changes_scores<P> || tcc_or_lanes(tcc_is_huge(own[0]) | tcc_is_huge(own[1]));
        tcc_fold(own[0], huge), tcc_fold(own[1], huge);
    }
    TCC_METHOD bool are_huge(tcc_visit) const { return huge; }
    /* For the four scores from i on. ptxas drops the loads of fields that go unused. */
    TCC_METHOD void read(tcc_statistics (&to)[4], unsigned, int) const {
#pragma unroll
        for (int j = 0; j < 4; j++) to[j] = own[j / 2];
    }
};

template <class P> struct tcc_score_queries<P, true> {
    const tcc_attention_ring<P> &ring;

    TCC_METHOD explicit tcc_score_queries(const tcc_half_job<P> &half) : ring(half.ring) {}
    TCC_METHOD bool are_huge(tcc_visit visit) const {
        return tcc_changes_scores<P> || visit.is(tcc_visit::HUGE_SCORES);
    }
    TCC_METHOD void read(tcc_statistics (&to)[4], unsigned n, int i) const {
        float pairs[3][2];
#pragma unroll
        for (int j = 0; j < 3; j++)
            tcc_unpack(tcc_load_shared_at<2, float>(ring.statistics(n, j) + threadIdx.x % 4 * 8 + i * 8), pairs[j]);
#pragma unroll
        for (int j = 0; j < 4; j++) to[j] = {pairs[0][j % 2], pairs[1][j % 2], pairs[2][j % 2]};
    }
};

/* For dk and dv the scores come out transposed, ready to be left operands. */
template <class P> TCC_INLINE void tcc_backward_job(const tcc_half_job<P> &half, unsigned &n) {
    typedef tcc_attention_ring<P> Ring;
    constexpr bool makes_dv = P::pass == TCC_DKV && P::has_second_result;
    constexpr int count = P::tile_rows / 2;
    const Ring &ring = half.ring;
    const tcc_score_queries<P> queries(half);
    tcc_sums<64 * Ring::qk_strips> first; /* dq or dk */
    tcc_sums<64 * Ring::v_strips> dv;
    tcc_clear(first), tcc_clear(dv);
    tcc_visit visit;
#pragma unroll 1
    do {
        tcc_sums<P::tile_rows> s, ds;
        tcc_held_operand<P::tile_rows> weights, slopes;
        tcc_statistics of[4];
        ring.await_full(n, 0);
        half.template start_dots<0>(s, n);
        half.template start_dots<1>(ds, n);
        visit = {ring.word_at(ring.note(n))};
        tcc_await_products<1>(); /* sync: scores again */
        tcc_pin(s);
        if (!queries.are_huge(visit)) {
#pragma unroll
            for (int i = 0; i < count; i++) {
                if (i % 4 == 0) queries.read(of, n, i);
                s[i] = tcc_exp2(fmaf(s[i], P::scale * TCC_LOG2_E, -of[i % 4].top));
            }
        }
        tcc_await_products<0>(); /* sync: weights' gradients */
        tcc_pin(s), tcc_pin(ds);
        if (!queries.are_huge(visit)) {
#pragma unroll
            for (int i = 0; i < count; i++) {
                if (i % 4 == 0) queries.read(of, n, i);
                ds[i] = s[i] * (ds[i] - of[i % 4].delta);
            }
        } else {
            half.each_pair(visit, [&](int i, const auto &query, const auto &key) {
                if (i % 4 == 0) queries.read(of, n, i);
                const tcc_score score = tcc_score_of(half.p, s[i], query, key);
                s[i] = tcc_weight_of(score.value, of[i % 4]);
                ds[i] = tcc_score_gradient(s[i], ds[i], of[i % 4].delta, score.slope);
            });
        }
        if (half.is_partial(visit))
            half.each_pair(visit, [&](int i, const auto &query, const auto &key) {
                const bool sees = tcc_sees(half.p, query, key);
                s[i] = sees ? s[i] : 0, ds[i] = sees ? ds[i] : 0;
            });
        if (visit.is(tcc_visit::LAST)) ring.release(ring.own_empty());
        half.narrow(slopes, ds);
        tcc_pin(first);
        if constexpr (makes_dv) {
            half.narrow(weights, s);
            tcc_pin(dv);
            half.template start_mix<1>(dv, weights, n);
        }
        half.template start_mix<0>(first, slopes, n);
        tcc_await_products<0>(); /* sync: gradients */
        tcc_pin(first);
        if constexpr (makes_dv) tcc_pin(dv);
        ring.release(ring.empty(n++, 0));
    } while (!visit.is(tcc_visit::LAST));
#pragma unroll
    for (int r = 0; r < 2; r++) {
        if (tcc_sides<P>::own_count % 128 && half.row(r) >= tcc_sides<P>::own_count) continue;
        half.template store_row<P::qk_size>(half.p.first_result(half.job.batch, half.job.head, half.row(r)), first, r,
                                            P::scale);
        if constexpr (makes_dv)
            half.template store_row<P::v_size>(half.p.second_result(half.job.batch, half.job.head, half.row(r)), dv, r,
                                               1);
    }
}

template <class P> TCC_INLINE void tcc_run_jobs(const P &p, const tcc_tensor_map *maps, uint32_t patience) {
    /* Seen through, the origin is worked out again in each loop, which can cost the kernel its uniform registers. */
    const tcc_attention_ring<P> ring = {tcc_shuffle_word(tcc_shared_origin(), 0), patience};
    if (!threadIdx.x) {
        for (int i = 0; i < ring.barriers; i++) {
            tcc_barrier_init(ring.full(i, i / ring.stages), 1);
            tcc_barrier_init(ring.empty(i, i / ring.stages), 8);
        }
        tcc_barrier_init(ring.own_full(), 1);
        tcc_barrier_init(ring.own_empty(), 8);
        tcc_publish_barriers(); /* sync: barriers' fence */
    }
    tcc_sync_block(); /* sync: barriers */
    const int warp = (int)tcc_shuffle_word(threadIdx.x / 32, 0), group = warp / 4 - 1;
    constexpr bool is_cramped = P::pass == TCC_DKV && P::biased;
    if (group < 0) {
        tcc_shrink_registers<is_cramped ? 24 : 40>();
        if (tcc_attention_loader<P>::lanes > 1 ? !warp : !threadIdx.x) tcc_attention_loader<P>{p, ring, maps, 0}.run();
    } else {
        tcc_grow_registers<is_cramped ? 240 : 232>();
        if (!ring.backward && group) tcc_arrive_named(1, 256); /* the first turn is the other's */
#pragma unroll 1
        for (unsigned number = 0, n = 0, index; (index = ring.await_job(number)) < tcc_job<P>::count; number++) {
            const tcc_half_job<P> half = {p, ring, group, tcc_job<P>(index)};
            if constexpr (P::pass == TCC_FORWARD)
                tcc_forward_job(half, n);
            else
                tcc_backward_job(half, n);
        }
    }
}

#endif

template <class P, int MAPS>
TCC_INLINE void tcc_hopper_attention([[maybe_unused]] const P &p,
                                     [[maybe_unused]] const tcc_hopper_launch<MAPS> &launch) {
#if TCC_HOPPER
    tcc_run_jobs(p, launch.maps, launch.head.patience);
#endif
}

/* Finds the state of each pair of tiles. */
template <class P> TCC_INLINE void tcc_survey([[maybe_unused]] const P &p, const tcc_hopper_launch<1> &) {
#if TCC_HOPPER
    typedef tcc_sides<P> S;
    constexpr uint64_t pairs = (uint64_t)P::surveyed_batch * P::surveyed_heads * S::own_tiles * S::tiles;
    for (uint64_t pair = threadIdx.x / 32 * gridDim.x + blockIdx.x; pair < pairs; pair += blockDim.x / 32 * gridDim.x) {
        const int tile = pair % S::tiles, own = pair / S::tiles % S::own_tiles, which = pair / S::tiles / S::own_tiles;
        const int batch = which / P::surveyed_heads, head = which % P::surveyed_heads;
        const uint32_t state = tcc_survey_tile(p, batch, head, 128 * own, tile * P::tile_rows);
        if (threadIdx.x % 32 == 0) tcc_store(S::states(p, batch, head, own) + tile, tcc_pack<bool, 1>{{state}});
    }
#endif
}

#endif
