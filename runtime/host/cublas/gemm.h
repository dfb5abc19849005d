/* One cuBLASLt matmul, column-major as the library has it. cublas.c checks it, and gemm.c computes it. */
#ifndef TCC_HOST_GEMM_H
#define TCC_HOST_GEMM_H

#include "runtime/host/floats.h"

#include <stdbool.h>

struct cublasLtMatrixLayoutOpaque {
    cudaDataType_t type;
    int32_t batches;
    int64_t rows, columns, leading, batch_stride;
};

struct cublasLtMatmulDescOpaque {
    int32_t transposed[2], scale_mode[2], epilogue, sms;
    const void *bias;
    const float *scales[2];
    bool is_loaded;
};

enum { GEMM_A, GEMM_B, GEMM_C, GEMM_D, GEMM_OPERANDS };

typedef struct {
    struct cublasLtMatmulDescOpaque desc;
    struct cublasLtMatrixLayoutOpaque layouts[GEMM_OPERANDS];
    char *data[GEMM_OPERANDS];
    int64_t m, n, k;
    float alpha, beta;
    cudaDataType_t bias_type;
    void *workspace;
} twin_gemm;

/* Fills in m, n, k and the bias type, and says what the library would not take, or is NULL. */
const char *twin_fault_in_gemm(twin_gemm *gemm);
void twin_compute_gemm(const twin_gemm *gemm);

#endif
