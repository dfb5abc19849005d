/* An entry is its contents and then their digest, put in place by a rename. Users copy it out, so jobs need no lock. */
#include "cmd/tcc/cache.h"

#include "lib/file.h"
#include "lib/sha256.h"
#include "lib/write.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { DEFAULT_MEGABYTES = 512, ABANDONED_SECONDS = 7 * 24 * 3600 };

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Entries are code that will be run, so nobody else may be able to write them. */
static const char *private_directory(Arena *arena) {
    const char *path = variable("TCC_CACHE_DIR");
    if (!path && variable("XDG_CACHE_HOME")) path = arena_printf(arena, "%s/tcc", variable("XDG_CACHE_HOME"));
    if (!path && variable("HOME")) path = arena_printf(arena, "%s/.cache/tcc", variable("HOME"));
    if (!path) return NULL;
    path = arena_printf(arena, "%s/builds-%u", path, (unsigned)geteuid());
    struct stat status;
    return make_directories(arena, path, 0700) && !lstat(path, &status) && S_ISDIR(status.st_mode) &&
                   status.st_uid == geteuid() && !(status.st_mode & 077)
               ? path
               : NULL;
}

bool cache_open(Arena *arena, Cache *cache) {
    *cache = (Cache){.arena = arena, .directory = private_directory(arena)};
    hold_interrupts();
    char *work = cache->directory ? mkdtemp(arena_printf(arena, "%s/work-XXXXXX", cache->directory)) : NULL;
    if (!work) work = mkdtemp(arena_printf(arena, "%s/tcc-XXXXXX", variable("TMPDIR") ? variable("TMPDIR") : "/tmp"));
    cache->work = (Temporary){work, .has_files = true};
    if (work) track_temporary(&cache->work);
    allow_interrupts();
    return work;
}

void cache_close(Cache *cache) {
    if (cache->work.path) remove_temporary(&cache->work);
}

bool cache_get(const Cache *cache, const char *key, Text *contents) {
    if (!cache->directory) return false;
    const char *path = arena_printf(cache->arena, "%s/%s", cache->directory, key);
    if (!read_file(path, INT32_MAX, contents) || contents->length <= SHA256_DIGITS) return false;
    contents->length -= SHA256_DIGITS;
    utimensat(AT_FDCWD, path, NULL, 0);
    return !memcmp(sha256_hex(cache->arena, contents->data, contents->length), contents->data + contents->length,
                   SHA256_DIGITS);
}

typedef struct {
    const char *path;
    int64_t used, bytes;
} Entry;

static int by_last_use(const void *left, const void *right) {
    int64_t a = ((const Entry *)left)->used, b = ((const Entry *)right)->used;
    return (a > b) - (a < b);
}

/* Drops the least recently used entries, and the work directories of processes that were killed. */
static void trim(const Cache *cache) {
    DIR *directory = opendir(cache->directory);
    if (!directory) return;
    Vec(Entry) entries = {0};
    const char *limit = variable("TCC_CACHE_MB");
    int64_t room = (limit ? min64(max64(strtoll(limit, NULL, 10), 0), INT32_MAX) : DEFAULT_MEGABYTES) << 20;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        const char *path = arena_printf(cache->arena, "%s/%s", cache->directory, entry->d_name);
        struct stat status;
        if (lstat(path, &status)) continue;
        if (!strncmp(entry->d_name, "work-", 5) && status.st_mtime < time(NULL) - ABANDONED_SECONDS)
            remove_temporary(&(Temporary){path, .has_files = true});
        if (!S_ISREG(status.st_mode)) continue;
        vec_push(cache->arena, &entries, (Entry){path, status.st_mtime, status.st_size});
        room -= status.st_size;
    }
    closedir(directory);
    if (room < 0 && entries.count) qsort(entries.items, (size_t)entries.count, sizeof(Entry), by_last_use);
    for (int i = 0; i < entries.count && room < 0; room += entries.items[i++].bytes) unlink(entries.items[i].path);
}

void cache_put(const Cache *cache, const char *key, const Text *contents) {
    if (!cache->directory) return;
    Text entry = {.arena = cache->arena};
    text_append(&entry, contents->data, contents->length);
    text_add(&entry, sha256_hex(cache->arena, contents->data, contents->length));
    write_file(cache->arena, arena_printf(cache->arena, "%s/%s", cache->directory, key), entry.data, entry.length);
    trim(cache);
}
