/* An update of one layer of a stack reaches us as three steps: the layer is sliced out, updated and written back. Where
 * the stack is overwritten in place, this makes them one update of the stack, which touches only its own elements:
 *     dynamic_update(stack, scatter(slice(stack, l), i, x), l)  =>  scatter(stack, l * rows + i, x)
 * For that the stack is viewed with its layers and the update's rows as one dim. A concat of all the layers is a way of
 * writing them back too. A stack of stacks takes one round for each level, the innermost first. */
#include "ir/build.h"
#include "ir/passes.h"

enum { MOST_VIEWS = 8, MOST_ROUNDS = 4, MOST_SKIPPED = 1024, AT_RUN_TIME = -1 };

typedef struct {
    int count, nodes[MOST_VIEWS]; /* the last first */
    int source;
} Views;

/* For an update that is to be lifted. */
typedef struct {
    int join;      /* the node that writes it back, or 0 */
    int64_t start; /* or AT_RUN_TIME */
} Lift;

static Views views_above(const Graph *graph, int node) {
    Views views = {.source = node};
    for (const Node *view; views.count < MOST_VIEWS; views.source = view->args[0]) {
        view = graph_node(graph, views.source);
        if (view->op != OP_RESHAPE && view->op != OP_TRANSPOSE) break;
        views.nodes[views.count++] = views.source;
    }
    return views;
}

static int transposes_in(const Graph *graph, const Views *views, const Node **transposes) {
    int count = 0;
    for (int i = 0; i < views->count; i++)
        if (graph_node(graph, views->nodes[i])->op == OP_TRANSPOSE)
            transposes[count++] = graph_node(graph, views->nodes[i]);
    return count;
}

/* Reshapes move no element, so only the transposes need to undo each other. */
static bool undoes(const Graph *graph, const Views *back, const Views *forth) {
    const Node *undoing[MOST_VIEWS], *done[MOST_VIEWS];
    int count = transposes_in(graph, back, undoing);
    if (count != transposes_in(graph, forth, done)) return false;
    for (int i = 0; i < count; i++) {
        const Node *second = undoing[i], *first = done[count - 1 - i];
        if (!shape_equal(&graph_arg(graph, second, 0)->shape, &first->shape)) return false;
        for (int d = 0; d < first->shape.rank; d++)
            if (first->attrs->perm[second->attrs->perm[d]] != d) return false;
    }
    return true;
}

/* The start of a dynamic_update, or AT_RUN_TIME if it is not a constant. */
static int64_t fixed_start(const Graph *graph, const Node *node) {
    const Node *start = node->op == OP_DYNAMIC_UPDATE ? graph_arg(graph, node, 2) : NULL;
    if (!start || start->op != OP_CONSTANT || start->attrs->values) return AT_RUN_TIME;
    int dim = node->attrs->dim;
    return max64(0, min64(start->attrs->value.i, node->shape.dims[dim] - graph_arg(graph, node, 1)->shape.dims[dim]));
}

/* The stack of which `layer` is the slice along `dim` that begins at `start`; else NO_NODE. */
static int stack_of(const Graph *graph, int layer, const Node *join, int64_t start, int64_t size) {
    const Node *slice = graph_node(graph, layer);
    int dim = join->attrs->dim;
    bool begins_there = start == AT_RUN_TIME
                            ? slice->op == OP_DYNAMIC_SLICE && slice->args[1] == join->args[2] && size == 1
                            : slice->op == OP_SLICE && slice->attrs->start == start && start % size == 0;
    bool fits = begins_there && slice->attrs->dim == dim && slice->shape.dims[dim] == size &&
                (size == 1 || slice->attrs->step == 1) && join->shape.dims[dim] % size == 0 &&
                shape_equal(&graph_arg(graph, slice, 0)->shape, &join->shape);
    return fits ? slice->args[0] : NO_NODE;
}

