#include "codegen/attention/problem.h"

const char *const attend_tensor_names[AT_TENSORS] = {
    "q", "k", "v", "dout", "lse", "delta", "first_result", "second_result"};

void emit_sizes(Writer *w, const Attention *a) {
    const Attrs *attrs = a->node->attrs;
    line(w, "typedef %s T;", storage_type(a->dtype));
    line(w, "static constexpr int batch = %lld, heads = %lld, groups = %lld, queries = %lld, keys = %lld;",
         LL(a->batch), LL(a->heads), LL(a->groups), LL(a->queries), LL(a->keys));
    line(w, "static constexpr int qk_size = %lld, v_size = %lld;", LL(a->qk_size), LL(a->v_size));
    line(w, "static constexpr float scale = %s, softcap = %s;",
         scalar_literal(w->arena, DT_F32, (Scalar){.f = attrs->scale}),
         scalar_literal(w->arena, DT_F32, (Scalar){.f = attrs->softcap}));
    line(w, "static constexpr bool biased = %s, has_sinks = %s;", truth(attrs->biased),
         truth(attend_operands(a->node).sinks));
    line(w, "static constexpr bool causal = %s, masked = %s, has_second_result = %s;", truth(attrs->causal),
         truth(attrs->masked), truth(a->tensors[AT_SECOND_RESULT].node != NO_NODE));
}

/* Of a function of some loops, which names those that it uses. */
static const char *parameters(Writer *w, uint32_t loops, uint32_t used) {
    Text text = {.arena = w->arena};
    for (int loop = 0; loop <= SCORE_KEY; loop++) {
        if (!(loops >> loop & 1)) continue;
        text_printf(&text, "%s%s", text.length ? ", " : "", w->index_type);
        if (used >> loop & 1) text_printf(&text, " i%d", loop);
    }
    return text_string(&text);
}

/* Through a value of the body, an index may depend on a loop that it does not name. */
static uint32_t named_loops(const Index *index) {
    uint32_t loops = 0;
    FOR_EACH_OF (term, index->terms, index->count)
        loops |= term->atom->of                      ? named_loops(term->atom->of)
                 : term->atom->kind == ATOM_VARIABLE ? term->atom->variables
                                                     : 0;
    return loops;
}

/* Marks all that the marked expressions need, and returns the loops that their definitions name. */
static uint32_t complete(Writer *w, bool *needed) {
    uint32_t loops = 0;
    mark_needed(w->body, needed, w->known);
    for (int i = 0; i < w->body->exprs.count; i++)
        if (needed[i] && !w->known[i] && w->body->exprs.items[i].index)
            loops |= named_loops(w->body->exprs.items[i].index);
    return loops;
}

enum { OF_ROW = 7, OF_QUERY = 7, OF_KEY = 11, OF_SCORE = 15 };

/* Returns the condition under which the row exists, or NULL. */
static const char *open_row_function(Writer *w, const char *heading, const Rows *rows, const Boxes *boxes) {
    begin_body(w, build_row_body(w->arena, w->plan, rows, boxes), 0);
    bool *needed = live_exprs(w->arena, w->body);
    uint32_t used = complete(w, needed);
    FOR_EACH (result, w->body->stores) used |= named_loops(result->offset);
    open_block(w, "TCC_METHOD %s(%s) const", heading, parameters(w, OF_ROW, used));
    define_needed(w, needed, LEVEL_LANE);
    return rows->table == NO_NODE ? NULL : expr_text(w, w->body->stores.items[0].guard);
}

static const char *result_index(Writer *w, int result) {
    return index_text(w, w->body->stores.items[result].offset, NULL);
}

void emit_address(Writer *w, const Attention *a, AttendTensor tensor) {
    const Rows *rows = &a->tensors[tensor];
    if (rows->node == NO_NODE) return;
    const char *pointer = node_parameter(w, rows->holder, tensor >= AT_FIRST_RESULT);
    const char *exists = open_row_function(w, phrase(w, "auto %s", attend_tensor_names[tensor]), rows, NULL);
    const char *address = phrase(w, "&%s[%s]", pointer, result_index(w, 0));
    line(w, "return %s;", exists ? phrase(w, "%s ? %s : nullptr", exists, address) : address);
    close_block(w);
}

void emit_corner(Writer *w, const Attention *a, AttendTensor tensor, const Boxes *boxes) {
    const char *name = attend_tensor_names[tensor];
    line(w, "static constexpr int %s_box_rows = %d;", name, boxes->box_rows);
    const char *exists = open_row_function(w, phrase(w, "tcc_box %s_box", name), &a->tensors[tensor], boxes);
    if (exists) line(w, "if (!%s) return tcc_nowhere();", exists);
    const char *row = result_index(w, 0), *outer = result_index(w, 1), *page = result_index(w, 2);
    line(w, "return tcc_box_at(%s, %s, %s);", row, outer, page);
    close_block(w);
}

