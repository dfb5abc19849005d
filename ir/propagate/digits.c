#include "ir/propagate/digits.h"

int factor_of_digits(const Node *node, const Rule *rule, int operand, const Digits *digits) {
    int factor = rule->dims[operand][digits->dim].factor;
    bool writes_by_index = node->op == OP_DYNAMIC_UPDATE || node->op == OP_SCATTER || node->op == OP_INDEX_ADD;
    if (factor == NO_FACTOR || node->sharding || op_table[node->op].class == CLASS_PIPELINE) return NO_FACTOR;
    if (writes_by_index && factor == node->attrs->dim) return NO_FACTOR;
    return rule->factors[factor].kind == FACTOR_SHIFTED ? NO_FACTOR : factor;
}

bool follow_digits(const Graph *graph, const Node *node, const Rule *rule, int from, const Digits *digits, int to,
                   Digits *found) {
    const DimUse *source = &rule->dims[from][digits->dim];
    const Shape *shape = to == RESULT ? &node->shape : &graph_arg(graph, node, to)->shape;
    int64_t inner = digits->inner * source->inner;
    bool lacks = true;
    *found = (Digits){.dim = NO_DIM};
    for (int d = 0; d < shape->rank; d++) {
        const DimUse *use = &rule->dims[to][d];
        if (use->factor != source->factor) continue;
        lacks = false;
        if (inner % use->inner == 0 && shape->dims[d] % (inner / use->inner * digits->size) == 0)
            *found = (Digits){d, inner / use->inner, digits->size};
    }
    return lacks || found->dim != NO_DIM;
}
