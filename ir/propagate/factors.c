/* The factors of each op. */
#include "ir/propagate/factors.h"

#include "ir/attention.h"
#include "ir/build.h"
#include "ir/callee.h"
#include "ir/grouped.h"

typedef struct {
    const Graph *graph;
    const Node *node;
    bool over_time;
    Rule rule;
    Factor factors[3 * MAX_DIMS];
} Draft;

static const Shape *shape_at(const Draft *draft, int operand) {
    return operand == RESULT ? &draft->node->shape : &graph_arg(draft->graph, draft->node, operand)->shape;
}

static int new_factor(Draft *draft, int64_t size, FactorKind kind) {
    draft->factors[draft->rule.factor_count] = (Factor){size, 1, kind, 0};
    return draft->rule.factor_count++;
}

/* A dim of size 1 has nothing to cut, and may broadcast. */
static void use(Draft *draft, int operand, int dim, int factor) {
    if (shape_at(draft, operand)->dims[dim] > 1) draft->rule.dims[operand][dim] = (DimUse){1, factor, true};
}

/* Factor d for the result's dim d. */
static void follow_result(Draft *draft) {
    const Shape *shape = shape_at(draft, RESULT);
    for (int d = 0; d < shape->rank; d++) use(draft, RESULT, d, new_factor(draft, shape->dims[d], FACTOR_PARALLEL));
}

/* The operand broadcasts to factors 0 to rank - 1. */
static void align(Draft *draft, int operand, int rank) {
    int own = shape_at(draft, operand)->rank;
    for (int d = 0; d < own; d++) use(draft, operand, d, rank - own + d);
}

static void broadcasting(Draft *draft) {
    follow_result(draft);
    for (int i = 0; i < draft->node->arg_count; i++) align(draft, i, draft->node->shape.rank);
}

/* An input or a constraint, which may cut even a dim of size 1. */
static void pinned(Draft *draft) {
    follow_result(draft);
    for (int i = RESULT; i < draft->node->arg_count; i++)
        for (int d = 0; d < draft->node->shape.rank; d++) draft->rule.dims[i][d] = (DimUse){1, d, true};
}

static void reduction(Draft *draft) {
    const Node *node = draft->node;
    const Shape *shape = shape_at(draft, 0);
    bool counts_elements = node->op == OP_ARGMAX || node->op == OP_WELFORD;
    for (int d = 0, kept = 0; d < shape->rank; d++) {
        bool reduced = node->attrs->dims >> d & 1;
        new_factor(draft, shape->dims[d],
                   !reduced             ? FACTOR_PARALLEL
                   : node->op == OP_SUM ? FACTOR_SUMMED
                                        : FACTOR_COMBINED);
        if (!reduced || node->attrs->keepdim) use(draft, RESULT, kept++, d);
    }
    for (int i = 0; i < node->arg_count; i++) {
        align(draft, i, shape->rank);
        for (int d = 0; d < shape_at(draft, i)->rank && counts_elements && node->arg_count > 1; d++) {
            DimUse *dim = &draft->rule.dims[i][d];
            if (dim->factor != NO_FACTOR && node->attrs->dims >> dim->factor & 1) dim->factor = NO_FACTOR;
        }
    }
}

static void transpose(Draft *draft) {
    follow_result(draft);
    for (int d = 0; d < draft->node->shape.rank; d++) use(draft, 0, draft->node->attrs->perm[d], d);
}

/* Dims [begin, end) of two shapes with as many elements. */
typedef struct {
    int begin[2], end[2], wide[2]; /* wide: how many are longer than 1 */
    int64_t size;
} Run;

static bool next_run(const Shape *from, const Shape *to, Run *run) {
    const Shape *shapes[] = {from, to};
    int64_t sizes[] = {1, 1};
    *run = (Run){.begin = {run->end[0], run->end[1]}, .end = {run->end[0], run->end[1]}};
    while (sizes[0] == 1 || sizes[0] != sizes[1]) {
        int side = sizes[1] < sizes[0];
        if (run->end[side] == shapes[side]->rank) return false;
        int64_t size = shapes[side]->dims[run->end[side]++];
        sizes[side] *= size;
        run->wide[side] += size > 1;
    }
    run->size = sizes[0];
    return true;
}

static void reshape(Draft *draft) {
    for (Run run = {0}; next_run(shape_at(draft, 0), shape_at(draft, RESULT), &run);) {
        int factor = new_factor(draft, run.size, FACTOR_PARALLEL);
        for (int side = 0; side < 2; side++) {
            int operand = side ? RESULT : 0;
            int64_t inner = run.size;
            for (int d = run.begin[side]; d < run.end[side]; d++) {
                int64_t size = shape_at(draft, operand)->dims[d];
                if (size == 1) continue;
                draft->rule.dims[operand][d] = (DimUse){inner / size, factor, inner == run.size};
                inner /= size;
                draft->factors[factor].grain = max64(draft->factors[factor].grain, inner);
            }
        }
    }
}

