#include "ir/propagate/planner.h"

#include "ir/build.h"
#include "ir/cost.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    int depth, node;
    const char *name;
} Standing;

static int compare_standings(const void *left, const void *right) {
    const Standing *a = left, *b = right;
    if (a->depth != b->depth) return a->depth - b->depth;
    int by_name = a->name == b->name ? 0 : strcmp(a->name, b->name);
    return by_name ? by_name : a->node - b->node;
}

static void order_nodes(Planner *planner) {
    const Graph *graph = planner->graph;
    Standing *standings = arena_array(planner->scratch, Standing, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        standings[i] = (Standing){0, i, node->name};
        for (int k = 0; k < node->arg_count; k++)
            standings[i].depth = (int)max64(standings[i].depth, standings[node->args[k]].depth + 1);
    }
    qsort(standings, (size_t)graph->nodes.count, sizeof *standings, compare_standings);
    for (int i = 0; i < graph->nodes.count; i++) {
        planner->order[i] = standings[i].node;
        planner->sites[standings[i].node].place = i;
    }
}

static void link_uses(Planner *planner) {
    const Graph *graph = planner->graph;
    FOR_EACH (node, graph->nodes)
        for (int k = 0; k < node->arg_count; k++) planner->sites[node->args[k]].use_count++;
    FOR_EACH_OF (site, planner->sites, graph->nodes.count) {
        site->uses = arena_array(planner->scratch, Use, site->use_count);
        site->use_count = 0;
        site->second_result = NO_NODE;
    }
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, planner->order[i]);
        for (int k = 0; k < node->arg_count; k++) {
            Site *site = &planner->sites[node->args[k]];
            if (node->op == OP_RESULT)
                site->second_result = planner->order[i];
            else
                site->uses[site->use_count++] = (Use){planner->order[i], k};
        }
    }
}

/* The input of which each value is a view or an elementwise function, with smaller operands at most; or NO_NODE. */
static int *trace_inputs(const Planner *planner) {
    const Graph *graph = planner->graph;
    int *origin = arena_array(planner->scratch, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        OpClass class = op_table[node->op].class;
        origin[i] = node->op == OP_INPUT ? i : class == CLASS_VIEW ? origin[node->args[0]] : NO_NODE;
        for (int k = 0, full = 0; class == CLASS_ELEMENTWISE && k < node->arg_count; k++)
            if (shape_equal(&graph_arg(graph, node, k)->shape, &node->shape))
                origin[i] = full++ ? NO_NODE : origin[node->args[k]];
    }
    return origin;
}

/* A weight is an input that a forward matmul reads; if both operands are inputs, the one with fewer dims, or else the
 * right one. */
static void find_weights(Planner *planner) {
    const Graph *graph = planner->graph;
    const int *origin = trace_inputs(planner);
    FOR_EACH (node, graph->nodes) {
        if (node->op != OP_CONTRACT || node->backward) continue;
        int left = origin[node->args[0]], right = origin[node->args[1]];
        bool left_is_flatter = graph_arg(graph, node, 0)->shape.rank < graph_arg(graph, node, 1)->shape.rank;
        int weight = right == NO_NODE || (left != NO_NODE && left_is_flatter) ? left : right;
        if (weight != NO_NODE) planner->sites[weight].is_weight = true;
    }
    for (int i = 0; i < graph->nodes.count; i++)
        if (origin[i] != NO_NODE) planner->sites[i].is_weight = planner->sites[origin[i]].is_weight;
}

Planner planner_begin(const PassContext *context, Arena *scratch, Shardings *shardings) {
    const Graph *graph = shardings->graph;
    Planner planner = {.context = context, .graph = graph, .shardings = shardings, .scratch = scratch};
    planner.sites = arena_array(scratch, Site, graph->nodes.count);
    planner.order = arena_array(scratch, int, graph->nodes.count);
    planner.keeping = arena_array(scratch, Label, graph->nodes.count);
    order_nodes(&planner);
    link_uses(&planner);
    find_weights(&planner);
    for (int i = 0; i < graph->nodes.count; i++) planner.sites[i].is_pinned = graph_node(graph, i)->sharding;
    FOR_EACH (port, graph->inputs) planner.sites[port->node].is_pinned = !port->sharding.is_auto;
    FOR_EACH (port, graph->outputs) planner.sites[port->node].is_auto_output |= port->sharding.is_auto;
    return planner;
}

