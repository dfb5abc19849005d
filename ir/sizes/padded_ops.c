/* Each core op on padded values. Padding may hold anything, so it is masked wherever it could reach a true element.
 *
 * First, all of a node's dims of one length are laid out alike. Most ops then need nothing more. */
#include "ir/attention.h"
#include "ir/callee.h"
#include "ir/grouped.h"
#include "ir/sizes/padded.h"

#include <math.h>
#include <string.h>

typedef struct {
    Padder *p;
    Builder *b;
    int index;
    const Node *node;
    Padded *args, *result;
} Work;

static int refuse(const Work *w, const char *why) {
    error_at(w->p->diag, w->node->pos, "'%s' cannot take a size at run time: %s", w->node->name, why);
    return NO_NODE;
}

static const Attrs *attrs_at(const Work *w, int probe) { return graph_node(w->p->probes[probe], w->index)->attrs; }
static int rank_of(const Work *w, int operand) { return shape_of(w->b, w->args[operand].node).rank; }
static int dim_of(const Work *w) { return w->node->attrs->dim; }

static Shape result_shape(const Work *w) {
    Shape shape = {.rank = w->node->shape.rank};
    for (int d = 0; d < shape.rank; d++) shape.dims[d] = w->result->dims[d]->padded;
    return shape;
}

static int rebuilt(const Work *w, const Attrs *attrs) {
    int *args = arena_array(w->p->scratch, int, w->node->arg_count);
    for (int i = 0; i < w->node->arg_count; i++) args[i] = w->args[i].node;
    return build_node(w->b, w->node->op, w->node->dtype, result_shape(w), w->node->arg_count, args, attrs);
}

static int as_it_is(Work *w) { return rebuilt(w, w->node->attrs); }

static int scalar_like(const Work *w, int operand, double real, int64_t integer) {
    Dtype dtype = dtype_of(w->b, w->args[operand].node);
    return build_fill(w->b, dtype, (Shape){0}, dtype_is_float(dtype) ? (Scalar){.f = real} : (Scalar){.i = integer});
}

static void fill(Work *w, int operand, uint32_t dims, double real, int64_t integer) {
    w->args[operand].node = with_padding(w->p, &w->args[operand], dims, scalar_like(w, operand, real, integer));
}

/* With what leaves a sum, product, maximum or minimum as it is. */
static void fill_neutrally(Work *w, uint32_t dims, Op op) {
    Dtype dtype = dtype_of(w->b, w->args[0].node);
    int64_t highest = dtype == DT_BOOL ? 1 : dtype == DT_U8 ? UINT8_MAX : INT64_MAX >> (64 - 8 * dtype_bytes(dtype));
    int64_t lowest = dtype == DT_BOOL || dtype == DT_U8 ? 0 : -highest - 1;
    if (op == OP_SUM || op == OP_CUMSUM)
        fill(w, 0, dims, -0.0, 0);
    else if (op == OP_CUMPROD)
        fill(w, 0, dims, 1, 1);
    else if (op == OP_MIN || op == OP_CUMMIN)
        fill(w, 0, dims, INFINITY, highest);
    else
        fill(w, 0, dims, -INFINITY, lowest);
}

static uint32_t varying_dims(const Work *w, int operand) {
    uint32_t dims = 0;
    for (int d = 0; d < rank_of(w, operand); d++) dims |= (uint32_t)w->args[operand].dims[d]->varies << d;
    return dims;
}

/* Floats that vary are computed from integers, since no formula could be fitted to rounded values. */
static int constant(Work *w) {
    const Attrs *attrs = w->node->attrs;
    Length value = {{0}};
    bool varies = false;
    for (int probe = 0; probe < probe_count(w->p->sizing); probe++) {
        const Attrs *own = attrs_at(w, probe);
        varies |= own->value.i != attrs->value.i, value.at[probe] = (double)own->value.i;
        if (attrs->values &&
            memcmp(attrs->values, own->values, sizeof(Scalar) * (size_t)shape_elements(&w->node->shape)) != 0)
            return refuse(w, "it is in a list of constants");
    }
    if (!varies) return as_it_is(w);
    if (dtype_is_float(w->node->dtype) || !fit_formula(w->p->sizing, &value, &(Formula){{0}}))
        return refuse(w, "an integer here is no sum of products of different sizes");
    return build_expand(w->b, build_cast(w->b, build_length(w->p, &value, DT_I64), w->node->dtype), result_shape(w));
}

