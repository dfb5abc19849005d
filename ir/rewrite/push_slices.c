/* Computes only the rows that are wanted. Where all the users of a value take one slice of it, and that is at most
 * half, its node works on slices of its operands instead, and so on upwards:
 *     slice(linear(norm(x), w), rows)  =>  linear(norm(slice(x, rows)), w)
 * Several slices go up together towards a concat, which they take apart again, as with packed weights. They also do
 * if they keep only a few of a product's rows, and so does a take, or a gather with rows for each sequence. */
#include "ir/build.h"
#include "ir/passes.h"
#include "ir/propagate/digits.h"

enum { MAX_WINDOWS = 4, WHOLE = -1 };
/* "A few" is one in so many. And a product of so many rows takes longer than reading its weights once more. */
enum { FEW = 16, ROWS_A_WINDOW = 512 };

typedef struct {
    int count; /* or WHOLE */
    Window *windows;
    int *made; /* if the node is computed for each window, and not whole */
} Wanted;

typedef struct {
    const Graph *graph;
    Arena scratch;
    Rule *rules;            /* made when first needed */
    uint32_t *seams;        /* by node: the dims that come from a concat's */
    uint32_t *product_dims; /* likewise, from a matmul's */
    bool *is_early;         /* a scalar or an index that is computed from such inputs, and so can go before all else */
    bool picks_few;         /* some node does, so `product_dims` is worth its time */
    Wanted *wanted;
    Builder b;
    int *map;
} Pusher;

static const Rule *rule_at(Pusher *p, int index) {
    if (!p->rules[index].dims) p->rules[index] = rule_of(&p->scratch, p->graph, graph_node(p->graph, index), false);
    return &p->rules[index];
}

/* The result's dims that these of an operand become. */
static uint32_t dims_from(Pusher *p, int index, int operand, uint32_t dims, bool outermost) {
    const Node *node = graph_node(p->graph, index);
    uint32_t found = 0;
    for (; dims; dims &= dims - 1) {
        const Rule *rule = rule_at(p, index);
        int factor = rule->dims[operand][__builtin_ctz(dims)].factor;
        for (int d = 0; d < node->shape.rank && factor != NO_FACTOR; d++)
            found |=
                (uint32_t)(rule->dims[RESULT][d].factor == factor && (rule->dims[RESULT][d].outermost || !outermost))
                << d;
    }
    return found;
}

static bool is_scalar_or_index(const Pusher *p, const Node *node) {
    return !node->shape.rank || (p->picks_few && !dtype_is_float(node->dtype));
}

static bool picks_few(const Graph *graph, const Node *node) {
    return (node->op == OP_TAKE || node->op == OP_GATHER || node->op == OP_SLICE) && !graph->pipeline.enabled &&
           shape_elements(&node->shape) <= shape_elements(&graph_arg(graph, node, 0)->shape) / FEW;
}

static void survey(Pusher *p) {
    FOR_EACH (node, p->graph->nodes) p->picks_few |= picks_few(p->graph, node);
    for (int i = 0; i < p->graph->nodes.count; i++) {
        const Node *node = graph_node(p->graph, i);
        p->is_early[i] = node->op == OP_INPUT || is_scalar_or_index(p, node);
        for (int k = 0; k < node->arg_count; k++) {
            p->is_early[i] &= p->is_early[node->args[k]] && is_scalar_or_index(p, graph_arg(p->graph, node, k));
            p->seams[i] |= dims_from(p, i, k, p->seams[node->args[k]], true);
            if (p->picks_few && !is_update(node))
                p->product_dims[i] |= dims_from(p, i, k, p->product_dims[node->args[k]], false);
        }
        if (op_table[node->op].class == CLASS_CONTRACTION) p->product_dims[i] = (1u << node->shape.rank) - 1;
        if (node->op == OP_CONCAT) p->seams[i] |= 1u << node->attrs->dim;
    }
}

static bool same_digits(const Digits *a, const Digits *b) {
    return a->dim == b->dim && a->inner == b->inner && a->size == b->size;
}

static int find_window(const Wanted *wanted, const Window *w) {
    for (int i = 0; i < wanted->count; i++) {
        const Window *known = &wanted->windows[i];
        if (same_digits(&known->digits, &w->digits) && same_digits(&known->batch, &w->batch) &&
            known->batching == w->batching && known->start == w->start && known->step == w->step &&
            known->count == w->count && known->dynamic_start == w->dynamic_start && known->is_listed == w->is_listed)
            return i;
    }
    return -1;
}

static void want(Pusher *p, int value, const Window *window) {
    Wanted *wanted = &p->wanted[value];
    if (wanted->count == WHOLE || (window->digits.dim != NO_DIM && find_window(wanted, window) >= 0)) return;
    if (window->digits.dim == NO_DIM || wanted->count == MAX_WINDOWS) {
        wanted->count = WHOLE;
        return;
    }
    if (!wanted->count) wanted->windows = arena_array(&p->scratch, Window, MAX_WINDOWS);
    wanted->windows[wanted->count++] = *window;
}

