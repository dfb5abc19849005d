/* What kernels are written with. Every access to memory goes through these functions, so that the host twin sees it.
 * They stand on tcc_ptx.cuh, of which the include path chooses the GPU's or the twin's. */
#ifndef TCC_DEVICE_CUH
#define TCC_DEVICE_CUH

#include <stdint.h>

struct tcc_bf16 {
    uint16_t bits;
};
struct tcc_f16 {
    uint16_t bits;
};
struct tcc_f8e4m3 {
    uint8_t bits;
};
struct tcc_f8e5m2 {
    uint8_t bits;
};

/* A coherent read sees what other blocks wrote in this launch. An unchanging one is of a buffer that the launch does
 * not write, and so may be issued ahead of earlier stores. A streamed one is too, and takes no room in L1. */
enum tcc_memory { TCC_GLOBAL, TCC_COHERENT, TCC_SHARED, TCC_UNCHANGING, TCC_STREAMED };

template <class A, class B> constexpr bool tcc_same = false;
template <class A> constexpr bool tcc_same<A, A> = true;

#include <tcc_ptx.cuh>

/* The type that a stored type is computed in. */
template <class T> struct tcc_computed { typedef float type; };
template <> struct tcc_computed<int32_t> { typedef int32_t type; };
template <> struct tcc_computed<uint32_t> { typedef uint32_t type; };
template <> struct tcc_computed<int64_t> { typedef int64_t type; };
template <> struct tcc_computed<int8_t> { typedef int32_t type; };
template <> struct tcc_computed<uint8_t> { typedef int32_t type; };
template <> struct tcc_computed<bool> { typedef bool type; };
template <class T> using tcc_value = typename tcc_computed<T>::type;

/* N elements as they lie in memory: what one access moves. */
template <class T, int N> struct tcc_pack {
    static_assert(N > 0 && (N & (N - 1)) == 0 && N * sizeof(T) <= 16, "a pack is 1, 2, 4, 8 or 16 bytes");
    uint32_t words[(N * sizeof(T) + 3) / 4];
};

/* Elements i and, in a pack of several, i + 1, of a type of one or two bytes. */
template <class T> TCC_INLINE void tcc_widen_pair(uint32_t bits, float &low, float &high) {
    if constexpr (tcc_same<T, tcc_bf16>) {
        low = __uint_as_float(bits << 16), high = __uint_as_float(bits & 0xffff0000u);
    } else if constexpr (tcc_same<T, tcc_f16>) {
        low = tcc_from_f16(bits), high = tcc_from_f16(bits >> 16);
    } else if constexpr (tcc_same<T, tcc_f8e5m2>) {
        low = tcc_from_f16(bits << 8), high = tcc_from_f16(bits & 0xff00u);
    } else {
        tcc_from_e4m3x2(bits, low, high);
    }
}

template <class T, int N> TCC_INLINE void tcc_unpack(tcc_pack<T, N> pack, tcc_value<T> (&out)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        uint32_t bits = pack.words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
        if constexpr (tcc_same<T, bool>) {
            out[i] = (bits & 0xffu) != 0;
        } else if constexpr (tcc_same<T, int64_t>) {
            out[i] = (int64_t)((uint64_t)pack.words[2 * i + 1] << 32 | bits);
        } else if constexpr (tcc_same<T, float>) {
            out[i] = __uint_as_float(bits);
        } else if constexpr (!tcc_same<tcc_value<T>, float>) {
            out[i] = (T)bits;
        } else if constexpr (N == 1) {
            float unused;
            tcc_widen_pair<T>(bits, out[0], unused);
        } else if (i % 2 == 0) {
            tcc_widen_pair<T>(bits, out[i], out[i | 1]);
        }
    }
}

/* Rounds to nearest even. fp8 saturates, and keeps a NaN. An integer wraps. */
template <class T, int N> TCC_INLINE tcc_pack<T, N> tcc_repack(const tcc_value<T> (&in)[N]) {
    tcc_pack<T, N> pack = {};
#pragma unroll
    for (int i = 0; i < N; i++) {
        uint32_t bits = 0;
        if constexpr (tcc_same<T, float>) {
            bits = __float_as_uint(in[i]);
        } else if constexpr (!tcc_same<tcc_value<T>, float>) {
            bits = sizeof(T) == 1 ? (uint8_t)in[i] : (uint32_t)in[i];
            if constexpr (sizeof(T) == 8) pack.words[2 * i + 1] = (uint32_t)((uint64_t)in[i] >> 32);
        } else if (i % 2 == 0) {
            bits = tcc_narrow_pair<T>(in[i], N > 1 ? in[(i | 1) % N] : 0.0f);
        }
        pack.words[i * sizeof(T) / 4] |= bits << (i * sizeof(T) % 4 * 8);
    }
    return pack;
}

