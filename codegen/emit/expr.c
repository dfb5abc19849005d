/* A body's expressions as C. Each is defined once in the outermost scope that has its variables. */
#include "codegen/emit/writer.h"

#include <stdlib.h>

void begin_nest(Writer *w, const Nest *nest) {
    const Tiling *t = w->tiling = &nest->tiling;
    int64_t most = max64(t->rows.size + t->row_groups * t->tile_rows, t->column_groups * tile_columns(t));
    begin_body(w, nest->body, max64(most, t->partial_bytes));
}

void begin_body(Writer *w, const Body *body, int64_t largest_count) {
    w->body = body;
    w->index_type = max64(largest_count, body->pool.largest) > INT32_MAX ? "uint64_t" : "unsigned";
    w->names = arena_array(w->arena, const char *, w->body->exprs.count);
    w->totals = arena_array(w->arena, const char *, w->body->reductions.count);
    w->known = no_exprs(w);
    w->in_array = no_exprs(w);
    w->live = NULL;
    w->by_lane = false;
    for (int i = 0; i < w->body->reductions.count; i++)
        w->totals[i] = new_name(w, phrase(w, "%s_total", plan_node(w->plan, w->body->reductions.items[i].node)->name));
}

bool *no_exprs(Writer *w) { return arena_array(w->arena, bool, w->body->exprs.count); }

bool *save_scope(Writer *w) { return arena_copy(w->arena, w->known, (size_t)w->body->exprs.count); }

void restore_scope(Writer *w, bool *saved) {
    w->known = saved;
    for (int i = 0; i < w->body->exprs.count; i++) w->in_array[i] &= saved[i];
}

static const char *atom_text(Writer *w, const Atom *atom, const char *column) {
    if (atom->kind == ATOM_VALUE) return expr_text(w, atom->which);
    if (atom->kind == ATOM_VARIABLE) {
        if (atom->which < MAX_LOOPS) return phrase(w, "i%d", atom->which);
        if (atom->which == VAR_ROW || atom->which == VAR_COLUMN) return atom->which == VAR_ROW ? "row" : column;
        w->takes_place = true;
        return phrase(w, "(%s)place.%s", w->index_type, atom->which == VAR_RANK ? "rank" : "microbatch");
    }
    bool is_sum = atom->of->count > 1 || atom->of->constant;
    return phrase(w, is_sum ? "(%s) %c %lld" : "%s %c %lld", index_text(w, atom->of, column),
                  atom->kind == ATOM_QUOTIENT ? '/' : '%', (long long)atom->by);
}

static int by_factor(const void *a, const void *b) {
    const Term *x = a, *y = b;
    return x->factor != y->factor ? (x->factor < y->factor ? 1 : -1) : x->atom->id - y->atom->id;
}

/* The arithmetic is unsigned, so a sum may pass through negative values. */
const char *index_text(Writer *w, const Index *index, const char *column) {
    Text text = {.arena = w->arena};
    Term *terms = arena_copy(w->arena, index->terms, (size_t)index->count * sizeof *terms);
    qsort(terms, (size_t)index->count, sizeof *terms, by_factor);
    bool constant_leads = !index->count || terms[0].factor < 0;
    if (constant_leads) text_printf(&text, "%lld", (long long)index->constant);
    FOR_EACH_OF (term, terms, index->count) {
        if (text.length) text_add(&text, term->factor < 0 ? " - " : " + ");
        text_add(&text, atom_text(w, term->atom, column));
        if (llabs(term->factor) != 1) text_printf(&text, " * %lld", llabs(term->factor));
    }
    if (!constant_leads && index->constant)
        text_printf(&text, " %c %lld", index->constant < 0 ? '-' : '+', llabs(index->constant));
    return text_string(&text);
}

const char *multiple_of(Writer *w, const char *count, int64_t factor) {
    if (strcmp(w->index_type, "unsigned") != 0) count = phrase(w, "(%s)%s", w->index_type, count);
    return factor == 1 ? count : phrase(w, "%s * %lld", count, LL(factor));
}

const char *expr_text(Writer *w, int index) {
    const Expr *expr = &w->body->exprs.items[index];
    if (expr->kind == EXPR_CONSTANT) return scalar_literal(w->arena, expr->dtype, expr->constant);
    if (expr->kind == EXPR_TOTAL)
        return phrase(w, w->body->varies[index] ? "%s[lane]" : "%s", w->totals[expr->constant.i]);
    return w->in_array[index] ? phrase(w, "%s[lane]", w->names[index]) : w->names[index];
}

