/* Grouped and block-scaled products for any GPU. Aligned 16-bit and fp8 operands go to the tensor cores, and all others
 * to plain arithmetic. A block makes a `tile` x `tile` part of one of `batch` results.
 *
 * The generated problem P has the types A, B and D, the sizes, each operand's strides, the pointers a(), b() and d(),
 * and what tcc_hopper_grouped.cuh says of table(), a_scale and b_scale. */
#ifndef TCC_GROUPED_MATMUL_CUH
#define TCC_GROUPED_MATMUL_CUH

#include "tcc_kernels.cuh"
#include "tcc_matmul.cuh"

#ifdef __NVCC__
#pragma nv_diag_suppress declared_but_not_referenced /* each form of the kernel needs only some of a problem */
#endif

/* The operands from their first k, and how far they go. */
template <class P> struct tcc_grouped_block {
    const typename P::A *a;
    const typename P::B *b;
    typename P::D *d;
    int batch, group, top, left, depth;
};

template <class P> TCC_INLINE void tcc_multiply_on_tensor_cores(const tcc_grouped_block<P> &block) {
    constexpr bool a_inner = P::a_depth == 1, b_inner = P::b_depth == 1;
    tcc_operand_tiles<typename P::A, a_inner, P::tile> a(block.a, a_inner ? P::a_row : P::a_depth, block.top, P::m);
    tcc_operand_tiles<typename P::A, b_inner, P::tile> b(block.b, b_inner ? P::b_column : P::b_depth, block.left, P::n);
    tcc_multiply_tile<typename P::A, P::tile>(a, b, block.depth);
    constexpr int width = P::n % 4 ? 1 : 4, across = P::tile / width;
    const int column = (int)threadIdx.x % across * width;
    if (block.left + column >= P::n) return;
    for (int row = (int)threadIdx.x / across; row < min(P::tile, P::m - block.top);
         row += TCC_MATMUL_THREADS / across) {
        float sums[width];
        tcc_unpack(tcc_load_shared<width>((const float *)(tcc_shared() + tcc_sum_place<P::tile>(row, column))), sums);
        tcc_store(block.d + (int64_t)(block.top + row) * P::n + block.left + column, tcc_repack<typename P::D>(sums));
    }
}

/* A thread's share of one stage of an fp8 operand, on its way to shared memory as f16, which holds each value exactly.
 */
template <class T, int TILE> struct tcc_widening_stage {
    static constexpr int chunks = tcc_tiling<TILE>::depth / 8, step = TCC_MATMUL_THREADS / chunks;
    tcc_pack<T, 8> held[(TILE + step - 1) / step];

    __device__ __forceinline__ void fetch(const T *data, int64_t stride, int first, int extent, int k, int k_extent) {
        k += (int)threadIdx.x % chunks * 8;
#pragma unroll
        for (int i = 0; i * step < TILE; i++) {
            const int row = i * step + (int)threadIdx.x / chunks;
            held[i] = {};
            if (row < TILE && first + row < extent && k < k_extent)
                held[i] = tcc_fetch<8>(data + (first + row) * stride + k);
        }
    }

    __device__ __forceinline__ void store(char *stage) const {
#pragma unroll
        for (int i = 0; i * step < TILE; i++) {
            const int row = i * step + (int)threadIdx.x / chunks;
            float values[8];
            tcc_unpack(held[i], values);
            if (row < TILE)
                tcc_store_shared((tcc_f16 *)(stage + tcc_swizzled<chunks>(row, (int)threadIdx.x % chunks)),
                                 tcc_repack<tcc_f16>(values));
        }
    }
};

/* fp8 with k innermost, and blocks of scales that are a multiple of 16 deep. Each block's sum is scaled in f32. */
template <class P> TCC_INLINE void tcc_multiply_widened(const P &p, const tcc_grouped_block<P> &block) {
    constexpr int fragments = tcc_tiling<P::tile>::fragments, depth = tcc_tiling<P::tile>::depth,
                  eighths = 2 * fragments;
    const int lane = (int)threadIdx.x % 32, top = (int)threadIdx.x / 64 * (P::tile / 2),
              left = (int)threadIdx.x / 32 % 2 * (P::tile / 2);
    const int first_row = block.top + top + lane / 4, first_column = block.left + left + lane % 4 * 2;
    const tcc_operand_tiles<tcc_f16, true, P::tile> reader(nullptr, 0, 0, 0);
    char *of_a = tcc_shared(), *of_b = of_a + tcc_tiling<P::tile>::operand_bytes;
    tcc_widening_stage<typename P::A, P::tile> a;
    tcc_widening_stage<typename P::B, P::tile> b;
    float sums[fragments][eighths][4] = {}, unscaled[fragments][eighths][4] = {};
#pragma unroll 1
    for (int first = -depth; first < P::k; first += depth) {
        if (first >= 0) {
            tcc_sync_block();
            a.store(of_a), b.store(of_b);
            tcc_sync_block();
        }
        a.fetch(block.a, P::a_row, block.top, P::m, first + depth, P::k);
        b.fetch(block.b, P::b_column, block.left, P::n, first + depth, P::k);
#pragma unroll 1
        for (int k = 0; first >= 0 && k < min(depth, P::k - first); k += 16) {
            uint32_t rows[fragments][4], columns[4];
#pragma unroll
            for (int i = 0; i < fragments; i++) reader.load(rows[i], of_a, top + 16 * i, k);
#pragma unroll
            for (int j = 0; j < fragments; j++) {
                reader.load(columns, of_b, left + 16 * j, k);
#pragma unroll
                for (int i = 0; i < eighths; i++)
                    tcc_mma<tcc_f16>(unscaled[i / 2][2 * j + i % 2], rows[i / 2], columns[i % 2], columns[2 + i % 2]);
            }
            if ((first + k + 16) % P::scale_depth) continue;
            const int which = (first + k) / P::scale_depth;
            float of_rows[eighths];
#pragma unroll
            for (int i = 0; i < eighths; i++)
                of_rows[i] = p.a_scale(block.batch, min(first_row + 8 * i, P::m - 1), which);
#pragma unroll
            for (int j = 0; j < 2 * eighths; j++) {
                const float of_column =
                    p.b_scale(0, block.group, which, min(first_column + j / 2 * 8 + j % 2, P::n - 1));
#pragma unroll
                for (int i = 0; i < eighths; i++) {
                    float &sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2],
                          &part = unscaled[i / 2][j / 2][i % 2 * 2 + j % 2];
                    sum = fmaf(part * of_rows[i], of_column, sum), part = 0;
                }
            }
        }
    }
