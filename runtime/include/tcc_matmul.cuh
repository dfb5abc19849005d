/* The `kernel` strategy without Hopper: all slots of a collective matmul in one launch of mma.sync, for bf16 and f16.
 *
 * Blocks take the slots in the order of their rounds. In a gather the first blocks only push, and the others wait for
 * their slot. In a scatter a slot's d is its owner's memory.
 *
 * A block makes a TILE x TILE part of d with 2 x 2 warps. cp.async fills a ring of stages in shared memory, swizzled in
 * chunks of 16 bytes so that ldmatrix meets no bank conflict. The sums go out through shared memory too, in whole rows.
 */
#ifndef TCC_MATMUL_CUH
#define TCC_MATMUL_CUH

#include "tcc_gather.cuh"

/* TILE is 128, 64 or 32, and takes 96, 48 or 4 KB of shared memory. */
#define TCC_MATMUL_KERNEL(T, a_has_k_inner, b_has_k_inner, TILE)                                                       \
    { TCC_KERNEL(tcc_collective_matmul<T, a_has_k_inner, b_has_k_inner, TILE>), TILE, tcc_tiling<TILE>::shared_bytes }

template <int TILE> struct tcc_tiling {
    static constexpr int depth = TILE > 32 ? 64 : 16, stages = TILE > 32 ? 3 : 2;
    static constexpr int operand_bytes = TILE * depth * 2, shared_bytes = 2 * stages * operand_bytes;
    static constexpr int fragments = TILE / 32; /* of 16 rows or columns, in a warp's part */
};

/* The byte of a chunk, in a tile whose rows have CHUNKS. Any eight rows' chunks of one column lie in different banks.
 */
template <int CHUNKS> TCC_INLINE int tcc_swizzled(int row, int chunk) {
    int twist = CHUNKS >= 8 ? row % 8 : row * CHUNKS / 8 % CHUNKS;
    return (row * CHUNKS + (chunk ^ twist)) * 16;
}

/* One operand's rows (of a) or columns (of b) of the tile, from the first k. */
template <class T, bool K_INNER, int TILE> struct tcc_operand_tiles {
    static constexpr int depth = tcc_tiling<TILE>::depth;
    static constexpr int rows = K_INNER ? TILE : depth, chunks = (K_INNER ? depth : TILE) / 8;

    const T *first;
    int64_t leading;
    int outer_left;

    __device__ __forceinline__ tcc_operand_tiles(const T *data, int64_t stride, int start, int extent)
        : first(data + start * (K_INNER ? stride : 1)), leading(stride), outer_left(extent - start) {}

    /* What lies past the matrix becomes zeros. */
    __device__ __forceinline__ void fetch(char *stage, int k, int k_extent) const {
        int rows_left = K_INNER ? outer_left : k_extent - k, columns_left = K_INNER ? k_extent - k : outer_left;
        int chunk = (int)threadIdx.x % chunks, row = (int)threadIdx.x / chunks;
        int bytes = 2 * max(0, min(8, columns_left - 8 * chunk));
        const T *from = first + k * (K_INNER ? 1 : leading) + row * leading + 8 * chunk;
        constexpr int step = TCC_MATMUL_THREADS / chunks;
#pragma unroll
        for (int i = 0; i < rows; i += step, row += step, from += step * leading) {
            if (step > rows && row >= rows) break;
            bool inside = bytes && row < rows_left;
            tcc_copy_async(stage + tcc_swizzled<chunks>(row, chunk), inside ? from : first, inside ? bytes : 0);
        }
    }

    /* 16 x 16 elements, as tcc_mma takes an a. */
    __device__ __forceinline__ void load(uint32_t (&fragment)[4], const char *stage, int outer, int k) const {
        int lane = (int)threadIdx.x % 32, outer_half = lane / 8 % 2, k_half = lane / 16;
        int row = (K_INNER ? outer + 8 * outer_half : k + 8 * k_half) + lane % 8;
        int chunk = K_INNER ? k / 8 + k_half : outer / 8 + outer_half;
        tcc_load_matrices<!K_INNER>(fragment, stage + tcc_swizzled<chunks>(row, chunk));
    }
};

/* The byte of an f32 sum. Neither a fragment's pairs nor a row's groups of eight meet in a bank. */
template <int TILE> TCC_INLINE int tcc_sum_place(int row, int column) {
    int group = column / 8 ^ row % 4, half = TILE > 32 ? group & 4 : row % 2 * 4;
    return (row * TILE + group * 8 + (column % 8 ^ half)) * 4;
}

template <class T> struct tcc_result_tile {
    T *d;
    const T *c, *bias; /* or NULL */
    int rows, columns; /* of the matrix that are left */
};

template <class T> TCC_INLINE void tcc_add_elements(float (&sums)[8], const T *from, int count) {
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] += i < count ? tcc_get(from + i) : 0.0f;
}

template <class T, int TILE>
TCC_INLINE void tcc_write_result(const tcc_matmul_launch &launch, const tcc_result_tile<T> &tile) {
    int column = (int)threadIdx.x % (TILE / 8) * 8, count = min(8, tile.columns - column);
    float bias[8] = {};
    if (tile.bias) tcc_add_elements(bias, tile.bias + column, count);
#pragma unroll 1
    for (int row = (int)threadIdx.x / (TILE / 8); row < min(TILE, tile.rows); row += TCC_MATMUL_THREADS / (TILE / 8)) {
        float halves[2][4], sums[8];
#pragma unroll
        for (int half = 0; half < 2; half++)
            tcc_unpack(tcc_load_shared<4>((const float *)(tcc_shared() + tcc_sum_place<TILE>(row, column + 4 * half))),
                       halves[half]);
#pragma unroll
        for (int i = 0; i < 8; i++) sums[i] = halves[i / 4][i % 4] + bias[i];
        if (tile.c) tcc_add_elements(sums, tile.c + row * launch.leading[TCC_MATMUL_C] + column, count);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float x = sums[i];
            if (launch.activation) sums[i] = 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
        }
        T *to = tile.d + row * launch.leading[TCC_MATMUL_D] + column;
        if (count == 8) tcc_store(to, tcc_repack<T>(sums));
#pragma unroll
        for (int i = 0; i < 7; i++)
            if (i < count && count < 8) tcc_put(to + i, sums[i]);
    }
}

