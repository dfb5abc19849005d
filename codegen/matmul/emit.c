/* The problem that tcc_hopper_matmul.cuh is instantiated with, and its tensor maps. */
#include "codegen/emit/traffic.h"
#include "codegen/grouped/grouped.h"

/* Words of the counters: finished warps, claimed tiles, and from a sector of their own the keys. */
enum { CLAIMS_WORD = 1, FIRST_KEY_WORD = 32, THREADS = 384, BOX_ROWS = 64, PUSHED_BY_A_BLOCK = 64 << 10 };

typedef struct {
    Writer w;
    const Step *step;
    const HopperMatmul *h;
    KernelForm form;
    const char *counters;
} Problem;

static Dtype dtype_at(const Problem *p, const Access *access) { return plan_node(p->w.plan, access->node)->dtype; }

/* The node that holds this rank's own slot of an operand that is gathered; else NO_NODE. */
static int source_of(const Problem *p, const Access *operand) {
    FOR_EACH (collective, p->step->collectives)
        if (collective->node == operand->node && p->step->site && !p->step->site->scatters) return collective->source;
    return NO_NODE;
}

static bool scatters(const Problem *p) { return p->step->site && p->step->site->scatters; }

/* k is the outer dim in memory. */
static bool is_transposed(const Product *product, MatmulOperand operand) {
    return (product->matmul->matrices[operand].column == 1) == (operand == MM_B);
}

static const char *operand_form(Problem *p, MatmulOperand operand) {
    const Access *x = &p->h->products[0].operands[operand];
    return phrase(&p->w, "%s%s%s", is_transposed(p->h->products, operand) ? "TCC_TRANSPOSED" : "TCC_PLAIN",
                  x->strides[BY_BATCH] ? " | TCC_BATCHED" : "", x->strides[BY_SLOT] ? " | TCC_SLOTTED" : "");
}

static TensorMap map_of(Problem *p, const Access *access, int holder, bool written) {
    TensorMap map = {holder == NO_NODE ? NO_BUFFER : p->w.plan->values[holder].buffer, dtype_at(p, access), BOX_ROWS,
                     .offset = access->offset};
    if (holder != NO_NODE) node_parameter(&p->w, holder, written);
    for (int loop = 0; loop < KERNEL_LOOPS; loop++) {
        bool moves = access->strides[loop] && (loop != BY_SLOT || holder == access->node);
        map.sizes[loop] = moves ? p->h->sizes[loop] : 1;
        if (loop) map.strides[loop - 1] = access->strides[loop];
    }
    return map;
}

static void add_operand_map(Problem *p, const Product *product, MatmulOperand operand, int holder) {
    const Matrix *matrix = &product->matmul->matrices[operand];
    TensorMap map = map_of(p, &product->operands[operand], holder, false);
    map.padded_dim = is_transposed(product, operand);
    map.sizes[map.padded_dim] = product->matmul->k;
    map.sizes[!map.padded_dim] = p->h->sizes[operand == MM_A ? BY_ROW : BY_COLUMN];
    map.strides[0] = matrix->column == 1 ? matrix->row : matrix->column;
    map.extent = product->matmul->extent;
    if (product->matmul->grouping && operand == MM_B && map.strides[1])
        map.sizes[BY_BATCH] = product->matmul->grouping->matrices;
    vec_push(p->w.arena, &p->form.maps, map);
}

/* Returns the kernel's role. */
static const char *add_maps(Problem *p) {
    const HopperMatmul *h = p->h;
    const char *role = scatters(p) ? "TCC_SCATTERS" : "TCC_ALONE";
    add_operand_map(p, h->products, MM_A, h->products[0].operands[MM_A].node);
    for (int i = 0; i < h->product_count; i++)
        add_operand_map(p, &h->products[i], MM_B, h->products[i].operands[MM_B].node);
    for (MatmulOperand operand = MM_A; operand <= MM_B; operand++) {
        if (source_of(p, &h->products[0].operands[operand]) == NO_NODE) continue;
        add_operand_map(p, h->products, operand, source_of(p, &h->products[0].operands[operand]));
        role = operand == MM_A ? "TCC_GATHERS_A" : "TCC_GATHERS_B";
    }
    FOR_EACH_OF (result, h->results, h->result_count) {
        TensorMap map = map_of(p, result, scatters(p) ? NO_NODE : result->node, true);
        vec_push(p->w.arena, &p->form.maps, map);
    }
    p->form.map_slots = p->form.maps.count + (scatters(p) ? (int)h->sizes[BY_SLOT] - 1 : 0);
    return role;
}

