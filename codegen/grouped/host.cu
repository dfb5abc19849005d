/* Experts under a host program: falling back to NCCL, and with a wait or fence taken out. The inputs are small
 * integers, so every form must give the same bits. host_test.sh builds this. */
#include "codegen/testing/generated.cuh"

#include <initializer_list>

enum { RANKS = 2, ELEMENTS = 12 * 2 * 64 };

struct world : test_world {
    uint16_t results[RANKS][ELEMENTS] = {};

    explicit world(uint64_t seed) : test_world(graph, seed) { config.sms = 2, runs = 2; }
    tcc_status run(test_rank &me, int number) override {
        tcc_status status = test_world::run(me, number);
        cudaMemcpyAsync(results[me.rank], me.args[graph.signature.input_count], sizeof *results, cudaMemcpyDeviceToHost,
                        me.stream);
        return status;
    }
    int exchanges() const {
        int count = 0;
        for (const tcc_step_info &step : first_steps) count += step.strategy == TCC_STRATEGY_KERNEL;
        return count;
    }
};

static void fallbacks_give_the_same_bits() {
    world usual(0), apart(1), older(2);
    apart.config.without_peer_access = 2, older.config.arch = 80;
    for (world *w : {&usual, &apart, &older}) {
        w->play();
        CHECK(!tcc_twin_error() && w->results[1][0] && !memcmp(w->results, usual.results, sizeof usual.results));
        CHECK_EQ(w->exchanges(), w == &usual ? 2 : 0);
    }
}

int main() {
    RUN(fallbacks_give_the_same_bits);
    RUN(the_twin_objects_without_any_wait<world>);
    return test_summary();
}