/* Leaves the tile's sums in shared memory. */
template <class T, int TILE, class A, class B> TCC_INLINE void tcc_multiply_tile(const A &a, const B &b, int k_extent) {
    typedef tcc_tiling<TILE> tiling;
    constexpr int fragments = tiling::fragments, depth = tiling::depth, stages = tiling::stages;
    int lane = (int)threadIdx.x % 32, top = (int)threadIdx.x / 64 * (TILE / 2),
        left = (int)threadIdx.x / 32 % 2 * (TILE / 2);
    float sums[fragments][2 * fragments][4] = {};
#pragma unroll 1
    for (int step = 1 - stages; step * depth < k_extent; step++) {
        tcc_await_copies<stages - 2>();
        tcc_sync_block();
        int ahead = step + stages - 1;
        if (ahead * depth < k_extent) {
            char *stage = tcc_shared() + ahead % stages * 2 * tiling::operand_bytes;
            a.fetch(stage, ahead * depth, k_extent);
            b.fetch(stage + tiling::operand_bytes, ahead * depth, k_extent);
        }
        tcc_commit_copies();
        if (step < 0) continue;
        const char *stage = tcc_shared() + step % stages * 2 * tiling::operand_bytes;
#pragma unroll
        for (int k = 0; k < depth; k += 16) {
            uint32_t rows[fragments][4], columns[4];
#pragma unroll
            for (int i = 0; i < fragments; i++) a.load(rows[i], stage, top + 16 * i, k);
#pragma unroll
            for (int j = 0; j < fragments; j++) {
                b.load(columns, stage + tiling::operand_bytes, left + 16 * j, k);
#pragma unroll
                for (int i = 0; i < 2 * fragments; i++)
                    tcc_mma<T>(sums[i / 2][2 * j + i % 2], rows[i / 2], columns[i % 2], columns[2 + i % 2]);
            }
        }
    }
    tcc_sync_block();
#pragma unroll
    for (int i = 0; i < 2 * fragments; i++)
#pragma unroll
        for (int j = 0; j < 2 * fragments; j++) {
            const float pair[2] = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
            int place = tcc_sum_place<TILE>(top + 8 * i + lane / 4, left + 8 * j + lane % 4 * 2);
            tcc_store_shared((float *)(tcc_shared() + place), tcc_repack<float>(pair));
        }
    tcc_sync_block();
}

template <class T> TCC_INLINE T *tcc_slot_operand(const tcc_matmul_launch &launch, int round, int operand, int batch) {
    T *data = (T *)launch.operands[round][operand];
    return data && operand != TCC_MATMUL_BIAS ? data + batch * launch.batch_strides[operand] : data;
}

template <class T, bool A_HAS_K_INNER, bool B_HAS_K_INNER, int TILE>
static __global__ void __launch_bounds__(TCC_MATMUL_THREADS)
    tcc_collective_matmul(const __grid_constant__ tcc_matmul_launch launch) {
    const int index = (int)blockIdx.x - launch.pushing_blocks;
    if (index < 0) {
        while (tcc_push_chunk(launch.gather)) continue;
        return;
    }
    /* Rows vary fastest: a slot has few, and blocks that run together then share columns of b. */
    int row_tiles = (launch.m + TILE - 1) / TILE, column_tiles = (launch.n + TILE - 1) / TILE;
    int top = index % row_tiles * TILE, left = index / row_tiles % column_tiles * TILE;
    int batch = index / row_tiles / column_tiles % launch.batch,
        round = index / row_tiles / column_tiles / launch.batch;
    if (launch.gather.peers.own_flags && round && threadIdx.x < 32)
        tcc_push_until_arrival(launch.gather, tcc_gathered_slot(launch.gather.peers, round));
    tcc_operand_tiles<T, A_HAS_K_INNER, TILE> a(tcc_slot_operand<T>(launch, round, TCC_MATMUL_A, batch),
                                                launch.leading[TCC_MATMUL_A], top, launch.m);
    tcc_operand_tiles<T, B_HAS_K_INNER, TILE> b(tcc_slot_operand<T>(launch, round, TCC_MATMUL_B, batch),
                                                launch.leading[TCC_MATMUL_B], left, launch.n);
    tcc_multiply_tile<T, TILE>(a, b, launch.k); /* whose first barrier follows the wait */
    T *d = tcc_slot_operand<T>(launch, round, TCC_MATMUL_D, batch),
      *c = tcc_slot_operand<T>(launch, round, TCC_MATMUL_C, batch);
    T *bias = tcc_slot_operand<T>(launch, round, TCC_MATMUL_BIAS, batch);
    tcc_write_result<T, TILE>(launch, {d + top * launch.leading[TCC_MATMUL_D] + left,
                                       c ? c + top * launch.leading[TCC_MATMUL_C] + left : c, bias ? bias + left : bias,
                                       launch.m - top, launch.n - left});
}

#endif
