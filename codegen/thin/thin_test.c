/* Thin matmuls: which work they take, their values on the twin, and what nvcc makes of them. */
#include "codegen/testing/tool.h"
#include "lib/random.h"
#include "lib/test.h"

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)
#define FEW_SMS "--target testdata/hopper/target.yaml"

static const char *graph(const char *name) { return file_text(&arena, FORMAT("testdata/hopper/thin_%s.yaml", name)); }

/* Each output whose name begins with y comes from a step of this form, and none that begins with z. */
static void check_outputs(const Doc *report, const char *form) {
    const Doc *outputs = field(report, "outputs");
    FOR_EACH_OF (output, outputs->items, outputs->count) {
        const char *name = field(output, "name")->text;
        bool inside = false;
        FOR_EACH_STEP (step, report) inside |= step_has(step, "nodes", name) && step_has(step, "forms", form);
        if (!CHECK_EQ(inside, *name == 'y')) fprintf(stderr, "  that was %s\n", name);
    }
    CHECK_EQ(figure(report, "measured.matmul_calls"), 0);
}

static void check_nvcc(const char *text, const char *flags, int arch) {
    report_of(&arena, text, "compile %s", flags);
    const char *faults = has_nvcc() ? nvcc_faults(&arena, arch) : NULL;
    if (!CHECK(!faults)) fputs(faults, stderr);
}

static void a_layer_takes_its_neighbours_along(void) {
    const Doc *report = report_of(&arena, graph("layers"), "check --runs 2 --replay -D B=1 -D E=64");
    check_outputs(report, "thin matmul");
    CHECK_EQ(figure(report, "totals.kernels"), 8);
    CHECK_EQ(figure(report, "totals.matmuls"), 9);
    CHECK_EQ(count_steps(report, "forms", "totals in a prologue"), 3);
    CHECK_EQ(count_steps(report, "forms", "epilogue of two products"), 2);
    /* Tokens now meet in the cache, where the last must win. */
    check_outputs(report_of(&arena, graph("layers"), "check -D S=4 " FEW_SMS), "thin matmul");
}

static void weights_are_widened_in_registers(void) {
    const Doc *report = report_of(&arena, graph("weights"), "check");
    check_outputs(report, "weights widened in pairs");
    CHECK_EQ(figure(report, "totals.workspace_bytes"), 0);
    check_outputs(report_of(&arena, graph("dtypes"), "check " FEW_SMS), "thin matmul");
    check_nvcc(graph("weights"), "-D T=16 -D N=8192 -D K=4096", 90);
    if (is_soak()) check_nvcc(graph("weights"), "-D T=1 -D N=4096 -D K=4096", 80);
    if (is_soak()) check_nvcc(graph("dtypes"), "-D N=8192", 90);
}

/* The scales are quantised too, and have a table of their own. */
static void levels_and_scales_are_looked_up(void) {
    const char *text =
        "inputs: [{name: x, dtype: bf16, shape: [2, 128]}, {name: q, dtype: u8, shape: [40, 32, 1]},\n"
        "  {name: a, dtype: u8, shape: [40, 1, 1]}, {name: scales, dtype: f32, shape: [256]},\n"
        "  {name: levels, dtype: f32, shape: [1, 1, 16]}]\n"
        "nodes: [{name: l, expr: 'gather(levels, cast(concat(q >> 4, q & 15, dim=2), dtype=i32), dim=2)'},\n"
        "  {name: w, expr: 'cast(l * take(scales, cast(a, dtype=i32)), dtype=bf16)'},\n"
        "  {name: y, expr: 'linear(x, reshape(w, shape=[20, 128]))'}]\n"
        "outputs: [y]\n";
    check_outputs(report_of(&arena, text, "check"), "thin matmul");
}

static void more_tokens_go_to_the_library(void) {
    CHECK_EQ(count_steps(report_of(&arena, graph("weights"), "compile -D T=17"), "forms", "thin matmul"), 0);
    CHECK_EQ(count_steps(report_of(&arena, graph("layers"), "compile -D B=17"), "forms", "thin matmul"), 0);
    CHECK_EQ(count_steps(report_of(&arena, graph("layers"), "compile -O0"), "forms", "thin matmul"), 0);
}

/* Weights that are cast in the graph stay fp8. Without sm_90's row-wise scales, their product has two operands. */
static void fp8_operands_go_to_the_library(void) {
    const char *text = "inputs: [{name: x, dtype: f8e4m3, shape: [3, 64]}, {name: w, dtype: bf16, shape: [32, 64]},\n"
                       "  {name: s, dtype: f32, shape: [3, 1], x-values: [0.5, 2]}]\n"
                       "nodes: [{name: w8, expr: 'transpose(cast(w, dtype=f8e4m3))'},\n"
                       "  {name: y, expr: 'scaled_matmul(x, w8, s, constant(value=1, dtype=f32))'}]\n"
                       "outputs: [y]\n";
    CHECK_EQ(figure(report_of(&arena, text, "check --target b200"), "measured.matmul_calls"), 1);
}

