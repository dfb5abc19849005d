/* For tests: hand-written programs, and ranks that run them on the twin. Tensors hold small integers, so every result
 * is exact. */
#ifndef TCC_TESTING_CUH
#define TCC_TESTING_CUH

#include "lib/test.h"

#include <initializer_list>
#include <stdlib.h>
#include <tcc_device.cuh>
#include <tcc_small_float.h>
#include <tcc_tables.h>
#include <tcc_twin.h>

enum { MOST_RANKS = 8, MOST_ROWS = 48, MOST_TENSORS = 20 };

inline int64_t element_bytes(tcc_dtype dtype) {
    return dtype == TCC_I64 ? 8 : dtype == TCC_I32 ? 4 : dtype >= TCC_BOOL ? 1 : tcc_format_of(dtype)->bits / 8;
}

inline void store_element(void *data, tcc_dtype dtype, int64_t i, double value) {
    int64_t bits = dtype >= TCC_I32 ? (int64_t)value : tcc_encode_float(dtype, value);
    memcpy((char *)data + i * element_bytes(dtype), &bits, (size_t)element_bytes(dtype));
}

inline double load_element(const void *data, tcc_dtype dtype, int64_t i) {
    int64_t bits = 0;
    memcpy(&bits, (const char *)data + i * element_bytes(dtype), (size_t)element_bytes(dtype));
    return dtype == TCC_I32 ? (int32_t)bits : dtype > TCC_I32 ? (double)bits : tcc_decode_float(dtype, (uint32_t)bits);
}

/* -1, 0 or 1 for an element of an input. */
inline double drawn(int run, int rank, int tensor, int64_t i) {
    uint64_t x = (uint64_t)(((i * 16 + tensor) * 16 + rank) * 16 + run + 1) * 0x9e3779b97f4a7c15;
    return (double)(((x ^ x >> 29) * 0xbf58476d1ce4e5b9 >> 40) % 3) - 1;
}

/* The tables of one stage, on a mesh of `outer` by `inner` ranks. Inputs come before outputs. */
struct test_program {
    tcc_axis axes[2] = {};
    tcc_group inner_group = {{1, {1}}, 0, nullptr}, outer_group = {{1, {0}}, 0, nullptr};
    tcc_tensor tensors[MOST_TENSORS] = {};
    tcc_buffer buffers[MOST_ROWS] = {};
    tcc_step steps[MOST_ROWS] = {};
    union {
        tcc_matmul matmul;
        tcc_kernel kernel;
        tcc_collective collective;
    } whats[MOST_ROWS] = {};
    int64_t shapes[MOST_ROWS][2] = {};
    tcc_signature signature = {};
    tcc_stage stage = {};
    tcc_program program = {};

    test_program(int outer, int inner) {
        axes[0].size = outer, axes[1].size = inner;
        signature.name = "test", signature.ranks = outer * inner, signature.tensors = tensors;
        signature.axis_count = 2, signature.axes = axes, signature.pipeline_axis = -1;
        stage.buffer_count = 1, stage.buffers = buffers, stage.steps = steps;
        program.tables_version = TCC_TABLES_VERSION, program.signature = &signature, program.arch = 80;
        program.stage_count = 1, program.stages = &stage;
    }
    test_program(const test_program &) = delete;
    virtual ~test_program() = default;

    virtual double input(int run, int rank, int tensor, int64_t i) const { return drawn(run, rank, tensor, i); }
    /* Of the output numbered `tensor` among all tensors. NaN also stands for what was never written. */
    virtual double expected(int run, int rank, int tensor, int64_t i) const = 0;

    int inner_size() const { return axes[1].size; }
    int peer(int rank, int member) const { return rank - rank % inner_size() + member; }

    int buffer(const char *name, tcc_space space, int64_t offset, int64_t bytes) {
        buffers[stage.buffer_count] = {name, space, offset, bytes, 0, 0, 0, nullptr};
        return stage.buffer_count++;
    }

    int scratch(const char *name, tcc_space space, int64_t bytes) {
        int64_t &used = space == TCC_SYMMETRIC  ? stage.symmetric_bytes
                        : space == TCC_COUNTERS ? stage.counter_bytes
                                                : stage.workspace_bytes;
        int index = buffer(name, space, used, bytes);
        used += (bytes + 255) / 256 * 256;
        return index;
    }

