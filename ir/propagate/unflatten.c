/* No sharding describes [B * S] where S is cut into uneven blocks, since padding would stand in the middle of the dim.
 * So the users of such a reshape work on the two dims apart, as far as they can:
 *     gelu(reshape(x [4, 7, D], [28, D]))  =>  reshape(gelu(x), [28, D]) */
#include "ir/build.h"
#include "ir/propagate/digits.h"

#include <string.h>

typedef struct {
    int parts[MAX_DIMS]; /* into how many an annotation before it may cut each dim; 0 if none */
    Digits outer;        /* the digits of a flattened dim that are kept apart from the rest of it, or NO_DIM */
} Facts;

typedef struct {
    const Graph *graph;
    Arena scratch;
    Facts *facts;
    Builder b;
    int *map;
    int *apart; /* by node: itself with one more dim, if it was written so; else 0 */
} Unflattener;

static void annotate(Unflattener *u, int index, const DeclaredSharding *sharding) {
    for (int d = 0; d < min64(graph_node(u->graph, index)->shape.rank, MAX_FILE_DIMS); d++)
        u->facts[index].parts[d] = sharding->dims[d].count ? axes_size(&u->graph->mesh, &sharding->dims[d]) : 0;
}

static void follow_cuts(Unflattener *u, const Node *node, const Rule *rule, Facts *facts) {
    for (int k = 0; k < node->arg_count; k++)
        for (int from = 0; from < graph_arg(u->graph, node, k)->shape.rank; from++) {
            int parts = u->facts[node->args[k]].parts[from], factor = rule->dims[k][from].factor;
            for (int d = 0; parts && factor != NO_FACTOR && d < node->shape.rank; d++)
                if (rule->dims[RESULT][d].factor == factor) facts->parts[d] = (int)max64(facts->parts[d], parts);
        }
}

/* Of a reshape's operand: the dim before an uneven one that is merged with it, or else what is apart already. */
static Digits outer_digits(const Unflattener *u, const Node *reshape, const Rule *rule) {
    const Facts *facts = &u->facts[reshape->args[0]];
    const Shape *shape = &graph_arg(u->graph, reshape, 0)->shape;
    for (int d = 0, before = NO_DIM; d < shape->rank; d++) {
        if (shape->dims[d] == 1) continue;
        if (!rule->dims[0][d].outermost && facts->parts[d] && shape->dims[d] % facts->parts[d])
            return (Digits){before, 1, shape->dims[before]};
        before = d;
    }
    return facts->outer;
}

static Shape with_dim_split(Shape shape, const Digits *outer) {
    int64_t size = shape.dims[outer->dim];
    return shape_insert(shape_with(shape, outer->dim, outer->inner), outer->dim, size / outer->inner);
}

/* Gives the dim after `dim` a label of its own, if `dim` is one. */
static void split_label(int8_t *labels, int dim, int8_t added) {
    if (dim == NO_DIM) return;
    memmove(labels + dim + 2, labels + dim + 1, (size_t)(MAX_DIMS - dim - 2));
    labels[dim + 1] = added;
}

static int8_t unused_label(const Contraction *labels) {
    int8_t label = 0;
    while (memchr(labels->a, label, MAX_DIMS) || memchr(labels->b, label, MAX_DIMS)) label++;
    return label;
}

/* `found` has the split dim of each operand, and of the RESULT. */
static Attrs split_attributes(Arena *arena, const Node *node, const Digits *found) {
    Attrs attrs = *node->attrs;
    int dim = found[0].dim;
    if (node->op == OP_CONTRACT) {
        Contraction *labels = arena_copy(arena, attrs.contraction, sizeof *labels);
        int8_t added = unused_label(labels);
        split_label(labels->a, dim, added);
        split_label(labels->b, found[1].dim, added);
        split_label(labels->result, found[RESULT].dim, added);
        labels->result_rank = (int8_t)(labels->result_rank + (found[RESULT].dim != NO_DIM));
        attrs.contraction = labels;
    } else if (node->op == OP_TRANSPOSE) {
        for (int d = 0; d < node->shape.rank; d++) attrs.perm[d] = (int8_t)(attrs.perm[d] + (attrs.perm[d] > dim));
        split_label(attrs.perm, found[RESULT].dim, (int8_t)(dim + 1));
    } else if (op_table[node->op].class == CLASS_REDUCTION) {
        attrs.dims = (attrs.dims & ((2u << dim) - 1)) | (attrs.dims >> dim << (dim + 1));
    } else if (dim != NO_DIM) {
        attrs.dim += attrs.dim > dim;
    }
    return attrs;
}

/* An operand that broadcasts along the split dim gets another dim of size 1. */
static int operand_apart(Unflattener *u, const Node *node, int operand, const Digits *found) {
    int x = u->map[node->args[operand]];
    Shape shape = shape_of(&u->b, x);
    if (found[operand].dim != NO_DIM) return build_reshape(&u->b, x, with_dim_split(shape, &found[operand]));
    bool broadcasts = op_table[node->op].class == CLASS_ELEMENTWISE || node->op == OP_EXPAND ||
                      (node->op == OP_CONTRACT && operand > 1);
    int dim = found[RESULT].dim - (node->shape.rank - shape.rank);
    return broadcasts && found[RESULT].dim != NO_DIM && dim >= 0 ? build_reshape(&u->b, x, shape_insert(shape, dim, 1))
                                                                 : x;
}

