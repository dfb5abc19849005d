/* The generator's words, the distributions made of them, and that neither depends on the plan. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

#include <math.h>

static Arena arena;

enum { DRAWS = 15 * 4001 };

static const char graph[] =
    "mesh: [{name: a, size: 1}, {name: b, size: 1}]\n"
    "nodes:\n"
    "  - {name: bits, op: random, args: [0, 0], shape: [15, 4001], distribution: bits}\n"
    "  - {name: uniform, op: random, args: [-7, 1], shape: [15, 4001]}\n"
    "  - {name: normal, op: random, args: [-7, 2], shape: [15, 4001], distribution: normal}\n"
    "  - {name: exponential, op: random, args: [-7, 3], shape: [15, 4001], distribution: exponential}\n"
    "  - {name: seeds, op: constant, value: [[5], [-7]], dtype: i64}\n"
    "  - {name: by_row, op: random, args: [seeds, 1], shape: [2, 9]}\n"
    "outputs: [{name: bits, sharding: [a, b]}, {name: uniform, sharding: [b, a]},\n"
    "  {name: normal, sharding: [null, [a, b]]}, {name: exponential, layout: [1, 0]}, by_row]\n";

static double below_normal(double x) { return erfc(-x / sqrt(2)) / 2; }
static double below_exponential(double x) { return -expm1(-x); }
static double below_uniform(double x) { return x; }

/* Pearson's statistic over 100 equal classes of pairs of neighbours. It passes 160 once in 10,000 times. */
static double misfit(const float *x, double (*below)(double)) {
    double counts[100] = {0}, expected = (DRAWS - 1) / 200.0, sum = 0;
    for (int i = 0; i + 1 < DRAWS; i += 2) counts[(int)(10 * below(x[i])) * 10 + (int)(10 * below(x[i + 1]))]++;
    for (int i = 0; i < 100; i++) sum += pow(counts[i] - expected, 2) / expected;
    return sum;
}

static void the_numbers_are_philoxs_on_any_mesh(void) {
    const int64_t *bits = run_for(&arena, graph, "", "bits");
    CHECK(bits[0] == 0x6627e8d5 && bits[1] == 0xe169c58d && bits[2] == 0xbc57ac4c && bits[3] == 0x9b00dbd8);
    const char *names[] = {"uniform", "normal", "exponential"};
    double (*const belows[])(double) = {below_uniform, below_normal, below_exponential};
    const float *drawn[3], *by_row = last_output(&arena, "by_row");
    for (int i = 0; i < 3; i++) CHECK(misfit(drawn[i] = last_output(&arena, names[i]), belows[i]) < 160);
    CHECK(by_row[9] == drawn[0][0] && by_row[17] == drawn[0][8] && by_row[0] != by_row[9]);

    CHECK(!memcmp(bits, run_for(&arena, graph, "--mesh a=2 --mesh b=3 -O0", "bits"), DRAWS * sizeof *bits));
    for (int i = 0; i < 3; i++)
        CHECK(!memcmp((const void *)drawn[i], last_output(&arena, names[i]), DRAWS * sizeof(float)));
}

static const char dropout[] = "dims: {T: 8192, D: 4096}\n"
                              "inputs: [{name: x, dtype: bf16, shape: [T, D]}, {name: seed, dtype: i64, shape: []}]\n"
                              "nodes: [{name: y, expr: 'where(random(seed, 0, shape=[T, D]) < 0.1, 0, x / 0.9)'}]\n"
                              "outputs: [y]\n";

/* A round has two multiplications, ten rounds make four words, and a thread takes 16 elements. */
static void dropout_is_one_pass_that_uses_every_word(void) {
    const Doc *report = report_of(&arena, dropout, "compile");
    CHECK_EQ(figure(report, "totals.kernels"), 1);
    CHECK_EQ(figure(report, "totals.workspace_bytes"), 0);
    if (!has_nvcc()) return;
    int multiplications = occurrences(nvcc_ptx(&arena, 90), "mul.hi.u32");
    CHECK(multiplications >= 20 && multiplications <= 16 / 4 * 20);
}

int main(void) {
    RUN(the_numbers_are_philoxs_on_any_mesh);
    RUN(dropout_is_one_pass_that_uses_every_word);
    arena_free(&arena);
    return test_summary();
}
