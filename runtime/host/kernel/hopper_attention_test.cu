/* Flash attention's forward pass, as it gave right results on an H100: the weights are a left operand in registers, two
 * products are in flight at once, the warpgroups take turns by named barriers, and blocks claim tiles from a counter.
 */
#include "runtime/host/kernel/hopper_testing.cuh"

enum { ROWS = 128, HEADS = 2, TOKENS = 300, TILES_ACROSS = (TOKENS + ROWS - 1) / ROWS, TILES = HEADS * TILES_ACROSS };

enum mistake { NONE, EARLY_WEIGHTS, UNFENCED_WEIGHTS, EARLY_VALUES, ONE_FREES_QUERIES, NO_FIRST_TURN };

struct problem {
    tcc_tensor_map q, k, v;
    float *y;
    uint32_t *next_tile;
    mistake made;
};

/* A tile lies as D / 64 strips, each of 128 rows by 128 bytes. Keys and values have two stages each. */
template <int D> struct places {
    static constexpr uint32_t TILE = ROWS * D * 2, SHARED_BYTES = 1024 + 5 * TILE + 128;
    uint32_t q = tcc_shared_origin(), k = q + TILE, v = k + 2 * TILE, q_full = v + 2 * TILE, q_empty = q_full + 8;
    uint32_t k_full = q_full + 16, k_empty = k_full + 16, v_full = k_full + 32, v_empty = k_full + 48,
             posted = k_full + 64;
};

template <int D> static void load_tile(uint32_t at, const tcc_tensor_map &map, int row, int head, uint32_t full) {
    tcc_barrier_expect(full, places<D>::TILE);
    for (int i = 0; i < D / BOX * 2; i++)
        tcc_load_box(at + i * BOX_BYTES, map, {i / 2 * BOX, row + i % 2 * BOX, head}, full);
}

/* Keys go from the diagonal down, so only the first tile needs a mask. */
template <int D> static void produce(const problem &p, const places<D> &at) {
    for (uint32_t round = 0, n = 0;; round++) {
        const int tile = (int)tcc_atomic_add(p.next_tile, 1), head = tile % HEADS;
        tcc_barrier_await(at.q_empty, ~round & 1, PATIENCE);
        tcc_store_shared_at(at.posted, tcc_pack_one<int32_t>(tile));
        if (tile >= TILES) return tcc_barrier_expect(at.q_full, 0);
        load_tile<D>(at.q, p.q, tile / HEADS * ROWS, head, at.q_full);
        for (int j = tile / HEADS; j >= 0; j--, n++) {
            tcc_barrier_await(at.k_empty + n % 2 * 8, ~n / 2 % 2, PATIENCE);
            load_tile<D>(at.k + n % 2 * at.TILE, p.k, j * ROWS, head, at.k_full + n % 2 * 8);
            tcc_barrier_await(at.v_empty + n % 2 * 8, ~n / 2 % 2, PATIENCE);
            load_tile<D>(at.v + n % 2 * at.TILE, p.v, j * ROWS, head, at.v_full + n % 2 * 8);
        }
    }
}

