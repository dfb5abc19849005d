/* Hopper's matmul: one persistent block an SM, in which one thread loads by the copy engine, two warpgroups multiply 64
 * rows each by wgmma, and three spare warps push a gather's slot to the peers.
 *
 * The loader fills a ring of stages, each with 128 bytes of k. A `full` barrier counts a stage's bytes in, and an
 * `empty` one its two readers out. Results leave through two staging boxes a warpgroup, while the next tile multiplies.
 * The loader claims tiles from a counter, so a block that NCCL's kernels keep from its SM holds nothing up. A test
 * takes out each line that is marked "sync", and the twin must object.
 *
 * The generated problem gives the sizes and the epilogue:
 *
 *     A, B                      the operands' types
 *     m, n, k, batch, slots     each slot has `batch` products of [m, k] x [k, n]
 *     a, b                      a tcc_operand_form for each
 *     role                      a tcc_matmul_role
 *     products, tile_columns    one product, or two of the same a, each in half of a tile of 128 or 256 columns
 *     outputs                   a tcc_results, with the bytes of each result's element
 *     at_row(tile, row)         the function that turns the sums of two neighbouring columns into results
 *     claims()                  a counter that is zero between launches
 *     totals, finish(totals)    maxima over all elements, and what becomes of them
 *
 * The tensor maps are a's, each product's b, a gather's source, and then each result's, or a scatter's on each member.
 */
#ifndef TCC_HOPPER_MATMUL_CUH
#define TCC_HOPPER_MATMUL_CUH

#include "tcc_gather.cuh"
#include "tcc_kernels.cuh"

#include <tcc_hopper_ptx.cuh>

enum tcc_matmul_role { TCC_ALONE, TCC_GATHERS_A, TCC_GATHERS_B, TCC_SCATTERS };

/* Whether k is the outer dim in memory, and whether the operand differs from batch to batch and from slot to slot. */
enum tcc_operand_form { TCC_PLAIN = 0, TCC_TRANSPOSED = 1, TCC_BATCHED = 2, TCC_SLOTTED = 4 };

struct tcc_tile_place {
    int top, left, batch, slot;
    bool is_own; /* this rank's slot of a gather, which lies in the source */
    int group;   /* b's batch */
    int first_k, depth;
};

template <int... BYTES> struct tcc_results {
    static constexpr int count = sizeof...(BYTES);
    static constexpr int columns_at_once = ((BYTES == 1) || ...) ? 128 : 64; /* whole boxes of each */
    typedef uint32_t pairs[count ? count : 1][2];
};

template <class T> TCC_INLINE void tcc_set_result(uint32_t (&result)[2], tcc_pack<T, 2> pair) {
    result[0] = pair.words[0];
    if constexpr (sizeof(T) == 4) result[1] = pair.words[1];
}

#define TCC_EPILOGUE __attribute__((always_inline))

/* For `finish`, which the multiplying warps all call. */
template <class A> TCC_INLINE void tcc_raise_key(uint32_t *key, A own) {
    own = tcc_reduce_lanes<1, 32>(own);
    if (threadIdx.x % 32 == 0) tcc_atomic_max(key, own.key());
}

/* True in one thread of the warp that arrives last, which then sees all keys. The counter is left zero. */
TCC_INLINE bool tcc_is_last_warp(uint32_t *counter) {
    if (threadIdx.x % 32) return false;
    tcc_fence_device();
    if (tcc_atomic_add(counter, 1u) != 8 * gridDim.x - 1) return false;
    tcc_fence_device();
    tcc_put(counter, 0u);
    return true;
}

#if TCC_HOPPER

/* How a stage's fp8 products join the sums. */
struct tcc_no_scales {
    TCC_METHOD void fetch(int) {}
    template <class Sums> TCC_METHOD void add(Sums &sums, tcc_sums<128> &part, int half) const {
#pragma unroll
        for (int i = 0; i < 64; i++) sums[64 * half + i] += part[i];
    }
};

/* The order of tiles, and the wait before one. Slots go in the order of their rounds. Within a matrix, tiles go down a
 * band of 1,024 rows and then across, so that a wave shares its operands in L2. */