static int iota(Work *w) {
    if (is_compact(w->result->dims[dim_of(w)])) return as_it_is(w);
    int indices = build_cast(w->b, all_indices(w->p, w->result->dims[dim_of(w)]), w->node->dtype);
    return build_expand(w->b, build_along(w->b, indices, dim_of(w), w->node->shape.rank), result_shape(w));
}

/* In two passes, since ranks that share a running mean must know its count when compiling. */
static int moments(Work *w) {
    Builder *b = w->b;
    const Attrs *attrs = w->node->attrs;
    int count = build_number(b, DT_F32, 1);
    for (int d = 0; d < rank_of(w, 0); d++)
        if (attrs->dims >> d & 1)
            count = build_binary(b, OP_MUL, count, build_length(w->p, &w->args[0].dims[d]->length, DT_F32));
    fill_neutrally(w, attrs->dims, OP_SUM);
    int mean = build_binary(b, OP_DIV, build_reduction(b, OP_SUM, w->args[0].node, NO_NODE, attrs->dims, true), count);
    int off = build_binary(b, OP_SUB, w->args[0].node, mean);
    w->args[0].node = build_binary(b, OP_MUL, off, off);
    fill_neutrally(w, attrs->dims, OP_SUM);
    w->result->second = build_reduction(b, OP_SUM, w->args[0].node, NO_NODE, attrs->dims, attrs->keepdim);
    return build_reshape(b, mean, result_shape(w));
}

static int reduction(Work *w) {
    uint32_t dims = w->node->attrs->dims;
    if (!(dims & varying_dims(w, 0))) return as_it_is(w);
    if (w->node->op == OP_WELFORD) return moments(w);
    fill_neutrally(w, dims, w->node->op);
    int raw = w->result->raw = as_it_is(w);
    if (w->node->op != OP_ARGMAX) return raw;
    return build_cast(w->b, index_at(w->p, w->args[0].dims[__builtin_ctz(dims)], build_cast(w->b, raw, DT_I32)),
                      DT_I64);
}

static int scan(Work *w) {
    fill_neutrally(w, 1u << dim_of(w), w->node->op);
    return as_it_is(w);
}

static int order(Work *w) {
    fill(w, 1, 1u << dim_of(w), 0, -1);
    w->result->dims[dim_of(w)] = simple_dim(w->p, &w->result->dims[dim_of(w)]->length, 1);
    return as_it_is(w);
}

static int second_result(Work *w) {
    const Padded *first = &w->p->values[w->node->args[0]];
    for (int d = 0; d < w->node->shape.rank; d++)
        if (w->result->dims[d]->varies) w->result->dims[d] = first->dims[d];
    w->args[0].node = first->raw;
    return first->second ? first->second : as_it_is(w);
}

static int transpose(Work *w) {
    for (int d = 0; d < w->node->shape.rank; d++) w->result->dims[d] = w->args[0].dims[w->node->attrs->perm[d]];
    return as_it_is(w);
}

static const PaddedDim *joined(Padder *p, const PaddedDim *const *dims, int count) {
    Vec(Digit) digits = {0};
    for (int d = 0; d < count; d++)
        FOR_EACH (digit, dims[d]->digits) vec_push(p->scratch, &digits, *digit);
    return dim_of_digits(p, digits.items, digits.count);
}

/* Shares the digits out among the result's dims, cutting fixed ones where need be. False if they do not fall so. */
static bool regroup_digits(Work *w, const PaddedDim *flat) {
    Padder *p = w->p;
    const PaddedDim *dims[MAX_DIMS];
    Digit *next = arena_copy(p->scratch, flat->digits.items, sizeof(Digit) * (size_t)flat->digits.count),
          *end = next + flat->digits.count;
    for (int d = 0; d < w->node->shape.rank; d++) {
        const Length *wanted = &w->result->dims[d]->length;
        Vec(Digit) own = {0};
        while (dims[d] = dim_of_digits(p, own.items, own.count), !length_equal(p->sizing, &dims[d]->length, wanted)) {
            Length rest = *wanted;
            for (int i = 0; i < probe_count(p->sizing); i++) rest.at[i] /= dims[d]->length.at[i];
            if (next == end || rest.at[0] < 1 || rest.at[0] != floor(rest.at[0])) return false;
            if (next->parts || length_varies(p->sizing, &rest) || next->padded <= (int64_t)rest.at[0]) {
                vec_push(p->scratch, &own, *next++);
                continue;
            }
            if (next->padded % (int64_t)rest.at[0]) return false;
            vec_push(p->scratch, &own, (Digit){rest, (int64_t)rest.at[0], 0});
            next->padded /= (int64_t)rest.at[0];
            for (int i = 0; i < MAX_PROBES; i++) next->length.at[i] = (double)next->padded;
        }
    }
    for (int d = 0; d < w->node->shape.rank; d++) {
        w->result->dims[d] = dims[d];
        if (dims[d]->varies) make_usual(p, dims[d]);
    }
    return true;
}

