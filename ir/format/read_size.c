/* Sizes: integers, and expressions over the names of dims and mesh axes. */
#include "ir/format/reader.h"

#include <ctype.h>
#include <math.h>

typedef struct {
    Reader *reader;
    const Doc *doc;
    const char *at;
    int depth;
    int waits_for; /* a named size that must be worked out first, or -1 */
} Expression;

static bool wrong(const Expression *e, const char *why) {
    return error_at(e->reader->diag, e->doc->pos, "%s in the size '%s'", why, e->doc->text);
}

static char peek(Expression *e) {
    e->at += strspn(e->at, " \t\r\n");
    return *e->at;
}

static bool is_name_byte(char c) { return isalnum((unsigned char)c) || c == '_' || c & 0x80; }

size_t size_name_length(const char *text) {
    size_t length = 0;
    while (is_name_byte(text[length])) length++;
    return length;
}

bool report_unknown_size(Reader *reader, const Doc *doc, const char *name) {
    if (diag_is_full(reader->diag)) return false;
    Suggestion near = {.arena = reader->scratch, .word = name};
    FOR_EACH (size, reader->sizes) suggest(&near, size->name);
    return FAIL(doc, "no dim or mesh axis is called '%s'%s", name, suggestion_text(&near));
}

static bool read_named(Expression *e, int64_t *value) {
    Reader *reader = e->reader;
    const char *name = e->at;
    e->at += size_name_length(name);
    int found = map_get(&reader->size_names, name, (size_t)(e->at - name));
    if (found == MAP_ABSENT)
        return report_unknown_size(reader, e->doc, arena_printf(reader->scratch, "%.*s", (int)(e->at - name), name));
    const NamedSize *size = &reader->sizes.items[found];
    if (size->is_float) return FAIL(e->doc, "'%s' is a float, and an integer is needed here", size->name);
    if (size->state == SIZE_OPEN) return FAIL(e->doc, "'%s' is defined in terms of itself", size->name);
    if (size->state == SIZE_UNSEEN) e->waits_for = found;
    *value = size->value, reader->varying_reads += size->varies;
    return size->state == SIZE_KNOWN;
}

static bool read_sum(Expression *e, int64_t *value);

static bool read_factor(Expression *e, int64_t *value) {
    bool negative = false;
    for (; peek(e) == '-' || *e->at == '+'; e->at++) negative ^= *e->at == '-';
    if (*e->at == '(') {
        if (++e->depth > MAX_NESTING) return wrong(e, "past the limit of 64 levels of nesting");
        e->at++;
        if (!read_sum(e, value)) return false;
        if (peek(e) != ')') return wrong(e, "expected ')'");
        e->at++, e->depth--;
    } else if (isdigit((unsigned char)*e->at)) {
        for (*value = 0; isdigit((unsigned char)*e->at); e->at++)
            if (__builtin_mul_overflow(*value, 10, value) ||
                __builtin_add_overflow(*value, negative ? '0' - *e->at : *e->at - '0', value))
                return wrong(e, "an integer is too large for 64 bits");
        if (*e->at == '.') e->at += 1 + strspn(e->at + 1, "0");
        return true;
    } else if (!is_name_byte(*e->at)) {
        return wrong(e, "expected an integer, a name or '('");
    } else if (!read_named(e, value)) {
        return false;
    }
    return !negative || !__builtin_sub_overflow(0, *value, value) || wrong(e, "64 bits overflow");
}

static bool read_product(Expression *e, int64_t *value) {
    int64_t varying_before = e->reader->varying_reads;
    if (!read_factor(e, value)) return false;
    while (peek(e) == '*' || *e->at == '/' || *e->at == '%') {
        bool divides = *e->at != '*', keeps_rest = *e->at++ == '%', floors = e->at[-1] == '/' && *e->at == '/';
        int64_t other = 0;
        e->at += floors;
        if (!read_factor(e, &other)) return false;
        if ((floors || keeps_rest) && e->reader->varying_reads > varying_before)
            return wrong(e, "// and % cannot take a size at run time");
        if (other && (floors || keeps_rest)) {
            int64_t rest = other == -1 ? 0 : *value % other;
            if (rest && (rest < 0) != (other < 0)) rest += other;
            if (keeps_rest) {
                *value = rest;
                continue;
            }
            if (__builtin_sub_overflow(*value, rest, value)) return wrong(e, "64 bits overflow");
        }
        if (!divides || other == -1) {
            if (__builtin_mul_overflow(*value, other, value)) return wrong(e, "64 bits overflow");
        } else if (!other || *value % other) {
            return wrong(e, arena_printf(e->reader->scratch, "%lld does not divide by %lld", (long long)*value,
                                         (long long)other));
        } else {
            *value /= other;
        }
    }
    return true;
}

