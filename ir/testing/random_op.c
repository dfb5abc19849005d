/* One random node. Every draw is a statement of its own, so that gcc and clang draw in the same order. */
#include "ir/build.h"
#include "ir/testing/random_graph.h"

#include <stdlib.h>
#include <string.h>

#define FORMAT(...) arena_printf(sketch->arena, __VA_ARGS__)
#define BELOW(limit) sketch_below(sketch, (int)(limit))
#define PICK(...) ((const char *[]){__VA_ARGS__})[BELOW(COUNT(((const char *[]){__VA_ARGS__})))]
#define SHOWN(shape) shape_text(sketch->arena, &(shape))

/* The operand that a node is drawn for, and one of its dims. */
typedef struct {
    int x, dim;
    Dtype dtype;
    Shape shape;
    long long size;
} Subject;

static int value_like(Sketch *sketch, Dtype dtype, Shape shape) {
    for (int tries = 0; tries < 4; tries++) {
        int i = BELOW(sketch->count);
        if (sketch->values[i].dtype == dtype && shape_equal(&sketch->values[i].shape, &shape)) return i;
    }
    return sketch_input(sketch, dtype, shape, NULL);
}

static Shape narrower(Sketch *sketch, Shape shape) {
    while (shape.rank && !BELOW(4)) shape = shape_remove(shape, 0);
    for (int d = 0; d < shape.rank; d++) shape.dims[d] = BELOW(5) ? shape.dims[d] : 1;
    return shape;
}

static int indices(Sketch *sketch, Shape shape, long long size) {
    Dtype dtype = BELOW(2) ? DT_I32 : DT_I64;
    return sketch_input(sketch, dtype, shape, FORMAT(", x-range: [-1, %lld]", size + 1));
}

static const char *unary(Sketch *sketch, const Subject *s) {
    if (s->dtype == DT_BOOL) return FORMAT("op: not, args: [v%d]", s->x);
    if (dtype_is_integer(s->dtype) && !BELOW(4)) return FORMAT("op: bitwise_not, args: [v%d]", s->x);
    const char *op = sketch->exact || !BELOW(3) ? PICK("neg", "abs", "sign", "relu", "floor", "ceil", "round",
                                                       "stop_gradient", "clamp, min: -1, max: 2")
                     : !BELOW(3)                ? PICK("expm1", "log1p", "erfc", "asin", "acos", "asinh", "acosh")
                                 : PICK("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "silu",
                                        "gelu", "gelu, approximate: tanh");
    return FORMAT("op: %s, args: [v%d]", op, s->x);
}

static const char *binary(Sketch *sketch, const Subject *s) {
    const char *op =
        s->dtype == DT_BOOL ? PICK("and", "or") : PICK("add", "add", "sub", "mul", "mul", "maximum", "minimum");
    if (!BELOW(4) && (!sketch->exact || dtype_is_integer(s->dtype))) op = PICK("div", "div", "mod", "pow", "atan2");
    if (dtype_is_integer(s->dtype) && !BELOW(3))
        op = PICK("bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right");
    if (!BELOW(8)) op = PICK("eq", "ne", "lt", "le", "gt", "ge");
    const char *other =
        BELOW(5) ? FORMAT("v%d", value_like(sketch, s->dtype, narrower(sketch, s->shape))) : PICK("1", "2", "-3");
    return BELOW(2) ? FORMAT("op: %s, args: [v%d, %s]", op, s->x, other)
                    : FORMAT("op: %s, args: [%s, v%d]", op, other, s->x);
}

/* With any earlier value, which is how a total comes back to the rows that it was taken over. */
static const char *rejoin(Sketch *sketch, const Subject *s) {
    int other = BELOW(sketch->count);
    for (int tries = 0; tries < 4 && shape_elements(&sketch->values[other].shape) <= shape_elements(&s->shape); tries++)
        other = BELOW(sketch->count);
    return FORMAT("op: %s, args: [v%d, v%d]", PICK("add", "sub", "mul", "maximum"), other, s->x);
}

static const char *where(Sketch *sketch, const Subject *s) {
    if (s->dtype == DT_BOOL)
        return FORMAT("op: where, args: [v%d, v%d, 0]", s->x, value_like(sketch, DT_F32, s->shape));
    int condition = value_like(sketch, DT_BOOL, narrower(sketch, s->shape));
    return FORMAT("op: where, args: [v%d, v%d, v%d]", condition, s->x, value_like(sketch, s->dtype, s->shape));
}

