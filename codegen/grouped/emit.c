/* The problems of the grouped kernels. */
#include "codegen/grouped/grouped.h"

enum { THREADS = 128, BAND = 8, EXCHANGE_CLAIMS = 3 };

static const char *pointer_to(Writer *w, int node, int64_t offset, bool written) {
    const char *name = node_parameter(w, node, written);
    return offset ? phrase(w, "%s + %lld", name, LL(offset)) : name;
}

void emit_pointer(Writer *w, const char *method, int node, int64_t offset, bool written) {
    line(w, "TCC_METHOD auto %s() const { return %s; }", method, pointer_to(w, node, offset, written));
}

static const char *scale_at(Writer *w, const Strided *scales, const char *first, const char *second,
                            const char *third) {
    const char *indices[] = {first, second, third}, *address = pointer_to(w, scales->node, scales->offset, false);
    for (int d = 0; d < 3; d++)
        if (scales->strides[d]) address = phrase(w, "%s + %s * %lldll", address, indices[d], LL(scales->strides[d]));
    return phrase(w, "tcc_fetch_one(%s)", address);
}

static void emit_grouping(Writer *w, const Product *products, int count) {
    const Grouping *g = products->matmul->grouping;
    line(w, "static constexpr int by_depth = %d, scale_depth = %lld;", g->by_depth, LL(g->scale_depth));
    emit_pointer(w, "table", g->table.node, g->table.offset, false);
    if (!g->scale_depth) return;
    line(w, "TCC_METHOD float a_scale([[maybe_unused]] int matrix, [[maybe_unused]] int row, [[maybe_unused]] int "
            "block) const {");
    line(w, "    return %s;", scale_at(w, g->scales, "matrix", "row", "block"));
    line(w, "}");
    open_block(w, "TCC_METHOD float b_scale([[maybe_unused]] int product, [[maybe_unused]] int matrix, "
                  "[[maybe_unused]] int block, "
                  "[[maybe_unused]] int column) const");
    for (int i = count - 1; i >= 0; i--) {
        const Grouping *own = products[i].matmul->grouping;
        const char *column = phrase(w, "(column + %lld) / %lld", LL(products[i].first_column), LL(own->scale_columns));
        line(w, "%sreturn %s;", i ? "if (product) " : "", scale_at(w, own->scales + 1, "matrix", "block", column));
    }
    close_block(w);
}

int64_t exchange_words(const Step *step, const HopperMatmul *h) {
    return step->exchange ? EXCHANGE_CLAIMS + 2 * h->sizes[BY_BATCH] : 0;
}

static void emit_exchange(Writer *w, const Step *step, const char *counts) {
    const Plan *plan = w->plan;
    const Step *dispatch = step->exchange->dispatch, *homecoming = step->exchange->homecoming,
               *either = dispatch ? dispatch : homecoming;
    const Collective *gather = step->collectives.items, *scatter = gather + step->collectives.count - 1;
    Routing routing = routing_for(plan, plan_node(plan, either->node));
    int64_t home_rows = routing.rows / plan_node(plan, gather->node)->attrs->group.size;
    line(w, "static constexpr int pulls = %lld, pushes = %lld, home_rows = %lld, each = %lld;",
         dispatch ? LL(row_bytes(plan_node(plan, dispatch->node))) : 0,
         homecoming ? LL(row_bytes(plan_node(plan, homecoming->node))) : 0, LL(home_rows),
         dispatch ? LL(routing.rows / graph_arg(plan->graph, plan_node(plan, dispatch->node), 0)->shape.dims[0]) : 1);
    line(w, "TCC_METHOD uint32_t *counts() const { return %s; }", counts);
    emit_pointer(w, "slot_rows", held_operand(plan, either, 1), routing.rows_at, false);
    if (dispatch)
        emit_pointer(w, "pulled_from", gather->source, 0, false), emit_pointer(w, "pulled_to", dispatch->node, 0, true);
    if (homecoming)
        emit_pointer(w, "pushed_from", held_operand(plan, homecoming, 0), 0, true),
            emit_pointer(w, "pushed_to", scatter->node, 0, true);
}

