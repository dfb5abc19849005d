/* Each fault of a kernel is caught, and the right form of the same kernel is not. */
#include "runtime/host/testing.cuh"

enum { SEEDS = 6 };

static __global__ void copy_packs(const float *from, float *to) {
    unsigned i = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
    tcc_store(to + i, tcc_load<4>(from + i));
}

static void fresh_memory_is_nan() {
    test_twin twin;
    float *x = twin.allocate<float>(128), *y = twin.zeros<float>(128);
    twin.launch(TCC_KERNEL(copy_packs), {1, 32}, x, y);
    CHECK(twin.finishes_cleanly() && isnan(y[0]) && isnan(y[127]));
}

static void bounds_and_alignment() {
    {
        test_twin twin;
        twin.launch(TCC_KERNEL(copy_packs), {1, 32}, twin.allocate<float>(128), twin.allocate<float>(127));
        CHECK_CONTAINS(twin.finish(), "out of bounds in 'a kernel' on device 0, block 0: thread 31 writes 16 bytes");
        CHECK_EQ(cudaStreamSynchronize(twin.streams[0]), cudaErrorLaunchFailure);
    }
    test_twin twin;
    twin.launch(TCC_KERNEL(copy_packs), {1, 32}, twin.allocate<float>(132) + 2, twin.allocate<float>(128));
    CHECK_CONTAINS(twin.finish(), "misaligned access");
}

static const char *copy_in_step(int64_t declared_bytes, bool written) {
    test_twin twin;
    float *workspace = twin.allocate<float>(1024);
    const tcc_region regions[] = {{"x", workspace, declared_bytes, false}, {"y", workspace + 256, 512, written}};
    tcc_platform_begin_step("copy_x", regions, 2, false);
    twin.launch(TCC_KERNEL(copy_packs), {1, 32}, workspace, workspace + 256);
    tcc_platform_end_step(false);
    return twin.finish();
}

static void a_step_keeps_to_its_buffers() {
    CHECK(!*copy_in_step(512, true));
    CHECK_CONTAINS(copy_in_step(496, true),
                   "'copy_x' on device 0, block 0: thread 31 reads 16 bytes at byte 496 of 'x'");
    CHECK_CONTAINS(copy_in_step(512, false), "declared read-only");
}

__global__ void double_in_place(float *x) { tcc_put(x + threadIdx.x, 2 * tcc_fetch_one(x + threadIdx.x)); }

static void an_unchanging_read_needs_an_unwritten_buffer() {
    test_twin twin;
    float *x = twin.allocate<float>(32);
    const tcc_region regions[] = {{"x", x, 128, true}};
    tcc_platform_begin_step("double_x", regions, 1, false);
    twin.launch(TCC_KERNEL(double_in_place), {1, 32}, x);
    tcc_platform_end_step(false);
    CHECK_CONTAINS(twin.finish(), "unchanging read of a written buffer");
}

static void launch_limits() {
    test_twin twin;
    float *x = twin.allocate<float>(128);
    CHECK_EQ(twin.launch(TCC_KERNEL(copy_packs), {1, 1056}, x, x), cudaErrorInvalidConfiguration);
    CHECK_EQ(twin.launch(TCC_KERNEL(copy_packs), {0, 32}, x, x), cudaErrorInvalidConfiguration);
    CHECK_EQ(twin.launch(TCC_KERNEL(copy_packs), {1, 32, 50000}, x, x), cudaErrorInvalidValue);
    CHECK(cudaFuncSetAttribute(TCC_KERNEL(copy_packs), cudaFuncAttributeMaxDynamicSharedMemorySize, 228 << 10));
    CHECK(!cudaFuncSetAttribute(TCC_KERNEL(copy_packs), cudaFuncAttributeMaxDynamicSharedMemorySize, 50000));
    CHECK(!twin.launch(TCC_KERNEL(copy_packs), {1, 32, 50000}, x, x) && twin.finishes_cleanly());
    const cudaLaunchAttribute together = cooperative();
    CHECK_EQ(twin.launch(TCC_KERNEL(copy_packs), {133, 256, 0, 0, &together}, x, x),
             cudaErrorCooperativeLaunchTooLarge);
}

