/* Writes the functions that fetch a chunk of weights and widen it.
 *
 * A GPU has only about five instructions to spend on a 4-bit weight. So where it gives the same bits, two weights are
 * computed at once, as a pair of 16-bit floats. Anything else is computed as in other kernels, one weight at a time. */
#include "codegen/thin/fields.h"

typedef struct {
    Writer *w;
    const Weights *weights;
    Dtype dtype;
    const Field *fields;
    bool writes; /* and does not only try whether pairs would do */
} Unpacker;

static const Expr *expr_at(const Unpacker *u, int expr) { return &u->weights->body->exprs.items[expr]; }

static const char *vector_text(const Unpacker *u, int vector) {
    return phrase(u->w, "%s.v%d", u->weights->vectors.items[vector].of_row ? "shared" : "raw", vector);
}

static const char *word_text(const Unpacker *u, const Field *f) {
    return phrase(u->w, f->shift ? "%s.words[%d] >> %d" : "%s.words[%d]", vector_text(u, f->vector), f->word, f->shift);
}

static const char *scalar_text(const Unpacker *u, int expr) {
    if (!u->writes) return "";
    bool *marked = no_exprs(u->w);
    marked[expr] = true;
    define_needed(u->w, marked, LEVEL_LANE);
    return expr_text(u->w, expr);
}

static bool is_plain_field(const Field *f) { return f->known && f->bits && !f->scale; }

/* The dtype holds every integer from low to high. */
static bool holds(const Unpacker *u, int64_t low, int64_t high) {
    int64_t most = u->dtype == DT_BF16 ? 256 : 2048;
    return low >= -most && high <= most;
}

static const char *field_pair(const Unpacker *u, const Field *a, const Field *b) {
    int unit = u->dtype == DT_BF16 ? 128 : 1024;
    if (!is_plain_field(a) || !is_plain_field(b) || a->vector != b->vector || a->word != b->word ||
        b->shift != a->shift + 16 || a->bits != b->bits || a->flip != b->flip || a->addend != b->addend ||
        1L << a->bits > unit || !holds(u, a->addend - unit, a->high))
        return NULL;
    return phrase(u->w, "tcc_field_pair<T, %d, %lld>(%s, %lld)", a->bits, LL(a->flip), word_text(u, a), LL(a->addend));
}

/* Through conversions and wraps that change nothing. */
static int unwrapped(const Unpacker *u, int expr) {
    for (const Expr *e; (e = expr_at(u, expr))->kind == EXPR_CONVERT || e->kind == EXPR_ROUND; expr = e->args[0]) {
        const Field *from = &u->fields[e->args[0]];
        if (!dtype_is_integer(expr_at(u, e->args[0])->dtype) || from->low < dtype_lowest(e->dtype) ||
            from->high > dtype_highest(e->dtype))
            break;
    }
    return expr;
}

/* Two fields less or plus one small number, such as a zero point. */
static const char *integer_pair(const Unpacker *u, int a, int b) {
    const Expr *x = expr_at(u, unwrapped(u, a)), *y = expr_at(u, unwrapped(u, b));
    if (x->kind != EXPR_OP || y->kind != EXPR_OP || x->op != y->op || (x->op != OP_ADD && x->op != OP_SUB) ||
        x->args[1] != y->args[1])
        return NULL;
    const Field *shared = &u->fields[x->args[1]], *result = &u->fields[unwrapped(u, a)];
    const char *fields = field_pair(u, &u->fields[x->args[0]], &u->fields[y->args[0]]);
    if (!fields || !holds(u, shared->low, shared->high) || !holds(u, result->low, result->high)) return NULL;
    return phrase(u->w, "tcc_%s_pairs<T>(%s, tcc_twice<T>((float)%s))", op_table[x->op].name, fields,
                  scalar_text(u, x->args[1]));
}

