/* From a node's label to the roles of its operands and result, and back. */
#include "ir/grouped.h"
#include "ir/propagate/factors.h"

const char *source_text(Arena *arena, const Shardings *shardings, int source) {
    return source ? arena_printf(arena, " (from '%s')", graph_node(shardings->graph, source - 1)->name) : "";
}

Role role_in(const Sharding *sharding, int axis, int source) {
    const Cut *cut = sharding_cut_of(sharding, axis);
    if (cut) return (Role){cut->stride, cut->unit, source, (int16_t)cut->dim, ROLE_CUT, false};
    return (Role){.kind = sharding->partial >> axis & 1 ? ROLE_PARTIAL : ROLE_WHOLE, .source = source};
}

static const Shape *shape_at(const Graph *graph, const Node *node, int operand) {
    return operand == RESULT ? &node->shape : &graph_arg(graph, node, operand)->shape;
}

/* Floats are linear only in a factor in (0, 1]. A larger one may overflow in an addend where it would not in the sum,
 * so that infinities of both signs meet; and any other gives the wrong sign to a sum of zero. */
static bool shrinks_by_a_constant(const Graph *graph, const Node *node, int operand) {
    if (node->op != OP_MUL && (node->op != OP_DIV || operand)) return false;
    const Node *other = graph_arg(graph, node, !operand);
    if (other->op != OP_CONSTANT || other->attrs->values) return false;
    double factor = node->op == OP_MUL ? other->attrs->value.f : 1 / other->attrs->value.f;
    return factor > 0 && factor <= 1;
}

/* Whether the sum of the node's results for each addend is its result for their sum, but for rounding. */
static bool is_linear_in(const Graph *graph, const Node *node, int operand) {
    Linearity linear = op_table[node->op].linear;
    if (!linear || !(NUMBERS >> node->dtype & 1) || node->sharding) return false;
    Dtype from = graph_arg(graph, node, operand)->dtype;
    if (node->op == OP_CAST) return node->attrs->soft || (node->dtype == DT_F32 && dtype_is_half(from));
    if (linear == LINEAR_AS_A_FACTOR)
        return dtype_is_float(from) ? shrinks_by_a_constant(graph, node, operand) : node->op != OP_DIV;
    if (node->attrs->value.i || node->attrs->reduce != REDUCE_SUM) return false; /* a pad's value; an accumulated max */
    return operand_role(node->op, operand) == 'v';
}

bool label_shifts(const Shardings *shardings, int index, int axis, const Label *label) {
    const Rule *rule = &shardings->rules[index];
    if (label->kind != ROLE_CUT || rule->factors[label->dim].kind != FACTOR_SHIFTED) return false;
    const Node *node = graph_node(shardings->graph, index);
    int64_t parts = shardings->graph->mesh.axes[axis].size, span = label->stride * parts;
    if (node->op != OP_SLICE) return rule->factors[label->dim].period % span;
    int64_t step = node->attrs->step, rows = node->shape.dims[node->attrs->dim];
    if (label->stride % step || node->attrs->start % span >= step) return true;
    int64_t padding = round_up(rows, span / step) - rows;
    return label->unit ? step > 1 || padding : padding >= parts;
}

/* A cut of a factor lands in the dim whose digits it takes: WHOLE if the operand lacks the factor, and UNKNOWN if the
 * cut straddles two dims or would pad an inner one. */
static Role cut_role(const Shardings *shardings, int index, int axis, const Label *label, int operand) {
    const Graph *graph = shardings->graph;
    const Shape *shape = shape_at(graph, graph_node(graph, index), operand);
    const DimUse *dims = shardings->rules[index].dims[operand];
    Role role = {.kind = ROLE_WHOLE, .source = label->source};
    for (int d = 0; d < shape->rank; d++) {
        if (dims[d].factor != label->dim) continue;
        role.kind = ROLE_UNKNOWN;
        int64_t stride = label->stride, unit = label->unit, inner = dims[d].inner;
        if (label_shifts(shardings, index, axis, label)) {
            stride = ceil_div(shape->dims[d], graph->mesh.axes[axis].size);
        } else if (inner > 1) {
            if (stride % inner || unit % inner) continue;
            stride /= inner;
            unit /= inner;
        }
        if (dims[d].outermost || shape->dims[d] % (stride * graph->mesh.axes[axis].size) == 0)
            return (Role){stride, unit, label->source, (int16_t)d, ROLE_CUT, false};
    }
    return role;
}

/* A grouped op leaves its matrices where they are declared, on the axes of its group, and brings the rows to them. So
 * on those axes its label can cut only the rows. */
static bool has_owners(const Shardings *shardings, const Node *node, int axis) {
    return op_table[node->op].class == CLASS_GROUPED && !shardings->over_time &&
           set_of_axes(node->attrs->group.axes) >> axis & 1;
}

static bool is_owned(const Shardings *shardings, const Node *node, int axis, int operand) {
    return has_owners(shardings, node, axis) && (operand == grouped_matrices(node) || operand == GROUPED_W_SCALES);
}

Role role_under(const Shardings *shardings, int index, int axis, const Label *label, int operand) {
    const Node *node = graph_node(shardings->graph, index);
    Role role = {.kind = label->kind, .source = label->source};
    if (label->kind != ROLE_UNKNOWN && is_owned(shardings, node, axis, operand)) {
        DeclaredSharding declared = {.dims = {node->attrs->group.axes}};
        Sharding owners =
            sharding_from_declared(&shardings->graph->mesh, &declared, shape_at(shardings->graph, node, operand));
        return role_in(&owners, axis, label->source);
    }
    if (label->kind == ROLE_PARTIAL && operand != RESULT) {
        role.strict =
            label->dim == EVERY_OPERAND ? is_linear_in(shardings->graph, node, operand) : label->dim == operand;
        if (!role.strict) role.kind = ROLE_WHOLE;
    }
    if (label->kind != ROLE_CUT) return role;
    bool is_addend = operand == RESULT || (node->op == OP_INDEX_ADD && operand == 0);
    if (is_addend && shardings->rules[index].factors[label->dim].kind == FACTOR_SUMMED)
        return (Role){.kind = ROLE_PARTIAL, .source = label->source};
    return cut_role(shardings, index, axis, label, operand);
}

