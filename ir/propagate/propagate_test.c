#include "ir/testing/harness.h"
#include "lib/test.h"

#include <glob.h>

static Arena arena;

static const char *workload(const char *name) { return arena_printf(&arena, "testdata/workloads/%s.yaml", name); }

static void workloads_send_what_an_expert_would(void) {
    static const struct {
        const char *name;
        int64_t bytes;
        int collectives;
    } rows[] = {
        {"llama_mlp", 234881024, 2},
        {"gpt3_mlp", 352321536, 2},
        {"batch_first_mlp", 352321536, 2},
        {"fp8_mlp", 176189440, 3},
        {"decode_mlp", 458752, 1},
        {"manual_mlp", 260046848, 6},
        {"staged_reduction", 58720256, 1},
        {"vocab_parallel", 235053056, 7},
        {"llama_block", 469762048, 4},
        {"llama_block_train", 914358272 + 2 * 14336 /* the norms' gradients */, 24},
        {"pipeline_train", 486539264 + 6 /* the loss */, 9},
        {"context_parallel", 146800640, 4},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        Outcome outcome = run_passes(&arena, workload(rows[r].name), NULL);
        if (!CHECK(!outcome.error)) continue;
        int collectives = 0;
        FOR_EACH (node, outcome.spmd->nodes) collectives += op_table[node->op].class == CLASS_COLLECTIVE;
        if (!CHECK_EQ(total_bytes_sent(outcome.spmd), rows[r].bytes) || !CHECK_EQ(collectives, rows[r].collectives))
            fprintf(stderr, "  in %s\n", rows[r].name);
    }
}

static void cases_and_sharded_workloads_keep_their_values(void) {
    glob_t cases;
    CHECK(!glob("testdata/cases/*.yaml", 0, NULL, &cases));
    for (size_t i = 0; i < cases.gl_pathc; i++) CHECK(passes_keep_values(cases.gl_pathv[i], NULL));
    globfree(&cases);
    const char *names[] = {"batch_first_mlp", "staged_reduction", "vocab_parallel", "manual_mlp", "pipeline_train"};
    for (int i = 0; i < COUNT(names); i++)
        CHECK(passes_keep_values(workload(names[i]), &(Setting){"tiny", .read.small = true}));
}

/* Sizes are in units of N, which is 1024 for the plan and 2 for the values. */
static void check_plan(const char *body, const char *collectives, int64_t bytes) {
    const char *text = arena_printf(&arena, "dims: {N: 1024}\nx-small: {N: 2}\nmesh: [{name: d, size: 4}]\n%s", body);
    Outcome outcome = run_passes(&arena, text, NULL);
    if (!CHECK(!outcome.error)) {
        fputs(outcome.error, stderr);
        return;
    }
    const char *found = collectives_text(&arena, outcome.spmd);
    if (!CHECK(!strcmp(found, collectives)) || !CHECK_EQ(total_bytes_sent(outcome.spmd), bytes))
        fprintf(stderr, "%s\n  has %s\n", text, found);
    CHECK(passes_keep_values(text, &(Setting){"tiny", .read.small = true}));
}

enum { MIB = 1 << 20 };

static void the_smaller_of_activation_and_weight_is_gathered(void) {
    const char *form = "inputs: [{name: x, dtype: bf16, shape: [%s, 4*N], sharding: [d, null]},\n"
                       "  {name: w, dtype: bf16, shape: [4*N, 4*N], sharding: [d, null]}]\n"
                       "nodes: [{name: y, op: linear, args: [x, w]}]\noutputs: [{name: y, sharding: auto}]";
    check_plan(arena_printf(&arena, form, "2*N"), "all_gather(d)", 12 * MIB);
    check_plan(arena_printf(&arena, form, "16*N"), "all_gather(d)", 24 * MIB);
    /* The weight is smaller, but not by enough. */
    check_plan(arena_printf(&arena, form, "9*N/2"), "all_gather(d)", 27 * MIB);
}

static void pending_sums_are_added_before_they_are_reduced(void) {
    check_plan("inputs: [{name: x, dtype: bf16, shape: [2*N, 2*N], sharding: [null, d]},\n"
               "  {name: u, dtype: bf16, shape: [2*N, 2*N], sharding: [d, null]},\n"
               "  {name: v, dtype: bf16, shape: [2*N, 2*N], sharding: [d, null]}]\n"
               "nodes: [{name: p, op: matmul, args: [x, u]}, {name: pt, op: transpose, args: [p]},\n"
               "  {name: q, op: matmul, args: [x, v]}, {name: half, op: mul, args: [q, 0.5]},\n"
               "  {name: y, op: sub, args: [pt, half]}]\noutputs: [{name: y, sharding: [d, null]}]",
               "reduce_scatter(d)", 6 * MIB);
}

