#include "codegen/sparse/sparse.h"
#include "ir/build.h"

#include <math.h>

enum { LEAST_ROW_BYTES = 32, FEW_ELEMENTS = 64 /* one in so many */, MOST_SUMS = 8, MOST_TERM_NODES = 32 };

typedef struct {
    int indices;      /* without a scatter's broadcast */
    uint32_t batches; /* dims along which they differ, beside the op's own */
    int64_t segment, batch;
} Rows;

/* Short rows waste most of a warp, which pays only if they are few and the whole table would otherwise be passed over.
 */
static bool as_rows(const Graph *graph, const Node *node, bool spares_a_pass, Rows *rows) {
    if ((node->op != OP_INDEX_ADD && node->op != OP_SCATTER_ADD) || !dtype_is_float(node->dtype)) return false;
    const Shape *shape = &node->shape, *given = &graph_arg(graph, node, 1)->shape;
    int dim = node->attrs->dim;
    *rows = (Rows){node->args[1], .segment = shape_elements(given), .batch = 1};
    if (node->op == OP_SCATTER_ADD) {
        if (graph_arg(graph, node, 1)->op == OP_EXPAND) rows->indices = graph_arg(graph, node, 1)->args[0];
        const Shape *own = &graph_node(graph, rows->indices)->shape;
        for (int d = shape->rank - own->rank; d < shape->rank; d++)
            if (d != dim && own->dims[d + own->rank - shape->rank] > 1)
                rows->batches |= 1u << d, rows->batch *= shape->dims[d];
        rows->segment = given->dims[dim];
    }
    int64_t row_bytes = dtype_bytes(node->dtype);
    for (int d = shape->rank - 1; d > dim && !(rows->batches >> d & 1); d--) row_bytes *= shape->dims[d];
    int64_t most =
        max64(node_bytes(node), node_bytes(graph_arg(graph, node, 2))) / min64(shape->dims[dim], rows->segment);
    bool are_few = node_bytes(graph_arg(graph, node, 2)) <= node_bytes(node) / FEW_ELEMENTS &&
                   rows->batch * rows->segment <= node_bytes(node) / rows->segment;
    return (row_bytes >= LEAST_ROW_BYTES || (spares_a_pass && are_few)) && rows->segment <= MOST_COMPARED &&
           most <= INT32_MAX / 2 && rows->batch * max64(shape->dims[dim], rows->segment) <= INT32_MAX / 2;
}

/* Sums that go into a table. */
typedef struct {
    int table, count, budget;
    int sums[MOST_SUMS];
    double scales[MOST_SUMS];
} Fold;

static bool is_fill(const Node *node) { return node->op == OP_CONSTANT && !node->attrs->values; }

static bool is_power_of_two(const Node *node) {
    return is_fill(node) && fabs(frexp(node->attrs->value.f, &(int){0})) == 0.5;
}

/* Whether `value` is made of sums into zeros and finite factors, which leave all other rows zero. A factor above 1 is
 * not spread over several sums, where it could overflow in one and not in their total. */
static bool add_terms(const Graph *graph, const int *users, int value, double scale, const Node *user,
                      Fold *fold) { /* NOLINT(misc-no-recursion): bounded by `budget` */
    const Node *node = graph_node(graph, value);
    if (users[value] != 1 || !shape_equal(&node->shape, &user->shape) || node->dtype != user->dtype ||
        node->stage != user->stage || node->section != user->section || --fold->budget < 0)
        return false;
    if (as_rows(graph, node, true, &(Rows){0})) {
        const Node *base = graph_arg(graph, node, 0);
        if (fold->count == MOST_SUMS || !is_fill(base) || base->attrs->value.f != 0) return false;
        fold->sums[fold->count] = value, fold->scales[fold->count++] = scale;
        return scale == 0 || isnormal((float)scale);
    }
    if (node->op == OP_ADD || node->op == OP_SUB)
        return fabs(scale) <= 1 && add_terms(graph, users, node->args[0], scale, user, fold) &&
               add_terms(graph, users, node->args[1], node->op == OP_SUB ? -scale : scale, user, fold);
    int factor = node->op == OP_MUL && is_fill(graph_arg(graph, node, 1));
    if (node->op == OP_NEG)
        scale = -scale;
    else if (node->op == OP_MUL && is_fill(graph_arg(graph, node, factor)))
        scale *= graph_arg(graph, node, factor)->attrs->value.f;
    else if (node->op == OP_DIV && is_power_of_two(graph_arg(graph, node, 1)))
        scale /= graph_arg(graph, node, 1)->attrs->value.f;
    else
        return false;
    return add_terms(graph, users, node->args[node->op == OP_MUL && !factor], scale, user, fold);
}

