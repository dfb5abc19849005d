/* A list for a reader, in which entries that differ only in the index of their names stand once. */
#ifndef TCC_LIB_DIGEST_H
#define TCC_LIB_DIGEST_H

#include "lib/series.h"

typedef struct {
    const char *first;   /* its first entry, as it was given */
    const char *pattern; /* the same, with {i} */
    int position;        /* of that entry among all */
    IntVec indices;
    int64_t weight; /* of all its entries */
} DigestEntry;

/* Start one with `{series, .numbers = {.arena = arena}}`. */
typedef struct {
    const Series *series;
    Map numbers;
    Vec(DigestEntry) entries;
    int added;
} Digest;

void digest_add(Digest *digest, const char *text, int64_t weight);
/* The pattern, with ", for i = 0 to 31" after its first line; or a lone entry as it was. */
const char *digest_text(Arena *arena, const DigestEntry *entry);
void digest_sort(Digest *digest); /* the heaviest first */

#endif
