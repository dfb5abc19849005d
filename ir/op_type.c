/* Types. infer_type checks the operands' number and dtypes against the op's row, starts the node off with the type of
 * its first value operand, and leaves the rest to the row's rule. */
#include "ir/op_type.h"

#include "ir/attention.h"
#include "ir/callee.h"

#include <string.h>

#define WRONG(...) arena_printf(graph->arena, __VA_ARGS__)
#define OP_NAME (op_table[node->op].name)
#define SHAPE(i) (&graph_arg(graph, node, i)->shape)
#define SHOWN(i) described_value(graph, graph_arg(graph, node, i))
#define RULE(name) const char *type_##name(__attribute__((unused)) const Graph *graph, Node *node)

const char *described_value(const Graph *graph, const Node *value) {
    const char *type = WRONG("%s%s", dtype_name(value->dtype), shape_text(graph->arena, &value->shape));
    if (value->op == OP_CONSTANT && value->attrs->literal) return WRONG("a number (%s)", type);
    return WRONG("'%s' (%s)", value->name ? value->name : "?", type);
}

bool broadcast_with(Shape *shape, const Shape *other) {
    Shape wide = other->rank > shape->rank ? *other : *shape;
    for (int back = 1; back <= min64(shape->rank, other->rank); back++) {
        int64_t a = shape->dims[shape->rank - back], b = other->dims[other->rank - back];
        if (a != b && a != 1 && b != 1) return false;
        wide.dims[wide.rank - back] = max64(a, b);
    }
    *shape = wide;
    return true;
}

static bool broadcasts_to(const Shape *from, const Shape *to) {
    Shape wide = *to;
    return broadcast_with(&wide, from) && shape_equal(&wide, to);
}

static bool equal_but_for(int dim, const Shape *a, const Shape *b) {
    Shape copy = *a;
    copy.dims[dim] = b->dims[dim];
    return shape_equal(&copy, b);
}

static Shape without_last(const Shape *shape, int count) {
    Shape rest = *shape;
    rest.rank -= count;
    return rest;
}

static int64_t from_end(const Shape *shape, int back) { return shape->dims[shape->rank - back]; }

char operand_role(Op op, int i) {
    const char *roles = op_table[op].operands;
    int count = (int)strlen(roles);
    if (count && roles[count - 1] == '*' && i >= count - 1) i = count - 2;
    return (char)(i < count ? roles[i] | 0x20 : 0);
}

static const char *dtypes_text(DtypeSet set) {
    if (set == BOOLS) return "bool";
    if (set == (BOOLS | FLOATS)) return "bool, f32, bf16 or f16";
    if (set == FP8) return "fp8";
    if (set == INDICES) return "i32 or i64";
    if (set == INTEGERS) return "integers";
    if (!(set & FLOATS)) return "i32";
    if (!(set & INTEGERS)) return set & 1 << DT_F16 ? "f32, bf16 or f16" : "f32";
    return set & BOOLS ? "f32, bf16, f16, integers or bool" : "f32, bf16, f16 or integers";
}

static const char *check_count(const Graph *graph, const Node *node) {
    const char *roles = op_table[node->op].operands;
    int least = (int)strspn(roles, "vibfqx"), most = (int)strlen(roles), count = node->arg_count;
    if (count >= least && (!count || operand_role(node->op, count - 1))) return NULL;
    if (strchr(roles, '*')) return WRONG("%s needs at least one operand", OP_NAME);
    if (least < most) return WRONG("%s takes %d to %d operands, not %d", OP_NAME, least, most, count);
    return WRONG("%s takes %d operand%s, not %d", OP_NAME, least, least == 1 ? "" : "s", count);
}

