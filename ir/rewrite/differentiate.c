/* Reverse-mode differentiation of core ops. A backward pass visits the ancestors of y, last first, and asks each one's
 * rule for its operands' gradients. It is made of core ops itself, so it can be differentiated again. */
#include "ir/rewrite/gradient.h"

#include <stdlib.h>

static Adjoint *adjoint(Differentiator *state, int node) {
    while (state->adjoints.count <= node) vec_push(state->scratch, &state->adjoints, (Adjoint){0});
    return &state->adjoints.items[node];
}

int stop_gradient(Differentiator *state, int x) {
    int fixed = build_identity(state->b, x);
    adjoint(state, fixed)->is_fixed = true;
    return fixed;
}

static GivenGradient *new_given(Differentiator *state, int node, int placeholder, int count) {
    GivenGradient *given = arena_new(state->scratch, GivenGradient);
    *given = (GivenGradient){placeholder, count, arena_array(state->scratch, int, count),
                             arena_array(state->scratch, int, count)};
    adjoint(state, node)->given = given;
    return given;
}

int with_gradient(Differentiator *state, int x, int placeholder, const int *pairs, int count) {
    int result = build_identity(state->b, x);
    GivenGradient *given = new_given(state, result, placeholder, count);
    for (int i = 0; i < count; i++) given->operands[i] = pairs[2 * i], given->gradients[i] = pairs[2 * i + 1];
    return result;
}

/* The values that a node's gradient goes on to. */
static IntVec sources(Differentiator *state, int index) {
    const Adjoint *entry = adjoint(state, index);
    const Node *node = graph_node(state->b->graph, index);
    if (entry->is_fixed) return (IntVec){0};
    return entry->given ? (IntVec){entry->given->operands, .count = entry->given->count}
                        : (IntVec){(int *)node->args, .count = node->arg_count};
}