void emit_hopper_grouping(Writer *w, const Step *step, const HopperMatmul *h, const char *counts) {
    emit_grouping(w, h->products, h->product_count);
    if (h->products->matmul->grouping->scale_depth)
        line(w, "static constexpr bool scales_by_box = %s;", scales_by_box(h) ? "true" : "false");
    if (step->exchange)
        emit_exchange(w, step, counts);
    else
        line(w, "static constexpr int pulls = 0, pushes = 0;");
}

void count_grouped_bytes(const Plan *plan, const Matmul *mm, Launch *launch) {
    const Grouping *g = mm->grouping;
    int64_t rows = g->expected_tiles * g->tile_rows, size = dtype_bytes(plan_node(plan, mm->holders[MM_A])->dtype);
    int64_t results = (g->by_depth ? mm->batch * mm->m : rows) * mm->n;
    launch->bytes_read +=
        size * (g->by_depth ? rows * (mm->m + mm->n) : (rows + min64(g->matrices, g->expected_tiles) * mm->n) * mm->k);
    launch->bytes_written += results * dtype_bytes(plan_node(plan, mm->node)->dtype);
}

static Launch emit_portable(Emitter *e, const Matmul *mm) {
    Plan *plan = e->plan;
    Writer writer = new_writer(plan), *w = &writer;
    const Matrix *a = &mm->matrices[MM_A], *b = &mm->matrices[MM_B];
    bool on_tensor_cores;
    int tile = portable_tile(plan, mm, &on_tensor_cores), node = mm->node;
    for (int operand = MM_A; operand <= MM_D; operand++) {
        line(w, "typedef %s %c;", storage_type(plan_node(plan, mm->holders[operand])->dtype), "ABD"[operand]);
        emit_pointer(w, phrase(w, "%c", "abd"[operand]), mm->holders[operand], mm->matrices[operand].offset,
                     operand == MM_D);
    }
    line(w, "static constexpr int m = %lld, n = %lld, k = %lld, batch = %lld, tile = %d, on_tensor_cores = %d;",
         LL(mm->m), LL(mm->n), LL(mm->k), LL(mm->batch), tile, on_tensor_cores);
    line(w,
         "static constexpr int64_t a_batch = %lld, a_row = %lld, a_depth = %lld, b_batch = %lld, b_depth = %lld, "
         "b_column = %lld;",
         LL(a->batch), LL(a->row), LL(a->column), LL(b->batch), LL(b->row), LL(b->column));
    emit_grouping(w, &(Product){.matmul = mm}, 1);
    int stages = mm->grouping->scale_depth ? 1 : 3;
    int shared = !on_tensor_cores ? 2 * tile * (tile + 4) : tile > 32 ? 2 * stages * tile * 64 * 2 : 4096;
    KernelForm form = {
        "grouped_matmul", {&node, 1, 1}, .solver = "tcc_grouped_matmul", .header = "tcc_grouped_matmul.cuh"};
    int64_t blocks = round_up(mm->batch * ceil_div(mm->m, tile), BAND) * ceil_div(mm->n, tile);
    Launch launch = finish_kernel(e, w, (Launch){blocks, THREADS, .shared_bytes = shared}, &form);
    count_grouped_bytes(plan, mm, &launch);
    return launch;
}

static void add_fallback(Emitter *e, Step *step, Step *part) {
    if (!part) return;
    routing_kind.emit(e, part);
    vec_push(e->plan->arena, &step->fallbacks, part->launches.items[0]);
}

void emit_grouped_step(Emitter *e, Step *step) {
    if (step->exchange) add_fallback(e, step, step->exchange->dispatch);
    FOR_EACH (matmul, step->matmuls) {
        Launch launch = emit_portable(e, *matmul);
        if (step->hoppers.count)
            vec_push(e->plan->arena, &step->fallbacks, launch);
        else
            vec_push(e->plan->arena, &step->launches, launch);
    }
    emit_matmul_step(e, step);
    if (step->exchange) add_fallback(e, step, step->exchange->homecoming);
}
