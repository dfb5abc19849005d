/* cuBLASLt's calls. The heuristic's algorithm records the alignments that it assumed, and the matmul holds it to them.
 */
#include "runtime/host/cublas/gemm.h"
#include "runtime/host/memory.h"

enum { ASSUMED_ALIGNMENT = 256, WORKSPACE_BYTES = 1024, ALGORITHMS = 2 };
enum { ALGO_MARK = GEMM_OPERANDS, ALGO_WORKSPACE, ALGO_BIAS_ALIGNMENT, MARK = 0x7cc };

#define CUBLAS_CALL TWIN_CALL(twin.failed ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_INTERNAL_ERROR)
#define CUBLAS_REFUSE(...) ((cublasStatus_t)twin_refuse(__VA_ARGS__))

struct cublasLtContext {
    int device;
};

struct cublasLtMatmulPreferenceOpaque {
    uint64_t workspace_bytes;
    uint32_t reduction_schemes, alignments[GEMM_OPERANDS];
};

static void *new_object(size_t bytes) {
    twin_count_object(TWIN_CUBLAS, 1);
    return twin_zeroed(bytes);
}

static cublasStatus_t destroy(void *object) {
    TWIN_LOCKED;
    twin_count_object(TWIN_CUBLAS, object ? -1 : 0);
    free(object);
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return "success";
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return "not supported";
    return status == CUBLAS_STATUS_INVALID_VALUE ? "invalid value" : "the operation failed";
}

