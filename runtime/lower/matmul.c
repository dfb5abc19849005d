/* A tcc_matmul becomes one cuBLASLt call for each slot, piece and iteration of its loops. */
#include "runtime/lower/lower.h"

static int element_bytes(const tcc_matmul *matmul, int operand) {
    if (operand >= TCC_MATMUL_SCALE_A) return sizeof(float);
    if (operand == TCC_MATMUL_BIAS && tcc_element_bytes(matmul->a_dtype) == 1) return 2; /* never f32 with fp8 */
    return tcc_element_bytes(operand == TCC_MATMUL_A   ? matmul->a_dtype
                             : operand == TCC_MATMUL_B ? matmul->b_dtype
                                                       : matmul->d_dtype);
}

static void move(tcc_operands *x, const tcc_matmul *matmul, const tcc_loop *loop, int64_t iterations, bool first) {
    const int64_t steps[] = {loop->a, loop->b, loop->d, loop->c, loop->bias, loop->scale_a, loop->scale_b};
    for (int i = 0; i < MATMUL_OPERANDS; i++) x->offsets[i] += iterations * steps[i] * element_bytes(matmul, i);
    x->accumulates |= !first && !loop->d;
}

static bool overlap(tcc_span a, tcc_span b) {
    return a.base == b.base && a.bytes && b.bytes && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
}

/* An operand in a buffer of slots touches one piece of one. The rank's own slot is at the collective's other end. */
static void narrow_to_chunk(const tcc_lowering *l, const tcc_step *row, int64_t pieces, tcc_chunk chunk,
                            tcc_operands *x) {
    const tcc_collective *collective = row->what;
    bool gathers = collective->kind == TCC_ALL_GATHER;
    tcc_span slots = tcc_buffer_span(l, row->buffers[gathers], false),
             other = tcc_buffer_span(l, row->buffers[!gathers], false);
    int64_t slot_bytes = collective->count * tcc_element_bytes(collective->dtype), bytes = slot_bytes / pieces;
    int64_t start = chunk.slot * slot_bytes + chunk.piece * bytes;
    tcc_span piece = tcc_part(slots, start, bytes);
    if (chunk.slot == l->plan->teams.items[tcc_team_of(l->plan, collective->group)].position)
        piece = tcc_part(other, gathers ? chunk.piece * bytes : start, bytes);
    for (int i = 0; i < MATMUL_OPERANDS; i++) {
        if (!overlap(x->spans[i], slots)) continue;
        x->offsets[i] += x->spans[i].offset - slots.offset - start;
        piece.written = x->spans[i].written;
        x->spans[i] = piece;
    }
}

/* An operand with `outer` rows or columns beside k. A dim of one element has whatever stride suits. */
static void describe_operand(int64_t outer, int64_t outer_stride, int64_t k, int64_t k_stride, int64_t *k_inner,
                             int64_t *leading) {
    *k_inner = (k_stride == 1 || k == 1) && (outer_stride >= k || outer == 1);
    if (*k_inner) {
        *leading = outer == 1 ? tcc_max(outer_stride, k) : outer_stride;
    } else {
        *leading = k == 1 ? tcc_max(k_stride, outer) : k_stride;
    }
}

static tcc_gemm_shape shape_of(const tcc_lowering *l, const tcc_matmul *matmul, bool adds_to_d) {
    const tcc_plan *plan = l->plan;
    const tcc_matrix *c = adds_to_d ? &matmul->d : &matmul->c;
    tcc_gemm_shape shape = {.m = matmul->m,
                            .n = matmul->n,
                            .k = matmul->k,
                            .batch = tcc_max(1, matmul->batch),
                            .dtypes = {matmul->a_dtype, matmul->b_dtype, matmul->d_dtype, matmul->d_dtype},
                            .batch_strides = {matmul->a.batch, matmul->b.batch, matmul->d.batch, c->batch},
                            .activation = matmul->activation,
                            .scaling = matmul->scaling};
    describe_operand(shape.m, matmul->a.row, shape.k, matmul->a.column, &shape.a_has_k_inner,
                     &shape.leading[TCC_MATMUL_A]);
    describe_operand(shape.n, matmul->b.column, shape.k, matmul->b.row, &shape.b_has_k_inner,
                     &shape.leading[TCC_MATMUL_B]);
    shape.leading[TCC_MATMUL_D] = shape.m == 1 ? tcc_max(matmul->d.row, shape.n) : matmul->d.row;
    shape.leading[TCC_MATMUL_C] = shape.m == 1 ? tcc_max(c->row, shape.n) : c->row;
    if (matmul->k_extent.total) shape.k = tcc_true_extent(plan, &matmul->k_extent);
    if (matmul->algorithm && tcc_is_tuned_version(matmul->cublas_version)) shape.algorithm = matmul->algorithm;
    if ((size_t)l->step < plan->options.matmul_algorithm_count)
        shape.algorithm = plan->options.matmul_algorithms[l->step];
    return shape;
}

