/* The problem that tcc_thin_matmul.cuh is instantiated with. unpack.c writes its weights' part. */
#include "codegen/thin/thin.h"

enum { KEPT_BYTES = 8 }; /* for each value */

typedef struct {
    Writer w;
    const ThinMatmul *thin;
    ThinGeometry g;
    Body *x;
    Tiling tiling; /* only its width */
    bool *kept;    /* for each expression of x: it follows from a token's totals, and waits in shared memory */
    int kept_count;
} Problem;

/* x is a load of 16 aligned bytes at a time. */
static const Expr *plain_x(const Problem *p) {
    const Store *store = p->x->stores.items;
    const Expr *value = &p->x->exprs.items[store->value];
    bool is_plain = value->kind == EXPR_LOAD && value->dtype == plan_node(p->w.plan, store->node)->dtype &&
                    value->args[0] == NO_EXPR && p->tiling.width * dtype_bytes(value->dtype) == 16;
    return is_plain && !p->x->reductions.count && is_vector_access(p->x, value->index, NO_EXPR, p->tiling.width) ? value
                                                                                                                 : NULL;
}

static void find_kept(Problem *p) {
    Writer *w = &p->w;
    bool *known = arena_array(w->arena, bool, p->x->exprs.count);
    p->kept = arena_array(w->arena, bool, p->x->exprs.count);
    for (int i = 0; i < p->x->exprs.count; i++) {
        const Expr *expr = &p->x->exprs.items[i];
        known[i] = expr->pass && !(expr->variables >> VAR_COLUMN & 1) && expr->kind != EXPR_FOLD;
    }
    mark_store(w->plan, p->x, p->x->stores.items, p->kept);
    mark_needed(p->x, p->kept, known);
    for (int i = 0; i < p->x->exprs.count; i++) p->kept_count += p->kept[i] &= known[i];
}

static void emit_totals(Problem *p) {
    Writer *w = &p->w;
    const Body *x = p->x;
    Body addends = *x;
    addends.stores.count = 0;
    begin_body(w, &addends, 0);
    line(w, "TCC_METHOD void take_totals([[maybe_unused]] unsigned token, unsigned across, bool keeps, char *kept) "
            "const {");
    w->depth++;
    line(w, "[[maybe_unused]] const %s row = token;", w->index_type);
    for (int i = 0; i < x->reductions.count; i++)
        line(w, "%s %s;", accumulator_type(w, x->reductions.items[i].node), w->totals[i]);
    for (int pass = 0; pass < x->passes; pass++) {
        bool *roots = no_exprs(w), any = false;
        FOR_EACH (reduction, x->reductions) any |= reduction_pass(x, reduction) == pass;
        if (!any) continue;
        mark_pass(w->plan, &addends, pass, roots);
        define_needed(w, roots, LEVEL_ROW);
        bool *scope = save_scope(w);
        line(w, "#pragma unroll 4");
        open_block(w, "for (%s column = across * x_width; column < depth; column += token_threads * x_width)",
                   w->index_type);
        emit_vector(w, &(Loops){.first_result = -1}, roots, pass);
        close_block(w);
        restore_scope(w, scope);
        for (int i = 0; i < x->reductions.count; i++)
            if (reduction_pass(x, &x->reductions.items[i]) == pass)
                line(w, "%s = tcc_reduce_row<token_threads, 32 * warps>(%s);", w->totals[i], w->totals[i]);
    }
    define_needed(w, p->kept, LEVEL_ROW);
    for (int i = 0, at = 0; i < x->exprs.count; i++)
        if (p->kept[i])
            line(w, "if (keeps) tcc_put_shared((%s *)(kept + %d), %s);", compute_type(x->exprs.items[i].dtype),
                 KEPT_BYTES * at++, expr_text(w, i));
    close_block(w);
}

