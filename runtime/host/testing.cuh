/* For the twin's tests: a fresh twin with a stream and a few buffers, which must all be gone at the end. */
#ifndef TCC_HOST_TESTING_CUH
#define TCC_HOST_TESTING_CUH

#include "lib/test.h"
#include "runtime/platform.h"

#include <initializer_list>
#include <tcc_device.cuh>
#include <tcc_twin.h>

struct test_twin {
    cudaStream_t streams[2] = {};
    void *allocations[8] = {};
    int allocation_count = 0;

    explicit test_twin(tcc_twin_config config = {}) {
        tcc_twin_configure(&config);
        for (cudaStream_t &stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    }
    test_twin(const test_twin &) = delete;

    ~test_twin() {
        for (void *allocation : allocations) cudaFree(allocation);
        for (cudaStream_t stream : streams) cudaStreamDestroy(stream);
        CHECK_EQ(tcc_twin_live_objects(), 0);
    }

    /* The twin's device memory is the host's, so a test may fill and read it directly. */
    template <class T> T *allocate(size_t count) {
        cudaMalloc(&allocations[allocation_count], count * sizeof(T));
        return (T *)allocations[allocation_count++];
    }

    template <class T> T *zeros(size_t count) { return (T *)memset(allocate<T>(count), 0, count * sizeof(T)); }

    struct shape {
        unsigned blocks, threads;
        size_t shared_bytes = 0;
        int stream = 0;
        const cudaLaunchAttribute *attribute = nullptr;
    };

    template <class... Parameters> cudaError_t launch(const void *kernel, shape in, Parameters... parameters) {
        cudaLaunchConfig_t config = {{in.blocks, 1, 1},
                                     {in.threads, 1, 1},
                                     in.shared_bytes,
                                     streams[in.stream],
                                     const_cast<cudaLaunchAttribute *>(in.attribute),
                                     in.attribute != nullptr};
        void *pointers[] = {&parameters..., nullptr};
        return cudaLaunchKernelExC(&config, kernel, pointers);
    }

    /* The twin's fault, or "". */
    static const char *finish() {
        cudaDeviceSynchronize();
        return tcc_twin_error() ? tcc_twin_error() : "";
    }

    static bool finishes_cleanly() {
        if (*finish()) fprintf(stderr, "%s\n", tcc_twin_error());
        return !tcc_twin_error();
    }
};

inline cudaLaunchAttribute cooperative() {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeCooperative};
    attribute.val.cooperative = 1;
    return attribute;
}

inline tcc_twin_config seeded(int seed) {
    tcc_twin_config config = {};
    config.seed = (uint64_t)seed;
    return config;
}

#endif
