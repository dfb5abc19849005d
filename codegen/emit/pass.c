/* One pass of a thread over its part of a row: the loads of what it holds, and then its vectors. */
#include "codegen/emit/writer.h"

enum { MOST_UNROLLED_COPIES = 16 };

/* A run of a thread's steps through a row. */
typedef struct {
    int64_t first, end;
    bool unrolled;
} Steps;

static bool is_loaded_early(const Writer *w, int expr, int pass) {
    return w->body->held[expr] && w->body->exprs.items[expr].kind == EXPR_LOAD &&
           __builtin_ctz(w->body->needed_in[expr]) == pass;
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
        line(w, run.unrolled                            ? "#pragma unroll"
                : tiling_threads(t) > 512 || t->cluster ? "#pragma unroll 2"
                                                        : "#pragma unroll 4");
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

static void mark_address(const Expr *expr, bool *needed) {
    mark_index(expr->index, needed);
    if (expr->args[0] != NO_EXPR) needed[expr->args[0]] = true;
}

/* 16 bytes at a time, with no guard, from this GPU. */
static bool is_plain_load(const Writer *w, const Expr *load) {
    return w->tiling->width * dtype_bytes(load->dtype) == 16 && load->args[0] == NO_EXPR && !load->constant.i &&
           !may_change(w, load);
}

static const char *address_text(Writer *w, const Expr *load, const char *column) {
    const char *pointer = node_parameter(w, load->node, false);
    return phrase(w, "&%s[%s]", pointer, index_text(w, load->index, column));
}

/* All of a row's loads are issued before the first is used. Returns whether some are copies that must be awaited. */
static bool emit_early_loads(Writer *w, const Loops *loops, int pass, Steps run) {
    bool *addresses = no_exprs(w), any = false, all_plain = true;
    for (int i = 0; i < w->body->exprs.count; i++) {
        if (!is_loaded_early(w, i, pass)) continue;
        mark_address(&w->body->exprs.items[i], addresses);
        all_plain &= is_plain_load(w, &w->body->exprs.items[i]);
        any = true;
    }
    if (!any) return false;
    bool *scope = save_scope(w), copies = all_plain && run.end > w->tiling->register_steps;
    int depth = w->depth;
    run.unrolled |= copies && run.end - run.first <= MOST_UNROLLED_COPIES;
    open_steps(w, run, false);
    define_needed(w, addresses, LEVEL_VECTOR);
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *load = &w->body->exprs.items[i];
        if (!is_loaded_early(w, i, pass)) continue;
        line(w, "%s.%s(step, %s);", loops->holders[i], copies ? "fetch" : "keep",
             copies ? address_text(w, load, "column") : vector_from_memory(w, load));
    }
    close_steps(w, depth);
    restore_scope(w, scope);
    return copies;
}

/* Its row is one run of memory, whose place follows from the row's number alone. */
static bool is_dense_row(Writer *w, const Expr *load) {
    bool *values = no_exprs(w), is_dense = is_plain_load(w, load);
    mark_index(load->index, values);
    FOR_EACH_OF (term, load->index->terms, load->index->count)
        is_dense &= term->atom->kind == ATOM_VARIABLE || !(term->atom->variables >> VAR_COLUMN & 1);
    return is_dense && !memchr(values, true, (size_t)w->body->exprs.count);
}

static void emit_prefetches(Writer *w, int pass) {
    const Tiling *t = w->tiling;
    int64_t stride = t->row_groups * t->tile_rows;
    int depth = w->depth;
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *load = &w->body->exprs.items[i];
        if (!is_loaded_early(w, i, pass) || !is_dense_row(w, load)) continue;
        if (w->depth == depth) {
            open_block(w, "if (const %s next = row + %lld; across == 0 && next < %lld)", w->index_type, LL(stride),
                       LL(t->rows.size));
            line(w, "const %s row = next;", w->index_type);
        }
        line(w, "tcc_prefetch(%s, %lld);", address_text(w, load, "0"), LL(t->columns.size * dtype_bytes(load->dtype)));
    }
    close_steps(w, depth);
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

static void declare_pairs(Writer *w, Loops *loops, int pass) {
    loops->pairs = arena_array(w->arena, const char *, w->body->reductions.count);
    for (int i = 0; i < w->body->reductions.count; i++) {
        const Reduction *reduction = &w->body->reductions.items[i];
        const Node *node = plan_node(w->plan, reduction->node);
        if (!reduction->in_pairs || reduction_pass(w->body, reduction) != pass) continue;
        loops->pairs[i] = new_name(w, phrase(w, "%s_pairs", node->name));
        line(w, "tcc_extreme_pairs<%s, %s, %s> %s;", storage_type(reduction->pair_dtype),
             node->op == OP_MIN ? "false" : "true", reduction->of_magnitudes ? "true" : "false", loops->pairs[i]);
    }
}

void emit_pass(Writer *w, Loops *loops, int pass, const char *while_loading) {
    bool *roots = no_exprs(w), *by_row = no_exprs(w), any = false, copies = false;
    mark_pass(w->plan, w->body, pass, roots);
    for (int i = 0; i < w->body->exprs.count; i++) {
        any |= by_row[i] = w->body->needed_in[i] >> pass & 1;
        by_row[i] &= level_of(w, i) <= LEVEL_ROW;
    }
    define_needed(w, by_row, LEVEL_ROW);
    Steps runs[2];
    int count = any ? runs_of_steps(w->tiling, runs) : 0;
    for (int i = 0; i < count; i++) copies |= emit_early_loads(w, loops, pass, runs[i]);
    if (w->tiling->prefetches) emit_prefetches(w, pass);
    if (while_loading) line(w, "%s", while_loading);
    if (copies) line(w, "tcc_commit_copies(), tcc_await_copies<0>();");
    declare_pairs(w, loops, pass);
    for (int i = 0; i < count; i++) emit_steps(w, loops, roots, pass, runs[i]);
    for (int i = 0; i < w->body->reductions.count; i++)
        if (loops->pairs[i]) line(w, "%s = %s.merge(%s.total());", w->totals[i], w->totals[i], loops->pairs[i]);
    loops->pairs = NULL;
}

void declare_held_rows(Writer *w, Loops *loops) {
    const Tiling *t = w->tiling;
    int64_t at = t->cache_at;
    /* The widest first, so that each stays aligned. */
    for (int bytes = 8; bytes; bytes /= 2) {
        for (int i = 0; i < w->body->exprs.count; i++) {
            const Expr *expr = &w->body->exprs.items[i];
            if (!w->body->held[i] || dtype_bytes(held_dtype(expr)) != bytes) continue;
            loops->holders[i] = new_name(w, phrase(w, "%s_row", plan_node(w->plan, expr->origin)->name));
            line(w, "tcc_held_row<%s, %d, %d, %d> %s = {%s, {}};", storage_type(held_dtype(expr)), t->width,
                 t->register_steps, tiling_threads(t), loops->holders[i],
                 t->shared_steps ? phrase(w, "tcc_shared() + %lld", LL(at)) : "nullptr");
            at += (int64_t)t->shared_steps * tiling_threads(t) * t->width * bytes;
        }
    }
}
