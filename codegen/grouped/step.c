/* The step that multiplies tiles of rows. */
#include "codegen/grouped/grouped.h"
#include "codegen/layout/place.h"
#include "codegen/report/describe.h"

/* Percentages of cuBLASLt's speed in the dtype that they compute in. All are assumed. */
enum { TENSOR_CORE_SPEED = 80, WIDENED_SPEED = 25, PLAIN_SPEED = 50 };

typedef enum { ANY_STRIDES, ROWS_OR_COLUMNS, ALONG_LAST, ALONG_MIDDLE, DENSE } Need;

static bool accepts(const Node *node) { return node_class(node) == CLASS_GROUPED; }

static bool as_strided(const Operand *place, const Shape *shape, Need need, Strided *strided) {
    DimLayout dims;
    Layout dense = layout_row_major(shape_elements(shape));
    dense.offset = place->layout.offset;
    if (!layout_by_dim(&place->layout, shape, &dims)) return false;
    *strided = (Strided){place->node, .offset = place->layout.offset};
    for (int d = 0; d < shape->rank; d++) {
        if (dims.first[d + 1] > dims.first[d] + 1) return false;
        if (dims.first[d + 1] > dims.first[d]) strided->strides[d] = dims.layout.factors[dims.first[d]].stride;
    }
    bool last = strided->strides[2] == 1 || shape->dims[2] == 1,
         middle = strided->strides[1] == 1 || shape->dims[1] == 1;
    return need == ANY_STRIDES || (need == DENSE ? layout_equal(&dense, &place->layout)
                                                 : (last && need != ALONG_MIDDLE) || (middle && need != ALONG_LAST));
}

static Strided place_operand(Plan *plan, Step *step, int operand, Need need) {
    int use = plan_node(plan, step->node)->args[operand];
    const Shape *shape = &plan_node(plan, use)->shape;
    Operand places[MAX_PLACES];
    Strided strided;
    int count = find_places(plan, use, places), i = 0;
    while (i < count && !as_strided(&places[i], shape, need, &strided)) i++;
    if (i == count) {
        Layout layout =
            need == ALONG_MIDDLE
                ? layout_from_strides(shape, (int64_t[]){shape->dims[1] * shape->dims[2], 1, shape->dims[1]})
                : layout_row_major(shape_elements(shape));
        Operand made = place_use(plan, use, &layout, "a grouped product cannot read it as it lies");
        as_strided(&made, shape, need, &strided);
    }
    vec_push(plan->arena, &step->reads, strided.node);
    return strided;
}

static void place_scales(Plan *plan, Step *step, Grouping *g, const Matmul *mm) {
    const Shape *blocks = &graph_arg(plan->graph, plan_node(plan, step->node), GROUPED_W_SCALES)->shape;
    for (int i = 0; i < 2; i++) g->scales[i] = place_operand(plan, step, GROUPED_X_SCALES + i, ANY_STRIDES);
    g->scale_depth = mm->k / blocks->dims[1], g->scale_columns = mm->n / blocks->dims[2];
}

static bool place(Plan *plan, int index) {
    const Node *node = plan_node(plan, index), *route = route_behind(plan->graph, node, GROUPED_GROUPS);
    const int64_t *x = graph_arg(plan->graph, node, GROUPED_X)->shape.dims, *d = node->shape.dims;
    if (max64(max64(x[0] * x[1], x[2]), d[2]) > INT32_MAX / 2)
        return error_at(plan->diag, node->pos, "'%s' is too large: its rows, k and n must each be under 2^30",
                        node->name);
    Step *step = plan_add_step(plan, STEP_GROUPED_MATMUL, index);
    Grouping *g = arena_new(plan->arena, Grouping);
    Matmul *mm = arena_new(plan->arena, Matmul);
    g->by_depth = node->op == OP_GROUPED_OUTER;
    g->matrices = (g->by_depth ? node : graph_arg(plan->graph, node, GROUPED_W))->shape.dims[0];
    g->expected_tiles = route ? min64(x[0], routing_of(plan->graph, route).expected_tiles) : x[0], g->tile_rows = x[1];
    *mm = (Matmul){index, .m = d[1], .n = d[2], .k = g->by_depth ? x[0] * x[1] : x[2], .batch = d[0], .grouping = g};
    Strided a = place_operand(plan, step, 0, g->by_depth ? DENSE : ALONG_LAST);
    Strided b = place_operand(plan, step, 1,
                              g->by_depth              ? DENSE
                              : has_block_scales(node) ? ALONG_MIDDLE
                                                       : ROWS_OR_COLUMNS);
    g->table = place_operand(plan, step, g->by_depth ? 3 : GROUPED_GROUPS, DENSE);
    if (has_block_scales(node)) place_scales(plan, step, g, mm);
    for (int operand = 0; operand < MM_OPERANDS; operand++) mm->holders[operand] = NO_NODE;
    mm->holders[MM_A] = a.node, mm->holders[MM_B] = b.node, mm->holders[MM_D] = index;
    mm->matrices[MM_A] = g->by_depth ? (Matrix){a.offset, 1, mm->m, 0}
                                     : (Matrix){a.offset, mm->m > 1 ? a.strides[1] : mm->k, 1, a.strides[0]};
    mm->matrices[MM_B] =
        g->by_depth ? (Matrix){b.offset, mm->n, 1, 0} : (Matrix){b.offset, b.strides[1], b.strides[2], b.strides[0]};
    mm->matrices[MM_D] = (Matrix){0, mm->n, 1, mm->m * mm->n};
    vec_push(plan->arena, &step->matmuls, mm);
    Layout dense = layout_row_major(shape_elements(&node->shape));
    place_result(plan, index, &dense, step);
    return true;
}

