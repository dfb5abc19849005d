/* Clusters, and dependent launch. */
#include "runtime/host/kernel/hopper_testing.cuh"

enum { SIZE = 4, BLOCKS = 3 * SIZE };

enum mistake { NONE, NO_MEETING, MEETS_TO_SYNC, NO_LAST_SYNC, NO_FENCE, UNPUBLISHED, OUTSIDE };

static cudaLaunchAttribute clusters_of(unsigned size) {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {size, 1, 1};
    return attribute;
}

static tcc_pack<int32_t, 1> my_number() { return tcc_pack_one<int32_t>((int32_t)blockIdx.x); }

/* Each block writes its number to all, and then reads the next block's copies. */
static __global__ void sum_in_cluster(int32_t *sums, mistake made) {
    const uint32_t at = tcc_shared_address(tcc_shared());
    const int rank = tcc_cluster_rank();
    if (made != NO_MEETING) tcc_meet_cluster();
    if (threadIdx.x < SIZE + (made == OUTSIDE)) tcc_store_shared_of((int)threadIdx.x, at + 4 * rank, my_number());
    made == MEETS_TO_SYNC ? tcc_meet_cluster() : tcc_sync_cluster();
    int32_t sum = 0;
    for (int i = 0; i < SIZE; i++)
        sum += tcc_only_element(tcc_load_shared_of<1, int32_t>((rank + 1) % SIZE, at + 4 * i));
    if (threadIdx.x == 40) tcc_put(sums + blockIdx.x, sum);
    if (made != NO_LAST_SYNC) tcc_sync_cluster();
}

/* The same sums, announced on each block's own barrier. */
static __global__ void sum_by_arrivals(int32_t *sums, mistake made) {
    const uint32_t at = tcc_shared_address(tcc_shared()), barrier = at + 4 * SIZE;
    if (!threadIdx.x) tcc_barrier_init(barrier, SIZE);
    if (!threadIdx.x && made != UNPUBLISHED) tcc_publish_barriers();
    tcc_sync_cluster();
    if (threadIdx.x < SIZE) {
        tcc_store_shared_of((int)threadIdx.x, at + 4 * tcc_cluster_rank(), my_number());
        tcc_barrier_arrive_of((int)threadIdx.x, barrier);
    }
    if (threadIdx.x != 40) return;
    tcc_barrier_await(barrier, 0, PATIENCE);
    if (made != NO_FENCE) tcc_fence_cluster();
    int32_t numbers[SIZE];
    tcc_unpack(tcc_load_shared_at<SIZE, int32_t>(at), numbers);
    tcc_put(sums + blockIdx.x, numbers[0] + numbers[1] + numbers[2] + numbers[3]);
}

static const char *sum(const void *kernel, int seed, mistake made) {
    tcc_twin_config config = seeded(seed);
    config.without_sm90a = 1;
    test_twin twin(config);
    const cudaLaunchAttribute attribute = clusters_of(SIZE);
    int32_t *sums = twin.allocate<int32_t>(BLOCKS);
    CHECK(!twin.launch(kernel, {BLOCKS, 64, 32, 0, &attribute}, sums, made));
    for (int i = 0; i < BLOCKS && !*twin.finish(); i++) CHECK_EQ(sums[i], i / SIZE * SIZE * SIZE + 6);
    return twin.finish();
}

static void blocks_share_memory_between_barriers() {
    const void *by_barriers = TCC_KERNEL(sum_in_cluster), *by_arrivals = TCC_KERNEL(sum_by_arrivals);
    for (int seed = 0; seed < SEEDS; seed++) {
        CHECK(!*sum(by_barriers, seed, NONE) && !*sum(by_arrivals, seed, NONE));
        CHECK_CONTAINS(sum(by_barriers, seed, NO_MEETING), "may not have started");
        CHECK_CONTAINS(sum(by_barriers, seed, MEETS_TO_SYNC), "race in shared memory");
        CHECK_CONTAINS(sum(by_barriers, seed, NO_LAST_SYNC), "absent block");
        CHECK_CONTAINS(sum(by_barriers, seed, OUTSIDE), "block 4 of a cluster of 4");
        CHECK_CONTAINS(sum(by_arrivals, seed, NO_FENCE), "race in shared memory");
        CHECK_CONTAINS(sum(by_arrivals, seed, UNPUBLISHED), "with no tcc_publish_barriers");
    }
}

