/* Myers' shortest edit script, over lines that are numbered by their contents. */
#include "lib/diff.h"

#include "lib/map.h"

enum { CONTEXT = 3, MAX_EDITS = 4000 }; /* past that many edits, every line counts as changed */

typedef struct {
    const char *start;
    size_t length;
    int id;
    bool kept;
} Line;
typedef Vec(Line) Lines;

static Lines split_lines(Map *ids, const Text *text) {
    Lines lines = {0};
    for (const char *at = text_string(text), *end = at + text->length, *next; at < end; at = next) {
        next = memchr(at, '\n', (size_t)(end - at));
        next = next ? next + 1 : end;
        int *id = map_slot(ids, at, (size_t)(next - at));
        if (*id == MAP_ABSENT) *id = (int)ids->count;
        vec_push(ids->arena, &lines, (Line){at, (size_t)(next - at), *id, false});
    }
    return lines;
}

/* furthest[d][i] is how far into `a` a path of d edits gets, i of them deletions. Says whether the best ends in one. */
static bool came_by_deletion(const int *previous, int d, int i) {
    return i == d || (i && previous[i - 1] >= previous[i]);
}

static void keep_path(int *const *furthest, int d, int i, const Lines *a, const Lines *b) {
    for (; d >= 0; d--) {
        bool deleted = d && came_by_deletion(furthest[d - 1], d, i);
        for (int x = d ? furthest[d - 1][i - deleted] + deleted : 0; x < furthest[d][i]; x++)
            a->items[x].kept = b->items[x + d - 2 * i].kept = true;
        i -= deleted;
    }
}

static void match_lines(Arena *arena, const Lines *a, const Lines *b) {
    int **furthest = arena_array(arena, int *, MAX_EDITS);
    for (int d = 0; d < MAX_EDITS; d++) {
        furthest[d] = arena_array(arena, int, d + 1);
        for (int i = 0; i <= d; i++) {
            bool deleted = d && came_by_deletion(furthest[d - 1], d, i);
            int x = d ? furthest[d - 1][i - deleted] + deleted : 0, y = x + d - 2 * i;
            while (x < a->count && y < b->count && a->items[x].id == b->items[y].id) x++, y++;
            furthest[d][i] = x;
            if (x != a->count || y != b->count) continue;
            keep_path(furthest, d, i, a, b);
            return;
        }
    }
}

typedef struct {
    char mark;
    const Line *line;
    int before, after; /* the lines of each text that precede it */
} Edit;

static void print_hunk(Text *out, const Edit *first, const Edit *end) {
    int before = end->before - first->before, after = end->after - first->after;
    text_printf(out, "@@ -%d,%d +%d,%d @@\n", first->before + !!before, before, first->after + !!after, after);
    for (; first < end; first++) {
        text_append(out, &first->mark, 1);
        text_append(out, first->line->start, first->line->length);
        if (out->data[out->length - 1] != '\n') text_add(out, "\n\\ No newline at end of file\n");
    }
}

void print_diff(Text *out, const char *name, const Text *before, const Text *after) {
    Arena scratch = {0};
    Map ids = {.arena = &scratch};
    Lines a = split_lines(&ids, before);
    Lines b = split_lines(&ids, after);
    match_lines(&scratch, &a, &b);
    Edit *edits = arena_array(&scratch, Edit, a.count + b.count + 1);
    int count = 0;
    for (int x = 0, y = 0; x < a.count || y < b.count; count++) {
        char mark = (char)(x < a.count && !a.items[x].kept ? '-' : y < b.count && !b.items[y].kept ? '+' : ' ');
        edits[count] = (Edit){mark, mark == '+' ? &b.items[y] : &a.items[x], x, y};
        x += mark != '+', y += mark != '-';
    }
    edits[count] = (Edit){.before = a.count, .after = b.count};
    for (int i = 0, hunks = 0; i < count; i++) {
        if (edits[i].mark == ' ') continue;
        int first = i, last = i;
        for (; i + 1 < count && i - last <= 2 * CONTEXT; i++) last = edits[i + 1].mark == ' ' ? last : i + 1;
        if (!hunks++) text_printf(out, "--- %s\n+++ %s\n", name, name);
        print_hunk(out, &edits[max64(first - CONTEXT, 0)], &edits[min64(last + CONTEXT + 1, count)]);
    }
    arena_free(&scratch);
}
