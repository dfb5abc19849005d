/* Streams, events, capture and leaks. */
#include "runtime/host/testing.cuh"

enum { SEEDS = 8 };

static __global__ void add_to_column(float *x, unsigned column) {
    tcc_put(x + 4 * threadIdx.x + column, tcc_get(x + 4 * threadIdx.x + column) + 1);
}

static void order(const test_twin &twin, int first, int then) {
    cudaEvent_t event;
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    CHECK(!cudaEventRecord(event, twin.streams[first]) && !cudaStreamWaitEvent(twin.streams[then], event, 0));
    cudaEventDestroy(event);
}

enum link { NOTHING, EVENT, EVENT_TOO_EARLY, HOST, OTHER_COLUMN };

static const char *add_on_two_streams(int seed, link between) {
    test_twin twin(seeded(seed));
    float *x = twin.zeros<float>(128);
    if (between == EVENT_TOO_EARLY) order(twin, 0, 1);
    twin.launch(TCC_KERNEL(add_to_column), {1, 32}, x, 1u);
    if (between == EVENT) order(twin, 0, 1);
    if (between == HOST) cudaStreamSynchronize(twin.streams[0]);
    twin.launch(TCC_KERNEL(add_to_column), {1, 32, 0, 1}, x, between == OTHER_COLUMN ? 2u : 1u);
    if (!*twin.finish()) CHECK_EQ(x[125] + x[126], 2);
    return twin.finish();
}

static void only_events_and_the_host_order_streams() {
    for (int seed = 0; seed < SEEDS; seed++) {
        for (link good : {EVENT, HOST, OTHER_COLUMN}) CHECK(!*add_on_two_streams(seed, good));
        for (link bad : {NOTHING, EVENT_TOO_EARLY})
            CHECK_CONTAINS(add_on_two_streams(seed, bad), "race between streams");
    }
}

static void the_default_stream_waits_only_for_blocking_ones() {
    for (int blocking = 0; blocking < 2; blocking++) {
        test_twin twin;
        cudaStreamDestroy(twin.streams[0]);
        cudaStreamCreateWithFlags(&twin.streams[0], blocking ? cudaStreamDefault : cudaStreamNonBlocking);
        float *x = twin.allocate<float>(128), host[2] = {};
        cudaMemset(x, 0, 512);
        twin.launch(TCC_KERNEL(add_to_column), {1, 32}, x, 1u);
        cudaMemcpy(host, x, sizeof host, cudaMemcpyDeviceToHost);
        CHECK(blocking ? twin.finishes_cleanly() && host[1] == 1 : *twin.finish());
    }
}

static void work_is_lazy() {
    int not_yet = 0;
    for (int seed = 0; seed < SEEDS; seed++) {
        test_twin twin(seeded(seed));
        float *x = twin.zeros<float>(128);
        twin.launch(TCC_KERNEL(add_to_column), {1, 32}, x, 0u);
        not_yet += x[0] == 0;
        while (cudaStreamQuery(twin.streams[0]) == cudaErrorNotReady) continue;
        CHECK_EQ(x[0], 1);
    }
    CHECK(not_yet > SEEDS / 2);
}

static __global__ void wait_or_signal(uint32_t *flag, uint32_t *alarm, bool signals) {
    if (signals) tcc_signal(flag, 1);
    tcc_await(flag, 1, alarm, 1000);
}

/* A kernel that waits for one enqueued after it deadlocks where their streams share a hardware queue. */
static void streams_may_share_a_queue() {
    static int deadlocks;
    tcc_twin_run_ranks(
        1,
        [](int, void *) {
            for (int seed = 0; seed < 4 * SEEDS; seed++) {
                test_twin twin(seeded(seed));
                uint32_t *flag = twin.zeros<uint32_t>(1), *alarm = twin.zeros<uint32_t>(1);
                twin.launch(TCC_KERNEL(wait_or_signal), {1, 1}, flag, alarm, false);
                twin.launch(TCC_KERNEL(wait_or_signal), {1, 1, 0, 1}, flag, alarm, true);
                deadlocks += strstr(twin.finish(), "deadlock") != nullptr;
            }
        },
        nullptr);
    CHECK(deadlocks > 0 && deadlocks < 4 * SEEDS);
}