/* Into how many parts the other axes cut an operand or the RESULT. */
static int64_t other_parts(const Planner *planner, int node, int operand) {
    int64_t parts = 1;
    for (int axis = 0; axis < planner->graph->mesh.count; axis++) {
        const Label *labels = planner->shardings->labels[axis];
        if (axis == planner->axis || !labels || labels[node].kind != ROLE_CUT) continue;
        if (role_under(planner->shardings, node, axis, &labels[node], operand).kind == ROLE_CUT)
            parts *= planner->graph->mesh.axes[axis].size;
    }
    return parts;
}

/* Most elementwise work is fused, so it is charged less than a pass over memory of its own, and masks nothing. */
static int64_t work_ns(const Planner *planner, int index) {
    const Graph *graph = planner->graph;
    const Node *node = graph_node(graph, index);
    const Target *target = planner->context->target;
    OpClass class = op_table[node->op].class;
    if (!node->arg_count || class == CLASS_VIEW || class == CLASS_RESULT || node->dtype == DT_BOOL) return 0;
    const Node *first = graph_arg(graph, node, 0);
    int64_t ns =
        is_heavy(node)
            ? matmul_ns(target, first->dtype, node_flops(graph, node),
                        node_bytes(node) + node_bytes(first) + node_bytes(graph_arg(graph, node, 1)))
            : memory_ns(target, 2 * shape_elements(class == CLASS_REDUCTION || class == CLASS_ORDER ? &first->shape
                                                                                                    : &node->shape));
    for (int axis = 0; axis < graph->mesh.count; axis++) {
        const Label *labels = planner->shardings->labels[axis];
        if (axis != planner->axis && labels && labels[index].kind == ROLE_CUT) ns /= graph->mesh.axes[axis].size;
    }
    return ns;
}

/* A value that is collected could have been resharded in parts, behind later microbatches. */
static int64_t repeated(const Graph *graph, const Node *node, int64_t ns) {
    if (graph_node(graph, node->root)->op == OP_COLLECT) return ns + ns / 4;
    bool in_loop = node->section == SECTION_FORWARD || node->section == SECTION_BACKWARD;
    if (!in_loop || node->op == OP_ACCUMULATE) return ns;
    return min64(saturating_product(ns, graph->pipeline.microbatches), MAX_COST_NS);
}

/* About the most rows that a rank receives in a slice, pad or concat. They move furthest at the ends of each piece. */
static int64_t shifted_rows(const Graph *graph, const Node *node, int64_t parts) {
    const Attrs *attrs = node->attrs;
    int64_t size = node->shape.dims[attrs->dim], place = attrs->start, rows = parts;
    if (node->op == OP_SLICE) {
        int64_t beyond = graph_arg(graph, node, 0)->shape.dims[attrs->dim] - place - size * attrs->step;
        return rows + max64(place, beyond) / attrs->step;
    }
    for (int i = 0; i < node->arg_count; i++) {
        int64_t count = graph_arg(graph, node, i)->shape.dims[attrs->dim];
        rows += min64(count, max64(place, size - place - count));
        place += count;
    }
    return rows;
}

/* A little less than moving the result afterwards, at most. */
static int64_t shift_bytes(const Graph *graph, const Node *node, int64_t bytes, int64_t parts) {
    if (node->op != OP_SLICE && node->op != OP_PAD && node->op != OP_CONCAT) return 0;
    int64_t size = node->shape.dims[node->attrs->dim],
            moved = collective_bytes_sent(OP_ALL_TO_ALL, (int)parts, bytes / parts);
    return min64(bytes / size * min64(size, shifted_rows(graph, node, parts)), moved - moved / 16);
}

