/* A graph with functions, repeats and formulas reads as the one that it stands for. */
#include "ir/format/print.h"
#include "ir/format/read.h"
#include "lib/test.h"

#include <string.h>

static Arena arena;

static const char *outcome(const char *body, const ReadOptions *options) {
    const char *text = arena_printf(&arena,
                                    "dims: {N: 4, L: 3}\nfloats: {eps: 1e-5, half: 2 / N}\nmesh: [{name: d, size: 2}]\n"
                                    "%s%s",
                                    strstr(body, "\ninputs:") ? ""
                                                              : "inputs: [{name: x, dtype: f32, shape: [N]}, "
                                                                "{name: n, dtype: i32, shape: [N]}]\n",
                                    body);
    Diag diag = {.file = "g", .messages = {.arena = &arena}};
    Text printed = {.arena = &arena};
    const Graph *graph = read_graph(&arena, text, strlen(text), options, &diag);
    if (graph) print_graph(&printed, graph);
    return text_string(graph ? &printed : &diag.messages);
}

static void check_same(const char *brief, const char *written_out) {
    const char *got = outcome(brief, NULL), *expected = outcome(written_out, NULL);
    if (!CHECK(!strstr(expected, "error") && !strcmp(got, expected)))
        fprintf(stderr, "%s\nis not\n%s\n", got, expected);
}

static void formulas_follow_python(void) {
    static const char *const pairs[][2] = {
        {"x + x * x", "x + (x * x)"},
        {"x - x - x", "(x - x) - x"},
        {"-x ** 2", "neg(pow(x, 2))"},
        {"x ** x ** -x", "pow(x, pow(x, neg(x)))"},
        {"x * (1 / 2) + 1e-3", "x * 0.5 + 0.001"},
        {"x / sqrt(N) + eps * half", "x / 2 + 0.000005"},
        {"n + -7 // 2 + -7 % 4 * 2 ** 3", "n + -4 + 8"},
        {"n & 15 | n >> 1 + 1", "bitwise_or(bitwise_and(n, 15), shift_right(n, 2))"},
        {"~(n < 1) & (x >= 0) ^ true", "ne(and(not(lt(n, 1)), ge(x, 0)), true)"},
        {"reshape('x', shape=[(N + 1) // 2, N % 3 * 2])", "reshape(x, shape=[2, 2])"},
        {"pad(x, dim=0, before=13 - 13 % N, after=N - 7 // 2, value=1 - 7 // 2)",
         "pad(x, dim=0, before=12, after=1, value=-2)"},
        {"where(x > +log(1), x * exp(0), -inf)", "where(x > 0, x * 1.0, -.inf)"},
        {"rms_norm(x, eps=eps / sqrt(N))", "rms_norm(x, eps=0.000005)"},
    };
    for (int i = 0; i < COUNT(pairs); i++)
        check_same(arena_printf(&arena, "nodes: [{name: y, expr: \"%s\"}]\noutputs: [y]", pairs[i][0]),
                   arena_printf(&arena, "nodes: [{name: y, expr: \"%s\"}]\noutputs: [y]", pairs[i][1]));
    check_same("nodes: [{name: y, expr: 'sum(x * 2, dims=[0], keepdim=true)'}]\noutputs: [y]",
               "nodes: [{name: y, op: sum, args: [{op: mul, args: [x, 2]}], dims: [0], keepdim: true}]\noutputs: [y]");
}

static void a_call_names_what_it_defines(void) {
    check_same("functions:\n"
               "  scaled: {params: [v, K, type], inputs: [{name: w, dtype: type, shape: [K * 2]}], expr: v * w}\n"
               "  block:\n"
               "    params: [v, cut]\n"
               "    inputs: [{name: state, dtype: f32, shape: [N], sharding: cut}]\n"
               "    nodes: [{name: up, op: scaled, args: [v], K: N / 2, type: f32}, {expr: up + state}]\n"
               "    outputs: [{name: state.next, value: up, alias: state}]\n"
               "nodes: [{name: a, expr: 'block(-x, [d])', sharding: [d], recompute: true}]\n"
               "outputs: [a, a.up]",
               "\ninputs: [{name: x, dtype: f32, shape: [4]}, {name: n, dtype: i32, shape: [4]},\n"
               "  {name: a.state, dtype: f32, shape: [4], sharding: [d]}, {name: a.up.w, dtype: f32, shape: [4]}]\n"
               "nodes: [{name: a.v, op: neg, args: [x], recompute: true},\n"
               "  {name: a.up, op: mul, args: [a.v, a.up.w], recompute: true},\n"
               "  {name: a, op: add, args: [a.up, a.state], sharding: [d], recompute: true}]\n"
               "outputs: [a, a.up, {name: a.state.next, value: a.up, alias: a.state}]");
}