static void a_decoding_mlp_is_three_steps(void) {
    const Doc *report = report_of(&arena, "decode_mlp", "compile --mesh tp=1 -D T=1");
    CHECK_EQ(field(report, "steps")->count, 3);
    CHECK_EQ(count_steps(report, "forms", "thin matmul"), 2);
    check_nvcc("decode_mlp", "--mesh tp=1 -D T=1", 90);
    report_of(&arena, "decode_mlp", "check --small --mesh tp=2 --runs 2 --hold-back 1"); /* with the sum over peers */
}

/* They change between runs, so they may not be fetched before the kernel that writes them is over. */
static void weights_that_the_run_updates(void) {
    const Doc *report =
        report_of(&arena,
                  "inputs: [{name: x, dtype: bf16, shape: [2, 64]}, {name: w, dtype: bf16, shape: [64, 64]}]\n"
                  "nodes: [{name: h, op: linear, args: [x, w]}, {name: y, op: linear, args: [h, w]},\n"
                  "  {name: t, op: sum, args: [y], dims: [0]}, {name: next, op: add, args: [w, t]}]\n"
                  "outputs: [{name: next, alias: w}, {name: y, alias: x}]\n",
                  "check --runs 2");
    CHECK_EQ(count_steps(report, "forms", "thin matmul"), 2);
}

typedef struct {
    uint64_t state;
    Text lines;
    const char *dtype;
    int tokens, depth, columns;
} Draw;

#define BELOW(limit) ((int)random_below(&d->state, limit))
#define ADD(...) text_printf(&d->lines, __VA_ARGS__)

/* Defines `w`, of [columns, depth]. */
static void draw_weights(Draw *d, const char *w) {
    static const char *const stored[] = {"f8e4m3", "f8e5m2", "i8", "u8", "f32"};
    static const char *const fields[][2] = {
        {"op: bitwise_and, args: [%s_p#, 15]", "op: shift_right, args: [%s_p#, 4]"},
        {"op: div, args: [%s_p#, 16]", "op: mod, args: [%s_p#, 16]"},
        {"op: bitwise_and, args: [%s_p#, 60]", "op: bitwise_xor, args: [%s_p#, 8]"}};
    int n = d->columns, k = d->depth, kind = BELOW(4), group = k % 32 || BELOW(2) ? k : 32;
    const char *layout = BELOW(5) ? "" : kind < 2 ? ", layout: [1, 0]" : ", layout: [2, 1, 0]";
    if (kind == 0) {
        ADD("in: %s#, dtype: %s, shape: [%d, %d], x-range: [-0.1, 0.1]%s\n", w, d->dtype, n, k, layout);
        return;
    }
    if (kind == 1 || k % 2) {
        ADD("in: %s_q#, dtype: %s, shape: [%d, %d]%s\n", w, stored[BELOW(COUNT(stored))], n, k,
            kind == 1 ? layout : "");
    } else {
        int run = BELOW(2) ? 1 : group / 2, way = BELOW(COUNT(fields));
        ADD("in: %s_p#, dtype: %s, shape: [%d, %d, %d]%s\n", w, BELOW(2) ? "u8" : "i8", n, k / 2 / run, run, layout);
        for (int i = 0; i < 2; i++) ADD("node: %s_%d_#, %s\n", w, i, replaced(&arena, fields[way][i], "%s", w));
        ADD("node: %s_q#, op: concat, args: [%s_0_#, %s_1_#], dim: 2\n", w, w, w);
    }
    const char *wide = BELOW(3) ? d->dtype : "f32";
    ADD("in: %s_s#, dtype: %s, shape: [%d, %d, 1], x-range: [0.001, 0.002]\n", w, wide, n, k / group);
    ADD("node: %s_g#, op: reshape, args: [%s_q#], shape: [%d, %d, %d]\n", w, w, n, k / group, group);
    ADD("node: %s_c#, op: cast, args: [%s_g#], dtype: %s\n", w, w, wide);
    ADD("node: %s_z#, op: sub, args: [%s_c#, %s]\n", w, w, BELOW(3) ? "8" : BELOW(2) ? "7.5" : "0.3");
    ADD("node: %s_m#, op: mul, args: [%s_z#, %s_s#]\n", w, w, w);
    ADD("node: %s_n#, op: cast, args: [%s_m#], dtype: %s\n", w, w, d->dtype);
    ADD("node: %s#, op: reshape, args: [%s_n#], shape: [%d, %d]\n", w, w, n, k);
}

