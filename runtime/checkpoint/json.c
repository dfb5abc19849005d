#include "runtime/checkpoint/checkpoint.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static char peek(tcc_json *json) {
    while (json->at < json->end && isspace((unsigned char)*json->at)) json->at++;
    return (char)(json->at < json->end && !json->failed ? *json->at : '\0');
}

void tcc_json_open(tcc_json *json, char bracket) {
    if (peek(json) == bracket)
        json->at++;
    else
        json->failed = true;
}

bool tcc_json_more(tcc_json *json, char bracket, int64_t index) {
    if (peek(json) == bracket) {
        json->at++;
        return false;
    }
    if (index) tcc_json_open(json, ',');
    return !json->failed;
}

/* Moves past a string, and returns where its contents begin. */
static const char *pass_string(tcc_json *json) {
    tcc_json_open(json, '"');
    const char *start = json->at;
    while (!json->failed && json->at < json->end && *json->at != '"')
        json->at += *json->at == '\\' && json->at + 1 < json->end ? 2 : 1;
    tcc_json_open(json, '"');
    return start;
}

static uint32_t read_hex(const char *at, const char *end) {
    char digits[5] = {0};
    if (end - at >= 4) memcpy(digits, at, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (uint32_t)strtoul(digits, NULL, 16) : 0;
}

/* The character of the escape whose letter is at `*at`, which moves to its last byte. 0 if it is malformed. */
static uint32_t read_escape(const char **at, const char *end) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = strchr(letters, **at);
    if (**at != 'u') return letter ? (unsigned char)meanings[letter - letters] : 0;
    uint32_t code = read_hex(*at + 1, end);
    if (code) *at += 4;
    uint32_t low = end - *at > 3 && !memcmp(*at + 1, "\\u", 2) ? read_hex(*at + 3, end) : 0;
    if (code >> 10 != 0x36 || low >> 10 != 0x37) return code;
    *at += 6;
    return 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
}

char *tcc_json_string(tcc_json *json) {
    const char *at = pass_string(json), *end = json->at - !json->failed;
    char *text = json->failed ? NULL : calloc((size_t)(end - at) + 1, 1), *out = text;
    for (; text && at < end && *at; at++) {
        if (*at != '\\') {
            *out++ = *at;
            continue;
        }
        at++;
        uint32_t code = read_escape(&at, end);
        if (!code) break;
        int extra = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
        *out++ = (char)(extra ? 0xff80u >> extra | code >> 6 * extra : code);
        while (extra--) *out++ = (char)(0x80 | (code >> 6 * extra & 0x3f));
    }
    if (text && at == end) return text;
    free(text);
    json->failed = true;
    return NULL;
}

char *tcc_json_key(tcc_json *json) {
    char *key = tcc_json_string(json);
    tcc_json_open(json, ':');
    if (!json->failed) return key;
    free(key);
    return NULL;
}

int64_t tcc_json_size(tcc_json *json) {
    int64_t value = 0;
    json->failed |= !isdigit((unsigned char)peek(json));
    for (; !json->failed && json->at < json->end && isdigit((unsigned char)*json->at); json->at++)
        json->failed =
            __builtin_mul_overflow(value, 10, &value) || __builtin_add_overflow(value, *json->at - '0', &value);
    return json->failed ? 0 : value;
}

void tcc_json_skip(tcc_json *json) {
    for (int64_t depth = 0;;) {
        char next = peek(json);
        json->failed |= !next;
        if (!next || (!depth && strchr(",]}", next))) return;
        depth += (next == '[' || next == '{') - (next == ']' || next == '}');
        if (next == '"')
            pass_string(json);
        else
            json->at++;
    }
}

bool tcc_json_ends(tcc_json *json) { return !peek(json) && !json->failed && json->at == json->end; }
