/* Rewrites a rank's program into what the libraries and the kernels accept, and marks where memory is needed.
 *
 * Afterwards each operand of a library op, each output and each base of an update is a *use*: a reshape to the same
 * shape with no other user. A use costs nothing if a buffer already suits it, and otherwise becomes a copy in the
 * layout that it needs. That is how one value comes to have two buffers. */
#include "codegen/attention/attention.h"
#include "codegen/call/call.h"
#include "codegen/lines/lines.h"
#include "codegen/sparse/sparse.h"
#include "codegen/thin/thin.h"
#include "ir/build.h"

enum { FP8_MULTIPLE = 16, MAX_CONCAT_OPERANDS = 6 };

static int use_of(Builder *b, int x) {
    /* A copy belongs where its value is made, so that a weight is not copied for each microbatch. */
    Builder at_value = {b->graph, *graph_node(b->graph, x)};
    if (at_value.origin.op == OP_ACCUMULATE || at_value.origin.op == OP_COLLECT)
        at_value.origin.section = SECTION_AFTER;
    if (graph_node(b->graph, view_root(b->graph, x))->op == OP_INPUT) at_value.origin.stage = b->origin.stage;
    return build_identity(&at_value, x);
}

static int with_uses(Builder *b, const Node *node, const int *args, int use_count) {
    int *uses = arena_copy(b->graph->arena, args, (size_t)node->arg_count * sizeof *args);
    for (int i = 0; i < use_count; i++) uses[i] = use_of(b, args[i]);
    Node copy = *node;
    copy.args = uses;
    return graph_add(b->graph, copy);
}

/* An update overwrites the copy of its base, so each microbatch needs a fresh one. */
static int with_own_base(Builder *b, const Node *node, const int *args) {
    int update = with_uses(b, node, args, 1);
    Node *base = graph_arg(b->graph, graph_node(b->graph, update), 0);
    base->section = node->section;
    base->stage = node->stage;
    return update;
}

static int dim_of_label(const int8_t *labels, int rank, int label) {
    for (int d = 0; d < rank; d++)
        if (labels[d] == label) return d;
    return -1;
}

typedef struct {
    int args[4], arg_count;
    Contraction labels;
    Shape shape;
    Dtype dtype;
} Product;

static int add_product(Builder *b, const Product *p) {
    Attrs attrs = {.contraction = arena_copy(b->graph->arena, &p->labels, sizeof p->labels)};
    int uses[4];
    for (int i = 0; i < p->arg_count; i++) uses[i] = use_of(b, p->args[i]);
    return build_node(b, OP_CONTRACT, p->dtype, p->shape, p->arg_count, uses, &attrs);
}

/* Zeroes the padding of the contracted dim in both operands, for a library call that cannot take the true extent. */
static void mask_extent(Builder *b, Product *p) {
    const Extent *extent = &p->labels.extent;
    Group group = group_over(&b->graph->mesh, extent->axes);
    int position = build_cast(b, build_axis_index(b, &group), DT_I64);
    int first = build_with_integer(b, OP_MUL, position, extent->block);
    for (int i = 0; i < 2; i++) {
        Shape shape = shape_of(b, p->args[i]);
        int dim = dim_of_label(i ? p->labels.b : p->labels.a, shape.rank, p->labels.extent_label);
        int index = build_binary(b, OP_ADD, build_iota(b, DT_I64, SHAPE(shape.dims[dim]), 0), first);
        int real = build_along(b, build_with_integer(b, OP_LT, index, extent->total), dim, shape.rank);
        p->args[i] = build_where_else(b, real, p->args[i], 0);
    }
    p->labels.extent = (Extent){0};
}

/* The last dim of b that is contracted, or else free, and the elements in all such dims. */
static int last_dim_of_b(const Builder *b, const Product *p, bool contracted, int64_t *elements) {
    Shape a_shape = shape_of(b, p->args[0]), b_shape = shape_of(b, p->args[1]);
    int last = -1;
    *elements = 1;
    for (int d = 0; d < b_shape.rank; d++) {
        bool in_a = dim_of_label(p->labels.a, a_shape.rank, p->labels.b[d]) >= 0;
        bool in_result = dim_of_label(p->labels.result, p->shape.rank, p->labels.b[d]) >= 0;
        if (contracted ? in_result : in_a) continue;
        last = d;
        *elements *= b_shape.dims[d];
    }
    return last;
}

