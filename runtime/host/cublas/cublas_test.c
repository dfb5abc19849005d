/* What the twin's cuBLASLt refuses and computes. */
#include "lib/test.h"
#include "runtime/platform.h"

#include <cublasLt.h>
#include <tcc_twin.h>

enum { A, B, C, D, BYTES = 1 << 16 };

/* Zeros mean a plain f32 problem of 16 x 16 x 16. */
typedef struct {
    int arch;
    cudaDataType_t types[D + 1];
    int32_t turned[2], row_scales[2];
    int64_t m, n, k, short_leading, offset, batch_stride;
    bool scaled, into_a;
    size_t short_workspace;
} problem;

static float *memory[D + 1];

static cublasStatus_t multiply(const problem *p, cublasLtHandle_t handle, cublasLtMatmulDesc_t desc,
                               cublasLtMatrixLayout_t *layouts) {
    cublasLtMatmulPreference_t preference = NULL;
    cublasLtMatmulHeuristicResult_t result;
    uint64_t workspace_bytes = BYTES / 2;
    int count = 0;
    float one = 1, zero = 0;
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes, 8);
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle, desc, layouts[A], layouts[B], layouts[C], layouts[D],
                                                           preference, 1, &result, &count);
    cublasLtMatmulPreferenceDestroy(preference);
    if (status) return status;
    return cublasLtMatmul(handle, desc, &one, memory[A] + p->offset, layouts[A], memory[B], layouts[B], &zero,
                          memory[C], layouts[C], memory[p->into_a ? A : D], layouts[D], &result.algo, memory[C],
                          result.workspaceSize - p->short_workspace, NULL);
}

