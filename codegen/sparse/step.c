/* The step that adds rows into a table. Its keys lie in memory, and its addends are computed as they are needed. */
#include "codegen/emit/writer.h"
#include "codegen/fuse/body_builder.h"
#include "codegen/layout/place.h"
#include "codegen/report/describe.h"
#include "codegen/sparse/sparse.h"
#include "ir/cost.h"

enum {
    WARPS = 4,
    MOST_VECTORS = 4,
    KEYS_FOR_A_SPAN = 2048, /* that a warp compares, before it takes another span of columns too */
    COMPARED_IN_A_NS = 32   /* by one SM: assumed, as L1 gives a warp's keys in two cycles */
};

static bool place(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Step *step = plan_add_step(plan, STEP_ADD_ROWS, index);
    Layout layout = layout_row_major(graph_arg(plan->graph, node, 1)->shape.dims[0]);
    Operand keys = place_use(plan, node->args[1], &layout, NULL);
    plan->values[node->args[1]].held_by = keys.node;
    vec_push(plan->arena, &step->reads, keys.node);
    layout = layout_row_major(shape_elements(&node->shape));
    place_result(plan, index, plan->values[index].buffer ? plan->values[index].layout : &layout, step);
    return true;
}

/* Its first store stands for an addend, and its second has the place in the table of a key, as its row. */
static Body *build_rows(Arena *arena, const Plan *plan, int index, int *width) {
    const Node *node = plan_node(plan, index);
    BodyBuilder b = new_body_builder(arena, arena, plan, NULL, NULL);
    Point at = {{index_variable(b.pool, VAR_ROW, graph_arg(plan->graph, node, 2)->shape.dims[0])}};
    at.dims[1] = index_variable(b.pool, VAR_COLUMN, node->shape.dims[1]);
    int addend = value_at(&b, node->args[2], &at, NO_EXPR);
    vec_push(arena, &b.body->stores,
             (Store){node->args[2], index, addend, NO_EXPR, index_constant(b.pool, 0), .span = SPAN_FULL});
    at.dims[0] = index_variable(b.pool, VAR_ROW, node->shape.dims[0]);
    const Index *target = offset_of(&b, index, &at);
    vec_push(arena, &b.body->stores, (Store){index, index, addend, NO_EXPR, target, .span = SPAN_ROW});
    for (*width = (int)gcd64(16 / dtype_bytes(node->dtype), node->shape.dims[1]);; *width /= 2) {
        study_body(arena, plan, b.body, NULL, *width, false);
        if (*width == 1 || is_vector_access(b.body, target, NO_EXPR, *width)) return b.body;
    }
}

static void add_inline_reads(Plan *plan, Step *step) {
    int width, base = update_base(plan, step->node);
    plan->values[step->reads.items[0]].readers++;
    add_body_reads(plan, step, build_rows(&plan->scratch, plan, step->node, &width));
    if (base != NO_NODE) vec_push(plan->arena, &step->reads, base);
    arena_reset(&plan->scratch);
}

/* Only as its base. */
static bool overwrites_safely(const Plan *plan, const Step *step, int input) {
    int reads = 0;
    FOR_EACH (node, step->reads) reads += plan->values[*node].buffer == plan->values[input].buffer;
    return reads == (update_base(plan, step->node) != NO_NODE);
}

/* As if no key repeated. */
static int64_t touched_bytes(const Plan *plan, const Step *step) {
    const Node *node = plan_node(plan, step->node);
    return min64(node_bytes(node), node_bytes(graph_arg(plan->graph, node, 2)));
}

static int64_t bytes_read(const Plan *plan, const Step *step) {
    const Node *rows = graph_arg(plan->graph, plan_node(plan, step->node), 2);
    return touched_bytes(plan, step) + inline_bytes_read(plan, step, &rows->shape, update_base(plan, step->node));
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    const Node *node = plan_node(plan, step->node);
    int64_t compared = graph_arg(plan->graph, node, 1)->shape.dims[0] * node->attrs->step;
    return plan->target->launch_ns + max64(compared / (COMPARED_IN_A_NS * plan->target->sms),
                                           memory_ns(plan->target, bytes_read(plan, step) + touched_bytes(plan, step)));
}

static void emit(Emitter *e, Step *step) {
    Plan *plan = e->plan;
    const Node *node = plan_node(plan, step->node);
    Writer writer = new_writer(plan), *w = &writer;
    Tiling tiling = {0};
    Body *body = build_rows(w->arena, plan, step->node, &tiling.width);
    int64_t positions = graph_arg(plan->graph, node, 1)->shape.dims[0], columns = node->shape.dims[1];
    int64_t vectors = min64(MOST_VECTORS, ceil_div(columns, 32 * (int64_t)tiling.width)),
            span = 32 * vectors * tiling.width;
    int64_t spans = min64(ceil_div(node->attrs->step, KEYS_FOR_A_SPAN), ceil_div(columns, span));
    w->tiling = &tiling;
    begin_body(w, body, 0);
    line(w, "typedef %s T;", storage_type(node->dtype));
    line(w, "static constexpr unsigned positions = %lld, segment = %lld, columns = %lld;", LL(positions),
         LL(node->attrs->step), LL(columns));
    line(w, "static constexpr unsigned width = %d, vectors = %lld, spans = %lld;", tiling.width, LL(vectors),
         LL(spans));
    line(w, "static constexpr float scale = %s;", scalar_literal(w->arena, DT_F32, (Scalar){.f = node->attrs->scale}));
    line(w, "TCC_METHOD int32_t key(unsigned position) const { return tcc_fetch_one(&%s[position]); }",
         node_parameter(w, plan->values[node->args[1]].held_by, false));
    const char *place = phrase(w, "[[maybe_unused]] %s row, [[maybe_unused]] %s column", w->index_type, w->index_type);
    open_block(w, "TCC_METHOD void addend(%s, tcc_pack<T, width> (&results)[1]) const", place);
    bool *roots = no_exprs(w);
    mark_store(plan, body, body->stores.items, roots);
    emit_vector(w, &(Loops){.first_result = 0}, roots, 0);
    close_block(w);
    open_block(w, "TCC_METHOD T *target(%s) const", place);
    const char *table = node_parameter(w, step->node, true);
    line(w, "return &%s[%s];", table, index_text(w, body->stores.items[1].offset, "column"));
    close_block(w);
    KernelForm form = {"add_rows", {&step->node, 1, 1}, .solver = "tcc_add_rows", .header = "tcc_add_rows.cuh"};
    Launch launch = {ceil_div(positions, WARPS) * ceil_div(columns, spans * span), .threads = 32 * WARPS};
    launch = finish_kernel(e, w, launch, &form);
    launch.bytes_read = bytes_read(plan, step), launch.bytes_written = touched_bytes(plan, step);
    vec_push(plan->arena, &step->launches, launch);
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    const Node *node = plan_node(plan, step->node);
    describe_launches(plan, step, facts);
    list_node(facts, plan, step->node);
    sentence(facts, "adds %lld rows of %lld into a table of %lld, and touches no other row",
             LL(graph_arg(plan->graph, node, 1)->shape.dims[0]), LL(node->shape.dims[1]), LL(node->shape.dims[0]));
    list_form(facts, "sums of rows");
}

const StepKindInfo add_rows_kind = {"kernel",
                                    .accepts = is_row_sum,
                                    .place = place,
                                    .add_inline_reads = add_inline_reads,
                                    .overwrites_safely = overwrites_safely,
                                    .compute_ns = compute_ns,
                                    .emit = emit,
                                    .describe = describe};
