/* The gradient of each core op. Elementwise ones are formulas in the op table; the rest are here. */
#include "ir/rewrite/gradient.h"

#include "ir/rewrite/grouped.h"

#include <assert.h>
#include <stdlib.h>

static int operand(const Derivation *step, int i) { return step->node.args[i]; }
static Shape operand_shape(const Derivation *step, int i) { return shape_of(step->b, operand(step, i)); }

static int widened(Builder *b, int x) { return dtype_is_float(dtype_of(b, x)) ? build_cast(b, x, DT_F32) : x; }

int summed_to(Builder *b, int x, Shape shape) {
    Shape wide = shape_of(b, x);
    int added = wide.rank - shape.rank;
    uint32_t dims = 0;
    for (int d = 0; d < wide.rank; d++)
        if (wide.dims[d] > (d < added ? 1 : shape.dims[d - added])) dims |= 1u << d;
    return build_reshape(b, dims ? build_reduction(b, OP_SUM, x, NO_NODE, dims, !added) : x, shape);
}

typedef struct {
    const Derivation *step;
    const char *text;
    int named;
} Formula;

/* A 16-bit result may have been rounded, so it is worked out again. */
static int wide_result(const Derivation *step) {
    if (step->node.dtype == DT_F32) return step->index;
    int args[3];
    for (int i = 0; i < step->node.arg_count; i++) args[i] = widened(step->b, operand(step, i));
    return build_node(step->b, step->node.op, DT_F32, step->node.shape, step->node.arg_count, args, NULL);
}

/* Not strtod, which follows the locale. */
static double decimal(const char *word, size_t length) {
    double digits = 0, scale = 1;
    bool fraction = false;
    for (size_t i = word[0] == '-'; i < length; i++) {
        if (fraction) scale *= 10;
        if (word[i] == '.')
            fraction = true;
        else
            digits = 10 * digits + (word[i] - '0');
    }
    return (word[0] == '-' ? -digits : digits) / scale;
}

static Op op_spelt(const char *word, size_t length) {
    Op op = OP_NEG;
    while (op_table[op].name[0] != word[0] || strncmp(op_table[op].name, word, length) || op_table[op].name[length])
        op++;
    return op;
}

static int read_term(Formula *formula) { /* NOLINT(misc-no-recursion): as deep as a formula in the op table */
    const Derivation *step = formula->step;
    Builder *b = step->b;
    const char *word = formula->text;
    size_t length = strcspn(word, " ");
    formula->text += length + (word[length] == ' ');
    if (word[0] == '=') return formula->named = read_term(formula);
    if (word[0] < 'a') return build_number(b, DT_F32, decimal(word, length));
    if (length == 1 && word[0] == 't') return formula->named;
    if (length == 1 && word[0] == 'y') return wide_result(step);
    if (length == 1) return widened(b, word[0] == 'd' ? step->d : operand(step, word[0] - 'a'));
    Op op = op_spelt(word, length);
    int args[3] = {0}, count = (int)strlen(op_table[op].operands);
    for (int i = 0; i < count; i++) args[i] = read_term(formula);
    if (count == 3) return build_where(b, args[0], args[1], args[2]);
    return count == 2 ? build_binary(b, op, args[0], args[1]) : build_unary(b, op, args[0]);
}

int elementwise_gradient(const Derivation *step, int i) {
    Formula formula = {step, op_table[step->node.op].gradient[i], NO_NODE};
    return formula.text ? read_term(&formula) : NO_NODE;
}

static int elementwise(Derivation *step, int i) {
    int each = elementwise_gradient(step, i);
    if (each == NO_NODE) return NO_NODE;
    int total = summed_to(step->b, each, operand_shape(step, i));
    return build_soft_cast(step->b, total, dtype_of(step->b, operand(step, i)));
}

/* A value of a reduction's shape, ready to broadcast over its operand. */
static int kept(const Derivation *step, int x) {
    return build_reshape(step->b, x, shape_reduced(operand_shape(step, 0), step->node.attrs->dims, true));
}

static int sum(Derivation *step, int i) { return build_expand(step->b, kept(step, step->d), operand_shape(step, i)); }

