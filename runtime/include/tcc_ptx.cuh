/* The GPU's side of tcc_device.cuh: all our inline PTX. host/include/tcc_ptx.cuh is the twin's.
 *
 * Accesses are volatile asm, which keeps them in order among themselves and with barriers, and keeps the compiler from
 * narrowing them or from choosing their cache path. ptxas still schedules them as ordinary loads and stores. */
#ifndef TCC_PTX_CUH
#define TCC_PTX_CUH

#define TCC_INLINE static __device__ __forceinline__
#define TCC_KERNEL(...) ((const void *)__VA_ARGS__)

#include "tcc_soft_floats.h"

#include <math.h>

/* The block's dynamic shared memory. */
TCC_INLINE char *tcc_shared() {
    extern __shared__ __align__(16) char tcc_shared_block[];
    return tcc_shared_block;
}

TCC_INLINE uint32_t tcc_shared_address(const void *p) { return (uint32_t)__cvta_generic_to_shared(p); }

#define TCC_PTX_READ(op, address)                                                                                      \
    if constexpr (BYTES == 16) {                                                                                       \
        asm volatile(op ".v4.b32 {%0,%1,%2,%3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : address);    \
    } else if constexpr (BYTES == 8) {                                                                                 \
        asm volatile(op ".v2.b32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : address);                                  \
    } else {                                                                                                           \
        asm volatile(op ".u%2 %0, [%1];" : "=r"(w[0]) : address, "n"(8 * BYTES));                                      \
    }

#define TCC_PTX_WRITE(op, address)                                                                                     \
    if constexpr (BYTES == 16) {                                                                                       \
        asm volatile(op ".v4.b32 [%0], {%1,%2,%3,%4};" ::address, "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));         \
    } else if constexpr (BYTES == 8) {                                                                                 \
        asm volatile(op ".v2.b32 [%0], {%1,%2};" ::address, "r"(w[0]), "r"(w[1]));                                     \
    } else {                                                                                                           \
        asm volatile(op ".u%2 [%0], %1;" ::address, "r"(w[0]), "n"(8 * BYTES));                                        \
    }

template <tcc_memory M, int BYTES> TCC_INLINE void tcc_read_words(const void *from, uint32_t *w) {
    if constexpr (M == TCC_SHARED) {
        TCC_PTX_READ("ld.shared", "r"(tcc_shared_address(from)))
    } else if constexpr (M == TCC_UNCHANGING) {
        TCC_PTX_READ("ld.global.nc", "l"(from))
    } else if constexpr (M == TCC_STREAMED) {
        TCC_PTX_READ("ld.global.nc.L1::no_allocate.L2::128B", "l"(from))
    } else if constexpr (M == TCC_COHERENT) {
        TCC_PTX_READ("ld.global.cg", "l"(from))
    } else {
        TCC_PTX_READ("ld.global", "l"(from))
    }
}

template <tcc_memory M, int BYTES> TCC_INLINE void tcc_write_words(void *to, const uint32_t *w) {
    if constexpr (M == TCC_SHARED) {
        TCC_PTX_WRITE("st.shared", "r"(tcc_shared_address(to)))
    } else {
        TCC_PTX_WRITE("st.global", "l"(to))
    }
}

/* Two values of a narrow float type, the first in the low bits. */
template <class T> TCC_INLINE uint32_t tcc_narrow_pair(float low, float high) {
    uint32_t bits;
    if constexpr (tcc_same<T, tcc_bf16>) {
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    } else if constexpr (tcc_same<T, tcc_f16>) {
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    } else {
#if __CUDA_ARCH__ >= 890
        uint16_t pair;
        if constexpr (tcc_same<T, tcc_f8e4m3>) {
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
        } else {
            asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
        }
        bits = pair;
#else
        bits = tcc_same<T, tcc_f8e4m3> ? tcc_soft_e4m3(low) | tcc_soft_e4m3(high) << 8
                                       : tcc_soft_e5m2(low) | tcc_soft_e5m2(high) << 8;
#endif
    }
    return bits;
}

TCC_INLINE float tcc_from_f16(uint32_t bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((uint16_t)bits));
    return x;
}

TCC_INLINE uint32_t tcc_e4m3x2_to_f16x2(uint32_t bits) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"((uint16_t)bits));
    return bits;
#else
    return tcc_narrow_pair<tcc_f16>(tcc_soft_from_e4m3(bits), tcc_soft_from_e4m3(bits >> 8));
#endif
}