void planner_price(Planner *planner, int axis) {
    const Graph *graph = planner->graph;
    planner->axis = axis;
    planner->labels = planner->shardings->labels[axis];
    Group group = group_over(&graph->mesh, axes_of_set(1u << axis));
    Link direct = group_link(planner->context->target, &graph->mesh, &group);
    Link link = collective_link(planner->context->target, &graph->mesh, &group);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        Site *site = &planner->sites[i];
        int64_t made_in = other_parts(planner, producer_of(graph, i), RESULT);
        int64_t used_in = site->use_count ? INT64_MAX : made_in;
        for (const Use *use = site->uses; used_in > 1 && use < site->uses + site->use_count; use++)
            used_in = min64(used_in, other_parts(planner, use->node, use->operand));
        int64_t bytes = node_bytes(node) / min64(made_in, used_in);
        int64_t sent = collective_bytes_sent(OP_ALL_GATHER, group.size, bytes);
        /* An all-reduce comes after the other axes' scatters, and before their gathers. */
        int64_t reduced = collective_bytes_sent(OP_ALL_REDUCE, group.size, node_bytes(node) / max64(made_in, used_in));
        site->gather_ns = site->scatter_ns = repeated(graph, node, transfer_ns(link, sent));
        site->move_ns = repeated(graph, node, transfer_ns(direct, sent / group.size));
        site->reduce_ns = repeated(graph, node, transfer_ns(link, reduced));
        site->zero_fill_ns = repeated(graph, node, memory_ns(planner->context->target, bytes));
        site->shift_ns = repeated(graph, node, transfer_ns(direct, shift_bytes(graph, node, bytes, group.size)));
        site->work_ns = repeated(graph, node, work_ns(planner, i));
        site->combine_ns = site->reduce_ns * (1 + op_table[node->op].extra_results);
        if (node->op == OP_ORDER) site->combine_ns = repeated(graph, node, transfer_ns(link, 2 * sent * group.size));
    }
}

static bool is_zero(const Node *node) { return is_generated(node) && node->op == OP_CONSTANT && !node->attrs->value.i; }

/* If the value is wanted whole, every cut of it is a slice of that. */
static int64_t reshards_ns(const Planner *planner, int value) {
    const Site *site = &planner->sites[value];
    if (site->role.kind == ROLE_UNKNOWN) return 0;
    bool whole = false;
    int64_t cuts = 0, ns = 0;
    FOR_EACH (demand, site->demands) {
        if (!demand->count || role_equal(&demand->role, &site->role)) continue;
        whole |= demand->role.kind == ROLE_WHOLE;
        cuts += demand->role.kind == ROLE_CUT;
        /* Blocks that would meet in too many pieces are gathered, and sliced again. */
        whole |= demand->role.kind == ROLE_CUT && site->role.kind == ROLE_CUT && demand->role.dim == site->role.dim &&
                 max64(demand->role.stride, site->role.stride) / min64(demand->role.stride, site->role.stride) >=
                     PIECES_A_MEMBER;
        if (demand->role.kind == ROLE_PARTIAL && !is_zero(graph_node(planner->graph, value)))
            ns += demand->role.strict ? FORBIDDEN_NS : site->zero_fill_ns;
    }
    if (site->role.kind == ROLE_WHOLE) return ns;
    if (site->role.kind == ROLE_CUT) return ns + (whole ? site->gather_ns : cuts * site->move_ns);
    if (whole || site->is_auto_output) return ns + site->reduce_ns;
    return ns + (cuts ? site->scatter_ns + (cuts - 1) * site->move_ns : 0);
}

static int64_t reprice(Planner *planner, int value) {
    Site *site = &planner->sites[value];
    int64_t before = site->cost_ns;
    site->cost_ns = reshards_ns(planner, value);
    return site->cost_ns - before;
}

void planner_hide_scatters(Planner *planner) {
    const Graph *graph = planner->graph;
    Group group = group_over(&graph->mesh, axes_of_set(1u << planner->axis));
    int64_t latency = collective_link(planner->context->target, &graph->mesh, &group).latency_ns;
    for (int i = 0; i < graph->nodes.count; i++) {
        Site *site = &planner->sites[i];
        site->scatter_ns = (site->gather_ns + repeated(graph, graph_node(graph, i), latency)) / 2;
        reprice(planner, i);
    }
}

static int64_t node_ns(const Planner *planner, int index, const Label *label) {
    const Site *site = &planner->sites[index];
    /* The collectives of a matmul that keeps its weight can hide behind it, so leaving that has to gain more. */
    int64_t ns =
        planner->keeping[index].kind == ROLE_CUT && !role_equal(label, &planner->keeping[index]) ? site->work_ns : 0;
    if (label->kind != ROLE_CUT) return ns + site->work_ns;
    const Factor *factor = &planner->shardings->rules[index].factors[label->dim];
    int64_t parts = planner->graph->mesh.axes[planner->axis].size;
    int64_t block = min64(ceil_div(factor->size, label->stride * parts) * label->stride, factor->size);
    ns += site->work_ns * (1024 * block / factor->size) / 1024;
    if (label_shifts(planner->shardings, index, planner->axis, label)) return ns + site->shift_ns;
    return factor->kind == FACTOR_COMBINED ? ns + site->combine_ns : ns;
}