enum mistake {
    NONE,
    FIRST_BARRIER,
    SECOND_BARRIER,
    WARP_BARRIER,
    EARLY_EXIT,
    TWO_BARRIERS,
    HALF_SHUFFLE,
    PAST_THE_END
};

/* Reverses the block's indices through shared memory, twice. */
static __global__ void reverse_twice(int32_t *out, mistake mistake) {
    int32_t *shared = (int32_t *)tcc_shared(), x = (int32_t)threadIdx.x;
    if (mistake == EARLY_EXIT && x == 40) return;
    if (mistake != HALF_SHUFFLE || x % 2) x = tcc_shuffle_xor(tcc_shuffle_xor(x, 5), 5);
    for (int pass = 0; pass < 2; pass++) {
        tcc_put_shared(shared + threadIdx.x + (mistake == PAST_THE_END), x);
        if (mistake == WARP_BARRIER) tcc_sync_warp();
        if (mistake == TWO_BARRIERS && threadIdx.x < 32) {
            tcc_sync_block();
        } else if (mistake != FIRST_BARRIER && mistake != WARP_BARRIER) {
            tcc_sync_block();
        }
        x = tcc_get_shared(shared + blockDim.x - 1 - threadIdx.x);
        if (mistake != SECOND_BARRIER) tcc_sync_block();
    }
    tcc_put(out + blockIdx.x * blockDim.x + threadIdx.x, x);
}

static const char *reverse(int seed, mistake mistake, unsigned threads = 64) {
    test_twin twin(seeded(seed));
    int32_t *out = twin.allocate<int32_t>(3 * threads);
    twin.launch(TCC_KERNEL(reverse_twice), {3, threads, 4 * threads}, out, mistake);
    if (!*twin.finish()) CHECK_EQ(out[threads + 7], 7);
    return twin.finish();
}

static void barriers_and_shared_memory() {
    for (int seed = 0; seed < SEEDS; seed++) {
        CHECK(!*reverse(seed, NONE) && !*reverse(seed, WARP_BARRIER, 32));
        for (mistake race : {FIRST_BARRIER, SECOND_BARRIER, WARP_BARRIER})
            CHECK_CONTAINS(reverse(seed, race), "race in shared memory");
        CHECK_CONTAINS(reverse(seed, TWO_BARRIERS), "divergent barrier");
        CHECK_CONTAINS(reverse(seed, EARLY_EXIT), "divergent");
        CHECK_CONTAINS(reverse(seed, HALF_SHUFFLE), "divergent warp");
        CHECK_CONTAINS(reverse(seed, PAST_THE_END), "at byte 256 of shared memory");
    }
}

enum handover { ALL_FENCE, ONE_FENCES, NO_RELEASE, WRITE_AFTER_FENCE, NO_BARRIER, NO_ACQUIRE, PLAIN_READ };

