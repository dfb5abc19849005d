/* Arithmetic on numbers, sizes and floats, which is done while reading. Integers stay exact, and / does not floor. */
#include "ir/format/reader.h"

#include <math.h>
#include <stdlib.h>

static double as_float(const Doc *number) {
    return number->kind == DOC_FLOAT ? number->number : (double)number->integer;
}

Doc integer_doc(Reader *reader, Pos pos, int64_t value) {
    const char *text = arena_printf(reader->scratch, "%lld", (long long)value);
    return (Doc){.kind = DOC_INTEGER, .pos = pos, .text = text, .integer = value};
}

static Doc float_doc(Reader *reader, Pos pos, double value) {
    return (Doc){.kind = DOC_FLOAT, .pos = pos, .text = arena_printf(reader->scratch, "%.17g", value), .number = value};
}

bool as_number(Reader *reader, const Doc *doc, Doc *number) {
    *number = *doc;
    if (doc->kind != DOC_STRING) return doc->kind == DOC_INTEGER || doc->kind == DOC_FLOAT;
    int found = map_get_string(&reader->size_names, doc->text);
    const NamedSize *size = found == MAP_ABSENT ? NULL : &reader->sizes.items[found];
    if (!size || size->state != SIZE_KNOWN) return false;
    *number = size->is_float ? float_doc(reader, doc->pos, size->number) : integer_doc(reader, doc->pos, size->value);
    return true;
}

static bool fold_integers(const char *op, int64_t a, int64_t b, int64_t *result) {
    if (!strcmp(op, "add")) return !__builtin_add_overflow(a, b, result);
    if (!strcmp(op, "sub")) return !__builtin_sub_overflow(a, b, result);
    if (!strcmp(op, "mul")) return !__builtin_mul_overflow(a, b, result);
    if (!strcmp(op, "pow") && b >= 0 && b < 64) {
        for (*result = 1; b > 0; b--)
            if (__builtin_mul_overflow(*result, a, result)) return false;
        return true;
    }
    if (!b || (b == -1 && a == INT64_MIN)) return false;
    int64_t quotient = a / b - (a % b && (a < 0) != (b < 0));
    *result = strcmp(op, "mod") ? quotient : (int64_t)((uint64_t)a - (uint64_t)quotient * (uint64_t)b);
    return !strcmp(op, "mod") || !strcmp(op, "//") || (!strcmp(op, "div") && a % b == 0);
}

bool fold_numbers(Reader *reader, const Doc *op, const Doc *args, int count, Doc *result) {
    Doc a, b;
    if (count < 1 || count > 2 || !as_number(reader, args, &a) || !as_number(reader, &args[count - 1], &b))
        return false;
    double x = as_float(&a), y = as_float(&b);
    int64_t exact;
    if (count == 1 && doc_is(op, "neg") && a.kind == DOC_INTEGER && a.integer != INT64_MIN)
        *result = integer_doc(reader, op->pos, -a.integer);
    else if (count == 1 && (doc_is(op, "neg") || doc_is(op, "sqrt")))
        *result = float_doc(reader, op->pos, doc_is(op, "neg") ? -x : sqrt(x));
    else if (count == 1 || op->kind != DOC_STRING)
        return false;
    else if (a.kind == DOC_INTEGER && b.kind == DOC_INTEGER && fold_integers(op->text, a.integer, b.integer, &exact))
        *result = integer_doc(reader, op->pos, exact);
    else if (doc_is(op, "add") || doc_is(op, "sub"))
        *result = float_doc(reader, op->pos, doc_is(op, "add") ? x + y : x - y);
    else if (doc_is(op, "mul") || doc_is(op, "div") || doc_is(op, "pow"))
        *result = float_doc(reader, op->pos, doc_is(op, "mul") ? x * y : doc_is(op, "div") ? x / y : pow(x, y));
    else
        return false;
    return true;
}

static bool evaluate(Reader *reader, const Doc *doc, Doc *result) {
    if (doc->kind != DOC_MAP) {
        if (as_number(reader, doc, result)) return true;
        if (doc->kind != DOC_STRING) return FAIL(doc, "expected a number, not %s", doc_describe(reader->scratch, doc));
        int found = map_get_string(&reader->size_names, doc->text);
        if (found == MAP_ABSENT) return report_unknown_size(reader, doc, doc->text);
        return reader->sizes.items[found].state != SIZE_BROKEN &&
               FAIL(doc, "'%s' is used before it is defined", doc->text);
    }
    const Doc *args = doc_get(doc, "args");
    Doc numbers[2];
    for (int i = 0; i < args->count && i < 2; i++)
        if (!evaluate(reader, &args->items[i], &numbers[i])) return false;
    return (doc->count == 2 && fold_numbers(reader, doc_get(doc, "op"), numbers, args->count, result)) ||
           FAIL(doc, "numbers take + - * / ** and sqrt, and integers also // and %%");
}

bool read_float(Reader *reader, const Doc *doc, double *value) {
    if (doc->kind == DOC_STRING && map_get_string(&reader->size_names, doc->text) == MAP_ABSENT) {
        char *end;
        *value = strtod(doc->text, &end); /* "inf", "-Infinity", "nan", "1e-5" */
        if (*doc->text && !*end) return true;
    }
    Diag *diag = reader->diag, unheard = {.errors = MAX_ERRORS + 1};
    Doc number = {.kind = DOC_INTEGER};
    reader->diag = &unheard;
    bool is_size = doc->kind == DOC_STRING && read_integer(reader, doc, &number.integer);
    reader->diag = diag;
    const Doc *formula = is_size ? &number : doc->kind == DOC_STRING ? read_formula(reader, doc) : doc;
    if (doc->kind == DOC_MAP) return FAIL(doc, "expected a number, not an object");
    if (!formula || !evaluate(reader, formula, &number)) return false;
    *value = as_float(&number);
    return true;
}

void resolve_floats(Reader *reader) {
    FOR_EACH (size, reader->sizes)
        if (size->is_float)
            size->state = read_float(reader, size->definition, &size->number) ? SIZE_KNOWN : SIZE_BROKEN;
}