static void draw_epilogue(Draw *d) {
    int t = d->tokens, n = d->columns, kind = BELOW(6);
    if (kind == 0) {
        draw_weights(d, "v");
        ADD("node: u#, op: linear, args: [a#, v#]\nnode: y#, op: mul, args: [p#, u#]\n");
    } else if (kind == 1) {
        ADD("node: l#, op: slice, args: [p#], dim: 1, stop: %d\n", n / 3);
        ADD("node: r#, op: slice, args: [p#], dim: 1, start: %d, stop: %d\n", n / 2, n / 2 + n / 3);
        ADD("node: y#, op: sub, args: [l#, r#]\n");
    } else if (kind == 2) {
        int cut = BELOW(2) ? n / 2 : 1 + BELOW(n - 1); /* only halves make pairs */
        ADD("node: l#, op: slice, args: [p#], dim: 1, stop: %d\nnode: r#, op: slice, args: [p#], dim: 1, start: %d\n",
            cut, cut);
        ADD("node: c#, op: concat, args: [r#, l#], dim: 1\nnode: y#, op: add, args: [c#, p#]\n");
    } else if (kind == 3) {
        ADD("in: old#, dtype: %s, shape: [20, %d]\nin: at#, dtype: i32, shape: [%d, 1], x-range: [-1, 4]\n", d->dtype,
            n, t);
        ADD("node: y#, op: scatter, args: [old#, at#, p#], dim: 0\n");
    } else if (kind == 4) {
        ADD("in: old#, dtype: %s, shape: [%d, %d]\nnode: y#, op: add, args: [old#, p#]\n", d->dtype, t, n);
    } else {
        ADD("node: y#, op: transpose, args: [p#]\n");
    }
    ADD("out: y#%s\n%s", (kind == 3 || kind == 4) && BELOW(2) ? ", alias: old#" : "", BELOW(4) ? "" : "out: p#\n");
}

static void draw_case(Draw *d, Batch *batch) {
    static const char *const dtypes[] = {"bf16", "bf16", "f16", "f32"};
    static const char *const prologues[] = {"stop_gradient", "stop_gradient", "rms_norm",
                                            "layer_norm",    "softmax",       "relu"};
    static const int multiples[] = {1, 8, 32, 128};
    d->lines = (Text){.arena = &arena};
    d->dtype = dtypes[BELOW(COUNT(dtypes))];
    d->tokens = 1 + BELOW(16);
    d->columns = 16 + BELOW(100);
    d->columns &= BELOW(2) ? ~7 : ~0;
    d->depth = 32 + BELOW(BELOW(3) ? 300 : 3000);
    d->depth = (int)round_up(d->depth, multiples[BELOW(COUNT(multiples))]);
    ADD("in: x#, dtype: %s, shape: [%d, %d]%s\n", d->dtype, d->tokens, d->depth, BELOW(6) ? "" : ", layout: [1, 0]");
    ADD("node: a#, op: %s, args: [x#]\n", prologues[BELOW(COUNT(prologues))]);
    draw_weights(d, "w");
    ADD("node: p#, op: linear, args: [a#, w#]\n");
    draw_epilogue(d);
    add_case(batch, "%s", text_string(&d->lines));
}

static void random_weights_prologues_and_epilogues(void) {
    enum { CASES = 6 };
    int thin = 0, rounds = is_soak() ? 60 : 1; /* TCC_SOAK */
    for (int round = 0; round < rounds; round++) {
        Draw draw = {.state = (uint64_t)round};
        Batch batch = {&arena, .header = ""};
        for (int i = 0; i < CASES; i++) draw_case(&draw, &batch);
        const Doc *report = report_of(&arena, batch_text(&batch), "check --verify %s", round % 2 ? "" : FEW_SMS);
        thin += count_steps(report, "forms", "thin matmul");
        if (is_soak() && round % 3 == 0) check_nvcc(batch_text(&batch), FEW_SMS, round % 12 ? 90 : 80);
    }
    CHECK(2 * thin > rounds * CASES);
}

int main(void) {
    RUN(a_layer_takes_its_neighbours_along);
    RUN(weights_are_widened_in_registers);
    RUN(levels_and_scales_are_looked_up);
    RUN(more_tokens_go_to_the_library);
    RUN(fp8_operands_go_to_the_library);
    RUN(a_decoding_mlp_is_three_steps);
    RUN(weights_that_the_run_updates);
    RUN(random_weights_prologues_and_epilogues);
    arena_free(&arena);
    return test_summary();
}
