/* One pass of a thread over its part of a row: for each vector the loads, the lanes and the stores. */
#include "codegen/emit/writer.h"

/* A run of a thread's steps through a row. */
typedef struct {
    int64_t first, end;
    bool unrolled;
} Steps;

static bool is_held(const Writer *w, int expr) { return w->body->held[expr]; }

static bool is_first_needed(const Writer *w, int expr, int pass) {
    return !(w->body->needed_in[expr] & ((1u << pass) - 1));
}

static bool is_loaded_early(const Writer *w, int expr, int pass) {
    return is_held(w, expr) && w->body->exprs.items[expr].kind == EXPR_LOAD && is_first_needed(w, expr, pass);
}

/* A held value that this pass computes, and leaves for the later ones. */
static bool is_left_by(const Writer *w, int expr, int pass) {
    return is_held(w, expr) && w->body->exprs.items[expr].kind != EXPR_LOAD && w->body->needed_in[expr] >> pass & 1 &&
           is_first_needed(w, expr, pass);
}

static bool is_vector_load(const Writer *w, int index) {
    const Expr *expr = &w->body->exprs.items[index];
    if (expr->kind != EXPR_LOAD) return false;
    return expr->transposed || (is_vector_access(w->body, expr->index, expr->args[0], w->tiling->width) &&
                                w->tiling->width * dtype_bytes(expr->dtype) <= 16);
}

static bool is_vector_store(const Writer *w, const Store *store) {
    return store->transposed ||
           (store->span == SPAN_FULL && is_vector_access(w->body, store->offset, store->guard, w->tiling->width));
}

static bool is_in_pass(const Writer *w, const Store *store, int pass) {
    return is_along_rows(store->span) && store_pass(w->plan, w->body, store) == pass;
}

static const char *place_in_tile(Writer *w, const char *tile) {
    const Tiling *t = w->tiling;
    if (!t->tile_in_row)
        return phrase(w, "%s.at(row_in_tile, %s)", tile, t->column_groups > 1 ? "column - first_column" : "column");
    return phrase(w, "%s.at(row_in_tile * %lld + column / %lld, column %% %lld)", tile,
                  LL(t->columns.size / t->segment), LL(t->segment), LL(t->segment));
}

/* Steps in registers have to be unrolled, and too many of the others with them would spill. Returns how many runs. */
static int runs_of_steps(const Tiling *t, Steps runs[2]) {
    bool both = t->register_steps && t->shared_steps && !t->words[SPAN_COLUMN];
    runs[0] =
        (Steps){0, both ? t->register_steps : t->steps, t->register_steps || t->words[SPAN_COLUMN] || t->steps <= 4};
    runs[1] = (Steps){t->register_steps, t->steps, false};
    return 1 + both;
}

/* Threads that are past the end skip the step, unless `all_take_part`. */
static void open_steps(Writer *w, Steps run, bool all_take_part) {
    const Tiling *t = w->tiling;
    const char *first = t->column_groups > 1 ? "first_column + " : "";
    if (t->steps > 1) {
        line(w, run.unrolled ? "#pragma unroll" : tiling_threads(t) > 512 ? "#pragma unroll 2" : "#pragma unroll 4");
        open_block(w, "for (unsigned step = %lld; step < %lld; step++)", LL(run.first), LL(run.end));
        line(w, "[[maybe_unused]] const %s column = %s(%s + across) * %d;", w->index_type, first,
             multiple_of(w, "step", t->row_threads), t->width);
    } else {
        open_block(w, "%s", "");
        line(w, "[[maybe_unused]] const unsigned step = 0;");
        line(w, "[[maybe_unused]] const %s column = %sacross * %d;", w->index_type, first, t->width);
    }
    const char *missing = w->live ? phrase(w, "!%s", w->live) : NULL;
    if (t->columns.size % tile_columns(t)) {
        const char *past = phrase(w, "column >= %lld", LL(t->columns.size));
        int64_t whole_steps = t->column_groups > 1 ? 0 : t->columns.size / ((int64_t)t->row_threads * t->width);
        if (whole_steps) past = phrase(w, "(step >= %lld && %s)", LL(whole_steps), past);
        missing = missing ? phrase(w, "%s || %s", missing, past) : past;
    }
    if (missing && !all_take_part) open_block(w, "if (!(%s))", missing);
    if (!missing || !all_take_part) return;
    line(w, "const bool inside = !(%s);", missing);
    w->counts = "inside";
    w->idles = true;
}