#pragma unroll
    for (int i = 0; i < eighths; i++)
#pragma unroll
        for (int j = 0; j < 2 * eighths; j++) {
            const int row = first_row + 8 * i, column = first_column + j / 2 * 8 + j % 2;
            if (row < P::m && column < P::n)
                tcc_put(block.d + (int64_t)row * P::n + column, sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
        }
}

/* Shared memory holds some of k as f32, scaled, with rows and columns innermost. A thread has four columns. */
template <class P> TCC_INLINE void tcc_multiply_plainly(const P &p, const tcc_grouped_block<P> &block) {
    constexpr int depth = P::tile / 4, across = P::tile / 4, rows = P::tile * across / TCC_MATMUL_THREADS,
                  pitch = P::tile + 4;
    float *of_a = (float *)tcc_shared(), *of_b = of_a + depth * pitch, sums[rows][4] = {};
    const int first_row = (int)threadIdx.x / across * rows, first_column = (int)threadIdx.x % across * 4;
    const bool is_inside = block.top + first_row < P::m && block.left + first_column < P::n;
#pragma unroll 1
    for (int first = 0; first < block.depth; first += depth) {
#pragma unroll 2
        for (int i = (int)threadIdx.x; i < depth * P::tile; i += TCC_MATMUL_THREADS) {
            int k = P::a_depth == 1 ? i % depth : i / P::tile, at = P::a_depth == 1 ? i / depth : i % P::tile;
            float x = 0;
            if (first + k < block.depth && block.top + at < P::m) {
                x = tcc_fetch_one(block.a + (block.top + at) * P::a_row + (first + k) * P::a_depth);
                if constexpr (P::scale_depth > 0)
                    x *= p.a_scale(block.batch, block.top + at, (first + k) / P::scale_depth);
            }
            tcc_put_shared(of_a + k * pitch + at, x);
            k = P::b_depth == 1 ? i % depth : i / P::tile, at = P::b_depth == 1 ? i / depth : i % P::tile, x = 0;
            if (first + k < block.depth && block.left + at < P::n) {
                x = tcc_fetch_one(block.b + (block.left + at) * P::b_column + (first + k) * P::b_depth);
                if constexpr (P::scale_depth > 0)
                    x *= p.b_scale(0, block.group, (first + k) / P::scale_depth, block.left + at);
            }
            tcc_put_shared(of_b + k * pitch + at, x);
        }
        tcc_sync_block();
#pragma unroll 4
        for (int k = 0; k < depth && is_inside; k++) {
            float columns[4], pair[2];
            tcc_unpack(tcc_load_shared<4>(of_b + k * pitch + first_column), columns);
#pragma unroll
            for (int i = 0; i < 4 * rows; i++) {
                if (i % 8 == 0) tcc_unpack(tcc_load_shared<2>(of_a + k * pitch + first_row + i / 4), pair);
                sums[i / 4][i % 4] = fmaf(pair[i / 4 % 2], columns[i % 4], sums[i / 4][i % 4]);
            }
        }
        tcc_sync_block();
    }
#pragma unroll
    for (int i = 0; i < 4 * rows; i++) {
        const int row = block.top + first_row + i / 4, column = block.left + first_column + i % 4;
        if (row < P::m && column < P::n) tcc_put(block.d + (int64_t)row * P::n + column, sums[i / 4][i % 4]);
    }
}

/* Neighbouring blocks take tiles of rows that follow each other, and so mostly share their columns of b. */
template <class P> TCC_INLINE void tcc_grouped_matmul(const P &p) {
    constexpr unsigned down = (P::m + P::tile - 1) / P::tile, across = (P::n + P::tile - 1) / P::tile, band = 8;
    const unsigned tile = blockIdx.x / (band * across) * band + blockIdx.x % band;
    const int batch = (int)(tile / down);
    if (batch >= P::batch) return;
    const int entry = tcc_fetch_one(p.table() + batch), group = P::by_depth ? 0 : entry,
              first = P::by_depth ? entry : 0;
    if (entry < 0) return;
    const tcc_grouped_block<P> block = {p.a() + batch * P::a_batch + first * P::a_depth,
                                        p.b() + group * P::b_batch + first * P::b_depth,
                                        p.d() + (int64_t)batch * P::m * P::n,
                                        batch,
                                        group,
                                        (int)(tile % down * P::tile),
                                        (int)(blockIdx.x / band % across * P::tile),
                                        P::by_depth ? tcc_fetch_one(p.table() + batch + 1) - first : P::k};
    if constexpr (P::on_tensor_cores && P::scale_depth > 0)
        tcc_multiply_widened(p, block);
    else if constexpr (P::on_tensor_cores)
        tcc_multiply_on_tensor_cores(block);
    else
        tcc_multiply_plainly(p, block);
}

#endif