static int reshape(Work *w) {
    Padded flat = {.dims = {joined(w->p, w->args[0].dims, rank_of(w, 0))}};
    if (regroup_digits(w, flat.dims[0])) return as_it_is(w);
    if (flat.dims[0]->padded > INT32_MAX) return refuse(w, "this reshape would move over 2^31 elements about");
    flat.node = build_reshape(w->b, w->args[0].node, SHAPE(flat.dims[0]->padded));
    const PaddedDim *wanted = joined(w->p, w->result->dims, w->node->shape.rank);
    return build_reshape(w->b, laid_out_as(w->p, &flat, 0, wanted, NO_NODE, NO_NODE), result_shape(w));
}

static Length start_of(const Work *w, double sign) {
    Length start = {{0}};
    for (int probe = 0; probe < probe_count(w->p->sizing); probe++)
        start.at[probe] = sign * (double)attrs_at(w, probe)->start;
    return start;
}

static bool own_dim_varies(const Work *w) {
    bool varies = w->result->dims[dim_of(w)]->varies;
    for (int i = 0; i < w->node->arg_count; i++)
        varies |= rank_of(w, i) > dim_of(w) && w->args[i].dims[dim_of(w)]->varies;
    return varies;
}

/* Or a pad. */
static int slice(Work *w) {
    bool pads = w->node->op == OP_PAD;
    Length start = start_of(w, pads ? -1 : 1);
    const PaddedDim *from = w->args[0].dims[dim_of(w)], *to = w->result->dims[dim_of(w)];
    bool moves = length_varies(w->p->sizing, &start);
    if (!moves && !own_dim_varies(w)) return as_it_is(w);
    if (!fit_formula(w->p->sizing, &start, &(Formula){{0}}))
        return refuse(w, "its start is no sum of products of sizes");
    if (!pads && w->node->attrs->step > 1) {
        int rows = build_with_integer(w->b, OP_MUL, all_indices(w->p, to), w->node->attrs->step);
        rows = build_binary(w->b, OP_ADD, rows, build_length(w->p, &start, DT_I32));
        return build_take(w->b, w->args[0].node, position_of(w->p, from, rows), dim_of(w));
    }
    if (!pads && !moves && is_compact(from) && is_compact(to) && w->node->attrs->start + to->padded <= from->padded)
        return as_it_is(w);
    int value = pads ? build_fill(w->b, w->node->dtype, (Shape){0}, w->node->attrs->value) : NO_NODE;
    return laid_out_as(w->p, w->args, dim_of(w), to, build_length(w->p, &start, DT_I32), value);
}

static int concat(Work *w) {
    if (!own_dim_varies(w)) return as_it_is(w);
    Length offset = {{0}};
    int so_far = NO_NODE;
    FOR_EACH_OF (piece, w->args, w->node->arg_count) {
        so_far = laid_out_as(w->p, piece, dim_of(w), w->result->dims[dim_of(w)], build_length(w->p, &offset, DT_I32),
                             so_far);
        for (int i = 0; i < MAX_PROBES; i++) offset.at[i] -= piece->dims[dim_of(w)]->length.at[i];
    }
    return so_far;
}

static int clamped_start(Work *w, const PaddedDim *window) {
    Builder *b = w->b;
    int last = build_binary(b, OP_SUB, build_length(w->p, &w->args[0].dims[dim_of(w)]->length, DT_I64),
                            build_length(w->p, &window->length, DT_I64));
    int start = build_with_integer(b, OP_MAXIMUM, build_cast(b, w->args[w->node->arg_count - 1].node, DT_I64), 0);
    return build_cast(b, build_binary(b, OP_MINIMUM, start, last), DT_I32);
}

static int dynamic_slice(Work *w) {
    const PaddedDim *window = w->result->dims[dim_of(w)];
    return own_dim_varies(w) ? laid_out_as(w->p, w->args, dim_of(w), window, clamped_start(w, window), NO_NODE)
                             : as_it_is(w);
}