Graph *split_reshapes(Arena *arena, const Graph *graph) {
    Builder b = build_begin(arena, graph);
    int *map = arena_array(arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        Shape flat = {0};
        bool tangled = false;
        for (Run run = {0};
             node->op == OP_RESHAPE && next_run(&graph_arg(graph, node, 0)->shape, &node->shape, &run);) {
            flat.dims[flat.rank++] = run.size;
            tangled |= run.wide[0] > 1 && run.wide[1] > 1;
        }
        if (tangled) b.origin = *node;
        map[i] = tangled ? build_reshape(&b, build_reshape(&b, map[node->args[0]], flat), node->shape)
                         : build_copy(&b, node, map);
    }
    return build_end(&b, map);
}

/* Every dim but the op's own lines up across the operands that have the result's rank. */
static void beside_dim(Draft *draft) {
    const Node *node = draft->node;
    follow_result(draft);
    for (int i = RESULT; i < node->arg_count; i++) {
        if (shape_at(draft, i)->rank != node->shape.rank) continue;
        align(draft, i, node->shape.rank);
        draft->rule.dims[i][node->attrs->dim].factor = NO_FACTOR;
    }
}

/* Each rank reads what it has of x, and gives zeros for the rest. */
static void reads_own_part(Draft *draft) {
    int dim = draft->node->attrs->dim;
    if (NUMBERS >> draft->node->dtype & 1)
        use(draft, 0, dim, new_factor(draft, shape_at(draft, 0)->dims[dim], FACTOR_SUMMED));
}

static void dynamic_slice(Draft *draft) {
    beside_dim(draft);
    reads_own_part(draft);
}

/* To keep a few elements, each rank finds its own first, and only those travel. */
static void order(Draft *draft) {
    int dim = draft->node->attrs->dim;
    int64_t size = shape_at(draft, 0)->dims[dim];
    beside_dim(draft);
    if (draft->over_time || 2 * draft->node->shape.dims[dim] > size) return;
    int factor = new_factor(draft, size, FACTOR_COMBINED);
    for (int i = 0; i < 2; i++) use(draft, i, dim, factor);
}

static void shifting(Draft *draft) {
    int dim = draft->node->attrs->dim;
    beside_dim(draft);
    Factor *factor = &draft->factors[dim];
    factor->kind = FACTOR_SHIFTED;
    factor->period = draft->node->attrs->start;
    for (int i = RESULT; i < draft->node->arg_count; i++) {
        use(draft, i, dim, dim);
        factor->period = gcd64(factor->period, shape_at(draft, i)->dims[dim]);
    }
}

/* A few rows are summed from those who have them, since they are seldom wanted sharded. */
static void slice(Draft *draft) {
    int dim = draft->node->attrs->dim;
    int64_t step = draft->node->attrs->step, rows = draft->node->shape.dims[dim], size = shape_at(draft, 0)->dims[dim];
    int64_t few = step == 1 ? size / 64 : min64(size / 64, mesh_ranks(&draft->graph->mesh) - 1);
    if (rows <= max64(few, 1) || (step > 1 && draft->over_time)) {
        dynamic_slice(draft);
        return;
    }
    shifting(draft);
    draft->factors[dim].size = size;
    draft->rule.dims[RESULT][dim].inner = step;
}

static void gather(Draft *draft) {
    int dim = draft->node->attrs->dim;
    dynamic_slice(draft);
    use(draft, 1, dim, dim);
    use(draft, RESULT, dim, dim);
}

/* Each rank writes what falls in its part of x. */
static void update(Draft *draft) {
    int dim = draft->node->attrs->dim;
    beside_dim(draft);
    use(draft, 0, dim, dim);
    use(draft, RESULT, dim, dim);
}

static void take(Draft *draft) {
    int dim = draft->node->attrs->dim, index_rank = shape_at(draft, 1)->rank;
    follow_result(draft);
    for (int d = 0; d < shape_at(draft, 0)->rank; d++)
        if (d != dim) use(draft, 0, d, d < dim ? d : d + index_rank - 1);
    align(draft, 1, dim + index_rank);
    reads_own_part(draft);
}

static void index_add(Draft *draft) {
    int dim = draft->node->attrs->dim, rank = draft->node->shape.rank;
    const Shape *indices = shape_at(draft, 1);
    follow_result(draft);
    align(draft, 0, rank);
    for (int d = 0; d < rank; d++)
        if (d != dim) use(draft, 2, d < dim ? d : d + indices->rank - 1, d);
    for (int d = 0; d < indices->rank; d++) {
        int factor = new_factor(draft, indices->dims[d], FACTOR_SUMMED);
        use(draft, 1, d, factor);
        use(draft, 2, dim + d, factor);
    }
}