static const char *check_dtypes(const Graph *graph, const Node *node, int *first_value) {
    for (int i = 0; i < node->arg_count; i++) {
        char role = operand_role(node->op, i);
        Dtype dtype = graph_arg(graph, node, i)->dtype;
        DtypeSet set = role == 'v'   ? op_table[node->op].dtypes
                       : role == 'i' ? INDICES
                       : role == 'b' ? BOOLS
                       : role == 'm' ? BOOLS | FLOATS
                       : role == 'f' ? 1 << DT_F32
                       : role == 'q' ? FP8
                                     : ANY_DTYPE;
        if (!(set >> dtype & 1))
            return WRONG("%s needs %s as operand %d, not %s; cast it", OP_NAME, dtypes_text(set), i + 1, SHOWN(i));
        if (role != 'v') continue;
        if (*first_value < 0) *first_value = i;
        if (dtype != graph_arg(graph, node, *first_value)->dtype)
            return WRONG("%s needs operands of one dtype, not %s and %s; cast one", OP_NAME, SHOWN(*first_value),
                         SHOWN(i));
    }
    return NULL;
}

const char *infer_type(const Graph *graph, Node *node) {
    static const Attrs no_attrs;
    const OpInfo *info = &op_table[node->op];
    AttributeSet stated = info->needs | info->takes;
    int first = -1;
    const char *wrong = check_count(graph, node);
    if (wrong || (wrong = check_dtypes(graph, node, &first))) return wrong;
    if (!node->attrs) node->attrs = &no_attrs;
    int dim = node->attrs->dim;
    if (node->arg_count) {
        const Node *like = graph_arg(graph, node, first < 0 ? 0 : first);
        if (stated & (ATTR(DIM) | ATTR(SIZE) | ATTR(SPLIT_DIM)) && (dim < 0 || dim >= like->shape.rank))
            return WRONG("%s has no dim %d", described_value(graph, like), dim);
        int64_t size = node->shape.dims[dim];
        if (!(stated & ATTR(DTYPE))) node->dtype = like->dtype;
        if (!(stated & ATTR(SHAPE))) node->shape = like->shape;
        if (stated & (ATTR(STOP) | ATTR(AFTER) | ATTR(SIZE))) node->shape.dims[dim] = size;
    }
    if ((wrong = info->type(graph, node))) return wrong;
    for (int d = node->shape.rank; d < MAX_DIMS; d++) node->shape.dims[d] = 0;
    return NULL;
}

RULE(plain) {
    for (int d = 0; d < node->shape.rank; d++)
        if (node->shape.dims[d] < 1) return WRONG("the result %s is empty", shape_text(graph->arena, &node->shape));
    return NULL;
}

RULE(iota) {
    if (!(NUMBERS >> node->dtype & 1)) return WRONG("iota makes %s", dtypes_text(NUMBERS));
    return node->attrs->dim < node->shape.rank ? type_plain(graph, node) : "iota's dim is not in its shape";
}

RULE(index_scalar) {
    node->dtype = DT_I32;
    node->shape.rank = 0;
    return NULL;
}

RULE(elementwise) {
    for (int i = 0; i < node->arg_count; i++)
        for (int j = 0; !broadcast_with(&node->shape, SHAPE(i)); j++) {
            Shape pair = *SHAPE(j);
            if (!broadcast_with(&pair, SHAPE(i)))
                return WRONG("%s cannot broadcast %s with %s; reshape or transpose one so that their last dims match",
                             OP_NAME, SHOWN(i < j ? i : j), SHOWN(i < j ? j : i));
        }
    return NULL;
}

RULE(comparison) {
    node->dtype = DT_BOOL;
    return type_elementwise(graph, node);
}

RULE(key) {
    node->dtype = node->dtype == DT_F32 ? DT_I32 : DT_F32;
    return NULL;
}

RULE(philox) {
    node->dtype = DT_I64;
    return type_elementwise(graph, node);
}

RULE(random) {
    node->dtype = node->attrs->distribution == RANDOM_BITS ? DT_I64 : DT_F32;
    for (int i = 0; i < 2; i++)
        if (!broadcasts_to(SHAPE(i), &node->shape))
            return WRONG("the %s %s must broadcast to %s", i ? "stream" : "seed", SHOWN(i),
                         shape_text(graph->arena, &node->shape));
    return type_plain(graph, node);
}