/* 1 where x equals the extreme, else 0. Either may have been kept in f32, so both are rounded first. */
static int ties(Builder *b, int x, int extreme) {
    int pair[] = {x, extreme};
    for (int i = 0; i < 2 && dtype_is_half(dtype_of(b, x)); i++)
        pair[i] = build_node(b, OP_CAST, dtype_of(b, x), shape_of(b, pair[i]), 1, &pair[i], NULL);
    return build_cast(b, build_binary(b, OP_EQ, pair[0], pair[1]), DT_F32);
}

static int shared_among(Builder *b, int d, int tied, int count) {
    int share = build_binary(b, OP_DIV, widened(b, d), count);
    return build_soft_cast(b, build_binary(b, OP_MUL, tied, share), dtype_of(b, d));
}

/* A recomputed operand may be sharded or fused otherwise and differ in its last bits, so its extreme is found anew. */
static int extreme(Derivation *step, int i) {
    int x = operand(step, i);
    bool anew = graph_node(step->b->graph, x)->recompute && !step->node.recompute;
    int tied = ties(step->b, x,
                    anew ? build_reduction(step->b, step->node.op, x, NO_NODE, step->node.attrs->dims, true)
                         : kept(step, step->index));
    int count = build_reduction(step->b, OP_SUM, tied, NO_NODE, step->node.attrs->dims, true);
    return shared_among(step->b, kept(step, step->d), tied, count);
}

static int welford(Derivation *step, int i) {
    Builder *b = step->b;
    Shape shape = operand_shape(step, i);
    int of_mean = step->d == NO_NODE ? NO_NODE : kept(step, step->d);
    if (of_mean != NO_NODE)
        of_mean = build_binary(b, OP_DIV, of_mean, build_count(b, DT_F32, shape, step->node.attrs->dims, 0));
    if (step->d_second == NO_NODE) return build_expand(b, of_mean, shape);
    int centred = build_binary(b, OP_SUB, operand(step, i), kept(step, step->index));
    int of_spread = build_binary(b, OP_MUL, centred, build_with_number(b, OP_MUL, kept(step, step->d_second), 2));
    return of_mean == NO_NODE ? of_spread : build_binary(b, OP_ADD, of_spread, of_mean);
}

/* The maximum only shifts the exponents, and cancels in every use, so it counts as a constant. */
static int max_sum_exp(Derivation *step, int i) {
    Builder *b = step->b;
    if (step->d_second == NO_NODE) return NO_NODE;
    int power = build_unary(b, OP_EXP, build_binary(b, OP_SUB, operand(step, i), kept(step, step->index)));
    return build_binary(b, OP_MUL, power, kept(step, step->d_second));
}

static int reshape(Derivation *step, int i) { return build_reshape(step->b, step->d, operand_shape(step, i)); }
static int expand(Derivation *step, int i) { return summed_to(step->b, step->d, operand_shape(step, i)); }

static int transpose(Derivation *step, int i) {
    int8_t inverse[MAX_DIMS];
    for (int d = 0; d < operand_shape(step, i).rank; d++) inverse[step->node.attrs->perm[d]] = (int8_t)d;
    return build_transpose(step->b, step->d, inverse);
}

static int slice(Derivation *step, int i) {
    Builder *b = step->b;
    const Attrs *attrs = step->node.attrs;
    Shape shape = step->node.shape;
    int dim = attrs->dim, spaced = step->d;
    /* The zeros before each row count as part of its run, so that runs begin where blocks do. */
    int64_t phase = shape.dims[dim] > 1 ? attrs->start % attrs->step : 0, start = attrs->start - phase;
    int64_t room = operand_shape(step, i).dims[dim] - start;
    if (attrs->step > 1 && shape.dims[dim] > 1) {
        spaced = build_reshape(b, spaced, shape_insert(shape, dim + 1, 1));
        spaced = build_pad(b, spaced, dim + 1, phase, attrs->step - 1 - phase);
        int64_t length = shape.dims[dim] * attrs->step;
        spaced = build_slice(b, build_reshape(b, spaced, shape_with(shape, dim, length)), dim, 0, min64(length, room));
    }
    return build_pad(b, spaced, dim, start, room - shape_of(b, spaced).dims[dim]);
}

