/* Hopper's asynchronous instructions: barriers in shared memory, the copy engine (TMA), wgmma, clusters and dependent
 * launch. host/include/tcc_hopper_ptx.cuh is the twin's. Shared memory goes by its 32-bit address here.
 *
 * wgmma and the trading of registers exist only in a build for sm_90a, so a kernel that uses them has its body under
 * `#if TCC_HOPPER` and takes TCC_HOPPER_BOUNDS. In any other build it then admits one thread, which `create` sees. */
#ifndef TCC_HOPPER_PTX_CUH
#define TCC_HOPPER_PTX_CUH

#include "tcc_device.cuh"
#include "tcc_tensor_map.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TCC_HOPPER 1
#define TCC_HOPPER_BOUNDS(threads) __launch_bounds__(threads, 1)
#else
#define TCC_HOPPER 0
#define TCC_HOPPER_BOUNDS(threads) __launch_bounds__(1)
#endif

/* The first multiple of 1,024 in the block's shared memory, which therefore needs that much to spare. */
TCC_INLINE uint32_t tcc_shared_origin() { return (tcc_shared_address(tcc_shared()) + 1023) & ~1023u; }

template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_load_shared_at(uint32_t at) {
    constexpr int BYTES = N * sizeof(T);
    tcc_pack<T, N> pack;
    uint32_t *w = pack.words;
    TCC_PTX_READ("ld.shared", "r"(at))
    return pack;
}

template <class T, int N> TCC_INLINE void tcc_store_shared_at(uint32_t at, tcc_pack<T, N> pack) {
    constexpr int BYTES = N * sizeof(T);
    const uint32_t *w = pack.words;
    TCC_PTX_WRITE("st.shared", "r"(at))
}

/* The reverse of tcc_load_matrices<false>: lane l gives the address of row l % 8 of matrix l / 8. */
TCC_INLINE void tcc_store_matrices(uint32_t row_at, const uint32_t (&in)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row_at), "r"(in[0]), "r"(in[1]),
                 "r"(in[2]), "r"(in[3])
                 : "memory");
}

/* Named barriers, 1 to 15, among so many threads in whole warps. */
TCC_INLINE void tcc_sync_named(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TCC_INLINE void tcc_arrive_named(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* A warpgroup gives registers back to the block, or takes them. */
template <int COUNT> TCC_INLINE void tcc_shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> TCC_INLINE void tcc_grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* Barriers of 8 bytes in shared memory. A phase ends when all its arrivals and all its expected bytes are in. The
 * thread that initialises them publishes them, and then the block or cluster synchronises. */
TCC_INLINE void tcc_barrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
TCC_INLINE void tcc_publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
TCC_INLINE void tcc_barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
TCC_INLINE void tcc_barrier_expect(uint32_t barrier, int bytes) { /* and arrive */
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/* Waits for the end of the phase of that parity; a new barrier passes a wait for parity 1. After `patience` ticks of
 * 2^32 ns the launch fails. try_wait itself sleeps for a while, so a healthy wait seldom reads the clock. */
TCC_INLINE void tcc_barrier_await(uint32_t barrier, int parity, uint32_t patience) {
    asm volatile("{.reg .pred done; .reg .b32 start, now;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @done bra DONE;\n"
                 "mov.u32 start, %%globaltimer_hi;\n"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @done bra DONE;\n"
                 "mov.u32 now, %%globaltimer_hi; sub.u32 now, now, start; setp.gt.u32 done, now, %2;\n"
                 "@!done bra AGAIN; trap; DONE: }" ::"r"(barrier),
                 "r"(parity), "r"(patience)
                 : "memory");
}

/* The copy engine. Outside the tensor a load gives zeros and still counts the whole box's bytes, and a store writes
 * nothing, except that it fills out a row's last 16 bytes. A box starts at a multiple of 16 bytes in its row, and of
 * 1,024 in shared memory. The map must be part of a __grid_constant__ parameter. */
struct tcc_box {
    int column, row, batch, slot;
};
#define TCC_PTX_BOX "r"(at), "l"(&map), "r"(box.column), "r"(box.row), "r"(box.batch), "r"(box.slot)

TCC_INLINE void tcc_load_box(uint32_t at, const tcc_tensor_map &map, tcc_box box, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2,%3,%4,%5}], [%6];" ::TCC_PTX_BOX,
                 "r"(barrier)
                 : "memory");
}

/* Both ends and the size are multiples of 16 bytes. */
TCC_INLINE void tcc_load_bulk(uint32_t at, const void *from, int bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(at),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}

/* Each store is a group of its own. */
TCC_INLINE void tcc_store_box(uint32_t at, const tcc_tensor_map &map, tcc_box box) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5}], [%0];"
                 "cp.async.bulk.commit_group;" ::TCC_PTX_BOX
                 : "memory");
}

