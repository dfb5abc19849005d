/* Statements that run on a thin matmul's sums.
 *
 * A thread ends up with two sums of one token. A statement fits if its elements can be matched with tokens and columns
 * so that each needs only those: a gate needs one column of two products, and a rotation two columns of one. Candidates
 * come from how its loops read the products. One stands if, with it, no read of a product is left over in the body. */
#include "codegen/thin/thin.h"

#include <stdlib.h>

typedef struct {
    int product;
    const Index *token, *column;
} Read;

typedef struct {
    const ThinMatmul *thin;
    Read sides[2]; /* whose sums are at hand */
    int side_count;
    Vec(Read) reads; /* all of a product's */
} Sums;

static bool is_epilogue(const ThinMatmul *thin, int node) {
    FOR_EACH (epilogue, thin->epilogues)
        if (epilogue->node == node) return true;
    return false;
}

static int from_sums(BodyBuilder *b, int node, const Point *at, int guard) {
    Sums *s = b->context;
    if (is_epilogue(s->thin, node) && !b->plan->values[node].updates)
        return settled_value(b, node, compute_at(b, node, at, guard));
    FOR_EACH (p, s->thin->products) {
        if (p->node != node) continue;
        Read read = {(int)(p - s->thin->products.items), .token = place_in_result(b, p, at, true)};
        read.column = place_in_result(b, p, at, false);
        vec_push(b->arena, &s->reads, read);
        FOR_EACH_OF (side, s->sides, s->side_count)
            if (side->product == read.product && side->token == read.token && side->column == read.column)
                return settled_value(b, node,
                                     make_with_constant(b, EXPR_TOTAL, plan_node(b->plan, node)->dtype, NO_EXPR,
                                                        (Scalar){.i = side - s->sides}));
    }
    return NO_EXPR;
}

static bool same_range(const Range *a, const Range *b) {
    return a->product == b->product && a->first == b->first && a->count == b->count;
}

static const Range *range_of(const Part *part, int side) { return &part->ranges[side % part->range_count]; }

static void store_at(BodyBuilder *b, int node, const Point *at) {
    int value = value_at(b, node, at, NO_EXPR);
    const Index *offset = offset_of(b, node, at);
    vec_push(b->arena, &b->body->stores, (Store){node, node, value, NO_EXPR, offset, .span = SPAN_FULL});
}

/* Of a scatter's equal indices the last wins, and here all are written at once. */
static void yield_to_later(BodyBuilder *b, const Node *scatter, const Shape *domain, const Point *at, Store *store) {
    int dim = scatter->attrs->dim, own = value_at(b, scatter->args[1], at, NO_EXPR);
    for (int64_t place = 1; place < domain->dims[dim]; place++) {
        Point later = *at;
        later.dims[dim] = index_constant(b->pool, place);
        int differs = make_op(b, OP_NE, DT_BOOL, own, value_at(b, scatter->args[1], &later, NO_EXPR), NO_EXPR);
        int passed = make_with_index(b, EXPR_INSIDE, DT_BOOL, index_affine(b->pool, at->dims[dim], 1, -place));
        store->guard = make_and(b, store->guard, make_op(b, OP_OR, DT_BOOL, passed, differs, NO_EXPR));
    }
}

static void add_statement(BodyBuilder *b, const Epilogue *epilogue, const Read *side) {
    const Node *node = plan_node(b->plan, b->statement = b->origin = epilogue->node);
    const Shape *domain = statement_domain(b->plan, epilogue->node);
    const Index *column = index_affine(b->pool, side->column, 1, -epilogue->part.ranges[0].first);
    const Index *flat = index_constant(b->pool, 0);
    for (int l = 0; l < epilogue->loop_count; l++) {
        const Index *outer =
            index_divide(b->pool, epilogue->loops[l].of_tokens ? side->token : column, epilogue->loops[l].stride);
        flat = index_add(b->pool, flat, index_modulo(b->pool, outer, epilogue->loops[l].size),
                         epilogue->loops[l].domain_stride);
    }
    Point at;
    unflatten_point(b, index_rejoin(b->pool, flat), domain->dims, domain->rank, at.dims);
    if (!b->plan->values[epilogue->node].updates) {
        store_at(b, epilogue->node, &at);
        return;
    }
    add_update(b, epilogue->node, &at);
    if (node->op == OP_SCATTER) yield_to_later(b, node, domain, &at, &b->body->stores.items[b->body->stores.count - 1]);
}

