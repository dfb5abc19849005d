/* Chooses the memory that a matmul reads and writes, and what it takes into its epilogue. An operand that a kernel
 * computes is written as the library needs it. One that is in memory already is used as it lies, unless a copy is
 * estimated to be quicker. */
#include "codegen/layout/place.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/matmul.h"

enum { MAX_EPILOGUE = 3, OPERAND_KINDS = 4 };

/* The operand of the matmul for each operand of the contraction. */
static const MatmulOperand operand_of_arg[OPERAND_KINDS] = {MM_A, MM_B, MM_SCALE_A, MM_SCALE_B};

typedef struct {
    MatmulProblem problem;
    Matmul matmul;
    int holders[MM_OPERANDS];
    int result;       /* the last node of the epilogue */
    bool accumulates; /* over microbatches */
    Site *site;
    int64_t ns; /* -1: it does not fit */
} Choice;

static bool is_better(const Choice *a, const Choice *b) { return a->ns >= 0 && (b->ns < 0 || a->ns < b->ns); }

static int64_t copy_ns(const Plan *plan, int node) {
    return plan->target->launch_ns + memory_ns(plan->target, 2 * node_bytes(plan_node(plan, node)));
}

static bool to_collective(const Plan *plan, int node, int collective, Layout *layout) {
    for (node = plan->values[node].last_user; node != collective; node = plan->values[node].last_user)
        if (!layout_through_view(plan->graph, plan_node(plan, node), layout)) return false;
    return true;
}

static bool from_collective(const Plan *plan, int node, int collective, Layout *layout) {
    for (int view = plan_node(plan, collective)->args[0]; view != node; view = plan_node(plan, view)->args[0])
        if (!layout_before_view(plan_node(plan, view), layout)) return false;
    return true;
}

static void fit(Choice *choice) { choice->ns = fit_matmul(&choice->problem, &choice->matmul); }

/* Writes the result as the collective after it sends it, and slot by slot if they are to overlap. */
static Choice fit_for_collective(const Plan *plan, const Choice *open, const Choice *natural, int collective) {
    Choice choice = *open;
    Layout *layout = &choice.problem.layouts[MM_D];
    *layout = natural->problem.layouts[MM_D];
    choice.ns = -1;
    if (!to_collective(plan, open->result, collective, layout))
        *layout = layout_row_major(shape_elements(&plan_node(plan, open->result)->shape));
    layout_for_collective(plan, collective, layout);
    if (!from_collective(plan, open->result, collective, layout)) return choice;
    choice.problem.free &= ~(1u << MM_D);
    Site *site = plan->values[collective].site;
    if (site && site->scatters && !open->site && !open->accumulates) {
        const Node *node = plan_node(plan, collective);
        Choice overlapped = choice;
        overlapped.site = site;
        overlapped.problem.slots = (int)node->shape.dims[0];
        overlapped.problem.slot_elements[MM_D] = shape_elements(&node->shape) / node->shape.dims[0];
        fit(&overlapped);
        if (overlapped.ns >= 0) return overlapped;
    }
    fit(&choice);
    return choice;
}

/* With the operands settled: the result goes straight to where it is needed, or else a copy follows. */
static Choice fit_result(const Plan *plan, const Choice *open) {
    const Value *result = &plan->values[open->result];
    int consumer = result->buffer ? NO_NODE : sole_consumer(plan, open->result);
    bool is_sent = consumer != NO_NODE && plan_node(plan, consumer)->arg_count == 1;
    Choice natural = *open, direct = *open;
    natural.problem.dense_result = is_sent;
    fit(&natural);
    if (result->buffer) {
        direct.problem.layouts[MM_D] = *result->layout;
        direct.problem.free &= ~(1u << MM_D);
        fit(&direct);
    } else if (is_sent && natural.ns >= 0) {
        direct = fit_for_collective(plan, open, &natural, consumer);
        if (direct.site && direct.site->scatters) return direct;
    } else {
        return natural;
    }
    if (natural.ns >= 0) natural.ns += copy_ns(plan, open->result);
    return is_better(&natural, &direct) ? natural : direct;
}

typedef struct {
    int count;
    Operand places[MAX_PLACES];
} Places;

