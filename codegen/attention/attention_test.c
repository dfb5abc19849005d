/* The portable kernels on the twin, and as nvcc builds them. */
#include "codegen/testing/tool.h"
#include "lib/test.h"
#include "runtime/include/tcc_checkpoint.h"

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

typedef struct {
    const char *dtype;
    int heads, groups, queries, keys, qk_size, v_size;
    bool causal;
    const char *mask; /* its shape */
    bool gradients;
} Case;

static void add_attention(Batch *batch, const Case *c) {
    const char *mask = c->mask ? FORMAT("in: m#, dtype: bool, shape: %s\n", c->mask) : "";
    const char *gradients =
        FORMAT("in: dy#, dtype: %s, shape: [B, %d, %d, %d]\n"
               "node: dq#, op: grad, args: [y#, q#, dy#]\nnode: dk#, op: grad, args: [y#, k#, dy#]\n"
               "node: dv#, op: grad, args: [y#, v#, dy#]\nout: dq#\nout: dk#\nout: dv#\n",
               c->dtype, c->heads, c->queries, c->v_size);
    add_case(batch,
             "in: q#, dtype: %s, shape: [B, %d, %d, %d]\nin: k#, dtype: %s, shape: [B, %d, %d, %d]\n"
             "in: v#, dtype: %s, shape: [B, %d, %d, %d]\n%snode: y#, op: attention, args: [q#, k#, v#%s], causal: "
             "%s\n%sout: y#",
             c->dtype, c->heads, c->queries, c->qk_size, c->dtype, c->groups, c->keys, c->qk_size, c->dtype, c->groups,
             c->keys, c->v_size, mask, c->mask ? ", m#" : "", c->causal ? "true" : "false",
             c->gradients ? gradients : "");
}

static const char *graph_of(const Case *cases, int count, int batch_size) {
    Batch batch = {.arena = &arena, .header = FORMAT("dims: {B: %d}", batch_size)};
    for (int i = 0; i < count; i++) add_attention(&batch, &cases[i]);
    return batch_text(&batch);
}

static const Doc *check_cases(const Case *cases, int count, int batch_size, const char *flags) {
    const Doc *report = report_of(&arena, graph_of(cases, count, batch_size), "check --no-hopper %s", flags);
    CHECK_EQ(count_steps(report, "forms", "attention"), count);
    CHECK_EQ(figure(report, "totals.matmuls"), 0);
    return report;
}

static void forward(void) {
    static const Case cases[] = {
        {"bf16", 4, 2, 70, 70, 64, 64, true, NULL, false},
        {"f16", 3, 1, 20, 75, 128, 128, true, "[20, 75]", false},
        {"f32", 2, 2, 33, 40, 7, 5, false, "[B, 1, 1, 40]", false},
        {"bf16", 1, 1, 17, 33, 256, 200, false, NULL, false},
        {"f16", 2, 1, 90, 20, 21, 1, true, NULL, false},           /* the first queries see no key */
        {"bf16", 2, 2, 40, 9, 16, 16, false, "[2, 40, 1]", false}, /* nor do half of these */
    };
    check_cases(cases, COUNT(cases), 2, "");
}

/* As in latent attention. The keys are split among blocks too. */
static void wide_heads_take_a_launch_for_each_256_values(void) {
    static const Case cases[] = {{"bf16", 20, 1, 1, 600, 576, 512, false, "[B, 1, 1, 600]", false},
                                 {"f32", 1, 1, 18, 20, 260, 257, true, NULL, false}};
    const Doc *report = report_of(&arena, graph_of(cases, COUNT(cases), 1), "check");
    CHECK_EQ(count_steps(report, "forms", "attention"), 4);
    CHECK_EQ(figure(report, "totals.matmuls"), 0);
    if (!has_nvcc() || !is_soak()) return;
    report_of(&arena, graph_of(&(Case){"bf16", 128, 1, 512, 4096, 576, 512, true, NULL, false}, 1, 2), "compile");
    CHECK(!nvcc_faults(&arena, 90));
}

static void backward(void) {
    static const Case cases[] = {
        {"bf16", 4, 2, 40, 70, 32, 32, true, "[40, 70]", true},
        {"f32", 2, 1, 35, 18, 9, 12, true, NULL, true},
        {"f16", 1, 1, 20, 20, 256, 256, false, "[20, 1]", true},
    };
    CHECK_EQ(count_steps(check_cases(cases, COUNT(cases), 1, ""), "forms", "dk apart from dv"), 1);
}

