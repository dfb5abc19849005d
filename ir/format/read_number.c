/* Arithmetic on numbers, sizes and floats, which is done while reading. Integers stay exact, and / does not floor.
 * What depends on a size at run time stays a formula, and at last becomes nodes. */
#include "ir/build.h"
#include "ir/format/reader.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_VARYING_TERMS = 256 };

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

static const struct {
    const char *op;
    double (*apply)(double);
} functions[] = {{"sqrt", sqrt}, {"log", log}, {"exp", exp}};

static bool apply(Reader *reader, const Doc *op, const Doc *numbers, int count, Doc *result) {
    const Doc *a = numbers, *b = &numbers[count - 1];
    double x = as_float(a), y = as_float(b);
    int64_t exact;
    for (int i = 0; i < COUNT(functions) && count == 1; i++)
        if (doc_is(op, functions[i].op)) return *result = float_doc(reader, op->pos, functions[i].apply(x)), true;
    if (count == 1 && doc_is(op, "neg"))
        *result = a->kind == DOC_INTEGER && a->integer != INT64_MIN ? integer_doc(reader, op->pos, -a->integer)
                                                                    : float_doc(reader, op->pos, -x);
    else if (count == 1 || op->kind != DOC_STRING)
        return false;
    else if (a->kind == DOC_INTEGER && b->kind == DOC_INTEGER &&
             fold_integers(op->text, a->integer, b->integer, &exact))
        *result = integer_doc(reader, op->pos, exact);
    else if (doc_is(op, "add") || doc_is(op, "sub"))
        *result = float_doc(reader, op->pos, doc_is(op, "add") ? x + y : x - y);
    else if (doc_is(op, "mul") || doc_is(op, "div") || doc_is(op, "pow"))
        *result = float_doc(reader, op->pos, doc_is(op, "mul") ? x * y : doc_is(op, "div") ? x / y : pow(x, y));
    else
        return false;
    return true;
}

static const NamedSize *find_size(const Reader *reader, const Doc *name) {
    int found = name->kind == DOC_STRING ? map_get_string(&reader->size_names, name->text) : MAP_ABSENT;
    return found == MAP_ABSENT ? NULL : &reader->sizes.items[found];
}

static bool evaluate_name(Reader *reader, const Doc *doc, Doc *result) {
    const NamedSize *size = find_size(reader, doc);
    if (!size) {
        char *end;
        *result = float_doc(reader, doc->pos, strtod(doc->text, &end)); /* inf, Infinity, nan */
        return (*doc->text && !*end) || report_unknown_size(reader, doc, doc->text);
    }
    if (size->state != SIZE_KNOWN)
        return size->state != SIZE_BROKEN && FAIL(doc, "'%s' is used before it is defined", doc->text);
    reader->varying_reads += size->varies;
    *result = size->is_float ? float_doc(reader, doc->pos, size->number) : integer_doc(reader, doc->pos, size->value);
    return true;
}

/* `doc` is a formula that has been parsed. */
static bool evaluate(Reader *reader, const Doc *doc, Doc *result) {
    *result = *doc;
    if (doc->kind == DOC_INTEGER || doc->kind == DOC_FLOAT) return true;
    if (doc->kind == DOC_STRING) return evaluate_name(reader, doc, result);
    if (doc->kind != DOC_MAP) return FAIL(doc, "expected a number, not %s", doc_describe(reader->scratch, doc));
    const Doc *args = doc_get(doc, "args");
    Doc numbers[2];
    for (int i = 0; i < args->count && i < 2; i++)
        if (!evaluate(reader, &args->items[i], &numbers[i])) return false;
    return (doc->count == 2 && (args->count == 1 || args->count == 2) &&
            apply(reader, doc_get(doc, "op"), numbers, args->count, result)) ||
           FAIL(doc, "numbers take + - * / **, sqrt, log and exp, and integers also // and %%");
}

static const Doc *parsed(Reader *reader, const Doc *doc) {
    return doc->kind == DOC_STRING && !find_size(reader, doc) ? read_formula(reader, doc) : doc;
}

bool as_number(Reader *reader, const Doc *doc, Doc *number) {
    Diag *diag = reader->diag, unheard = {.errors = MAX_ERRORS + 1};
    reader->diag = &unheard;
    const Doc *formula = doc->kind == DOC_MAP ? NULL : parsed(reader, doc);
    bool is_number = formula && evaluate(reader, formula, number);
    reader->diag = diag;
    return is_number;
}

bool is_varying_number(Reader *reader, const Doc *doc) {
    int64_t before = reader->varying_reads;
    return as_number(reader, doc, &(Doc){0}) && reader->varying_reads > before;
}