const char *accumulator_type(Writer *w, int index) {
    const Node *node = plan_node(w->plan, index), *x = graph_arg(w->plan->graph, node, 0);
    const char *type =
        x->dtype == DT_BOOL ? "int32_t" : (dtype_is_int8(x->dtype) ? storage_type : compute_type)(x->dtype);
    switch (node->op) {
    case OP_WELFORD: return "tcc_welford";
    case OP_MAX_SUM_EXP: return "tcc_max_sum_exp";
    case OP_ARGMAX:
        return phrase(w, "tcc_argmax<%s, %s>", type, accumulator_words(w->plan, index) > 2 ? "int64_t" : "int32_t");
    default:
        return phrase(w, "%s<%s>",
                      node->op == OP_SUM   ? "tcc_sum"
                      : node->op == OP_MAX ? "tcc_maximum"
                                           : "tcc_minimum",
                      type);
    }
}

const char *addend_text(Writer *w, const char *accumulator, int value, int mask, int position) {
    const char *x = expr_text(w, value), *at = position == NO_EXPR ? "" : phrase(w, ", %s", expr_text(w, position));
    const char *added = phrase(w, "%s.add(%s%s)", accumulator, x, at);
    return mask == NO_EXPR ? added : phrase(w, "%s ? %s : %s", expr_text(w, mask), added, accumulator);
}

Level level_of(const Writer *w, int index) {
    uint32_t variables = w->body->exprs.items[index].variables;
    if (w->body->varies[index]) return LEVEL_LANE;
    return variables >> VAR_COLUMN & 1 ? LEVEL_VECTOR : variables >> VAR_ROW & 1 ? LEVEL_ROW : LEVEL_KERNEL;
}

/* nvcc computes a block of random words once only if its number is the very same expression in each of four lanes. */
static const char *shared_block_text(Writer *w, const Expr *philox) {
    const Expr *counter = &w->body->exprs.items[philox->args[2]];
    if (!w->by_lane || w->tiling->width < 4 || counter->kind != EXPR_INDEX ||
        !is_vector_access(w->body, counter->index, NO_EXPR, w->tiling->width))
        return NULL;
    return phrase(w, "tcc_philox_word(%s, %s, (%s) / 4 + lane / 4, %s)", expr_text(w, philox->args[0]),
                  expr_text(w, philox->args[1]), index_text(w, counter->index, "column"),
                  expr_text(w, philox->args[2]));
}

static const char *op_text(Writer *w, const Expr *expr) {
    const char *shared = expr->op == OP_PHILOX ? shared_block_text(w, expr) : NULL;
    if (shared) return shared;
    if (expr->constant.i) return phrase(w, "tcc_quick_exp(%s)", expr_text(w, expr->args[0]));
    const OpInfo *info = &op_table[expr->op];
    int typed = expr->args[expr->op == OP_WHERE];
    bool on_integers = !dtype_is_float(w->body->exprs.items[typed].dtype);
    Text text = {.arena = w->arena};
    for (const char *c = on_integers && info->c_integer ? info->c_integer : info->c; *c; c++) {
        if (*c == '$')
            text_add(&text, expr_text(w, expr->args[*++c - '0']));
        else
            text_append(&text, c, 1);
    }
    return text_string(&text);
}

bool may_change(const Writer *w, const Expr *load) {
    return load->overwritten || (w->awaits && !is_fixed(w->plan, load->node));
}

const char *load_call(Writer *w, const Expr *load, int width, const char *column) {
    const char *pointer = node_parameter(w, load->node, false), *offset = index_text(w, load->index, column);
    bool changes = may_change(w, load);
    const char *vector = changes ? "tcc_load" : "tcc_fetch", *scalar = changes ? "tcc_get" : "tcc_fetch_one";
    if (!load->constant.i)
        return phrase(w, "%s(&%s[%s])", width ? phrase(w, "%s<%d>", vector, width) : scalar, pointer, offset);
    const char *sum = phrase(w, "tcc_sum_over_peers<%s, %d, %d>(peers, %s)", storage_type(load->dtype),
                             width ? width : 1, (int)load->constant.i, offset);
    return width ? sum : phrase(w, "tcc_only_element(%s)", sum);
}

const char *guard_text(Writer *w, int guard) {
    const char *own = guard == NO_EXPR ? NULL : expr_text(w, guard);
    return !w->idles ? own : own ? phrase(w, "%s && %s", w->counts, own) : w->counts;
}

static const char *load_text(Writer *w, int index, const char *column) {
    const Expr *expr = &w->body->exprs.items[index];
    const char *get = load_call(w, expr, 0, column);
    const char *guard = guard_text(w, expr->args[0]);
    if (w->live && level_of(w, index) == LEVEL_ROW) guard = guard ? phrase(w, "%s && %s", w->live, guard) : w->live;
    return guard ? phrase(w, "%s ? %s : 0", guard, get) : get;
}