static void every_dtype_and_head_size(void) {
    static const char *const dtypes[] = {"bf16", "f16", "f32"};
    static const int sizes[] = {1, 8, 17, 40, 64, 80, 96, 128, 129, 192, 255, 256};
    for (int d = 0; d < COUNT(dtypes); d++)
        for (int s = 0; s < COUNT(sizes); s++) {
            Case c = {dtypes[d], 2,           1 + s % 2,
                      70 + s,    140 - 9 * s, sizes[s],
                      sizes[s],  s % 3,       s % 4 ? NULL : FORMAT("[%d, %d]", 70 + s, 140 - 9 * s),
                      true};
            check_cases(&c, 1, 2, s % 2 ? "--target l40s" : "");
        }
}

static void one_query_shares_a_long_cache_among_blocks(void) {
    static const Case cases[] = {{"bf16", 8, 2, 1, 3001, 32, 32, true, NULL, false},
                                 {"f16", 6, 2, 3, 1001, 96, 64, true, "[6, 1, 1001]", false},
                                 {"f32", 2, 2, 1, 9000, 8, 7, false, "[9000]", false}};
    const Doc *report = check_cases(cases, COUNT(cases), 1, "--runs 2");
    CHECK_EQ(count_steps(report, "forms", "key splits"), 3);
    CHECK_EQ(count_steps(report, "forms", "decode"), 1);
    CHECK_EQ(figure(report, "totals.kernels"), 3);
    check_cases(cases + 2, 1, 2, "--target tiny"); /* more tiles than one survey holds */
}

/* Query i scores 2^30 against keys i % 64 and 64 + i % 64, which have one value, and 0 against the others. */
static void enormous_scores_share_their_weight(void) {
    static const struct {
        int queries;
        const char *flags;
    } kernels[] = {{128, ""}, {128, "--no-hopper"}, {8, ""}};
    for (int i = 0; i < COUNT(kernels); i++) {
        const char *graph = FORMAT(
            "dims: {S: %d}\nnodes:\n  - {name: row, op: iota, shape: [1, 1, S, 64], dim: 2}\n"
            "  - {name: twice, op: iota, dtype: bf16, shape: [2, 64, 64], dim: 1}\n"
            "  - {name: v, op: reshape, args: [twice], shape: [1, 1, 128, 64]}\n"
            "  - {name: column, op: iota, dtype: bf16, shape: [64], dim: 0}\n"
            "  - {name: big, op: constant, dtype: bf16, value: 32768}\n"
            "  - {name: wrapped, op: mod, args: [row, 64]}\n  - {name: picked, op: cast, args: [wrapped], dtype: "
            "bf16}\n"
            "  - {name: q_hot, op: eq, args: [picked, column]}\n  - {name: q, op: where, args: [q_hot, big, 0]}\n"
            "  - {name: k_hot, op: eq, args: [v, column]}\n  - {name: k, op: where, args: [k_hot, big, 0]}\n"
            "  - {name: y, op: attention, args: [q, k, v], scale: 0.77}\n  - {name: dv, op: grad, args: [y, v]}\n"
            "  - {name: off, op: ne, args: [y, picked]}\n  - {name: wrong, op: cast, args: [off], dtype: f32}\n"
            "  - {name: wide, op: cast, args: [dv], dtype: f32}\n"
            "  - {name: mistakes, op: sum, args: [wrong]}\n  - {name: weight, op: sum, args: [wide]}\n"
            "outputs: [mistakes, weight]",
            kernels[i].queries);
        CHECK(*(const float *)run_for(&arena, graph, kernels[i].flags, "mistakes") == 0);
        CHECK(*(const float *)last_output(&arena, "weight") == 64.0f * (float)kernels[i].queries);
    }
}

static void operands_may_come_from_many_inputs(void) {
    static const char *const shapes[] = {"[5, 1]", "[5]", "[2]"};
    Text inputs = {.arena = &arena}, sums = inputs;
    for (int i = 0; i < 21; i++) {
        text_printf(&inputs, ", {name: x%d, dtype: f32, shape: %s}", i, shapes[i / 7]);
        text_printf(&sums, "{name: sum%d, op: add, args: [x%d, %s]}, ", i, i, i % 7 ? FORMAT("sum%d", i - 1) : "0.5");
    }
    const char *graph = FORMAT(
        "inputs: [{name: q, dtype: f32, shape: [1, 2, 5, 4]}%s]\nnodes: [%s{name: seen, op: gt, args: [sum6, -1]},\n"
        "  {name: no, op: constant, dtype: f32, value: '-inf'}, {name: hidden, op: where, args: [seen, 0, no]},\n"
        "  {name: bias, op: add, args: [hidden, sum13]}, {name: y, op: attention, args: [q, q, q, bias, sum20]},\n"
        "  {name: dq, op: grad, args: [y, q]}]\noutputs: [y, dq]",
        inputs.data, sums.data);
    CHECK_EQ(count_steps(report_of(&arena, graph, "check"), "forms", "biased"), 3);
}

