/* Hopper's collective matmuls under a host program: replayed, falling back, and with a wait or fence taken out. The
 * inputs are small integers, so the two forms must give the same bits. hopper_host_test.sh builds this. */
#include "runtime/testing.cuh"

static const char *skipped = "";
static bool is_skipped(const char *mark) { return !strcmp(mark, skipped); }

#include "kernels.cu"

enum { RANKS = 3, RUNS = 3 };

/* It expects what the library's form gave. */
struct generated : test_program {
    void *outputs[RANKS][MOST_TENSORS] = {};

    generated() : test_program(1, RANKS) {
        program = collectives_program, signature = collectives_signature;
        memcpy(tensors, signature.tensors, (signature.input_count + signature.output_count) * sizeof *tensors);
    }
    ~generated() override {
        for (auto &of_rank : outputs)
            for (void *output : of_rank) free(output);
    }
    double expected(int, int rank, int tensor, int64_t i) const override {
        return load_element(outputs[rank][tensor], tensors[tensor].dtype, i);
    }
};

static generated graph;

struct world : test_world {
    explicit world(uint64_t seed = 0) : test_world(graph, seed) { config.sms = 2, runs = RUNS; }

    int steps_by(tcc_strategy strategy) const {
        int count = 0;
        for (const tcc_step_info &step : first_steps)
            count += step.asked == TCC_STRATEGY_KERNEL && step.strategy == strategy;
        return count;
    }
};

struct recording_world : world {
    tcc_status run(test_rank &me, int number) override {
        tcc_status status = world::run(me, number);
        for (int t = graph.signature.input_count; t < me.tensor_count() && number == RUNS - 1; t++) {
            graph.outputs[me.rank][t] = malloc((size_t)graph.tensors[t].bytes);
            cudaMemcpyAsync(graph.outputs[me.rank][t], me.args[t], (size_t)graph.tensors[t].bytes,
                            cudaMemcpyDeviceToHost, me.stream);
        }
        return status;
    }
};

static void all_ranks_fall_back_with_one() {
    recording_world other_build;
    other_build.config.without_sm90a = 4;
    CHECK(other_build.passes());
    CHECK_EQ(other_build.steps_by(TCC_STRATEGY_PEER), 5);
    CHECK_CONTAINS(other_build.first_steps[0].why, "sm_90a");

    world apart;
    apart.config.without_peer_access = 2;
    CHECK(apart.passes());
    CHECK_EQ(apart.steps_by(TCC_STRATEGY_RING), 5);
}

static void replayed_and_held_back() {
    for (int seed = 0; seed < seed_count(2); seed++) { /* TCC_SOAK */
        world w(seed);
        w.options.replay_graph = seed % 2 == 0, w.config.held_back = 1u << seed % RANKS;
        CHECK(w.passes());
        CHECK_EQ(w.steps_by(TCC_STRATEGY_KERNEL), 5);
        CHECK_EQ(tcc_twin_read_counters(0).matmul_calls, 0);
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
            world w(seed);
            w.runs = 1;
            w.play();
            objects = tcc_twin_error();
        }
        if (!CHECK(objects)) fprintf(stderr, "  nothing is wrong without \"%s\"\n", mark);
    }
}

int main() {
    RUN(all_ranks_fall_back_with_one);
    RUN(replayed_and_held_back);
    RUN(the_twin_objects_without_any_wait_or_fence);
    return test_summary();
}
