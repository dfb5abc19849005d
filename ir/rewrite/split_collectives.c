/* Two ways to split a collective, so that a matmul can hide a part of it.
 *
 * An all-reduce that a matmul reads is a reduce-scatter and a gather. And a gather or a reduce-scatter over several
 * nodes is one within each node, which can use peer memory, and a much smaller one between them:
 *     reduce_scatter over 2 x 8  =>  reduce_scatter(reduce_scatter(x, the node's 8), the 2 nodes) */
#include "ir/cost.h"
#include "ir/rewrite/collectives.h"

/* The first dim that the members divide, but for the last; or -1. */
static int dim_of_slots(const Node *node) {
    for (int dim = 0; dim + 1 < node->shape.rank; dim++)
        if (node->shape.dims[dim] % node->attrs->group.size == 0) return dim;
    return -1;
}

/* Halves that hide still cost about a latency each. */
static bool halves_pay(const Surroundings *s, int index) {
    const Node *node = graph_node(s->graph, index);
    return node->op == OP_ALL_REDUCE && node->attrs->reduce == REDUCE_SUM && s->read_by_matmul[index] &&
           dim_of_slots(node) >= 0 && node->shape.rank < MAX_DIMS &&
           exposed_ns(s, index) >
               4 * collective_link(s->context->target, &s->graph->mesh, &node->attrs->group).latency_ns;
}

static int in_halves(const Surroundings *s, Builder *b, const int *map, int index) {
    const Node *node = graph_node(s->graph, index);
    int dim = dim_of_slots(node), members = node->attrs->group.size;
    const char *why = arena_printf(b->graph->arena, "%s; this is half of that all-reduce", node->why);
    Shape apart = shape_insert(shape_with(node->shape, dim, node->shape.dims[dim] / members), dim, members);
    int x = build_move_dim(b, build_reshape(b, map[node->args[0]], apart), dim, 0);
    x = build_collective(b, OP_REDUCE_SCATTER, x, node->attrs, why);
    x = build_collective(b, OP_ALL_GATHER, x, node->attrs, why);
    return build_reshape(b, build_move_dim(b, x, 0, dim), node->shape);
}

Graph *halve_all_reduces(PassContext *context, const Graph *graph) {
    return rewrite_collectives(context, graph, halves_pay, in_halves);
}

/* A digit of a member's position: an axis, or the part of one that lies within a node or between nodes. */
typedef struct {
    int axis, size, stride; /* in ranks */
    int is_local;
} Digit;

typedef struct {
    int count;
    Digit digits[MAX_AXES + 1];
} Position;

static Position position_in(const Target *target, const Mesh *mesh, const Group *group) {
    Position position = {0};
    for (int i = 0; i < group->axes.count; i++) {
        int axis = (unsigned char)group->axes.axes[i], size = mesh->axes[axis].size, stride = mesh_stride(mesh, axis);
        int local = axis_within_node(target, mesh, axis);
        if (local < size) position.digits[position.count++] = (Digit){axis, size / local, stride * local, false};
        if (local > 1) position.digits[position.count++] = (Digit){axis, local, stride, true};
    }
    return position;
}

/* Every group's ranks, for a level that has only part of an axis. */
static const int *listed_ranks(Arena *arena, const Mesh *mesh, const Position *part, int size) {
    int ranks = mesh_ranks(mesh), count = 0, *list = arena_array(arena, int, ranks);
    for (int first = 0; first < ranks; first++) {
        bool leads = true;
        for (int i = 0; i < part->count; i++) leads &= first / part->digits[i].stride % part->digits[i].size == 0;
        for (int member = 0; leads && member < size; member++) {
            list[count] = first;
            for (int i = part->count - 1, rest = member; i >= 0; rest /= part->digits[i--].size)
                list[count] += rest % part->digits[i].size * part->digits[i].stride;
            count++;
        }
    }
    return list;
}