/* A gather picks rows if its indices differ along at most one other dim. */
static Window gathered_window(const Graph *graph, const Node *gather) {
    int dim = gather->attrs->dim, indices = gather->args[1];
    if (graph_node(graph, indices)->op == OP_EXPAND) indices = graph_node(graph, indices)->args[0];
    Shape shape = graph_node(graph, indices)->shape;
    while (shape.rank < gather->shape.rank) shape = shape_insert(shape, 0, 1);
    Window window = {
        {dim, 1, graph_arg(graph, gather, 0)->shape.dims[dim]}, .step = 1, shape.dims[dim], indices, .is_listed = true};
    for (int d = 0; d < shape.rank; d++) {
        if (d == dim || shape.dims[d] == 1) continue;
        if (window.batch.size || shape.rank + 4 > MAX_DIMS) return (Window){.digits.dim = NO_DIM};
        window.batch = (Digits){d, 1, shape.dims[d]};
        window.batching = d < dim ? LISTS_BY_ROWS : LISTS_BY_COLUMNS;
    }
    return window.count == gather->shape.dims[dim] ? window : (Window){.digits.dim = NO_DIM};
}

/* What a node that is computed whole reads of an operand. */
static Window own_window(const Pusher *p, int index, int operand) {
    const Node *node = graph_node(p->graph, index);
    const Attrs *attrs = node->attrs;
    bool is_dynamic = node->op == OP_DYNAMIC_SLICE && !operand && p->is_early[node->args[1]];
    bool is_listed = (node->op == OP_TAKE || node->op == OP_GATHER) && !operand && p->is_early[node->args[1]] &&
                     picks_few(p->graph, node) && p->product_dims[node->args[0]] >> attrs->dim & 1;
    if (node->op != OP_SLICE && !is_dynamic && !is_listed) return (Window){.digits.dim = NO_DIM};
    if (node->op == OP_GATHER) return gathered_window(p->graph, node);
    return (Window){{attrs->dim, 1, graph_arg(p->graph, node, 0)->shape.dims[attrs->dim]},
                    attrs->start,
                    node->op == OP_SLICE ? attrs->step : 1,
                    is_listed ? shape_elements(&graph_arg(p->graph, node, 1)->shape) : node->shape.dims[attrs->dim],
                    node->op == OP_SLICE ? NO_NODE : node->args[1],
                    .is_listed = is_listed};
}

static bool digits_above(Pusher *p, int index, const Digits *digits, int operand, Digits *above) {
    const Node *node = graph_node(p->graph, index);
    const Rule *rule = rule_at(p, index);
    return factor_of_digits(node, rule, RESULT, digits) != NO_FACTOR &&
           follow_digits(p->graph, node, rule, RESULT, digits, operand, above);
}

/* A take's digits may be two dims above a reshape, such as sequences and their tokens. */
static bool split_above(Pusher *p, int index, const Window *window, Window *above) {
    const Node *node = graph_node(p->graph, index);
    const Digits *whole = &window->digits;
    if (node->op != OP_RESHAPE || !window->is_listed || window->batch.size) return false;
    const Rule *rule = rule_at(p, index);
    int rank = graph_arg(p->graph, node, 0)->shape.rank;
    above->batching = JOINT_LIST;
    for (int d = 0; d < rank && rank + 4 <= MAX_DIMS; d++) {
        const DimUse *own = &rule->dims[RESULT][whole->dim], *use = &rule->dims[0][d];
        int64_t size =
            use->factor == own->factor && own->factor != NO_FACTOR ? use->inner / (own->inner * whole->inner) : 0;
        if (size < 2 || size >= whole->size || whole->size % size) continue;
        Digits minor = {whole->dim, whole->inner, size}, major = {whole->dim, whole->inner * size, whole->size / size};
        if (digits_above(p, index, &minor, 0, &above->digits) && digits_above(p, index, &major, 0, &above->batch))
            return true;
    }
    return false;
}

/* The same window of an operand. False if the node cannot work on it alone. */
static bool window_above(Pusher *p, int index, const Window *window, int operand, Window *above) {
    const Node *node = graph_node(p->graph, index);
    *above = *window;
    if (node->op == OP_RESULT) return true;
    if (!digits_above(p, index, &window->digits, operand, &above->digits)) return split_above(p, index, window, above);
    if (!window->batch.size) return true;
    if (!digits_above(p, index, &window->batch, operand, &above->batch)) return false;
    if (above->digits.dim == NO_DIM) return window->batching != JOINT_LIST || above->batch.dim == NO_DIM;
    return above->batch.dim != NO_DIM && graph_arg(p->graph, node, operand)->shape.rank + 4 <= MAX_DIMS;
}

/* How many values its indices choose among. */
static int64_t choices(const Window *window) {
    return window->digits.size * (window->batching == JOINT_LIST ? window->batch.size : 1);
}