static const char *cast(Sketch *sketch, const Subject *s) {
    const char *dtype = sketch->exact ? PICK("f32", "i32", "i64", "i8", "u8", "bool")
                                      : PICK("f32", "f32", "bf16", "f16", "f8e4m3", "f8e5m2", "i32");
    return FORMAT("op: cast, args: [v%d], dtype: %s", s->x, dtype);
}

static const char *reduction(Sketch *sketch, const Subject *s) {
    const char *op = sketch->exact ? PICK("sum", "sum", "max", "min")
                                   : PICK("sum", "sum", "max", "min", "mean", "var, correction: 0", "var");
    const char *keepdim = PICK("true", "true", "false");
    if (!BELOW(6))
        return FORMAT("op: arg%s, args: [v%d], dim: %d, keepdim: %s", PICK("max", "min"), s->x, s->dim, keepdim);
    if (!BELOW(12) && (!sketch->exact || dtype_is_integer(s->dtype))) op = "prod";
    Shape dims = {0};
    for (int d = 0; d < s->shape.rank; d++)
        if (d == s->dim || !BELOW(4)) dims.dims[dims.rank++] = d;
    return FORMAT("op: %s, args: [v%d], dims: %s, keepdim: %s", op, s->x, SHOWN(dims), keepdim);
}

static const char *along_line(Sketch *sketch, const Subject *s) {
    if (BELOW(2)) {
        const char *op = PICK("sum", "sum", "max", "min", "prod");
        bool may_round = op[0] == 'p' && sketch->exact && dtype_is_float(s->dtype);
        return FORMAT("op: cum%s, args: [v%d], dim: %d", may_round ? "sum" : op, s->x, s->dim);
    }
    const char *op = PICK("sort", "argsort"), *descending = PICK("true", "false");
    long long size = BELOW(3) ? 1 + BELOW(BELOW(2) ? s->size : min64(s->size, 4)) : s->size;
    return FORMAT("op: %s, args: [v%d], dim: %d, descending: %s, size: %lld", op, s->x, s->dim, descending, size);
}

static const char *random_numbers(Sketch *sketch, const Subject *s) {
    int seed = indices(sketch, BELOW(2) ? (Shape){0} : narrower(sketch, s->shape), 1000), stream = BELOW(3);
    const char *distribution = sketch->exact ? "bits" : PICK("uniform", "uniform", "normal", "exponential", "bits");
    return FORMAT("op: random, args: [v%d, %d], shape: %s, distribution: %s", seed, stream, SHOWN(s->shape),
                  distribution);
}

static const char *source(Sketch *sketch, const Subject *s) {
    if (!BELOW(3)) return random_numbers(sketch, s);
    if (BELOW(3))
        return FORMAT("op: iota, shape: %s, dim: %d, dtype: %s", SHOWN(s->shape), s->dim, dtype_name(s->dtype));
    if (BELOW(2)) return FORMAT("op: constant, shape: %s, value: 2, dtype: %s", SHOWN(s->shape), dtype_name(s->dtype));
    return FORMAT("op: constant, value: [[1, -2, 3, 0], [2, 2, -1, 1], [0, 3, -3, 1]], dtype: %s",
                  dtype_name(s->dtype));
}

static const char *reshape(Sketch *sketch, const Subject *s) {
    Shape shape = s->shape;
    int dim = s->dim;
    if (dim + 1 < shape.rank && BELOW(3))
        shape = shape_remove(shape_with(shape, dim, s->size * shape.dims[dim + 1]), dim + 1);
    if (shape.rank == s->shape.rank || BELOW(2)) {
        int64_t outer = sketch_size(sketch);
        while (shape.dims[dim] % outer) outer--;
        shape = shape_insert(shape_with(shape, dim, shape.dims[dim] / outer), dim, outer);
    }
    return FORMAT("op: reshape, args: [v%d], shape: %s", s->x, SHOWN(shape));
}

static const char *transpose(Sketch *sketch, const Subject *s) {
    Shape perm = s->shape;
    for (int d = 0; d < perm.rank; d++) {
        int other = BELOW(d + 1);
        perm.dims[d] = perm.dims[other];
        perm.dims[other] = d;
    }
    return FORMAT("op: transpose, args: [v%d], perm: %s", s->x, SHOWN(perm));
}

static const char *expand(Sketch *sketch, const Subject *s) {
    int64_t size = sketch_size(sketch);
    Shape shape = s->size == 1 ? shape_with(s->shape, s->dim, size) : shape_insert(s->shape, 0, size);
    return FORMAT("op: expand, args: [v%d], shape: %s", s->x, SHOWN(shape));
}

