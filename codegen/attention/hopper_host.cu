/* Hopper's attention under a host program: its bits, and each of its waits and fences taken out. hopper_host_test.sh
 * builds this. */
#include "codegen/testing/generated.cuh"

struct world : test_world {
    char result[300 * 64 * 2] = {};

    world(uint64_t seed, int sms) : test_world(graph, seed) { config.sms = sms, runs = 1; }
    tcc_status run(test_rank &me, int number) override {
        tcc_status status = test_world::run(me, number);
        cudaMemcpyAsync(result, me.args[graph.signature.input_count], sizeof result, cudaMemcpyDeviceToHost, me.stream);
        return status;
    }
};

static void bits_do_not_depend_on_which_block_takes_a_job() {
    world first(0, 1);
    first.play();
    CHECK(!tcc_twin_error() && memchr(first.result, 0x3f, sizeof first.result));
    for (int seed = 1; seed <= seed_count(2); seed++) { /* TCC_SOAK */
        world w(seed, 1 + seed % 5);
        w.play();
        CHECK(!tcc_twin_error() && !memcmp(w.result, first.result, sizeof w.result));
    }
}

static void the_twin_objects_without_any_wait_or_fence() {
    static const char *const marks[] = {
#include "marks.inc"
    };
    for (const char *mark : marks) {
        skipped = mark;
        bool objects = false;
        for (int seed = 0; seed < 4 && !objects; seed++) {
            world(seed, 1).play();
            objects = tcc_twin_error();
        }
        if (!CHECK(objects)) fprintf(stderr, "  nothing is wrong without \"%s\"\n", mark);
    }
}

int main() {
    RUN(bits_do_not_depend_on_which_block_takes_a_job);
    RUN(the_twin_objects_without_any_wait_or_fence);
    return test_summary();
}
