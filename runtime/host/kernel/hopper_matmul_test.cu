/* A persistent matmul whose descriptors, swizzles, fragments and barriers gave right results on an H100. They must stay
 * as they are: they are what keeps the twin and a kernel from sharing a mistake. */
#include "runtime/host/kernel/hopper_testing.cuh"

template <class A_, class B_, int COLUMNS_, bool A_T = false, bool B_T = false, bool PROMOTES_ = false> struct form {
    typedef A_ A;
    typedef B_ B;
    static constexpr bool A_TRANSPOSED = A_T, B_TRANSPOSED = B_T, PROMOTES = PROMOTES_;
    static constexpr int COLUMNS = COLUMNS_, DEPTH = 128 / sizeof(A), STAGE_BYTES = (128 + COLUMNS) * 128, STAGES = 4;
    static constexpr int SHARED_BYTES = 1024 + STAGES * STAGE_BYTES + 4 * BOX_BYTES + 16 * STAGES;
};

enum mistake {
    NONE,
    NO_PUBLISHING,
    NO_FIRST_BARRIER,
    NO_SHRINKING,
    TOO_MANY_REGISTERS,
    NO_WAIT_FOR_EMPTY,
    TOO_FEW_BYTES,
    TOO_MANY_BYTES,
    NO_WAIT_FOR_FULL,
    ONE_WARP_WAITS_FOR_FULL,
    NO_PRODUCT_FENCE,
    NO_COMMIT,
    UNEQUAL_DESCRIPTORS,
    OTHER_SWIZZLE,
    NO_WAIT_BEFORE_RELEASE,
    NO_LAST_WAIT,
    NO_PIN,
    NO_WAIT_FOR_STAGING,
    NO_BARRIER_BEFORE_STAGING,
    NO_STAGING_FENCE,
    FENCE_AFTER_BARRIER,
    NO_BARRIER_BEFORE_STORE,
    NO_WAIT_AT_EXIT,
};

static mistake made;

struct problem {
    tcc_tensor_map a, b, c;
    int m, n, k;
};

struct ring {
    uint32_t stages, staging, full, empty;
    int count, stage = 0, parity = 0;

    void advance() { stage = stage + 1 == count ? 0 : stage + 1, parity ^= !stage; }
};

template <class F> static void load_tile(const problem &p, ring &r, int top, int left) {
    for (int k = 0; k < p.k; k += F::DEPTH, r.advance()) {
        const uint32_t at = r.stages + r.stage * F::STAGE_BYTES, full = r.full + 8 * r.stage;
        if (made != NO_WAIT_FOR_EMPTY) tcc_barrier_await(r.empty + 8 * r.stage, r.parity ^ 1, PATIENCE);
        tcc_barrier_expect(full, F::STAGE_BYTES + ((made == TOO_MANY_BYTES) - (made == TOO_FEW_BYTES)) * BOX_BYTES);
        for (int i = 0, m = top; i < 2; i++, m += BOX)
            tcc_load_box(at + i * BOX_BYTES, p.a, F::A_TRANSPOSED ? tcc_box{m, k} : tcc_box{k, m}, full);
        for (int i = 0, n = left; i < F::COLUMNS / BOX; i++, n += BOX)
            tcc_load_box(at + (2 + i) * BOX_BYTES, p.b, F::B_TRANSPOSED ? tcc_box{n, k} : tcc_box{k, n}, full);
    }
}

template <class F> static void start_products(tcc_sums<F::COLUMNS> &sums, const ring &r, int group, bool adds) {
    const uint32_t at = r.stages + r.stage * F::STAGE_BYTES;
    uint64_t a = tcc_box_operand(at + group * BOX_BYTES, BOX_BYTES), b = tcc_box_operand(at + 2 * BOX_BYTES, BOX_BYTES);
    if (made == UNEQUAL_DESCRIPTORS) a += threadIdx.x / 32 % 2 * 512;
    if (made == OTHER_SWIZZLE) a ^= 3ull << 62;
    if (made != NO_WAIT_FOR_FULL && (made != ONE_WARP_WAITS_FOR_FULL || threadIdx.x % 128 < 32))
        tcc_barrier_await(r.full + 8 * r.stage, r.parity, PATIENCE);
    if (made != NO_PRODUCT_FENCE) tcc_begin_products();
    for (uint64_t i = 0; i < 4; i++)
        tcc_multiply<typename F::A, typename F::B, F::A_TRANSPOSED, F::B_TRANSPOSED>(
            sums, a + i * (F::A_TRANSPOSED ? 128 : 2), b + i * (F::B_TRANSPOSED ? 128 : 2), adds || i);
    if (made != NO_COMMIT) tcc_commit_products();
}

