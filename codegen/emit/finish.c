/* What follows a nest's loops: the totals that span blocks. Each block first reduces its own threads' totals. If it
 * has seen all of a result it finishes it; if not it leaves its part, and the last block to arrive or a second launch
 * combines the parts in a fixed order. */
#include "codegen/emit/writer.h"

enum { WARP = 32 };

static bool is_stored_here(const Writer *w, const Store *store, Span span, bool after_totals) {
    return store->span == span && (span == SPAN_COLUMN || w->body->exprs.items[store->value].pass > 0) == after_totals;
}

void emit_stores(Writer *w, Span span, bool after_totals, const char *condition) {
    bool *needed = no_exprs(w), any = false;
    FOR_EACH (store, w->body->stores) {
        if (!is_stored_here(w, store, span, after_totals)) continue;
        mark_store(w->plan, w->body, store, needed);
        any = true;
    }
    if (!any) return;
    bool *scope = save_scope(w);
    const char *live = w->live;
    w->live = NULL;
    if (condition) open_block(w, "if (%s)", condition);
    define_needed(w, needed, LEVEL_LANE);
    FOR_EACH (store, w->body->stores)
        if (is_stored_here(w, store, span, after_totals)) put_element(w, store, "column");
    if (condition) close_block(w);
    w->live = live;
    restore_scope(w, scope);
}

static int64_t partial_words(const Writer *w, const Reduction *reduction) {
    return accumulator_words(w->plan, reduction->node) * span_elements(w->tiling, reduction->span) *
           span_parts(w->tiling, reduction->span);
}

/* The start of a reduction's partials or keys. The nest's first counter counts its blocks. */
static const char *scratch_of(Writer *w, const Scratch *scratch, const Reduction *reduction, bool written) {
    const Tiling *t = w->tiling;
    Finish finish = t->finish[reduction->span];
    int64_t at = finish == FINISH_ATOMICS ? scratch->counters_at + WARP : scratch->partials_at;
    for (const Reduction *other = w->body->reductions.items; other < reduction; other++)
        if (t->finish[other->span] == finish)
            at += finish == FINISH_ATOMICS ? span_elements(t, other->span) : partial_words(w, other);
    const char *pointer = buffer_parameter(
        w, finish == FINISH_ATOMICS ? scratch->counters_buffer : scratch->partials_buffer, "uint32_t", written);
    return at ? phrase(w, "%s + %lld", pointer, LL(at)) : pointer;
}

void emit_part(Writer *w, const Scratch *scratch, Span span, const char *element, const char *part) {
    int64_t elements = span_elements(w->tiling, span);
    for (int i = 0; i < w->body->reductions.count; i++) {
        const Reduction *reduction = &w->body->reductions.items[i];
        if (reduction->span != span) continue;
        const char *start = scratch_of(w, scratch, reduction, true);
        if (w->tiling->finish[span] == FINISH_ATOMICS)
            line(w, "tcc_atomic_max(%s + %s, %s.key());", start, element, w->totals[i]);
        else
            line(w, "tcc_put_words<TCC_GLOBAL>(%s + %s%s, %lld, %s);", start, multiple_of(w, part, elements),
                 elements > 1 ? phrase(w, " + %s", element) : "", LL(elements * span_parts(w->tiling, span)),
                 w->totals[i]);
    }
}

/* Through shared memory, as [word][row of threads][step][lane][thread], so that each thread then takes whole columns.
 */
static void emit_column_totals(Writer *w, const Scratch *scratch, const char *block) {
    const Tiling *t = w->tiling;
    int64_t pitch = t->row_threads + (t->width > 1 ? WARP / t->width : 0), layer = t->steps * t->width * pitch;
    int64_t plane = layer * t->rows_at_once, at = 0;
    line(w, "tcc_sync_block();");
    line(w, "#pragma unroll");
    open_block(w, "for (unsigned i = 0; i < %lld; i++)", LL(t->steps * t->width));
    line(w, "uint32_t *const slot = tcc_scratch() + threadIdx.x / %d * %lld + i * %lld + across;", t->row_threads,
         LL(layer), LL(pitch));
    for (int i = 0; i < w->body->reductions.count; i++) {
        if (w->body->reductions.items[i].span != SPAN_COLUMN) continue;
        line(w, "tcc_put_words<TCC_SHARED>(slot + %lld, %lld, %s[i / %d][i %% %d]);", LL(at), LL(plane), w->totals[i],
             t->width, t->width);
        at += plane * accumulator_words(w->plan, w->body->reductions.items[i].node);
    }
    close_block(w);
    line(w, "tcc_sync_block();");

    open_block(w, "for (unsigned i = threadIdx.x; i < %lld; i += %d)", LL(tile_columns(t)), tiling_threads(t));
    line(w, "const %s column = %si;", w->index_type, t->column_groups > 1 ? "first_column + " : "");
    line(w, "if (column >= %lld) break;", LL(t->columns.size));
    line(w, "const uint32_t *const slot = tcc_scratch() + (i / %d * %d + i %% %d) * %lld + i / %d %% %d;",
         t->row_threads * t->width, t->width, t->width, LL(pitch), t->width, t->row_threads);
    at = 0;
    for (int i = 0; i < w->body->reductions.count; i++) {
        int node = w->body->reductions.items[i].node;
        if (w->body->reductions.items[i].span != SPAN_COLUMN) continue;
        const char *type = accumulator_type(w, node),
                   *total = w->totals[i] = new_name(w, phrase(w, "%s_column", plan_node(w->plan, node)->name));
        line(w, "%s %s;", type, total);
        line(w, "for (unsigned down = 0; down < %d; down++)", t->rows_at_once);
        line(w, "    %s = %s.merge(tcc_get_words<TCC_SHARED, %s>(slot + %lld + down * %lld, %lld));", total, total,
             type, LL(at), LL(layer), LL(plane));
        at += plane * accumulator_words(w->plan, node);
    }
    if (t->finish[SPAN_COLUMN] == FINISH_DIRECT)
        emit_stores(w, SPAN_COLUMN, true, NULL);
    else
        emit_part(w, scratch, SPAN_COLUMN, "column",
                  t->column_groups > 1 ? phrase(w, "(%s / %lld)", block, LL(t->column_groups)) : block);
    close_block(w);
}

