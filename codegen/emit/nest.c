/* The loops of a tiled nest:
 *
 *   for each tile of rows that the block takes      transposed loads, into shared memory
 *     for each of the thread's rows in the tile
 *       for each pass over the row                  then the row's totals, across its threads
 *         for each of the thread's vectors          vector loads; the lanes; vector stores
 *                                                   transposed stores, out of shared memory
 *
 * row.c, pass.c and vector.c have the inner three, and finish.c what follows the loops. */
#include "codegen/emit/writer.h"

static const char *first_in_row(Writer *w) { return w->live ? phrase(w, "%s && across == 0", w->live) : "across == 0"; }

static void emit_row_results(Writer *w, const Loops *loops) {
    const Tiling *t = w->tiling;
    const char *first = first_in_row(w);
    emit_stores(w, SPAN_ROW, false, t->column_groups > 1 ? phrase(w, "%s && first_column == 0", first) : first);
    if (t->finish[SPAN_ROW] == FINISH_DIRECT) {
        emit_stores(w, SPAN_ROW, true, first);
    } else if (t->finish[SPAN_ROW]) {
        open_block(w, "if (%s)", first);
        emit_part(w, loops->scratch, SPAN_ROW, t->rows.size > 1 ? "row" : "0",
                  phrase(w, "first_column / %lld", LL(tile_columns(t))));
        close_block(w);
    }
    bool *addends = no_exprs(w), any = false;
    FOR_EACH (reduction, w->body->reductions) {
        if (reduction->domain == SPAN_ROW) mark_addend(reduction, addends);
        any |= reduction->domain == SPAN_ROW;
    }
    if (!any) return;
    define_needed(w, addends, LEVEL_ROW);
    open_block(w, "if (%s)", first);
    emit_addends(w, loops, SPAN_ROW, 0);
    close_block(w);
}

static void emit_row(Writer *w, Loops *loops) {
    emit_passes(w, loops);
    emit_row_results(w, loops);
}

static bool runs_down_tile(const Writer *w, const Index *offset, int depth) {
    const Tiling *t = w->tiling;
    if (!t->tile_in_row)
        return t->rows.size % depth == 0 && index_lanes(offset, VAR_ROW, depth, w->known) == LANES_CONSECUTIVE;
    int unaligned = offset->constant % depth != 0;
    FOR_EACH_OF (term, offset->terms, offset->count) {
        unaligned += term->factor % depth != 0;
        if (term->factor == 1 && (term->atom->high + 1) % depth) return false;
    }
    return unaligned == 1;
}

/* How many neighbouring lines one access of a transposed tensor can take. */
static int tile_depth(const Writer *w, const Index *offset, Dtype dtype) {
    int depth = (int)gcd64(16 / dtype_bytes(dtype), tile_lines(w->tiling));
    while (depth > 1 && !runs_down_tile(w, offset, depth)) depth /= 2;
    return depth;
}

static const char *declare_tile(Writer *w, int node, const Index *offset, int *at) {
    const Node *tensor = plan_node(w->plan, node);
    const char *name = new_name(w, phrase(w, "%s_tile", tensor->name));
    line(w, "const tcc_tile<%s, %lld, %d, %d, %d> %s = {tcc_shared() + %d};", storage_type(tensor->dtype),
         LL(tile_lines(w->tiling)), tile_pitch(w->tiling), w->tiling->width, tile_depth(w, offset, tensor->dtype), name,
         *at);
    *at += tile_bytes(w->tiling, dtype_bytes(tensor->dtype));
    return name;
}