static void contraction(Draft *draft) {
    const Contraction *labels = draft->node->attrs->contraction;
    int after_factor[INT8_MAX + 1] = {0};
    follow_result(draft);
    for (int d = 0; d < labels->result_rank; d++) after_factor[labels->result[d]] = d + 1;
    for (int i = 0; i < 2; i++)
        for (int d = 0; d < shape_at(draft, i)->rank; d++) {
            int *known = &after_factor[i ? labels->b[d] : labels->a[d]];
            if (!*known) *known = new_factor(draft, shape_at(draft, i)->dims[d], FACTOR_SUMMED) + 1;
            use(draft, i, d, *known - 1);
        }
    for (int i = 2; i < draft->node->arg_count; i++) align(draft, i, labels->result_rank);
}

/* Within a short window, keys are cut as the queries are, and ranks trade halos. Under a balance, a rank's keys would
 * have no neighbours. */
static bool keys_follow_queries(const Draft *draft) {
    const Mesh *mesh = &draft->graph->mesh;
    Window window;
    for (int axis = 0; axis < mesh->count; axis++)
        if (mesh->axes[axis].balance && mesh->axes[axis].size > 1) return false;
    return !draft->over_time && find_window(draft->graph, draft->node, &window) &&
           window.behind + window.ahead <= shape_at(draft, 0)->dims[2] / 4;
}

/* The factors are the batch, the heads, the queries and the keys. Heads are cut in whole groups, unless all share
 * one. */
static void attention(Draft *draft) {
    const Node *node = draft->node;
    const Shape *q = shape_at(draft, 0);
    bool of_keys = is_by_key(node->op), has_halo = node->op != OP_ATTEND_DBIAS_KEYS && keys_follow_queries(draft);
    int64_t groups = shape_at(draft, 1)->dims[1], group = groups > 1 ? q->dims[1] / groups : 1;
    for (int d = 0; d < 3; d++) {
        bool keys_lack_it = (d == FACTOR_OF_QUERIES && !has_halo) || (d == FACTOR_OF_HEADS && groups == 1);
        new_factor(draft, q->dims[d], of_keys && keys_lack_it ? FACTOR_SUMMED : FACTOR_PARALLEL);
    }
    new_factor(draft, shape_at(draft, 1)->dims[2],
               of_keys                 ? FACTOR_PARALLEL
               : node->op == OP_ATTEND ? FACTOR_COMBINED
                                       : FACTOR_SUMMED);
    draft->factors[FACTOR_OF_HEADS].grain = group;
    int tensors = attend_operands(node).tensors;
    for (int i = RESULT; i < tensors; i++) {
        bool by_key = i == 1 || i == 2 || (i == RESULT && of_keys);
        for (int d = 0; d < 3; d++) use(draft, i, d, by_key && d == 2 && !has_halo ? FACTOR_OF_KEYS : d);
        if (by_key) draft->rule.dims[i][1].inner = group;
    }
    for (int i = tensors; i < node->arg_count; i++)
        for (int d = 0; d < shape_at(draft, i)->rank; d++) {
            ScoreDim factor = score_dim_of(draft->graph, node, i, d);
            if (factor != SCORE_KEY || !has_halo) use(draft, i, d, factor);
        }
}

/* A dim of scales follows its operand's in whole blocks. */
static void use_in_blocks(Draft *draft, int operand, int dim, int factor) {
    int64_t blocks = shape_at(draft, operand)->dims[dim], each = draft->factors[factor].size / blocks;
    use(draft, operand, dim, factor);
    if (blocks > 1) draft->factors[factor].grain = draft->rule.dims[operand][dim].inner = each;
}

static void block_scales(Draft *draft, int first, int k, int n) {
    use_in_blocks(draft, first, shape_at(draft, first)->rank - 1, k);
    use_in_blocks(draft, first + 1, 1, k);
    use_in_blocks(draft, first + 1, 2, n);
}

static void block_product(Draft *draft) {
    follow_result(draft);
    int k = new_factor(draft, shape_at(draft, 1)->dims[1], FACTOR_SUMMED);
    for (int i = 0; i < 4; i++) use(draft, i, 0, 0);
    for (int i = 0; i < 4; i += 2) use(draft, i, 1, 1);
    use(draft, 0, 2, k), use(draft, 1, 1, k), use(draft, 1, 2, 2);
    block_scales(draft, 2, k, 2);
}

