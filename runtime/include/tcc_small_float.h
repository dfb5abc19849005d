/* The bits of each float dtype, to and from double, on the host. */
#ifndef TCC_SMALL_FLOAT_H
#define TCC_SMALL_FLOAT_H

#include "tcc_signature.h"

#include <math.h>
#include <string.h>

typedef struct {
    int bits, fraction_bits, bias;
    uint32_t largest, nan; /* the bits of the largest finite value, and of a NaN */
    int has_infinity;
} tcc_float_format;

static inline const tcc_float_format *tcc_format_of(tcc_dtype dtype) {
    static const tcc_float_format formats[] = {
        {32, 23, 127, 0x7f7fffff, 0x7fc00000, 1}, /* f32 */
        {16, 7, 127, 0x7f7f, 0x7fc0, 1},          /* bf16 */
        {16, 10, 15, 0x7bff, 0x7e00, 1},          /* f16 */
        {8, 3, 7, 0x7e, 0x7f, 0},                 /* f8e4m3 */
        {8, 2, 15, 0x7b, 0x7f, 1},                /* f8e5m2 */
    };
    return &formats[dtype];
}

/* Rounds once, to nearest even. fp8 saturates; the others overflow to infinity. */
static inline uint32_t tcc_encode_float(tcc_dtype dtype, double value) {
    const tcc_float_format *format = tcc_format_of(dtype);
    if (value != value) return format->nan;
    uint64_t wide;
    memcpy(&wide, &value, sizeof wide);
    uint32_t sign = (uint32_t)(wide >> 63) << (format->bits - 1);
    int exponent = (int)(wide >> 52 & 0x7ff) - 1023 + format->bias;
    uint64_t significand = (wide & ((UINT64_C(1) << 52) - 1)) | UINT64_C(1) << 52;
    int dropped = 52 - format->fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    if (dropped > 54) return sign;
    uint64_t rounded = (significand + (UINT64_C(1) << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    if (exponent > 1) rounded += (uint64_t)(exponent - 1) << format->fraction_bits;
    uint32_t overflow = format->largest + (format->bits > 8);
    return sign | (rounded > format->largest ? overflow : (uint32_t)rounded);
}

static inline double tcc_decode_float(tcc_dtype dtype, uint32_t bits) {
    const tcc_float_format *format = tcc_format_of(dtype);
    uint32_t magnitude = bits & ((1u << (format->bits - 1)) - 1), one = 1u << format->fraction_bits;
    uint32_t exponent = magnitude >> format->fraction_bits;
    double value;
    if (magnitude > format->largest) {
        value = format->has_infinity && magnitude == format->largest + 1 ? INFINITY : NAN;
    } else {
        uint64_t unit = (uint64_t)((int)exponent + !exponent - format->bias - format->fraction_bits + 1023) << 52;
        memcpy(&value, &unit, sizeof value);
        value *= (magnitude & (one - 1)) + (exponent ? one : 0);
    }
    return bits >> (format->bits - 1) & 1 ? -value : value;
}

#endif
