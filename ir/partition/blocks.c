/* Between the indices of a rank's block and those of the whole dim, as nodes of the rank's program. */
#include "ir/partition/partitioner.h"

int rank_position(Partitioner *p, AxisList axes) {
    if (p->over_microbatches) return build_node(&p->b, OP_MICROBATCH_INDEX, DT_I32, (Shape){0}, 0, NULL, NULL);
    Group group = group_over(&p->b.graph->mesh, axes);
    return build_axis_index(&p->b, &group);
}

static int coordinate(Partitioner *p, const Cut *cut, Dtype dtype) {
    return build_cast(&p->b, rank_position(p, axes_of_set(1u << cut->axis)), dtype);
}

Dtype index_dtype(const Sharding *sharding, int dim, int64_t size) {
    return padded_size(sharding, dim, size) > INT32_MAX ? DT_I64 : DT_I32;
}

static int times(Builder *b, int x, int64_t factor) { return build_with_integer(b, OP_MUL, x, factor); }

/* (i / step) * new_step + i % step, for i in [0, bound). */
static int restride(Builder *b, int i, int64_t bound, int64_t step, int64_t new_step, int64_t kept) {
    int low = bound <= kept ? i : build_with_integer(b, OP_MOD, i, kept);
    if (bound <= step) return low;
    return build_binary(b, OP_ADD, times(b, build_with_integer(b, OP_DIV, i, step), new_step), low);
}

/* Position 2r of the order holds chunk r, and position 2r + 1 chunk 2p - 1 - r. */
static int head_tail(Builder *b, int j, const Cut *cut, bool back) {
    int64_t length = cut->stride / cut->unit / 2, last = 2 * (int64_t)cut->size - 1;
    int chunk = build_with_integer(b, OP_DIV, j, length);
    int is_head = back ? build_with_integer(b, OP_LT, chunk, cut->size)
                       : build_with_integer(b, OP_EQ, build_with_integer(b, OP_MOD, chunk, 2), 0);
    int head = build_with_integer(b, back ? OP_MUL : OP_DIV, chunk, 2);
    int tail = build_binary(b, OP_SUB, build_integer(b, dtype_of(b, j), back ? 2 * last + 1 : last), head);
    int start = times(b, build_where(b, is_head, head, tail), length);
    return build_binary(b, OP_ADD, start, build_with_integer(b, OP_MOD, j, length));
}

static int listed_order(Partitioner *p, int j, const Cut *cut, bool back) {
    Builder *b = &p->b;
    int order = p->balance_inputs[cut->axis];
    if (back) {
        Shape shape = shape_of(b, order);
        int args[] = {build_zeros(b, DT_I32, shape), order, NO_NODE};
        args[2] = build_iota(b, DT_I32, shape, 0);
        order = build_node(b, OP_SCATTER, DT_I32, shape, 3, args, NULL);
    }
    return build_cast(b, build_take(b, order, j, 0), dtype_of(b, j));
}

/* The original index at a position of the balanced order, or the way back. */
static int balanced(Partitioner *p, int i, const Cut *cut, int64_t size, bool back) {
    Builder *b = &p->b;
    int j = size > cut_span(cut) ? build_with_integer(b, OP_MOD, i, cut_span(cut)) : i;
    if (cut->unit > 1) j = build_with_integer(b, OP_DIV, j, cut->unit);
    bool listed = b->graph->mesh.axes[cut->axis].balance == BALANCE_INPUT;
    int moved = listed ? listed_order(p, j, cut, back) : head_tail(b, j, cut, back);
    return j == i ? moved : build_binary(b, OP_ADD, i, times(b, build_binary(b, OP_SUB, moved, j), cut->unit));
}

/* Puts the rank's digits back in, innermost first. */
static int position_in_dim(Partitioner *p, int i, const Sharding *cuts, int dim, int64_t size) {
    Builder *b = &p->b;
    int64_t bound = local_size(cuts, dim, size);
    for (int k = cuts->count - 1; k >= 0; k--) {
        const Cut *cut = &cuts->cuts[k];
        i = restride(b, i, bound, cut->stride, cut_span(cut), cut->stride);
        i = build_binary(b, OP_ADD, i, times(b, coordinate(p, cut, dtype_of(b, i)), cut->stride));
        bound *= cut->size;
    }
    return i;
}

int global_index(Partitioner *p, int local, const Sharding *sharding, int dim, int64_t size) {
    Sharding cuts = sharding_on(sharding, 1u << dim);
    int i = position_in_dim(p, local, &cuts, dim, size);
    return cuts.count && cuts.cuts[0].unit ? balanced(p, i, &cuts.cuts[0], size, false) : i;
}

int local_index(Partitioner *p, int global, const Sharding *sharding, int dim, int64_t size) {
    Builder *b = &p->b;
    Sharding cuts = sharding_on(sharding, 1u << dim);
    if (!cuts.count) return global;
    int i = index_dtype(&cuts, dim, size) == DT_I64 ? build_cast(b, global, DT_I64) : global;
    int held = build_is_index(b, i, size);
    if (cuts.cuts[0].unit) i = balanced(p, i, &cuts.cuts[0], size, true);
    int64_t bound = padded_size(&cuts, dim, size);
    for (const Cut *cut = cuts.cuts; cut < cuts.cuts + cuts.count; bound /= cut++->size) {
        int digit = build_with_integer(b, OP_DIV, i, cut->stride);
        if (bound > cut_span(cut)) digit = build_with_integer(b, OP_MOD, digit, cut->size);
        held = build_binary(b, OP_AND, held, build_binary(b, OP_EQ, digit, coordinate(p, cut, dtype_of(b, i))));
        i = restride(b, i, bound, cut_span(cut), cut->stride, cut->stride);
    }
    return build_where_else(b, held, i, -1);
}

int padding_mask(Partitioner *p, const Sharding *sharding, const Shape *shape, uint32_t dims) {
    Builder *b = &p->b;
    int mask = NO_NODE;
    for (int d = 0; d < shape->rank; d++) {
        int64_t size = shape->dims[d];
        if (!(dims >> d & 1) || padded_size(sharding, d, size) == size) continue;
        Sharding cuts = sharding_on(sharding, 1u << d);
        int i = build_iota(b, index_dtype(&cuts, d, size), SHAPE(local_size(&cuts, d, size)), 0);
        int real =
            build_along(b, build_with_integer(b, OP_LT, position_in_dim(p, i, &cuts, d, size), size), d, shape->rank);
        mask = mask == NO_NODE ? real : build_binary(b, OP_AND, mask, real);
    }
    return mask;
}

const Reordering *reordering_of(const Partitioner *p, int x) {
    int known = map_get(&p->reordering_of, &x, sizeof x);
    return known == MAP_ABSENT ? NULL : &p->reorderings.items[known];
}

int reorder(Partitioner *p, int x, const Cut *cut, bool back) {
    const Reordering *done = reordering_of(p, x);
    if (done && done->back != back && cut_equal(&done->cut, cut)) return done->source;
    int64_t size = shape_of(&p->b, x).dims[cut->dim];
    int i = build_iota(&p->b, size > INT32_MAX ? DT_I64 : DT_I32, SHAPE(size), 0);
    int result = build_take(&p->b, x, balanced(p, i, cut, size, back), cut->dim);
    *map_slot(&p->reordering_of, &result, sizeof result) = p->reorderings.count;
    vec_push(p->scratch, &p->reorderings, (Reordering){x, *cut, back});
    return result;
}
