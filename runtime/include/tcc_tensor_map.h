/* How Hopper's copy engine sees a tensor: up to four dims, cut into boxes. */
#ifndef TCC_TENSOR_MAP_H
#define TCC_TENSOR_MAP_H

#include <stdint.h>

/* A box has rows of 128 bytes. Byte b of row r lands at r * 128 + (b ^ r % 8 * 16), from a multiple of 1,024. */
enum { TCC_BOX_ROWS = 64, TCC_BOX_ROW_BYTES = 128, TCC_BOX_BYTES = 8192 };

/* CUDA's CUtensorMap. */
typedef struct {
    uint64_t opaque[16];
} __attribute__((aligned(128))) tcc_tensor_map;

/* Dim 0 is dense. The address and the strides are multiples of 16 bytes. A box is one element thick in dims 2 and 3. */
typedef struct {
    int element_bytes;  /* 1, 2 or 4 */
    int box_rows;       /* along dim 1: a multiple of 8, at most 256 */
    int64_t sizes[4];   /* columns, rows, batches, slots */
    int64_t strides[3]; /* of dims 1 to 3, in bytes */
} tcc_tensor_shape;

#endif
