/* A node's attributes: from the file's keys and defaults to Attrs, and the part of the type that a node states. */
#include "ir/format/reader.h"
#include "ir/grouped.h"

#include <ctype.h>
#include <math.h>

typedef struct {
    const Doc *doc;
    Node *node;
    Attrs *attrs;
    Shape x; /* the first operand's */
    Dtype x_dtype;
    int max_rank;
} Reading;

#define GIVEN(attribute) doc_get(n->doc, attribute_names[ATTR_##attribute])
#define HAS(attribute) ((op_table[n->node->op].needs | op_table[n->node->op].takes) & ATTR(attribute))

static bool optional_integer(Reader *reader, const Reading *n, Attribute attribute, int64_t least, int64_t most,
                             int64_t *value) {
    const Doc *doc = doc_get(n->doc, attribute_names[attribute]);
    return !doc || read_bounded(reader, doc, attribute_names[attribute], least, most, value);
}

static bool read_elements(Reader *reader, const Doc *doc, const Shape *shape, int dim, Dtype dtype, Scalar **next) {
    if (dim == shape->rank) {
        if (!read_scalar(reader, doc, dtype, *next)) return false;
        if (dtype_is_float(dtype)) (*next)->f = dtype_round(dtype, (*next)->f);
        ++*next;
        return true;
    }
    if (doc->kind != DOC_LIST || doc->count != shape->dims[dim])
        return FAIL(doc, "expected a list of %lld, like the first at this depth", (long long)shape->dims[dim]);
    for (int i = 0; i < doc->count; i++)
        if (!read_elements(reader, &doc->items[i], shape, dim + 1, dtype, next)) return false;
    return true;
}

/* The caller has read `shape`, if there is one. read_node expands smaller lists, and floats that vary. */
static bool read_constant(Reader *reader, Reading *n) {
    const Doc *value = GIVEN(VALUE);
    if (dtype_is_float(n->node->dtype) && is_varying_number(reader, value)) return true;
    Shape shape = {0};
    for (const Doc *first = value; first->kind == DOC_LIST; first = first->items) {
        if (!first->count) return FAIL(first, "a constant cannot be empty");
        if (shape.rank == n->max_rank) return FAIL(first, "past the limit of %d dims in a tensor", n->max_rank);
        shape.dims[shape.rank++] = first->count;
    }
    if (!check_elements(reader, value->pos, &shape, n->max_rank)) return false;
    if (shape_elements(&shape) > MAX_VALUES) return FAIL(value, "the lists of this constant differ in length");
    Scalar *next = shape.rank ? arena_array(reader->graph->arena, Scalar, shape_elements(&shape)) : &n->attrs->value;
    if (shape.rank) n->attrs->values = next, n->node->shape = shape;
    Dtype kept = n->attrs->literal && dtype_is_half(n->node->dtype) ? DT_F32 : n->node->dtype;
    return read_elements(reader, value, &shape, 0, kept, &next);
}

static bool read_result_shape(Reader *reader, Reading *n) {
    int unknown = -1;
    Shape *shape = &n->node->shape;
    if (!read_shape(reader, GIVEN(SHAPE), n->max_rank, n->node->op == OP_RESHAPE ? &unknown : NULL, shape))
        return false;
    if (unknown < 0) return true;
    int64_t elements = shape_elements(&n->x), rest = shape_elements(shape);
    shape->dims[unknown] = elements / rest;
    if (elements % rest == 0) return true;
    return FAIL(GIVEN(SHAPE), "the other sizes multiply to %lld, which does not divide the %lld elements of %s",
                (long long)rest, (long long)elements, shape_text(reader->scratch, &n->x));
}

