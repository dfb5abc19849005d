#include "ir/format/print.h"

#include "ir/callee.h"
#include "lib/escape.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

typedef struct {
    Text *out;
    Arena *scratch;
    const Graph *graph;
    const char **names; /* of each node: unique, and quoted if need be */
} Printer;

#define PUT(...) text_printf(p->out, __VA_ARGS__)

static const char *quoted(const Printer *p, const char *text) {
    bool plain = isalpha((unsigned char)*text) && strcasecmp(text, "null") && strcasecmp(text, "true") &&
                 strcasecmp(text, "false");
    for (const char *at = text; *at && plain; at++) plain = isalnum((unsigned char)*at) || *at == '_' || *at == '.';
    return plain ? text : escape_json(p->scratch, text);
}

/* Of the nodes that share a name, an input keeps it, or else the last, which is the user's value. */
static void choose_names(Printer *p) {
    const Graph *graph = p->graph;
    Map keeper = {.arena = p->scratch}, numbers = {.arena = p->scratch};
    for (int i = 0; i < graph->nodes.count; i++) *map_slot_string(&keeper, graph_node(graph, i)->name) = i;
    FOR_EACH (port, graph->inputs) {
        *map_slot_string(&keeper, port->name) = port->node;
        p->names[port->node] = quoted(p, port->name);
    }
    for (int i = 0; i < graph->nodes.count; i++) {
        if (p->names[i]) continue;
        const char *wanted = graph_node(graph, i)->name, *name = wanted;
        int kept = (int)strnlen(wanted, 240);
        while ((wanted[kept] & 0xc0) == 0x80) kept--;
        for (int *owner; *(owner = map_slot_string(&keeper, name)) != i;) {
            if (*owner == MAP_ABSENT)
                *owner = i;
            else
                name =
                    arena_printf(p->scratch, "%.*s.%d", kept, wanted, ++*map_slot(&numbers, wanted, (size_t)kept) + 1);
        }
        p->names[i] = quoted(p, name);
    }
}

/* The fewest digits that read back as the same value of `dtype`, or of a double if that is DT_COUNT. */
static void print_float(const Printer *p, double value, Dtype dtype) {
    char digits[32];
    for (int count = 6; count <= 17; count++) {
        snprintf(digits, sizeof digits, "%.*g", count, value);
        double back = strtod(digits, NULL);
        if ((dtype == DT_COUNT ? back : dtype_round(dtype, back)) == value) break;
    }
    if (!isfinite(value))
        PUT("\"%s\"", isnan(value) ? "nan" : digits);
    else
        PUT("%s%s", digits, value == 0 && signbit(value) ? ".0" : "");
}

static void print_scalar(const Printer *p, Scalar value, Dtype dtype) {
    if (dtype_is_float(dtype))
        print_float(p, value.f, DT_F32);
    else
        PUT("%lld", (long long)value.i);
}

static void print_elements(const Printer *p, const Node *node, int dim, const Scalar **next) {
    if (dim == node->shape.rank) {
        print_scalar(p, *(*next)++, node->dtype);
        return;
    }
    for (int64_t i = 0; i < node->shape.dims[dim]; i++) {
        PUT("%s", i ? ", " : "[");
        print_elements(p, node, dim + 1, next);
    }
    PUT("]");
}

static void print_axes(const Printer *p, const AxisList *axes) {
    PUT("[");
    for (int i = 0; i < axes->count; i++)
        PUT("%s%s", i ? ", " : "", quoted(p, p->graph->mesh.axes[axes->axes[i]].name));
    PUT("]");
}

static void print_dims(const Printer *p, const char *key, const int8_t *dims, int count) {
    PUT(", %s: [", key);
    for (int i = 0; i < count; i++) PUT("%s%d", i ? ", " : "", dims[i]);
    PUT("]");
}

static void print_sharding(const Printer *p, const DeclaredSharding *sharding, int rank, bool always) {
    for (int d = 0; d < rank; d++) always |= sharding->dims[d].count > 0;
    if (sharding->is_auto) {
        PUT(", sharding: auto");
    } else if (always) {
        PUT(", sharding: [");
        for (int d = 0; d < rank; d++) {
            const AxisList *axes = &sharding->dims[d];
            if (d) PUT(", ");
            if (axes->count > 1)
                print_axes(p, axes);
            else
                PUT("%s", axes->count ? quoted(p, p->graph->mesh.axes[axes->axes[0]].name) : "null");
        }
        PUT("]");
    }
    if (!sharding->partial.count) return;
    PUT(", partial: ");
    print_axes(p, &sharding->partial);
}

