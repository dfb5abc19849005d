/* Layouts through chains of random views, held against the place of each element. */
#include "codegen/layout/strides.h"
#include "ir/format/read.h"
#include "lib/random.h"
#include "lib/test.h"

static uint64_t random_state;
static int below(int64_t limit) { return (int)random_below(&random_state, limit); }

static int64_t place_of(const Layout *layout, int64_t element) {
    int64_t place = layout->offset;
    for (int f = layout->count - 1; f >= 0; element /= layout->factors[f--].size)
        place += element % layout->factors[f].size * layout->factors[f].stride;
    return place;
}

/* The element of a view's operand that one of its own elements shows. */
static int64_t source_of(const Node *view, const Shape *from, int64_t element) {
    if (view->op == OP_RESHAPE) return element;
    int64_t at[MAX_DIMS] = {0}, source = 0;
    for (int d = view->shape.rank - 1; d >= 0; element /= view->shape.dims[d--]) {
        int64_t i = element % view->shape.dims[d];
        int to = view->op == OP_TRANSPOSE ? view->attrs->perm[d] : d - (view->shape.rank - from->rank);
        if (view->op == OP_SLICE && d == view->attrs->dim) i = view->attrs->start + i * view->attrs->step;
        if (to >= 0) at[to] = i % from->dims[to];
    }
    for (int d = 0; d < from->rank; d++) source = source * from->dims[d] + at[d];
    return source;
}

static const char *draw_view(Arena *arena, const Shape *shape) {
    Shape other = *shape;
    int dim = below(shape->rank), kind = below(4), start = below(shape->dims[dim]);
    if (kind == 0) {
        for (int d = 0; d < other.rank; d++) {
            int swapped = below(d + 1);
            other.dims[d] = other.dims[swapped];
            other.dims[swapped] = d;
        }
        return arena_printf(arena, "transpose, perm: %s", shape_text(arena, &other));
    }
    if (kind == 1) return arena_printf(arena, "slice, dim: %d, start: %d, step: %d", dim, start, 1 + below(2));
    if (kind == 2) {
        if (other.dims[dim] == 1) other.dims[dim] = 3;
        return arena_printf(arena, "expand, shape: %s", shape_text(arena, &other));
    }
    int64_t left = shape_elements(shape);
    other.rank = 2 + below(3);
    for (int d = 0; d < other.rank; left /= other.dims[d++])
        for (other.dims[d] = d + 1 < other.rank ? 1 + below(6) : left; left % other.dims[d];) other.dims[d]--;
    return arena_printf(arena, "reshape, shape: %s", shape_text(arena, &other));
}

static void check_densified(const Layout *layout, int64_t elements, Arena *arena) {
    Layout dense = layout_densify(layout);
    bool *taken = arena_array(arena, bool, elements);
    int64_t last = 0;
    for (int64_t e = 0; e < elements; e++) {
        int64_t place = place_of(&dense, e);
        if (!CHECK(place < elements && !taken[place])) return;
        taken[place] = true;
        last = max64(last, place_of(layout, e));
    }
    CHECK(layout_is_dense(&dense));
    CHECK_EQ(layout_span(layout), last + 1);
}

/* Returns whether strides could express the view, and then moves on to it. */
static bool check_view(Arena *arena, Shape *shape, Layout *layout) {
    const char *text = arena_printf(
        arena, "inputs: [{name: x, dtype: f32, shape: %s}]\nnodes: [{name: y, args: [x], op: %s}]\noutputs: [y]",
        shape_text(arena, shape), draw_view(arena, shape));
    Diag diag = {.file = "view", .messages = {.arena = arena}};
    const Graph *graph = read_graph(arena, text, strlen(text), NULL, &diag);
    const Node *view = graph_node(graph, graph->outputs.items[0].node);
    Layout after = *layout;
    if (!layout_through_view(graph, view, &after)) return false;
    for (int64_t e = 0; e < shape_elements(&view->shape); e++)
        if (!CHECK_EQ(place_of(&after, e), place_of(layout, source_of(view, shape, e)))) return fputs(text, stderr) < 0;
    Layout back = after;
    if (is_reordering(view) && layout_before_view(view, &back)) CHECK(layout_equal(&back, layout));
    check_densified(&after, shape_elements(&view->shape), arena);
    *shape = view->shape;
    *layout = after;
    return true;
}

static void views_keep_each_element_in_its_place(void) {
    int expressed = 0;
    for (int chain = 0; chain < 500 && !test_failed_checks; chain++) {
        Arena arena = {0};
        Shape shape = {3, {6, 4, 12}};
        Layout layout = layout_from_strides(&shape, chain % 2 ? (int64_t[]){48, 12, 1} : (int64_t[]){2, 200, 13});
        for (int i = 0; i < 6; i++) expressed += check_view(&arena, &shape, &layout);
        arena_free(&arena);
    }
    CHECK(expressed > 2000);
}

static void slots_hold_whole_blocks(void) {
    Layout block = layout_from_strides(&(Shape){2, {2, 3}}, (int64_t[]){1, 2}), slots = layout_in_slots(&block, 4, 6),
           inner;
    for (int e = 0; e < 24; e++) CHECK_EQ(place_of(&slots, e), e / 6 * 6 + place_of(&block, e % 6));
    CHECK(layout_of_slot(&slots, 4, 6, &inner) && layout_equal(&inner, &block));
    CHECK(layout_resize(&block, &(Shape){2, {2, 3}}, &(Shape){2, {5, 3}}) && place_of(&block, 1) == 5);
}

int main(void) {
    RUN(views_keep_each_element_in_its_place);
    RUN(slots_hold_whole_blocks);
    return test_summary();
}
