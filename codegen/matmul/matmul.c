/* A contraction is a nest of loops, each with a stride in every operand. Cut the loops until all strides are regular,
 * join those that run on, give three to a call as m, n and k and one as its batch, and leave the rest to the runtime.
 */
#include "codegen/matmul/matmul.h"

#include "codegen/matmul/cost.h"

#include <string.h>

enum { MAX_PRODUCT_LOOPS = 32, MAX_CALLS = 4096, MAX_ROUNDINGS = 8, NONE = -1 };

typedef enum { ROLE_BATCH, ROLE_M, ROLE_N, ROLE_K, ROLE_COUNT } Role;

typedef struct {
    int64_t size, strides[MM_OPERANDS];
    Role role;
    int label;
    bool has_extent;
} Loop;

typedef struct {
    MatmulProblem *problem;
    const Node *node;
    const Contraction *labels;
    int count;
    Loop loops[MAX_PRODUCT_LOOPS]; /* those of one label stand together, outermost first, until they are joined */
} Product;

static bool is_free(const Product *p, int operand) { return p->problem->free >> operand & 1; }
static bool is_present(const Product *p, int operand) { return p->problem->present >> operand & 1; }

static const Node *operand_node(const Product *p, int operand) {
    return operand <= MM_B ? graph_arg(p->problem->graph, p->node, operand) : p->node;
}

static const int8_t *operand_labels(const Product *p, int operand) {
    return operand == MM_A ? p->labels->a : operand == MM_B ? p->labels->b : p->labels->result;
}

static int operand_bytes(const Product *p, int operand) {
    return operand >= MM_SCALE_A ? 4 : dtype_bytes(operand_node(p, operand)->dtype);
}

static bool has_label(const Product *p, int operand, int label) {
    for (int d = 0; d < operand_node(p, operand)->shape.rank; d++)
        if (operand_labels(p, operand)[d] == label) return true;
    return false;
}

static void add_labels(Product *p) {
    for (int operand = MM_A; operand <= MM_B; operand++) {
        const Shape *shape = &operand_node(p, operand)->shape;
        for (int d = 0; d < shape->rank; d++) {
            int label = (uint8_t)operand_labels(p, operand)[d];
            bool shared = has_label(p, !operand, label);
            bool padded = p->labels->extent.total && label == p->labels->extent_label;
            if ((shape->dims[d] == 1 && !padded) || (shared && operand == MM_B)) continue;
            Role role = !shared ? (operand == MM_A ? ROLE_M : ROLE_N) : has_label(p, MM_D, label) ? ROLE_BATCH : ROLE_K;
            p->loops[p->count++] = (Loop){shape->dims[d], .role = role, .label = label, .has_extent = padded};
        }
    }
}

/* Loop i keeps the outer part. */
static bool cut(Product *p, int i, int64_t inner) {
    if (p->count == MAX_PRODUCT_LOOPS || p->loops[i].size % inner) return false;
    for (int j = p->count++; j > i; j--) p->loops[j] = p->loops[j - 1];
    p->loops[i].size /= inner;
    p->loops[i + 1].size = inner;
    for (int operand = 0; operand < MM_OPERANDS; operand++) p->loops[i].strides[operand] *= inner;
    return true;
}

static bool take_strides(Product *p, int operand) {
    const Shape *shape = &operand_node(p, operand)->shape;
    DimLayout dims;
    if (!layout_by_dim(&p->problem->layouts[operand], shape, &dims)) return false;
    for (int d = 0; d < shape->rank; d++) {
        int i = 0;
        while (i < p->count && p->loops[i].label != operand_labels(p, operand)[d]) i++;
        for (int f = dims.first[d]; f < dims.first[d + 1]; f++) {
            for (Factor factor = dims.layout.factors[f]; factor.size > 1; i++) {
                int64_t size = p->loops[i].size;
                if (size > factor.size && (size % factor.size || !cut(p, i, size / factor.size))) return false;
                if (factor.size % p->loops[i].size) return false;
                factor.size /= p->loops[i].size;
                p->loops[i].strides[operand] = factor.stride * factor.size;
            }
        }
    }
    return true;
}