static void close_steps(Writer *w, int depth) {
    while (w->depth > depth) close_block(w);
    w->counts = NULL;
    w->idles = false;
}

static const char *guarded_pack(Writer *w, const char *pack, Dtype dtype, int guard) {
    const char *condition = guard_text(w, guard);
    if (!condition) return pack;
    return phrase(w, "%s ? %s : tcc_pack<%s, %d>()", condition, pack, storage_type(dtype), w->tiling->width);
}

static const char *vector_from_memory(Writer *w, const Expr *expr) {
    return guarded_pack(w, load_call(w, expr, w->tiling->width, "column"), expr->dtype, expr->args[0]);
}

static const char *vector_on_chip(Writer *w, const Loops *loops, int index) {
    const Expr *expr = &w->body->exprs.items[index];
    const char *holder = loops->holders[index];
    const char *pack = expr->transposed
                           ? phrase(w, "tcc_load_shared<%d>(%s)", w->tiling->width, place_in_tile(w, holder))
                           : phrase(w, "%s.at(step)", holder);
    return guarded_pack(w, pack, held_dtype(expr), NO_EXPR);
}

static void mark_address(const Expr *expr, bool *needed) {
    mark_index(expr->index, needed);
    if (expr->args[0] != NO_EXPR) needed[expr->args[0]] = true;
}

/* All of a row's loads are issued before the first is used. */
static void emit_early_loads(Writer *w, const Loops *loops, const bool *needed, int pass, Steps run) {
    bool *addresses = no_exprs(w), any = false;
    for (int i = 0; i < w->body->exprs.count; i++) {
        if (!needed[i] || !is_loaded_early(w, i, pass)) continue;
        mark_address(&w->body->exprs.items[i], addresses);
        any = true;
    }
    if (!any) return;
    bool *scope = save_scope(w);
    int depth = w->depth;
    open_steps(w, run, false);
    define_needed(w, addresses, LEVEL_VECTOR);
    for (int i = 0; i < w->body->exprs.count; i++)
        if (needed[i] && is_loaded_early(w, i, pass))
            line(w, "%s.keep(step, %s);", loops->holders[i], vector_from_memory(w, &w->body->exprs.items[i]));
    close_steps(w, depth);
    restore_scope(w, scope);
}

static void emit_vector_loads(Writer *w, const Loops *loops, const bool *needed, const bool *at_hand) {
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *expr = &w->body->exprs.items[i];
        if (!needed[i] || w->known[i] || !(at_hand[i] || is_vector_load(w, i))) continue;
        const char *pack =
            expr->transposed || is_held(w, i) ? vector_on_chip(w, loops, i) : vector_from_memory(w, expr);
        w->names[i] = new_name(w, plan_node(w->plan, expr->origin)->name);
        w->known[i] = w->in_array[i] = true;
        line(w, "%s %s[%d]; tcc_unpack(%s, %s);", compute_type(expr->dtype), w->names[i], w->tiling->width, pack,
             w->names[i]);
    }
}

void emit_addends(Writer *w, Span domain, int pass) {
    for (int i = 0; i < w->body->reductions.count; i++) {
        const Reduction *reduction = &w->body->reductions.items[i];
        if (reduction->domain != domain || (domain == SPAN_FULL && reduction_pass(w->body, reduction) != pass))
            continue;
        const char *own = reduction->span == SPAN_COLUMN   ? "[step][lane]"
                          : reduction->span == SPAN_STRIPE ? "[lane]"
                                                           : "";
        const char *total = phrase(w, "%s%s", w->totals[i], own);
        line(w, "%s%s = %s;", w->counts ? phrase(w, "if (%s) ", w->counts) : "", total,
             addend_text(w, total, reduction->value, reduction->mask, reduction->position));
    }
}