static cudaError_t launch_clusters(int arch, unsigned blocks, unsigned size) {
    tcc_twin_config config = {};
    config.arch = arch;
    test_twin twin(config);
    const cudaLaunchAttribute attribute = clusters_of(size);
    return twin.launch(TCC_KERNEL(sum_in_cluster), {blocks, 64, 32, 0, &attribute}, twin.allocate<int32_t>(blocks),
                       NONE);
}

static void clusters_have_limits() {
    CHECK_EQ(launch_clusters(100, 8, 4), cudaSuccess);
    CHECK_EQ(launch_clusters(80, 8, 4), cudaErrorNotSupported);
    CHECK_EQ(launch_clusters(90, 6, 4), cudaErrorInvalidClusterSize);
    CHECK_EQ(launch_clusters(90, 16, 16), cudaErrorInvalidClusterSize);
}

enum dependence { WAITS, READS_EARLY, FETCHES, WRITES_EARLY, RELEASES_EARLY, NEVER_WAITS };

/* y = x + weight. One thread waits, and a barrier tells the others. */
static __global__ void add_weight(const float *x, const float *weight, float *y, dependence how) {
    float sum = tcc_fetch_one(weight + threadIdx.x);
    if (how == NEVER_WAITS) return;
    if (how == READS_EARLY) tcc_get(x + threadIdx.x);
    if (how == WRITES_EARLY) tcc_put(y + threadIdx.x, 0.0f);
    if (how == RELEASES_EARLY) tcc_release_successor();
    if (!threadIdx.x) tcc_await_predecessor();
    tcc_sync_block();
    tcc_release_successor();
    tcc_put(y + threadIdx.x, sum + (how == FETCHES ? tcc_fetch_one(x + threadIdx.x) : tcc_get(x + threadIdx.x)));
}

/* The last kernel's weight is what the kernel before its predecessor wrote. */
static const char *chain(dependence how, bool depends = true) {
    test_twin twin;
    cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = depends;
    float *x = twin.zeros<float>(256), *y = x + 64, *z = y + 64, *last = z + 64;
    x[9] = 1;
    twin.launch(TCC_KERNEL(add_weight), {1, 64}, x, x, y, WAITS);
    twin.launch(TCC_KERNEL(add_weight), {1, 64, 0, 0, &attribute}, y, x, z, WAITS);
    twin.launch(TCC_KERNEL(add_weight), {1, 64, 0, 0, &attribute}, z, y, last, how);
    if (!*twin.finish()) CHECK_EQ(last[9], 5);
    return twin.finish();
}

static void a_dependent_kernel_waits_first() {
    CHECK(!*chain(WAITS) && !*chain(READS_EARLY, false) && !*chain(FETCHES, false));
    CHECK_CONTAINS(chain(READS_EARLY), "race between streams");
    CHECK_CONTAINS(chain(FETCHES), "must not change while it runs");
    CHECK_CONTAINS(chain(WRITES_EARLY), "writes before tcc_await_predecessor");
    CHECK_CONTAINS(chain(RELEASES_EARLY), "lets the next kernel start before tcc_await_predecessor");
    CHECK_CONTAINS(chain(NEVER_WAITS), "never calls tcc_await_predecessor");
}

int main() {
    RUN(blocks_share_memory_between_barriers);
    RUN(clusters_have_limits);
    RUN(a_dependent_kernel_waits_first);
    return test_summary();
}
