/* Composite ops become core ops, and `grad` nodes become backward passes over those.
 *
 * A composite op on 16-bit floats computes in f32, between a cast up and a soft cast down:
 *     rms_norm(x, w)  =>  f = cast x;  soft_cast(f * rsqrt(sum(f * f) / n + eps) * cast w)
 * Its elementwise steps are marked `recompute`, so that a backward pass keeps only its operands and row statistics.
 * Nothing is merged here: each of the user's values has a node of its own, of which a gradient may be asked. */
#include "ir/attention.h"
#include "ir/grouped.h"
#include "ir/passes.h"
#include "ir/rewrite/grouped.h"
#include "ir/rewrite/random.h"

#include <math.h>

/* A composite node, with its operands in the new graph. */
typedef struct {
    Builder *b;
    const Node *node;
    int args[5];
} Composite;

static int widened(const Composite *c, int operand) { return build_cast(c->b, c->args[operand], DT_F32); }
static int narrowed(const Composite *c, int x) { return build_soft_cast(c->b, x, c->node->dtype); }
static uint32_t last_dim(const Builder *b, int x) { return 1u << (shape_of(b, x).rank - 1); }

static int mean_over(Builder *b, int x, uint32_t dims, bool keepdim) {
    int sum = build_reduction(b, OP_SUM, x, NO_NODE, dims, keepdim);
    return build_binary(b, OP_DIV, sum, build_count(b, dtype_of(b, sum), shape_of(b, x), dims, 0));
}

static int gelu(const Composite *c) {
    return build_unary(c->b, c->node->attrs->tanh ? OP_GELU_TANH : OP_GELU_ERF, c->args[0]);
}

/* Not a maximum or minimum, whose gradient would be a half at the bound. PyTorch's is 0, from 2.14 on. */
static int bounded(Builder *b, int x, Op beyond, Scalar bound) {
    Dtype dtype = dtype_of(b, x);
    int limit = dtype_is_float(dtype) ? build_number(b, dtype, bound.f) : build_integer(b, dtype, bound.i);
    return build_where(b, build_binary(b, beyond, x, limit), limit, x);
}

static int clamp(const Composite *c) {
    const Attrs *attrs = c->node->attrs;
    int x = attrs->has_min ? bounded(c->b, c->args[0], OP_LE, attrs->min) : c->args[0];
    return attrs->has_max ? bounded(c->b, x, OP_GE, attrs->max) : x;
}

static int mean(const Composite *c) {
    return narrowed(c, mean_over(c->b, widened(c, 0), c->node->attrs->dims, c->node->attrs->keepdim));
}

static int variance(const Composite *c) {
    const Attrs *attrs = c->node->attrs;
    int x = widened(c, 0), welford = build_reduction(c->b, OP_WELFORD, x, NO_NODE, attrs->dims, attrs->keepdim);
    int squares = build_second_result(c->b, welford);
    int freedom = build_count(c->b, DT_F32, shape_of(c->b, x), attrs->dims, attrs->correction);
    return narrowed(c, build_binary(c->b, OP_DIV, squares, freedom));
}

static int softmax(const Composite *c) {
    Builder *b = c->b;
    int x = widened(c, 0), peak = build_reduction(b, OP_MAX_SUM_EXP, x, NO_NODE, 1u << c->node->attrs->dim, true);
    int total = build_second_result(b, peak), shifted = build_binary(b, OP_SUB, x, peak);
    if (c->node->op == OP_LOG_SOFTMAX)
        return narrowed(c, build_binary(b, OP_SUB, shifted, build_unary(b, OP_LOG, total)));
    int share = build_binary(b, OP_DIV, build_number(b, DT_F32, 1), total);
    return narrowed(c, build_binary(b, OP_MUL, build_unary(b, OP_EXP, shifted), share));
}