    int argument(const char *name, bool is_output, tcc_dtype dtype, int64_t count) {
        int index = signature.input_count + signature.output_count;
        ++(is_output ? signature.output_count : signature.input_count);
        tensors[index].name = name, tensors[index].dtype = dtype, tensors[index].alias = -1;
        tensors[index].bytes = count * element_bytes(dtype);
        buffers[buffer(name, TCC_ARGUMENT, 0, tensors[index].bytes)].argument = index;
        return stage.buffer_count - 1;
    }

    template <class What, class... Buffers> What &row(const char *name, int kind, Buffers... used) {
        steps[stage.step_count] = {name, kind, &whats[stage.step_count], {used...}};
        return *(What *)&whats[stage.step_count++];
    }

    /* d = a b, all row-major. */
    template <class... Buffers>
    tcc_matmul &matmul(const char *name, int joined, tcc_dtype dtype, int64_t m, int64_t n, int64_t k,
                       Buffers... used) {
        tcc_matmul &added = row<tcc_matmul>(name, TCC_STEP_MATMUL | joined, used...);
        added.a_dtype = added.b_dtype = added.d_dtype = dtype;
        added.m = m, added.n = n, added.k = k, added.batch = 1;
        added.a = {0, k, 1, 0}, added.b = added.d = added.c = {0, n, 1, 0};
        return added;
    }

    tcc_collective &collective(const char *name, int joined, tcc_collective_kind kind, tcc_dtype dtype, int64_t count,
                               int from, int to) {
        tcc_collective &added = row<tcc_collective>(name, TCC_STEP_COLLECTIVE | joined, from, to);
        added.kind = kind, added.group = &inner_group, added.dtype = dtype, added.count = count;
        return added;
    }

    /* to[i] is the sum of all from[i + slot * count]; with one slot, a copy. */
    template <class T> void sum_slots(const char *name, int from, int to);
};

/* The shape rides in a constant, as a test's kernels are not generated for their sizes. */
template <class T> static __global__ void sum_slots_kernel(const T *from, const int64_t *shape, T *to) {
    int64_t slots = tcc_get(shape), count = tcc_get(shape + 1);
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        tcc_value<T> sum = tcc_get(from + i);
        for (int64_t slot = 1; slot < slots; slot++) sum += tcc_get(from + slot * count + i);
        tcc_put(to + i, sum);
    }
}

template <class T> void test_program::sum_slots(const char *name, int from, int to) {
    int shape = buffer("shape", TCC_CONSTANT, 0, 2 * sizeof(int64_t));
    shapes[shape][0] = buffers[from].bytes / buffers[to].bytes,
    shapes[shape][1] = buffers[to].bytes / (int64_t)sizeof(T);
    buffers[shape].data = shapes[shape];
    row<tcc_kernel>(name, TCC_STEP_KERNEL, from, shape, to) = {TCC_KERNEL(sum_slots_kernel<T>), 2, 32, 0, 2, 1, 0};
}

/* One rank's plan, with a stream and arguments. */
struct test_rank {
    const test_program *test;
    int rank;
    tcc_plan *plan = nullptr;
    cudaStream_t stream = nullptr;
    void *args[MOST_TENSORS] = {};

    int tensor_count() const { return test->signature.input_count + test->signature.output_count; }

    void allocate() {
        if (!stream) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
        for (int t = 0; t < tensor_count(); t++) {
            void *old = args[t];
            cudaMalloc(&args[t], (size_t)test->tensors[t].bytes);
            cudaFree(old);
        }
    }

    void release() {
        tcc_plan_destroy(plan);
        for (void *arg : args) cudaFree(arg);
        if (stream) cudaStreamDestroy(stream);
    }

    void upload(int run) const {
        for (int t = 0; t < test->signature.input_count; t++) {
            const tcc_tensor &tensor = test->tensors[t];
            void *data = malloc((size_t)tensor.bytes + 1);
            for (int64_t i = 0; i < tensor.bytes / element_bytes(tensor.dtype); i++)
                store_element(data, tensor.dtype, i, test->input(run, rank, t, i));
            cudaMemcpyAsync(args[t], data, (size_t)tensor.bytes, cudaMemcpyHostToDevice, stream);
            free(data);
        }
    }

