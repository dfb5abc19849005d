/* The gradients of attention.
 *
 * A bias's is the scores', which is too large to store. But a bias is mostly made of small values by elementwise ops,
 * and then the chain rule only multiplies each score's gradient by a weight. So it is followed up to a value that is
 * the same for all keys, as ALiBi's slopes are, or for all queries, or to a small table, as T5's is. attend_dbias sums
 * each query's or each key's weighted gradients for that value, or for each of that table's entries. */
#include "ir/attention.h"
#include "ir/lse.h"
#include "ir/rewrite/gradient.h"

enum { MOST_SOURCES = 4, MOST_VISITS = 64 };

/* With a table, its indexed dim stands in the place of the side that is summed over, which is where the bins are. */
typedef struct {
    ScoreTerm term;
    int weight, bin;
    int64_t bins;
    bool by_key;
} Source;

typedef struct {
    Derivation *step;
    Source sources[MOST_SOURCES];
    int count, visits;
} Search;

static int widened(Builder *b, int x) { return build_cast(b, x, DT_F32); }

/* Those that all backward ops begin with. Returns how many. */
static int backward_operands(const Derivation *step, int *args) {
    Builder *b = step->b, forward = {b->graph, step->node};
    int count = step->node.arg_count - !!attend_operands(&step->node).sinks, d = widened(b, step->d);
    for (int k = 0; k < count; k++) args[k < 3 ? k : 3 + k] = step->node.args[k];
    args[3] = step->d;
    args[4] = build_second_result(&forward, step->index);
    args[5] = build_reduction(b, OP_SUM, build_binary(b, OP_MUL, d, widened(b, step->index)), NO_NODE, 1u << 3, false);
    return count + 3;
}

/* Where each of the scores' dims is among the term's that are not of size 1, or -1; and the sizes of those. */
static Shape squeezed(const Builder *b, const ScoreTerm *term, int8_t places[SCORE_DIMS]) {
    Shape shape = shape_of(b, term->node), sizes = {0};
    memset(places, -1, SCORE_DIMS);
    for (int d = 0; d < shape.rank; d++) {
        if (term->dims[d] == NO_SCORE_DIM) continue;
        places[term->dims[d]] = (int8_t)sizes.rank;
        sizes.dims[sizes.rank++] = shape.dims[d];
    }
    return sizes;
}

static int as_scores(Builder *b, const ScoreTerm *term) {
    int8_t places[SCORE_DIMS], perm[MAX_DIMS], count = 0;
    Shape sizes = squeezed(b, term, places), shape = {SCORE_DIMS, {1, 1, 1, 1}};
    for (int d = 0; d < SCORE_DIMS; d++)
        if (places[d] >= 0) shape.dims[d] = sizes.dims[perm[count++] = places[d]];
    return build_reshape(b, build_transpose(b, build_reshape(b, term->node, sizes), perm), shape);
}

/* Sums x over the dims of the scores that the term lacks. */
static int as_term(Builder *b, int x, const ScoreTerm *term) {
    int8_t places[SCORE_DIMS], perm[MAX_DIMS], count = 0;
    uint32_t lacking = 0;
    squeezed(b, term, places);
    for (int d = 0; d < SCORE_DIMS; d++) {
        if (places[d] < 0) lacking |= 1u << d;
        if (places[d] >= 0) perm[places[d]] = count++;
    }
    if (lacking) x = build_reduction(b, OP_SUM, x, NO_NODE, lacking, false);
    x = build_reshape(b, build_transpose(b, x, perm), shape_of(b, term->node));
    return build_soft_cast(b, x, dtype_of(b, term->node));
}

static bool follows(const ScoreTerm *term, ScoreDim dim) { return memchr(term->dims, dim, sizeof term->dims); }
static bool follows_both(const ScoreTerm *term) { return follows(term, SCORE_QUERY) && follows(term, SCORE_KEY); }

/* A key's sums run over all heads of its group. This many of them need bins of their own. */
static int64_t heads_apart(const Derivation *step, const Source *source) {
    if (!source->by_key || !follows(&source->term, SCORE_HEAD)) return 1;
    return step->node.shape.dims[1] / shape_of(step->b, step->node.args[1]).dims[1];
}

