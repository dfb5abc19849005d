/* The header of one safetensors file. It is held to the reference library's rules. */
#include "runtime/checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int read_sizes(tcc_json *json, int64_t *sizes, int most) {
    int count = 0;
    for (tcc_json_open(json, '['); tcc_json_more(json, ']', count) && !(json->failed |= count == most); count++)
        sizes[count] = tcc_json_size(json);
    return count;
}

static bool read_tensor(tcc_json *json, const char *data, size_t size, tcc_stored *stored) {
    int64_t range[2] = {0}, index = 0;
    int ends = 0, keys = 0;
    stored->dims = -1;
    for (tcc_json_open(json, '{'); tcc_json_more(json, '}', index); index++) {
        char *key = tcc_json_key(json), *dtype = NULL;
        if (key && !strcmp(key, "dtype"))
            keys++, dtype = tcc_json_string(json);
        else if (key && !strcmp(key, "shape"))
            keys++, stored->dims = read_sizes(json, stored->shape, TCC_MAX_STORED_DIMS);
        else if (key && !strcmp(key, "data_offsets"))
            keys++, ends = read_sizes(json, range, 2);
        else
            tcc_json_skip(json);
        if (dtype) snprintf(stored->dtype, sizeof stored->dtype, "%s", dtype);
        free(dtype);
        free(key);
    }
    if (json->failed || keys != 3 || !*stored->dtype || stored->dims < 0 || ends != 2 || range[0] > range[1])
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

static bool keep(tcc_entries *entries, const tcc_stored *stored) {
    if (entries->count == entries->capacity) {
        tcc_entry *grown = realloc(entries->items, (2 * entries->capacity + 16) * sizeof *grown);
        if (!grown) return tcc_checkpoint_fail("out of memory");
        entries->items = grown;
        entries->capacity = 2 * entries->capacity + 16;
    }
    entries->items[entries->count++] = (tcc_entry){*stored, TCC_JUST_ADDED};
    return true;
}

static int by_place(const void *left, const void *right) {
    const tcc_stored *a = &((const tcc_entry *)left)->stored, *b = &((const tcc_entry *)right)->stored;
    if (a->data != b->data) return (const char *)a->data < (const char *)b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const tcc_entry *)left)->stored.name, ((const tcc_entry *)right)->stored.name);
}

static bool fill_exactly(tcc_entry *entries, size_t count, const char *path, const char *data, const char *end) {
    if (count) qsort(entries, count, sizeof *entries, by_place);
    for (size_t i = 0; i < count; data += entries[i++].stored.bytes) {
        const tcc_stored *stored = &entries[i].stored;
        if ((const char *)stored->data < data)
            return tcc_checkpoint_fail("%s: the bytes of '%s' overlap another tensor's", path, stored->name);
        if (stored->data != data)
            return tcc_checkpoint_fail("%s: the bytes before '%s' belong to no tensor", path, stored->name);
    }
    return data == end || tcc_checkpoint_fail("%s: its last %td bytes belong to no tensor", path, end - data);
}

static bool have_distinct_names(tcc_entry *entries, size_t count, const char *path) {
    if (count) qsort(entries, count, sizeof *entries, by_name);
    for (size_t i = 1; i < count; i++)
        if (!by_name(&entries[i - 1], &entries[i]))
            return tcc_checkpoint_fail("%s: two tensors are called '%s'", path, entries[i].stored.name);
    return true;
}

bool tcc_read_header(tcc_entries *entries, const char *path, const char *bytes, size_t size) {
    uint64_t length = 0;
    if (size >= sizeof length) memcpy(&length, bytes, sizeof length);
    if (size >= 12 && !memcmp(bytes, "version http", 12))
        return tcc_checkpoint_fail("%s: this is a Git LFS pointer; run 'git lfs pull'", path);
    if (size <= sizeof length || length > size - sizeof length)
        return tcc_checkpoint_fail("%s: this is not a safetensors file, or it is cut short", path);
    tcc_json json = {bytes + sizeof length, bytes + sizeof length + length, false};
    size_t first = entries->count;
    bool valid = true;
    tcc_json_open(&json, '{');
    for (int64_t index = 0; valid && tcc_json_more(&json, '}', index); index++) {
        char *name = tcc_json_key(&json);
        tcc_stored stored = {.name = name, .file = path};
        bool is_tensor = name && strcmp(name, "__metadata__") != 0;
        if (is_tensor)
            valid = read_tensor(&json, json.end, size - sizeof length - length, &stored) && keep(entries, &stored);
        else
            tcc_json_skip(&json);
        if (!is_tensor || !valid) free(name);
    }
    if (!valid) return false;
    if (!tcc_json_ends(&json)) return tcc_checkpoint_fail("%s: the header is not the JSON of a safetensors file", path);
    size_t count = entries->count - first;
    tcc_entry *own = count ? entries->items + first : NULL;
    return fill_exactly(own, count, path, json.end, bytes + size) && have_distinct_names(own, count, path);
}
