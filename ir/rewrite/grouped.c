#include "ir/rewrite/grouped.h"

#include "ir/grouped.h"

static int with_rank(Builder *b, int x, int rank) {
    Shape shape = shape_of(b, x);
    while (shape.rank < rank) shape = shape_insert(shape, 0, 1);
    return build_reshape(b, x, shape);
}

/* Each element along the dim comes as often as it takes to make `size`. */
static int repeated(Builder *b, int x, int dim, int64_t size) {
    Shape shape = shape_of(b, x);
    if (shape.dims[dim] == 1 || shape.dims[dim] == size) return build_expand(b, x, shape_with(shape, dim, size));
    x = build_reshape(b, x, shape_insert(shape, dim + 1, 1));
    x = build_expand(b, x, shape_insert(shape, dim + 1, size / shape.dims[dim]));
    return build_reshape(b, x, shape_with(shape, dim, size));
}

/* Gives x one scale for each row and block of k, and w one for each matrix, block of k and block of columns. */
static void align_block_scales(Builder *b, int x, int w, int *scales) {
    Shape shapes[] = {shape_of(b, x), shape_of(b, w)};
    for (int i = 0; i < 2; i++) scales[i] = with_rank(b, scales[i], shapes[i].rank);
    int k_of_x = shapes[0].rank - 1, k_of_w = shapes[1].rank - 2;
    int64_t first = shape_of(b, scales[0]).dims[k_of_x], second = shape_of(b, scales[1]).dims[k_of_w];
    shapes[0].dims[k_of_x] = shapes[1].dims[k_of_w] = first / gcd64(first, second) * second;
    shapes[1].dims[k_of_w + 1] = shape_of(b, scales[1]).dims[k_of_w + 1];
    for (int i = 0; i < 2; i++)
        for (int d = 0; d < shapes[i].rank; d++) scales[i] = repeated(b, scales[i], d, shapes[i].dims[d]);
}

/* Broadcasts an operand to these leading dims, and joins them. */
static int with_leading(Builder *b, int x, Shape leading) {
    Shape own = shape_of(b, x);
    int64_t count = shape_elements(&leading);
    for (int d = own.rank - 2; d < own.rank; d++) leading.dims[leading.rank++] = own.dims[d];
    return build_reshape(b, build_expand(b, x, leading), SHAPE(count, own.dims[own.rank - 2], own.dims[own.rank - 1]));
}

int build_block_product(Builder *b, const Node *node, const int *args) {
    int operands[] = {args[0], args[1], args[2], args[3]};
    align_block_scales(b, args[0], args[1], operands + 2);
    Shape batch = node->shape, w = shape_of(b, args[1]);
    batch.rank -= 2;
    bool has_one_w = shape_elements(&w) == w.dims[w.rank - 2] * w.dims[w.rank - 1];
    for (int i = 0; i < 4; i++) {
        Shape own = shape_of(b, operands[i]);
        int64_t last = own.dims[own.rank - 1];
        operands[i] = has_one_w ? build_reshape(b, operands[i], SHAPE(1, shape_elements(&own) / last, last))
                                : with_leading(b, operands[i], batch);
    }
    Shape shape = shape_with(shape_of(b, operands[0]), 2, w.dims[w.rank - 1]);
    int product =
        build_node(b, OP_BLOCK_PRODUCT, dtype_is_fp8(node->dtype) ? DT_F32 : node->dtype, shape, 4, operands, NULL);
    return build_cast(b, build_reshape(b, product, node->shape), node->dtype);
}

/* The axes over which an annotation cuts this dim, of the value or of what it is plainly made from. */
static AxisList declared_axes(const Graph *graph, int value, int dim) {
    for (const Node *node = graph_node(graph, value);; node = graph_node(graph, value)) {
        if (node->op == OP_INPUT) return graph->inputs.items[value].sharding.dims[dim];
        if (node->sharding) return node->sharding->dims[dim];
        if (!node->arg_count) return (AxisList){0};
        const Shape *above = &graph_arg(graph, node, 0)->shape;
        OpClass class = op_table[node->op].class;
        if (node->op == OP_TRANSPOSE) dim = (uint8_t)node->attrs->perm[dim];
        bool keeps =
            node->op == OP_RESHAPE ? !dim : class == CLASS_VIEW || class == CLASS_ELEMENTWISE || node->op == OP_CONCAT;
        if (node->op != OP_TRANSPOSE && (!keeps || (node->op != OP_RESHAPE && above->rank != node->shape.rank) ||
                                         !above->rank || above->dims[dim] != node->shape.dims[dim]))
            return (AxisList){0};
        value = node->args[0];
    }
}

