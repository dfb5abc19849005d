/* Collective matmuls. With TCC_SOAK, over more seeds. */
#include "runtime/testing.cuh"

extern "C" {
#include "runtime/plan.h"
}

static const tcc_strategy strategies[] = {TCC_STRATEGY_NONE, TCC_STRATEGY_RING, TCC_STRATEGY_PEER};
enum { GATHER_STEP = 0, SCATTER_STEP = 3 };

static void each_strategy_computes_the_mlp() {
    for (tcc_strategy strategy : strategies)
        for (int ranks : {1, 2, 3, 4, 8})
            for (int seed = 0; seed < seed_count(4); seed++) {
                test_mlp mlp(1, ranks, strategy, 1 + seed % 2);
                test_world world(mlp, (uint64_t)seed);
                world.blocking = seed % 3 == 1;
                world.config.held_back = seed % 4 < 2 ? 0 : 1u << seed % ranks;
                CHECK(world.passes());
                CHECK_EQ(world.first_steps[GATHER_STEP].strategy, strategy);
                CHECK_EQ(world.first_steps[SCATTER_STEP].strategy, strategy);
            }
}

static void groups_of_a_mesh_run_side_by_side() {
    for (tcc_strategy strategy : strategies) {
        test_mlp mlp(2, 3, strategy, 3);
        CHECK(test_world(mlp).passes());
    }
}

static void ranks_can_share_a_device() {
    for (tcc_strategy strategy : strategies)
        for (int seed = 0; seed < seed_count(8); seed++) {
            test_mlp mlp(2, 3, strategy, 1 + seed % 2);
            test_world world(mlp, (uint64_t)seed);
            world.on_one_device = true;
            CHECK(world.passes());
            CHECK_EQ(world.first_steps[GATHER_STEP].strategy, strategy);
        }
}

static void a_dry_run_counts_the_same_bytes() {
    for (tcc_strategy strategy : strategies)
        for (tcc_twin_mode mode : {TCC_TWIN_WATCH, TCC_TWIN_DRY}) {
            bool dry = mode == TCC_TWIN_DRY;
            test_mlp mlp(1, 4, strategy, 1, TCC_BF16, dry ? 8192 : 6, dry ? 16384 : 8, dry ? 32768 : 5);
            test_world world(mlp);
            world.config.mode = mode, world.runs = 1;
            CHECK(world.passes());

            CHECK_EQ(tcc_twin_read_counters(1).bytes_sent, 2 * 3 * mlp.rows * mlp.width * 2);
            CHECK_EQ(tcc_twin_read_counters(1).matmul_calls, 8);
            CHECK_EQ(tcc_twin_read_counters(1).kernel_launches, strategy == TCC_STRATEGY_PEER ? 4 : 3);
        }
}

static void one_rank_without_peer_access_sends_all_to_the_ring() {
    test_mlp mlp(2, 2, TCC_STRATEGY_PEER);
    test_world world(mlp);
    world.config.without_peer_access = 1u << 3;
    CHECK(world.passes());
    CHECK_EQ(world.first_steps[GATHER_STEP].asked, TCC_STRATEGY_PEER);
    CHECK_EQ(world.first_steps[GATHER_STEP].strategy, TCC_STRATEGY_RING);
    CHECK_CONTAINS(world.first_steps[GATHER_STEP].why, "map each other's memory");
}

/* Rank 1 loses its nth wait for an event, or its nth signal kernel. */
struct damaged_world : test_world {
    int left;
    bool signals, damaged = false;

    damaged_world(const test_program &program, int n, bool of_signals)
        : test_world(program), left(n), signals(of_signals) {}

    tcc_status create(test_rank &me, ncclComm_t comm) override {
        tcc_status status = test_world::create(me, comm);
        for (int i = 0; !status && me.rank == 1 && i < me.plan->actions.count; i++) {
            tcc_action &action = me.plan->actions.items[i];
            if (signals && action.kind == ACTION_LAUNCH && action.hides_spans && !left--)
                action.kind = ACTION_NOTHING, damaged = true, free(action.launch.last_parameter);
            for (int &wait : action.waits)
                if (!signals && wait >= 0 && !left--) wait = -1, damaged = true;
        }
        return status;
    }
};

static int count_needed(tcc_strategy strategy, bool signals) {
    test_mlp mlp(1, 4, strategy);
    for (int n = 0;; n++) {
        damaged_world world(mlp, n, signals);
        bool passed = world.play();
        if (!world.damaged) return CHECK(passed) ? n : -1;
        if (!CHECK(tcc_twin_error())) fprintf(stderr, "  nothing needs number %d\n", n);
    }
}

/* One at the start, one for each slot that comes or goes, and one for the last sum. */
static void the_ring_needs_every_wait() { CHECK_EQ(count_needed(TCC_STRATEGY_RING, false), 1 + 3 + 3 + 1); }

/* Two barriers, a wait for each gathered slot, and one for all the scattered ones. */
static void peer_needs_every_signal() { CHECK_EQ(count_needed(TCC_STRATEGY_PEER, true), 2 + 3 + 1); }

