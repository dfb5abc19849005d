/* Collectives, pipelines and plain matmuls. With TCC_SOAK, over more seeds. */
#include "runtime/testing.cuh"

#include <tcc_peers.cuh>

/* One collective from `x` to `y`, through symmetric memory where it has a strategy. */
struct one_collective : test_program {
    tcc_collective *what;
    const int *lists = nullptr;

    one_collective(int outer, int inner, tcc_collective_kind kind, int64_t count, tcc_dtype dtype = TCC_F32)
        : test_program(outer, inner) {
        int x = argument("x", false, dtype, count * (kind == TCC_REDUCE_SCATTER || kind == TCC_ALL_TO_ALL ? inner : 1));
        int y = argument("y", true, dtype, count * (kind == TCC_ALL_GATHER || kind == TCC_ALL_TO_ALL ? inner : 1));
        what = &collective("it", 0, kind, dtype, count, x, y);
        what->root = inner - 1;
    }

    one_collective(int ranks, tcc_collective_kind kind, tcc_strategy strategy, int64_t count) : test_program(1, ranks) {
        int x = argument("x", false, TCC_BF16, count), y = argument("y", true, TCC_BF16, count);
        int from = scratch("from", TCC_SYMMETRIC, 2 * count), to = scratch("to", TCC_SYMMETRIC, 2 * count);
        sum_slots<tcc_bf16>("in", x, from);
        what = &collective("it", 0, kind, TCC_BF16, count, from, to);
        what->strategy = strategy, what->root = ranks - 1;
        sum_slots<tcc_bf16>("out", to, y);
    }

    int place_of(int rank) const {
        int place = 0;
        while ((lists ? lists[place] : place) != rank) place++;
        return place;
    }

    double from_member(int run, int rank, int member, int64_t i) const {
        int place = peer(place_of(rank), member);
        return input(run, lists ? lists[place] : place, 0, i);
    }

    double expected(int run, int rank, int, int64_t i) const override {
        int64_t count = what->count, me = place_of(rank) % inner_size();
        if (what->kind == TCC_ALL_GATHER) return from_member(run, rank, (int)(i / count), i % count);
        if (what->kind == TCC_ALL_TO_ALL) return from_member(run, rank, (int)(i / count), me * count + i % count);
        if (what->kind == TCC_BROADCAST) return from_member(run, rank, what->root, i);
        if (what->kind == TCC_REDUCE && me != what->root) return NAN;
        if (what->kind == TCC_REDUCE_SCATTER) i += me * count;
        double total = from_member(run, rank, 0, i);
        for (int member = 1; member < inner_size(); member++) {
            double next = from_member(run, rank, member, i);
            total = what->reduce == TCC_SUM   ? total + next
                    : what->reduce == TCC_MAX ? fmax(total, next)
                                              : fmin(total, next);
        }
        return total;
    }
};

static bool passes_on_both_transports(const test_program &program, uint64_t seed = 0) {
    test_world apart(program, seed), together(program, seed);
    together.on_one_device = true;
    return apart.passes() && together.passes();
}

static void every_kind_on_a_sub_mesh() {
    for (int kind = TCC_ALL_GATHER; kind <= TCC_BROADCAST; kind++)
        for (int inner : {1, 3})
            CHECK(passes_on_both_transports(one_collective(2, inner, (tcc_collective_kind)kind, 7), (uint64_t)kind));
}

static void every_type_and_reduction() {
    for (int dtype = TCC_F32; dtype < TCC_BOOL; dtype++)
        for (tcc_reduce_op op : {TCC_SUM, TCC_MAX, TCC_MIN}) {
            one_collective program(1, 3, TCC_ALL_REDUCE, 37, (tcc_dtype)dtype);
            program.what->reduce = op;
            CHECK(passes_on_both_transports(program));
        }
}

static void groups_by_list_and_by_axes_in_any_order() {
    static const int lists[] = {4, 0, 3, 1, 5, 2}, inner_axis_first[] = {0, 3, 1, 4, 2, 5};
    one_collective listed(2, 3, TCC_ALL_GATHER, 5), turned(1, 6, TCC_ALL_GATHER, 5);
    listed.inner_group = {{}, 3, listed.lists = lists};
    CHECK(passes_on_both_transports(listed));

    struct on_two_axes : test_program {
        const one_collective &flat;
        explicit on_two_axes(const one_collective &like) : test_program(2, 3), flat(like) {
            inner_group.axes = {2, {1, 0}};
            int x = argument("x", false, TCC_F32, 5), y = argument("y", true, TCC_F32, 30);
            collective("it", 0, TCC_ALL_GATHER, TCC_F32, 5, x, y);
        }
        double expected(int run, int rank, int tensor, int64_t i) const override {
            return flat.expected(run, rank, tensor, i);
        }
    };
    turned.lists = inner_axis_first;
    CHECK(passes_on_both_transports(on_two_axes(turned)));
}

