#include "lib/series.h"

#include <ctype.h>

enum { MOST_NUMBERS = 4, MOST_DIGITS = 6, MOST_BYTES = 512 };

static int find_numbers(const char *name, int length, Numbering *found) {
    int count = 0;
    for (int at = 0, end; at < length && length < MOST_BYTES && count < MOST_NUMBERS; at = end + (end == at)) {
        int index = 0;
        for (end = at; end < length && isdigit((unsigned char)name[end]); end++)
            if (end - at < MOST_DIGITS) index = 10 * index + name[end] - '0';
        if (end > at && end - at <= MOST_DIGITS && (name[at] != '0' || end == at + 1))
            found[count++] = (Numbering){at, end, index};
    }
    return count;
}

/* No name holds a control character. */
static size_t without(char *key, const char *name, int length, Numbering number) {
    memcpy(key, name, (size_t)number.start);
    key[number.start] = '\1';
    memcpy(key + number.start + 1, name + number.end, (size_t)(length - number.end));
    return (size_t)(number.start + 1 + length - number.end);
}

void series_add(Series *series, const char *name) {
    Numbering numbers[MOST_NUMBERS];
    int length = (int)strlen(name), count = find_numbers(name, length, numbers);
    int *seen = count ? map_slot_string(&series->names, name) : NULL;
    if (!seen || *seen != MAP_ABSENT) return;
    *seen = 1;
    for (int i = 0; i < count; i++) {
        char key[MOST_BYTES];
        int *size = map_slot(&series->sizes, key, without(key, name, length, numbers[i]));
        *size = *size == MAP_ABSENT ? 1 : *size + 1;
    }
}

Numbering series_numbering(const Series *series, const char *name, size_t length) {
    Numbering numbers[MOST_NUMBERS], best = {.index = -1};
    int count = map_get(&series->names, name, length) == MAP_ABSENT ? 0 : find_numbers(name, (int)length, numbers);
    for (int i = 0, most = 1; i < count; i++) {
        char key[MOST_BYTES];
        int size = map_get(&series->sizes, key, without(key, name, (int)length, numbers[i]));
        if (size > most) most = size, best = numbers[i];
    }
    return best;
}

void add_relative_index(Text *out, int offset) { offset ? text_printf(out, "{i%+d}", offset) : text_add(out, "{i}"); }
