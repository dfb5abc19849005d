/* The twin's side of Hopper's instructions. include/tcc_hopper_ptx.cuh says what each function does. */
#ifndef TCC_HOPPER_PTX_CUH
#define TCC_HOPPER_PTX_CUH

#include <tcc_device.cuh>
#include <tcc_tensor_map.h>

#define TCC_HOPPER 1
#define TCC_HOPPER_BOUNDS(threads) TCC_TWIN_MARK(TCC_TWIN_FOR_HOPPER + (threads))

TCC_INLINE uint32_t tcc_shared_origin() { return (tcc_shared_address(tcc_shared()) + 1023) & ~1023u; }
TCC_INLINE char *tcc_twin_shared_pointer(uint32_t at) { return tcc_shared() + ((int64_t)at - TCC_TWIN_SHARED_START); }

template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_load_shared_at(uint32_t at) {
    return tcc_load_shared<N>((const T *)tcc_twin_shared_pointer(at));
}
template <class T, int N> TCC_INLINE void tcc_store_shared_at(uint32_t at, tcc_pack<T, N> pack) {
    tcc_store_shared((T *)tcc_twin_shared_pointer(at), pack);
}
TCC_INLINE void tcc_store_matrices(uint32_t row_at, const uint32_t (&in)[4], int line = __builtin_LINE()) {
    tcc_twin_store_matrices(tcc_twin_shared_pointer(row_at), in, line);
}

TCC_INLINE void tcc_sync_named(int id, int threads, int line = __builtin_LINE()) {
    tcc_twin_named_barrier(id, threads, true, line);
}
TCC_INLINE void tcc_arrive_named(int id, int threads, int line = __builtin_LINE()) {
    tcc_twin_named_barrier(id, threads, false, line);
}

template <int COUNT> TCC_INLINE void tcc_shrink_registers(int line = __builtin_LINE()) {
    tcc_twin_trade_registers(COUNT, false, line);
}
template <int COUNT> TCC_INLINE void tcc_grow_registers(int line = __builtin_LINE()) {
    tcc_twin_trade_registers(COUNT, true, line);
}

TCC_INLINE void tcc_barrier_init(uint32_t barrier, int arrivals) { tcc_twin_barrier_init(barrier, arrivals); }
TCC_INLINE void tcc_publish_barriers() { tcc_twin_publish_barriers(); }
TCC_INLINE void tcc_barrier_arrive(uint32_t barrier) { tcc_twin_barrier_arrive(barrier, 0); }
TCC_INLINE void tcc_barrier_expect(uint32_t barrier, int bytes) { tcc_twin_barrier_arrive(barrier, bytes); }
TCC_INLINE void tcc_barrier_await(uint32_t barrier, int parity, uint32_t) { tcc_twin_barrier_await(barrier, parity); }

struct tcc_box {
    int column, row, batch, slot;
};

TCC_INLINE void tcc_load_box(uint32_t at, const tcc_tensor_map &map, tcc_box box, uint32_t barrier) {
    const int corner[] = {box.column, box.row, box.batch, box.slot};
    tcc_twin_load_box(at, &map, corner, barrier);
}
TCC_INLINE void tcc_load_bulk(uint32_t at, const void *from, int bytes, uint32_t barrier) {
    tcc_twin_load_bulk(at, from, bytes, barrier);
}
TCC_INLINE void tcc_store_box(uint32_t at, const tcc_tensor_map &map, tcc_box box) {
    const int corner[] = {box.column, box.row, box.batch, box.slot};
    tcc_twin_store_box(at, &map, corner);
}
template <int PENDING> TCC_INLINE void tcc_await_stores_read() { tcc_twin_await_stores(PENDING, true); }
TCC_INLINE void tcc_await_stores_done() { tcc_twin_await_stores(0, false); }

TCC_INLINE void tcc_fence_async_shared() { tcc_twin_fence(TCC_TWIN_FENCE_ASYNC_SHARED); }
TCC_INLINE void tcc_fence_async_global() { tcc_twin_fence(TCC_TWIN_FENCE_ASYNC_GLOBAL); }

TCC_INLINE int tcc_cluster_rank() { return tcc_twin_cluster_rank(); }
TCC_INLINE void tcc_meet_cluster(int line = __builtin_LINE()) { tcc_twin_cluster_barrier(false, line); }
TCC_INLINE void tcc_sync_cluster(int line = __builtin_LINE()) { tcc_twin_cluster_barrier(true, line); }