static void emit_sizes(Problem *p, const char *role) {
    Writer *w = &p->w;
    const HopperMatmul *h = p->h;
    Text bytes = {.arena = w->arena};
    for (int i = 0; i < h->result_count; i++)
        text_printf(&bytes, i ? ", %d" : "%d", dtype_bytes(dtype_at(p, &h->results[i])));
    line(w, "typedef %s A; typedef %s B;", storage_type(dtype_at(p, &h->products[0].operands[MM_A])),
         storage_type(dtype_at(p, &h->products[0].operands[MM_B])));
    line(w, "typedef tcc_results<%s> outputs;", text_string(&bytes));
    line(w, "static constexpr int m = %lld, n = %lld, k = %lld, batch = %lld, slots = %lld;", LL(h->sizes[BY_ROW]),
         LL(h->sizes[BY_COLUMN]), LL(h->products->matmul->k), LL(h->sizes[BY_BATCH]), LL(h->sizes[BY_SLOT]));
    line(w, "static constexpr int a = %s, b = %s;", operand_form(p, MM_A), operand_form(p, MM_B));
    line(w, "static constexpr int role = %s, products = %d, tile_columns = %d;", role, h->product_count,
         h->work.tile_columns);
    line(w, "TCC_METHOD uint32_t *claims() const { return %s + %d; }", p->counters, CLAIMS_WORD);
}

/* Of an operand's element in this row, and in this column if it has columns. */
static const char *address_of(Problem *p, const Access *x) {
    static const char *const variables[] = {"column", "line", "tile.batch", "tile.slot"};
    Writer *w = &p->w;
    const char *address = node_parameter(w, x->node, false);
    for (int loop = BY_SLOT; loop >= BY_COLUMN; loop--) {
        if (x->strides[loop] && p->h->sizes[loop] > 1)
            address = phrase(w, "%s + %s", address, multiple_of(w, variables[loop], x->strides[loop]));
        if (loop == BY_SLOT && source_of(p, x) != NO_NODE)
            address = phrase(w, "(tile.is_own ? %s : %s)", node_parameter(w, source_of(p, x), false), address);
    }
    return x->offset ? phrase(w, "%s + %lld", address, LL(x->offset)) : address;
}

/* Defines the operands of cuBLASLt's own epilogue that vary from column to column, or else those that do not. */
static void load_operands(Problem *p, const Product *product, bool by_column, const char **values) {
    Writer *w = &p->w;
    for (int i = MM_C; i < MM_OPERANDS; i++) {
        const Access *x = &product->operands[i];
        if (x->node == NO_NODE || (x->strides[BY_COLUMN] != 0) != by_column) continue;
        const char *name = new_name(w, plan_node(w->plan, x->node)->name);
        bool arrives = source_of(p, x) != NO_NODE;
        values[i] = by_column ? phrase(w, "%s[lane]", name) : name;
        if (!by_column) {
            line(w, "const float %s = %s(%s);", name, arrives ? "tcc_get_coherent" : "tcc_fetch_one", address_of(p, x));
            continue;
        }
        line(w, "float %s[2]; tcc_unpack(%s<2>(%s), %s);", name, arrives ? "tcc_load_coherent" : "tcc_fetch",
             address_of(p, x), name);
    }
}