static int concat(Derivation *step, int i) {
    int dim = step->node.attrs->dim;
    while (step->passed < i) step->offset += operand_shape(step, step->passed++).dims[dim];
    return build_slice(step->b, step->d, dim, step->offset, operand_shape(step, i).dims[dim]);
}

static int pad(Derivation *step, int i) {
    const Attrs *attrs = step->node.attrs;
    return build_slice(step->b, step->d, attrs->dim, attrs->start, operand_shape(step, i).dims[attrs->dim]);
}

static int zeros_like(const Derivation *step, int i) {
    return build_zeros(step->b, step->node.dtype, operand_shape(step, i));
}

/* An op along the node's dim that writes into x. */
static int written(Builder *b, Op op, int x, int second, int third, int dim) {
    return build_node(b, op, dtype_of(b, x), shape_of(b, x), 3, (int[]){x, second, third}, &(Attrs){.dim = dim});
}

static int dynamic_slice(Derivation *step, int i) {
    return written(step->b, OP_DYNAMIC_UPDATE, zeros_like(step, i), step->d, operand(step, 1), step->node.attrs->dim);
}

static int dynamic_update(Derivation *step, int i) {
    int dim = step->node.attrs->dim, start = operand(step, 2);
    if (i == 1) return build_dynamic_slice(step->b, step->d, start, dim, operand_shape(step, 1).dims[dim]);
    return written(step->b, OP_DYNAMIC_UPDATE, step->d, zeros_like(step, 1), start, dim);
}

static int take(Derivation *step, int i) {
    return written(step->b, OP_INDEX_ADD, zeros_like(step, i), operand(step, 1), step->d, step->node.attrs->dim);
}

static int index_add(Derivation *step, int i) {
    return i ? build_take(step->b, step->d, operand(step, 1), step->node.attrs->dim) : step->d;
}

/* Each element sums the gradients of the places whose index is its own. Where there are few of either, comparing all
 * costs little, and fuses with its neighbours. */
static int gather(Derivation *step, int i) {
    enum { MOST_COMPARED = 8 };
    Builder *b = step->b;
    int dim = step->node.attrs->dim, indices = operand(step, 1);
    if (min64(step->node.shape.dims[dim], operand_shape(step, i).dims[dim]) > MOST_COMPARED)
        return written(b, OP_SCATTER_ADD, zeros_like(step, i), indices, step->d, dim);
    Shape spaced = shape_insert(step->node.shape, dim + 1, 1);
    int own = build_iota(b, dtype_of(b, indices), SHAPE(operand_shape(step, i).dims[dim]), 0);
    own = build_along(b, own, dim + 1, spaced.rank);
    int chosen = build_binary(b, OP_EQ, build_reshape(b, indices, spaced), own);
    int addends = build_where_else(b, chosen, build_reshape(b, step->d, spaced), 0);
    return build_reduction(b, OP_SUM, addends, NO_NODE, 1u << dim, false);
}

static int scatter_add(Derivation *step, int i) {
    return i ? build_gather(step->b, step->d, operand(step, 1), step->node.attrs->dim) : step->d;
}

/* Of the sources with one index, only the one that stays has a gradient. */
static int scatter(Derivation *step, int i) {
    Builder *b = step->b;
    int dim = step->node.attrs->dim, indices = operand(step, 1);
    if (i == 0) return written(b, OP_SCATTER, step->d, indices, zeros_like(step, 2), dim);
    int source = build_iota(b, DT_I32, operand_shape(step, 2), dim);
    int winners = written(b, OP_SCATTER, build_zeros(b, DT_I32, step->node.shape), indices, source, dim);
    int stays = build_binary(b, OP_EQ, build_gather(b, winners, indices, dim), source);
    return build_where_else(b, stays, build_gather(b, step->d, indices, dim), 0);
}

static int reversed(Builder *b, int x, int dim) {
    int64_t size = shape_of(b, x).dims[dim];
    int i = build_iota(b, DT_I64, SHAPE(size), 0);
    return build_take(b, x, build_binary(b, OP_SUB, build_integer(b, DT_I64, size - 1), i), dim);
}

static int cumsum(Derivation *step, int i) {
    assert(i == 0);
    int dim = step->node.attrs->dim;
    return reversed(step->b, build_scan(step->b, OP_CUMSUM, reversed(step->b, step->d, dim), dim), dim);
}