static int row_of(int i) { return (int)(threadIdx.x - 128) / 32 * 16 + (int)threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
static int column_of(int i) { return i / 4 * 8 + (int)threadIdx.x % 4 * 2 + i % 2; }

static float score_scale(int size) { return 0.25f / sqrtf((float)size); }

template <int D> struct consumer {
    const problem &p;
    const places<D> &at;
    int group;
    uint32_t &n; /* key tiles so far */
    tcc_sums<D> y = {};
    tcc_sums<ROWS> s = {};
    tcc_held_operand<ROWS> weights = {};
    float top[2] = {-INFINITY, -INFINITY}, total[2] = {}, shrink[2] = {};

    void start_scores() {
        const uint64_t a = tcc_box_operand(at.q + group * BOX_BYTES), b = tcc_box_operand(at.k + n % 2 * at.TILE);
        tcc_barrier_await(at.k_full + n % 2 * 8, n / 2 % 2, PATIENCE);
        tcc_begin_products();
        for (uint64_t i = 0; i < D / 16; i++)
            tcc_multiply<tcc_bf16, tcc_bf16, false, false>(s, a + i / 4 * 1024 + i % 4 * 2,
                                                           b + i / 4 * 1024 + i % 4 * 2, i);
        tcc_commit_products();
    }

    void start_mix(uint32_t tile) {
        const uint64_t b = tcc_box_operand(at.v + tile % 2 * at.TILE, 2 * BOX_BYTES);
        tcc_barrier_await(at.v_full + tile % 2 * 8, tile / 2 % 2, PATIENCE);
        tcc_begin_products();
        if (p.made == UNFENCED_WEIGHTS) weights[0] = 0;
        for (int i = 0; i < ROWS / 16; i++)
            tcc_multiply_held<tcc_bf16, true>(y, weights, i, b + (uint64_t)i * 128, true);
        tcc_commit_products();
    }

    static void release(uint32_t empty, uint32_t tile) {
        if (threadIdx.x % 128 == 0) tcc_barrier_arrive(empty + tile % 2 * 8);
    }

    void take_softmax() {
        for (int r = 0; r < 2; r++) {
            float most = top[r], sum = 0;
            for (int j = 0; j < 32; j++) most = fmaxf(most, s[j / 2 * 4 + r * 2 + j % 2]);
            for (int mask : {1, 2}) most = fmaxf(most, tcc_shuffle_xor(most, mask));
            shrink[r] = expf((top[r] - most) * score_scale(D)), top[r] = most;
            for (int j = 0; j < 32; j++) {
                float &x = s[j / 2 * 4 + r * 2 + j % 2];
                sum += x = expf((x - most) * score_scale(D));
            }
            total[r] = total[r] * shrink[r] + sum;
        }
    }

    void pack_weights() {
        for (int i = 0; i < 32; i++) weights[i] = tcc_narrow_pair<tcc_bf16>(s[2 * i], s[2 * i + 1]);
    }

    void take_next_keys() {
        n++;
        tcc_sync_named(1 + group, 256);
        tcc_pin(y), start_scores(), start_mix(n - 1);
        tcc_arrive_named(2 - group, 256);
        tcc_await_products<1>(), tcc_pin(s), release(at.k_empty, n);
        take_softmax();
        if (p.made == EARLY_WEIGHTS) pack_weights();
        if (p.made == EARLY_VALUES) release(at.v_empty, n - 1);
        tcc_await_products<0>(), tcc_pin(y);
        if (p.made != EARLY_VALUES) release(at.v_empty, n - 1);
        pack_weights();
        for (int i = 0; i < D / 2; i++) y[i] *= shrink[i / 2 % 2];
    }

    void attend(int head, int key_tiles) {
        start_scores(), tcc_await_products<0>(), tcc_pin(s), release(at.k_empty, n);
        for (int i = 0; i < 64; i++)
            if (column_of(i) > row_of(i)) s[i] = -INFINITY;
        take_softmax(), pack_weights();
        for (int j = 1; j < key_tiles; j++) take_next_keys();
        if (p.made != ONE_FREES_QUERIES || threadIdx.x % 128 == 0) tcc_barrier_arrive(at.q_empty);
        tcc_pin(y), start_mix(n), tcc_await_products<0>(), tcc_pin(y), release(at.v_empty, n++);
        for (float &sum : total)
            for (int mask : {1, 2}) sum += tcc_shuffle_xor(sum, mask);
        for (int i = 0; i < D / 2; i++) {
            const int64_t row = (key_tiles - 1) * ROWS + row_of(i);
            if (row < TOKENS) tcc_put(p.y + (head * TOKENS + row) * D + column_of(i), y[i] / total[i / 2 % 2]);
        }
    }
};

template <int D> static __global__ void TCC_HOPPER_BOUNDS(384) forward(const __grid_constant__ problem p) {
    const places<D> at;
    if (!threadIdx.x) {
        tcc_barrier_init(at.q_full, 1), tcc_barrier_init(at.q_empty, p.made == ONE_FREES_QUERIES ? 2 : 256);
        for (uint32_t s : {0, 8}) {
            tcc_barrier_init(at.k_full + s, 1), tcc_barrier_init(at.v_full + s, 1);
            tcc_barrier_init(at.k_empty + s, 2), tcc_barrier_init(at.v_empty + s, 2);
        }
        tcc_publish_barriers();
    }
    tcc_sync_block();
    const int group = (int)threadIdx.x / 128 - 1;
    if (group < 0) {
        tcc_shrink_registers<40>();
        if (!threadIdx.x) produce(p, at);
        return;
    }
    tcc_grow_registers<232>();
    if (group && p.made != NO_FIRST_TURN) tcc_arrive_named(1, 256);
    for (uint32_t round = 0, n = 0;; round++) {
        tcc_barrier_await(at.q_full, round & 1, PATIENCE);
        const int tile = tcc_only_element(tcc_load_shared_at<1, int32_t>(at.posted));
        if (tile >= TILES) return;
        consumer<D>{p, at, group, n}.attend(tile % HEADS, tile / HEADS + 1);
    }
}

template <int D> static double largest_error(const tcc_bf16 *q, const tcc_bf16 *k, const tcc_bf16 *v, const float *y) {
    double largest = 0;
    for (int64_t row = 0; row < (int64_t)HEADS * TOKENS; row += 7) {
        double total = 0, mixed[D] = {};
        for (int64_t key = row / TOKENS * TOKENS; key <= row; key++) {
            double score = 0;
            for (int i = 0; i < D; i++) score += widened(q[row * D + i]) * widened(k[key * D + i]);
            total += score = exp(score * score_scale(D));
            for (int i = 0; i < D; i++) mixed[i] += score * widened(v[key * D + i]);
        }
        for (int i = 0; i < D; i++) {
            double error = fabs(y[row * D + i] - mixed[i] / total);
            if (!(error <= largest)) largest = isnan(error) ? INFINITY : error;
        }
    }
    return largest;
}

template <int D> static const char *attend(int seed, mistake made) {
    enum { COUNT = HEADS * TOKENS * D };
    test_twin twin(seeded(seed));
    tcc_bf16 *q = twin.allocate<tcc_bf16>((size_t)3 * COUNT), *k = q + COUNT, *v = k + COUNT;
    for (int i = 0; i < 3 * COUNT; i++) q[i] = narrowed<tcc_bf16>(small_integer(i));
    const problem p = {map_of(q, D, TOKENS, HEADS), map_of(k, D, TOKENS, HEADS), map_of(v, D, TOKENS, HEADS),
                       twin.allocate<float>(COUNT), twin.zeros<uint32_t>(1),     made};
    constexpr int SHARED_BYTES = places<D>::SHARED_BYTES;
    twin.launch(with_shared_bytes(TCC_KERNEL(forward<D>), SHARED_BYTES), {2, 384, SHARED_BYTES}, p);
    /* Weights are rounded to bf16, and values go up to 3. */
    if (!made && twin.finishes_cleanly()) CHECK(largest_error<D>(q, k, v, p.y) < 3.0 / 512);
    return twin.finish();
}

static void attention_is_right() {
    for (int seed = 0; seed < SEEDS; seed++) CHECK(!*(seed % 2 ? attend<64> : attend<128>)(seed, NONE));
}

static void its_mistakes_are_caught() {
    for (int seed = 0; seed < SEEDS; seed++) {
        CHECK_CONTAINS(attend<64>(seed, EARLY_WEIGHTS), "before the wait for it");
        CHECK_CONTAINS(attend<64>(seed, UNFENCED_WEIGHTS), "since tcc_begin_products");
        CHECK_CONTAINS(attend<64>(seed, EARLY_VALUES), "with no tcc_await_products between");
        CHECK_CONTAINS(attend<64>(seed, ONE_FREES_QUERIES), "race in shared memory");
        CHECK_CONTAINS(attend<64>(seed, NO_FIRST_TURN), "named barrier 1 has 128 of 256 threads");
    }
}

int main() {
    RUN(attention_is_right);
    RUN(its_mistakes_are_caught);
    return test_summary();
}