static bool read_sum(Expression *e, int64_t *value) {
    if (!read_product(e, value)) return false;
    while (peek(e) == '+' || *e->at == '-') {
        bool adds = *e->at++ == '+';
        int64_t other = 0;
        if (!read_product(e, &other)) return false;
        if (adds ? __builtin_add_overflow(*value, other, value) : __builtin_sub_overflow(*value, other, value))
            return wrong(e, "64 bits overflow");
    }
    return true;
}

static bool evaluate_size(Reader *reader, const Doc *doc, int64_t *value, int *waits_for) {
    *waits_for = -1;
    if (doc->kind == DOC_INTEGER) {
        *value = doc->integer;
        return true;
    }
    if (doc->kind == DOC_FLOAT && doc->number == floor(doc->number) && isfinite(doc->number)) {
        if (fabs(doc->number) >= 0x1p53)
            return FAIL(doc, "%.64s is too large to hold exactly as an integer", doc->text);
        *value = (int64_t)doc->number;
        return true;
    }
    if (doc->kind != DOC_STRING) return FAIL(doc, "expected an integer, not %s", doc_describe(reader->scratch, doc));
    if (strnlen(doc->text, MAX_EXPRESSION_BYTES + 1) > MAX_EXPRESSION_BYTES)
        return FAIL(doc, "past the limit of %d bytes in a size", MAX_EXPRESSION_BYTES);
    Expression e = {.reader = reader, .doc = doc, .at = doc->text, .waits_for = -1};
    bool done = read_sum(&e, value) && (!peek(&e) || wrong(&e, "expected + - * or /"));
    *waits_for = e.waits_for;
    return done;
}

bool read_integer(Reader *reader, const Doc *doc, int64_t *value) {
    int waits_for;
    return evaluate_size(reader, doc, value, &waits_for);
}

bool read_bounded(Reader *reader, const Doc *doc, const char *what, int64_t least, int64_t most, int64_t *value) {
    if (!read_integer(reader, doc, value)) return false;
    if (*value < least)
        return FAIL(doc, "%s must be at least %lld, not %lld", what, (long long)least, (long long)*value);
    if (*value <= most) return true;
    if (most == MAX_ELEMENTS)
        return FAIL(doc, "%lld is past the limit of 2^40 elements in a tensor", (long long)*value);
    return FAIL(doc, "%s must be at most %lld, not %lld", what, (long long)most, (long long)*value);
}

bool define_size(Reader *reader, const Doc *name, const Doc *definition, bool is_axis) {
    int *slot = map_slot_string(&reader->size_names, name->text);
    if (*slot != MAP_ABSENT) return FAIL(name, "'%.255s' already names a dim or a mesh axis", name->text);
    *slot = reader->sizes.count;
    vec_push(reader->scratch, &reader->sizes,
             (NamedSize){.name = name->text, .definition = definition, .is_axis = is_axis});
    return true;
}

/* A size that needs another waits on a stack, so a long chain of them needs no recursion. */
void resolve_sizes(Reader *reader) {
    IntVec waiting = {0};
    for (int i = 0; i < reader->sizes.count; i++) {
        if (reader->sizes.items[i].state == SIZE_UNSEEN && !reader->sizes.items[i].is_float)
            vec_push(reader->scratch, &waiting, i);
        while (waiting.count) {
            NamedSize *size = &reader->sizes.items[waiting.items[waiting.count - 1]];
            size->state = SIZE_OPEN;
            int waits_for;
            int64_t varying_before = reader->varying_reads;
            bool known = evaluate_size(reader, size->definition, &size->value, &waits_for);
            size->varies = reader->varying_reads > varying_before;
            if (known && size->varies && size->is_axis)
                known = FAIL(size->definition, "a mesh axis cannot take a size at run time");
            if (waits_for >= 0) {
                vec_push(reader->scratch, &waiting, waits_for);
            } else {
                size->state = known ? SIZE_KNOWN : SIZE_BROKEN;
                waiting.count--;
            }
        }
    }
}