/* x[j] has y[j - 1] * g[j], where g[j] = d[j] + x[j + 1] * g[j + 1]. That is solved by doubling, with no division, so
 * it holds at zeros too. After each round, link[j] is the product of the `reach` elements after j. */
static int cumprod(Derivation *step, int i) {
    Builder *b = step->b;
    int dim = step->node.attrs->dim, g = widened(b, step->d);
    int64_t size = step->node.shape.dims[dim];
    if (size == 1) return step->d;
    int link = build_slice(b, widened(b, operand(step, i)), dim, 1, size - 1);
    for (int64_t reach = 1; reach < size; reach *= 2) {
        int later = build_binary(b, OP_MUL, link, build_slice(b, g, dim, reach, size - reach));
        g = build_binary(b, OP_ADD, g, build_pad(b, later, dim, 0, reach));
        if (2 * reach >= size) break;
        int near = build_slice(b, link, dim, 0, size - 2 * reach);
        link = build_binary(b, OP_MUL, near, build_slice(b, link, dim, reach, size - 2 * reach));
    }
    int before = build_slice(b, widened(b, step->index), dim, 0, size - 1);
    before = build_pad_with(b, before, dim, 1, 0, (Scalar){.f = 1});
    return build_soft_cast(b, build_binary(b, OP_MUL, before, g), step->node.dtype);
}

/* Of equal elements, the last so far takes it. */
static int running_extreme(Derivation *step, int i) {
    Builder *b = step->b;
    int dim = step->node.attrs->dim, x = operand(step, i);
    int leads = build_cast(b, ties(b, x, step->index), DT_BOOL);
    leads = build_binary(b, OP_OR, leads, build_binary(b, OP_NE, x, x));
    int own = build_where_else(b, leads, build_iota(b, DT_I64, step->node.shape, dim), 0);
    int leaders = build_scan(b, OP_CUMMAX, own, dim);
    return written(b, OP_SCATTER_ADD, zeros_like(step, i), leaders, step->d, dim);
}

static int order(Derivation *step, int i) {
    int positions = build_second_result(step->b, step->index);
    return written(step->b, OP_SCATTER, zeros_like(step, i), positions, step->d, step->node.attrs->dim);
}

static int contract(Derivation *step, int i) {
    Builder *b = step->b;
    const Contraction *forward = step->node.attrs->contraction;
    Contraction labels = {.result_rank = (int8_t)operand_shape(step, i).rank};
    memcpy(labels.a, forward->result, MAX_DIMS);
    memcpy(labels.b, i ? forward->a : forward->b, MAX_DIMS);
    memcpy(labels.result, i ? forward->b : forward->a, MAX_DIMS);
    Dtype dtype = dtype_of(b, operand(step, i)), common = dtype == step->node.dtype ? dtype : DT_F32;
    int d = build_cast(b, step->d, common);
    return build_contract(b, d, build_cast(b, operand(step, 1 - i), common), &labels, dtype);
}

static int collective(const Derivation *step, Op op, int x) {
    Attrs attrs = *step->node.attrs;
    attrs.reduce = REDUCE_SUM;
    const char *why = arena_printf(step->b->graph->arena, "the gradient of the %s '%s'", op_table[step->node.op].name,
                                   step->node.name);
    return build_collective(step->b, op, x, &attrs, why);
}

static int reducing_collective(Derivation *step, int i) {
    Builder *b = step->b;
    Op op = step->node.op, back = op == OP_REDUCE ? OP_BROADCAST : op == OP_REDUCE_SCATTER ? OP_ALL_GATHER : op;
    ReduceOp reduce = step->node.attrs->reduce;
    int d = collective(step, back, step->d);
    if (reduce == REDUCE_SUM) return d;
    if (reduce == REDUCE_MEAN) return build_with_number(b, OP_DIV, d, step->node.attrs->group.size);
    int tied = ties(b, operand(step, i), op == OP_ALL_REDUCE ? step->index : collective(step, back, step->index));
    Attrs counting = {.group = step->node.attrs->group};
    return shared_among(b, d, tied,
                        build_collective(b, OP_ALL_REDUCE, tied, &counting, "a gradient is shared by ties"));
}