static int dynamic_update(Work *w) {
    Builder *b = w->b;
    if (!own_dim_varies(w)) return as_it_is(w);
    Padded places = {.dims = {w->args[1].dims[dim_of(w)]}};
    places.node = build_binary(b, OP_ADD, all_indices(w->p, places.dims[0]), clamped_start(w, places.dims[0]));
    places.node = position_of(w->p, w->args[0].dims[dim_of(w)], places.node);
    int at =
        build_along(b, with_padding(w->p, &places, 1, build_integer(b, DT_I32, -1)), dim_of(w), w->node->shape.rank);
    int args[] = {w->args[0].node, build_expand(b, at, shape_of(b, w->args[1].node)), w->args[1].node};
    return build_node(b, OP_SCATTER, w->node->dtype, result_shape(w), 3, args, &(Attrs){.dim = dim_of(w)});
}

static void drop_padded_indices(Work *w, int operand, uint32_t dims) {
    if (!(dims & varying_dims(w, operand))) return;
    if (dtype_of(w->b, w->args[operand].node) == DT_U8)
        w->args[operand].node = build_cast(w->b, w->args[operand].node, DT_I32);
    fill(w, operand, dims, 0, -1);
}

static int indexed(Work *w) {
    const PaddedDim *along = w->args[0].dims[dim_of(w)];
    if (along->varies) w->args[1].node = position_of(w->p, along, w->args[1].node);
    if (is_update(w->node)) drop_padded_indices(w, 1, w->node->op == OP_INDEX_ADD ? ~0u : 1u << dim_of(w));
    return as_it_is(w);
}

static int contraction(Work *w) {
    const Contraction *labels = w->node->attrs->contraction;
    for (int i = 0; i < 2; i++) {
        uint32_t summed = 0;
        for (int d = 0; d < rank_of(w, i); d++)
            summed |= (uint32_t)!memchr(labels->result, (i ? labels->b : labels->a)[d], (size_t)labels->result_rank)
                      << d;
        fill(w, i, summed, 0, 0);
    }
    return as_it_is(w);
}

static int grouped(Work *w) {
    bool is_outer = w->node->op == OP_GROUPED_OUTER;
    uint32_t of_matrices = is_outer ? varying_dims(w, 1) >> (rank_of(w, 1) - 1) || w->result->dims[0]->varies
                                    : varying_dims(w, 1) >> (w->node->op == OP_BLOCK_PRODUCT);
    if (of_matrices || varying_dims(w, 0) >> (rank_of(w, 0) - 1)) return refuse(w, "only its rows can");
    if (w->node->op != OP_BLOCK_PRODUCT) drop_padded_indices(w, GROUPED_GROUPS, ~0u);
    return as_it_is(w);
}

static int call(Work *w) {
    const Callee *callee = w->node->attrs->callee;
    uint32_t separate = callee->sharded & factors_in(callee_result(callee, w->node->attrs->index));
    for (int i = 0; i < w->node->arg_count; i++) {
        for (int d = 0; d < rank_of(w, i); d++)
            if (w->args[i].dims[d]->varies &&
                (callee->tensors[i].factors[d] == FIXED_SIZE || !(separate >> callee->tensors[i].factors[d] & 1)))
                return refuse(w, "a call's factor can only if it is among those 'sharded', and the result has it");
        fill(w, i, ~0u, 0, 0);
    }
    return as_it_is(w);
}

/* What is summed over, keys or queries, has zeros. Those keys are hidden too, and those queries blind. */
static int attention(Work *w) {
    Builder *b = w->b;
    AttendOperands at = attend_operands(w->node);
    bool sums_queries = is_by_key(w->node->op);
    for (int i = 0; i < at.tensors; i++) {
        if (varying_dims(w, i) & (1u << 1 | 1u << 3)) return refuse(w, "attention's heads and their size cannot");
        if (i == 1 || i == 2 || sums_queries) fill(w, i, 1u << 2, i == 4 ? INFINITY : 0, 0);
    }
    for (int i = at.tensors; i < w->node->arg_count; i++)
        if (i == at.bias || i == at.weights) fill(w, i, ~0u, 0, 0);
    int is_real = real_elements(w->p, w->args[1].dims[2]);
    if (at.key_positions) fill(w, at.key_positions, 1, 0, INT32_MAX);
    if (is_real == NO_NODE || at.key_positions) return as_it_is(w);
    int args[MAX_ATTENTION_OPERANDS], count = 0;
    for (int i = 0; i <= w->node->arg_count; i++) {
        if (i == at.tensors)
            args[count++] = at.mask ? build_binary(b, OP_AND, w->args[at.mask].node, is_real) : is_real;
        if (i < w->node->arg_count && (!at.mask || i != at.mask)) args[count++] = w->args[i].node;
    }
    Attrs attrs = *w->node->attrs;
    attrs.masked = true;
    return build_node(b, w->node->op, w->node->dtype, result_shape(w), count, args, &attrs);
}