/* Frees the shared memory of all this thread's stores but the last PENDING. It says nothing of where they go. */
template <int PENDING> TCC_INLINE void tcc_await_stores_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
/* All this thread's stores have landed. It must come before a flag that announces them, and before the kernel ends. */
TCC_INLINE void tcc_await_stores_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/* The copy engine and wgmma see memory through a proxy of their own. One of these must lie between an ordinary access
 * and theirs to the same bytes. For shared memory, each thread that made the access fences, before the barrier that
 * hands the bytes over. For global memory, the thread that copies fences: after the flag or barrier that hands it the
 * bytes, and between tcc_await_stores_done and the flag that announces them. */
TCC_INLINE void tcc_fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
TCC_INLINE void tcc_fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/* Clusters of up to eight blocks, which any build for sm_90 or later has. Every thread of the cluster reaches each of
 * its barriers. Meeting orders no access, and only shows that all the blocks have started. */
TCC_INLINE int tcc_cluster_rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}
TCC_INLINE void tcc_meet_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
TCC_INLINE void tcc_sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

TCC_INLINE uint32_t tcc_address_in_cluster(int rank, uint32_t at) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(rank));
    return at;
}

/* The shared memory of the block of that rank, which must be known to have started, and must wait before it exits. */
template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_load_shared_of(int rank, uint32_t at) {
    constexpr int BYTES = N * sizeof(T);
    tcc_pack<T, N> pack;
    uint32_t *w = pack.words;
    TCC_PTX_READ("ld.shared::cluster", "r"(tcc_address_in_cluster(rank, at)))
    return pack;
}

template <class T, int N> TCC_INLINE void tcc_store_shared_of(int rank, uint32_t at, tcc_pack<T, N> pack) {
    constexpr int BYTES = N * sizeof(T);
    const uint32_t *w = pack.words;
    TCC_PTX_WRITE("st.shared::cluster", "r"(tcc_address_in_cluster(rank, at)))
}

/* The thread that awaits that barrier sees what came before the arrival once it has called tcc_fence_cluster. */
TCC_INLINE void tcc_barrier_arrive_of(int rank, uint32_t barrier) {
    asm volatile(
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(tcc_address_in_cluster(rank, barrier))
        : "memory");
}
TCC_INLINE void tcc_fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

/* A dependent launch may start once all blocks of the kernel before it have released it or exited. It must await that
 * kernel before it reads its results, writes anything or releases the next. It may not tcc_fetch those results at all,
 * since ptxas moves such loads across the wait. Both do nothing in an ordinary launch, or before sm_90. */
TCC_INLINE void tcc_await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
TCC_INLINE void tcc_release_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Tensor cores. A warpgroup multiplies 64 rows by COLUMNS, 32 bytes of k at a time. Thread `lane` of its warp w holds,
 * in sums[4j] and sums[4j + 1], row 16w + lane / 4 at columns 8j + lane % 4 * 2 and the next, and in sums[4j + 2] and
 * sums[4j + 3] the row 8 below. They may not be touched between a product and the wait for it. */
template <int COLUMNS> struct tcc_sums {
    float values[COLUMNS / 2];
    __device__ __forceinline__ float &operator[](int i) { return values[i]; }
};

/* A left operand in registers, for DEPTH of k: pairs of 16-bit values, in the order of the sums. */
template <int DEPTH> struct tcc_held_operand {
    uint32_t pairs[DEPTH / 4];
    __device__ __forceinline__ uint32_t &operator[](int i) { return pairs[i]; }
};

/* An operand in boxes. With k along a box's rows, `at` moves 32 bytes for each product, and `across` is unused. With k
 * down them (transposed), it moves 2,048, and `across` is the distance to the box with the next 64 of m or n. Adding n
 * to the descriptor moves `at` by 16 n. */
TCC_INLINE uint64_t tcc_box_operand(uint32_t at, uint32_t across = 16) {
    return (at & 0x3ffff) >> 4 | (uint64_t)(across >> 4) << 16 | (uint64_t)(1024 >> 4) << 32 | 1ull << 62;
}

TCC_INLINE void tcc_begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TCC_INLINE void tcc_commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> TCC_INLINE void tcc_await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of the registers across this point, which is next to a fence or a wait. Sums
 * need one between the wait and their next use. */
template <int COLUMNS> TCC_INLINE void tcc_pin(tcc_sums<COLUMNS> &sums) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) asm volatile("" : "+f"(sums.values[i])::"memory");
}
template <int DEPTH> TCC_INLINE void tcc_pin(tcc_held_operand<DEPTH> &operand) {
#pragma unroll
    for (int i = 0; i < DEPTH / 4; i++) asm volatile("" : "+r"(operand.pairs[i])::"memory");
}

/* clang-format off */
#define TCC_PTX_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define TCC_PTX_D32(i) TCC_PTX_D8(i), TCC_PTX_D8(i + 8), TCC_PTX_D8(i + 16), TCC_PTX_D8(i + 24)
#define TCC_PTX_SUMS_64 TCC_PTX_D32(0)
#define TCC_PTX_SUMS_128 TCC_PTX_D32(0), TCC_PTX_D32(32)
#define TCC_PTX_SUMS_256 TCC_PTX_SUMS_128, TCC_PTX_D32(64), TCC_PTX_D32(96)
#define TCC_PTX_NAMES_64 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                         "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TCC_PTX_NAMES_128 TCC_PTX_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                          "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TCC_PTX_NAMES_256 TCC_PTX_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
                          "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
                          "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
                          "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