static int normalised(const Composite *c, int x, int mean_square) {
    Builder *b = c->b;
    int inverse = build_unary(b, OP_RSQRT, build_with_number(b, OP_ADD, mean_square, c->node->attrs->eps));
    int y = build_binary(b, OP_MUL, x, inverse);
    if (c->node->arg_count > 1) y = build_binary(b, OP_MUL, y, widened(c, 1));
    if (c->node->arg_count > 2) y = build_binary(b, OP_ADD, y, widened(c, 2));
    return narrowed(c, y);
}

static int rms_norm(const Composite *c) {
    int x = widened(c, 0);
    return normalised(c, x, mean_over(c->b, build_binary(c->b, OP_MUL, x, x), last_dim(c->b, x), true));
}

static int layer_norm(const Composite *c) {
    Builder *b = c->b;
    int x = widened(c, 0), centre = build_reduction(b, OP_WELFORD, x, NO_NODE, last_dim(b, x), true);
    int squares = build_second_result(b, centre);
    int spread = build_binary(b, OP_DIV, squares, build_count(b, DT_F32, shape_of(b, x), last_dim(b, x), 0));
    return normalised(c, build_binary(b, OP_SUB, x, centre), spread);
}

static int cross_entropy(const Composite *c) {
    Builder *b = c->b;
    int x = widened(c, 0), rank = shape_of(b, x).rank;
    int64_t classes = shape_of(b, x).dims[rank - 1];
    int labels = build_reshape(b, c->args[1], shape_with(shape_of(b, x), rank - 1, 1));
    if (classes > INT32_MAX) labels = build_cast(b, labels, DT_I64);
    int is_label = build_binary(b, OP_EQ, build_iota(b, dtype_of(b, labels), SHAPE(classes), 0), labels);
    int picked = build_reduction(b, OP_SUM, build_where_else(b, is_label, x, 0), NO_NODE, last_dim(b, x), true);
    int peak = build_reduction(b, OP_MAX_SUM_EXP, x, NO_NODE, last_dim(b, x), true);
    int log_total = build_unary(b, OP_LOG, build_second_result(b, peak));
    int loss = build_binary(b, OP_ADD, build_binary(b, OP_SUB, peak, picked), log_total);
    int counts = build_is_index(b, labels, classes);
    return build_reshape(b, build_where_else(b, counts, loss, 0), c->node->shape);
}

/* An operand of a product, with a label for each dim. */
typedef struct {
    int node;
    int8_t *labels;
} Term;

static int label_place(const Builder *b, Term term, int8_t label) {
    const int8_t *at = memchr(term.labels, label, (size_t)shape_of(b, term.node).rank);
    return at ? (int)(at - term.labels) : -1;
}

/* Drops the dims of size 1 that broadcast against the other operand, which then has their labels to itself. */
static void squeeze_broadcast(Builder *b, Term *term, Term other) {
    Shape shape = shape_of(b, term->node);
    for (int d = shape.rank - 1; d >= 0; d--) {
        int place = label_place(b, other, term->labels[d]);
        if (shape.dims[d] > 1 || place < 0 || shape_of(b, other.node).dims[place] == 1) continue;
        memmove(term->labels + d, term->labels + d + 1, (size_t)(MAX_DIMS - d - 1));
        shape = shape_remove(shape, d);
    }
    term->node = build_reshape(b, term->node, shape);
}

/* A label that only `other` sums over is given to `term` too, by broadcasting, so that nothing is rounded twice. */
static void share_lone_labels(Builder *b, Term *term, Term other, const Contraction *labels) {
    Shape theirs = shape_of(b, other.node);
    for (int d = 0; d < theirs.rank; d++) {
        int8_t label = other.labels[d];
        if (label_place(b, *term, label) >= 0 || memchr(labels->result, label, (size_t)labels->result_rank)) continue;
        memmove(term->labels + 1, term->labels, MAX_DIMS - 1);
        term->labels[0] = label;
        term->node = build_expand(b, term->node, shape_insert(shape_of(b, term->node), 0, theirs.dims[d]));
    }
}