static int (*const by_op[OP_COUNT])(Work *) = {
    [OP_CONSTANT] = constant,
    [OP_IOTA] = iota,
    [OP_RESHAPE] = reshape,
    [OP_TRANSPOSE] = transpose,
    [OP_EXPAND] = as_it_is,
    [OP_SLICE] = slice,
    [OP_PAD] = slice,
    [OP_CONCAT] = concat,
    [OP_DYNAMIC_SLICE] = dynamic_slice,
    [OP_DYNAMIC_UPDATE] = dynamic_update,
};

static int (*const by_class[CLASS_COMPOSITE + 1])(Work *) = {
    [CLASS_ELEMENTWISE] = as_it_is, [CLASS_REDUCTION] = reduction, [CLASS_SCAN] = scan,
    [CLASS_ORDER] = order,          [CLASS_INDEX] = indexed,       [CLASS_CONTRACTION] = contraction,
    [CLASS_ATTENTION] = attention,  [CLASS_GROUPED] = grouped,     [CLASS_CALL] = call,
    [CLASS_RESULT] = second_result,
};

/* As the largest operand that has this length lays it out, or NULL. */
static const PaddedDim *leading_dim(const Work *w, const Length *length) {
    const PaddedDim *found = NULL;
    int64_t most = 0;
    for (int i = 0; i < w->node->arg_count; i++) {
        const Padded *arg = &w->p->values[w->node->args[i]];
        const Shape *shape = &graph_arg(w->p->probes[0], w->node, i)->shape;
        for (int d = 0; d < shape->rank; d++)
            if (shape_elements(shape) > most && length_equal(w->p->sizing, &arg->dims[d]->length, length))
                found = arg->dims[d], most = shape_elements(shape);
    }
    return found;
}

static void lay_out_alike(Work *w) {
    FOR_EACH_OF (arg, w->args, w->node->arg_count)
        for (int d = 0; d < shape_of(w->b, arg->node).rank; d++) {
            const PaddedDim *wanted = arg->dims[d]->varies ? leading_dim(w, &arg->dims[d]->length) : arg->dims[d];
            if (!padded_alike(w->p, arg->dims[d], wanted))
                arg->node = laid_out_as(w->p, arg, d, wanted, NO_NODE, NO_NODE);
            arg->dims[d] = wanted;
        }
}

static bool has_fixed_attributes(const Work *w) {
    const Attrs *a = w->node->attrs;
    for (int probe = 1; probe < probe_count(w->p->sizing); probe++) {
        const Attrs *own = attrs_at(w, probe);
        if (own->scale != a->scale || own->softcap != a->softcap || own->step != a->step || own->dim != a->dim ||
            own->dims != a->dims || (w->node->op == OP_PAD && own->value.i != a->value.i) ||
            (a->callee && strcmp(a->callee->text, own->callee->text) != 0))
            return false;
    }
    return true;
}

bool pad_node(Padder *p, int index) {
    const Node *node = graph_node(p->probes[0], index);
    Work w = {p, &p->b, index, node, arena_array(p->scratch, Padded, node->arg_count), &p->values[index]};
    p->b.origin = *node;
    for (int i = 0; i < node->arg_count; i++) w.args[i] = p->values[node->args[i]];
    if (node->op != OP_RESHAPE && node->op != OP_TRANSPOSE && node->op != OP_RESULT) lay_out_alike(&w);
    for (int d = 0; d < node->shape.rank; d++) {
        Length length = dim_length(p->sizing, p->probes, index, d);
        if (!fit_formula(p->sizing, &length, &(Formula){{0}}))
            return refuse(&w, "one of its dims is no sum of products of different sizes"), false;
        if (!(w.result->dims[d] = leading_dim(&w, &length))) w.result->dims[d] = usual_dim(p, &length);
    }
    if (!has_fixed_attributes(&w)) return refuse(&w, "one of its attributes depends on it"), false;
    int first = p->b.graph->nodes.count;
    int made = (by_op[node->op] ? by_op[node->op] : by_class[op_table[node->op].class])(&w);
    if (made == NO_NODE) return false;
    for (int d = 0; d < node->shape.rank; d++)
        if (w.result->dims[d]->varies && w.result->dims[d]->padded > INT32_MAX)
            return refuse(&w, "one of its dims has over 2^31 elements"), false;
    if (!w.result->raw) w.result->raw = made;
    if (node->sharding && made < first) made = build_identity(&p->b, made);
    if (node->sharding) graph_node(p->b.graph, made)->sharding = node->sharding;
    w.result->node = made;
    return true;
}