/* Facts are what depends on one side alone, and is used by what depends on both. A kernel works them out once for a row
 * or a column of scores. What depends on neither counts as the query's. */
static bool is_fact(const Expr *expr, int loop) {
    bool of_query = expr->variables >> SCORE_QUERY & 1, of_key = expr->variables >> SCORE_KEY & 1;
    return expr->kind != EXPR_CONSTANT && (loop == SCORE_KEY ? of_key && !of_query : !of_key);
}

static void emit_facts(Writer *w, int loop, const bool *used, const char **fields) {
    const char *side = loop == SCORE_KEY ? "key" : "query";
    int position = w->body->stores.items[loop == SCORE_KEY ? GIVES_KEY_POSITION : GIVES_QUERY_POSITION].value;
    bool *needed = no_exprs(w);
    Text declarations = {.arena = w->arena}, values = {.arena = w->arena};
    w->known = no_exprs(w);
    for (int i = 0; i < w->body->exprs.count; i++)
        needed[i] = i == position || (used[i] && is_fact(&w->body->exprs.items[i], loop));
    uint32_t loops = complete(w, needed);

    Text before = w->text;
    w->text = (Text){.arena = w->arena};
    open_block(w, "TCC_METHOD %s_facts of_%s(%s) const", side, side,
               parameters(w, loop == SCORE_KEY ? OF_KEY : OF_QUERY, loops));
    define_needed(w, needed, LEVEL_LANE);
    if (position != NO_EXPR) {
        text_add(&declarations, " int32_t position;");
        text_add(&values, expr_text(w, position));
    }
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *expr = &w->body->exprs.items[i];
        if (!used[i] || !is_fact(expr, loop)) continue;
        fields[i] = phrase(w, "%s.%s", side, w->names[i]);
        text_printf(&declarations, " %s %s;", expr->kind == EXPR_BOUND ? w->index_type : compute_type(expr->dtype),
                    w->names[i]);
        text_printf(&values, "%s%s", values.length ? ", " : "", w->names[i]);
    }
    line(w, "return {%s};", text_string(&values));
    close_block(w);
    const char *function = text_string(&w->text);
    w->text = before;
    line(w, "struct %s_facts {%s%s};", side, text_string(&declarations), declarations.length ? " " : "");
    text_add(&w->text, function);
}

static void emit_score_function(Writer *w, const char *heading, int result, const bool *facts, const char **fields) {
    int value = w->body->stores.items[result].value;
    if (value == NO_EXPR) return;
    bool *needed = no_exprs(w);
    needed[value] = true;
    w->known = arena_copy(w->arena, facts, (size_t)w->body->exprs.count);
    w->names = fields;
    line(w, "TCC_METHOD %s(%s, [[maybe_unused]] const query_facts &query,", heading,
         parameters(w, OF_SCORE, complete(w, needed)));
    open_block(w, "                     [[maybe_unused]] const key_facts &key) const");
    define_needed(w, needed, LEVEL_LANE);
    line(w, "return %s;", expr_text(w, value));
    close_block(w);
}

static void emit_sink(Writer *w) {
    int value = w->body->stores.items[GIVES_SINK].value;
    if (value == NO_EXPR) return;
    bool *needed = no_exprs(w);
    needed[value] = true;
    w->known = no_exprs(w);
    open_block(w, "TCC_METHOD float sink(%s) const", parameters(w, 1u << SCORE_HEAD, complete(w, needed)));
    define_needed(w, needed, LEVEL_LANE);
    line(w, "return %s;", expr_text(w, value));
    close_block(w);
}

void emit_scores(Writer *w, const Body *scores) {
    begin_body(w, scores, 0);
    bool *facts = no_exprs(w), *used = no_exprs(w);
    const char **fields = arena_array(w->arena, const char *, scores->exprs.count);
    for (int i = 0; i < scores->exprs.count; i++) {
        const Expr *expr = &scores->exprs.items[i];
        /* An accumulator has no type that could be named. */
        facts[i] = expr->kind != EXPR_FOLD && (is_fact(expr, SCORE_QUERY) || is_fact(expr, SCORE_KEY));
    }
    for (int result = GIVES_MASK; result < GIVES_SINK; result++)
        if (scores->stores.items[result].value != NO_EXPR) used[scores->stores.items[result].value] = true;
    mark_needed(scores, used, facts);
    for (int i = 0; i < scores->exprs.count; i++) used[i] &= facts[i];
    emit_facts(w, SCORE_QUERY, used, fields);
    emit_facts(w, SCORE_KEY, used, fields);
    emit_score_function(w, "bool mask", GIVES_MASK, facts, fields);
    emit_score_function(w, "float bias", GIVES_BIAS, facts, fields);
    emit_score_function(w, "float weight", GIVES_WEIGHT, facts, fields);
    emit_score_function(w, "int64_t bin", GIVES_BIN, facts, fields);
    emit_sink(w);
}
