/* Proves that a mask is a sliding window, from comparisons between sums of iotas and constants. Whatever else it has
 * can only hide more, or else proves nothing. */
#include "ir/attention.h"

#include <stdlib.h>

enum { MOST_VISITS = 256 };

typedef struct {
    const Graph *graph;
    int64_t length; /* of the sequence */
    int visits;     /* a mask may use a value many times over */
} Prover;

/* of_query * i + of_key * j + constant, which does not wrap. */
typedef struct {
    int64_t of_query, of_key, constant;
} Linear;

/* Of i - j, wherever a condition holds. */
typedef struct {
    int64_t least, most;
} Range;

static const Range any_distance = {-INT32_MAX, INT32_MAX};

static Linear linear_sum(Linear a, Linear b, int64_t factor) {
    return (Linear){a.of_query + factor * b.of_query, a.of_key + factor * b.of_key, a.constant + factor * b.constant};
}

static bool find_linear(Prover *p, const ScoreTerm *term, Linear *result) {
    const Node *node = graph_node(p->graph, term->node);
    if (++p->visits > MOST_VISITS || (node->dtype != DT_I32 && node->dtype != DT_I64)) return false;
    Linear args[2] = {{0}, {0}};
    ScoreTerm operand;
    for (int i = 0; i < node->arg_count; i++)
        if (i > 1 || !term_operand(p->graph, term, i, &operand) || !find_linear(p, &operand, &args[i])) return false;
    if (node->op == OP_IOTA) {
        int dim = term->dims[node->attrs->dim];
        *result = (Linear){dim == SCORE_QUERY, dim == SCORE_KEY, 0};
        return dim != SCORE_BATCH && dim != SCORE_HEAD;
    }
    if (node->op == OP_CONSTANT) {
        *result = (Linear){.constant = node->attrs->value.i};
        return !node->attrs->values && result->constant > INT32_MIN && result->constant <= INT32_MAX;
    }
    if (node->op == OP_ADD || node->op == OP_SUB)
        *result = linear_sum(args[0], args[1], node->op == OP_ADD ? 1 : -1);
    else if (node->op == OP_NEG || node->op == OP_CAST || op_table[node->op].class == CLASS_VIEW)
        *result = linear_sum((Linear){0}, args[0], node->op == OP_NEG ? -1 : 1);
    else
        return false;
    return (llabs(result->of_query) + llabs(result->of_key)) * p->length + llabs(result->constant) <= INT32_MAX;
}

static Range where_at_most_zero(Linear x) {
    if (x.of_query == 1 && x.of_key == -1) return (Range){any_distance.least, -x.constant};
    return x.of_query == -1 && x.of_key == 1 ? (Range){x.constant, any_distance.most} : any_distance;
}

static Range both(Range a, Range b) { return (Range){max64(a.least, b.least), min64(a.most, b.most)}; }

/* Where low + gap <= high. `low` may be the absolute value of a sum. */
static Range where_ordered(Prover *p, ScoreTerm low, const ScoreTerm *high, int gap) {
    bool is_absolute = graph_node(p->graph, low.node)->op == OP_ABS;
    ScoreTerm inner = low;
    Linear a, b;
    if (is_absolute) term_operand(p->graph, &low, 0, &inner);
    if (!find_linear(p, &inner, &a) || !find_linear(p, high, &b)) return any_distance;
    Linear rest = linear_sum((Linear){.constant = gap}, b, -1);
    return both(where_at_most_zero(linear_sum(rest, a, 1)),
                is_absolute ? where_at_most_zero(linear_sum(rest, a, -1)) : any_distance);
}

static Range where_it_is(Prover *p, const ScoreTerm *term, bool truth) {
    const Node *node = graph_node(p->graph, term->node);
    Op op = node->op;
    ScoreTerm args[2];
    if (++p->visits > MOST_VISITS || node->arg_count > 2) return any_distance;
    for (int i = 0; i < node->arg_count; i++)
        if (!term_operand(p->graph, term, i, &args[i])) return any_distance;
    if (op == OP_NOT || op_table[op].class == CLASS_VIEW) return where_it_is(p, args, truth != (op == OP_NOT));
    if (op == OP_AND || op == OP_OR) {
        Range a = where_it_is(p, &args[0], truth), b = where_it_is(p, &args[1], truth);
        return truth == (op == OP_AND) ? both(a, b) : (Range){min64(a.least, b.least), max64(a.most, b.most)};
    }
    if (op != OP_LT && op != OP_LE && op != OP_GT && op != OP_GE) return any_distance;
    bool rises = truth == (op == OP_LT || op == OP_LE), is_strict = truth == (op == OP_LT || op == OP_GT);
    return where_ordered(p, args[!rises], &args[rises], is_strict);
}

bool find_window(const Graph *graph, const Node *node, Window *window) {
    AttendOperands at = attend_operands(node);
    Prover p = {graph, graph_arg(graph, node, 0)->shape.dims[2], 0};
    if (!at.mask || p.length != graph_arg(graph, node, 1)->shape.dims[2] || p.length > INT32_MAX / 4) return false;
    Range range = any_distance;
    if (at.query_positions) {
        ScoreTerm of_queries = score_term(graph, node, at.query_positions);
        range = where_ordered(&p, score_term(graph, node, at.key_positions), &of_queries, 0);
    }
    ScoreTerm mask = score_term(graph, node, at.mask);
    range = both(range, where_it_is(&p, &mask, true));
    *window = (Window){max64(range.most, 0), max64(-range.least, 0)};
    return max64(window->behind, window->ahead) < p.length;
}