    int wrong_elements(int run) const {
        int wrong = 0;
        for (int t = test->signature.input_count; t < tensor_count(); t++) {
            const tcc_tensor &tensor = test->tensors[t];
            void *data = calloc((size_t)tensor.bytes + 1, 1);
            cudaMemcpyAsync(data, args[t], (size_t)tensor.bytes, cudaMemcpyDeviceToHost, stream);
            for (int64_t i = 0; i < tensor.bytes / element_bytes(tensor.dtype); i++) {
                double got = load_element(data, tensor.dtype, i), expected = test->expected(run, rank, t, i);
                wrong += got != expected && (got == got || expected == expected);
            }
            free(data);
        }
        return wrong;
    }
};

/* Ranks on the twin, with communicators or on one device. By default each makes a plan and runs it three
 * times, with new inputs, checking each result or, with `back_to_back`, only the last. */
struct test_world {
    const test_program &test;
    tcc_twin_config config = {};
    tcc_options options = {};
    bool on_one_device = false, back_to_back = true, blocking = false;
    int runs = 3;

    ncclUniqueId id = {};
    tcc_status statuses[MOST_RANKS] = {};
    char messages[MOST_RANKS][2048] = {};
    tcc_step_info first_steps[MOST_ROWS] = {}; /* of rank 0 */
    int wrong = 0;

    explicit test_world(const test_program &program, uint64_t seed = 0) : test(program) {
        config.seed = seed;
        options.size = sizeof options;
    }
    test_world(const test_world &) = delete;
    virtual ~test_world() = default;

    virtual tcc_status create(test_rank &me, ncclComm_t comm) {
        tcc_options mine = options;
        mine.local_rank = me.rank;
        return tcc_plan_create(&me.plan, &me.test->program, comm, &mine);
    }

    virtual tcc_status run(test_rank &me, int) { return tcc_plan_run(me.plan, me.args, me.stream); }

    virtual tcc_status rank_main(test_rank &me, ncclComm_t comm) {
        tcc_status status = create(me, comm);
        for (int i = 0; !status && !me.rank && i < tcc_plan_step_count(me.plan); i++)
            first_steps[i] = tcc_plan_step(me.plan, i);
        if (!on_one_device) tcc_twin_reset_counters(me.rank);
        for (int i = 0; i < runs && !status; i++) {
            if (config.mode != TCC_TWIN_DRY) me.upload(i);
            if ((status = run(me, i)) || (back_to_back && i < runs - 1)) continue;
            status = tcc_plan_wait(me.plan, me.stream, options.timeout_ms);
            if (!status && config.mode != TCC_TWIN_DRY) wrong += me.wrong_elements(i);
        }
        return status;
    }

    void be_rank(int rank) {
        ncclComm_t comm = nullptr;
        ncclConfig_t mode = NCCL_CONFIG_INITIALIZER;
        mode.blocking = blocking;
        ncclResult_t state = ncclSuccess;
        if (!on_one_device) state = ncclCommInitRankConfig(&comm, test.signature.ranks, id, rank, &mode);
        while (state == ncclInProgress && !ncclCommGetAsyncError(comm, &state)) continue;
        test_rank me = {&test, rank};
        me.allocate();
        statuses[rank] = rank_main(me, comm);
        snprintf(messages[rank], sizeof messages[rank], "%s", statuses[rank] ? tcc_last_error() : "");
        tcc_twin_fail_call(0);
        me.release();
        ncclCommAbort(comm);
    }

    /* True if every rank succeeded with the right values, and the twin found no fault. */
    bool play() {
        config.devices = on_one_device ? 1 : MOST_RANKS;
        tcc_twin_configure(&config);
        ncclGetUniqueId(&id);
        if (on_one_device) tcc_local_world_create(&options.local_world, test.signature.ranks);
        tcc_twin_run_ranks(
            test.signature.ranks, [](int rank, void *self) { ((test_world *)self)->be_rank(rank); }, this);
        tcc_local_world_destroy(options.local_world);
        CHECK_EQ(tcc_twin_live_objects(), 0);
        bool passed = !wrong && !tcc_twin_error();
        for (tcc_status status : statuses) passed &= !status;
        return passed;
    }