static void release(const ring &r, int stage) {
    if (threadIdx.x % 128 == 0) tcc_barrier_arrive(r.empty + 8 * stage);
}

template <class F> static void multiply_tile(const problem &p, ring &r, tcc_sums<F::COLUMNS> &sums, int group) {
    int last = 0;
    for (int k = 0; k < p.k; k += F::DEPTH, last = r.stage, r.advance()) {
        start_products<F>(sums, r, group, k);
        if (made != NO_WAIT_BEFORE_RELEASE) tcc_await_products<1>();
        if (k) release(r, last);
    }
    if (made != NO_LAST_WAIT) tcc_await_products<0>();
    if (made != NO_PIN) tcc_pin(sums);
    release(r, last);
}

template <class F> static void promote_tile(const problem &p, ring &r, tcc_sums<F::COLUMNS> &total, int group) {
    for (int k = 0; k < p.k; k += F::DEPTH, r.advance()) {
        tcc_sums<F::COLUMNS> part;
        start_products<F>(part, r, group, false);
        tcc_await_products<0>();
        tcc_pin(part);
        release(r, r.stage);
        for (int i = 0; i < F::COLUMNS / 2; i++) total[i] = (k ? total[i] : 0) + part[i];
    }
}

/* Even boxes go to shared memory a pair at a time, and odd ones by stmatrix. */
static void stage_box(uint32_t at, const uint32_t (&pairs)[4][4], bool by_matrices) {
    const uint32_t lane = threadIdx.x % 32, top = threadIdx.x % 128 / 32 * 16, row = top + lane / 4;
    for (uint32_t i = 0; i < 16 && !by_matrices; i++)
        tcc_store_shared_at(at + (row + i % 2 * 8) * 128 + (i / 2 ^ row % 8) * 16 + lane % 4 * 4,
                            tcc_pack<tcc_bf16, 2>{{pairs[i / 4][i % 4]}});
    for (uint32_t i = 0; i < 4 && by_matrices; i++)
        tcc_store_matrices(at + (top + lane % 16) * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16, pairs[i]);
}

template <int COLUMNS>
static void store_tile(const problem &p, tcc_sums<COLUMNS> &sums, tcc_box corner, uint32_t staging, int group) {
    const bool leads = threadIdx.x % 128 == 0;
    for (int box = 0; box < COLUMNS / BOX; box++, corner.column += BOX) {
        const uint32_t at = staging + box % 2 * BOX_BYTES;
        uint32_t pairs[4][4];
        for (int i = 0; i < 16; i++)
            pairs[i / 4][i % 4] = tcc_narrow_pair<tcc_bf16>(sums[box * 32 + 2 * i], sums[box * 32 + 2 * i + 1]);
        if (leads && made != NO_WAIT_FOR_STAGING) tcc_await_stores_read<1>();
        if (made != NO_BARRIER_BEFORE_STAGING) tcc_sync_named(1 + group, 128);
        stage_box(at, pairs, box % 2);
        if (made != NO_STAGING_FENCE && made != FENCE_AFTER_BARRIER) tcc_fence_async_shared();
        if (made != NO_BARRIER_BEFORE_STORE) tcc_sync_named(1 + group, 128);
        if (made == FENCE_AFTER_BARRIER) tcc_fence_async_shared();
        if (leads) tcc_store_box(at, p.c, corner);
    }
}