/* Each of its operands runs along one dim, and the other steps by whole 16 bytes. */
static bool has_aligned_rows(const Plan *plan, const Matmul *mm) {
    for (int operand = MM_A; operand <= MM_B; operand++) {
        const Matrix *x = &mm->matrices[operand];
        int64_t moves = x->offset | max64(x->row, x->column) | x->batch;
        if (min64(x->row, x->column) != 1 || moves * dtype_bytes(plan_node(plan, mm->holders[operand])->dtype) % 16)
            return false;
    }
    return true;
}

/* A stage of k must lie within one group and one block of scales. */
bool suits_hopper(const Plan *plan, const Matmul *mm) {
    const Grouping *g = mm->grouping;
    return uses_hopper(plan) && plan_node(plan, mm->holders[MM_A])->dtype != DT_F32 && has_aligned_rows(plan, mm) &&
           !obstacle_in_layouts(plan, mm) && !(g->by_depth && g->tile_rows % 64) &&
           (g->scale_depth % 128 == 0 || g->scale_depth == mm->k);
}

void expect_work(const Matmul *mm, HopperWork *work) {
    const Grouping *g = mm->grouping;
    if (g->by_depth)
        work->slot.k = ceil_div(g->expected_tiles * g->tile_rows, g->matrices);
    else
        work->slot.batch = g->expected_tiles;
    work->more_weights = min64(g->matrices, work->slot.batch) - 1;
}

int portable_tile(const Plan *plan, const Matmul *mm, bool *on_tensor_cores) {
    bool is_half = dtype_is_half(plan_node(plan, mm->holders[MM_A])->dtype);
    int64_t depth = mm->grouping->scale_depth;
    *on_tensor_cores = (is_half || (depth && depth % 16 == 0)) && has_aligned_rows(plan, mm);
    Gemm gemm = matmul_gemm(plan->graph, mm);
    return (int)min64(own_matmul_tile(plan->target, &gemm, 1), *on_tensor_cores && is_half ? 128 : 64);
}

static int64_t portable_ns(const Plan *plan, const Matmul *mm) {
    const Node *node = plan_node(plan, mm->node);
    bool on_tensor_cores;
    Launch moved = {0};
    portable_tile(plan, mm, &on_tensor_cores);
    count_grouped_bytes(plan, mm, &moved);
    int64_t ns = matmul_ns(plan->target, on_tensor_cores ? DT_BF16 : DT_F32, node_flops(plan->graph, node), 0);
    int speed = !on_tensor_cores ? PLAIN_SPEED : mm->grouping->scale_depth ? WIDENED_SPEED : TENSOR_CORE_SPEED;
    return plan->target->launch_ns +
           max64(ns * 100 / speed, memory_ns(plan->target, moved.bytes_read + moved.bytes_written));
}

static int64_t compute_ns(const Plan *plan, const Step *step) {
    return step->hoppers.count ? matmul_kind.compute_ns(plan, step) : portable_ns(plan, step->matmuls.items[0]);
}

static int64_t whole_ns(const Plan *plan, const Step *step) {
    int64_t ns = compute_ns(plan, step);
    return ns + (step->exchange ? exposed_exchange_ns(plan, step, ns) : 0);
}

static void describe_exchange(const Plan *plan, const Step *step, StepFacts *facts) {
    facts->kind = "collective_matmul", facts->collective = "all_to_all";
    facts->collective_node = step->collectives.items[0].node;
    facts->bytes_sent = exchanged_bytes(plan, step, false), facts->most_bytes_sent = exchanged_bytes(plan, step, true);
    const char *group = group_text(facts->why.arena, plan, plan_node(plan, facts->collective_node));
    if (step->exchange->dispatch)
        sentence(facts, "it fetches its rows from their ranks %s, and each tile starts as they arrive", group);
    if (step->exchange->homecoming)
        sentence(facts, "its results go back to their ranks %s as they are finished", group);
    sentence(facts, "without Hopper or peers' memory, NCCL sends every row to every rank");
}

static void describe(const Plan *plan, const Step *step, StepFacts *facts) {
    describe_launches(plan, step, facts);
    facts->name = plan_node(plan, step->node)->name;
    FOR_EACH (matmul, step->matmuls) {
        const Matmul *mm = *matmul;
        const Grouping *g = mm->grouping;
        const Node *node = plan_node(plan, mm->node);
        list_node(facts, plan, mm->node);
        facts->flops += grouped_flops(plan->graph, node, false);
        if (route_behind(plan->graph, node, GROUPED_GROUPS))
            facts->most_flops += grouped_flops(plan->graph, node, true);
        sentence(facts,
                 g->by_depth ? "'%s' sums %lld tiles of %lld rows into %lld matrices"
                             : "'%s' multiplies %lld tiles of %lld rows by one of %lld matrices each",
                 node->name, LL(g->expected_tiles), LL(g->tile_rows), LL(g->matrices));
        if (facts->most_flops) text_add(&facts->why, ", if routing is even");
        if (g->scale_depth)
            text_printf(&facts->why, ", with scales for blocks of %lld x %lld", LL(g->scale_depth),
                        LL(g->scale_columns));
        list_form(facts, g->scale_depth ? "block scales" : "grouped");
    }
    FOR_EACH (hopper, step->hoppers) describe_hopper(plan, *hopper, facts);
    if (step->exchange) describe_exchange(plan, step, facts);
}

const StepKindInfo grouped_matmul_kind = {"matmul",
                                          .accepts = accepts,
                                          .place = place,
                                          .compute_ns = compute_ns,
                                          .whole_ns = whole_ns,
                                          .emit = emit_grouped_step,
                                          .describe = describe};
