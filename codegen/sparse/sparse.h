/* Updates of some rows of a table: sums, as launches of tcc_add_rows.cuh, and scatters that need no order. */
#ifndef TCC_CODEGEN_SPARSE_H
#define TCC_CODEGEN_SPARSE_H

#include "codegen/plan.h"

enum {
    FEW_SCATTERED = 16,      /* indices, which a thin product's epilogue can write */
    MOST_COMPARED = 1 << 17, /* indices, each with all the others; beyond these, one pass in order is quicker */
};

/* Rewrites each index_add and scatter_add that suits the kernel as an index_add of [rows, columns] by i32 keys, whose
 * `step` is the kernel's segment and whose `scale` is set. Sums into zeros that are only scaled and added to a table
 * go straight into that table. */
const Graph *find_row_sums(Plan *plan, const Graph *graph);

static inline bool is_row_sum(const Node *node) { return node->op == OP_INDEX_ADD && node->attrs->step; }

/* Gives each scatter of many indices ones that do not repeat, and sets its `step`. */
const Graph *make_scatters_distinct(Plan *plan, const Graph *graph);

static inline bool updates_in_order(const Node *node) {
    return node->op == OP_INDEX_ADD || node->op == OP_SCATTER_ADD || (node->op == OP_SCATTER && !node->attrs->step);
}

#endif