static bool is_narrowed(Pusher *p, int index) {
    const Node *node = graph_node(p->graph, index);
    const Wanted *wanted = &p->wanted[index];
    if (wanted->count <= 0 || !node->arg_count || node->shape.rank + 2 > MAX_DIMS) return false;
    if (has_fixed_ranks(node)) return false;
    const Digits *digits = &wanted->windows[0].digits;
    int64_t rows = 0;
    FOR_EACH_OF (window, wanted->windows, wanted->count) {
        if (window->digits.dim != digits->dim || window->digits.size != digits->size) return false;
        if (p->is_early[index] && window->dynamic_start != NO_NODE) return false; /* it may come before that */
        rows += window->count;
        for (int k = 0; k < node->arg_count; k++)
            if (!window_above(p, index, window, k, &(Window){0})) return false;
    }
    if (wanted->count == 1) return 2 * rows <= choices(wanted->windows);
    if (p->product_dims[index] >> digits->dim & 1 && FEW * rows <= digits->size &&
        digits->size >= (int64_t)ROWS_A_WINDOW * wanted->count)
        return true;
    return rows <= digits->size && p->seams[index] >> digits->dim & 1;
}

static bool find_windows(Pusher *p) {
    bool any = false;
    FOR_EACH (port, p->graph->outputs) p->wanted[port->node].count = WHOLE;
    for (int i = p->graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph_node(p->graph, i);
        Wanted *wanted = &p->wanted[i];
        if (is_narrowed(p, i)) wanted->made = arena_array(&p->scratch, int, wanted->count);
        any |= wanted->made != NULL;
        for (int k = 0; k < node->arg_count; k++) {
            Window above = own_window(p, i, k);
            if (!wanted->made) want(p, node->args[k], &above);
            for (int w = 0; wanted->made && w < wanted->count; w++) {
                window_above(p, i, &wanted->windows[w], k, &above);
                want(p, node->args[k], &above);
            }
        }
    }
    return any;
}

static int value_within(Pusher *p, int value, const Window *window) {
    const Wanted *wanted = &p->wanted[value];
    if (wanted->made) return wanted->made[find_window(wanted, window)];
    Window mapped = *window;
    if (window->digits.dim != NO_DIM && window->dynamic_start != NO_NODE)
        mapped.dynamic_start = p->map[window->dynamic_start];
    return build_window(&p->b, p->map[value], &mapped);
}

static int narrowed(Pusher *p, int index, const Window *window) {
    Node node = *graph_node(p->graph, index);
    int *args = arena_array(&p->scratch, int, node.arg_count);
    for (int k = 0; k < node.arg_count; k++) {
        Window above;
        window_above(p, index, window, k, &above);
        args[k] = value_within(p, node.args[k], &above);
    }
    node.args = args;
    node.shape = shape_within(node.shape, window);
    return graph_add(p->b.graph, node);
}

/* An index that is outside gives zeros, and not what the nodes above make of zeros. */
static int taken(Pusher *p, const Node *take, const Window *window) {
    Builder *b = &p->b;
    int rows = value_within(p, take->args[0], window), indices = build_cast(b, p->map[take->args[1]], DT_I64);
    int dim = take->attrs->dim, places = build_iota(b, DT_I32, SHAPE(window->count), 0);
    places = take->op == OP_GATHER ? build_along(b, places, dim, take->shape.rank)
                                   : build_reshape(b, places, shape_of(b, indices));
    int inside = build_is_index(b, indices, window->digits.size);
    places = build_where(b, inside, places, build_integer(b, DT_I32, -1));
    return take->op == OP_GATHER ? build_gather(b, rows, places, dim) : build_take(b, rows, places, dim);
}

static void write_node(Pusher *p, int index) {
    const Node *node = graph_node(p->graph, index);
    Wanted *wanted = &p->wanted[index];
    p->b.origin = *node;
    /* A second result is narrow only if the first is. */
    if (node->op == OP_RESULT && !p->wanted[node->args[0]].made) wanted->made = NULL;
    for (int w = 0; wanted->made && w < wanted->count; w++) wanted->made[w] = narrowed(p, index, &wanted->windows[w]);
    if (wanted->made) return;
    Window own = own_window(p, index, 0);
    if (own.digits.dim == NO_DIM || (own.is_listed && !p->wanted[node->args[0]].made))
        p->map[index] = build_copy(&p->b, node, p->map);
    else
        p->map[index] = own.is_listed ? taken(p, node, &own) : value_within(p, node->args[0], &own);
}

Graph *push_slices(PassContext *context, const Graph *graph) {
    int count = graph->nodes.count;
    Pusher p = {.graph = graph};
    p.rules = arena_array(&p.scratch, Rule, count);
    p.seams = arena_array(&p.scratch, uint32_t, count);
    p.product_dims = arena_array(&p.scratch, uint32_t, count);
    p.is_early = arena_array(&p.scratch, bool, count);
    p.wanted = arena_array(&p.scratch, Wanted, count);
    p.map = arena_array(&p.scratch, int, count);
    survey(&p);
    if (find_windows(&p)) {
        p.b = build_begin(context->arena, graph);
        for (int round = 0; round < 2; round++)
            for (int i = 0; i < count; i++)
                if (p.is_early[i] == !round) write_node(&p, i);
        graph = simplify(context, build_end(&p.b, p.map));
    }
    arena_free(&p.scratch);
    return (Graph *)graph;
}