/* Between a tile and memory, with neighbouring threads on neighbouring lines. */
static void emit_transposition(Writer *w, const char *tile, int node, const Index *offset, bool stores) {
    const Tiling *t = w->tiling;
    int depth = tile_depth(w, offset, plan_node(w->plan, node)->dtype), groups = (int)tile_lines(t) / depth;
    int64_t columns = line_length(t), segments = t->columns.size / t->segment;
    const char *down = phrase(w, "i %% %d * %d", groups, depth);
    line(w, "#pragma unroll 4");
    open_block(w, "for (unsigned i = threadIdx.x; i < %lld; i += %d)", LL(groups * columns), tiling_threads(t));
    if (t->tile_in_row)
        line(w, "const %s row = first_row + %s / %lld, column = %s %% %lld * %lld + i / %d;", w->index_type, down,
             LL(segments), down, LL(segments), LL(columns), groups);
    else
        line(w, "const %s row = first_row + %s, column = %si / %d;", w->index_type, down,
             t->column_groups > 1 ? "first_column + " : "", groups);
    if (t->rows.size % t->tile_rows) line(w, "if (row >= %lld) continue;", LL(t->rows.size));
    if (t->columns.size % columns) line(w, "if (column >= %lld) continue;", LL(t->columns.size));
    const char *pointer = node_parameter(w, node, stores);
    const char *address = phrase(w, "&%s[%s]", pointer, index_text(w, offset, "column"));
    const char *in_tile = phrase(w, "%s, i / %d", down, groups);
    if (stores)
        line(w, "tcc_store(%s, %s.take_column(%s));", address, tile, in_tile);
    else
        line(w, "%s.put_column(%s, tcc_load<%d>(%s));", tile, in_tile, depth, address);
    close_block(w);
}

static bool is_tiled_load(const Writer *w, int i) {
    return w->body->exprs.items[i].transposed && w->body->needed_in[i];
}

static bool is_one_row(const Tiling *t) { return t->rows.size == 1 && t->tile_rows == 1; }

static void emit_rows_of_tile(Writer *w, Loops *loops) {
    const Tiling *t = w->tiling;
    bool *scope = save_scope(w), repeats = t->tile_rows > t->rows_at_once;
    const char *down = t->rows_at_once > 1 ? phrase(w, "threadIdx.x / %d", t->row_threads) : "0";
    if (repeats) {
        if (!t->whole_rows) line(w, "#pragma unroll");
        open_block(w, "for (unsigned turn = 0; turn < %d; turn++)", t->tile_rows / t->rows_at_once);
        down = phrase(w, "turn * %d + %s", t->rows_at_once, down);
    }
    if (t->tile_loop >= 0) {
        line(w, "[[maybe_unused]] const unsigned row_in_tile = %s;", down);
        down = "row_in_tile";
    }
    if (!is_one_row(t))
        line(w, "[[maybe_unused]] const %s row = first_row%s;", w->index_type,
             t->tile_rows > 1 || t->tile_loop >= 0 ? phrase(w, " + %s", down) : "");
    if (t->rows.size % t->tile_rows) {
        line(w, "const bool live = row < %lld;", LL(t->rows.size));
        w->live = "live";
    }
    emit_row(w, loops);
    w->live = NULL;
    if (repeats) close_block(w);
    restore_scope(w, scope);
}

/* The first row, or column, that lies beyond the slots in use. */
static const char *end_of_used(Writer *w, const UsedRows *used) {
    int64_t size = used->by_columns ? w->tiling->columns.size : w->tiling->rows.size, common = gcd64(size, used->slots);
    const char *end = phrase(w, "(%s)tcc_get(&%s[%lld])", common < used->slots ? "uint64_t" : w->index_type,
                             node_parameter(w, used->route, false), LL(used->end_at));
    if (size > common) end = phrase(w, "%s * %lld", end, LL(size / common));
    if (common < used->slots)
        end = phrase(w, "(%s + %lld) / %lld", end, LL(used->slots / common - 1), LL(used->slots / common));
    return end;
}

static void emit_tiles(Writer *w, Loops *loops, const char *row_group, const UsedRows *used) {
    const Tiling *t = w->tiling;
    const Body *body = w->body;
    int at = t->tiles_at, loads = 0, stores = 0;
    for (int i = 0; i < body->exprs.count; i++)
        if (is_tiled_load(w, i) && ++loads)
            loops->holders[i] = declare_tile(w, body->exprs.items[i].node, body->exprs.items[i].index, &at);
    for (int i = 0; i < body->stores.count; i++)
        if (body->stores.items[i].transposed && ++stores)
            loops->tiles[i] = declare_tile(w, body->stores.items[i].node, body->stores.items[i].offset, &at);

    bool repeats = takes_several_tiles(t);
    const char *first = t->row_groups > 1 ? multiple_of(w, row_group, t->tile_rows) : "0";
    bool stops_rows = used->route && !used->by_columns;
    if (used->route) line(w, "const %s used = %s;", w->index_type, end_of_used(w, used));
    if (used->route && used->by_columns) line(w, "if (first_column >= used) return;");
    if (repeats)
        open_block(w, "for (%s first_row = %s; first_row < %s; first_row += %lld)", w->index_type, first,
                   stops_rows ? "used" : phrase(w, "%lld", LL(t->rows.size)), LL(t->row_groups * t->tile_rows));
    else if (!is_one_row(t))
        line(w, "const %s first_row = %s;", w->index_type, first);
    if (stops_rows && !repeats) line(w, "if (first_row >= used) return;");
    for (int i = 0; i < body->exprs.count; i++)
        if (is_tiled_load(w, i))
            emit_transposition(w, loops->holders[i], body->exprs.items[i].node, body->exprs.items[i].index, false);
    if (loads) line(w, "tcc_sync_block();");
    emit_rows_of_tile(w, loops);
    if (stores) line(w, "tcc_sync_block();");
    for (int i = 0; i < body->stores.count; i++)
        if (loops->tiles[i])
            emit_transposition(w, loops->tiles[i], body->stores.items[i].node, body->stores.items[i].offset, true);
    if ((loads || stores) && repeats) line(w, "tcc_sync_block();");
    if (repeats) close_block(w);
}