static bool add_source(Search *s, Source source) {
    if (s->count == MOST_SOURCES || source.bins > MAX_ATTENTION_BINS / heads_apart(s->step, &source)) return false;
    s->sources[s->count++] = source;
    return true;
}

static bool add_table(Search *s, ScoreTerm table, int dim, const ScoreTerm *indices, int weight) {
    Builder *b = s->step->b;
    int64_t entries = shape_of(b, table.node).dims[dim];
    table.dims[dim] = NO_SCORE_DIM;
    if (follows_both(&table)) return false;
    bool by_key = follows(&table, SCORE_KEY);
    if (entries > 1) table.dims[dim] = by_key ? SCORE_QUERY : SCORE_KEY;
    return add_source(s, (Source){table, weight, as_scores(b, indices), entries, by_key});
}

/* The term is that take, or the same with its indices in another shape. */
static bool add_taken(Search *s, const ScoreTerm *term, Node take, int weight) {
    Builder *b = s->step->b;
    Shape shape = shape_of(b, take.args[0]), taken = shape_of(b, term->node),
          places = {.rank = taken.rank - shape.rank + 1};
    int dim = take.attrs->dim;
    ScoreTerm table = {.node = take.args[0]}, indices;
    if (places.rank < 0) return false;
    for (int d = 0; d < MAX_DIMS; d++) {
        int at = d < dim ? d : d + places.rank - 1;
        bool is_kept = d != dim && d < shape.rank;
        if (is_kept && shape.dims[d] != taken.dims[at]) return false;
        table.dims[d] = (int8_t)(is_kept ? term->dims[at] : NO_SCORE_DIM);
        indices.dims[d] = (int8_t)(d < places.rank ? term->dims[dim + d] : NO_SCORE_DIM);
        if (d < places.rank) places.dims[d] = taken.dims[dim + d];
    }
    indices.node = build_reshape(b, take.args[1], places);
    return add_table(s, table, dim, &indices, weight);
}

static bool add_gathered(Search *s, const ScoreTerm *term, Node gather, int weight) {
    ScoreTerm operands[] = {*term, *term};
    for (int i = 0; i < 2; i++) {
        Shape shape = shape_of(s->step->b, operands[i].node = gather.args[i]);
        for (int d = 0; d < shape.rank; d++)
            if (shape.dims[d] == 1) operands[i].dims[d] = NO_SCORE_DIM;
    }
    return add_table(s, operands[0], gather.attrs->dim, &operands[1], weight);
}

/* The term's gradient is the scores' times `weight`. False if that would have to be stored. */
static bool find_sources(Search *s, const ScoreTerm *term,
                         int weight) { /* NOLINT(misc-no-recursion): MOST_VISITS deep */
    Builder *b = s->step->b;
    Node node = *graph_node(b->graph, term->node);
    if (++s->visits > MOST_VISITS || dtype_is_fp8(node.dtype)) return false;
    if (!follows_both(term))
        return add_source(s, (Source){*term, weight, build_integer(b, DT_I32, 0), 1, follows(term, SCORE_KEY)});
    if (is_wanted(s->step->state, term->node)) return false;
    if (node.op == OP_TAKE) return add_taken(s, term, node, weight);
    if (node.op == OP_GATHER) return add_gathered(s, term, node, weight);
    ScoreTerm operands[3];
    if (node.op == OP_RESHAPE && !term_operand(b->graph, term, 0, operands)) {
        Node flat = *graph_node(b->graph, node.args[0]);
        return flat.op == OP_TAKE && !is_wanted(s->step->state, node.args[0]) && add_taken(s, term, flat, weight);
    }
    int args[3];
    for (int i = 0; i < node.arg_count; i++) {
        if (!term_operand(b->graph, term, i, &operands[i])) return false;
        args[i] = as_scores(b, &operands[i]);
    }
    Derivation on_scores = {b, as_scores(b, term), node, .d = weight};
    on_scores.node.args = args;
    on_scores.node.shape = shape_of(b, on_scores.index);
    for (int i = 0; i < node.arg_count; i++) {
        if (!is_active(s->step->state, node.args[i])) continue;
        int passed = op_table[node.op].class == CLASS_VIEW ? weight : elementwise_gradient(&on_scores, i);
        if (passed != NO_NODE && !find_sources(s, &operands[i], passed)) return false;
    }
    return true;
}

