/* 16-bit products are added in f32. fp8 products are not: the sum so far and an instruction's 32 products are each cut,
 * toward zero, to 13 bits below the largest exponent among them, and their exact total is cut to 14 bits again. */
#include "runtime/host/kernel/tensor_core.h"

#include <stdint.h>

enum { LANES = 8, KEPT_BITS = 13, FRACTION_BITS = 23, EXPONENT_MASK = 0x7f800000 };

typedef float floats __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));
typedef int32_t ints __attribute__((vector_size(LANES * sizeof(int32_t))));

#if defined(__x86_64__)
#define WITH_WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WITH_WIDE_VECTORS
#endif
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (int64_t i = 0; (i) < (count); (i)++)
#define POWER_BELOW(x) ((floats)((ints)(x)&EXPONENT_MASK))
#define SELECT(mask, x, y) ((floats)(((mask) & (ints)(x)) | (~(mask) & (ints)(y))))

WITH_WIDE_VECTORS static void add_halves(floats *sums, const float *a, const floats *b, int64_t width) {
    for (int64_t top = 0; top < TWIN_TILE_ROWS; top += 4)
        for (int64_t left = 0; left < width; left += 2) {
            floats part[8] = {{0}};
            for (int64_t k = 0; k < TWIN_HALF_DEPTH; k++)
                UNROLLED(i, 8) part[i] += a[(top + i / 2) * TWIN_HALF_DEPTH + k] * b[k * width + left + i % 2];
            UNROLLED(i, 8) sums[(top + i / 2) * width + left + i % 2] += part[i];
        }
}

/* Four rows at a time, so that their chains of additions overlap. */
WITH_WIDE_VECTORS static void add_fp8(floats *sums, const float *a, const floats *b, int64_t width) {
    float a_powers[TWIN_TILE_ROWS * TWIN_FP8_DEPTH];
    for (int64_t i = 0; i < (int64_t)TWIN_TILE_ROWS * TWIN_FP8_DEPTH; i += LANES)
        *(floats *)(a_powers + i) = POWER_BELOW(*(const floats *)(a + i));
    for (int64_t left = 0; left < width; left++)
        for (int64_t top = 0; top < TWIN_TILE_ROWS; top += 4) {
            floats *own = sums + top * width + left, largest[4], plain[4], scale[4];
            ints total[4];
            UNROLLED(i, 4) plain[i] = own[i * width], largest[i] = POWER_BELOW(plain[i]) + 0x1p-100f;
            for (int64_t k = 0; k < TWIN_FP8_DEPTH; k++) UNROLLED(i, 4) {
                    floats right = b[k * width + left];
                    floats power = a_powers[(top + i) * TWIN_FP8_DEPTH + k] * POWER_BELOW(right);
                    largest[i] = SELECT(power > largest[i], power, largest[i]);
                    plain[i] += a[(top + i) * TWIN_FP8_DEPTH + k] * right;
                }
            UNROLLED(i, 4) scale[i] = (float)(1 << KEPT_BITS) / largest[i];
            UNROLLED(i, 4) total[i] = __builtin_convertvector(own[i * width] * scale[i], ints);
            for (int64_t k = 0; k < TWIN_FP8_DEPTH; k++) UNROLLED(i, 4) {
                    floats product = a[(top + i) * TWIN_FP8_DEPTH + k] * b[k * width + left];
                    total[i] += __builtin_convertvector(product * scale[i], ints);
                }
            UNROLLED(i, 4) {
                ints cut =
                    (ints)(__builtin_convertvector(total[i], floats) / scale[i]) & -(1 << (FRACTION_BITS - KEPT_BITS));
                ints finite = ((ints)plain[i] & EXPONENT_MASK) != EXPONENT_MASK;
                own[i * width] = SELECT(finite, cut, plain[i]);
            }
        }
}

void twin_multiply_halves(float *sums, const float *a, const float *b, int columns) {
    add_halves((floats *)sums, a, (const floats *)b, columns / LANES);
}

void twin_multiply_fp8(float *sums, const float *a, const float *b, int columns) {
    add_fp8((floats *)sums, a, (const floats *)b, columns / LANES);
}
