/* A node's work on one rank's blocks. Most ops are just themselves at a smaller shape. Those here must keep padding
 * out of a result, turn indices of the whole dim into the block's, or combine a few numbers across ranks. */
#include "ir/callee.h"
#include "ir/grouped.h"
#include "ir/lse.h"
#include "ir/partition/halo.h"

#include <math.h>

typedef struct {
    Partitioner *p;
    Builder *b;
    const Shardings *shardings;
    int index;
    const Node *node;
    int *args;
    Shape shape; /* of the result's block */
    int second;
} Local;

static Sharding sharding_at(const Local *l, int operand) { return sharding_under(l->shardings, l->index, operand); }
static const Shape *whole_shape(const Local *l, int operand) {
    return &graph_arg(l->shardings->graph, l->node, operand)->shape;
}

static int as_it_is(Local *l) {
    Node copy = *l->node;
    copy.shape = l->shape;
    copy.args = l->args;
    if (!l->p->over_microbatches) copy.sharding = NULL;
    return graph_add(l->b->graph, copy);
}

static int mask_of(const Local *l, int operand, uint32_t dims) {
    Sharding sharding = sharding_at(l, operand);
    return padding_mask(l->p, &sharding, whole_shape(l, operand), dims);
}

static void fill_padding(Local *l, int operand, uint32_t dims, double value) {
    int mask = mask_of(l, operand, dims);
    if (mask != NO_NODE) l->args[operand] = build_where_else(l->b, mask, l->args[operand], value);
}

/* The ranks that share a reduction. Microbatches cannot ask each other twice, so theirs are collected first. */
typedef struct {
    Local *l;
    Sharding cuts;
    const char *why;
} Sharers;

static int offered(const Sharers *sharers, int x) {
    Builder *b = sharers->l->b;
    if (!sharers->l->p->over_microbatches) return x;
    Shape shape = shape_of(b, x);
    x = build_reshape(b, x, shape_insert(shape, 0, 1));
    return build_node(b, OP_COLLECT, dtype_of(b, x), shape_insert(shape, 0, sharers->cuts.cuts[0].size), 1, &x, NULL);
}

static int combined(const Sharers *sharers, int x, ReduceOp reduce) {
    Partitioner *p = sharers->l->p;
    if (!p->over_microbatches) return reduce_across(p, x, axes_of_cuts(&sharers->cuts), reduce, sharers->why);
    return build_reduction(&p->b,
                           reduce == REDUCE_SUM   ? OP_SUM
                           : reduce == REDUCE_MAX ? OP_MAX
                                                  : OP_MIN,
                           x, NO_NODE, 1, false);
}

/* Floats are compared by their keys, in which NaN is greatest. Adding 0 makes -0 tie with it. */
static int combine_argmax(const Sharers *sharers, int local) {
    Local *l = sharers->l;
    Builder *b = l->b;
    int dim = sharers->cuts.cuts[0].dim, own = offered(sharers, build_second_result(b, local));
    int index = offered(sharers, global_index(l->p, local, &sharers->cuts, dim, whole_shape(l, 0)->dims[dim]));
    bool keyed = dtype_is_float(dtype_of(b, own));
    if (keyed) own = build_unary(b, OP_ORDER_KEY, build_with_number(b, OP_ADD, own, 0));
    int best = combined(sharers, own, REDUCE_MAX), wins = build_binary(b, OP_EQ, own, best);
    l->second = build_soft_cast(b, keyed ? build_unary(b, OP_FROM_KEY, best) : best, dtype_of(b, l->args[0]));
    return combined(sharers, build_where(b, wins, index, build_integer(b, DT_I64, INT64_MAX)), REDUCE_MIN);
}