template <class F> static __global__ void TCC_HOPPER_BOUNDS(384) matmul(const __grid_constant__ problem p) {
    const uint32_t staging = tcc_shared_origin() + F::STAGES * F::STAGE_BYTES, full = staging + 4 * BOX_BYTES;
    ring r = {tcc_shared_origin(), staging, full, full + 8 * F::STAGES, F::STAGES};
    if (!threadIdx.x) {
        for (int s = 0; s < F::STAGES; s++) tcc_barrier_init(r.full + 8 * s, 1), tcc_barrier_init(r.empty + 8 * s, 2);
        if (made != NO_PUBLISHING) tcc_publish_barriers();
    }
    if (made != NO_FIRST_BARRIER) tcc_sync_block();
    const int down = (p.m + 127) / 128, tiles = down * ((p.n + F::COLUMNS - 1) / F::COLUMNS);
    const int group = (int)threadIdx.x / 128 - 1;
    if (group < 0) {
        if (made != NO_SHRINKING) tcc_shrink_registers<40>();
        for (int tile = (int)blockIdx.x; !threadIdx.x && tile < tiles; tile += (int)gridDim.x)
            load_tile<F>(p, r, tile % down * 128, tile / down * F::COLUMNS);
        return;
    }
    made == TOO_MANY_REGISTERS ? tcc_grow_registers<240>() : tcc_grow_registers<232>();
    tcc_sums<F::COLUMNS> sums;
    for (int tile = (int)blockIdx.x; tile < tiles; tile += (int)gridDim.x) {
        (F::PROMOTES ? promote_tile<F> : multiply_tile<F>)(p, r, sums, group);
        store_tile(p, sums, {tile / down * F::COLUMNS, tile % down * 128 + group * BOX},
                   staging + group * 2 * BOX_BYTES, group);
    }
    if (threadIdx.x % 128 == 0 && made != NO_WAIT_AT_EXIT) tcc_await_stores_done();
}

template <class F> struct product {
    test_twin twin;
    int m, n, k;
    float (*value)(uint32_t);
    tcc_bf16 *c;

    template <class T> tcc_tensor_map operand(int count, bool transposed, int salt) {
        T *data = twin.allocate<T>((size_t)count * k);
        for (int i = 0; i < count * k; i++) data[transposed ? i % k * count + i / k : i] = narrowed<T>(value(salt + i));
        return transposed ? map_of(data, count, k) : map_of(data, k, count);
    }

    product(tcc_twin_config config, int rows, int columns, int depth, float (*values)(uint32_t) = small_integer)
        : twin(config), m(rows), n(columns), k(depth), value(values), c(twin.allocate<tcc_bf16>((size_t)m * n)) {
        const problem p = {operand<typename F::A>(m, F::A_TRANSPOSED, 0),
                           operand<typename F::B>(n, F::B_TRANSPOSED, m * k),
                           map_of(c, n, m),
                           m,
                           n,
                           k};
        CHECK(!twin.launch(with_shared_bytes(TCC_KERNEL(matmul<F>), F::SHARED_BYTES), {2, 384, F::SHARED_BYTES}, p));
    }

    /* Of the results' root mean square, against exact sums that are then rounded. */
    double error() {
        if (!twin.finishes_cleanly()) return INFINITY;
        float *values = (float *)malloc(sizeof(float) * (m + n) * k);
        for (int i = 0; i < (m + n) * k; i++)
            values[i] = i < m * k ? tcc_round<typename F::A>(value(i)) : tcc_round<typename F::B>(value(i));
        double off = 0, all = 0;
        for (int i = 0; i < m * n; i++) {
            double sum = 0;
            for (int j = 0; j < k; j++) sum += values[i / n * k + j] * values[(m + i % n) * k + j];
            sum = tcc_round<tcc_bf16>((float)sum);
            off += pow(widened(c[i]) - sum, 2), all += sum * sum;
        }
        free(values);
        return sqrt(off / all);
    }
};

template <class F> static bool is_exact(int seed) { return product<F>(seeded(seed), 136, 264, 336).error() == 0; }

static void every_transposition_and_type_is_exact() {
    CHECK((is_exact<form<tcc_bf16, tcc_bf16, 256>>(0)));
    CHECK((is_exact<form<tcc_bf16, tcc_bf16, 256, false, true>>(1)));
    CHECK((is_exact<form<tcc_f16, tcc_f16, 128, true, false>>(2)));
    CHECK((is_exact<form<tcc_f16, tcc_f16, 128, true, true>>(3)));
    CHECK((is_exact<form<tcc_f8e4m3, tcc_f8e5m2, 256>>(4)));
    CHECK((is_exact<form<tcc_f8e5m2, tcc_f8e4m3, 128, false, false, true>>(5)));
}