static Cut cut_of(const Shardings *shardings, int axis, const Role *role) {
    return (Cut){axis, role->dim, shardings->graph->mesh.axes[axis].size, role->stride, role->unit};
}

static bool cut_fits(const Shardings *shardings, int index, int axis, const Label *label) {
    const Node *node = graph_node(shardings->graph, index);
    const Factor *factor = &shardings->rules[index].factors[label->dim];
    if (label->unit && node->op == OP_ARGMAX && factor->kind == FACTOR_COMBINED) return false; /* ties go by order */
    if (has_owners(shardings, node, axis) &&
        label->dim >= graph_arg(shardings->graph, node, GROUPED_GROUPS)->shape.rank)
        return false;
    bool shifts = label_shifts(shardings, index, axis, label);
    if ((shifts && label->unit) || (factor->kind == FACTOR_SHIFTED && shardings->over_time)) return false;
    Cut cut = cut_of(shardings, axis, label);
    /* Even masked keys must have finite values, which padding has not. */
    bool of_keys = op_table[node->op].class == CLASS_ATTENTION && label->dim == FACTOR_OF_KEYS;
    if (of_keys && (factor->size % cut_span(&cut) || shardings->over_time)) return false;
    for (int other = 0; other < shardings->graph->mesh.count; other++) {
        if (!(shardings->settled >> other & 1) || shardings->labels[other][index].kind != ROLE_CUT) continue;
        const Label *their_label = &shardings->labels[other][index];
        Cut theirs = cut_of(shardings, other, their_label);
        if (theirs.dim != cut.dim) continue;
        if (!cuts_nest(&cut, &theirs) || shifts || label_shifts(shardings, index, other, their_label)) return false;
    }
    for (int i = RESULT; i < node->arg_count && factor->grain > 1; i++)
        if (cut_role(shardings, index, axis, label, i).kind == ROLE_UNKNOWN) return false;
    return true;
}

bool label_for(const Shardings *shardings, int index, int axis, int operand, const Role *role, Label *label) {
    const Node *node = graph_node(shardings->graph, index);
    *label = (Label){.kind = role->kind, .source = role->source};
    if (is_owned(shardings, node, axis, operand)) return false;
    if (role->kind == ROLE_PARTIAL) {
        label->dim = (int16_t)(op_table[node->op].linear == LINEAR_JOINTLY ? EVERY_OPERAND : operand);
        return is_linear_in(shardings->graph, node, operand);
    }
    if (role->kind != ROLE_CUT) return role->kind == ROLE_WHOLE;
    const DimUse *dim = &shardings->rules[index].dims[operand][role->dim];
    if (dim->factor == NO_FACTOR) return false;
    label->dim = (int16_t)dim->factor;
    label->stride = role->stride * dim->inner;
    label->unit = role->unit * dim->inner;
    const Factor *factor = &shardings->rules[index].factors[dim->factor];
    if (label_shifts(shardings, index, axis, label))
        label->stride = ceil_div(factor->size, shardings->graph->mesh.axes[axis].size);
    Role back = cut_role(shardings, index, axis, label, operand);
    return role_equal(&back, role) && cut_fits(shardings, index, axis, label);
}

static bool has_factor(const Shardings *shardings, int index, int factor) {
    const Node *node = graph_node(shardings->graph, index);
    for (int i = RESULT; i < min64(node->arg_count, 2); i++)
        for (int d = 0; d < shape_at(shardings->graph, node, i)->rank; d++)
            if (shardings->rules[index].dims[i][d].factor == factor) return true;
    return false;
}

/* No annotation asks for such a cut, so it gives way even to axes that are not settled. */
bool even_label(const Shardings *shardings, int index, int axis, int factor, Label *label) {
    const Factor *own = &shardings->rules[index].factors[factor];
    int64_t room = own->size, parts = shardings->graph->mesh.axes[axis].size;
    for (int other = 0; other < shardings->graph->mesh.count; other++) {
        const Label *theirs = other != axis && shardings->labels[other] ? &shardings->labels[other][index] : NULL;
        if (!theirs || theirs->kind != ROLE_CUT || theirs->dim != factor) continue;
        if (theirs->stride % parts) return false;
        room = min64(room, theirs->stride);
    }
    *label = (Label){.stride = round_up(ceil_div(room, parts), own->grain), .dim = (int16_t)factor, .kind = ROLE_CUT};
    return label->stride < room && has_factor(shardings, index, factor) && cut_fits(shardings, index, axis, label);
}

Sharding sharding_under(const Shardings *shardings, int index, int operand) {
    Sharding sharding;
    sharding.partial = 0;
    sharding.count = 0;
    index = producer_of(shardings->graph, index);
    for (int axis = 0; axis < shardings->graph->mesh.count; axis++) {
        if (!shardings->labels[axis]) continue;
        Role role = role_under(shardings, index, axis, &shardings->labels[axis][index], operand);
        if (role.kind == ROLE_PARTIAL) sharding.partial |= 1u << axis;
        if (role.kind == ROLE_CUT) sharding_add(&sharding, cut_of(shardings, axis, &role));
    }
    return sharding;
}
