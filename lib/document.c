#include "lib/document_parser.h"
#include "lib/escape.h"
#include "lib/file.h"

#include <errno.h>
#include <iconv.h>
#include <math.h>
#include <stdlib.h>

void advance(Pos *pos, const char *from, const char *to) {
    for (; from < to; from++) {
        if (*from == '\n')
            pos->line++, pos->column = 1;
        else
            pos->column += (*from & 0xc0) != 0x80;
    }
}

static bool is_one_of(const char *text, const char *lower, const char *title, const char *upper) {
    return !strcmp(text, lower) || !strcmp(text, title) || !strcmp(text, upper);
}

static bool resolve_number(Doc *doc) {
    const char *text = doc->text, *digits = text + (*text == '-' || *text == '+');
    int base = text[0] != '0' ? 10 : text[1] == 'x' ? 16 : text[1] == 'o' ? 8 : 10;
    if (base != 10) digits = text + 2;
    const char *alphabet = base == 16 ? "0123456789abcdefABCDEF" : base == 8 ? "01234567" : "0123456789";
    if (*digits && !digits[strspn(digits, alphabet)]) {
        errno = 0;
        doc->kind = DOC_INTEGER;
        doc->integer = strtoll(base == 10 ? text : digits, NULL, base);
        if (!errno) return true;
    }
    doc->kind = DOC_FLOAT;
    doc->number = *text == '-' ? -INFINITY : INFINITY;
    if (is_one_of(digits, ".inf", ".Inf", ".INF")) return true;
    doc->number = NAN;
    if (is_one_of(text, ".nan", ".NaN", ".NAN")) return true;
    char *end;
    doc->number = strtod(text, &end);
    return !*end && !text[strspn(text, "0123456789+-.eE")];
}

void resolve_scalar(Doc *doc) {
    const char *text = doc->text;
    if (!*text || !strcmp(text, "~") || is_one_of(text, "null", "Null", "NULL")) {
        doc->kind = DOC_NULL;
    } else if (is_one_of(text, "true", "True", "TRUE") || is_one_of(text, "false", "False", "FALSE")) {
        doc->kind = DOC_BOOL;
        doc->integer = (*text | 0x20) == 't';
    } else if (!strchr("0123456789+-.", *text) || !resolve_number(doc)) {
        doc->kind = DOC_STRING;
    }
}

bool check_unique_keys(const Doc *map, Diag *diag) {
    Arena scratch = {0};
    Map seen = {.arena = &scratch};
    bool unique = true;
    for (int i = 0; i < map->count && !diag_is_full(diag); i++) {
        const Doc *key = doc_key(map, i);
        int first = 0;
        if (map->count > 16) {
            int *slot = map_slot_string(&seen, key->text);
            first = *slot = *slot == MAP_ABSENT ? i : *slot;
        }
        while (strcmp(doc_key(map, first)->text, key->text) != 0) first++;
        if (first == i) continue;
        unique = error_at(diag, key->pos, "duplicate key '%.255s'", key->text);
        note_at(diag, doc_key(map, first)->pos, "it was first given here");
    }
    arena_free(&scratch);
    return unique;
}

bool check_limits(Diag *diag, Pos pos, int depth, int64_t items, int64_t values) {
    if (depth > MAX_NESTING) return error_at(diag, pos, "past the limit of %d levels of nesting", MAX_NESTING);
    if (depth == 2 && items > MAX_NODES) return error_at(diag, pos, "past the limit of 1,000,000 nodes");
    if (values <= MAX_VALUES) return true;
    return error_at(diag, pos, "past the limit of 24,000,000 keys and values in a file, with aliases expanded");
}

static bool decode_utf16(Diag *diag) {
    Text text = {.arena = diag->messages.arena};
    size_t left = diag->source_length, room = 2 * left;
    text_reserve(&text, room);
    char *from = (char *)diag->source, *to = text.data;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter == (iconv_t)-1)
        return error_at(diag, (Pos){0}, "this system cannot read UTF-16; save the file as UTF-8");
    iconv(converter, &from, &left, &to, &room);
    iconv_close(converter);
    diag->source = text.data;
    diag->source_length = (size_t)(to - text.data);
    Pos pos = {1, 1, 0};
    if (left) advance(&pos, text.data, to);
    return !left || error_at(diag, pos, "the UTF-16 is malformed here; save the file as UTF-8");
}