static void each_wait_and_fence_is_needed() {
    const struct {
        mistake what;
        const char *fault;
    } cases[] = {
        {NO_PUBLISHING, "with no tcc_publish_barriers"},
        {NO_FIRST_BARRIER, "may not have been initialised"},
        {NO_SHRINKING, "has 168 registers a thread and wants 232, but the block spares only 0"},
        {TOO_MANY_REGISTERS, "wants 240, but the block spares only 56"},
        {NO_WAIT_FOR_EMPTY, "misused barrier"},
        {TOO_FEW_BYTES, "expects too few bytes"},
        {TOO_MANY_BYTES, "phase 0 lacks 0 of 1 arrivals and 8192 bytes"},
        {NO_WAIT_FOR_FULL, "barrier"},
        {ONE_WARP_WAITS_FOR_FULL, "with no tcc_barrier_await between"},
        {NO_PRODUCT_FENCE, "since tcc_begin_products"},
        {NO_COMMIT, "with no tcc_await_products between"},
        {UNEQUAL_DESCRIPTORS, "divergent warpgroup"},
        {OTHER_SWIZZLE, "not that of boxes"},
        {NO_WAIT_BEFORE_RELEASE, "with no tcc_await_products between"},
        {NO_LAST_WAIT, "before the wait for it"},
        {NO_PIN, "with no tcc_pin"},
        {NO_WAIT_FOR_STAGING, "with no tcc_await_stores_read between"},
        {NO_BARRIER_BEFORE_STAGING, "with no tcc_await_stores_read between"},
        {NO_STAGING_FENCE, "with no tcc_fence_async_shared between"},
        {FENCE_AFTER_BARRIER, "with no tcc_fence_async_shared between"},
        {NO_BARRIER_BEFORE_STORE, "race in shared memory"},
        {NO_WAIT_AT_EXIT, "with no tcc_await_stores_done"},
    };
    for (int seed = 0; seed < SEEDS; seed++)
        for (auto one : cases) {
            made = one.what;
            product<form<tcc_bf16, tcc_bf16, 256>> run(seeded(seed), 8, 256, 384);
            CHECK_CONTAINS(run.twin.finish(), one.fault);
        }
    made = NONE;
}

static float roughly_normal(uint32_t i) {
    uint32_t x = scrambled(i);
    return ((float)((x & 255) + (x >> 8 & 255) + (x >> 16 & 255) + (x >> 24)) - 510) / 147.8f;
}

/* With such values and 3,584 of k, an H100's errors were 2.2e-3, and 6.7e-4 with sums promoted every 128. */
static void fp8_sums_lose_what_an_h100_loses() {
    double fast = product<form<tcc_f8e4m3, tcc_f8e4m3, 128>>({}, 128, 128, 3584, roughly_normal).error();
    double promoted =
        product<form<tcc_f8e4m3, tcc_f8e4m3, 128, false, false, true>>({}, 128, 128, 3584, roughly_normal).error();
    CHECK(fabs(fast / 2.2e-3 - 1) < 0.1);
    CHECK(fabs(promoted / 6.7e-4 - 1) < 0.1);
}

static void products_and_boxes_are_counted() {
    product<form<tcc_bf16, tcc_bf16, 256>> run({}, 256, 256, 128);
    CHECK(run.twin.finishes_cleanly());
    CHECK_EQ(tcc_twin_read_counters(0).mma_instructions, 256 / 16 * (256 / 8) * (128 / 16));
    CHECK_EQ(tcc_twin_read_counters(0).kernel_bytes, 2 * (2 * 256 * 128 + 256 * 256));
}

static int most_threads(const void *kernel) {
    cudaFuncAttributes attributes;
    CHECK(!cudaFuncGetAttributes(&attributes, kernel));
    return attributes.maxThreadsPerBlock;
}

static __global__ void __launch_bounds__(96, 2) bounded() {}
static __global__ void unbounded() {}

static void launch_bounds_bind() {
    const void *for_hopper = TCC_KERNEL(matmul<form<tcc_bf16, tcc_bf16, 256>>);
    for (int arch : {80, 90, 100}) {
        tcc_twin_config config = {};
        config.arch = arch, config.without_sm90a = 2;
        test_twin twin(config);
        CHECK_EQ(most_threads(TCC_KERNEL(bounded)), 96);
        CHECK_EQ(most_threads(TCC_KERNEL(unbounded)), 1024);
        CHECK(!twin.launch(TCC_KERNEL(bounded), {1, 96}) && twin.launch(TCC_KERNEL(bounded), {1, 128}));
        CHECK_EQ(most_threads(for_hopper), arch == 90 ? 384 : 1);
        if (arch != 90) CHECK_EQ(twin.launch(for_hopper, {1, 384}, problem{}), cudaErrorInvalidValue);
        cudaSetDevice(1);
        CHECK_EQ(most_threads(for_hopper), 1);
    }
}

int main() {
    RUN(every_transposition_and_type_is_exact);
    RUN(each_wait_and_fence_is_needed);
    RUN(fp8_sums_lose_what_an_h100_loses);
    RUN(products_and_boxes_are_counted);
    RUN(launch_bounds_bind);
    return test_summary();
}
