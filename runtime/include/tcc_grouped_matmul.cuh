/* Grouped and block-scaled products for any GPU. Aligned 16-bit operands go to the tensor cores, and all others to
 * plain arithmetic. A block makes a `tile` x `tile` part of one of `batch` results.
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
    if constexpr (P::on_tensor_cores)
        tcc_multiply_on_tensor_cores(block);
    else
        tcc_multiply_plainly(p, block);
}

#endif