static void a_residual_and_a_bias_do_not_keep_them_apart(void) {
    check_plan("inputs: [{name: x, dtype: bf16, shape: [2*N, 2*N], sharding: [d, null]},\n"
               "  {name: p, dtype: bf16, shape: [2*N, 2*N], partial: [d]}, {name: bias, dtype: bf16, shape: [2*N]},\n"
               "  {name: q, dtype: bf16, shape: [2*N, 2*N], partial: [d]}]\n"
               "nodes: [{name: half, op: add, args: [x, p]}, {name: biased, op: add, args: [q, bias]},\n"
               "  {name: y, op: add, args: [half, biased]}]\noutputs: [{name: y, sharding: [d, null]}]",
               "reduce_scatter(d)", 6 * MIB);
}

static void a_sum_over_two_axes_is_reduced_before_it_is_widened(void) {
    Outcome outcome =
        run_passes(&arena,
                   "mesh: [{name: dp, size: 2}, {name: fsdp, size: 4}]\n"
                   "inputs: [{name: g, dtype: bf16, shape: [8192, 8192], partial: [dp, fsdp]},\n"
                   "  {name: w, dtype: f32, shape: [8192, 8192], sharding: [fsdp, null]}]\n"
                   "nodes: [{name: wide, op: cast, args: [g], dtype: f32}, {name: y, op: sub, args: [w, wide]}]\n"
                   "outputs: [{name: y, sharding: [fsdp, null]}]",
                   NULL);
    CHECK_EQ(total_bytes_sent(outcome.spmd), (96 + 32) * MIB);
}

static void a_pending_sum_stops_at_a_bias_and_at_a_narrowing_cast(void) {
    const char *form = "inputs: [{name: x, dtype: f32, shape: [N, N], partial: [d]}]\n"
                       "nodes: [{name: y, %s}]\noutputs: [{name: y, partial: [d]}]";
    check_plan(arena_printf(&arena, form, "op: mul, args: [x, 0.25]"), "", 0);
    check_plan(arena_printf(&arena, form, "op: div, args: [x, 3]"), "", 0);
    check_plan(arena_printf(&arena, form, "op: mul, args: [x, 3]"), "all_reduce(d)", 6 * MIB);
    check_plan(arena_printf(&arena, form, "op: add, args: [x, 3]"), "all_reduce(d)", 6 * MIB);
    check_plan(arena_printf(&arena, form, "op: div, args: [3, x]"), "all_reduce(d)", 6 * MIB);
    check_plan(arena_printf(&arena, form, "op: cast, args: [x], dtype: bf16"), "all_reduce(d)", 6 * MIB);
    check_plan(arena_printf(&arena, form, "op: pad, args: [x], dim: 0, after: 1, value: 1"), "all_reduce(d)", 6 * MIB);
}

static void a_gather_moves_the_narrowest_form(void) {
    const char *form =
        "inputs: [{name: x, dtype: bf16, shape: [4*N, 4*N], sharding: [d, null]}]\n"
        "nodes: [{name: n, op: rms_norm, args: [x]}, {name: y, op: cast, args: [n], dtype: %s}]\noutputs: [y]";
    check_plan(arena_printf(&arena, form, "f8e4m3"), "all_gather(d)", 12 * MIB);
    check_plan(arena_printf(&arena, form, "f32"), "all_gather(d)", 24 * MIB);
}

static void users_share_a_reshard(void) {
    check_plan("inputs: [{name: x, dtype: f32, shape: [N, N], partial: [d]}]\n"
               "outputs: [{name: rows, value: x, sharding: [d, null]}, {name: all, value: x}]",
               "all_reduce(d)", 6 * MIB);
}

static void a_constraint_is_kept(void) {
    check_plan("inputs: [{name: x, dtype: f32, shape: [4*N, 4*N], sharding: [d, null]}]\n"
               "nodes: [{name: y, op: neg, args: [x], sharding: [null, d]}]\noutputs: [{name: y, sharding: [d, null]}]",
               "all_to_all(d) all_to_all(d)", 24 * MIB);
}

static void heads_that_do_not_divide_are_exchanged(void) {
    check_plan(
        "inputs: [{name: x, dtype: f32, shape: [N, 7*64], sharding: [null, d]}]\n"
        "nodes: [{name: heads, op: reshape, args: [x], shape: [N, 7, 64]}, {name: y, op: softmax, args: [heads]}]\n"
        "outputs: [{name: y, sharding: [null, d, null]}]",
        "exchange(d)", 48 * 4096);
}

