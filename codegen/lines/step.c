/* The step that scans or sorts. Its operands are computed as they are needed, and its results may lie in any order. */
#include "codegen/emit/writer.h"
#include "codegen/fuse/body_builder.h"
#include "codegen/layout/place.h"
#include "codegen/lines/lines.h"
#include "codegen/report/describe.h"
#include "ir/cost.h"

enum {
    USUAL_THREADS = 256,
    LEAST_ITEMS = 4, /* that a thread of a scan takes at once */
    /* Assumed: a trade between threads, when a block waits for it and when an SM is full of them; a load from L2. */
    TRADE_NS = 50,
    TRADES_IN_A_NS = 8,
    LOAD_NS = 250,
};

/* How a launch covers the lines. */
typedef struct {
    int64_t lines, length, blocks;
    int threads;
    int lanes; /* a scan's: neighbouring threads take so many lines that lie side by side */
    int parts; /* the threads of one line; 0 in a merge */
} Geometry;

static bool accepts(const Node *node) { return node_class(node) == CLASS_SCAN || node_class(node) == CLASS_ORDER; }

static Geometry geometry_of(const Plan *plan, const Node *node) {
    const Shape *shape = &graph_arg(plan->graph, node, 0)->shape;
    int dim = node->attrs->dim, most = most_trading_threads(plan->target);
    Geometry g = {shape_elements(shape) / shape->dims[dim], shape->dims[dim],
                  .threads = (int)min64(USUAL_THREADS, most), .lanes = 1};
    if (node->op == OP_ORDER && node->attrs->step) {
        g.blocks = ceil_div(g.lines * g.length, g.threads);
        return g;
    }
    if (node->op == OP_ORDER) {
        g.parts = (int)power_of_two_from(g.length);
    } else {
        int64_t after = 1;
        for (int d = dim + 1; d < shape->rank; d++) after *= shape->dims[d];
        g.lanes = (int)power_of_two_from(min64(after, 32));
        int64_t to_fill = max64(ceil_div(plan->target->sms * plan->target->threads_per_sm, g.lines), 32 / g.lanes);
        g.parts = (int)power_of_two_from(min64(min64(to_fill, ceil_div(g.length, LEAST_ITEMS)), most / g.lanes));
    }
    g.threads = (int)max64(g.threads, (int64_t)g.lanes * g.parts);
    g.blocks = ceil_div(g.lines, g.threads / g.parts);
    return g;
}

/* Result i is of the same type as operand i. NO_NODE for positions that nothing reads. */
static int result_number(const Plan *plan, int index, int i) { return i ? second_result(plan, index) : index; }

static bool place(Plan *plan, int index) {
    Step *step = plan_add_step(plan, STEP_LINES, index);
    for (int i = 0; i < plan_node(plan, index)->arg_count; i++) {
        int result = result_number(plan, index, i);
        Layout layout = layout_row_major(shape_elements(&plan_node(plan, index)->shape));
        if (result != NO_NODE)
            place_result(plan, result, plan->values[result].buffer ? plan->values[result].layout : &layout, step);
    }
    return true;
}

/* Rows are lines. The first store stands for the operand, and the second, if any, has the result's place. */
static Body *build_lines(Arena *arena, const Plan *plan, int index, int i, int *width) {
    const Node *node = plan_node(plan, index);
    BodyBuilder b = new_body_builder(arena, arena, plan, NULL, NULL);
    Geometry g = geometry_of(plan, node);
    int dim = node->attrs->dim, result = result_number(plan, index, i);
    Shape others = shape_with(node->shape, dim, 1);
    Point at;
    unflatten_point(&b, index_variable(b.pool, VAR_ROW, g.lines), others.dims, others.rank, at.dims);
    at.dims[dim] = index_variable(b.pool, VAR_COLUMN, g.length);
    int value = value_at(&b, node->args[i], &at, NO_EXPR);
    vec_push(arena, &b.body->stores,
             (Store){node->args[i], index, value, NO_EXPR, index_constant(b.pool, 0), .span = SPAN_FULL});
    at.dims[dim] = index_variable(b.pool, VAR_COLUMN, node->shape.dims[dim]);
    const Index *target = result == NO_NODE ? NULL : offset_of(&b, result, &at);
    if (target) vec_push(arena, &b.body->stores, (Store){result, index, value, NO_EXPR, target, .span = SPAN_ROW});
    for (*width = node->op == OP_ORDER ? 1 : (int)gcd64(16 / dtype_bytes(node->dtype), g.length);; *width /= 2) {
        study_body(arena, plan, b.body, NULL, *width, false);
        if (*width == 1 || is_vector_access(b.body, target, NO_EXPR, *width)) return b.body;
    }
}

static void add_inline_reads(Plan *plan, Step *step) {
    for (int i = 0, width; i < plan_node(plan, step->node)->arg_count; i++)
        add_body_reads(plan, step, build_lines(&plan->scratch, plan, step->node, i, &width));
    arena_reset(&plan->scratch);
}