/* Returns false if this place cannot serve; `place` is NULL for a buffer yet to be made. */
static bool set_operand(const Plan *plan, Choice *choice, int arg, const Operand *place) {
    const Node *node = plan_node(plan, choice->problem.node);
    MatmulOperand operand = operand_of_arg[arg];
    int use = node->args[arg];
    choice->problem.present |= 1u << operand;
    if (!place) {
        choice->problem.free |= 1u << operand;
        choice->problem.layouts[operand] = *plan->values[use].layout;
        return !choice->site || plan->values[view_root(plan->graph, use)].site != choice->site;
    }
    choice->holders[operand] = place->node;
    choice->problem.layouts[operand] = place->layout;
    if (choice->site && plan->values[view_root(plan->graph, use)].site == choice->site) {
        const Node *gather = plan_node(plan, place->node);
        if (gather->op != OP_ALL_GATHER) return false;
        choice->problem.slots = (int)gather->shape.dims[0];
        choice->problem.slot_elements[operand] = shape_elements(&gather->shape) / gather->shape.dims[0];
    }
    return operand <= MM_B ||
           layout_broadcast(&choice->problem.layouts[operand], &plan_node(plan, use)->shape, &node->shape);
}

static bool is_scattered(const Plan *plan, int result) {
    int consumer = sole_consumer(plan, result);
    return consumer != NO_NODE && plan->values[consumer].site && plan->values[consumer].site->scatters;
}

/* Tries each place of each operand, and a new buffer. */
static Choice fit_operands(const Plan *plan, const Choice *open, const Places *places) {
    const Node *node = plan_node(plan, open->problem.node);
    Choice best = {.ns = -1};
    int tried[OPERAND_KINDS] = {0};
    for (int arg = 0; arg < node->arg_count;) {
        Choice choice = *open;
        bool usable = true;
        int64_t copies = 0;
        for (int i = 0; i < node->arg_count; i++) {
            bool is_new = tried[i] == places[i].count;
            usable &= set_operand(plan, &choice, i, is_new ? NULL : &places[i].places[tried[i]]);
            if (is_new && (places[i].count || placing_copies(plan, node->args[i])))
                copies += copy_ns(plan, node->args[i]);
        }
        if (usable) {
            choice = fit_result(plan, &choice);
            if (choice.ns >= 0) choice.ns += copies;
            bool overlaps = choice.ns >= 0 && choice.site, best_overlaps = best.ns >= 0 && best.site;
            if (overlaps != best_overlaps ? overlaps : is_better(&choice, &best)) best = choice;
            bool is_plain =
                !copies && choice.ns >= 0 && !choice.matmul.loop_count && !plan->values[open->result].buffer;
            if (is_plain && (overlaps || !is_scattered(plan, open->result))) break;
        }
        for (arg = 0; arg < node->arg_count && ++tried[arg] > places[arg].count; arg++) tried[arg] = 0;
    }
    return best;
}

/* The only user of `node`, through reshapes, which keep a layout as it is. *through is the last of them. */
static int next_in_epilogue(const Plan *plan, int node, int *through) {
    const Node *product = plan_node(plan, node);
    for (*through = node; plan->values[*through].users == 1 && !plan->values[*through].buffer;) {
        int next = plan->values[*through].last_user;
        const Node *user = plan_node(plan, next);
        if (user->stage != product->stage || user->section != product->section) break;
        if (user->op != OP_RESHAPE)
            return shape_elements(&user->shape) == shape_elements(&product->shape) ? next : NO_NODE;
        *through = next;
    }
    return NO_NODE;
}