static void a_parameter_is_not_captured_by_the_callee(void) {
    check_same("functions:\n"
               "  inner: {params: [v, N], nodes: [{name: x, op: slice, args: [v], dim: 0, stop: N}, {expr: x * x}]}\n"
               "  relu: {params: [n], expr: 'relu(inner(n, N - 1))'}\n"
               "nodes: [{name: y, op: relu, args: [x]}]\noutputs: [y]",
               "nodes: [{name: y.inner.x, op: slice, args: [x], dim: 0, stop: 3},\n"
               "  {name: y.inner, op: mul, args: [y.inner.x, y.inner.x]}, {name: y, op: relu, args: [y.inner]}]\n"
               "outputs: [y]");
}

static void a_function_does_not_see_its_caller(void) {
    check_same("functions:\n"
               "  inner: {params: [v], expr: v * x}\n"
               "  outer: {params: [v], nodes: [{name: x, expr: -v}, {expr: inner(x)}]}\n"
               "nodes: [{name: y, expr: outer(x)}]\noutputs: [y]",
               "nodes: [{name: y.x, expr: -x}, {name: y, expr: y.x * x}]\noutputs: [y]");
}

static void a_node_cannot_take_the_name_of_a_parameter(void) {
    CHECK_CONTAINS(outcome("functions: {f: {params: [v], nodes: [{name: v, expr: v + 1}, {expr: v * 2}]}}\n"
                           "nodes: [{name: y, expr: f(x)}]\noutputs: [y]",
                           NULL),
                   "'v' already names a parameter");
    CHECK_CONTAINS(outcome("nodes: [{repeat: 1, carry: {h: x}, nodes: [{name: h, expr: -h}]}]\noutputs: [x]", NULL),
                   "'h' already names");
}

static void parameters_serve_in_every_key(void) {
    check_same(
        "functions:\n"
        "  f: {params: [v, K, how], inputs: [{name: w, dtype: f32, shape: [K], sharding: [d]}],\n"
        "      nodes: [{name: u, expr: w / K}, {expr: 'einsum(v, u, spec=how)'}], outputs: [{name: u, like: w}]}\n"
        "nodes: [{name: y, op: f, args: [x], K: N + 2, how: 'a,b->ab'}]\noutputs: [y]",
        "\ninputs: [{name: x, dtype: f32, shape: [4]}, {name: n, dtype: i32, shape: [4]},\n"
        "  {name: y.w, dtype: f32, shape: [6], sharding: [d]}]\n"
        "nodes: [{name: y.u, expr: y.w / 6}, {name: y, op: einsum, args: [x, y.u], spec: 'a,b->ab'}]\n"
        "outputs: [y, {name: y.u, like: y.w}]");
}

static void a_repeat_counts_and_carries(void) {
    check_same(
        "\ninputs: [{name: x, dtype: f32, shape: []}, {repeat: 2, index: i, inputs: [{name: 'w{i + 1}{{}}', dtype: "
        "f32, shape: [i + 1]}]}]\n"
        "nodes:\n"
        "- {name: last, repeat: L - 1, index: i, carry: {h: x}, nodes: [{name: 'h.{i}', expr: \"h * 'w{i+1}{{}}' + "
        "i\"}]}\n"
        "- {name: same, repeat: 0, carry: {h: last}, nodes: [{name: never, expr: -h}]}\n"
        "outputs: [same, {repeat: 1, index: j, outputs: ['h.{j}']}]",
        "\ninputs: [{name: x, dtype: f32, shape: []}, {name: 'w1{}', dtype: f32, shape: [1]}, "
        "{name: 'w2{}', dtype: f32, shape: [2]}]\n"
        "nodes: [{name: h.0, op: add, args: [{op: mul, args: [x, 'w1{}']}, 0]},\n"
        "  {name: h.1, op: add, args: [{op: mul, args: [h.0, 'w2{}']}, 1]}]\n"
        "outputs: [{name: same, value: h.1}, h.0]");
}

