/* What a spinning kernel may wait for: nothing that needs an SM that it holds, nor another branch of its graph. */
#include "runtime/host/testing.cuh"

enum { SEEDS = 16, SMS = 4 };

static __global__ void spin(const uint32_t *flag, uint32_t *alarm) {
    if (!threadIdx.x) tcc_await(flag, 1, alarm, 1000);
}

static __global__ void set_flag(uint32_t *flag) { tcc_signal(flag, 1); }

enum setter { KERNEL, OWN_COPY, PEERS_COPY, COPY_AFTER_NCCL };
enum launching { PLAINLY, GRAPH, GRAPH_WITH_EDGE };

struct scene {
    int seed;
    unsigned blocks;
    setter by;
    launching how;
};

static void order(cudaStream_t first, cudaStream_t then) {
    cudaEvent_t event;
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaEventRecord(event, first), cudaStreamWaitEvent(then, event, 0);
    cudaEventDestroy(event);
}

/* The setter is enqueued first, on a stream of its own. */
static void play(int, void *context) {
    const scene &s = *(const scene *)context;
    tcc_twin_config config = seeded(s.seed);
    config.sms = SMS;
    test_twin twin(config);
    uint32_t *flag = twin.zeros<uint32_t>(4);
    cudaDeviceEnablePeerAccess(1, 0);
    cudaSetDevice(s.by != OWN_COPY);
    uint32_t *one = twin.allocate<uint32_t>(1);
    *one = 1;
    cudaSetDevice(0);
    ncclComm_t comm;
    ncclCommInitAll(&comm, 1, nullptr);
    if (s.how) cudaStreamBeginCapture(twin.streams[0], cudaStreamCaptureModeRelaxed);
    order(twin.streams[0], twin.streams[1]);
    if (s.by == COPY_AFTER_NCCL) ncclAllGather(flag + 2, flag + 3, 1, ncclInt32, comm, twin.streams[1]);
    if (s.by == KERNEL) twin.launch(TCC_KERNEL(set_flag), {1, 1, 0, 1}, flag);
    if (s.by != KERNEL) cudaMemcpyAsync(flag, one, 4, cudaMemcpyDeviceToDevice, twin.streams[1]);
    if (s.how == GRAPH_WITH_EDGE) order(twin.streams[1], twin.streams[0]);
    twin.launch(TCC_KERNEL(spin), {s.blocks, 384}, flag, flag + 1);
    order(twin.streams[1], twin.streams[0]);
    if (s.how) {
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        CHECK(!cudaStreamEndCapture(twin.streams[0], &graph) && !cudaGraphInstantiate(&executable, graph, 0));
        cudaGraphLaunch(executable, twin.streams[0]);
        cudaGraphExecDestroy(executable), cudaGraphDestroy(graph);
    }
    twin.finish();
    ncclCommAbort(comm);
}

/* The seeds that end in a fault with those words. */
static int faults(unsigned blocks, setter by, launching how, const char *words = "") {
    int count = 0;
    for (int seed = 0; seed < SEEDS; seed++) {
        scene s = {seed, blocks, by, how};
        tcc_twin_run_ranks(1, play, &s);
        count += tcc_twin_error() && strstr(tcc_twin_error(), words);
    }
    return count;
}

static void a_kernel_that_fills_the_sms_starves_what_needs_one() {
    CHECK(faults(SMS, KERNEL, PLAINLY, "a kernel needs an SM, and 'a kernel' may fill them all") >= SEEDS / 4);
    CHECK(faults(SMS, OWN_COPY, PLAINLY, "a copy needs an SM") >= SEEDS / 4);
    CHECK(faults(SMS, COPY_AFTER_NCCL, PLAINLY, "an NCCL call needs an SM") >= SEEDS / 4);
    CHECK_EQ(faults(SMS, PEERS_COPY, PLAINLY), 0);
    for (setter by : {KERNEL, OWN_COPY, COPY_AFTER_NCCL}) CHECK_EQ(faults(SMS - 1, by, PLAINLY), 0);
}

static void a_graph_promises_only_its_edges() {
    CHECK(faults(SMS, PEERS_COPY, GRAPH, "a copy needs an SM") > 0);
    CHECK(faults(1, PEERS_COPY, GRAPH, "deadlock") > 0);
    CHECK_EQ(faults(SMS, KERNEL, GRAPH_WITH_EDGE), 0);
}

int main() {
    RUN(a_kernel_that_fills_the_sms_starves_what_needs_one);
    RUN(a_graph_promises_only_its_edges);
    return test_summary();
}
