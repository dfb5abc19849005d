/* What a compiled graph takes and returns. Needs no CUDA header. */
#ifndef TCC_SIGNATURE_H
#define TCC_SIGNATURE_H

#include <stddef.h>
#include <stdint.h>

#define TCC_MAX_DIMS 8
#define TCC_MAX_AXES 8

typedef enum {
    TCC_F32,
    TCC_BF16,
    TCC_F16,
    TCC_F8E4M3,
    TCC_F8E5M2,
    TCC_I32,
    TCC_I64,
    TCC_BOOL,
    TCC_I8,
    TCC_U8
} tcc_dtype;
typedef enum { TCC_BALANCE_NONE, TCC_BALANCE_HEAD_TAIL, TCC_BALANCE_INPUT } tcc_balance;

typedef struct {
    const char *name;
    int size;
    tcc_balance balance;
    int balance_input; /* the tensor that holds the permutation */
} tcc_axis;

/* Mesh axes by index, major first. */
typedef struct {
    int8_t count, axes[TCC_MAX_AXES];
} tcc_axes;

#define TCC_MAX_SIZES 4

/* A dim of the graph that each run gives a size. */
typedef struct {
    const char *name;
    int64_t least, most;
} tcc_size;

/* The sum of the terms, each times the sizes whose bits its place has. A tensor that shards it has so many `parts`. */
typedef struct {
    int parts;
    int64_t terms[1 << TCC_MAX_SIZES];
} tcc_length;

typedef struct {
    const char *name;
    tcc_dtype dtype;
    int dims;
    int64_t shape[TCC_MAX_DIMS];       /* of the whole tensor */
    int64_t local_shape[TCC_MAX_DIMS]; /* of a rank's block, padding included */
    int64_t strides[TCC_MAX_DIMS];     /* of a rank's block, in elements */
    int64_t bytes;                     /* that a rank's buffer must have */
    tcc_axes sharding[TCC_MAX_DIMS];
    tcc_axes partial;
    int alias;          /* an output's input, or -1 */
    const char *stages; /* NULL without a pipeline; else '1' for each stage that uses it, '0' where it may be NULL */
    int8_t lengths[TCC_MAX_DIMS]; /* for a dim that depends on the sizes, its place among the signature's; else 0 */
} tcc_tensor;

typedef struct {
    /* All the device memory that a rank's plan holds, at most, besides NCCL's own. The caller may supply the first two.
     */
    int64_t workspace_bytes; /* holds nothing between runs */
    int64_t state_bytes;     /* counters and constants */
    int64_t mapped_bytes;    /* which other ranks map */
    int64_t warm_up_bytes;   /* which create frees before it returns */
    const char *name;
    uint64_t fingerprint; /* of this interface */
    int ranks, axis_count;
    const tcc_axis *axes;
    int pipeline_axis; /* or -1 */
    int input_count, output_count;
    const tcc_tensor *tensors; /* inputs, then outputs */
    int check_count;
    int size_count; /* so many int64_t follow a run's pointers. The tensors here are at the largest */
    const tcc_size *sizes;
    const tcc_length *lengths;
} tcc_signature;

#endif
