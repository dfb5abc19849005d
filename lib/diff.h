/* Unified diffs. */
#ifndef TCC_LIB_DIFF_H
#define TCC_LIB_DIFF_H

#include "lib/text.h"

/* Prints nothing if the texts are equal. */
void print_diff(Text *out, const char *name, const Text *before, const Text *after);

#endif