template <class P> struct tcc_slot_order {
    static constexpr int columns = P::tile_columns / P::products, band = 8;
    static constexpr int down = (P::m + 127) / 128, across = (P::n + columns - 1) / columns;
    static constexpr bool gathers = P::role == TCC_GATHERS_A || P::role == TCC_GATHERS_B;
    const tcc_gather &gather;
    int arrived; /* the last slot waited for */

    TCC_METHOD unsigned count() const { return gather.only_pushes ? 0 : P::slots * P::batch * down * across; }

    TCC_METHOD tcc_tile_place at(unsigned index) const {
        unsigned matrix = index / (down * across), within = index % (down * across), round = matrix / P::batch;
        unsigned first = within / (band * across) * band, rest = within % (band * across);
        bool is_short = down % band && first + band > down;
        constexpr unsigned short_band = down % band ? down % band : band;
        int slot = gathers                   ? tcc_gathered_slot(gather.peers, (int)round)
                   : P::role == TCC_SCATTERS ? (int)((gather.peers.position + 1 + round) % P::slots)
                                             : 0;
        return {(int)(first + (is_short ? rest % short_band : rest % band)) * 128,
                (int)(is_short ? rest / short_band : rest / band) * columns,
                (int)(matrix % P::batch),
                slot,
                gathers && !round,
                (int)(matrix % P::batch),
                0,
                P::k};
    }

    TCC_METHOD int depth(unsigned) const { return P::k; }
    TCC_METHOD tcc_no_scales scales(unsigned, int) const { return {}; }
    TCC_METHOD void stored(const tcc_tile_place &) const {}
    TCC_METHOD void leave() const {}

    TCC_METHOD void await(const tcc_tile_place &tile) {
        if (!gathers || tile.is_own || tile.slot == arrived) return;
        arrived = tile.slot;
        tcc_await_slot(gather.peers, tile.slot); /* sync: slot */
        tcc_fence_async_global();                /* sync: slot's proxy */
    }

    TCC_METHOD void spare_warp() const {
        if constexpr (gathers)
            while (tcc_push_chunk(gather)) continue;
    }
};

template <class P> struct tcc_pipeline {
    static constexpr int b_boxes = P::tile_columns / 64, stage_bytes = (2 + b_boxes) * TCC_BOX_BYTES;
    static constexpr int stages = 24 / (2 + b_boxes), depth = TCC_BOX_ROW_BYTES / sizeof(typename P::A);
    static constexpr int own_map = 1 + P::products;
    static constexpr int result_maps = own_map + (P::role == TCC_GATHERS_A || P::role == TCC_GATHERS_B);
    uint32_t origin, patience;
    int stage = 0, parity = 0;

    TCC_METHOD uint32_t boxes() const { return origin + stage * stage_bytes; }
    TCC_METHOD uint32_t staging(int group) const { return origin + (24 + 2 * group) * TCC_BOX_BYTES; }
    TCC_METHOD uint32_t full(int of) const { return origin + 28 * TCC_BOX_BYTES + 8 * of; }
    TCC_METHOD uint32_t empty(int of) const { return full(stages + of); }
    /* Where the loader says which tile comes next. It is never eight tiles ahead. */
    TCC_METHOD uint32_t ticket(int number) const { return full(2 * stages) + number % 8 * 4; }
    TCC_METHOD void advance() {
        stage = stage + 1 == stages ? 0 : stage + 1;
        parity ^= !stage;
    }
};

template <int FORM>
TCC_INLINE tcc_box tcc_operand_box(const tcc_tile_place &tile, bool is_own, int batch, int outer, int k) {
    return {FORM & TCC_TRANSPOSED ? outer : k, FORM & TCC_TRANSPOSED ? k : outer, FORM & TCC_BATCHED ? batch : 0,
            FORM & TCC_SLOTTED && !is_own ? tile.slot : 0};
}