static void emit_x(Problem *p) {
    Writer *w = &p->w;
    const Expr *plain = plain_x(p);
    w->tiling = &p->tiling;
    if (p->kept_count) emit_totals(p);
    Body elements = *p->x;
    elements.reductions.count = 0;
    begin_body(w, &elements, 0);
    const char *place = phrase(w, "[[maybe_unused]] %s row, [[maybe_unused]] %s column", w->index_type, w->index_type);
    bool *roots = no_exprs(w);
    if (plain) {
        open_block(w, "TCC_METHOD const T *x_address(%s) const", place);
        mark_index(plain->index, roots);
        define_needed(w, roots, LEVEL_LANE);
        const char *pointer = node_parameter(w, plain->node, false);
        line(w, "return &%s[%s];", pointer, index_text(w, plain->index, "column"));
        close_block(w);
        return;
    }
    line(w, "TCC_METHOD void x(%s, [[maybe_unused]] const char *kept,", place);
    open_block(w, "                  tcc_pack<T, x_width> (&results)[1]) const");
    for (int i = 0, at = 0; i < elements.exprs.count; i++) {
        if (!(w->known[i] = p->kept[i])) continue;
        const char *type = compute_type(elements.exprs.items[i].dtype);
        w->names[i] = new_name(w, plan_node(w->plan, elements.exprs.items[i].origin)->name);
        line(w, "const %s %s = tcc_get_shared((const %s *)(kept + %d));", type, w->names[i], type, KEPT_BYTES * at++);
    }
    mark_store(w->plan, &elements, elements.stores.items, roots);
    emit_vector(w, &(Loops){.first_result = 0}, roots, store_pass(w->plan, &elements, elements.stores.items));
    close_block(w);
}

/* Returns the block's number within the part. */
static const char *open_part(Problem *p, const Part *part) {
    int64_t first = 0;
    for (const Part *earlier = p->thin->parts.items; earlier < part; earlier++)
        first += part_blocks(earlier, p->g.tiles);
    bool is_last = part + 1 == p->thin->parts.items + p->thin->parts.count;
    if (!is_last) open_block(&p->w, "if (block < %lld)", LL(first + part_blocks(part, p->g.tiles)));
    return first ? phrase(&p->w, "(block - %lld)", LL(first)) : "block";
}

static void close_part(Problem *p) {
    if (p->w.depth > 2) close_block(&p->w);
}

static const char *column_text(Problem *p, const Part *part, const char *block) {
    int units = 8 * p->g.tiles;
    return is_paired(part) ? phrase(&p->w, "%s * %d + unit", block, units)
                           : phrase(&p->w, "%s * %d + side * %d + unit", block, 2 * units, units);
}

static bool is_ragged(const Problem *p, const Part *part) {
    return part_units(part) % ((is_paired(part) ? 8 : 16) * (int64_t)p->g.tiles);
}

static const char *source_text(Problem *p, const Weights *weights, const Range *range, const char *row) {
    Writer *w = &p->w;
    Text text = {.arena = w->arena};
    FOR_EACH (stream, weights[range->product].streams) {
        text_add(&text, node_parameter(w, stream->node, false));
        text_printf(&text, stream->offset ? " + %lld, " : ", ", LL(stream->offset));
    }
    return phrase(w, range->first ? "{%s%s + %lld}" : "{%s%s}", text_string(&text), row, LL(range->first));
}

/* Past the end of a part, a lane takes its last rows again. */
static void emit_sources(Problem *p, const Weights *weights) {
    Writer *w = &p->w;
    open_block(w, "TCC_METHOD source source_of(unsigned block, unsigned side, unsigned unit) const");
    FOR_EACH (part, p->thin->parts) {
        const char *column = column_text(p, part, open_part(p, part)), *row = "column";
        if (is_ragged(p, part)) column = phrase(w, "min(%s, %lldu)", column, LL(part_units(part) - p->g.tiles));
        line(w, "const unsigned column = %s;", column);
        if (part->run) row = phrase(w, "column + (column / %lld + side) * %lld", LL(part->run), LL(part->run));
        if (part->range_count > 1) line(w, "if (side) return %s;", source_text(p, weights, &part->ranges[1], row));
        line(w, "return %s;", source_text(p, weights, &part->ranges[0], row));
        close_part(p);
    }
    close_block(w);
}

