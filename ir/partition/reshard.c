/* From one sharding of a value to another. Each step is the first of a list that applies: those that shrink the block
 * come first and those that grow it last, so the whole tensor is not built on the way between two sharded forms.
 *
 * A collective moves digits of an index between the block and the ranks. Before it, the digits that are to be sent
 * become a leading dim of slots, one a member; after it, the slots that arrived go back to their places. Those are
 * views, but for the padding that an uneven dim gains or loses. */
#include "ir/cost.h"
#include "ir/partition/partitioner.h"

#include <assert.h>

typedef struct {
    Partitioner *p;
    const Reshard *request;
    int x;
    Sharding now;
} Walk;

/* Cuts in the order of the group's axes. */
typedef struct {
    int count;
    Cut cuts[MAX_AXES];
} CutList;

int communicate(Partitioner *p, Op op, int x, Shape shape, const Attrs *attrs, const char *why) {
    Graph *graph = p->b.graph;
    int result = build_node(&p->b, op, dtype_of(&p->b, x), shape, 1, &x, attrs);
    Node *node = graph_node(graph, result);
    node->why = arena_printf(graph->arena, "%s; a rank sends %lld bytes", why, (long long)node_bytes_sent(graph, node));
    return result;
}

int reduce_across(Partitioner *p, int x, AxisList axes, ReduceOp reduce, const char *why) {
    Builder *b = &p->b;
    Attrs attrs = {.reduce = reduce};
    if (!p->over_microbatches) {
        attrs.group = group_over(&b->graph->mesh, axes);
        return communicate(p, OP_ALL_REDUCE, x, shape_of(b, x), &attrs, why);
    }
    Dtype dtype = dtype_of(b, x);
    if (dtype_is_half(dtype)) x = build_cast(b, x, DT_F32);
    return build_soft_cast(b, build_node(b, OP_ACCUMULATE, dtype_of(b, x), shape_of(b, x), 1, &x, &attrs), dtype);
}

static int64_t block_size(const Walk *walk, int dim) {
    return local_size(&walk->now, dim, walk->request->shape.dims[dim]);
}

/* `shape` with its dim split into what is outside a run, if anything is, and the run. Returns the run's dim. */
static int split_runs(Shape *shape, int dim, int64_t run) {
    int64_t outer = shape->dims[dim] / run;
    shape->dims[dim] = run;
    if (outer > 1) *shape = shape_insert(*shape, dim, outer);
    return dim + (outer > 1);
}

/* Readies the block's dim, which is dim `at` of x, for one more cut. Returns the cut's stride in it. */
static int64_t prepare_cut(Walk *walk, const Cut *cut, int at) {
    int64_t stride = local_stride(&walk->now, cut);
    sharding_add(&walk->now, *cut);
    walk->x = build_fill_out(&walk->p->b, walk->x, at, block_size(walk, cut->dim) * cut->size);
    return stride;
}

static void balance(Walk *walk, const CutList *list, bool back) {
    FOR_EACH_OF (cut, list->cuts, list->count)
        if (cut->unit) walk->x = reorder(walk->p, walk->x, cut, back);
}

/* The block as [slots, ...], with the digits of these cuts in the slots. */
static void to_slots(Walk *walk, const CutList *list) {
    Builder *b = &walk->p->b;
    balance(walk, list, false);
    if (!list->count) walk->x = build_reshape(b, walk->x, shape_insert(shape_of(b, walk->x), 0, 1));
    for (int i = 0; i < list->count; i++) {
        const Cut *cut = &list->cuts[i];
        int slotted = i > 0, at = cut->dim + slotted;
        int64_t stride = prepare_cut(walk, cut, at);
        Shape after = shape_with(shape_of(b, walk->x), at, block_size(walk, cut->dim)), split = after;
        int digit = split_runs(&split, at, stride);
        int x = build_move_dim(b, build_reshape(b, walk->x, shape_insert(split, digit, cut->size)), digit, slotted);
        after = slotted ? shape_with(after, 0, after.dims[0] * cut->size) : shape_insert(after, 0, cut->size);
        walk->x = build_reshape(b, x, after);
    }
}

static void from_slots(Walk *walk, const CutList *list) {
    Builder *b = &walk->p->b;
    if (!list->count) walk->x = build_reshape(b, walk->x, shape_remove(shape_of(b, walk->x), 0));
    for (int i = list->count - 1; i >= 0; i--) {
        const Cut *cut = &list->cuts[i];
        int slotted = i > 0, at = cut->dim + slotted;
        sharding_remove(&walk->now, cut);
        Shape rest = shape_of(b, walk->x);
        rest = slotted ? shape_with(rest, 0, rest.dims[0] / cut->size) : shape_remove(rest, 0);
        Shape split = rest;
        int digit = split_runs(&split, at, local_stride(&walk->now, cut));
        int x = build_move_dim(b, build_reshape(b, walk->x, shape_insert(split, slotted, cut->size)), slotted, digit);
        x = build_reshape(b, x, shape_with(rest, at, rest.dims[at] * cut->size));
        walk->x = build_resize(b, x, at, block_size(walk, cut->dim));
    }
    balance(walk, list, true);
}

