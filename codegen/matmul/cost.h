/* Estimated times of matmuls. docs/overlap.md has the model and its error. */
#ifndef TCC_CODEGEN_COST_H
#define TCC_CODEGEN_COST_H

#include "codegen/plan.h"
#include "ir/cost.h"

static inline int64_t percent(int64_t ns, int64_t hundredths) { return ns * hundredths / 100; }

/* `calls` equal cuBLASLt calls. */
typedef struct {
    Dtype dtype; /* of the operands */
    int64_t m, n, k, batch, calls;
    int result_bytes; /* moved for each element of the result: twice its size where it is also read */
} Gemm;

/* Launches included. With `tails_overlap`, the next call fills the SMs that this one's last wave leaves idle. */
int64_t gemm_ns(const Target *target, const Gemm *gemm, bool tails_overlap);
/* The calls of one slot, or of all where the matmul has no slots. */
Gemm matmul_gemm(const Graph *graph, const Matmul *matmul);
int64_t matmul_step_ns(const Target *target, const Graph *graph, const Matmul *matmul);

/* The side of a block's tile in the `kernel` strategy. */
int own_matmul_tile(const Target *target, const Gemm *slot, int members);
int64_t own_matmul_ns(const Target *target, const Gemm *slot, int members);

/* A launch of tcc_hopper_matmul.cuh. */
typedef struct {
    Gemm slot; /* with the columns of one product, and the bytes of all results */
    int slots, products, tile_columns;
    int loaded_bytes, instructions; /* the epilogue's, for each element */
    int64_t more_weights;           /* how many matrices of b it reads beyond the first */
} HopperWork;

int64_t hopper_tiles(const HopperWork *work); /* of one slot */
int64_t hopper_tile_ns(const Target *target, const HopperWork *work);
int64_t hopper_ns(const Target *target, const HopperWork *work);
int quicker_tile_columns(const Target *target, const HopperWork *work);

#endif