static int spreading_collective(Derivation *step, int i) {
    assert(i == 0);
    return collective(step, step->node.op == OP_BROADCAST ? OP_REDUCE : OP_REDUCE_SCATTER, step->d);
}

static int all_to_all(Derivation *step, int i) {
    Attrs attrs = *step->node.attrs;
    attrs.dim = step->node.attrs->concat_dim;
    attrs.concat_dim = step->node.attrs->dim;
    return build_node(step->b, OP_ALL_TO_ALL, step->node.dtype, operand_shape(step, i), 1, &step->d, &attrs);
}

/* A member that sent to several gets their gradients back in as many rounds. */
static int permute(Derivation *step, int i) {
    Builder *b = step->b;
    const Attrs *attrs = step->node.attrs;
    int *sent = arena_array(b->graph->arena, int, attrs->group.size), total = NO_NODE;
    Vec(Transfer) *rounds = arena_alloc(b->graph->arena, (size_t)attrs->transfer_count + 1, sizeof *rounds);
    for (int k = 0; k < attrs->transfer_count; k++) {
        Transfer pair = attrs->transfers[k];
        int round = sent[pair.from]++;
        vec_push(b->graph->arena, &rounds[round], (Transfer){.from = pair.to, .to = pair.from});
    }
    for (; rounds->count; rounds++) {
        Attrs back = {.group = attrs->group, .transfer_count = rounds->count, .transfers = rounds->items};
        int addend = build_node(b, OP_PERMUTE, step->node.dtype, operand_shape(step, i), 1, &step->d, &back);
        total = total == NO_NODE ? addend : build_binary(b, OP_ADD, total, addend);
    }
    return total;
}

static int (*const rules[OP_COUNT])(Derivation *, int) = {
    [OP_SUM] = sum,
    [OP_MAX] = extreme,
    [OP_MIN] = extreme,
    [OP_WELFORD] = welford,
    [OP_MAX_SUM_EXP] = max_sum_exp,
    [OP_CUMSUM] = cumsum,
    [OP_CUMPROD] = cumprod,
    [OP_CUMMAX] = running_extreme,
    [OP_CUMMIN] = running_extreme,
    [OP_ORDER] = order,
    [OP_RESHAPE] = reshape,
    [OP_TRANSPOSE] = transpose,
    [OP_EXPAND] = expand,
    [OP_SLICE] = slice,
    [OP_CONCAT] = concat,
    [OP_PAD] = pad,
    [OP_DYNAMIC_SLICE] = dynamic_slice,
    [OP_DYNAMIC_UPDATE] = dynamic_update,
    [OP_TAKE] = take,
    [OP_INDEX_ADD] = index_add,
    [OP_GATHER] = gather,
    [OP_SCATTER] = scatter,
    [OP_SCATTER_ADD] = scatter_add,
    [OP_CONTRACT] = contract,
    [OP_GROUPED] = grouped_gradient,
    [OP_GROUPED_OUTER] = grouped_gradient,
    [OP_ATTEND] = attention_gradient,
    [OP_ALL_REDUCE] = reducing_collective,
    [OP_REDUCE] = reducing_collective,
    [OP_REDUCE_SCATTER] = reducing_collective,
    [OP_BROADCAST] = spreading_collective,
    [OP_ALL_GATHER] = spreading_collective,
    [OP_ALL_TO_ALL] = all_to_all,
    [OP_PERMUTE] = permute,
};

bool has_gradient_rule(const Node *node) {
    OpClass class = op_table[node->op].class;
    if (class == CLASS_REDUCTION && node->arg_count > 1) return false;
    if (class == CLASS_GROUPED) return node->arg_count == 3;
    if (class == CLASS_CONTRACTION) return node->arg_count == 2 && !node->attrs->contraction->extent.total;
    return class == CLASS_ELEMENTWISE || class == CLASS_RESULT || rules[node->op];
}

int operand_gradient(Derivation *step, int i) {
    if (step->node.op == OP_ATTEND && step->d == NO_NODE) return NO_NODE;
    return op_table[step->node.op].class == CLASS_ELEMENTWISE ? elementwise(step, i) : rules[step->node.op](step, i);
}