static AxisList axes_of_list(const CutList *list) {
    AxisList axes = {0};
    for (int i = 0; i < list->count; i++) axes.axes[axes.count++] = (int8_t)list->cuts[i].axis;
    return axes;
}

static void through_slots(Walk *walk, Op op, const CutList *gained, const CutList *lost) {
    Partitioner *p = walk->p;
    Attrs attrs = {.group = group_over(&p->b.graph->mesh, axes_of_list(gained->count ? gained : lost))};
    to_slots(walk, gained);
    Shape shape = shape_with(shape_of(&p->b, walk->x), 0, lost->count ? attrs.group.size : 1);
    walk->x = p->over_microbatches ? build_node(&p->b, OP_COLLECT, dtype_of(&p->b, walk->x), shape, 1, &walk->x, NULL)
                                   : communicate(p, op, walk->x, shape, &attrs, walk->request->why);
    from_slots(walk, lost);
}

static bool is_partial(const Sharding *sharding, int axis) { return sharding->partial >> axis & 1; }
static bool is_free(const Walk *walk, int axis) {
    return !is_partial(&walk->now, axis) && !sharding_cut_of(&walk->now, axis);
}

#define FOR_EACH_CUT(cut, sharding) FOR_EACH_OF (cut, (sharding).cuts, (sharding).count)

static bool slice(Walk *walk) {
    Builder *b = &walk->p->b;
    FOR_EACH_CUT (cut, walk->request->to) {
        if (!is_free(walk, cut->axis) || !sharding_admits(&walk->now, cut)) continue;
        if (cut->unit) walk->x = reorder(walk->p, walk->x, cut, false);
        int64_t stride = prepare_cut(walk, cut, cut->dim);
        Shape after = shape_with(shape_of(b, walk->x), cut->dim, block_size(walk, cut->dim)), split = after;
        int run = split_runs(&split, cut->dim, stride);
        int x = build_reshape(b, walk->x, shape_with(split, run, stride * cut->size));
        if (walk->p->over_microbatches) {
            x = build_node(b, OP_MICROBATCH, dtype_of(b, x), split, 1, &x, &(Attrs){.dim = run});
        } else {
            int position = rank_position(walk->p, axes_of_set(1u << cut->axis));
            if (stride * cut->size > INT32_MAX) position = build_cast(b, position, DT_I64);
            x = build_dynamic_slice(b, x, build_with_integer(b, OP_MUL, position, stride), run, stride);
        }
        walk->x = build_reshape(b, x, after);
        return true;
    }
    return false;
}

static bool reduce_scatter(Walk *walk) {
    CutList gained = {0};
    FOR_EACH_CUT (cut, walk->request->to) {
        if (!is_partial(&walk->now, cut->axis) || !sharding_admits(&walk->now, cut)) continue;
        gained.cuts[gained.count++] = *cut;
        walk->now.partial &= ~(1u << cut->axis);
    }
    if (gained.count) through_slots(walk, OP_REDUCE_SCATTER, &gained, &(CutList){0});
    return gained.count;
}

static bool all_reduce_over(Walk *walk, AxisSet axes) {
    if (!axes) return false;
    walk->x = reduce_across(walk->p, walk->x, axes_of_set(axes), REDUCE_SUM, walk->request->why);
    walk->x = build_soft_cast(&walk->p->b, walk->x, walk->request->dtype);
    walk->now.partial &= ~axes;
    return true;
}

static bool all_reduce(Walk *walk) {
    AxisSet axes = walk->now.partial & ~walk->request->to.partial;
    FOR_EACH_CUT (cut, walk->request->to) axes &= ~(1u << cut->axis);
    return all_reduce_over(walk, axes);
}

/* Sums that were to be scattered, but whose cuts do not fit the blocks. */
static bool all_reduce_rest(Walk *walk) {
    return all_reduce_over(walk, walk->now.partial & ~walk->request->to.partial);
}