template <class P>
TCC_INLINE void tcc_load_tile(tcc_pipeline<P> &ring, const tcc_tensor_map *maps, const tcc_tile_place &tile) {
    const bool own_a = P::role == TCC_GATHERS_A && tile.is_own, own_b = P::role == TCC_GATHERS_B && tile.is_own;
    constexpr int boxes_each = ring.b_boxes / P::products;
#pragma unroll 1
    for (int k = 0; k < tile.depth; k += ring.depth, ring.advance()) {
        const uint32_t full = ring.full(ring.stage);
        if (k) tcc_barrier_await(ring.empty(ring.stage), ring.parity ^ 1, ring.patience); /* sync: empty stage */
        tcc_barrier_expect(full, ring.stage_bytes);
#pragma unroll
        for (int i = 0; i < 2; i++)
            tcc_load_box(ring.boxes() + i * TCC_BOX_BYTES, maps[own_a ? ring.own_map : 0],
                         tcc_operand_box<P::a>(tile, own_a, tile.batch, tile.top + 64 * i, tile.first_k + k), full);
#pragma unroll
        for (int i = 0; i < ring.b_boxes; i++)
            tcc_load_box(
                ring.boxes() + (2 + i) * TCC_BOX_BYTES, maps[own_b ? ring.own_map : 1 + i / boxes_each],
                tcc_operand_box<P::b>(tile, own_b, tile.group, tile.left + i % boxes_each * 64, tile.first_k + k),
                full);
    }
}

/* A tile's number goes with its first stage. So does the end, in a stage of no bytes. */
template <class P, class Order>
TCC_INLINE void tcc_load_tiles(tcc_pipeline<P> &ring, Order &order, const tcc_tensor_map *maps, uint32_t *claims) {
    for (int number = 0;; number++) {
        const uint32_t index = tcc_atomic_add(claims, 1);
        tcc_barrier_await(ring.empty(ring.stage), ring.parity ^ 1, ring.patience); /* sync: empty first stage */
        tcc_store_shared_at(ring.ticket(number), tcc_pack_one<uint32_t>(index));
        if (index >= order.count()) {
            if (index == order.count() + gridDim.x - 1) tcc_atomic_add(claims, ~index); /* the last claim of all */
            return tcc_barrier_arrive(ring.full(ring.stage));
        }
        const tcc_tile_place tile = order.at(index);
        order.await(tile);
        tcc_load_tile(ring, maps, tile);
    }
}

/* One stage's products stay in flight while the next one's are issued. */
template <class P>
TCC_INLINE void tcc_multiply_halves(tcc_pipeline<P> &ring, int group, int depth, tcc_sums<P::tile_columns> &sums) {
    constexpr bool a_turned = P::a & TCC_TRANSPOSED, b_turned = P::b & TCC_TRANSPOSED;
    const bool leads = threadIdx.x % 128 == 0;
    int last = 0;
#pragma unroll 1
    for (int k = 0; k < depth; k += ring.depth, last = ring.stage, ring.advance()) {
        const uint64_t a = tcc_box_operand(ring.boxes() + group * TCC_BOX_BYTES, TCC_BOX_BYTES);
        const uint64_t b = tcc_box_operand(ring.boxes() + 2 * TCC_BOX_BYTES, TCC_BOX_BYTES);
        tcc_barrier_await(ring.full(ring.stage), ring.parity, ring.patience); /* sync: full stage */
        tcc_begin_products();                                                 /* sync: products' fence */
#pragma unroll
        for (int i = 0; i < 4; i++)
            tcc_multiply<typename P::A, typename P::B, a_turned, b_turned>(sums, a + i * (a_turned ? 128 : 2),
                                                                           b + i * (b_turned ? 128 : 2), k || i);
        tcc_commit_products();
        tcc_await_products<1>(); /* sync: earlier products */
        if (k && leads) tcc_barrier_arrive(ring.empty(last));
    }
    tcc_await_products<0>(); /* sync: last products */
    tcc_pin(sums);
    if (leads) tcc_barrier_arrive(ring.empty(last));
}

/* Tensor cores add fp8 products with few bits, so each stage's are added to the sums in f32. They are made 128 columns
 * at a time, to fit the registers. While one warpgroup adds, the other has the tensor cores. */
