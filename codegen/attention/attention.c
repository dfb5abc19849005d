#include "codegen/attention/attention.h"

#include "codegen/fuse/body.h"
#include "codegen/layout/place.h"

enum {
    WARP_ROWS = 16,
    MOST_WARPS = 4,
    LARGEST_HEAD = 256,
    SURVEY_BYTES = 128,
    LEAST_SHARED_KEYS = 256,
    MOST_SPLITS = 64
};

static int row_bytes(const Node *rows) {
    return (int)round_up(rows->shape.dims[3], 16) * dtype_bytes(rows->dtype) + 16;
}

bool tile_attention(const Target *target, const Graph *graph, const Node *node, AttentionTiling *t) {
    const Node *q = graph_arg(graph, node, 0), *v = graph_arg(graph, node, 2);
    int64_t qk_size = q->shape.dims[3], v_size = v->shape.dims[3], groups = v->shape.dims[1], keys = v->shape.dims[2];
    int64_t queries = q->shape.dims[1] / groups * q->shape.dims[2];
    if (max64(qk_size, v_size) > LARGEST_HEAD || max64(queries, keys) > INT32_MAX / 2) return false;
    bool owns_keys = node->op == OP_ATTEND_DKV, forward = node->op == OP_ATTEND;
    int64_t own = owns_keys ? keys : queries, other = owns_keys ? queries : keys;
    int64_t held = forward ? v_size : owns_keys ? qk_size + v_size : qk_size; /* twice a thread's accumulators */
    bool is_cramped = q->dtype == DT_F32 || (node->attrs->masked && held > LARGEST_HEAD); /* for registers */
    *t = (AttentionTiling){(int)min64(MOST_WARPS, ceil_div(own, WARP_ROWS)), .stages = 2};
    t->parts = forward ? (int)max64(1, node->attrs->index) : held > LARGEST_HEAD ? 2 : 1;
    t->tile_rows = held <= (forward ? 128 : 64) && q->dtype != DT_F32 ? 64
                   : held <= 128 || forward                           ? 32
                   : owns_keys && is_cramped                          ? 16
                                                                      : 32;
    while (t->tile_rows > WARP_ROWS && t->tile_rows / 2 >= other) t->tile_rows /= 2;
    for (;;) {
        int both = row_bytes(q) + row_bytes(v);
        t->shared_bytes = SURVEY_BYTES + t->warps * WARP_ROWS * (forward ? row_bytes(q) : both) +
                          t->stages * t->tile_rows * (both + 8 * owns_keys);
        t->blocks = ceil_div(own, (int64_t)t->warps * WARP_ROWS) * t->parts * groups * q->shape.dims[0];
        if (t->shared_bytes <= target->shared_bytes_per_block) return t->blocks <= INT32_MAX;
        if (t->tile_rows > WARP_ROWS)
            t->tile_rows /= 2;
        else if (t->warps > 1)
            t->warps /= 2;
        else if (--t->stages == 0)
            return false;
    }
}

bool attention_fits(const Target *target, const Graph *graph) {
    AttentionTiling tiling;
    FOR_EACH (node, graph->nodes)
        if (node_class(node) == CLASS_ATTENTION && !tile_attention(target, graph, node, &tiling)) return false;
    return true;
}

int key_splits(const Target *target, const Graph *graph, const Node *node) {
    AttentionTiling tiling;
    tile_attention(target, graph, node, &tiling);
    int64_t keys = graph_arg(graph, node, 1)->shape.dims[2],
            least = min64(LEAST_SHARED_KEYS, 4 * (int64_t)tiling.tile_rows);
    int64_t on_an_sm = max64(1, min64(MOST_WARPS / tiling.warps, target->shared_bytes_per_sm / tiling.shared_bytes));
    if (tiling.blocks >= target->sms) return 1;
    return (int)max64(1, min64(min64(target->sms * on_an_sm / tiling.blocks, keys / least), MOST_SPLITS));
}

static bool has_whole_rows(const Layout *layout, const Shape *shape) {
    DimLayout dims;
    if (!layout_by_dim(layout, shape, &dims)) return false;
    if (shape->rank < 4 || shape->dims[3] == 1) return true;
    return dims.first[4] - dims.first[3] == 1 && dims.layout.factors[dims.first[3]].stride == 1;
}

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

static void place_operand(Plan *plan, Step *step, int use) {
    const Shape *shape = &plan_node(plan, use)->shape;
    Operand places[MAX_PLACES];
    int count = find_places(plan, use, places), found = 0;
    while (found < count && !has_whole_rows(&places[found].layout, shape)) found++;
    Layout layout =
        shape->rank < 4 ? *plan->values[use].layout : with_whole_rows(plan->values[use].layout, shape, shape);
    Operand operand = found < count ? places[found]
                                    : place_use(plan, use, &layout, "attention needs each head's values side by side");
    plan->values[use].held_by = operand.node;
    plan->values[use].layout = keep_layout(plan, &operand.layout);
    vec_push(plan->arena, &step->reads, operand.node);
}

static void place_attention_result(Plan *plan, Step *step, int result, int like) {
    const Value *value = &plan->values[result];
    const Shape *shape = &plan_node(plan, result)->shape;
    Layout layout = layout_row_major(shape_elements(shape));
    if (shape->rank == 4) layout = with_whole_rows(plan->values[like].layout, &plan_node(plan, like)->shape, shape);
    place_result(plan, result, value->buffer && has_whole_rows(value->layout, shape) ? value->layout : &layout, step);
}

bool place_attention(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Step *step = plan_add_step(plan, STEP_ATTENTION, index);
    for (int a = 0; a < attention_tensors(node); a++) place_operand(plan, step, node->args[a]);
    place_attention_result(plan, step, index, node->args[node->op == OP_ATTEND_DKV]);
    if (second_result(plan, index) != NO_NODE)
        place_attention_result(plan, step, second_result(plan, index), node->args[2]);
    return true;
}

void read_mask_sources(Plan *plan, Step *step) {
    const Node *node = plan_node(plan, step->node);
    for (int a = attention_tensors(node); a < node->arg_count; a++) {
        Arena scratch = {0};
        const Body *body = build_element_body(&scratch, plan, node->args[a]);
        const bool *live = live_exprs(&scratch, body);
        FOR_EACH (expr, body->exprs) {
            if (expr->kind != EXPR_LOAD || !live[expr - body->exprs.items]) continue;
            plan->values[expr->node].readers++;
            vec_push(plan->arena, &step->reads, expr->node);
        }
        arena_free(&scratch);
    }
}