static int product(const Composite *c, Contraction labels) {
    Term left = {c->args[0], labels.a}, right = {c->args[1], labels.b};
    squeeze_broadcast(c->b, &left, right);
    squeeze_broadcast(c->b, &right, left);
    share_lone_labels(c->b, &left, right, &labels);
    share_lone_labels(c->b, &right, left, &labels);
    return build_contract(c->b, left.node, right.node, &labels, c->node->dtype);
}

/* The result's dims are labels 0 to rank - 1, and the contracted one is `rank`. */
static Contraction matmul_labels(const Composite *c) {
    int rank = c->node->shape.rank, left = shape_of(c->b, c->args[0]).rank, right = shape_of(c->b, c->args[1]).rank;
    Contraction labels = {.result_rank = (int8_t)rank};
    for (int d = 0; d < rank; d++) labels.result[d] = (int8_t)d;
    for (int d = 0; d < left; d++) labels.a[d] = (int8_t)(d == left - 1 ? rank : rank - left + d);
    for (int d = 0; d < right; d++) labels.b[d] = (int8_t)(d == right - 2 ? rank : rank - right + d);
    return labels;
}

static int matmul(const Composite *c) { return product(c, matmul_labels(c)); }
static int einsum(const Composite *c) { return product(c, *c->node->attrs->contraction); }

static int linear(const Composite *c) {
    Contraction labels = matmul_labels(c);
    labels.b[0] = labels.b[1];
    labels.b[1] = labels.result_rank;
    if (c->node->arg_count == 2) return product(c, labels);
    int bias = narrowed(c, c->args[2]);
    return build_binary(c->b, OP_ADD, product(c, labels), bias);
}

/* A batch dim that only one operand has in full is that one's own. */
static int scaled_matmul(const Composite *c) {
    Builder *b = c->b;
    Shape shapes[4];
    for (int i = 0; i < 4; i++) shapes[i] = shape_of(b, c->args[i]);
    if (are_block_scales(shapes, shapes + 1, shapes + 2, shapes + 3)) return build_block_product(b, c->node, c->args);
    Contraction labels = matmul_labels(c);
    int args[] = {c->args[0], c->args[1], c->args[2], c->args[3]};
    for (int i = 0; i < 2; i++) {
        int8_t *term = i ? labels.b : labels.a;
        Shape shape = shape_of(b, args[i]);
        for (int d = shape.rank - 3; d >= 0; d--) {
            if (shape.dims[d] == c->node->shape.dims[term[d]]) continue;
            shape = shape_remove(shape, d);
            memmove(term + d, term + d + 1, (size_t)(shape.rank - d));
        }
        args[i] = build_reshape(b, args[i], shape);
    }
    Attrs attrs = {.contraction = arena_copy(b->graph->arena, &labels, sizeof labels)};
    return build_node(b, OP_CONTRACT, c->node->dtype, c->node->shape, 4, args, &attrs);
}

static int grouped_matmul(const Composite *c) { return build_grouped(c->b, c->node, c->args); }

static bool is_filled_with(const Builder *b, int x, Scalar value) {
    const Node *node = graph_node(b->graph, graph_node(b->graph, x)->root);
    return node->op == OP_CONSTANT && !node->attrs->values && node->attrs->value.i == value.i;
}

static int both(Builder *b, int x, int y) {
    return x == NO_NODE ? y : y == NO_NODE ? x : build_binary(b, OP_AND, x, y);
}

