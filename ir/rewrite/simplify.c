/* Folds trivial nodes, merges equal ones and drops those that no output needs.
 *
 * Every fold gives the very bits that the node would have had, or skips a rounding that the format lets it skip. So
 * x * 1 goes, and x + 0 stays for floats, where it changes -0. A broadcast is moved past the elementwise ops that read
 * it, which broadcast anyway. */
#include "ir/build.h"
#include "ir/callee.h"
#include "ir/passes.h"
#include "lib/map.h"

#include <math.h>

enum { MOST_PIECES_SEARCHED = 64 };

typedef struct {
    Builder b;
    Arena scratch;
    Map known;
    Vec(int64_t) key;
} Simplifier;

static const Node *at(const Simplifier *s, int index) { return graph_node(s->b.graph, index); }

static void key_add(Simplifier *s, int64_t word) { vec_push(&s->scratch, &s->key, word); }

static void key_add_bytes(Simplifier *s, const void *bytes, size_t size) {
    key_add(s, (int64_t)size);
    for (size_t done = 0; done < size; done += sizeof(int64_t)) {
        int64_t word = 0;
        memcpy(&word, (const char *)bytes + done, (size_t)min64((int64_t)(size - done), sizeof word));
        key_add(s, word);
    }
}

static void key_add_contraction(Simplifier *s, const Node *node) {
    const Contraction *labels = node->attrs->contraction;
    key_add_bytes(s, labels->a, (size_t)at(s, node->args[0])->shape.rank);
    key_add_bytes(s, labels->b, (size_t)at(s, node->args[1])->shape.rank);
    key_add_bytes(s, labels->result, (size_t)labels->result_rank);
    key_add(s, labels->extent.total * (INT8_MAX + 1) + labels->extent_label);
    key_add(s, labels->extent.block);
    key_add_bytes(s, labels->extent.axes.axes, (size_t)labels->extent.axes.count);
}

static void key_add_group(Simplifier *s, const Attrs *attrs) {
    key_add(s, (int64_t)attrs->group.size << 32 | attrs->root);
    key_add_bytes(s, attrs->group.axes.axes, (size_t)attrs->group.axes.count);
    key_add_bytes(s, attrs->group.ranks, attrs->group.ranks ? sizeof(int) * (size_t)mesh_ranks(&s->b.graph->mesh) : 0);
    key_add_bytes(s, attrs->transfers, sizeof(Transfer) * (size_t)attrs->transfer_count);
}

static bool commutes(Op op) {
    return op == OP_ADD || op == OP_MUL || op == OP_EQ || op == OP_NE || op == OP_AND || op == OP_OR;
}

static void make_key(Simplifier *s, const Node *node) {
    const Attrs *a = node->attrs;
    s->key.count = 0;
    int flags = a->keepdim | a->soft << 1 | a->literal << 2 | a->causal << 3 | a->masked << 4 | (int)a->reduce << 5 |
                a->descending << 7;
    key_add(s, (int64_t)node->op | (int64_t)node->dtype << 8 | node->shape.rank << 12 | flags << 20 |
                   (int64_t)node->section << 28 | (int64_t)node->arg_count << 32);
    key_add(s, (int64_t)node->instance << 32 | node->stage);
    bool swap = commutes(node->op) && node->args[0] > node->args[1];
    for (int i = 0; i < node->arg_count; i++) key_add(s, node->args[swap ? 1 - i : i]);
    if (op_table[node->op].class == CLASS_ELEMENTWISE) return;
    for (int d = 0; d < node->shape.rank; d++) key_add(s, node->shape.dims[d]);
    key_add(s, (int64_t)a->dims << 32 | a->dim | a->concat_dim << 8 | a->index << 16);
    if (node->op == OP_SLICE || node->op == OP_PAD) key_add_bytes(s, (int64_t[]){a->start, a->step}, 16);
    if (node->op == OP_CONSTANT || node->op == OP_PAD) key_add(s, a->value.i);
    if (node->op == OP_TRANSPOSE) key_add_bytes(s, a->perm, (size_t)node->shape.rank);
    if (op_table[node->op].class == CLASS_ATTENTION)
        key_add_bytes(s, (double[]){a->scale, a->softcap, a->biased}, 3 * sizeof(double));
    if (a->values) key_add_bytes(s, a->values, sizeof(Scalar) * (size_t)shape_elements(&node->shape));
    if (a->sizes[0]) key_add_bytes(s, a->sizes, sizeof a->sizes);
    if (a->callee) key_add_bytes(s, a->callee->text, strlen(a->callee->text));
    if (a->contraction) key_add_contraction(s, node);
    if (a->group.size) key_add_group(s, a);
}