static bool read_dim_attributes(Reader *reader, Reading *n) {
    Attrs *attrs = n->attrs;
    int rank = n->node->op == OP_IOTA ? n->node->shape.rank : n->x.rank;
    const Doc *dim = HAS(SPLIT_DIM) ? GIVEN(SPLIT_DIM) : GIVEN(DIM);
    const Doc fallback = {.kind = DOC_INTEGER, .pos = n->doc->pos, .integer = op_table[n->node->op].default_dim};
    if ((dim || HAS(DIM)) && !read_dim(reader, dim ? dim : &fallback, rank, &attrs->dim)) return false;
    if (HAS(CONCAT_DIM) && !read_dim(reader, GIVEN(CONCAT_DIM), rank, &attrs->concat_dim)) return false;
    if (HAS(KEEPDIM)) attrs->dims = HAS(DIM) ? 1u << attrs->dim : (1u << rank) - 1;
    if (!GIVEN(DIMS)) return true;
    int8_t dims[MAX_DIMS];
    int count = read_dims(reader, GIVEN(DIMS), rank, dims);
    if (!count && rank && n->max_rank == MAX_FILE_DIMS)
        return FAIL(GIVEN(DIMS), "'dims' is empty; leave it out to reduce all dims");
    attrs->dims = 0;
    for (int i = 0; i < count; i++) attrs->dims |= 1u << dims[i];
    return count >= 0;
}

static bool read_perm(Reader *reader, Reading *n) {
    int rank = n->x.rank;
    if (GIVEN(PERM)) {
        int count = read_dims(reader, GIVEN(PERM), rank, n->attrs->perm);
        return count == rank || (count >= 0 && FAIL(GIVEN(PERM), "'perm' must list all %d dims", rank));
    }
    for (int d = 0; d < rank; d++) n->attrs->perm[d] = (int8_t)(d < rank - 2 ? d : 2 * rank - 3 - d);
    return rank >= 2 ||
           FAIL(n->doc, "transpose swaps the last two dims, but its operand is %s", shape_text(reader->scratch, &n->x));
}

static bool read_slice(Reader *reader, Reading *n) {
    int64_t size = n->x.dims[n->attrs->dim], ends[2] = {0, size}, step = 1;
    if (!optional_integer(reader, n, ATTR_START, INT64_MIN, INT64_MAX, &ends[0]) ||
        !optional_integer(reader, n, ATTR_STOP, INT64_MIN, INT64_MAX, &ends[1]) ||
        !optional_integer(reader, n, ATTR_STEP, 1, INT64_MAX, &step))
        return false;
    for (int i = 0; i < 2; i++) ends[i] = ends[i] < 0 ? max64(ends[i] + size, 0) : min64(ends[i], size);
    n->attrs->start = ends[0];
    n->attrs->step = min64(step, size);
    n->node->shape.dims[n->attrs->dim] = ceil_div(max64(ends[1] - ends[0], 0), n->attrs->step);
    return true;
}

static bool read_rounded(Reader *reader, const Doc *doc, Dtype dtype, Dtype kept, Scalar *value) {
    if (!doc) return true;
    if (!read_scalar(reader, doc, dtype, value)) return false;
    if (dtype_is_float(dtype)) value->f = dtype_round(kept, value->f);
    return true;
}

static bool read_pad(Reader *reader, Reading *n) {
    int64_t after = 0;
    if (!optional_integer(reader, n, ATTR_BEFORE, 0, MAX_ELEMENTS, &n->attrs->start) ||
        !optional_integer(reader, n, ATTR_AFTER, 0, MAX_ELEMENTS, &after))
        return false;
    n->node->shape.dims[n->attrs->dim] = n->attrs->start + n->x.dims[n->attrs->dim] + after;
    return read_rounded(reader, GIVEN(VALUE), n->x_dtype, n->x_dtype, &n->attrs->value);
}

static bool read_extent(Reader *reader, const Doc *doc, const int8_t *labels, Contraction *spec) {
    static const char *const keys[] = {"label", "total", "block", "axes", NULL};
    const Doc *values[4];
    if (!expect(reader, doc, DOC_MAP, "an extent") || !check_keys(reader, doc, keys, "an extent")) return false;
    for (int i = 0; i < COUNT(values); i++)
        if (!(values[i] = require(reader, doc, keys[i], "an extent"))) return false;
    if (!expect(reader, values[0], DOC_STRING, "a label")) return false;
    spec->extent_label = (int8_t)(labels[*values[0]->text & 0x7f] - 1);
    if (spec->extent_label < 0) return FAIL(values[0], "the spec has no such letter");
    return read_bounded(reader, values[1], "total", 1, MAX_ELEMENTS, &spec->extent.total) &&
           read_bounded(reader, values[2], "block", 1, MAX_ELEMENTS, &spec->extent.block) &&
           read_axes(reader, values[3], &(unsigned){0}, &spec->extent.axes);
}

