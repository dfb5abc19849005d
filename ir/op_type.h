/* The type rules that the op table's rows name. */
#ifndef TCC_IR_OP_TYPE_H
#define TCC_IR_OP_TYPE_H

#include "ir/graph.h"

TypeRule type_plain, type_iota, type_index_scalar, type_elementwise, type_comparison, type_key, type_philox,
    type_random;
TypeRule type_reduction, type_sort, type_result, type_clamp, type_norm, type_cross_entropy, type_grad;
TypeRule type_reshape, type_transpose, type_expand, type_slice, type_concat, type_pad, type_dynamic_slice;
TypeRule type_dynamic_update, type_take, type_index_add, type_gather, type_scatter;
TypeRule type_contract, type_einsum, type_matmul, type_linear, type_scaled_matmul, type_attention;
TypeRule type_collective, type_all_gather, type_reduce_scatter, type_all_to_all, type_exchange;
TypeRule type_microbatch, type_collect;
TypeRule type_grouped, type_grouped_outer, type_route, type_routed; /* grouped.c */
TypeRule type_call, type_pairs;                                     /* callee.c */

const char *described_value(const Graph *graph, const Node *value); /* "'x' (f32[2, 3])" */
/* Of operands `first` and the next, which scale operands 0 and 1. */
const char *check_scales(const Graph *graph, const Node *node, int first);

#endif