static int combine_welford(const Sharers *sharers, int local, int mask) {
    Local *l = sharers->l;
    Builder *b = l->b;
    Shape block = shape_of(b, l->args[0]), masked = mask == NO_NODE ? (Shape){0} : shape_of(b, mask);
    int64_t unmasked = shape_elements(&block) / shape_elements(&l->shape) / shape_elements(&masked), total = 1;
    for (int d = 0; d < block.rank; d++)
        if (l->node->attrs->dims >> d & 1) total *= whole_shape(l, 0)->dims[d];
    int count = build_number(b, DT_F32, (double)unmasked);
    if (mask != NO_NODE) {
        int real = build_reduction(b, OP_SUM, build_cast(b, mask, DT_F32), NO_NODE, (1u << masked.rank) - 1, false);
        count = offered(sharers, build_expand(b, build_binary(b, OP_MUL, real, count), l->shape));
    }
    int own = offered(sharers, local), squares = offered(sharers, build_second_result(b, local));
    int mean =
        combined(sharers, build_binary(b, OP_MUL, own, build_with_number(b, OP_DIV, count, (double)total)), REDUCE_SUM);
    int off = build_binary(b, OP_SUB, own, mean),
        shift = build_binary(b, OP_MUL, build_binary(b, OP_MUL, count, off), off);
    l->second = combined(sharers, build_binary(b, OP_ADD, squares, shift), REDUCE_SUM);
    return mean;
}

static int combine_max_sum_exp(const Sharers *sharers, int local) {
    Builder *b = sharers->l->b;
    int own = offered(sharers, local), sum = offered(sharers, build_second_result(b, local));
    int peak = combined(sharers, own, REDUCE_MAX);
    int rescaled = build_binary(b, OP_MUL, sum, build_unary(b, OP_EXP, build_binary(b, OP_SUB, own, peak)));
    int counts = build_with_number(b, OP_NE, own, -INFINITY);
    sharers->l->second = combined(sharers, build_where_else(b, counts, rescaled, 0), REDUCE_SUM);
    return peak;
}

static int reduction(Local *l) {
    const Node *node = l->node;
    const Mesh *mesh = &l->b->graph->mesh;
    Sharding sharding = sharding_at(l, 0);
    Sharers sharers = {l, sharding_on(&sharding, node->attrs->dims), NULL};
    if (!sharers.cuts.count) return as_it_is(l);
    int x = l->args[0], mask = mask_of(l, 0, node->attrs->dims);
    if (node->arg_count > 1) mask = mask == NO_NODE ? l->args[1] : build_binary(l->b, OP_AND, mask, l->args[1]);
    /* A rank's greatest value is compared with what comes back, so it must not be rounded on one path alone. */
    if (node->op == OP_ARGMAX && dtype_is_half(dtype_of(l->b, x))) x = build_cast(l->b, x, DT_F32);
    int local = build_reduction(l->b, node->op, x, mask, node->attrs->dims, node->attrs->keepdim);
    if (node->op == OP_SUM) return local;
    sharers.why = arena_printf(
        l->p->scratch, "'%s' reduces along a sharded dim of %s%s", node->name,
        sharding_text(l->p->scratch, mesh, &sharding, whole_shape(l, 0)),
        source_text(l->p->scratch, l->shardings, l->shardings->labels[sharers.cuts.cuts[0].axis][l->index].source));
    if (node->op == OP_ARGMAX) return combine_argmax(&sharers, local);
    if (node->op == OP_WELFORD) return combine_welford(&sharers, local, mask);
    if (node->op == OP_MAX_SUM_EXP) return combine_max_sum_exp(&sharers, local);
    return reduce_across(l->p, local, axes_of_cuts(&sharers.cuts), node->op == OP_MAX ? REDUCE_MAX : REDUCE_MIN,
                         sharers.why);
}

