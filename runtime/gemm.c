/* cuBLASLt is column-major, so it computes the transpose: its A is our b, its B our a, and the scales swap with them.
 */
#include "runtime/gemm.h"

#include <stdatomic.h>
#include <stdio.h>

enum { MOST_ALGORITHMS = 16 };

typedef struct {
    tcc_gemm_shape shape;
    cublasLtMatmulDesc_t desc;
    cublasLtMatrixLayout_t layouts[TCC_MATMUL_C + 1];
    cublasLtMatmulAlgo_t algorithm;
    int next; /* in its bucket, from 1 */
} gemm;

enum { BUCKETS = 1024 };

struct tcc_gemms {
    cublasLtHandle_t handle;
    cublasLtMatmulPreference_t preference;
    TCC_LIST(gemm) all;
    int buckets[BUCKETS];
};

#define SET_DESC(desc, which, value) TRY_CUBLAS(cublasLtMatmulDescSetAttribute(desc, which, &(value), sizeof(value)))
#define SET_LAYOUT(layout, which, value)                                                                               \
    TRY_CUBLAS(cublasLtMatrixLayoutSetAttribute(layout, which, &(value), sizeof(value)))
#define PREFER(preference, which, value)                                                                               \
    TRY_CUBLAS(cublasLtMatmulPreferenceSetAttribute(preference, which, &(value), sizeof(value)))

bool tcc_gemms_may_overlap(const tcc_plan *plan) {
    size_t version = cublasLtGetVersion();
    return plan->arch < 100 || plan->arch >= 120 || version < 120800 || version > 130100;
}

bool tcc_is_tuned_version(int version) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if ((size_t)version == cublasLtGetVersion()) return true;
    if (!atomic_flag_test_and_set(&warned))
        fprintf(stderr, "tcc: warning: ignoring matmul algorithms that were tuned for cuBLASLt %d; this is %zu\n",
                version, cublasLtGetVersion());
    return false;
}

static tcc_status start(tcc_plan *plan) {
    TRY_HOST_MEMORY(plan->gemms = calloc(1, sizeof *plan->gemms));
    TRY_CUBLAS(cublasLtCreate(&plan->gemms->handle));
    TRY_CUBLAS(cublasLtMatmulPreferenceCreate(&plan->gemms->preference));
    uint64_t bytes = TCC_CUBLAS_BYTES;
    uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* the others round partial sums */
    PREFER(plan->gemms->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, bytes);
    PREFER(plan->gemms->preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes);
    return TCC_OK;
}

static tcc_status describe_matrix(gemm *g, int operand, int64_t inner, int64_t outer) {
    static const cudaDataType_t types[] = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2};
    const tcc_gemm_shape *shape = &g->shape;
    if (shape->dtypes[operand] >= TCC_I32) return tcc_fail(TCC_ERROR_UNSUPPORTED, "cuBLASLt multiplies only floats");
    cublasLtMatrixLayout_t *layout = &g->layouts[operand];
    TRY_CUBLAS(cublasLtMatrixLayoutCreate(layout, types[shape->dtypes[operand]], (uint64_t)inner, (uint64_t)outer,
                                          shape->leading[operand]));
    if (shape->batch == 1) return TCC_OK;
    int32_t batches = (int32_t)shape->batch;
    SET_LAYOUT(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
    SET_LAYOUT(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, shape->batch_strides[operand]);
    return TCC_OK;
}

static tcc_status set_pointers(const gemm *g, const void *bias, const void *scale_a, const void *scale_b) {
    if (g->shape.has_bias) SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    if (!g->shape.scaling) return TCC_OK;
    SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scale_b);
    SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scale_a);
    return TCC_OK;
}

static tcc_status describe(const tcc_plan *plan, gemm *g) {
    const tcc_gemm_shape *s = &g->shape;
    TRY(describe_matrix(g, TCC_MATMUL_A, s->a_has_k_inner ? s->k : s->m, s->a_has_k_inner ? s->m : s->k));
    TRY(describe_matrix(g, TCC_MATMUL_B, s->b_has_k_inner ? s->k : s->n, s->b_has_k_inner ? s->n : s->k));
    TRY(describe_matrix(g, TCC_MATMUL_D, s->n, s->m));
    TRY(describe_matrix(g, TCC_MATMUL_C, s->n, s->m));
    TRY_CUBLAS(cublasLtMatmulDescCreate(&g->desc, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    int32_t first = s->b_has_k_inner ? CUBLAS_OP_T : CUBLAS_OP_N, second = s->a_has_k_inner ? CUBLAS_OP_N : CUBLAS_OP_T;
    uint32_t epilogue = (s->has_bias ? CUBLASLT_EPILOGUE_BIAS : 0) | (s->activation ? CUBLASLT_EPILOGUE_GELU : 0);
    int32_t by_rows = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, sms = plan->sms;
    SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_TRANSA, first);
    SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_TRANSB, second);
    if (epilogue) SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    if (plan->partition) SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sms);
    if (s->scaling == TCC_ROW_SCALES) {
        SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, by_rows);
        SET_DESC(g->desc, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, by_rows);
    }
    /* The heuristic looks only at whether these are set, and at their alignment. */
    static const _Alignas(TCC_ALIGNMENT) char stand_in[2 * TCC_ALIGNMENT];
    const char *scale = stand_in + TCC_ARGUMENT_ALIGNMENT;
    return set_pointers(g, stand_in + s->alignments[TCC_MATMUL_BIAS], scale, scale);
}

