#include "lib/text.h"

#include <stdio.h>
#include <string.h>

void text_reserve(Text *text, size_t extra) {
    if (text->length + extra < text->capacity) return;
    text->capacity = 2 * text->capacity + extra + 64;
    char *moved = arena_alloc(text->arena, text->capacity, 1);
    if (text->data) memcpy(moved, text->data, text->length);
    text->data = moved;
}

void text_append(Text *text, const char *bytes, size_t length) {
    text_reserve(text, length);
    if (length) memcpy(text->data + text->length, bytes, length);
    text->length += length;
    text->data[text->length] = '\0';
}

void text_add(Text *text, const char *string) { text_append(text, string, strlen(string)); }

void text_vprintf(Text *text, const char *format, va_list args) {
    va_list again;
    va_copy(again, args);
    text_reserve(text, 0);
    size_t length = (size_t)vsnprintf(text->data + text->length, text->capacity - text->length, format, args);
    if (text->length + length >= text->capacity) {
        text_reserve(text, length);
        vsnprintf(text->data + text->length, length + 1, format, again);
    }
    va_end(again);
    text->length += length;
}

void text_printf(Text *text, const char *format, ...) {
    va_list args;
    va_start(args, format);
    text_vprintf(text, format, args);
    va_end(args);
}
