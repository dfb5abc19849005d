/* The ways to run a plan: captured, replayed, timed, in a caller's workspace, across processes. With TCC_SOAK, over
 * more seeds. */
#include "runtime/testing.cuh"

#include <sys/wait.h>
#include <unistd.h>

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

/* Each rank has allocated differently before it creates, and rank 1 moves its arguments before every run. */
struct moving_world : test_world {
    using test_world::test_world;
    tcc_status create(test_rank &me, ncclComm_t comm) override {
        for (int i = 0; i < me.rank; i++) me.allocate();
        return test_world::create(me, comm);
    }
    tcc_status run(test_rank &me, int number) override {
        if (me.rank == 1) me.allocate(), me.upload(number);
        return test_world::run(me, number);
    }
};

static void arguments_may_move_with_or_without_graphs() {
    for (tcc_strategy strategy : strategies)
        for (int replay = 0; replay < 2; replay++) {
            test_mlp mlp(1, 3, strategy);
            moving_world world(mlp);
            world.options.replay_graph = replay, world.runs = 7, world.back_to_back = false;
            CHECK(world.passes());
        }
}

static void other_options_change_no_value() {
    static const uint8_t algorithms[] = {1, 0, 0, 200};
    test_mlp mlp(1, 2, TCC_STRATEGY_PEER);
    test_world world(mlp);
    world.options.nvtx_ranges = 1, world.options.communication_sms = 8;
    world.options.matmul_algorithms = algorithms, world.options.matmul_algorithm_count = sizeof algorithms;
    CHECK(world.passes());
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
    RUN(arguments_may_move_with_or_without_graphs);
    RUN(other_options_change_no_value);
    RUN(plans_share_a_callers_workspace);
    RUN(each_step_is_timed_alone);
    RUN(ranks_may_be_processes);
    RUN(a_process_that_dies_ends_the_others);
    return test_summary();
}
