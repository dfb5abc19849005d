#include "runtime/host/floats.h"

#include <string.h>
#include <tcc_twin_device.h>

int twin_float_bytes(cudaDataType_t type) { return type == CUDA_R_32F ? 4 : type >= CUDA_R_8F_E4M3 ? 1 : 2; }

#define CONVERT(assignment)                                                                                            \
    for (int64_t i = 0; i < count; i++) assignment;                                                                    \
    break

void twin_widen(float *to, const void *from, int64_t count, cudaDataType_t type) {
    const uint16_t *halves = from;
    const uint8_t *bytes = from;
    switch (type) {
    case CUDA_R_16BF: CONVERT(to[i] = __uint_as_float((uint32_t)halves[i] << 16));
    case CUDA_R_16F: CONVERT(to[i] = tcc_soft_from_f16(halves[i]));
    case CUDA_R_8F_E4M3: CONVERT(to[i] = tcc_soft_from_e4m3(bytes[i]));
    case CUDA_R_8F_E5M2: CONVERT(to[i] = tcc_soft_from_f16((uint32_t)bytes[i] << 8));
    default: memcpy(to, from, sizeof(float) * (size_t)count);
    }
}

void twin_narrow(void *to, const float *from, int64_t count, cudaDataType_t type) {
    uint16_t *halves = to;
    uint8_t *bytes = to;
    switch (type) {
    case CUDA_R_16BF: CONVERT(halves[i] = (uint16_t)tcc_soft_bf16(from[i]));
    case CUDA_R_16F: CONVERT(halves[i] = (uint16_t)tcc_soft_f16(from[i]));
    case CUDA_R_8F_E4M3: CONVERT(bytes[i] = (uint8_t)tcc_soft_e4m3(from[i]));
    case CUDA_R_8F_E5M2: CONVERT(bytes[i] = (uint8_t)tcc_soft_e5m2(from[i]));
    default: memcpy(to, from, sizeof(float) * (size_t)count);
    }
}