static bool read_spec(Reader *reader, Reading *n) {
    const Doc *doc = GIVEN(SPEC);
    if (!expect(reader, doc, DOC_STRING, "a spec")) return false;
    Contraction *spec = arena_new(reader->graph->arena, Contraction);
    int8_t *terms[] = {spec->a, spec->b, spec->result}, labels[128] = {0},
           label_count = 0; /* labels count from 1 here */
    int term = 0, ranks[3] = {0};
    for (const char *at = doc->text; *at; at++) {
        if (*at == ' ') continue;
        if ((term == 0 && *at == ',') || (term == 1 && at[0] == '-' && at[1] == '>')) {
            at += term++;
            continue;
        }
        if (!isalpha((unsigned char)*at) || ranks[term] == MAX_DIMS)
            return FAIL(doc, "a spec is letters in the form 'ab,bc->ac'");
        int8_t *label = &labels[(unsigned char)*at];
        if (!*label && term == 2) return FAIL(doc, "the result's letter '%c' is in neither operand", *at);
        if (!*label) *label = ++label_count;
        if (memchr(terms[term], *label - 1, (size_t)ranks[term]))
            return FAIL(doc, "the letter '%c' is twice in one term", *at);
        terms[term][ranks[term]++] = (int8_t)(*label - 1);
    }
    if (term != 2) return FAIL(doc, "a spec is letters in the form 'ab,bc->ac'");
    for (int i = 0; i < 2; i++) {
        const Node *operand = graph_arg(reader->graph, n->node, i);
        if (operand->shape.rank != ranks[i])
            return FAIL(doc, "the spec gives %d letters to '%s', which is %s", ranks[i], operand->name,
                        shape_text(reader->scratch, &operand->shape));
    }
    spec->result_rank = (int8_t)ranks[2];
    n->attrs->contraction = spec;
    return !GIVEN(EXTENT) || read_extent(reader, GIVEN(EXTENT), labels, spec);
}

static bool read_rank_lists(Reader *reader, const Doc *doc, Group *group) {
    int total = mesh_ranks(&reader->graph->mesh), count = 0;
    if (!expect(reader, doc, DOC_LIST, "'groups'")) return false;
    int *ranks = arena_array(reader->graph->arena, int, total);
    bool *seen = arena_array(reader->scratch, bool, total);
    for (int g = 0; g < doc->count; g++) {
        const Doc *list = &doc->items[g];
        if (!expect(reader, list, DOC_LIST, "a group")) return false;
        if (list->count != doc->items[0].count)
            return FAIL(list, "all groups must have one size, here %d", doc->items[0].count);
        for (int i = 0; i < list->count; i++) {
            int64_t rank = 0;
            if (!read_bounded(reader, &list->items[i], "a rank", 0, total - 1, &rank)) return false;
            if (seen[rank]) return FAIL(&list->items[i], "rank %d is listed twice", (int)rank);
            seen[rank] = true;
            ranks[count++] = (int)rank;
        }
    }
    if (count < total) return FAIL(doc, "the groups must cover all %d ranks, not %d", total, count);
    *group = (Group){.size = doc->items[0].count, .ranks = ranks};
    return true;
}

