/* Questions about a body that both the split and the emitter ask. */
#include "codegen/fuse/body.h"

static bool *body_lanes(Arena *arena, const Body *body, int width) {
    bool *varies = arena_array(arena, bool, body->exprs.count);
    for (int i = 0; i < body->exprs.count; i++) {
        const Expr *expr = &body->exprs.items[i];
        Lanes lanes = expr->index ? index_lanes(expr->index, VAR_COLUMN, width, varies) : LANES_UNIFORM;
        /* An aligned run of indices never straddles zero. */
        varies[i] = expr->kind == EXPR_INSIDE ? lanes == LANES_SCATTERED : lanes != LANES_UNIFORM;
        for (int a = 0; a < EXPR_ARGS; a++) varies[i] |= expr->args[a] != NO_EXPR && varies[expr->args[a]];
        if (expr->kind == EXPR_SEGMENT) varies[i] = false;
        if (expr->kind == EXPR_TOTAL) varies[i] = body->reductions.items[expr->constant.i].span == SPAN_STRIPE;
    }
    return varies;
}

void mark_index(const Index *index, bool *needed) {
    FOR_EACH_OF (term, index->terms, index->count) {
        if (term->atom->of) mark_index(term->atom->of, needed);
        if (term->atom->kind == ATOM_VALUE) needed[term->atom->which] = true;
    }
}

void mark_needed(const Body *body, bool *needed, const bool *known) {
    for (int i = body->exprs.count - 1; i >= 0; i--) {
        const Expr *expr = &body->exprs.items[i];
        if (!needed[i] || (known && known[i])) continue;
        if (expr->index) mark_index(expr->index, needed);
        for (int a = 0; a < EXPR_ARGS; a++)
            if (expr->args[a] != NO_EXPR) needed[expr->args[a]] = true;
    }
}

int reduction_pass(const Body *body, const Reduction *reduction) {
    int pass = body->exprs.items[reduction->value].pass;
    return reduction->mask == NO_EXPR ? pass : (int)max64(pass, body->exprs.items[reduction->mask].pass);
}

bool adds_in_pass(const Body *body, const Reduction *reduction, int pass) {
    int first = reduction_pass(body, reduction);
    return reduction->domain == SPAN_FULL && (pass == first || (pass == first + 1 && reduction->two_passes));
}

static int last_pass(const Body *body) {
    int last = 0;
    FOR_EACH (reduction, body->reductions)
        if (reduction->domain == SPAN_FULL)
            last = (int)max64(last, reduction_pass(body, reduction) + reduction->two_passes);
    FOR_EACH (store, body->stores)
        if (is_along_rows(store->span)) last = (int)max64(last, body->exprs.items[store->value].pass);
    return last;
}

int store_pass(const Plan *plan, const Body *body, const Store *store) {
    return replaces_input(plan, plan->values[store->node].buffer) ? last_pass(body)
                                                                  : body->exprs.items[store->value].pass;
}

static void mark(bool *needed, int expr) {
    if (expr != NO_EXPR) needed[expr] = true;
}

int stored_value(const Plan *plan, const Body *body, const Store *store) {
    const Expr *value = &body->exprs.items[store->value];
    bool store_rounds = value->kind == EXPR_ROUND && value->dtype == plan_node(plan, store->node)->dtype;
    return store_rounds ? value->args[0] : store->value;
}

void mark_store(const Plan *plan, const Body *body, const Store *store, bool *needed) {
    mark(needed, stored_value(plan, body, store));
    mark(needed, store->guard);
    mark_index(store->offset, needed);
}

void mark_addend(const Reduction *reduction, bool *needed) {
    mark(needed, reduction->value);
    mark(needed, reduction->mask);
    mark(needed, reduction->position);
}

bool *live_exprs(Arena *arena, const Body *body) {
    bool *live = arena_array(arena, bool, body->exprs.count);
    FOR_EACH (reduction, body->reductions) mark_addend(reduction, live);
    FOR_EACH (store, body->stores) {
        mark(live, store->value);
        mark(live, store->guard);
        mark_index(store->offset, live);
    }
    mark(live, body->owner);
    mark_needed(body, live, NULL);
    return live;
}

void mark_pass(const Plan *plan, const Body *body, int pass, bool *needed) {
    FOR_EACH (reduction, body->reductions)
        if (adds_in_pass(body, reduction, pass)) mark_addend(reduction, needed);
    FOR_EACH (store, body->stores)
        if (is_along_rows(store->span) && store_pass(plan, body, store) == pass) mark_store(plan, body, store, needed);
}

bool is_vector_access(const Body *body, const Index *offset, int guard, int width) {
    return index_lanes(offset, VAR_COLUMN, width, body->varies) == LANES_CONSECUTIVE &&
           (guard == NO_EXPR || !body->varies[guard]);
}