static void outside_a_repeat_names_are_as_written(void) {
    check_same("functions: {}\nnodes: [{name: '{N}{{', op: neg, args: [x]}, {name: eps, op: neg, args: ['{N}{{']},\n"
               "  {name: y, expr: eps * 2}]\noutputs: [y]",
               "nodes: [{name: '{N}{{', op: neg, args: [x]}, {name: eps, op: neg, args: ['{N}{{']},\n"
               "  {name: y, op: mul, args: [eps, 2]}]\noutputs: [y]");
}

static void floats_can_be_set(void) {
    ReadOptions options = {0};
    vec_push(&arena, &options.overrides, (SizeOverride){"eps", "2.5e-1", false});
    vec_push(&arena, &options.overrides, (SizeOverride){"N", "16", false});
    const char *printed =
        outcome("nodes: [{name: y, op: rms_norm, args: [x], eps: eps}, {name: z, op: mul, args: [y, half]}]\n"
                "outputs: [z]",
                &options);
    CHECK_CONTAINS(printed, "eps: 0.25");
    CHECK_CONTAINS(printed, "0.125");
}

static const char *doubling(const char *first, const char *each) {
    Text text = {.arena = &arena};
    text_printf(&text, "functions:\n  f0: {params: [v], %s}\n", first);
    for (int i = 1; i < 40; i++) {
        text_printf(&text, "  f%d: {params: [v], expr: '", i);
        for (const char *at = each; *at; at++)
            *at == '#' ? text_printf(&text, "f%d", i - 1) : text_append(&text, at, 1);
        text_add(&text, "'}\n");
    }
    text_add(&text, "nodes: [{name: y, op: f39, args: [N]}]\noutputs: [y]");
    return outcome(text.data, NULL);
}

static void expansion_counts_towards_the_limits(void) {
    CHECK_CONTAINS(outcome("nodes: [{repeat: 1000001}]\noutputs: [x]", NULL), "at most 1000000");
    CHECK_CONTAINS(outcome("nodes: [{repeat: 1000000, nodes: [{repeat: 1000000}]}]\noutputs: [x]", NULL), "24,000,000");
    const char *terms = "{dims: {T: {buckets: [4]}}, floats: {a: T + T + T + T, b: a + a + a + a, c: b + b + b + b},"
                        "inputs: [{name: x, dtype: f32, shape: [T]}], outputs: [x],"
                        "nodes: [{repeat: 9000, index: i, nodes: [{name: 'n{i}', expr: x * c}]}]}";
    Diag diag = {.file = "g", .messages = {.arena = &arena}};
    CHECK(!read_graph(&arena, terms, strlen(terms), NULL, &diag));
    CHECK_CONTAINS(text_string(&diag.messages), "1,000,000 nodes");
    CHECK_CONTAINS(doubling("expr: x * v", "#(v) + #(v)"), "once expanded");
    CHECK_CONTAINS(doubling("expr: x", "#(v=v + v)"), "1,024 bytes");
    CHECK_CONTAINS(doubling("expr: x", "#([v, v])"), "24,000,000");
}

int main(void) {
    RUN(formulas_follow_python);
    RUN(a_call_names_what_it_defines);
    RUN(a_parameter_is_not_captured_by_the_callee);
    RUN(a_function_does_not_see_its_caller);
    RUN(a_node_cannot_take_the_name_of_a_parameter);
    RUN(parameters_serve_in_every_key);
    RUN(a_repeat_counts_and_carries);
    RUN(outside_a_repeat_names_are_as_written);
    RUN(floats_can_be_set);
    RUN(expansion_counts_towards_the_limits);
    arena_free(&arena);
    return test_summary();
}
