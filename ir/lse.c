#include "ir/lse.h"

#include <math.h>

Lse split_lse(Builder *b, int lse) {
    int last = shape_of(b, lse).rank - 1, top = build_slice(b, lse, last, 0, 1);
    return (Lse){top, build_slice(b, lse, last, 1, 1)};
}

int build_lse(Builder *b, int top, int total) {
    int sees = build_with_number(b, OP_NE, total, 0), parts[2], last = shape_of(b, top).rank - 1;
    parts[0] = build_where_else(b, sees, top, INFINITY);
    parts[1] = build_where_else(b, sees, build_unary(b, OP_LOG, total), 0);
    return build_node(b, OP_CONCAT, DT_F32, shape_with(shape_of(b, top), last, 2), 2, parts, &(Attrs){.dim = last});
}

int build_share(Builder *b, int x, Lse lse) {
    return build_unary(b, OP_EXP, build_binary(b, OP_SUB, build_binary(b, OP_SUB, x, lse.top), lse.log_total));
}
