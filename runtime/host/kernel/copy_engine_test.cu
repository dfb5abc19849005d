/* The copy engine: its tensor maps, the edges of a box, and the waits and fences of a relay between devices. */
#include "runtime/host/kernel/hopper_testing.cuh"

enum { SHARED_BYTES = 1024 + BOX_BYTES + 16, WORDS = TCC_BOX_ROW_BYTES / 4 };

static void the_encoder_keeps_cudas_rules() {
    test_twin twin;
    char *data = twin.allocate<char>(4096);
    tcc_tensor_map map;
    auto encodes = [&](tcc_tensor_shape shape, int offset = 0) {
        return tcc_platform_encode_map(&map, data + offset, &shape);
    };
    CHECK(encodes({2, 64, {12, 8, 1, 1}, {32, 0, 0}}, 16));
    CHECK(!encodes({2, 64, {12, 8, 1, 1}, {32, 0, 0}}, 8));
    CHECK(!encodes({2, 64, {12, 8, 1, 1}, {24, 0, 0}}));
    CHECK(!encodes({2, 64, {12, 8, 1, 1}, {16, 0, 0}}));
    CHECK(!encodes({2, 64, {12, 8, 1, 1}, {32, INT64_C(1) << 40, 0}}));
    CHECK(!encodes({2, 64, {12, 0, 1, 1}, {32, 0, 0}}));
    CHECK(!encodes({2, 264, {12, 8, 1, 1}, {32, 0, 0}}));
    CHECK(!encodes({3, 64, {4, 8, 1, 1}, {32, 0, 0}}));
    CHECK_CONTAINS(tcc_platform_detail(), "1, 2 or 4 bytes");
}

enum mistake {
    NONE,
    EDITED_MAP,
    UNALIGNED_BOX,
    UNAWAITED_LOAD,
    NO_STORE_WAIT,
    ONLY_READ_WAIT,
    NO_FENCE_BEFORE_FLAG,
    NO_FENCE_AFTER_FLAG,
    EARLY_SOURCE,
    UNFENCED_READS,
    LAGGING_WAITER,
    WRITES_BARRIER,
};

struct relay {
    tcc_tensor_map from, to;
    tcc_box source, destination;
    int32_t *data;
    uint32_t *flag, *alarm;
    mistake made;
};

/* One box, and then barriers. */
static uint32_t start_barriers(int second_arrivals = 1) {
    const uint32_t full = tcc_shared_origin() + BOX_BYTES;
    if (!threadIdx.x) tcc_barrier_init(full, 1), tcc_barrier_init(full + 8, second_arrivals), tcc_publish_barriers();
    tcc_sync_block();
    return full;
}

static __global__ void send_box(const __grid_constant__ relay r) {
    const uint32_t at = tcc_shared_origin(), full = start_barriers();
    tcc_tensor_map edited = r.from;
    edited.opaque[2]++;
    tcc_barrier_expect(full, BOX_BYTES);
    tcc_load_box(at + (r.made == UNALIGNED_BOX ? -128 : 0), r.made == EDITED_MAP ? edited : r.from, r.source, full);
    if (r.made == UNAWAITED_LOAD) return;
    if (r.made == EARLY_SOURCE) tcc_put(r.data, 0);
    tcc_barrier_await(full, 0, PATIENCE);
    tcc_store_box(at, r.to, r.destination);
    if (r.made == ONLY_READ_WAIT) tcc_await_stores_read<0>();
    if (r.made != ONLY_READ_WAIT && r.made != NO_STORE_WAIT) tcc_await_stores_done();
    if (r.made != NO_FENCE_BEFORE_FLAG) tcc_fence_async_global();
    if (r.flag) tcc_signal_add(r.flag, 1);
    tcc_await_stores_done();
}

static int32_t *numbered(test_twin &twin, int count) {
    int32_t *data = twin.allocate<int32_t>(count);
    for (int i = 0; i < count; i++) data[i] = i + 1;
    return data;
}

/* Six rows of six words, eight apart, in two batches of two slots. */
static void a_box_is_clipped_to_its_tensor() {
    const tcc_tensor_shape shape = {4, BOX, {6, 6, 2, 2}, {32, 256, 512}};
    for (tcc_box source : {tcc_box{0, 0, 1, 1}, tcc_box{4, -2, 0, 1}, tcc_box{-4, 3, 1, 0}, tcc_box{0, 0, 2, 0}}) {
        test_twin twin;
        int32_t *from = numbered(twin, 256), *to = twin.allocate<int32_t>(256);
        relay r = {{}, {}, source, {0, 0, 1, 0}};
        CHECK(tcc_platform_encode_map(&r.from, from, &shape) && tcc_platform_encode_map(&r.to, to, &shape));
        twin.launch(TCC_KERNEL(send_box), {1, 1, SHARED_BYTES}, r);
        CHECK(twin.finishes_cleanly());
        for (int i = 0; i < 256; i++) {
            int column = i % 8 + source.column, row = i / 8 % 8 + source.row;
            bool inside = column >= 0 && column < 6 && row >= 0 && row < 6 && source.batch < 2;
            bool stored = i / 64 == 1 && i / 8 % 8 < 6; /* up to the end of a row's last 16 bytes */
            CHECK_EQ(to[i], !stored ? -1 : inside ? from[source.slot * 128 + source.batch * 64 + row * 8 + column] : 0);
        }
    }
}

static const char *send(mistake made, tcc_box source = {}, tcc_box destination = {}) {
    test_twin twin;
    int32_t *from = numbered(twin, WORDS * BOX), *to = twin.allocate<int32_t>(WORDS * BOX);
    const relay r = {
        map_of(from, WORDS, BOX), map_of(to, WORDS, BOX), source, destination, from, nullptr, nullptr, made};
    twin.launch(TCC_KERNEL(send_box), {1, 1, SHARED_BYTES}, r);
    return twin.finish();
}

