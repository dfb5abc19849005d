/* The problem that an attention kernel is instantiated with: sizes, and functions for addresses, positions and mask. */
#include "codegen/attention/attention.h"
#include "codegen/emit/writer.h"

static bool rows_are_aligned(const Plan *plan, int node) {
    const Node *rows = plan_node(plan, node);
    const Layout *layout = plan->values[node].layout;
    int64_t moves = layout->offset | rows->shape.dims[3];
    for (int f = 0; f < layout->count; f++)
        moves |= layout->factors[f].stride == 1 && rows->shape.dims[3] > 1 ? 0 : layout->factors[f].stride;
    return moves * dtype_bytes(rows->dtype) % 16 == 0;
}

static const char *index_parameters(Writer *w, int count) {
    Text text = {.arena = w->arena};
    for (int i = 0; i < count; i++) text_printf(&text, "%s[[maybe_unused]] %s i%d", i ? ", " : "", w->index_type, i);
    return text_string(&text);
}

static void emit_address(Writer *w, const char *function, int node, int holder, bool written) {
    begin_body(w, build_address_body(w->arena, w->plan, node), 0);
    const char *pointer = node_parameter(w, holder, written);
    open_block(w, "TCC_METHOD auto %s(%s) const", function, index_parameters(w, 3));
    line(w, "return &%s[%s];", pointer, index_text(w, w->body->stores.items[0].offset, NULL));
    close_block(w);
}

/* A mask's dims are the last of (batch, head, query, key). */
static void emit_element(Writer *w, const char *function, int node, int dims) {
    const Node *value = plan_node(w->plan, node);
    Body *body = build_element_body(w->arena, w->plan, node);
    body->varies = arena_array(w->arena, bool, body->exprs.count);
    begin_body(w, body, 0);
    const char *skipped = "";
    for (int d = value->shape.rank; d < dims; d++)
        skipped = phrase(w, "%sint%s", skipped, d + 1 < dims || value->shape.rank ? ", " : "");
    open_block(w, "TCC_METHOD %s %s(%s%s) const", compute_type(value->dtype), function, skipped,
               index_parameters(w, value->shape.rank));
    bool *needed = no_exprs(w);
    needed[body->owner] = true;
    define_needed(w, needed, LEVEL_LANE);
    line(w, "return %s;", expr_text(w, body->owner));
    close_block(w);
}

static void emit_sizes(Writer *w, const Step *step, const AttentionTiling *t) {
    const Plan *plan = w->plan;
    const Node *node = plan_node(plan, step->node), *q = graph_arg(plan->graph, node, 0),
               *v = graph_arg(plan->graph, node, 2);
    int second = second_result(plan, step->node);
    bool aligned = rows_are_aligned(plan, step->node) &&
                   (second == NO_NODE || node->op == OP_ATTEND || rows_are_aligned(plan, second));
    for (int a = 0; a < attention_tensors(node) && a < 4; a++) aligned &= rows_are_aligned(plan, node->args[a]);
    const char *truth[] = {"false", "true"};
    line(w, "typedef %s T;", storage_type(q->dtype));
    line(w, "static constexpr int batch = %lld, heads = %lld, groups = %lld, queries = %lld, keys = %lld;",
         LL(q->shape.dims[0]), LL(q->shape.dims[1]), LL(v->shape.dims[1]), LL(q->shape.dims[2]), LL(v->shape.dims[2]));
    line(w, "static constexpr int qk_size = %lld, v_size = %lld;", LL(q->shape.dims[3]), LL(v->shape.dims[3]));
    line(w, "static constexpr float scale = %s;", scalar_literal(w->arena, DT_F32, (Scalar){.f = node->attrs->scale}));
    line(w, "static constexpr bool causal = %s, masked = %s, aligned = %s;", truth[node->attrs->causal],
         truth[node->attrs->masked], truth[aligned]);
    if (node->op != OP_ATTEND_DQ) line(w, "static constexpr bool has_second_result = %s;", truth[second != NO_NODE]);
    line(w, "static constexpr int warps = %d, tile_rows = %d, stages = %d, parts = %d, shared_bytes = %d;", t->warps,
         t->tile_rows, t->stages, t->parts, t->shared_bytes);
}

static Launch emit_problem(Writer *w, const Step *step) {
    static const char *const tensors[] = {"q", "k", "v", "dout", "lse", "delta"};
    const Plan *plan = w->plan;
    const Node *node = plan_node(plan, step->node);
    AttentionTiling t;
    tile_attention(plan->target, plan->graph, node, &t);
    int second = second_result(plan, step->node), a = 0;
    if (node->op == OP_ATTEND_DKV && second == NO_NODE) {
        t.blocks /= t.parts;
        t.parts = 1;
    }
    emit_sizes(w, step, &t);
    for (; a < attention_tensors(node); a++)
        emit_address(w, tensors[a], node->args[a], plan->values[node->args[a]].held_by, false);
    emit_address(w, "first_result", step->node, step->node, true);
    if (second != NO_NODE) emit_address(w, "second_result", second, second, true);
    if (node->attrs->causal) {
        emit_element(w, "q_position", node->args[a++], 1);
        emit_element(w, "k_position", node->args[a++], 1);
    }
    if (node->attrs->masked) emit_element(w, "mask", node->args[a], 4);
    return (Launch){t.blocks, 32 * t.warps, .shared_bytes = t.shared_bytes};
}

void emit_attention(Emitter *e, Step *step) {
    Plan *plan = e->plan;
    const Node *node = plan_node(plan, step->node);
    Writer w = new_writer(plan);
    Launch launch = emit_problem(&w, step);
    KernelForm form = {phrase(&w, "%s_%s", short_op_name(node->op), node->name),
                       {&step->node, 1, 1},
                       .solver = phrase(&w, "tcc_%s", short_op_name(node->op)),
                       .header = "tcc_attention.cuh"};
    launch = finish_kernel(e, &w, launch, &form);
    for (int i = 0; i < launch.buffer_count; i++)
        *(i < launch.read_count ? &launch.bytes_read : &launch.bytes_written) +=
            plan_buffer(plan, launch.buffers[i])->bytes;
    vec_push(plan->arena, &step->launches, launch);
}
