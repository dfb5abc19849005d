/* Lines up a nest's loops with those of the matmuls whose results it reads, so that it can run on their accumulators.
 *
 * A result's strides say which of the nest's loops are columns, rows, batches and slots. The nest must read each
 * element of a product once, and store what it makes in ways that tensor maps can describe. Its other reads may go
 * anywhere. */
#include "codegen/grouped/grouped.h"

/* The epilogue is unrolled over a tile. */
enum { MOST_INSTRUCTIONS = 96, DEAREST_OP = 24 };

typedef struct {
    Plan *plan;
    Nest nest;                      /* a copy, to be cut */
    LoopGroup groups[KERNEL_LOOPS]; /* the nest's loops in each of the kernel's, innermost first */
    HopperMatmul hopper;
} Fit;

/* The loop of the matmul within which a step of this many elements of its result stays. */
static int loop_of_stride(const Access *d, const int64_t *sizes, int64_t stride) {
    for (int loop = 0; loop < KERNEL_LOOPS; loop++)
        if (sizes[loop] > 1 && stride >= d->strides[loop] && stride < d->strides[loop] * sizes[loop] &&
            stride % d->strides[loop] == 0)
            return loop;
    return -1;
}

static bool group_loops(Fit *f, int read, const Matmul *mm) {
    const Access d = product_of(mm, 0, mm->m).operands[MM_D];
    const int64_t sizes[] = {mm->n, mm->m, mm->batch, max64(1, mm->slots.count)};
    const Walk *walk = &f->nest.walks.items[read];
    for (int loop = 0; loop < KERNEL_LOOPS; loop++) f->groups[loop].size = 1;
    for (int l = 0; l < f->nest.loop_count; l++) {
        int64_t stride = walk->strides[l];
        int loop = loop_of_stride(&d, sizes, stride);
        if (loop < 0) return false;
        int64_t room = d.strides[loop] * sizes[loop];
        if (stride * f->nest.sizes[l] > room && (room % stride || !nest_cut(&f->nest, l, room / stride))) return false;
        LoopGroup *group = &f->groups[loop];
        int at = group->count++;
        for (; at && walk->strides[group->loops[at - 1]] > stride; at--) group->loops[at] = group->loops[at - 1];
        group->loops[at] = l;
        group->size *= f->nest.sizes[l];
    }
    for (int loop = BY_ROW; loop < KERNEL_LOOPS; loop++)
        if (f->groups[loop].size != sizes[loop]) return false;
    return f->groups[BY_COLUMN].size % 2 == 0 && f->nest.loop_count > f->groups[BY_COLUMN].count;
}

/* How many of a group's loops, from the innermost, the walk takes as one. */
static int joined_loops(const Fit *f, const LoopGroup *group, const Walk *walk) {
    int count = (int)min64(1, group->count);
    for (; count < group->count; count++) {
        int inner = group->loops[count - 1];
        if (walk->strides[group->loops[count]] != walk->strides[inner] * f->nest.sizes[inner]) break;
    }
    return count;
}

static bool is_stored(const Fit *f, const Walk *walk) {
    return walk->kind == WALK_WRITE && f->plan->values[walk->node].buffer;
}

/* Rows that a result lays out as several runs, such as [batch, this rank's tokens], become a batch of fewer rows. */
static void make_batch_of_rows(Fit *f) {
    LoopGroup *rows = &f->groups[BY_ROW], *batch = &f->groups[BY_BATCH];
    int kept = rows->count;
    FOR_EACH (walk, f->nest.walks)
        if (is_stored(f, walk)) kept = (int)min64(kept, joined_loops(f, rows, walk));
    if (batch->count) return;
    for (int i = kept; i < rows->count; i++) {
        batch->loops[batch->count++] = rows->loops[i];
        batch->size *= f->nest.sizes[rows->loops[i]];
    }
    rows->count = kept;
    rows->size /= batch->size;
}

