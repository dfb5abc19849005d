/* The twin's side of tcc_device.cuh, and the little of CUDA C++ that kernels use. include/tcc_ptx.cuh says what each
 * function does. */
#ifndef TCC_PTX_CUH
#define TCC_PTX_CUH

#include "tcc_twin_device.h"

/* The C header alone: with <cmath> behind it, a small file takes several times as long to compile. */
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...) TCC_TWIN_BOUNDS(__VA_ARGS__, )
#define __grid_constant__
#define __expf expf
#define __logf logf
#define __clzll __builtin_clzll
#define __ffs __builtin_ffs
static inline int __popc(unsigned x) { return x ? 1 + __popc(x & (x - 1)) : 0; } /* the builtin would need libgcc */

static const uint3 &threadIdx = tcc_twin_now.thread, &blockIdx = tcc_twin_now.block;
[[maybe_unused]] static const uint3 &blockDim = tcc_twin_now.block_size, &gridDim = tcc_twin_now.grid_size;

/* Unpacks cudaLaunchKernelExC's array of pointers, one parameter at a time. */
template <class... Left> struct tcc_twin_caller {
    template <auto F, class... Taken> static __forceinline__ void call(void *const *, const Taken &...taken) {
        F(taken...);
    }
};
template <class Next, class... Left> struct tcc_twin_caller<Next, Left...> {
    template <auto F, class... Taken> static __forceinline__ void call(void *const *left, const Taken &...taken) {
        tcc_twin_caller<Left...>::template call<F>(left + 1, taken..., *(const Next *)*left);
    }
};

template <auto F> struct tcc_twin_entry;
template <class... P, void (*F)(P...)> struct tcc_twin_entry<F> {
    static void call(void *const *parameters) { tcc_twin_caller<P...>::template call<F>(parameters); }
    static const void *entry() { return (const void *)F; }
    static constexpr tcc_twin_kernel kernel = {call, entry, sizeof...(P), {sizeof(P)...}, {alignof(P)...}};
};
#define TCC_KERNEL(...) ((const void *)&tcc_twin_entry<&__VA_ARGS__>::kernel)

TCC_INLINE int __float_as_int(float x) { return (int)__float_as_uint(x); }
TCC_INLINE float __int_as_float(int bits) { return __uint_as_float((uint32_t)bits); }
TCC_INLINE float __fmul_rn(float a, float b) { return a * b; }
TCC_INLINE float __fadd_rn(float a, float b) { return a + b; }
TCC_INLINE float __fdividef(float a, float b) { return a / b; }
TCC_INLINE uint32_t __umulhi(uint32_t a, uint32_t b) { return (uint32_t)((uint64_t)a * b >> 32); }
#define rsqrtf(x) (1.0f / sqrtf(x))
template <class T> TCC_INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T> TCC_INLINE T max(T a, T b) { return a < b ? b : a; }

TCC_INLINE char *tcc_shared() { return tcc_twin_now.shared; }
TCC_INLINE uint32_t tcc_shared_address(const void *p) {
    return TCC_TWIN_SHARED_START + (uint32_t)((const char *)p - tcc_shared());
}

template <tcc_memory M, int BYTES> TCC_INLINE void tcc_read_words(const void *from, uint32_t *words) {
    constexpr tcc_twin_access reads[] = {TCC_TWIN_READ, TCC_TWIN_COHERENT_READ, TCC_TWIN_SHARED_READ,
                                         TCC_TWIN_UNCHANGING_READ, TCC_TWIN_UNCHANGING_READ};
    if (tcc_twin_now.watched) from = tcc_twin_touch(from, BYTES, reads[M]);
    words[0] = 0;
    __builtin_memcpy(words, from, BYTES);
}

template <tcc_memory M, int BYTES> TCC_INLINE void tcc_write_words(void *to, const uint32_t *words) {
    if (tcc_twin_now.watched) to = tcc_twin_touch(to, BYTES, M == TCC_SHARED ? TCC_TWIN_SHARED_WRITE : TCC_TWIN_WRITE);
    __builtin_memcpy(to, words, BYTES);
}

template <class T> TCC_INLINE uint32_t tcc_narrow_pair(float low, float high) {
    if constexpr (tcc_same<T, tcc_bf16>) return tcc_soft_bf16(low) | tcc_soft_bf16(high) << 16;
    if constexpr (tcc_same<T, tcc_f16>) return tcc_soft_f16(low) | tcc_soft_f16(high) << 16;
    if constexpr (tcc_same<T, tcc_f8e4m3>) return tcc_soft_e4m3(low) | tcc_soft_e4m3(high) << 8;
    if constexpr (tcc_same<T, tcc_f8e5m2>) return tcc_soft_e5m2(low) | tcc_soft_e5m2(high) << 8;
}

TCC_INLINE float tcc_from_f16(uint32_t bits) { return tcc_soft_from_f16(bits); }
TCC_INLINE void tcc_from_e4m3x2(uint32_t bits, float &low, float &high) {
    low = tcc_soft_from_e4m3(bits), high = tcc_soft_from_e4m3(bits >> 8);
}

TCC_INLINE uint32_t tcc_e4m3x2_to_f16x2(uint32_t bits) {
    return tcc_narrow_pair<tcc_f16>(tcc_soft_from_e4m3(bits), tcc_soft_from_e4m3(bits >> 8));
}