static Group level_of(const Surroundings *s, const Position *position, bool local) {
    const Mesh *mesh = &s->graph->mesh;
    Position part = {0};
    Group group = {.size = 1};
    bool has_whole_axes = true;
    FOR_EACH_OF (digit, position->digits, position->count) {
        if (digit->is_local != local) continue;
        part.digits[part.count++] = *digit;
        group.axes.axes[group.axes.count++] = (int8_t)digit->axis;
        group.size *= digit->size;
        has_whole_axes &= digit->size == mesh->axes[digit->axis].size;
    }
    if (has_whole_axes) return group;
    int *known = map_slot(&s->lists->by_digits, part.digits, sizeof(Digit) * (size_t)part.count);
    if (*known == MAP_ABSENT) {
        *known = s->lists->ranks.count;
        vec_push(s->context->arena, &s->lists->ranks, listed_ranks(s->context->arena, mesh, &part, group.size));
    }
    return (Group){.size = group.size, .ranks = s->lists->ranks.items[*known]};
}

/* Between slots in the members' order, and slots by place in the node and then by node. Either way [members, rest]. */
static int regrouped(Builder *b, int x, const Position *position, bool back) {
    Shape given = shape_of(b, x), by_member = {.rank = position->count + 1}, by_level = by_member;
    int8_t perm[MAX_DIMS], inverse[MAX_DIMS], placed = 0;
    int64_t rest = shape_elements(&given);
    for (int local = 1; local >= 0; local--)
        for (int i = 0; i < position->count; i++) {
            if (position->digits[i].is_local != local) continue;
            rest /= by_member.dims[i] = by_level.dims[placed] = position->digits[i].size;
            perm[placed] = (int8_t)i;
            inverse[i] = placed++;
        }
    by_member.dims[placed] = by_level.dims[placed] = rest;
    perm[placed] = inverse[placed] = placed;
    return build_transpose(b, build_reshape(b, x, back ? by_level : by_member), back ? inverse : perm);
}

static bool levels_pay(const Surroundings *s, int index) {
    const Node *node = graph_node(s->graph, index);
    const Target *target = s->context->target;
    int local = members_within_node(target, &s->graph->mesh, &node->attrs->group);
    return local > 1 && local < node->attrs->group.size && can_run_inside_matmul(s, index) &&
           exposed_ns(s, index) > target->network_latency_ns + 2 * target->link_latency_ns;
}

static int in_two_levels(const Surroundings *s, Builder *b, const int *map, int index) {
    const Node *node = graph_node(s->graph, index);
    Position position = position_in(s->context->target, &s->graph->mesh, &node->attrs->group);
    Attrs within = {.group = level_of(s, &position, true)}, between = {.group = level_of(s, &position, false)};
    const char *why_within = arena_printf(b->graph->arena, "%s; this is the part within a node", node->why);
    const char *why_between = arena_printf(b->graph->arena, "%s; this is the part between nodes", node->why);
    int x = map[node->args[0]];
    int64_t nodes = between.group.size, slot = shape_elements(&node->shape) / node->shape.dims[0];
    if (node->op == OP_ALL_GATHER) {
        x = build_collective(b, node->op, build_reshape(b, x, SHAPE(1, slot)), &between, why_between);
        x = build_collective(b, node->op, build_reshape(b, x, SHAPE(1, nodes, slot)), &within, why_within);
        return build_reshape(b, regrouped(b, x, &position, true), node->shape);
    }
    x = build_reshape(b, regrouped(b, x, &position, false), SHAPE(within.group.size, nodes, slot));
    x = build_reshape(b, build_collective(b, node->op, x, &within, why_within), SHAPE(nodes, slot));
    return build_reshape(b, build_collective(b, node->op, x, &between, why_between), node->shape);
}

Graph *split_across_nodes(PassContext *context, const Graph *graph) {
    return rewrite_collectives(context, graph, levels_pay, in_two_levels);
}
