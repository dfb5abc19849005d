/* Estimates of time, in whole nanoseconds, from a target's figures. None is more than MAX_COST_NS, so that millions of
 * them can be added. */
#ifndef TCC_IR_COST_H
#define TCC_IR_COST_H

#include "ir/graph.h"
#include "ir/target.h"

#define MAX_COST_NS ((int64_t)1 << 38)

int64_t saturating_product(int64_t a, int64_t b);
static inline int64_t saturating_sum(int64_t a, int64_t b) { return min64(a + b, INT64_MAX / 4); }

/* The slowest link within a group. */
typedef struct {
    int64_t gb_per_s, latency_ns;
} Link;

bool group_spans_nodes(const Target *target, const Mesh *mesh, const Group *group);
Link group_link(const Target *target, const Mesh *mesh, const Group *group);
/* How many neighbours along an axis, or members of a group, share each node; 1 unless that is the same everywhere. */
int axis_within_node(const Target *target, const Mesh *mesh, int axis);
int members_within_node(const Target *target, const Mesh *mesh, const Group *group);
/* For a gather or a reduction, which can combine a node's part before it crosses the network: the two levels' links as
 * one, one after the other. */
Link collective_link(const Target *target, const Mesh *mesh, const Group *group);

/* What one member sends. `bytes` is the larger of the operand and the result. */
int64_t collective_bytes_sent(Op op, int members, int64_t bytes);
/* The same for a node of a rank's program; for an exchange or a permute, by the member that sends the most. */
int64_t node_bytes_sent(const Graph *graph, const Node *node);
int64_t transfer_ns(Link link, int64_t bytes_sent);
int64_t collective_ns(const Target *target, const Graph *graph, const Node *node);

/* Neither counts the launch. `dtype` is that of the operands, and `bytes` all that is read and written. */
int64_t memory_ns(const Target *target, int64_t bytes);
int64_t matmul_ns(const Target *target, Dtype dtype, int64_t flops, int64_t bytes);

/* Of a contraction or an attend op, with half of a causal one skipped; 0 for other nodes. */
int64_t node_flops(const Graph *graph, const Node *node);

#endif
