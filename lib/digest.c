#include "lib/digest.h"

#include <stdlib.h>

enum { MOST_RUNS = 4 };

/* Indices count from that of the first numbered name. Returns it, or -1. */
static int add_pattern(Text *out, const Series *series, const char *text) {
    int base = -1;
    for (size_t length; *text; text += length) {
        length = (size_t)max64(1, (int64_t)strcspn(text, " ,:'()\n"));
        Numbering number = series_numbering(series, text, length);
        if (base < 0) base = number.index;
        text_append(out, text, number.index < 0 ? length : (size_t)number.start);
        if (number.index < 0) continue;
        add_relative_index(out, number.index - base);
        text_append(out, text + number.end, length - (size_t)number.end);
    }
    return base;
}

void digest_add(Digest *digest, const char *text, int64_t weight) {
    Arena *arena = digest->numbers.arena, scratch = {0};
    Text pattern = {.arena = &scratch};
    int index = add_pattern(&pattern, digest->series, text),
        *number = map_slot_string(&digest->numbers, text_string(&pattern));
    if (*number == MAP_ABSENT) {
        *number = digest->entries.count;
        const char *kept = arena_strdup(arena, text);
        vec_push(arena, &digest->entries,
                 (DigestEntry){kept, arena_strdup(arena, text_string(&pattern)), .position = digest->added});
    }
    vec_push(arena, &digest->entries.items[*number].indices, index);
    digest->entries.items[*number].weight += weight;
    digest->added++;
    arena_free(&scratch);
}

const char *digest_text(Arena *arena, const DigestEntry *entry) {
    const int *at = entry->indices.items, *end = at + entry->indices.count;
    if (entry->indices.count == 1) return entry->first;
    const int *other = at;
    while (other < end && *other == *at) other++;
    const char *words = other == end ? entry->first : entry->pattern;
    Text text = {.arena = arena};
    size_t title = strcspn(words, "\n");
    text_append(&text, words, title);
    for (int runs = 0; at < end && other < end && runs < MOST_RUNS; at++, runs++) {
        const int *first = at;
        int step = at + 1 < end && abs(at[1] - at[0]) == 1 ? at[1] - at[0] : 1;
        while (at + 1 < end && at[1] == at[0] + step) at++;
        text_printf(&text, "%s%d", runs ? ", " : ", for i = ", *first);
        if (at > first) text_printf(&text, " to %d", *at);
    }
    if (at < end) text_printf(&text, "%s %d times", other == end ? "," : " and on:", entry->indices.count);
    text_add(&text, words + title);
    return text_string(&text);
}

static int heavier_first(const void *a, const void *b) {
    const DigestEntry *x = a, *y = b;
    return x->weight != y->weight ? (x->weight < y->weight) - (x->weight > y->weight) : x->position - y->position;
}

void digest_sort(Digest *digest) {
    if (digest->entries.count)
        qsort(digest->entries.items, (size_t)digest->entries.count, sizeof(DigestEntry), heavier_first);
}
