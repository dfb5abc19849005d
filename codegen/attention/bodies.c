/* What an attention kernel computes by generated code: where rows lie, and what decides a score. */
#include "codegen/attention/attention.h"
#include "codegen/fuse/body_builder.h"

static void add_result(BodyBuilder *b, int value, int guard, const Index *offset) {
    Store result = {.value = value, .guard = guard, .offset = offset ? offset : index_constant(b->pool, 0)};
    vec_push(b->arena, &b->body->stores, result);
}

static Body *finish(BodyBuilder *b) {
    b->body->varies = arena_array(b->arena, bool, b->body->exprs.count);
    return b->body;
}

Body *build_score_body(Arena *arena, const Plan *plan, const Attention *a) {
    BodyBuilder b = new_body_builder(arena, arena, plan, NULL, NULL);
    const Attrs *attrs = a->node->attrs;
    const int *next = a->node->args + attention_tensors(a->node);
    Shape scores = {4, {a->batch, a->heads, a->queries, a->keys}};
    Point at;
    for (int d = 0; d < scores.rank; d++) at.dims[d] = index_variable(b.pool, d, scores.dims[d]);
    for (int loop = SCORE_QUERY; loop <= SCORE_KEY; loop++)
        add_result(&b, attrs->causal ? value_at(&b, *next++, &(Point){{at.dims[loop]}}, NO_EXPR) : NO_EXPR, NO_EXPR,
                   NULL);
    add_result(&b, attrs->masked ? operand_at(&b, *next++, &scores, &at, NO_EXPR) : NO_EXPR, NO_EXPR, NULL);
    return finish(&b);
}

Body *build_row_body(Arena *arena, const Plan *plan, const Rows *rows, const Boxes *boxes) {
    BodyBuilder b = new_body_builder(arena, arena, plan, NULL, NULL);
    const Shape *shape = &plan_node(plan, rows->node)->shape;
    const Index *page = index_constant(b.pool, 0);
    int exists = NO_EXPR;
    Point at, entry;
    for (int d = 0; d < shape->rank; d++) at.dims[d] = index_variable(b.pool, d, d < 3 ? shape->dims[d] : 1);
    if (rows->table != NO_NODE) {
        const Shape *table = &plan_node(plan, b.origin = rows->table)->shape;
        unflatten_point(&b, offset_in(&b, &rows->entries, shape, &at), table->dims, table->rank, entry.dims);
        int picked = value_at(&b, rows->table, &entry, NO_EXPR);
        page = make_bounded(&b, picked, rows->pages);
        exists = make_is_index(&b, picked, rows->pages);
    }
    if (boxes) {
        add_result(&b, NO_EXPR, exists, index_modulo(b.pool, at.dims[2], boxes->sizes[1]));
        add_result(&b, NO_EXPR, exists, offset_in(&b, &boxes->outer, shape, &at));
        add_result(&b, NO_EXPR, exists, page);
    } else {
        add_result(&b, NO_EXPR, exists,
                   index_add(b.pool, offset_in(&b, &rows->layout, shape, &at), page, rows->page_stride));
    }
    return finish(&b);
}

bool rises_by_one(const Body *body, int index, int loop) {
    const Expr *expr = &body->exprs.items[index];
    if (expr->kind == EXPR_OP && expr->op == OP_ADD) {
        for (int i = 0; i < 2; i++)
            if (!(body->exprs.items[expr->args[i]].variables >> loop & 1))
                return rises_by_one(body, expr->args[!i], loop);
        return false;
    }
    if (expr->kind != EXPR_INDEX) return false;
    for (const Term *term = expr->index->terms; term < expr->index->terms + expr->index->count; term++)
        if (term->atom->variables >> loop & 1 && (term->atom->kind != ATOM_VARIABLE || term->factor != 1)) return false;
    return expr->variables >> loop & 1;
}

static void add_reads(Plan *plan, Step *step, const Body *body) {
    const bool *live = live_exprs(&plan->scratch, body);
    FOR_EACH (expr, body->exprs) {
        if (expr->kind != EXPR_LOAD || !live[expr - body->exprs.items]) continue;
        plan->values[expr->node].readers++;
        vec_push(plan->arena, &step->reads, expr->node);
    }
    arena_reset(&plan->scratch);
}

void add_attention_reads(Plan *plan, Step *step) {
    const Attention *a = step->attention;
    add_reads(plan, step, build_score_body(&plan->scratch, plan, a));
    for (int i = AT_K; i <= AT_V; i++)
        if (a->tensors[i].table != NO_NODE)
            add_reads(plan, step, build_row_body(&plan->scratch, plan, &a->tensors[i], NULL));
}