/* One gather brings every rank's first values, as integers, beside their positions in the whole dim. */
static int order(Local *l) {
    Builder *b = l->b;
    const Attrs *attrs = l->node->attrs;
    int dim = attrs->dim;
    Sharding sharding = sharding_at(l, 0), cuts = sharding_on(&sharding, 1u << dim);
    if (!cuts.count) return as_it_is(l);
    fill_padding(l, 1, 1u << dim, -1);
    int64_t size = l->shape.dims[dim], kept = min64(size, shape_of(b, l->args[0]).dims[dim]);
    int own = build_order(b, l->args[0], l->args[1], attrs, kept), both[] = {own, build_second_result(b, own)};
    Dtype dtype = l->node->dtype, carrier = dtype == DT_I64 ? DT_I64 : DT_I32;
    if (dtype_is_float(dtype)) both[0] = build_unary(b, OP_ORDER_KEY, build_cast(b, own, DT_F32));
    Shape half = shape_insert(shape_of(b, own), 0, 1), shape = shape_with(half, 0, 2);
    for (int i = 0; i < 2; i++) both[i] = build_reshape(b, build_cast(b, both[i], carrier), half);
    Attrs gathering = {.dim = dim + 1, .group = group_over(&b->graph->mesh, axes_of_cuts(&cuts))};
    const char *why = arena_printf(
        l->p->scratch, "'%s' keeps the first %lld along a sharded dim of %s%s", l->node->name, (long long)size,
        sharding_text(l->p->scratch, &b->graph->mesh, &sharding, whole_shape(l, 0)),
        source_text(l->p->scratch, l->shardings, l->shardings->labels[cuts.cuts[0].axis][l->index].source));
    int all = build_node(b, OP_CONCAT, carrier, shape, 2, both, NULL);
    shape.dims[dim + 1] *= gathering.group.size;
    all = communicate(l->p, OP_ALL_GATHER, all, shape, &gathering, why);
    for (int i = 0; i < 2; i++) both[i] = build_reshape(b, build_slice(b, all, 0, i, 1), shape_remove(shape, 0));
    if (dtype_is_float(dtype)) both[0] = build_unary(b, OP_FROM_KEY, both[0]);
    int values = build_soft_cast(b, both[0], dtype);
    return build_order(b, values, build_cast(b, both[1], DT_I32), attrs, size);
}

static int own_index(Local *l, int global) {
    Sharding sharding = sharding_at(l, 0);
    int dim = l->node->attrs->dim;
    return local_index(l->p, global, &sharding, dim, whole_shape(l, 0)->dims[dim]);
}

static bool cuts_own_dim(const Local *l) {
    Sharding sharding = sharding_at(l, 0);
    return sharding_on(&sharding, 1u << l->node->attrs->dim).count;
}

/* `taken` has zeros for what other ranks hold. Those become -0, the one addend that changes no value. An index
 * outside the whole dim keeps its +0; `global` is NO_NODE if there can be none. */
static int as_addend(Local *l, int taken, int global, int local) {
    Builder *b = l->b;
    if (!dtype_is_float(l->node->dtype) || !cuts_own_dim(l)) return taken;
    int dim = l->node->attrs->dim, elsewhere = build_with_integer(b, OP_LT, local, 0);
    if (global != NO_NODE) {
        global = build_cast(b, global, DT_I64);
        elsewhere = build_binary(b, OP_AND, elsewhere, build_with_integer(b, OP_GE, global, 0));
        elsewhere =
            build_binary(b, OP_AND, elsewhere, build_with_integer(b, OP_LT, global, whole_shape(l, 0)->dims[dim]));
    }
    Shape shape = shape_of(b, elsewhere);
    for (int d = dim + 1; d < whole_shape(l, 0)->rank && l->node->op != OP_GATHER; d++) shape.dims[shape.rank++] = 1;
    return build_where(b, build_reshape(b, elsewhere, shape), build_number(b, l->node->dtype, -0.0), taken);
}

/* Where each index of a slice is in this rank's block. */
static int window(Local *l, int64_t length) {
    Builder *b = l->b;
    const Attrs *attrs = l->node->attrs;
    int i = build_iota(b, DT_I64, SHAPE(length), 0);
    if (l->node->op == OP_SLICE)
        return own_index(l, build_with_integer(b, OP_ADD, build_with_integer(b, OP_MUL, i, attrs->step), attrs->start));
    int start = build_clamp(b, l->args[l->node->arg_count - 1], 0, whole_shape(l, 0)->dims[attrs->dim] - length);
    return own_index(l, build_binary(b, OP_ADD, i, start));
}

