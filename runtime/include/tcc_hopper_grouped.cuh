/* Hopper's matmul with an order of tiles that comes from device memory, with scales by blocks, and with rows that its
 * spare warps fetch from other ranks and take back to them. Beyond tcc_hopper_matmul.cuh's, the generated problem has:
 *
 *     by_depth, table()     each batch's matrix of b, or -1 from some batch on; or by depth, where each one's k begins
 *     scale_depth           of a block, or 0
 *     a_scale(batch, row, block), b_scale(product, group, block, column)
 *     scales_by_box         one of b's holds for 64 columns
 *     pulls, pushes         the bytes of a row of a that comes from its home, and of a result that goes there; or 0
 *
 * With either of the last: slot_rows(), which says whose row each slot holds; home_rows, of each member; and counts(),
 * which are zero between launches. Rows come from pulled_from(), where one serves `each` in turn, to pulled_to(). They
 * go from pushed_from() to pushed_to(). The outer two lie alike on all members, and barriers stand around the launch.
 *
 * Warps claim rows from counters, so nothing waits for a block that is not resident. */
#ifndef TCC_HOPPER_GROUPED_CUH
#define TCC_HOPPER_GROUPED_CUH

#include "tcc_hopper_matmul.cuh"
#include "tcc_routing.cuh"

#if TCC_HOPPER

template <class P> struct tcc_block_scales {
    static constexpr int boxes = P::tile_columns / 64, boxes_each = boxes / P::products;
    const P &problem;
    tcc_tile_place tile;
    int row, block;
    float of_a[2], of_b[boxes];

    TCC_METHOD void fetch(int k) {
        block = k / P::scale_depth;
#pragma unroll
        for (int i = 0; i < 2; i++) of_a[i] = problem.a_scale(tile.batch, min(row + 8 * i, P::m - 1), block);
#pragma unroll
        for (int box = 0; box < boxes && P::scales_by_box; box++) of_b[box] = of_column(box, 0);
    }

    TCC_METHOD float of_column(int box, int within) const {
        return problem.b_scale(box / boxes_each, tile.group, block,
                               min(tile.left + box % boxes_each * 64 + within, P::n - 1));
    }

    /* A thread's sum i is in column i / 4 * 8 + lane % 4 * 2 + i % 2, and in its lower row if i / 2 is odd. */
    TCC_METHOD void add(tcc_sums<P::tile_columns> &sums, tcc_sums<128> &part, int half) const {
#pragma unroll
        for (int j = 0; j < 32; j++) {
            const int i = j / 2 * 4 + j % 2, box = 2 * half + i / 32;
            const float b =
                P::scales_by_box ? of_b[box] : of_column(box, i % 32 / 4 * 8 + (int)threadIdx.x % 4 * 2 + i % 2);
            sums[64 * half + i] = fmaf(part[i], of_a[0] * b, sums[64 * half + i]);
            sums[64 * half + i + 2] = fmaf(part[i + 2], of_a[1] * b, sums[64 * half + i + 2]);
        }
    }
};