RULE(sort) {
    int dim = node->attrs->dim;
    if (node->op == OP_ARGSORT) node->dtype = DT_I64;
    if (node->op == OP_ORDER && (graph_arg(graph, node, 1)->dtype != DT_I32 || !shape_equal(SHAPE(0), SHAPE(1))))
        return WRONG("%s cannot be the positions of %s", SHOWN(1), SHOWN(0));
    if (SHAPE(0)->dims[dim] > INT32_MAX)
        return WRONG("dim %d of %s is past the limit of 2^31 - 1 for a sort", dim, SHOWN(0));
    if (node->shape.dims[dim] <= SHAPE(0)->dims[dim]) return type_plain(graph, node);
    return WRONG("%s cannot keep %lld elements of dim %d of %s", OP_NAME, (long long)node->shape.dims[dim], dim,
                 SHOWN(0));
}

RULE(clamp) { return node->attrs->has_min || node->attrs->has_max ? NULL : "clamp needs 'min', 'max' or both"; }

RULE(reduction) {
    const Shape *x = SHAPE(0);
    uint32_t dims = node->attrs->dims;
    if (dims >> x->rank) return WRONG("%s reduces a dim that %s lacks", OP_NAME, SHOWN(0));
    if (node->arg_count > 1 && !broadcasts_to(SHAPE(1), x))
        return WRONG("the mask %s does not fit %s", SHOWN(1), SHOWN(0));
    node->shape.rank = 0;
    for (int d = 0; d < x->rank; d++)
        if (!(dims >> d & 1) || node->attrs->keepdim)
            node->shape.dims[node->shape.rank++] = dims >> d & 1 ? 1 : x->dims[d];
    if (node->op != OP_ARGMAX && node->op != OP_ARGMIN) return NULL;
    node->dtype = DT_I64;
    return __builtin_popcount(dims) == 1 ? NULL : WRONG("%s reduces one dim", OP_NAME);
}

RULE(result) {
    const Node *source = graph_arg(graph, node, 0);
    if (source->op == OP_CALL) return type_of_call(graph, source, node->attrs->index, node);
    if (node->attrs->index < 1 || node->attrs->index > op_table[source->op].extra_results)
        return WRONG("%s has no result %d", SHOWN(0), node->attrs->index);
    if (source->op == OP_ARGMAX) node->dtype = graph_arg(graph, source, 0)->dtype;
    if (source->op == OP_ORDER) node->dtype = DT_I32;
    if (source->op == OP_ATTEND_DKV) node->shape = graph_arg(graph, source, 2)->shape;
    if (source->op == OP_ATTEND) node->dtype = DT_F32, node->shape.dims[3] = 2;
    return NULL;
}

RULE(norm) {
    if (!node->shape.rank) return WRONG("%s needs at least one dim, not %s", OP_NAME, SHOWN(0));
    for (int i = 1; i < node->arg_count; i++)
        if (SHAPE(i)->rank != 1 || SHAPE(i)->dims[0] != from_end(SHAPE(0), 1))
            return WRONG("%s of %s needs a %s of shape [%lld], not %s", OP_NAME, SHOWN(0), i == 1 ? "weight" : "bias",
                         (long long)from_end(SHAPE(0), 1), SHOWN(i));
    return NULL;
}

RULE(cross_entropy) {
    if (!node->shape.rank) return WRONG("cross_entropy needs logits of at least one dim, not %s", SHOWN(0));
    node->dtype = DT_F32;
    node->shape.rank--;
    if (shape_equal(&node->shape, SHAPE(1))) return NULL;
    return WRONG("cross_entropy of %s needs labels of shape %s, not %s", SHOWN(0),
                 shape_text(graph->arena, &node->shape), SHOWN(1));
}

RULE(grad) {
    for (int i = 0; i < 2; i++) {
        Dtype dtype = graph_arg(graph, node, i)->dtype;
        if (dtype_is_fp8(dtype)) return WRONG("%s has no gradient, as no fp8 value has", SHOWN(i));
        if (!dtype_is_float(dtype)) return WRONG("%s has no gradient: only floats have one", SHOWN(i));
    }
    node->dtype = graph_arg(graph, node, 1)->dtype;
    node->shape = *SHAPE(1);
    if (node->arg_count < 3 || shape_equal(SHAPE(0), SHAPE(2))) return NULL;
    return WRONG("grad of %s needs a dy of the same shape, not %s", SHOWN(0), SHOWN(2));
}

