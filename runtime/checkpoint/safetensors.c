/* Finds a checkpoint's files, maps them and lists their tensors. */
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
    char path[];
} File;

typedef struct {
    tcc_stored stored;
    size_t arrival;
} Entry;

struct tcc_checkpoint {
    File *files;
    Entry *entries;
    size_t count, capacity, arrivals;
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

void tcc_checkpoint_destroy(tcc_checkpoint *checkpoint) {
    if (!checkpoint) return;
    for (File *file; (file = checkpoint->files); free(file)) {
        checkpoint->files = file->previous;
        if (file->mapping) munmap(file->mapping, file->size);
    }
    for (size_t i = 0; i < checkpoint->count; i++) free((char *)checkpoint->entries[i].stored.name);
    free(checkpoint->entries);
    free(checkpoint);
}

static int read_sizes(tcc_json *json, int64_t *sizes, int most) {
    int count = 0;
    for (tcc_json_open(json, '['); tcc_json_more(json, ']', count) && !(json->failed |= count == most); count++)
        sizes[count] = tcc_json_size(json);
    return count;
}

static bool read_tensor(tcc_json *json, const char *data, size_t size, tcc_stored *stored) {
    int64_t range[2] = {0}, index = 0;
    int ends = 0;
    stored->dims = -1;
    for (tcc_json_open(json, '{'); tcc_json_more(json, '}', index); index++) {
        char *key = tcc_json_key(json), *dtype = NULL;
        if (key && !strcmp(key, "dtype"))
            dtype = tcc_json_string(json);
        else if (key && !strcmp(key, "shape"))
            stored->dims = read_sizes(json, stored->shape, TCC_MAX_STORED_DIMS);
        else if (key && !strcmp(key, "data_offsets"))
            ends = read_sizes(json, range, 2);
        else
            tcc_json_skip(json);
        if (dtype) snprintf(stored->dtype, sizeof stored->dtype, "%s", dtype);
        free(dtype);
        free(key);
    }
    if (json->failed || !*stored->dtype || stored->dims < 0 || ends != 2 || range[0] > range[1])
        return tcc_checkpoint_fail("%s: the header's entry for '%s' is malformed", stored->file, stored->name);
    if ((uint64_t)range[1] > size)
        return tcc_checkpoint_fail("%s: the file ends before '%s' does; is it cut short?", stored->file, stored->name);
    stored->data = data + range[0];
    stored->bytes = (size_t)(range[1] - range[0]);
    int64_t bytes = tcc_stored_dtype_bytes(stored->dtype);
    bool known = bytes, overflow = false;
    for (int d = 0; d < stored->dims; d++) overflow |= __builtin_mul_overflow(bytes, stored->shape[d], &bytes);
    if (!known || (!overflow && bytes == range[1] - range[0])) return true;
    return tcc_checkpoint_fail("%s: the %zu bytes of '%s' do not match its dtype and shape", stored->file,
                               stored->bytes, stored->name);
}

static bool keep(tcc_checkpoint *checkpoint, const tcc_stored *stored) {
    if (checkpoint->count == checkpoint->capacity) {
        Entry *grown = realloc(checkpoint->entries, (2 * checkpoint->capacity + 16) * sizeof *grown);
        if (!grown) return tcc_checkpoint_fail("out of memory");
        checkpoint->entries = grown;
        checkpoint->capacity = 2 * checkpoint->capacity + 16;
    }
    checkpoint->entries[checkpoint->count++] = (Entry){*stored, checkpoint->arrivals++};
    return true;
}

static int by_name_then_newest(const void *left, const void *right) {
    const Entry *a = left, *b = right;
    int order = strcmp(a->stored.name, b->stored.name);
    return order ? order : (a->arrival < b->arrival) - (a->arrival > b->arrival);
}

static void sort_entries(tcc_checkpoint *checkpoint) {
    Entry *entries = checkpoint->entries;
    if (checkpoint->count) qsort(entries, checkpoint->count, sizeof *entries, by_name_then_newest);
    size_t kept = 0;
    for (size_t i = 0; i < checkpoint->count; i++) {
        if (kept && !strcmp(entries[kept - 1].stored.name, entries[i].stored.name))
            free((char *)entries[i].stored.name);
        else
            entries[kept++] = entries[i];
    }
    checkpoint->count = kept;
}

static bool read_header(tcc_checkpoint *checkpoint, const char *path, const char *bytes, size_t size) {
    uint64_t length = 0;
    if (size >= sizeof length) memcpy(&length, bytes, sizeof length);
    if (size >= 12 && !memcmp(bytes, "version http", 12))
        return tcc_checkpoint_fail("%s: this is a Git LFS pointer; run 'git lfs pull'", path);
    if (size <= sizeof length || length > size - sizeof length)
        return tcc_checkpoint_fail("%s: this is not a safetensors file, or it is cut short", path);
    tcc_json json = {bytes + sizeof length, bytes + sizeof length + length, false};
    bool valid = true;
    tcc_json_open(&json, '{');
    for (int64_t index = 0; valid && tcc_json_more(&json, '}', index); index++) {
        char *name = tcc_json_key(&json);
        tcc_stored stored = {.name = name, .file = path};
        bool is_tensor = name && strcmp(name, "__metadata__") != 0;
        if (is_tensor)
            valid = read_tensor(&json, json.end, size - sizeof length - length, &stored) && keep(checkpoint, &stored);
        else
            tcc_json_skip(&json);
        if (!is_tensor || !valid) free(name);
    }
    sort_entries(checkpoint);
    return valid && (!json.failed || tcc_checkpoint_fail("%s: the header is not the JSON of a safetensors file", path));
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

static bool add_file(tcc_checkpoint *checkpoint, const char *directory, size_t directory_length, const char *name) {
    File *file = new_file(checkpoint, directory, directory_length, name);
    return file && map_file(file) && read_header(checkpoint, file->path, file->mapping, file->size);
}

bool tcc_checkpoint_add_bytes(tcc_checkpoint *checkpoint, const char *label, const void *bytes, size_t size) {
    File *file = new_file(checkpoint, "", 0, label);
    return file && read_header(checkpoint, file->path, bytes, size);
}

static bool add_shard(tcc_checkpoint *checkpoint, const File *index, const char *name) {
    const char *slash = strrchr(index->path, '/');
    size_t length = slash ? (size_t)(slash + 1 - index->path) : 0;
    if (*name == '/' || strstr(name, "../"))
        return tcc_checkpoint_fail("%s: the file '%s' is outside the index's directory", index->path, name);
    for (const File *file = checkpoint->files; file != index; file = file->previous)
        if (!strcmp(file->path + length, name)) return true;
    return add_file(checkpoint, index->path, length, name);
}

static bool read_weight_map(tcc_checkpoint *checkpoint, const File *index, tcc_json *json) {
    bool valid = true;
    tcc_json_open(json, '{');
    for (int64_t i = 0; valid && tcc_json_more(json, '}', i); i++) {
        free(tcc_json_key(json));
        char *name = tcc_json_string(json);
        valid = !name || add_shard(checkpoint, index, name);
        free(name);
    }
    return valid;
}

static bool add_index(tcc_checkpoint *checkpoint, const char *directory, const char *name) {
    File *index = new_file(checkpoint, directory, strlen(directory), name);
    if (!index || !map_file(index)) return false;
    tcc_json json = {index->mapping, (const char *)index->mapping + index->size, false};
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
    return valid &&
           ((found && !json.failed) || tcc_checkpoint_fail("%s: an index is JSON with a 'weight_map'", index->path));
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
                                      : add_file(checkpoint, path, strlen(path), names[i]->d_name));
        free(names);
        if (count) return valid;
    }
    return tcc_checkpoint_fail("%s: there is no .safetensors file in this directory", path);
}

bool tcc_checkpoint_add(tcc_checkpoint *checkpoint, const char *path) {
    struct stat status;
    if (!stat(path, &status) && S_ISDIR(status.st_mode)) return add_directory(checkpoint, path);
    return ends_with(path, ".json") ? add_index(checkpoint, "", path) : add_file(checkpoint, "", 0, path);
}

const tcc_stored *tcc_checkpoint_at(const tcc_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->count ? &checkpoint->entries[index].stored : NULL;
}

static int has_name(const void *name, const void *entry) { return strcmp(name, ((const Entry *)entry)->stored.name); }

const tcc_stored *tcc_checkpoint_find(const tcc_checkpoint *checkpoint, const char *name) {
    const Entry *entry =
        checkpoint->count ? bsearch(name, checkpoint->entries, checkpoint->count, sizeof *entry, has_name) : NULL;
    return entry ? &entry->stored : NULL;
}