static int compare_ints(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

static void reach(Differentiator *state, IntVec *found, int node) {
    Adjoint *entry = adjoint(state, node);
    if (entry->visit == state->visit || !dtype_is_float(dtype_of(state->b, node))) return;
    *entry = (Adjoint){state->visit, NO_NODE, NO_NODE, .is_fixed = entry->is_fixed, .given = entry->given};
    vec_push(state->scratch, found, node);
}

/* The float values from `earliest` on that y is computed from, in order. */
static IntVec ancestors(Differentiator *state, int y, int earliest) {
    IntVec found = {0};
    reach(state, &found, y);
    for (int i = 0; i < found.count; i++) {
        IntVec operands = sources(state, found.items[i]);
        FOR_EACH (operand, operands)
            if (*operand >= earliest) reach(state, &found, *operand);
    }
    if (found.count) qsort(found.items, (size_t)found.count, sizeof(int), compare_ints);
    return found;
}

bool is_active(Differentiator *state, int node) {
    const Adjoint *entry = adjoint(state, node);
    return entry->visit == state->visit && entry->active;
}

bool is_wanted(Differentiator *state, int node) { return adjoint(state, node)->wanted; }

static bool has_active_operand(Differentiator *state, int index) {
    IntVec operands = sources(state, index);
    FOR_EACH (operand, operands)
        if (is_active(state, *operand)) return true;
    return false;
}

static void work_behind(Builder *b, const Node *forward) {
    b->origin = *forward;
    b->origin.backward = true;
    b->origin.recompute = false;
    b->origin.instance = BACKWARD_INSTANCE;
}

/* Addends from one stage are added there, so that only their sum is sent down the pipeline. */
static int plus(Builder *b, int total, int addend) {
    if (total == NO_NODE) return addend;
    b->origin.stage = (int)min64(b->origin.stage, graph_node(b->graph, total)->stage);
    return build_binary(b, OP_ADD, total, addend);
}

void add_gradient(Differentiator *state, int node, int addend) {
    int *total = &adjoint(state, node)->gradient;
    *total = plus(state->b, *total, addend);
}

static bool refuse(Differentiator *state, const Node *asking, const Node *node) {
    error_at(state->diag, asking->pos, "this gradient would pass through '%s', but %s", node->name,
             node->op == OP_CONTRACT || op_table[node->op].class == CLASS_GROUPED
                 ? "the fp8 operands and the scales of scaled_matmul have no gradient"
             : node->op == OP_CALL ? "a call has no gradient of its own; give it an equivalent, or use with_gradient"
                                   : "fp8 values have no gradient");
    note_at(state->diag, node->pos, "'%s' is here; put a stop_gradient after it, or write its backward pass by hand",
            node->name);
    return false;
}

/* Copies the pattern with `d` for its placeholder. */
static void follow_given(Differentiator *state, int index, const GivenGradient *given, int d) {
    Builder *b = state->b;
    int first = given->placeholder, *copies = arena_array(state->scratch, int, index - first);
#define COPY_OF(node) ((node) >= first && copies[(node)-first] ? copies[(node)-first] : (node))
    copies[0] = d;
    for (int i = first + 1; i < index; i++) {
        Node node = *graph_node(b->graph, i);
        int *args = arena_array(state->scratch, int, node.arg_count);
        bool depends = false;
        for (int k = 0; k < node.arg_count; k++) depends |= (args[k] = COPY_OF(node.args[k])) != node.args[k];
        if (!depends) continue;
        node.args = args, node.backward = true, node.recompute = false, node.instance = BACKWARD_INSTANCE;
        int copy = copies[i - first] = graph_add(b->graph, node);
        Adjoint original = *adjoint(state, i);
        adjoint(state, copy)->is_fixed = original.is_fixed;
        if (!original.given) continue;
        GivenGradient *inner = new_given(state, copy, original.given->placeholder, original.given->count);
        for (int k = 0; k < inner->count; k++)
            inner->operands[k] = COPY_OF(original.given->operands[k]),
            inner->gradients[k] = COPY_OF(original.given->gradients[k]);
    }
    for (int k = 0; k < given->count; k++) {
        work_behind(b, graph_node(b->graph, index));
        if (is_active(state, given->operands[k])) add_gradient(state, given->operands[k], COPY_OF(given->gradients[k]));
    }
}

static bool step_back(Differentiator *state, const Node *asking, int index) {
    Builder *b = state->b;
    Adjoint own = *adjoint(state, index);
    if (own.gradient == NO_NODE && own.second == NO_NODE) return true;
    if (!has_active_operand(state, index)) return true;
    if (own.given) return follow_given(state, index, own.given, own.gradient), true;
    Derivation step = {b, index, *graph_node(b->graph, index), own.gradient, own.second, NO_NODE, .state = state};
    if (!has_gradient_rule(&step.node) || (step.node.op == OP_ATTEND && own.second != NO_NODE)) {
        state->needs_plain_attention = op_table[step.node.op].class == CLASS_ATTENTION;
        return state->needs_plain_attention ? false : refuse(state, asking, &step.node);
    }
    for (int k = 0; k < step.node.arg_count; k++) {
        int operand = step.node.args[k];
        if (!is_active(state, operand)) continue;
        if (dtype_is_fp8(dtype_of(b, operand))) return refuse(state, asking, graph_node(b->graph, operand));
        work_behind(b, &step.node);
        bool is_second = step.node.op == OP_RESULT;
        int addend = is_second ? step.d : operand_gradient(&step, k);
        if (addend == NO_NODE) continue;

        int *total = is_second ? &adjoint(state, operand)->second : &adjoint(state, operand)->gradient;
        *total = plus(b, *total, addend);
    }
    return true;
}

bool differentiate(Differentiator *state, int y, int dy, int *xs, int count) {
    Builder *b = state->b;
    Node asking = b->origin, result = *graph_node(b->graph, y);
    int earliest = y;
    for (int i = 0; i < count; i++) earliest = (int)min64(earliest, xs[i]);
    state->visit++;
    IntVec nodes = ancestors(state, y, earliest);
    for (int i = 0; i < count; i++) adjoint(state, xs[i])->active = adjoint(state, xs[i])->wanted = true;
    FOR_EACH (node, nodes)
        if (has_active_operand(state, *node)) adjoint(state, *node)->active = true;

    work_behind(b, &result);
    /* dy is constant in this pass, which adds nothing to its gradient. A later pass may go through it. */
    int seed = dy == NO_NODE ? build_fill(b, result.dtype, result.shape, (Scalar){.f = 1})
                             : build_expand(b, build_identity(b, dy), result.shape);
    adjoint(state, y)->gradient = seed;
    for (int i = nodes.count - 1; i >= 0; i--)
        if (!step_back(state, &asking, nodes.items[i])) return false;
    /* Gradients of gradients grow exponentially. */
    if (b->graph->nodes.count > state->most_nodes)
        return error_at(state->diag, asking.pos,
                        "the gradients up to '%s' need more than %d nodes, which is the limit for this graph",
                        asking.name, state->most_nodes);

    b->origin = asking;
    for (int i = 0; i < count; i++) {
        int found = is_active(state, xs[i]) ? adjoint(state, xs[i])->gradient : NO_NODE;
        xs[i] = found != NO_NODE ? found : build_zeros(b, dtype_of(b, xs[i]), shape_of(b, xs[i]));
    }
    return true;
}
