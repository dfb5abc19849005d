/* Formulas: text in Python's notation, parsed to the nested nodes that a file could have written out. */
#include "ir/format/reader.h"
#include "lib/document_parser.h"

#include <ctype.h>

enum { MAX_FORMULA_BYTES = 4096, COMPARING = 1, UNARY = 8, POWER = 9 };

/* A longer sign comes before its prefix. */
static const struct {
    const char *sign, *op;
    int precedence;
} operators[] = {
    {"**", "pow", POWER},    {"//", "//", 7},         {"<<", "shift_left", 5}, {">>", "shift_right", 5},
    {"==", "eq", COMPARING}, {"!=", "ne", COMPARING}, {"<=", "le", COMPARING}, {">=", "ge", COMPARING},
    {"<", "lt", COMPARING},  {">", "gt", COMPARING},  {"|", "bitwise_or", 2},  {"^", "bitwise_xor", 3},
    {"&", "bitwise_and", 4}, {"+", "add", 6},         {"-", "sub", 6},         {"*", "mul", 7},
    {"/", "div", 7},         {"%", "mod", 7},         {"@", "matmul", 7},
};

const char *sign_of(const Doc *op) {
    int i = 0;
    while (!doc_is(op, operators[i].op)) i++;
    return operators[i].sign;
}

typedef Vec(Doc) Docs;

typedef struct {
    Reader *reader;
    const Doc *doc;
    const char *at;
    int depth;
    const char *written; /* where the file has the same text, or NULL */
    size_t written_length;
    int quotes;
} Formula;

static Pos place(const Formula *f) {
    Pos pos = f->doc->pos;
    if (!f->written || (size_t)(f->at - f->doc->text) > f->written_length) return pos;
    pos.column += f->quotes;
    advance(&pos, f->doc->text, f->at);
    return pos;
}

static bool wrong(const Formula *f, const char *why) { return error_at(f->reader->diag, place(f), "%s", why); }

static char peek(Formula *f) {
    f->at += strspn(f->at, " \t\r\n");
    return *f->at;
}

static bool take(Formula *f, char sign) { return peek(f) == sign && f->at++; }

static Doc text_doc(Pos pos, const char *text) { return (Doc){.kind = DOC_STRING, .pos = pos, .text = text}; }

static Doc cut(Formula *f, size_t length) {
    Doc doc = text_doc(place(f), arena_printf(f->reader->scratch, "%.*s", (int)length, f->at));
    f->at += length;
    return doc;
}

static Doc collection(const Formula *f, DocKind kind, Pos pos, const Doc *items, int count) {
    const Doc *kept = count ? arena_copy(f->reader->scratch, items, sizeof(Doc) * (size_t)count) : NULL;
    return (Doc){.kind = kind, .pos = pos, .count = kind == DOC_MAP ? count / 2 : count, .items = kept};
}

static Doc applied(const Formula *f, Pos pos, const char *op, const Doc *args, int count) {
    Doc keys[] = {text_doc(pos, "op"), text_doc(pos, op), text_doc(pos, "args"),
                  collection(f, DOC_LIST, pos, args, count)};
    return collection(f, DOC_MAP, pos, keys, COUNT(keys));
}

static size_t name_length(const char *text) {
    const char *at = text;
    while (isalnum((unsigned char)*at) || *at == '_' || *at == '.' || *at & 0x80 || (*at == '{' && strchr(at, '}')))
        at = (*at == '{' ? strchr(at, '}') : at) + 1;
    return (size_t)(at - text);
}

static bool read_quoted(Formula *f, Doc *doc) {
    const char *end = strchr(f->at + 1, *f->at);
    if (!end) return wrong(f, "this quote is not closed");
    f->at++;
    *doc = cut(f, (size_t)(end - f->at));
    return ++f->at;
}

/* An attribute is not parsed, as only its op knows what it is. It ends at a comma or a bracket that is not its own. */
static bool read_setting(Formula *f, Doc *doc) {
    Pos pos = (peek(f), place(f));
    if (*f->at == '\'' || *f->at == '"') return read_quoted(f, doc);
    if (take(f, '[')) {
        Docs items = {0};
        if (++f->depth > MAX_NESTING) return wrong(f, "past the limit of 64 levels of nesting");
        while (!take(f, ']')) {
            if (!read_setting(f, doc)) return false;
            vec_push(f->reader->scratch, &items, *doc);
            if (!take(f, ',') && peek(f) != ']') return wrong(f, "expected ',' or ']'");
        }
        f->depth--;
        *doc = collection(f, DOC_LIST, pos, items.items, items.count);
        return true;
    }
    size_t length = 0;
    for (int open = 0; f->at[length] && (open || !strchr(",)]", f->at[length])); length++)
        open += (f->at[length] == '(') - (f->at[length] == ')');
    while (length && isspace((unsigned char)f->at[length - 1])) length--;
    if (!length) return wrong(f, "expected a value");
    *doc = cut(f, length);
    resolve_scalar(doc);
    return true;
}

