/* The device header's conversions, and its matrix instructions against CuTe's description of the hardware. */
#include "runtime/host/testing.cuh"

#include <tcc_small_float.h>

template <class T> static void check_conversions(tcc_dtype dtype) {
    int wrong = 0;
    for (uint32_t bits = 0; bits < 1u << 8 * sizeof(T); bits++) {
        float wide[2], expected = (float)tcc_decode_float(dtype, bits);
        tcc_unpack(tcc_pack<T, 2>{{bits << 8 * sizeof(T)}}, wide);
        wrong +=
            wide[0] != 0 || (isnan(expected) ? !isnan(wide[1]) : __float_as_uint(wide[1]) != __float_as_uint(expected));
    }
    /* Every tie of every narrow type is a multiple of 2^12, so this meets each, and its two neighbours. */
    for (uint64_t bits = 0; bits < UINT64_C(1) << 32; bits += 1 << 12)
        for (uint32_t nudge : {0u, 1u, ~0u}) {
            const float pair[2] = {0, __uint_as_float((uint32_t)bits + nudge)};
            uint32_t narrow = tcc_repack<T>(pair).words[0] >> 8 * sizeof(T);
            wrong +=
                isnan(pair[1]) ? !isnan(tcc_decode_float(dtype, narrow)) : narrow != tcc_encode_float(dtype, pair[1]);
        }
    CHECK_EQ(wrong, 0);
}

static void conversions_match_the_host_codec() {
    check_conversions<tcc_bf16>(TCC_BF16);
    check_conversions<tcc_f16>(TCC_F16);
    check_conversions<tcc_f8e4m3>(TCC_F8E4M3);
    check_conversions<tcc_f8e5m2>(TCC_F8E5M2);
    CHECK(tcc_round<tcc_f8e4m3>(INFINITY) == 448 && tcc_round<tcc_f8e5m2>(-1e9f) == -57344);
    CHECK(tcc_round<tcc_f16>(65520) == INFINITY && tcc_round<tcc_bf16>(257) == 256);
}

static void packs_lie_as_memory_does() {
    const int64_t longs[2] = {-2, INT64_C(5) << 40};
    const bool flags[16] = {true, false, false, true, true};
    CHECK(!memcmp(tcc_repack<int64_t>(longs).words, longs, 16) && !memcmp(tcc_repack<bool>(flags).words, flags, 16));
    int64_t back[2];
    tcc_unpack(tcc_repack<int64_t>(longs), back);
    CHECK(back[0] == longs[0] && back[1] == longs[1]);
}

/* A CuTe layout: an index is split over the modes, first mode fastest, and each part is multiplied by its stride. */
struct mode {
    int size, stride;
};

static int apply(std::initializer_list<mode> layout, int index) {
    int offset = 0;
    for (mode m : layout) offset += index % m.size * m.stride, index /= m.size;
    return offset;
}

static __global__ void multiply_fragments(const tcc_f16 *a, const tcc_f16 *b, float *d) {
    tcc_pack<tcc_f16, 4> right = tcc_load<4>(b + 4 * threadIdx.x);
    float sums[4] = {1, 1, 1, 1};
    tcc_mma<tcc_f16>(sums, tcc_load<8>(a + 8 * threadIdx.x).words, right.words[0], right.words[1]);
    tcc_store(d + 4 * threadIdx.x, tcc_repack<float>(sums));
}

/* The layouts of SM80_16x8x16_F32F16F16F32_TN in CUTLASS's cute/atom/mma_traits_sm80.hpp. They map (thread, value) to
 * m + 16 k, to n + 8 k and to m + 16 n. */
static void mma_has_cutes_fragments() {
    test_twin twin;
    tcc_f16 *a = twin.allocate<tcc_f16>(256), *b = twin.allocate<tcc_f16>(128);
    float *d = twin.allocate<float>(128);
    auto left = [](int at) { return (float)(at * at % 251); };
    auto right = [](int at) { return (float)(at * 37 % 127); };
    for (int i = 0; i < 256; i++) {
        int thread = i % 32, value = i / 32;
        a[8 * thread + value].bits =
            (uint16_t)tcc_soft_f16(left(apply({{4, 32}, {8, 1}, {2, 16}, {2, 8}, {2, 128}}, i)));
        if (value < 4)
            b[4 * thread + value].bits = (uint16_t)tcc_soft_f16(right(apply({{4, 16}, {8, 1}, {2, 8}, {2, 64}}, i)));
    }
    twin.launch(TCC_KERNEL(multiply_fragments), {1, 32}, a, b, d);
    CHECK(twin.finishes_cleanly());
    for (int i = 0; i < 128; i++) {
        int at = apply({{4, 32}, {8, 1}, {2, 16}, {2, 8}}, i);
        float sum = 1;
        for (int k = 0; k < 16; k++) sum += left(at % 16 + 16 * k) * right(at / 16 + 8 * k);
        CHECK_EQ(d[i % 32 * 4 + i / 32], sum);
    }
}

/* Element i of shared memory holds i, and thread t gives the row that begins at 8 t. */
template <bool TRANSPOSED> static __global__ void load_fragments(uint32_t *out) {
    uint32_t *shared = (uint32_t *)tcc_shared();
    for (uint32_t i = threadIdx.x; i < 128; i += 32) tcc_put_shared(shared + i, 2 * i | (2 * i + 1) << 16);
    tcc_sync_warp();
    tcc_pack<uint32_t, 4> pack;
    tcc_load_matrices<TRANSPOSED>(pack.words, shared + 4 * threadIdx.x);
    tcc_store(out + 4 * threadIdx.x, pack);
}

/* The DstLayout of SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T in cute/atom/copy_traits_sm75.hpp, from (thread, bit) to
 * bit. */
static void ldmatrix_has_cutes_fragments() {
    test_twin twin;
    uint16_t *plain = twin.allocate<uint16_t>(256), *turned = twin.allocate<uint16_t>(256);
    twin.launch(TCC_KERNEL(load_fragments<false>), {1, 32, 512}, plain);
    twin.launch(TCC_KERNEL(load_fragments<true>), {1, 32, 512}, turned);
    CHECK(twin.finishes_cleanly());
    for (int i = 0; i < 256; i++) {
        int thread_and_bit = i / 8 + 32 * 16 * (i % 8);
        CHECK_EQ(plain[i], apply({{32, 32}, {32, 1}, {4, 1024}}, thread_and_bit) / 16);
        CHECK_EQ(turned[i], apply({{4, 256}, {8, 16}, {16, 1}, {2, 128}, {4, 1024}}, thread_and_bit) / 16);
    }
}

int main() {
    RUN(conversions_match_the_host_codec);
    RUN(packs_lie_as_memory_does);
    RUN(mma_has_cutes_fragments);
    RUN(ldmatrix_has_cutes_fragments);
    return test_summary();
}
