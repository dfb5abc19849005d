/* Which contractions are thin, and how their dims make up tokens, columns and k. */
#include "codegen/layout/place.h"
#include "codegen/thin/thin.h"
#include "codegen/tuning.h"

enum { LEAST_DEPTH = 32, LEAST_COLUMNS = 16, LEAST_SHARED_BYTES = 48 << 10, MOST_WEIGHT_NODES = 128 };

static const int8_t *labels_of(const Node *node, int operand) {
    return operand ? node->attrs->contraction->b : node->attrs->contraction->a;
}

static bool has_label(const int8_t *labels, int rank, int label) { return memchr(labels, label, (size_t)rank); }

/* Counts each path, so that the budget also bounds the work of evaluating it. */
static bool comes_from_inputs(const Graph *graph, int index, int *budget) {
    const Node *node = graph_node(graph, index);
    OpClass class = node_class(node);
    bool computes = class == CLASS_ELEMENTWISE || class == CLASS_VIEW || node->op == OP_CONCAT || node->op == OP_PAD ||
                    node->op == OP_TAKE || node->op == OP_GATHER;
    if (--*budget < 0 || (!computes && class != CLASS_SOURCE)) return false;
    for (int a = 0; a < node->arg_count; a++)
        if (!comes_from_inputs(graph, node->args[a], budget)) return false;
    return true;
}

static bool measure(const Plan *plan, const Graph *graph, const Node *node, ThinProduct *p) {
    const Contraction *labels = node->attrs->contraction;
    if (plan->options.unoptimised || plan->target->shared_bytes_per_block < LEAST_SHARED_BYTES || labels->extent.total)
        return false;
    int64_t free[2] = {1, 1};
    for (int operand = 0; operand < 2; operand++) {
        const Shape *shape = &graph_arg(graph, node, operand)->shape;
        for (int d = 0; d < shape->rank; d++)
            if (has_label(labels->result, labels->result_rank, labels_of(node, operand)[d]))
                free[operand] *= shape->dims[d];
    }
    if (free[0] * free[1] != shape_elements(&node->shape)) return false; /* it has a batch */
    p->weight = free[1] >= free[0];
    p->tokens = free[!p->weight], p->columns = free[p->weight];
    p->depth = shape_elements(&graph_arg(graph, node, 0)->shape) / free[0];
    int budget = MOST_WEIGHT_NODES;
    if (p->tokens > MAX_TOKENS || p->columns < LEAST_COLUMNS || p->depth < LEAST_DEPTH ||
        max64(p->columns, p->depth) > INT32_MAX / 2 || !comes_from_inputs(graph, node->args[p->weight], &budget))
        return false;
    return !strcmp("thin", tuned(plan->options.tuning, "thin", "thin library", "matmul of %lld x %lld x %lld",
                                 LL(p->tokens), LL(p->columns), LL(p->depth)));
}

bool suits_thin_matmul(const Plan *plan, const Graph *graph, const Node *node) {
    ThinProduct p;
    return plan->options.overlap <= OVERLAP_NONE && measure(plan, graph, node, &p) &&
           graph_node(graph, view_root(graph, node->args[p.weight]))->op == OP_INPUT;
}

/* Spreads a number over those of `labels` that `among` has, or else lacks. */
static void set_labels(BodyBuilder *b, const Index *flat, const int8_t *labels, const Shape *shape, const int8_t *among,
                       int among_rank, bool present, const Index **by_label) {
    int64_t sizes[MAX_DIMS] = {0};
    const Index *at[MAX_DIMS];
    int chosen[MAX_DIMS], count = 0;
    for (int d = 0; d < shape->rank; d++)
        if (has_label(among, among_rank, labels[d]) == present) sizes[count] = shape->dims[d], chosen[count++] = d;
    unflatten_point(b, flat, sizes, count, at);
    for (int i = 0; i < count; i++) by_label[labels[chosen[i]]] = at[i];
}

/* Tokens and columns count in the order of their operand's dims, and k in that of the weights'. */
static void set_free(BodyBuilder *b, const Node *node, int operand, const Index *free, const Index **by_label) {
    set_labels(b, free, labels_of(node, operand), &graph_arg(b->plan->graph, node, operand)->shape,
               node->attrs->contraction->result, node->shape.rank, true, by_label);
}

