/* Conversions between f32 and the narrow floats in plain arithmetic, for GPUs without fp8 instructions and for the
 * host twin. The includer defines TCC_INLINE, __float_as_uint and __uint_as_float. */
#ifndef TCC_SOFT_FLOATS_H
#define TCC_SOFT_FLOATS_H

#include <stdint.h>

/* The bits of |x| in a narrower format, to nearest even, with no upper limit. */
TCC_INLINE uint32_t tcc_soft_magnitude(float x, uint32_t fraction_bits, uint32_t bias) {
    uint32_t bits = __float_as_uint(x) & 0x7fffffffu, dropped = 23 - fraction_bits;
    /* Adding this leaves a subnormal's rounded fraction in the lowest bits. */
    uint32_t aligner = (128 - bias + dropped) << 23;
    if (bits < (128 - bias) << 23) return __float_as_uint(__uint_as_float(bits) + __uint_as_float(aligner)) - aligner;
    return (bits - ((127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

TCC_INLINE uint32_t tcc_soft_fp8(float x, uint32_t fraction_bits, uint32_t bias, uint32_t largest) {
    uint32_t magnitude = tcc_soft_magnitude(x, fraction_bits, bias);
    return x != x ? 0x7fu : (__float_as_uint(x) >> 24 & 0x80u) | (magnitude < largest ? magnitude : largest);
}

TCC_INLINE uint32_t tcc_soft_e4m3(float x) { return tcc_soft_fp8(x, 3, 7, 0x7e); }
TCC_INLINE uint32_t tcc_soft_e5m2(float x) { return tcc_soft_fp8(x, 2, 15, 0x7b); }

TCC_INLINE uint32_t tcc_soft_f16(float x) {
    uint32_t magnitude = tcc_soft_magnitude(x, 10, 15);
    return x != x ? 0x7fffu : (__float_as_uint(x) >> 16 & 0x8000u) | (magnitude < 0x7c00u ? magnitude : 0x7c00u);
}

TCC_INLINE uint32_t tcc_soft_bf16(float x) {
    uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

TCC_INLINE float tcc_soft_from_f16(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fffu;
    uint32_t wide = magnitude < 0x400u ? __float_as_uint((float)magnitude / 16777216.0f)
                                       : (magnitude << 13) + ((magnitude < 0x7c00u ? 112u : 224u) << 23);
    return __uint_as_float((bits & 0x8000u) << 16 | wide);
}

TCC_INLINE float tcc_soft_from_e4m3(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fu;
    uint32_t wide = magnitude < 8 ? __float_as_uint((float)magnitude / 512.0f) : (magnitude << 20) + (120u << 23);
    return __uint_as_float(magnitude == 0x7fu ? 0x7fffffffu : (bits & 0x80u) << 24 | wide);
}

#endif
