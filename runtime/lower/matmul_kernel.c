/* The launch of tcc_matmul.cuh's kernel for all slots of one matmul. */
#include "runtime/lower/lower.h"

enum { KERNEL_OPERANDS = TCC_MATMUL_BIAS + 1, COPY_BYTES = 16, COPY_ELEMENTS = 8 };

static tcc_gemm_shape slot_shape(const tcc_lowering *l, const tcc_step *row, int slot, tcc_operands *x) {
    *x = tcc_chunk_operands(l, row, (tcc_chunk){.slot = slot, .first_slot = true, .overlapped = true});
    return tcc_shape_of_call(l, row->what, x);
}

static const char *obstacle_in_slot(const tcc_matmul_kernel *kernel, tcc_gemm_shape shape) {
    if (shape.a_has_k_inner != kernel->a_has_k_inner || shape.b_has_k_inner != kernel->b_has_k_inner)
        return "the kernel is for other layouts";
    for (int i = TCC_MATMUL_A; i <= TCC_MATMUL_D; i++)
        if (shape.alignments[i] < COPY_BYTES || shape.leading[i] % COPY_ELEMENTS ||
            (shape.batch > 1 && shape.batch_strides[i] % COPY_ELEMENTS))
            return "an operand's rows are not aligned to 16 bytes";
    return NULL;
}

const char *tcc_obstacle_to_kernel(const tcc_lowering *l, const tcc_step *row, int slot_count) {
    const tcc_matmul *matmul = row->what;
    if (!matmul->kernel) return "the matmul has no kernel";
    if (!tcc_platform_runs_kernels()) return "a dry run has no kernels";
    if (matmul->kernel->shared_bytes > l->plan->most_shared_bytes) return "the GPU has too little shared memory";
    if (tcc_element_bytes(matmul->a_dtype) != 2 || matmul->d_dtype != matmul->a_dtype)
        return "the kernel is for one 16-bit type";
    if (!matmul->m || !matmul->n) return "the result is empty";
    if (slot_count > 1 && !matmul->slots.d) return "the slots add up";
    for (int i = 0; i < TCC_MAX_LOOPS; i++)
        if (matmul->loops[i].count > 1 || matmul->pieces.count > 1) return "the matmul has loops or pieces";
    const char *obstacle = NULL;
    tcc_operands x;
    for (int slot = 0; slot < slot_count && !obstacle; slot++)
        obstacle = obstacle_in_slot(matmul->kernel, slot_shape(l, row, slot, &x));
    return obstacle;
}

static int64_t tiles_of(int64_t extent, int tile) { return (extent + tile - 1) / tile; }

tcc_status tcc_add_matmul_kernel(const tcc_lowering *l, const tcc_step *row, tcc_site site,
                                 const tcc_span *scattered_to) {
    tcc_plan *plan = l->plan;
    const tcc_matmul_kernel *kernel = ((const tcc_matmul *)row->what)->kernel;
    const tcc_team *team = &plan->teams.items[site.team];
    tcc_operands x;
    tcc_gemm_shape shape = slot_shape(l, row, 0, &x);
    tcc_matmul_launch launch = {.m = (int)shape.m,
                                .n = (int)shape.n,
                                .k = (int)shape.k,
                                .batch = (int)shape.batch,
                                .activation = (tcc_activation)shape.activation};
    memcpy(launch.leading, shape.leading, sizeof launch.leading);
    memcpy(launch.batch_strides, shape.batch_strides, sizeof launch.batch_strides);
    if (!scattered_to) launch.peers = tcc_site_peers(plan, site);
    int64_t blocks = tiles_of(shape.m, kernel->tile) * tiles_of(shape.n, kernel->tile) * shape.batch * team->size;
    tcc_kernel whole = {kernel->function, blocks, TCC_MATMUL_THREADS, .shared_bytes = kernel->shared_bytes};
    TRY(tcc_add_launch(l, LANE_MAIN, &whole, &launch, sizeof launch));
    tcc_last_action(plan)->launch.patched = team->size * KERNEL_OPERANDS;
    tcc_matmul_launch *parameter = tcc_last_action(plan)->launch.last_parameter;
    for (int turn = 0; turn < team->size; turn++) {
        int slot = (team->position + team->size + (scattered_to ? turn + 1 : -turn)) % team->size;
        if (!slot_shape(l, row, slot, &x).has_addend) x.spans[TCC_MATMUL_C].bytes = 0;
        if (scattered_to && slot != team->position)
            x.spans[TCC_MATMUL_D] = tcc_peer_span(plan, site.team, slot, *scattered_to);
        memcpy(parameter->offsets[turn], x.offsets, sizeof parameter->offsets[turn]);
        for (int i = 0; i < KERNEL_OPERANDS; i++) TRY(tcc_add_span(plan, x.spans[i]));
    }
    return scattered_to ? TCC_OK : tcc_add_span(plan, tcc_site_span(plan, site));
}
