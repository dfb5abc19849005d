/* A broadcast product that is only summed is a matmul:
 *     sum(a [M, 1, K] * b [1, N, K], dims [2])  =>  contract(a [M, K], b [N, K])
 * Further factors, such as weights along K or a scale, join the operand that they fit.
 * A product with a short side stays as it is: a kernel reads its operands about as often, and fuses with its
 * neighbours. */
#include "ir/build.h"
#include "ir/passes.h"

enum { LEAST_SIDE = 16, MOST_FACTORS = 8 };

static bool widens(const Graph *graph, const Node *node) {
    return node->op == OP_CAST && node->dtype == DT_F32 && dtype_is_half(graph_arg(graph, node, 0)->dtype);
}

/* A product's factors, shared out between a matmul's two operands. */
typedef struct {
    Shape shape;
    int count, factors[MOST_FACTORS];
    bool is_right[MOST_FACTORS];
    uint32_t dims[2]; /* along which each side varies */
} Product;

static uint32_t dims_of(const Shape *factor, const Shape *product) {
    uint32_t dims = 0;
    for (int d = 0; d < factor->rank; d++)
        dims |= (uint32_t)(factor->dims[d] > 1) << (d + product->rank - factor->rank);
    return dims;
}

static int64_t elements_along(const Shape *shape, uint32_t dims) {
    int64_t elements = 1;
    for (int d = 0; d < shape->rank; d++) elements *= dims >> d & 1 ? shape->dims[d] : 1;
    return elements;
}

/* Only products of the full size are taken apart. */
static bool list_factors(const Graph *graph, const int *users, int index, Product *p) {
    p->count = 1, p->factors[0] = index;
    for (int i = 0; i < p->count;) {
        const Node *node = graph_node(graph, p->factors[i]);
        if (node->op != OP_MUL || users[p->factors[i]] > 1 || !shape_equal(&node->shape, &p->shape)) {
            i++;
            continue;
        }
        if (p->count == MOST_FACTORS) return false;
        p->factors[i] = node->args[0], p->factors[p->count++] = node->args[1];
    }
    return true;
}

/* The left has the first factor with the summed dims and others, and each that broadcasts to that. */
static void take_sides(const Graph *graph, uint32_t summed, Product *p) {
    for (int i = 0; i < p->count && !(p->dims[0] & ~summed); i++) {
        uint32_t dims = dims_of(&graph_node(graph, p->factors[i])->shape, &p->shape);
        if ((dims & summed) == summed) p->dims[0] = dims;
    }
    for (int i = 0; i < p->count; i++) {
        uint32_t dims = dims_of(&graph_node(graph, p->factors[i])->shape, &p->shape);
        if ((p->is_right[i] = dims & ~p->dims[0])) p->dims[1] |= dims;
    }
}

/* The product under a sum, if it is worth a matmul. */
static bool find_product(const Graph *graph, const int *users, const Node *sum, Product *p) {
    if (sum->op != OP_SUM || sum->arg_count > 1 || !dtype_is_float(sum->dtype)) return false;
    int index = sum->args[0];
    if (users[index] == 1 && widens(graph, graph_node(graph, index))) index = graph_node(graph, index)->args[0];
    *p = (Product){.shape = graph_node(graph, index)->shape};
    uint32_t summed = sum->attrs->dims & dims_of(&p->shape, &p->shape);
    if (!list_factors(graph, users, index, p)) return false;
    take_sides(graph, summed, p);
    int64_t m = elements_along(&p->shape, p->dims[0] & ~p->dims[1]),
            n = elements_along(&p->shape, p->dims[1] & ~p->dims[0]), k = elements_along(&p->shape, summed);
    return (p->dims[0] & p->dims[1] & summed) == summed && min64(k, min64(m, n)) >= LEAST_SIDE &&
           max64(k, max64(m, n)) <= INT32_MAX;
}

static int as_matmul(Builder *b, const int *map, const Node *sum, const Product *p) {
    int sides[2] = {NO_NODE, NO_NODE};
    for (int i = 0; i < p->count; i++) {
        int *side = &sides[p->is_right[i]];
        *side = *side == NO_NODE ? map[p->factors[i]] : build_binary(b, OP_MUL, *side, map[p->factors[i]]);
    }
    const Node left = *graph_node(b->graph, sides[0]), right = *graph_node(b->graph, sides[1]);
    if (widens(b->graph, &left) && widens(b->graph, &right) && dtype_of(b, left.args[0]) == dtype_of(b, right.args[0]))
        sides[0] = left.args[0], sides[1] = right.args[0];
    Contraction labels = {0};
    for (int side = 0; side < 2; side++) {
        Shape shape = {0};
        for (int d = 0; d < p->shape.rank; d++) {
            if (!(p->dims[side] >> d & 1)) continue;
            (side ? labels.b : labels.a)[shape.rank] = (int8_t)d;
            shape.dims[shape.rank++] = p->shape.dims[d];
        }
        sides[side] = build_reshape(b, sides[side], shape);
    }
    for (int d = 0; d < p->shape.rank; d++)
        if (p->shape.dims[d] > 1 && !(sum->attrs->dims >> d & 1)) labels.result[labels.result_rank++] = (int8_t)d;
    return build_reshape(b, build_contract(b, sides[0], sides[1], &labels, sum->dtype), sum->shape);
}

Graph *find_matmuls(PassContext *context, const Graph *graph) {
    int *users = graph_count_users(context->arena, graph);
    bool any = false;
    Product product;
    FOR_EACH (node, graph->nodes) any |= find_product(graph, users, node, &product);
    if (!any) return (Graph *)graph;
    Builder b = build_begin(context->arena, graph);
    int *map = arena_array(context->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        b.origin = *node;
        map[i] =
            find_product(graph, users, node, &product) ? as_matmul(&b, map, node, &product) : build_copy(&b, node, map);
    }
    return simplify(context, build_end(&b, map));
}