bool fold_numbers(Reader *reader, const Doc *op, const Doc *args, int count, Doc *result) {
    Doc numbers[2];
    int64_t before = reader->varying_reads;
    if (count < 1 || count > 2 || !as_number(reader, args, numbers) ||
        !as_number(reader, &args[count - 1], &numbers[count - 1]) || !apply(reader, op, numbers, count, result))
        return false;
    if (reader->varying_reads == before) return true;
    const char *text = count == 2
                           ? arena_printf(reader->scratch, "(%s) %s (%s)", args[0].text, sign_of(op), args[1].text)
                           : arena_printf(reader->scratch, "%s(%s)", doc_is(op, "neg") ? "-" : op->text, args->text);
    *result = (Doc){.kind = DOC_STRING, .pos = op->pos, .text = text};
    return true;
}

bool read_any_float(Reader *reader, const Doc *doc, double *value) {
    if (doc->kind == DOC_STRING && !find_size(reader, doc)) {
        char *end;
        *value = strtod(doc->text, &end); /* "+inf", "1e-5" */
        if (*doc->text && !*end) return true;
    }
    Diag *diag = reader->diag, unheard = {.errors = MAX_ERRORS + 1};
    Doc number = {.kind = DOC_INTEGER};
    reader->diag = &unheard;
    bool is_size = doc->kind == DOC_STRING && read_integer(reader, doc, &number.integer);
    reader->diag = diag;
    if (doc->kind == DOC_MAP) return FAIL(doc, "expected a number, not an object");
    const Doc *formula = is_size ? NULL : parsed(reader, doc);
    if (!is_size && (!formula || !evaluate(reader, formula, &number))) return false;
    *value = as_float(&number);
    return true;
}

bool read_float(Reader *reader, const Doc *doc, double *value) {
    int64_t before = reader->varying_reads;
    return read_any_float(reader, doc, value) &&
           (reader->varying_reads == before ||
            FAIL(doc, "this float cannot depend on a size at run time; an operand can, as in minimum(x, T / 2)"));
}

void resolve_floats(Reader *reader) {
    FOR_EACH (size, reader->sizes) {
        if (!size->is_float) continue;
        int64_t before = reader->varying_reads;
        size->state = read_any_float(reader, size->definition, &size->number) ? SIZE_KNOWN : SIZE_BROKEN;
        size->varies = reader->varying_reads > before;
    }
}

static Op op_called(const Doc *name) {
    Op op = 0;
    while (op < OP_COUNT && !doc_is(name, op_table[op].name)) op++;
    return op < OP_COUNT ? op : OP_DIV; /* for // */
}

/* An i64 or an f32. A size stays exact, so that ir/sizes can tell how it varies. */
static int build_formula(Reader *reader, Builder *b, const Doc *formula, int *budget) {
    int64_t before = reader->varying_reads;
    Doc number;
    if (--*budget < 0 || !evaluate(reader, formula, &number)) return BROKEN;
    const NamedSize *size = find_size(reader, formula);
    if (reader->varying_reads == before || (size && !size->is_float))
        return number.kind == DOC_INTEGER ? build_integer(b, DT_I64, number.integer)
                                          : build_number(b, DT_F32, number.number);
    if (size) {
        int defined = (formula = parsed(reader, size->definition)) ? build_formula(reader, b, formula, budget) : BROKEN;
        return defined == BROKEN ? BROKEN : build_cast(b, defined, DT_F32);
    }
    const Doc *name = doc_get(formula, "op"), *list = doc_get(formula, "args");
    Op op = op_called(name);
    bool is_exact = doc_is(name, "//") || op == OP_MOD || op == OP_ADD || op == OP_SUB || op == OP_MUL || op == OP_NEG;
    int args[2] = {0};
    for (int i = 0; i < list->count; i++) {
        if ((args[i] = build_formula(reader, b, &list->items[i], budget)) == BROKEN) return BROKEN;
        is_exact &= dtype_of(b, args[i]) == DT_I64;
    }
    for (int i = 0; i < list->count && !is_exact; i++) args[i] = build_cast(b, args[i], DT_F32);
    return list->count == 1 ? build_unary(b, op, args[0]) : build_binary(b, op, args[0], args[1]);
}

int add_varying_float(Reader *reader, const Doc *doc, const Node *user) {
    Builder b = {reader->graph, *user};
    int budget = MOST_VARYING_TERMS, node = build_formula(reader, &b, parsed(reader, doc), &budget);
    if (budget < 0) FAIL(doc, "past the limit of 256 terms in a number that depends on a size at run time");
    if ((reader->varying_terms += MOST_VARYING_TERMS - budget) > MAX_NODES)
        return FAIL(doc, "past the limit of 1,000,000 nodes, once expanded"), BROKEN;
    return node == BROKEN ? BROKEN : build_cast(&b, node, DT_F32);
}
