/* What the plans of the workloads must reach at their full sizes. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

#include <stdlib.h>

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

/* The floor reads each input and writes each output once, and reads x twice where a scale depends on all of it. */
typedef struct {
    const char *name;
    int64_t floor, launches;
    const char *rows, *columns; /* the sizes of the input `x` */
    const char *odd_rows, *odd_columns;
    const char *x;
} Floor;

static const Floor floors[] = {
    {"fp8_delayed_cast", 536870912, 1, "M", "N", "16381", "8191", "x"},
    {"fp8_dynamic_cast", 805306368, 2, "M", "N", "16381", "8191", "x"},
    {"fp8_rowwise_cast", 805306368, 2, "M", "N", "16381", "8191", "x"},
    {"row_and_full_amax", 536870912, 1, "M", "N", "16381", "8191", "x"},
    {"norm_delayed_cast", 536870912, 1, "S", "D", "4093", "4091", "x"},
    {"layer_norm_backward", 805306368, 2, "M", "N", "32749", "4091", "x"},
    {"cross_entropy_step", 4202692608, 1, "T", "V", "8191", "128251", "logits"},
    {"fp8_linear_step", 1442840576, 3, "M", "K", "16368", "4080", "x"},
    {"fp8_checkpoint_step", 1694498816, 5, "M", "K", "16368", "4080", "x"},
    {"mm_plus_mm", 0, 0, "M", "K", "4093", "4091", NULL},
};

static void holds_floor(const Floor *f, const char *variant, const char *graph, const char *flags, int64_t more_bytes,
                        int more_launches) {
    const Doc *report = report_of(&arena, graph, "compile %s", flags);
    int64_t bytes = figure(report, "totals.kernel_bytes"), launches = figure(report, "totals.kernels");
    if (!CHECK(bytes * 100 <= (f->floor + more_bytes) * 105 && launches <= f->launches + more_launches))
        fprintf(stderr, "  %s, %s: %lld bytes in %lld launches\n", f->name, variant, (long long)bytes,
                (long long)launches);
}

static void one_device_reaches_the_floor(void) {
    FOR_EACH_OF (f, floors, COUNT(floors)) holds_floor(f, "as written", f->name, "", 0, 0);
}

/* They are within 0.5% of the workload's own. */
static void so_do_sizes_that_no_tile_divides(void) {
    FOR_EACH_OF (f, floors, COUNT(floors)) {
        const char *flags = FORMAT("-D %s=%s -D %s=%s", f->rows, f->odd_rows, f->columns, f->odd_columns);
        holds_floor(f, flags, f->name, flags, 0, 0);
    }
}

static void so_do_inputs_of_three_dims(void) {
    FOR_EACH_OF (f, floors, COUNT(floors)) {
        const char *graph = workload_text(&arena, f->name);
        if (strstr(graph, "[B, S, D]")) continue;
        graph = replaced(&arena, graph, FORMAT("shape: [%s", f->rows), FORMAT("shape: [4, %s/4", f->rows));
        static const char *const edits[][2] = {
            {"q, layout: [1, 0]", "q, layout: [2, 0, 1]"},
            {"q_columns, layout: [1, 0]", "q_columns, layout: [2, 0, 1]"},
            {"K], layout: [1, 0]", "K], layout: [2, 0, 1]"},
            {"strides: [2*K, 1]", "strides: [M*K/2, 2*K, 1]"},
            {"dims: [1]", "dims: [2]"},
            {"dims: [0]", "dims: [0, 1]"},
            {"  - {name: dy_t, op: transpose, args: [dy_q]",
             "  - {name: dy_flat, op: reshape, args: [dy_q], shape: [M, N], phase: backward}\n"
             "  - {name: x_flat, op: reshape, args: [x_q], shape: [M, K], phase: backward}\n"
             "  - {name: dy_t, op: transpose, args: [dy_flat]"},
            {"[dy_t, x_q,", "[dy_t, x_flat,"},
        };
        for (int i = 0; i < COUNT(edits); i++)
            if (strstr(graph, edits[i][0])) graph = replaced(&arena, graph, edits[i][0], edits[i][1]);
        holds_floor(f, "3-D", graph, "", 0, 0);
    }
}

static void so_do_nodes_in_other_orders(void) {
    FOR_EACH_OF (f, floors, COUNT(floors))
        for (int seed = 0; seed < 8; seed++)
            holds_floor(f, FORMAT("order %d", seed), shuffled(&arena, workload_text(&arena, f->name), seed), "", 0, 0);
}