static int with_pad_value(Local *l, int x, const Sharding *cuts) {
    Builder *b = l->b;
    const Attrs *attrs = l->node->attrs;
    int64_t size = l->node->shape.dims[attrs->dim];
    int i = build_iota(b, index_dtype(cuts, attrs->dim, size), SHAPE(l->shape.dims[attrs->dim]), 0);
    i = build_along(b, global_index(l->p, i, cuts, attrs->dim, size), attrs->dim, l->shape.rank);
    int begun = build_with_integer(b, OP_GE, i, attrs->start);
    int inside = build_binary(b, OP_AND, begun,
                              build_with_integer(b, OP_LT, i, attrs->start + whole_shape(l, 0)->dims[attrs->dim]));
    Attrs fill = {.value = attrs->value, .literal = dtype_is_half(l->node->dtype)};
    return build_where(b, inside, x, build_node(b, OP_CONSTANT, l->node->dtype, (Shape){0}, 0, NULL, &fill));
}

static int within_blocks(Local *l, const Sharding *cuts) {
    Attrs attrs = *l->node->attrs;
    AxisList axes = axes_of_cuts(cuts);
    int64_t phase = l->node->op == OP_SLICE ? attrs.start % (cut_span(cuts->cuts) * attrs.step) : 0;
    attrs.start = (attrs.start - phase) / axes_size(&l->b->graph->mesh, &axes) + phase;
    return build_node(l->b, l->node->op, l->node->dtype, l->shape, l->node->arg_count, l->args, &attrs);
}

/* A slice, pad or concat. */
static int shifting(Local *l) {
    const Node *node = l->node;
    int dim = node->attrs->dim;
    Sharding result = sharding_at(l, RESULT), cuts = sharding_on(&result, 1u << dim);
    if (!cuts.count) return as_it_is(l);
    int axis = cuts.cuts[0].axis;
    if (!label_shifts(l->shardings, l->index, axis, &l->shardings->labels[axis][l->index]))
        return within_blocks(l, &cuts);
    Piece *pieces = arena_array(l->p->scratch, Piece, node->arg_count);
    int64_t place = node->op == OP_PAD ? node->attrs->start : 0;
    for (int i = 0; i < node->arg_count; place += pieces[i++].count) {
        int64_t size = whole_shape(l, i)->dims[dim];
        pieces[i] = node->op == OP_SLICE
                        ? (Piece){l->args[i], node->attrs->start, node->attrs->step, node->shape.dims[dim], 0, false}
                        : (Piece){l->args[i], 0, 1, size, place, size == 1};
    }
    const char *why =
        arena_printf(l->p->scratch, "the %s '%s' moves rows along a sharded dim of %s%s", op_table[node->op].name,
                     node->name, sharding_text(l->p->scratch, &l->b->graph->mesh, &result, &node->shape),
                     source_text(l->p->scratch, l->shardings, l->shardings->labels[axis][l->index].source));
    int x = shift_rows(l->p, pieces, node->arg_count, &cuts.cuts[0], why);
    return node->op == OP_PAD ? with_pad_value(l, x, &cuts) : x;
}

static int slice(Local *l) {
    int dim = l->node->attrs->dim;
    if (l->shardings->rules[l->index].factors[dim].kind == FACTOR_SHIFTED) return shifting(l);
    if (!cuts_own_dim(l)) return as_it_is(l);
    int places = window(l, l->shape.dims[dim]);
    return as_addend(l, build_take(l->b, l->args[0], places, dim), NO_NODE, places);
}

static int dynamic_update(Local *l) {
    if (!cuts_own_dim(l)) return as_it_is(l);
    int dim = l->node->attrs->dim;
    Shape update = shape_of(l->b, l->args[1]);
    int places = build_expand(l->b, build_along(l->b, window(l, update.dims[dim]), dim, update.rank), update);
    return build_node(l->b, OP_SCATTER, l->node->dtype, l->shape, 3, (int[]){l->args[0], places, l->args[1]},
                      &(Attrs){.dim = dim});
}