/* Each rank keeps its first two elements and passes its last three on, in one group with a sum over the other axis. */
static void an_exchange_shares_a_group_with_another_team() {
    struct exchange : test_program {
        tcc_transfer transfers[6];
        exchange() : test_program(2, 3) {
            int x = argument("x", false, TCC_I32, 5), y = argument("y", true, TCC_I32, 5),
                z = argument("z", true, TCC_I32, 5);
            for (int i = 0; i < 3; i++)
                transfers[2 * i] = {i, i, 0, 3, 2}, transfers[2 * i + 1] = {i, (i + 1) % 3, 2, 0, 3};
            tcc_collective &moved = collective("moved", 0, TCC_EXCHANGE, TCC_I32, 0, x, y);
            moved.transfer_count = 6, moved.transfers = transfers;
            collective("summed", TCC_JOINED, TCC_ALL_REDUCE, TCC_I32, 5, x, z).group = &outer_group;
        }
        double expected(int run, int rank, int tensor, int64_t i) const override {
            if (tensor == 2) return input(run, rank % 3, 0, i) + input(run, 3 + rank % 3, 0, i);
            return i < 3 ? input(run, peer(rank, (rank + 2) % 3), 0, i + 2) : input(run, rank, 0, i - 3);
        }
    };
    CHECK(passes_on_both_transports(exchange()));
}

static void peers_reduce_in_one_shot_or_two() {
    for (int ranks : {1, 2, 3, 4, 8})
        for (int seed = 0; seed < seed_count(2); seed++) {
            int64_t count = seed % 2 ? 21 : 2100;
            one_collective one(ranks, TCC_ALL_REDUCE, TCC_STRATEGY_KERNEL, count),
                two(ranks, TCC_ALL_REDUCE, TCC_STRATEGY_PEER, count);
            one_collective rooted(ranks, TCC_REDUCE, TCC_STRATEGY_KERNEL, count);
            for (const one_collective *program : {&one, &two, &rooted}) {
                test_world world(*program, (uint64_t)seed);
                world.config.held_back = (uint64_t)(seed % 2) << (ranks - 1);
                world.on_one_device = ranks == 4 && seed % 2;
                CHECK(world.passes());
                CHECK_EQ(world.first_steps[1].strategy, program->what->strategy);
            }
        }
}

static void two_shots_send_less_than_one() {
    for (tcc_twin_mode mode : {TCC_TWIN_WATCH, TCC_TWIN_DRY})
        for (tcc_strategy strategy : {TCC_STRATEGY_NONE, TCC_STRATEGY_PEER, TCC_STRATEGY_KERNEL}) {
            one_collective program(4, TCC_ALL_REDUCE, strategy, 256);
            test_world world(program);
            world.runs = 1, world.config.mode = mode;
            CHECK(world.passes());
            CHECK_EQ(tcc_twin_read_counters(2).bytes_sent, strategy == TCC_STRATEGY_KERNEL ? 3 * 512 : 2 * 3 * 512 / 4);
        }
}

static void the_switch_reduces_on_request_where_every_rank_can() {
    for (tcc_strategy strategy : {TCC_STRATEGY_PEER, TCC_STRATEGY_KERNEL})
        for (int obstacle = 0; obstacle < 5; obstacle++) {
            one_collective program(4, TCC_ALL_REDUCE, strategy, 300);
            test_world world(program, (uint64_t)obstacle);
            program.program.multimem = obstacle != 1;
            world.config.without_multicast = obstacle == 2 ? 4 : 0, world.config.arch = obstacle == 3 ? 80 : 90;
            world.on_one_device = obstacle == 4;
            CHECK(world.passes());
            CHECK_EQ(world.first_steps[1].strategy, strategy);
            bool in_switch = !obstacle && strategy == TCC_STRATEGY_PEER; /* in one shot, replicas could differ */
            CHECK_EQ(world.first_steps[1].multimem, in_switch);
            CHECK_EQ(tcc_twin_read_counters(0).multicast_loads > 0, in_switch);
        }
}