static void copies_keep_to_memory_that_the_device_reaches() {
    {
        test_twin twin;
        cudaMemsetAsync(twin.allocate<char>(100), 0, 101, twin.streams[0]);
        CHECK_CONTAINS(twin.finish(), "out of bounds");
    }
    for (int mapped = 0; mapped < 2; mapped++) {
        test_twin twin;
        cudaSetDevice(1);
        float *far = twin.zeros<float>(128);
        cudaSetDevice(0);
        if (mapped) cudaDeviceEnablePeerAccess(1, 0);
        twin.launch(TCC_KERNEL(add_to_column), {1, 32}, far, 0u);
        CHECK(mapped ? twin.finishes_cleanly() : strstr(twin.finish(), "no peer access") != nullptr);
    }
}

static void leaks_are_listed() {
    test_twin twin;
    twin.allocate<char>(1);
    CHECK_EQ(tcc_twin_live_objects(), 3);
    CHECK_CONTAINS(tcc_twin_leaks(), "leaked allocations: 1, streams: 2");
    CHECK_EQ(cudaFree(&twin), cudaErrorInvalidValue);
}

static void a_graph_runs_only_when_launched() {
    test_twin twin;
    float *x = twin.zeros<float>(128);
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamBeginCapture(twin.streams[0], cudaStreamCaptureModeGlobal);
    twin.launch(TCC_KERNEL(add_to_column), {1, 32}, x, 0u);
    order(twin, 0, 1);
    twin.launch(TCC_KERNEL(add_to_column), {1, 32, 0, 1}, x, 0u);
    order(twin, 1, 0);
    CHECK(!cudaStreamEndCapture(twin.streams[0], &graph) && !cudaGraphInstantiate(&executable, graph, 0));
    cudaGraphDestroy(graph);
    CHECK(twin.finishes_cleanly() && x[0] == 0);
    for (int i = 0; i < 3; i++) cudaGraphLaunch(executable, twin.streams[1]);
    cudaGraphExecDestroy(executable);
    CHECK(twin.finishes_cleanly() && x[0] == 6);
}

static void check_capture_fails(cudaError_t expected, void (*misuse)(test_twin &, cudaEvent_t earlier)) {
    test_twin twin;
    cudaEvent_t earlier;
    cudaGraph_t graph;
    twin.zeros<float>(128);
    cudaEventCreate(&earlier);
    cudaEventRecord(earlier, twin.streams[1]);
    cudaStreamBeginCapture(twin.streams[0], cudaStreamCaptureModeThreadLocal);
    misuse(twin, earlier);
    CHECK_EQ(cudaStreamEndCapture(twin.streams[0], &graph), expected);
    CHECK(!graph);
    cudaEventDestroy(earlier);
}

static void capture_refuses_what_cuda_refuses() {
    const cudaError_t broken = cudaErrorStreamCaptureInvalidated;
    check_capture_fails(broken, [](test_twin &twin, cudaEvent_t) { CHECK(!twin.allocate<char>(1)); });
    check_capture_fails(broken, [](test_twin &twin, cudaEvent_t) { CHECK(cudaStreamSynchronize(twin.streams[0])); });
    check_capture_fails(broken, [](test_twin &twin, cudaEvent_t) { CHECK(cudaStreamQuery(twin.streams[0])); });
    check_capture_fails(broken, [](test_twin &, cudaEvent_t) { CHECK(cudaDeviceSynchronize()); });
    check_capture_fails(broken, [](test_twin &twin, cudaEvent_t earlier) {
        CHECK_EQ(cudaStreamWaitEvent(twin.streams[0], earlier, 0), cudaErrorStreamCaptureIsolation);
    });
    check_capture_fails(cudaErrorStreamCaptureUnjoined, [](test_twin &twin, cudaEvent_t) {
        order(twin, 0, 1);
        twin.launch(TCC_KERNEL(add_to_column), {1, 32, 0, 1}, twin.allocations[0], 0u);
    });
    CHECK_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal), cudaErrorStreamCaptureUnsupported);
}

int main() {
    RUN(only_events_and_the_host_order_streams);
    RUN(the_default_stream_waits_only_for_blocking_ones);
    RUN(work_is_lazy);
    RUN(streams_may_share_a_queue);
    RUN(copies_keep_to_memory_that_the_device_reaches);
    RUN(leaks_are_listed);
    RUN(a_graph_runs_only_when_launched);
    RUN(capture_refuses_what_cuda_refuses);
    return test_summary();
}
