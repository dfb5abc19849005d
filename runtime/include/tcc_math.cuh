/* The arithmetic of the graph format on float, int32_t, int64_t and bool, where C's own differs from it.
 * A second operand has a type of its own, so that it may be a literal; the result has the first one's. */
#ifndef TCC_MATH_CUH
#define TCC_MATH_CUH

#include "tcc_device.cuh"

#define TCC_MATH __device__ __forceinline__

/* Integers wrap. The compiler narrows the unsigned 64-bit arithmetic again for 32-bit operands. */
template <class T, class U> TCC_MATH T tcc_add(T a, U b) { return (T)((uint64_t)a + (uint64_t)b); }
template <class T, class U> TCC_MATH T tcc_sub(T a, U b) { return (T)((uint64_t)a - (uint64_t)b); }
template <class T, class U> TCC_MATH T tcc_mul(T a, U b) { return (T)((uint64_t)a * (uint64_t)b); }
template <class T> TCC_MATH T tcc_neg(T a) { return (T)(0 - (uint64_t)a); }
TCC_MATH float tcc_add(float a, float b) { return a + b; }
TCC_MATH float tcc_neg(float a) { return -a; }
template <class T> TCC_MATH T tcc_abs(T a) { return a < 0 ? tcc_neg(a) : a; }
template <class T> TCC_MATH T tcc_sign(T a) { return (T)((a > 0) - (a < 0)); }

template <class T, class U> TCC_MATH T tcc_floor_div(T a, U divisor) {
    T b = (T)divisor;
    if (b == 0 || b == -1) return b ? tcc_neg(a) : 0;
    T quotient = a / b;
    return quotient - (quotient * b != a && (a < 0) != (b < 0));
}

template <class T, class U> TCC_MATH T tcc_floor_mod(T a, U divisor) {
    T b = (T)divisor;
    if (b == 0 || b == -1) return 0;
    T rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* A count that is negative or too large shifts every bit out. */
template <class T, class U> TCC_MATH T tcc_shift_left(T a, U count) {
    return (uint64_t)count < 8 * sizeof(T) ? (T)((uint64_t)a << count) : 0;
}
template <class T, class U> TCC_MATH T tcc_shift_right(T a, U count) {
    return a >> ((uint64_t)count < 8 * sizeof(T) ? (int)count : 8 * (int)sizeof(T) - 1);
}

/* A function, since compilers warn of a division by a literal zero. */
TCC_MATH float tcc_div(float a, float b) { return a / b; }

TCC_MATH float tcc_mod(float a, float b) {
    float rest = fmodf(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* NaN in either operand gives NaN. */
template <class T, class U> TCC_MATH T tcc_max(T a, U b) { return a > (T)b ? a : (T)b; }
template <class T, class U> TCC_MATH T tcc_min(T a, U b) { return a < (T)b ? a : (T)b; }
TCC_MATH float tcc_max(float a, float b) { return tcc_pick<true>(a, b); }
TCC_MATH float tcc_min(float a, float b) { return tcc_pick<false>(a, b); }
template <class T> TCC_MATH T tcc_relu(T a) { return a < 0 ? (T)0 : a; }

/* A quarter of expf's instructions. Its product rounds x once more, which shows in f32 where x is far from 0. */
TCC_MATH float tcc_quick_exp(float x) { return tcc_exp2(__fmul_rn(x, 1.44269504f)); }

/* Whether x is one of the COUNT integers from `first` on, which may wrap. */
template <int COUNT> TCC_MATH bool tcc_is_among(int32_t x, int32_t first) {
    return (uint32_t)tcc_sub(x, first) < COUNT;
}
template <int COUNT> TCC_MATH bool tcc_is_among(int64_t x, int64_t first) {
    return (uint64_t)tcc_sub(x, first) < COUNT;
}

/* The quick division is within two units in the last place, and gives 0 only where the quotient is under 2^-119. */
TCC_MATH float tcc_sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
TCC_MATH float tcc_silu(float x) { return __fdividef(x, 1.0f + expf(-x)); }
TCC_MATH float tcc_gelu_erf(float x) { return __fmul_rn(0.5f * x, 1.0f + erff(x * 0.70710678f)); }
TCC_MATH float tcc_gelu_tanh(float x) {
    return __fmul_rn(0.5f * x, 1.0f + tanhf(x * fmaf(0.035677408f * x, x, 0.79788456f)));
}

/* An integer that sorts as the float does, with every NaN greatest. */
TCC_MATH int32_t tcc_order_key(float x) {
    int32_t bits = __float_as_int(x);
    return x != x ? INT32_MAX : bits ^ (bits >> 31 & INT32_MAX);
}
TCC_MATH float tcc_from_key(int32_t key) { return __int_as_float(key ^ (key >> 31 & INT32_MAX)); }

/* Philox4x32-10 (Salmon and others, 2011) gives a block of four words. The lowest bits of `word` choose one. */
TCC_MATH int64_t tcc_philox_word(int64_t seed, int64_t stream, uint64_t block, int64_t word) {
    uint32_t a = (uint32_t)block, b = (uint32_t)(block >> 32), c = (uint32_t)stream, d = (uint32_t)(stream >> 32);
#pragma unroll
    for (uint32_t round = 0; round < 10; round++) {
        const uint32_t first = a, second = c;
        a = __umulhi(0xcd9e8d57u, second) ^ b ^ ((uint32_t)seed + round * 0x9e3779b9u);
        c = __umulhi(0xd2511f53u, first) ^ d ^ ((uint32_t)(seed >> 32) + round * 0xbb67ae85u);
        b = 0xcd9e8d57u * second, d = 0xd2511f53u * first;
    }
    return word & 2 ? (word & 1 ? d : c) : word & 1 ? b : a;
}
TCC_MATH int64_t tcc_philox(int64_t seed, int64_t stream, int64_t counter) {
    return tcc_philox_word(seed, stream, (uint64_t)counter / 4, counter);
}

/* From float to an integer: truncates and saturates, with NaN to 0. The rest is as in C. */
template <class To, class From> TCC_MATH To tcc_convert(From x) { return (To)x; }
template <> __device__ __forceinline__ int32_t tcc_convert<int32_t, float>(float x) {
    return x != x ? 0 : x >= 2147483648.0f ? INT32_MAX : x <= -2147483648.0f ? INT32_MIN : (int32_t)x;
}
template <> __device__ __forceinline__ int64_t tcc_convert<int64_t, float>(float x) {
    return x != x ? 0 : x >= 9223372036854775808.0f ? INT64_MAX : x <= -9223372036854775808.0f ? INT64_MIN : (int64_t)x;
}
template <> __device__ __forceinline__ int8_t tcc_convert<int8_t, float>(float x) {
    return (int8_t)(x != x ? 0 : (int32_t)fminf(fmaxf(x, -128.0f), 127.0f));
}
template <> __device__ __forceinline__ uint8_t tcc_convert<uint8_t, float>(float x) {
    return (uint8_t)(x != x ? 0 : (int32_t)fminf(fmaxf(x, 0.0f), 255.0f));
}

#endif