/* 2^30 + 1 - 2^30 is 0 or 1 in f32, by the order of the sum. */
static void replicas_are_equal_though_the_switch_answers_each_rank_in_its_own_way() {
    struct cancelling : one_collective {
        explicit cancelling(tcc_strategy strategy) : one_collective(3, TCC_ALL_REDUCE, strategy, 96) {}
        double input(int, int rank, int, int64_t) const override { return rank == 1 ? 1 : (rank - 1) * 0x1p30; }
    };
    struct comparing_world : test_world {
        using test_world::test_world;
        uint16_t results[3][96] = {};
        tcc_status rank_main(test_rank &me, ncclComm_t comm) override {
            tcc_status status = test_world::rank_main(me, comm);
            cudaMemcpy(results[me.rank], me.args[1], sizeof results[0], cudaMemcpyDeviceToHost);
            wrong = 0;
            return status;
        }
    };
    for (tcc_strategy strategy : {TCC_STRATEGY_PEER, TCC_STRATEGY_KERNEL}) {
        cancelling program(strategy);
        program.program.multimem = 1;
        comparing_world world(program);
        CHECK(world.passes());
        for (int rank : {1, 2}) CHECK(!memcmp(world.results[0], world.results[rank], sizeof world.results[0]));
    }
}

/* No value may be taken for "not yet arrived". */
static void special_values_pass_through_every_all_reduce() {
    struct special : one_collective {
        explicit special(tcc_strategy strategy) : one_collective(2, TCC_ALL_REDUCE, strategy, 25) {}
        double input(int, int rank, int, int64_t i) const override {
            const double values[] = {-0.0, -0x1p-130, NAN, INFINITY, -INFINITY};
            return values[rank ? i / 5 : i % 5];
        }
    };
    for (tcc_strategy strategy : {TCC_STRATEGY_NONE, TCC_STRATEGY_PEER, TCC_STRATEGY_KERNEL})
        CHECK(test_world(special(strategy)).passes());
}

enum { WIDTH = 96, ARRIVES = 1, LEAVES = 2 };

template <int CALLS>
static __global__ void residual_sum(const tcc_bf16 *, const tcc_bf16 *residual, tcc_bf16 *y, const tcc_peers peers) {
    if (CALLS & ARRIVES) tcc_peers_arrive(peers);
    int i = (int)(blockIdx.x * blockDim.x + threadIdx.x);
    float sum = tcc_get(residual + i);
    for (int member = 0; member < peers.size; member++) sum += tcc_get_coherent(tcc_peer<tcc_bf16>(peers, member) + i);
    tcc_put(y + i, sum);
    if (CALLS & LEAVES) tcc_peers_leave(peers);
}

struct fused_all_reduce : test_program {
    fused_all_reduce(int outer, int inner, const void *function = TCC_KERNEL(residual_sum<ARRIVES | LEAVES>))
        : test_program(outer, inner) {
        int x = argument("x", false, TCC_BF16, WIDTH), residual = argument("residual", false, TCC_BF16, WIDTH);
        int y = argument("y", true, TCC_BF16, WIDTH), partial = scratch("partial", TCC_SYMMETRIC, 2 * WIDTH);
        sum_slots<tcc_bf16>("make", x, partial);
        row<tcc_kernel>("reduce", TCC_STEP_KERNEL, partial, residual, y) = {function, WIDTH / 32, 32,           0, 2,
                                                                            1,        0,          &inner_group, 0};
        sum_slots<tcc_bf16>("reuse", residual, partial);
    }

    double expected(int run, int rank, int, int64_t i) const override {
        double sum = input(run, rank, 1, i);
        for (int member = 0; member < inner_size(); member++) sum += input(run, peer(rank, member), 0, i);
        return sum;
    }
};

static void a_generated_kernel_reads_its_peers() {
    fused_all_reduce program(2, 4);
    for (int seed = 0; seed < seed_count(8); seed++) {
        test_world world(program, (uint64_t)seed);
        world.config.held_back = (uint64_t)(seed % 2) << seed % 8, world.options.replay_graph = seed / 2 % 2;
        CHECK(world.passes());
        CHECK_EQ(world.first_steps[1].strategy, TCC_STRATEGY_KERNEL);
        CHECK_EQ(tcc_twin_read_counters(0).kernel_launches + tcc_twin_read_counters(0).signal_launches, 3 * world.runs);
    }
    test_world together(program), dry(program), apart(program);
    together.on_one_device = true, dry.config.mode = TCC_TWIN_DRY, apart.config.without_peer_access = 4;
    CHECK(together.passes() && dry.passes() && apart.passes());
    CHECK_EQ(apart.first_steps[1].strategy, TCC_STRATEGY_NONE);
}

static void reading_too_soon_or_reusing_too_early_is_caught() {
    for (const void *broken : {TCC_KERNEL(residual_sum<LEAVES>), TCC_KERNEL(residual_sum<ARRIVES>)}) {
        fused_all_reduce program(1, 2, broken);
        CHECK(!test_world(program).play());
        CHECK_CONTAINS(tcc_twin_error(), "race between streams");
        CHECK_CONTAINS(tcc_twin_error(), "'partial'");
    }
}

enum { MICROBATCHES = 5, ROWS = 2, COLUMNS = 3 };