static int pad_to_multiple(Builder *b, int x, int dim) {
    return build_resize(b, x, dim, round_up(shape_of(b, x).dims[dim], FP8_MULTIPLE));
}

/* The result's shape, with 1 in the dims that are not free in operand `side`. */
static Shape scale_shape(const Builder *b, const Product *p, int side) {
    Shape shape = p->shape;
    int other_rank = shape_of(b, p->args[!side]).rank;
    for (int d = 0; d < shape.rank; d++)
        if (dim_of_label(side ? p->labels.a : p->labels.b, other_rank, p->labels.result[d]) >= 0) shape.dims[d] = 1;
    return shape;
}

/* cuBLASLt takes fp8 only with k and n in multiples of 16, and row-wise scales only on both sides. */
static int add_fp8_product(Builder *b, Product p, bool row_scales) {
    int64_t k, n;
    int k_dim = last_dim_of_b(b, &p, true, &k), n_dim = last_dim_of_b(b, &p, false, &n);
    const Extent *extent = &p.labels.extent;
    if (extent->total && (extent->total % FP8_MULTIPLE || extent->block % FP8_MULTIPLE)) mask_extent(b, &p);
    for (int side = 0; row_scales && side < 2; side++)
        p.args[2 + side] = build_expand(b, p.args[2 + side], scale_shape(b, &p, side));
    if (k % FP8_MULTIPLE) {
        int a_dim = dim_of_label(p.labels.a, shape_of(b, p.args[0]).rank, p.labels.b[k_dim]);
        p.args[0] = pad_to_multiple(b, p.args[0], a_dim);
        p.args[1] = pad_to_multiple(b, p.args[1], k_dim);
    }
    if (n % FP8_MULTIPLE == 0) return add_product(b, &p);
    int result_dim = dim_of_label(p.labels.result, p.shape.rank, p.labels.b[n_dim]);
    int64_t size = p.shape.dims[result_dim];
    p.args[1] = pad_to_multiple(b, p.args[1], n_dim);
    if (row_scales) p.args[3] = pad_to_multiple(b, p.args[3], result_dim);
    p.shape.dims[result_dim] = round_up(size, FP8_MULTIPLE);
    return build_resize(b, add_product(b, &p), result_dim, size);
}

static bool has_batch_label(const Builder *b, const Product *p) {
    Shape rows = scale_shape(b, p, 0), columns = scale_shape(b, p, 1);
    return shape_elements(&rows) * shape_elements(&columns) != shape_elements(&p->shape);
}

static int scaled_product(Builder *b, const Target *target, Product p, bool is_thin) {
    Dtype dtype = p.dtype;
    int scales[] = {p.args[2], p.args[3]};
    int64_t k, n;
    bool is_matrix = last_dim_of_b(b, &p, true, &k) >= 0 && last_dim_of_b(b, &p, false, &n) >= 0;
    bool both_e5m2 = dtype_of(b, p.args[0]) == DT_F8E5M2 && dtype_of(b, p.args[1]) == DT_F8E5M2;
    bool on_fp8_cores = !is_thin && target->fp8_gflops && !both_e5m2 && is_matrix;
    bool row_scales = node_bytes(graph_node(b->graph, scales[0])) + node_bytes(graph_node(b->graph, scales[1])) > 8;
    if (on_fp8_cores && (!row_scales || (target->arch == 90 && !has_batch_label(b, &p)))) {
        if (dtype_is_fp8(dtype)) p.dtype = DT_F32;
        return build_cast(b, add_fp8_product(b, p, row_scales), dtype);
    }
    p.arg_count = 2;
    p.dtype = DT_F32;
    for (int i = 0; !on_fp8_cores && i < 2; i++) p.args[i] = build_cast(b, p.args[i], is_thin ? DT_F16 : DT_BF16);
    int product = on_fp8_cores ? add_fp8_product(b, p, false) : add_product(b, &p);
    for (int i = 0; i < 2; i++) product = build_binary(b, OP_MUL, product, scales[i]);
    return build_soft_cast(b, product, dtype);
}

