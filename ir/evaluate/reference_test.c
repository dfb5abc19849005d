/* The verdict of `tcc check` must pass any right program, however it rounds, and fail a wrong one.
 *     evaluate_reference_test [FIRST COUNT] */
#include "ir/build.h"
#include "ir/evaluate/evaluate.h"
#include "ir/testing/harness.h"
#include "ir/testing/random_graph.h"
#include "lib/test.h"

#include <math.h>
#include <stdlib.h>

static uint64_t first = 0, count = 1000;

static Reference *reference_for(Arena *arena, const Graph *graph, uint64_t seed) {
    Diag diag = {.messages = {.arena = arena}};
    return make_reference(arena, graph, draw_inputs(arena, graph, seed), &diag);
}

/* Each rank's program, rounded after every op. */
static Tensor *rounded_outputs(Arena *arena, const Graph *program, const Reference *reference) {
    Diag diag = {.messages = {.arena = arena}};
    return evaluate_rounded(arena, program, reference->inputs, 0, &diag);
}

static const char *first_fault(Arena *arena, const Graph *program, Reference *reference) {
    const Tensor *got = rounded_outputs(arena, program, reference);
    const char *wrong = got ? NULL : "the ranks disagree";
    for (int i = 0; i < reference->graph->outputs.count && !wrong; i++)
        if ((wrong = compare_output(arena, reference, i, &got[i])))
            wrong = arena_printf(arena, "'%s': %s", program->outputs.items[i].name, wrong);
    return wrong;
}

static const char *judge_rounded(Arena *arena, const Sketch *sketch, uint64_t number, Verdict *verdict) {
    Outcome outcome = run_passes(arena, sketch_text(arena, sketch), &(Setting){.target = "tiny"});
    if (outcome.error) return *verdict = REFUSED, NULL;
    Reference *reference = reference_for(arena, outcome.core, number);
    for (int i = 0; i < outcome.core->outputs.count; i++)
        if (why_unproven(reference, i)) *verdict = UNPROVEN;
    return first_fault(arena, outcome.lowered, reference);
}

static void right_programs_pass(void) { CHECK(check_random_graphs(first, count, NULL, judge_rounded)); }

/* Two ranks' parts cancel exactly in some rows, where the modulus is then rightly NaN. */
static void a_pole_that_rounded_parts_reach_passes(void) {
    Arena arena = {0};
    const char *graph =
        "{mesh: [{name: a, size: 2}], outputs: [y], inputs: ["
        "{name: x, dtype: bf16, shape: [96, 192], partial: [a]}, {name: c, dtype: bf16, shape: [1]}], nodes: ["
        "{name: m, op: mod, args: [c, x]}, {name: y, op: sum, args: [m], dims: [1]}]}";
    Outcome outcome = run_passes(&arena, graph, NULL);
    Reference *reference = reference_for(&arena, outcome.core, 1);
    const Tensor *got = rounded_outputs(&arena, outcome.spmd, reference);
    int poles = 0;
    FOR_EACH_OF (element, got->elements, 96) poles += isnan(element->value.f) != 0;
    CHECK(poles > 1);
    CHECK(!compare_output(&arena, reference, 0, got));
    FOR_EACH_OF (element, got->elements, 96) element->value.f = NAN;
    CHECK(compare_output(&arena, reference, 0, got));
    arena_free(&arena);
}

static bool is_sum_over_ranks(const Node *node) {
    return (node->op == OP_ALL_REDUCE || node->op == OP_REDUCE_SCATTER) && node->attrs->reduce == REDUCE_SUM;
}

static const Graph *without_an_addend(Arena *arena, const Graph *program, const Node *sum) {
    Builder b = build_begin(arena, program);
    int *map = arena_array(arena, int, program->nodes.count);
    FOR_EACH (node, program->nodes) {
        if (node == sum) {
            b.origin = *graph_arg(program, node, 0);
            int counted = build_with_integer(&b, OP_NE, build_axis_index(&b, &node->attrs->group), 1);
            map[node->args[0]] = build_where_else(&b, counted, map[node->args[0]], 0);
        }
        map[node - program->nodes.items] = build_copy(&b, node, map);
    }
    return build_end(&b, map);
}