Body *build_epilogue(Arena *arena, const Plan *plan, const ThinMatmul *thin, const Part *part) {
    BodyBuilder b = new_body_builder(arena, arena, plan, NULL, NULL);
    Sums s = {thin, .side_count = 1 + is_paired(part)};
    b.intercept = from_sums, b.context = &s;
    const Index *token = index_variable(b.pool, VAR_ROW, thin->products.items->tokens);
    const Index *column = index_variable(b.pool, VAR_COLUMN, part_units(part));
    if (part->run) {
        const Index *outer = index_divide(b.pool, column, part->run);
        column = index_add(b.pool, index_modulo(b.pool, column, part->run), outer, 2 * part->run);
    }
    for (int side = 0; side < s.side_count; side++)
        s.sides[side] = (Read){range_of(part, side)->product, token,
                               index_affine(b.pool, column, 1, range_of(part, side)->first + side * part->run)};
    for (int side = 0; side < s.side_count; side++) {
        const ThinProduct *p = &thin->products.items[s.sides[side].product];
        Point at = result_point(&b, p, token, s.sides[side].column);
        if (thin->stored >> s.sides[side].product & 1) store_at(&b, p->node, &at);
        FOR_EACH (epilogue, thin->epilogues)
            if (epilogue->is_stored && same_range(epilogue->part.ranges, range_of(part, side)))
                add_statement(&b, epilogue, &s.sides[side]);
    }
    b.body->varies = arena_array(arena, bool, b.body->exprs.count);
    return b.body;
}

static bool overlap_in(const Range *a, const Range *b) {
    return a->product == b->product && a->first < b->first + b->count && b->first < a->first + a->count;
}

static bool has_range(const Part *part, const Range *range) {
    return same_range(&part->ranges[0], range) || same_range(range_of(part, 1), range);
}

/* A part may be one that is there, or a side of it. Otherwise it may share no column with any. */
static bool add_part(Arena *arena, ThinMatmul *thin, const Part *part) {
    FOR_EACH (known, thin->parts) {
        if (has_range(known, &part->ranges[0]) && has_range(known, range_of(part, 1)) &&
            (!is_paired(part) || known->run == part->run))
            return true;
        for (int i = 0; i < 4; i++)
            if (overlap_in(range_of(known, i / 2), range_of(part, i % 2))) return false;
    }
    vec_push(arena, &thin->parts, *part);
    return true;
}

static bool make_parts(Arena *arena, ThinMatmul *thin) {
    thin->parts.count = 0;
    for (int paired = 1; paired >= 0; paired--)
        FOR_EACH (epilogue, thin->epilogues)
            if (is_paired(&epilogue->part) == paired && !add_part(arena, thin, &epilogue->part)) return false;
    return true;
}

static bool is_read_by(const Step *step, int node) {
    FOR_EACH (read, step->reads)
        if (*read == node) return true;
    return false;
}

/* Everything but the sums must come from other steps, which the two are known to wait for. */
static bool parts_suffice(Plan *plan, const Step *step, const Step *kernel) {
    if (!make_parts(plan->arena, step->thin)) return false;
    FOR_EACH (part, step->thin->parts) {
        const Body *body = build_epilogue(&plan->scratch, plan, step->thin, part);
        const bool *live = live_exprs(&plan->scratch, body);
        FOR_EACH (expr, body->exprs) {
            if (expr->kind != EXPR_LOAD || !live[expr - body->exprs.items]) continue;
            const Step *maker = plan->values[expr->node].step;
            if (maker == step || !(is_read_by(step, expr->node) || is_read_by(kernel, expr->node))) return false;
        }
    }
    return true;
}

/* The reads of products, in terms of the nest's loops, which are cut where that removes a quotient. */
static Sums find_reads(Plan *plan, const ThinMatmul *thin, Nest *nest) {
    for (;;) {
        BodyBuilder b = new_body_builder(&plan->scratch, &plan->scratch, plan, NULL, NULL);
        Sums s = {.thin = thin};
        b.intercept = from_sums, b.context = &s;
        const Walk *walk = nest->walks.items;
        const Shape *domain = statement_domain(plan, walk->node);
        const Index *flat = index_constant(b.pool, 0);
        for (int l = 0; l < nest->loop_count; l++)
            flat = index_add(b.pool, flat, index_variable(b.pool, l, nest->sizes[l]), walk->strides[l]);
        Point at;
        unflatten_point(&b, flat, domain->dims, domain->rank, at.dims);
        if (plan->values[walk->node].updates)
            add_update(&b, walk->node, &at);
        else
            compute_at(&b, walk->node, &at, NO_EXPR);
        if (!b.pool->cut_inner || !nest_cut(nest, b.pool->cut_loop, b.pool->cut_inner)) return s;
    }
}