/* Its value is one of the dtype's, or may be rounded to one. */
static bool fits_dtype(const Unpacker *u, int expr) {
    const Expr *e = expr_at(u, expr);
    if (e->kind == EXPR_CONSTANT) return dtype_round(u->dtype, e->constant.f) == e->constant.f;
    if (e->dtype == u->dtype || (dtype_is_fp8(e->dtype) && (e->kind == EXPR_LOAD || e->kind == EXPR_ROUND)))
        return true;
    return e->kind == EXPR_CONVERT && holds(u, u->fields[e->args[0]].low, u->fields[e->args[0]].high);
}

/* NULL unless instructions on pairs can compute the two. They always round, which the caller may ask for. */
static const char *pair_text(const Unpacker *u, int a, int b, bool rounded) {
    const Expr *x = expr_at(u, a), *y = expr_at(u, b);
    if (a == b) return rounded || fits_dtype(u, a) ? phrase(u->w, "tcc_twice<T>(%s)", scalar_text(u, a)) : NULL;
    if (is_plain_field(&u->fields[a]) && is_plain_field(&u->fields[b])) {
        if (u->dtype != DT_BF16 || u->fields[a].bits < 8) return field_pair(u, &u->fields[a], &u->fields[b]);
        const char *first = scalar_text(u, a); /* a byte is too long for the mantissa, so it goes through f32 */
        return phrase(u->w, "tcc_narrow_pair<T>(%s, %s)", first, scalar_text(u, b));
    }
    if (x->kind != y->kind || x->dtype != y->dtype || x->op != y->op) return NULL;
    if (x->kind == EXPR_ROUND) return x->dtype == u->dtype ? pair_text(u, x->args[0], y->args[0], true) : NULL;
    if (x->kind == EXPR_CONVERT) return integer_pair(u, x->args[0], y->args[0]);
    if (x->kind == EXPR_LOAD) {
        int vector = u->weights->vector_of[a], lane = u->weights->lane_of[a];
        bool neighbours = vector >= 0 && vector == u->weights->vector_of[b] && u->weights->lane_of[b] == lane + 1;
        if (!neighbours || lane % 2 || !fits_dtype(u, a)) return NULL;
        return phrase(u->w, "tcc_lane_pair<T, %d>(%s)", lane, vector_text(u, vector));
    }
    /* Rounding a sum or a product of two such values to f32 first would change nothing. */
    if (x->kind != EXPR_OP || (x->op != OP_ADD && x->op != OP_SUB && x->op != OP_MUL) || !(rounded || fits_dtype(u, a)))
        return NULL;
    const char *first = pair_text(u, x->args[0], y->args[0], false);
    const char *second = first ? pair_text(u, x->args[1], y->args[1], false) : NULL;
    return second ? phrase(u->w, "tcc_%s_pairs<T>(%s, %s)", op_table[x->op].name, first, second) : NULL;
}

/* Pair i of a piece: its elements are `distance` apart. */
static const char *nth_pair(const Unpacker *u, int piece, int i, int distance) {
    const int *first = &u->weights->elements[piece * PIECE + i / distance * 2 * distance + i % distance];
    return pair_text(u, first[0], first[distance], true);
}

/* 0 if there is none at which all weights make pairs. */
static int find_pair_distance(const Unpacker *u, int pieces) {
    for (int distance = 1; distance < PIECE && dtype_is_half(u->dtype); distance *= 2) {
        int paired = 0;
        while (paired < 4 * pieces && nth_pair(u, paired / 4, paired % 4, distance)) paired++;
        if (paired == 4 * pieces) return distance;
    }
    return 0;
}

static void emit_piece(const Unpacker *u, int piece, int distance) {
    const char *parts[PIECE];
    int count = distance ? PIECE / 2 : PIECE;
    for (int i = 0; i < count; i++)
        parts[i] = distance ? nth_pair(u, piece, i, distance) : scalar_text(u, u->weights->elements[piece * PIECE + i]);
    for (int i = 0; i < count; i++)
        line(u->w, "%s%s%s",
             i          ? "        "
             : distance ? "return {{"
                        : "return tcc_piece_of<T>({",
             parts[i],
             i + 1 < count ? ","
             : distance    ? "}};"
                           : "});");
}