/* The operand whose order of a role's loops the free operands copy. */
static int leader(const Product *p, Role role) {
    if (role != ROLE_K && !is_free(p, MM_D)) return MM_D;
    if (role == ROLE_M || role == ROLE_N) return role == ROLE_M ? MM_A : MM_B;
    return is_free(p, MM_A) && !is_free(p, MM_B) ? MM_B : MM_A;
}

static bool loop_lies_inside(const Product *p, int a, int b, int lead) {
    if (p->loops[a].has_extent != p->loops[b].has_extent) return p->loops[b].has_extent;
    int64_t stride_a = p->loops[a].strides[lead], stride_b = p->loops[b].strides[lead];
    return stride_a != stride_b && !p->loops[a].has_extent ? stride_a < stride_b : a > b;
}

/* Dense strides for one role's loops, from `stride` up. Returns the stride that follows them. */
static int64_t stack_role(const Product *hinted, Product *p, int operand, Role role, int64_t stride) {
    int64_t total = stride;
    int lead = leader(p, role);
    for (int i = 0; i < p->count; i++) {
        if (p->loops[i].role != role) continue;
        p->loops[i].strides[operand] = stride;
        for (int j = 0; j < p->count; j++)
            if (p->loops[j].role == role && loop_lies_inside(hinted, j, i, lead))
                p->loops[i].strides[operand] *= p->loops[j].size;
        total *= p->loops[i].size;
    }
    return total;
}

static bool hint_runs_along_k(const Product *p, int operand) {
    DimLayout dims;
    const Shape *shape = &operand_node(p, operand)->shape;
    if (dtype_is_fp8(operand_node(p, operand)->dtype) || !layout_by_dim(&p->problem->layouts[operand], shape, &dims))
        return true;
    for (int d = 0; d < shape->rank; d++)
        for (int f = dims.first[d]; f < dims.first[d + 1]; f++)
            if (dims.layout.factors[f].stride == 1) return !has_label(p, MM_D, operand_labels(p, operand)[d]);
    return true;
}

static void choose_strides(const Product *hinted, Product *p, int operand) {
    for (int i = 0; i < p->count; i++) p->loops[i].strides[operand] = 0;
    if (operand >= MM_SCALE_A) {
        if (node_bytes(graph_arg(p->problem->graph, p->node, operand - MM_SCALE_A + 2)) > 4)
            stack_role(hinted, p, operand, operand == MM_SCALE_A ? ROLE_M : ROLE_N, 1);
        return;
    }
    Role own = operand == MM_B ? ROLE_N : ROLE_M, inner = ROLE_N, outer = ROLE_M;
    if (operand != MM_D) {
        inner = hint_runs_along_k(p, operand) ? ROLE_K : own;
        outer = inner == ROLE_K ? own : ROLE_K;
    }
    int64_t leading = stack_role(hinted, p, operand, inner, 1), aligned = 16 / operand_bytes(p, operand);
    bool pads = leading > aligned && !(operand == MM_D && p->problem->dense_result);
    if (pads) leading = round_up(leading, aligned);
    stack_role(hinted, p, operand, ROLE_BATCH, stack_role(hinted, p, operand, outer, leading));
}

static bool store_layout(const Product *p, int operand) {
    Layout layout = {0};
    for (int d = 0; d < operand_node(p, operand)->shape.rank; d++)
        FOR_EACH_OF (loop, p->loops, p->count)
            if (loop->label == operand_labels(p, operand)[d] && (operand < MM_SCALE_A || loop->strides[operand]) &&
                !layout_append(&layout, (Factor){loop->size, loop->strides[operand]}))
                return false;
    p->problem->layouts[operand] = layout;
    return true;
}

