#include "ir/cost.h"

#include "ir/grouped.h"

#include <string.h>

int64_t saturating_product(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? INT64_MAX / 4 : min64(product, INT64_MAX / 4);
}

/* A rate in 10^9 a second is a rate a nanosecond. */
static int64_t at_rate(int64_t amount, int64_t giga_per_s) {
    return min64(ceil_div(amount, max64(giga_per_s, 1)), MAX_COST_NS);
}

bool group_spans_nodes(const Target *target, const Mesh *mesh, const Group *group) {
    int64_t per_node = max64(target->gpus_per_node, 1);
    int ranks = mesh_ranks(mesh);
    if (ranks <= per_node) return false;
    if (group->ranks) {
        for (int i = 0; i < ranks; i++)
            if (group->ranks[i] / per_node != group->ranks[i - i % group->size] / per_node) return true;
        return false;
    }
    for (int i = 0; i < group->axes.count; i++) {
        int axis = group->axes.axes[i], size = mesh->axes[axis].size;
        if (size > 1 && per_node % ((int64_t)mesh_stride(mesh, axis) * size)) return true;
    }
    return false;
}

Link group_link(const Target *target, const Mesh *mesh, const Group *group) {
    if (group_spans_nodes(target, mesh, group)) return (Link){target->network_gb_per_s, target->network_latency_ns};
    return (Link){target->link_gb_per_s, target->link_latency_ns};
}

int axis_within_node(const Target *target, const Mesh *mesh, int axis) {
    int64_t per_node = max64(target->gpus_per_node, 1), stride = mesh_stride(mesh, axis), size = mesh->axes[axis].size;
    if (mesh_ranks(mesh) <= per_node || per_node % (stride * size) == 0) return (int)size;
    return per_node % stride == 0 && stride * size % per_node == 0 ? (int)(per_node / stride) : 1;
}

int members_within_node(const Target *target, const Mesh *mesh, const Group *group) {
    int members = 1;
    for (int i = 0; i < group->axes.count && !group->ranks; i++)
        members *= axis_within_node(target, mesh, group->axes.axes[i]);
    return members;
}

Link collective_link(const Target *target, const Mesh *mesh, const Group *group) {
    int64_t local = members_within_node(target, mesh, group), nodes = group->size / local;
    if (local == 1 || nodes == 1) return group_link(target, mesh, group);
    int64_t near = target->link_gb_per_s, far = target->network_gb_per_s;
    int64_t rate =
        saturating_product(near * (group->size - 1), far) / max64(1, (local - 1) * nodes * far + (nodes - 1) * near);
    return (Link){rate, target->link_latency_ns + target->network_latency_ns};
}

int64_t collective_bytes_sent(Op op, int members, int64_t bytes) {
    if (op == OP_ALL_REDUCE) bytes *= 2;
    bool in_parts = op == OP_ALL_REDUCE || op == OP_ALL_GATHER || op == OP_REDUCE_SCATTER || op == OP_ALL_TO_ALL;
    return in_parts ? bytes - ceil_div(bytes, members) : bytes;
}

static int64_t most_rows_sent(const Attrs *attrs, bool whole) {
    Arena scratch = {0};
    int64_t *rows = arena_array(&scratch, int64_t, attrs->group.size), most = 0;
    for (int i = 0; i < attrs->transfer_count; i++) {
        const Transfer *transfer = &attrs->transfers[i];
        if (transfer->from != transfer->to) most = max64(most, rows[transfer->from] += whole ? 1 : transfer->rows);
    }
    arena_free(&scratch);
    return most;
}

int64_t node_bytes_sent(const Graph *graph, const Node *node) {
    if (node->op == OP_SEND) return node_bytes(node);
    if (op_table[node->op].class != CLASS_COLLECTIVE) return 0;
    if (node->op == OP_PERMUTE) return most_rows_sent(node->attrs, true) * node_bytes(node);
    if (node->op == OP_EXCHANGE) return most_rows_sent(node->attrs, false) * (node_bytes(node) / node->shape.dims[0]);
    int64_t bytes = max64(node_bytes(node), node_bytes(graph_arg(graph, node, 0)));
    return collective_bytes_sent(node->op, node->attrs->group.size, bytes);
}

int64_t transfer_ns(Link link, int64_t bytes_sent) {
    return min64(link.latency_ns + at_rate(bytes_sent, link.gb_per_s), MAX_COST_NS);
}

int64_t collective_ns(const Target *target, const Graph *graph, const Node *node) {
    Group stages = {.axes = {1, {(int8_t)graph->pipeline.axis}}};
    const Group *group = node->op == OP_SEND ? &stages : &node->attrs->group;
    bool combines = node->op == OP_ALL_GATHER || node->op == OP_REDUCE_SCATTER || node->op == OP_ALL_REDUCE;
    Link link = (combines ? collective_link : group_link)(target, &graph->mesh, group);
    if (node->op == OP_ALL_REDUCE) link.latency_ns += link.latency_ns / 2; /* it goes round twice */
    return transfer_ns(link, node_bytes_sent(graph, node));
}

int64_t memory_ns(const Target *target, int64_t bytes) { return at_rate(bytes, target->memory_gb_per_s); }

int64_t matmul_ns(const Target *target, Dtype dtype, int64_t flops, int64_t bytes) {
    int64_t rate = dtype == DT_F32 ? target->f32_gflops : target->half_gflops;
    if (dtype_is_fp8(dtype) && target->fp8_gflops) rate = target->fp8_gflops;
    return max64(at_rate(flops, rate), memory_ns(target, bytes));
}

static int64_t contraction_flops(const Graph *graph, const Node *node) {
    const Contraction *labels = node->attrs->contraction;
    const Shape *a = &graph_arg(graph, node, 0)->shape;
    int64_t flops = 2 * shape_elements(&node->shape);
    for (int d = 0; d < a->rank; d++)
        if (!memchr(labels->result, labels->a[d], (size_t)labels->result_rank))
            flops = saturating_product(flops, a->dims[d]);
    return flops;
}

static int64_t attention_flops(const Graph *graph, const Node *node) {
    const int64_t *q = graph_arg(graph, node, 0)->shape.dims, *v = graph_arg(graph, node, 2)->shape.dims;
    int64_t depth = node->op == OP_ATTEND ? q[3] + v[3] : 2 * q[3] + (node->op == OP_ATTEND_DQ ? 1 : 2) * v[3];
    int64_t pairs = saturating_product(q[0] * q[1] * q[2], v[2]);
    return saturating_product(pairs, node->attrs->causal ? depth : 2 * depth);
}

int64_t node_flops(const Graph *graph, const Node *node) {
    if (node->op == OP_CONTRACT) return contraction_flops(graph, node);
    if (op_table[node->op].class == CLASS_GROUPED) return grouped_flops(graph, node, false);
    return op_table[node->op].class == CLASS_ATTENTION ? attention_flops(graph, node) : 0;
}
