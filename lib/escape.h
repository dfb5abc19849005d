/* Users' text stays text: whatever carries a name into an output goes through one of these. */
#ifndef TCC_LIB_ESCAPE_H
#define TCC_LIB_ESCAPE_H

#include "lib/map.h"

/* The bytes of the UTF-8 character that begins `text`, or 0 if it is malformed. */
size_t utf8_length(const char *text, size_t available);
bool is_control(const char *character, size_t length);

const char *escape_json(Arena *arena, const char *text);     /* with its quotes */
const char *escape_c_string(Arena *arena, const char *text); /* with its quotes; no trigraphs */
const char *escape_comment(Arena *arena, const char *text);  /* safe inside a block comment */
const char *escape_terminal(Arena *arena, const char *text); /* no control codes */
const char *escape_shell(Arena *arena, const char *text);    /* as one word */

/* Letters, digits and single underscores only. It may still be a keyword or begin with a digit, so it serves after a
 * prefix. */
const char *identifier_stem(Arena *arena, const char *text);
/* A name that C, C++, CUDA and their usual headers leave free and that is not yet in `taken`, to which it is added. */
const char *unique_identifier(Map *taken, const char *text);

#endif
