/* JSON. cJSON keeps no positions and reads every number as a double, so a scan goes first. It records where each key
 * and value begins, checks the limits, and turns what people add to JSON (comments, trailing commas, NaN) into what
 * cJSON accepts, keeping every offset. cJSON's tree and the scan's offsets are then joined in document order. */
#include "lib/document_parser.h"

#include <cjson/cJSON.h>
#include <math.h>
#include <string.h>

typedef struct {
    Arena *arena, *scratch;
    Diag *diag;
    char *text; /* the copy that cJSON reads */
    IntVec offsets;
    int next;    /* of the offsets, while joining */
    int reached; /* the offset that `pos` stands for */
    Pos pos;
    bool bad_syntax;
} Json;

static const char word_letters[] = "0123456789+-.abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_";

static Pos position(Json *json, const char *at) {
    int offset = (int)(at - json->text);
    if (offset < json->reached) json->reached = 0, json->pos = (Pos){1, 1, 0};
    advance(&json->pos, json->diag->source + json->reached, json->diag->source + offset);
    json->reached = offset;
    return json->pos;
}

static char *syntax_error(Json *json, const char *at, const char *message) {
    json->bad_syntax = true;
    error_at(json->diag, position(json, at), "%s", message);
    return NULL;
}

/* Each of these returns where the token ends, or NULL after reporting an error. */
static char *blank_comment(Json *json, char *at) {
    char *end = at[1] == '/' ? at + strcspn(at, "\n") : at[1] == '*' ? strstr(at + 2, "*/") : NULL;
    if (!end) return syntax_error(json, at, at[1] == '*' ? "this comment is never closed" : "unexpected '/'");
    if (at[1] == '*') end += 2;
    memset(at, ' ', (size_t)(end - at));
    return end;
}

static char *scan_string(Json *json, char *start) {
    for (char *at = start + 1; *at && *at != '\n'; at++) {
        if (*at == '"') return at + 1;
        if (*at != '\\') continue;
        if (!strncmp(at, "\\u0000", 6)) return syntax_error(json, at, "text cannot hold a null character");
        if (!at[1] || !strchr("\"\\/bfnrtu", at[1]) || (at[1] == 'u' && strspn(at + 2, "0123456789abcdefABCDEF") < 4))
            return syntax_error(json, at, "unknown escape; write a backslash as \\\\");
        at++;
    }
    return syntax_error(json, start, "this string is not closed on its line");
}

static bool read_word(Doc *doc) {
    resolve_scalar(doc);
    bool negative = *doc->text == '-', nan = !strcmp(doc->text, "NaN");
    if (!nan && strcmp(doc->text + negative, "Infinity") != 0) return doc->kind != DOC_STRING;
    doc->kind = DOC_FLOAT;
    doc->number = nan ? NAN : negative ? -INFINITY : INFINITY;
    return true;
}

/* A word is read from the source when the trees are joined, so cJSON sees only a zero in its place. */
static char *scan_word(Json *json, char *at) {
    size_t length = strspn(at, word_letters);
    if (!length)
        return syntax_error(json, at, *at == '\'' ? "JSON puts text in double quotes" : "unexpected character");
    char after = at[length];
    at[length] = '\0';
    bool known = read_word(&(Doc){.text = at});
    at[length] = after;
    if (!known) return syntax_error(json, at, "expected a value; JSON puts text in double quotes");
    memset(at, ' ', length);
    *at = '0';
    return at + length;
}