static bool read_operation(Formula *f, int least, Doc *doc);

static bool read_call(Formula *f, Doc *doc) {
    Arena *arena = f->reader->scratch;
    Docs keys = {0}, args = {0};
    Pos pos = doc->pos;
    vec_push(arena, &keys, text_doc(pos, "op"));
    vec_push(arena, &keys, *doc);
    while (!take(f, ')')) {
        size_t length = name_length(f->at);
        const char *after = f->at + length + strspn(f->at + length, " \t\r\n");
        bool is_keyword = length && after[0] == '=' && after[1] != '=';
        if (is_keyword) {
            Doc key = cut(f, length);
            vec_push(arena, &keys, key);
            take(f, '=');
        }
        if (!(is_keyword || peek(f) == '[' ? read_setting(f, doc) : read_operation(f, COMPARING, doc))) return false;
        vec_push(arena, is_keyword ? &keys : &args, *doc);
        if (!take(f, ',') && peek(f) != ')') return wrong(f, "expected an operator, ',' or ')'");
    }
    vec_push(arena, &keys, text_doc(pos, "args"));
    vec_push(arena, &keys, collection(f, DOC_LIST, pos, args.items, args.count));
    *doc = collection(f, DOC_MAP, pos, keys.items, keys.count);
    return check_unique_keys(doc, f->reader->diag);
}

static bool read_operand(Formula *f, Doc *doc) {
    char first = peek(f);
    Pos pos = place(f);
    if (take(f, '(')) return read_operation(f, COMPARING, doc) && (take(f, ')') || wrong(f, "expected ')'"));
    if (take(f, '+')) return read_operation(f, UNARY, doc);
    if (take(f, '-') || take(f, '~')) {
        if (!read_operation(f, UNARY, doc)) return false;
        *doc = applied(f, pos, first == '-' ? "neg" : "bitwise_not", doc, 1);
        return true;
    }
    if (first == '\'' || first == '"') return read_quoted(f, doc);
    size_t length = name_length(f->at);
    if (!length) return wrong(f, "expected a name, a number or '('");
    bool has_exponent = strspn(f->at, "0123456789.") == length - 1 && length > 1 && tolower(f->at[length - 1]) == 'e';
    if (has_exponent && (f->at[length] == '-' || f->at[length] == '+')) length += 1 + name_length(f->at + length + 1);
    *doc = cut(f, length);
    resolve_scalar(doc);
    return doc->kind != DOC_STRING || !take(f, '(') || read_call(f, doc);
}

static bool read_operation(Formula *f, int least, Doc *doc) {
    if (++f->depth > MAX_NESTING) return wrong(f, "past the limit of 64 levels of nesting");
    if (!read_operand(f, doc)) return false;
    for (int last = 0;;) {
        int i = peek(f) ? 0 : COUNT(operators);
        while (i < COUNT(operators) && strncmp(f->at, operators[i].sign, strlen(operators[i].sign)) != 0) i++;
        if (i == COUNT(operators) || operators[i].precedence < least) break;
        if (last == COMPARING) return wrong(f, "comparisons do not chain; write (a < b) & (b < c)");
        Pos pos = place(f);
        Doc args[2] = {*doc};
        f->at += strlen(operators[i].sign), last = operators[i].precedence;
        if (!read_operation(f, last == POWER ? POWER : last + 1, &args[1])) return false;
        *doc = applied(f, pos, operators[i].op, args, 2);
    }
    f->depth--;
    return true;
}

static const Doc *parse(Reader *reader, const Doc *doc) {
    Formula f = {reader, doc, .at = doc->text};
    size_t length = strnlen(doc->text, MAX_FORMULA_BYTES + 1), left = 0;
    const char *written = diag_text_at(reader->diag, doc->pos, &left);
    f.quotes = left && (*written == '"' || *written == '\'');
    f.written = written ? written + f.quotes : NULL;
    while (written && f.written_length < (size_t)min64((int64_t)length, (int64_t)left - f.quotes) &&
           f.written[f.written_length] == doc->text[f.written_length])
        f.written_length++;
    Doc *result = arena_new(reader->scratch, Doc);
    if (length > MAX_FORMULA_BYTES) return wrong(&f, "past the limit of 4,096 bytes in a formula"), NULL;
    return read_operation(&f, COMPARING, result) && (!peek(&f) || wrong(&f, "expected an operator")) ? result : NULL;
}

const Doc *read_formula(Reader *reader, const Doc *doc) {
    if (!expect(reader, doc, DOC_STRING, "a formula")) return NULL;
    int *known = map_slot(&reader->formula_numbers, (const void *)&doc->text, sizeof doc->text);
    if (*known != MAP_ABSENT) return reader->formulas.items[*known];
    const Doc *parsed = parse(reader, doc);
    if (!parsed) return NULL; /* not kept, since its error may have gone unheard */
    *known = reader->formulas.count;
    vec_push(reader->scratch, &reader->formulas, parsed);
    return parsed;
}
