#include "lib/map.h"

typedef struct MapEntry {
    const void *key;
    uint64_t hash;
    uint32_t size;
    int value;
} MapEntry;

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return hash ^ (hash >> 29);
}

uint64_t hash_bytes(const void *bytes, size_t size) {
    const unsigned char *at = bytes;
    uint64_t hash = size, word;
    for (; size >= sizeof word; size -= sizeof word, at += sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = mix(hash, word);
    }
    for (word = 0; size; size--) word = word << 8 | *at++;
    return mix(mix(hash, word), 1);
}

static MapEntry *find(const Map *map, const void *key, size_t size, uint64_t hash) {
    for (size_t i = hash;; i++) {
        MapEntry *entry = &map->entries[i & (map->capacity - 1)];
        if (!entry->key) return entry;
        if (entry->hash == hash && entry->size == size && (!size || !memcmp(entry->key, key, size))) return entry;
    }
}

int map_get(const Map *map, const void *key, size_t size) {
    if (!map->count) return MAP_ABSENT;
    const MapEntry *entry = find(map, key, size, hash_bytes(key, size));
    return entry->key ? entry->value : MAP_ABSENT;
}

static void grow(Map *map) {
    Map old = *map;
    map->capacity = old.capacity ? 2 * old.capacity : 16;
    map->entries = arena_array(map->arena, MapEntry, map->capacity);
    for (const MapEntry *entry = old.entries; old.capacity--; entry++)
        if (entry->key) *find(map, entry->key, entry->size, entry->hash) = *entry;
}

int *map_slot(Map *map, const void *key, size_t size) {
    if (3 * map->count >= 2 * map->capacity) grow(map);
    uint64_t hash = hash_bytes(key, size);
    MapEntry *entry = find(map, key, size, hash);
    if (!entry->key) {
        *entry = (MapEntry){arena_copy(map->arena, key, size), hash, (uint32_t)size, MAP_ABSENT};
        map->count++;
    }
    return &entry->value;
}