static const char *along_dim(Sketch *sketch, const Subject *s) {
    int x = s->x, start = BELOW(s->size), length = 1 + BELOW(s->size - start), few = BELOW(3);
    Shape part = shape_with(s->shape, s->dim, length);
    const char *text;
    switch (BELOW(5)) {
    case 0:
        text = FORMAT("slice, args: [v%d], start: %d, stop: %d, step: %d", x, start, start + length, 1 + few);
        break;
    case 1: text = FORMAT("pad, args: [v%d], before: %d, after: %d, value: %d", x, start, few, BELOW(2)); break;
    case 2: text = FORMAT("concat, args: [v%d, v%d]", value_like(sketch, s->dtype, part), x); break;
    case 3:
        text = FORMAT("dynamic_slice, args: [v%d, v%d], size: %d", x, indices(sketch, (Shape){0}, s->size), length);
        break;
    default:
        start = indices(sketch, (Shape){0}, s->size);
        text = FORMAT("dynamic_update, args: [v%d, v%d, v%d]", x, value_like(sketch, s->dtype, part), start);
    }
    return FORMAT("op: %s, dim: %d", text, s->dim);
}

static const char *indexing(Sketch *sketch, const Subject *s) {
    bool by_element = BELOW(2), writes = BELOW(2);
    Shape taken = shape_with(s->shape, s->dim, sketch_size(sketch)),
          shape = by_element ? taken : SHAPE(taken.dims[s->dim]);
    if (!by_element && BELOW(2)) {
        shape = shape_insert(shape, 0, 1 + BELOW(4));
        taken = shape_insert(taken, s->dim, shape.dims[0]);
    }
    int at = indices(sketch, shape, s->size);
    if (!writes) return FORMAT("op: %s, args: [v%d, v%d], dim: %d", by_element ? "gather" : "take", s->x, at, s->dim);
    const char *op = by_element ? PICK("scatter", "scatter_add") : "index_add";
    return FORMAT("op: %s, args: [v%d, v%d, v%d], dim: %d", op, s->x, at, value_like(sketch, s->dtype, taken), s->dim);
}

static const char *einsum(Sketch *sketch, const Subject *s) {
    char left[MAX_DIMS] = {0}, right[MAX_DIMS] = "z", result[MAX_DIMS] = "z";
    Shape other = SHAPE(sketch_size(sketch));
    for (int d = 0, kept = 1; d < s->shape.rank; d++) {
        left[d] = (char)('a' + d);
        if (d == s->dim || !BELOW(3)) {
            right[other.rank] = left[d];
            other.dims[other.rank++] = s->shape.dims[d];
        }
        if (d != s->dim && BELOW(5)) result[kept++] = left[d];
    }
    return FORMAT("op: einsum, args: [v%d, v%d], spec: '%s,%s->%s'", s->x, value_like(sketch, s->dtype, other), left,
                  right, result);
}

/* Of a dim, or 1. */
static int64_t some_blocks(Sketch *sketch, int64_t size) {
    int64_t blocks = 1 + BELOW(4);
    while (size % blocks) blocks--;
    return blocks;
}

static const char *scales_by_blocks(Sketch *sketch, const Subject *s, Shape w) {
    int last = s->shape.rank - 1;
    int of_x = value_like(sketch, DT_F32, shape_with(s->shape, last, some_blocks(sketch, s->shape.dims[last])));
    for (int d = w.rank - 2; d < w.rank; d++) w.dims[d] = some_blocks(sketch, w.dims[d]);
    return FORMAT(", v%d, v%d", of_x, value_like(sketch, DT_F32, w));
}

/* Alone, or as a layer of experts. */
static const char *grouped(Sketch *sketch, const Subject *s, int64_t depth, int64_t width) {
    Shape rows = shape_remove(s->shape, s->shape.rank - 1), matrices = SHAPE(1 + BELOW(5), depth, width);
    if (rows.rank && rows.dims[rows.rank - 1] == 1) rows.dims[rows.rank - 1] = 1 + BELOW(3);
    int groups = indices(sketch, narrower(sketch, rows), matrices.dims[0] - 1),
        w = sketch_input(sketch, s->dtype, matrices, NULL);
    const char *first = FORMAT("op: grouped_matmul, args: [v%d, v%d, v%d%s]", s->x, w, groups,
                               dtype_is_fp8(s->dtype) ? scales_by_blocks(sketch, s, matrices) : "");
    if (dtype_is_fp8(s->dtype) || BELOW(2)) return first;
    int second = sketch_input(sketch, s->dtype, SHAPE(matrices.dims[0], width, depth), NULL);
    return FORMAT("op: grouped_matmul, args: [{op: abs, args: [{%s}]}, v%d, v%d]", first, second, groups);
}