/* The last block to finish adds up what all have written, and takes over a value that all have read. */
static __global__ void last_block_sums(float *partials, uint32_t *counters, float *total, handover how) {
    uint32_t *is_last = (uint32_t *)tcc_shared();
    float *mine = partials + blockIdx.x * blockDim.x + threadIdx.x, value = tcc_get(total) + 1;
    if (how != WRITE_AFTER_FENCE) tcc_put(mine, value);
    tcc_atomic_max(counters + 1, blockIdx.x);
    if (how != NO_RELEASE && how != ONE_FENCES) tcc_fence_device();
    if (how == WRITE_AFTER_FENCE) tcc_put(mine, value);
    if (how != NO_BARRIER) tcc_sync_block();
    if (threadIdx.x == 0) {
        if (how == ONE_FENCES) tcc_fence_device();
        tcc_put_shared(is_last, tcc_atomic_add(counters, 1) == gridDim.x - 1);
        if (how == ONE_FENCES) tcc_fence_device();
    }
    tcc_sync_block();
    if (!tcc_get_shared(is_last) || threadIdx.x != 33) return;
    if (how != NO_ACQUIRE && how != ONE_FENCES) tcc_fence_device();
    float sum = (float)tcc_get_coherent(counters + 1);
    for (unsigned i = 0; i < gridDim.x * blockDim.x; i++)
        sum += how == PLAIN_READ ? tcc_get(partials + i) : tcc_get_coherent(partials + i);
    tcc_put(total, sum);
    tcc_put(counters, 0u);
}

static const char *hand_over(int seed, handover how) {
    test_twin twin(seeded(seed));
    float *partials = twin.allocate<float>(5 * 64), *total = twin.zeros<float>(1);
    uint32_t *counters = twin.zeros<uint32_t>(2);
    for (int run = 0; run < 2; run++)
        twin.launch(TCC_KERNEL(last_block_sums), {5, 64, 4}, partials, counters, total, how);
    if (!*twin.finish()) CHECK_EQ(*total, 4 + 320 * (4 + 320 + 1));
    return twin.finish();
}

static void the_last_block_needs_its_fences() {
    for (int seed = 0; seed < SEEDS; seed++) {
        CHECK(!*hand_over(seed, ALL_FENCE) && !*hand_over(seed, ONE_FENCES));
        for (handover how : {NO_RELEASE, WRITE_AFTER_FENCE, NO_BARRIER, NO_ACQUIRE})
            CHECK_CONTAINS(hand_over(seed, how), "race within a kernel");
        CHECK_CONTAINS(hand_over(seed, PLAIN_READ), "without a coherent load");
    }
}

static __global__ void shift_in_place(bool *x, unsigned by) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    tcc_put(x + i, !tcc_get(x + (i + by) % (gridDim.x * blockDim.x)));
}

static void races_in_place() {
    for (int seed = 0; seed < SEEDS; seed++)
        for (unsigned by : {0, 1, 32}) {
            test_twin twin(seeded(seed));
            twin.launch(TCC_KERNEL(shift_in_place), {2, 32}, twin.zeros<bool>(64), by);
            CHECK_EQ(strstr(twin.finish(), "race within a kernel") != nullptr, by != 0);
        }
}

static __global__ void record_order(uint32_t *next, uint32_t *order) {
    tcc_put(order + blockIdx.x, tcc_atomic_add(next, 1));
}

static uint32_t order_of_blocks(int seed) {
    test_twin twin(seeded(seed));
    uint32_t *order = twin.allocate<uint32_t>(8), digits = 0;
    twin.launch(TCC_KERNEL(record_order), {8, 1}, twin.zeros<uint32_t>(1), order);
    CHECK(twin.finishes_cleanly());
    for (int i = 0; i < 8; i++) digits = digits * 10 + order[i];
    return digits;
}

static void the_seed_orders_the_blocks() {
    CHECK_EQ(order_of_blocks(1), order_of_blocks(1));
    CHECK(order_of_blocks(1) != order_of_blocks(2) || order_of_blocks(1) != order_of_blocks(3));
}

static __global__ void wait_for_all_blocks(uint32_t *flags, uint32_t *alarm) {
    tcc_signal(flags + blockIdx.x, 1);
    for (unsigned block = 0; block < gridDim.x; block++) tcc_await(flags + block, 1, alarm, 1000);
}

static void blocks_need_not_be_resident_together() {
    tcc_twin_configure(nullptr);
    tcc_twin_run_ranks(
        1,
        [](int, void *) {
            test_twin twin;
            twin.launch(TCC_KERNEL(wait_for_all_blocks), {4, 1}, twin.zeros<uint32_t>(4), twin.zeros<uint32_t>(1));
            CHECK_CONTAINS(twin.finish(), "deadlock in cudaDeviceSynchronize; device 0 waits in a kernel");
        },
        nullptr);
}

