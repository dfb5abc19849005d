/* The first labels. Cuts spread from the pinned values, forwards and backwards, and a node takes the cheapest of those
 * that reach it. Where a cut can spread without a doubt it goes first, so that a matmul chooses with its neighbours
 * known, and a small value's cut reaches a large one only if nothing else does. */
#include "ir/propagate/planner.h"

typedef enum { PLAIN, WEIGHED, LAST_RESORT } Priority;
enum { MAX_CANDIDATES = 24 };

typedef struct {
    Planner *planner;
    bool gather_weights, met_weight;
    Vec(int64_t) heap; /* priority, then place */
} Spreader;

typedef struct {
    int count;
    Label labels[MAX_CANDIDATES];
} Candidates;

static void enqueue(Spreader *spreader, int node, Priority priority) {
    const Planner *planner = spreader->planner;
    if (planner->labels[node].kind != ROLE_UNKNOWN || !planner->shardings->rules[node].factor_count) return;
    int64_t key = (int64_t)priority << 32 | planner->sites[node].place;
    vec_push(planner->scratch, &spreader->heap, key);
    int64_t *heap = spreader->heap.items;
    int at = spreader->heap.count - 1;
    for (; at && heap[(at - 1) / 2] > key; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = key;
}

static int dequeue(Spreader *spreader) {
    int64_t *heap = spreader->heap.items, first = heap[0], key = heap[--spreader->heap.count];
    int at = 0;
    for (int child; (child = 2 * at + 1) < spreader->heap.count; at = child) {
        child += child + 1 < spreader->heap.count && heap[child + 1] < heap[child];
        if (heap[child] >= key) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
    return spreader->planner->order[first & INT32_MAX];
}

static void offer_to_users(Spreader *spreader, int value) {
    const Graph *graph = spreader->planner->graph;
    const Site *site = &spreader->planner->sites[value];
    if (site->role.kind != ROLE_CUT) return;
    int64_t elements = shape_elements(&graph_node(graph, value)->shape);
    FOR_EACH_OF (use, site->uses, site->use_count) {
        const Node *user = graph_node(graph, use->node);
        enqueue(spreader, use->node, is_heavy(user) || shape_elements(&user->shape) > elements ? WEIGHED : PLAIN);
    }
}

static void offer_to_producer(Spreader *spreader, int value) {
    const Graph *graph = spreader->planner->graph;
    int producer = producer_of(graph, value);
    const Node *node = graph_node(graph, producer);
    bool doubtful = node->op == OP_INPUT || op_table[node->op].class == CLASS_REDUCTION;
    enqueue(spreader, producer, doubtful ? LAST_RESORT : is_heavy(node) ? WEIGHED : PLAIN);
}

static void offer_around(Spreader *spreader, int index) {
    const Planner *planner = spreader->planner;
    const Node *node = graph_node(planner->graph, index);
    offer_to_users(spreader, index);
    if (planner->sites[index].second_result != NO_NODE) offer_to_users(spreader, planner->sites[index].second_result);
    for (int k = 0; k < node->arg_count; k++)
        if (role_under(planner->shardings, index, planner->axis, &planner->labels[index], k).kind == ROLE_CUT)
            offer_to_producer(spreader, node->args[k]);
}

/* The flag speaks only where the sequence arrives sharded. */
bool context_parallel_allows(const Planner *planner, int index, const Label *label) {
    const Node *node = graph_node(planner->graph, index);
    ContextParallel wanted = planner->context->context_parallel;
    if (wanted == CONTEXT_AUTO || op_table[node->op].class != CLASS_ATTENTION) return true;
    const Role *q = &planner->sites[node->args[0]].role;
    if (q->kind != ROLE_CUT || q->dim != 2) return true;
    Label heads;
    if (wanted == CONTEXT_ALL_TO_ALL && even_label(planner->shardings, index, planner->axis, FACTOR_OF_HEADS, &heads))
        return label->kind == ROLE_CUT && label->dim == FACTOR_OF_HEADS;
    return label->kind == ROLE_CUT && label->dim == FACTOR_OF_QUERIES;
}

static void add_candidate(Candidates *candidates, Label label) {
    for (int i = 0; i < candidates->count; i++)
        if (role_equal(&candidates->labels[i], &label)) return;
    if (candidates->count < MAX_CANDIDATES) candidates->labels[candidates->count++] = label;
}

static bool add_even_candidate(const Planner *planner, int node, int factor, int source, Candidates *candidates) {
    Label label;
    if (factor == NO_FACTOR || !even_label(planner->shardings, node, planner->axis, factor, &label)) return false;
    label.source = source;
    add_candidate(candidates, label);
    return true;
}

/* The label that keeps a neighbour's cut, or else one that cuts the same factor into blocks that fit. */
static bool add_matching(const Planner *planner, int node, int operand, const Role *role, Candidates *candidates) {
    Label label;
    if (!label_for(planner->shardings, node, planner->axis, operand, role, &label)) {
        int factor = planner->shardings->rules[node].dims[operand][role->dim].factor;
        return add_even_candidate(planner, node, factor, role->source, candidates);
    }
    add_candidate(candidates, label);
    return true;
}

static void find_candidates(const Planner *planner, int index, Candidates *candidates) {
    const Node *node = graph_node(planner->graph, index);
    const Rule *rule = &planner->shardings->rules[index];
    const Role *lost = NULL; /* a cut that the node cannot keep, or could trade for a better one */
    for (int k = 0; k < node->arg_count; k++) {
        const Role *role = &planner->sites[node->args[k]].role;
        if (role->kind != ROLE_CUT) continue;
        bool kept = add_matching(planner, index, k, role, candidates);
        bool sums_slice =
            kept && node->op == OP_SLICE && rule->factors[rule->dims[k][role->dim].factor].kind == FACTOR_SUMMED;
        if (!kept || sums_slice || op_table[node->op].class == CLASS_ATTENTION) lost = role;
    }
    int results[] = {index, planner->sites[index].second_result};
    for (int i = 0; i < 2 && results[i] != NO_NODE; i++)
        FOR_EACH (demand, planner->sites[results[i]].demands)
            if (demand->count && demand->role.kind == ROLE_CUT)
                add_matching(planner, index, RESULT, &demand->role, candidates);
    for (int factor = 0; lost && factor < rule->factor_count; factor++)
        add_even_candidate(planner, index, factor, lost->source, candidates);
    if (lost || node->op == OP_INPUT) add_candidate(candidates, (Label){.kind = ROLE_WHOLE});
}

/* Where just one operand of a matmul is a weight, and it is cut, the matmul keeps that cut; or, to gather weights, the
 * other operand's. Keeping a cut of the contracted dim against the other's would take two collectives, so there the
 * estimate decides. */
static bool label_by_weight(Spreader *spreader, int index, Label *label) {
    Planner *planner = spreader->planner;
    const Node *node = graph_node(planner->graph, index);
    if (node->op != OP_CONTRACT) return false;
    const Site *operands[] = {&planner->sites[node->args[0]], &planner->sites[node->args[1]]};
    int weight = operands[1]->is_weight;
    if (operands[0]->is_weight == operands[1]->is_weight || operands[weight]->role.kind != ROLE_CUT) return false;
    if (!label_for(planner->shardings, index, planner->axis, weight, &operands[weight]->role, label)) return false;
    Label rival;
    const Role *other = &operands[!weight]->role;
    if (other->kind == ROLE_CUT && label_for(planner->shardings, index, planner->axis, !weight, other, &rival) &&
        !role_equal(&rival, label)) {
        spreader->met_weight = true;
        if (spreader->gather_weights) {
            *label = rival;
            return true;
        }
        if (planner->shardings->rules[index].factors[label->dim].kind == FACTOR_SUMMED) return false;
    }
    planner->keeping[index] = *label;
    return true;
}

/* To gather weights, an embedding too keeps the cut of its tokens, which would otherwise reach no matmul. */
static bool label_by_tokens(Spreader *spreader, int index, Label *label) {
    const Planner *planner = spreader->planner;
    const Node *node = graph_node(planner->graph, index);
    if (node->op != OP_TAKE || planner->sites[node->args[0]].role.kind != ROLE_CUT) return false;
    const Role *tokens = &planner->sites[node->args[1]].role;
    return spreader->gather_weights && tokens->kind == ROLE_CUT &&
           label_for(planner->shardings, index, planner->axis, 1, tokens, label);
}

static Label cheapest_label(Planner *planner, int node) {
    Candidates candidates;
    candidates.count = 0;
    find_candidates(planner, node, &candidates);
    Label unknown = planner->labels[node], best = unknown;
    if (candidates.count == 1) return candidates.labels[0];
    int64_t least = INT64_MAX, growth = 0;
    for (int i = 0; i < candidates.count; i++) {
        if (!context_parallel_allows(planner, node, &candidates.labels[i])) continue;
        growth += planner_relabel(planner, node, candidates.labels[i]);
        if (growth < least) best = candidates.labels[i];
        least = min64(least, growth);
    }
    planner_relabel(planner, node, unknown);
    return best;
}

bool spread_labels(Planner *planner, bool gather_weights) {
    const Graph *graph = planner->graph;
    Spreader spreader = {.planner = planner, .gather_weights = gather_weights};
    planner_reset(planner);
    for (int i = 0; i < graph->nodes.count; i++)
        if (planner->labels[i].kind == ROLE_CUT) offer_around(&spreader, i);
    FOR_EACH (port, graph->outputs) offer_to_producer(&spreader, port->node);
    while (spreader.heap.count) {
        int node = dequeue(&spreader);
        if (planner->labels[node].kind != ROLE_UNKNOWN) continue;
        Label label;
        if (!label_by_weight(&spreader, node, &label) && !label_by_tokens(&spreader, node, &label))
            label = cheapest_label(planner, node);
        if (label.kind == ROLE_UNKNOWN) continue;
        planner_relabel(planner, node, label);
        offer_around(&spreader, node);
    }
    for (int i = 0; i < graph->nodes.count; i++)
        if (planner->labels[i].kind == ROLE_UNKNOWN && graph_node(graph, i)->op != OP_RESULT)
            planner_relabel(planner, i, (Label){.kind = ROLE_WHOLE});
    return spreader.met_weight;
}
