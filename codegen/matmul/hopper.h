/* Matmuls as launches of tcc_hopper_matmul.cuh, with the elementwise work that follows them. */
#ifndef TCC_CODEGEN_HOPPER_MATMUL_H
#define TCC_CODEGEN_HOPPER_MATMUL_H

#include "codegen/fuse/body.h"
#include "codegen/kinds.h"
#include "codegen/matmul/cost.h"

enum { MAX_PRODUCTS = 2, MAX_RESULTS = 4, HOPPER_MATMUL_SHARED_BYTES = 1024 + 28 * 8192 + 128 };

/* The kernel's loops over its results, innermost first. They are the dims of a result's tensor map. */
typedef enum { BY_COLUMN, BY_ROW, BY_BATCH, BY_SLOT, KERNEL_LOOPS } KernelLoop;

/* How those loops move through a tensor, in elements. */
typedef struct {
    int node; /* or NO_NODE */
    int64_t offset, strides[KERNEL_LOOPS];
} Access;

/* A matmul, or a range of its columns. */
typedef struct {
    const Matmul *matmul;
    Access operands[MM_OPERANDS];
    bool is_stored;
    int64_t first_column;
} Product;

struct HopperMatmul {
    int64_t sizes[KERNEL_LOOPS];
    int product_count; /* two have one a, and the same sizes */
    Product products[MAX_PRODUCTS];
    /* The kernel step whose work it does, which still runs on other GPUs; or NULL. The body's rows count the three
     * outer loops together. */
    Step *epilogue;
    Tiling tiling;
    Body *body;
    int result_count;
    Access results[MAX_RESULTS]; /* the products that are stored, then the epilogue's stores of every element */
    int held_words;              /* that the epilogue loads and makes for a thread's two rows of two columns */
    bool fits_narrow, fits_wide; /* tiles of 128 and of 256 columns */
    HopperWork work;
};

/* Why tcc's own matmul, in the form that the plan uses, cannot take such slots, or such a matmul. NULL if it can. */
const char *obstacle_in_types(const Plan *plan, const Gemm *slot, const Gemm *whole);
const char *obstacle_in_layouts(const Plan *plan, const Matmul *matmul);
bool can_store_by_map(const Plan *plan, const Access *access, int64_t columns);

/* The kernel's loops are those of the matmul, but that its rows may be `batch` runs of fewer. */
Product product_of(const Matmul *matmul, int64_t first_column, int64_t rows);
/* A launch that only stores the product. */
HopperMatmul *plain_hopper_matmul(Plan *plan, const Matmul *matmul);
/* Adds a load of the epilogue's, which differs from column to column, to `work`. */
void count_load(HopperMatmul *hopper, Dtype dtype, bool by_row);
/* The rest of `work`. False if no tile leaves the epilogue enough registers. */
bool finish_work(const Plan *plan, HopperMatmul *hopper);

/* Does a kernel step's work on the products that it reads. `readers` counts the steps that read each
 * node. NULL if it cannot. */
HopperMatmul *fit_epilogue(Plan *plan, Step *kernel, const Matmul *const *matmuls, int count, const int *readers);

/* Of block scales: one of b's holds for each box of 64 columns. */
bool scales_by_box(const HopperMatmul *hopper);

void describe_hopper(const Plan *plan, const HopperMatmul *hopper, struct StepFacts *facts);
void emit_matmul_step(struct Emitter *emitter, Step *step);

#endif