static void emit_part_of_finish(Problem *p, const Part *part, const char *block) {
    static const char *sides[] = {"sums[0]", "sums[1]"}, *own_side[] = {"sums[side]"};
    Writer *w = &p->w;
    const Body *body = build_epilogue(w->arena, w->plan, p->thin, part);
    begin_body(w, body, 0);
    w->totals = is_paired(part) ? sides : own_side;
    line(w, "[[maybe_unused]] const %s row = token;", w->index_type);
    if (!is_paired(part)) {
        line(w, "#pragma unroll");
        open_block(w, "for (unsigned side = 0; side < 2; side++)");
    }
    line(w, "[[maybe_unused]] const %s column = %s;", w->index_type, column_text(p, part, block));
    if (is_ragged(p, part)) line(w, "if (column >= %lld) return;", LL(part_units(part)));
    bool *needed = no_exprs(w);
    FOR_EACH (store, body->stores) mark_store(w->plan, body, store, needed);
    define_needed(w, needed, LEVEL_LANE);
    FOR_EACH (store, body->stores) put_element(w, store, "column");
    if (!is_paired(part)) close_block(w);
    if (w->depth > 2) line(w, "return;");
}

static void emit_finish(Problem *p) {
    open_block(&p->w,
               "TCC_METHOD void finish(unsigned block, unsigned token, unsigned unit, const float (&sums)[2]) const");
    FOR_EACH (part, p->thin->parts) {
        emit_part_of_finish(p, part, open_part(p, part));
        close_part(p);
    }
    close_block(&p->w);
}

void emit_thin_matmul(Emitter *e, Step *step) {
    Plan *plan = e->plan;
    const ThinMatmul *thin = step->thin;
    const ThinProduct *first = thin->products.items;
    Dtype dtype = plan_node(plan, x_of(plan, first))->dtype;
    Problem p = {new_writer(plan), .thin = thin};
    Writer *w = &p.w;
    w->awaits = true;
    p.x = build_x(w->arena, plan, thin, &p.tiling.width);
    find_kept(&p);
    p.g = thin_geometry(plan, thin, plain_x(&p), KEPT_BYTES * p.kept_count);
    Weights *weights = arena_array(w->arena, Weights, thin->products.count);
    for (int i = 0; i < thin->products.count; i++) build_weights(w->arena, plan, first + i, thin->chunk, &weights[i]);

    line(w, "typedef %s T;", storage_type(dtype));
    line(w, "enum : unsigned {");
    line(w, "    tokens = %lld, depth = %lld, run = %d, folds = %d, fold_distance = %lld,", LL(first->tokens),
         LL(first->depth), thin->chunk.run, thin->chunk.folds, LL(thin->chunk.fold_distance));
    line(w, "    tiles = %d, warps = %d, steps = %d, token_threads = %d, shared_bytes = %d,", p.g.tiles, p.g.warps,
         p.g.steps, p.g.token_threads, p.g.shared_bytes);
    line(w, "    copies_x = %d, x_width = %d, kept_bytes = %d", !!plain_x(&p), p.tiling.width,
         KEPT_BYTES * p.kept_count);
    line(w, "};");
    int distance = emit_weights(w, weights, dtype);
    line(w, "static constexpr unsigned pair_distance = %d;", distance ? distance : 1);
    emit_sources(&p, weights);
    emit_x(&p);
    emit_finish(&p);

    for (int i = 0; i < thin->products.count; i++) /* they are fetched before the wait */
        FOR_EACH (stream, weights[i].streams) w->awaits &= is_fixed(plan, stream->node);
    const char *last_op = thin->epilogues.count ? short_op_name(plan_node(plan, thin->epilogues.items->node)->op) : "";
    KernelForm form = {phrase(w, "%sthin_matmul_%s", thin->prologue.count ? "totals_" : "", last_op),
                       thin_nodes(w->arena, plan, thin), .solver = "tcc_thin_matmul", .header = "tcc_thin_matmul.cuh",
                       .blocks_on_an_sm = p.g.blocks_on_an_sm};
    Launch launch = finish_kernel(e, w, (Launch){p.g.blocks, 32 * p.g.warps, .shared_bytes = p.g.shared_bytes}, &form);
    launch.bytes_read = thin->bytes_read, launch.bytes_written = thin->bytes_written;
    vec_push(plan->arena, &step->launches, launch);
}
