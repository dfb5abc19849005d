/* A line that is too long for one block is cut into chunks. What joins them again is more nodes of the same kind, so
 * their buffers, their order and their fusion with neighbours need nothing new. */
#include "codegen/lines/lines.h"

enum { MOST_RUNS_MERGED = 8, STEPS_OF_A_LONG_SCAN = 16 };

/* [before, along, after] */
static Shape around(const Shape *shape, int dim) {
    Shape three = SHAPE(1, shape->dims[dim], 1);
    for (int d = 0; d < shape->rank; d++)
        if (d != dim) three.dims[d < dim ? 0 : 2] *= shape->dims[d];
    return three;
}

/* [before, chunks, length, after] */
static int in_chunks(Builder *b, int x, int64_t length, Scalar padding) {
    Shape shape = shape_of(b, x);
    int64_t chunks = ceil_div(shape.dims[1], length);
    x = build_pad_with(b, x, 1, 0, chunks * length - shape.dims[1], padding);
    return build_reshape(b, x, SHAPE(shape.dims[0], chunks, length, shape.dims[2]));
}

static int joined(Builder *b, int x) {
    Shape shape = shape_of(b, x);
    return build_reshape(b, x, SHAPE(shape.dims[0], shape.dims[1] * shape.dims[2], shape.dims[3]));
}

/* Each chunk is scanned alone, and then takes the scan of the totals before it. */
int scan_in_stages(Builder *b, const Target *target, const Node *node, int x) {
    int dim = node->attrs->dim;
    Shape three = around(&node->shape, dim);
    int64_t lines = three.dims[0] * three.dims[2], side_by_side = min64(three.dims[2], 32), length = three.dims[1];
    int64_t chunk = ceil_div(4 * (int64_t)most_trading_threads(target), power_of_two_from(side_by_side));
    if (ceil_div(lines, side_by_side) >= target->sms / 2 || length <= STEPS_OF_A_LONG_SCAN * chunk)
        return build_scan(b, node->op, x, dim);
    chunk = round_up(ceil_div(length, 4 * target->sms), chunk);
    if (node->op == OP_CUMSUM || node->op == OP_CUMPROD) x = dtype_is_half(node->dtype) ? build_cast(b, x, DT_F32) : x;
    int own = build_scan(b, node->op, in_chunks(b, build_reshape(b, x, three), chunk, (Scalar){0}), 2);
    Shape shape = shape_of(b, own);
    int totals = build_slice(b, build_slice(b, own, 2, chunk - 1, 1), 1, 0, shape.dims[1] - 1);
    int before = build_pad(b, build_scan(b, node->op, totals, 1), 1, 1, 0);
    int is_first = build_with_integer(b, OP_EQ, build_iota(b, DT_I32, SHAPE(shape.dims[1], 1, 1), 0), 0);
    int whole = build_where(b, is_first, own, build_binary(b, op_table[node->op].folds, before, own));
    whole = build_slice(b, joined(b, whole), 1, 0, length);
    return build_soft_cast(b, build_reshape(b, whole, node->shape), node->dtype);
}

/* Blocks sort chunks, and keep what may be among the first. While that is little of each, blocks sort what is left.
 * Otherwise the runs are merged. */
int order_in_stages(Builder *b, const Target *target, const Node *node, const int *args) {
    int dim = node->attrs->dim, x = args[0], positions = args[1];
    int64_t size = node->shape.dims[dim], block = most_trading_threads(target), run = 0;
    Shape given = shape_of(b, x);
    for (int64_t length = given.dims[dim];;) {
        int64_t runs = run ? length / run : 0,
                chunk = run ? ceil_div(runs, ceil_div(runs, MOST_RUNS_MERGED)) * run : block;
        Attrs attrs = {.dim = dim, .descending = node->attrs->descending, .step = run};
        Shape shape = shape_with(given, dim, length);
        if (length <= chunk) {
            x = build_reshape(b, x, shape);
            return build_order(b, x, build_reshape(b, positions, shape), &attrs, size);
        }
        attrs.dim = 2;
        x = in_chunks(b, build_reshape(b, x, around(&shape, dim)), chunk, (Scalar){0});
        positions = in_chunks(b, build_reshape(b, positions, around(&shape, dim)), chunk, (Scalar){.i = -1});
        x = build_order(b, x, positions, &attrs, min64(size, chunk));
        positions = build_second_result(b, x);
        length = shape_of(b, x).dims[1] * min64(size, chunk);
        run = 4 * size > block ? min64(size, chunk) : 0;
    }
}