template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_load_shared_of(int rank, uint32_t at) {
    tcc_pack<T, N> pack = {};
    __builtin_memcpy(pack.words, tcc_twin_touch_cluster(at, rank, N * sizeof(T), false), N * sizeof(T));
    return pack;
}
template <class T, int N> TCC_INLINE void tcc_store_shared_of(int rank, uint32_t at, tcc_pack<T, N> pack) {
    __builtin_memcpy(tcc_twin_touch_cluster(at, rank, N * sizeof(T), true), pack.words, N * sizeof(T));
}
TCC_INLINE void tcc_barrier_arrive_of(int rank, uint32_t barrier) { tcc_twin_barrier_arrive_in(barrier, rank); }
TCC_INLINE void tcc_fence_cluster() { tcc_twin_fence(TCC_TWIN_FENCE_CLUSTER); }

TCC_INLINE void tcc_await_predecessor() { tcc_twin_await_predecessor(); }
TCC_INLINE void tcc_release_successor() { tcc_twin_release_successor(); }

/* Registers that a product may be using. */
template <class T, int COUNT> struct tcc_twin_guarded {
    T unguarded[COUNT];
    mutable tcc_twin_registers registers = {tcc_twin_registers::TCC_TWIN_FREE, tcc_twin_now.product_fences};

    __forceinline__ T &operator[](int i) {
        if (registers.state != registers.TCC_TWIN_FREE) tcc_twin_refuse_registers(&registers);
        registers.touched_at = tcc_twin_now.product_fences;
        return unguarded[i];
    }
    ~tcc_twin_guarded() {
        if (registers.state == registers.TCC_TWIN_IN_FLIGHT) tcc_twin_refuse_registers(&registers);
    }
};
template <int COLUMNS> struct tcc_sums : tcc_twin_guarded<float, COLUMNS / 2> {};
template <int DEPTH> struct tcc_held_operand : tcc_twin_guarded<uint32_t, DEPTH / 4> {};

template <class T, int COUNT> TCC_INLINE void tcc_pin(tcc_twin_guarded<T, COUNT> &guarded) {
    tcc_twin_registers &registers = guarded.registers;
    if (registers.state == registers.TCC_TWIN_UNPINNED) registers.state = registers.TCC_TWIN_FREE;
}

TCC_INLINE uint64_t tcc_box_operand(uint32_t at, uint32_t across = 16) {
    return (at & 0x3ffff) >> 4 | (uint64_t)(across >> 4) << 16 | (uint64_t)(1024 >> 4) << 32 | 1ull << 62;
}

TCC_INLINE void tcc_begin_products() { tcc_twin_begin_products(); }
TCC_INLINE void tcc_commit_products() { tcc_twin_commit_products(); }
template <int PENDING> TCC_INLINE void tcc_await_products(int line = __builtin_LINE()) {
    tcc_twin_await_products(PENDING, line);
}

template <class T>
constexpr tcc_twin_operand_type tcc_twin_type = tcc_same<T, tcc_bf16>     ? TCC_TWIN_BF16
                                                : tcc_same<T, tcc_f16>    ? TCC_TWIN_F16
                                                : tcc_same<T, tcc_f8e4m3> ? TCC_TWIN_E4M3
                                                                          : TCC_TWIN_E5M2;

template <class A, class B, bool A_TRANSPOSED, bool B_TRANSPOSED, int COLUMNS>
TCC_INLINE void tcc_multiply(tcc_sums<COLUMNS> &sums, uint64_t a, uint64_t b, bool adds, int line = __builtin_LINE()) {
    static_assert(COLUMNS == 64 || COLUMNS == 128 || COLUMNS == 256, "no such product");
    static_assert(sizeof(A) == 2 ? tcc_same<A, B> : sizeof(B) == 1 && !A_TRANSPOSED && !B_TRANSPOSED,
                  "no such product");
    const tcc_twin_operand left = {a, tcc_twin_type<A>, A_TRANSPOSED}, right = {b, tcc_twin_type<B>, B_TRANSPOSED};
    tcc_twin_product product = {left, right, COLUMNS, adds, sums.unguarded, nullptr, &sums.registers, nullptr};
    tcc_twin_multiply(&product, line);
}

template <class T, bool B_TRANSPOSED, int COLUMNS, int DEPTH>
TCC_INLINE void tcc_multiply_held(tcc_sums<COLUMNS> &sums, const tcc_held_operand<DEPTH> &held, int step, uint64_t b,
                                  bool adds, int line = __builtin_LINE()) {
    static_assert(sizeof(T) == 2 && (COLUMNS == 64 || COLUMNS == 128 || COLUMNS == 256), "no such product");
    const tcc_twin_operand left = {0, tcc_twin_type<T>, false}, right = {b, tcc_twin_type<T>, B_TRANSPOSED};
    const uint32_t *pairs = held.unguarded + 4 * step;
    tcc_twin_product product = {left, right, COLUMNS, adds, sums.unguarded, pairs, &sums.registers, &held.registers};
    tcc_twin_multiply(&product, line);
}

#endif