RULE(reshape) {
    int64_t elements = 1;
    bool overflow = false;
    for (int d = 0; d < node->shape.rank; d++)
        overflow |= __builtin_mul_overflow(elements, node->shape.dims[d], &elements);
    if (!overflow && elements == shape_elements(SHAPE(0))) return type_plain(graph, node);
    return WRONG("cannot reshape %s, of %lld elements, to %s; one size may be -1, for whatever is left", SHOWN(0),
                 (long long)shape_elements(SHAPE(0)), shape_text(graph->arena, &node->shape));
}

RULE(transpose) {
    uint32_t seen = 0;
    for (int d = 0; d < node->shape.rank; d++) {
        int from = (unsigned char)node->attrs->perm[d];
        if (from >= node->shape.rank || seen >> from & 1)
            return WRONG("'perm' must name each dim of %s once", SHOWN(0));
        seen |= 1u << from;
        node->shape.dims[d] = SHAPE(0)->dims[from];
    }
    return NULL;
}

RULE(expand) {
    if (broadcasts_to(SHAPE(0), &node->shape)) return type_plain(graph, node);
    return WRONG("cannot expand %s to %s; only dims of size 1 and new leading dims can grow", SHOWN(0),
                 shape_text(graph->arena, &node->shape));
}

RULE(slice) {
    const Attrs *attrs = node->attrs;
    int64_t size = node->shape.dims[attrs->dim];
    if (size < 1) return WRONG("the slice of %s along dim %d is empty", SHOWN(0), attrs->dim);
    if (attrs->start >= 0 && attrs->step >= 1 && attrs->start + (size - 1) * attrs->step < SHAPE(0)->dims[attrs->dim])
        return NULL;
    return WRONG("the slice is not within %s", SHOWN(0));
}

RULE(concat) {
    int dim = node->attrs->dim;
    for (int i = 1; i < node->arg_count; i++) {
        if (!equal_but_for(dim, SHAPE(0), SHAPE(i)))
            return WRONG("concat along dim %d needs the other dims equal, unlike %s and %s", dim, SHOWN(0), SHOWN(i));
        if (__builtin_add_overflow(node->shape.dims[dim], SHAPE(i)->dims[dim], &node->shape.dims[dim]))
            return "the result's size overflows";
    }
    return NULL;
}

RULE(pad) {
    int dim = node->attrs->dim;
    bool fits = node->attrs->start >= 0 && node->attrs->start + SHAPE(0)->dims[dim] <= node->shape.dims[dim];
    return fits ? NULL : "pad cannot shorten a dim; use slice";
}

static const char *check_window(const Graph *graph, const Node *node, int64_t size) {
    int start = node->arg_count - 1, dim = node->attrs->dim;
    if (SHAPE(start)->rank) return WRONG("%s needs a start of shape [], not %s", OP_NAME, SHOWN(start));
    if (size >= 1 && size <= SHAPE(0)->dims[dim]) return NULL;
    return WRONG("a window of %lld does not fit dim %d of %s", (long long)size, dim, SHOWN(0));
}

RULE(dynamic_slice) { return check_window(graph, node, node->shape.dims[node->attrs->dim]); }

RULE(dynamic_update) {
    int dim = node->attrs->dim;
    if (equal_but_for(dim, SHAPE(0), SHAPE(1))) return check_window(graph, node, SHAPE(1)->dims[dim]);
    return WRONG("the update %s must match %s in every dim but %d", SHOWN(1), SHOWN(0), dim);
}

RULE(take) {
    const Shape *x = SHAPE(0), *indices = SHAPE(1);
    if (x->rank - 1 + indices->rank > MAX_DIMS) return "the result has too many dims";
    node->shape.rank = node->attrs->dim;
    for (int d = 0; d < indices->rank; d++) node->shape.dims[node->shape.rank++] = indices->dims[d];
    for (int d = node->attrs->dim + 1; d < x->rank; d++) node->shape.dims[node->shape.rank++] = x->dims[d];
    return NULL;
}