static bool permute(Walk *walk) {
    const Sharding *to = &walk->request->to;
    if (walk->now.count != to->count) return false;
    bool moves = false;
    for (int i = 0; i < to->count; i++) {
        Cut cut = walk->now.cuts[i];
        if (cut_equal(&cut, &to->cuts[i])) continue;
        if (cut.unit || cut.size != to->cuts[i].size || !sharding_cut_of(to, cut.axis)) return false;
        cut.axis = to->cuts[i].axis;
        if (!cut_equal(&cut, &to->cuts[i])) return false;
        moves = true;
    }
    if (!moves) return false;
    walk->x = permute_blocks(walk->p, walk->x, &walk->now, to, walk->request->why);
    memcpy(walk->now.cuts, to->cuts, sizeof(Cut) * (size_t)to->count);
    return true;
}

static bool all_to_all(Walk *walk) {
    CutList gained = {0}, lost = {0};
    FOR_EACH_CUT (cut, walk->request->to) {
        const Cut *old = sharding_cut_of(&walk->now, cut->axis);
        if (!old || cut_equal(old, cut) || !sharding_admits(&walk->now, cut)) continue;
        gained.cuts[gained.count++] = *cut;
        lost.cuts[lost.count++] = *old;
    }
    if (gained.count) through_slots(walk, OP_ALL_TO_ALL, &gained, &lost);
    return gained.count;
}

static bool exchange(Walk *walk) {
    for (int dim = 0; dim < walk->request->shape.rank; dim++) {
        Sharding from = sharding_on(&walk->now, 1u << dim), to = {0};
        FOR_EACH_CUT (cut, walk->request->to)
            if (cut->dim == dim && (is_free(walk, cut->axis) || sharding_cut_of(&from, cut->axis)))
                sharding_add(&to, *cut);
        if (!from.count || sharding_refines(&from, &to) || from.cuts[0].unit || to.cuts[0].unit) continue;
        int x = exchange_dim(walk->p, walk->x, dim, walk->request->shape.dims[dim], &from, &to, walk->request->why);
        if (x == NO_NODE) continue;
        walk->x = x;
        FOR_EACH_CUT (cut, from) sharding_remove(&walk->now, cut);
        FOR_EACH_CUT (cut, to) sharding_add(&walk->now, *cut);
        return true;
    }
    return false;
}

static bool all_gather(Walk *walk) {
    const Sharding *to = &walk->request->to;
    CutList lost = {0};
    FOR_EACH_CUT (cut, walk->now)
        if (!sharding_cut_of(to, cut->axis) && !is_partial(to, cut->axis)) lost.cuts[lost.count++] = *cut;
    if (lost.count) through_slots(walk, OP_ALL_GATHER, &(CutList){0}, &lost);
    return lost.count;
}

/* A block is an addend of the whole, with zeros for the other blocks. */
static bool zero_fill(Walk *walk) {
    Builder *b = &walk->p->b;
    FOR_EACH_CUT (cut, walk->now) {
        if (!is_partial(&walk->request->to, cut->axis)) continue;
        CutList lost = {1, {*cut}};
        to_slots(walk, &(CutList){0});
        int slots = build_along(b, build_iota(b, DT_I32, SHAPE(cut->size), 0), 0, shape_of(b, walk->x).rank);
        int own = build_binary(b, OP_EQ, slots, rank_position(walk->p, axes_of_list(&lost)));
        walk->x = build_where_else(b, own, walk->x, -0.0);
        walk->now.partial |= 1u << cut->axis;
        from_slots(walk, &lost);
        return true;
    }
    return false;
}

/* Cuts that each wait for another's place: the one over the fewest ranks gives way, and is sliced again later. */
static bool make_way(Walk *walk) {
    const Cut *least = NULL;
    FOR_EACH_CUT (cut, walk->now)
        if (!sharding_has(&walk->request->to, cut) && (!least || cut->size < least->size)) least = cut;
    if (least) through_slots(walk, OP_ALL_GATHER, &(CutList){0}, &(CutList){1, {*least}});
    return least;
}

/* The first rank's addend is the value, and the others' are zero. */
static bool keep_on_first(Walk *walk) {
    Builder *b = &walk->p->b;
    AxisSet axes = walk->request->to.partial & ~walk->now.partial;
    if (!axes) return false;
    walk->x =
        build_where_else(b, build_with_integer(b, OP_EQ, rank_position(walk->p, axes_of_set(axes)), 0), walk->x, -0.0);
    walk->now.partial |= axes;
    return true;
}

static bool (*const steps[])(Walk *) = {slice,    reduce_scatter, all_reduce, permute,  all_to_all,   all_reduce_rest,
                                        exchange, all_gather,     zero_fill,  make_way, keep_on_first};

int reshard(Partitioner *p, int x, const Reshard *request) {
    Walk walk = {p, request, x, request->from};
    for (int i = 0; !sharding_equal(&walk.now, &request->to); i = steps[i](&walk) ? 0 : i + 1) assert(i < COUNT(steps));
    return walk.x;
}