static bool as_access(const Fit *f, const Walk *walk, Access *access) {
    *access = (Access){walk->node, .offset = walk->offset};
    for (int loop = 0; loop < KERNEL_LOOPS; loop++) {
        const LoopGroup *group = &f->groups[loop];
        if (joined_loops(f, group, walk) < group->count) return false;
        if (group->count) access->strides[loop] = walk->strides[group->loops[0]];
    }
    return walk->exact && walk->loops == all_loops(&f->nest);
}

static bool move_alike(const Fit *f, const Access *a, const Access *b) {
    for (int loop = 0; loop < KERNEL_LOOPS; loop++)
        if (f->groups[loop].size > 1 && a->strides[loop] != b->strides[loop]) return false;
    return true;
}

static bool lie_alike(const Strided *x, const Strided *y) {
    return x->node == y->node && x->offset == y->offset && !memcmp(x->strides, y->strides, sizeof x->strides);
}

static bool are_grouped_alike(const Grouping *x, const Grouping *y) {
    if (!x || !y) return x == y;
    return lie_alike(&x->table, &y->table) && lie_alike(x->scales, y->scales) && x->scale_depth == y->scale_depth &&
           x->by_depth == y->by_depth;
}

/* One tile of a serves both, and their tiles of b are loaded and multiplied as one. */
static bool can_pair(const Fit *f, const Product *first, const Product *second) {
    const Matmul *x = first->matmul, *y = second->matmul;
    const Access *a = &first->operands[MM_A], *b = &first->operands[MM_B], *other_b = &second->operands[MM_B];
    const Node *b_node = plan_node(f->plan, b->node);
    bool gathers_b = x->slots.count && f->plan->values[a->node].step != f->plan->values[x->holders[MM_D]].step;
    return !gathers_b && are_grouped_alike(x->grouping, y->grouping) && x->holders[MM_A] == y->holders[MM_A] &&
           !memcmp(x->matrices, y->matrices, sizeof(Matrix)) && x->k == y->k &&
           x->slots.strides[MM_A] == y->slots.strides[MM_A] && x->extent.total == y->extent.total &&
           b_node->dtype == plan_node(f->plan, other_b->node)->dtype &&
           (b->strides[BY_COLUMN] == 1) == (other_b->strides[BY_COLUMN] == 1) &&
           !b->strides[BY_BATCH] == !other_b->strides[BY_BATCH] && !b->strides[BY_SLOT] == !other_b->strides[BY_SLOT];
}

static bool add_product(Fit *f, const Walk *walk, const Matmul *mm, const int *readers) {
    HopperMatmul *h = &f->hopper;
    Access read;
    int64_t first_column = walk->offset - mm->matrices[MM_D].offset, columns = h->sizes[BY_COLUMN];
    if (!as_access(f, walk, &read) || first_column < 0 || first_column % 16 || first_column + columns > mm->n ||
        mm->m * mm->batch != h->sizes[BY_ROW] * h->sizes[BY_BATCH] ||
        (mm->m != h->sizes[BY_ROW] && (mm->batch > 1 || mm->grouping)) ||
        max64(1, mm->slots.count) != h->sizes[BY_SLOT])
        return false;
    Product product = product_of(mm, first_column, h->sizes[BY_ROW]);
    if (!move_alike(f, &read, &product.operands[MM_D])) return false;
    FOR_EACH_OF (known, h->products, h->product_count)
        if (known->matmul == mm && known->operands[MM_D].offset == read.offset) return true;
    if (h->product_count == MAX_PRODUCTS || (h->product_count && !can_pair(f, h->products, &product))) return false;
    product.is_stored =
        readers[walk->node] > 1 || plan_buffer(f->plan, f->plan->values[walk->node].buffer)->space == SPACE_ARGUMENT;
    if (product.is_stored) h->results[h->result_count++] = product.operands[MM_D];
    h->products[h->product_count++] = product;
    return !product.is_stored || columns == mm->n;
}

static bool is_whole_extreme(const Fit *f, int node) {
    Op op = plan_node(f->plan, node)->op;
    return (op == OP_MAX || op == OP_MIN) && accumulator_words(f->plan, node) == 1 &&
           nest_find(&f->nest, WALK_DOMAIN, node)->loops == all_loops(&f->nest) &&
           !nest_find(&f->nest, WALK_WRITE, node)->loops;
}

