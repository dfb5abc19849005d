#include "lib/suggest.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static bool alike(char a, char b) { return tolower((unsigned char)a) == tolower((unsigned char)b); }

/* Insertions, deletions, changes and swaps, ignoring case. Any result past `limit` means only "too far". */
static int edit_distance(const char *a, const char *b, int limit) {
    while (*a && alike(*a, *b)) a++, b++;
    if (!*a || !*b) return (int)strlen(*a ? a : b);
    if (!limit) return 1;
    int best = edit_distance(a + 1, b + 1, limit - 1);
    best = (int)min64(best, edit_distance(a + 1, b, limit - 1));
    best = (int)min64(best, edit_distance(a, b + 1, limit - 1));
    if (alike(a[0], b[1]) && alike(a[1], b[0])) best = (int)min64(best, edit_distance(a + 2, b + 2, limit - 1));
    return best + 1;
}

void suggest(Suggestion *suggestion, const char *candidate) {
    if (suggestion->count < COUNT(suggestion->first)) suggestion->first[suggestion->count] = candidate;
    suggestion->count++;
    int length = (int)strnlen(suggestion->word, 1024);
    bool wins_ties =
        suggestion->nearest && alike(*candidate, *suggestion->word) && !alike(*candidate, *suggestion->nearest);
    int limit = suggestion->nearest ? suggestion->distance - !wins_ties : length < 2 ? 0 : length < 5 ? 1 : 2;
    if (limit < 0 || abs(length - (int)strlen(candidate)) > limit) return;
    int distance = edit_distance(suggestion->word, candidate, limit);
    if (distance <= limit) suggestion->nearest = candidate, suggestion->distance = distance;
}

const char *suggestion_text(const Suggestion *suggestion) {
    if (suggestion->nearest) return arena_printf(suggestion->arena, "; did you mean '%s'?", suggestion->nearest);
    Text list = {.arena = suggestion->arena};
    for (int i = 0; i < suggestion->count && suggestion->count <= COUNT(suggestion->first); i++)
        text_printf(&list, "%s%s",
                    !i                          ? "; expected "
                    : i + 1 < suggestion->count ? ", "
                                                : " or ",
                    suggestion->first[i]);
    return text_string(&list);
}