/* The loop that steps from slot to slot, cut from a longer one if need be. */
static int slot_loop(Product *p) {
    const int64_t *wanted = p->problem->slot_elements;
    int travels = 0;
    while (!wanted[travels]) travels++;
    for (int i = 0; i < p->count; i++) {
        int64_t stride = p->loops[i].strides[travels];
        if (stride * p->loops[i].size != wanted[travels] * p->problem->slots || wanted[travels] % stride) continue;
        return p->loops[i].has_extent || (stride < wanted[travels] && !cut(p, i, wanted[travels] / stride)) ? NONE : i;
    }
    return NONE;
}

/* Each slot's scales begin on 16 bytes, if the slots are outermost in them. */
static void align_slots_of_scales(Product *p, int operand) {
    int slots = p->problem->slots ? slot_loop(p) : NONE;
    for (int i = 0; i < p->count && slots != NONE; i++)
        if (p->loops[i].strides[operand] > p->loops[slots].strides[operand]) return;
    if (slots != NONE) p->loops[slots].strides[operand] = round_up(p->loops[slots].strides[operand], 4);
}

static bool find_strides(Product *p) {
    for (int operand = 0; operand < MM_OPERANDS; operand++)
        if (is_present(p, operand) && !is_free(p, operand) && !take_strides(p, operand)) return false;
    for (int operand = MM_A; operand <= MM_B; operand++) {
        Product with_hint = *p;
        if (is_free(p, operand) && take_strides(&with_hint, operand)) *p = with_hint;
    }
    if (p->problem->slots && p->problem->free >> MM_SCALE_A) slot_loop(p);
    Product hinted = *p;
    for (int operand = 0; operand < MM_OPERANDS; operand++) {
        if (!is_present(p, operand) || !is_free(p, operand)) continue;
        choose_strides(&hinted, p, operand);
        if (operand >= MM_SCALE_A) align_slots_of_scales(p, operand);
        if (!store_layout(p, operand)) return false;
    }
    return true;
}

static void remove_loop(Product *p, int i) { p->loops[i] = p->loops[--p->count]; }

static bool runs_on(const Loop *outer, const Loop *inner) {
    if (outer->role != inner->role || (inner->has_extent && !outer->has_extent)) return false;
    for (int operand = 0; operand < MM_OPERANDS && outer->size > 1; operand++)
        if (outer->strides[operand] != inner->strides[operand] * inner->size) return false;
    return true;
}

static void join_loops(Product *p) {
    for (int outer = 0; outer < p->count; outer++) {
        for (int inner = 0; inner < p->count; inner++) {
            if (outer == inner || !runs_on(&p->loops[outer], &p->loops[inner])) continue;
            p->loops[inner].size *= p->loops[outer].size;
            p->loops[inner].has_extent = p->loops[outer].has_extent;
            remove_loop(p, outer);
            outer = -1;
            break;
        }
    }
}

/* Takes out that loop, which must do so in every operand that travels. */
static bool take_slots(Product *p, MatmulLoop *slots) {
    int i = slot_loop(p);
    if (i == NONE) return false;
    slots->count = p->loops[i].size;
    for (int operand = 0; operand < MM_OPERANDS; operand++) {
        int64_t wanted = p->problem->slot_elements[operand];
        slots->strides[operand] = p->loops[i].strides[operand];
        if (wanted && slots->strides[operand] != wanted) return false;
    }
    remove_loop(p, i);
    return true;
}

static bool as_matrix(const Loop *rows, const Loop *columns, int operand, Matrix *matrix) {
    int64_t row = rows->strides[operand], column = columns->strides[operand];
    if ((columns->size == 1 || column == 1) && (rows->size == 1 || row >= columns->size)) {
        matrix->row = rows->size == 1 ? round_up(columns->size, 16) : row;
        matrix->column = 1;
    } else if ((rows->size == 1 || row == 1) && column >= rows->size) {
        matrix->row = 1;
        matrix->column = column;
    } else {
        return false;
    }
    return max64(matrix->row, matrix->column) <= INT32_MAX;
}