static int64_t bytes_read(const Plan *plan, const Step *step) {
    return inline_bytes_read(plan, step, &graph_arg(plan->graph, plan_node(plan, step->node), 0)->shape, NO_NODE);
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    const Node *node = plan_node(plan, step->node);
    Geometry g = geometry_of(plan, node);
    int64_t levels = __builtin_ctzll((uint64_t)(g.parts ? g.parts : power_of_two_from(node->attrs->step + 1)));
    int64_t trades, chain_ns;
    if (!g.parts) {
        trades = levels * (g.length / node->attrs->step), chain_ns = levels * LOAD_NS;
    } else if (node->op == OP_ORDER) {
        trades = levels * (levels + 1) / 2, chain_ns = trades * TRADE_NS;
    } else {
        int64_t steps = ceil_div(g.length, (int64_t)g.parts * LEAST_ITEMS);
        trades = steps * levels, chain_ns = steps * LOAD_NS + trades * TRADE_NS;
    }
    int64_t ns =
        max64(chain_ns, saturating_product(g.blocks * g.threads, trades) / (TRADES_IN_A_NS * plan->target->sms));
    ns = max64(ns, memory_ns(plan->target, bytes_read(plan, step) + library_bytes_written(plan, step)));
    return plan->target->launch_ns + min64(ns, MAX_COST_NS);
}

/* The problem's two functions for operand and result i. Returns how many elements they take at once. */
static int emit_access(Writer *w, Step *step, int i) {
    static const char *const names[] = {"value", "position"};
    const Node *node = plan_node(w->plan, step->node);
    Geometry g = geometry_of(w->plan, node);
    Tiling *tiling = arena_new(w->arena, Tiling);
    Body *body = build_lines(w->arena, w->plan, step->node, i, &tiling->width);
    w->tiling = tiling;
    begin_body(w, body, max64(g.lines, g.length));
    const char *type = i ? "int32_t" : "T";
    const char *place = phrase(w, "[[maybe_unused]] %s row, [[maybe_unused]] %s column", w->index_type, w->index_type);
    open_block(w, "TCC_METHOD void %s(%s, tcc_pack<%s, %d> (&results)[1]) const", names[i], place, type, tiling->width);
    bool *roots = no_exprs(w);
    mark_store(w->plan, body, body->stores.items, roots);
    emit_vector(w, &(Loops){.first_result = 0}, roots, 0);
    close_block(w);
    open_block(w, "TCC_METHOD void put_%s(%s, [[maybe_unused]] tcc_pack<%s, %d> pack) const", names[i], place, type,
               tiling->width);
    if (body->stores.count > 1) {
        const char *result = node_parameter(w, body->stores.items[1].node, true);
        line(w, "tcc_store(&%s[%s], pack);", result, index_text(w, body->stores.items[1].offset, "column"));
    }
    close_block(w);
    return tiling->width;
}

static const char *accumulator_of(const Node *node) {
    return node->op == OP_CUMSUM    ? "tcc_sum"
           : node->op == OP_CUMPROD ? "tcc_product"
           : node->op == OP_CUMMAX  ? "tcc_maximum"
                                    : "tcc_minimum";
}

static void emit(Emitter *e, Step *step) {
    Plan *plan = e->plan;
    const Node *node = plan_node(plan, step->node);
    Geometry g = geometry_of(plan, node);
    Writer writer = new_writer(plan), *w = &writer;
    const char *form_name = node->op != OP_ORDER ? "scan" : g.parts ? "sort" : "merge";
    line(w, "typedef %s T;", storage_type(node->dtype));
    line(w, "typedef %s Index;", 2 * g.lines * g.length > INT32_MAX ? "uint64_t" : "unsigned");
    line(w, "static constexpr Index lines = %lld, length = %lld;", LL(g.lines), LL(g.length));
    line(w, "static constexpr unsigned threads = %d;", g.threads);
    int width = emit_access(w, step, 0);
    if (node->op == OP_ORDER) {
        emit_access(w, step, 1);
        line(w, "static constexpr unsigned kept = %lld, %s = %lld;", LL(node->shape.dims[node->attrs->dim]),
             g.parts ? "parts" : "run", LL(g.parts ? g.parts : node->attrs->step));
        line(w, "static constexpr bool descending = %s;", node->attrs->descending ? "true" : "false");
    } else {
        line(w, "typedef %s<%s> Total;", accumulator_of(node), compute_type(node->dtype));
        line(w, "static constexpr unsigned lanes = %d, parts = %d, width = %d, vectors = %lld;", g.lanes, g.parts,
             width, LL(ceil_div(LEAST_ITEMS, width)));
    }
    KernelForm form = {phrase(w, "%s_%s", form_name, node->name),
                       {&step->node, 1, 1},
                       .solver = phrase(w, "tcc_%s", form_name),
                       .header = "tcc_lines.cuh"};
    int words = (dtype_bytes(node->dtype) > 4 ? 2 : 1) + (node->op == OP_ORDER);
    Launch launch = {g.blocks, g.threads, .shared_bytes = g.lanes * g.parts > 32 ? 16 + 4 * words * g.threads : 0};
    launch = finish_kernel(e, w, launch, &form);
    launch.bytes_read = bytes_read(plan, step), launch.bytes_written = library_bytes_written(plan, step);
    vec_push(plan->arena, &step->launches, launch);
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    const Node *node = plan_node(plan, step->node);
    Geometry g = geometry_of(plan, node);
    describe_launches(plan, step, facts);
    list_node(facts, plan, step->node);
    list_form(facts, node->op != OP_ORDER ? "scan" : g.parts ? "sort" : "merge");
    if (node->op != OP_ORDER)
        sentence(facts, "scans %lld lines of %lld, with %d threads for each", LL(g.lines), LL(g.length), g.parts);
    else
        sentence(facts, "%s %lld lines of %lld, and keeps %lld of each",
                 g.parts ? "sorts" : "merges the sorted runs in", LL(g.lines), LL(g.length),
                 LL(node->shape.dims[node->attrs->dim]));
}

const StepKindInfo lines_kind = {
    "kernel",     .accepts = accepts,  .place = place, .add_inline_reads = add_inline_reads, .compute_ns = compute_ns,
    .emit = emit, .describe = describe};