static bool refuse_unmarked_utf16(Diag *diag) {
    Arena *arena = diag->messages.arena;
    const char *file = diag->file && *diag->file != '<' ? diag->file : "FILE";
    return error_at(
        diag, (Pos){0},
        "this looks like UTF-16 without a byte-order mark; convert it with: iconv -f UTF-16%s -t UTF-8 %s > %s",
        *diag->source ? "LE" : "BE", escape_shell(arena, file),
        escape_shell(arena, arena_printf(arena, "%s.utf8", file)));
}

static bool decode(const char *bytes, size_t length, Diag *diag) {
    diag->source = bytes;
    diag->source_length = length;
    diag->known_line = 0;
    if (length >= 2 && !bytes[0] != !bytes[1]) return refuse_unmarked_utf16(diag);
    if (length >= 2 && (!memcmp(bytes, "\xfe\xff", 2) || !memcmp(bytes, "\xff\xfe", 2)) && !decode_utf16(diag))
        return false;
    if (diag->source_length >= 3 && !memcmp(diag->source, "\xef\xbb\xbf", 3))
        diag->source += 3, diag->source_length -= 3;
    const char *at = diag->source, *end = at + diag->source_length;
    for (size_t size; at < end && *at && (size = utf8_length(at, (size_t)(end - at)));) at += size;
    if (at == end) return true;
    Pos pos = {1, 1, 0};
    advance(&pos, diag->source, at);
    return error_at(diag, pos, "byte 0x%02x is not text; save the file as UTF-8", (unsigned char)*at);
}

static const char *skip_blanks(const char *at, const char *end) {
    while (at < end && strchr(" \t\r\n", *at)) at++;
    return at;
}

const Doc *parse_document(Arena *arena, const char *bytes, size_t length, Diag *diag) {
    if (!decode(bytes, length, diag)) return NULL;
    const char *end = diag->source + diag->source_length, *first = skip_blanks(diag->source, end);
    if (first == end || !strchr("{/", *first)) return parse_yaml(arena, diag);
    /* YAML's flow style opens as JSON does. If the text is neither, its first key tells which was meant. */
    Diag as_json = *diag, as_yaml = *diag;
    as_json.messages = as_yaml.messages = (Text){.arena = diag->messages.arena};
    bool bad_syntax = false;
    const Doc *doc = parse_json(arena, &as_json, &bad_syntax);
    const Diag *meant = &as_json;
    if (bad_syntax && *first == '{') {
        const char *key = skip_blanks(first + 1, end);
        doc = parse_yaml(arena, &as_yaml);
        if (doc || (key < end && !strchr("\"/", *key))) meant = &as_yaml;
    }
    text_add(&diag->messages, text_string(&meant->messages));
    diag->errors = meant->errors;
    return doc;
}

const Doc *load_document(Arena *arena, const char *path, Diag *diag) {
    Text text = {.arena = diag->messages.arena};
    diag->file = strcmp(path, "-") ? path : "<stdin>";
    if (read_file(path, MAX_FILE_BYTES, &text)) return parse_document(arena, text_string(&text), text.length, diag);
    if (errno == EFBIG)
        error_at(diag, (Pos){0}, "past the limit of 256 MiB in a file");
    else
        error_at(diag, (Pos){0}, "cannot read it: %s", strerror(errno));
    return NULL;
}

const Doc *doc_get(const Doc *map, const char *key) {
    for (int i = 0; i < map->count; i++)
        if (*doc_key(map, i)->text == *key && !strcmp(doc_key(map, i)->text, key))
            return doc_value(map, i)->kind == DOC_NULL ? NULL : doc_value(map, i);
    return NULL;
}

bool doc_is(const Doc *doc, const char *string) { return doc && doc->kind == DOC_STRING && !strcmp(doc->text, string); }

const char *doc_describe(Arena *arena, const Doc *doc) {
    switch (doc->kind) {
    case DOC_NULL: return "null";
    case DOC_BOOL: return doc->integer ? "true" : "false";
    case DOC_LIST: return "a list";
    case DOC_MAP: return "an object";
    case DOC_STRING: return arena_printf(arena, "'%.255s'", doc->text);
    default: return arena_printf(arena, "the number %.64s", doc->text);
    }
}
