/* cuBLASLt calls. Each distinct one gets its descriptors and its algorithm once, at create. */
#ifndef TCC_GEMM_H
#define TCC_GEMM_H

#include "runtime/plan.h"

/* In elements; row-major, with the operands as tcc_matmul names them. All fields have one size, so that shapes can be
 * hashed and compared as bytes. */
typedef struct {
    int64_t m, n, k, batch;
    int64_t dtypes[TCC_MATMUL_C + 1], leading[TCC_MATMUL_C + 1], batch_strides[TCC_MATMUL_C + 1];
    int64_t alignments[TCC_MATMUL_BIAS + 1]; /* in bytes */
    int64_t a_has_k_inner, b_has_k_inner;
    int64_t has_addend, has_bias, activation, scaling, algorithm;
} tcc_gemm_shape;

tcc_status tcc_prepare_gemm(tcc_plan *plan, const tcc_gemm_shape *shape, int *gemm);
tcc_status tcc_run_gemm(const tcc_plan *plan, int gemm, char *const *operands, void *workspace, cudaStream_t stream);
void tcc_free_gemms(tcc_plan *plan);

/* cuBLASLt 12.8 to 13.1.0 can give wrong results on sm_10x and sm_11x while another matmul runs. */
bool tcc_gemms_may_overlap(const tcc_plan *plan);
/* Warns, once, if the library is not of this version. */
bool tcc_is_tuned_version(int version);

#endif
