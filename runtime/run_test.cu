/* The ways to run a plan: captured, replayed, timed, in a caller's workspace, across processes. With TCC_SOAK, over
 * more seeds. */
#include "runtime/testing.cuh"

#include <sys/wait.h>
#include <unistd.h>
#include <utility>

static const tcc_strategy strategies[] = {TCC_STRATEGY_NONE, TCC_STRATEGY_RING, TCC_STRATEGY_PEER};

static void a_captured_run_replays_between_plain_ones() {
    struct capturing_world : test_world {
        using test_world::test_world;
        cudaGraphExec_t graphs[MOST_RANKS] = {};
        tcc_status run(test_rank &me, int number) override {
            if (number == 0) {
                cudaGraph_t graph = nullptr;
                cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeThreadLocal);
                CHECK(!test_world::run(me, number));
                if (!CHECK(!cudaStreamEndCapture(me.stream, &graph))) return TCC_ERROR_CUDA;
                cudaGraphInstantiate(&graphs[me.rank], graph, 0);
                cudaGraphDestroy(graph);
            }
            if (number % 2) return test_world::run(me, number);
            CHECK(!cudaGraphLaunch(graphs[me.rank], me.stream));
            if (number == runs - 1) cudaGraphExecDestroy(graphs[me.rank]);
            return TCC_OK;
        }
    };
    for (tcc_strategy strategy : strategies)
        for (int seed = 0; seed < seed_count(4); seed++) {
            test_mlp mlp(1, 3, strategy, 2);
            capturing_world world(mlp, (uint64_t)seed);
            world.runs = 5, world.back_to_back = seed % 2, world.config.held_back = (uint64_t)seed & 2;
            CHECK(world.passes());
        }
}

/* The ranks in `movers` take other arguments in each run, from more sets than a plan keeps graphs for. */
struct moving_world : test_world {
    enum { SETS = 5 };
    unsigned movers;
    moving_world(const test_program &program, unsigned moving, int replay) : test_world(program), movers(moving) {
        options.replay_graph = replay, options.timeout_ms = 5000, runs = 7, back_to_back = false;
    }
    void *sets[MOST_RANKS][SETS][MOST_TENSORS] = {};

    tcc_status rank_main(test_rank &me, ncclComm_t comm) override {
        for (auto &set : sets[me.rank])
            for (int t = 0; t < me.tensor_count(); t++) cudaMalloc(&set[t], (size_t)test.tensors[t].bytes);
        tcc_status status = test_world::rank_main(me, comm);
        for (auto &set : sets[me.rank])
            for (void *arg : set) cudaFree(arg);
        return status;
    }
    tcc_status run(test_rank &me, int number) override {
        if (movers >> me.rank & 1) std::swap(me.args, sets[me.rank][number % SETS]), me.upload(number);
        return test_world::run(me, number);
    }
};

static void arguments_may_move_unless_that_would_recapture_nccl_alone() {
    for (tcc_strategy strategy : strategies) {
        test_mlp mlp(1, 3, strategy);
        CHECK(moving_world(mlp, 2, 0).passes());
        CHECK(moving_world(mlp, 7, TCC_REPLAY_TOGETHER).passes());
        CHECK_EQ(tcc_twin_read_counters(0).lost_priorities, 0);
        moving_world alone(mlp, 2, 1), lying(mlp, 2, TCC_REPLAY_TOGETHER);
        CHECK_EQ(alone.play(), strategy == TCC_STRATEGY_PEER);
        CHECK(!tcc_twin_error());
        if (strategy == TCC_STRATEGY_PEER) continue;
        CHECK_CONTAINS(alone.messages[1], "'x' has moved");
        CHECK(!lying.play());
        CHECK_CONTAINS(tcc_twin_error(), "from capture 2");
    }
}

static void a_callers_graph_may_outlive_the_plan() {
    struct keeping_world : test_world {
        using test_world::test_world;
        tcc_status rank_main(test_rank &me, ncclComm_t comm) override {
            cudaGraph_t graph = nullptr;
            CHECK(!create(me, comm) && !cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeThreadLocal));
            CHECK(!run(me, 0) && !cudaStreamEndCapture(me.stream, &graph));
            tcc_plan_destroy(std::exchange(me.plan, nullptr));
            cudaGraphDestroy(graph);
            return TCC_OK;
        }
    };
    CHECK(keeping_world(test_mlp(1, 2, TCC_STRATEGY_RING)).passes());
}

static void other_options_change_no_value() {
    static const uint8_t algorithms[] = {1, 0, 0, 200};
    test_mlp mlp(1, 2, TCC_STRATEGY_PEER);
    test_world world(mlp);
    world.options.nvtx_ranges = 1, world.options.communication_sms = 8;
    world.options.matmul_algorithms = algorithms, world.options.matmul_algorithm_count = sizeof algorithms;
    for (bool blocking : {false, true}) world.blocking = blocking, CHECK(world.passes());
    world.options.communication_sms = 132;
    CHECK(!world.play());
    CHECK_CONTAINS(world.messages[0], "132 of 132 SMs");
}

