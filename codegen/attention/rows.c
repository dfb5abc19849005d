/* How a tensor's rows lie in memory: in pages, in runs, and as boxes of the copy engine. */
#include "codegen/attention/attention.h"
#include "codegen/layout/place.h"

enum { MOST_VIEWS = 32, LEAST_BOX_ROWS = 8, MOST_BOX_ROWS = 64 };

bool has_whole_rows(const Layout *layout, const Shape *shape) {
    DimLayout dims;
    if (!layout_by_dim(layout, shape, &dims)) return false;
    if (shape->rank < 4 || shape->dims[3] == 1) return true;
    return dims.first[4] - dims.first[3] == 1 && dims.layout.factors[dims.first[3]].stride == 1;
}

/* The two layouts of a `take` itself. */
static bool pages_of_take(const Plan *plan, const Node *take, const Operand *source, Rows *rows) {
    const Shape *shape = &graph_arg(plan->graph, take, 0)->shape;
    int dim = take->attrs->dim;
    DimLayout dims;
    if (!layout_by_dim(&source->layout, shape, &dims) || dims.first[dim + 1] != dims.first[dim] + 1) return false;
    int64_t count = shape_elements(&graph_arg(plan->graph, take, 1)->shape);
    *rows = (Rows){rows->node,
                   source->node,
                   {.offset = source->layout.offset},
                   take->args[1],
                   .pages = shape->dims[dim],
                   .page_stride = dims.layout.factors[dims.first[dim]].stride};
    for (int f = 0; f < dims.layout.count; f++) {
        Factor factor = dims.layout.factors[f];
        layout_append(&rows->layout, f == dims.first[dim] ? (Factor){count, 0} : factor);
        layout_append(&rows->entries, f == dims.first[dim] ? (Factor){count, 1} : (Factor){factor.size, 0});
    }
    return true;
}

/* The innermost factor of a dim. */
static Factor last_factor(const DimLayout *dims, int dim) {
    return dims->first[dim + 1] > dims->first[dim] ? dims->layout.factors[dims->first[dim + 1] - 1] : (Factor){1, 0};
}

/* How many neighbours along a dim share an entry of the table. */
static int64_t sharing_an_entry(const DimLayout *entries, int dim) {
    return last_factor(entries, dim).stride ? 1 : last_factor(entries, dim).size;
}

bool find_pages(const Plan *plan, int use, Rows *rows) {
    const Node *views[MOST_VIEWS], *above = plan_node(plan, use);
    const Shape *shape = &above->shape;
    int count = 0;
    for (; count < MOST_VIEWS && node_class(above) == CLASS_VIEW; above = graph_arg(plan->graph, above, 0))
        views[count++] = above;
    Operand places[MAX_PLACES];
    Rows found = {.node = use};
    if (above->op != OP_TAKE || !find_places(plan, above->args[0], places) ||
        !pages_of_take(plan, above, places, &found))
        return false;
    while (count--)
        if (!layout_through_view(plan->graph, views[count], &found.layout) ||
            !layout_through_view(plan->graph, views[count], &found.entries))
            return false;
    DimLayout entries;
    if (!has_whole_rows(&found.layout, shape) || !layout_by_dim(&found.entries, shape, &entries) ||
        sharing_an_entry(&entries, 3) != shape->dims[3])
        return false;
    *rows = found;
    return true;
}

bool rows_are_aligned(const Plan *plan, const Rows *rows) {
    const Node *node = plan_node(plan, rows->node);
    DimLayout dims;
    layout_by_dim(&rows->layout, &node->shape, &dims);
    int64_t moves = rows->layout.offset | node->shape.dims[3] | rows->page_stride;
    for (int f = 0; f < dims.first[3]; f++) moves |= dims.layout.factors[f].stride;
    return moves * dtype_bytes(node->dtype) % 16 == 0;
}

int64_t run_of_rows(const Plan *plan, const Rows *rows, int64_t *pitch) {
    const Shape *shape = &plan_node(plan, rows->node)->shape;
    DimLayout dims;
    layout_by_dim(&rows->layout, shape, &dims);
    int64_t run = last_factor(&dims, 2).size;
    *pitch = last_factor(&dims, 2).stride;
    if (rows->table != NO_NODE && layout_by_dim(&rows->entries, shape, &dims))
        run = gcd64(run, sharing_an_entry(&dims, 2));
    return run == shape->dims[2] ? round_up(run, MOST_BOX_ROWS) : run;
}

bool find_boxes(const Plan *plan, const Rows *rows, Boxes *boxes) {
    const Shape *shape = &plan_node(plan, rows->node)->shape;
    DimLayout dims;
    layout_by_dim(&rows->layout, shape, &dims);
    int64_t pitch, unit = 0, run = run_of_rows(plan, rows, &pitch);
    int outer_factors = dims.first[3] - (shape->dims[2] > 1);
    const Factor *factors = dims.layout.factors;
    for (int f = 0; f < outer_factors; f++) unit = gcd64(unit, factors[f].stride);
    *boxes = (Boxes){(int)gcd64(run, MOST_BOX_ROWS),
                     {shape->dims[3], last_factor(&dims, 2).size, 1, max64(rows->pages, 1)},
                     .strides = {pitch, unit, rows->page_stride}};
    for (int f = 0; f < dims.layout.count; f++) {
        Factor factor = {factors[f].size, f < outer_factors && unit ? factors[f].stride / unit : 0};
        layout_append(&boxes->outer, factor);
        boxes->sizes[2] += (factor.size - 1) * factor.stride;
    }
    for (int d = 1; d < 4; d++)
        if (boxes->sizes[d] > 1 && (boxes->strides[d - 1] < shape->dims[3] ||
                                    boxes->strides[d - 1] >= MAX_ELEMENTS / 2 || boxes->sizes[d] > INT32_MAX))
            return false;
    return boxes->box_rows >= LEAST_BOX_ROWS;
}