template <class P, class Scales>
TCC_INLINE void tcc_multiply_bytes(tcc_pipeline<P> &ring, int group, Scales scales, tcc_sums<P::tile_columns> &sums) {
#pragma unroll
    for (int i = 0; i < P::tile_columns / 2; i++) sums[i] = 0;
#pragma unroll 1
    for (int k = 0; k < P::k; k += ring.depth, ring.advance()) {
        const uint64_t a = tcc_box_operand(ring.boxes() + group * TCC_BOX_BYTES);
        scales.fetch(k);
        tcc_barrier_await(ring.full(ring.stage), ring.parity, ring.patience); /* sync: full fp8 stage */
#pragma unroll
        for (int half = 0; half < P::tile_columns / 128; half++) {
            const uint64_t b = tcc_box_operand(ring.boxes() + (2 + 2 * half) * TCC_BOX_BYTES);
            tcc_sums<128> part;
            tcc_begin_products(); /* sync: fp8 products' fence */
#pragma unroll
            for (int i = 0; i < 4; i++)
                tcc_multiply<typename P::A, typename P::B, false, false>(part, a + 2 * i, b + 2 * i, i);
            tcc_commit_products();
            tcc_await_products<0>(); /* sync: fp8 products */
            tcc_pin(part);
            if (half + 1 == P::tile_columns / 128 && threadIdx.x % 128 == 0) tcc_barrier_arrive(ring.empty(ring.stage));
            scales.add(sums, part, half);
            tcc_pin(sums);
        }
    }
}

/* A warpgroup's way out. */
struct tcc_staging {
    uint32_t at;
    int group, side;

    /* A thread has, of each eight columns, a pair in its upper row and then one in its lower. */
    template <int BYTES, class Pairs>
    TCC_METHOD void store(const Pairs *pairs, int result, const tcc_tensor_map &map, tcc_box box) {
        const int thread = (int)threadIdx.x % 128, lane = thread % 32, top = thread / 32 * 16;
        const uint32_t to = at + (side ^= 1) * TCC_BOX_BYTES;
        if (!thread) tcc_await_stores_read<1>(); /* sync: staging read */
        tcc_sync_named(1 + group, 128);          /* sync: staging free */
#pragma unroll
        for (int i = 0; i < 32 / BYTES; i += BYTES == 2 ? 4 : 1) {
            if constexpr (BYTES == 2) {
                const uint32_t four[] = {pairs[i][result][0], pairs[i + 1][result][0], pairs[i + 2][result][0],
                                         pairs[i + 3][result][0]};
                tcc_store_matrices(to + (top + lane % 16) * 128 + ((i / 2 + lane / 16) ^ lane % 8) * 16, four);
            } else {
                const int byte = (i / 2 * 8 + lane % 4 * 2) * BYTES;
                const uint32_t place = to + (top + i % 2 * 8 + lane / 4) * 128 + (byte ^ lane / 4 * 16);
                if constexpr (BYTES == 1) tcc_store_shared_at(place, tcc_pack<tcc_f8e4m3, 2>{{pairs[i][result][0]}});
                if constexpr (BYTES == 4)
                    tcc_store_shared_at(place, tcc_pack<float, 2>{{pairs[i][result][0], pairs[i][result][1]}});
            }
        }
        tcc_fence_async_shared();       /* sync: staging's proxy */
        tcc_sync_named(1 + group, 128); /* sync: staging full */
        if (!thread) tcc_store_box(to, map, box);
    }

    template <int BYTES, int COLUMNS, class Pairs>
    TCC_METHOD void store_boxes(const Pairs *pairs, int result, const tcc_tensor_map &map, tcc_box box) {
        constexpr int width = TCC_BOX_ROW_BYTES / BYTES;
#pragma unroll
        for (int i = 0; i < COLUMNS / width; i++, box.column += width)
            store<BYTES>(pairs + i * width / 4, result, map, box);
    }
};