/* One head of a sequence on `cp` ranks, with documents that start at the listed places. */
static const Doc *run_packed(int sequence, const char *mesh, bool causal, const int64_t *lengths, const char *inputs,
                             const char *flags) {
    Text documents = {.arena = &arena};
    for (int d = 0, at = 0; at < sequence; d++)
        for (int i = 0; i < lengths[d]; i++) text_printf(&documents, "%s%d", at++ ? ", " : "", d);
    const char *graph =
        FORMAT("dims: {S: %d}\nmesh: [{name: cp, %s}]\ninputs: [%s]\nnodes:\n"
               "  - {name: document, op: constant, dtype: i32, value: [%s]}\n"
               "  - {name: of_query, op: reshape, args: [document], shape: [S, 1]}\n"
               "  - {name: mask, op: eq, args: [of_query, document]}\n"
               "  - {name: x, op: iota, dtype: bf16, shape: [1, 1, S, 16], dim: 3, sharding: [null, null, cp, null]}\n"
               "  - {name: y, op: attention, args: [x, x, x, mask], causal: %s}\noutputs: [{name: y, sharding: [null, "
               "null, cp, null]}]",
               sequence, mesh, inputs, documents.data, causal ? "true" : "false");
    return report_of(&arena, graph, "run -o %s --context-parallel gather %s", scratch_file(&arena, "y"), flags);
}

static int64_t most_work(const Doc *report) { return figure(report, "measured.mma_instructions"); }
static bool is_balanced(const Doc *report) {
    return most_work(report) * 100 < figure(report, "measured.least_mma_instructions") * 105;
}

static void wholly_masked_tiles_are_skipped(void) {
    int64_t all = most_work(run_packed(512, "size: 1", false, (int64_t[]){512}, "", ""));
    CHECK(all > 0);
    CHECK_EQ(most_work(run_packed(512, "size: 1", true, (int64_t[]){512}, "", "")), all / 64 * 36);
    CHECK_EQ(most_work(run_packed(512, "size: 1", false, (int64_t[]){128, 384}, "", "")), all / 64 * (4 + 36));
}

static void head_and_tail_balance_causal_attention(void) {
    CHECK(is_balanced(run_packed(1024, "size: 4, balance: head_tail", true, (int64_t[]){1024}, "", "")));
}

static void the_helpers_order_balances_packed_documents(void) {
    enum { SEQUENCE = 2048 };
    static const int64_t lengths[] = {1100, 37, 600, 311};
    int32_t order[SEQUENCE];
    CHECK(!tcc_balanced_order(lengths, 3, SEQUENCE, 4, order) && !tcc_balanced_order(lengths, 4, SEQUENCE, 3, order));
    CHECK(tcc_balanced_order(lengths, COUNT(lengths), SEQUENCE, 4, order));
    const char *file = save_tensor(&arena, "order", "I32", SEQUENCE, sizeof *order, order);
    CHECK(is_balanced(run_packed(SEQUENCE, "size: 4, balance: {input: order}", true, lengths,
                                 "{name: order, dtype: i32, shape: [S]}", FORMAT("-i %s", file))));
    CHECK(!is_balanced(run_packed(SEQUENCE, "size: 4, balance: head_tail", true, lengths, "", "")));
}

static void nvcc_spills_nothing(void) {
    static const struct {
        const char *target;
        int arch;
    } targets[] = {{"h100", 90}, {"a100", 80}, {"b200", 100}};
    static const char *const dtypes[] = {"bf16", "f16", "f32"};
    for (int i = 0; i < (is_soak() ? 9 : 1); i++) /* all of them with TCC_SOAK */
        for (int size = is_soak() ? 64 : 256; size <= 256; size *= 2) {
            Case c = {dtypes[i / 3], 8, 2, 4096, 4096, size, size, true, i % 2 ? "[4096, 4096]" : NULL, true};
            report_of(&arena, graph_of(&c, 1, 2), "compile --no-hopper --target %s", targets[i % 3].target);
            const char *faults = nvcc_forced_faults(&arena, targets[i % 3].arch);
            if (!CHECK(!faults))
                fprintf(stderr, "%s heads of %d on %s: %s\n", c.dtype, size, targets[i % 3].target, faults);
        }
}

int main(void) {
    RUN(forward);
    RUN(wide_heads_take_a_launch_for_each_256_values);
    RUN(backward);
    if (is_soak()) RUN(every_dtype_and_head_size);
    RUN(one_query_shares_a_long_cache_among_blocks);
    RUN(enormous_scores_share_their_weight);
    RUN(operands_may_come_from_many_inputs);
    RUN(wholly_masked_tiles_are_skipped);
    RUN(head_and_tail_balance_causal_attention);
    RUN(the_helpers_order_balances_packed_documents);
    if (has_nvcc()) RUN(nvcc_spills_nothing);
    arena_free(&arena);
    return test_summary();
}