/* A pair is [from, to]; a transfer goes on with from_row, to_row and rows. */
static bool read_transfers(Reader *reader, const Doc *doc, int fields, Attrs *attrs) {
    if (!expect(reader, doc, DOC_LIST, fields == 2 ? "'pairs'" : "'transfers'")) return false;
    Transfer *transfers = arena_array(reader->graph->arena, Transfer, doc->count);
    bool *receives = arena_array(reader->scratch, bool, attrs->group.size);
    for (int t = 0; t < doc->count; t++) {
        const Doc *item = &doc->items[t];
        int64_t v[5] = {0};
        if (item->kind != DOC_LIST || item->count != fields)
            return FAIL(item, "expected [source, destination%s]", fields == 2 ? "" : ", from_row, to_row, rows");
        for (int i = 0; i < fields; i++)
            if (!read_bounded(reader, &item->items[i], i < 2 ? "a position in this group" : "a row", 0,
                              i < 2 ? attrs->group.size - 1 : MAX_ELEMENTS, &v[i]))
                return false;
        if (fields == 2 && receives[v[1]]) return FAIL(item, "member %d is the destination of two pairs", (int)v[1]);
        receives[v[1]] = true;
        transfers[t] = (Transfer){(int)v[0], (int)v[1], v[2], v[3], v[4]};
    }
    attrs->transfers = transfers;
    attrs->transfer_count = doc->count;
    return true;
}

static bool read_collective(Reader *reader, Reading *n) {
    static const char *const reductions[] = {"sum", "max", "min", "mean", NULL};
    Attrs *attrs = n->attrs;
    if (!GIVEN(AXES) == !GIVEN(GROUPS))
        return FAIL(n->doc, "%s needs either 'axes' or 'groups'", op_table[n->node->op].name);
    if (GIVEN(AXES) && !read_axes(reader, GIVEN(AXES), &(unsigned){0}, &attrs->group.axes)) return false;
    attrs->group.size = axes_size(&reader->graph->mesh, &attrs->group.axes);
    if (GIVEN(GROUPS) && !read_rank_lists(reader, GIVEN(GROUPS), &attrs->group)) return false;
    int64_t root = 0;
    int reduce = GIVEN(REDUCE) ? read_choice(reader, GIVEN(REDUCE), reductions, "'reduce'") : REDUCE_SUM;
    if (reduce < 0 || !optional_integer(reader, n, ATTR_ROOT, 0, attrs->group.size - 1, &root)) return false;
    attrs->reduce = (ReduceOp)reduce;
    attrs->root = (int)root;
    if (HAS(PAIRS)) return read_transfers(reader, GIVEN(PAIRS), 2, attrs);
    return !HAS(TRANSFERS) || read_transfers(reader, GIVEN(TRANSFERS), 5, attrs);
}

static bool read_finite(Reader *reader, const Doc *doc, const char *what, double *value) {
    return !doc || (read_float(reader, doc, value) && (isfinite(*value) || FAIL(doc, "%s must be finite", what)));
}

static bool read_softcap(Reader *reader, const Doc *doc, double *cap) {
    return !doc || (read_float(reader, doc, cap) &&
                    ((*cap >= 0x1p-60 && *cap <= 0x1p60) || FAIL(doc, "softcap must be from 2^-60 to 2^60")));
}

static bool read_numbers(Reader *reader, Reading *n) {
    static const char *const approximations[] = {"none", "tanh", NULL};
    Attrs *attrs = n->attrs;
    int64_t index = 0;
    int approximation =
        GIVEN(APPROXIMATE) ? read_choice(reader, GIVEN(APPROXIMATE), approximations, "'approximate'") : 0;
    int distribution =
        GIVEN(DISTRIBUTION) ? read_choice(reader, GIVEN(DISTRIBUTION), distribution_names, "'distribution'") : 0;
    attrs->tanh = approximation == 1;
    attrs->distribution = (Distribution)distribution;
    if (HAS(DESCENDING)) n->node->shape = n->x;
    attrs->eps = op_table[n->node->op].default_eps;
    attrs->has_min = GIVEN(MIN), attrs->has_max = GIVEN(MAX);
    if (HAS(SCALE) && n->x.rank) attrs->scale = 1 / sqrt((double)n->x.dims[n->x.rank - 1]);
    if (HAS(CORRECTION)) attrs->correction = 1;
    bool valid = approximation >= 0 && distribution >= 0 && read_finite(reader, GIVEN(EPS), "eps", &attrs->eps) &&
                 read_finite(reader, GIVEN(SCALE), "scale", &attrs->scale) &&
                 read_softcap(reader, GIVEN(SOFTCAP), &attrs->softcap) &&
                 read_rounded(reader, GIVEN(MIN), n->x_dtype, DT_F32, &attrs->min) &&
                 read_rounded(reader, GIVEN(MAX), n->x_dtype, DT_F32, &attrs->max) &&
                 optional_integer(reader, n, ATTR_CORRECTION, 0, MAX_ELEMENTS, &attrs->correction) &&
                 optional_integer(reader, n, ATTR_SIZE, 1, MAX_ELEMENTS, &n->node->shape.dims[attrs->dim]) &&
                 optional_integer(reader, n, ATTR_INDEX, n->node->op == OP_RESULT, INT8_MAX, &index);
    attrs->index = (int)index;
    return valid;
}

