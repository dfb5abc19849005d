/* An output that replaces an input may be written only when every read of the old value is done. Where no order of
 * the steps allows that, the plan is made again: first with the rows that are read stored ahead of a sparse update, and
 * then with the output going through the workspace. */
#include "codegen/kinds.h"
#include "codegen/steps.h"

/* A step's access to one of the values that an aliased input's buffer holds in turn. Those are in the order of nodes.
 */
typedef struct {
    Step *step;
    int node;
} Use;

typedef struct {
    int output;
    Vec(Use) reads, writes;
} Aliased;

static Aliased *find_aliased(Plan *plan) {
    const Graph *graph = plan->graph;
    Aliased *inputs = arena_array(plan->arena, Aliased, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++) inputs[i].output = -1;
    for (int i = 0; i < graph->outputs.count; i++)
        if (graph->outputs.items[i].alias >= 0) inputs[graph->outputs.items[i].alias].output = i;
    FOR_EACH (step, plan->steps) {
        for (int writes = 0; writes < 2; writes++) {
            FOR_EACH (node, writes ? (*step)->writes : (*step)->reads) {
                const Buffer *buffer = plan_buffer(plan, plan->values[*node].buffer);
                if (buffer->space != SPACE_ARGUMENT || buffer->argument >= graph->inputs.count) continue;
                Aliased *input = &inputs[buffer->argument];
                if (input->output >= 0)
                    vec_push(plan->arena, writes ? &input->writes : &input->reads, (Use){*step, *node});
            }
        }
    }
    return inputs;
}

/* Each write follows the one before it on its stage already, so a read needs to come only before the next. */
static bool order_accesses(Plan *plan, const Aliased *aliased, int input) {
    bool safe = true;
    FOR_EACH (write, aliased->writes)
        safe &= !plan->graph->pipeline.enabled || plan_node(plan, write->step->node)->section == SECTION_AFTER;
    FOR_EACH (read, aliased->reads) {
        const Use *next = NULL;
        FOR_EACH (write, aliased->writes)
            if (write->node > read->node && (!next || write->node < next->node) &&
                plan_node(plan, read->step->node)->stage == plan_node(plan, write->step->node)->stage)
                next = write;
        if (next && next->step == read->step)
            safe &= kind_of(read->step)->overwrites_safely &&
                    kind_of(read->step)->overwrites_safely(plan, read->step, input);
        else if (next)
            add_dependency(plan, read->step, next->step);
    }
    return safe;
}

/* Steps that only wait on a cycle are not part of it. */
static bool *find_cyclic(Plan *plan, int sorted) {
    int count = plan->steps.count, *successors = arena_array(plan->arena, int, count);
    bool *cyclic = arena_array(plan->arena, bool, count);
    StepVec ends = {0};
    for (int i = sorted; i < count; i++) {
        cyclic[i] = true;
        if (!(successors[i] = plan->steps.items[i]->after.count)) vec_push(plan->arena, &ends, plan->steps.items[i]);
    }
    for (int next = 0; next < ends.count; next++) {
        cyclic[ends.items[next]->id] = false;
        FOR_EACH (earlier, ends.items[next]->before)
            if ((*earlier)->id >= sorted && !--successors[(*earlier)->id]) vec_push(plan->arena, &ends, *earlier);
    }
    return cyclic;
}

bool order_aliases(Plan *plan) {
    const Graph *graph = plan->graph;
    link_steps(plan);
    const Aliased *inputs = find_aliased(plan);
    bool *faulty = arena_array(plan->arena, bool, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++)
        faulty[i] = !order_accesses(plan, &inputs[i], graph->inputs.items[i].node);
    int sorted = sort_steps(plan);
    const bool *cyclic = find_cyclic(plan, sorted);
    bool settled = sorted == plan->steps.count;
    for (int i = 0; i < graph->inputs.count; i++)
        FOR_EACH (write, inputs[i].writes) faulty[i] |= cyclic[write->step->id];
    for (int i = 0; i < graph->outputs.count; i++) {
        int input = graph->outputs.items[i].alias;
        if (input < 0 || !faulty[input] || plan->copied_aliases[i]) continue;
        bool is_sparse = false;
        FOR_EACH (write, inputs[input].writes) is_sparse |= plan->values[write->node].updates;
        plan->read_ahead[input] = is_sparse && !plan->read_ahead[input];
        plan->copied_aliases[i] = !plan->read_ahead[input];
        plan->again = true;
    }
    return settled || plan->again ||
           error_at(plan->diag, (Pos){0}, "internal error: the steps depend on each other in a cycle");
}