TCC_INLINE void tcc_from_e4m3x2(uint32_t bits, float &low, float &high) {
#if __CUDA_ARCH__ >= 890
    const uint32_t halves = tcc_e4m3x2_to_f16x2(bits);
    low = tcc_from_f16(halves), high = tcc_from_f16(halves >> 16);
#else
    low = tcc_soft_from_e4m3(bits), high = tcc_soft_from_e4m3(bits >> 8);
#endif
}

/* Each half of a * b + c, for pairs of bf16 or f16, rounded once. */
template <class T> TCC_INLINE uint32_t tcc_fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (tcc_same<T, tcc_bf16>) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
}

/* The greater or the lesser: NaN if either is, and +0 is above -0. */
template <bool GREATER> TCC_INLINE float tcc_pick(float a, float b) {
    if constexpr (GREATER) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    } else {
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    }
    return a;
}

/* The same for each half of two pairs of bf16 or f16. */
template <class T, bool GREATER> TCC_INLINE uint32_t tcc_pick_pairs(uint32_t a, uint32_t b) {
    if constexpr (tcc_same<T, tcc_bf16> && GREATER) {
        asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else if constexpr (tcc_same<T, tcc_bf16>) {
        asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else if constexpr (GREATER) {
        asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
        asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
}

/* (x & mask) ^ flips. With two constants, nvcc would make two instructions of it. */
TCC_INLINE uint32_t tcc_and_xor(uint32_t x, uint32_t mask, uint32_t flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flips));
    return x;
}

TCC_INLINE uint32_t tcc_low_halves(uint32_t first, uint32_t second) { return __byte_perm(first, second, 0x5410); }
TCC_INLINE uint32_t tcc_high_halves(uint32_t first, uint32_t second) { return __byte_perm(first, second, 0x7632); }

/* 2^x within two units in the last place, and 0 where that is under 2^-126. */
TCC_INLINE float tcc_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Every thread of the block, or of the warp, must reach the same one. */
TCC_INLINE void tcc_sync_block() { __syncthreads(); }
TCC_INLINE void tcc_sync_warp() { __syncwarp(); }

TCC_INLINE uint32_t tcc_shuffle_word(uint32_t x, int lane) { return __shfl_sync(~0u, x, lane); }
TCC_INLINE uint32_t tcc_shuffle_word_xor(uint32_t x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
TCC_INLINE uint32_t tcc_or_lanes(uint32_t x) { return __reduce_or_sync(~0u, x); }

/* Blocks hand data over by a fence, an atomic on one word, a fence and coherent reads. Atomics return the old value. */
TCC_INLINE void tcc_fence_device() { __threadfence(); }
TCC_INLINE uint32_t tcc_atomic_add(uint32_t *word, uint32_t x) { return atomicAdd(word, x); }
TCC_INLINE uint32_t tcc_atomic_max(uint32_t *word, uint32_t x) { return atomicMax(word, x); }

/* Sets a flag, perhaps another GPU's, after all that is ordered before this thread. */
TCC_INLINE void tcc_signal(uint32_t *flag, uint32_t epoch) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(epoch) : "memory");
}

/* The same for a flag that counts. */
TCC_INLINE void tcc_signal_add(uint32_t *flag, uint32_t x) {
    asm volatile("red.release.sys.global.add.u32 [%0], %1;" ::"l"(flag), "r"(x) : "memory");
}