static __global__ void produce(float *data, uint32_t *flag, bool barrier) {
    tcc_put(data + threadIdx.x, 1.0f);
    if (barrier) tcc_sync_block();
    if (threadIdx.x == 0) tcc_signal(flag, 1);
}

static __global__ void consume(float *data, const uint32_t *flag, uint32_t *alarm, bool barrier) {
    if (threadIdx.x == 0) tcc_await(flag, 1, alarm, 1000);
    if (barrier) tcc_sync_block();
    tcc_put(data + threadIdx.x, 2 * tcc_get_coherent(data + threadIdx.x));
}

static void a_flag_covers_only_what_is_ordered_with_it() {
    for (int seed = 0; seed < SEEDS; seed++)
        for (int missing = 0; missing < 3; missing++) {
            test_twin twin(seeded(seed));
            float *data = twin.allocate<float>(64);
            uint32_t *flag = twin.zeros<uint32_t>(1);
            twin.launch(TCC_KERNEL(produce), {1, 64}, data, flag, missing != 1);
            twin.launch(TCC_KERNEL(consume), {1, 64, 0, 1}, data, flag, twin.zeros<uint32_t>(1), missing != 2);
            CHECK(missing ? strstr(twin.finish(), "race between streams") != nullptr
                          : twin.finishes_cleanly() && data[63] == 2);
        }
}

enum counting { COUNTS, PEEKS, NO_WARP_SYNC, COUNTS_TOO_FEW, PEEKS_UNFENCED, PEEKS_WITH_DEVICE_FENCE, FETCHES };

static __global__ void push_rows(float *to, uint32_t *count, counting how) {
    tcc_put(to + blockIdx.x * blockDim.x + threadIdx.x, 1.0f);
    if (how != NO_WARP_SYNC) tcc_sync_warp();
    if (threadIdx.x % 32 == 0) tcc_signal_add(count, 1);
}

static __global__ void take_rows(const float *rows, float *out, const uint32_t *count, uint32_t *alarm, counting how) {
    if (how == PEEKS || how == PEEKS_UNFENCED || how == PEEKS_WITH_DEVICE_FENCE) {
        while (!tcc_peek(count, 6)) continue;
    } else {
        tcc_await(count, how == COUNTS_TOO_FEW ? 5 : 6, alarm, 1000);
    }
    if (how == PEEKS) tcc_fence_system();
    if (how == PEEKS_WITH_DEVICE_FENCE) tcc_fence_device();
    tcc_put(out + threadIdx.x,
            how == FETCHES ? tcc_fetch_one(rows + threadIdx.x) : tcc_get_coherent(rows + threadIdx.x));
}

static const char *count_rows(int seed, counting how) {
    test_twin twin(seeded(seed));
    float *rows = twin.allocate<float>(192), *out = twin.allocate<float>(192);
    uint32_t *count = twin.zeros<uint32_t>(1);
    twin.launch(TCC_KERNEL(push_rows), {3, 64}, rows, count, how);
    twin.launch(TCC_KERNEL(take_rows), {1, 192, 0, 1}, rows, out, count, twin.zeros<uint32_t>(1), how);
    if (!*twin.finish()) CHECK(out[0] == 1 && out[191] == 1);
    return twin.finish();
}

static void a_count_covers_only_what_added_to_it() {
    for (int seed = 0; seed < SEEDS; seed++) {
        CHECK(!*count_rows(seed, COUNTS) && !*count_rows(seed, PEEKS));
        for (counting how : {NO_WARP_SYNC, COUNTS_TOO_FEW, PEEKS_UNFENCED, PEEKS_WITH_DEVICE_FENCE})
            CHECK_CONTAINS(count_rows(seed, how), "race between streams");
        CHECK_CONTAINS(count_rows(seed, FETCHES), "must not change while it runs");
    }
}

