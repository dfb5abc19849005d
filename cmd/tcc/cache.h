/* The build cache: a directory private to its user, with a file for each key. */
#ifndef TCC_CMD_TCC_CACHE_H
#define TCC_CMD_TCC_CACHE_H

#include "lib/text.h"

typedef struct {
    Arena *arena;
    const char *directory; /* NULL if there is none that is safe to use */
    const char *work;      /* this process's own, for temporary files */
} Cache;

/* False, with errno set, if not even a work directory can be made. */
bool cache_open(Arena *arena, Cache *cache);
/* Removes the work directory. */
void cache_close(const Cache *cache);
/* False if the entry is absent or damaged. */
bool cache_get(const Cache *cache, const char *key, Text *contents);
void cache_put(const Cache *cache, const char *key, const Text *contents);

#endif