static const char *definition(Writer *w, int index) {
    const Expr *expr = &w->body->exprs.items[index];
    const char *column = w->by_lane && w->body->varies[index] ? "(column + lane)" : "column";
    const char *x = expr->args[0] == NO_EXPR ? NULL : expr_text(w, expr->args[0]);
    bool is_wide = strcmp(w->index_type, "unsigned") != 0;
    switch (expr->kind) {
    case EXPR_INDEX: return phrase(w, "(%s)(%s)", compute_type(expr->dtype), index_text(w, expr->index, column));
    case EXPR_INSIDE:
        return phrase(w, "(%s)(%s) %s 0", is_wide ? "int64_t" : "int32_t", index_text(w, expr->index, column),
                      expr->constant.i ? "<" : ">=");
    case EXPR_LOAD: return load_text(w, index, column);
    case EXPR_CONVERT:
        return phrase(w, "tcc_convert<%s>(%s)", storage_type(dtype_is_float(expr->dtype) ? DT_F32 : expr->dtype), x);
    case EXPR_ROUND: return phrase(w, "tcc_round<%s>(%s)", storage_type(expr->dtype), x);
    case EXPR_BOUND:
        return phrase(w, "(%s)tcc_min(tcc_max((int64_t)%s, 0), %lld)", w->index_type, x, (long long)expr->constant.i);
    case EXPR_FOLD:
        return addend_text(w, x ? x : phrase(w, "%s()", accumulator_type(w, expr->node)), expr->args[1], expr->args[2],
                           expr->args[3]);
    case EXPR_RESULT:
        return phrase(w, expr->dtype == DT_BOOL ? "%s.%s() > 0" : "%s.%s()", x, expr->constant.i ? "second" : "first");
    default: return op_text(w, expr);
    }
}

enum { LONGEST_INLINED = 50 };

static bool is_one_term(const char *text) {
    int depth = 0;
    for (const char *at = text; *at && (depth || *at != ' '); text = ++at)
        depth += (*at == '(' || *at == '[') - (*at == ')' || *at == ']');
    return !*text;
}

/* Fewer lines make smaller diffs. */
static bool is_worth_inlining(const Writer *w, int index, const char *value) {
    const Expr *expr = &w->body->exprs.items[index];
    bool is_arithmetic = expr->kind == EXPR_OP || expr->kind == EXPR_ROUND || expr->kind == EXPR_RESULT;
    return (expr->kind == EXPR_FOLD || (is_arithmetic && dtype_is_float(expr->dtype))) &&
           strlen(value) < LONGEST_INLINED;
}

void define_needed(Writer *w, const bool *marked, Level level) {
    bool *needed = arena_copy(w->arena, marked, (size_t)w->body->exprs.count);
    mark_needed(w->body, needed, w->known);
    int *users = arena_array(w->arena, int, w->body->exprs.count);
    FOR_EACH (expr, w->body->exprs)
        for (int a = 0; a < COUNT(expr->args); a++)
            if (expr->args[a] != NO_EXPR) users[expr->args[a]] += needed[expr - w->body->exprs.items] ? 1 : 2;
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *expr = &w->body->exprs.items[i];
        if (!needed[i] || w->known[i] || level_of(w, i) > level || expr->kind == EXPR_CONSTANT ||
            expr->kind == EXPR_TOTAL)
            continue;
        const char *value = definition(w, i);
        const char *type = expr->kind == EXPR_FOLD    ? "auto"
                           : expr->kind == EXPR_BOUND ? w->index_type
                                                      : compute_type(expr->dtype);
        w->known[i] = true;
        if (users[i] == 1 && !marked[i] && is_worth_inlining(w, i, value)) {
            w->names[i] = is_one_term(value) && !strchr("-(!", *value) ? value : phrase(w, "(%s)", value);
            continue;
        }
        w->names[i] = new_name(w, plan_node(w->plan, expr->origin)->name);
        line(w, "const %s %s = %s;", type, w->names[i], value);
    }
}

const char *repack_text(Writer *w, const Store *store, const char *array) {
    Dtype dtype = plan_node(w->plan, store->node)->dtype;
    if (dtype == DT_F8E5M2 && stored_value(w->plan, w->body, store) == store->value)
        return phrase(w, "tcc_repack_unrounded(%s)", array);
    return phrase(w, "tcc_repack<%s>(%s)", storage_type(dtype), array);
}

void put_element(Writer *w, const Store *store, const char *column) {
    const char *pointer = node_parameter(w, store->node, true),
               *value = expr_text(w, stored_value(w->plan, w->body, store));
    const char *condition = guard_text(w, store->guard), *guard = condition ? phrase(w, "if (%s) ", condition) : "";
    const char *offset = index_text(w, store->offset, column);
    if (plan_node(w->plan, store->node)->dtype == DT_F8E5M2)
        line(w, "%stcc_store(&%s[%s], %s);", guard, pointer, offset, repack_text(w, store, phrase(w, "{%s}", value)));
    else
        line(w, "%stcc_put(&%s[%s], %s);", guard, pointer, offset, value);
}
