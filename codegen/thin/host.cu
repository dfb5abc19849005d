/* Thin matmuls under a host program: their bits, their dependent launches, and each of their waits taken out.
 * host_test.sh builds this. */
#include "codegen/testing/generated.cuh"

struct world : test_world {
    uint16_t result[3 * 16] = {};

    explicit world(uint64_t seed, int arch = 90) : test_world(graph, seed) { config.arch = arch, runs = 1; }
    tcc_status run(test_rank &me, int number) override {
        tcc_status status = test_world::run(me, number);
        cudaMemcpyAsync(result, me.args[graph.signature.input_count], sizeof result, cudaMemcpyDeviceToHost, me.stream);
        return status;
    }
};

static void bits_do_not_depend_on_the_schedule() {
    world first(0);
    first.play();
    CHECK(!tcc_twin_error() && first.result[0] && first.result[0] != first.result[1]);
    for (int seed = 1; seed <= seed_count(2); seed++) { /* TCC_SOAK */
        world w(seed);
        w.play();
        CHECK(!tcc_twin_error() && !memcmp(w.result, first.result, sizeof w.result));
    }
}

static void launches_are_ordinary_before_hopper() {
    skipped = "the kernel before is over";
    world(0, 80).play();
    CHECK(!tcc_twin_error());
}

int main() {
    RUN(bits_do_not_depend_on_the_schedule);
    RUN(the_twin_objects_without_any_wait<world>);
    RUN(launches_are_ordinary_before_hopper);
    return test_summary();
}