/* Into the first thread of the block, or of the cluster, whose other blocks are then done. */
static void gather_scalar_totals(Writer *w) {
    const Tiling *t = w->tiling;
    Text in_cluster = {.arena = w->arena};
    for (int i = 0; i < w->body->reductions.count; i++) {
        const Reduction *reduction = &w->body->reductions.items[i];
        if (reduction->span != SPAN_SCALAR || (reduction->domain == SPAN_ROW && t->rows_at_once == 1)) continue;
        if (t->cluster)
            text_printf(&in_cluster, ", %s", w->totals[i]);
        else
            line(w, "%s = tcc_reduce_row<%d, %d>(%s);", w->totals[i], tiling_threads(t), tiling_threads(t),
                 w->totals[i]);
    }
    if (in_cluster.length) emit_meeting(w, in_cluster.data, t->words[SPAN_ROW]);
    if (t->cluster) line(w, "if (across >= %d) return;", tiling_threads(t));
}

void emit_totals_across_rows(Writer *w, const Scratch *scratch, const char *block) {
    const Tiling *t = w->tiling;
    if (t->finish[SPAN_SCALAR]) {
        gather_scalar_totals(w);
        open_block(w, "if (threadIdx.x == 0)");
        if (t->finish[SPAN_SCALAR] == FINISH_DIRECT)
            emit_stores(w, SPAN_SCALAR, true, NULL);
        else
            emit_part(w, scratch, SPAN_SCALAR, "0", block);
        close_block(w);
    }
    if (t->finish[SPAN_COLUMN]) emit_column_totals(w, scratch, block);
}

/* The results that a block combines at once; its other threads share out their parts. */
static int stage_width(const Tiling *t, Span span) {
    int width = tiling_threads(t);
    if (t->finish[span] == FINISH_ATOMICS) return width;
    while (width > 1 && (width / 2 >= span_elements(t, span) ||
                         (width > WARP && tiling_threads(t) / width * 4 < span_parts(t, span))))
        width /= 2;
    return width;
}

int64_t second_stage_blocks(const Tiling *t) {
    int64_t blocks = 1;
    for (Span span = 0; span < (Span)REDUCED_SPANS; span++)
        if (t->finish[span] > FINISH_DIRECT)
            blocks = max64(blocks, ceil_div(span_elements(t, span), stage_width(t, span)));
    return blocks;
}

static void emit_combination(Writer *w, const Scratch *scratch, Span span, bool own_launch) {
    const Tiling *t = w->tiling;
    const char *element = span == SPAN_COLUMN ? "column" : "row";
    int width = stage_width(t, span);
    int64_t elements = span_elements(t, span);
    open_block(w, "for (%s first = %s; first < %lld; first += %lld)", w->index_type,
               own_launch ? multiple_of(w, "blockIdx.x", width) : "0", LL(elements),
               LL(width * (own_launch ? second_stage_blocks(t) : 1)));
    line(w, "const %s %s = first + threadIdx.x %% %d;", w->index_type, element, width);
    if (t->finish[span] == FINISH_ATOMICS) line(w, "if (%s >= %lld) break;", element, LL(elements));
    for (int i = 0; i < w->body->reductions.count; i++) {
        const Reduction *reduction = &w->body->reductions.items[i];
        if (reduction->span != span) continue;
        const char *type = accumulator_type(w, reduction->node),
                   *start = scratch_of(w, scratch, reduction, t->finish[span] == FINISH_ATOMICS);
        w->totals[i] = new_name(w, phrase(w, "%s_whole", plan_node(w->plan, reduction->node)->name));
        if (t->finish[span] == FINISH_ATOMICS)
            line(w, "const auto %s = tcc_take_key<%s>(%s + %s);", w->totals[i], type, start, element);
        else
            line(w, "const auto %s = tcc_reduce_partials<%d, %d, %s>(%s, %s, %lld, %lld);", w->totals[i], width,
                 tiling_threads(t), type, start, element, LL(elements), LL(span_parts(t, span)));
    }
    emit_stores(w, span, true, phrase(w, "threadIdx.x < %d && %s < %lld", width, element, LL(elements)));
    close_block(w);
}

void emit_second_stage(Writer *w, const Scratch *scratch, bool own_launch) {
    const Tiling *t = w->tiling;
    if (!own_launch) {
        const char *counters = buffer_parameter(w, scratch->counters_buffer, "uint32_t", true);
        line(w, "if (!tcc_is_last_block(&%s[%lld], %lld)) return;", counters, LL(scratch->counters_at),
             LL(span_parts(t, SPAN_SCALAR)));
    }
    for (Span span = 0; span < (Span)REDUCED_SPANS; span++)
        if (t->finish[span] > FINISH_DIRECT) emit_combination(w, scratch, span, own_launch);
}