static int indexed(Local *l) {
    int global = l->args[1];
    l->args[1] = own_index(l, global);
    if (l->node->op == OP_INDEX_ADD) fill_padding(l, 1, ~0u, -1);
    bool reads = l->node->op == OP_TAKE || l->node->op == OP_GATHER;
    return reads ? as_addend(l, as_it_is(l), global, l->args[1]) : as_it_is(l);
}

/* An extent describes one run of each block. */
static bool extent_of(const Local *l, const Sharding *cuts, int64_t size, Extent *extent) {
    *extent = (Extent){size, cuts->cuts[cuts->count - 1].stride, axes_of_cuts(cuts)};
    return !l->p->over_microbatches && local_size(cuts, cuts->cuts[0].dim, size) == extent->block;
}

static int contraction(Local *l) {
    Contraction labels = *l->node->attrs->contraction;
    Sharding left = sharding_at(l, 0);
    const Shape *shape = whole_shape(l, 0);
    bool is_summed = false;
    for (int d = 0; d < shape->rank; d++) {
        Sharding cuts = sharding_on(&left, 1u << d);
        if (!cuts.count || memchr(labels.result, labels.a[d], (size_t)labels.result_rank)) continue;
        is_summed = true;
        if (padded_size(&cuts, d, shape->dims[d]) == shape->dims[d]) continue;
        Extent extent;
        if (!labels.extent.total && extent_of(l, &cuts, shape->dims[d], &extent)) {
            labels.extent = extent;
            labels.extent_label = labels.a[d];
            continue;
        }
        fill_padding(l, 0, 1u << d, 0);
        fill_padding(l, 1, 1u << ((const int8_t *)memchr(labels.b, labels.a[d], MAX_DIMS) - labels.b), 0);
    }
    if (!is_summed) return as_it_is(l);
    Attrs attrs = {.contraction = arena_copy(l->b->graph->arena, &labels, sizeof labels)};
    Dtype dtype = l->p->over_microbatches && l->node->arg_count == 2 ? DT_F32 : l->node->dtype;
    return build_node(l->b, OP_CONTRACT, dtype, l->shape, l->node->arg_count, l->args, &attrs);
}

static void reorder_operand(Local *l, int operand, Cut cut, int dim) {
    cut.dim = dim;
    l->args[operand] = reorder(l->p, l->args[operand], &cut, false);
}

/* The dim of an operand after attention's tensors that follows this one of the scores, or -1. */
static int dim_along(const Local *l, int operand, ScoreDim of_scores) {
    ScoreTerm term = score_term(l->shardings->graph, l->node, operand);
    const int8_t *found = memchr(term.dims, of_scores, sizeof term.dims);
    return found ? (int)(found - term.dims) : -1;
}

/* Attention does not mind the order of its queries or keys, if positions and masks follow. So where they have just been
 * gathered and put back from a balanced order, it reads them as they arrived. Returns the cut, or one with no unit. */
static Cut keep_balanced_order(Local *l, bool of_keys) {
    const Reordering *done = reordering_of(l->p, l->args[of_keys]);
    if (!done || !done->back || done->cut.dim != 2) return (Cut){0};
    Cut cut = done->cut;
    int tensors = attend_operands(l->node).tensors;
    for (int i = 0; i < l->node->arg_count; i++) {
        int dim = i >= tensors                    ? dim_along(l, i, of_keys ? SCORE_KEY : SCORE_QUERY)
                  : (i == 1 || i == 2) == of_keys ? 2
                                                  : -1;
        if (dim >= 0) reorder_operand(l, i, cut, dim);
    }
    return cut;
}