/* Settles the node that was just added: it stays, or gives way to an equal one. Of the two names, the one that sorts
 * first stays, whichever node came first. */
static int merged(Simplifier *s, int index) {
    Graph *graph = s->b.graph;
    Node *node = graph_node(graph, index);
    if (!node->arg_count) node->instance = 0;
    make_key(s, node);
    int *slot = map_slot(&s->known, s->key.items, sizeof(int64_t) * (size_t)s->key.count);
    if (*slot == MAP_ABSENT || *slot == index) return *slot = index;
    Node *equal = graph_node(graph, *slot);
    if (equal->backward == node->backward && strcmp(node->name, equal->name) < 0) {
        equal->name = node->name;
        equal->pos = node->pos;
        equal->why = node->why;
    }
    equal->backward &= node->backward;
    if (index == graph->nodes.count - 1) graph->nodes.count--;
    return *slot;
}

static bool is_fill(const Node *node) { return node->op == OP_CONSTANT && !node->attrs->values; }

static bool is_number(const Node *node, int number) {
    if (!is_fill(node)) return false;
    Scalar value = node->attrs->value;
    return dtype_is_float(node->dtype) ? value.f == number && !signbit(value.f) : value.i == number;
}

static int refilled(Simplifier *s, int fill, Shape shape) {
    Node copy = *at(s, fill);
    copy.shape = shape;
    return merged(s, graph_add(s->b.graph, copy));
}

static int expanded(Simplifier *s, int x, Shape shape) {
    if (shape_equal(&at(s, x)->shape, &shape)) return x;
    return is_fill(at(s, x)) ? refilled(s, x, shape) : merged(s, build_expand(&s->b, x, shape));
}

static int fold_cast(Simplifier *s, const Node *node) {
    const Node *x = at(s, node->args[0]);
    bool rounds = dtype_is_half(node->dtype) && !node->attrs->soft;
    bool saturates = node->dtype == DT_F8E5M2; /* even its own infinities */
    if (x->dtype == node->dtype && !saturates && (!rounds || x->op == OP_INPUT)) return node->args[0];
    if (x->op == OP_CAST && x->dtype == DT_F32 && dtype_is_float(node->dtype) && !saturates) {
        const Node *source = at(s, x->args[0]);
        if (source->dtype == node->dtype && (!rounds || source->op == OP_INPUT)) return x->args[0];
    }
    if (is_fill(x) && x->dtype == DT_I64 && node->dtype == DT_F32)
        return merged(s, build_number(&s->b, DT_F32, (float)x->attrs->value.i));
    if (!is_fill(x) || dtype_is_float(x->dtype) != dtype_is_float(node->dtype)) return NO_NODE;
    Scalar value = x->attrs->value;
    if (node->attrs->soft) return merged(s, build_number(&s->b, node->dtype, value.f));
    if (dtype_is_float(node->dtype))
        value.f = dtype_round(node->dtype, value.f);
    else if (node->dtype != DT_I64)
        return NO_NODE;
    return merged(s, build_fill(&s->b, node->dtype, (Shape){0}, value));
}

static int fold_integers(Simplifier *s, Op op, int64_t a, int64_t b) {
    if (op != OP_MUL && op != OP_SUB && op != OP_MAXIMUM) return NO_NODE;
    uint64_t wrapped = op == OP_MUL ? (uint64_t)a * (uint64_t)b : (uint64_t)a - (uint64_t)b;
    return merged(s, build_integer(&s->b, DT_I64, op == OP_MAXIMUM ? max64(a, b) : (int64_t)wrapped));
}

/* In f32, as the device would. A double holds any of these exactly enough to round it once more. */
static int fold_arithmetic(Simplifier *s, const Node *node) {
    for (int i = 0; i < node->arg_count; i++)
        if (!is_fill(at(s, node->args[i]))) return NO_NODE;
    Scalar first = at(s, node->args[0])->attrs->value, last = at(s, node->args[node->arg_count - 1])->attrs->value;
    if (!dtype_is_float(node->dtype))
        return node->dtype == DT_I64 ? fold_integers(s, node->op, first.i, last.i) : NO_NODE;
    double a = first.f, b = last.f, value;
    switch (node->op) {
    case OP_NEG: value = -a; break;
    case OP_ADD: value = a + b; break;
    case OP_SUB: value = a - b; break;
    case OP_MUL: value = a * b; break;
    case OP_DIV: value = b != 0 ? a / b : NAN; break;
    default: return NO_NODE;
    }
    return isfinite(value) && fabs(value) < 1e38 ? merged(s, build_number(&s->b, node->dtype, value)) : NO_NODE;
}

