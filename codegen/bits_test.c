/* What must hold bit for bit: far indices, repeated runs and fp8 casts. */
#include "codegen/testing/tool.h"
#include "lib/file.h"
#include "lib/test.h"

#include <math.h>

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

/* Only the views are that large, so this is quick. */
static void indices_past_32_bits_are_right(void) {
    const char *graph = "inputs: []\nnodes:\n"
                        "  - {name: rows, op: iota, shape: [100003, 100019], dim: 0}\n"
                        "  - {name: columns, op: iota, shape: [100003, 100019], dim: 1}\n"
                        "  - {name: both, op: sub, args: [rows, columns]}\n"
                        "  - {name: flat, op: reshape, args: [both], shape: [-1]}\n"
                        "  - {name: y, op: slice, args: [flat], dim: 0, step: 99991999}\noutputs: [y]";
    const int32_t *y = run_for(&arena, graph, "", "y");
    for (int64_t i = 0, at = 0; at < 100003LL * 100019; i++, at += 99991999) CHECK_EQ(y[i], at / 100019 - at % 100019);
}

/* Needs 7 GB. */
static void a_tensor_past_2_to_the_31_is_written_and_read(void) {
    const char *writes = "inputs: []\nnodes:\n"
                         "  - {name: rows, op: iota, shape: [32800, 65536], dim: 0}\n"
                         "  - {name: columns, op: iota, shape: [32800, 65536], dim: 1}\n"
                         "  - {name: x, op: lt, args: [columns, rows]}\noutputs: [x]";
    const char *reads = "inputs: [{name: x, dtype: bool, shape: [32800, 65536]}]\nnodes:\n"
                        "  - {name: ones, op: cast, args: [x], dtype: i32}\n  - {name: y, op: sum, args: [ones], dims: "
                        "[1]}\noutputs: [y]";
    const char *file = scratch_file(&arena, "large");
    run_for(&arena, writes, "", NULL);
    CHECK(!rename(scratch_file(&arena, "out"), file));
    const int32_t *y = run_for(&arena, reads, FORMAT("-i %s", file), "y");
    for (int row = 0; row < 32800 && CHECK_EQ(y[row], row);) row++;
}

static void bits_repeat_whatever_the_schedule(void) {
    Batch batch = {.arena = &arena, .header = "dims: {M: 300, N: 200}"};
    static const char *const ops[] = {"sum", "sum, dims: [0]", "var", "var, dims: [0]", "softmax, dim: 0"};
    for (int i = 0; i < COUNT(ops); i++)
        add_case(&batch,
                 "node: i#, op: iota, shape: [M*N], dim: 0, dtype: f32\nnode: s#, op: sin, args: [i#]\n"
                 "node: x#, op: reshape, args: [s#], shape: [%s]\nnode: y#, args: [x#], op: %s\nout: y#",
                 i % 2 ? "M, N" : "M*N/4, 4", ops[i]);
    add_case(&batch, "node: i#, op: iota, shape: [M], dim: 0\nnode: at#, op: mod, args: [i#, 7]\n"
                     "node: base#, op: slice, args: [x_1], dim: 0, stop: 7\nnode: y#, op: index_add, args: [base#, "
                     "at#, x_1]\nout: y#");
    add_case(&batch,
             "node: base#, op: slice, args: [base_5], dim: 1, stop: 4\nnode: x#, op: slice, args: [x_1], dim: 1, "
             "stop: 4\nnode: y#, op: index_add, args: [base#, at_5, x#]\nout: y#");
    Text files[3];
    for (int seed = 0; seed < COUNT(files); seed++) {
        const char *path = scratch_file(&arena, "bits");
        const Doc *report = report_of(&arena, batch_text(&batch), "run --target tiny --seed %d -o %s", seed, path);
        CHECK(count_steps(report, "forms", "row totals in the last block") &&
              count_steps(report, "forms", "updates in order") && count_steps(report, "forms", "sums of rows"));
        files[seed] = (Text){.arena = &arena};
        CHECK(read_file(path, INT32_MAX, &files[seed]) && !memcmp(files[seed].data, files[0].data, files[0].length));
    }
}