static const char *with_op_in_front(const Floor *f, const char *op) {
    const char *graph = replaced(&arena, workload_text(&arena, f->name), FORMAT("{name: %s,", f->x), "{name: raw,");
    const char *recomputed = strstr(graph, "recompute:") ? ", recompute: true" : "";
    return replaced(&arena, graph, "\nnodes:\n",
                    FORMAT("\nnodes:\n  - {name: %s, op: %s, args: [raw]%s}\n", f->x, op, recomputed));
}

static void so_does_a_pointwise_op_in_front(void) {
    for (const Floor *f = floors; f->x; f++) holds_floor(f, "after silu", with_op_in_front(f, "silu"), "", 0, 0);
}

/* One more read is allowed where 32 rows do not fit on chip. */
static void so_does_a_norm_in_front(void) {
    for (const Floor *f = floors; f->x; f++) {
        const Doc *shape = field(field(report_of(&arena, f->name, "compile"), "inputs")->items, "shape");
        int64_t bytes = 2, row_bytes = 2 * shape->items[shape->count - 1].integer;
        for (int d = 0; d < shape->count; d++) bytes *= shape->items[d].integer;
        bool fits = 32 * row_bytes <= 227 << 10;
        holds_floor(f, "after rms_norm", with_op_in_front(f, "rms_norm"), "", fits ? 0 : bytes, !fits);
        holds_floor(f, "after layer_norm", with_op_in_front(f, "layer_norm"), "", fits ? 0 : bytes, !fits);
    }
}

static const struct {
    const char *name;
    int64_t bytes;
} experts[] = {
    {"llama_mlp", 234881024},         {"gpt3_mlp", 352321536},       {"batch_first_mlp", 352321536},
    {"fp8_mlp", 176189440},           {"decode_mlp", 458752},        {"manual_mlp", 260046848},
    {"staged_reduction", 58720256},   {"vocab_parallel", 235053056}, {"llama_block", 469762048},
    {"llama_block_train", 914358272}, {"pipeline_train", 486539264}, {"context_parallel", 234881024},
};

static void many_devices_send_no_more_than_an_expert(void) {
    for (int i = 0; i < COUNT(experts); i++) {
        const char *graph = workload_text(&arena, experts[i].name);
        for (int seed = 0; seed < (strstr(graph, "stage:") ? 1 : 4); seed++) { /* a node's stage follows its place */
            const Doc *report =
                report_of(&arena, seed ? shuffled(&arena, graph, seed) : graph, "compile --overlap none");
            int64_t sent = figure(report, "totals.bytes_sent");
            if (!CHECK(sent > 0 && sent * 100 <= experts[i].bytes * 101))
                fprintf(stderr, "  %s, order %d: %lld bytes\n", experts[i].name, seed, (long long)sent);
        }
    }
}

static void llama_takes_few_kernels_and_no_copy(void) {
    for (int seed = 0; seed < 6; seed++)
        for (int block = 0; block < 2; block++) {
            const char *graph = workload_text(&arena, block ? "llama_block" : "llama_mlp");
            const Doc *report =
                report_of(&arena, seed ? shuffled(&arena, graph, seed) : graph, "compile --overlap none");
            CHECK(figure(report, "totals.kernels") <= (block ? 7 : 3));
            CHECK_EQ(count_steps(report, "kind", "copy"), 0);
        }
}

static void each_mlp_has_two_rings(void) {
    for (int i = 0; i < 3; i++) {
        const Doc *report = report_of(&arena, experts[i].name, "check --dry --overlap ring");
        CHECK_EQ(count_steps(report, "kind", "collective_matmul"), 2);
        CHECK_EQ(count_steps(report, "strategy", "ring"), 2);
        CHECK_EQ(figure(report, "totals.bytes_sent"), experts[i].bytes);
        CHECK_EQ(figure(report, "measured.bytes_sent"), experts[i].bytes);
    }
}

/* Hazards, matching collectives, deadlock, the libraries' rules, and the report's launches and bytes. */
static void every_schedule_is_sound_at_full_size(void) {
    for (int i = 0; i < COUNT(experts); i++)
        if (is_soak() || strstr(experts[i].name, "train")) /* all with TCC_SOAK */
            CHECK(figure(report_of(&arena, experts[i].name, "check --dry"), "measured.bytes_sent") > 0);
    for (int i = 0; i < COUNT(floors) && is_soak(); i++)
        CHECK_EQ(figure(report_of(&arena, floors[i].name, "check --dry"), "measured.kernel_launches"),
                 floors[i].launches);
}

static void decoding_takes_three_launches(void) {
    const Doc *report = report_of(&arena, "decode_mlp", "compile");
    CHECK_EQ(field(report, "steps")->count, 3);
    CHECK_EQ(figure(report, "totals.kernels"), 3);
    CHECK_EQ(count_steps(report, "forms", "sum over peers"), 1);
}