static bool can_split(const Node *node, const Rule *rule, int operand, const Digits *outer) {
    int factor = factor_of_digits(node, rule, operand, outer);
    OpClass class = op_table[node->op].class;
    if (factor == NO_FACTOR || class == CLASS_ATTENTION || has_fixed_ranks(node) || node->shape.rank >= MAX_FILE_DIMS)
        return false;
    if (class == CLASS_REDUCTION)
        return node->arg_count == 1 && (node->op != OP_ARGMAX || !(node->attrs->dims >> factor & 1));
    return class == CLASS_CONTRACTION ||
           rule->factors[factor].kind == (node->op == OP_INDEX_ADD && operand ? FACTOR_SUMMED : FACTOR_PARALLEL);
}

/* The node with the dim that an operand has apart split throughout; NO_NODE if it cannot be. */
static int written_apart(Unflattener *u, int index, const Rule *rule, int operand) {
    Node node = *graph_node(u->graph, index);
    const Digits *outer = &u->facts[node.args[operand]].outer;
    if (outer->dim == NO_DIM || !can_split(&node, rule, operand, outer)) return NO_NODE;
    Digits *found = arena_array(&u->scratch, Digits, node.arg_count + 1) + 1;
    for (int k = RESULT; k < node.arg_count; k++)
        if (!follow_digits(u->graph, &node, rule, operand, outer, k, &found[k])) return NO_NODE;
    if (node.op == OP_GATHER && found[0].dim == NO_DIM) return NO_NODE;
    int *args = arena_array(&u->scratch, int, node.arg_count);
    for (int k = 0; k < node.arg_count; k++) args[k] = operand_apart(u, &node, k, found);
    Attrs attrs = split_attributes(u->b.graph->arena, &node, found);
    Shape shape = found[RESULT].dim != NO_DIM ? with_dim_split(node.shape, &found[RESULT])
                  : attrs.keepdim             ? shape_insert(node.shape, found[0].dim, 1)
                                              : node.shape;
    u->facts[index].outer = found[RESULT];
    u->apart[index] = build_node(&u->b, node.op, node.dtype, shape, node.arg_count, args, &attrs);
    return build_reshape(&u->b, u->apart[index], node.shape);
}

static int write_node(Unflattener *u, int index) {
    const Node *node = graph_node(u->graph, index);
    Facts *facts = &u->facts[index];
    Rule rule = rule_of(&u->scratch, u->graph, node, false);
    u->b.origin = *node;
    facts->outer.dim = NO_DIM;
    follow_cuts(u, node, &rule, facts);
    if (node->sharding) annotate(u, index, node->sharding);
    if (node->op == OP_RESULT && u->apart[node->args[0]]) {
        *facts = u->facts[node->args[0]];
        return build_reshape(&u->b, build_second_result(&u->b, u->apart[node->args[0]]), node->shape);
    }
    if (node->op == OP_RESHAPE && !node->sharding) {
        Digits outer = outer_digits(u, node, &rule), found;
        if (outer.dim != NO_DIM && follow_digits(u->graph, node, &rule, 0, &outer, RESULT, &found) && found.inner > 1)
            facts->outer = found;
    }
    int written = NO_NODE;
    for (int k = 0; k < node->arg_count && node->op != OP_RESHAPE && written == NO_NODE; k++)
        written = written_apart(u, index, &rule, k);
    return written != NO_NODE ? written : build_copy(&u->b, node, u->map);
}

/* Most graphs have no dim that an axis could cut unevenly in a reshape that loses dims. */
static bool may_flatten_uneven_dim(const Graph *graph, AxisList axes) {
    FOR_EACH (node, graph->nodes) {
        const Shape *from = node->op == OP_RESHAPE ? &graph_arg(graph, node, 0)->shape : NULL;
        for (int d = 1; from && from->rank >= node->shape.rank && d < from->rank; d++)
            if (from->dims[d] > 1 && from->dims[d] % axes_size(&graph->mesh, &axes)) return true;
    }
    return false;
}

Graph *unflatten_uneven_dims(Arena *arena, const Graph *graph, AxisList axes) {
    if (!may_flatten_uneven_dim(graph, axes)) return NULL;
    Unflattener u = {.graph = graph, .b = build_begin(arena, graph)};
    u.facts = arena_array(&u.scratch, Facts, graph->nodes.count);
    u.map = arena_array(&u.scratch, int, graph->nodes.count);
    u.apart = arena_array(&u.scratch, int, graph->nodes.count);
    FOR_EACH (port, graph->inputs) annotate(&u, port->node, &port->sharding);
    bool any = false;
    for (int i = 0; i < graph->nodes.count; i++) {
        u.map[i] = write_node(&u, i);
        any |= u.apart[i] != 0;
    }
    Graph *result = any ? build_end(&u.b, u.map) : NULL;
    if (!any) graph_release(u.b.graph);
    arena_free(&u.scratch);
    return result;
}