static const char *product(Sketch *sketch, const Subject *s) {
    int64_t depth = s->shape.dims[s->shape.rank - 1], width = sketch_size(sketch);
    if (!BELOW(7)) return grouped(sketch, s, depth, width);
    if (dtype_is_fp8(s->dtype)) {
        int w = sketch_input(sketch, DT_F8E4M3, SHAPE(depth, width), NULL);
        if (!BELOW(3))
            return FORMAT("op: scaled_matmul, args: [v%d, v%d%s]", s->x, w,
                          scales_by_blocks(sketch, s, SHAPE(depth, width)));
        int rows = value_like(sketch, DT_F32, BELOW(2) ? (Shape){0} : shape_with(s->shape, s->shape.rank - 1, 1));
        int columns = value_like(sketch, DT_F32, BELOW(2) ? (Shape){0} : SHAPE(1, width));
        return FORMAT("op: scaled_matmul, args: [v%d, v%d, v%d, v%d]", s->x, w, rows, columns);
    }
    if (!BELOW(3)) return einsum(sketch, s);
    const char *dtype = BELOW(6) ? "" : ", dtype: f32";
    if (s->shape.rank > 1 && BELOW(2)) {
        Shape batch = narrower(sketch, shape_remove(shape_remove(s->shape, s->shape.rank - 1), s->shape.rank - 2));
        int w = value_like(sketch, s->dtype, shape_insert(shape_insert(batch, batch.rank, width), batch.rank, depth));
        return FORMAT("op: matmul, args: [v%d, v%d]%s", s->x, w, dtype);
    }
    int w = value_like(sketch, s->dtype, SHAPE(width, depth));
    const char *bias = BELOW(2) ? "" : FORMAT(", v%d", value_like(sketch, s->dtype, SHAPE(width)));
    return FORMAT("op: linear, args: [v%d, v%d%s]%s", s->x, w, bias, dtype);
}

static const char *by_rows(Sketch *sketch, const Subject *s) {
    if (sketch->exact) return reduction(sketch, s);
    Shape row = SHAPE(s->shape.dims[s->shape.rank - 1]);
    int kind = BELOW(5);
    if (kind < 2) return FORMAT("op: %ssoftmax, args: [v%d], dim: %d", kind ? "log_" : "", s->x, s->dim);
    if (kind == 2)
        return FORMAT("op: cross_entropy, args: [v%d, v%d]", s->x,
                      indices(sketch, shape_remove(s->shape, s->shape.rank - 1), row.dims[0]));
    const char *extras = "";
    for (int count = BELOW(kind - 1); count; count--)
        extras = FORMAT("%s, v%d", extras, value_like(sketch, s->dtype, row));
    return FORMAT("op: %s_norm, args: [v%d%s]", kind == 3 ? "rms" : "layer", s->x, extras);
}

static const char *attention(Sketch *sketch, const Subject *s) {
    if (sketch->exact) return product(sketch, s);
    Shape q = s->shape;
    for (int d = 0; d < 4 && s->shape.rank != 4; d++) q.dims[d] = d == 2 ? sketch_size(sketch) : 1 + BELOW(d ? 4 : 2);
    if (sketch->family && s->shape.rank != 4) q.dims[3] = min64(sketch_size(sketch), 128);
    q.rank = 4;
    int query = s->shape.rank == 4 ? s->x : sketch_input(sketch, s->dtype, q, NULL);
    Shape k = shape_with(q, 2, BELOW(2) ? q.dims[2] : sketch_size(sketch));
    if (q.dims[2] * k.dims[2] * q.dims[0] * q.dims[1] > 200000) return by_rows(sketch, s);
    for (k.dims[1] = 1 + BELOW(q.dims[1]); q.dims[1] % k.dims[1];) k.dims[1]--;
    int key = sketch_input(sketch, s->dtype, k, NULL);
    int value = sketch_input(sketch, s->dtype, BELOW(2) ? k : shape_with(k, 3, 3), NULL);
    const char *extras = "";
    if (BELOW(3)) {
        Dtype dtype = BELOW(2) ? DT_BOOL : s->dtype;
        extras = FORMAT(", v%d", value_like(sketch, dtype, narrower(sketch, shape_with(q, 3, k.dims[2]))));
        if (!BELOW(3)) extras = FORMAT("%s, v%d", extras, value_like(sketch, s->dtype, SHAPE(q.dims[1])));
    }
    const char *cap = BELOW(4) ? "" : ", softcap: 1.5";
    return FORMAT("op: attention, args: [v%d, v%d, v%d%s], causal: %s%s", query, key, value, extras,
                  PICK("true", "false"), cap);
}