/* `adds` names the operand that says whether to add to the sums, and `rest` what follows them in the instruction. */
#define TCC_PTX_WGMMA(n, types, adds, rest, ...) \
    if constexpr (COLUMNS == n) \
        asm volatile("{.reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n types \
                     " {" TCC_PTX_NAMES_##n "}, " rest ";}" : TCC_PTX_SUMS_##n : __VA_ARGS__)
#define TCC_PTX_BOXES "l"(a), "l"(b), "r"((int)adds), "n"((int)A_TRANSPOSED), "n"((int)B_TRANSPOSED)
#define TCC_PTX_HALVES(type) \
    TCC_PTX_WGMMA(64, "k16.f32." type "." type, "%34", "%32, %33, p, 1, 1, %35, %36", TCC_PTX_BOXES); \
    TCC_PTX_WGMMA(128, "k16.f32." type "." type, "%66", "%64, %65, p, 1, 1, %67, %68", TCC_PTX_BOXES); \
    TCC_PTX_WGMMA(256, "k16.f32." type "." type, "%130", "%128, %129, p, 1, 1, %131, %132", TCC_PTX_BOXES)
#define TCC_PTX_BYTES(types) \
    TCC_PTX_WGMMA(64, "k32.f32." types, "%34", "%32, %33, p, 1, 1", TCC_PTX_BOXES); \
    TCC_PTX_WGMMA(128, "k32.f32." types, "%66", "%64, %65, p, 1, 1", TCC_PTX_BOXES); \
    TCC_PTX_WGMMA(256, "k32.f32." types, "%130", "%128, %129, p, 1, 1", TCC_PTX_BOXES)
#define TCC_PTX_PAIRS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)adds), "n"((int)B_TRANSPOSED)
#define TCC_PTX_HELD(type) \
    TCC_PTX_WGMMA(64, "k16.f32." type "." type, "%37", "{%32,%33,%34,%35}, %36, p, 1, 1, %38", TCC_PTX_PAIRS); \
    TCC_PTX_WGMMA(128, "k16.f32." type "." type, "%69", "{%64,%65,%66,%67}, %68, p, 1, 1, %70", TCC_PTX_PAIRS); \
    TCC_PTX_WGMMA(256, "k16.f32." type "." type, "%133", "{%128,%129,%130,%131}, %132, p, 1, 1, %134", TCC_PTX_PAIRS)
/* clang-format on */

/* sums = a b, or += if it `adds`, for 64, 128 or 256 columns. A and B are one 16-bit type, or any two of fp8, which
 * cannot be transposed and is added with fewer bits than f32 has. */
template <class A, class B, bool A_TRANSPOSED, bool B_TRANSPOSED, int COLUMNS>
TCC_INLINE void tcc_multiply(tcc_sums<COLUMNS> &sums, uint64_t a, uint64_t b, bool adds) {
    static_assert(COLUMNS == 64 || COLUMNS == 128 || COLUMNS == 256, "no such product");
    static_assert(sizeof(A) == 2 ? tcc_same<A, B> : sizeof(B) == 1 && !A_TRANSPOSED && !B_TRANSPOSED,
                  "no such product");
    float *d = sums.values;
    if constexpr (tcc_same<A, tcc_bf16>) {
        TCC_PTX_HALVES("bf16");
    } else if constexpr (tcc_same<A, tcc_f16>) {
        TCC_PTX_HALVES("f16");
    } else if constexpr (tcc_same<A, tcc_f8e4m3> && tcc_same<B, tcc_f8e4m3>) {
        TCC_PTX_BYTES("e4m3.e4m3");
    } else if constexpr (tcc_same<A, tcc_f8e4m3>) {
        TCC_PTX_BYTES("e4m3.e5m2");
    } else if constexpr (tcc_same<B, tcc_f8e4m3>) {
        TCC_PTX_BYTES("e5m2.e4m3");
    } else {
        TCC_PTX_BYTES("e5m2.e5m2");
    }
}

/* The same with part `step` of a left operand in registers, in bf16 or f16. */
template <class T, bool B_TRANSPOSED, int COLUMNS, int DEPTH>
TCC_INLINE void tcc_multiply_held(tcc_sums<COLUMNS> &sums, const tcc_held_operand<DEPTH> &held, int step, uint64_t b,
                                  bool adds) {
    static_assert(COLUMNS == 64 || COLUMNS == 128 || COLUMNS == 256, "no such product");
    float *d = sums.values;
    const uint32_t *a = held.pairs + 4 * step;
    if constexpr (tcc_same<T, tcc_bf16>) {
        TCC_PTX_HELD("bf16");
    } else {
        TCC_PTX_HELD("f16");
    }
}

#endif