/* Past the matrix's edge the epilogue sees its last row or pair again, and the copy engine drops the results. */
template <class P, int... BYTES>
TCC_INLINE void tcc_finish_tile(const P &problem, tcc_results<BYTES...> results, tcc_sums<P::tile_columns> &sums,
                                typename P::totals &totals, const tcc_tile_place &tile,
                                [[maybe_unused]] const tcc_tensor_map *maps, tcc_staging &staging) {
    constexpr int columns = P::tile_columns / P::products, at_once = results.columns_at_once;
    static_assert(columns % at_once == 0 && P::n % 2 == 0, "a tile has whole boxes, and a row whole pairs");
    const int thread = (int)threadIdx.x % 128, top = tile.top + 64 * staging.group;
    const int row = top + thread / 32 * 16 + thread % 32 / 4;
    /* Each row's first column is hidden from nvcc, which then reaches the others by constant offsets. */
    int left[] = {tile.left + thread % 4 * 2, tile.left + thread % 4 * 2};
    asm("" : "+r"(left[0]), "+r"(left[1]));
    const auto upper = problem.at_row(tile, P::m % 128 ? min(row, P::m - 1) : row);
    const auto lower = problem.at_row(tile, P::m % 128 ? min(row + 8, P::m - 1) : row + 8);
#pragma unroll
    for (int first = 0; first < columns; first += at_once) {
        typename tcc_results<BYTES...>::pairs pairs[at_once / 4];
#pragma unroll
        for (int i = 0; i < at_once / 4; i++) {
            const int64_t column = (int64_t)left[i % 2] + first + i / 2 * 8;
            const bool inside = (P::m % 128 == 0 || row + i % 2 * 8 < P::m) && (P::n % columns == 0 || column < P::n);
            float products[P::products][2];
#pragma unroll
            for (int j = 0; j < 2 * P::products; j++)
                products[j / 2][j % 2] = sums[(j / 2 * columns + first) / 2 + 2 * i + j % 2];
            (i % 2 ? lower : upper)(P::n % columns ? min((int)column, P::n - 2) : column, inside, products, pairs[i],
                                    totals);
        }
        [[maybe_unused]] constexpr bool scatters = P::role == TCC_SCATTERS;
        [[maybe_unused]] const tcc_box box = {tile.left + first, top, tile.batch, scatters ? 0 : tile.slot};
        [[maybe_unused]] int result = 0;
        ((staging.store_boxes<BYTES, at_once>(pairs, result, maps[scatters ? tile.slot : result], box), result++), ...);
    }
}

template <class P, class Order>
TCC_INLINE void tcc_multiply_tiles(const P &problem, Order order, const tcc_tensor_map *maps, uint32_t patience) {
    tcc_pipeline<P> ring = {tcc_shared_origin(), patience};
    if (!threadIdx.x) {
        for (int stage = 0; stage < ring.stages; stage++) {
            tcc_barrier_init(ring.full(stage), 1);
            tcc_barrier_init(ring.empty(stage), 2);
        }
        tcc_publish_barriers(); /* sync: barriers' fence */
    }
    tcc_sync_block(); /* sync: barriers */
    const int group = (int)tcc_shuffle_word(threadIdx.x / 128, 0) - 1;
    if (group < 0) {
        tcc_shrink_registers<40>();
        if (threadIdx.x >= 32) order.spare_warp();
        if (!threadIdx.x) tcc_load_tiles(ring, order, maps, problem.claims()), order.leave();
    } else {
        tcc_grow_registers<232>();
        tcc_staging staging = {ring.staging(group), group, 0};
        tcc_sums<P::tile_columns> sums;
        typename P::totals totals;
#pragma unroll 1
        for (int number = 0;; number++) {
            tcc_barrier_await(ring.full(ring.stage), ring.parity, ring.patience); /* sync: ticket */
            const uint32_t index = tcc_shuffle_word(tcc_load_shared_at<1, uint32_t>(ring.ticket(number)).words[0], 0);
            if (index >= order.count()) break;
            if constexpr (sizeof(typename P::A) == 1) {
                tcc_multiply_bytes(ring, group, order.scales(index, group), sums);
            } else {
                tcc_multiply_halves(ring, group, order.depth(index), sums);
            }
            const tcc_tile_place tile = order.at(index);
            tcc_finish_tile(problem, typename P::outputs(), sums, totals, tile, maps + ring.result_maps, staging);
            order.stored(tile);
        }
        if (order.count()) problem.finish(totals);
        if (threadIdx.x % 128 == 0) tcc_await_stores_done(); /* sync: stores */
    }
}

#elif defined(__NVCC__)
#pragma nv_diag_suppress declared_but_not_referenced /* all that a problem declares */
#endif

template <class P, int MAPS>
TCC_INLINE void tcc_hopper_matmul([[maybe_unused]] const P &problem,
                                  [[maybe_unused]] const tcc_hopper_launch<MAPS> &launch) {
#if TCC_HOPPER
    tcc_multiply_tiles(problem, tcc_slot_order<P>{launch.head.gather, -1}, launch.maps, launch.head.patience);
#endif
}

#endif