/* What cuBLASLt would have stored takes the place of the epilogue's load of it. */
static void emit_product(Problem *p, int index, const char **values, int *result) {
    Writer *w = &p->w;
    const Product *product = &p->h->products[index];
    const Access *d = &product->operands[MM_D];
    const char *sums = phrase(w, "sums[%d]", index), *plain = phrase(w, "%s[lane]", sums), *x = plain;
    load_operands(p, product, true, values);
    if (values[MM_SCALE_A]) x = phrase(w, "%s * (%s * %s)", x, values[MM_SCALE_A], values[MM_SCALE_B]);
    for (int i = MM_C; i <= MM_BIAS; i++)
        if (values[i]) x = phrase(w, "%s + %s", x, values[i]);
    if (product->matmul->gelu) x = phrase(w, "tcc_gelu_tanh(%s)", x);
    if (x != plain) line(w, "for (unsigned lane = 0; lane < 2; lane++) %s = %s;", plain, x);
    const char *pack = phrase(w, "tcc_repack<%s>(%s)", storage_type(dtype_at(p, d)), sums);
    if (product->is_stored) line(w, "tcc_set_result(results[%d], %s);", (*result)++, pack);
    if (!p->h->epilogue) return;
    const char *name = new_name(w, plan_node(w->plan, d->node)->name);
    line(w, "float %s[2]; tcc_unpack(%s, %s);", name, pack, name);
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *expr = &w->body->exprs.items[i];
        if (expr->kind != EXPR_LOAD || expr->node != d->node || expr->index->constant != d->offset) continue;
        w->names[i] = name;
        w->known[i] = w->in_array[i] = true;
    }
}

static void emit_at_row(Problem *p) {
    Writer *w = &p->w;
    const HopperMatmul *h = p->h;
    const char *values[MAX_PRODUCTS][MM_OPERANDS] = {{0}};
    bool *scope = save_scope(w), *roots = no_exprs(w), *by_row = no_exprs(w);
    open_block(
        w, "TCC_METHOD auto at_row([[maybe_unused]] const tcc_tile_place &tile, [[maybe_unused]] unsigned line) const");
    if (h->epilogue) {
        line(w, "[[maybe_unused]] const %s row = ((%s)tile.slot * batch + tile.batch) * m + line;", w->index_type,
             w->index_type);
        mark_pass(w->plan, w->body, 0, roots);
        for (int i = 0; i < w->body->exprs.count; i++) by_row[i] = w->body->needed_in[i] && level_of(w, i) <= LEVEL_ROW;
        define_needed(w, by_row, LEVEL_ROW);
    }
    for (int i = 0; i < h->product_count; i++) load_operands(p, &h->products[i], false, values[i]);
    line(w, "return [=, *this]([[maybe_unused]] %s column, [[maybe_unused]] bool inside, float (&sums)[products][2],",
         w->index_type);
    open_block(
        w, "                  [[maybe_unused]] outputs::pairs &results, [[maybe_unused]] totals &kept) TCC_EPILOGUE");
    Loops loops = {0};
    for (int i = 0; i < h->product_count; i++) emit_product(p, i, values[i], &loops.first_result);
    w->counts = "inside";
    if (h->epilogue) emit_vector(w, &loops, roots, 0);
    w->depth--;
    line(w, "};");
    close_block(w);
    restore_scope(w, scope);
}

static void declare_totals(Writer *w) {
    const Body *body = w->body;
    line(w, body->reductions.count ? "struct totals {" : "struct totals {};");
    for (int i = 0; i < body->reductions.count; i++) {
        line(w, "    %s %s;", accumulator_type(w, body->reductions.items[i].node), w->totals[i]);
        w->totals[i] = phrase(w, "kept.%s", w->totals[i]);
    }
    if (body->reductions.count) line(w, "};");
}

static void emit_finish(Problem *p) {
    Writer *w = &p->w;
    bool any = false;
    FOR_EACH (store, w->body->stores) any |= store->span == SPAN_SCALAR;
    if (!any) {
        line(w, "TCC_METHOD void finish(totals &) const {}");
        return;
    }
    open_block(w, "TCC_METHOD void finish([[maybe_unused]] totals &kept) const");
    for (int i = 0; i < w->body->reductions.count; i++)
        line(w, "tcc_raise_key(%s + %d, %s);", p->counters, FIRST_KEY_WORD + i, w->totals[i]);
    line(w, "if (!tcc_is_last_warp(%s)) return;", p->counters);
    for (int i = 0; i < w->body->reductions.count; i++)
        line(w, "%s = tcc_take_key<%s>(%s + %d);", w->totals[i], accumulator_type(w, w->body->reductions.items[i].node),
             p->counters, FIRST_KEY_WORD + i);
    emit_stores(w, SPAN_SCALAR, false, NULL);
    emit_stores(w, SPAN_SCALAR, true, NULL);
    close_block(w);
}

