#include "ir/testing/harness.h"
#include "lib/test.h"

static Arena arena;

/* An embedding, a table of positions, attention with grouped heads, a gated MLP and a head. `$` stands for the keys of
 * each weight. */
static const char *const decoder =
    "dims: {N: 64, T: 8*N, D: 16*N, V: 512*N}\nx-small: {N: 1, V: 64}\n"
    "inputs: [{name: ids, dtype: i32, shape: [T], x-range: [0, 7]}, {name: at, dtype: i32, shape: [T], x-range: [0, "
    "3]},\n"
    "  {name: table, dtype: f32, shape: [V, D], $}, {name: positions, dtype: f32, shape: [4, D], $},\n"
    "  {name: wq, dtype: f32, shape: [D, D], $}, {name: wk, dtype: f32, shape: [D/2, D], $},\n"
    "  {name: wv, dtype: f32, shape: [D, D/2], $}, {name: wo, dtype: f32, shape: [D, D], $},\n"
    "  {name: gate, dtype: f32, shape: [4*D, D], $}, {name: bias, dtype: f32, shape: [4*D], $},\n"
    "  {name: up, dtype: f32, shape: [4*D, D], $}, {name: down, dtype: f32, shape: [D, 4*D], $},\n"
    "  {name: head, dtype: f32, shape: [V, D], $}]\n"
    "nodes: [{name: e, op: take, args: [table, ids]}, {name: p, op: take, args: [positions, at]},\n"
    "  {name: x, op: add, args: [e, p]}, {name: n, op: rms_norm, args: [x]},\n"
    "  {name: q0, op: linear, args: [n, wq]}, {name: q1, op: reshape, args: [q0], shape: [1, T, 8, -1]},\n"
    "  {name: k0, op: linear, args: [n, wk]}, {name: k1, op: reshape, args: [k0], shape: [1, T, 4, -1]},\n"
    "  {name: v0, op: matmul, args: [n, wv]}, {name: v1, op: reshape, args: [v0], shape: [1, T, 4, -1]},\n"
    "  {name: q, op: transpose, args: [q1], perm: [0, 2, 1, 3]}, {name: k, op: transpose, args: [k1], perm: [0, 2, 1, "
    "3]},\n"
    "  {name: v, op: transpose, args: [v1], perm: [0, 2, 1, 3]}, {name: a, op: attention, args: [q, k, v], causal: "
    "true},\n"
    "  {name: a1, op: transpose, args: [a], perm: [0, 2, 1, 3]}, {name: a2, op: reshape, args: [a1], shape: [T, D]},\n"
    "  {name: o, op: linear, args: [a2, wo]}, {name: h, op: add, args: [x, o]}, {name: m, op: rms_norm, args: [h]},\n"
    "  {name: g, op: linear, args: [m, gate, bias]}, {name: s, op: silu, args: [g]}, {name: u, op: linear, args: [m, "
    "up]},\n"
    "  {name: mix, op: mul, args: [s, u]}, {name: d, op: linear, args: [mix, down]}, {name: y, op: add, args: [h, "
    "d]},\n"
    "  {name: logits, op: linear, args: [y, head]}]\n";

static const char *filled_in(const char *form, const char *keys) {
    Text text = {.arena = &arena};
    for (const char *at = form; *at; at++) text_append(&text, *at == '$' ? keys : at, *at == '$' ? strlen(keys) : 1);
    return text_string(&text);
}

static void check_shardings(const Outcome *outcome, const char *const *expected) {
    for (; *expected; expected += 2)
        CHECK_CONTAINS(outcome->notes,
                       arena_printf(&arena, "'%s' is auto, and becomes %s\n", expected[0], expected[1]));
}

static void a_decoder_is_cut_by_heads_hidden_units_and_vocabulary(void) {
    static const char *const expected[] = {"table", "[tp, null]", "wq", "[tp, null]", "wk",   "[tp, null]",
                                           "wv",    "[null, tp]", "wo", "[null, tp]", "gate", "[tp, null]",
                                           "bias",  "[tp]",       "up", "[tp, null]", "down", "[null, tp]",
                                           "head",  "[tp, null]", NULL};
    static const char *const keys[] = {"sharding: auto", "auto_axes: [tp]"};
    for (int i = 0; i < COUNT(keys); i++) {
        const char *text =
            arena_printf(&arena, "mesh: [{name: tp, size: 4}]\n%soutputs: [logits]", filled_in(decoder, keys[i]));
        Outcome outcome = run_passes(&arena, text, NULL);
        if (!CHECK(!outcome.error)) return;
        check_shardings(&outcome, expected);
        CHECK_CONTAINS(outcome.notes, "'positions' f32[4, 1024] is replicated");
        CHECK(passes_keep_values(text, &(Setting){"tiny", .read.small = true}));
    }
}

static void a_gradient_and_an_alias_follow_their_weight(void) {
    const char *text = "mesh: [{name: fsdp, size: 2}, {name: tp, size: 2}]\n"
                       "inputs: [{name: x, dtype: f32, shape: [4, 6], sharding: [fsdp, null]},\n"
                       "  {name: up, dtype: f32, shape: [10, 6], $}, {name: moment, dtype: f32, shape: [10, 6], $},\n"
                       "  {name: down, dtype: f32, shape: [6, 10], $}]\n"
                       "nodes: [{name: h, op: linear, args: [x, up]}, {name: y, op: linear, args: [h, down]},\n"
                       "  {name: dup, op: grad, args: [y, up]}, {name: ddown, op: grad, args: [y, down]},\n"
                       "  {name: next, op: add, args: [moment, dup]}]\n"
                       "outputs: [y, {name: next, alias: moment}, {name: ddown, like: down}]";
    text = filled_in(text, "sharding: [fsdp, null], auto_axes: [tp]");
    Outcome outcome = run_passes(&arena, text, NULL);
    check_shardings(&outcome,
                    (const char *const[]){"up", "[[tp, fsdp], null]", "moment", "[[tp, fsdp], null]", "next",
                                          "[[tp, fsdp], null]", "down", "[fsdp, tp]", "ddown", "[fsdp, tp]", NULL});
    CHECK(passes_keep_values(text, NULL));
}

static void a_weight_that_is_sharded_by_hand_leads(void) {
    const char *form =
        "mesh: [{name: a, size: 2}, {name: b, size: 2}]\n"
        "inputs: [{name: x, dtype: f32, shape: [4, 8]}, {name: u, dtype: f32, shape: [64, 8], $},\n"
        "  {name: v, dtype: f32, shape: [8, 64], sharding: [a, null]}, {name: w, dtype: f32, shape: [8, 8], $}]\n"
        "nodes: [{name: h, op: linear, args: [x, u]}, {name: g, op: linear, args: [h, v]},\n"
        "  {name: y, op: linear, args: [g, w]}]\noutputs: [y]";
    Outcome outcome = run_passes(&arena, filled_in(form, "auto_axes: [a]"), NULL);
    check_shardings(&outcome, (const char *const[]){"w", "[null, a]", "u", "[null, a]", NULL});
    outcome = run_passes(&arena, filled_in(form, "sharding: auto"), NULL);
    check_shardings(&outcome, (const char *const[]){"u", "replicated", NULL});
}

int main(void) {
    RUN(a_decoder_is_cut_by_heads_hidden_units_and_vocabulary);
    RUN(a_gradient_and_an_alias_follow_their_weight);
    RUN(a_weight_that_is_sharded_by_hand_leads);
    arena_free(&arena);
    return test_summary();
}