/* A mask that hides only keys to which the bias adds minus infinity, so that their tiles are skipped; or NO_NODE. */
static int mask_in_bias(Builder *b, int bias, int depth) { /* NOLINT(misc-no-recursion): `depth` deep */
    Node node = *graph_node(b->graph, bias);
    if (!depth || !dtype_is_float(node.dtype) || dtype_is_fp8(node.dtype)) return NO_NODE;
    if (node.op == OP_WHERE && is_filled_with(b, node.args[1], (Scalar){.f = -INFINITY}))
        return build_unary(b, OP_NOT, node.args[0]);
    if (node.op == OP_WHERE && is_filled_with(b, node.args[2], (Scalar){.f = -INFINITY})) return node.args[0];
    if (node.op != OP_ADD && node.op != OP_CAST && node.op != OP_EXPAND) return NO_NODE;
    int first = mask_in_bias(b, node.args[0], depth - 1);
    return node.op == OP_ADD ? both(b, first, mask_in_bias(b, node.args[1], depth - 1)) : first;
}

static int attention(const Composite *c) {
    Builder *b = c->b;
    AttendOperands given = attend_operands(c->node);
    Attrs attrs = *c->node->attrs;
    int args[MAX_ATTENTION_OPERANDS] = {c->args[0], c->args[1], c->args[2]}, count = 3;
    if (attrs.causal) {
        int64_t queries = shape_of(b, args[0]).dims[2], keys = shape_of(b, args[1]).dims[2];
        args[count++] = build_with_integer(b, OP_ADD, build_iota(b, DT_I32, SHAPE(queries), 0), keys - queries);
        args[count++] = build_iota(b, DT_I32, SHAPE(keys), 0);
    }
    int mask = given.mask ? c->args[given.mask] : given.bias ? mask_in_bias(b, c->args[given.bias], 4) : NO_NODE;
    attrs.masked = mask != NO_NODE && !is_filled_with(b, mask, (Scalar){.i = 1});
    if (attrs.masked) args[count++] = mask;
    if (given.bias) args[count++] = c->args[given.bias];
    if (given.sinks) args[count++] = c->args[given.sinks];
    return build_node(b, OP_ATTEND, c->node->dtype, c->node->shape, count, args, &attrs);
}

static int argmin(const Composite *c) {
    int reversed = build_unary(c->b, dtype_is_float(dtype_of(c->b, c->args[0])) ? OP_NEG : OP_BITWISE_NOT, c->args[0]);
    return build_reduction(c->b, OP_ARGMAX, reversed, NO_NODE, c->node->attrs->dims, c->node->attrs->keepdim);
}

/* A scan gives the gradient what it needs, with no division. */
static int prod(const Composite *c) {
    int x = dtype_is_float(c->node->dtype) ? widened(c, 0) : c->args[0];
    for (int d = shape_of(c->b, x).rank - 1; d >= 0; d--) {
        int64_t size = shape_of(c->b, x).dims[d];
        if (c->node->attrs->dims >> d & 1 && size > 1)
            x = build_slice(c->b, build_scan(c->b, OP_CUMPROD, x, d), d, size - 1, 1);
    }
    return build_reshape(c->b, narrowed(c, x), c->node->shape);
}

static int sort(const Composite *c) {
    const Attrs *attrs = c->node->attrs;
    int positions = build_iota(c->b, DT_I32, shape_of(c->b, c->args[0]), attrs->dim);
    int sorted = build_order(c->b, c->args[0], positions, attrs, c->node->shape.dims[attrs->dim]);
    return c->node->op == OP_SORT ? sorted : build_cast(c->b, build_second_result(c->b, sorted), DT_I64);
}

static int random_numbers(const Composite *c) { return build_random(c->b, c->node, c->args[0], c->args[1]); }

