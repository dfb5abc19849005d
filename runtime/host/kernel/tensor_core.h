/* The arithmetic of one wgmma. */
#ifndef TCC_HOST_TENSOR_CORE_H
#define TCC_HOST_TENSOR_CORE_H

enum { TWIN_TILE_ROWS = 64, TWIN_MAX_COLUMNS = 256, TWIN_HALF_DEPTH = 16, TWIN_FP8_DEPTH = 32 };

/* sums[64][columns] += a[64][depth] b[depth][columns], for a multiple of 16 columns. */
void twin_multiply_halves(float *sums, const float *a, const float *b, int columns);
void twin_multiply_fp8(float *sums, const float *a, const float *b, int columns);

#endif
