/* What cuBLASLt refuses, or leaves undefined, of a problem's types and shapes. */
#include "runtime/host/cublas/gemm.h"
#include "runtime/host/twin.h"

typedef struct cublasLtMatrixLayoutOpaque layout;

static bool is_fp8(cudaDataType_t type) { return type >= CUDA_R_8F_E4M3; }

static const char *fault_in_types(const twin_gemm *gemm) {
    cudaDataType_t a = gemm->layouts[GEMM_A].type, b = gemm->layouts[GEMM_B].type;
    cudaDataType_t c = gemm->layouts[GEMM_C].type, d = gemm->layouts[GEMM_D].type;
    if (a == CUDA_R_32I || b == CUDA_R_32I || d == CUDA_R_32I) return "integers";
    if (c != d) return "C and D of different types";
    if (is_fp8(d)) return "an fp8 result, which the twin lacks";
    if (is_fp8(a) && is_fp8(b)) return a == CUDA_R_8F_E5M2 && b == a ? "two e5m2 operands" : NULL;
    if (a != b) return "A and B of different types";
    if (d != a && d != CUDA_R_32F) return "a result that is neither f32 nor of the operands' type";
    bool scaled = gemm->desc.scales[0] || gemm->desc.scales[1] || gemm->desc.scale_mode[0] || gemm->desc.scale_mode[1];
    return scaled ? "scales without fp8" : NULL;
}

static const char *fault_in_shapes(const twin_gemm *gemm) {
    const layout *b = &gemm->layouts[GEMM_B], *c = &gemm->layouts[GEMM_C], *d = &gemm->layouts[GEMM_D];
    TCC_FOR_EACH (x, gemm->layouts, GEMM_OPERANDS) {
        if (x->rows < 1 || x->columns < 1 || x->batches < 1) return "an empty matrix";
        if (x->rows > INT32_MAX || x->columns > INT32_MAX) return "a dim beyond 32 bits";
        if (x->leading < x->rows && !(x == c && !x->leading)) return "a leading dim below the stored rows";
        if (x->batches != d->batches || x->batch_stride < 0) return "unequal batch counts, or a negative stride";
    }
    if ((gemm->desc.transposed[GEMM_B] ? b->columns : b->rows) != gemm->k || d->rows != gemm->m ||
        d->columns != gemm->n || c->rows != gemm->m || c->columns != gemm->n)
        return "shapes that do not fit";
    bool side_by_side =
        d->batch_stride >= d->rows && (d->columns == 1 || (d->batches - 1) * d->batch_stride + d->rows <= d->leading);
    if (d->batches > 1 && !side_by_side && d->batch_stride < (d->columns - 1) * d->leading + d->rows)
        return "batches of D that overlap";
    return NULL;
}

static const char *fault_in_fp8(const twin_gemm *gemm) {
    const int32_t *modes = gemm->desc.scale_mode;
    int arch = twin.config.arch;
    if (arch < 89) return "fp8 before sm_89";
    if (arch / 10 != 10 && (!gemm->desc.transposed[GEMM_A] || gemm->desc.transposed[GEMM_B]))
        return "fp8 other than TN";
    if (gemm->m % 16) return "fp8 with m not a multiple of 16";
    TCC_FOR_EACH (x, gemm->layouts, GEMM_OPERANDS) {
        int per_16_bytes = 16 / twin_float_bytes(x->type);
        if (x->rows % per_16_bytes || x->leading % per_16_bytes || (x->batches > 1 && x->batch_stride % per_16_bytes))
            return "fp8 with an extent or a stride that is not a multiple of 16 bytes";
    }
    if (modes[GEMM_A] != modes[GEMM_B]) return "row-wise scales on one operand only";
    if (!modes[GEMM_A]) return NULL;
    if (arch != 90) return "row-wise scales other than on sm_90";
    if (!gemm->desc.scales[GEMM_A] || !gemm->desc.scales[GEMM_B]) return "row-wise scales without their pointers";
    return gemm->layouts[GEMM_D].batches > 1 ? "row-wise scales with batches" : NULL;
}

const char *twin_fault_in_gemm(twin_gemm *gemm) {
    const layout *a = &gemm->layouts[GEMM_A], *b = &gemm->layouts[GEMM_B];
    gemm->m = gemm->desc.transposed[GEMM_A] ? a->columns : a->rows;
    gemm->k = gemm->desc.transposed[GEMM_A] ? a->rows : a->columns;
    gemm->n = gemm->desc.transposed[GEMM_B] ? b->rows : b->columns;
    gemm->bias_type = gemm->layouts[GEMM_D].type;
    if (is_fp8(a->type) && gemm->bias_type == CUDA_R_32F) gemm->bias_type = CUDA_R_16BF;
    const char *fault = fault_in_types(gemm);
    if (!fault) fault = fault_in_shapes(gemm);
    if (!fault && is_fp8(a->type)) fault = fault_in_fp8(gemm);
    return fault;
}