static void emit_vector_store(Writer *w, const Loops *loops, const Store *store, const char *array) {
    const char *pack = repack_text(w, store, array);
    if (loops->first_result >= 0) {
        int result = loops->first_result;
        for (const Store *earlier = w->body->stores.items; earlier < store; earlier++)
            result += earlier->span == SPAN_FULL;
        line(w, "tcc_set_result(results[%d], %s);", result, pack);
        return;
    }
    const char *condition = guard_text(w, store->guard), *guard = condition ? phrase(w, "if (%s) ", condition) : "";
    if (store->transposed) {
        line(w, "%stcc_store_shared(%s, %s);", guard, place_in_tile(w, loops->tiles[store - w->body->stores.items]),
             pack);
        return;
    }
    const char *pointer = node_parameter(w, store->node, true);
    line(w, "%stcc_store(&%s[%s], %s);", guard, pointer, index_text(w, store->offset, "column"), pack);
}

/* Defines the roots, and returns the scope from before. */
static bool *open_lanes(Writer *w, const bool *roots) {
    bool *scope = save_scope(w);
    line(w, "#pragma unroll");
    open_block(w, "for (unsigned lane = 0; lane < %d; lane++)", w->tiling->width);
    w->by_lane = true;
    define_needed(w, roots, LEVEL_LANE);
    return scope;
}

static void close_lanes(Writer *w, bool *scope) {
    w->by_lane = false;
    close_block(w);
    restore_scope(w, scope);
}

static void emit_lanes(Writer *w, const Loops *loops, const bool *roots, int pass) {
    const char **arrays = arena_array(w->arena, const char *, w->body->stores.count);
    FOR_EACH (store, w->body->stores) {
        if (!is_in_pass(w, store, pass) || (loops->first_result < 0 && !is_vector_store(w, store))) continue;
        const Node *node = plan_node(w->plan, store->node);
        const char *array = arrays[store - w->body->stores.items] = new_name(w, phrase(w, "%s_out", node->name));
        line(w, "%s %s[%d];", compute_type(node->dtype), array, w->tiling->width);
    }
    const char **left = arena_array(w->arena, const char *, w->body->exprs.count);
    for (int i = 0; i < w->body->exprs.count; i++) {
        if (!is_left_by(w, i, pass)) continue;
        left[i] = new_name(w, phrase(w, "%s_kept", plan_node(w->plan, w->body->exprs.items[i].origin)->name));
        line(w, "%s %s[%d];", compute_type(w->body->exprs.items[i].dtype), left[i], w->tiling->width);
    }
    bool *scope = open_lanes(w, roots);
    emit_addends(w, SPAN_FULL, pass);
    FOR_EACH (store, w->body->stores) {
        const char *array = arrays[store - w->body->stores.items];
        if (array)
            line(w, "%s[lane] = %s;", array, expr_text(w, stored_value(w->plan, w->body, store)));
        else if (is_in_pass(w, store, pass))
            put_element(w, store, "(column + lane)");
    }
    for (int i = 0; i < w->body->exprs.count; i++)
        if (left[i]) line(w, "%s[lane] = %s;", left[i], expr_text(w, i));
    close_lanes(w, scope);
    for (int i = 0; i < w->body->exprs.count; i++)
        if (left[i])
            line(w, "%s.keep(step, tcc_repack<%s>(%s));", loops->holders[i],
                 storage_type(held_dtype(&w->body->exprs.items[i])), left[i]);
    FOR_EACH (store, w->body->stores)
        if (arrays[store - w->body->stores.items])
            emit_vector_store(w, loops, store, arrays[store - w->body->stores.items]);
}

static bool *needed_for(Writer *w, const bool *roots, const bool *at_hand) {
    bool *needed = arena_copy(w->arena, roots, (size_t)w->body->exprs.count);
    mark_needed(w->body, needed, at_hand);
    return needed;
}

/* Loads the vectors that the roots need, and defines what is the same in all lanes. */
static void prepare_lanes(Writer *w, const Loops *loops, const bool *roots, const bool *at_hand) {
    bool *needed = needed_for(w, roots, at_hand), *uniform = no_exprs(w);
    for (int i = 0; i < w->body->exprs.count; i++) uniform[i] = needed[i] && level_of(w, i) < LEVEL_LANE;
    define_needed(w, uniform, LEVEL_VECTOR);
    emit_vector_loads(w, loops, needed, at_hand);
}