static void few_tokens_stay_unchunked(void) {
    for (int i = 0; i < 3; i++) {
        const Doc *report = report_of(&arena, experts[i].name, "compile -D B=1 -D S=128");
        CHECK_EQ(count_steps(report, "strategy", "ring") + count_steps(report, "strategy", "peer"), 0);
        CHECK_EQ(count_steps(report_of(&arena, experts[i].name, "compile"), "kind", "collective_matmul"), 2);
    }
}

static void training_overlaps_or_says_why_not(void) {
    const Doc *report = report_of(&arena, "llama_block_train", "compile");
    CHECK(count_steps(report, "kind", "collective_matmul") >= 8);
    FOR_EACH_STEP (step, report)
        if (doc_is(field(step, "kind"), "collective") && !doc_is(field(step, "collective"), "all_reduce"))
            CHECK_CONTAINS(field(step, "why")->text, "left to NCCL: ");
}

static int64_t workspace(const char *graph, const char *flags) {
    return figure(report_of(&arena, graph, "compile %s", flags), "totals.workspace_bytes");
}

static void long_context_needs_little_workspace(void) {
    CHECK(workspace("context_parallel", "") < 512000000);
    CHECK(workspace("context_parallel", "--context-parallel gather") < 512000000);
}

static void only_gpipe_grows_with_microbatches(void) {
    const char *four = workload_text(&arena, "pipeline_train");
    const char *sixteen = replaced(&arena, four, "microbatches: 4", "microbatches: 16");
    CHECK_EQ(workspace(sixteen, "-D B=128"), workspace(four, ""));
    CHECK(workspace(replaced(&arena, sixteen, "schedule: 1f1b", "schedule: gpipe"), "-D B=128") >
          workspace(four, "") * 3 / 2);
}

/* A training step with sharded weights. */
static const char *layers(int count, const char *sizes) {
    Text inputs = {.arena = &arena}, nodes = inputs, grads = inputs, outputs = inputs;
    for (int i = 0; i < count; i++) {
        const char *layer = FORMAT("%d", i);
        text_add(
            &inputs,
            replaced(&arena,
                     "  - {name: up#, dtype: bf16, shape: [F, D], sharding: [fsdp, null], x-range: [-0.1, 0.1]}\n"
                     "  - {name: down#, dtype: bf16, shape: [D, F], sharding: [fsdp, null], x-range: [-0.1, 0.1]}\n",
                     "#", layer));
        text_add(&nodes,
                 replaced(&arena,
                          "  - {name: n#, op: rms_norm, args: [x#]}\n  - {name: h#, op: linear, args: [n#, up#]}\n"
                          "  - {name: a#, op: silu, args: [h#]}\n  - {name: d#, op: linear, args: [a#, down#]}\n",
                          "#", layer));
        text_printf(&nodes, "  - {name: x%d, op: add, args: [x%d, d%d]}\n", i + 1, i, i);
        text_add(
            &grads,
            replaced(
                &arena,
                "  - {name: dup#, op: grad, args: [loss, up#]}\n  - {name: ddown#, op: grad, args: [loss, down#]}\n",
                "#", layer));
        text_add(&outputs,
                 replaced(&arena,
                          "  - {name: dup#, sharding: [fsdp, null]}\n  - {name: ddown#, sharding: [fsdp, null]}\n", "#",
                          layer));
    }
    return FORMAT(
        "dims: {%s}\nmesh: [{name: fsdp, size: 4}]\ninputs:\n"
        "  - {name: x0, dtype: bf16, shape: [T, D], sharding: [fsdp, null]}\n%snodes:\n%s"
        "  - {name: square, op: mul, args: [x%d, x%d]}\n  - {name: loss, op: mean, args: [square]}\n%soutputs:\n%s",
        sizes, inputs.data, nodes.data, count, count, grads.data, outputs.data);
}

static const char *const WIDE = "T: 65536, D: 4096, F: 16384";

static int distinct_kernels(int layer_count) {
    report_of(&arena, layers(layer_count, WIDE), "compile");
    return occurrences(file_text(&arena, scratch_file(&arena, "kernels.cu")), "__global__");
}

static void identical_layers_share_their_kernels(void) { CHECK_EQ(distinct_kernels(24), distinct_kernels(4)); }