static bool scan(Json *json) {
    int64_t items[MAX_NESTING + 2] = {0};
    int depth = 0;
    char *last = NULL, *before_last = NULL;
    for (char *at = json->text; at;) {
        at += strspn(at, " \t\r\n");
        if (!*at) return true;
        if (*at == '/') {
            at = blank_comment(json, at);
            continue;
        }
        bool closes = *at == ']' || *at == '}';
        if (closes && before_last && *last == ',' && !strchr("[{,:", *before_last)) *last = ' ';
        bool begins_item = !last || *last != ':';
        before_last = last, last = at;
        if (closes || *at == ',' || *at == ':') {
            depth -= closes && depth;
            at++;
            continue;
        }
        vec_push(json->scratch, &json->offsets, (int)(at - json->text));
        items[depth] += begins_item;
        if (*at == '[' || *at == '{') items[++depth] = 0;
        Pos pos = position(json, at);
        if (!check_limits(json->diag, pos, depth, items[depth], json->offsets.count)) return false;
        at = *at == '[' || *at == '{' ? at + 1 : *at == '"' ? scan_string(json, at) : scan_word(json, at);
        if (depth == 3 && !check_limits(json->diag, pos, 2, items[2], 0)) return false;
    }
    return false;
}

static Doc next_value(Json *json, const char *string) {
    int offset = json->offsets.items[json->next++];
    Doc doc = {.kind = DOC_STRING, .pos = position(json, json->text + offset)};
    if (json->text[offset] == '0') {
        const char *word = json->diag->source + offset;
        size_t length = 0, rest = json->diag->source_length - (size_t)offset;
        while (length < rest && strchr(word_letters, word[length])) length++;
        doc.text = arena_printf(json->arena, "%.*s", (int)length, word);
        read_word(&doc);
    } else if (string) {
        doc.text = arena_strdup(json->arena, string);
    }
    return doc;
}

/* Frees cJSON's items as it goes, so that both trees are never whole at once. */
static Doc join(Json *json, cJSON *value) {
    Doc doc = next_value(json, value->valuestring);
    if (!cJSON_IsArray(value) && !cJSON_IsObject(value)) return doc;
    doc.kind = cJSON_IsArray(value) ? DOC_LIST : DOC_MAP;
    doc.count = cJSON_GetArraySize(value);
    Doc *item = arena_array(json->arena, Doc, doc.kind == DOC_MAP ? 2 * doc.count : doc.count);
    doc.items = item;
    while (value->child) {
        if (doc.kind == DOC_MAP) *item++ = next_value(json, value->child->string);
        *item++ = join(json, value->child);
        cJSON_Delete(cJSON_DetachItemViaPointer(value, value->child));
    }
    if (doc.kind == DOC_MAP) check_unique_keys(&doc, json->diag);
    return doc;
}

static void explain_failure(Json *json, const char *at) {
    const char *end = json->text + json->diag->source_length, *before = at;
    while (before > json->text && strchr(" \t\r\n", before[-1])) before--;
    bool ended = !at[strspn(at, " \t\r\n")] || (at + 1 == end && *at != ',');
    bool after_value = before > json->text && !strchr("[{,:", before[-1]);
    syntax_error(json, at,
                 ended                              ? "the file ends before its brackets are closed"
                 : after_value && strchr("]}", *at) ? "this bracket does not match the one that is open"
                 : after_value                      ? "expected a comma, or a colon after a key"
                                                    : "expected a key in double quotes, or a value");
}

const Doc *parse_json(Arena *arena, Diag *diag, bool *bad_syntax) {
    Arena scratch = {0};
    Json json = {.arena = arena, .scratch = &scratch, .diag = diag, .pos = {1, 1, 0}};
    json.text = memcpy(arena_alloc(&scratch, diag->source_length + 1, 1), diag->source, diag->source_length);
    int errors = diag->errors;
    Doc *root = arena_new(arena, Doc);
    if (scan(&json)) {
        const char *end = json.text;
        cJSON *tree = cJSON_ParseWithOpts(json.text, &end, false);
        end += strspn(end, " \t\r\n");
        if (!tree)
            explain_failure(&json, end);
        else if (*end)
            syntax_error(&json, end, "a second document begins here; a file holds one");
        else
            *root = join(&json, tree);
        cJSON_Delete(tree);
    }
    arena_free(&scratch);
    *bad_syntax = json.bad_syntax;
    return diag->errors == errors ? root : NULL;
}
