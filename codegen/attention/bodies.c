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
    AttendOperands at = attend_operands(a->node);
    const int operands[SCORE_RESULTS] = {at.query_positions, at.key_positions, at.mask, at.bias,
                                         at.weights,         at.bins,          at.sinks};
    FOR_EACH_OF (operand, operands, SCORE_RESULTS) {
        const Shape *shape = &graph_arg(plan->graph, a->node, *operand)->shape;
        Point point;
        for (int d = 0; *operand && d < shape->rank; d++)
            point.dims[d] = index_variable(b.pool, score_dim_of(plan->graph, a->node, *operand, d), shape->dims[d]);
        add_result(&b, *operand ? value_at(&b, a->node->args[*operand], &point, NO_EXPR) : NO_EXPR, NO_EXPR, NULL);
    }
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
    FOR_EACH_OF (term, expr->index->terms, expr->index->count)
        if (term->atom->variables >> loop & 1 && (term->atom->kind != ATOM_VARIABLE || term->factor != 1)) return false;
    return expr->variables >> loop & 1;
}

static void add_loads(Plan *plan, const Body *body, IntVec *nodes) {
    const bool *live = live_exprs(&plan->scratch, body);
    FOR_EACH (expr, body->exprs) {
        bool is_new = expr->kind == EXPR_LOAD && live[expr - body->exprs.items];
        FOR_EACH (node, *nodes) is_new &= *node != expr->node;
        if (is_new) vec_push(&plan->scratch, nodes, expr->node);
    }
}

static IntVec loaded_nodes(Plan *plan, const Attention *a) {
    IntVec nodes = {0};
    add_loads(plan, build_score_body(&plan->scratch, plan, a), &nodes);
    for (int i = AT_K; i <= AT_V; i++)
        if (a->tensors[i].table != NO_NODE)
            add_loads(plan, build_row_body(&plan->scratch, plan, &a->tensors[i], NULL), &nodes);
    return nodes;
}

/* A kernel has room for only so many pointers. If its operands would load more, some of them are stored. */
void add_attention_reads(Plan *plan, Step *step) {
    enum { MOST_LOADED = MAX_STEP_BUFFERS - AT_TENSORS - 2 /* scratch */ };
    const Attention *a = step->attention;
    IntVec nodes = loaded_nodes(plan, a);
    for (int i = a->node->arg_count - 1; nodes.count > MOST_LOADED; i--) {
        int operand = i < attention_tensors(a->node) ? a->tensors[i].table : a->node->args[i];
        if (operand == NO_NODE || plan->values[operand].made != MADE_INLINE) continue;
        plan->values[operand].made = MADE_IN_KERNEL;
        nodes = loaded_nodes(plan, a);
    }
    FOR_EACH (node, nodes) {
        plan->values[*node].readers++;
        vec_push(plan->arena, &step->reads, *node);
    }
    arena_reset(&plan->scratch);
}