static bool runs_along(const Loop *along, const Loop *across, int operand) {
    return (along->size == 1 || along->strides[operand] == 1) && (across->size == 1 || !across->strides[operand]);
}

static bool keeps_fp8_rules(const Product *p, const Matmul *mm) {
    if (mm->matrices[MM_A].column != 1 || mm->matrices[MM_B].row != 1 || mm->k % 16 || mm->n % 16) return false;
    for (int operand = 0; operand < MM_OPERANDS; operand++) {
        int64_t moves = p->problem->layouts[operand].offset | mm->slots.strides[operand];
        for (int i = 0; i < mm->loop_count; i++) moves |= mm->loops[i].strides[operand];
        if (operand <= MM_C) {
            const Matrix *matrix = &mm->matrices[operand];
            moves |= max64(matrix->row, matrix->column) | matrix->batch;
        }
        /* Swapped operands have one size, so the order does not matter here. */
        if (is_present(p, operand) && moves * operand_bytes(p, operand) % 16) return false;
    }
    return true;
}

static bool can_be_batch(const Loop *loop, const Matmul *mm) {
    return loop->role != ROLE_K && !mm->row_scales && !loop->strides[MM_BIAS] && loop->size <= INT32_MAX;
}

/* The loops that m, n and k leave. */
static bool place_outer_loops(const Product *p, const int chosen[ROLE_COUNT], Matmul *mm) {
    int batch = NONE;
    for (int i = 0; i < p->count; i++)
        if (i != chosen[p->loops[i].role] && can_be_batch(&p->loops[i], mm) &&
            (batch == NONE || p->loops[i].size > p->loops[batch].size))
            batch = i;
    bool accumulates = mm->slots.count && !mm->slots.strides[MM_D];
    int64_t roundings = 1; /* of a 16-bit result, which goes through memory between calls along k */
    for (int i = 0; i < p->count; i++) {
        const Loop *loop = &p->loops[i];
        if (i == chosen[loop->role] || i == batch) continue;
        if (mm->loop_count == MAX_MATMUL_LOOPS || loop->has_extent) return false;
        MatmulLoop *outer = &mm->loops[mm->loop_count++];
        outer->count = loop->size;
        memcpy(outer->strides, loop->strides, sizeof outer->strides);
        accumulates |= loop->role == ROLE_K;
        if (loop->role == ROLE_K && operand_bytes(p, MM_D) < 4) roundings *= loop->size;
    }
    if (roundings > MAX_ROUNDINGS) return false;
    mm->batch = batch == NONE ? 1 : p->loops[batch].size;
    for (int operand = 0; batch != NONE && operand <= MM_C; operand++)
        mm->matrices[operand].batch = p->loops[batch].strides[operand];
    return !(accumulates && mm->gelu) && matmul_calls(mm) <= MAX_CALLS * max64(1, mm->slots.count);
}

static bool try_call(const Product *p, const int chosen[ROLE_COUNT], Matmul *mm) {
    static const Loop unit = {.size = 1};
    const Loop *m = chosen[ROLE_M] == NONE ? &unit : &p->loops[chosen[ROLE_M]];
    const Loop *n = chosen[ROLE_N] == NONE ? &unit : &p->loops[chosen[ROLE_N]];
    const Loop *k = chosen[ROLE_K] == NONE ? &unit : &p->loops[chosen[ROLE_K]];
    mm->m = m->size;
    mm->n = n->size;
    mm->k = k->size;
    if (max64(mm->m, max64(mm->n, mm->k)) > INT32_MAX) return false;
    if (!as_matrix(m, k, MM_A, &mm->matrices[MM_A]) || !as_matrix(k, n, MM_B, &mm->matrices[MM_B])) return false;
    for (int operand = MM_D; operand <= MM_C; operand++)
        if (is_present(p, operand) &&
            (!as_matrix(m, n, operand, &mm->matrices[operand]) || mm->matrices[operand].column != 1))
            return false;
    if (is_present(p, MM_BIAS) && !runs_along(n, m, MM_BIAS)) return false;
    if (mm->row_scales && (!runs_along(m, n, MM_SCALE_A) || !runs_along(n, m, MM_SCALE_B))) return false;
    if (!place_outer_loops(p, chosen, mm)) return false;
    if (k->has_extent) {
        mm->extent = p->labels->extent;
        mm->extent.total *= k->size / mm->extent.block;
        mm->extent.block = k->size;
    }
    return !dtype_is_fp8(operand_node(p, MM_A)->dtype) || keeps_fp8_rules(p, mm);
}

