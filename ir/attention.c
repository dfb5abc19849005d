#include "ir/attention.h"

#include <string.h>

AttendOperands attend_operands(const Node *node) {
    const Attrs *attrs = node->attrs;
    bool forward = node->op == OP_ATTEND || node->op == OP_ATTENTION;
    AttendOperands at = {.tensors = forward ? 3 : 6};
    at.count = at.tensors;
    if (attrs->causal && node->op != OP_ATTENTION) at.query_positions = at.count++, at.key_positions = at.count++;
    if (attrs->masked) at.mask = at.count++;
    if (attrs->biased) at.bias = at.count++;
    if (forward && at.count < node->arg_count) at.sinks = at.count++;
    if (sums_in_bins(node->op)) at.weights = at.count++, at.bins = at.count++;
    return at;
}

ScoreDim score_dim_of(const Graph *graph, const Node *node, int operand, int dim) {
    AttendOperands at = attend_operands(node);
    if (operand == at.query_positions) return SCORE_QUERY;
    if (operand == at.sinks) return SCORE_HEAD;
    return SCORE_DIMS - graph_arg(graph, node, operand)->shape.rank + dim;
}

static ScoreTerm blank_term(int node) {
    ScoreTerm term = {.node = node};
    memset(term.dims, NO_SCORE_DIM, sizeof term.dims);
    return term;
}

ScoreTerm score_term(const Graph *graph, const Node *attend, int operand) {
    ScoreTerm term = blank_term(attend->args[operand]);
    const Shape *shape = &graph_node(graph, term.node)->shape;
    for (int d = 0; d < shape->rank; d++)
        if (shape->dims[d] > 1) term.dims[d] = (int8_t)score_dim_of(graph, attend, operand, d);
    return term;
}

bool term_operand(const Graph *graph, const ScoreTerm *term, int operand, ScoreTerm *result) {
    const Node *node = graph_node(graph, term->node);
    const Shape *shape = &graph_arg(graph, node, operand)->shape;
    bool broadcasts = op_table[node->op].class == CLASS_ELEMENTWISE || node->op == OP_EXPAND;
    if (!broadcasts && node->op != OP_TRANSPOSE && node->op != OP_RESHAPE) return false;
    *result = blank_term(node->args[operand]);
    for (int d = 0, from = 0; d < shape->rank; d++) {
        if (node->op == OP_TRANSPOSE) result->dims[node->attrs->perm[d]] = term->dims[d];
        if (node->op == OP_TRANSPOSE || shape->dims[d] == 1) continue;
        while (!broadcasts && node->shape.dims[from] == 1) from++;
        if (!broadcasts && node->shape.dims[from] != shape->dims[d]) return false;
        result->dims[d] = term->dims[broadcasts ? d + node->shape.rank - shape->rank : from++];
    }
    return true;
}