/* Every block reads all the indices, and applies the rows whose target it owns. */
static void emit_rows_in_order(Writer *w, Loops *loops, const char *row_group) {
    const Tiling *t = w->tiling;
    bool *scope = save_scope(w);
    open_block(w, "for (%s row = 0; row < %lld; row++)", w->index_type, LL(t->rows.size));
    if (t->row_groups > 1) {
        bool *owner = no_exprs(w);
        owner[w->body->owner] = true;
        define_needed(w, owner, LEVEL_ROW);
        line(w, "if ((unsigned)%s %% %lld != %s) continue;", expr_text(w, w->body->owner), LL(t->row_groups),
             row_group);
    }
    emit_row(w, loops);
    close_block(w);
    restore_scope(w, scope);
}

/* What no row or column changes, and no total either. */
static void define_invariants(Writer *w) {
    bool *invariant = no_exprs(w);
    for (int i = 0; i < w->body->exprs.count; i++)
        invariant[i] = w->body->needed_in[i] && level_of(w, i) == LEVEL_KERNEL;
    define_needed(w, invariant, LEVEL_KERNEL);
}

void emit_nest(Writer *w, const Nest *nest, const Scratch *scratch, const char *block) {
    begin_nest(w, nest);
    const Tiling *t = w->tiling;
    Loops loops = {scratch, arena_array(w->arena, const char *, w->body->exprs.count), .first_result = -1};
    loops.tiles = arena_array(w->arena, const char *, w->body->stores.count);
    line(w, "[[maybe_unused]] const unsigned across = threadIdx.x%s;",
         t->cluster            ? phrase(w, " + %s %% %d * %d", block, t->cluster, tiling_threads(t))
         : t->rows_at_once > 1 ? phrase(w, " %% %d", t->row_threads)
                               : "");
    int64_t on_a_row = t->column_groups * blocks_on_a_row(t);
    const char *row_group = on_a_row > 1 ? phrase(w, "(%s / %lld)", block, LL(on_a_row)) : block;
    if (t->column_groups > 1) {
        const char *group = t->row_groups > 1 ? phrase(w, "(%s %% %lld)", block, LL(t->column_groups)) : block;
        line(w, "const %s first_column = %s;", w->index_type, multiple_of(w, group, tile_columns(t)));
    }
    if (w->reads_peers) line(w, "tcc_peers_arrive(peers);");
    /* No sooner, or the next kernel's waiting blocks could starve a collective that a peer is waiting for. */
    if (w->reads_peers && w->awaits) line(w, "tcc_release_successor();");
    define_invariants(w);
    emit_stores(w, SPAN_SCALAR, false, phrase(w, "%s == 0 && threadIdx.x == 0", block));
    declare_accumulators(w, SPAN_COLUMN);
    declare_accumulators(w, SPAN_SCALAR);
    if (t->in_order)
        emit_rows_in_order(w, &loops, row_group);
    else
        emit_tiles(w, &loops, row_group, &nest->used);
    emit_totals_across_rows(w, scratch, t->cluster ? row_group : block);
    if (w->reads_peers) line(w, "tcc_peers_leave(peers);");
    if ((t->partial_bytes || t->key_bytes) && !t->second_launch) emit_second_stage(w, scratch, false);
}
