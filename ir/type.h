/* Dtypes and shapes. */
#ifndef TCC_IR_TYPE_H
#define TCC_IR_TYPE_H

#include "lib/arena.h"

/* In the order of the runtime's tcc_dtype. */
typedef enum { DT_F32, DT_BF16, DT_F16, DT_F8E4M3, DT_F8E5M2, DT_I32, DT_I64, DT_BOOL, DT_I8, DT_U8, DT_COUNT } Dtype;

enum { MAX_FILE_DIMS = 8, MAX_DIMS = 16 };    /* passes split dims, so the IR allows more than a file does */
#define MAX_ELEMENTS ((int64_t)1 << 40)       /* of a tensor that a rank holds, and of one dim */
#define MAX_WHOLE_ELEMENTS ((int64_t)1 << 52) /* of one that ranks and microbatches share out */

typedef struct {
    int rank;
    int64_t dims[MAX_DIMS];
} Shape;

typedef union {
    double f;  /* float dtypes. A 16-bit literal holds an f32 value; any other constant is rounded to its dtype */
    int64_t i; /* integers and bool */
} Scalar;

const char *dtype_name(Dtype dtype); /* as the format spells it: "bf16" */
int dtype_bytes(Dtype dtype);
static inline bool dtype_is_float(Dtype dtype) { return dtype <= DT_F8E5M2; }
static inline bool dtype_is_fp8(Dtype dtype) { return dtype == DT_F8E4M3 || dtype == DT_F8E5M2; }
static inline bool dtype_is_half(Dtype dtype) { return dtype == DT_BF16 || dtype == DT_F16; }
static inline bool dtype_is_int8(Dtype dtype) { return dtype == DT_I8 || dtype == DT_U8; }
static inline bool dtype_is_integer(Dtype dtype) { return dtype == DT_I32 || dtype == DT_I64 || dtype_is_int8(dtype); }

/* For integers and bool. */
int64_t dtype_lowest(Dtype dtype);
int64_t dtype_highest(Dtype dtype);
int64_t dtype_wrap(Dtype dtype, int64_t value);

/* The nearest value of a float dtype, as a cast gives it. */
double dtype_round(Dtype dtype, double value);
/* One element in memory: dtype_bytes(dtype) bytes. Storing rounds a float and wraps an integer. */
void scalar_store(Dtype dtype, Scalar value, void *element);
Scalar scalar_load(Dtype dtype, const void *element);

int64_t shape_elements(const Shape *shape);
int64_t shape_elements_in(const Shape *shape, int first, int end); /* of the dims in [first, end) */
bool shape_equal(const Shape *a, const Shape *b);
const char *shape_text(Arena *arena, const Shape *shape); /* "[2, 64]" */

#endif
