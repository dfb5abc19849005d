/* Which values are computed once, as statements of a nest, and which again wherever they are needed.
 *
 * Reductions and stored values are statements. So is a value with several users, unless reading its sources again moves
 * fewer bytes than writing it and reading it back. A statement that ends up beside all its users is never stored, so a
 * needless one costs nothing. */
#include "codegen/fuse/nest.h"

enum {
    MAX_SOURCES = 7,     /* of a value that stays inline; an op has at most as many operands */
    MAX_READS = 16,      /* of one statement */
    MAX_OPERATIONS = 96, /* also bounds the recursion that builds a body */
    MAX_INDEX_COPIES = 64,
    MAX_UNROLLED = 16,
    MAX_UNROLLED_SLOTS = 64,
    DEAR_INSTRUCTIONS = 16,
    MANY_REPEATS = 8,
};

/* What computing a value inline takes. */
typedef struct {
    int operations, instructions, source_count;
    int sources[MAX_SOURCES];
    int index_copies; /* each reshape may use its index once for every dim, so a chain of them multiplies */
} Work;

static int64_t reduced_elements(const Plan *plan, const Node *node) {
    return shape_elements(&graph_arg(plan->graph, node, 0)->shape) / shape_elements(&node->shape);
}

/* A short reduction across memory, such as the sum of a scatter's slots, is elementwise work. */
static bool should_unroll(const Plan *plan, const Node *node) {
    const Node *x = graph_arg(plan->graph, node, 0);
    int64_t count = reduced_elements(plan, node);
    DimLayout dims;
    if (count == 1) return true;
    if (count > (x->op == OP_ALL_TO_ALL ? MAX_UNROLLED_SLOTS : MAX_UNROLLED)) return false;
    if (!layout_by_dim(plan->values[node->args[0]].layout, &x->shape, &dims)) return false;
    for (int d = 0; d < x->shape.rank && shape_elements(&node->shape) > 1; d++)
        for (int f = dims.first[d]; f < dims.first[d + 1]; f++)
            if (node->attrs->dims >> d & 1 && dims.layout.factors[f].stride == 1) return false;
    return true;
}

bool is_whole_reduction(const Plan *plan, int node) {
    return node_class(plan_node(plan, node)) == CLASS_REDUCTION && !plan->values[node].unrolled;
}

int second_result(const Plan *plan, int node) {
    return plan->values[node].second ? plan->values[node].second : NO_NODE;
}

/* How many dims of its operand a reshape joins or cuts, or else 1. */
static int dims_changed(const Plan *plan, const Node *node) {
    if (node->op != OP_RESHAPE) return 1;
    const Shape *from = &graph_arg(plan->graph, node, 0)->shape;
    int changed = 0, at = 0;
    int64_t new_outer = 1, outer = 1;
    for (int d = 0; d < from->rank; outer *= from->dims[d++]) {
        while (at < node->shape.rank && (new_outer < outer || node->shape.dims[at] == 1))
            new_outer *= node->shape.dims[at++];
        changed += from->dims[d] > 1 && (new_outer != outer || node->shape.dims[at] != from->dims[d]);
    }
    return (int)max64(changed, 1);
}

/* Returns how many distinct sources the operands have, which may be more than `work` keeps. */
static int gather_work(const Plan *plan, const Work *works, const Node *node, Work *work) {
    int sources[MAX_SOURCES * MAX_SOURCES], count = 0;
    *work = (Work){.operations = 1, .instructions = op_table[node->op].cost, .index_copies = 1};
    for (int a = 0; a < node->arg_count; a++) {
        int arg = node->args[a];
        const Work *above = plan->values[arg].made == MADE_INLINE ? &works[arg] : &(Work){1, 0, 1, {arg}, 1};
        work->operations += above->operations;
        work->instructions += above->instructions;
        work->index_copies = (int)max64(work->index_copies, above->index_copies * (int64_t)dims_changed(plan, node));
        for (int s = 0; s < above->source_count; s++) {
            int known = 0;
            while (known < count && sources[known] != above->sources[s]) known++;
            if (known == count) sources[count++] = above->sources[s];
        }
    }
    work->source_count = (int)min64(count, MAX_SOURCES);
    for (int s = 0; s < work->source_count; s++) work->sources[s] = sources[s];
    return count;
}

static bool is_cheaper_stored(const Plan *plan, const Node *node, const Work *work) {
    int64_t bytes = 0;
    for (int s = 0; s < work->source_count; s++) bytes += node_bytes(plan_node(plan, work->sources[s]));
    return bytes >= 2 * node_bytes(node);
}

/* Such as the cosines that all heads share. What a whole row shares is computed once for it anyway. */
static bool is_dear_to_broadcast(const Plan *plan, const Node *node, const Node *operand, const Work *work) {
    const Target *target = plan->target;
    int64_t elements = shape_elements(&node->shape);
    if ((node_class(node) != CLASS_ELEMENTWISE && node->op != OP_EXPAND) || work->instructions < DEAR_INSTRUCTIONS ||
        !operand->shape.rank || operand->shape.dims[operand->shape.rank - 1] == 1)
        return false;
    return elements >= MANY_REPEATS * shape_elements(&operand->shape) && node_bytes(operand) <= target->l2_bytes / 4 &&
           elements * work->instructions > max64(1, target->launch_ns) * target->f32_gflops;
}

/* An exp may be quick if it is a 16-bit value. So may one of a difference, as in a softmax, if only sums and products
 * lie between it and such values. */