/* What later lanes compute again, nvcc shares. */
static void emit_segment_total(Writer *w, const Loops *loops, int index, const bool *at_hand) {
    const Expr *expr = &w->body->exprs.items[index];
    const Reduction addend = {expr->node, expr->args[0], expr->args[1], expr->args[2], .span = SPAN_SEGMENT};
    const char *total = new_name(w, phrase(w, "%s_total", plan_node(w->plan, expr->node)->name));
    bool *roots = no_exprs(w);
    mark_addend(&addend, roots);
    prepare_lanes(w, loops, roots, at_hand);
    line(w, "%s %s;", accumulator_type(w, expr->node), total);
    bool *scope = open_lanes(w, roots);
    line(w, "%s = %s;", total, addend_text(w, total, addend.value, addend.mask, addend.position));
    close_lanes(w, scope);
    line(w, "%s = tcc_reduce_row<%d, %d>(%s);", total, segment_threads(w->tiling), tiling_threads(w->tiling), total);
    w->names[index] = total;
    w->known[index] = true;
}

void emit_vector(Writer *w, const Loops *loops, const bool *roots, int pass) {
    bool *at_hand = no_exprs(w);
    for (int i = 0; i < w->body->exprs.count; i++)
        at_hand[i] = w->known[i] || (is_held(w, i) && !is_left_by(w, i, pass));
    const bool *needed = needed_for(w, roots, at_hand);
    for (int i = 0; i < w->body->exprs.count; i++) {
        if (!needed[i] || w->body->exprs.items[i].kind != EXPR_SEGMENT) continue;
        emit_segment_total(w, loops, i, at_hand);
        at_hand[i] = true;
    }
    prepare_lanes(w, loops, roots, at_hand);
    emit_lanes(w, loops, roots, pass);
}

static bool totals_segments(const Writer *w, int pass) {
    for (int i = 0; i < w->body->exprs.count; i++)
        if (w->body->exprs.items[i].kind == EXPR_SEGMENT && w->body->needed_in[i] >> pass & 1) return true;
    return false;
}

static void emit_steps(Writer *w, const Loops *loops, const bool *roots, int pass, Steps run) {
    bool *scope = save_scope(w);
    int depth = w->depth;
    open_steps(w, run, totals_segments(w, pass));
    emit_vector(w, loops, roots, pass);
    close_steps(w, depth);
    restore_scope(w, scope);
}

void emit_pass(Writer *w, const Loops *loops, int pass) {
    bool *roots = no_exprs(w), *needed = no_exprs(w), *by_row = no_exprs(w), any = false;
    mark_pass(w->plan, w->body, pass, roots);
    for (int i = 0; i < w->body->exprs.count; i++) {
        any |= needed[i] = w->body->needed_in[i] >> pass & 1;
        by_row[i] = needed[i] && level_of(w, i) <= LEVEL_ROW;
    }
    if (!any) return;
    define_needed(w, by_row, LEVEL_ROW);
    Steps runs[2];
    int count = runs_of_steps(w->tiling, runs);
    for (int i = 0; i < count; i++) emit_early_loads(w, loops, needed, pass, runs[i]);
    for (int i = 0; i < count; i++) emit_steps(w, loops, roots, pass, runs[i]);
}

void declare_held_rows(Writer *w, Loops *loops) {
    const Tiling *t = w->tiling;
    int64_t at = t->cache_at;
    /* The widest first, so that each stays aligned. */
    for (int bytes = 8; bytes; bytes /= 2) {
        for (int i = 0; i < w->body->exprs.count; i++) {
            const Expr *expr = &w->body->exprs.items[i];
            if (!is_held(w, i) || dtype_bytes(held_dtype(expr)) != bytes) continue;
            loops->holders[i] = new_name(w, phrase(w, "%s_row", plan_node(w->plan, expr->origin)->name));
            line(w, "tcc_held_row<%s, %d, %d, %d> %s = {%s, {}};", storage_type(held_dtype(expr)), t->width,
                 t->register_steps, tiling_threads(t), loops->holders[i],
                 t->shared_steps ? phrase(w, "tcc_shared() + %lld", LL(at)) : "nullptr");
            at += (int64_t)t->shared_steps * tiling_threads(t) * t->width * bytes;
        }
    }
}