/* The factors are the dims of the rows, then k and n. That of the matrices has none: see has_owners. */
static void grouped(Draft *draft) {
    const Node *node = draft->node;
    const Shape *rows = shape_at(draft, GROUPED_GROUPS);
    bool is_outer = node->op == OP_GROUPED_OUTER;
    int matrices = grouped_matrices(node), wide = is_outer ? 1 : RESULT;
    for (int d = 0; d < rows->rank; d++) {
        new_factor(draft, rows->dims[d], is_outer ? FACTOR_SUMMED : FACTOR_PARALLEL);
        use(draft, GROUPED_X, d, d), use(draft, GROUPED_GROUPS, d, d), use(draft, wide, d, d);
        if (has_block_scales(node)) use(draft, GROUPED_X_SCALES, d, d);
    }
    int k = new_factor(draft, shape_at(draft, matrices)->dims[1], is_outer ? FACTOR_PARALLEL : FACTOR_SUMMED);
    int n = new_factor(draft, shape_at(draft, matrices)->dims[2], FACTOR_PARALLEL);
    use(draft, GROUPED_X, rows->rank, k), use(draft, matrices, 1, k);
    use(draft, wide, rows->rank, n), use(draft, matrices, 2, n);
    if (has_block_scales(node)) block_scales(draft, GROUPED_X_SCALES, k, n);
}

static void call(Draft *draft) {
    const Callee *callee = draft->node->attrs->callee;
    const CallTensor *result = callee_result(callee, draft->node->attrs->index);
    int64_t sizes[MAX_CALL_FACTORS];
    size_factors(draft->graph, draft->node, sizes);
    for (int f = 0; f < callee->factor_count; f++) {
        if (!(callee->sharded >> f & 1)) continue;
        int factor = new_factor(draft, sizes[f], factors_in(result) >> f & 1 ? FACTOR_PARALLEL : FACTOR_SUMMED);
        for (int i = RESULT; i < callee->operand_count; i++) {
            const CallTensor *tensor = i == RESULT ? result : &callee->tensors[i];
            for (int d = 0; d < tensor->shape.rank; d++)
                if (tensor->factors[d] == f) use(draft, i, d, factor);
        }
    }
}

static void (*const by_op[OP_COUNT])(Draft *) = {
    [OP_BLOCK_PRODUCT] = block_product,
    [OP_INPUT] = pinned,
    [OP_RESHAPE] = reshape,
    [OP_TRANSPOSE] = transpose,
    [OP_EXPAND] = broadcasting,
    [OP_SLICE] = slice,
    [OP_CONCAT] = shifting,
    [OP_PAD] = shifting,
    [OP_DYNAMIC_SLICE] = dynamic_slice,
    [OP_DYNAMIC_UPDATE] = update,
    [OP_TAKE] = take,
    [OP_INDEX_ADD] = index_add,
    [OP_GATHER] = gather,
    [OP_SCATTER] = update,
    [OP_SCATTER_ADD] = update,
    [OP_MICROBATCH] = beside_dim,
    [OP_ACCUMULATE] = broadcasting,
    [OP_COLLECT] = beside_dim,
};

static void (*const by_class[CLASS_COMPOSITE + 1])(Draft *) = {
    [CLASS_ELEMENTWISE] = broadcasting,
    [CLASS_REDUCTION] = reduction,
    [CLASS_SCAN] = beside_dim,
    [CLASS_ORDER] = order,
    [CLASS_CONTRACTION] = contraction,
    [CLASS_ATTENTION] = attention,
    [CLASS_CALL] = call,
    [CLASS_GROUPED] = grouped,
};

Rule rule_of(Arena *arena, const Graph *graph, const Node *node, bool over_time) {
    Draft draft;
    draft.graph = graph;
    draft.node = node;
    draft.over_time = over_time;
    draft.rule = (Rule){.dims = arena_array(arena, DimUse *, node->arg_count + 1) + 1};
    for (int i = RESULT; i < node->arg_count; i++) {
        int rank = shape_at(&draft, i)->rank;
        draft.rule.dims[i] = arena_array(arena, DimUse, rank);
        for (int d = 0; d < rank; d++) draft.rule.dims[i][d].factor = NO_FACTOR;
    }
    void (*describe)(Draft *) = node->sharding ? pinned : by_op[node->op];
    if (!describe) describe = by_class[op_table[node->op].class];
    if (describe) describe(&draft);
    draft.rule.factors = arena_copy(arena, draft.factors, sizeof(Factor) * (size_t)draft.rule.factor_count);
    return draft.rule;
}

Shardings *shardings_begin(Arena *arena, const Graph *graph, bool over_time) {
    Shardings *shardings = arena_new(arena, Shardings);
    *shardings =
        (Shardings){.graph = graph, .rules = arena_array(arena, Rule, graph->nodes.count), .over_time = over_time};
    for (int i = 0; i < graph->nodes.count; i++)
        shardings->rules[i] = rule_of(arena, graph, graph_node(graph, i), over_time);
    return shardings;
}