RULE(index_add) {
    Node taken = *node;
    const char *wrong = type_take(graph, &taken);
    if (wrong || shape_equal(&taken.shape, SHAPE(2))) return wrong;
    return WRONG("index_add of %s at %s needs a src of shape %s, not %s", SHOWN(0), SHOWN(1),
                 shape_text(graph->arena, &taken.shape), SHOWN(2));
}

static const char *check_along_axis(const Graph *graph, const Node *node) {
    if (equal_but_for(node->attrs->dim, SHAPE(0), SHAPE(1))) return NULL;
    return WRONG("the indices %s must match %s in every dim but %d", SHOWN(1), SHOWN(0), node->attrs->dim);
}

RULE(gather) {
    node->shape = *SHAPE(1);
    return check_along_axis(graph, node);
}

RULE(scatter) {
    const char *wrong = check_along_axis(graph, node);
    if (wrong || shape_equal(SHAPE(1), SHAPE(2))) return wrong;
    return WRONG("%s at %s needs a src of that shape, not %s", OP_NAME, SHOWN(1), SHOWN(2));
}

static const char *check_product_dtype(const Graph *graph, const Node *node) {
    return FLOATS >> node->dtype & 1 ? NULL : WRONG("the dtype of %s must be %s", OP_NAME, dtypes_text(FLOATS));
}

RULE(einsum) {
    const Contraction *spec = node->attrs->contraction;
    int64_t sizes[INT8_MAX + 1] = {0};
    for (int d = 0; d < SHAPE(0)->rank; d++) sizes[spec->a[d]] = SHAPE(0)->dims[d];
    for (int d = 0; d < SHAPE(1)->rank; d++) {
        if (sizes[spec->b[d]] && sizes[spec->b[d]] != SHAPE(1)->dims[d])
            return WRONG("%s and %s differ in a dim that they share: %lld against %lld", SHOWN(0), SHOWN(1),
                         (long long)sizes[spec->b[d]], (long long)SHAPE(1)->dims[d]);
        sizes[spec->b[d]] = SHAPE(1)->dims[d];
    }
    node->shape.rank = (unsigned char)spec->result_rank;
    for (int d = 0; d < node->shape.rank; d++)
        if (!(node->shape.dims[d] = sizes[spec->result[d]])) return "the result has a letter that no operand has";
    return check_product_dtype(graph, node);
}

RULE(contract) {
    const Contraction *spec = node->attrs->contraction;
    Dtype a = graph_arg(graph, node, 0)->dtype, b = graph_arg(graph, node, 1)->dtype;
    bool scaled = node->arg_count == 4 && dtype_is_fp8(a) && dtype_is_fp8(b);
    if (!scaled && (node->arg_count != 2 || a != b || !(FLOATS >> a & 1)))
        return WRONG("cannot contract %s with %s: it takes floats of one dtype, or fp8 and scales", SHOWN(0), SHOWN(1));
    const int8_t *terms[] = {spec->a, spec->b, spec->result};
    int ranks[] = {SHAPE(0)->rank, SHAPE(1)->rank, spec->result_rank}, places[INT8_MAX + 1] = {0};
    for (int t = 0; t < 3; t++)
        for (int d = 0; d < ranks[t]; d++) {
            if (places[terms[t][d]] >> t & 1) return "a label is twice in one term";
            places[terms[t][d]] |= 1 << t;
        }
    for (int label = 0; label < COUNT(places); label++)
        if (__builtin_popcount((unsigned)places[label]) == 1) return "a label is in only one term";
    if (spec->extent.total && places[spec->extent_label] != 3) return "the extent's label is not contracted";
    const char *wrong = type_einsum(graph, node);
    for (int i = 2; i < node->arg_count && !wrong; i++)
        if (!broadcasts_to(SHAPE(i), &node->shape)) return WRONG("the scale %s does not fit the result", SHOWN(i));
    return wrong;
}