static void name_kernel(Problem *p) {
    const Plan *plan = p->w.plan;
    const HopperMatmul *h = p->h;
    KernelForm *form = &p->form;
    for (int i = 0; i < h->product_count; i++)
        if (!i || h->products[i].matmul != h->products[0].matmul)
            vec_push(p->w.arena, &form->nodes, h->products[i].matmul->node);
    IntVec computed = h->epilogue ? step_nodes(p->w.arena, plan, h->epilogue) : (IntVec){0};
    FOR_EACH (node, computed) vec_push(p->w.arena, &form->nodes, *node);
    form->name = phrase(&p->w, "%smatmul%s_%s",
                        h->products->matmul->grouping   ? "grouped_"
                        : p->step->site && !scatters(p) ? "gather_"
                                                        : "",
                        scatters(p) ? "_scatter" : "",
                        h->epilogue ? describe_ops(p->w.arena, plan, h->epilogue->nests.items[0]) : "");
}

/* Once each, but for a gathered operand's own slot, which is read from the source instead. */
static void count_bytes(const Problem *p, Launch *launch) {
    const Plan *plan = p->w.plan;
    const HopperMatmul *h = p->h;
    if (h->products->matmul->grouping) { /* its buffers are for the worst case */
        for (int i = 0; i < h->product_count; i++)
            if (!i || h->products[i].matmul != h->products->matmul)
                count_grouped_bytes(plan, h->products[i].matmul, launch);
        launch->bytes_written = h->work.slot.batch * h->work.slot.m * h->work.slot.n * h->work.slot.result_bytes;
        return;
    }
    for (int i = 0; i < launch->buffer_count; i++) {
        const Buffer *buffer = plan_buffer(plan, launch->buffers[i]);
        if (buffer->node != NO_NODE)
            *(i < launch->read_count ? &launch->bytes_read : &launch->bytes_written) +=
                min64(buffer->bytes, node_bytes(plan_node(plan, buffer->node)));
    }
    if (scatters(p)) launch->bytes_written += node_bytes(plan_node(plan, p->h->results[0].node));
}

static Launch emit_launch(Emitter *e, const Step *step, const HopperMatmul *h) {
    static const Body no_body;
    bool is_grouped = h->products->matmul->grouping;
    Problem p = {new_writer(e->plan), step, h,
                 .form = {.solver = is_grouped ? "tcc_hopper_grouped" : "tcc_hopper_matmul",
                          .header = is_grouped ? "tcc_hopper_grouped.cuh" : "tcc_hopper_matmul.cuh"}};
    Writer *w = &p.w;
    w->tiling = &h->tiling;
    /* With 64-bit indices, which cannot wrap, the unrolled loads differ only by constants, and take no registers. */
    begin_body(w, h->body ? h->body : &no_body, INT64_MAX);
    const char *role = add_maps(&p);
    int words = FIRST_KEY_WORD + w->body->reductions.count,
        counters = counters_buffer(e, 4 * (words + exchange_words(step, h)));
    p.counters = buffer_parameter(w, counters, "uint32_t", true);
    emit_sizes(&p, role);
    if (is_grouped) emit_hopper_grouping(w, step, h, phrase(w, "%s + %d", p.counters, words));
    declare_totals(w);
    emit_at_row(&p);
    emit_finish(&p);
    name_kernel(&p);
    int64_t blocks = h->sizes[BY_SLOT] * hopper_tiles(&h->work);
    if (step->site && !scatters(&p))
        blocks = max64(blocks, node_bytes(plan_node(e->plan, step->collectives.items[0].node)) / PUSHED_BY_A_BLOCK);
    Launch launch = finish_kernel(e, w, (Launch){blocks, THREADS, .shared_bytes = HOPPER_MATMUL_SHARED_BYTES}, &p.form);
    count_bytes(&p, &launch);
    return launch;
}

void emit_matmul_step(Emitter *e, Step *step) {
    FOR_EACH (hopper, step->hoppers) {
        Launch launch = emit_launch(e, step, *hopper);
        vec_push(e->plan->arena, &step->launches, launch);
        if (!(*hopper)->epilogue) continue;
        emit_nest_step(e, (*hopper)->epilogue);
        FOR_EACH (fallback, (*hopper)->epilogue->launches) vec_push(e->plan->arena, &step->fallbacks, *fallback);
    }
}
