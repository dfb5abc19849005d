#include "ir/type.h"

#include "lib/text.h"
#include "runtime/include/tcc_small_float.h"

_Static_assert((int)DT_F8E5M2 == (int)TCC_F8E5M2 && (int)DT_U8 == (int)TCC_U8, "the two lists of dtypes agree");

static const struct {
    const char *name;
    int bytes;
    int64_t lowest, highest;
} dtypes[DT_COUNT] = {
    {"f32", 4, 0, 0},
    {"bf16", 2, 0, 0},
    {"f16", 2, 0, 0},
    {"f8e4m3", 1, 0, 0},
    {"f8e5m2", 1, 0, 0},
    {"i32", 4, INT32_MIN, INT32_MAX},
    {"i64", 8, INT64_MIN, INT64_MAX},
    {"bool", 1, 0, 1},
    {"i8", 1, INT8_MIN, INT8_MAX},
    {"u8", 1, 0, UINT8_MAX},
};

const char *dtype_name(Dtype dtype) { return dtypes[dtype].name; }
int dtype_bytes(Dtype dtype) { return dtypes[dtype].bytes; }

int64_t dtype_lowest(Dtype dtype) { return dtypes[dtype].lowest; }
int64_t dtype_highest(Dtype dtype) { return dtypes[dtype].highest; }

int64_t dtype_wrap(Dtype dtype, int64_t value) {
    return dtype == DT_I32 ? (int32_t)value : dtype == DT_I8 ? (int8_t)value : dtype == DT_U8 ? (uint8_t)value : value;
}

double dtype_round(Dtype dtype, double value) {
    return tcc_decode_float((tcc_dtype)dtype, tcc_encode_float((tcc_dtype)dtype, value));
}

/* Elements are little-endian, as on every machine that CUDA runs on. */
void scalar_store(Dtype dtype, Scalar value, void *element) {
    uint64_t bits = dtype_is_float(dtype) ? tcc_encode_float((tcc_dtype)dtype, value.f) : (uint64_t)value.i;
    memcpy(element, &bits, (size_t)dtype_bytes(dtype));
}

Scalar scalar_load(Dtype dtype, const void *element) {
    uint64_t bits = 0;
    memcpy(&bits, element, (size_t)dtype_bytes(dtype));
    if (dtype_is_float(dtype)) return (Scalar){.f = tcc_decode_float((tcc_dtype)dtype, (uint32_t)bits)};
    return (Scalar){.i = dtype_wrap(dtype, (int64_t)bits)};
}

int64_t shape_elements_in(const Shape *shape, int first, int end) {
    int64_t elements = 1;
    for (int d = first; d < end; d++) elements *= shape->dims[d];
    return elements;
}

int64_t shape_elements(const Shape *shape) { return shape_elements_in(shape, 0, shape->rank); }

bool shape_equal(const Shape *a, const Shape *b) {
    return a->rank == b->rank && !memcmp(a->dims, b->dims, (size_t)a->rank * sizeof a->dims[0]);
}

const char *shape_text(Arena *arena, const Shape *shape) {
    Text text = {.arena = arena};
    text_add(&text, "[");
    for (int d = 0; d < shape->rank; d++) text_printf(&text, "%s%lld", d ? ", " : "", (long long)shape->dims[d]);
    text_add(&text, "]");
    return text.data;
}