static void print_contraction(const Printer *p, const Node *node) {
    static const char alphabet[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const Contraction *spec = node->attrs->contraction;
    const int8_t *terms[] = {spec->a, spec->b, spec->result};
    char letters[INT8_MAX + 1] = {0};
    for (int t = 0, used = 0; t < 3; t++) {
        PUT("%s", t == 0 ? ", spec: \"" : t == 1 ? "," : "->");
        for (int d = 0; d < (t < 2 ? graph_arg(p->graph, node, t) : node)->shape.rank; d++) {
            if (!letters[terms[t][d]]) letters[terms[t][d]] = alphabet[used++];
            PUT("%c", letters[terms[t][d]]);
        }
    }
    PUT("\"");
    if (!spec->extent.total) return;
    PUT(", extent: {label: %c, total: %lld, block: %lld, axes: ", letters[spec->extent_label],
        (long long)spec->extent.total, (long long)spec->extent.block);
    print_axes(p, &spec->extent.axes);
    PUT("}");
}

static void print_group(const Printer *p, const Node *node) {
    const Attrs *attrs = node->attrs;
    const Group *group = &attrs->group;
    PUT(", %s: ", group->ranks ? "groups" : "axes");
    if (!group->ranks) print_axes(p, &group->axes);
    for (int i = 0; group->ranks && i < mesh_ranks(&p->graph->mesh); i++)
        PUT("%s%d", !i ? "[[" : i % group->size ? ", " : "], [", group->ranks[i]);
    if (group->ranks) PUT("]]");
    if (node->op != OP_PERMUTE && node->op != OP_EXCHANGE) return;
    PUT(", %s: [", node->op == OP_PERMUTE ? "pairs" : "transfers");
    for (int i = 0; i < attrs->transfer_count; i++) {
        const Transfer *t = &attrs->transfers[i];
        PUT("%s[%d, %d", i ? ", " : "", t->from, t->to);
        if (node->op == OP_EXCHANGE)
            PUT(", %lld, %lld, %lld", (long long)t->from_row, (long long)t->to_row, (long long)t->rows);
        PUT("]");
    }
    PUT("]");
}

/* Prints nothing for a default, or for an attribute that goes out with another. */
static void print_attribute(const Printer *p, const Node *node, Attribute attribute) {
    static const char *const reductions[] = {"sum", "max", "min", "mean"};
    const Attrs *a = node->attrs;
    const char *key = attribute_names[attribute];
    const Scalar *values = a->values;
    const bool flags[ATTR_COUNT] = {
        [ATTR_KEEPDIM] = a->keepdim,      [ATTR_CAUSAL] = a->causal, [ATTR_SOFT] = a->soft,
        [ATTR_LITERAL] = a->literal,      [ATTR_MASKED] = a->masked, [ATTR_BIASED] = a->biased,
        [ATTR_DESCENDING] = a->descending};
    int64_t size = node->shape.dims[a->dim], number = 0;
    int8_t dims[MAX_DIMS], count = 0;
    switch (attribute) {
    case ATTR_DTYPE: PUT(", dtype: %s", dtype_name(node->dtype)); return;
    case ATTR_SHAPE: PUT(", shape: %s", shape_text(p->scratch, &node->shape)); return;
    case ATTR_APPROXIMATE: PUT(", approximate: %s", a->tanh ? "tanh" : "none"); return;
    case ATTR_DISTRIBUTION: PUT(", distribution: %s", distribution_names[a->distribution]); return;
    case ATTR_REDUCE: PUT(", reduce: %s", reductions[a->reduce]); return;
    case ATTR_PERM: print_dims(p, key, a->perm, node->shape.rank); return;
    case ATTR_SPEC: print_contraction(p, node); return;
    case ATTR_SIZES:
        PUT(", sizes: %s", shape_text(p->scratch, &(Shape){3, {a->sizes[0], a->sizes[1], a->sizes[2]}}));
        return;
    case ATTR_KERNEL: PUT(", kernel: %s", a->callee->text); return;
    case ATTR_AXES: print_group(p, node); return;
    case ATTR_DIMS:
        for (int d = 0; d < MAX_DIMS; d++)
            if (a->dims >> d & 1) dims[count++] = (int8_t)d;
        print_dims(p, key, dims, count);
        return;
    case ATTR_VALUE:
        PUT(", value: ");
        if (values)
            print_elements(p, node, 0, &values);
        else
            print_scalar(p, a->value, node->dtype);
        return;
    case ATTR_MIN:
    case ATTR_MAX:
        if (!(attribute == ATTR_MIN ? a->has_min : a->has_max)) return;
        PUT(", %s: ", key);
        print_scalar(p, attribute == ATTR_MIN ? a->min : a->max, node->dtype);
        return;
    case ATTR_EPS:
    case ATTR_SCALE:
    case ATTR_SOFTCAP:
        if (attribute == ATTR_SOFTCAP && !a->softcap) return;
        PUT(", %s: ", key);
        print_float(p, attribute == ATTR_EPS ? a->eps : attribute == ATTR_SCALE ? a->scale : a->softcap, DT_COUNT);
        return;
    case ATTR_DIM:
    case ATTR_SPLIT_DIM: number = node->op == OP_ARGMAX ? __builtin_ctz(a->dims) : a->dim; break;
    case ATTR_START:
    case ATTR_BEFORE: number = a->start; break;
    case ATTR_STOP: number = a->start + (size - 1) * a->step + 1; break;
    case ATTR_STEP: number = a->step; break;
    case ATTR_AFTER: number = size - a->start - graph_arg(p->graph, node, 0)->shape.dims[a->dim]; break;
    case ATTR_SIZE: number = size; break;
    case ATTR_CONCAT_DIM: number = a->concat_dim; break;
    case ATTR_CORRECTION: number = a->correction; break;
    case ATTR_ROOT: number = a->root; break;
    case ATTR_INDEX: number = a->index; break;
    default:
        if (flags[attribute]) PUT(", %s: true", key);
        return;
    }
    PUT(", %s: %lld", key, (long long)number);
}

/* Whether the node goes beyond what its op's public form allows. */
static bool needs_prefix(const Node *node) {
    if (strchr(op_table[node->op].name, '.')) return false;
    bool reduces = op_table[node->op].class == CLASS_REDUCTION;
    return node->instance || node->attrs->soft || node->attrs->literal || node->shape.rank > MAX_FILE_DIMS ||
           (reduces && (node->arg_count > 1 || (!node->attrs->dims && node->shape.rank))) ||
           (node->op == OP_WHERE && dtype_is_fp8(node->dtype));
}

/* A number among an elementwise op's operands is printed there, if another operand gives its dtype. */
static bool is_inline(const Graph *graph, const Node *user, int i) {
    const Node *arg = graph_arg(graph, user, i);
    if (op_table[user->op].class != CLASS_ELEMENTWISE || !arg->attrs->literal || arg->shape.rank) return false;
    if (operand_role(user->op, i) != 'v' || user->arg_count < 2) return false;
    return !graph_arg(graph, user, 2 * user->arg_count - 3 - i)->attrs->literal;
}

static void print_node(const Printer *p, int index) {
    static const char *const sections[] = {"before", "forward", "backward", "after"};
    const Graph *graph = p->graph;
    const Node *node = graph_node(graph, index);
    const OpInfo *info = &op_table[node->op];
    PUT("  - {name: %s, op: %s%s", p->names[index], needs_prefix(node) ? "internal." : "", info->name);
    for (int i = 0; i < node->arg_count; i++) {
        const Node *arg = graph_arg(graph, node, i);
        Scalar value = arg->attrs->value;
        PUT("%s", i ? ", " : ", args: [");
        if (!is_inline(graph, node, i))
            PUT("%s", p->names[node->args[i]]);
        else if (!dtype_is_float(arg->dtype) || isfinite(value.f))
            print_scalar(p, value, arg->dtype);
        else
            PUT("%s", isnan(value.f) ? ".nan" : value.f < 0 ? "-.inf" : ".inf");
    }
    if (node->arg_count) PUT("]");
    for (Attribute a = 0; a < ATTR_COUNT; a++)
        if ((info->needs | info->takes) >> a & 1) print_attribute(p, node, a);
    if (node->sharding && !graph->manual) print_sharding(p, node->sharding, node->shape.rank, true);
    if (node->instance) PUT(", instance: %d", node->instance);
    if (node->recompute) PUT(", recompute: true");
    if (node->backward) PUT(", phase: backward");
    if (graph->pipeline.enabled) PUT(", stage: %d", node->stage);
    if (graph->pipeline.enabled && graph->manual) PUT(", x-section: %s", sections[node->section]);
    PUT("} # %s%s\n", dtype_name(node->dtype), shape_text(p->scratch, &node->shape));
}

static void print_hints(const Printer *p, const Port *port) {
    const InputHints *hints = &port->hints;
    for (int i = 0; i < 2 * hints->has_range; i++) {
        PUT("%s", i ? ", " : ", x-range: [");
        print_float(p, i ? hints->high : hints->low, DT_COUNT);
    }
    if (hints->has_range) PUT("]");
    for (int i = 0; i < hints->value_count; i++) {
        PUT("%s", i ? ", " : ", x-values: [");
        print_scalar(p, hints->values[i], port->dtype);
    }
    if (hints->value_count) PUT("]");
    if (hints->sorted) PUT(", x-sorted: true");
}

static void print_port(const Printer *p, const Port *port, bool is_input) {
    const char *name = quoted(p, port->name);
    int rank = port->shape.rank;
    bool row_major = true;
    PUT("  - {name: %s", name);
    if (is_input)
        PUT(", dtype: %s", dtype_name(port->dtype));
    else if (strcmp(name, p->names[port->node]) != 0)
        PUT(", value: %s", p->names[port->node]);
    if (is_input || p->graph->manual) PUT(", shape: %s", shape_text(p->scratch, &port->shape));
    if (port->like && (port->sharding.is_auto || port->sharding.auto_axes.count))
        PUT(", like: %s", quoted(p, p->graph->inputs.items[port->like - 1].name));
    else
        print_sharding(p, &port->sharding, rank, false);
    if (is_input && port->sharding.auto_axes.count) {
        PUT(", auto_axes: ");
        print_axes(p, &port->sharding.auto_axes);
    }
    for (int d = 0; d < rank; d++) row_major &= port->layout[d] == d;
    for (int d = 0; d < rank && is_input && port->has_strides; d++)
        PUT("%s%lld%s", d ? ", " : ", strides: [", (long long)port->strides[d], d == rank - 1 ? "]" : "");
    if (!row_major && !port->has_strides) print_dims(p, "layout", port->layout, rank);
    if (is_input && port->microbatch_dim >= 0) PUT(", microbatch_dim: %d", port->microbatch_dim);
    if (!is_input && port->alias >= 0) PUT(", alias: %s", quoted(p, p->graph->inputs.items[port->alias].name));
    print_hints(p, port);
    PUT("}\n");
}

static void print_header(const Printer *p) {
    const Graph *graph = p->graph;
    PUT("name: %s\n%s", quoted(p, graph->name), graph->manual ? "mode: manual\n" : "");
    for (int a = 0; a < graph->mesh.count; a++) {
        const Axis *axis = &graph->mesh.axes[a];
        PUT("%s{name: %s, size: %d", a ? ", " : "mesh: [", quoted(p, axis->name), axis->size);
        if (axis->balance == BALANCE_HEAD_TAIL) PUT(", balance: head_tail");
        if (axis->balance == BALANCE_INPUT)
            PUT(", balance: {input: %s}", quoted(p, graph->inputs.items[axis->balance_input].name));
        PUT("}%s", a == graph->mesh.count - 1 ? "]\n" : "");
    }
    if (graph->pipeline.enabled)
        PUT("pipeline: {axis: %s, microbatches: %d, schedule: %s}\n",
            quoted(p, graph->mesh.axes[graph->pipeline.axis].name), graph->pipeline.microbatches,
            graph->pipeline.gpipe ? "gpipe" : "1f1b");
}

void print_graph(Text *out, const Graph *graph) {
    Arena scratch = {0};
    Printer printer = {out, &scratch, graph, arena_array(&scratch, const char *, graph->nodes.count)}, *p = &printer;
    bool *named = arena_array(&scratch, bool, graph->nodes.count);
    FOR_EACH (node, graph->nodes) {
        for (int i = 0; i < node->arg_count; i++) named[node->args[i]] |= !is_inline(graph, node, i);
    }
    FOR_EACH (port, graph->outputs) named[port->node] = true;
    FOR_EACH (check, graph->checks) named[check->node] = true;
    choose_names(p);
    print_header(p);
    PUT("inputs:\n");
    FOR_EACH (port, graph->inputs) print_port(p, port, true);
    PUT("nodes:\n");
    for (int i = 0; i < graph->nodes.count; i++)
        if (graph_node(graph, i)->op != OP_INPUT && (named[i] || !graph_node(graph, i)->attrs->literal))
            print_node(p, i);
    PUT("outputs:\n");
    FOR_EACH (port, graph->outputs) print_port(p, port, false);
    if (graph->checks.count) PUT("checks:\n");
    FOR_EACH (check, graph->checks)
        PUT("  - {name: %s, message: %s}\n", p->names[check->node], escape_json(&scratch, check->message));
    arena_free(&scratch);
}
