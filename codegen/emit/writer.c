#include "codegen/emit/writer.h"

#include "lib/escape.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { PLACEHOLDER = '\1', SHORTEST_NAME = 3, LONGEST_NAME = 24 };

static void indent(Writer *w, const char *format) {
    for (int i = 0; *format != '#' && i < w->depth; i++) text_add(&w->text, "    ");
}

void line(Writer *w, const char *format, ...) {
    va_list args;
    va_start(args, format);
    indent(w, format);
    text_vprintf(&w->text, format, args);
    text_add(&w->text, "\n");
    va_end(args);
}

void open_block(Writer *w, const char *format, ...) {
    va_list args;
    va_start(args, format);
    indent(w, format);
    size_t before = w->text.length;
    text_vprintf(&w->text, format, args);
    text_add(&w->text, w->text.length > before ? " {\n" : "{\n");
    w->depth++;
    va_end(args);
}

void close_block(Writer *w) {
    w->depth--;
    line(w, "}");
}

const char *phrase(Writer *w, const char *format, ...) {
    Text text = {.arena = w->arena};
    va_list args;
    va_start(args, format);
    text_vprintf(&text, format, args);
    va_end(args);
    return text_string(&text);
}

/* Its last words, without a layer's number. */
const char *short_name(Arena *arena, const char *name) {
    Text text = {.arena = arena};
    for (const char *at = name; *at; at++) {
        size_t digits = strspn(at, "0123456789");
        bool is_index = digits && (at[digits] ? strchr("._/", at[digits]) != NULL : at > name && at[-1] == '.');
        if (is_index && at > name && at[-1] == '.' && text.length) text.data[--text.length] = '\0';
        if (is_index)
            at += digits - 1;
        else
            text_append(&text, at, digits ? digits : 1), at += digits ? digits - 1 : 0;
    }
    const char *start = text.length ? text.data : name;
    for (const char *at = start; *at; at++)
        if (strchr("./", *at) && strlen(at + 1) >= SHORTEST_NAME && strcmp(at + 1, "weight") != 0) start = at + 1;
    for (const char *at = start; *at && strlen(start) > LONGEST_NAME; at++)
        if (strchr("._/ ", *at) && at[1]) start = at + 1;
    while (strlen(start) > LONGEST_NAME || (*start & 0xc0) == 0x80) start++;
    return start;
}

const char *new_name(Writer *w, const char *hint) {
    vec_push(w->arena, &w->hints, short_name(w->arena, hint));
    return phrase(w, "%c%d;", PLACEHOLDER, w->hints.count - 1);
}

int name_number(const char *name) { return (int)strtol(name + 1, NULL, 10); }

const char *buffer_parameter(Writer *w, int buffer, const char *type, bool written) {
    FOR_EACH (parameter, w->parameters) {
        if (parameter->buffer != buffer) continue;
        parameter->written |= written;
        return parameter->name;
    }
    Parameter parameter = {buffer, type, new_name(w, plan_buffer(w->plan, buffer)->name), written};
    vec_push(w->arena, &w->parameters, parameter);
    return parameter.name;
}

const char *node_parameter(Writer *w, int node, bool written) {
    return buffer_parameter(w, w->plan->values[node].buffer, storage_type(plan_node(w->plan, node)->dtype), written);
}

static bool is_word_character(char c) {
    return ((c | 32) >= 'a' && (c | 32) <= 'z') || (c >= '0' && c <= '9') || c == '_';
}

/* Every other word of the text, whether a variable of ours or a function that it calls, is taken first. */
static void reserve_words(Map *taken, const char *text) {
    while (*text) {
        size_t length = 0;
        while (is_word_character(text[length])) length++;
        if (length && *text > '9' && text[-1] != '.') *map_slot(taken, text, length) = 1;
        text += length ? length : 1;
    }
}

const char *resolve_names(Writer *w, const char *text) {
    Map taken = {.arena = w->arena};
    const char **names = arena_array(w->arena, const char *, w->hints.count);
    Text out = {.arena = w->arena};
    reserve_words(&taken, phrase(w, " %s", text));
    for (const char *mark; (mark = strchr(text, PLACEHOLDER));) {
        char *end;
        long id = strtol(mark + 1, &end, 10);
        if (!names[id]) names[id] = unique_identifier(&taken, w->hints.items[id]);
        text_append(&out, text, (size_t)(mark - text));
        text_add(&out, names[id]);
        text = end + 1;
    }
    text_add(&out, text);
    return text_string(&out);
}

const char *storage_type(Dtype dtype) {
    return (const char *[]){"float",   "tcc_bf16", "tcc_f16", "tcc_f8e4m3", "tcc_f8e5m2",
                            "int32_t", "int64_t",  "bool",    "int8_t",     "uint8_t"}[dtype];
}

const char *compute_type(Dtype dtype) {
    return storage_type(dtype_is_float(dtype) ? DT_F32 : dtype_is_int8(dtype) ? DT_I32 : dtype);
}

static const char *float_literal(Arena *arena, float value) {
    if (isnan(value)) return "NAN";
    if (isinf(value)) return value < 0 ? "(-INFINITY)" : "INFINITY";
    char digits[32];
    for (int precision = 6; precision <= 9; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, (double)value);
        if (strtof(digits, NULL) == value) break;
    }
    return arena_printf(arena, signbit(value) ? "(%s%sf)" : "%s%sf", digits, strpbrk(digits, ".e") ? "" : ".0");
}

const char *scalar_literal(Arena *arena, Dtype dtype, Scalar value) {
    if (dtype_is_float(dtype)) return float_literal(arena, (float)value.f);
    if (dtype == DT_BOOL) return value.i ? "true" : "false";
    if (value.i == (dtype == DT_I64 ? INT64_MIN : INT32_MIN)) return dtype == DT_I64 ? "INT64_MIN" : "INT32_MIN";
    return arena_printf(arena, dtype == DT_I64 ? "int64_t(%lld)" : value.i < 0 ? "(%lld)" : "%lld", (long long)value.i);
}
