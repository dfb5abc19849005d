/* A broadcast product that is only summed is a matmul:
 *     sum(a [M, 1, K] * b [1, N, K], dims [2])  =>  contract(a [M, K], b [N, K])
 * A product with a short side stays as it is: a kernel reads its operands about as often, and fuses with its
 * neighbours. */
#include "ir/build.h"
#include "ir/passes.h"

enum { LEAST_SIDE = 16 };

static bool widens(const Graph *graph, const Node *node) {
    return node->op == OP_CAST && node->dtype == DT_F32 && dtype_is_half(graph_arg(graph, node, 0)->dtype);
}

/* The size of a product's dim in one of its operands. */
static int64_t size_in(const Graph *graph, const Node *product, int operand, int dim) {
    const Shape *shape = &graph_arg(graph, product, operand)->shape;
    dim -= product->shape.rank - shape->rank;
    return dim < 0 ? 1 : shape->dims[dim];
}

/* The product under a sum, if it is worth a matmul; else NULL. */
static const Node *summed_product(const Graph *graph, const int *users, const Node *sum) {
    if (sum->op != OP_SUM || sum->arg_count > 1 || !dtype_is_float(sum->dtype)) return NULL;
    int index = sum->args[0];
    if (users[index] == 1 && widens(graph, graph_node(graph, index))) index = graph_node(graph, index)->args[0];
    const Node *product = graph_node(graph, index);
    if (product->op != OP_MUL || users[index] > 1) return NULL;
    int64_t m = 1, n = 1, k = 1;
    for (int d = 0; d < product->shape.rank; d++) {
        int64_t a = size_in(graph, product, 0, d), b = size_in(graph, product, 1, d);
        bool is_summed = sum->attrs->dims >> d & 1;
        if (is_summed && a != b) return NULL;
        if (is_summed || a != b) *(is_summed ? &k : a > b ? &m : &n) *= max64(a, b);
    }
    return min64(k, min64(m, n)) >= LEAST_SIDE && max64(k, max64(m, n)) <= INT32_MAX ? product : NULL;
}

static int as_matmul(Builder *b, const Graph *graph, const int *map, const Node *sum, const Node *product) {
    const Node *left = graph_arg(graph, product, 0), *right = graph_arg(graph, product, 1);
    bool both_widen = widens(graph, left) && widens(graph, right) &&
                      graph_arg(graph, left, 0)->dtype == graph_arg(graph, right, 0)->dtype;
    Contraction labels = {0};
    int operands[2];
    for (int side = 0; side < 2; side++) {
        Shape shape = {0};
        for (int d = 0; d < product->shape.rank; d++) {
            if (size_in(graph, product, side, d) == 1) continue;
            (side ? labels.b : labels.a)[shape.rank] = (int8_t)d;
            shape.dims[shape.rank++] = product->shape.dims[d];
        }
        int operand = both_widen ? graph_arg(graph, product, side)->args[0] : product->args[side];
        operands[side] = build_reshape(b, map[operand], shape);
    }
    for (int d = 0; d < product->shape.rank; d++)
        if (product->shape.dims[d] > 1 && !(sum->attrs->dims >> d & 1)) labels.result[labels.result_rank++] = (int8_t)d;
    return build_reshape(b, build_contract(b, operands[0], operands[1], &labels, sum->dtype), sum->shape);
}

Graph *find_matmuls(PassContext *context, const Graph *graph) {
    int *users = graph_count_users(context->arena, graph);
    bool any = false;
    FOR_EACH (node, graph->nodes) any |= summed_product(graph, users, node) != NULL;
    if (!any) return (Graph *)graph;
    Builder b = build_begin(context->arena, graph);
    int *map = arena_array(context->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i), *product = summed_product(graph, users, node);
        if (product) b.origin = *node;
        map[i] = product ? as_matmul(&b, graph, map, node, product) : build_copy(&b, node, map);
    }
    return simplify(context, build_end(&b, map));
}
