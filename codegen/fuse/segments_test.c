/* Reductions at three levels: rows that are cut into segments, and totals of totals. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

/* `scaled` divides each block of R by C by its greatest magnitude. */
static const char functions[] =
    "functions:\n"
    "  blocks: {params: [v, R, C], expr: 'reshape(cast(v, dtype=f32), shape=[M / R, R, N / C, C])'}\n"
    "  amax: {params: [v, R, C], expr: 'max(abs(blocks(v, R, C)), dims=[1, 3], keepdim=true)'}\n"
    "  scaled: {params: [v, R, C], expr: 'reshape(blocks(v, R, C) / amax(v, R, C), shape=[M, N])'}\n"
    "  fp8: {params: [v, R, C], expr: 'cast(scaled(v, R, C) * 448, dtype=f8e4m3)'}\n";

/* Each reads x once, in one kernel. An output that begins with ^ is column-major. */
static const struct {
    const char *dtype, *small, *outputs[4];
    int launches;
} cases[] = {
    {"bf16", "M: 5, N: 384", {"fp8(rms_norm(x), 1, 128)", "amax(rms_norm(x), 1, 128)"}, 1},
    {"bf16", "M: 3, N: 2336", {"fp8(layer_norm(silu(x)), 1, 32)", "max(amax(layer_norm(silu(x)), 1, 32))"}, 1},
    {"f32", "M: 3, N: 1536", {"scaled(softmax(x), 1, 512)", "sum(amax(softmax(x), 1, 512), dims=[2])"}, 1},
    {"f16", "M: 9, N: 80", {"rms_norm(scaled(x, 1, 16))", "argmax(blocks(x, 1, 16), dim=3)"}, 1},
    {"f32", "M: 6, N: 320", {"layer_norm(reshape(rms_norm(x), shape=[M, N / 64, 64]))"}, 1},
    {"bf16", "M: 37, N: 384", {"fp8(x, 1, 128)", "sum(x, dims=[0])"}, 2},
    {"bf16", "M: 128, N: 256", {"fp8(x, 1, 128)", "^fp8(x, 128, 1)", "amax(x, 128, 1)", "max(abs(x))"}, 1},
    {"bf16", "M: 96, N: 160", {"fp8(gelu(x), 1, 32)", "^fp8(gelu(x), 32, 1)", "amax(gelu(x), 1, 32)"}, 1},
    {"f32", "M: 96, N: 128", {"scaled(x, 1, 64)", "scaled(x, 48, 1)", "^x * 2"}, 1},
    {"bf16", "M: 128, N: 128", {"fp8(x, 64, 64)", "fp8(x, 1, 64)", "^fp8(x, 64, 1)"}, 1},
    {"bf16", "M: 96, N: 192", {"fp8(x, 32, 96)", "^fp8(x, 32, 96)"}, 1},
    {"f32", "M: 64, N: 64", {"softmax(blocks(x, 32, 32), dim=1)", "var(blocks(x, 32, 32), dims=[3])"}, 1},
    {"f32", "M: 70, N: 50", {"mean(mean(x, dims=[1]))", "max(max(x, dims=[0], keepdim=true))", "^x * 2"}, 1},
    {"f32", "M: 70, N: 50", {"sum(-3 * -sum(x * x, dims=[1]))", "x * 2", "^x * 2"}, 1},
};

static const char *graph_of(int i, const char *sizes) {
    Text nodes = {.arena = &arena}, outputs = nodes;
    for (int k = 0; k < COUNT(cases[i].outputs) && cases[i].outputs[k]; k++) {
        const char *formula = cases[i].outputs[k];
        bool is_column_major = *formula == '^';
        text_printf(&nodes, "  - {name: y%d, expr: '%s'}\n", k, formula + is_column_major);
        text_printf(&outputs, "  - {name: y%d%s}\n", k, is_column_major ? ", layout: [1, 0]" : "");
    }
    return FORMAT("dims: {%s}\n%sinputs: [{name: x, dtype: %s, shape: [M, N]}]\nnodes:\n%soutputs:\n%s", sizes,
                  functions, cases[i].dtype, nodes.data, outputs.data);
}

static void x_is_read_once(void) {
    for (int i = 0; i < COUNT(cases); i++) {
        const Doc *report = report_of(&arena, graph_of(i, "M: 12288, N: 6144"), "compile --verify");
        int64_t floor = figure(report, "totals.input_bytes") + figure(report, "totals.output_bytes");
        if (!CHECK(figure(report, "totals.kernel_bytes") * 100 <= floor * 105 &&
                   figure(report, "totals.kernels") <= cases[i].launches))
            fprintf(stderr, "%s\n", explanation(&arena, graph_of(i, "M: 12288, N: 6144")));
    }
}

/* Few rows fill one SM, so threads take several steps. */
static void values_are_right(void) {
    const char *one_sm = save_text(&arena, "one.yaml", "{base: h100, name: one, sms: 1}");
    for (int i = 0; i < COUNT(cases); i++) {
        const Doc *report = report_of(&arena, graph_of(i, cases[i].small), "check --target %s", one_sm);
        if (!CHECK_EQ(figure(report, "totals.kernels"), 1)) fprintf(stderr, "  case %d\n", i);
        if (is_soak()) report_of(&arena, graph_of(i, cases[i].small), "check"); /* TCC_SOAK */
        if (is_soak()) report_of(&arena, graph_of(i, cases[i].small), "check --target tiny");
    }
}

static void other_lengths_stay_apart(void) {
    const char *graph =
        FORMAT("dims: {M: 64, N: 960}\n%sinputs: [{name: x, dtype: bf16, shape: [M, N]}]\nnodes: [{name: y, "
               "expr: 'scaled(rms_norm(x), 1, 480)'}]\noutputs: [y]",
               functions);
    CHECK_EQ(count_steps(report_of(&arena, graph, "check"), "forms", "segment totals"), 0);
}

int main(void) {
    RUN(x_is_read_once);
    RUN(values_are_right);
    RUN(other_lengths_stay_apart);
    arena_free(&arena);
    return test_summary();
}
