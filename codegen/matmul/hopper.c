#include "codegen/grouped/grouped.h"

enum { SPARE_REGISTERS = 96 }; /* that a thread has for the epilogue, beside the sums of a wide tile */

static const char unaligned[] = "an operand's rows are not aligned to 16 bytes";

const char *obstacle_in_types(const Plan *plan, const Gemm *slot, const Gemm *whole) {
    if (slot->k != whole->k) return "the slots add up";
    if (uses_hopper(plan)) return slot->dtype == DT_F32 ? "our matmul is for bf16, f16 and fp8" : NULL;
    return dtype_is_half(slot->dtype) && whole->result_bytes == 2 ? NULL : "our matmul is for bf16 and f16";
}

/* The epilogue reads these two columns at a time. */
static bool has_whole_pairs(const Matmul *mm) {
    const Matrix *c = &mm->matrices[MM_C];
    const int64_t *slots = mm->slots.strides;
    return (c->offset | c->row | c->batch | slots[MM_C] | slots[MM_BIAS] | slots[MM_SCALE_B]) % 2 == 0;
}

const char *obstacle_in_layouts(const Plan *plan, const Matmul *mm) {
    if (mm->loop_count) return "the matmul takes several calls for each slot";
    if (mm->accumulates || (mm->slots.count && !mm->slots.strides[MM_D])) return "the slots add up";
    for (int operand = MM_A; operand <= MM_D; operand++) {
        const Matrix *x = &mm->matrices[operand];
        int64_t moves = x->offset | max64(x->row, x->column) | x->batch | mm->slots.strides[operand];
        if (moves * dtype_bytes(plan_node(plan, mm->holders[operand])->dtype) % 16) return unaligned;
    }
    if (mm->n == 1 || mm->k == 1) return unaligned;
    Access d = product_of(mm, 0, mm->m).operands[MM_D];
    return (uses_hopper(plan) ? has_whole_pairs(mm) && can_store_by_map(plan, &d, mm->n) : mm->m > 1) ? NULL
                                                                                                      : unaligned;
}

/* The copy engine fills out a row's last 16 bytes, even past the tensor's edge. */
bool can_store_by_map(const Plan *plan, const Access *access, int64_t columns) {
    int bytes = dtype_bytes(plan_node(plan, access->node)->dtype);
    int64_t moves = access->offset | columns;
    for (KernelLoop loop = BY_ROW; loop < KERNEL_LOOPS; loop++) moves |= access->strides[loop];
    return bytes <= 4 && access->strides[BY_COLUMN] == 1 && moves >= 0 && moves * bytes % 16 == 0;
}

Product product_of(const Matmul *mm, int64_t first_column, int64_t rows) {
    const Matrix *x = mm->matrices;
    const int64_t by_column[MM_OPERANDS] = {0, x[MM_B].column, 1, 1, 1, 0, mm->row_scales};
    const int64_t by_row[MM_OPERANDS] = {x[MM_A].row, 0, x[MM_D].row, x[MM_C].row, 0, mm->row_scales, 0};
    Product product = {.matmul = mm, .first_column = first_column};
    for (int i = 0; i < MM_OPERANDS; i++) {
        int64_t by_batch = rows < mm->m ? rows * by_row[i] : i <= MM_C ? x[i].batch : 0;
        product.operands[i] = (Access){mm->holders[i],
                                       (i <= MM_C ? x[i].offset : 0) + first_column * by_column[i],
                                       {by_column[i], by_row[i], by_batch, mm->slots.strides[i]}};
    }
    return product;
}

void count_load(HopperMatmul *h, Dtype dtype, bool by_row) {
    h->work.loaded_bytes += by_row ? dtype_bytes(dtype) : 0;
    h->held_words += (by_row ? 2 : 1) * (int)ceil_div(dtype_bytes(dtype), 2);
}

bool scales_by_box(const HopperMatmul *h) {
    FOR_EACH_OF (p, h->products, h->product_count) {
        int64_t columns = p->matmul->grouping->scale_columns;
        if (columns != p->matmul->n && (columns | p->first_column) % 64) return false;
    }
    return true;
}

bool finish_work(const Plan *plan, HopperMatmul *h) {
    HopperWork *work = &h->work;
    const Matmul *mm = h->products[0].matmul;
    work->slot = (Gemm){plan_node(plan, mm->holders[MM_A])->dtype, h->sizes[BY_ROW], h->sizes[BY_COLUMN], mm->k,
                        .batch = h->sizes[BY_BATCH]};
    work->slots = (int)h->sizes[BY_SLOT];
    work->products = h->product_count;
    if (mm->grouping) expect_work(mm, work);
    bool has_bytes = false;
    FOR_EACH_OF (result, h->results, h->result_count) {
        int bytes = dtype_bytes(plan_node(plan, result->node)->dtype);
        work->slot.result_bytes += bytes;
        h->held_words += 2 * (int)ceil_div(bytes, 2);
        has_bytes |= bytes == 1;
    }
    FOR_EACH_OF (p, h->products, h->product_count) {
        if (p->matmul->gelu) work->instructions += op_table[OP_GELU_TANH].cost;
        for (const Access *x = p->operands + MM_C; x < p->operands + MM_OPERANDS; x++)
            if (x->node != NO_NODE && x->strides[BY_COLUMN])
                count_load(h, plan_node(plan, x->node)->dtype, x->strides[BY_ROW]);
    }
    /* The epilogue takes whole boxes of each result at once: 64 columns, or 128 if one has elements of a byte. */
    int registers = h->held_words * (has_bytes ? 16 : 8);
    h->fits_narrow = registers <= SPARE_REGISTERS + 64 && !(has_bytes && h->product_count > 1);
    /* Block scales have no room beside the sums of a wide tile. */
    h->fits_wide = registers <= SPARE_REGISTERS && !(mm->grouping && mm->grouping->scale_depth);
    work->tile_columns = !h->fits_wide ? 128 : !h->fits_narrow ? 256 : quicker_tile_columns(plan->target, work);
    return h->fits_narrow || h->fits_wide;
}

HopperMatmul *plain_hopper_matmul(Plan *plan, const Matmul *mm) {
    HopperMatmul *h = arena_new(plan->arena, HopperMatmul);
    *h = (HopperMatmul){
        {mm->n, mm->m, mm->batch, max64(1, mm->slots.count)}, 1, {product_of(mm, 0, mm->m)}, .result_count = 1};
    h->products[0].is_stored = true;
    h->results[0] = h->products[0].operands[MM_D];
    finish_work(plan, h);
    return h;
}
