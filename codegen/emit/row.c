/* The passes over one row, and between them the meetings at which its threads combine their totals. A total waits for
 * the last meeting before it is needed, so that several share a barrier. */
#include "codegen/emit/writer.h"

enum { WARP = 32, NO_PASS = -1 };

static bool finds_peak(const Writer *w, const Reduction *reduction) {
    return reduction->two_passes && plan_node(w->plan, reduction->node)->op == OP_MAX_SUM_EXP;
}

/* Otherwise each thread's second pass goes by its own elements' maximum. */
static bool shares_peak(const Writer *w, const Reduction *reduction) {
    return finds_peak(w, reduction) && !w->tiling->cluster;
}

static const char *first_pass_type(Writer *w, const Reduction *reduction) {
    if (!reduction->two_passes) return accumulator_type(w, reduction->node);
    if (finds_peak(w, reduction)) return "tcc_maximum<float>";
    return dtype_is_half(held_dtype(&w->body->exprs.items[reduction->value])) ? "tcc_mean<false>" : "tcc_mean<true>";
}

static const char *second_pass_type(Writer *w, const Reduction *reduction) {
    const Tiling *t = w->tiling;
    if (finds_peak(w, reduction)) return shares_peak(w, reduction) ? "tcc_below_row_peak" : "tcc_below_own_peak";
    if (reduction->mask != NO_EXPR || t->columns.size != tile_columns(t)) return "tcc_about_own_mean<tcc_welford>";
    return phrase(w, "tcc_about_own_mean<tcc_even_welford<%lld, %d>>", LL(t->steps * t->width), t->row_threads);
}

void declare_accumulators(Writer *w, Span span) {
    for (int i = 0; i < w->body->reductions.count; i++) {
        if (w->body->reductions.items[i].span != span) continue;
        const char *shape = span == SPAN_COLUMN ? phrase(w, "[%lld][%d]", LL(w->tiling->steps), w->tiling->width) : "";
        if (span == SPAN_STRIPE) shape = phrase(w, "[%d]", w->tiling->width);
        line(w, "%s %s%s;", first_pass_type(w, &w->body->reductions.items[i]), w->totals[i], shape);
    }
}

static void begin_second_passes(Writer *w, int pass) {
    for (int i = 0; i < w->body->reductions.count; i++) {
        const Reduction *reduction = &w->body->reductions.items[i];
        if (!reduction->two_passes || reduction_pass(w->body, reduction) + 1 != pass) continue;
        const char *centre = w->totals[i];
        w->totals[i] = new_name(w, phrase(w, "%s_spread", plan_node(w->plan, reduction->node)->name));
        line(w, "auto %s = %s::after(%s);", w->totals[i], second_pass_type(w, reduction), centre);
    }
}

static bool meets_for_peak(const Writer *w, const Reduction *reduction, int pass) {
    return shares_peak(w, reduction) && reduction_pass(w->body, reduction) == pass;
}

/* Sets, for each total over a row, the pass after which it is combined. Returns the number of meetings. */
static int plan_meetings(const Writer *w, int *after) {
    const Body *body = w->body;
    int count = 0;
    for (int i = 0; i < body->reductions.count; i++) after[i] = NO_PASS;
    for (int pass = 0; pass < body->passes; pass++) {
        bool meets = false;
        for (int i = 0; i < body->reductions.count; i++) {
            const Reduction *reduction = &body->reductions.items[i];
            bool is_due = pass == body->passes - 1 || body->needed_in[reduction->total] >> (pass + 1) & 1;
            meets |=
                reduction->span == SPAN_ROW && after[i] == NO_PASS && (is_due || meets_for_peak(w, reduction, pass));
        }
        for (int i = 0; meets && i < body->reductions.count; i++) {
            const Reduction *reduction = &body->reductions.items[i];
            bool is_ready = reduction_pass(body, reduction) + reduction->two_passes <= pass;
            if (reduction->span == SPAN_ROW && after[i] == NO_PASS && is_ready) after[i] = pass;
        }
        count += meets;
    }
    return count;
}

void emit_meeting(Writer *w, const char *totals, int words_before) {
    const Tiling *t = w->tiling;
    int at = t->totals_at + 4 * words_before * (t->row_threads * t->rows_at_once / WARP);
    line(w, "%s<%d, %d>(%s%s);", t->cluster ? "tcc_reduce_cluster" : "tcc_reduce_together", t->row_threads,
         tiling_threads(t), t->row_threads > WARP ? phrase(w, "(uint32_t *)(tcc_shared() + %d)", at) : "nullptr",
         totals);
}

/* Returns the words of room that its meeting took. */
static int combine_totals(Writer *w, const int *after, int pass, int words_before) {
    const Tiling *t = w->tiling;
    Text totals = {.arena = w->arena};
    int words = 0;
    for (int i = 0; i < w->body->reductions.count; i++) {
        const Reduction *reduction = &w->body->reductions.items[i];
        if (reduction->span == SPAN_STRIPE && reduction_pass(w->body, reduction) == pass)
            line(w, "tcc_reduce_stripes<%d, %d, %d>(%s);", segment_threads(t), t->row_threads, tiling_threads(t),
                 w->totals[i]);
        if (after[i] != pass && !meets_for_peak(w, reduction, pass)) continue;
        text_printf(&totals, ", %s%s", w->totals[i], reduction->two_passes && after[i] == pass ? ".part" : "");
        words += shares_peak(w, reduction) ? 1 : accumulator_words(w->plan, reduction->node);
    }
    if (words && t->row_threads > 1) emit_meeting(w, totals.data, words_before);
    return words;
}

/* Each meeting has room of its own. Before the next row's, a barrier must come between: another meeting's will do. */
static const char *barrier_before(const Writer *w, int meetings) {
    const Tiling *t = w->tiling;
    bool reuses = meetings == 1 && (takes_several_tiles(t) || t->tile_rows > t->rows_at_once);
    if (t->cluster) return reuses ? "tcc_prepare_cluster<true>();" : "tcc_prepare_cluster<false>();";
    return reuses && t->row_threads > WARP ? "tcc_sync_block();" : NULL;
}

void emit_passes(Writer *w, Loops *loops) {
    int *after = arena_array(w->arena, int, w->body->reductions.count), meetings = plan_meetings(w, after), words = 0;
    declare_accumulators(w, SPAN_ROW);
    declare_accumulators(w, SPAN_STRIPE);
    declare_held_rows(w, loops);
    for (int pass = 0; pass < w->body->passes; pass++) {
        begin_second_passes(w, pass);
        emit_pass(w, loops, pass, pass ? NULL : barrier_before(w, meetings));
        words += combine_totals(w, after, pass, words);
    }
}
