/* Arrays of any float type, to and from f32. */
#ifndef TCC_HOST_FLOATS_H
#define TCC_HOST_FLOATS_H

#include <cublasLt.h>

int twin_float_bytes(cudaDataType_t type);
void twin_widen(float *to, const void *from, int64_t count, cudaDataType_t type);
void twin_narrow(void *to, const float *from, int64_t count, cudaDataType_t type);

#endif