static __global__ void swap_between_blocks(float *data, uint32_t *flags, uint32_t *alarm, bool awaits) {
    tcc_put(data + blockIdx.x, 1.0f);
    tcc_signal(flags + blockIdx.x, 1);
    if (awaits) tcc_await(flags + (blockIdx.x + 1) % gridDim.x, 1, alarm, 1000);
    tcc_get_coherent(data + (blockIdx.x + 1) % gridDim.x);
}

static void a_signal_orders_nothing_until_it_is_awaited() {
    const cudaLaunchAttribute together = cooperative();
    for (int seed = 0; seed < SEEDS; seed++)
        for (bool awaits : {true, false}) {
            test_twin twin(seeded(seed));
            twin.launch(TCC_KERNEL(swap_between_blocks), {9, 1, 0, 0, &together}, twin.allocate<float>(9),
                        twin.zeros<uint32_t>(9), twin.zeros<uint32_t>(1), awaits);
            CHECK(awaits ? twin.finishes_cleanly() : strstr(twin.finish(), "race within a kernel") != nullptr);
        }
}

static __global__ void signal_after_reading(const float *data, uint32_t *flag, bool fetches) {
    fetches ? tcc_fetch_one(data) : tcc_get(data);
    tcc_signal_add(flag, 1);
}

static __global__ void write_after_readers(float *data, const uint32_t *flag, uint32_t *alarm, uint32_t readers) {
    tcc_await(flag, readers, alarm, 1000);
    tcc_put(data, 1.0f);
}

static void a_write_waits_for_every_reader() {
    for (int seed = 0; seed < SEEDS; seed++)
        for (int mistake = 0; mistake < 3; mistake++) {
            test_twin twin(seeded(seed));
            float *data = twin.zeros<float>(1);
            uint32_t *flag = twin.zeros<uint32_t>(1);
            twin.launch(TCC_KERNEL(signal_after_reading), {4, 1}, data, flag, mistake == 1);
            twin.launch(TCC_KERNEL(write_after_readers), {1, 1, 0, 1}, data, flag, twin.zeros<uint32_t>(1),
                        mistake == 2 ? 3u : 4u);
            CHECK(mistake ? strstr(twin.finish(), "race between streams") != nullptr : twin.finishes_cleanly());
        }
}

enum copying { WAITS, WAITS_FOR_TOO_FEW, WAITS_AFTER_BARRIER, OVERWRITES_TARGET, OVERWRITES_SOURCE };

static __global__ void copy_through_shared(float *from, float *to, copying how) {
    float *shared = (float *)tcc_shared();
    tcc_copy_async(shared + 4 * threadIdx.x, from + 4 * threadIdx.x, 12);
    tcc_commit_copies();
    if (how == OVERWRITES_TARGET) tcc_put_shared(shared + 4 * threadIdx.x, 0.0f);
    if (how == OVERWRITES_SOURCE) tcc_put(from + 4 * threadIdx.x, 0.0f);
    if (how == WAITS_FOR_TOO_FEW) tcc_await_copies<1>();
    if (how != WAITS_FOR_TOO_FEW && how != WAITS_AFTER_BARRIER) tcc_await_copies<0>();
    tcc_sync_block();
    if (how == WAITS_AFTER_BARRIER) tcc_await_copies<0>();
    tcc_store(to + 4 * threadIdx.x, tcc_load_shared<4>(shared + 4 * (threadIdx.x ^ 1)));
    tcc_put(from + 4 * threadIdx.x, 0.0f);
}

