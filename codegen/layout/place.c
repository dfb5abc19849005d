#include "codegen/layout/place.h"

enum { MAX_VIEW_CHAIN = 32 };

const Layout *keep_layout(Plan *plan, const Layout *layout) {
    int64_t key[2 * MAX_FACTORS + 1] = {layout->offset};
    memcpy(key + 1, layout->factors, (size_t)layout->count * sizeof(Factor));
    int *kept = map_slot(&plan->layout_ids, key, sizeof *key + (size_t)layout->count * sizeof(Factor));
    if (*kept == MAP_ABSENT) {
        *kept = plan->layouts.count;
        const Layout *copy = arena_copy(plan->arena, layout, sizeof *layout);
        vec_push(plan->arena, &plan->layouts, copy);
    }
    return plan->layouts.items[*kept];
}

/* The views from `node` up to the first value that has a buffer or is no view. Returns how many; *top is that value. */
static int views_above(const Plan *plan, int node, bool reorderings_only, int views[MAX_VIEW_CHAIN], int *top) {
    int count = 0;
    for (; count < MAX_VIEW_CHAIN && !plan->values[node].buffer; node = plan_node(plan, node)->args[0]) {
        const Node *view = plan_node(plan, node);
        if (!(reorderings_only ? is_reordering(view) : node_class(view) == CLASS_VIEW)) break;
        views[count++] = node;
    }
    *top = node;
    return count;
}

/* The layout of `top`, given that of the first of the views below it. */
static bool lift(const Plan *plan, const int *views, int count, int top, Layout *layout) {
    for (int i = 0; i < count; i++)
        if (!layout_before_view(plan_node(plan, views[i]), layout)) return false;
    DimLayout dims;
    return layout_by_dim(layout, &plan_node(plan, top)->shape, &dims);
}

/* The layout of the value that a copy was made of. */
static bool copy_as_original(const Plan *plan, int copy, int original, Layout *layout) {
    for (; copy != original; copy = plan_node(plan, copy)->args[0])
        if (!layout_before_view(plan_node(plan, copy), layout)) return false;
    return true;
}

int find_places(const Plan *plan, int node, Operand places[MAX_PLACES]) {
    int views[MAX_VIEW_CHAIN], top, found = 0;
    int count = views_above(plan, node, false, views, &top);
    for (int holder = top; holder != NO_NODE && found < MAX_PLACES; holder = plan->values[holder].next_copy) {
        if (!plan->values[holder].buffer) continue;
        Operand *place = &places[found];
        *place = (Operand){holder, *plan->values[holder].layout};
        bool regular = copy_as_original(plan, holder, top, &place->layout);
        for (int i = count - 1; regular && i >= 0; i--)
            regular = layout_through_view(plan->graph, plan_node(plan, views[i]), &place->layout);
        found += regular && (holder == top || plan_node(plan, holder)->stage == plan_node(plan, node)->stage);
        if (node_class(plan_node(plan, top)) == CLASS_VIEW) break; /* itself a copy, in another value's chain */
    }
    return found;
}

bool placing_copies(const Plan *plan, int use) {
    Made made = plan->values[view_root(plan->graph, use)].made;
    return made == MADE_BEFORE || made == MADE_BY_STEP;
}

static void add_copy(Plan *plan, int use, int top) {
    if (top == use || node_class(plan_node(plan, top)) == CLASS_VIEW) return;
    plan->values[use].next_copy = plan->values[top].next_copy;
    plan->values[top].next_copy = use;
}

int lend_buffer(Plan *plan, int use) {
    int views[MAX_VIEW_CHAIN], top;
    Value *user = &plan->values[use];
    int buffer = user->buffer;
    user->buffer = NO_BUFFER;
    int count = views_above(plan, use, true, views, &top);
    Layout layout = *user->layout;
    Value *above = &plan->values[top];
    bool same_stage = plan_node(plan, top)->stage == plan_node(plan, use)->stage;
    if (above->buffer || !same_stage || !lift(plan, views, count, top, &layout)) {
        user->buffer = buffer;
        user->made = MADE_IN_KERNEL;
        /* An output's buffer serves as a copy only if nothing else is written there. */
        if (plan_buffer(plan, buffer)->node == use) add_copy(plan, use, top);
        return use;
    }
    above->buffer = buffer;
    above->layout = keep_layout(plan, &layout);
    above->lent_by = use;
    above->made = MADE_IN_KERNEL;
    return top;
}

Operand place_use(Plan *plan, int use, const Layout *layout, const char *why) {
    plan->values[use].layout = keep_layout(plan, layout);
    plan->values[use].note = why;
    plan_give_buffer(plan, use);
    return (Operand){lend_buffer(plan, use), *layout};
}

void place_result(Plan *plan, int node, const Layout *layout, Step *step) {
    Value *value = &plan->values[node];
    if (value->buffer && !layout_equal(value->layout, layout)) {
        Value *output = &plan->values[value->lent_by];
        output->buffer = value->buffer;
        output->made = MADE_IN_KERNEL;
        output->note = "the library call before it cannot write the output's layout";
        value->buffer = NO_BUFFER;
    }
    value->layout = keep_layout(plan, layout);
    if (!value->buffer) plan_give_buffer(plan, node);
    value->made = MADE_BY_STEP;
    value->step = step;
    vec_push(plan->arena, &step->writes, node);
}

static int dense_holder(Plan *plan, int use, const char *why) {
    Operand places[MAX_PLACES];
    Layout dense = layout_row_major(shape_elements(&plan_node(plan, use)->shape));
    for (int i = 0, count = find_places(plan, use, places); i < count; i++)
        if (layout_equal(&places[i].layout, &dense)) return places[i].node;
    return place_use(plan, use, &dense, why).node;
}

void place_densely(Plan *plan, Step *step, int results, const char *why) {
    const Node *node = plan_node(plan, step->node);
    for (int i = 0; i < node->arg_count; i++) {
        int holder = plan->values[node->args[i]].held_by = dense_holder(plan, node->args[i], why);
        vec_push(plan->arena, &step->reads, holder);
    }
    for (int result = step->node; result < step->node + results; result++) {
        Layout dense = layout_row_major(shape_elements(&plan_node(plan, result)->shape));
        place_result(plan, result, &dense, step);
    }
}

int sole_consumer(const Plan *plan, int node) {
    while (plan->values[node].users == 1) {
        node = plan->values[node].last_user;
        if (is_library_op(plan_node(plan, node))) return node;
        if (!is_reordering(plan_node(plan, node))) break;
    }
    return NO_NODE;
}