static __global__ void cut_microbatch(const float *x, float *to, tcc_place place) {
    tcc_put(to + threadIdx.x, tcc_get(x + place.microbatch * ROWS * COLUMNS + threadIdx.x));
}

/* Stage 0 sends each microbatch of x from two buffers in turn, and stage 1 accumulates x^T x. */
struct pipeline : test_program {
    tcc_stage stages[2];
    tcc_turn turns[2][MICROBATCHES];

    pipeline() : test_program(2, 2) {
        int x = argument("x", false, TCC_F32, MICROBATCHES * ROWS * COLUMNS),
            y = argument("y", true, TCC_F32, COLUMNS * COLUMNS);
        int part = scratch("part", TCC_WORKSPACE, 512);
        buffers[part].bytes = 4 * ROWS * COLUMNS, buffers[part].copies = 2, buffers[part].copy_stride = 256;
        row<tcc_kernel>("cut", TCC_STEP_KERNEL, x, part) = {TCC_KERNEL(cut_microbatch), 1, ROWS * COLUMNS, 0, 1, 1, 1};
        tcc_collective &send = collective("send", 0, TCC_SEND, TCC_F32, ROWS * COLUMNS, part, 0);
        collective("receive", 0, TCC_RECEIVE, TCC_F32, ROWS * COLUMNS, 0, part).group = send.group = &outer_group;
        send.root = 1;
        tcc_matmul &square = matmul("square", 0, TCC_F32, COLUMNS, COLUMNS, ROWS, part, part, y);
        square.a = {0, 1, COLUMNS, 0}, square.accumulates = true;
        for (int s = 0; s < 2; s++) {
            for (int i = 0; i < MICROBATCHES; i++) turns[s][i] = {0, 2, i};
            stages[s] = stage;
            stages[s].steps += 2 * s, stages[s].step_count = 2, stages[s].turn_count = MICROBATCHES,
                                      stages[s].turns = turns[s];
        }
        signature.pipeline_axis = 0, program.stage_count = 2, program.stages = stages;
    }

    double expected(int run, int rank, int, int64_t i) const override {
        double sum = rank < 2 ? NAN : 0;
        for (int r = 0; r < MICROBATCHES * ROWS; r++)
            sum +=
                input(run, rank % 2, 0, r * COLUMNS + i / COLUMNS) * input(run, rank % 2, 0, r * COLUMNS + i % COLUMNS);
        return sum;
    }
};

static void stages_pass_microbatches() {
    for (int seed = 0; seed < seed_count(4); seed++) CHECK(passes_on_both_transports(pipeline(), (uint64_t)seed));
}

/* Over blocks of 3 of a k of 4, the ranks contract 3, 1 and no elements, in two passes of a batch of 2. */
static void a_matmul_contracts_only_its_true_extent() {
    struct uneven : test_program {
        enum { A, B, BIAS, M = 2, N = 4, K = 3 };
        uneven() : test_program(1, 3) {
            int a = argument("a", false, TCC_F16, 4 * M * K), b = argument("b", false, TCC_F16, 2 * K * N);
            int bias = argument("bias", false, TCC_F16, N), y = argument("y", true, TCC_F16, 2 * M * N);
            tcc_matmul &product = matmul("y", 0, TCC_F16, M, N, K, a, b, y, 0, bias);
            product.k_extent = {4, K, inner_group.axes};
            product.batch = 2, product.a.batch = M * K, product.d.batch = M * N;
            product.loops[1] = {2, 2 * M * K, K * N, 0, 0, 0, 0, 0};
        }
        double expected(int run, int rank, int, int64_t i) const override {
            double sum = input(run, rank, BIAS, i % N);
            for (int pass = 0; pass < 2; pass++)
                for (int k = 0; k < K && rank * K + k < 4; k++)
                    sum += input(run, rank, A, pass * 2 * M * K + i / N * K + k) *
                           input(run, rank, B, (pass * K + k) * N + i % N);
            return sum;
        }
    };
    CHECK(test_world(uneven()).passes());
}

int main() {
    RUN(every_kind_on_a_sub_mesh);
    RUN(every_type_and_reduction);
    RUN(groups_by_list_and_by_axes_in_any_order);
    RUN(an_exchange_shares_a_group_with_another_team);
    RUN(peers_reduce_in_one_shot_or_two);
    RUN(two_shots_send_less_than_one);
    RUN(the_switch_reduces_on_request_where_every_rank_can);
    RUN(replicas_are_equal_though_the_switch_answers_each_rank_in_its_own_way);
    RUN(special_values_pass_through_every_all_reduce);
    RUN(a_generated_kernel_reads_its_peers);
    RUN(reading_too_soon_or_reusing_too_early_is_caught);
    RUN(stages_pass_microbatches);
    RUN(a_matmul_contracts_only_its_true_extent);
    return test_summary();
}
