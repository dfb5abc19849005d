/* The `kernel` strategy without Hopper. With TCC_SOAK, over more seeds. */
#include "runtime/testing.cuh"

#include <tcc_matmul.cuh>

enum { GATHER_STEP = 0, SCATTER_STEP = 3 };

static const tcc_matmul_kernel small_by_rows = TCC_MATMUL_KERNEL(tcc_bf16, 1, 0, 32);
static const tcc_matmul_kernel middle_by_columns = TCC_MATMUL_KERNEL(tcc_f16, 1, 1, 64);
static const tcc_matmul_kernel large_turned = TCC_MATMUL_KERNEL(tcc_bf16, 0, 0, 128);

static void use_kernel(test_mlp &mlp, const tcc_matmul_kernel &kernel) {
    for (tcc_matmul *matmul : {mlp.up, mlp.down}) {
        matmul->kernel = &kernel;
        if (&kernel == &middle_by_columns) matmul->b = {0, 1, matmul->k, 0};
    }
}

static void check_ran_as(const test_world &world, tcc_strategy strategy) {
    CHECK_EQ(world.first_steps[GATHER_STEP].strategy, strategy);
    CHECK_EQ(world.first_steps[SCATTER_STEP].strategy, strategy);
}

static void one_launch_takes_all_slots() {
    for (int ranks : {1, 2, 3, 4, 8})
        for (int seed = 0; seed < seed_count(2); seed++) {
            test_mlp mlp(1, ranks, TCC_STRATEGY_KERNEL, 1, TCC_BF16, ranks == 2 ? 35 : 3, 24, 40);
            use_kernel(mlp, small_by_rows);
            test_world world(mlp, (uint64_t)(seed * 8 + ranks));
            world.config.held_back = seed % 2 ? 1u << seed % ranks : 0;
            world.config.shared_bytes_per_block = 4096, world.options.replay_graph = (seed + ranks) % 2;
            CHECK(world.passes());
            check_ran_as(world, TCC_STRATEGY_KERNEL);
            CHECK_EQ(tcc_twin_read_counters(0).matmul_calls, 0);
            CHECK_EQ(tcc_twin_read_counters(0).bank_conflicts, 0);
        }
}

static void weights_may_lie_either_way_on_one_device() {
    test_mlp mlp(1, 2, TCC_STRATEGY_KERNEL, 1, TCC_F16, 5, 8, 200);
    use_kernel(mlp, middle_by_columns);
    test_world world(mlp);
    world.on_one_device = true;
    CHECK(world.passes());
    check_ran_as(world, TCC_STRATEGY_KERNEL);
    CHECK_EQ(tcc_twin_read_counters(0).bank_conflicts, 0);
}

static void a_machine_that_cannot_run_it_falls_back() {
    test_mlp wide(1, 2, TCC_STRATEGY_KERNEL, 1, TCC_F16, 3, 8, 8);
    use_kernel(wide, middle_by_columns);
    test_world cramped(wide), apart(wide);
    cramped.config.shared_bytes_per_block = 4096;
    apart.config.without_peer_access = 2;
    CHECK(cramped.passes() && apart.passes());
    check_ran_as(cramped, TCC_STRATEGY_PEER);
    check_ran_as(apart, TCC_STRATEGY_RING);
    CHECK_CONTAINS(cramped.first_steps[GATHER_STEP].why, "shared memory");
}

/* Gathers the right operand of y[batch] = a[batch]^T w + c + bias, at sizes that end within a chunk. */
struct gathered_weights : test_program {
    enum { A, W, C, BIAS, BATCH = 2, M = 131, N = 13, K = 70, PADDED_M = 136, PADDED_N = 16 };

    gathered_weights() : test_program(1, 2) {
        int a = argument("a", false, TCC_BF16, BATCH * K * PADDED_M), w = argument("w", false, TCC_BF16, K * PADDED_N);
        int c = argument("c", false, TCC_BF16, M * N), bias = argument("bias", false, TCC_BF16, 2 * N);
        int y = argument("y", true, TCC_BF16, 2 * BATCH * M * PADDED_N),
            slots = scratch("slots", TCC_SYMMETRIC, 2 * K * PADDED_N * 2);
        collective("gather", 0, TCC_ALL_GATHER, TCC_BF16, K * PADDED_N, w, slots).strategy = TCC_STRATEGY_KERNEL;
        tcc_matmul &product = matmul("y", TCC_JOINED, TCC_BF16, M, N, K, a, slots, y, c, bias);
        product.batch = BATCH, product.kernel = &large_turned;
        product.a = {0, 1, PADDED_M, K * PADDED_M}, product.b.row = PADDED_N,
        product.d = {0, PADDED_N, 1, M * PADDED_N};
        product.slots = {2, 0, K * PADDED_N, BATCH * M * PADDED_N, 0, N, 0, 0};
    }

    double input(int run, int rank, int tensor, int64_t i) const override {
        bool padding = (tensor == A && i % PADDED_M >= M) || (tensor == W && i % PADDED_N >= N);
        return padding ? NAN : drawn(run, rank, tensor, i);
    }

    double expected(int run, int rank, int, int64_t i) const override {
        int64_t n = i % PADDED_N, m = i / PADDED_N % M, batch = i / PADDED_N / M % BATCH,
                slot = i / PADDED_N / M / BATCH;
        if (n >= N) return NAN;
        double sum = input(run, rank, C, m * N + n) + input(run, rank, BIAS, slot * N + n);
        for (int k = 0; k < K; k++)
            sum += input(run, rank, A, (batch * K + k) * PADDED_M + m) * input(run, (int)slot, W, k * PADDED_N + n);
        return sum;
    }
};

static void edges_batches_and_epilogues() {
    gathered_weights program;
    test_world world(program);
    world.runs = 1;
    CHECK(world.passes());
    CHECK_EQ(world.first_steps[0].strategy, TCC_STRATEGY_KERNEL);
    CHECK_EQ(tcc_twin_read_counters(0).bank_conflicts, 0);
}

/* The twin's cuBLASLt is the reference, through `peer`. */
static void its_activation_is_the_librarys() {
    struct keeping_world : test_world {
        using test_world::test_world;
        uint16_t y[2 * 2 * gathered_weights::M * gathered_weights::PADDED_N];
        tcc_status run(test_rank &me, int number) override {
            tcc_status status = test_world::run(me, number);
            if (me.rank == 0) cudaMemcpyAsync(y, me.args[4], sizeof y, cudaMemcpyDeviceToHost, me.stream);
            return status;
        }
    };
    gathered_weights program;
    program.whats[1].matmul.activation = TCC_GELU_TANH;
    keeping_world by_kernel(program), by_library(program);
    by_kernel.runs = by_library.runs = 1;
    by_kernel.play();
    program.whats[1].matmul.kernel = nullptr;
    by_library.play();
    CHECK(by_kernel.wrong > 0 && by_library.first_steps[0].strategy == TCC_STRATEGY_PEER);
    CHECK(!memcmp(by_kernel.y, by_library.y, sizeof by_kernel.y));
}

int main() {
    RUN(one_launch_takes_all_slots);
    RUN(weights_may_lie_either_way_on_one_device);
    RUN(a_machine_that_cannot_run_it_falls_back);
    RUN(edges_batches_and_epilogues);
    RUN(its_activation_is_the_librarys);
    return test_summary();
}