static void demand(Planner *planner, int value, Role role, int change) {
    Site *site = &planner->sites[value];
    Demand *vacant = NULL;
    FOR_EACH (known, site->demands) {
        if (!known->count) {
            vacant = known;
        } else if (role_equal(&known->role, &role) && known->role.strict == role.strict) {
            known->count += change;
            return;
        }
    }
    if (vacant)
        *vacant = (Demand){role, change};
    else
        vec_push(planner->scratch, &site->demands, (Demand){role, change});
}

int64_t planner_relabel(Planner *planner, int index, Label label) {
    const Node *node = graph_node(planner->graph, index);
    const Shardings *shardings = planner->shardings;
    Site *site = &planner->sites[index];
    Label old = planner->labels[index];
    planner->labels[index] = label;
    int64_t growth = site->work_ns || old.kind == ROLE_CUT || label.kind == ROLE_CUT
                         ? node_ns(planner, index, &label) - node_ns(planner, index, &old)
                         : 0;
    for (int k = 0; k < node->arg_count; k++) {
        int value = node->args[k];
        if (old.kind != ROLE_UNKNOWN) demand(planner, value, role_under(shardings, index, planner->axis, &old, k), -1);
        if (label.kind != ROLE_UNKNOWN)
            demand(planner, value, role_under(shardings, index, planner->axis, &label, k), 1);
        growth += reprice(planner, value);
    }
    site->role = role_under(shardings, index, planner->axis, &label, RESULT);
    if (site->second_result != NO_NODE) {
        planner->sites[site->second_result].role = site->role;
        growth += reprice(planner, site->second_result);
    }
    return growth + reprice(planner, index);
}

static Role declared_role(const Planner *planner, const DeclaredSharding *declared, int node) {
    Sharding sharding =
        sharding_from_declared(&planner->graph->mesh, declared, &graph_node(planner->graph, node)->shape);
    return role_in(&sharding, planner->axis, node + 1);
}

void planner_reset(Planner *planner) {
    const Graph *graph = planner->graph;
    for (int i = 0; i < graph->nodes.count; i++) {
        Site *site = &planner->sites[i];
        planner->labels[i] = site->role = (Role){.kind = ROLE_UNKNOWN};
        site->demands.count = 0;
        site->cost_ns = 0;
        planner->keeping[i].kind = ROLE_WHOLE;
    }
    FOR_EACH (port, graph->outputs)
        if (!port->sharding.is_auto)
            demand(planner, port->node, declared_role(planner, &port->sharding, port->node), 1);
    FOR_EACH (port, graph->inputs)
        if (!port->sharding.is_auto)
            planner_relabel(planner, port->node, declared_role(planner, &port->sharding, port->node));
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (node->sharding) planner_relabel(planner, i, declared_role(planner, node->sharding, i));
    }
}

Labelling planner_save(const Planner *planner) {
    size_t bytes = sizeof(Label) * (size_t)planner->graph->nodes.count;
    return (Labelling){arena_copy(planner->scratch, planner->labels, bytes),
                       arena_copy(planner->scratch, planner->keeping, bytes)};
}

void planner_restore(Planner *planner, const Labelling *saved) {
    for (int i = 0; i < planner->graph->nodes.count; i++) {
        planner->keeping[i] = saved->keeping[i];
        if (graph_node(planner->graph, i)->op != OP_RESULT) planner_relabel(planner, i, saved->labels[i]);
    }
}

int64_t planner_overhead_ns(const Planner *planner) {
    int64_t ns = 0, parts = planner->graph->mesh.axes[planner->axis].size;
    for (int i = 0; i < planner->graph->nodes.count; i++) {
        const Site *site = &planner->sites[i];
        ns += site->cost_ns + node_ns(planner, i, &planner->labels[i]) - site->work_ns / parts;
    }
    return ns;
}

int64_t planner_matmul_ns(const Planner *planner) {
    int64_t ns = 0;
    for (int i = 0; i < planner->graph->nodes.count; i++)
        if (graph_node(planner->graph, i)->op == OP_CONTRACT) ns += planner->sites[i].work_ns;
    return ns / planner->graph->mesh.axes[planner->axis].size;
}