static int (*const expansions[OP_COUNT])(const Composite *) = {
    [OP_GELU] = gelu,
    [OP_CLAMP] = clamp,
    [OP_MEAN] = mean,
    [OP_VAR] = variance,
    [OP_MATMUL] = matmul,
    [OP_LINEAR] = linear,
    [OP_EINSUM] = einsum,
    [OP_SCALED_MATMUL] = scaled_matmul,
    [OP_SOFTMAX] = softmax,
    [OP_LOG_SOFTMAX] = softmax,
    [OP_RMS_NORM] = rms_norm,
    [OP_LAYER_NORM] = layer_norm,
    [OP_CROSS_ENTROPY] = cross_entropy,
    [OP_GROUPED] = grouped_matmul,
    [OP_ATTENTION] = attention,
    [OP_PROD] = prod,
    [OP_ARGMIN] = argmin,
    [OP_SORT] = sort,
    [OP_ARGSORT] = sort,
    [OP_RANDOM] = random_numbers,
};

static int expand_composite(Builder *b, const Node *node, const int *map) {
    Composite composite = {b, node, {0}};
    for (int i = 0; i < node->arg_count; i++) composite.args[i] = map[node->args[i]];
    int first = b->graph->nodes.count, result = expansions[node->op](&composite);
    for (int i = first; i < result; i++) {
        Node *step = graph_node(b->graph, i);
        step->recompute |= op_table[step->op].class == CLASS_ELEMENTWISE || op_table[step->op].class == CLASS_VIEW;
    }
    return result;
}

typedef struct {
    const Graph *graph;
    Builder b;
    Differentiator differentiator;
    int *map;
    int *next_grad; /* the next `grad` node with the same y and dy, or 0 */
    int *gradient;  /* of a `grad` node, once its backward pass is made; else 0 */
    bool plain_attention, without_calls;
} Decomposer;

static void link_grads(Decomposer *state, Arena *scratch) {
    Map following = {.arena = scratch};
    for (int i = state->graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph_node(state->graph, i);
        if (node->op != OP_GRAD) continue;
        int key[] = {node->args[0], node->arg_count > 2 ? node->args[2] : NO_NODE};
        int *slot = map_slot(&following, key, sizeof key);
        state->next_grad[i] = *slot == MAP_ABSENT ? 0 : *slot;
        *slot = i;
    }
}

/* One backward pass for this `grad` node and the later ones like it. An x that comes after y has no part in it. */
static bool share_backward_pass(Decomposer *state, int first) {
    const Node *node = graph_node(state->graph, first);
    IntVec grads = {0}, xs = {0};
    for (int i = first; i; i = state->next_grad[i]) {
        int x = graph_node(state->graph, i)->args[1];
        if (x > node->args[0] && i != first) continue;
        vec_push(state->differentiator.scratch, &grads, i);
        vec_push(state->differentiator.scratch, &xs, state->map[x]);
    }
    int dy = node->arg_count > 2 ? state->map[node->args[2]] : NO_NODE, first_new = state->b.graph->nodes.count;
    if (!differentiate(&state->differentiator, state->map[node->args[0]], dy, xs.items, xs.count)) return false;
    for (int i = grads.count - 1; i >= 0; i--) {
        state->gradient[grads.items[i]] = xs.items[i];
        Node *result = graph_node(state->b.graph, xs.items[i]);
        if (xs.items[i] >= first_new) result->name = graph_node(state->graph, grads.items[i])->name;
    }
    return true;
}

static int gradient_of(Decomposer *state, int index) {
    const Node *node = graph_node(state->graph, index);
    if (dtype_is_fp8(node->dtype)) {
        error_at(state->differentiator.diag, node->pos, "'%s' is fp8, and fp8 values have no gradient",
                 graph_arg(state->graph, node, 1)->name);
        return NO_NODE;
    }
    if (node->args[1] > node->args[0]) return build_zeros(&state->b, node->dtype, node->shape);
    if (!state->gradient[index] && !share_backward_pass(state, index)) return NO_NODE;
    state->b.origin.stage = graph_node(state->b.graph, state->gradient[index])->stage;
    state->b.origin.backward = true;
    return build_identity(&state->b, state->gradient[index]);
}

static int made_plain(Decomposer *state, int attend) {
    Node node = *graph_node(state->b.graph, attend);
    int unused;
    return build_plain_attention(&state->b, state->differentiator.diag, &node, node.args, &unused);
}