/* [B, H, S, bins], or by key [B, H or G, bins, T]. `args` has room for two more. */
static int binned_sums(const Derivation *step, const Source *source, int *args, int count) {
    Builder *b = step->b;
    args[count] = source->weight, args[count + 1] = source->bin;
    if (!source->by_key)
        return build_node(b, OP_ATTEND_DBIAS, DT_F32, shape_with(step->node.shape, 3, source->bins), count + 2, args,
                          step->node.attrs);
    int64_t apart = heads_apart(step, source);
    if (apart > 1) {
        int head = build_iota(b, DT_I64, SHAPE(step->node.shape.dims[1], 1, 1), 0);
        head = build_with_integer(b, OP_MOD, head, apart);
        int bin = build_clamp(b, source->bin, -1, source->bins); /* so that no product wraps into the bins */
        args[count + 1] = build_binary(b, OP_ADD, build_with_integer(b, OP_MUL, bin, apart), head);
    }
    Shape k = shape_of(b, args[1]);
    int sums = build_node(b, OP_ATTEND_DBIAS_KEYS, DT_F32, shape_with(k, 3, source->bins * apart), count + 2, args,
                          step->node.attrs);
    sums = build_reshape(b, sums, shape_insert(shape_with(k, 3, source->bins), 4, apart));
    sums = build_transpose(b, sums, (int8_t[MAX_DIMS]){0, 1, 4, 3, 2});
    return build_reshape(b, sums, SHAPE(k.dims[0], k.dims[1] * apart, source->bins, k.dims[2]));
}

static int bias_gradient(Derivation *step, int operand) {
    Builder *b = step->b;
    int args[MAX_ATTENTION_OPERANDS], count = backward_operands(step, args);
    ScoreTerm bias = score_term(b->graph, &step->node, operand);
    Search search = {.step = step};
    if (!find_sources(&search, &bias, build_number(b, DT_F32, 1))) {
        step->state->stores_scores = true;
        return as_term(b, build_score_gradients(b, step->node.attrs, args, count), &bias);
    }
    FOR_EACH_OF (source, search.sources, search.count) {
        int sums = binned_sums(step, source, args, count);
        add_gradient(step->state, source->term.node, as_term(b, sums, &source->term));
    }
    return NO_NODE;
}

/* A sink is a score whose value is zero. */
static int sinks_gradient(const Derivation *step, int operand) {
    Builder *b = step->b;
    int args[MAX_ATTENTION_OPERANDS];
    backward_operands(step, args);
    ScoreTerm sinks = score_term(b->graph, &step->node, operand);
    Lse lse = split_lse(b, args[4]);
    int weights = build_share(b, build_along(b, widened(b, sinks.node), 1, SCORE_DIMS), lse);
    int delta = build_reshape(b, args[5], shape_of(b, weights));
    return as_term(b, build_binary(b, OP_MUL, weights, build_unary(b, OP_NEG, delta)), &sinks);
}

int attention_gradient(Derivation *step, int operand) {
    Builder *b = step->b;
    if (operand > 2)
        return operand == attend_operands(&step->node).bias ? bias_gradient(step, operand)
                                                            : sinks_gradient(step, operand);
    if (operand == 2 && step->shared != NO_NODE) return build_second_result(b, step->shared);
    int args[MAX_ATTENTION_OPERANDS], count = backward_operands(step, args);
    int result = build_node(b, operand ? OP_ATTEND_DKV : OP_ATTEND_DQ, step->node.dtype, shape_of(b, args[operand > 0]),
                            count, args, step->node.attrs);
    if (operand == 1) step->shared = result;
    return operand == 2 ? build_second_result(b, result) : result;
}
