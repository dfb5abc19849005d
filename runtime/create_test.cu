/* Failures, refusals and leaks. With TCC_SOAK, over more seeds. */
#include "runtime/platform.h"
#include "runtime/testing.cuh"

#include <malloc.h>

enum { TIMEOUT_MS = 5000 };

/* One rank's nth call fails. The others must end too, with an error or the right values. */
struct failing_world : test_world {
    int n;
    const char *failed_call = nullptr;

    failing_world(const test_program &program, int call) : test_world(program, (uint64_t)call), n(call) {
        options.timeout_ms = TIMEOUT_MS;
    }

    tcc_status rank_main(test_rank &me, ncclComm_t comm) override {
        me.upload(0);
        if (me.rank == 0) tcc_twin_fail_call(n);
        tcc_status status = create(me, comm);
        if (!status) first_steps[0] = tcc_plan_step(me.plan, 0), status = run(me, 0);
        if (me.rank == 0) failed_call = tcc_twin_failed_call();
        tcc_twin_fail_call(0);
        if (!status) status = tcc_plan_wait(me.plan, me.stream, TIMEOUT_MS);
        if (!status) wrong += me.wrong_elements(0);
        return status;
    }
};

static void try_every_failure(const test_program &program, bool on_one_device, bool replay) {
    for (int n = 1;; n++) {
        failing_world world(program, n);
        world.on_one_device = on_one_device, world.options.replay_graph = replay;
        bool passed = world.play();
        if (!world.failed_call) {
            CHECK(passed && n > 40);
            return;
        }
        CHECK(!world.wrong);
        if (!CHECK(!tcc_twin_error()))
            fprintf(stderr, "  after %s, call %d: %s\n", world.failed_call, n, tcc_twin_error());
        bool fell_back = world.first_steps[0].strategy != world.first_steps[0].asked ||
                         (program.program.multimem && !strcmp(world.failed_call, "cudaMalloc"));
        if (!passed || !fell_back) CHECK_CONTAINS(world.messages[0], world.failed_call);
    }
}

static void every_failed_call_is_named_and_leaks_nothing() {
    try_every_failure(test_mlp(2, 2, TCC_STRATEGY_RING), false, false);
    try_every_failure(test_mlp(1, 2, TCC_STRATEGY_PEER), false, false);
    try_every_failure(test_mlp(1, 2, TCC_STRATEGY_PEER), false, true);
    try_every_failure(test_mlp(1, 2, TCC_STRATEGY_NONE), true, false);
    test_mlp in_windows(1, 2, TCC_STRATEGY_PEER);
    in_windows.program.multimem = 1;
    try_every_failure(in_windows, false, false);
}

