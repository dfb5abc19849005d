#include "ir/testing/harness.h"
#include "lib/test.h"

static Arena arena;

static void a_summed_product_of_any_factors_is_a_matmul(void) {
    static const struct {
        const char *product;
        bool is_matmul;
    } rows[] = {
        {"a * b", true},     {"a * b * along_k * 0.3", true}, {"along_k * (by_column * (b * a))", true},
        {"a * b * a", true}, {"a * b * by_both", false},      {"a * by_column", false},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        const char *text =
            arena_printf(&arena,
                         "mesh: [{name: d, size: 2}]\n"
                         "inputs: [{name: a, dtype: f32, shape: [17, 1, 16], sharding: [d, null, null]}, {name: b, "
                         "dtype: f32, shape: [18, 16]},\n"
                         "  {name: along_k, dtype: f32, shape: [16]}, {name: by_column, dtype: f32, shape: [18, 1]},\n"
                         "  {name: by_both, dtype: f32, shape: [17, 18, 1]}]\n"
                         "nodes: [{name: y, expr: 'sum(%s, dims=[2])'}]\noutputs: [y]",
                         rows[r].product);
        if (!CHECK(passes_keep_values(text, NULL))) continue;
        bool found = false;
        const Graph *planned = run_passes(&arena, text, NULL).spmd;
        FOR_EACH (node, planned->nodes) found |= op_table[node->op].class == CLASS_CONTRACTION;
        if (!CHECK_EQ(found, rows[r].is_matmul)) fprintf(stderr, "%s\n", rows[r].product);
    }
}

int main(void) {
    RUN(a_summed_product_of_any_factors_is_a_matmul);
    arena_free(&arena);
    return test_summary();
}
