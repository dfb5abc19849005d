/* Matmuls in f32: on a BLAS if the machine has one and the product is large, else by blocked dot products. */
#include "runtime/host/cublas/gemm.h"

#include "runtime/host/twin.h"

#include <dlfcn.h>
#include <math.h>

enum { BLAS_FROM_PRODUCTS = 1 << 18, LANES = 4, TILE = 4, PANEL_FLOATS = 1 << 16 };
enum { COLUMN_MAJOR = 102, NO_TRANSPOSE = 111 };

typedef void sgemm_function(int, int, int, int, int, int, float, const float *, int, const float *, int, float, float *,
                            int);
typedef void sgemv_function(int, int, int, int, float, const float *, int, const float *, int, float, float *, int);

static sgemm_function *sgemm;
static sgemv_function *sgemv;

/* TCC_TWIN_BLAS names another library with CBLAS's 32-bit interface, or none if it is empty. */
static bool has_blas(void) {
    static const char *const usual[] = {"libopenblas.so.0", "libblis.so.4", "libmkl_rt.so"};
    static bool tried;
    const char *chosen = tried ? NULL : getenv("TCC_TWIN_BLAS");
    for (size_t i = 0; !tried && !sgemv && i < sizeof usual / sizeof *usual && (!chosen || *chosen); i++) {
        void *library = dlopen(chosen ? chosen : usual[i], RTLD_NOW | RTLD_LOCAL);
        sgemm = library ? (sgemm_function *)dlsym(library, "cblas_sgemm") : NULL;
        sgemv = sgemm ? (sgemv_function *)dlsym(library, "cblas_sgemv") : NULL;
    }
    tried = true;
    return sgemv;
}

/* An operand in f32, as it is stored. */
typedef struct {
    const float *data;
    int64_t leading;
    float *owned;
} operand;

static char *column_of(const twin_gemm *gemm, int which, int64_t batch, int64_t column) {
    const struct cublasLtMatrixLayoutOpaque *layout = &gemm->layouts[which];
    return gemm->data[which] +
           (batch * layout->batch_stride + column * layout->leading) * twin_float_bytes(layout->type);
}

static float *new_floats(int64_t count) { return twin_resize(NULL, sizeof(float) * (size_t)count); }

static operand widened(const twin_gemm *gemm, int which, int64_t batch) {
    const struct cublasLtMatrixLayoutOpaque *layout = &gemm->layouts[which];
    if (layout->type == CUDA_R_32F && layout->leading <= INT32_MAX)
        return (operand){(const void *)column_of(gemm, which, batch, 0), layout->leading, NULL};
    float *copy = new_floats(layout->rows * layout->columns);
    for (int64_t j = 0; j < layout->columns; j++)
        twin_widen(copy + j * layout->rows, column_of(gemm, which, batch, j), layout->rows, layout->type);
    return (operand){copy, layout->rows, copy};
}

static void transpose(operand *x, int64_t rows, int64_t columns) {
    float *copy = new_floats(rows * columns);
    for (int64_t first = 0; first < columns; first += 16)
        for (int64_t i = 0; i < rows; i++)
            for (int64_t j = first; j < twin_min(first + 16, columns); j++)
                copy[i * columns + j] = x->data[j * x->leading + i];
    free(x->owned);
    *x = (operand){copy, columns, copy};
}

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

static void dot_products(float out[TILE], const float *const a[TILE], const float *b, int64_t k) {
    lanes sums[TILE] = {{0}};
    int64_t at = 0;
    for (; at + LANES <= k; at += LANES) {
        lanes right = *(const lanes *)(b + at);
        sums[0] += *(const lanes *)(a[0] + at) * right, sums[1] += *(const lanes *)(a[1] + at) * right;
        sums[2] += *(const lanes *)(a[2] + at) * right, sums[3] += *(const lanes *)(a[3] + at) * right;
    }
    for (int i = 0; i < TILE; i++) {
        out[i] = sums[i][0] + sums[i][1] + sums[i][2] + sums[i][3];
        for (int64_t rest = at; rest < k; rest++) out[i] += a[i][rest] * b[rest];
    }
}

