/* Attention as contractions and a softmax, with the scores in memory. The heads of a group share their keys and values
 * through a label that those lack, so nothing is repeated:
 *     scores[b,g,r,s,t] = q[b,g,r,s,d] k[b,g,t,d]        out[b,g,r,s,d] = p[b,g,r,s,t] v[b,g,t,d] */
#include "ir/attention.h"
#include "ir/lse.h"
#include "ir/passes.h"
#include "ir/rewrite/gradient.h"

#include <math.h>

enum { BATCH, GROUP, HEAD, QUERY, KEY, DEPTH, KEY_DIM = 1u << KEY };

/* clang-format off */
#define QUERIES {BATCH, GROUP, HEAD, QUERY, DEPTH}
#define KEYS {BATCH, GROUP, KEY, DEPTH}
#define SCORES {BATCH, GROUP, HEAD, QUERY, KEY}
/* clang-format on */
static const Contraction to_scores = {.a = QUERIES, .b = KEYS, .result = SCORES, .result_rank = 5};
static const Contraction to_queries = {.a = SCORES, .b = KEYS, .result = QUERIES, .result_rank = 5};
static const Contraction to_keys = {.a = SCORES, .b = QUERIES, .result = KEYS, .result_rank = 4};

typedef struct {
    Builder *b;
    const Node *node;
    AttendOperands at;
    int args[MAX_ATTENTION_OPERANDS];
    int seen; /* which scores count, or NO_NODE for all */
} Attention;

/* [B, H, S, n] or [B, H, S], or what broadcasts to the first, as [B, G, H / G, S, n]. */
static int grouped(const Attention *a, int x, bool per_query) {
    Shape shape = shape_of(a->b, x);
    while (shape.rank < 4) shape = shape_insert(shape, per_query ? 3 : 0, 1);
    int64_t groups = min64(shape.dims[1], shape_of(a->b, a->args[1]).dims[1]);
    return build_reshape(a->b, x, shape_insert(shape_with(shape, 1, shape.dims[1] / groups), 1, groups));
}

static int both(const Attention *a, int x, int y) { return x == NO_NODE ? y : build_binary(a->b, OP_AND, x, y); }

static int wide_operand(const Attention *a, int operand) {
    return build_cast(a->b, grouped(a, a->args[operand], false), DT_F32);
}

static int visible(const Attention *a) {
    int seen = NO_NODE;
    if (a->at.query_positions)
        seen = build_binary(a->b, OP_LE, a->args[a->at.key_positions],
                            build_along(a->b, a->args[a->at.query_positions], 0, 2));
    if (a->at.mask) seen = both(a, seen, grouped(a, a->args[a->at.mask], false));
    return a->at.bias ? both(a, seen, build_with_number(a->b, OP_NE, wide_operand(a, a->at.bias), -INFINITY)) : seen;
}

static int where_seen(const Attention *a, int x, double otherwise) {
    return a->seen == NO_NODE ? x : build_where_else(a->b, a->seen, x, otherwise);
}

/* `slope` is the cap's derivative, or NO_NODE. */
static int scores(const Attention *a, int *slope) {
    Builder *b = a->b;
    double cap = a->node->attrs->softcap;
    int s = build_contract(b, grouped(a, a->args[0], false), a->args[1], &to_scores, DT_F32);
    s = build_with_number(b, OP_MUL, s, a->node->attrs->scale);
    *slope = NO_NODE;
    if (cap) {
        int bent = build_unary(b, OP_TANH, build_with_number(b, OP_DIV, s, cap));
        *slope = build_with_number(b, OP_ADD, build_unary(b, OP_NEG, build_binary(b, OP_MUL, bent, bent)), 1);
        s = build_with_number(b, OP_MUL, bent, cap);
    }
    return where_seen(a, a->at.bias ? build_binary(b, OP_ADD, s, wide_operand(a, a->at.bias)) : s, -INFINITY);
}

static int with_sinks(const Attention *a, int s) {
    Builder *b = a->b;
    Shape shape = shape_of(b, s);
    int sinks = grouped(a, build_along(b, build_cast(b, a->args[a->at.sinks], DT_F32), 0, 3), false);
    int parts[] = {s, build_expand(b, sinks, shape_with(shape, KEY, 1))};
    return build_node(b, OP_CONCAT, DT_F32, shape_with(shape, KEY, shape.dims[KEY] + 1), 2, parts,
                      &(Attrs){.dim = KEY});
}

static int weighted(const Attention *a, int weights, int x, const Contraction *labels) {
    return build_contract(a->b, build_soft_cast(a->b, weights, a->node->dtype), x, labels, a->node->dtype);
}

