/* A hash map from byte strings to integers. It cannot be iterated, so no output depends on its order. */
#ifndef TCC_LIB_MAP_H
#define TCC_LIB_MAP_H

#include "lib/arena.h"

#include <string.h>

/* Start one with `Map map = {.arena = arena}`. */
typedef struct {
    Arena *arena;
    struct MapEntry *entries;
    size_t count, capacity;
} Map;

enum { MAP_ABSENT = -1 };

int map_get(const Map *map, const void *key, size_t size);
/* The value's place, valid until the next new key. A new key is copied, and its value starts as MAP_ABSENT. */
int *map_slot(Map *map, const void *key, size_t size);
uint64_t hash_bytes(const void *bytes, size_t size);

static inline int map_get_string(const Map *map, const char *key) { return map_get(map, key, strlen(key)); }
static inline int *map_slot_string(Map *map, const char *key) { return map_slot(map, key, strlen(key)); }

#endif
