/* Finds a checkpoint's files, maps them, and settles which tensor each name stands for. */
#include "runtime/checkpoint/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct File {
    struct File *previous;
    void *mapping;
    size_t size;
    size_t first, count; /* of its entries, until the add that opened it ends */
    char path[];
} File;

struct tcc_checkpoint {
    File *files;
    const File *settled_files; /* those of earlier adds */
    tcc_entries entries;
    size_t settled; /* the entries of earlier adds, which are in the order of their names */
};

static _Thread_local char message[1024];

const char *tcc_checkpoint_error(void) { return message; }

bool tcc_checkpoint_fail(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    return false;
}

tcc_checkpoint *tcc_checkpoint_create(void) { return calloc(1, sizeof(tcc_checkpoint)); }

static void drop_entries(tcc_entries *entries, size_t kept) {
    while (entries->count > kept) free((char *)entries->items[--entries->count].stored.name);
}

void tcc_checkpoint_destroy(tcc_checkpoint *checkpoint) {
    if (!checkpoint) return;
    for (File *file; (file = checkpoint->files); free(file)) {
        checkpoint->files = file->previous;
        if (file->mapping) munmap(file->mapping, file->size);
    }
    drop_entries(&checkpoint->entries, 0);
    free(checkpoint->entries.items);
    free(checkpoint);
}

static int by_name_then_claim(const void *left, const void *right) {
    const tcc_entry *a = left, *b = right;
    int order = strcmp(a->stored.name, b->stored.name);
    return order ? order : a->claim != b->claim ? b->claim - a->claim : strcmp(a->stored.file, b->stored.file);
}

static bool is_unambiguous(tcc_entry *entries, size_t count) {
    qsort(entries, count, sizeof *entries, by_name_then_claim);
    for (size_t best = 0, i = 1; i < count; i++) {
        const tcc_stored *a = &entries[best].stored, *b = &entries[i].stored;
        if (strcmp(a->name, b->name) != 0)
            best = i;
        else if (entries[i].claim == entries[best].claim)
            return tcc_checkpoint_fail("%s and %s both hold '%s'; give the file or the index that is meant", a->file,
                                       b->file, a->name);
    }
    return true;
}

/* Ends an add: its tensors hide the earlier ones, or if it failed, nothing of it stays. */
static bool settle(tcc_checkpoint *checkpoint, bool valid) {
    tcc_entries *entries = &checkpoint->entries;
    size_t added = entries->count - checkpoint->settled, kept = 0;
    valid = valid && (!added || is_unambiguous(entries->items + checkpoint->settled, added));
    if (!valid) drop_entries(entries, checkpoint->settled);
    if (entries->count) qsort(entries->items, entries->count, sizeof *entries->items, by_name_then_claim);
    for (size_t i = 0; i < entries->count; i++) {
        tcc_entry entry = {entries->items[i].stored, TCC_ADDED_BEFORE};
        if (kept && !strcmp(entries->items[kept - 1].stored.name, entry.stored.name))
            free((char *)entry.stored.name);
        else
            entries->items[kept++] = entry;
    }
    checkpoint->settled = entries->count = kept;
    checkpoint->settled_files = checkpoint->files;
    return valid;
}

static int has_name(const void *name, const void *entry) {
    return strcmp(name, ((const tcc_entry *)entry)->stored.name);
}

static tcc_entry *find_entry(const tcc_entries *entries, size_t first, size_t count, const char *name) {
    return count ? bsearch(name, entries->items + first, count, sizeof *entries->items, has_name) : NULL;
}

static File *new_file(tcc_checkpoint *checkpoint, const char *directory, size_t directory_length, const char *name) {
    size_t size = directory_length + strlen(name) + 2;
    File *file = calloc(1, sizeof *file + size);
    if (!file) {
        tcc_checkpoint_fail("out of memory");
        return NULL;
    }
    snprintf(file->path, size, "%.*s%s%s", (int)directory_length, directory,
             directory_length && directory[directory_length - 1] != '/' ? "/" : "", name);
    file->previous = checkpoint->files;
    return checkpoint->files = file;
}

static bool map_file(File *file) {
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return tcc_checkpoint_fail("%s: %s", file->path, strerror(errno));
    struct stat status;
    bool regular = !fstat(descriptor, &status) && S_ISREG(status.st_mode) && status.st_size;
    void *mapping = regular ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
    if (mapping == MAP_FAILED)
        tcc_checkpoint_fail("%s: %s", file->path, regular ? strerror(errno) : "it is empty, or not a regular file");
    else
        file->mapping = mapping, file->size = (size_t)status.st_size;
    close(descriptor);
    return file->mapping;
}

static const File *add_file(tcc_checkpoint *checkpoint, const char *directory, size_t directory_length,
                            const char *name) {
    File *file = new_file(checkpoint, directory, directory_length, name);
    if (!file || !map_file(file)) return NULL;
    file->first = checkpoint->entries.count;
    if (!tcc_read_header(&checkpoint->entries, file->path, file->mapping, file->size)) return NULL;
    file->count = checkpoint->entries.count - file->first;
    return file;
}