RULE(matmul) {
    const Shape *a = SHAPE(0), *b = SHAPE(1);
    if (a->rank < 2 || b->rank < 2) return WRONG("%s needs 2 or more dims, not %s", OP_NAME, SHOWN(a->rank >= 2));
    if (from_end(a, 1) != from_end(b, 2))
        return WRONG("%s of %s and %s: the inner sizes %lld and %lld differ%s", OP_NAME, SHOWN(0), SHOWN(1),
                     (long long)from_end(a, 1), (long long)from_end(b, 2),
                     from_end(a, 1) == from_end(b, 1) ? "; transpose the second, or use linear" : "");
    Shape batch = without_last(b, 2);
    node->shape = without_last(a, 2);
    if (!broadcast_with(&node->shape, &batch))
        return WRONG("%s cannot broadcast the leading dims of %s and %s", OP_NAME, SHOWN(0), SHOWN(1));
    node->shape.dims[node->shape.rank++] = from_end(a, 2);
    node->shape.dims[node->shape.rank++] = from_end(b, 1);
    return check_product_dtype(graph, node);
}

RULE(linear) {
    const Shape *x = SHAPE(0), *w = SHAPE(1);
    if (!x->rank) return WRONG("linear needs an x of at least one dim, not %s", SHOWN(0));
    if (w->rank != 2 || w->dims[1] != from_end(x, 1))
        return WRONG("linear of %s needs a weight of shape [N, %lld], not %s%s", SHOWN(0), (long long)from_end(x, 1),
                     SHOWN(1), w->rank == 2 && w->dims[0] == from_end(x, 1) ? "; transpose it, or use matmul" : "");
    if (node->arg_count > 2 && (SHAPE(2)->rank != 1 || SHAPE(2)->dims[0] != w->dims[0]))
        return WRONG("linear with %s needs a bias of shape [%lld], not %s", SHOWN(1), (long long)w->dims[0], SHOWN(2));
    node->shape.dims[x->rank - 1] = w->dims[0];
    return check_product_dtype(graph, node);
}

RULE(scaled_matmul) {
    const char *wrong = type_matmul(graph, node);
    return wrong ? wrong : check_scales(graph, node, 2);
}

/* The operands after q, k and v. */
static const char *check_attention_extras(const Graph *graph, const Node *node) {
    const int64_t *q = SHAPE(0)->dims, keys = SHAPE(1)->dims[2];
    Shape rows = {3, {q[0], q[1], q[2]}}, scores = {4, {q[0], q[1], q[2], keys}}, out = scores;
    out.dims[3] = SHAPE(2)->dims[3];
    AttendOperands at = attend_operands(node);
    if (node->arg_count != at.count) return "the operands do not match the attributes";
    if (at.tensors == 6 && !(shape_equal(SHAPE(3), &out) && shape_equal(SHAPE(4), &(Shape){4, {q[0], q[1], q[2], 2}}) &&
                             shape_equal(SHAPE(5), &rows)))
        return WRONG("%s, %s and %s do not fit %s", SHOWN(3), SHOWN(4), SHOWN(5), SHOWN(0));
    for (int i = at.tensors; i < at.count; i++) {
        DtypeSet dtype = 1 << graph_arg(graph, node, i)->dtype;
        if (i == at.query_positions || i == at.key_positions) {
            if (dtype != 1 << DT_I32 || !shape_equal(SHAPE(i), &(Shape){1, {i == at.key_positions ? keys : q[2]}}))
                return WRONG("%s cannot be the positions of %s", SHOWN(i), SHOWN(i == at.key_positions));
        } else if (i == at.sinks) {
            if (!(dtype & FLOATS) || !shape_equal(SHAPE(i), &(Shape){1, {q[1]}}))
                return WRONG("the sinks %s must be one float for each of %lld heads", SHOWN(i), (long long)q[1]);
        } else if (!(dtype & (i == at.mask ? BOOLS : i == at.bias ? FLOATS : i == at.bins ? INTEGERS : 1 << DT_F32))) {
            return WRONG("%s has the wrong dtype for its place", SHOWN(i));
        } else if (!broadcasts_to(SHAPE(i), &scores)) {
            return WRONG("the mask %s must broadcast to %s", SHOWN(i), shape_text(graph->arena, &scores));
        }
    }
    return NULL;
}

