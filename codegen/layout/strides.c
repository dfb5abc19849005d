#include "codegen/layout/strides.h"

bool layout_append(Layout *layout, Factor factor) {
    if (factor.size == 1) return true;
    Factor *last = layout->count ? &layout->factors[layout->count - 1] : NULL;
    if (last && last->stride == factor.stride * factor.size) {
        *last = (Factor){last->size * factor.size, factor.stride};
        return true;
    }
    if (layout->count == MAX_FACTORS) return false;
    layout->factors[layout->count++] = factor;
    return true;
}

static bool append_all(Layout *layout, const Factor *factors, int count) {
    for (int i = 0; i < count; i++)
        if (!layout_append(layout, factors[i])) return false;
    return true;
}

static bool append_dim(Layout *layout, const DimLayout *from, int dim) {
    return append_all(layout, &from->layout.factors[from->first[dim]], from->first[dim + 1] - from->first[dim]);
}

Layout layout_row_major(int64_t elements) {
    Layout layout = {0};
    layout_append(&layout, (Factor){elements, 1});
    return layout;
}

Layout layout_from_strides(const Shape *shape, const int64_t *strides) {
    Layout layout = {0};
    for (int d = 0; d < shape->rank; d++) layout_append(&layout, (Factor){shape->dims[d], strides[d]});
    return layout;
}

bool layout_by_dim(const Layout *layout, const Shape *shape, DimLayout *out) {
    Layout *cut = &out->layout;
    cut->count = 0;
    cut->offset = layout->offset;
    Factor factor = {1, 0};
    int next = 0;
    for (int d = 0; d < shape->rank; d++) {
        out->first[d] = cut->count;
        for (int64_t left = shape->dims[d]; left > 1;) {
            if (factor.size == 1) factor = layout->factors[next++];
            int64_t taken = min64(left, factor.size);
            if (left % taken || factor.size % taken || cut->count == MAX_FACTORS) return false;
            factor.size /= taken;
            left /= taken;
            cut->factors[cut->count++] = (Factor){taken, factor.stride * factor.size};
        }
    }
    out->first[shape->rank] = cut->count;
    return true;
}

bool layout_equal(const Layout *a, const Layout *b) {
    if (a->count != b->count || a->offset != b->offset) return false;
    for (int i = 0; i < a->count; i++)
        if (a->factors[i].size != b->factors[i].size || a->factors[i].stride != b->factors[i].stride) return false;
    return true;
}

int64_t layout_span(const Layout *layout) {
    int64_t span = layout->offset + 1;
    for (int i = 0; i < layout->count; i++) span += (layout->factors[i].size - 1) * layout->factors[i].stride;
    return span;
}

/* A broadcast factor goes outermost. */
static bool lies_inside(const Layout *layout, int a, int b) {
    uint64_t stride_a = (uint64_t)layout->factors[a].stride - 1, stride_b = (uint64_t)layout->factors[b].stride - 1;
    return stride_a != stride_b ? stride_a < stride_b : a > b;
}

Layout layout_densify(const Layout *layout) {
    Layout dense = {0};
    for (int i = 0; i < layout->count; i++) {
        int64_t stride = 1;
        for (int j = 0; j < layout->count; j++)
            if (lies_inside(layout, j, i)) stride *= layout->factors[j].size;
        layout_append(&dense, (Factor){layout->factors[i].size, stride});
    }
    return dense;
}

bool layout_is_dense(const Layout *layout) {
    Layout dense = layout_densify(layout);
    return layout_equal(layout, &dense);
}

Layout layout_in_slots(const Layout *inner, int64_t slots, int64_t slot_elements) {
    Layout layout = {0};
    layout_append(&layout, (Factor){slots, slot_elements});
    append_all(&layout, inner->factors, inner->count);
    return layout;
}

bool layout_of_slot(const Layout *layout, int64_t slots, int64_t slot_elements, Layout *inner) {
    DimLayout cut;
    Layout slot = {0};
    if (!layout_by_dim(layout, &(Shape){2, {slots, slot_elements}}, &cut) || !append_dim(&slot, &cut, 1)) return false;
    *inner = layout_densify(&slot);
    return inner->count < MAX_FACTORS;
}

static bool permute(Layout *layout, const Shape *from, const int8_t *perm) {
    DimLayout cut;
    if (!layout_by_dim(layout, from, &cut)) return false;
    layout->count = 0;
    for (int d = 0; d < from->rank; d++) append_dim(layout, &cut, perm[d]);
    return true;
}

bool layout_broadcast(Layout *layout, const Shape *from, const Shape *to) {
    DimLayout cut;
    if (shape_elements(from) == shape_elements(to)) return true;
    if (!layout_by_dim(layout, from, &cut)) return false;
    layout->count = 0;
    for (int d = 0; d < to->rank; d++) {
        int source = d - (to->rank - from->rank);
        bool kept = source >= 0 && from->dims[source] > 1;
        if (!(kept ? append_dim(layout, &cut, source) : layout_append(layout, (Factor){to->dims[d], 0}))) return false;
    }
    return true;
}

/* Only the outermost factor of the dim can be cut. */
static bool slice(Layout *layout, const Shape *from, const Node *view) {
    DimLayout cut;
    int dim = view->attrs->dim;
    int64_t size = view->shape.dims[dim];
    if (size == from->dims[dim]) return true;
    if (!layout_by_dim(layout, from, &cut)) return false;
    Factor *outer = &cut.layout.factors[cut.first[dim]];
    int64_t inner = from->dims[dim] / outer->size;
    if (inner > 1 && (view->attrs->step != 1 || view->attrs->start % inner || size % inner)) return false;
    layout->offset += view->attrs->start / inner * outer->stride;
    *outer = (Factor){size / inner, size > 1 ? outer->stride * view->attrs->step : 0};
    layout->count = 0;
    return append_all(layout, cut.layout.factors, cut.layout.count);
}

bool layout_through_view(const Graph *graph, const Node *view, Layout *layout) {
    const Shape *from = &graph_arg(graph, view, 0)->shape;
    switch (view->op) {
    case OP_RESHAPE: return true;
    case OP_TRANSPOSE: return permute(layout, from, view->attrs->perm);
    case OP_EXPAND: return layout_broadcast(layout, from, &view->shape);
    case OP_SLICE: return slice(layout, from, view);
    default: return false;
    }
}

bool layout_before_view(const Node *view, Layout *layout) {
    if (view->op != OP_TRANSPOSE) return view->op == OP_RESHAPE;
    int8_t inverse[MAX_DIMS];
    for (int d = 0; d < view->shape.rank; d++) inverse[view->attrs->perm[d]] = (int8_t)d;
    return permute(layout, &view->shape, inverse);
}

bool layout_resize(Layout *layout, const Shape *from, const Shape *to) {
    DimLayout cut;
    if (from->rank != to->rank || !layout_by_dim(layout, from, &cut)) return false;
    /* Strides only rank the factors here, so none may be joined before they are dense. */
    Layout ranked = {0};
    for (int d = 0; d < to->rank; d++) {
        int first = cut.first[d], end = cut.first[d + 1];
        if (ranked.count + (end - first) >= MAX_FACTORS) return false;
        if (from->dims[d] == to->dims[d]) {
            for (int i = first; i < end; i++) ranked.factors[ranked.count++] = cut.layout.factors[i];
        } else if (first == end) {
            return false;
        } else {
            ranked.factors[ranked.count++] = (Factor){to->dims[d], cut.layout.factors[end - 1].stride};
        }
    }
    *layout = layout_densify(&ranked);
    return true;
}