size_t cublasLtGetVersion(void) { return 0; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    CUBLAS_CALL;
    *handle = new_object(sizeof **handle);
    (*handle)->device = twin.self->device;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    TWIN_LOCKED;
    twin_finish_device(__func__, handle->device);
    return destroy(handle);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t desc) { return destroy(desc); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy(preference); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType_t type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    CUBLAS_CALL;
    *layout = new_object(sizeof **layout);
    **layout = (struct cublasLtMatrixLayoutOpaque){type, 1, (int64_t)rows, (int64_t)columns, leading, 0};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *desc, cublasComputeType_t compute, cudaDataType_t scale) {
    CUBLAS_CALL;
    if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F)
        return CUBLAS_REFUSE(CUBLAS_STATUS_NOT_SUPPORTED, "the twin computes and scales in f32 only");
    *desc = new_object(sizeof **desc);
    (*desc)->epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    CUBLAS_CALL;
    *preference = new_object(sizeof **preference);
    for (int i = 0; i < GEMM_OPERANDS; i++) (*preference)->alignments[i] = ASSUMED_ALIGNMENT;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t set(void *field, size_t field_bytes, const void *value, size_t bytes) {
    if (!field || bytes != field_bytes)
        return CUBLAS_REFUSE(CUBLAS_STATUS_INVALID_VALUE, "an unknown attribute, or one of the wrong size");
    memcpy(field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

#define SET(field) set((void *)&(field), sizeof(__typeof__(field)), value, bytes)

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t which,
                                                const void *value, size_t bytes) {
    CUBLAS_CALL;
    switch (which) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return SET(layout->batches);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return SET(layout->batch_stride);
    }
    return set(NULL, 0, value, bytes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t desc, cublasLtMatmulDescAttributes_t which,
                                              const void *value, size_t bytes) {
    CUBLAS_CALL;
    switch (which) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return SET(desc->transposed[GEMM_A]);
    case CUBLASLT_MATMUL_DESC_TRANSB: return SET(desc->transposed[GEMM_B]);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return SET(desc->epilogue);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return SET(desc->bias);
    case CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET: return SET(desc->sms);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return SET(desc->scales[GEMM_A]);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return SET(desc->scales[GEMM_B]);
    case CUBLASLT_MATMUL_DESC_A_SCALE_MODE: return SET(desc->scale_mode[GEMM_A]);
    case CUBLASLT_MATMUL_DESC_B_SCALE_MODE: return SET(desc->scale_mode[GEMM_B]);
    }
    return set(NULL, 0, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t which, const void *value,
                                                    size_t bytes) {
    CUBLAS_CALL;
    switch (which) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return SET(preference->workspace_bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return SET(preference->reduction_schemes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return SET(preference->alignments[GEMM_A]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return SET(preference->alignments[GEMM_B]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return SET(preference->alignments[GEMM_C]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return SET(preference->alignments[GEMM_D]);
    }
    return set(NULL, 0, value, bytes);
}

static uint64_t alignment_of(const void *pointer) {
    uintptr_t bits = (uintptr_t)pointer | ASSUMED_ALIGNMENT;
    return bits & -bits;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t desc,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
    (void)handle;
    CUBLAS_CALL;
    twin_gemm gemm = {.desc = *desc, .layouts = {*a, *b, *c, *d}};
    const char *fault = twin_fault_in_gemm(&gemm);
    *count = 0;
    if (fault) return CUBLAS_REFUSE(CUBLAS_STATUS_NOT_SUPPORTED, "cuBLASLt does not take %s", fault);
    for (; *count < twin_min(wanted, ALGORITHMS); ++*count) {
        cublasLtMatmulHeuristicResult_t *result = &results[*count];
        bool uses_workspace = !*count && preference->workspace_bytes >= WORKSPACE_BYTES;
        *result = (cublasLtMatmulHeuristicResult_t){.workspaceSize = uses_workspace ? WORKSPACE_BYTES : 0};
        for (int i = 0; i < GEMM_OPERANDS; i++) result->algo.data[i] = preference->alignments[i];
        result->algo.data[ALGO_MARK] = MARK;
        result->algo.data[ALGO_WORKSPACE] = result->workspaceSize;
        result->algo.data[ALGO_BIAS_ALIGNMENT] = alignment_of(desc->bias);
    }
    return CUBLAS_STATUS_SUCCESS;
}

static twin_range batch_range(const twin_gemm *gemm, int which, int64_t batch) {
    const struct cublasLtMatrixLayoutOpaque *x = &gemm->layouts[which];
    int64_t bytes = twin_float_bytes(x->type);
    return (twin_range){(uintptr_t)gemm->data[which] + (uintptr_t)(batch * x->batch_stride * bytes), x->rows * bytes,
                        x->leading * bytes, x->leading ? x->columns : 1};
}

/* A batch of matrices is runs of elements along two strides. Where one continues the runs or the other, that is one
 * range. */
static bool use_matrix(const twin_op *op, const twin_gemm *gemm, int which) {
    const struct cublasLtMatrixLayoutOpaque *x = &gemm->layouts[which];
    int64_t bytes = twin_float_bytes(x->type);
    struct {
        int64_t count, stride;
    } loops[] = {{x->leading ? x->columns : 1, x->leading * bytes},
                 {x->batch_stride ? x->batches : 1, x->batch_stride * bytes}};
    bool swaps = loops[1].stride < loops[0].stride;
    twin_range range = {(uintptr_t)gemm->data[which], x->rows * bytes, loops[swaps].stride, loops[swaps].count};
    int64_t count = loops[!swaps].count, stride = loops[!swaps].stride;
    if (range.count == 1 || range.stride == range.width)
        return twin_use_range(op, (twin_range){range.begin, range.width * range.count, stride, count}, which == GEMM_D);
    if (stride == range.stride * range.count) range.count *= count, count = 1;
    for (int64_t i = 0; i < count; i++, range.begin += (uintptr_t)stride)
        if (!twin_use_range(op, range, which == GEMM_D)) return false;
    return true;
}

static bool use_memory(const twin_op *op, const twin_gemm *gemm) {
    for (int which = 0; which < GEMM_OPERANDS; which++)
        if ((which != GEMM_C || gemm->beta != 0) && !use_matrix(op, gemm, which)) return false;
    for (int which = GEMM_A; which <= GEMM_B; which++) {
        int64_t count = !gemm->desc.scale_mode[which] ? 1 : which == GEMM_A ? gemm->m : gemm->n;
        if (gemm->desc.scales[which] && !twin_use_range(op, twin_bytes(gemm->desc.scales[which], 4 * count), false))
            return false;
    }
    int64_t bias_count = gemm->desc.epilogue & CUBLASLT_EPILOGUE_BIAS ? gemm->m : 0;
    return twin_use_range(op, twin_bytes(gemm->desc.bias, bias_count * twin_float_bytes(gemm->bias_type)), false) &&
           twin_use_range(op, twin_bytes(gemm->workspace, gemm->workspace ? WORKSPACE_BYTES : 0), true);
}

static twin_progress run_matmul(twin_op *op) {
    const twin_gemm *gemm = (const void *)op->work;
    twin_counters(op)->matmul_calls++;
    if (use_memory(op, gemm) && twin.config.mode != TCC_TWIN_DRY) twin_compute_gemm(gemm);
    return TWIN_DONE;
}

static const twin_op_kind matmul_kind = {"a matmul", run_matmul, NULL};

static bool overlaps_result(const twin_gemm *gemm, int which) {
    if (which == GEMM_C &&
        (gemm->beta == 0 || (gemm->data[which] == gemm->data[GEMM_D] &&
                             !memcmp(&gemm->layouts[which], &gemm->layouts[GEMM_D], sizeof *gemm->layouts))))
        return false;
    for (int64_t batch = 0; batch < gemm->layouts[GEMM_D].batches; batch++)
        if (twin_ranges_overlap(batch_range(gemm, which, 0), batch_range(gemm, GEMM_D, batch)) ||
            twin_ranges_overlap(batch_range(gemm, which, batch), batch_range(gemm, GEMM_D, 0)))
            return true;
    return false;
}

static const char *fault_in_pointers(const twin_gemm *gemm, const cublasLtMatmulAlgo_t *algo, size_t workspace_bytes) {
    if (!algo || algo->data[ALGO_MARK] != MARK) return "an algorithm that is not from its heuristic";
    bool fp8 = twin_float_bytes(gemm->layouts[GEMM_A].type) == 1;
    for (int which = 0; which < GEMM_OPERANDS; which++) {
        uint64_t alignment = alignment_of(gemm->data[which]);
        if (!gemm->data[which]) return "a null matrix";
        if (alignment < algo->data[which]) return "a matrix less aligned than the heuristic assumed";
        if (alignment < (fp8 ? 16u : (unsigned)twin_float_bytes(gemm->layouts[which].type)))
            return "a misaligned matrix";
        if (which != GEMM_D && overlaps_result(gemm, which)) return "an operand that overlaps D";
    }
    if (alignment_of(gemm->desc.scales[0]) < 16 || alignment_of(gemm->desc.scales[1]) < 16)
        return "scales that are not aligned to 16 bytes";
    if (gemm->desc.epilogue & CUBLASLT_EPILOGUE_BIAS &&
        (!gemm->desc.bias || alignment_of(gemm->desc.bias) < algo->data[ALGO_BIAS_ALIGNMENT]))
        return "a bias that is null, or less aligned than the heuristic saw";
    if (workspace_bytes < algo->data[ALGO_WORKSPACE] || alignment_of(gemm->workspace) < ASSUMED_ALIGNMENT)
        return "a workspace that is too small or misaligned";
    return NULL;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t desc, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algo, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    CUBLAS_CALL;
    twin_gemm gemm = {.desc = *desc,
                      .layouts = {*a_layout, *b_layout, *c_layout, *d_layout},
                      .data = {(char *)a, (char *)b, (char *)c, d},
                      .alpha = *(const float *)alpha,
                      .beta = *(const float *)beta,
                      .workspace = algo && algo->data[ALGO_WORKSPACE] ? workspace : NULL};
    const char *fault = twin_fault_in_gemm(&gemm);
    if (!fault) fault = fault_in_pointers(&gemm, algo, workspace_bytes);
    if (!fault && c == d && c_layout != d_layout) fault = "C in the place of D, with a layout of its own";
    if (!fault && handle->device != twin_stream(stream)->device) fault = "a stream of another device";
    if (fault) return CUBLAS_REFUSE(CUBLAS_STATUS_INVALID_VALUE, "cuBLASLt does not take %s", fault);
    if (!desc->is_loaded) twin_stall_for_peers("cublasLtMatmul, which loads its kernel", handle->device);
    desc->is_loaded = true;
    if (twin.self->rehearses) return CUBLAS_STATUS_SUCCESS;
    twin_op *op = twin_new_op(&matmul_kind, sizeof gemm);
    op->needs_an_sm = true;
    memcpy(op->work, &gemm, sizeof gemm);
    twin_enqueue(twin_stream(stream), op);
    return CUBLAS_STATUS_SUCCESS;
}