RULE(attention) {
    const Shape *q = SHAPE(0), *k = SHAPE(1), *v = SHAPE(2);
    for (int i = 0; i < 3; i++)
        if (SHAPE(i)->rank != 4) return WRONG("attention needs [batch, heads, sequence, size], not %s", SHOWN(i));
    if (q->dims[0] != k->dims[0] || q->dims[3] != k->dims[3])
        return WRONG("attention needs q and k of one batch and head size, unlike %s and %s", SHOWN(0), SHOWN(1));
    if (q->dims[1] % k->dims[1]) return WRONG("the heads of %s are not a multiple of those of %s", SHOWN(0), SHOWN(1));
    if (!equal_but_for(3, k, v))
        return WRONG("attention needs k and v equal in their first three dims, unlike %s and %s", SHOWN(1), SHOWN(2));
    int64_t width = sums_in_bins(node->op)                              ? node->shape.dims[3]
                    : node->op == OP_ATTEND || node->op == OP_ATTENTION ? v->dims[3]
                                                                        : q->dims[3];
    if (sums_in_bins(node->op) && (width < 1 || width > MAX_ATTENTION_BINS)) return "it has too many bins, or none";
    if (sums_in_bins(node->op)) node->dtype = DT_F32;
    node->shape = is_by_key(node->op) ? *k : *q;
    node->shape.dims[3] = width;
    return check_attention_extras(graph, node);
}

RULE(collective) {
    const Attrs *attrs = node->attrs;
    int members = attrs->group.size;
    if (members < 1 || (!attrs->group.ranks && members != axes_size(&graph->mesh, &attrs->group.axes)))
        return "the group's size is not that of its axes";
    if (attrs->root < 0 || attrs->root >= members) return WRONG("a group of %d has no root %d", members, attrs->root);
    FOR_EACH_OF (t, attrs->transfers, attrs->transfer_count)
        if (t->from < 0 || t->from >= members || t->to < 0 || t->to >= members)
            return WRONG("a group of %d has no pair [%d, %d]", members, t->from, t->to);
    if (attrs->reduce == REDUCE_MEAN && !dtype_is_float(node->dtype))
        return WRONG("a mean needs floats, not %s", SHOWN(0));
    bool adds = op_table[node->op].takes & ATTR(REDUCE) && attrs->reduce == REDUCE_SUM;
    return adds && node->dtype == DT_BOOL ? WRONG("a sum needs numbers, not %s", SHOWN(0)) : NULL;
}

static const char *split_evenly(const Graph *graph, Node *node, int parts) {
    int dim = node->attrs->dim;
    if (parts < 1 || node->shape.dims[dim] % parts)
        return WRONG("%s cannot cut dim %d of %s into %d equal parts", OP_NAME, dim, SHOWN(0), parts);
    node->shape.dims[dim] /= parts;
    return NULL;
}

RULE(all_gather) {
    node->shape.dims[node->attrs->dim] *= node->attrs->group.size;
    return type_collective(graph, node);
}

RULE(reduce_scatter) {
    const char *wrong = type_collective(graph, node);
    return wrong ? wrong : split_evenly(graph, node, node->attrs->group.size);
}

RULE(all_to_all) {
    if (node->attrs->concat_dim >= node->shape.rank)
        return WRONG("%s has no dim %d", SHOWN(0), node->attrs->concat_dim);
    const char *wrong = type_reduce_scatter(graph, node);
    node->shape.dims[node->attrs->concat_dim] *= node->attrs->group.size;
    return wrong;
}

RULE(exchange) {
    const Attrs *attrs = node->attrs;
    FOR_EACH_OF (t, attrs->transfers, attrs->transfer_count)
        if (t->rows < 1 || t->from_row < 0 || t->to_row < 0 || t->from_row + t->rows > SHAPE(0)->dims[0] ||
            t->to_row + t->rows > node->shape.dims[0])
            return WRONG("a transfer's rows are outside %s or the result", SHOWN(0));
    const char *wrong = type_collective(graph, node);
    return wrong ? wrong : type_plain(graph, node);
}

RULE(microbatch) { return split_evenly(graph, node, graph->pipeline.microbatches); }

RULE(collect) {
    node->shape.dims[node->attrs->dim] *= graph->pipeline.microbatches;
    return type_plain(graph, node);
}