/* Each rank has attended to its own keys, and their results are weighed by their sums of exponentials. */
static int combine_attention(Local *l, int local, const Sharding *key_cuts) {
    Builder *b = l->b;
    Sharers sharers = {l, *key_cuts, NULL};
    sharers.why = arena_printf(
        l->p->scratch, "'%s' attends to keys that stay sharded%s", l->node->name,
        source_text(l->p->scratch, l->shardings, l->shardings->labels[key_cuts->cuts[0].axis][l->index].source));
    Lse lse = split_lse(b, build_second_result(b, local));
    int sees = build_with_number(b, OP_NE, lse.top, INFINITY);
    int peak = combined(&sharers, build_where_else(b, sees, lse.top, -INFINITY), REDUCE_MAX);
    int log_weight = build_binary(b, OP_ADD, build_binary(b, OP_SUB, lse.top, peak), lse.log_total);
    int weight = build_where_else(b, sees, build_unary(b, OP_EXP, log_weight), 0);
    int total = combined(&sharers, weight, REDUCE_SUM), any_sees = build_with_number(b, OP_NE, total, 0);
    int sum = combined(&sharers, build_binary(b, OP_MUL, build_cast(b, local, DT_F32), weight), REDUCE_SUM);
    l->second = build_lse(b, peak, total);
    return build_soft_cast(b, build_where_else(b, any_sees, build_binary(b, OP_DIV, sum, total), 0), l->node->dtype);
}

/* The mask has keys, since it proves a window, and so hides the rows of the halo that lie outside the sequence. */
static int attention_with_halo(Local *l, const Halo *halo) {
    for (int i = 1; i <= 2; i++) {
        fill_padding(l, i, 1u << 2, 0);
        l->args[i] = with_halo_rows(halo, l->args[i], i);
    }
    for (int i = attend_operands(l->node).tensors; i < l->node->arg_count; i++)
        if (dim_along(l, i, SCORE_KEY) >= 0) l->args[i] = at_halo_keys(halo, l->args[i], dim_along(l, i, SCORE_KEY));
    if (l->node->op != OP_ATTEND_DKV) return as_it_is(l);
    l->shape = shape_of(l->b, l->args[1]);
    int dk = as_it_is(l);
    l->second = return_halo_rows(halo, build_second_result(l->b, dk), 2);
    return return_halo_rows(halo, dk, 1);
}

static int attention(Local *l) {
    bool of_keys = is_by_key(l->node->op);
    Cut queries = keep_balanced_order(l, false), keys = keep_balanced_order(l, true);
    static const int by_query[] = {0, 3, 4, 5};
    uint32_t summed = 1u << 2 | (whole_shape(l, 1)->dims[1] == 1) << 1;
    for (int i = 0; of_keys && i < COUNT(by_query); i++)
        fill_padding(l, by_query[i], summed, by_query[i] == 4 ? INFINITY : 0);
    const int numbers[] = {attend_operands(l->node).bias, attend_operands(l->node).weights};
    FOR_EACH_OF (operand, numbers, COUNT(numbers))
        if (of_keys && *operand) fill_padding(l, *operand, summed >> (SCORE_DIMS - whole_shape(l, *operand)->rank), 0);
    Halo halo;
    if (find_halo(l->p, l->shardings, l->index, &halo)) return attention_with_halo(l, &halo);
    Sharding of_k = sharding_at(l, 1), key_cuts = sharding_on(&of_k, 1u << 2);
    int sinks = attend_operands(l->node).sinks;
    if (sinks && key_cuts.count) { /* they count once, with the first keys */
        int is_first = build_with_integer(l->b, OP_EQ, rank_position(l->p, axes_of_cuts(&key_cuts)), 0);
        l->args[sinks] = build_where_else(l->b, is_first, l->args[sinks], -INFINITY);
    }
    int result = as_it_is(l);
    if (l->node->op == OP_ATTEND && key_cuts.count) result = combine_attention(l, result, &key_cuts);
    const Cut *order = of_keys ? &keys : &queries;
    if (!order->unit) return result;
    if (op_table[l->node->op].extra_results)
        l->second = reorder(l->p, l->second != NO_NODE ? l->second : build_second_result(l->b, result), order, true);
    return reorder(l->p, result, order, true);
}