static bool extend_epilogue(const Plan *plan, Choice *open) {
    int through, next = next_in_epilogue(plan, open->result, &through);
    if (next == NO_NODE || open->problem.gelu || open->accumulates) return false;
    const Node *user = plan_node(plan, next), *product = plan_node(plan, open->problem.node);
    open->result = next;
    if (user->op == OP_GELU_TANH) return open->problem.gelu = true;
    if (user->op == OP_ACCUMULATE) {
        bool is_plain_sum = user->attrs->reduce == REDUCE_SUM && user->dtype == product->dtype && !open->site;
        return open->accumulates = is_plain_sum && !(open->problem.present & (1u << MM_C | 1u << MM_BIAS));
    }
    if (user->op != OP_ADD) return false;

    int other = user->args[user->args[0] == through], root = view_root(plan->graph, other);
    Made made = plan->values[root].made;
    /* A gather's step must not come to depend on more than was checked when its site was found. */
    if (made != MADE_BEFORE && (made != MADE_BY_STEP || open->site)) return false;
    Operand places[MAX_PLACES];
    if (!find_places(plan, other, places) ||
        !layout_broadcast(&places[0].layout, &plan_node(plan, other)->shape, &user->shape))
        return false;
    MatmulOperand operand = node_bytes(plan_node(plan, root)) < node_bytes(user) ? MM_BIAS : MM_C;
    bool fp8_wants_bf16_bias = dtype_is_fp8(graph_arg(plan->graph, product, 0)->dtype) && product->dtype == DT_F32;
    if (open->problem.present >> operand & 1 || (operand == MM_BIAS && fp8_wants_bf16_bias)) return false;
    open->problem.present |= 1u << operand;
    open->problem.layouts[operand] = places[0].layout;
    open->holders[operand] = places[0].node;
    return true;
}

static Choice choose(const Plan *plan, int node, Site *gather) {
    Places places[OPERAND_KINDS];
    for (int i = 0; i < plan_node(plan, node)->arg_count; i++)
        places[i].count = find_places(plan, plan_node(plan, node)->args[i], places[i].places);
    Choice open = {
        {plan->graph, plan->target, node, .present = 1u << MM_D, .free = 1u << MM_D}, .result = node, .site = gather};
    for (int operand = 0; operand < MM_OPERANDS; operand++) open.holders[operand] = NO_NODE;
    Choice best = fit_operands(plan, &open, places);
    for (int i = 0; i < MAX_EPILOGUE && !plan->options.unoptimised && extend_epilogue(plan, &open); i++) {
        Choice longer = fit_operands(plan, &open, places);
        bool gains_overlap = longer.site && !best.site;
        if (longer.ns >= 0 && (gains_overlap || longer.ns <= best.ns + copy_ns(plan, node))) best = longer;
    }
    return best;
}

static void absorb_epilogue(Plan *plan, int node, int result) {
    for (; node != result; node = plan->values[node].last_user) plan->values[node].made = MADE_ABSORBED;
}

static Step *step_for(Plan *plan, const Choice *choice) {
    Site *site = choice->site;
    if (!site) return plan_add_step(plan, STEP_MATMUL, choice->result);
    if (site->scatters) return site->step = plan_add_step(plan, STEP_MATMUL, choice->result);
    if (!site->step->matmuls.count) site->step->node = choice->result;
    site->step->kind = STEP_COLLECTIVE_MATMUL;
    return site->step;
}

bool place_contraction(Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    Site *gather = plan->values[index].site;
    Choice choice = choose(plan, index, gather);
    if (choice.ns < 0 && gather) choice = choose(plan, index, NULL);
    if (choice.ns < 0)
        return error_at(plan->diag, node->pos, "'%s' is too large for cuBLASLt, whose m, n and k must be under 2^31",
                        node->name);

    Step *step = step_for(plan, &choice);
    Matmul *matmul = arena_copy(plan->arena, &choice.matmul, sizeof *matmul);
    matmul->accumulates = choice.accumulates;
    for (int arg = 0; arg < node->arg_count; arg++) {
        MatmulOperand operand = operand_of_arg[arg];
        if (choice.problem.free >> operand & 1)
            choice.holders[operand] = place_use(plan, node->args[arg], &choice.problem.layouts[operand],
                                                "cuBLASLt cannot read it as it lies, or only in many calls")
                                          .node;
    }
    choice.holders[MM_D] = choice.result;
    for (int operand = 0; operand < MM_OPERANDS; operand++) {
        bool swaps = matmul->swapped && (operand <= MM_B || operand >= MM_SCALE_A);
        int from = !swaps ? operand : operand <= MM_B ? !operand : MM_SCALE_A + MM_SCALE_B - operand;
        matmul->holders[operand] = choice.holders[from];
        if (operand != MM_D && choice.holders[from] != NO_NODE)
            vec_push(plan->arena, &step->reads, choice.holders[from]);
    }
    vec_push(plan->arena, &step->matmuls, matmul);
    absorb_epilogue(plan, index, choice.result);
    place_result(plan, choice.result, &choice.problem.layouts[MM_D], step);
    return true;
}
