/* Attention as contractions and a softmax, with the scores in memory. The heads of a group share their keys and values
 * through a label that those lack, so nothing is repeated:
 *     scores[b,g,r,s,t] = q[b,g,r,s,d] k[b,g,t,d]        out[b,g,r,s,d] = p[b,g,r,s,t] v[b,g,t,d] */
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

static int visible(const Attention *a) {
    const Attrs *attrs = a->node->attrs;
    const int *end = a->args + a->node->arg_count - attrs->masked;
    int mask = attrs->masked ? grouped(a, *end, false) : NO_NODE;
    if (!attrs->causal) return mask;
    int earlier = build_binary(a->b, OP_LE, end[-1], build_along(a->b, end[-2], 0, 2));
    return attrs->masked ? build_binary(a->b, OP_AND, earlier, mask) : earlier;
}

static int where_seen(const Attention *a, int x, double otherwise) {
    return a->seen == NO_NODE ? x : build_where_else(a->b, a->seen, x, otherwise);
}

static int scores(const Attention *a) {
    int products = build_contract(a->b, grouped(a, a->args[0], false), a->args[1], &to_scores, DT_F32);
    return where_seen(a, build_with_number(a->b, OP_MUL, products, a->node->attrs->scale), -INFINITY);
}

static int weighted(const Attention *a, int weights, int x, const Contraction *labels) {
    return build_contract(a->b, build_soft_cast(a->b, weights, a->node->dtype), x, labels, a->node->dtype);
}

static int forward(const Attention *a, int *lse) {
    Builder *b = a->b;
    int s = scores(a), peak = build_reduction(b, OP_MAX_SUM_EXP, s, NO_NODE, KEY_DIM, true);
    int total = build_second_result(b, peak), sees = build_with_number(b, OP_NE, total, 0);
    int log_total = build_binary(b, OP_ADD, peak, build_unary(b, OP_LOG, total));
    *lse = build_reshape(b, build_where_else(b, sees, log_total, INFINITY), shape_remove(a->node->shape, 3));
    int p = build_binary(b, OP_DIV, build_unary(b, OP_EXP, build_binary(b, OP_SUB, s, peak)), total);
    return build_reshape(b, weighted(a, build_where_else(b, sees, p, 0), a->args[2], &to_queries), a->node->shape);
}

static int backward(const Attention *a, int *dv) {
    Builder *b = a->b;
    int dout = grouped(a, a->args[3], false), lse = grouped(a, a->args[4], true), delta = grouped(a, a->args[5], true);
    int p = build_unary(b, OP_EXP, build_binary(b, OP_SUB, scores(a), lse));
    int dp = build_contract(b, dout, a->args[2], &to_scores, DT_F32);
    int ds = where_seen(a, build_binary(b, OP_MUL, p, build_binary(b, OP_SUB, dp, delta)), 0);
    ds = build_with_number(b, OP_MUL, ds, a->node->attrs->scale);
    if (a->node->op == OP_ATTEND_DQ) return build_reshape(b, weighted(a, ds, a->args[1], &to_queries), a->node->shape);
    *dv = weighted(a, p, dout, &to_keys);
    return weighted(a, ds, grouped(a, a->args[0], false), &to_keys);
}

int build_plain_attention(Builder *b, Diag *diag, const Node *node, const int *args, int *second_result) {
    Shape q = shape_of(b, args[0]), k = shape_of(b, args[1]);
    if (q.dims[0] * q.dims[1] * q.dims[2] > MAX_ELEMENTS / k.dims[2]) {
        error_at(diag, node->pos,
                 "'%s' cannot be flash attention here, and its scores are past the limit of 2^40 elements", node->name);
        return NO_NODE;
    }
    Attention attention = {.b = b, .node = node};
    memcpy(attention.args, args, sizeof *args * (size_t)node->arg_count);
    attention.seen = visible(&attention);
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