static void swap_strides(int64_t *strides) {
    for (int first = MM_A; first <= MM_SCALE_A; first += MM_SCALE_A) {
        int64_t kept = strides[first];
        strides[first] = strides[first + 1];
        strides[first + 1] = kept;
    }
}

/* d = a b is also d' = b' a', which suits a result whose rows are contiguous. */
static void swap_operands(Product *p, Matmul *mm) {
    FOR_EACH_OF (loop, p->loops, p->count) {
        swap_strides(loop->strides);
        if (loop->role == ROLE_M || loop->role == ROLE_N) loop->role = loop->role == ROLE_M ? ROLE_N : ROLE_M;
    }
    swap_strides(mm->slots.strides);
    mm->swapped = true;
}

static int next_loop(const Product *p, Role role, int after) {
    for (int i = after + 1; i < p->count; i++)
        if (p->loops[i].role == role) return i;
    return NONE;
}

static int64_t best_call(const Product *p, const Matmul *base, Matmul *best, int64_t best_ns) {
    int chosen[ROLE_COUNT] = {NONE, NONE, NONE, NONE};
    for (Role role = ROLE_M; role < ROLE_COUNT;) {
        Matmul mm = *base;
        if (try_call(p, chosen, &mm)) {
            int64_t ns = matmul_step_ns(p->problem->target, p->problem->graph, &mm);
            if (best_ns < 0 || ns < best_ns) {
                best_ns = ns;
                *best = mm;
            }
        }
        for (role = ROLE_M; role < ROLE_COUNT; role++)
            if ((chosen[role] = next_loop(p, role, chosen[role])) != NONE) break;
    }
    return best_ns;
}

int64_t fit_matmul(MatmulProblem *problem, Matmul *matmul) {
    const Node *node = graph_node(problem->graph, problem->node);
    Product p = {.problem = problem, .node = node, .labels = node->attrs->contraction};
    Matmul base = {.node = problem->node, .gelu = problem->gelu};
    for (int i = 2; i < node->arg_count; i++) base.row_scales |= node_bytes(graph_arg(problem->graph, node, i)) > 4;
    add_labels(&p);
    if (!find_strides(&p)) return -1;
    for (int operand = MM_BIAS; operand < MM_OPERANDS; operand++)
        if (is_present(&p, operand) && problem->layouts[operand].offset) return -1;
    join_loops(&p);
    if (problem->slots && !take_slots(&p, &base.slots)) return -1;
    int64_t ns = best_call(&p, &base, matmul, -1);
    swap_operands(&p, &base);
    ns = best_call(&p, &base, matmul, ns);
    for (int operand = 0; ns >= 0 && operand <= MM_C; operand++)
        matmul->matrices[operand].offset =
            problem->layouts[operand <= MM_B && matmul->swapped ? !operand : operand].offset;
    return ns;
}

int64_t matmul_calls(const Matmul *matmul) {
    int64_t calls = max64(1, matmul->slots.count) * max64(1, matmul->pieces.count);
    for (int i = 0; i < matmul->loop_count; i++) calls *= matmul->loops[i].count;
    return calls;
}