static int fold_identity(const Simplifier *s, const Node *node) {
    const Node *first = at(s, node->args[0]);
    Op op = node->op;
    if (op == OP_WHERE && is_fill(first)) return node->args[first->attrs->value.i ? 1 : 2];
    if ((op == OP_NEG || op == OP_NOT) && first->op == op) return first->args[0];
    bool adds_exactly = op == OP_SUB || op == OP_OR || (op == OP_ADD && !dtype_is_float(node->dtype));
    if (!adds_exactly && op != OP_MUL && op != OP_DIV && op != OP_AND) return NO_NODE;
    if (is_number(at(s, node->args[1]), !adds_exactly)) return node->args[0];
    return commutes(op) && is_number(first, !adds_exactly) ? node->args[1] : NO_NODE;
}

static int elementwise(Simplifier *s, const Node *original, const int *map) {
    Node node = *original;
    int args[3] = {0};
    node.args = args;
    node.shape = (Shape){0};
    for (int i = 0; i < node.arg_count; i++) {
        const Node *arg = at(s, args[i] = map[original->args[i]]);
        if (arg->op == OP_EXPAND && !arg->sharding) args[i] = arg->args[0];
        if (is_fill(arg) && arg->shape.rank) args[i] = refilled(s, args[i], (Shape){0});
        node.shape = shape_broadcast(node.shape, at(s, args[i])->shape);
    }
    int result = node.op == OP_CAST ? fold_cast(s, &node) : fold_identity(s, &node);
    if (result == NO_NODE) result = fold_arithmetic(s, &node);
    if (result == NO_NODE) result = merged(s, graph_add(s->b.graph, node));
    return expanded(s, result, original->shape);
}

/* Sums of outer products on tiles are transposed by swapping their operands, where no layout could do it. */
static int swapped_outer(Simplifier *s, const Node *outer, const int8_t *perm) {
    if (outer->op != OP_GROUPED_OUTER || !outer->attrs->soft || perm[0] != 0 || perm[1] != 2 ||
        outer->section != s->b.origin.section || outer->stage != s->b.origin.stage)
        return NO_NODE;
    Node swapped = *outer;
    swapped.args = (int[]){outer->args[1], outer->args[0], outer->args[2], outer->args[3]};
    swapped.shape = SHAPE(outer->shape.dims[0], outer->shape.dims[2], outer->shape.dims[1]);
    return merged(s, graph_add(s->b.graph, swapped));
}

static int transposed(Simplifier *s, int x, const int8_t *perm) {
    const Node *inner = at(s, x);
    int8_t combined[MAX_DIMS];
    if (inner->op == OP_TRANSPOSE) {
        for (int d = 0; d < inner->shape.rank; d++) combined[d] = inner->attrs->perm[perm[d]];
        perm = combined;
        x = inner->args[0];
    }
    int result = swapped_outer(s, at(s, x), perm);
    if (result != NO_NODE) return result;
    result = build_transpose(&s->b, x, perm);
    return result == x ? x : merged(s, result);
}

/* A slice that lies within one operand of a concat is a slice of that. */
static int sliced(Simplifier *s, int x, Attrs attrs, Shape shape) {
    int dim = attrs.dim;
    const Node *inner = at(s, x);
    if (inner->op == OP_CONCAT && inner->attrs->dim == dim && inner->arg_count <= MOST_PIECES_SEARCHED) {
        int64_t start = attrs.start;
        const int *piece = inner->args;
        while (start >= at(s, *piece)->shape.dims[dim]) start -= at(s, *piece++)->shape.dims[dim];
        if (start + (shape.dims[dim] - 1) * attrs.step < at(s, *piece)->shape.dims[dim]) {
            attrs.start = start;
            inner = at(s, x = *piece);
        }
    }
    if (shape_equal(&inner->shape, &shape)) return x;
    if (inner->op == OP_PAD && inner->attrs->dim == dim && inner->attrs->start == attrs.start && attrs.step == 1 &&
        shape_equal(&at(s, inner->args[0])->shape, &shape))
        return inner->args[0];
    return merged(s, build_node(&s->b, OP_SLICE, inner->dtype, shape, 1, &x, &attrs));
}