static bool add_results(Fit *f) {
    HopperMatmul *h = &f->hopper;
    FOR_EACH (walk, f->nest.walks) {
        const Value *value = &f->plan->values[walk->node];
        if (walk->kind == WALK_DOMAIN && (value->alone || value->over_peers)) return false;
        if (walk->kind == WALK_DOMAIN && is_whole_reduction(f->plan, walk->node) && !is_whole_extreme(f, walk->node))
            return false;
        if (!is_stored(f, walk) || !walk->loops) continue;
        if (h->result_count == MAX_RESULTS || !as_access(f, walk, &h->results[h->result_count++])) return false;
    }
    FOR_EACH_OF (result, h->results, h->result_count)
        if (!can_store_by_map(f->plan, result, h->sizes[BY_COLUMN])) return false;
    return true;
}

static void append_loops(const Fit *f, LoopGroup *to, KernelLoop loop) {
    for (int i = f->groups[loop].count - 1; i >= 0; i--) {
        to->loops[to->count] = f->groups[loop].loops[i];
        to->size *= to->sizes[to->count++] = f->nest.sizes[f->groups[loop].loops[i]];
    }
}

static bool is_product(const HopperMatmul *h, int node) {
    return node == h->products[0].operands[MM_D].node || node == h->products[h->product_count - 1].operands[MM_D].node;
}

/* Also adds up what the body costs for each element. */
static bool add_body(Fit *f) {
    HopperMatmul *h = &f->hopper;
    Plan *plan = f->plan;
    h->tiling = (Tiling){{VAR_ROW, .size = 1}, {VAR_COLUMN, .size = 1}, .tile_loop = -1, .width = 2};
    for (int loop = BY_SLOT; loop >= BY_COLUMN; loop--)
        append_loops(f, loop == BY_COLUMN ? &h->tiling.columns : &h->tiling.rows, (KernelLoop)loop);
    Body *body = h->body = build_body(plan->arena, plan, &f->nest, &h->tiling);
    study_body(plan->arena, plan, body, &h->tiling, 2, false);
    const bool *live = live_exprs(plan->arena, body);
    for (int i = 0; i < body->exprs.count; i++) {
        const Expr *expr = &body->exprs.items[i];
        if (!live[i]) continue;
        if (expr->kind == EXPR_OP && op_table[expr->op].cost > DEAREST_OP) return false;
        if (!(expr->variables >> VAR_COLUMN & 1)) continue;
        h->work.instructions += expr->kind == EXPR_OP ? op_table[expr->op].cost : 1;
        if (expr->kind == EXPR_LOAD && !is_product(h, expr->node))
            count_load(h, expr->dtype, expr->variables >> VAR_ROW & 1);
    }
    return body->passes == 1 && h->work.instructions <= MOST_INSTRUCTIONS;
}

HopperMatmul *fit_epilogue(Plan *plan, Step *kernel, const Matmul *const *matmuls, int count, const int *readers) {
    Fit f = {plan, *kernel->nests.items[0], .hopper.epilogue = kernel};
    f.nest.walks.items = arena_copy(plan->arena, f.nest.walks.items, (size_t)f.nest.walks.count * sizeof(Walk));
    const Walk *read = nest_find(&f.nest, WALK_READ, matmuls[0]->holders[MM_D]);
    if (!read || !read->exact || !group_loops(&f, (int)(read - f.nest.walks.items), matmuls[0])) return NULL;
    make_batch_of_rows(&f);
    for (int loop = 0; loop < KERNEL_LOOPS; loop++) f.hopper.sizes[loop] = f.groups[loop].size;
    FOR_EACH (walk, f.nest.walks)
        for (int i = 0; i < count && walk->kind == WALK_READ; i++)
            if (walk->node == matmuls[i]->holders[MM_D] && !add_product(&f, walk, matmuls[i], readers)) return NULL;
    if (!add_results(&f) || !add_body(&f) || !finish_work(plan, &f.hopper)) return NULL;
    return arena_copy(plan->arena, &f.hopper, sizeof f.hopper);
}