static void mark_quick_exps(Plan *plan, Arena *scratch) {
    const Graph *graph = plan->graph;
    bool *shows_bits = arena_array(scratch, bool, graph->nodes.count);
    FOR_EACH (port, graph->outputs) shows_bits[port->node] = true;
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph_node(graph, i);
        bool is_narrow = dtype_is_half(node->dtype) || dtype_is_fp8(node->dtype);
        bool passes_on = op_table[node->op].linear && dtype_is_float(node->dtype);
        for (int a = 0; a < node->arg_count; a++)
            shows_bits[node->args[a]] |= !passes_on || (shows_bits[i] && !is_narrow);
        plan->values[i].quick =
            node->op == OP_EXP && (is_narrow || (!shows_bits[i] && graph_arg(graph, node, 0)->op == OP_SUB));
    }
}

static void mark_rounded(Plan *plan, const Node *node) {
    bool compares = node->op == OP_MAX || node->op == OP_MIN || node->op == OP_ARGMAX || node->op == OP_ORDER ||
                    node->op == OP_CUMMAX || node->op == OP_CUMMIN ||
                    (node_class(node) == CLASS_ELEMENTWISE && node->dtype == DT_BOOL);
    for (int a = 0; compares && a < node->arg_count; a++) plan->values[node->args[a]].rounded = true;
}

/* Users are counted through views, and a value that is compared has one result however it is reached. */
static bool *find_shared(Plan *plan) {
    bool *shared = arena_array(plan->arena, bool, plan->graph->nodes.count);
    for (int i = plan->graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = plan_node(plan, i);
        shared[i] |= plan->values[i].users > 1;
        mark_rounded(plan, node);
        if (node_class(node) != CLASS_VIEW) continue;
        shared[node->args[0]] |= shared[i] && plan->values[i].made == MADE_INLINE;
        plan->values[node->args[0]].rounded |= plan->values[i].rounded;
    }
    return shared;
}

static void make_statement(Plan *plan, int node) {
    if (plan->values[node].made == MADE_INLINE) plan->values[node].made = MADE_IN_KERNEL;
}

static bool must_be_statement(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Value *value = &plan->values[index];
    if (node->op == OP_RESULT && is_whole_reduction(plan, node->args[0])) return true;
    if (node->op == OP_ACCUMULATE || node->op == OP_COLLECT) {
        if (!value->buffer) plan_give_buffer(plan, index);
        return value->alone = true;
    }
    bool computes = node_class(node) != CLASS_VIEW && node_class(node) != CLASS_SOURCE && node->op != OP_RESULT;
    return is_whole_reduction(plan, index) || (plan->options.unoptimised && computes);
}

static bool is_read_ahead(const Plan *plan, int node) {
    int buffer = plan->values[node].buffer;
    return replaces_input(plan, buffer) && plan->read_ahead[plan_buffer(plan, buffer)->argument];
}

/* What is picked from a table before its update, or goes into that update, is stored while the table is still whole. */
static void read_ahead(Plan *plan, const Work *works, int index) {
    const Node *node = plan_node(plan, index);
    Value *value = &plan->values[index];
    bool picks = node->op == OP_TAKE || node->op == OP_GATHER || node->op == OP_DYNAMIC_SLICE;
    int table = picks ? view_root(plan->graph, node->args[0]) : NO_NODE;
    bool will_change = picks && is_read_ahead(plan, table) && plan->values[table].lent_by == NO_NODE;
    if (will_change && value->made == MADE_INLINE) {
        make_statement(plan, index);
        value->alone = true;
    }
    for (int a = 1; value->updates && is_read_ahead(plan, index) && a < node->arg_count; a++)
        FOR_EACH_OF (source, works[node->args[a]].sources, works[node->args[a]].source_count)
            if (plan->values[*source].buffer == value->buffer) make_statement(plan, node->args[a]);
}

bool choose_statements(Plan *plan) {
    const Graph *graph = plan->graph;
    const bool *shared = find_shared(plan);
    Arena scratch = {0};
    Work *works = arena_array(&scratch, Work, graph->nodes.count);
    mark_quick_exps(plan, &scratch);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        Value *value = &plan->values[i];
        if ((value->made != MADE_INLINE && value->made != MADE_IN_KERNEL) || value->over_peers) continue;
        value->unrolled = node_class(node) == CLASS_REDUCTION && should_unroll(plan, node);
        if (must_be_statement(plan, i)) make_statement(plan, i);
        read_ahead(plan, works, i);

        for (int a = 0; a < node->arg_count; a++)
            if (is_dear_to_broadcast(plan, node, graph_arg(graph, node, a), &works[node->args[a]]))
                make_statement(plan, node->args[a]);

        /* The second result of an unrolled reduction is computed from the same operands. */
        const Node *computed = node->op == OP_RESULT ? graph_arg(graph, node, 0) : node;
        bool unrolled = node->op == OP_RESULT ? plan->values[node->args[0]].unrolled : value->unrolled;
        int64_t repeats = unrolled ? reduced_elements(plan, computed) : 1;
        int sources = gather_work(plan, works, computed, &works[i]);
        if (sources > MAX_READS || (repeats > 1 && works[i].operations * repeats > 4 * (int64_t)MAX_OPERATIONS)) {
            for (int a = 0; a < computed->arg_count; a++) make_statement(plan, computed->args[a]);
            sources = gather_work(plan, works, computed, &works[i]);
        }
        works[i].operations *= (int)repeats;
        bool worth_storing = shared[i] && node_class(node) != CLASS_VIEW && is_cheaper_stored(plan, node, &works[i]);
        bool too_long = works[i].operations > MAX_OPERATIONS || works[i].index_copies > MAX_INDEX_COPIES;
        if (worth_storing || sources > MAX_SOURCES || too_long) make_statement(plan, i);
    }
    arena_free(&scratch);
    return true;
}