/* Both operands have k contiguous. A panel of b stays in the cache while a goes by. */
static void multiply_plainly(float *product, operand a, operand b, int64_t m, int64_t n, int64_t k) {
    for (int64_t first = 0, panel = twin_max(1, PANEL_FLOATS / k); first < n; first += panel)
        for (int64_t i = 0; i < m; i += TILE) {
            const float *rows[TILE];
            for (int r = 0; r < TILE; r++) rows[r] = a.data + twin_min(i + r, m - 1) * a.leading;
            for (int64_t j = first; j < twin_min(first + panel, n); j++) {
                float out[TILE];
                dot_products(out, rows, b.data + j * b.leading, k);
                for (int r = 0; r < TILE && i + r < m; r++) product[j * m + i + r] = out[r];
            }
        }
}

static void multiply(float *product, const twin_gemm *gemm, int64_t batch) {
    int m = (int)gemm->m, n = (int)gemm->n, k = (int)gemm->k;
    int turn_a = gemm->desc.transposed[GEMM_A], turn_b = gemm->desc.transposed[GEMM_B];
    operand a = widened(gemm, GEMM_A, batch), b = widened(gemm, GEMM_B, batch);
    if ((double)m * n * k < BLAS_FROM_PRODUCTS || !has_blas()) {
        if (!turn_a) transpose(&a, m, k);
        if (turn_b) transpose(&b, n, k);
        multiply_plainly(product, a, b, m, n, k);
    } else if (n == 1) {
        memset(product, 0, sizeof(float) * (size_t)m);
        sgemv(COLUMN_MAJOR, NO_TRANSPOSE + turn_a, turn_a ? k : m, turn_a ? m : k, 1, a.data, (int)a.leading, b.data,
              turn_b ? (int)b.leading : 1, 1, product, 1);
    } else {
        sgemm(COLUMN_MAJOR, NO_TRANSPOSE + turn_a, NO_TRANSPOSE + turn_b, m, n, k, 1, a.data, (int)a.leading, b.data,
              (int)b.leading, 0, product, m);
    }
    free(a.owned);
    free(b.owned);
}

static float scale(const twin_gemm *gemm, int which, int64_t index) {
    return gemm->desc.scales[which] ? gemm->desc.scales[which][gemm->desc.scale_mode[which] ? index : 0] : 1;
}

static void add_scaled(float *sum, float factor, const void *addend, cudaDataType_t type, int64_t count,
                       float *scratch) {
    twin_widen(scratch, addend, count, type);
    for (int64_t i = 0; i < count; i++) sum[i] += factor * scratch[i];
}

static void finish_column(const twin_gemm *gemm, int64_t batch, int64_t j, float *column, float *scratch) {
    int64_t m = gemm->m;
    if (gemm->alpha != 1 || gemm->desc.scales[GEMM_A] || gemm->desc.scales[GEMM_B])
        for (int64_t i = 0; i < m; i++)
            column[i] = column[i] * gemm->alpha * scale(gemm, GEMM_A, i) * scale(gemm, GEMM_B, j);
    if (gemm->beta != 0)
        add_scaled(column, gemm->beta, column_of(gemm, GEMM_C, batch, j), gemm->layouts[GEMM_C].type, m, scratch);
    if (gemm->desc.epilogue & CUBLASLT_EPILOGUE_BIAS)
        add_scaled(column, 1, gemm->desc.bias, gemm->bias_type, m, scratch);
    for (int64_t i = 0; gemm->desc.epilogue & CUBLASLT_EPILOGUE_GELU && i < m; i++) {
        float x = column[i];
        column[i] = 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
    }
    twin_narrow(column_of(gemm, GEMM_D, batch, j), column, m, gemm->layouts[GEMM_D].type);
}

void twin_compute_gemm(const twin_gemm *gemm) {
    float *product = new_floats(gemm->m * gemm->n), *scratch = new_floats(gemm->m);
    for (int64_t batch = 0; batch < gemm->layouts[GEMM_D].batches; batch++) {
        multiply(product, gemm, batch);
        for (int64_t j = 0; j < gemm->n; j++) finish_column(gemm, batch, j, product + j * gemm->m, scratch);
    }
    free(product);
    free(scratch);
}
