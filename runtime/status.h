/* Failures: the message is kept where it arises, and the status goes up. */
#ifndef TCC_STATUS_H
#define TCC_STATUS_H

#include <cublasLt.h>
#include <tcc_runtime.h>

tcc_status tcc_fail(tcc_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Adds to the message of a failure the name of its step. */
tcc_status tcc_in_step(tcc_status status, const char *name);

/* `call` is the text of the call, of which the message keeps the name. */
tcc_status tcc_check_cuda(cudaError_t error, const char *call);
tcc_status tcc_check_nccl(ncclResult_t result, const char *call);
tcc_status tcc_check_cublas(cublasStatus_t status, const char *call);

#define TRY(expression)                                                                                                \
    do {                                                                                                               \
        tcc_status tried = (expression);                                                                               \
        if (tried) return tried;                                                                                       \
    } while (0)
#define TRY_CUDA(call) TRY(tcc_check_cuda(call, #call))
#define TRY_NCCL(call) TRY(tcc_check_nccl(call, #call))
#define TRY_CUBLAS(call) TRY(tcc_check_cublas(call, #call))
#define TRY_HOST_MEMORY(pointer) TRY((pointer) ? TCC_OK : tcc_out_of_memory())

static inline tcc_status tcc_out_of_memory(void) {
    tcc_fail(TCC_ERROR_MEMORY, "out of host memory");
    return TCC_ERROR_MEMORY;
}

#endif