static tcc_status choose_algorithm(tcc_plan *plan, gemm *g) {
    static const cublasLtMatmulPreferenceAttributes_t alignment_of[] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES};
    for (int operand = 0; operand <= TCC_MATMUL_C; operand++) {
        uint32_t bytes = (uint32_t)g->shape.alignments[operand];
        PREFER(plan->gemms->preference, alignment_of[operand], bytes);
    }
    cublasLtMatmulHeuristicResult_t results[MOST_ALGORITHMS];
    int count = 0, wanted = (int)tcc_min(g->shape.algorithm + 1, MOST_ALGORITHMS);
    TRY_CUBLAS(cublasLtMatmulAlgoGetHeuristic(
        plan->gemms->handle, g->desc, g->layouts[TCC_MATMUL_B], g->layouts[TCC_MATMUL_A], g->layouts[TCC_MATMUL_C],
        g->layouts[TCC_MATMUL_D], plan->gemms->preference, wanted, results, &count));
    while (count && results[count - 1].state != CUBLAS_STATUS_SUCCESS) count--;
    if (!count)
        return tcc_fail(TCC_ERROR_UNSUPPORTED,
                        "cuBLASLt has no algorithm for a matmul of %lld x %lld x %lld on this GPU",
                        (long long)g->shape.m, (long long)g->shape.n, (long long)g->shape.k);
    g->algorithm = results[count - 1].algo;
    plan->cublas_bytes =
        tcc_max(plan->cublas_bytes, tcc_round_up((int64_t)results[count - 1].workspaceSize, TCC_ALIGNMENT));
    return TCC_OK;
}

static int *bucket_of(struct tcc_gemms *gemms, const tcc_gemm_shape *shape) {
    uint64_t words[sizeof *shape / sizeof(uint64_t)], hash = 0;
    memcpy(words, shape, sizeof words);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) hash = (hash + words[i]) * 0x9e3779b97f4a7c15;
    return &gemms->buckets[(hash >> 32) % BUCKETS];
}

tcc_status tcc_prepare_gemm(tcc_plan *plan, const tcc_gemm_shape *shape, int *index) {
    if (!plan->gemms) TRY(start(plan));
    struct tcc_gemms *gemms = plan->gemms;
    int *bucket = bucket_of(gemms, shape);
    for (*index = *bucket - 1; *index >= 0; *index = gemms->all.items[*index].next - 1)
        if (!memcmp(&gemms->all.items[*index].shape, shape, sizeof *shape)) return TCC_OK;
    *index = gemms->all.count;
    TCC_APPEND(gemms->all, (gemm){.shape = *shape, .next = *bucket});
    *bucket = gemms->all.count;
    TRY(describe(plan, &gemms->all.items[*index]));
    return choose_algorithm(plan, &gemms->all.items[*index]);
}

tcc_status tcc_run_gemm(const tcc_plan *plan, int index, char *const *operands, void *workspace, cudaStream_t stream) {
    const gemm *g = &plan->gemms->all.items[index];
    /* In place, the library wants the very same layout. */
    int c = g->shape.has_addend && operands[TCC_MATMUL_C] != operands[TCC_MATMUL_D] ? TCC_MATMUL_C : TCC_MATMUL_D;
    float alpha = 1, beta = g->shape.has_addend ? 1 : 0;
    TRY(set_pointers(g, operands[TCC_MATMUL_BIAS], operands[TCC_MATMUL_SCALE_A], operands[TCC_MATMUL_SCALE_B]));
    TRY_CUBLAS(cublasLtMatmul(plan->gemms->handle, g->desc, &alpha, operands[TCC_MATMUL_B], g->layouts[TCC_MATMUL_B],
                              operands[TCC_MATMUL_A], g->layouts[TCC_MATMUL_A], &beta, operands[c], g->layouts[c],
                              operands[TCC_MATMUL_D], g->layouts[TCC_MATMUL_D], &g->algorithm, workspace,
                              (size_t)plan->cublas_bytes, stream));
    return TCC_OK;
}

void tcc_free_gemms(tcc_plan *plan) {
    struct tcc_gemms *gemms = plan->gemms;
    if (!gemms) return;
    for (int i = 0; i < gemms->all.count; i++) {
        const gemm *g = &gemms->all.items[i];
        if (g->desc) cublasLtMatmulDescDestroy(g->desc);
        for (int operand = 0; operand <= TCC_MATMUL_C; operand++)
            if (g->layouts[operand]) cublasLtMatrixLayoutDestroy(g->layouts[operand]);
    }
    if (gemms->preference) cublasLtMatmulPreferenceDestroy(gemms->preference);
    if (gemms->handle) cublasLtDestroy(gemms->handle);
    free(gemms->all.items);
    free(gemms);
}