static void a_shift_sends_only_the_rows_that_change_hands(void) {
    check_plan("inputs: [{name: x, dtype: f32, shape: [4*N, 8], sharding: [d, null]}]\n"
               "nodes: [{name: y, op: slice, args: [x], dim: 0, start: 1}]\noutputs: [{name: y, sharding: [d, null]}]",
               "exchange(d)", 32);
}

/* Three tensor-parallel layers, whose input and output are replicated. */
static const char *residual_layers(const char *tokens, const char *more_nodes, const char *outputs) {
    Text nodes = {.arena = &arena};
    for (int i = 0; i < 3; i++)
        text_printf(&nodes,
                    "{name: n%d, op: layer_norm, args: [r%d]}, {name: h%d, op: linear, args: [n%d, up]},\n"
                    "{name: y%d, op: linear, args: [h%d, down]}, {name: r%d, op: add, args: [r%d, y%d]},\n",
                    i, i, i, i, i, i, i + 1, i, i);
    return arena_printf(&arena,
                        "inputs: [{name: r0, dtype: f32, shape: [%s, 4*N]},\n"
                        "  {name: up, dtype: f32, shape: [8*N, 4*N], sharding: [d, null], x-range: [-0.3, 0.3]},\n"
                        "  {name: down, dtype: f32, shape: [4*N, 8*N], sharding: [null, d], x-range: [-0.3, 0.3]}]\n"
                        "nodes: [%s%s]\noutputs: %s",
                        tokens, nodes.data, more_nodes, outputs);
}

static void large_all_reduces_part_around_the_work_between_matmuls(void) {
    const char *pairs =
        "reduce_scatter(d) all_gather(d) reduce_scatter(d) all_gather(d) reduce_scatter(d) all_gather(d)";
    check_plan(residual_layers("4*N", "", "[r3]"), pairs, 6 * 48 * MIB);
    check_plan(residual_layers("2, 2*N", "", "[r3]"), pairs, 6 * 48 * MIB);
    check_plan(residual_layers("4", "", "[r3]"), "all_reduce(d) all_reduce(d) all_reduce(d)", 6 * 48 * 1024);
    const char *step =
        arena_printf(&arena, "dims: {N: 1024}\nx-small: {N: 2}\nmesh: [{name: d, size: 4}]\n%s",
                     residual_layers("4*N", "{name: s, op: sin, args: [r3]}, {name: g, op: grad, args: [s, up]}",
                                     "[{name: g, sharding: [d, null]}]"));
    CHECK_EQ(count_ops(run_passes(&arena, step, NULL).spmd, OP_ALL_REDUCE), 0);
    CHECK(passes_keep_values(step, &(Setting){"tiny", .read.small = true}));
}

/* No operand is known for a weight, and keeping x's cut would move dy and the result. */
static void a_gradient_that_is_written_by_hand_gathers_the_activation(void) {
    check_plan("inputs: [{name: x, dtype: bf16, shape: [16*N, 8*N], sharding: [d, null]},\n"
               "  {name: dy, dtype: bf16, shape: [16*N, 28*N], sharding: [null, d]}]\n"
               "nodes: [{name: dy_t, op: transpose, args: [dy]}, {name: dw, op: matmul, args: [dy_t, x]}]\n"
               "outputs: [{name: dw, sharding: [d, null]}]",
               "all_gather(d)", 192 * MIB);
}

static void ranks_share_key_heads_if_there_are_too_few(void) {
    Setting setting = {0};
    vec_push(&arena, &setting.read.overrides, (SizeOverride){"G", "2", false});
    Outcome outcome = run_passes(&arena, workload("llama_block_train"), &setting);
    FOR_EACH (node, outcome.spmd->nodes)
        if (op_table[node->op].class == CLASS_ATTENTION)
            CHECK_EQ(graph_arg(outcome.spmd, node, 0)->shape.dims[1], 32 / 4);
    CHECK(passes_keep_values("mesh: [{name: d, size: 4}]\n"
                             "inputs: [{name: q, dtype: f32, shape: [1, 8, 3, 2], sharding: [null, d, null, null]}, "
                             "{name: k, dtype: f32, shape: [1, 2, 3, 2]}]\n"
                             "nodes: [{name: y, op: attention, args: [q, k, k]}, {name: dk, op: grad, args: [y, k]}]\n"
                             "outputs: [{name: y, sharding: auto}, dk]",
                             &(Setting){.target = "tiny"}));
}

