/* The launch of tcc_matmul.cuh's kernel for all slots of one matmul. */
#include "runtime/lower/overlap.h"

#include <stddef.h>

enum { KERNEL_OPERANDS = TCC_MATMUL_BIAS + 1, WARPS = TCC_MATMUL_THREADS / 32 };

static tcc_gemm_shape slot_shape(const tcc_lowering *l, const tcc_step *row, int slot, tcc_operands *x) {
    *x = tcc_chunk_operands(l, row, (tcc_chunk){.slot = slot, .first_slot = true, .overlapped = true});
    return tcc_shape_of_call(l, row->what, x);
}

static int64_t tiles_of(int64_t extent, int tile) { return (extent + tile - 1) / tile; }

static tcc_status add_round(const tcc_overlap *o, const tcc_step *row, int round) {
    tcc_plan *plan = o->l->plan;
    int slot = tcc_member_after(o, o->gathers ? -round : round + 1);
    tcc_operands x;
    if (!slot_shape(o->l, row, slot, &x).has_addend) x.spans[TCC_MATMUL_C].bytes = 0;
    if (!o->gathers && slot != o->me)
        x.spans[TCC_MATMUL_D] = tcc_peer_span(plan, o->team, slot, tcc_piece_of(o, 0, true, o->me, -1));
    for (int i = 0; i < KERNEL_OPERANDS; i++) {
        if (!x.spans[i].bytes) continue;
        size_t at = offsetof(tcc_matmul_launch, operands) + (round * KERNEL_OPERANDS + i) * sizeof(char *);
        TRY(tcc_add_patch(plan, at, tcc_part(x.spans[i], x.offsets[i], 0), NULL));
        TRY(tcc_add_span(plan, x.spans[i]));
    }
    return TCC_OK;
}

tcc_status tcc_add_matmul_kernel(const tcc_overlap *o, const tcc_step *row, const tcc_gather *gather) {
    const tcc_matmul_kernel *kernel = ((const tcc_matmul *)row->what)->kernel;
    tcc_operands x;
    tcc_gemm_shape shape = slot_shape(o->l, row, 0, &x);
    tcc_matmul_launch launch = {.m = (int)shape.m,
                                .n = (int)shape.n,
                                .k = (int)shape.k,
                                .batch = (int)shape.batch,
                                .activation = (tcc_activation)shape.activation,
                                .pushing_blocks =
                                    (int)tcc_min(tiles_of(gather->chunks, WARPS), tiles_of(o->l->plan->sms, 2)),
                                .gather = *gather};
    memcpy(launch.leading, shape.leading, sizeof launch.leading);
    memcpy(launch.batch_strides, shape.batch_strides, sizeof launch.batch_strides);
    int64_t tiles = tiles_of(shape.m, kernel->tile) * tiles_of(shape.n, kernel->tile) * shape.batch * o->size;
    tcc_kernel whole = {kernel->function, launch.pushing_blocks + (gather->only_pushes ? 0 : tiles), TCC_MATMUL_THREADS,
                        .shared_bytes = kernel->shared_bytes};
    TRY(tcc_add_launch(o->l, LANE_MAIN, &whole, &launch, sizeof launch));
    for (int round = 0; round < o->size; round++) TRY(add_round(o, row, round));
    return TCC_OK;
}
