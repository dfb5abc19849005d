/* A string that grows in an arena. Start one with `Text text = {.arena = arena}`. */
#ifndef TCC_LIB_TEXT_H
#define TCC_LIB_TEXT_H

#include "lib/arena.h"

#include <stdarg.h>

typedef struct {
    Arena *arena;
    char *data;
    size_t length, capacity;
} Text;

void text_reserve(Text *text, size_t extra);
void text_append(Text *text, const char *bytes, size_t length);
void text_add(Text *text, const char *string);
void text_printf(Text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));
void text_vprintf(Text *text, const char *format, va_list args) __attribute__((format(printf, 2, 0)));
static inline const char *text_string(const Text *text) { return text->data ? text->data : ""; }

#endif
