#include "runtime/status.h"

#include "runtime/platform.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[1536];

const char *tcc_last_error(void) { return message; }

tcc_status tcc_fail(tcc_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

tcc_status tcc_in_step(tcc_status status, const char *name) {
    size_t used = status && name ? strlen(message) : 0;
    if (used) snprintf(message + used, sizeof message - used, ", in step '%s'", name);
    return status;
}

static tcc_status fail_in_call(tcc_status status, const char *call, const char *text, const char *detail) {
    if (!*detail) detail = tcc_platform_detail();
    return tcc_fail(status, "%.*s: %s%s%s", (int)strcspn(call, "("), call, text, *detail ? ": " : "", detail);
}

tcc_status tcc_check_cuda(cudaError_t error, const char *call) {
    if (error == cudaSuccess) return TCC_OK;
    cudaGetLastError(); /* or the caller's next check would find it */
    tcc_status status = error == cudaErrorMemoryAllocation         ? TCC_ERROR_MEMORY
                        : error == cudaErrorNoKernelImageForDevice ? TCC_ERROR_UNSUPPORTED
                                                                   : TCC_ERROR_CUDA;
    return fail_in_call(status, call, cudaGetErrorString(error), "");
}

tcc_status tcc_check_nccl(ncclResult_t result, const char *call) {
    if (result == ncclSuccess || result == ncclInProgress) return TCC_OK;
    return fail_in_call(TCC_ERROR_NCCL, call, ncclGetErrorString(result), ncclGetLastError(NULL));
}

tcc_status tcc_check_cublas(cublasStatus_t status, const char *call) {
    if (status == CUBLAS_STATUS_SUCCESS) return TCC_OK;
    return fail_in_call(TCC_ERROR_CUBLAS, call, cublasLtGetStatusString(status), "");
}