static int legal_contraction(Builder *b, const Plan *plan, const Node *node, const int *args) {
    Product p = {.arg_count = node->arg_count, .labels = *node->attrs->contraction, node->shape, node->dtype};
    for (int i = 0; i < node->arg_count; i++) p.args[i] = args[i];
    Node mapped = *node;
    mapped.args = args;
    if (p.arg_count == 4) return scaled_product(b, plan->target, p, suits_thin_matmul(plan, b->graph, &mapped));
    if (p.dtype != dtype_of(b, args[0])) p.dtype = DT_F32;
    return build_soft_cast(b, add_product(b, &p), node->dtype);
}

/* A kernel has room for only so many pointers, so a long list is joined as a tree. */
static int legal_concat(Builder *b, const Node *node, int *args) {
    int dim = node->attrs->dim, count = node->arg_count;
    while (count > 1) {
        int groups = 0;
        for (int first = 0; first < count; first += MAX_CONCAT_OPERANDS) {
            int length = (int)min64(MAX_CONCAT_OPERANDS, count - first);
            Shape shape = shape_with(node->shape, dim, 0);
            for (int i = 0; i < length; i++) shape.dims[dim] += shape_of(b, args[first + i]).dims[dim];
            int joined = build_node(b, OP_CONCAT, node->dtype, shape, length, args + first, node->attrs);
            args[groups++] = joined;
        }
        count = groups;
    }
    return args[0];
}

/* Sums accumulate in f32, and all but those of whole rows accumulate in memory. */
static int legal_index_add(Builder *b, const Node *node, int *args) {
    if (is_row_sum(node)) {
        args[1] = use_of(b, args[1]);
        return with_own_base(b, node, args);
    }
    Node wide = *node;
    if (dtype_is_half(node->dtype)) {
        wide.dtype = DT_F32;
        args[0] = build_cast(b, args[0], DT_F32);
        args[2] = build_cast(b, args[2], DT_F32);
    }
    return build_soft_cast(b, with_own_base(b, &wide, args), node->dtype);
}

static int legal_node(Builder *b, const Plan *plan, const Node *node, int *args) {
    switch (node->op) {
    case OP_CONTRACT: return legal_contraction(b, plan, node, args);
    case OP_ORDER: return order_in_stages(b, plan->target, node, args);
    case OP_CONCAT: return legal_concat(b, node, args);
    case OP_SCATTER_ADD:
    case OP_INDEX_ADD: return legal_index_add(b, node, args);
    case OP_SCATTER:
    case OP_DYNAMIC_UPDATE: return with_own_base(b, node, args);
    default: break;
    }
    if (node_class(node) == CLASS_SCAN) return scan_in_stages(b, plan->target, node, args[0]);
    int in_memory = node_class(node) == CLASS_ATTENTION ? attention_tensors(node) : node->arg_count;
    return with_uses(b, node, args, is_library_op(node) ? in_memory : 0);
}

bool legalize(Plan *plan) {
    const Graph *graph = find_row_sums(plan, join_calls(plan, regather(plan, plan->lowered)));
    graph = make_scatters_distinct(plan, graph);
    Builder b = build_begin(plan->arena, graph);
    int *map = arena_array(plan->arena, int, graph->nodes.count);
    IntVec args = {0};
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        b.origin = *node;
        if (node->op == OP_SEND) b.origin.stage = graph_arg(graph, node, 0)->stage;
        args.count = 0;
        for (int a = 0; a < node->arg_count; a++) vec_push(plan->arena, &args, map[node->args[a]]);
        map[i] = legal_node(&b, plan, node, args.items);
    }
    plan->graph = build_end(&b, map);
    for (int i = 0; i < graph->outputs.count; i++) {
        Port *output = &plan->graph->outputs.items[i];
        b.origin = *graph_node(b.graph, output->node);
        output->node = use_of(&b, output->node);
        if (!plan->copied_aliases[i]) continue;
        b.origin = *graph_node(b.graph, output->node);
        if (graph->pipeline.enabled) b.origin.section = SECTION_AFTER;
        output->node = build_identity(&b, output->node);
    }
    return true;
}