/* The ranks that share out the matrices. Under a balance they would not be in runs, so they are gathered instead. */
static Group owners_of(const Graph *graph, int w) {
    AxisList declared = graph->manual ? (AxisList){0} : declared_axes(graph, w, 0), axes = {0};
    for (int i = 0; i < declared.count; i++) {
        const Axis *axis = &graph->mesh.axes[declared.axes[i]];
        if (axis->balance) return (Group){0};
        if (axis->size > 1) axes.axes[axes.count++] = declared.axes[i];
    }
    return axes.count ? group_over(&graph->mesh, axes) : (Group){0};
}

int build_grouped(Builder *b, const Node *node, const int *args) {
    int operands[5] = {0};
    memcpy(operands, args, sizeof(int) * (size_t)node->arg_count);
    if (node->attrs->soft)
        return build_node(b, OP_GROUPED, node->dtype, node->shape, node->arg_count, args, node->attrs);
    Shape rows = shape_remove(node->shape, node->shape.rank - 1);
    operands[GROUPED_X] = with_rank(b, args[GROUPED_X], node->shape.rank);
    Shape x = shape_of(b, operands[GROUPED_X]);
    bool is_inner = true;
    for (int d = rows.rank - 1; d >= 0; d--)
        if (!(is_inner &= x.dims[d] == 1)) x.dims[d] = rows.dims[d];
    if (has_block_scales(node)) {
        align_block_scales(b, operands[GROUPED_X], args[GROUPED_W], operands + GROUPED_X_SCALES);
        int64_t blocks = shape_of(b, operands[GROUPED_W_SCALES]).dims[1];
        operands[GROUPED_X_SCALES] = build_expand(b, operands[GROUPED_X_SCALES], shape_with(x, rows.rank, blocks));
    }
    operands[GROUPED_X] = build_expand(b, operands[GROUPED_X], x);
    bool is_narrow = !(INDICES >> dtype_of(b, args[GROUPED_GROUPS]) & 1);
    operands[GROUPED_GROUPS] =
        build_expand(b, is_narrow ? build_cast(b, args[GROUPED_GROUPS], DT_I32) : args[GROUPED_GROUPS], rows);
    return build_node(b, OP_GROUPED, node->dtype, node->shape, node->arg_count, operands,
                      &(Attrs){.group = owners_of(b->graph, args[GROUPED_W])});
}

int grouped_gradient(Derivation *step, int operand) {
    Builder *b = step->b;
    const Node *node = &step->node;
    Dtype dtype = dtype_of(b, node->args[operand]), common = dtype == node->dtype ? dtype : DT_F32;
    Shape shape = shape_of(b, node->args[operand]);
    int d = build_cast(b, step->d, common), other = build_cast(b, node->args[!operand], common);
    int groups = node->args[GROUPED_GROUPS];
    if (node->op == OP_GROUPED && operand == GROUPED_W)
        return build_node(b, OP_GROUPED_OUTER, dtype, shape, 3, (int[]){other, d, groups}, node->attrs);
    int rows = node->op == OP_GROUPED ? d : other, matrices = node->op == OP_GROUPED ? other : d;
    if (operand == GROUPED_X) matrices = build_transpose(b, matrices, (int8_t[]){0, 2, 1});
    Shape wide = shape_insert(shape_of(b, groups), shape.rank - 1, shape.dims[shape.rank - 1]);
    return summed_to(b, build_node(b, OP_GROUPED, dtype, wide, 3, (int[]){rows, matrices, groups}, node->attrs), shape);
}
