/* The build cache: a directory private to its user, with a file for each key. */
#ifndef TCC_CMD_TCC_CACHE_H
#define TCC_CMD_TCC_CACHE_H

#include "lib/interrupt.h"
#include "lib/text.h"

typedef struct {
    Arena *arena;
    const char *directory; /* NULL if there is none that is safe to use */
    Temporary work;        /* this process's own directory */
} Cache;

/* False, with errno set, if not even a work directory can be made. */
bool cache_open(Arena *arena, Cache *cache);
/* Removes the work directory. */
void cache_close(Cache *cache);
/* False if the entry is absent or damaged. */
bool cache_get(const Cache *cache, const char *key, Text *contents);
void cache_put(const Cache *cache, const char *key, const Text *contents);

#endif
