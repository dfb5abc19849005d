/* Fits a contraction of any dims and strides to cuBLASLt calls. */
#ifndef TCC_CODEGEN_MATMUL_H
#define TCC_CODEGEN_MATMUL_H

#include "codegen/plan.h"

typedef struct {
    const Graph *graph;
    const Target *target;
    int node;
    uint32_t present; /* a bit for each MatmulOperand */
    uint32_t free;    /* those whose layout is only a hint, and is replaced by the one chosen */
    /* a and b in their own shapes, the scales broadcast to the result's, like c and the bias. */
    Layout layouts[MM_OPERANDS];
    bool gelu, dense_result;
    /* In a collective matmul: the members, and the size of a slot in each operand that travels. */
    int slots;
    int64_t slot_elements[MM_OPERANDS];
} MatmulProblem;

/* Fills in all of `matmul` but its holders, and returns the estimated time, or -1 if the library cannot do it. */
int64_t fit_matmul(MatmulProblem *problem, Matmul *matmul);

int64_t matmul_calls(const Matmul *matmul);

#endif