/* The gradient of an equivalent is that of its second operand. */
static int with_given_gradient(Decomposer *state, const Node *node) {
    int *args = arena_array(state->differentiator.scratch, int, node->arg_count);
    for (int i = 0; i < node->arg_count; i++) args[i] = state->map[node->args[i]];
    if (node->op == OP_WITH_GRADIENT)
        return with_gradient(&state->differentiator, args[0], args[1], args + 2, node->arg_count / 2 - 1);
    if (state->without_calls) return args[1];
    int placeholder = build_zeros(&state->b, node->dtype, node->shape);
    return with_gradient(&state->differentiator, args[0], placeholder, (int[]){args[1], placeholder}, 1);
}

static int decompose_node(Decomposer *state, int index) {
    Builder *b = &state->b;
    const Node *node = graph_node(state->graph, index);
    b->origin = *node;
    int first = b->graph->nodes.count, result;
    if (node->op == OP_GRAD)
        result = gradient_of(state, index);
    else if (node->op == OP_STOP_GRADIENT)
        result = stop_gradient(&state->differentiator, state->map[node->args[0]]);
    else if (node->op == OP_RESULT_GRADIENT)
        result = build_zeros(b, node->dtype, node->shape);
    else if (node->op == OP_EQUIVALENT || node->op == OP_WITH_GRADIENT)
        result = with_given_gradient(state, node);
    else if (expansions[node->op])
        result = expand_composite(b, node, state->map);
    else
        result = build_copy(b, node, state->map);
    if (node->op == OP_ATTENTION && state->plain_attention) result = made_plain(state, result);
    if (result == NO_NODE) return NO_NODE;
    if (result >= first) graph_node(b->graph, result)->sharding = NULL;
    if (result < first || node->sharding) result = build_identity(b, result);
    graph_node(b->graph, result)->sharding = node->sharding;
    return result;
}

static bool reads_recomputed(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        for (int i = 0; node->backward && i < node->arg_count; i++)
            if (graph_arg(graph, node, i)->recompute) return true;
    return false;
}

/* `plain_attention` says how to write attention, and is set if that has to change. */
static Graph *decompose_nodes(PassContext *context, const Graph *graph, bool *plain_attention) {
    Arena scratch = {0};
    int count = graph->nodes.count, done = 0;
    Decomposer state = {.graph = graph,
                        .plain_attention = *plain_attention,
                        .without_calls = context->without_calls,
                        .b = build_begin(context->arena, graph),
                        .differentiator = {.b = &state.b, .diag = context->diag, .scratch = &scratch}};
    state.differentiator.most_nodes = (int)min64(1000000 + 100 * (int64_t)count, INT32_MAX / 2);
    state.map = arena_array(&scratch, int, count);
    state.next_grad = arena_array(&scratch, int, count);
    state.gradient = arena_array(&scratch, int, count);
    link_grads(&state, &scratch);
    while (done < count && (state.map[done] = decompose_node(&state, done)) != NO_NODE) done++;
    Graph *result = done == count ? build_end(&state.b, state.map) : NULL;
    *plain_attention = state.differentiator.needs_plain_attention;
    if (result && state.differentiator.stores_scores && context->notes)
        text_add(context->notes, "a bias's gradient keeps attention's scores in memory, since it is needed for each "
                                 "pair of a query and a key\n");
    arena_free(&scratch);
    return result;
}

Graph *decompose(PassContext *context, const Graph *graph) {
    bool plain_attention = false;
    Graph *result = decompose_nodes(context, graph, &plain_attention);
    if (plain_attention) {
        if (context->notes)
            text_add(context->notes, "attention keeps its scores in memory, since its gradient is differentiated\n");
        result = decompose_nodes(context, graph, &plain_attention);
    }
    return result && reads_recomputed(result) ? copy_recomputed(context->arena, result) : result;
}