static void auto_ports_follow_their_neighbours(void) {
    Outcome outcome =
        run_passes(&arena,
                   "mesh: [{name: d, size: 4}]\n"
                   "inputs: [{name: x, dtype: bf16, shape: [64, 4096]},\n"
                   "  {name: up, dtype: bf16, shape: [8192, 4096], sharding: [d, null]},\n"
                   "  {name: down, dtype: bf16, shape: [4096, 8192], sharding: auto}]\n"
                   "nodes: [{name: h, op: linear, args: [x, up]}, {name: y, op: linear, args: [h, down]}]\n"
                   "outputs: [y, {name: h, sharding: auto}]",
                   NULL);
    CHECK_CONTAINS(outcome.notes, "'down' is auto, and becomes [null, d]");
    CHECK_CONTAINS(outcome.notes, "'h' is auto, and becomes [null, d]");
    CHECK_CONTAINS(outcome.notes, "'y' bf16[64, 4096] is partial over d");
}

static void a_collective_says_why(void) {
    Outcome outcome = run_passes(&arena, workload("llama_mlp"), NULL);
    const Node *gather = outcome.spmd->nodes.items;
    while (gather->op != OP_ALL_GATHER) gather++;
    CHECK_CONTAINS(gather->why, "'h' is [null, tp, null] (from 'x'), and 'gate' needs it replicated (from 'w_gate'); "
                                "a rank sends 117440512 bytes");
}

static void context_parallelism_follows_the_flag(void) {
    const char *plans[] = {[CONTEXT_GATHER] = "all_gather(cp) all_gather(cp)",
                           [CONTEXT_ALL_TO_ALL] = "all_to_all(cp) all_to_all(cp) all_to_all(cp) all_to_all(cp)"};
    for (ContextParallel way = CONTEXT_GATHER; way <= CONTEXT_ALL_TO_ALL; way++) {
        Setting setting = {.context_parallel = way};
        Outcome outcome = run_passes(&arena, workload("context_parallel"), &setting);
        CHECK(!strcmp(collectives_text(&arena, outcome.spmd), plans[way]));
        /* Keys are read in the balanced order in which they arrive, and only positions and masks are permuted. */
        FOR_EACH (node, outcome.spmd->nodes) CHECK(node->op != OP_TAKE || node->dtype != DT_BF16);
        setting.read.small = true;
        vec_push(&arena, &setting.read.overrides, (SizeOverride){"S", "48", false});
        CHECK(passes_keep_values(workload("context_parallel"), &setting));
    }
}

static void attention_has_its_gradients_under_either_balance(void) {
    const char *balances[] = {"head_tail", "{input: order}"};
    for (int i = 0; i < COUNT(balances); i++)
        for (ContextParallel way = CONTEXT_GATHER; way <= CONTEXT_ALL_TO_ALL; way++) {
            const char *text = arena_printf(
                &arena,
                "mesh: [{name: cp, size: 2, balance: %s}]\n"
                "inputs: [{name: order, dtype: i32, shape: [12]}, {name: mask, dtype: bool, shape: [12, 12]},\n"
                "  {name: q, dtype: f32, shape: [1, 4, 12, 2], sharding: &cut [null, null, cp, null]},\n"
                "  {name: k, dtype: f32, shape: [1, 2, 12, 2], sharding: *cut},\n"
                "  {name: v, dtype: f32, shape: [1, 2, 12, 3], sharding: *cut}]\n"
                "nodes: [{name: out, op: attention, args: [q, k, v, mask], causal: true}, {name: y, op: sin, args: "
                "[out]},\n"
                "  {name: dq, op: grad, args: [y, q]}, {name: dk, op: grad, args: [y, k]}, {name: dv, op: grad, args: "
                "[y, v]}]\n"
                "outputs: [{name: dq, sharding: *cut}, {name: dk, sharding: *cut}, {name: dv, sharding: *cut}]",
                balances[i]);
            Setting setting = {"tiny", way, .exact = false};
            if (!CHECK(passes_keep_values(text, &setting))) continue;
            CHECK_EQ(count_ops(run_passes(&arena, text, &setting).spmd, OP_REDUCE_SCATTER),
                     way == CONTEXT_GATHER ? 2 : 0);
        }
}

