/* Sequence parallelism. An all-reduce is a reduce-scatter and a gather. Where ranks repeat work between it and the next
 * matmuls, the two halves can stand around that work, for the same bytes, and each can hide inside its matmul.
 *
 * A residual ties each layer to the next, and stopping halfway would cost one more gather. So a cut floods all the
 * repeated work that it can reach, and stays or goes as a whole. */
#include "ir/propagate/planner.h"

typedef struct {
    Planner *planner;
    IntVec flooded;
    bool *is_spent;    /* a flood that reached the node was not worth it */
    bool *follows_sum; /* it is repeated work on the result of an all-reduce */
    bool meets_matmul;
    int64_t growth;
} Flood;

static bool can_flood(const Flood *flood, int node) {
    const Planner *planner = flood->planner;
    return planner->labels[node].kind == ROLE_WHOLE && !planner->sites[node].is_pinned && !flood->is_spent[node];
}

static bool cover(Flood *flood, int node, const Label *label) {
    if (!can_flood(flood, node) || !context_parallel_allows(flood->planner, node, label)) return false;
    flood->growth += planner_relabel(flood->planner, node, *label);
    vec_push(flood->planner->scratch, &flood->flooded, node);
    return true;
}

static void flood_users(Flood *flood, int value, const Role *role) {
    Planner *planner = flood->planner;
    const Site *site = &planner->sites[value];
    FOR_EACH_OF (use, site->uses, site->use_count) {
        Label label;
        if (!label_for(planner->shardings, use->node, planner->axis, use->operand, role, &label)) continue;
        if (!cover(flood, use->node, &label) && graph_node(planner->graph, use->node)->op == OP_CONTRACT)
            flood->meets_matmul |= planner->shardings->rules[use->node].factors[label.dim].kind == FACTOR_PARALLEL;
    }
}

/* Upwards it goes towards other all-reduces, and into work that nothing else needs. */
static void flood_producers(Flood *flood, int index) {
    const Planner *planner = flood->planner;
    const Node *node = graph_node(planner->graph, index);
    for (int k = 0; k < node->arg_count; k++) {
        int value = node->args[k];
        if (!flood->follows_sum[value] &&
            (planner->sites[value].use_count > 1 || !graph_node(planner->graph, value)->arg_count))
            continue;
        Role role = role_under(planner->shardings, index, planner->axis, &planner->labels[index], k);
        Label label;
        if (role.kind == ROLE_CUT && can_flood(flood, value) &&
            label_for(planner->shardings, value, planner->axis, RESULT, &role, &label))
            cover(flood, value, &label);
    }
}

static void flood_from(Flood *flood, int value, const Role *role) {
    flood->growth = flood->flooded.count = 0;
    flood->meets_matmul = false;
    flood_users(flood, value, role);
    for (int i = 0; i < flood->flooded.count; i++) {
        const Site *site = &flood->planner->sites[flood->flooded.items[i]];
        flood_producers(flood, flood->flooded.items[i]);
        if (site->role.kind != ROLE_CUT) continue;
        flood_users(flood, flood->flooded.items[i], &site->role);
        if (site->second_result != NO_NODE) flood_users(flood, site->second_result, &site->role);
    }
}

/* Tries each dim, as `use` would cut it. */
static bool scatter_sum(Flood *flood, int value, const Use *use, IntVec *reached) {
    Planner *planner = flood->planner;
    const DimUse *dims = planner->shardings->rules[use->node].dims[use->operand];
    Role best = {0};
    int64_t least = 0;
    reached->count = 0;
    for (int d = 0; d < graph_node(planner->graph, value)->shape.rank; d++) {
        Label label;
        if (dims[d].factor == NO_FACTOR ||
            !even_label(planner->shardings, use->node, planner->axis, dims[d].factor, &label))
            continue;
        label.source = planner->sites[value].role.source;
        Role role = role_under(planner->shardings, use->node, planner->axis, &label, use->operand);
        flood_from(flood, value, &role);
        if (flood->meets_matmul && flood->growth < least) {
            least = flood->growth;
            best = role;
        }
        FOR_EACH (node, flood->flooded) {
            planner_relabel(planner, *node, (Label){.kind = ROLE_WHOLE});
            vec_push(planner->scratch, reached, *node);
        }
    }
    if (least) flood_from(flood, value, &best);
    return least;
}

static bool *find_work_on_sums(const Planner *planner) {
    bool *follows = arena_array(planner->scratch, bool, planner->graph->nodes.count);
    for (int i = 0; i < planner->graph->nodes.count; i++) {
        const Node *node = graph_node(planner->graph, i);
        for (int k = 0; k < node->arg_count && planner->sites[i].role.kind == ROLE_WHOLE; k++)
            follows[i] |= follows[node->args[k]] || planner->sites[node->args[k]].role.kind == ROLE_PARTIAL;
    }
    return follows;
}

void scatter_sums(Planner *planner) {
    Flood flood = {planner, .is_spent = arena_array(planner->scratch, bool, planner->graph->nodes.count),
                   .follows_sum = find_work_on_sums(planner)};
    IntVec reached = {0};
    bool any = false;
    planner_hide_scatters(planner);
    for (int i = 0; i < planner->graph->nodes.count; i++) {
        const Site *site = &planner->sites[planner->order[i]];
        if (site->role.kind != ROLE_PARTIAL) continue;
        const Use *use = site->uses;
        while (use < site->uses + site->use_count && !can_flood(&flood, use->node)) use++;
        if (use == site->uses + site->use_count) continue;
        if (scatter_sum(&flood, planner->order[i], use, &reached))
            any = true;
        else
            FOR_EACH (node, reached) flood.is_spent[*node] = true;
    }
    if (any) improve_labels(planner);
}