static bool read_sizes(Reader *reader, const Doc *list, Attrs *attrs) {
    if (list->kind != DOC_LIST || list->count != COUNT(attrs->sizes)) return FAIL(list, "'sizes' is a list of three");
    for (int i = 0; i < list->count; i++)
        if (!read_bounded(reader, &list->items[i], "a size", 1, INT32_MAX, &attrs->sizes[i])) return false;
    return true;
}

static bool read_flags(Reader *reader, Reading *n) {
    Attrs *attrs = n->attrs;
    if (n->node->op == OP_ATTENTION && n->node->arg_count > 3) {
        attrs->masked = graph_arg(reader->graph, n->node, 3)->dtype == DT_BOOL;
        attrs->biased = !attrs->masked;
    }
    return read_bool(reader, GIVEN(KEEPDIM), "'keepdim'", &attrs->keepdim) &&
           read_bool(reader, GIVEN(CAUSAL), "'causal'", &attrs->causal) &&
           read_bool(reader, GIVEN(DESCENDING), "'descending'", &attrs->descending) &&
           read_bool(reader, GIVEN(SOFT), "'soft'", &attrs->soft) &&
           read_bool(reader, GIVEN(LITERAL), "'literal'", &attrs->literal) &&
           read_bool(reader, GIVEN(MASKED), "'masked'", &attrs->masked) &&
           read_bool(reader, GIVEN(BIASED), "'biased'", &attrs->biased);
}

bool read_attributes(Reader *reader, const Doc *doc, int max_rank, Node *node, Attrs *attrs) {
    Reading reading = {.doc = doc, .node = node, .attrs = attrs, .max_rank = max_rank}, *n = &reading;
    if (node->arg_count)
        n->x = graph_arg(reader->graph, node, 0)->shape, n->x_dtype = graph_arg(reader->graph, node, 0)->dtype;
    node->dtype = node->op == OP_IOTA                                        ? DT_I32
                  : (node->op == OP_SCALED_MATMUL || has_block_scales(node)) ? DT_BF16
                                                                             : n->x_dtype;
    if (!op_table[node->op].needs && !op_table[node->op].takes) return true;
    return read_flags(reader, n) && (!GIVEN(DTYPE) || read_dtype(reader, GIVEN(DTYPE), &node->dtype)) &&
           (!GIVEN(SHAPE) || read_result_shape(reader, n)) && read_dim_attributes(reader, n) &&
           read_numbers(reader, n) && (node->op != OP_CONSTANT || read_constant(reader, n)) &&
           (!HAS(PERM) || read_perm(reader, n)) && (!HAS(STOP) || read_slice(reader, n)) &&
           (!HAS(AFTER) || read_pad(reader, n)) && (!HAS(SPEC) || read_spec(reader, n)) &&
           (!HAS(SIZES) || read_sizes(reader, GIVEN(SIZES), attrs)) &&
           (!HAS(KERNEL) || read_callee(reader, GIVEN(KERNEL), attrs)) && (!HAS(AXES) || read_collective(reader, n));
}