/* Under the mask some ranks have no key for a query, and some queries have none anywhere. */
static void few_queries_leave_the_keys_where_they_are(void) {
    const char *balances[] = {"", ", balance: head_tail", ", balance: {input: order}"};
    const char *attentions[] = {"[q, k, v]", "[q, k, v], causal: true", "[q, k, v, mask]"};
    for (int i = 0; i < COUNT(balances) * COUNT(attentions); i++) {
        const char *text = arena_printf(
            &arena,
            "mesh: [{name: cp, size: 4%s}]\n"
            "inputs: [{name: order, dtype: i32, shape: [256]}, {name: rows, dtype: bool, shape: [2, 5, 1]},\n"
            "  {name: q, dtype: f32, shape: [1, 2, 5, 8]}, {name: end, dtype: i32, shape: [], x-range: [10, 150]},\n"
            "  {name: k, dtype: f32, shape: [1, 1, 256, 8], sharding: &cut [null, null, cp, null]},\n"
            "  {name: v, dtype: f32, shape: [1, 1, 256, 6], sharding: *cut}]\n"
            "nodes: [{name: t, op: iota, shape: [256], dim: 0}, {name: early, op: lt, args: [t, end]},\n"
            "  {name: mask, op: and, args: [early, rows]}, {name: out, op: attention, args: %s},\n"
            "  {name: y, op: sin, args: [out]}, {name: dq, op: grad, args: [y, q]},\n"
            "  {name: dk, op: grad, args: [y, k]}, {name: dv, op: grad, args: [y, v]}]\n"
            "outputs: [y, dq, {name: dk, sharding: *cut}, {name: dv, sharding: *cut}]",
            balances[i / COUNT(attentions)], attentions[i % COUNT(attentions)]);
        Setting setting = {"tiny", .exact = false};
        if (!CHECK(passes_keep_values(text, &setting))) continue;
        const char *found = collectives_text(&arena, run_passes(&arena, text, &setting).spmd);
        if (!CHECK(!strcmp(found, "all_reduce(cp) all_reduce(cp) all_reduce(cp) all_reduce(cp)")))
            fprintf(stderr, "%s\n  has %s\n", text, found);
    }
}

/* The same nodes by depth, and last first within one depth. */
static const Graph *in_another_order(const Graph *graph) {
    Graph *other = graph_like(&arena, graph);
    int *map = arena_array(&arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) map[i] = NO_NODE;
    while (other->nodes.count < graph->nodes.count)
        for (int i = graph->nodes.count - 1; i >= 0; i--) {
            Node node = *graph_node(graph, i);
            int args[16];
            bool ready = map[i] == NO_NODE;
            for (int k = 0; k < node.arg_count; k++) ready &= (args[k] = map[node.args[k]]) != NO_NODE;
            node.args = args;
            if (ready) map[i] = graph_add(other, node);
        }
    FOR_EACH (port, other->inputs) port->node = map[port->node];
    FOR_EACH (port, other->outputs) port->node = map[port->node];
    return other;
}

static void the_plan_does_not_follow_the_order_of_nodes(void) {
    const char *names[] = {"llama_block", "llama_block_train", "staged_reduction", "vocab_parallel"};
    Diag diag = {.messages = {.arena = &arena}};
    Target target;
    CHECK(target_load(&arena, "h100", &target, &diag));
    for (int i = 0; i < COUNT(names); i++) {
        Outcome outcome = run_passes(&arena, workload(names[i]), NULL);
        PassContext context = {.arena = &arena, .diag = &diag, .target = &target};
        const Graph *planned = propagate(&context, simplify(&context, in_another_order(outcome.core)));
        CHECK_EQ(total_bytes_sent(partition(&context, planned)), total_bytes_sent(outcome.spmd));
    }
}

int main(void) {
    RUN(workloads_send_what_an_expert_would);
    RUN(cases_and_sharded_workloads_keep_their_values);
    RUN(the_smaller_of_activation_and_weight_is_gathered);
    RUN(pending_sums_are_added_before_they_are_reduced);
    RUN(a_residual_and_a_bias_do_not_keep_them_apart);
    RUN(a_sum_over_two_axes_is_reduced_before_it_is_widened);
    RUN(a_pending_sum_stops_at_a_bias_and_at_a_narrowing_cast);
    RUN(a_gather_moves_the_narrowest_form);
    RUN(users_share_a_reshard);
    RUN(a_constraint_is_kept);
    RUN(heads_that_do_not_divide_are_exchanged);
    RUN(a_shift_sends_only_the_rows_that_change_hands);
    RUN(large_all_reduces_part_around_the_work_between_matmuls);
    RUN(a_gradient_that_is_written_by_hand_gathers_the_activation);
    RUN(ranks_share_key_heads_if_there_are_too_few);
    RUN(auto_ports_follow_their_neighbours);
    RUN(a_collective_says_why);
    RUN(context_parallelism_follows_the_flag);
    RUN(attention_has_its_gradients_under_either_balance);
    RUN(few_queries_leave_the_keys_where_they_are);
    RUN(the_plan_does_not_follow_the_order_of_nodes);
    arena_free(&arena);
    return test_summary();
}
