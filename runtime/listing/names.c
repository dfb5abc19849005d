#include "runtime/listing/names.h"

#include <stdio.h>

void tcc_read_name(const char *text, int index, tcc_name *name) {
    char *family = name->family, *own = name->own, *plain = name->plain;
    for (const char *at = text; *at && at - text < TCC_NAME_BYTES - 32;) {
        size_t length = *at != '{' ? 1 : at[1] == '{' ? 2 : strcspn(at, "}") + 1;
        if (at[0] == '{' && at[1] == 'i') {
            int number = index + (int)strtol(at + 2, NULL, 10);
            family += snprintf(family, 4, "{i}"), own += snprintf(own, 12, "%d", number),
                plain += snprintf(plain, 12, "%d", number);
        } else {
            memcpy(family, at, length), memcpy(own, at, length);
            family += length, own += length;
            if (length <= 2) *plain++ = *at;
        }
        at += length;
    }
    *family = *own = *plain = '\0';
}

const char *tcc_read_indices(const char *text, tcc_run_of_indices *run) {
    char *end;
    int first = (int)strtol(text, &end, 10), last = *end == '-' ? (int)strtol(end + 1, &end, 10) : first;
    int step = *end == '/' ? (int)strtol(end + 1, &end, 10) : 1;
    *run = (tcc_run_of_indices){first, abs(last - first) / step + 1, last < first ? -step : step};
    return end + (*end != '\0');
}

bool tcc_has_index(const char *indices, int index) {
    for (tcc_run_of_indices run; *indices;) {
        indices = tcc_read_indices(indices, &run);
        int place = (index - run.first) / run.step;
        if (place >= 0 && place < run.count && run.first + place * run.step == index) return true;
    }
    return false;
}

static struct tcc_directory_entry *entry_of(const tcc_directory *directory, const char *key) {
    uint64_t hash = tcc_hash_text(1, key);
    struct tcc_directory_entry *entry;
    for (hash ^= hash >> 32;
         (entry = &directory->entries[hash % directory->capacity])->key && strcmp(entry->key, key) != 0;)
        hash++;
    return entry;
}

int tcc_look_up(const tcc_directory *directory, const char *key) {
    const struct tcc_directory_entry *entry = directory->count ? entry_of(directory, key) : NULL;
    return entry && entry->key ? entry->value : -1;
}

tcc_status tcc_enter(tcc_directory *directory, const char *key, int value) {
    if (2 * directory->count >= directory->capacity) {
        tcc_directory grown = {.count = directory->count, .capacity = 2 * directory->capacity + 61};
        TRY_HOST_MEMORY(grown.entries = calloc(grown.capacity, sizeof *grown.entries));
        for (size_t i = 0; i < directory->capacity; i++)
            if (directory->entries[i].key) *entry_of(&grown, directory->entries[i].key) = directory->entries[i];
        free(directory->entries);
        *directory = grown;
    }
    struct tcc_directory_entry *entry = entry_of(directory, key);
    if (!entry->key) *entry = (struct tcc_directory_entry){key, value}, directory->count++;
    return TCC_OK;
}
