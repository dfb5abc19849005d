/* Names that differ only in one number, as the layers of a model do. */
#ifndef TCC_LIB_SERIES_H
#define TCC_LIB_SERIES_H

#include "lib/map.h"
#include "lib/text.h"

/* Start one with series_new, add every name, and only then ask. */
typedef struct {
    Map names, sizes;
} Series;

/* The bytes [start, end) of a name are its index. `index` is -1 if it has no siblings. */
typedef struct {
    int start, end, index;
} Numbering;

static inline Series series_new(Arena *arena) { return (Series){{.arena = arena}, {.arena = arena}}; }
void series_add(Series *series, const char *name);
/* Of a name's numbers, its index is the one in which the most others differ from it. */
Numbering series_numbering(const Series *series, const char *name, size_t length);
/* "{i}", "{i-1}". */
void add_relative_index(Text *out, int offset);

#endif