/* Flags that a run finds already raised are stale: it goes on without its peers. */
static void a_stale_flag_is_caught() {
    struct stale_world : test_world {
        using test_world::test_world;
        tcc_status run(test_rank &me, int number) override {
            uint32_t *first_epoch = (uint32_t *)me.plan->allocations[BASE_SYMMETRIC] + 1;
            if (number == 2) cudaMemsetAsync(first_epoch, 0, sizeof *first_epoch, me.stream);
            return test_world::run(me, number);
        }
    };
    test_mlp mlp(1, 2, TCC_STRATEGY_PEER);
    stale_world world(mlp);
    world.config.held_back = 1;
    CHECK(!world.play());
    CHECK_CONTAINS(tcc_twin_error(), "race between streams");
}

/* Gathers x[4,3] along the contracted dim, and adds up the slots' products. */
struct contracted_gather : test_program {
    enum { X, W, C, BIAS, M = 4, N = 5, K = 3 };

    contracted_gather(int ranks, tcc_strategy strategy) : test_program(1, ranks) {
        int x = argument("x", false, TCC_F32, M * K), w = argument("w", false, TCC_F32, ranks * K * N);
        int c = argument("c", false, TCC_F32, M * N), bias = argument("bias", false, TCC_F32, N);
        int y = argument("y", true, TCC_F32, M * N), slots = scratch("slots", TCC_SYMMETRIC, ranks * M * K * 4);
        collective("gather", 0, TCC_ALL_GATHER, TCC_F32, M * K, x, slots).strategy = strategy;
        matmul("y", TCC_JOINED, TCC_F32, M, N, K, slots, w, y, c, bias).slots = {ranks, M * K, K * N, 0, 0, 0, 0, 0};
    }

    double expected(int run, int rank, int, int64_t i) const override {
        double sum = input(run, rank, C, i) + input(run, rank, BIAS, i % N);
        for (int k = 0; k < inner_size() * K; k++)
            sum += input(run, k / K, X, i / N * K + k % K) * input(run, rank, W, k * N + i % N);
        return sum;
    }
};

static void slots_of_the_contracted_dim_add_up() {
    for (tcc_strategy strategy : strategies) CHECK(test_world(contracted_gather(3, strategy)).passes());
}

/* fp8 rows and their scales are gathered together, and the slots' results lie side by side in each row of y. */
struct scaled_gather : test_program {
    enum { X, X_SCALE, W, W_SCALE, M = 4, N = 16, K = 32 };

    scaled_gather(int ranks, tcc_strategy strategy) : test_program(1, ranks) {
        int x = argument("x", false, TCC_F8E4M3, M * K), x_scale = argument("x_scale", false, TCC_F32, M);
        int w = argument("w", false, TCC_F8E5M2, N * K), w_scale = argument("w_scale", false, TCC_F32, N);
        int y = argument("y", true, TCC_BF16, M * ranks * N);
        int slots = scratch("slots", TCC_SYMMETRIC, ranks * M * K),
            scales = scratch("scales", TCC_SYMMETRIC, ranks * M * 4);
        collective("gather", 0, TCC_ALL_GATHER, TCC_F8E4M3, M * K, x, slots).strategy = strategy;
        collective("scales", TCC_JOINED, TCC_ALL_GATHER, TCC_F32, M, x_scale, scales).strategy = strategy;
        tcc_matmul &product = matmul("y", TCC_JOINED, TCC_BF16, M, N, K, slots, w, y, 0, 0, scales, w_scale);
        product.a_dtype = TCC_F8E4M3, product.b_dtype = TCC_F8E5M2, product.scaling = TCC_ROW_SCALES;
        product.b = {0, 1, K, 0}, product.d.row = ranks * N;
        product.slots = {ranks, M * K, 0, N, 0, 0, M, 0};
    }

    double expected(int run, int rank, int, int64_t i) const override {
        int owner = (int)(i / N % inner_size());
        int64_t m = i / N / inner_size(), n = i % N;
        double sum = 0;
        for (int k = 0; k < K; k++) sum += input(run, owner, X, m * K + k) * input(run, rank, W, n * K + k);
        return sum * input(run, owner, X_SCALE, m) * input(run, rank, W_SCALE, n);
    }
};

static void scales_travel_with_their_rows() {
    for (tcc_strategy strategy : strategies) CHECK(test_world(scaled_gather(4, strategy)).passes());
}

int main() {
    RUN(each_strategy_computes_the_mlp);
    RUN(groups_of_a_mesh_run_side_by_side);
    RUN(ranks_can_share_a_device);
    RUN(a_dry_run_counts_the_same_bytes);
    RUN(one_rank_without_peer_access_sends_all_to_the_ring);
    RUN(the_ring_needs_every_wait);
    RUN(peer_needs_every_signal);
    RUN(a_stale_flag_is_caught);
    RUN(slots_of_the_contracted_dim_add_up);
    RUN(scales_travel_with_their_rows);
    return test_summary();
}
