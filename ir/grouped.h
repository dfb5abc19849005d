/* Products whose rows each choose a matrix, and the routing that sorts such rows into tiles. */
#ifndef TCC_IR_GROUPED_H
#define TCC_IR_GROUPED_H

#include "ir/graph.h"

enum { GROUPED_X, GROUPED_W, GROUPED_GROUPS, GROUPED_X_SCALES, GROUPED_W_SCALES };
enum { PADDING_SLOT = -1, UNUSED_SLOT = -2 };

/* An OP_ROUTE's table. A tile is `tile_rows` slots of one group, and the tiles in use come first, in order of group.
 *     from 0       for each row, its slot, or -1 if its group is out of range
 *     rows_at      for each slot, its row, PADDING_SLOT or UNUSED_SLOT
 *     groups_at    for each tile, its group or -1
 *     starts_at    for each group, its first slot; and last, the end of the last group's */
typedef struct {
    int64_t groups, tile_rows, expected_tiles; /* if rows choose evenly */
    int64_t rows, tiles, slots;                /* there are tiles enough for any choice */
    int64_t rows_at, groups_at, starts_at, size;
} Routing;

Routing routing_of(const Graph *graph, const Node *route);
/* The OP_ROUTE behind an operand, or NULL. */
const Node *route_behind(const Graph *graph, const Node *node, int operand);

static inline bool has_block_scales(const Node *node) { return node->op == OP_GROUPED && node->arg_count == 5; }
/* After partition: a product with scales by blocks, whose rows have not been routed. */
static inline bool is_block_product(const Graph *graph, const Node *node) {
    return has_block_scales(node) && !route_behind(graph, node, GROUPED_GROUPS);
}
/* The operand, or the result as -1, that has a matrix for each group. */
static inline int grouped_matrices(const Node *node) { return node->op == OP_GROUPED ? GROUPED_W : -1; }
/* For even routing, or at worst. */
int64_t grouped_flops(const Graph *graph, const Node *node, bool at_worst);
/* Whether a scaled_matmul's scales are more than one for each row of a and each column of b. */
bool are_block_scales(const Shape *a, const Shape *b, const Shape *of_a, const Shape *of_b);

#endif