/* cuBLASLt does not define an empty sum, and the addend and the bias still count: it multiplies zeros instead. */
static void multiply_zeros(tcc_plan *plan, tcc_gemm_shape *shape, tcc_operands *x) {
    int64_t bytes = tcc_max(shape->m, shape->n) * TCC_EMPTY_K * (int64_t)sizeof(float);
    plan->zero_bytes = tcc_max(plan->zero_bytes, bytes);
    shape->k = TCC_EMPTY_K, shape->scaling = TCC_NO_SCALES;
    shape->a_has_k_inner = shape->b_has_k_inner = true;
    for (int i = TCC_MATMUL_A; i <= TCC_MATMUL_B; i++) {
        shape->leading[i] = TCC_EMPTY_K, shape->batch_strides[i] = 0, shape->alignments[i] = TCC_ALIGNMENT;
        x->spans[i] = (tcc_span){.name = "zeros", .bytes = bytes, .base = BASE_ZEROS};
        x->offsets[i] = 0;
    }
}

static int64_t alignment_of(const tcc_operands *x, int operand) {
    int64_t bits = x->spans[operand].base >= BASE_ARGUMENTS ? TCC_ARGUMENT_ALIGNMENT : TCC_ALIGNMENT;
    bits |= x->spans[operand].offset + x->offsets[operand];
    return bits & -bits;
}

tcc_gemm_shape tcc_shape_of_call(const tcc_lowering *l, const tcc_matmul *matmul, tcc_operands *x) {
    bool adds_to_d = x->accumulates || (matmul->accumulates && l->microbatch);
    bool has_addend = adds_to_d || x->spans[TCC_MATMUL_C].bytes;
    tcc_gemm_shape shape = shape_of(l, matmul, adds_to_d || !has_addend);
    if (adds_to_d || !has_addend)
        x->spans[TCC_MATMUL_C] = x->spans[TCC_MATMUL_D], x->offsets[TCC_MATMUL_C] = x->offsets[TCC_MATMUL_D];
    shape.has_addend = has_addend;
    shape.has_bias = x->spans[TCC_MATMUL_BIAS].bytes && !x->accumulates;
    for (int i = 0; i < TCC_MATMUL_BIAS + shape.has_bias; i++) shape.alignments[i] = alignment_of(x, i);
    return shape;
}

static tcc_status add_call(const tcc_lowering *l, const tcc_matmul *matmul, tcc_operands x, tcc_lane lane) {
    tcc_gemm_shape shape = tcc_shape_of_call(l, matmul, &x);
    if (!shape.k) multiply_zeros(l->plan, &shape, &x);
    TRY(tcc_add_action(l, ACTION_MATMUL, lane));
    tcc_action *action = tcc_last_action(l->plan);
    memcpy(action->matmul.offsets, x.offsets, sizeof x.offsets);
    for (int i = 0; i < MATMUL_OPERANDS; i++) TRY(tcc_add_span(l->plan, x.spans[i]));
    return tcc_prepare_gemm(l->plan, &shape, &action->matmul.gemm);
}

tcc_operands tcc_chunk_operands(const tcc_lowering *l, const tcc_step *row, tcc_chunk chunk) {
    const tcc_matmul *matmul = row->what;
    tcc_operands x = {.offsets = {matmul->a.offset, matmul->b.offset, matmul->d.offset, matmul->c.offset}};
    for (int i = 0; i < MATMUL_OPERANDS; i++) {
        x.spans[i] = tcc_buffer_span(l, row->buffers[i], i == TCC_MATMUL_D);
        x.offsets[i] *= element_bytes(matmul, i);
    }
    /* Chunks write apart from each other, though within one buffer. peer.c orders the side lane as a whole. */
    x.spans[TCC_MATMUL_D].unordered = x.spans[TCC_MATMUL_C].unordered = chunk.lane == LANE_SIDE;
    move(&x, matmul, &matmul->slots, chunk.slot, chunk.first_slot);
    move(&x, matmul, &matmul->pieces, chunk.piece, !chunk.piece);
    for (int i = 0; chunk.overlapped && i < l->row_count; i++)
        if (tcc_row_kind(&l->rows[i]) == TCC_STEP_COLLECTIVE)
            narrow_to_chunk(l, &l->rows[i], tcc_max(1, matmul->pieces.count), chunk, &x);
    return x;
}

tcc_status tcc_lower_chunk(const tcc_lowering *l, const tcc_step *row, tcc_chunk chunk) {
    const tcc_matmul *matmul = row->what;
    if (!matmul->m || !matmul->n) return TCC_OK;
    tcc_operands x = tcc_chunk_operands(l, row, chunk);
    int64_t calls = 1;
    for (int i = 0; i < TCC_MAX_LOOPS; i++) calls *= tcc_max(1, matmul->loops[i].count);
    for (int64_t call = 0; call < calls; call++) {
        tcc_operands moved = x;
        for (int64_t i = TCC_MAX_LOOPS - 1, rest = call; i >= 0; i--) {
            int64_t count = tcc_max(1, matmul->loops[i].count);
            move(&moved, matmul, &matmul->loops[i], rest % count, rest % count == 0);
            rest /= count;
        }
        TRY(add_call(l, matmul, moved, chunk.lane));
    }
    return TCC_OK;
}

tcc_status tcc_lower_matmul(const tcc_lowering *l, const tcc_step *row) {
    const tcc_matmul *matmul = row->what;
    for (int slot = 0; slot < tcc_max(1, matmul->slots.count); slot++)
        for (int piece = 0; piece < tcc_max(1, matmul->pieces.count); piece++)
            TRY(tcc_lower_chunk(l, row, (tcc_chunk){slot, piece, !slot, LANE_MAIN, false}));
    return TCC_OK;
}