/* Tiles go down a band of eight and then across. A band may hold several batches, which then mostly share their b. */
template <class P> struct tcc_grouped_order {
    static constexpr int columns = P::tile_columns / P::products, band = 8, claimed_rows = 4;
    static constexpr int down = (P::m + 127) / 128, across = (P::n + columns - 1) / columns;
    enum { PULLED, PUSHED, LEFT, ARRIVED, FINISHED = ARRIVED + P::batch }; /* among the counts */
    const P &problem;
    const tcc_peers &peers;
    int used; /* batches */

    TCC_METHOD unsigned count() const { return used * down * across; }

    TCC_METHOD tcc_tile_place at(unsigned index) const {
        const unsigned first = index / (band * across) * band, rest = index % (band * across);
        const unsigned height = min((unsigned)band, used * down - first), tile = first + rest % height;
        const int batch = (int)(tile / down), entry = tcc_fetch_one(problem.table() + batch);
        tcc_tile_place place = {
            (int)(tile % down) * 128, (int)(rest / height) * columns, batch, 0, false, entry, 0, P::k};
        if constexpr (P::by_depth) { /* an empty group multiplies what lies past the end, which reads as zeros */
            const int depth = tcc_fetch_one(problem.table() + batch + 1) - entry;
            place.first_k = depth ? entry : P::k, place.depth = max(depth, 1);
        }
        return place;
    }

    TCC_METHOD int depth(unsigned index) const { return P::by_depth ? at(index).depth : P::k; }

    TCC_METHOD auto scales(unsigned index, int group) const {
        const int row = 64 * group + (int)threadIdx.x % 128 / 32 * 16 + (int)threadIdx.x % 32 / 4;
        const tcc_tile_place tile = at(index);
        return tcc_block_scales<P>{problem, tile, tile.top + row, 0, {}, {}};
    }

    TCC_METHOD void await([[maybe_unused]] const tcc_tile_place &tile) const {
        if constexpr (P::pulls > 0) {
            const uint32_t *arrived = problem.counts() + ARRIVED;
            tcc_await_count(peers, arrived + tile.batch, P::m / claimed_rows); /* sync: rows */
            tcc_fence_async_global();                                          /* sync: rows' proxy */
        }
    }

    TCC_METHOD void stored([[maybe_unused]] const tcc_tile_place &tile) const {
        if constexpr (P::pushes > 0) {
            if (threadIdx.x % 128) return;
            tcc_await_stores_done();  /* sync: results */
            tcc_fence_async_global(); /* sync: results' proxy */
            tcc_signal_add(problem.counts() + FINISHED + tile.batch, 1);
        }
    }

    /* The first of some slots, for the whole warp. */
    TCC_METHOD int claim(int which) const {
        return claimed_rows *
               (int)tcc_shuffle_word(threadIdx.x % 32 ? 0 : tcc_atomic_add(problem.counts() + which, 1u), 0);
    }

    TCC_METHOD char *at_home(const void *own, int row, int each, int bytes) const {
        const int64_t distance = peers.data[row / P::home_rows] - peers.data[peers.position];
        return (char *)own + distance + (int64_t)(row % P::home_rows / each) * bytes;
    }

    TCC_METHOD void pull_rows() const {
        for (int first; (first = claim(PULLED)) < used * P::m;) {
#pragma unroll 1
            for (int slot = first; slot < first + claimed_rows; slot++) {
                const int row = tcc_fetch_one(problem.slot_rows() + slot);
                tcc_move_row<P::pulls>((char *)problem.pulled_to() + (int64_t)slot * P::pulls,
                                       row < 0 ? nullptr : at_home(problem.pulled_from(), row, P::each, P::pulls));
            }
            tcc_fence_device();
            tcc_sync_warp(); /* sync: lanes that pull */
            if (threadIdx.x % 32 == 0) tcc_signal_add(problem.counts() + ARRIVED + first / P::m, 1);
        }
    }

    TCC_METHOD void push_rows() const {
        const bool leads = threadIdx.x % 32 == 0;
        const uint32_t *finished = problem.counts() + FINISHED;
        for (int first; (first = claim(PUSHED)) < used * P::m;) {
            if (leads) tcc_await_count(peers, finished + first / P::m, 2 * across); /* sync: tiles */
            tcc_sync_warp();                                                        /* sync: lanes that push */
#pragma unroll 1
            for (int slot = first; slot < first + claimed_rows; slot++) {
                const int row = tcc_fetch_one(problem.slot_rows() + slot);
                if (row >= 0)
                    tcc_move_row<P::pushes>(at_home(problem.pushed_to(), row, 1, P::pushes),
                                            (const char *)problem.pushed_from() + (int64_t)slot * P::pushes);
            }
        }
    }

    TCC_METHOD void spare_warp() const {
        if constexpr (P::pulls > 0) pull_rows();
        if constexpr (P::pushes > 0) push_rows();
        if (threadIdx.x % 32 == 0) leave();
    }

    /* By the loader and by each spare warp. The last of all clears the counts. */
    TCC_METHOD void leave() const {
        if constexpr (P::pulls + P::pushes > 0) {
            tcc_fence_device();
            if (tcc_atomic_add(problem.counts() + LEFT, 1u) != 4 * gridDim.x - 1) return;
            tcc_fence_device();
            for (int i = 0; i < ARRIVED + used; i++) tcc_put(problem.counts() + i, 0u);
            for (int i = 0; i < used; i++) tcc_put(problem.counts() + FINISHED + i, 0u);
        }
    }
};

#endif

template <class P, int MAPS>
TCC_INLINE void tcc_hopper_grouped([[maybe_unused]] const P &problem,
                                   [[maybe_unused]] const tcc_hopper_launch<MAPS> &launch) {
#if TCC_HOPPER
    int used = 0;
#pragma unroll 8
    for (int batch = (int)threadIdx.x % 32; batch < P::batch && !P::by_depth; batch += 32)
        used += tcc_fetch_one(problem.table() + batch) >= 0;
    used = P::by_depth ? P::batch : tcc_warp_total(used);
    tcc_multiply_tiles(problem, tcc_grouped_order<P>{problem, launch.head.gather.peers, used}, launch.maps,
                       launch.head.patience);
#endif
}

#endif
