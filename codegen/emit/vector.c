/* One vector of a thread: the loads, the totals of its segment, the lanes and the stores. */
#include "codegen/emit/writer.h"

enum { RARE_IN_VECTORS = 256 };

bool is_left_by(const Writer *w, int expr, int pass) {
    return w->body->held[expr] && w->body->exprs.items[expr].kind != EXPR_LOAD &&
           __builtin_ctz(w->body->needed_in[expr]) == pass;
}

static bool is_paired(const Loops *loops, int reduction) { return loops->pairs && loops->pairs[reduction]; }

static void add_to(Writer *w, const char *total, const char *sum) {
    line(w, "%s%s = %s;", w->counts ? phrase(w, "if (%s) ", w->counts) : "", total, sum);
}

static void add_pairs(Writer *w, const char *total, const char *pack) {
    add_to(w, total, phrase(w, "%s.add(%s)", total, pack));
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

static const char *guarded_pack(Writer *w, const char *pack, Dtype dtype, int guard) {
    const char *condition = guard_text(w, guard);
    if (!condition) return pack;
    return phrase(w, "%s ? %s : tcc_pack<%s, %d>()", condition, pack, storage_type(dtype), w->tiling->width);
}

const char *vector_from_memory(Writer *w, const Expr *expr) {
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

/* The reduction takes this value's pairs just as they were loaded or held. */
static bool takes_pack(const Writer *w, const Loops *loops, int reduction, int value) {
    const Reduction *taker = &w->body->reductions.items[reduction];
    return is_paired(loops, reduction) && taker->value == value &&
           held_dtype(&w->body->exprs.items[value]) == taker->pair_dtype;
}

static void emit_vector_loads(Writer *w, const Loops *loops, const bool *needed, const bool *at_hand) {
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *expr = &w->body->exprs.items[i];
        if (!needed[i] || w->known[i] || !(at_hand[i] || is_vector_load(w, i))) continue;
        const char *pack =
            expr->transposed || w->body->held[i] ? vector_on_chip(w, loops, i) : vector_from_memory(w, expr);
        const char *named = NULL;
        for (int r = 0; r < w->body->reductions.count; r++) {
            if (!takes_pack(w, loops, r, i)) continue;
            if (!named) line(w, "const auto %s = %s;", named = new_name(w, "pack"), pack);
            add_pairs(w, loops->pairs[r], pack = named);
        }
        w->names[i] = new_name(w, plan_node(w->plan, expr->origin)->name);
        w->known[i] = w->in_array[i] = true;
        line(w, "%s %s[%d]; tcc_unpack(%s, %s);", compute_type(expr->dtype), w->names[i], w->tiling->width, pack,
             w->names[i]);
    }
}

void emit_addends(Writer *w, const Loops *loops, Span domain, int pass) {
    for (int i = 0; i < w->body->reductions.count; i++) {
        const Reduction *reduction = &w->body->reductions.items[i];
        if (reduction->domain != domain || (domain == SPAN_FULL && !adds_in_pass(w->body, reduction, pass)) ||
            is_paired(loops, i))
            continue;
        const char *own = reduction->span == SPAN_COLUMN   ? "[step][lane]"
                          : reduction->span == SPAN_STRIPE ? "[lane]"
                                                           : "";
        const char *total = phrase(w, "%s%s", w->totals[i], own);
        add_to(w, total, addend_text(w, total, reduction->value, reduction->mask, reduction->position));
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

/* Arrays that the lanes fill. */
typedef struct {
    const char **stores, **left, **pairs; /* for each store, expression and reduction; NULL where there is none */
} Arrays;

static const char *declare_array(Writer *w, Dtype dtype, int node, const char *purpose) {
    const char *name = new_name(w, phrase(w, "%s_%s", plan_node(w->plan, node)->name, purpose));
    line(w, "%s %s[%d];", compute_type(dtype), name, w->tiling->width);
    return name;
}

static Arrays declare_arrays(Writer *w, const Loops *loops, int pass) {
    const Body *body = w->body;
    Arrays arrays = {arena_array(w->arena, const char *, body->stores.count),
                     arena_array(w->arena, const char *, body->exprs.count),
                     arena_array(w->arena, const char *, body->reductions.count)};
    FOR_EACH (store, body->stores)
        if (is_in_pass(w, store, pass) && (loops->first_result >= 0 || is_vector_store(w, store)))
            arrays.stores[store - body->stores.items] =
                declare_array(w, plan_node(w->plan, store->node)->dtype, store->node, "out");
    for (int i = 0; i < body->exprs.count; i++)
        if (is_left_by(w, i, pass))
            arrays.left[i] = declare_array(w, body->exprs.items[i].dtype, body->exprs.items[i].origin, "kept");
    for (int i = 0; i < body->reductions.count; i++) {
        const Reduction *reduction = &body->reductions.items[i];
        if (is_paired(loops, i) && !(w->in_array[reduction->value] && takes_pack(w, loops, i, reduction->value)))
            arrays.pairs[i] = declare_array(w, DT_F32, reduction->node, "in");
    }
    return arrays;
}

static void emit_lanes(Writer *w, const Loops *loops, const Arrays *arrays, const bool *roots, int pass) {
    const Body *body = w->body;
    size_t before = w->text.length;
    bool *scope = open_lanes(w, roots);
    size_t opened = w->text.length;
    emit_addends(w, loops, SPAN_FULL, pass);
    FOR_EACH (store, body->stores) {
        const char *array = arrays->stores[store - body->stores.items];
        if (array)
            line(w, "%s[lane] = %s;", array, expr_text(w, stored_value(w->plan, body, store)));
        else if (is_in_pass(w, store, pass))
            put_element(w, store, "(column + lane)");
    }
    for (int i = 0; i < body->exprs.count; i++)
        if (arrays->left[i]) line(w, "%s[lane] = %s;", arrays->left[i], expr_text(w, i));
    for (int i = 0; i < body->reductions.count; i++)
        if (arrays->pairs[i])
            line(w, "%s[lane] = %s;", arrays->pairs[i], expr_text(w, body->reductions.items[i].value));
    bool is_empty = w->text.length == opened;
    close_lanes(w, scope);
    if (is_empty) w->text.data[w->text.length = before] = '\0';
}

static void empty_arrays(Writer *w, const Loops *loops, const Arrays *arrays) {
    const Body *body = w->body;
    for (int i = 0; i < body->exprs.count; i++)
        if (arrays->left[i])
            line(w, "%s.keep(step, tcc_repack<%s>(%s));", loops->holders[i],
                 storage_type(held_dtype(&body->exprs.items[i])), arrays->left[i]);
    for (int i = 0; i < body->reductions.count; i++)
        if (arrays->pairs[i])
            add_pairs(
                w, loops->pairs[i],
                phrase(w, "tcc_repack<%s>(%s)", storage_type(body->reductions.items[i].pair_dtype), arrays->pairs[i]));
    for (int i = 0; i < body->stores.count; i++)
        if (arrays->stores[i]) emit_vector_store(w, loops, &body->stores.items[i], arrays->stores[i]);
}

/* It is one more in each lane than in the one before. */
static bool counts_lanes(const Writer *w, int index) {
    const Expr *expr = &w->body->exprs.items[index];
    if (w->in_array[index] || (expr->dtype != DT_I32 && expr->dtype != DT_I64)) return false;
    if (expr->kind == EXPR_INDEX)
        return is_vector_access(w->body, expr->index, NO_EXPR, w->tiling->width) &&
               expr->index->high <= dtype_highest(expr->dtype);
    if (expr->kind == EXPR_CONVERT)
        return w->body->exprs.items[expr->args[0]].kind == EXPR_INDEX && counts_lanes(w, expr->args[0]);
    if (expr->kind != EXPR_OP || (expr->op != OP_ADD && expr->op != OP_SUB)) return false;
    int moving = expr->op == OP_ADD && w->body->varies[expr->args[1]];
    return !w->body->varies[expr->args[!moving]] && counts_lanes(w, expr->args[moving]);
}

/* A comparison of the column with one number, such as a label, which in a long row fails for nearly all vectors. */
static int find_rare_test(const Writer *w, const bool *needed) {
    const Tiling *t = w->tiling;
    if (t->width < 4 || t->columns.size < RARE_IN_VECTORS * (int64_t)t->width) return NO_EXPR;
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *expr = &w->body->exprs.items[i];
        if (!needed[i] || w->known[i] || expr->kind != EXPR_OP || (expr->op != OP_EQ && expr->op != OP_NE)) continue;
        int moving = w->body->varies[expr->args[1]];
        if (level_of(w, expr->args[!moving]) <= LEVEL_ROW && counts_lanes(w, expr->args[moving])) return i;
    }
    return NO_EXPR;
}

static void emit_lanes_around(Writer *w, const Loops *loops, const Arrays *arrays, const bool *roots, int pass,
                              int test) {
    const Expr *expr = &w->body->exprs.items[test];
    int moving = w->body->varies[expr->args[1]];
    bool *scope = save_scope(w), *first = no_exprs(w);
    first[expr->args[moving]] = true;
    define_needed(w, first, LEVEL_LANE); /* outside the lanes, it is that of the first */
    open_block(w, "if (tcc_is_among<%d>(%s, %s))", w->tiling->width, expr_text(w, expr->args[!moving]),
               expr_text(w, expr->args[moving]));
    restore_scope(w, scope);
    emit_lanes(w, loops, arrays, roots, pass);
    w->depth--;
    open_block(w, "} else");
    w->known[test] = true;
    w->names[test] = expr->op == OP_EQ ? "false" : "true";
    emit_lanes(w, loops, arrays, roots, pass);
    w->known[test] = false;
    close_block(w);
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
        at_hand[i] = w->known[i] || (w->body->held[i] && !is_left_by(w, i, pass));
    const bool *needed = needed_for(w, roots, at_hand);
    for (int i = 0; i < w->body->exprs.count; i++) {
        if (!needed[i] || w->body->exprs.items[i].kind != EXPR_SEGMENT) continue;
        emit_segment_total(w, loops, i, at_hand);
        at_hand[i] = true;
    }
    prepare_lanes(w, loops, roots, at_hand);
    Arrays arrays = declare_arrays(w, loops, pass);
    int test = find_rare_test(w, needed_for(w, roots, at_hand));
    if (test == NO_EXPR)
        emit_lanes(w, loops, &arrays, roots, pass);
    else
        emit_lanes_around(w, loops, &arrays, roots, pass, test);
    empty_arrays(w, loops, &arrays);
}