template <class T> TCC_INLINE tcc_value<T> tcc_only_element(tcc_pack<T, 1> pack) {
    tcc_value<T> out[1];
    tcc_unpack(pack, out);
    return out[0];
}

template <class T> TCC_INLINE tcc_pack<T, 1> tcc_pack_one(tcc_value<T> x) {
    const tcc_value<T> in[1] = {x};
    return tcc_repack<T>(in);
}

/* x as it would be after a store as T and a load. */
template <class T> TCC_INLINE tcc_value<T> tcc_round(tcc_value<T> x) { return tcc_only_element(tcc_pack_one<T>(x)); }

template <tcc_memory M, int N, class T> TCC_INLINE tcc_pack<T, N> tcc_load_from(const T *from) {
    tcc_pack<T, N> pack;
    tcc_read_words<M, N * sizeof(T)>(from, pack.words);
    return pack;
}

/* Each is one access, aligned to its size. */
template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_load(const T *from) {
    return tcc_load_from<TCC_GLOBAL, N>(from);
}
template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_fetch(const T *from) {
    return tcc_load_from<TCC_UNCHANGING, N>(from);
}
template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_stream(const T *from) {
    return tcc_load_from<TCC_STREAMED, N>(from);
}
template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_load_coherent(const T *from) {
    return tcc_load_from<TCC_COHERENT, N>(from);
}
template <int N, class T> TCC_INLINE tcc_pack<T, N> tcc_load_shared(const T *from) {
    return tcc_load_from<TCC_SHARED, N>(from);
}
template <class T, int N> TCC_INLINE void tcc_store(T *to, tcc_pack<T, N> pack) {
    tcc_write_words<TCC_GLOBAL, N * sizeof(T)>(to, pack.words);
}
template <class T, int N> TCC_INLINE void tcc_store_shared(T *to, tcc_pack<T, N> pack) {
    tcc_write_words<TCC_SHARED, N * sizeof(T)>(to, pack.words);
}

template <class T> TCC_INLINE tcc_value<T> tcc_get(const T *from) { return tcc_only_element(tcc_load<1>(from)); }
template <class T> TCC_INLINE tcc_value<T> tcc_fetch_one(const T *from) { return tcc_only_element(tcc_fetch<1>(from)); }
template <class T> TCC_INLINE tcc_value<T> tcc_get_coherent(const T *from) {
    return tcc_only_element(tcc_load_coherent<1>(from));
}
template <class T> TCC_INLINE tcc_value<T> tcc_get_shared(const T *from) {
    return tcc_only_element(tcc_load_shared<1>(from));
}
template <class T> TCC_INLINE void tcc_put(T *to, tcc_value<T> x) { tcc_store(to, tcc_pack_one<T>(x)); }
template <class T> TCC_INLINE void tcc_put_shared(T *to, tcc_value<T> x) { tcc_store_shared(to, tcc_pack_one<T>(x)); }

/* The x of lane `lane`, or of this lane ^ `mask`. All 32 lanes of the warp take part. */
template <class T> TCC_INLINE T tcc_shuffle(T x, int lane) {
    tcc_pack<T, 1> pack = tcc_pack_one<T>(x);
#pragma unroll
    for (unsigned i = 0; i < (sizeof(T) + 3) / 4; i++) pack.words[i] = tcc_shuffle_word(pack.words[i], lane);
    return tcc_only_element(pack);
}
template <class T> TCC_INLINE T tcc_shuffle_xor(T x, int mask) {
    tcc_pack<T, 1> pack = tcc_pack_one<T>(x);
#pragma unroll
    for (unsigned i = 0; i < (sizeof(T) + 3) / 4; i++) pack.words[i] = tcc_shuffle_word_xor(pack.words[i], mask);
    return tcc_only_element(pack);
}

#endif
