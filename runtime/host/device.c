/* Devices, their attributes and the texts of errors. */
#include "runtime/host/stream.h"

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration";
    case cudaErrorInvalidDevice: return "invalid device";
    case cudaErrorNotReady: return "not ready";
    case cudaErrorLaunchFailure: return "the twin found a fault";
    case cudaErrorUnknown: return "unknown error";
    default: return "not permitted";
    }
}

cudaError_t cudaGetLastError(void) {
    TWIN_LOCKED;
    cudaError_t error = twin.failed ? cudaErrorLaunchFailure : twin.self->last_error;
    twin.self->last_error = cudaSuccess;
    return error;
}

#define CHECK_DEVICE(device)                                                                                           \
    if ((device) < 0 || (device) >= twin.config.devices)                                                               \
    return CUDA_REFUSE(cudaErrorInvalidDevice, "no device %d among %d", device, twin.config.devices)

cudaError_t cudaGetDeviceCount(int *count) {
    CUDA_CALL;
    *count = twin.config.devices;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    CUDA_CALL;
    *device = twin.self->device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    CUDA_CALL;
    CHECK_DEVICE(device);
    twin.self->device = device;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    CUDA_CALL;
    CHECK_DEVICE(device);
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = twin.config.sms; return cudaSuccess;
    case cudaDevAttrL2CacheSize: *value = (int)twin.config.l2_bytes; return cudaSuccess;
    case cudaDevAttrComputeCapabilityMajor: *value = twin.config.arch / 10; return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor: *value = twin.config.arch % 10; return cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = (int)twin.config.shared_bytes_per_block; return cudaSuccess;
    }
    return CUDA_REFUSE(cudaErrorInvalidValue, "the twin has no attribute %d", attribute);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    CUDA_CALL;
    *least = 0, *greatest = -5;
    return cudaSuccess;
}

static bool can_map(int device, int peer) {
    return device != peer && !twin_has_bit(twin.config.without_peer_access, device);
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    CUDA_CALL;
    CHECK_DEVICE(device);
    CHECK_DEVICE(peer);
    *can = can_map(device, peer);
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned int flags) {
    (void)flags;
    CUDA_CALL;
    CHECK_DEVICE(peer);
    int device = twin.self->device;
    if (!can_map(device, peer)) return CUDA_REFUSE(cudaErrorPeerAccessUnsupported, "no link to device %d", peer);
    bool *maps = &twin.devices[device].maps_peer[peer];
    if (*maps) return CUDA_REFUSE(cudaErrorPeerAccessAlreadyEnabled, "device %d is mapped already", peer);
    *maps = true;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    CUDA_CALL;
    CUDA_OUTSIDE_CAPTURE(NULL);
    return twin_finish_device(__func__, twin.self->device);
}