/* Whether tcc_await would return at once. It orders nothing. */
TCC_INLINE bool tcc_peek(const uint32_t *flag, uint32_t epoch) {
    uint32_t seen;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
    return (int32_t)(seen - epoch) >= 0;
}

TCC_INLINE void tcc_fence_system() { __threadfence_system(); }

TCC_INLINE uint64_t tcc_nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Waits until a flag has reached `epoch`. It gives up, with false, once `alarm`, a word of host memory, is set, and
 * sets that itself after `timeout_ms`. */
TCC_INLINE bool tcc_await(const uint32_t *flag, uint32_t epoch, uint32_t *alarm, int timeout_ms) {
    uint64_t start = 0;
    for (uint32_t spins = 1;; spins++) {
        uint32_t seen;
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
        if ((int32_t)(seen - epoch) >= 0) return true;
        if (spins % 1024) continue;
        if (*(volatile uint32_t *)alarm) return false;
        if (!start) start = tcc_nanoseconds();
        if (tcc_nanoseconds() - start > (uint64_t)timeout_ms * 1000000) *(volatile uint32_t *)alarm = 1;
    }
}

/* 16 bytes of f32, bf16 or f16, each summed over all GPUs behind a multicast address. There are none before sm_90. */
template <class T> TCC_INLINE void tcc_multicast_sum(const void *from, uint32_t *w) {
#if __CUDA_ARCH__ >= 900
#define TCC_PTX_SUM(type)                                                                                              \
    asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0,%1,%2,%3}, [%4];"                              \
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                                                      \
                 : "l"(from))
    if constexpr (tcc_same<T, float>) {
        TCC_PTX_SUM(".v4.f32");
    } else if constexpr (tcc_same<T, tcc_bf16>) {
        TCC_PTX_SUM(".acc::f32.v4.bf16x2");
    } else {
        TCC_PTX_SUM(".acc::f32.v4.f16x2");
    }
#else
    tcc_read_words<TCC_COHERENT, 16>(from, w);
    __trap();
#endif
}

/* Between accesses to one memory through its own address and through a multicast one. */
TCC_INLINE void tcc_fence_alias() { asm volatile("fence.proxy.alias;" ::: "memory"); }

/* Starts copying 16 bytes to shared memory: `bytes` of them from `from`, then zeros. With 0, `from` is not read. */
TCC_INLINE void tcc_copy_async(void *shared, const void *from, int bytes = 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tcc_shared_address(shared)), "l"(from),
                 "r"(bytes));
}

/* Closes a group of this thread's copies; waits until at most PENDING groups are unfinished. */
TCC_INLINE void tcc_commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING> TCC_INLINE void tcc_await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Starts bringing bytes into L2, from sm_90 on. Their address and their count are multiples of 16. */
TCC_INLINE void tcc_prefetch([[maybe_unused]] const void *from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/* Loads four 8x8 matrices of 16-bit elements. Lane l gives row l % 8 of matrix l / 8, and gets in out[j] elements
 * 2 * (l % 4) and the next of row l / 4 of matrix j, or of its transpose. */
template <bool TRANSPOSED> TCC_INLINE void tcc_load_matrices(uint32_t (&out)[4], const void *shared_row) {
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(tcc_shared_address(shared_row)));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(tcc_shared_address(shared_row)));
    }
}

#define TCC_PTX_MMA(type)                                                                                              \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                                \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                          \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* d[16,8] += a[16,16] b[16,8] across a warp, in bf16 or f16. With g = lane / 4 and t = 2 * (lane % 4), a lane holds
 * the pairs that begin at a[g][t], a[g+8][t], a[g][t+8], a[g+8][t+8]; b[t][g], b[t+8][g]; and d[g][t], d[g+8][t]. */
template <class T> TCC_INLINE void tcc_mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (tcc_same<T, tcc_bf16>) {
        TCC_PTX_MMA("bf16");
    } else {
        TCC_PTX_MMA("f16");
    }
}

#endif