static void what_the_hardware_refuses_is_a_fault() {
    CHECK(!*send(NONE));
    CHECK_CONTAINS(send(EDITED_MAP), "not one of the launch's parameters");
    CHECK_CONTAINS(send(UNALIGNED_BOX), "no multiple of 1024");
    CHECK_CONTAINS(send(NONE, {2, 0}), "no multiple of 16 bytes");
    CHECK_CONTAINS(send(NONE, {}, {0, -1}), "starts before its tensor");
    CHECK_CONTAINS(send(UNAWAITED_LOAD), "no thread waits for its last loads");
    CHECK_CONTAINS(send(EARLY_SOURCE), "which a load by the copy engine reads");
    test_twin twin;
    twin.launch(TCC_KERNEL(send_box), {1, 1, SHARED_BYTES}, relay{});
    CHECK_CONTAINS(twin.finish(), "not encoded");
}

/* Adds up the box a half at a time, through one stage that a warp reads by ordinary loads. */
static __global__ void receive_box(const __grid_constant__ relay r, int32_t *sums) {
    constexpr int HALF = BOX_BYTES / 2;
    const uint32_t at = tcc_shared_origin(), full = start_barriers(32), empty = full + 8;
    if (threadIdx.x == 32) {
        tcc_await(r.flag, 1, r.alarm, 1000);
        if (r.made != NO_FENCE_AFTER_FLAG) tcc_fence_async_global();
        if (r.made == WRITES_BARRIER) tcc_store_shared_at(full, tcc_pack_one<int32_t>(0));
        for (int half = 0; half < 2; half++) {
            tcc_barrier_await(empty, half ^ 1, PATIENCE);
            tcc_barrier_expect(full, HALF);
            tcc_load_bulk(at, r.data + half * HALF / 4, HALF, full);
        }
    }
    if (threadIdx.x == 33 && r.made == LAGGING_WAITER) tcc_barrier_await(full, 0, PATIENCE);
    if (threadIdx.x >= 32) return;
    int32_t sum = 0;
    for (int half = 0; half < 2; half++) {
        tcc_barrier_await(full, half, PATIENCE);
        for (uint32_t i = 4 * threadIdx.x; i < HALF; i += 128)
            sum += tcc_only_element(tcc_load_shared_at<1, int32_t>(at + i));
        if (r.made != UNFENCED_READS) tcc_fence_async_shared();
        tcc_barrier_arrive(empty);
    }
    tcc_put(sums + threadIdx.x, sum);
}

static const char *relay_to_peer(int seed, mistake made, bool by_copies = false) {
    test_twin twin(seeded(seed));
    int32_t *from = numbered(twin, WORDS * BOX);
    CHECK(!cudaDeviceEnablePeerAccess(1, 0));
    cudaSetDevice(1);
    int32_t *to = twin.allocate<int32_t>(WORDS * BOX), *sums = twin.allocate<int32_t>(32);
    uint32_t *flag = twin.zeros<uint32_t>(2);
    const relay r = {map_of(from, WORDS, BOX), map_of(to, WORDS, BOX), {}, {}, to, flag, flag + 1, made};
    cudaStreamDestroy(twin.streams[1]);
    cudaStreamCreate(&twin.streams[1]);
    twin.launch(TCC_KERNEL(receive_box), {1, 64, SHARED_BYTES, 1}, r, sums);
    cudaSetDevice(0);
    if (by_copies) {
        cudaMemcpyAsync(to, from, BOX_BYTES, cudaMemcpyDeviceToDevice, twin.streams[0]);
        cudaMemcpyAsync(flag, from, 4, cudaMemcpyDeviceToDevice, twin.streams[0]);
    } else {
        twin.launch(TCC_KERNEL(send_box), {1, 1, SHARED_BYTES}, r);
    }
    cudaStreamSynchronize(twin.streams[1]);
    if (*twin.finish()) return twin.finish();
    CHECK_EQ(sums[5], BOX * 6 + WORDS * BOX * (BOX - 1) / 2);
    CHECK_EQ(tcc_twin_read_counters(0).bytes_sent, BOX_BYTES + 4 * by_copies);
    return "";
}

static void a_relay_needs_each_wait_and_fence() {
    for (int seed = 0; seed < SEEDS; seed++) {
        CHECK(!*relay_to_peer(seed, NONE) && !*relay_to_peer(seed, NONE, true));
        for (mistake made : {NO_STORE_WAIT, ONLY_READ_WAIT, NO_FENCE_BEFORE_FLAG})
            CHECK_CONTAINS(relay_to_peer(seed, made), "race between streams");
        for (bool by_copies : {false, true})
            CHECK_CONTAINS(relay_to_peer(seed, NO_FENCE_AFTER_FLAG, by_copies),
                           "with no tcc_fence_async_global between");
        CHECK_CONTAINS(relay_to_peer(seed, UNFENCED_READS), "with no tcc_fence_async_shared between");
        CHECK_CONTAINS(relay_to_peer(seed, LAGGING_WAITER), "thread 33 can fall two phases behind");
        CHECK_CONTAINS(relay_to_peer(seed, WRITES_BARRIER), "which holds a barrier");
    }
}

int main() {
    RUN(the_encoder_keeps_cudas_rules);
    RUN(a_box_is_clipped_to_its_tensor);
    RUN(what_the_hardware_refuses_is_a_fault);
    RUN(a_relay_needs_each_wait_and_fence);
    return test_summary();
}