static Point point_of(const int8_t *labels, int rank, const Index *const *by_label) {
    Point at;
    for (int d = 0; d < rank; d++) at.dims[d] = by_label[labels[d]];
    return at;
}

Point operand_point(BodyBuilder *b, const ThinProduct *p, int operand, const Index *free, const Index *k) {
    const Graph *graph = b->plan->graph;
    const Node *node = graph_node(graph, p->node);
    const Index *by_label[INT8_MAX + 1];
    set_labels(b, k, labels_of(node, p->weight), &graph_arg(graph, node, p->weight)->shape,
               node->attrs->contraction->result, node->shape.rank, false, by_label);
    set_free(b, node, operand, free, by_label);
    return point_of(labels_of(node, operand), graph_arg(graph, node, operand)->shape.rank, by_label);
}

Point result_point(BodyBuilder *b, const ThinProduct *p, const Index *token, const Index *column) {
    const Node *node = plan_node(b->plan, p->node);
    const Index *by_label[INT8_MAX + 1];
    set_free(b, node, !p->weight, token, by_label);
    set_free(b, node, p->weight, column, by_label);
    return point_of(node->attrs->contraction->result, node->shape.rank, by_label);
}

const Index *place_in_result(BodyBuilder *b, const ThinProduct *p, const Point *at, bool token) {
    const Node *node = plan_node(b->plan, p->node);
    const int8_t *result = node->attrs->contraction->result, *labels = labels_of(node, p->weight != token);
    const Index *chosen[MAX_DIMS] = {0};
    int64_t sizes[MAX_DIMS] = {0};
    int count = 0;
    for (int d = 0; d < graph_arg(b->plan->graph, node, p->weight != token)->shape.rank; d++) {
        const int8_t *found = memchr(result, labels[d], (size_t)node->shape.rank);
        if (found) sizes[count] = node->shape.dims[found - result], chosen[count++] = at->dims[found - result];
    }
    return flatten_point(b, chosen, sizes, count);
}

static ThinMatmul *new_launch(Plan *plan, const ThinProduct *p, const Weights *weights) {
    ThinMatmul *thin = arena_new(plan->arena, ThinMatmul);
    Chunk chunk = weights->chunk;
    *thin = (ThinMatmul){.chunk = chunk, weights->streams.count, weights->chunk_words, weights->row_words};
    thin->table_count = weights->tables.count;
    vec_push(plan->arena, &thin->products, *p);
    thin->is_widened = plan->values[view_root(plan->graph, weight_of(plan, p))].made != MADE_BEFORE;
    Writer w = new_writer(plan);
    thin->in_pairs = emit_weights(&w, weights, plan_node(plan, weight_of(plan, p))->dtype);
    line(&w, "%d %d %lld", chunk.run, chunk.folds, LL(chunk.fold_distance));
    FOR_EACH (table, w.parameters) line(&w, "%d", table->buffer);
    thin->weight_code = arena_strdup(plan->arena, text_string(&w.text));
    return thin;
}

bool place_thin_matmul(Plan *plan, int contraction) {
    ThinProduct p = {.node = contraction};
    Weights weights;
    const Node *node = plan_node(plan, contraction);
    const Value *value = &plan->values[contraction];
    /* Operands that are still fp8 were laid out for the library, even if their scales come later. */
    bool is_plain = node->arg_count == 2 && !dtype_is_fp8(graph_arg(plan->graph, node, 0)->dtype);
    bool streams = !value->site && is_plain && measure(plan, plan->graph, node, &p) &&
                   choose_chunk(&plan->scratch, plan, &p, &weights);
    if (streams) {
        Step *step = plan_add_step(plan, STEP_THIN_MATMUL, contraction);
        Layout layout = layout_row_major(p.tokens * p.columns);
        step->thin = new_launch(plan, &p, &weights);
        place_result(plan, contraction, value->buffer ? value->layout : &layout, step);
    }
    arena_reset(&plan->scratch);
    return streams;
}