static bool find_fold(const Graph *graph, const int *users, const Node *node, Fold *fold) {
    for (int side = 1; side >= (node->op == OP_SUB) && (node->op == OP_ADD || node->op == OP_SUB); side--) {
        *fold = (Fold){.table = node->args[!side], .budget = MOST_TERM_NODES};
        if (graph_node(graph, fold->table)->op == OP_INPUT &&
            shape_equal(&graph_node(graph, fold->table)->shape, &node->shape) &&
            add_terms(graph, users, node->args[side], node->op == OP_SUB ? -1 : 1, node, fold))
            return true;
    }
    return false;
}

/* Otherwise a 16-bit table is summed in an f32 copy. */
static bool spares_a_copy(const Graph *graph, const Node *node) {
    return is_update(node) && dtype_is_half(node->dtype) && !is_fill(graph_arg(graph, node, 0));
}

static int as_matrix(Builder *b, int x, const int8_t *order, int64_t rows) {
    Shape shape = shape_of(b, x);
    return build_reshape(b, build_transpose(b, x, order), SHAPE(rows, shape_elements(&shape) / rows));
}

static int build_keys(Builder *b, const Node *node, const Rows *rows, int indices, const int8_t *order) {
    int64_t size = node->shape.dims[node->attrs->dim];
    if (node->op == OP_SCATTER_ADD) {
        Shape shape = shape_reduced(node->shape, ~rows->batches, true);
        indices =
            build_transpose(b, build_expand(b, indices, shape_with(shape, node->attrs->dim, rows->segment)), order);
    }
    indices = build_reshape(b, indices, SHAPE(rows->batch, rows->segment));
    int inside = build_is_index(b, indices, size);
    int first = build_with_integer(b, OP_MUL, build_iota(b, DT_I32, SHAPE(rows->batch, 1), 0), size);
    int keys = build_where_else(b, inside, build_binary(b, OP_ADD, build_cast(b, indices, DT_I32), first), -1);
    return build_reshape(b, keys, SHAPE(rows->batch * rows->segment));
}

static int build_row_sum(Builder *b, const Node *node, const Rows *rows, const int *map, int base, double scale) {
    int8_t order[MAX_DIMS], back[MAX_DIMS], count = 0;
    int dim = node->attrs->dim;
    for (int group = 0; group < 3; group++)
        for (int d = 0; d < node->shape.rank; d++)
            if (group == (rows->batches >> d & 1 ? 0 : d == dim ? 1 : 2)) order[count] = (int8_t)d, back[d] = count++;
    Shape ordered = node->shape;
    for (int d = 0; d < count; d++) ordered.dims[d] = node->shape.dims[order[d]];
    int args[3] = {as_matrix(b, base, order, rows->batch * node->shape.dims[dim])};
    args[1] = build_keys(b, node, rows, map[rows->indices], order);
    args[2] = as_matrix(b, build_reshape(b, map[node->args[2]], shape_with(node->shape, dim, rows->segment)), order,
                        rows->batch * rows->segment);
    int sum = build_node(b, OP_INDEX_ADD, node->dtype, shape_of(b, args[0]), 3, args,
                         &(Attrs){.step = rows->segment, .scale = scale});
    return build_transpose(b, build_reshape(b, sum, ordered), back);
}

const Graph *find_row_sums(Plan *plan, const Graph *graph) {
    Rows rows;
    bool any = false;
    FOR_EACH (node, graph->nodes) any |= as_rows(graph, node, true, &rows);
    if (!any || plan->options.unoptimised) return graph;
    int count = graph->nodes.count, *users = arena_array(plan->arena, int, count),
        *map = arena_array(plan->arena, int, count);
    bool *folded = arena_array(plan->arena, bool, count);
    Fold fold;
    FOR_EACH (node, graph->nodes)
        for (int a = 0; a < node->arg_count; a++) users[node->args[a]]++;
    FOR_EACH (output, graph->outputs) users[output->node]++;
    FOR_EACH (node, graph->nodes)
        if (find_fold(graph, users, node, &fold))
            FOR_EACH_OF (sum, fold.sums, fold.count) folded[*sum] = true;
    Builder b = build_begin(plan->arena, graph);
    for (int i = 0; i < count; i++) {
        const Node *node = graph_node(graph, i);
        b.origin = *node;
        if (folded[i]) {
            map[i] = map[node->args[0]]; /* for the scaling, which nothing reads */
        } else if (find_fold(graph, users, node, &fold)) {
            map[i] = map[fold.table];
            for (int s = 0; s < fold.count; s++) {
                as_rows(graph, graph_node(graph, fold.sums[s]), true, &rows);
                map[i] = build_row_sum(&b, graph_node(graph, fold.sums[s]), &rows, map, map[i], fold.scales[s]);
            }
        } else if (as_rows(graph, node, spares_a_copy(graph, node), &rows)) {
            map[i] = build_row_sum(&b, node, &rows, map, map[node->args[0]], 1);
        } else {
            map[i] = build_copy(&b, node, map);
        }
    }
    return build_end(&b, map);
}