/* Only for a sum or a product alone, which a float holds exactly enough to be rounded again. */
template <class T> TCC_INLINE uint32_t tcc_fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    auto half = [](uint32_t x) { return tcc_same<T, tcc_bf16> ? __uint_as_float(x << 16) : tcc_soft_from_f16(x); };
    return tcc_narrow_pair<T>(half(a) * half(b) + half(c), half(a >> 16) * half(b >> 16) + half(c >> 16));
}

template <bool GREATER> TCC_INLINE float tcc_pick(float a, float b) {
    if (a != a || b != b) return NAN;
    return (a == b ? __float_as_int(a) > __float_as_int(b) : a > b) == GREATER ? a : b;
}

template <class T, bool GREATER> TCC_INLINE uint32_t tcc_pick_pairs(uint32_t a, uint32_t b) {
    auto half = [](uint32_t x) { return tcc_same<T, tcc_bf16> ? __uint_as_float(x << 16) : tcc_soft_from_f16(x); };
    return tcc_narrow_pair<T>(tcc_pick<GREATER>(half(a), half(b)), tcc_pick<GREATER>(half(a >> 16), half(b >> 16)));
}

TCC_INLINE uint32_t tcc_and_xor(uint32_t x, uint32_t mask, uint32_t flips) { return (x & mask) ^ flips; }
TCC_INLINE uint32_t tcc_low_halves(uint32_t first, uint32_t second) { return (first & 0xffffu) | second << 16; }
TCC_INLINE uint32_t tcc_high_halves(uint32_t first, uint32_t second) { return first >> 16 | (second & 0xffff0000u); }

TCC_INLINE float tcc_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

TCC_INLINE void tcc_sync_block(int line = __builtin_LINE()) { tcc_twin_sync_block(line); }
TCC_INLINE void tcc_sync_warp() { tcc_twin_sync_warp(); }
TCC_INLINE uint32_t tcc_shuffle_word(uint32_t x, int lane) { return tcc_twin_shuffle(x, lane); }
TCC_INLINE uint32_t tcc_shuffle_word_xor(uint32_t x, int mask) { return tcc_twin_shuffle(x, (int)threadIdx.x ^ mask); }
TCC_INLINE uint32_t tcc_or_lanes(uint32_t x) {
    for (int mask = 1; mask < 32; mask *= 2) x |= tcc_shuffle_word_xor(x, mask);
    return x;
}
TCC_INLINE void tcc_fence_system() { tcc_twin_fence(TCC_TWIN_FENCE_SYSTEM); }
TCC_INLINE void tcc_fence_device() { tcc_twin_fence(TCC_TWIN_FENCE_DEVICE); }

TCC_INLINE uint32_t tcc_atomic_add(uint32_t *word, uint32_t x) {
    if (tcc_twin_now.watched) word = (uint32_t *)tcc_twin_touch(word, 4, TCC_TWIN_ATOMIC);
    return (*word += x) - x;
}

TCC_INLINE uint32_t tcc_atomic_max(uint32_t *word, uint32_t x) {
    if (tcc_twin_now.watched) word = (uint32_t *)tcc_twin_touch(word, 4, TCC_TWIN_ATOMIC);
    uint32_t old = *word;
    *word = max(old, x);
    return old;
}

TCC_INLINE void tcc_signal(uint32_t *flag, uint32_t epoch) { tcc_twin_signal(flag, epoch, false); }
TCC_INLINE void tcc_signal_add(uint32_t *flag, uint32_t x) { tcc_twin_signal(flag, x, true); }
TCC_INLINE bool tcc_peek(const uint32_t *flag, uint32_t epoch) { return tcc_twin_peek(flag, epoch); }
TCC_INLINE bool tcc_await(const uint32_t *flag, uint32_t epoch, uint32_t *alarm, int) {
    return tcc_twin_await(flag, epoch, alarm);
}

template <class T> TCC_INLINE void tcc_multicast_sum(const void *from, uint32_t *words) {
    tcc_twin_multicast_sum(words, from, sizeof(T) == 2, tcc_same<T, tcc_bf16>);
}
TCC_INLINE void tcc_fence_alias() { tcc_twin_fence(TCC_TWIN_FENCE_ALIAS); }

TCC_INLINE void tcc_copy_async(void *shared, const void *from, int bytes = 16) {
    tcc_twin_copy_async(shared, from, bytes);
}
TCC_INLINE void tcc_prefetch(const void *from, int bytes) {
    if (tcc_twin_now.watched) tcc_twin_prefetch(from, bytes);
}
TCC_INLINE void tcc_commit_copies() { tcc_twin_commit_copies(); }
template <int PENDING> TCC_INLINE void tcc_await_copies() { tcc_twin_await_copies(PENDING); }

template <bool TRANSPOSED>
TCC_INLINE void tcc_load_matrices(uint32_t (&out)[4], const void *shared_row, int line = __builtin_LINE()) {
    tcc_twin_load_matrices(out, shared_row, TRANSPOSED, line);
}

template <class T>
TCC_INLINE void tcc_mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE()) {
    tcc_twin_mma(d, a, b0, b1, tcc_same<T, tcc_bf16>, line);
}

#endif
