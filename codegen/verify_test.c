/* The plan's verifier objects to each kind of breach. */
#include "codegen/plan.h"
#include "ir/format/read.h"
#include "lib/test.h"

static void miscount_users(Plan *plan) { plan->values[0].users++; }
static void shrink_a_buffer(Plan *plan) { plan_buffer(plan, plan->values[0].buffer)->bytes = 1; }
static void drop_a_strategy(Plan *plan) { plan->steps.items[1]->strategy = STRATEGY_NONE; }
static void forget_a_writer(Plan *plan) { plan->values[plan->steps.items[0]->writes.items[0]].step = NULL; }
static void drop_launches(Plan *plan) { plan->steps.items[0]->launches.count = 0; }

static void swap_steps(Plan *plan) {
    Step **steps = plan->steps.items, *first = steps[0];
    (steps[0] = steps[1])->id = 0;
    (steps[1] = first)->id = 1;
}

static void pile_up_buffers(Plan *plan) {
    FOR_EACH (placement, plan->stages[0].buffers) placement->offset = 0;
}

static void each_breach_is_named(void) {
    static const struct {
        void (*breach)(Plan *);
        const char *message;
    } cases[] = {{miscount_users, "miscounted"},        {shrink_a_buffer, "does not fit"},
                 {drop_a_strategy, "overlaps nothing"}, {forget_a_writer, "does not know the step"},
                 {swap_steps, "read before"},           {drop_launches, "nothing runs it"},
                 {pile_up_buffers, "two live buffers"}};
    for (int i = 0; i < COUNT(cases); i++) {
        Arena arena = {0};
        Diag diag = {.messages = {.arena = &arena}};
        Target target;
        target_load(&arena, "h100", &target, &diag);
        const Graph *graph = read_graph_file(&arena, "testdata/workloads/llama_mlp.yaml", NULL, &diag);
        Plan *plan = compile(&arena, graph, &(CompileOptions){&target, .verify = true}, &diag);
        cases[i].breach(plan);
        CHECK(!verify_plan(plan, HAS_OFFSETS, "a test"));
        CHECK_CONTAINS(text_string(&diag.messages), cases[i].message);
        arena_free(&arena);
    }
}

int main(void) {
    RUN(each_breach_is_named);
    return test_summary();
}
