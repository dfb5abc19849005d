/* Makes the step of an attend op: finds its tensors in memory, and chooses its kernels. */
#include "codegen/layout/place.h"
#include "codegen/attention/attention.h"

/* The same order, but with the head's dim innermost. */
static Layout with_whole_rows(const Layout *order, const Shape *from, const Shape *to) {
    Shape one = *from;
    one.dims[3] = 1;
    Layout rows = layout_densify(order), layout = {0};
    if (!layout_resize(&rows, from, &one) || shape_elements(&one) * to->dims[3] != shape_elements(to))
        return layout_row_major(shape_elements(to));
    for (int f = 0; f < rows.count; f++)
        layout_append(&layout, (Factor){rows.factors[f].size, rows.factors[f].stride * to->dims[3]});
    layout_append(&layout, (Factor){to->dims[3], 1});
    return layout;
}

/* Pages that the copy engine cannot take are worth a copy, where that lets Hopper's kernel run. */
static bool reads_pages(const Plan *plan, const Attention *a, int use, Rows *rows) {
    Boxes boxes;
    return find_pages(plan, use, rows) && (!uses_hopper(plan) || hopper_obstacle_in_sizes(plan->target, a) ||
                                           (rows_are_aligned(plan, rows) && find_boxes(plan, rows, &boxes)));
}

static void place_operand(Plan *plan, Step *step, AttendTensor tensor) {
    int use = step->attention->node->args[tensor];
    const Shape *shape = &plan_node(plan, use)->shape;
    Rows *rows = &step->attention->tensors[tensor];
    Operand places[MAX_PLACES];
    int count = find_places(plan, use, places), found = 0;
    while (found < count && !has_whole_rows(&places[found].layout, shape)) found++;
    if (found < count || (tensor != AT_K && tensor != AT_V) || !reads_pages(plan, step->attention, use, rows)) {
        const Layout *order = plan->values[use].layout;
        Layout layout = shape->rank < 4 ? *order : with_whole_rows(order, shape, shape);
        Operand operand = found < count
                              ? places[found]
                              : place_use(plan, use, &layout, "attention needs each head's values side by side");
        *rows = (Rows){use, operand.node, operand.layout, .table = NO_NODE};
        plan->values[use].layout = keep_layout(plan, &operand.layout);
    }
    vec_push(plan->arena, &step->reads, rows->holder);
}

static Rows place_attention_result(Plan *plan, Step *step, int result, int like) {
    const Value *value = &plan->values[result];
    const Shape *shape = &plan_node(plan, result)->shape;
    Layout layout = layout_row_major(shape_elements(shape));
    if (like != NO_NODE) layout = with_whole_rows(plan->values[like].layout, &plan_node(plan, like)->shape, shape);
    place_result(plan, result, value->buffer && has_whole_rows(value->layout, shape) ? value->layout : &layout, step);
    return (Rows){result, result, *value->layout, .table = NO_NODE};
}

/* Its rows are a head's values, and not statistics or sums. */
static bool has_heads(const Attention *a, AttendTensor tensor) {
    if (a->tensors[tensor].node == NO_NODE || tensor == AT_LSE || tensor == AT_DELTA) return false;
    if (tensor == AT_FIRST_RESULT) return !sums_in_bins(a->node->op);
    return tensor != AT_SECOND_RESULT || a->node->op != OP_ATTEND;
}

bool place_attention(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Step *step = plan_add_step(plan, STEP_ATTENTION, index);
    Attention *a = step->attention = arena_new(plan->arena, Attention);
    *a = attention_of(plan->graph, node);
    for (int i = 0; i < AT_TENSORS; i++) a->tensors[i] = (Rows){NO_NODE, NO_NODE, .table = NO_NODE};
    for (int i = 0; i < attention_tensors(node); i++) place_operand(plan, step, i);
    a->tensors[AT_FIRST_RESULT] = place_attention_result(plan, step, index, node->args[is_by_key(node->op)]);
    if (second_result(plan, index) != NO_NODE)
        a->tensors[AT_SECOND_RESULT] = place_attention_result(plan, step, second_result(plan, index),
                                                              node->op == OP_ATTEND ? NO_NODE : node->args[AT_V]);
    a->aligned = true;
    for (int i = 0; i < AT_TENSORS; i++)
        if (has_heads(a, i)) a->aligned &= rows_are_aligned(plan, &a->tensors[i]);
    tile_portable(plan, a);
    tile_hopper(plan, a);
    return true;
}
