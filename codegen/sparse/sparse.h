/* Sums into some rows of a table, as launches of tcc_add_rows.cuh. */
#ifndef TCC_CODEGEN_SPARSE_H
#define TCC_CODEGEN_SPARSE_H

#include "codegen/plan.h"

/* Rewrites each index_add and scatter_add that suits the kernel as an index_add of [rows, columns] by i32 keys, whose
 * `step` is the kernel's segment and whose `scale` is set. A sum into zeros that is only scaled and added to a table
 * goes straight into that table. */
const Graph *find_row_sums(Plan *plan, const Graph *graph);

static inline bool is_row_sum(const Node *node) { return node->op == OP_INDEX_ADD && node->attrs->step; }

#endif