/* Zeroes the padding of k in both operands and in their scales, which come from `scales` on. */
static void zero_padded_depth(Local *l, int scales) {
    for (int i = 0; i < l->node->arg_count; i++) {
        int side = i < scales ? i : i - scales;
        if (side < 2) fill_padding(l, i, side ? 1u << 1 : 1u << (whole_shape(l, i)->rank - 1), 0);
    }
}

static int block_product(Local *l) {
    zero_padded_depth(l, 2);
    return as_it_is(l);
}

/* route_rows does the rest. */
static int grouped(Local *l) {
    if (l->node->op == OP_GROUPED) zero_padded_depth(l, GROUPED_X_SCALES);
    fill_padding(l, GROUPED_GROUPS, ~0u, -1);
    Attrs attrs = *l->node->attrs;
    if (l->p->over_microbatches || !attrs.group.size) return as_it_is(l);
    Sharding rows = sharding_at(l, GROUPED_GROUPS);
    attrs.dims = set_of_axes(axes_of_cuts(&rows)) & set_of_axes(attrs.group.axes);
    attrs.sizes[0] = l->node->op == OP_GROUPED ? whole_shape(l, GROUPED_W)->dims[0] : l->node->shape.dims[0];
    return build_node(l->b, l->node->op, l->node->dtype, l->shape, l->node->arg_count, l->args, &attrs);
}

/* A user's kernel knows nothing of padding. It gets zeros, and must not have them in a sum. */
static int call(Local *l) {
    const Callee *callee = l->node->attrs->callee;
    uint32_t kept = factors_in(callee_result(callee, l->node->attrs->index));
    for (int i = 0; i < l->node->arg_count; i++) {
        Sharding sharding = sharding_at(l, i);
        const Shape *shape = whole_shape(l, i);
        for (int d = 0; d < shape->rank; d++) {
            int factor = (int)callee->tensors[i].factors[d];
            if (factor == FIXED_SIZE || kept >> factor & 1 ||
                padded_size(&sharding, d, shape->dims[d]) == shape->dims[d])
                continue;
            error_at(l->p->diag, l->node->pos,
                     "'%s' sums over '%s', whose %lld elements would be cut unevenly; take it out of 'sharded'",
                     l->node->name, callee->factors[factor], (long long)shape->dims[d]);
            return as_it_is(l);
        }
        fill_padding(l, i, ~0u, 0);
    }
    return as_it_is(l);
}

static int (*const by_op[OP_COUNT])(Local *) = {
    [OP_ORDER] = order,
    [OP_SLICE] = slice,
    [OP_PAD] = shifting,
    [OP_CONCAT] = shifting,
    [OP_DYNAMIC_SLICE] = slice,
    [OP_DYNAMIC_UPDATE] = dynamic_update,
    [OP_TAKE] = indexed,
    [OP_INDEX_ADD] = indexed,
    [OP_GATHER] = indexed,
    [OP_SCATTER] = indexed,
    [OP_SCATTER_ADD] = indexed,
    [OP_CONTRACT] = contraction,
    [OP_ATTEND] = attention,
    [OP_ATTEND_DQ] = attention,
    [OP_ATTEND_DKV] = attention,
    [OP_ATTEND_DBIAS] = attention,
    [OP_ATTEND_DBIAS_KEYS] = attention,
    [OP_CALL] = call,
    [OP_GROUPED] = grouped,
    [OP_GROUPED_OUTER] = grouped,
    [OP_BLOCK_PRODUCT] = block_product,
};

LocalResults local_op(Partitioner *p, const Shardings *shardings, int index, int *args) {
    const Node *node = graph_node(shardings->graph, index);
    Sharding sharding = sharding_under(shardings, index, RESULT);
    Local l = {p, &p->b, shardings, index, node, args, local_shape(&sharding, &node->shape), NO_NODE};
    int (*work)(Local *) = op_table[node->op].class == CLASS_REDUCTION ? reduction : by_op[node->op];
    int first = work ? work(&l) : as_it_is(&l);
    return (LocalResults){first, l.second};
}