static size_t memory_in_use() {
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

static void a_thousand_cycles_hold_memory_flat() {
    struct cycling_world : test_world {
        using test_world::test_world;

        tcc_status rank_main(test_rank &me, ncclComm_t comm) override {
            tcc_status status = TCC_OK;
            for (int cycle = 0; cycle < runs && !status; cycle++) {
                if (!(status = create(me, comm))) status = run(me, 0);
                tcc_plan_destroy(me.plan);
                me.plan = nullptr;
            }
            return status;
        }
    };
    test_mlp mlp(1, 2, TCC_STRATEGY_PEER);
    cycling_world world(mlp);
    CHECK(world.passes());
    /* Measured once the ranks have ended, since malloc counts what a thread has cached as in use. */
    size_t before = memory_in_use();
    world.runs = 1000;
    CHECK(world.passes());
    CHECK(memory_in_use() < before + 16 * 1000);
}

/* A second plan, on groups that cross the first one's, and on a stream of its own. */
static void two_plans_run_side_by_side() {
    struct two_plans : test_world {
        const test_program &second;
        two_plans(const test_program &a, const test_program &b, uint64_t seed) : test_world(a, seed), second(b) {}
        tcc_status rank_main(test_rank &me, ncclComm_t comm) override {
            test_rank other = {&second, me.rank};
            other.allocate();
            CHECK(!create(me, comm) && !create(other, comm));
            for (int i = 0; i < runs; i++)
                for (test_rank *one : {&me, &other}) one->upload(i), CHECK(!run(*one, i));
            wrong += other.wrong_elements(runs - 1);
            wrong += me.wrong_elements(runs - 1);
            other.release();
            return TCC_OK;
        }
    };
    for (int seed = 0; seed < seed_count(8); seed++) {
        tcc_strategy strategy = seed % 2 ? TCC_STRATEGY_PEER : TCC_STRATEGY_RING;
        test_mlp first(2, 2, strategy), second(1, 4, strategy);
        two_plans world(first, second, (uint64_t)seed);
        world.config.held_back = seed / 2 % 2 ? 2 : 0;
        CHECK(world.passes());
    }
}

/* Rank 1 stops before it creates, or after so many runs. */
struct deserted_world : test_world {
    int runs_made;
    deserted_world(const test_program &program, int made) : test_world(program), runs_made(made) {
        options.timeout_ms = TIMEOUT_MS;
    }
    tcc_status run(test_rank &me, int number) override {
        return me.rank == 1 && number == runs_made ? TCC_ERROR_ARGUMENT : test_world::run(me, number);
    }
    tcc_status rank_main(test_rank &me, ncclComm_t comm) override {
        if (me.rank == 1 && runs_made < 0) return TCC_ERROR_ARGUMENT;
        tcc_status status = test_world::rank_main(me, comm);
        /* It hangs, for longer than the others wait. */
        if (me.rank == 1) tcc_platform_await([](void *) { return false; }, nullptr, 10 * TIMEOUT_MS);
        return status;
    }
};

static void a_missing_rank_ends_the_others_with_a_timeout() {
    for (tcc_strategy strategy : {TCC_STRATEGY_NONE, TCC_STRATEGY_RING, TCC_STRATEGY_PEER})
        for (int made : {-1, 1}) {
            test_mlp mlp(1, 3, strategy);
            deserted_world world(mlp, made);
            world.blocking = made > 0 && strategy == TCC_STRATEGY_RING;
            CHECK(!world.play());
            CHECK(!tcc_twin_error());
            for (int rank : {0, 2}) {
                CHECK_EQ(world.statuses[rank], TCC_ERROR_TIMEOUT);
                CHECK_CONTAINS(world.messages[rank], "5000 ms");
            }
        }
}

/* The survivors' queues then hold calls on two communicators, the second behind the first, which is stuck. */
static void a_missing_rank_ends_the_others_on_any_mesh_and_from_a_graph() {
    for (int first = 0; first < 2; first++)
        for (int replay = 0; replay < 2; replay++) {
            test_mlp mlp(2, 2, TCC_STRATEGY_NONE);
            for (int i = 0, seen = 0; i < mlp.stage.step_count; i++)
                if ((mlp.steps[i].kind & ~TCC_JOINED) == TCC_STEP_COLLECTIVE && seen++ == first)
                    mlp.whats[i].collective.group = &mlp.outer_group;
            deserted_world world(mlp, 1);
            world.options.replay_graph = replay;
            CHECK(!world.play() && !tcc_twin_error());
            for (int rank : {0, 2, 3}) CHECK_EQ(world.statuses[rank], TCC_ERROR_TIMEOUT);
        }
}

static void check_refused(test_world &world, tcc_status status, const char *message) {
    CHECK(!world.play() && !tcc_twin_error());
    for (int rank = 0; rank < world.test.signature.ranks; rank++) {
        CHECK_EQ(world.statuses[rank], status);
        CHECK_CONTAINS(world.messages[rank], message);
    }
}

/* Some ranks are given another program than the one that the world was made for. */
struct swapped_world : test_world {
    const test_program &other;
    int from_rank;
    swapped_world(const test_program &program, const test_program &swapped, int from)
        : test_world(program), other(swapped), from_rank(from) {}
    tcc_status create(test_rank &me, ncclComm_t comm) override {
        return tcc_plan_create(&me.plan, me.rank >= from_rank ? &other.program : &test.program, comm, nullptr);
    }
};

static void create_refuses_what_cannot_work() {
    test_mlp mlp(1, 2, TCC_STRATEGY_RING), other(1, 2, TCC_STRATEGY_RING), wider(1, 4, TCC_STRATEGY_RING);
    swapped_world on_one(mlp, other, 1), on_all(mlp, other, 0), wrong_size(mlp, wider, 0);
    check_refused(wrong_size, TCC_ERROR_ARGUMENT, "the communicator has 2 ranks, and 'test' was compiled for 4");
    other.program.fingerprint++;
    check_refused(on_one, TCC_ERROR_MISMATCH, "different graphs");
    other.program.fingerprint--, other.program.arch = 100;
    check_refused(on_one, TCC_ERROR_UNSUPPORTED, "needs sm_100 and device 1 is sm_90");
    other.program.arch = 80, other.whats[2].kernel.shared_bytes = 300000;
    check_refused(on_one, TCC_ERROR_UNSUPPORTED, "300000 bytes of shared memory");
    other.stage.workspace_bytes = INT64_C(1) << 40;
    check_refused(on_one, TCC_ERROR_MEMORY, "cudaMalloc");
    other.program.tables_version++;
    check_refused(on_all, TCC_ERROR_UNSUPPORTED, "this libtccrt reads version");

    tcc_plan *plan = nullptr;
    CHECK_EQ(tcc_plan_create(&plan, &mlp.program, nullptr, nullptr), TCC_ERROR_ARGUMENT);
    CHECK_CONTAINS(tcc_last_error(), "needs a communicator");
}

static void create_refuses_clusters_where_there_are_none() {
    test_mlp mlp(1, 2, TCC_STRATEGY_RING);
    mlp.whats[2].kernel.cluster = 2;
    test_world on_ampere(mlp), in_its_build(mlp);
    on_ampere.config.arch = 80;
    check_refused(on_ampere, TCC_ERROR_UNSUPPORTED, "needs clusters and this GPU has none");
    mlp.whats[2].kernel.threads = 2048; /* more than its bounds admit */
    check_refused(in_its_build, TCC_ERROR_UNSUPPORTED, "was built for a GPU before sm_90");
}

static void options_must_have_this_size() {
    test_mlp mlp(1, 1, TCC_STRATEGY_NONE);
    tcc_options options = {};
    tcc_plan *plan = nullptr;
    for (size_t size : {(size_t)0, offsetof(tcc_options, workspace), sizeof options + 8}) {
        options.size = size;
        CHECK_EQ(tcc_plan_create(&plan, &mlp.program, nullptr, &options), TCC_ERROR_ARGUMENT);
        CHECK_CONTAINS(tcc_last_error(), "sizeof(tcc_options)");
    }
}

static void run_refuses_bad_pointers_and_goes_on() {
    test_mlp mlp(1, 1, TCC_STRATEGY_NONE);
    test_rank me = {&mlp, 0};
    me.allocate();
    CHECK_EQ(tcc_plan_create(&me.plan, &mlp.program, nullptr, nullptr), TCC_OK);
    void *good = me.args[test_mlp::W1];
    for (void *bad : {(void *)nullptr, (void *)((char *)good + 8)}) {
        me.args[test_mlp::W1] = bad;
        CHECK_EQ(tcc_plan_run(me.plan, me.args, me.stream), TCC_ERROR_ARGUMENT);
        CHECK_CONTAINS(tcc_last_error(), bad ? "'w1' is not aligned" : "'w1' is null");
    }
    me.args[test_mlp::W1] = good;
    mlp.tensors[test_mlp::Y].alias = test_mlp::X;
    CHECK_EQ(tcc_plan_run(me.plan, me.args, me.stream), TCC_ERROR_ARGUMENT);
    CHECK_CONTAINS(tcc_last_error(), "'y' is an alias of 'x'");
    mlp.tensors[test_mlp::Y].alias = -1;
    cudaSetDevice(1);
    CHECK_EQ(tcc_plan_run(me.plan, me.args, me.stream), TCC_ERROR_ARGUMENT);
    cudaSetDevice(0);
    me.upload(0);
    CHECK(!tcc_plan_run(me.plan, me.args, me.stream) && !me.wrong_elements(0));
    me.release();
}

int main() {
    RUN(every_failed_call_is_named_and_leaks_nothing);
    RUN(a_thousand_cycles_hold_memory_flat);
    RUN(two_plans_run_side_by_side);
    RUN(a_missing_rank_ends_the_others_with_a_timeout);
    RUN(a_missing_rank_ends_the_others_on_any_mesh_and_from_a_graph);
    RUN(create_refuses_what_cannot_work);
    RUN(create_refuses_clusters_where_there_are_none);
    RUN(options_must_have_this_size);
    RUN(run_refuses_bad_pointers_and_goes_on);
    return test_summary();
}
