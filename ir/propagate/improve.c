/* Local improvement. A reshard is pushed forwards through the users of its value, or backwards through its producers,
 * one node at a time, and stays wherever the estimate was lowest. It may get dearer on the way: a gather has to cross
 * the f32 steps of a norm to reach the fp8 cast behind them. Pushing a reduction forwards is what adds pending sums
 * before they are reduced. A push is short, so the whole takes linear time. */
#include "ir/propagate/planner.h"

enum { MAX_STEPS = 24, MAX_PENDING = 64, MAX_OPERANDS = 64, MAX_SWEEPS = 4 };

/* A node that is to give this role to an operand or its RESULT. */
typedef struct {
    int node, operand;
    Role role;
} Request;

typedef struct {
    Planner *planner;
    bool forwards;
    int step_count, pending_count;
    struct {
        int node;
        Label old;
    } steps[MAX_STEPS];
    Request pending[MAX_PENDING];
    int64_t growth;
} Push;

static bool relabel(Push *push, int node, Label label) {
    Planner *planner = push->planner;
    bool movable = !planner->sites[node].is_pinned && graph_node(planner->graph, node)->arg_count <= MAX_OPERANDS;
    if (!movable || push->step_count == MAX_STEPS || !context_parallel_allows(planner, node, &label)) return false;
    for (int i = 0; i < push->step_count; i++)
        if (push->steps[i].node == node) return false;
    push->steps[push->step_count].node = node;
    push->steps[push->step_count++].old = planner->labels[node];
    push->growth += planner_relabel(planner, node, label);
    return true;
}

static void undo(Push *push, int step_count) {
    while (push->step_count > step_count) {
        push->step_count--;
        push->growth +=
            planner_relabel(push->planner, push->steps[push->step_count].node, push->steps[push->step_count].old);
    }
}

/* Makes pending sums of the operands that a node's new label needs as such, by letting theirs pass too. */
static bool pull_sums(Push *push, int index) { /* NOLINT(misc-no-recursion): at most MAX_STEPS deep */
    const Planner *planner = push->planner;
    const Node *node = graph_node(planner->graph, index);
    for (int k = 0; k < node->arg_count; k++) {
        int value = node->args[k], mark = push->step_count;
        for (int through = 0; planner->sites[value].cost_ns >= FORBIDDEN_NS; through++) {
            Label label;
            if (through == min64(graph_node(planner->graph, value)->arg_count, 2)) return false;
            if (!label_for(planner->shardings, value, planner->axis, through, &(Role){.kind = ROLE_PARTIAL}, &label))
                continue;
            label.source = planner->labels[index].source;
            if (!relabel(push, value, label)) return false;
            if (pull_sums(push, value)) break;
            undo(push, mark);
            if (label.dim == EVERY_OPERAND) return false;
        }
    }
    return true;
}

static void request(Push *push, int node, int operand, Role role) {
    if (push->pending_count < MAX_PENDING) push->pending[push->pending_count++] = (Request){node, operand, role};
}

static void request_of_users(Push *push, int value, Role role) {
    const Site *site = &push->planner->sites[value];
    for (int i = 0; i < min64(site->use_count, MAX_PENDING); i++)
        request(push, site->uses[i].node, site->uses[i].operand, role);
}

static void request_onwards(Push *push, int index) {
    const Planner *planner = push->planner;
    const Site *site = &planner->sites[index];
    const Node *node = graph_node(planner->graph, index);
    if (push->forwards) {
        request_of_users(push, index, site->role);
        if (site->second_result != NO_NODE) request_of_users(push, site->second_result, site->role);
        return;
    }
    for (int k = 0; k < node->arg_count; k++) {
        const Site *operand = &planner->sites[node->args[k]];
        if (!operand->cost_ns) continue;
        Role role = role_under(planner->shardings, index, planner->axis, &planner->labels[index], k);
        request(push, producer_of(planner->graph, node->args[k]), RESULT, role);
        /* Reductions of the same value may now be local. */
        FOR_EACH_OF (use, operand->uses, role.kind == ROLE_CUT ? min64(operand->use_count, MAX_PENDING) : 0)
            if (op_table[graph_node(planner->graph, use->node)->op].class == CLASS_REDUCTION)
                request(push, use->node, use->operand, role);
    }
}

/* The request nearest to where the push began. */
static Request next_request(Push *push) {
    const Site *sites = push->planner->sites;
    int best = 0;
    for (int i = 1; i < push->pending_count; i++) {
        int later = sites[push->pending[i].node].place - sites[push->pending[best].node].place;
        if (push->forwards ? later < 0 : later > 0) best = i;
    }
    Request next = push->pending[best];
    push->pending[best] = push->pending[--push->pending_count];
    return next;
}

/* A push ends at a matmul, unless changing that pays by itself. */
static bool grant(Push *push, const Request *request) {
    const Planner *planner = push->planner;
    int node = request->node, mark = push->step_count;
    Role now = role_under(planner->shardings, node, planner->axis, &planner->labels[node], request->operand);
    if (role_equal(&now, &request->role) || (request->operand == RESULT && request->role.kind == ROLE_PARTIAL))
        return false;
    Label label;
    int64_t before = push->growth;
    if (!label_for(planner->shardings, node, planner->axis, request->operand, &request->role, &label)) return false;
    if (!relabel(push, node, label)) return false;
    bool stands = label.kind != ROLE_PARTIAL || pull_sums(push, node);
    if (stands && (push->growth <= before || !is_heavy(graph_node(planner->graph, node)))) return true;
    undo(push, mark);
    return false;
}

static bool try_push(Planner *planner, int value, Role role, bool forwards) {
    Push push;
    push.planner = planner;
    push.forwards = forwards;
    push.growth = push.step_count = push.pending_count = 0;
    if (forwards)
        request_of_users(&push, value, role);
    else
        request(&push, producer_of(planner->graph, value), RESULT, role);
    int64_t least = 0;
    int best = 0;
    while (push.pending_count && push.step_count < MAX_STEPS) {
        Request next = next_request(&push);
        if (!grant(&push, &next)) continue;
        if (push.growth < least) best = push.step_count;
        least = min64(least, push.growth);
        request_onwards(&push, next.node);
    }
    undo(&push, best);
    return best > 0;
}

static bool improve_value(Planner *planner, int value) {
    const Site *site = &planner->sites[value];
    if (try_push(planner, value, site->role, true)) return true;
    bool tried_whole = false;
    for (int i = 0; i < site->demands.count; i++) {
        Demand demand = site->demands.items[i];
        if (!demand.count || demand.role.kind == ROLE_PARTIAL || role_equal(&demand.role, &site->role)) continue;
        if (try_push(planner, value, demand.role, false) || try_push(planner, value, demand.role, true)) return true;
        tried_whole |= demand.role.kind == ROLE_WHOLE;
    }
    return !tried_whole && try_push(planner, value, (Role){.kind = ROLE_WHOLE}, false);
}

void improve_labels(Planner *planner) {
    bool improved = true;
    for (int sweep = 0; improved && sweep < MAX_SWEEPS; sweep++) {
        improved = false;
        for (int i = 0; i < planner->graph->nodes.count; i++) {
            int value = planner->order[i];
            if (planner->sites[value].cost_ns) improved |= improve_value(planner, value);
        }
    }
}