/* The same, for the value that `part` is an update of. */
static int updated_stack(const Graph *graph, int part, const Node *join, int64_t start, int *update) {
    Views back = views_above(graph, part);
    const Node *node = graph_node(graph, *update = back.source);
    if (!is_update(node) || node->stage != join->stage || node->section != join->section) return NO_NODE;
    if (adds_by_index(node) && dtype_is_half(node->dtype)) return NO_NODE; /* it may need a copy in f32 */
    Views forth = views_above(graph, node->args[0]);
    for (int i = 0; i < forth.count; i++)
        if (graph_node(graph, forth.nodes[i])->shape.rank > MAX_DIMS - 2) return NO_NODE;
    return join->shape.rank <= MAX_DIMS - 2 && undoes(graph, &back, &forth)
               ? stack_of(graph, forth.source, join, start, graph_node(graph, part)->shape.dims[join->attrs->dim])
               : NO_NODE;
}

/* The update that a dynamic_update writes back to where its layer came from; else NO_NODE. Other layers may have been
 * written in between, if all are constants. */
static int written_back(const Graph *graph, const Node *join) {
    if (join->op != OP_DYNAMIC_UPDATE) return NO_NODE;
    int64_t start = fixed_start(graph, join);
    int update, stack = updated_stack(graph, join->args[1], join, start, &update);
    if (stack == NO_NODE || join->args[0] > update) return NO_NODE;
    int dim = join->attrs->dim, base = join->args[0];
    for (int skipped = 0; base != stack; base = graph_node(graph, base)->args[0]) {
        const Node *other = graph_node(graph, base);
        int64_t at = fixed_start(graph, other);
        if (start == AT_RUN_TIME || at == AT_RUN_TIME || other->attrs->dim != dim || ++skipped > MOST_SKIPPED ||
            (at < start + graph_arg(graph, join, 1)->shape.dims[dim] &&
             start < at + graph_arg(graph, other, 1)->shape.dims[dim]))
            return NO_NODE;
    }
    return update;
}

/* If each operand is its own layer of the stack, updated or not. */
static void lift_concat(const Graph *graph, int join, int stack, Lift *lifts) {
    const Node *node = graph_node(graph, join);
    int dim = node->attrs->dim, update;
    for (int round = 0; round < 2; round++) {
        int64_t start = 0;
        for (int a = 0; a < node->arg_count; start += graph_arg(graph, node, a++)->shape.dims[dim]) {
            int own = updated_stack(graph, node->args[a], node, start, &update);
            if (own != NO_NODE && round) lifts[update] = (Lift){join, start};
            if (own == NO_NODE)
                own = stack_of(graph, node->args[a], node, start, graph_arg(graph, node, a)->shape.dims[dim]);
            if (own != stack) return;
        }
    }
}

static void lift_innermost(const Graph *graph, int join, Lift *lifts) {
    for (int update; (update = written_back(graph, graph_node(graph, join))) != NO_NODE; join = update)
        if (written_back(graph, graph_node(graph, update)) == NO_NODE)
            lifts[update] = (Lift){join, fixed_start(graph, graph_node(graph, join))};
}

static void find_lifts(const Graph *graph, const Port *output, Lift *lifts) {
    int top = views_above(graph, output->node).source, input = graph->inputs.items[output->alias].node, base = top;
    if (graph_node(graph, top)->op == OP_CONCAT) lift_concat(graph, top, input, lifts);
    while (is_update(graph_node(graph, base))) base = views_above(graph, graph_node(graph, base)->args[0]).source;
    for (int node = top; base == input && node != input;
         node = views_above(graph, graph_node(graph, node)->args[0]).source)
        lift_innermost(graph, node, lifts);
}

/* Makes a view again, of a value that has one more dim in front. */
static int with_layers(Builder *b, const Node *view, int x) {
    int8_t perm[MAX_DIMS] = {0};
    for (int d = 0; d < view->shape.rank; d++) perm[d + 1] = (int8_t)(view->attrs->perm[d] + 1);
    return view->op == OP_TRANSPOSE ? build_transpose(b, x, perm)
                                    : build_reshape(b, x, shape_insert(view->shape, 0, shape_of(b, x).dims[0]));
}

/* Undoes on x the views that lead from `source` to `viewed`. */
static int unviewed(Builder *b, int x, int viewed, int source) {
    for (; viewed != source; viewed = graph_node(b->graph, viewed)->args[0]) {
        Node view = *graph_node(b->graph, viewed);
        int8_t back[MAX_DIMS] = {0};
        for (int d = 0; d < view.shape.rank; d++) back[view.attrs->perm[d]] = (int8_t)d;
        x = view.op == OP_TRANSPOSE ? build_transpose(b, x, back) : build_reshape(b, x, shape_of(b, view.args[0]));
    }
    return x;
}

