/* Computes only the rows that are wanted. Where all the users of a value take one slice of it, and that is at most
 * half, its node works on slices of its operands instead, and so on upwards: slice(linear(norm(x), w), rows)  =>
 * linear(norm(slice(x, rows)), w) Several slices go up together only towards a concat, which they take apart again, as
 * with packed weights. */
#include "ir/build.h"
#include "ir/passes.h"
#include "ir/propagate/digits.h"

enum { MAX_WINDOWS = 4, WHOLE = -1 };

typedef struct {
    int count; /* or WHOLE */
    Window *windows;
    int *made; /* if the node is computed for each window, and not whole */
} Wanted;

typedef struct {
    const Graph *graph;
    Arena scratch;
    Rule *rules;     /* made when first needed */
    uint32_t *seams; /* by node: the dims that come from a concat's */
    bool *is_early;  /* a scalar that is computed from scalar inputs, and so can go before all else */
    Wanted *wanted;
    Builder b;
    int *map;
} Pusher;

static const Rule *rule_at(Pusher *p, int index) {
    if (!p->rules[index].dims) p->rules[index] = rule_of(&p->scratch, p->graph, graph_node(p->graph, index), false);
    return &p->rules[index];
}

static uint32_t seams_from(Pusher *p, int index, int operand) {
    const Node *node = graph_node(p->graph, index);
    uint32_t seams = 0;
    for (uint32_t dims = p->seams[node->args[operand]]; dims; dims &= dims - 1) {
        const Rule *rule = rule_at(p, index);
        int factor = rule->dims[operand][__builtin_ctz(dims)].factor;
        for (int d = 0; d < node->shape.rank && factor != NO_FACTOR; d++)
            seams |= (uint32_t)(rule->dims[RESULT][d].factor == factor && rule->dims[RESULT][d].outermost) << d;
    }
    return seams;
}

static void survey(Pusher *p) {
    for (int i = 0; i < p->graph->nodes.count; i++) {
        const Node *node = graph_node(p->graph, i);
        p->is_early[i] = node->op == OP_INPUT || !node->shape.rank;
        for (int k = 0; k < node->arg_count; k++) {
            p->is_early[i] &= p->is_early[node->args[k]] && !graph_arg(p->graph, node, k)->shape.rank;
            p->seams[i] |= seams_from(p, i, k);
        }
        if (node->op == OP_CONCAT) p->seams[i] |= 1u << node->attrs->dim;
    }
}

static int find_window(const Wanted *wanted, const Window *w) {
    for (int i = 0; i < wanted->count; i++) {
        const Window *known = &wanted->windows[i];
        if (known->digits.dim == w->digits.dim && known->digits.inner == w->digits.inner &&
            known->digits.size == w->digits.size && known->start == w->start && known->step == w->step &&
            known->count == w->count && known->dynamic_start == w->dynamic_start)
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

/* What a node that is computed whole reads of an operand. */
static Window own_window(const Pusher *p, int index, int operand) {
    const Node *node = graph_node(p->graph, index);
    const Attrs *attrs = node->attrs;
    bool is_dynamic = node->op == OP_DYNAMIC_SLICE && !operand && p->is_early[node->args[1]];
    if (node->op != OP_SLICE && !is_dynamic) return (Window){.digits.dim = NO_DIM};
    return (Window){{attrs->dim, 1, graph_arg(p->graph, node, 0)->shape.dims[attrs->dim]},
                    attrs->start,
                    is_dynamic ? 1 : attrs->step,
                    node->shape.dims[attrs->dim],
                    is_dynamic ? node->args[1] : NO_NODE,
                    false};
}

/* The same window of an operand. False if the node cannot work on it alone. */
static bool window_above(Pusher *p, int index, const Window *window, int operand, Window *above) {
    const Node *node = graph_node(p->graph, index);
    *above = *window;
    if (node->op == OP_RESULT) return true;
    const Rule *rule = rule_at(p, index);
    return factor_of_digits(node, rule, RESULT, &window->digits) != NO_FACTOR &&
           follow_digits(p->graph, node, rule, RESULT, &window->digits, operand, &above->digits);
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
        rows += window->count;
        for (int k = 0; k < node->arg_count; k++)
            if (!window_above(p, index, window, k, &(Window){0})) return false;
    }
    if (wanted->count == 1) return 2 * rows <= digits->size;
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

static void write_node(Pusher *p, int index) {
    const Node *node = graph_node(p->graph, index);
    Wanted *wanted = &p->wanted[index];
    p->b.origin = *node;
    /* A second result is narrow only if the first is. */
    if (node->op == OP_RESULT && !p->wanted[node->args[0]].made) wanted->made = NULL;
    for (int w = 0; wanted->made && w < wanted->count; w++) wanted->made[w] = narrowed(p, index, &wanted->windows[w]);
    if (wanted->made) return;
    Window own = own_window(p, index, 0);
    p->map[index] = own.digits.dim == NO_DIM ? build_copy(&p->b, node, p->map) : value_within(p, node->args[0], &own);
}

Graph *push_slices(PassContext *context, const Graph *graph) {
    int count = graph->nodes.count;
    Pusher p = {.graph = graph};
    p.rules = arena_array(&p.scratch, Rule, count);
    p.seams = arena_array(&p.scratch, uint32_t, count);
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