static void a_memory_limit_gathers_again_or_says_what_is_live(void) {
    const char *graph = layers(8, WIDE);
    const Doc *free = report_of(&arena, graph, "compile");
    long long limit = figure(free, "totals.workspace_bytes") * 9 / 10;
    const Doc *limited = report_of(&arena, graph, "compile --memory-limit %lld", limit);
    CHECK(figure(limited, "totals.workspace_bytes") <= limit);
    CHECK(count_steps(limited, "collective", "all_gather") > count_steps(free, "collective", "all_gather"));
    Answer refused = ask_tcc(&arena, graph, "compile --memory-limit 1G");
    CHECK_EQ(refused.status, 1);
    CHECK_CONTAINS(refused.said, "live");
    CHECK_CONTAINS(refused.said, "h0");
}

static void gathering_again_keeps_the_values(void) {
    const char *graph = layers(3, "T: 256, D: 16, F: 32");
    const Doc *free = report_of(&arena, graph, "compile --target tiny");
    const Doc *limited = report_of(&arena, graph, "check --target tiny --memory-limit %lld",
                                   (long long)figure(free, "totals.workspace_bytes") - 512);
    CHECK(count_steps(limited, "collective", "all_gather") > count_steps(free, "collective", "all_gather"));
}

static void reductions_alone_fill_the_sms(void) {
    static const char *const ops[] = {"sum, dims: [1]", "sum, dims: [0]", "sum",
                                      "max, dims: [1]", "max, dims: [0]", "var, dims: [1]",
                                      "var, dims: [0]", "argmax, dim: 1", "argmax, dim: 0"};
    for (int op = 0; op < COUNT(ops); op++)
        for (int bits = 0; bits <= 30; bits += 2) {
            const char *graph = FORMAT("inputs: [{name: x, dtype: f32, shape: [%d, %d]}]\n"
                                       "nodes: [{name: y, args: [x], op: %s}]\noutputs: [y]",
                                       1 << bits, 1 << (30 - bits), ops[op]);
            const Doc *report = report_of(&arena, graph, "compile");
            const char *why = field(field(report, "steps")->items, "why")->text;
            int64_t bytes = 4LL << 30, result = 8LL << (strstr(ops[op], "1") ? bits : 30 - bits);
            long blocks = strtol(strstr(why, "elements in ") + strlen("elements in "), NULL, 10);
            bool lean = figure(report, "totals.kernel_bytes") <= bytes + bytes / 20 + result;
            if (!CHECK(blocks >= 132 && lean && figure(report, "totals.kernels") <= 2))
                fprintf(stderr, "%s\n%s\n", graph, why);
        }
}

static void a_short_shift_copies_no_block(void) {
    const char *graph = "dims: {S: 65536, D: 2048}\nx-small: {S: 61, D: 24}\nmesh: [{name: cp, size: 4}]\n"
                        "inputs: [{name: x, dtype: bf16, shape: [2, S, D], sharding: &cut [null, cp, null]}]\n"
                        "nodes: [{name: next, op: slice, args: [x], dim: 1, start: 1},\n"
                        "  {name: padded, op: pad, args: [next], dim: 1, after: 1},\n"
                        "  {name: y, op: sub, args: [padded, x]}]\noutputs: [{name: y, sharding: *cut}]";
    int64_t block = 2LL * (65536 / 4) * 2048 * 2, moved = 0;
    FOR_EACH_STEP (step, report_of(&arena, graph, "compile"))
        moved += figure(step, "bytes_read") + figure(step, "bytes_written");
    CHECK(moved <= 2 * block + block / 100);
    CHECK_EQ(ask_tcc(&arena, graph, "check --small --target tiny").status, 0);
}

int main(void) {
    RUN(one_device_reaches_the_floor);
    RUN(so_do_sizes_that_no_tile_divides);
    RUN(so_do_inputs_of_three_dims);
    RUN(so_do_nodes_in_other_orders);
    RUN(so_does_a_pointwise_op_in_front);
    RUN(so_does_a_norm_in_front);
    RUN(many_devices_send_no_more_than_an_expert);
    RUN(llama_takes_few_kernels_and_no_copy);
    RUN(each_mlp_has_two_rings);
    RUN(every_schedule_is_sound_at_full_size);
    RUN(decoding_takes_three_launches);
    RUN(few_tokens_stay_unchunked);
    RUN(training_overlaps_or_says_why_not);
    RUN(long_context_needs_little_workspace);
    RUN(only_gpipe_grows_with_microbatches);
    RUN(identical_layers_share_their_kernels);
    RUN(a_memory_limit_gathers_again_or_says_what_is_live);
    RUN(gathering_again_keeps_the_values);
    RUN(a_short_shift_copies_no_block);
    RUN(reductions_alone_fill_the_sms);
    arena_free(&arena);
    return test_summary();
}