/* The nearest code by search, with ties to the even one. */
static int nearest_fp8(double x, int mantissa_bits, int bias, int largest) {
    int best = 0;
    double least = INFINITY, size = fmin(fabs(x), 1e5);
    for (int code = 0; code <= largest; code++) {
        int exponent = code >> mantissa_bits, mantissa = code & ((1 << mantissa_bits) - 1);
        double value =
            ldexp(mantissa + (exponent ? 1 << mantissa_bits : 0), (exponent ? exponent : 1) - bias - mantissa_bits);
        if (fabs(value - size) < least || (fabs(value - size) == least && code % 2 == 0)) best = code;
        least = fmin(least, fabs(value - size));
    }
    return best | (signbit(x) ? 0x80 : 0);
}

static void every_bf16_value_casts_to_the_nearest_fp8(void) {
    enum { VALUES = 1 << 16 };
    uint16_t *values = arena_array(&arena, uint16_t, VALUES);
    for (int i = 0; i < VALUES; i++) values[i] = (uint16_t)i;
    const char *path = save_tensor(&arena, "x", "BF16", VALUES, sizeof *values, values);
    for (int wide = 0; wide < 2; wide++) {
        const char *graph =
            FORMAT("inputs: [{name: x, dtype: bf16, shape: [65536]}]\nnodes:\n"
                   "  - {name: rows, op: reshape, args: [x], shape: [256, 256]}\n"
                   "  - {name: q, op: cast, args: [rows], dtype: %s}\n  - {name: xf, op: cast, args: [x], dtype: f32}\n"
                   "  - {name: xa, op: abs, args: [xf]}\n  - {name: amax, op: max, args: [xa]}\n"
                   "outputs: [amax, q, {name: columns, value: q, layout: [1, 0]}]",
                   wide ? "f8e5m2" : "f8e4m3");
        const uint8_t *q = run_for(&arena, graph, FORMAT("-i %s", path), "q");
        CHECK(!memcmp(q, last_output(&arena, "columns"), VALUES));
        CHECK(isnan(*(const float *)last_output(&arena, "amax")));
        for (uint32_t i = 0, right = true; i < VALUES && right; i++) {
            float x;
            memcpy(&x, &(uint32_t){i << 16}, sizeof x);
            right = isnan(x) ? CHECK((q[i] & 0x7f) > (wide ? 0x7c : 0x7e))
                             : CHECK_EQ(q[i], wide ? nearest_fp8(x, 2, 15, 0x7b) : nearest_fp8(x, 3, 7, 0x7e));
        }
    }
}

static void a_cast_saturates_the_infinities_that_a_copy_keeps(void) {
    const uint8_t x[] = {0x7c, 0xfc, 0x7b, 0x01}, saturated[] = {0x7b, 0xfb, 0x7b, 0x01};
    const char *graph = "inputs: [{name: x, dtype: f8e5m2, shape: [4]}]\n"
                        "nodes: [{name: same, op: cast, args: [x], dtype: f8e5m2},\n"
                        "  {name: back, expr: 'cast(cast(x, dtype=f32), dtype=f8e5m2)'}]\noutputs: [same, back, {name: "
                        "copy, value: x}]";
    const char *path = save_tensor(&arena, "x", "F8_E5M2", sizeof x, 1, x);
    CHECK(!memcmp(run_for(&arena, graph, FORMAT("-i %s", path), "same"), saturated, sizeof x));
    CHECK(!memcmp(last_output(&arena, "back"), saturated, sizeof x));
    CHECK(!memcmp(last_output(&arena, "copy"), x, sizeof x));
}

int main(void) {
    RUN(indices_past_32_bits_are_right);
    if (is_soak()) RUN(a_tensor_past_2_to_the_31_is_written_and_read); /* TCC_SOAK */
    RUN(bits_repeat_whatever_the_schedule);
    RUN(every_bf16_value_casts_to_the_nearest_fp8);
    RUN(a_cast_saturates_the_infinities_that_a_copy_keeps);
    arena_free(&arena);
    return test_summary();
}