/* An index outside the layer is dropped, and a start is clamped to it. */
static int moved_index(Builder *b, const Node *update, int index, int layer, int64_t length) {
    int64_t rows = update->shape.dims[update->attrs->dim];
    index = build_cast(b, index, DT_I64);
    int first = build_with_integer(b, OP_MUL, layer, rows);
    if (update->op == OP_DYNAMIC_UPDATE) return build_binary(b, OP_ADD, build_clamp(b, index, 0, rows - length), first);
    int inside = build_is_index(b, index, rows);
    return build_where_else(b, inside, build_binary(b, OP_ADD, index, first), -1);
}

/* Returns the updated layer, and replaces the stack. */
static int lift(Builder *b, const Graph *graph, const Node *update, const Lift *how, const int *map, int *stack) {
    Views forth = views_above(graph, update->args[0]);
    const Node *slice = graph_node(graph, forth.source);
    int along = slice->attrs->dim, dim = update->attrs->dim, is_window = update->op == OP_DYNAMIC_UPDATE;
    int64_t size = slice->shape.dims[along], layers = shape_of(b, *stack).dims[along] / size;
    bool is_fixed = how->start != AT_RUN_TIME;
    int layer =
        is_fixed ? build_integer(b, DT_I64, how->start / size) : build_clamp(b, map[slice->args[1]], 0, layers - 1);
    int layered = build_move_dim(b, build_reshape(b, *stack, shape_insert(slice->shape, along, layers)), along, 0);
    for (int i = forth.count - 1; i >= 0; i--) layered = with_layers(b, graph_node(graph, forth.nodes[i]), layered);
    Shape merged = shape_with(update->shape, dim, layers * update->shape.dims[dim]);
    int args[3] = {build_reshape(b, build_move_dim(b, layered, 0, dim), merged), map[update->args[1]],
                   map[update->args[2]]};
    args[1 + is_window] =
        moved_index(b, update, args[1 + is_window], layer, is_window ? shape_of(b, args[1]).dims[dim] : 1);
    int updated = build_node(b, update->op, update->dtype, merged, 3, args, update->attrs);
    int back = unviewed(b, updated, args[0], layered);
    *stack = unviewed(b, back, layered, *stack);
    int own = is_fixed ? build_slice(b, back, 0, how->start / size, 1) : build_dynamic_slice(b, back, layer, 0, 1);
    return build_reshape(b, own, update->shape);
}

static Graph *lift_once(PassContext *context, const Graph *graph) {
    int count = graph->nodes.count;
    Lift *lifts = arena_array(context->arena, Lift, count);
    FOR_EACH (output, graph->outputs)
        if (output->alias >= 0) find_lifts(graph, output, lifts);
    int first = 0;
    while (first < count && !lifts[first].join) first++;
    if (first == count) return NULL;
    Builder b = build_begin(context->arena, graph);
    int *map = arena_array(context->arena, int, count);
    bool *joined = arena_array(context->arena, bool, count);
    for (int i = 0; i < count; i++) {
        const Node *node = graph_node(graph, i), *join = graph_node(graph, lifts[i].join);
        b.origin = *node;
        if (joined[i]) continue;
        if (!lifts[i].join) {
            map[i] = build_copy(&b, node, map);
            continue;
        }
        int sliced = graph_node(graph, views_above(graph, node->args[0]).source)->args[0];
        if (!joined[lifts[i].join]) map[lifts[i].join] = map[join->op == OP_CONCAT ? sliced : join->args[0]];
        joined[lifts[i].join] = true;
        map[i] = lift(&b, graph, node, &lifts[i], map, &map[lifts[i].join]);
    }
    return simplify(context, build_end(&b, map));
}

Graph *lift_updates(PassContext *context, const Graph *graph) {
    Graph *result = (Graph *)graph, *next;
    for (int round = 0; round < MOST_ROUNDS && !graph->pipeline.enabled && (next = lift_once(context, result)); round++)
        result = next;
    return result;
}