/* What comes straight from a vector needs no variable. */
static void name_fetched(const Unpacker *u) {
    Writer *w = u->w;
    for (int i = 0; i < w->body->exprs.count; i++) {
        const Expr *expr = expr_at(u, i);
        const Field *f = dtype_is_float(expr->dtype) ? &u->fields[i] : NULL;
        w->names[i] = NULL;
        if (u->weights->vector_of[i] >= 0)
            w->names[i] =
                phrase(w, "tcc_lane<%d>(%s)", u->weights->lane_of[i], vector_text(u, u->weights->vector_of[i]));
        else if (f && is_plain_field(f) && f->bits <= 8)
            w->names[i] = phrase(w, "tcc_field<%d, %d, %lld>(%s.words[%d], %lld)", f->shift, f->bits, LL(f->flip),
                                 vector_text(u, f->vector), f->word, LL(f->addend));
        w->known[i] = w->names[i];
    }
}

static Dtype stream_dtype(const Unpacker *u, int stream) {
    return plan_node(u->w->plan, u->weights->streams.items[stream].node)->dtype;
}

static void emit_fetch(const Unpacker *u, bool of_row) {
    Writer *w = u->w;
    const char *what = of_row ? "row" : "chunk";
    const Vector *vectors = u->weights->vectors.items;
    line(w, "struct %s_data {", what);
    FOR_EACH (v, u->weights->vectors)
        if (v->of_row == of_row)
            line(w, "    tcc_pack<%s, %d> v%d;", storage_type(stream_dtype(u, v->stream)), v->width,
                 (int)(v - vectors));
    line(w, "};");
    open_block(
        w, "TCC_METHOD %s_data fetch_%s([[maybe_unused]] const source &from, [[maybe_unused]] uint64_t row%s) const",
        what, what, of_row ? "" : ", uint64_t column");
    bool *scope = save_scope(w);
    line(w, "%s_data data = {};", what);
    FOR_EACH (v, u->weights->vectors) {
        if (v->of_row != of_row) continue;
        const char *guard = v->guard == NO_EXPR ? "" : phrase(w, "if (%s) ", scalar_text(u, v->guard));
        /* Smaller loads share their sectors with others, which then find them in L1. */
        bool streams =
            !of_row && v->width * dtype_bytes(stream_dtype(u, v->stream)) == 16 && u->weights->chunk_words < 8;
        line(w, "%sdata.v%d = %s<%d>(from.s%d + (int64_t)(%s));", guard, (int)(v - vectors),
             streams ? "tcc_stream" : "tcc_fetch", v->width, v->stream, index_text(w, v->offset, "column"));
    }
    line(w, "return data;");
    restore_scope(w, scope);
    close_block(w);
}

int emit_weights(Writer *w, const Weights *weights, Dtype dtype) {
    Unpacker u = {w, weights, dtype, find_fields(w->arena, weights), false};
    int pieces = chunk_size(weights->chunk) / PIECE;
    /* With 64-bit indices, which cannot wrap, the unrolled loads differ only by constants, and take no registers. */
    begin_body(w, weights->body, INT64_MAX);
    int distance = find_pair_distance(&u, pieces);
    u.writes = true;
    line(w, "struct source {");
    for (int i = 0; i < weights->streams.count; i++)
        line(w, "    const %s *s%d;", storage_type(stream_dtype(&u, i)), i);
    line(w, "    uint64_t row;");
    line(w, "};");
    emit_fetch(&u, true);
    emit_fetch(&u, false);
    line(w, "TCC_METHOD tcc_piece<T> widen([[maybe_unused]] const row_data &shared, const chunk_data &raw,");
    open_block(w, "        [[maybe_unused]] uint64_t row, [[maybe_unused]] uint64_t column, [[maybe_unused]] unsigned "
                  "piece) const");
    name_fetched(&u);
    for (int piece = 0; piece < pieces; piece++) {
        bool *scope = save_scope(w);
        if (piece + 1 < pieces) open_block(w, "if (piece == %d)", piece);
        emit_piece(&u, piece, distance);
        if (piece + 1 < pieces) close_block(w);
        restore_scope(w, scope);
    }
    close_block(w);
    return distance;
}
