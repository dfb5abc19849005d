#include "codegen/matmul/cost.h"

#include "codegen/matmul/matmul.h"

enum { OWN_MATMUL_SPEED = 80 }; /* percent of cuBLASLt's: mma.sync reaches about 60% of peak, and the library 75% */

int64_t gemm_ns(const Target *target, const Gemm *gemm, bool tails_overlap) {
    static const struct {
        int rows, columns, speed;
    } tiles[] = {{128, 256, 100}, {256, 128, 100}, {128, 128, 92}, {64, 128, 75}, {128, 64, 75}, {64, 64, 55}};
    int64_t elements = gemm->batch * gemm->m * gemm->n, best = MAX_COST_NS;
    int64_t bytes =
        (gemm->batch * gemm->m + gemm->n) * gemm->k * dtype_bytes(gemm->dtype) + elements * gemm->result_bytes;
    for (int i = 0; i < COUNT(tiles); i++) {
        /* Tiles shrink with the target, so that a small one ranks small products as a real one does large. */
        int64_t shrink = target->shared_bytes_per_block < (48 << 10) ? 16 : 1;
        int64_t rows = tiles[i].rows / shrink, columns = tiles[i].columns / shrink;
        int64_t count = gemm->batch * ceil_div(gemm->m, rows) * ceil_div(gemm->n, columns);
        /* The library wins back about half of a last wave's idle SMs, and splits k if there are very few tiles. */
        int64_t paid = tails_overlap ? count : min64((count + round_up(count, target->sms)) / 2, 4 * count);
        int64_t flops = saturating_product(saturating_product(paid, 2 * rows * columns), gemm->k);
        best = min64(best, matmul_ns(target, gemm->dtype, flops, 0) * 100 / tiles[i].speed);
    }
    int64_t one = max64(best, memory_ns(target, bytes)) + (tails_overlap ? 0 : target->launch_ns) + 1;
    return min64(saturating_product(one, gemm->calls), MAX_COST_NS);
}

Gemm matmul_gemm(const Graph *graph, const Matmul *matmul) {
    const Node *node = graph_node(graph, matmul->node);
    bool rereads = matmul->slots.count && !matmul->slots.strides[MM_D];
    for (int i = 0; i < matmul->loop_count; i++) rereads |= !matmul->loops[i].strides[MM_D];
    return (Gemm){graph_arg(graph, node, 0)->dtype,
                  matmul->m,
                  matmul->n,
                  matmul->k,
                  matmul->batch,
                  matmul_calls(matmul) / max64(1, matmul->slots.count),
                  dtype_bytes(node->dtype) * (1 + rereads)};
}

int64_t matmul_step_ns(const Target *target, const Graph *graph, const Matmul *matmul) {
    Gemm gemm = matmul_gemm(graph, matmul);
    gemm.calls = matmul_calls(matmul);
    return gemm_ns(target, &gemm, false);
}

int own_matmul_tile(const Target *target, const Gemm *slot, int members) {
    if (target->shared_bytes_per_block < (48 << 10) || min64(slot->m, slot->n) <= 32) return 32;
    int64_t large_tiles = members * slot->batch * ceil_div(slot->m, 128) * ceil_div(slot->n, 128);
    return target->shared_bytes_per_block >= (96 << 10) && min64(slot->m, slot->n) > 64 && large_tiles >= target->sms
               ? 128
               : 64;
}

/* Smaller tiles load more for each product, and a slot's last tile may be partly empty. */
int64_t own_matmul_ns(const Target *target, const Gemm *slot, int members) {
    int64_t tile = own_matmul_tile(target, slot, members), speed = OWN_MATMUL_SPEED *
                                                                   (tile == 128  ? 100
                                                                    : tile == 64 ? 65
                                                                                 : 35) /
                                                                   100;
    int64_t tiles = members * slot->batch * ceil_div(slot->m, tile) * ceil_div(slot->n, tile);
    int64_t flops = saturating_product(saturating_product(round_up(tiles, target->sms), 2 * tile * tile), slot->k);
    int64_t bytes = 2 * (members * slot->batch * slot->m * (slot->k + slot->n) + slot->n * slot->k);
    return target->launch_ns + max64(matmul_ns(target, slot->dtype, flops, 0) * 100 / speed, memory_ns(target, bytes));
}

/* Fitted to times on an H100, which docs/performance.md lists. Speeds are in percent of cuBLASLt's on a large product.
 */
enum {
    WIDE_LOOP_SPEED = 106,
    NARROW_LOOP_SPEED = 102,
    WIDE_FP8_LOOP_SPEED = 101,
    NARROW_FP8_LOOP_SPEED = 87,
    STORE_DEPTH = 84,        /* storing a byte for each sum takes as long as so much more of k, in 16 bits */
    EPILOGUE_LOAD_SPEED = 64 /* of the memory's: the tensor cores are idle meanwhile */
};

int64_t hopper_tiles(const HopperWork *work) {
    return work->slot.batch * ceil_div(work->slot.m, 128) * ceil_div(work->slot.n, work->tile_columns / work->products);
}

int64_t hopper_tile_ns(const Target *target, const HopperWork *work) {
    const Gemm *slot = &work->slot;
    bool wide = work->tile_columns == 256;
    int speed = dtype_is_fp8(slot->dtype) ? (wide ? WIDE_FP8_LOOP_SPEED : NARROW_FP8_LOOP_SPEED)
                                          : (wide ? WIDE_LOOP_SPEED : NARROW_LOOP_SPEED);
    int64_t sums = target->sms * 128 * work->tile_columns, elements = sums / work->products; /* of a wave */
    int64_t k = round_up(slot->k, 128 / dtype_bytes(slot->dtype));
    return (matmul_ns(target, slot->dtype, 2 * sums * k, 0) +
            matmul_ns(target, DT_BF16, 2 * elements * slot->result_bytes * STORE_DEPTH, 0)) *
               100 / speed +
           matmul_ns(target, DT_F32, 2 * elements * work->instructions, 0) +
           memory_ns(target, elements * work->loaded_bytes) * 100 / EPILOGUE_LOAD_SPEED;
}

int64_t hopper_ns(const Target *target, const HopperWork *work) {
    const Gemm *slot = &work->slot;
    int64_t rows = work->slots * slot->batch * slot->m, waves = ceil_div(work->slots * hopper_tiles(work), target->sms);
    int64_t bytes = (rows + (1 + work->more_weights) * work->products * slot->n) * slot->k * dtype_bytes(slot->dtype) +
                    rows * slot->n * (slot->result_bytes + work->loaded_bytes);
    int64_t tiles_ns = min64(saturating_product(waves, hopper_tile_ns(target, work)), MAX_COST_NS);
    return target->launch_ns + max64(tiles_ns, memory_ns(target, bytes));
}

int quicker_tile_columns(const Target *target, const HopperWork *work) {
    HopperWork narrow = *work, wide = *work;
    narrow.tile_columns = 128, wide.tile_columns = 256;
    return hopper_ns(target, &narrow) <= hopper_ns(target, &wide) ? 128 : 256;
}