static const char *gradient(Sketch *sketch, const Subject *s) {
    if (sketch->exact) return binary(sketch, s);
    int x = BELOW(s->x + 1);
    for (int tries = 0; tries < 4 && (x == s->x || !(FLOATS >> sketch->values[x].dtype & 1)); tries++)
        x = BELOW(s->x + 1);
    const char *dy = BELOW(3) ? FORMAT(", v%d", value_like(sketch, s->dtype, s->shape)) : "";
    return FORMAT("op: grad, args: [v%d, v%d%s]", s->x, x, dy);
}

static const char *collective(Sketch *sketch, const Subject *s) {
    int ranks = mesh_ranks(&sketch->mesh), other = BELOW(s->shape.rank);
    const char *group = PICK("axes: [a]", "axes: [a]", "axes: [b]", "axes: [b, a]");
    if (ranks == 4 && BELOW(2)) group = "groups: [[3, 0], [1, 2]]";
    const char *reduce = sketch->exact ? PICK("sum", "max", "min") : PICK("sum", "mean", "max", "min"), *text;
    switch (BELOW(8)) {
    case 0: return FORMAT("op: axis_index, %s", group);
    case 1: text = FORMAT("all_reduce, reduce: %s", reduce); break;
    case 2: text = FORMAT("reduce, root: 1, reduce: %s", reduce); break;
    case 3: text = "broadcast, root: 1"; break;
    case 4: text = FORMAT("all_gather, dim: %d", s->dim); break;
    case 5: text = FORMAT("reduce_scatter, dim: %d, reduce: %s", s->dim, reduce); break;
    case 6: text = FORMAT("all_to_all, split_dim: %d, concat_dim: %d", s->dim, other); break;
    default: text = FORMAT("permute, pairs: %s", PICK("[[0, 1], [1, 0]]", "[[1, 0]]", "[[0, 1], [1, 2], [2, 0]]"));
    }
    return FORMAT("op: %s, args: [v%d], %s", text, s->x, group);
}

static int operand_of(const SketchValue *node, int position) {
    const char *at = strstr(node->text, "[v");
    while (position--) at = strstr(at + 1, " v");
    return (int)strtol(at + 2, NULL, 10);
}

static int operand_count(const SketchValue *node) {
    int count = 1;
    for (const char *at = strstr(node->text, "[v"); *at != ']'; at++) count += *at == ',';
    return count;
}

const char *draw_op(Sketch *sketch, int x) {
    /* The first few need no dim. */
    static const char *(*const kinds[])(Sketch *, const Subject *) = {
        gradient, gradient,  gradient,  unary,   binary,  binary,  expand,    cast,       unary,     binary,
        where,    reduction, reduction, source,  reshape, reshape, transpose, along_dim,  along_dim, indexing,
        indexing, product,   product,   product, by_rows, by_rows, attention, along_line, along_line};
    static const char *(*const fusing[])(Sketch *, const Subject *) = {rejoin,  rejoin,    reduction, reduction,
                                                                       by_rows, transpose, product};
    const SketchValue *value = &sketch->values[x];
    Subject s = {x, value->shape.rank ? BELOW(value->shape.rank) : 0, value->dtype, value->shape, 0};
    s.size = s.shape.rank ? s.shape.dims[s.dim] : 0;
    if (s.shape.rank && sketch->manual && BELOW(2)) return collective(sketch, &s);
    if (s.shape.rank && dtype_is_fp8(s.dtype) && BELOW(2)) return product(sketch, &s);
    if (!strncmp(value->text, "op: attention", strlen("op: attention")) && BELOW(3))
        return FORMAT("op: grad, args: [v%d, v%d]", x, operand_of(value, BELOW(operand_count(value))));
    if (s.shape.rank && sketch->family == HALF_PRODUCTS && BELOW(2)) return product(sketch, &s);
    if (s.shape.rank && sketch->family == LONG_ROWS && BELOW(2)) {
        s.dim = s.shape.rank - 1;
        return (BELOW(3) ? by_rows : binary)(sketch, &s);
    }
    if (BELOW(8) < (sketch->family ? 4 : 1)) return fusing[s.shape.rank ? BELOW(COUNT(fusing)) : 0](sketch, &s);
    return kinds[BELOW(s.shape.rank ? COUNT(kinds) : 8)](sketch, &s);
}
