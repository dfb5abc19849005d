/* The types of calls, and of the ops that give a value an equivalent or a gradient. */
#include "ir/callee.h"

#include "ir/op_type.h"

#define WRONG(...) arena_printf(graph->arena, __VA_ARGS__)

uint32_t factors_in(const CallTensor *tensor) {
    uint32_t found = 0;
    for (int d = 0; d < tensor->shape.rank; d++)
        if (tensor->factors[d] != FIXED_SIZE) found |= 1u << tensor->factors[d];
    return found;
}

const char *size_factors(const Graph *graph, const Node *call, int64_t sizes[MAX_CALL_FACTORS]) {
    const Callee *callee = call->attrs->callee;
    if (call->arg_count != callee->operand_count)
        return WRONG("%s takes %d operands, not %d", callee->symbol, callee->operand_count, call->arg_count);
    for (int f = 0; f < MAX_CALL_FACTORS; f++) sizes[f] = 0;
    for (int i = 0; i < call->arg_count; i++) {
        const Node *arg = graph_arg(graph, call, i);
        const CallTensor *wanted = &callee->tensors[i];
        if (arg->dtype != wanted->dtype || arg->shape.rank != wanted->shape.rank)
            return WRONG("%s takes %s of %d dims, but '%s' is %s%s", callee->symbol, dtype_name(wanted->dtype),
                         wanted->shape.rank, arg->name, dtype_name(arg->dtype), shape_text(graph->arena, &arg->shape));
        for (int d = 0; d < arg->shape.rank; d++) {
            int factor = (int)wanted->factors[d];
            if (factor != FIXED_SIZE && !sizes[factor]) sizes[factor] = arg->shape.dims[d];
            int64_t size = factor == FIXED_SIZE ? wanted->shape.dims[d] : sizes[factor];
            if (arg->shape.dims[d] != size)
                return WRONG("%s needs dim %d of '%s' to be %lld, not %lld", callee->symbol, d, arg->name,
                             (long long)size, (long long)arg->shape.dims[d]);
        }
    }
    return NULL;
}

const char *type_of_call(const Graph *graph, const Node *call, int index, Node *result) {
    const Callee *callee = call->attrs->callee;
    int64_t sizes[MAX_CALL_FACTORS];
    if (index >= callee_writes(callee)) return WRONG("%s has no result %d", callee->symbol, index);
    const char *wrong = size_factors(graph, call, sizes);
    if (wrong) return wrong;
    const CallTensor *tensor = callee_result(callee, index);
    result->dtype = tensor->dtype, result->shape = tensor->shape;
    for (int d = 0; d < tensor->shape.rank; d++)
        if (tensor->factors[d] != FIXED_SIZE) result->shape.dims[d] = sizes[tensor->factors[d]];
    return NULL;
}

const char *type_call(const Graph *graph, Node *node) {
    if (node->op == OP_CALL_RESULT) return WRONG("'%s' is not a call", graph_arg(graph, node, 0)->name);
    const Callee *callee = node->attrs->callee;
    return node->attrs->index < callee->result_count ? type_of_call(graph, node, node->attrs->index, node)
                                                     : WRONG("%s has no result %d", callee->symbol, node->attrs->index);
}

const Node *first_call(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if (node->op == OP_CALL) return node;
    return NULL;
}

/* Its operands come in pairs of one type. */
const char *type_pairs(const Graph *graph, Node *node) {
    if (node->arg_count % 2)
        return "with_gradient takes a value, its result_gradient, and pairs of an operand and its gradient";
    if (node->op == OP_WITH_GRADIENT && graph_arg(graph, node, 1)->op != OP_RESULT_GRADIENT)
        return WRONG("'%s' is not a result_gradient", graph_arg(graph, node, 1)->name);
    for (int i = 0; i < node->arg_count; i += 2) {
        const Node *a = graph_arg(graph, node, i), *b = graph_arg(graph, node, i + 1);
        if (a->dtype != b->dtype || !shape_equal(&a->shape, &b->shape))
            return WRONG("'%s' (%s%s) must have the type of '%s' (%s%s)", b->name, dtype_name(b->dtype),
                         shape_text(graph->arena, &b->shape), a->name, dtype_name(a->dtype),
                         shape_text(graph->arena, &a->shape));
    }
    return NULL;
}
