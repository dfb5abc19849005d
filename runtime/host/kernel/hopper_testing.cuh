/* For the tests of Hopper's instructions: matrices with values that every type holds exactly, and their maps. */
#ifndef TCC_HOST_HOPPER_TESTING_CUH
#define TCC_HOST_HOPPER_TESTING_CUH

#include "runtime/host/testing.cuh"

#include <tcc_hopper_ptx.cuh>

enum { BOX = TCC_BOX_ROWS, BOX_BYTES = TCC_BOX_BYTES, PATIENCE = 1, SEEDS = 6 };

inline uint32_t scrambled(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

/* From -3 to 3. */
inline float small_integer(uint32_t i) { return (float)(scrambled(i) % 7) - 3; }

template <class T> T narrowed(float x) { return {(decltype(T::bits))tcc_pack_one<T>(x).words[0]}; }
template <class T> float widened(T x) { return tcc_only_element(tcc_pack<T, 1>{{x.bits}}); }

template <class T> tcc_tensor_map map_of(const T *data, int64_t columns, int64_t rows, int64_t batches = 1) {
    const int64_t pitch = columns * (int64_t)sizeof(T);
    const tcc_tensor_shape shape = {
        sizeof(T), BOX, {columns, rows, batches, 1}, {pitch, pitch * rows, pitch * rows * batches}};
    tcc_tensor_map map = {};
    CHECK(tcc_platform_encode_map(&map, data, &shape));
    return map;
}

inline const void *with_shared_bytes(const void *kernel, int bytes) {
    CHECK(!cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    return kernel;
}

#endif
