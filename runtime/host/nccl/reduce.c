/* NCCL's arithmetic. Its max and min drop NaN. */
#include "runtime/host/floats.h"
#include "runtime/host/nccl/comm.h"

#include <math.h>

enum { CHUNK = 1024 };

static void fold_floats(char *total, const char *next, int64_t count, cudaDataType_t type, ncclRedOp_t op) {
    for (int64_t done = 0; done < count; done += CHUNK) {
        float a[CHUNK], b[CHUNK];
        int64_t n = twin_min(CHUNK, count - done), offset = done * twin_float_bytes(type);
        twin_widen(a, total + offset, n, type);
        twin_widen(b, next + offset, n, type);
        for (int64_t i = 0; i < n; i++)
            a[i] = op == ncclSum ? a[i] + b[i] : op == ncclMax ? fmaxf(a[i], b[i]) : fminf(a[i], b[i]);
        twin_narrow(total + offset, a, n, type);
    }
}

/* Sums are taken in `Wrapping`. */
#define FOLD(T, Wrapping)                                                                                              \
    for (int64_t i = 0; i < count; i++) {                                                                              \
        T a = ((T *)total)[i], b = ((const T *)next)[i];                                                               \
        ((T *)total)[i] = (T)(op == ncclSum ? (T)((Wrapping)a + (Wrapping)b) : (op == ncclMax) == (a < b) ? b : a);    \
    }                                                                                                                  \
    break

static void fold(void *total, const void *next, int64_t count, ncclDataType_t type, ncclRedOp_t op) {
    switch (type) {
    case ncclInt8: FOLD(int8_t, uint8_t);
    case ncclUint8: FOLD(uint8_t, uint8_t);
    case ncclInt32: FOLD(int32_t, uint32_t);
    case ncclUint32: FOLD(uint32_t, uint32_t);
    case ncclInt64: FOLD(int64_t, uint64_t);
    case ncclUint64: FOLD(uint64_t, uint64_t);
    case ncclFloat64: FOLD(double, double);
    case ncclFloat16: fold_floats(total, next, count, CUDA_R_16F, op); break;
    case ncclFloat32: fold_floats(total, next, count, CUDA_R_32F, op); break;
    case ncclBfloat16: fold_floats(total, next, count, CUDA_R_16BF, op); break;
    case ncclFloat8e4m3: fold_floats(total, next, count, CUDA_R_8F_E4M3, op); break;
    case ncclFloat8e5m2: fold_floats(total, next, count, CUDA_R_8F_E5M2, op); break;
    }
}

void twin_reduce(void *to, const void *const *sources, int source_count, int64_t count, ncclDataType_t type,
                 ncclRedOp_t op) {
    memcpy(to, sources[0], (size_t)(count * twin_type_bytes(type)));
    for (int i = 1; i < source_count; i++) fold(to, sources[i], count, type, op);
}