static void faults_fail(const char *workload, uint64_t seed) {
    Arena arena = {0};
    Outcome outcome = run_passes(&arena, workload, &(Setting){.read.small = true});
    Reference *reference = reference_for(&arena, outcome.core, seed);
    CHECK(!first_fault(&arena, outcome.lowered, reference));
    CHECK(reference->draws <= 2);

    Tensor *outputs = rounded_outputs(&arena, outcome.spmd, reference);
    for (int i = 0; i < outcome.core->outputs.count; i++) {
        CHECK(!why_unproven(reference, i));
        for (int64_t k = 0; k < shape_elements(&outputs[i].shape); k++) outputs[i].elements[k].value.f *= 1.1;
        if (!CHECK(compare_output(&arena, reference, i, &outputs[i])))
            fprintf(stderr, "  '%s' may be 10%% off\n", outcome.core->outputs.items[i].name);
    }

    int sums = 0;
    FOR_EACH (node, outcome.spmd->nodes) {
        if (!is_sum_over_ranks(node)) continue;
        sums++;
        if (!CHECK(first_fault(&arena, without_an_addend(&arena, outcome.spmd, node), reference)))
            fprintf(stderr, "  '%s' may lose an addend\n", node->name);
    }
    CHECK(sums >= 5);

    Graph shorter = *outcome.spmd;
    shorter.pipeline.microbatches--;
    if (shorter.pipeline.enabled) outputs = rounded_outputs(&arena, &shorter, reference);
    for (int i = 0; shorter.pipeline.enabled && i < shorter.outputs.count; i++)
        CHECK(compare_output(&arena, reference, i, &outputs[i]));
    arena_free(&arena);
}

static void faults_in_a_pipeline_fail(void) {
    for (uint64_t seed = 0; seed < 3; seed++) faults_fail("testdata/workloads/pipeline_train.yaml", seed);
}
static void faults_in_a_llama_block_fail(void) { faults_fail("testdata/workloads/llama_block_train.yaml", 0); }

static bool is_proven(const char *dtype, const char *range, const char *nodes) {
    Arena arena = {0};
    const char *text =
        arena_printf(&arena, "{inputs: [{name: x, dtype: %s, shape: [64], x-range: %s}], outputs: [y], nodes: [%s]}",
                     dtype, range, nodes);
    bool proven = !why_unproven(reference_for(&arena, run_passes(&arena, text, NULL).core, 1), 0);
    arena_free(&arena);
    return proven;
}

static void what_any_value_would_pass_is_unproven(void) {
#define CANCELLED(big, name) "{name: up, op: add, args: [x, " big "]}, {name: " name ", op: sub, args: [up, " big "]}"
    CHECK(!is_proven("bf16", "[-1, 1]", CANCELLED("1000", "y")));
    CHECK(is_proven("f32", "[-1, 1]", CANCELLED("1000", "y")));
    CHECK(!is_proven("f32", "[-1, 1]", CANCELLED("1e12", "y")));
    CHECK(!is_proven("bf16", "[-1, 1]", CANCELLED("1000", "z") ", {name: y, op: gt, args: [z, 0]}"));
    CHECK(!is_proven("bf16", "[0.1, 1]", CANCELLED("1000", "z") ", {name: y, op: gt, args: [z, 0]}"));
    CHECK(!is_proven("bf16", "[-1, 1]", CANCELLED("1000", "z") ", {name: y, op: div, args: [z, 0]}"));
    CHECK(!is_proven("bf16", "[-1, 1]", CANCELLED("1000", "z") ", {name: y, op: sub, args: [z, x]}"));
    CHECK(is_proven("f32", "[-1, 1]", CANCELLED("1000", "z") ", {name: y, op: sub, args: [z, x]}"));
    CHECK(!is_proven("f32", "[-2, -1]", "{name: y, op: sqrt, args: [x]}"));
    CHECK(is_proven("f32", "[-2, 1]", "{name: y, op: sqrt, args: [x]}"));
    CHECK(is_proven("f32", "[-2, 1]", "{name: y, op: div, args: [x, 0]}"));
}

int main(int argc, char **argv) {
    if (getenv("TCC_SOAK")) count = 50000;
    if (argc == 3) {
        first = strtoull(argv[1], NULL, 10);
        count = strtoull(argv[2], NULL, 10);
    }
    RUN(right_programs_pass);
    if (argc == 3 && count) return test_summary();
    RUN(a_pole_that_rounded_parts_reach_passes);
    RUN(faults_in_a_pipeline_fail);
    RUN(faults_in_a_llama_block_fail);
    RUN(what_any_value_would_pass_is_unproven);
    return test_summary();
}
