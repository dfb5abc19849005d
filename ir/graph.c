#include "ir/graph.h"

#include <string.h>

void graph_set_root(Graph *graph, int index) {
    Node *node = graph_node(graph, index);
    node->root = op_table[node->op].class == CLASS_VIEW ? graph_arg(graph, node, 0)->root : index;
}

int graph_add(Graph *graph, Node node) {
    static const Attrs no_attrs;
    if (!node.attrs) node.attrs = &no_attrs;
    node.args = arena_copy(graph->arena, node.args, (size_t)node.arg_count * sizeof *node.args);
    vec_push(graph->arena, &graph->nodes, node);
    graph_set_root(graph, graph->nodes.count - 1);
    return graph->nodes.count - 1;
}

Graph *graph_like(Arena *arena, const Graph *graph) {
    Graph *like = arena_new(arena, Graph);
    *like = (Graph){
        .arena = arena, .name = graph->name, .mesh = graph->mesh, .manual = graph->manual, .pipeline = graph->pipeline};
    like->inputs.count = like->inputs.capacity = graph->inputs.count;
    like->inputs.items = arena_copy(arena, graph->inputs.items, (size_t)graph->inputs.count * sizeof(Port));
    like->outputs.count = like->outputs.capacity = graph->outputs.count;
    like->outputs.items = arena_copy(arena, graph->outputs.items, (size_t)graph->outputs.count * sizeof(Port));
    return like;
}

void graph_release(const Graph *graph) {
    arena_release(graph->arena, graph->nodes.items, (size_t)graph->nodes.capacity * sizeof(Node));
    arena_release(graph->arena, graph->inputs.items, (size_t)graph->inputs.capacity * sizeof(Port));
    arena_release(graph->arena, graph->outputs.items, (size_t)graph->outputs.capacity * sizeof(Port));
}

int *graph_count_users(Arena *arena, const Graph *graph) {
    int *users = arena_array(arena, int, graph->nodes.count);
    FOR_EACH (node, graph->nodes)
        for (int k = 0; k < node->arg_count; k++) users[node->args[k]]++;
    FOR_EACH (port, graph->outputs) users[port->node]++;
    return users;
}

int mesh_ranks(const Mesh *mesh) { return mesh_stride(mesh, -1); }

int mesh_stride(const Mesh *mesh, int axis) {
    int stride = 1;
    for (int a = axis + 1; a < mesh->count; a++) stride *= mesh->axes[a].size;
    return stride;
}

bool axes_equal(const AxisList *a, const AxisList *b) {
    return a->count == b->count && !memcmp(a->axes, b->axes, (size_t)a->count);
}

bool shardings_equal(const DeclaredSharding *a, const DeclaredSharding *b) {
    for (int d = 0; d < MAX_FILE_DIMS; d++)
        if (!axes_equal(&a->dims[d], &b->dims[d])) return false;
    return axes_equal(&a->partial, &b->partial);
}

int axes_size(const Mesh *mesh, const AxisList *axes) {
    int size = 1;
    for (int i = 0; i < axes->count; i++) size *= mesh->axes[axes->axes[i]].size;
    return size;
}

static int coordinate(const Mesh *mesh, int axis, int rank) {
    return rank / mesh_stride(mesh, axis) % mesh->axes[axis].size;
}

int axes_position(const Mesh *mesh, const AxisList *axes, int rank) {
    int position = 0;
    for (int i = 0; i < axes->count; i++)
        position = position * mesh->axes[axes->axes[i]].size + coordinate(mesh, axes->axes[i], rank);
    return position;
}

static int place_in_lists(const Group *group, int rank) {
    int place = 0;
    while (group->ranks[place] != rank) place++;
    return place;
}

int group_position(const Mesh *mesh, const Group *group, int rank) {
    return group->ranks ? place_in_lists(group, rank) % group->size : axes_position(mesh, &group->axes, rank);
}

int group_rank(const Mesh *mesh, const Group *group, int rank, int position) {
    if (group->ranks) return group->ranks[place_in_lists(group, rank) / group->size * group->size + position];
    for (int i = group->axes.count - 1; i >= 0; i--) {
        int axis = (unsigned char)group->axes.axes[i], size = mesh->axes[axis].size;
        rank += (position % size - coordinate(mesh, axis, rank)) * mesh_stride(mesh, axis);
        position /= size;
    }
    return rank;
}

Shape port_local_shape(const Mesh *mesh, const Port *port) {
    Shape local = port->shape;
    for (int d = 0; d < local.rank; d++)
        local.dims[d] = ceil_div(local.dims[d], axes_size(mesh, &port->sharding.dims[d]));
    return local;
}

void port_strides(const Mesh *mesh, const Port *port, int64_t strides[MAX_FILE_DIMS]) {
    memcpy(strides, port->strides, sizeof port->strides);
    if (port->has_strides) return;
    Shape local = port_local_shape(mesh, port);
    int64_t stride = 1;
    for (int i = local.rank - 1; i >= 0; i--) {
        strides[port->layout[i]] = stride;
        stride *= local.dims[port->layout[i]];
    }
}
