/* "Did you mean": offer each candidate, then ask for the nearest. */
#ifndef TCC_LIB_SUGGEST_H
#define TCC_LIB_SUGGEST_H

#include "lib/text.h"

/* Start one with `Suggestion s = {.arena = arena, .word = word}`. */
typedef struct {
    Arena *arena;
    const char *word, *nearest;
    int distance, count;
    const char *first[10];
} Suggestion;

void suggest(Suggestion *suggestion, const char *candidate);
/* "; did you mean 'x'?", or else a list of the candidates if they are few, or else nothing. */
const char *suggestion_text(const Suggestion *suggestion);

#endif
