/* The verdict of `tcc check` must pass any right program, however it rounds, and fail a wrong one.
 *     evaluate_reference_test [FIRST COUNT] */
#include "ir/build.h"
#include "ir/evaluate/evaluate.h"
#include "ir/testing/harness.h"
#include "ir/testing/random_graph.h"
#include "lib/test.h"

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

static const char *judge_rounded(Arena *arena, const Sketch *sketch, uint64_t number, bool *refused) {
    Outcome outcome = run_passes(arena, sketch_text(arena, sketch), &(Setting){.target = "tiny"});
    *refused = outcome.error;
    return *refused ? NULL : first_fault(arena, outcome.lowered, reference_for(arena, outcome.core, number));
}

static void right_programs_pass(void) {
    uint64_t refusals = 0;
    for (uint64_t number = first; number < first + count && test_failed_checks < 20; number++) {
        Arena arena = {0};
        bool refused;
        const char *fault = check_random_graph(&arena, number, false, judge_rounded, &refused);
        if (!CHECK(!fault)) fprintf(stderr, "%s\n", fault);
        refusals += refused;
        arena_free(&arena);
    }
    CHECK(refusals <= 5 + count / 20);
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
        CHECK(!is_unchecked(reference, i));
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

static void pure_cancellation_is_unchecked(void) {
    Arena arena = {0};
    const char *text = "inputs: [{name: x, dtype: bf16, shape: [64]}]\noutputs: [y]\n"
                       "nodes: [{name: up, op: add, args: [x, 1000]}, {name: y, op: sub, args: [up, 1000]}]";
    CHECK(is_unchecked(reference_for(&arena, run_passes(&arena, text, NULL).core, 1), 0));
    arena_free(&arena);
}

int main(int argc, char **argv) {
    if (getenv("TCC_SOAK")) count = 50000;
    if (argc == 3) {
        first = strtoull(argv[1], NULL, 10);
        count = strtoull(argv[2], NULL, 10);
    }
    RUN(right_programs_pass);
    if (argc == 3 && count) return test_summary();
    RUN(faults_in_a_pipeline_fail);
    RUN(faults_in_a_llama_block_fail);
    RUN(pure_cancellation_is_unchecked);
    return test_summary();
}
