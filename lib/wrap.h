#ifndef TCC_LIB_WRAP_H
#define TCC_LIB_WRAP_H

#include "lib/text.h"

/* Appends C, with each line of more than `width` bytes broken: at a space, or else within a string or a comment. */
void add_wrapped_code(Text *out, const char *code, size_t width);

#endif
