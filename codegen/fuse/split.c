/* Gives each nest its final tiling and body.
 *
 * Fusion has shown that a tiling exists. Here the body tells how wide the accesses can be and which loads wait between
 * passes over a row, and the tiling is chosen again with that. */
#include "codegen/fuse/body.h"

enum { MINOR_RATIO = 8, LIGHT_LOADS = 4, LIGHT_INSTRUCTIONS = 16, LIGHT_ELEMENTS = 32, LIGHT_THREADS = 1024 };

static bool suits_width(const Body *body, const Index *offset, int guard, int width) {
    return index_lanes(offset, VAR_COLUMN, width, body->varies) == LANES_UNIFORM ||
           is_vector_access(body, offset, guard, width);
}

static bool is_major(const Plan *plan, const Tiling *t, int node) {
    return shape_elements(&plan_node(plan, node)->shape) * MINOR_RATIO > t->rows.size * t->columns.size ||
           node_bytes(plan_node(plan, node)) * MINOR_RATIO > t->traffic;
}

/* A thread that took several columns of a scattered access would leave gaps in each request of its warp. */
static bool all_suit_width(const Plan *plan, const Body *body, const Tiling *t, int width) {
    FOR_EACH (expr, body->exprs)
        if (expr->kind == EXPR_LOAD && !expr->transposed && is_major(plan, t, expr->node) &&
            !suits_width(body, expr->index, expr->args[0], width))
            return false;
    FOR_EACH (store, body->stores)
        if (store->span == SPAN_FULL && !store->transposed &&
            !is_vector_access(body, store->offset, store->guard, width))
            return false;
    return true;
}

static int widest_access(const Body *body, const Plan *plan, int width) {
    int bytes = 1;
    FOR_EACH (store, body->stores)
        if (store->span == SPAN_FULL) bytes = (int)max64(bytes, dtype_bytes(plan_node(plan, store->node)->dtype));
    return (int)min64(width, 16 / bytes);
}

static bool same_orientation(const Tiling *a, const Tiling *b) {
    return a->tile_loop == b->tile_loop && a->segment_loops == b->segment_loops &&
           a->columns.count == b->columns.count && a->rows.count == b->rows.count &&
           !memcmp(a->columns.loops, b->columns.loops, sizeof a->columns.loops) &&
           !memcmp(a->rows.loops, b->rows.loops, sizeof a->rows.loops);
}

static void retile(const Plan *plan, Nest *nest, TilingRequest request) {
    Tiling tiling;
    if (!tile_nest(plan, nest, request, &tiling) && same_orientation(&tiling, &nest->tiling) &&
        tiling.width == request.width)
        nest->tiling = tiling;
}

/* `first` has the nest's rows and columns. */
static void add_body(Plan *plan, Nest *nest, Tiling first, TilingRequest request) {
    nest->tiling = first;
    Body *body = nest->body = build_body(plan->arena, plan, nest, &first);
    for (request.width = widest_access(body, plan, first.width);; request.width /= 2) {
        study_body(plan->arena, plan, body, &first, request.width, false);
        if (request.width == 1 || all_suit_width(plan, body, &first, request.width)) break;
    }
    if (request.width != first.width) retile(plan, nest, request);
    request.width = nest->tiling.width;
    study_body(plan->arena, plan, body, &first, request.width, true);
    for (int i = 0; i < body->exprs.count; i++) {
        request.cached_loads += body->held[i];
        request.cached_bytes += body->held[i] ? dtype_bytes(held_dtype(&body->exprs.items[i])) : 0;
    }
    if (request.cached_loads) retile(plan, nest, request);
    if (request.cached_loads && !nest->tiling.register_steps && !nest->tiling.shared_steps)
        study_body(plan->arena, plan, body, &first, request.width, false);
    pair_extremes(plan, body, request.width);
}

static bool may_take_two_passes(const Plan *plan, const Nest *nest) {
    FOR_EACH (reduction, nest->body->reductions)
        if (reduction->span == SPAN_ROW && has_centre(plan_node(plan, reduction->node))) return nest->tiling.whole_rows;
    return false;
}

/* The loads of a row, counted once for each pass that takes them from memory. */
static int row_fetches(const Nest *nest) {
    int count = 0;
    for (int i = 0; i < nest->body->exprs.count; i++) {
        const Expr *expr = &nest->body->exprs.items[i];
        if (expr->kind != EXPR_LOAD || !nest->body->varies[i] || !nest->body->needed_in[i]) continue;
        if (!(expr->variables >> VAR_ROW & 1) && nest->tiling.rows.size > 1) continue;
        count += nest->body->held[i] || expr->transposed ? 1 : __builtin_popcount(nest->body->needed_in[i]);
    }
    return count;
}

/* A second pass is worth no second read, and no shared memory that the row did not need anyway. */
static void try_two_passes(Plan *plan, Nest *nest, Tiling first, TilingRequest request) {
    Nest twice = *nest;
    first.two_passes = true;
    add_body(plan, &twice, first, request);
    if (twice.tiling.whole_rows && row_fetches(&twice) <= row_fetches(nest) &&
        (nest->tiling.shared_steps || !twice.tiling.shared_steps))
        *nest = twice;
}

/* A block that walks down the rows would keep all that they share in registers, and so crowd other blocks out. A bound
 * stops that, but only a light body is sure to meet it without spilling. */
static void bound_registers(Nest *nest) {
    Tiling *t = &nest->tiling;
    int loads = 0, instructions = 0, held = 0;
    for (int i = 0; i < nest->body->exprs.count; i++) {
        const Expr *expr = &nest->body->exprs.items[i];
        if (!nest->body->varies[i] || !nest->body->needed_in[i]) continue;
        loads += expr->kind == EXPR_LOAD;
        held += nest->body->held[i];
        instructions += expr->kind == EXPR_OP ? op_table[expr->op].cost : 0;
    }
    bool is_plain = t->register_steps == t->steps && t->width >= 4 && t->tile_loop < 0 && !t->segment_loops &&
                    !t->words[SPAN_COLUMN];
    if (is_plain && takes_several_tiles(t) && held * t->steps * t->width <= LIGHT_ELEMENTS && loads <= LIGHT_LOADS &&
        instructions <= LIGHT_INSTRUCTIONS)
        t->blocks_on_an_sm = (int)min64(LIGHT_THREADS / tiling_threads(t), 16);
}

bool split_nest(Plan *plan, Nest *nest, int threads) {
    Tiling first = nest->tiling; /* fusion's own, if any number of threads will do */
    TilingRequest request = {.threads = threads};
    if (threads && (tile_nest(plan, nest, request, &first) || first.second_launch)) return false;
    add_body(plan, nest, first, request);
    if (may_take_two_passes(plan, nest)) try_two_passes(plan, nest, first, request);
    bound_registers(nest);
    return true;
}

bool split(Plan *plan) {
    FOR_EACH (step, plan->steps)
        FOR_EACH (nest, (*step)->nests) split_nest(plan, *nest, 0);
    return true;
}