Dtype held_dtype(const Expr *expr) {
    return !dtype_is_float(expr->dtype) || expr->kind == EXPR_LOAD || expr->kind == EXPR_ROUND ? expr->dtype : DT_F32;
}

/* Finds what each pass needs, given the computed values that are held, and holds the loads that several passes need.
 * Returns the bytes held for each element. */
static int find_needs(Arena *arena, const Plan *plan, Body *body, const Tiling *tiling, int width) {
    int count = body->exprs.count, bytes = 0;
    bool *needed = arena_array(arena, bool, count), *at_hand = arena_array(arena, bool, count);
    memset(body->needed_in, 0, (size_t)count * sizeof *body->needed_in);
    for (int pass = 0; pass < body->passes; pass++) {
        memset(needed, 0, (size_t)count);
        mark_pass(plan, body, pass, needed);
        mark_needed(body, needed, at_hand);
        for (int i = 0; i < count; i++) {
            body->needed_in[i] |= (uint32_t)needed[i] << pass;
            at_hand[i] |= needed[i] && body->held[i] && body->exprs.items[i].kind != EXPR_LOAD;
        }
    }
    for (int i = 0; i < count && tiling; i++) {
        const Expr *expr = &body->exprs.items[i];
        /* What every row reads alike stays in the caches. */
        bool is_this_rows = expr->variables >> VAR_ROW & 1 || tiling->rows.size == 1;
        if (expr->kind == EXPR_LOAD)
            body->held[i] = !expr->transposed && is_this_rows && !(expr->variables >> VAR_SEGMENT & 1) &&
                            is_vector_access(body, expr->index, expr->args[0], width);
        body->held[i] &= __builtin_popcount(body->needed_in[i]) > 1 && width * dtype_bytes(held_dtype(expr)) <= 16;
        bytes += body->held[i] ? dtype_bytes(held_dtype(expr)) : 0;
    }
    return bytes;
}

void add_body_reads(Plan *plan, Step *step, const Body *body) {
    const bool *live = live_exprs(&plan->scratch, body);
    FOR_EACH (expr, body->exprs) {
        if (expr->kind != EXPR_LOAD || !live[expr - body->exprs.items]) continue;
        plan->values[expr->node].readers++;
        vec_push(plan->arena, &step->reads, expr->node);
    }
}

void study_body(Arena *arena, const Plan *plan, Body *body, const Tiling *tiling, int width, bool holds) {
    body->varies = body_lanes(arena, body, width);
    body->needed_in = arena_array(arena, uint32_t, body->exprs.count);
    body->held = arena_array(arena, bool, body->exprs.count);
    body->passes = last_pass(body) + 1;
    int bytes = find_needs(arena, plan, body, holds ? tiling : NULL, width);
    /* A sum of several tensors is held in their place. */
    for (int m = body->statement_values.count - 1; m >= 0 && bytes; m--) {
        int value = body->statement_values.items[m];
        const Expr *expr = &body->exprs.items[value];
        bool can_hold = body->varies[value] && expr->kind != EXPR_LOAD && !dtype_is_fp8(expr->dtype) &&
                        width * dtype_bytes(held_dtype(expr)) <= 16;
        if (!can_hold || body->held[value] || __builtin_popcount(body->needed_in[value]) < 2) continue;
        body->held[value] = true;
        int with_it = find_needs(arena, plan, body, tiling, width);
        if (with_it >= bytes) body->held[value] = false;
        bytes = with_it >= bytes ? find_needs(arena, plan, body, tiling, width) : with_it;
    }
}

void pair_extremes(const Plan *plan, Body *body, int width) {
    FOR_EACH (reduction, body->reductions) {
        Op op = plan_node(plan, reduction->node)->op;
        bool is_extreme = op == OP_MAX || op == OP_MIN, finds_peak = op == OP_MAX_SUM_EXP && reduction->two_passes;
        if ((!is_extreme && !finds_peak) || width == 1 || reduction->mask != NO_EXPR ||
            reduction->domain != SPAN_FULL || (reduction->span != SPAN_ROW && reduction->span != SPAN_SCALAR))
            continue;
        int value = reduction->value;
        const Expr *expr = &body->exprs.items[value];
        bool of_magnitudes = is_extreme && expr->kind == EXPR_OP && expr->op == OP_ABS && !body->held[value];
        if (of_magnitudes) expr = &body->exprs.items[value = expr->args[0]];
        if (!dtype_is_half(held_dtype(expr))) continue;
        reduction->value = is_extreme && expr->kind == EXPR_ROUND && !body->held[value] ? expr->args[0] : value;
        reduction->in_pairs = true, reduction->of_magnitudes = of_magnitudes, reduction->pair_dtype = expr->dtype;
    }
}
