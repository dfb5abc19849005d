/* The twin's counts, on kernels whose figures can be worked out by hand. */
#include "runtime/host/testing.cuh"

static __global__ void scale_strided(const float *x, const float *scale, float *y, unsigned stride) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    tcc_put(y + i, tcc_get(x + i * stride) * tcc_get(scale));
}

static void sectors_follow_the_stride() {
    for (unsigned stride : {1, 2, 16}) {
        test_twin twin;
        twin.launch(TCC_KERNEL(scale_strided), {4, 64}, twin.zeros<float>(256 * stride), twin.zeros<float>(1),
                    twin.zeros<float>(256), stride);
        CHECK(twin.finishes_cleanly());
        tcc_twin_counters counters = tcc_twin_read_counters(0);
        CHECK_EQ(counters.kernel_launches, 1);
        CHECK_EQ(counters.kernel_bytes, 1024 + 4 + 1024);
        CHECK_EQ(counters.bytes_requested, 2048);
        CHECK_EQ(counters.sector_bytes, 1024 + 1024 * (stride < 8 ? stride : 8));
    }
}

/* A block reads its row twice, and a weight that all share. */
static __global__ void two_passes(const float *x, const float *weight, float *y, unsigned width) {
    float sum = 0;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) sum += tcc_get(x + blockIdx.x * width + i);
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x)
        tcc_put(y + blockIdx.x * width + i, sum * tcc_get(x + blockIdx.x * width + i) * tcc_get(weight + i));
}

static int64_t rows_moved(int64_t l2_rows, int seed) {
    enum { ROWS = 16, WIDTH = 1024 };
    tcc_twin_config config = seeded(seed);
    config.sms = 2, config.threads_per_sm = 128, config.l2_bytes = l2_rows * WIDTH * 4;
    test_twin twin(config);
    twin.launch(TCC_KERNEL(two_passes), {ROWS, 64}, twin.zeros<float>(ROWS * WIDTH), twin.zeros<float>(WIDTH),
                twin.zeros<float>(ROWS * WIDTH), (unsigned)WIDTH);
    CHECK(twin.finishes_cleanly());
    return tcc_twin_read_counters(0).kernel_bytes / (WIDTH * 4);
}

/* Four blocks are resident. With room for 2 rows, x is read twice and the weight once a wave. */
static void a_second_read_counts_unless_it_fits_in_half_of_l2() {
    for (int seed = 0; seed < 3; seed++) {
        CHECK_EQ(rows_moved(2 * 16, seed), 16 + 1 + 16);
        CHECK_EQ(rows_moved(2 * 2, seed), 2 * 16 + 4 + 16);
    }
}

template <int N> static __global__ void write_shared(unsigned stride) {
    tcc_store_shared((float *)tcc_shared() + threadIdx.x * stride, tcc_pack<float, N>{});
}

static __global__ void broadcast_shared() { tcc_get_shared((const tcc_bf16 *)tcc_shared() + threadIdx.x % 4); }

static int64_t conflicts(const void *kernel, unsigned stride) {
    test_twin twin;
    twin.launch(kernel, {1, 32, 8192}, stride);
    CHECK(twin.finishes_cleanly());
    CHECK_EQ(tcc_twin_read_counters(0).shared_requests, 1);
    return tcc_twin_read_counters(0).bank_conflicts;
}

static void bank_conflicts() {
    CHECK_EQ(conflicts(TCC_KERNEL(write_shared<1>), 1), 0);
    CHECK_EQ(conflicts(TCC_KERNEL(write_shared<1>), 2), 1);
    CHECK_EQ(conflicts(TCC_KERNEL(write_shared<1>), 32), 31);
    CHECK_EQ(conflicts(TCC_KERNEL(write_shared<1>), 33), 0);
    CHECK_EQ(conflicts(TCC_KERNEL(write_shared<4>), 4), 0);
    CHECK_EQ(conflicts(TCC_KERNEL(write_shared<4>), 32), 4 * 7);
    CHECK_EQ(conflicts(TCC_KERNEL(write_shared<4>), 36), 0);
    CHECK_EQ(conflicts(TCC_KERNEL(broadcast_shared), 0), 0);
}

static void copies_within_a_device_are_launches() {
    test_twin twin;
    char *a = twin.allocate<char>(100), *b = twin.allocate<char>(100), host[100];
    cudaMemset(a, 0, 100);
    cudaMemcpy(b, a, 100, cudaMemcpyDeviceToDevice);
    cudaMemcpy(host, b, 100, cudaMemcpyDeviceToHost);
    CHECK(twin.finishes_cleanly() && host[99] == 0);
    CHECK_EQ(tcc_twin_read_counters(0).kernel_launches, 2);
    CHECK_EQ(tcc_twin_read_counters(0).kernel_bytes, 300);
}

int main() {
    RUN(sectors_follow_the_stride);
    RUN(a_second_read_counts_unless_it_fits_in_half_of_l2);
    RUN(bank_conflicts);
    RUN(copies_within_a_device_are_launches);
    return test_summary();
}