    bool passes() {
        if (play()) return true;
        fprintf(stderr, "seed %llu, %d ranks: %d wrong. %s\n", (unsigned long long)config.seed, test.signature.ranks,
                wrong, tcc_twin_error() ? tcc_twin_error() : messages[0]);
        return false;
    }
};

inline int seed_count(int usual) { return getenv("TCC_SOAK") ? 20 : usual; }

/* y = scatter(copy(gather(x) w1) w2), summed over the inner axis; `kept` is the gathered x. The scatter's destination
 * reuses the gather's memory, as a planned workspace would. */
struct test_mlp : test_program {
    enum { X, W1, W2, Y, KEPT };
    tcc_dtype dtype;
    int64_t rows, width, hidden;
    tcc_matmul *up, *down;

    template <class T> void add_steps(tcc_strategy strategy, int pieces) {
        int64_t p = inner_size(), slot = rows * width, size = sizeof(T), m = rows / pieces;
        int x = argument("x", false, dtype, slot), w1 = argument("w1", false, dtype, width * hidden);
        int w2 = argument("w2", false, dtype, hidden * width), y = argument("y", true, dtype, slot);
        int kept = argument("kept", true, dtype, p * slot);
        int slots = scratch("slots", strategy >= TCC_STRATEGY_PEER ? TCC_SYMMETRIC : TCC_WORKSPACE, p * slot * size);
        int h = scratch("h", TCC_WORKSPACE, p * rows * hidden * size),
            act = scratch("act", TCC_WORKSPACE, p * rows * hidden * size);
        int partial = scratch("partial", TCC_WORKSPACE, p * slot * size);
        tcc_collective &gather = collective("gather", 0, TCC_ALL_GATHER, dtype, slot, x, slots);
        gather.strategy = strategy, gather.keeps_own_slot = true;
        up = &matmul("up", TCC_JOINED, dtype, m, hidden, width, slots, w1, h);
        up->slots = {p, slot, 0, rows * hidden, 0, 0, 0, 0},
        up->pieces = {pieces, m * width, 0, m * hidden, 0, 0, 0, 0};
        sum_slots<T>("act", h, act);
        sum_slots<T>("keep", slots, kept);
        down = &matmul("down", 0, dtype, m, width, hidden, act, w2, partial);
        down->slots = {p, rows * hidden, 0, slot, 0, 0, 0, 0},
        down->pieces = {pieces, m * hidden, 0, m * width, 0, 0, 0, 0};
        collective("scatter", TCC_JOINED, TCC_ALL_TO_ALL, dtype, slot, partial, slots).strategy = strategy;
        sum_slots<T>("sum", slots, y);
    }

    test_mlp(int outer, int inner, tcc_strategy strategy, int pieces = 1, tcc_dtype type = TCC_F32,
             int64_t row_count = 6, int64_t columns = 8, int64_t hidden_columns = 5)
        : test_program(outer, inner), dtype(type), rows(row_count), width(columns), hidden(hidden_columns) {
        if (dtype == TCC_F32) add_steps<float>(strategy, pieces);
        if (dtype == TCC_BF16) add_steps<tcc_bf16>(strategy, pieces);
        if (dtype == TCC_F16) add_steps<tcc_f16>(strategy, pieces);
    }

    double rounded(double x) const { return tcc_decode_float(dtype, tcc_encode_float(dtype, x)); }

    double weight(const tcc_matmul *matmul, int run, int rank, int tensor, int64_t k, int64_t n) const {
        return input(run, rank, tensor, k * matmul->b.row + n * matmul->b.column);
    }

    double expected(int run, int rank, int tensor, int64_t i) const override {
        if (tensor == KEPT) return input(run, peer(rank, (int)(i / (rows * width))), X, i % (rows * width));
        double sum = 0;
        for (int member = 0; member < inner_size(); member++) {
            double partial = 0;
            for (int64_t j = 0; j < hidden; j++) {
                double h = 0;
                for (int64_t k = 0; k < width; k++)
                    h += input(run, rank, X, i / width * width + k) * weight(up, run, peer(rank, member), W1, k, j);
                partial += rounded(h) * weight(down, run, peer(rank, member), W2, j, i % width);
            }
            sum += rounded(partial);
        }
        return rounded(sum);
    }
};

#endif