/* Adds the loops that an index is made of, if they count densely. Returns how far, or 0. */
static int64_t add_loops(Epilogue *epilogue, const Nest *nest, const Index *index, bool of_tokens) {
    int64_t size = 1;
    for (int found = 0; found < index->count; found++) {
        const Term *term = index->terms;
        while (term < index->terms + index->count && term->factor != size) term++;
        if (term == index->terms + index->count || term->atom->kind != ATOM_VARIABLE ||
            term->atom->which >= MAX_LOOPS || epilogue->loop_count == MAX_LOOPS)
            return 0;
        __typeof__(*epilogue->loops) *loop = &epilogue->loops[epilogue->loop_count++];
        loop->size = nest->sizes[term->atom->which], loop->stride = size, loop->of_tokens = of_tokens;
        loop->domain_stride = nest->walks.items->strides[term->atom->which];
        size *= loop->size;
    }
    return size;
}

static bool is_inside(const ThinMatmul *thin, const Range *range) {
    return range->first >= 0 && range->count &&
           range->first + range->count <= thin->products.items[range->product].columns;
}

/* The statement has one element for each that this read takes. */
static bool line_up(const ThinMatmul *thin, const Nest *nest, const Read *read, Epilogue *epilogue) {
    *epilogue = (Epilogue){nest->walks.items->node, .is_stored = true};
    int64_t tokens = add_loops(epilogue, nest, read->token, true);
    Range range = {read->product, read->column->constant, add_loops(epilogue, nest, read->column, false)};
    epilogue->part = (Part){{range}, .range_count = 1};
    return tokens == thin->products.items->tokens && !read->token->constant && is_inside(thin, &range) &&
           epilogue->loop_count == nest->loop_count && !(read->token->variables & read->column->variables);
}

static bool pair_with(const ThinMatmul *thin, const Read *other, Part *part) {
    const Range *own = &part->ranges[0];
    int64_t distance = llabs(other->column->constant - own->first);
    if (other->product == own->product && distance < own->count)
        return (part->run = distance) && own->count % (2 * distance) == 0;
    part->ranges[part->range_count++] = (Range){other->product, other->column->constant, own->count};
    return is_inside(thin, &part->ranges[1]);
}

bool add_epilogue(Plan *plan, Step *step, const Step *kernel) {
    enum { MOST_READS = 8 };
    ThinMatmul *thin = step->thin;
    Nest nest = *kernel->nests.items[0];
    nest.walks.items = arena_copy(&plan->scratch, nest.walks.items, (size_t)(nest.walks.count = 1) * sizeof(Walk));
    Sums s = find_reads(plan, thin, &nest);
    bool fits = false;
    for (int i = 0; s.reads.count <= MOST_READS && i < s.reads.count * s.reads.count && !fits; i++) {
        const Read *own = &s.reads.items[i / s.reads.count], *other = &s.reads.items[i % s.reads.count];
        Epilogue epilogue;
        if (!line_up(thin, &nest, own, &epilogue) || (other != own && !pair_with(thin, other, &epilogue.part)))
            continue;
        vec_push(plan->arena, &thin->epilogues, epilogue);
        fits = parts_suffice(plan, step, kernel);
        thin->epilogues.count -= !fits;
    }
    arena_reset(&plan->scratch);
    return fits;
}

/* The columns of a stored product that no epilogue has claimed become parts of their own. */
void settle_parts(Plan *plan, ThinMatmul *thin) {
    make_parts(plan->arena, thin);
    for (int product = 0; product < thin->products.count; product++) {
        int64_t columns = thin->stored >> product & 1 ? thin->products.items[product].columns : 0;
        for (int64_t first = 0; first < columns;) {
            Range next = {product, columns, 0};
            FOR_EACH (part, thin->parts)
                FOR_EACH_OF (range, part->ranges, part->range_count)
                    if (range->product == product && range->first >= first && range->first < next.first) next = *range;
            if (next.first > first)
                vec_push(plan->arena, &thin->parts, (Part){{{product, first, next.first - first}}, .range_count = 1});
            first = next.first + next.count;
        }
    }
}