static int reshaped(Simplifier *s, int x, Shape shape) {
    if (at(s, x)->op == OP_RESHAPE && !at(s, x)->sharding) x = at(s, x)->args[0];
    int result = build_reshape(&s->b, x, shape);
    return result == x ? x : merged(s, result);
}

static int view(Simplifier *s, const Node *node, const int *map) {
    int x = map[node->args[0]];
    const Node *inner = at(s, x);
    if (is_fill(inner)) return refilled(s, x, node->shape);
    if (node->op == OP_TRANSPOSE) return transposed(s, x, node->attrs->perm);
    if (shape_equal(&inner->shape, &node->shape)) return x;
    if (node->op == OP_SLICE) return sliced(s, x, *node->attrs, node->shape);
    if (node->op == OP_RESHAPE) return reshaped(s, x, node->shape);
    return expanded(s, inner->op == OP_EXPAND && !inner->sharding ? inner->args[0] : x, node->shape);
}

/* Slices that follow each other in one value are joined by views of it: one slice, and if the concat is along another
 * dim, a transpose. NO_NODE for other operands. */
static int rejoined(Simplifier *s, const Node *node, const int *map) {
    const Node first = *at(s, map[node->args[0]]);
    int from = first.attrs->dim, to = node->attrs->dim;
    int64_t rows = 0;
    for (int i = 0; i < node->arg_count; i++) {
        const Node *piece = at(s, map[node->args[i]]);
        if (piece->op != OP_SLICE || piece->args[0] != first.args[0] || piece->attrs->dim != from ||
            piece->attrs->step != 1 || piece->attrs->start != first.attrs->start + rows || first.shape.rank == MAX_DIMS)
            return NO_NODE;
        rows += piece->shape.dims[from];
    }
    int x = sliced(s, first.args[0], *first.attrs, shape_with(first.shape, from, rows));
    if (from == to) return x;
    x = reshaped(s, x, shape_insert(first.shape, from, node->arg_count));
    int moved = build_move_dim(&s->b, x, from, to);
    return reshaped(s, merged(s, moved), node->shape);
}

static int simplify_node(Simplifier *s, const Node *node, const int *map) {
    s->b.origin = *node;
    if (node->op == OP_INPUT || node->sharding) return build_copy(&s->b, node, map);
    if (op_table[node->op].class == CLASS_ELEMENTWISE) return elementwise(s, node, map);
    if (op_table[node->op].class == CLASS_VIEW) return view(s, node, map);
    if (node->op == OP_CONCAT && node->arg_count == 1) return map[node->args[0]];
    int joined = node->op == OP_CONCAT ? rejoined(s, node, map) : NO_NODE;
    return joined != NO_NODE ? joined : merged(s, build_copy(&s->b, node, map));
}

static bool *needed_nodes(Arena *scratch, const Graph *graph) {
    bool *needed = arena_array(scratch, bool, graph->nodes.count);
    FOR_EACH (port, graph->inputs) needed[port->node] = true;
    FOR_EACH (port, graph->outputs) needed[port->node] = true;
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph_node(graph, i);
        for (int k = 0; needed[i] && k < node->arg_count; k++) needed[node->args[k]] = true;
    }
    return needed;
}

/* In place: the nodes and their operand lists are this pass's own. */
static Graph *drop_unused(Simplifier *s) {
    Graph *graph = s->b.graph;
    const bool *needed = needed_nodes(&s->scratch, graph);
    int *map = arena_array(&s->scratch, int, graph->nodes.count), kept = 0;
    for (int i = 0; i < graph->nodes.count; i++) {
        if (!needed[i]) continue;
        const Node *node = graph_node(graph, i);
        for (int k = 0; k < node->arg_count; k++) ((int *)node->args)[k] = map[node->args[k]];
        if (kept != i) *graph_node(graph, kept) = *node;
        graph_set_root(graph, kept);
        map[i] = kept++;
    }
    graph->nodes.count = kept;
    return build_end(&s->b, map);
}

Graph *simplify(PassContext *context, const Graph *graph) {
    Simplifier s = {.b = build_begin(context->arena, graph), .known = {.arena = &s.scratch}};
    const bool *needed = needed_nodes(&s.scratch, graph);
    int *map = arena_array(&s.scratch, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++)
        if (needed[i]) map[i] = simplify_node(&s, graph_node(graph, i), map);
    build_end(&s.b, map);
    Graph *result = drop_unused(&s);
    if (result->nodes.items != s.b.graph->nodes.items) graph_release(s.b.graph);
    arena_free(&s.scratch);
    return result;
}
