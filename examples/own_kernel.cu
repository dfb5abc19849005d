/* The kernel that own_kernel.yaml calls. It uses tcc's loads and stores, and no <<< >>>, only so that the host twin can
 * run it too. */
#include <tcc_device.cuh>
#include <tcc_runtime.h>

static __global__ void gate_kernel(const tcc_bf16 *gate, const tcc_bf16 *up, tcc_bf16 *out, int64_t count,
                                   float scale) {
    int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float positive = fmaxf(tcc_fetch_one(gate + i), 0.0f);
    tcc_put(out + i, scale * positive * positive * tcc_fetch_one(up + i));
}

extern "C" int squared_gate(const tcc_call *call) {
    int64_t count = call->sizes[0] * call->sizes[1];
    float scale = (float)call->numbers[0];
    void *arguments[] = {(void *)&call->operands[0], (void *)&call->operands[1], (void *)&call->results[0], &count,
                         &scale};
    cudaLaunchConfig_t config = {};
    config.gridDim = {(unsigned)((count + 255) / 256), 1, 1};
    config.blockDim = {256, 1, 1};
    config.stream = call->stream;
    return cudaLaunchKernelExC(&config, TCC_KERNEL(gate_kernel), arguments);
}
