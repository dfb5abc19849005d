/* A kernel of the user's, as a `call` node declares it. */
#ifndef TCC_IR_CALLEE_H
#define TCC_IR_CALLEE_H

#include "ir/graph.h"

enum { MAX_CALL_FACTORS = 16, MAX_CALL_TENSORS = 24, MAX_CALL_NUMBERS = 16, FIXED_SIZE = -1 };

typedef struct {
    Dtype dtype;
    Shape shape;                   /* only its fixed sizes */
    int8_t factors[MAX_FILE_DIMS]; /* or FIXED_SIZE */
} CallTensor;

typedef struct Callee {
    const char *symbol;
    const char *text; /* the whole declaration, as YAML that is the same for equal ones */
    int factor_count, operand_count, result_count, number_count;
    const char *factors[MAX_CALL_FACTORS];
    uint32_t sharded; /* a bit for each factor that ranks may share out */
    bool has_workspace;
    CallTensor tensors[MAX_CALL_TENSORS]; /* operands, results, workspace */
    double numbers[MAX_CALL_NUMBERS];
} Callee;

/* Passes treat the workspace as one more result, which nothing reads. */
static inline const CallTensor *callee_result(const Callee *callee, int index) {
    return &callee->tensors[callee->operand_count + index];
}
static inline int callee_writes(const Callee *callee) { return callee->result_count + callee->has_workspace; }
uint32_t factors_in(const CallTensor *tensor);

/* Each factor's size, from the operands. Returns NULL, or how they fail the declaration. */
const char *size_factors(const Graph *graph, const Node *call, int64_t sizes[MAX_CALL_FACTORS]);
/* Gives `result` the type of that one of the call's. */
const char *type_of_call(const Graph *graph, const Node *call, int index, Node *result);
const Node *first_call(const Graph *graph); /* or NULL */

#endif
