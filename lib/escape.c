#include "lib/escape.h"

#include "lib/text.h"

#include <ctype.h>

size_t utf8_length(const char *text, size_t available) {
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80) return 1;
    size_t length = bytes[0] < 0xc2 || bytes[0] > 0xf4 ? 0 : bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    if (!length || length > available) return 0;
    uint32_t code = bytes[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) return 0;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    bool overlong = code < (length == 3 ? 0x800u : length == 4 ? 0x10000u : 0x80u);
    return overlong || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0 : length;
}

bool is_control(const char *character, size_t length) {
    const unsigned char *bytes = (const unsigned char *)character;
    return length == 1 ? bytes[0] < 0x20 || bytes[0] == 0x7f : bytes[0] == 0xc2 && bytes[1] < 0xa0;
}

/* Line separators and the marks that reorder text, which make what is shown differ from what is there. */
static bool is_misleading(const char *character, size_t length) {
    const unsigned char *bytes = (const unsigned char *)character;
    if (length != 3 || bytes[0] != 0xe2) return false;
    return (bytes[1] == 0x80 && bytes[2] >= 0xa8 && bytes[2] <= 0xae) ||
           (bytes[1] == 0x81 && bytes[2] >= 0xa6 && bytes[2] <= 0xa9);
}

const char *escape_json(Arena *arena, const char *text) {
    Text out = {.arena = arena};
    text_add(&out, "\"");
    for (size_t length; *text; text += length ? length : 1) {
        length = utf8_length(text, 4);
        if (!length)
            text_add(&out, "\\ufffd");
        else if (is_control(text, length))
            text_printf(&out, "\\u%04x", (unsigned char)text[length - 1]);
        else if (is_misleading(text, length))
            text_printf(&out, "\\u20%02x", (text[1] & 1) << 6 | (text[2] & 0x3f));
        else if (*text == '"' || *text == '\\')
            text_printf(&out, "\\%c", *text);
        else
            text_append(&out, text, length);
    }
    text_add(&out, "\"");
    return out.data;
}

const char *escape_c_string(Arena *arena, const char *text) {
    Text out = {.arena = arena};
    text_add(&out, "\"");
    for (; *text; text++) {
        unsigned char byte = (unsigned char)*text;
        if (byte < 0x20 || byte >= 0x7f)
            text_printf(&out, "\\%03o", byte);
        else if (strchr("\"\\?", byte))
            text_printf(&out, "\\%c", byte);
        else
            text_append(&out, text, 1);
    }
    text_add(&out, "\"");
    return out.data;
}

const char *escape_terminal(Arena *arena, const char *text) {
    Text out = {.arena = arena};
    for (size_t length; *text; text += length ? length : 1) {
        length = utf8_length(text, 4);
        if (length && !is_control(text, length) && !is_misleading(text, length))
            text_append(&out, text, length);
        else
            for (size_t i = 0; i < (length ? length : 1); i++) text_printf(&out, "\\x%02x", (unsigned char)text[i]);
    }
    return text_string(&out);
}

const char *escape_comment(Arena *arena, const char *text) {
    if (strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789_.") == strlen(text)) return text;
    Text out = {.arena = arena};
    for (text = escape_terminal(arena, text); *text; text++) {
        text_append(&out, text, 1);
        /* The space parts the pairs that open or close a comment, begin a trigraph or join two lines. */
        if (*text == '*' || *text == '/' ? !text[1] || text[1] == '*' + '/' - *text : *text == '?' && text[1] == '?')
            text_add(&out, " ");
        if (*text == '\\' && !text[1]) text_add(&out, ".");
    }
    return text_string(&out);
}

static bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
static bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
static bool is_digit(char c) { return c >= '0' && c <= '9'; }

const char *identifier_stem(Arena *arena, const char *text) {
    char *stem = arena_alloc(arena, strlen(text) + 1, 1), *end = stem;
    for (; *text; text++) {
        if (is_lower(*text) || is_upper(*text) || is_digit(*text))
            *end++ = *text;
        else if (end > stem && end[-1] != '_')
            *end++ = '_';
    }
    if (end > stem && end[-1] == '_') end[-1] = '\0';
    return *stem ? stem : "value";
}

/* Keywords, built-ins, and the lower-case macros and types of the standard headers. */
static const char reserved_words[] =
    " alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await co_return"
    " co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype default defined"
    " delete do double dynamic_cast else enum errno explicit export extern false final float for friend goto if"
    " imaginary import inline int linux long main module mutable namespace new noexcept noreturn not not_eq nullptr"
    " offsetof operator or or_eq override private protected public register reinterpret_cast requires restrict return"
    " short signed sizeof static static_assert static_cast std stderr stdin stdout struct switch template this"
    " thread_local throw true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void"
    " volatile while xor xor_eq i386 math_errhandling alloca isnan isinf isfinite signbit va_list va_start va_end"
    " va_arg va_copy sa_handler sa_sigaction st_atime st_mtime st_ctime h_errno h_addr sched_priority blockDim blockIdx"
    " gridDim threadIdx warpSize dim3 half half2 nv_bfloat16 bf16 f16 f8e4m3 f8e5m2 uint ulong ushort float2 float4"
    " int2 int4 uint2 uint3 uint4 min max ";

static bool is_reserved(Arena *arena, const char *name) {
    static const char *const prefixes[] = {"tcc_", "cuda", "nccl", "cublas", "PRI", "SCN", "M_", "L_", "P_"};
    for (int i = 0; i < COUNT(prefixes); i++)
        if (!strncmp(name, prefixes[i], strlen(prefixes[i]))) return true;
    size_t length = strlen(name), lower = 0;
    for (size_t i = 0; i < length; i++) lower += is_lower(name[i]);
    bool could_be_macro = !lower && (length > 1 || *name == 'I');
    bool could_be_type = length > 2 && !strcmp(name + length - 2, "_t") &&
                         (strstr(name, "int") || strstr(name, "size") || strstr(name, "char") || strstr(name, "diff"));
    return is_digit(*name) || could_be_macro || could_be_type ||
           strstr(reserved_words, arena_printf(arena, " %s ", name));
}

const char *unique_identifier(Map *taken, const char *text) {
    const char *stem = identifier_stem(taken->arena, text);
    if (is_reserved(taken->arena, stem)) stem = arena_printf(taken->arena, "v_%s", stem);
    /* A stem's entry holds the last number tried after it, so that many equal names cost no more than different ones.
     */
    int number = map_get_string(taken, stem);
    const char *name = stem;
    if (number < 1) number = 1;
    while (map_get_string(taken, name) != MAP_ABSENT) name = arena_printf(taken->arena, "%s_%d", stem, ++number);
    *map_slot_string(taken, name) = 1;
    *map_slot_string(taken, stem) = number;
    return name;
}

const char *escape_shell(Arena *arena, const char *text) {
    bool plain = *text;
    for (const char *at = text; *at; at++) plain &= isalnum((unsigned char)*at) || strchr("_-./", *at);
    if (plain) return text;
    Text out = {.arena = arena};
    text_add(&out, "'");
    for (; *text; text++) text_append(&out, *text == '\'' ? "'\\''" : text, *text == '\'' ? 4 : 1);
    text_add(&out, "'");
    return out.data;
}