bool tcc_checkpoint_add_bytes(tcc_checkpoint *checkpoint, const char *label, const void *bytes, size_t size) {
    File *file = new_file(checkpoint, "", 0, label);
    return settle(checkpoint, file && tcc_read_header(&checkpoint->entries, file->path, bytes, size));
}

static bool choose_from_shard(tcc_checkpoint *checkpoint, const File *index, const char *tensor, const char *name) {
    const char *slash = strrchr(index->path, '/');
    size_t length = slash ? (size_t)(slash + 1 - index->path) : 0;
    if (*name == '/' || strstr(name, "../"))
        return tcc_checkpoint_fail("%s: the file '%s' is outside the index's directory", index->path, name);
    const File *shard = checkpoint->files;
    while (shard != checkpoint->settled_files && strcmp(shard->path + length, name) != 0) shard = shard->previous;
    if (shard == checkpoint->settled_files && !(shard = add_file(checkpoint, index->path, length, name))) return false;
    tcc_entry *entry = find_entry(&checkpoint->entries, shard->first, shard->count, tensor);
    if (!entry) return tcc_checkpoint_fail("%s: it puts '%s' in %s, which does not hold it", index->path, tensor, name);
    entry->claim = TCC_CHOSEN_BY_INDEX;
    return true;
}

static bool read_weight_map(tcc_checkpoint *checkpoint, const File *index, tcc_json *json) {
    bool valid = true;
    tcc_json_open(json, '{');
    for (int64_t i = 0; valid && tcc_json_more(json, '}', i); i++) {
        char *tensor = tcc_json_key(json), *name = tcc_json_string(json);
        valid = !tensor || !name || choose_from_shard(checkpoint, index, tensor, name);
        free(tensor);
        free(name);
    }
    return valid;
}

static bool add_index(tcc_checkpoint *checkpoint, const char *directory, const char *name) {
    File *index = new_file(checkpoint, directory, strlen(directory), name);
    if (!index || !map_file(index)) return false;
    tcc_json json = {index->mapping, (const char *)index->mapping + index->size, false};
    if (index->size >= 3 && !memcmp(json.at, "\xef\xbb\xbf", 3)) json.at += 3;
    bool valid = true, found = false;
    tcc_json_open(&json, '{');
    for (int64_t i = 0; valid && tcc_json_more(&json, '}', i); i++) {
        char *key = tcc_json_key(&json);
        if (key && !strcmp(key, "weight_map"))
            found = true, valid = read_weight_map(checkpoint, index, &json);
        else
            tcc_json_skip(&json);
        free(key);
    }
    return valid && ((found && tcc_json_ends(&json)) ||
                     tcc_checkpoint_fail("%s: an index is JSON with a 'weight_map'", index->path));
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

static int is_index(const struct dirent *entry) {
    return *entry->d_name != '.' && ends_with(entry->d_name, ".safetensors.index.json");
}
static int is_shard(const struct dirent *entry) {
    return *entry->d_name != '.' && ends_with(entry->d_name, ".safetensors");
}
static int by_bytes(const struct dirent **a, const struct dirent **b) { return strcmp((*a)->d_name, (*b)->d_name); }

/* An index, where there is one, says which files belong. */
static bool add_directory(tcc_checkpoint *checkpoint, const char *path) {
    for (int indexed = 1; indexed >= 0; indexed--) {
        struct dirent **names;
        int count = scandir(path, &names, indexed ? is_index : is_shard, by_bytes);
        if (count < 0) return tcc_checkpoint_fail("%s: %s", path, strerror(errno));
        bool valid = true;
        for (int i = 0; i < count; free(names[i++]))
            valid = valid && (indexed ? add_index(checkpoint, path, names[i]->d_name)
                                      : add_file(checkpoint, path, strlen(path), names[i]->d_name) != NULL);
        free(names);
        if (count) return valid;
    }
    return tcc_checkpoint_fail("%s: there is no .safetensors file in this directory", path);
}

bool tcc_checkpoint_add(tcc_checkpoint *checkpoint, const char *path) {
    struct stat status;
    if (!stat(path, &status) && S_ISDIR(status.st_mode)) return settle(checkpoint, add_directory(checkpoint, path));
    if (ends_with(path, ".json")) return settle(checkpoint, add_index(checkpoint, "", path));
    return settle(checkpoint, add_file(checkpoint, "", 0, path));
}

const char *tcc_checkpoint_file(const tcc_checkpoint *checkpoint, size_t index) {
    const File *file = checkpoint->files;
    for (; file && index; index--) file = file->previous;
    return file ? file->path : NULL;
}

const tcc_stored *tcc_checkpoint_at(const tcc_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->settled ? &checkpoint->entries.items[index].stored : NULL;
}

const tcc_stored *tcc_checkpoint_find(const tcc_checkpoint *checkpoint, const char *name) {
    const tcc_entry *entry = find_entry(&checkpoint->entries, 0, checkpoint->settled, name);
    return entry ? &entry->stored : NULL;
}