static void plans_share_a_callers_workspace() {
    tcc_twin_config config = {};
    tcc_twin_configure(&config);
    test_mlp small(1, 1, TCC_STRATEGY_NONE), large(1, 1, TCC_STRATEGY_NONE, 1, TCC_F32, 64, 8, 64);
    test_rank first = {&small, 0}, second = {&large, 0};
    first.allocate(), second.allocate();
    tcc_options options = {};
    options.size = sizeof options, options.workspace_bytes = (size_t)large.stage.workspace_bytes - 1;
    cudaMalloc(&options.workspace, options.workspace_bytes + 1);
    CHECK_EQ(tcc_plan_create(&second.plan, &large.program, nullptr, &options), TCC_ERROR_ARGUMENT);
    options.workspace_bytes++;
    size_t before = 0, after = 0, total = 0;
    cudaMemGetInfo(&before, &total);
    for (test_rank *one : {&first, &second})
        CHECK(!tcc_plan_create(&one->plan, &one->test->program, nullptr, &options));
    cudaMemGetInfo(&after, &total);
    CHECK(before - after < options.workspace_bytes / 4);
    for (test_rank *one : {&first, &second, &first}) {
        one->upload(0);
        CHECK(!tcc_plan_run(one->plan, one->args, one->stream) && !one->wrong_elements(0));
    }
    CHECK(!tcc_twin_error());
    for (test_rank *one : {&first, &second}) tcc_plan_run(one->plan, one->args, one->stream);
    cudaDeviceSynchronize();
    CHECK_CONTAINS(tcc_twin_error(), "race between streams");
    first.release(), second.release();
    cudaFree(options.workspace);
}

/* On a clock that a matmul moves by 10 and a kernel by 1. */
static void each_step_is_timed_alone() {
    struct timed_world : test_world {
        using test_world::test_world;
        tcc_status run(test_rank &me, int) override {
            float ms[5] = {};
            if (!CHECK_EQ(tcc_plan_step_count(me.plan), 5)) return TCC_ERROR_ARGUMENT;
            tcc_status status = tcc_plan_time_steps(me.plan, me.args, me.stream, ms);
            CHECK(ms[0] == 30 && ms[1] == 1 && ms[2] == 1 && ms[3] == 30 && ms[4] == 1);
            return status;
        }
    };
    test_mlp mlp(1, 3, TCC_STRATEGY_RING);
    timed_world world(mlp);
    world.config.clock_ms = [](int device) {
        tcc_twin_counters counters = tcc_twin_read_counters(device);
        return (double)(10 * counters.matmul_calls + counters.kernel_launches);
    };
    CHECK(world.passes());
    CHECK(!strcmp(world.first_steps[3].name, "down"));
}

/* Returns how many of the ranks' processes ended as `check` wants. */
static int in_processes(test_world &world, bool (*check)(const test_world &, int rank)) {
    int ranks = world.test.signature.ranks, good = 0;
    ncclGetUniqueId(&world.id);
    for (int rank = 0; rank < ranks; rank++) {
        if (fork()) continue;
        alarm(60);
        tcc_twin_configure(&world.config);
        cudaSetDevice(rank);
        world.be_rank(rank);
        bool held = check(world, rank);
        if (!held) fprintf(stderr, "rank %d: %d wrong. %s\n", rank, world.wrong, world.messages[rank]);
        exit(!held);
    }
    for (int status; wait(&status) > 0;) good += status == 0;
    return good;
}

static bool ran_as_asked(const test_world &world, int rank) {
    return !world.statuses[rank] && !world.wrong && !tcc_twin_error() && !tcc_twin_live_objects() &&
           world.first_steps[0].strategy == world.first_steps[0].asked;
}

static void ranks_may_be_processes() {
    tcc_twin_config config = {};
    tcc_twin_configure(&config);
    for (tcc_strategy strategy : strategies) {
        test_mlp mlp(2, 2, strategy, 2);
        test_world world(mlp);
        CHECK_EQ(in_processes(world, ran_as_asked), 4);
    }
}

static void a_process_that_dies_ends_the_others() {
    struct dying_world : test_world {
        using test_world::test_world;
        tcc_status run(test_rank &me, int number) override {
            if (me.rank == 1 && number == 1) _exit(1);
            return test_world::run(me, number);
        }
    };
    for (tcc_strategy strategy : {TCC_STRATEGY_RING, TCC_STRATEGY_PEER}) {
        test_mlp mlp(1, 3, strategy);
        dying_world world(mlp);
        world.options.timeout_ms = 500;
        CHECK_EQ(in_processes(world, [](const test_world &ended, int rank) { return ended.statuses[rank] != TCC_OK; }),
                 2);
    }
}

int main() {
    RUN(a_captured_run_replays_between_plain_ones);
    RUN(arguments_may_move_unless_that_would_recapture_nccl_alone);
    RUN(a_callers_graph_may_outlive_the_plan);
    RUN(other_options_change_no_value);
    RUN(plans_share_a_callers_workspace);
    RUN(each_step_is_timed_alone);
    RUN(ranks_may_be_processes);
    RUN(a_process_that_dies_ends_the_others);
    return test_summary();
}