static void describe(const problem *p, cublasLtMatmulDesc_t *desc, cublasLtMatrixLayout_t *layouts) {
    const int64_t shapes[][2] = {{p->m, p->k}, {p->k, p->n}, {p->m, p->n}, {p->m, p->n}};
    int32_t batches = p->batch_stride ? 2 : 1;
    cublasLtMatmulDescCreate(desc, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    for (int i = A; i <= D; i++) {
        int turned = i <= B && p->turned[i];
        cublasLtMatrixLayoutCreate(&layouts[i], p->types[i], (uint64_t)shapes[i][turned], (uint64_t)shapes[i][!turned],
                                   shapes[i][turned] - p->short_leading);
        cublasLtMatrixLayoutSetAttribute(layouts[i], CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batches, 4);
        cublasLtMatrixLayoutSetAttribute(layouts[i], CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &p->batch_stride, 8);
    }
    for (int i = A; i <= B; i++) {
        int32_t mode = p->row_scales[i] ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F : 0;
        cublasLtMatmulDescSetAttribute(*desc, CUBLASLT_MATMUL_DESC_TRANSA + i, &p->turned[i], 4);
        cublasLtMatmulDescSetAttribute(*desc, CUBLASLT_MATMUL_DESC_A_SCALE_MODE + i, &mode, 4);
        if (p->scaled)
            cublasLtMatmulDescSetAttribute(*desc, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER + i, (void *)&memory[B], 8);
    }
}

static int count_wrong(const problem *p) {
    int wrong = 0;
    for (int64_t i = 0; i < p->m * p->n; i++) {
        int64_t m = i % p->m, n = i / p->m;
        float sum = 0;
        for (int64_t k = 0; k < p->k; k++)
            sum += memory[A][p->turned[A] ? m * p->k + k : k * p->m + m] *
                   memory[B][p->turned[B] ? k * p->n + n : n * p->k + k];
        wrong += memory[D][i] != sum;
    }
    return wrong;
}

/* The reason for a refusal or a fault, or "". */
static const char *attempt(problem p) {
    static char reason[1024];
    p.m += p.m ? 0 : 16, p.n += p.n ? 0 : 16, p.k += p.k ? 0 : 16;
    tcc_twin_configure(&(tcc_twin_config){.arch = p.arch});
    size_t bytes = p.k > BYTES ? BYTES : 64 * BYTES;
    for (int i = A; i <= D; i++) cudaMalloc((void **)&memory[i], bytes);
    for (int64_t i = 0; i < (p.m + p.n) * p.k && p.k <= BYTES; i++)
        memory[A][i] = (float)(i % 7), memory[B][i] = (float)(i % 5 - 2);
    cublasLtHandle_t handle = NULL;
    cublasLtMatmulDesc_t desc = NULL;
    cublasLtMatrixLayout_t layouts[D + 1];
    cublasLtCreate(&handle);
    describe(&p, &desc, layouts);
    if (!multiply(&p, handle, desc, layouts) && !cudaDeviceSynchronize() && !p.types[A]) CHECK_EQ(count_wrong(&p), 0);
    snprintf(reason, sizeof reason, "%s", tcc_platform_detail());
    CHECK_EQ(cublasLtMatmulDescSetAttribute(desc, CUBLASLT_MATMUL_DESC_TRANSA, &p.m, 8) != CUBLAS_STATUS_SUCCESS, 1);
    for (int i = A; i <= D; i++) cublasLtMatrixLayoutDestroy(layouts[i]), cudaFree(memory[i]);
    cublasLtMatmulDescDestroy(desc);
    cublasLtDestroy(handle);
    CHECK_EQ(tcc_twin_live_objects(), 0);
    return reason;
}

#define ATTEMPT(...) attempt((problem){__VA_ARGS__})
#define FP8 .types = {CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_16BF, CUDA_R_16BF}
#define TN .turned = {CUBLAS_OP_T, CUBLAS_OP_N}

/* The larger ones go to a BLAS, if there is one. */
static void products_in_every_order(void) {
    for (int32_t turns = 0; turns < 4; turns++) {
        CHECK(!*ATTEMPT(.turned = {turns % 2, turns / 2}, .m = 7, .n = 5, .k = 11));
        CHECK(!*ATTEMPT(.turned = {turns % 2, turns / 2}, .m = 70, .n = 50, .k = 110));
        CHECK(!*ATTEMPT(.turned = {turns % 2, turns / 2}, .m = 700, .n = 1, .k = 500));
    }
}

static void types_and_shapes_are_refused(void) {
    CHECK(!*ATTEMPT(.types = {CUDA_R_16BF, CUDA_R_16BF}));
    CHECK_CONTAINS(ATTEMPT(.types = {CUDA_R_16BF, CUDA_R_16F}), "different types");
    CHECK_CONTAINS(ATTEMPT(.types = {CUDA_R_32F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16F}), "neither f32 nor");
    CHECK_CONTAINS(ATTEMPT(.types = {CUDA_R_16F, CUDA_R_16F, CUDA_R_16F, CUDA_R_32F}), "C and D");
    CHECK_CONTAINS(ATTEMPT(.types = {CUDA_R_32I, CUDA_R_32I}), "integers");
    CHECK_CONTAINS(ATTEMPT(.scaled = true), "scales without fp8");
    CHECK_CONTAINS(ATTEMPT(.short_leading = 1), "leading dim");
    CHECK_CONTAINS(ATTEMPT(.batch_stride = 255), "batches of D that overlap");
    CHECK_CONTAINS(ATTEMPT(.k = INT64_C(1) << 31), "beyond 32 bits");
}

static void fp8_has_its_own_rules(void) {
    CHECK(!*ATTEMPT(FP8, TN, .n = 3, .scaled = true, .row_scales = {1, 1}));
    CHECK(!*ATTEMPT(FP8, .arch = 100));
    CHECK_CONTAINS(ATTEMPT(FP8), "other than TN");
    CHECK_CONTAINS(ATTEMPT(FP8, TN, .arch = 80), "before sm_89");
    CHECK_CONTAINS(ATTEMPT(FP8, TN, .k = 24), "multiple of 16 bytes");
    CHECK_CONTAINS(ATTEMPT(FP8, TN, .m = 8), "m not a multiple of 16");
    CHECK_CONTAINS(ATTEMPT(.types = {CUDA_R_8F_E5M2, CUDA_R_8F_E5M2}, TN), "two e5m2");
    CHECK_CONTAINS(ATTEMPT(FP8, TN, .scaled = true, .row_scales = {1, 0}), "one operand only");
    CHECK_CONTAINS(ATTEMPT(FP8, TN, .scaled = true, .row_scales = {1, 1}, .arch = 100), "other than on sm_90");
    CHECK_CONTAINS(ATTEMPT(FP8, TN, .row_scales = {1, 1}), "without their pointers");
}

static void pointers_are_held_to_the_algorithm(void) {
    CHECK_CONTAINS(ATTEMPT(.offset = 4), "less aligned than the heuristic assumed");
    CHECK_CONTAINS(ATTEMPT(.short_workspace = 1), "workspace");
    CHECK_CONTAINS(ATTEMPT(.into_a = true), "overlaps D");
    CHECK_CONTAINS(ATTEMPT(.offset = 16 * BYTES - 64), "out of bounds");
}

int main(void) {
    RUN(products_in_every_order);
    RUN(types_and_shapes_are_refused);
    RUN(fp8_has_its_own_rules);
    RUN(pointers_are_held_to_the_algorithm);
    return test_summary();
}