static int forward(const Attention *a, int *lse) {
    Builder *b = a->b;
    int slope, s = scores(a, &slope);
    int peak = build_reduction(b, OP_MAX_SUM_EXP, a->at.sinks ? with_sinks(a, s) : s, NO_NODE, KEY_DIM, true);
    int total = build_second_result(b, peak), sees = build_with_number(b, OP_NE, total, 0);
    *lse = build_reshape(b, build_lse(b, peak, total), shape_with(a->node->shape, 3, 2));
    int p = build_binary(b, OP_DIV, build_unary(b, OP_EXP, build_binary(b, OP_SUB, s, peak)), total);
    return build_reshape(b, weighted(a, build_where_else(b, sees, p, 0), a->args[2], &to_queries), a->node->shape);
}

static int score_gradients(const Attention *a, int *p, int *slope) {
    Builder *b = a->b;
    int dout = grouped(a, a->args[3], false), delta = grouped(a, a->args[5], true);
    Lse lse = split_lse(b, grouped(a, a->args[4], false));
    *p = build_share(b, scores(a, slope), lse);
    int dp = build_contract(b, dout, a->args[2], &to_scores, DT_F32);
    return build_binary(b, OP_MUL, *p, build_binary(b, OP_SUB, dp, delta));
}

static int summed_in_bins(const Attention *a, int ds) {
    Builder *b = a->b;
    int each = where_seen(a, build_binary(b, OP_MUL, ds, wide_operand(a, a->at.weights)), 0),
        bins = grouped(a, a->args[a->at.bins], false);
    each = build_reshape(b, each, shape_insert(shape_of(b, each), DEPTH, 1));
    bins = build_reshape(b, bins, shape_insert(shape_of(b, bins), DEPTH, 1));
    int inside = build_binary(b, OP_EQ, bins, build_iota(b, dtype_of(b, bins), SHAPE(a->node->shape.dims[3]), 0));
    uint32_t summed = is_by_key(a->node->op) ? 1u << HEAD | 1u << QUERY : KEY_DIM;
    return build_reshape(b, build_reduction(b, OP_SUM, build_where_else(b, inside, each, 0), NO_NODE, summed, false),
                         a->node->shape);
}

static int backward(const Attention *a, int *dv) {
    Builder *b = a->b;
    int p, slope, ds = score_gradients(a, &p, &slope);
    if (sums_in_bins(a->node->op)) return summed_in_bins(a, ds);
    ds = where_seen(a, slope == NO_NODE ? ds : build_binary(b, OP_MUL, ds, slope), 0);
    ds = build_with_number(b, OP_MUL, ds, a->node->attrs->scale);
    if (a->node->op == OP_ATTEND_DQ) return build_reshape(b, weighted(a, ds, a->args[1], &to_queries), a->node->shape);
    *dv = weighted(a, p, grouped(a, a->args[3], false), &to_keys);
    return weighted(a, ds, grouped(a, a->args[0], false), &to_keys);
}

static Attention begin(Builder *b, const Node *node, const int *args) {
    Attention attention = {.b = b, .node = node, .at = attend_operands(node)};
    memcpy(attention.args, args, sizeof *args * (size_t)node->arg_count);
    attention.seen = visible(&attention);
    return attention;
}

int build_score_gradients(Builder *b, const Attrs *attrs, const int *args, int count) {
    Node node = {.op = OP_ATTEND_DQ, .arg_count = count, .attrs = attrs};
    Attention attention = begin(b, &node, args);
    int p, slope, ds = where_seen(&attention, score_gradients(&attention, &p, &slope), 0);
    return build_reshape(b, ds, shape_with(shape_of(b, args[0]), 3, shape_of(b, args[1]).dims[2]));
}

int build_plain_attention(Builder *b, Diag *diag, const Node *node, const int *args, int *second_result) {
    Shape q = shape_of(b, args[0]), k = shape_of(b, args[1]);
    if (q.dims[0] * q.dims[1] * q.dims[2] > MAX_ELEMENTS / k.dims[2]) {
        error_at(diag, node->pos,
                 "'%s' cannot be flash attention here, and its scores are past the limit of 2^40 elements", node->name);
        return NO_NODE;
    }
    Attention attention = begin(b, node, args);
    return node->op == OP_ATTEND ? forward(&attention, second_result) : backward(&attention, second_result);
}

Graph *lower_attention(PassContext *context, const Graph *graph) {
    Builder b = build_begin(context->arena, graph);
    int *map = arena_array(context->arena, int, graph->nodes.count);
    int *second = arena_array(context->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (op_table[node->op].class == CLASS_ATTENTION) {
            int args[MAX_ATTENTION_OPERANDS] = {0};
            for (int k = 0; k < node->arg_count; k++) args[k] = map[node->args[k]];
            b.origin = *node;
            if ((map[i] = build_plain_attention(&b, context->diag, node, args, &second[i])) == NO_NODE) return NULL;
        } else {
            bool is_lowered = node->op == OP_RESULT && second[node->args[0]];
            map[i] = is_lowered ? second[node->args[0]] : build_copy(&b, node, map);
        }
    }
    return build_end(&b, map);
}
