/* Layouts, and how they pass through views.
 *
 * A layout cuts a value's row-major element number into factors, outermost first, and gives each a stride in memory.
 * It knows nothing of dims, so a reshape keeps it as it is. [2, 6] gathered from three ranks along dim 1, say, has the
 * factors (2, 3, 2) with the strides (2, 4, 1). */
#ifndef TCC_CODEGEN_STRIDES_H
#define TCC_CODEGEN_STRIDES_H

#include "ir/graph.h"

enum { MAX_FACTORS = 24 };

typedef struct {
    int64_t size, stride; /* in elements */
} Factor;

typedef struct {
    int count;
    int64_t offset;
    Factor factors[MAX_FACTORS];
} Layout;

/* A layout cut at the borders of dims: dim d has the factors [first[d], first[d + 1]). */
typedef struct {
    Layout layout;
    int first[MAX_DIMS + 1];
} DimLayout;

Layout layout_row_major(int64_t elements);
Layout layout_from_strides(const Shape *shape, const int64_t *strides);
/* Adds an inner factor, joining it with the last where they run on. Returns false if there is no room. */
bool layout_append(Layout *layout, Factor factor);
bool layout_by_dim(const Layout *layout, const Shape *shape, DimLayout *out);
bool layout_equal(const Layout *a, const Layout *b);
int64_t layout_span(const Layout *layout); /* elements from 0 to the last one used */
bool layout_is_dense(const Layout *layout);
Layout layout_densify(const Layout *layout); /* the same order of factors, without gaps or offset */

/* For collectives: `slots` blocks one after another, each laid out as `inner`, and the way back. */
Layout layout_in_slots(const Layout *inner, int64_t slots, int64_t slot_elements);
bool layout_of_slot(const Layout *layout, int64_t slots, int64_t slot_elements, Layout *inner);

/* From a view's operand to the view, and back. Each returns false where strides cannot express the result. */
bool layout_through_view(const Graph *graph, const Node *view, Layout *layout);
bool layout_before_view(const Node *view, Layout *layout);
bool layout_broadcast(Layout *layout, const Shape *from, const Shape *to);
/* The order that `layout` suggests for a value of as many dims but other sizes. */
bool layout_resize(Layout *layout, const Shape *from, const Shape *to);

static inline bool is_reordering(const Node *node) { return node->op == OP_RESHAPE || node->op == OP_TRANSPOSE; }

#endif