static void an_asynchronous_copy_holds_both_ends_until_its_wait() {
    for (copying how : {WAITS, WAITS_FOR_TOO_FEW, WAITS_AFTER_BARRIER, OVERWRITES_TARGET, OVERWRITES_SOURCE}) {
        test_twin twin;
        float *from = twin.allocate<float>(8), *to = twin.zeros<float>(8);
        from[4] = 7;
        twin.launch(TCC_KERNEL(copy_through_shared), {1, 2, 32}, from, to, how);
        if (how == WAITS) CHECK(twin.finishes_cleanly() && to[0] == 7 && to[3] == 0);
        if (how != WAITS) CHECK_CONTAINS(twin.finish(), "with no tcc_await_copies between");
    }
}

static __global__ void sum_own_write(float *own, const float *multicast, bool fences) {
    tcc_put(own, 3.0f);
    if (fences) tcc_fence_alias();
    tcc_pack<float, 4> sum;
    tcc_multicast_sum<float>(multicast, sum.words);
    tcc_store(own + 4, sum);
}

static void a_multicast_address_needs_its_fence() {
    for (bool fences : {true, false}) {
        test_twin twin;
        ncclComm_t comm;
        tcc_window *window;
        char *addresses[2];
        float *own = twin.zeros<float>(8);
        CHECK(!ncclCommInitAll(&comm, 1, nullptr));
        CHECK(tcc_platform_open_window(&window, comm, own, 32, nullptr, 0, addresses));
        twin.launch(TCC_KERNEL(sum_own_write), {1, 1}, own, addresses[0], fences);
        if (fences) CHECK(twin.finishes_cleanly() && own[4] == 3);
        if (!fences) CHECK_CONTAINS(twin.finish(), "with no tcc_fence_alias between");
        tcc_platform_close_window(window);
    }
}

struct boxed_pointer {
    int64_t index;
    float *data;
};

static __global__ void use_raw_pointer(boxed_pointer in, bool shared) {
    ((volatile float *)(shared ? (float *)tcc_shared() : in.data))[in.index] = 1;
}

static void a_raw_pointer_is_a_fault() {
    for (bool shared : {false, true}) {
        test_twin twin;
        twin.launch(TCC_KERNEL(use_raw_pointer), {1, 1, 16}, boxed_pointer{1, twin.allocate<float>(4)}, shared);
        CHECK_CONTAINS(twin.finish(), "raw access");
    }
}

static __global__ void multiply_in_branches(unsigned split) {
    float sums[4] = {};
    const uint32_t a[4] = {};
    if (threadIdx.x < split) {
        tcc_mma<tcc_bf16>(sums, a, 0, 0);
    } else {
        tcc_mma<tcc_bf16>(sums, a, 1, 1);
    }
}

static void a_warp_keeps_to_one_mma() {
    for (unsigned split : {32, 16}) {
        test_twin twin;
        twin.launch(TCC_KERNEL(multiply_in_branches), {1, 64}, split);
        CHECK_EQ(strstr(twin.finish(), "divergent warp") != nullptr, split == 16);
    }
}

int main() {
    RUN(fresh_memory_is_nan);
    RUN(bounds_and_alignment);
    RUN(a_step_keeps_to_its_buffers);
    RUN(an_unchanging_read_needs_an_unwritten_buffer);
    RUN(launch_limits);
    RUN(barriers_and_shared_memory);
    RUN(the_last_block_needs_its_fences);
    RUN(races_in_place);
    RUN(the_seed_orders_the_blocks);
    RUN(blocks_need_not_be_resident_together);
    RUN(a_flag_covers_only_what_is_ordered_with_it);
    RUN(a_count_covers_only_what_added_to_it);
    RUN(a_signal_orders_nothing_until_it_is_awaited);
    RUN(a_write_waits_for_every_reader);
    RUN(an_asynchronous_copy_holds_both_ends_until_its_wait);
    RUN(a_multicast_address_needs_its_fence);
    RUN(a_raw_pointer_is_a_fault);
    RUN(a_warp_keeps_to_one_mma);
    return test_summary();
}
