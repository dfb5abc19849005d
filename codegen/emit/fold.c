#include "codegen/emit/fold.h"

#include <stdlib.h>

enum {
    LEAST_ROUNDS = 3,
    MOST_LEAD = 3, /* of a step's index over its neighbours', as when a later layer's weights are fetched early */
    MOST_COMPARISONS = 1 << 22,
    LONGEST_PERIOD = 512,
};

/* A round lasts until a step has an index beyond it. Returns how many steps keep to `direction`. */
static int assign_rounds(const Shaped *steps, int count, int direction, int *rounds, int *round_count) {
    int length = 0, round = steps[0].index;
    for (*round_count = 1; length < count; rounds[length++] = round) {
        int lead = steps[length].index < 0 ? 0 : (steps[length].index - round) * direction;
        if (abs(lead) > MOST_LEAD) break;
        if (lead > 0) round = steps[length].index, ++*round_count;
    }
    return length;
}

typedef struct {
    Arena *arena;
    const Shaped *steps;
    const int *rounds;
    Stretch loop;
} Merger;

static int offset_of(const Merger *m, int step) {
    return m->steps[step].index < 0 ? 0 : m->steps[step].index - m->rounds[step];
}

static bool matches(const Merger *m, const Looped *looped, int step) {
    return m->steps[looped->step].form == m->steps[step].form && looped->offset == offset_of(m, step);
}

/* The body becomes the shortest run that has both itself and this round within it. */
static bool merge_round(Merger *m, int first, int count) {
    int old = m->loop.body.count, found = 0;
    Looped *body = m->loop.body.items;
    for (int i = 0; i < old && found < count; i++) found += matches(m, &body[i], first + found);
    if (found == count) {
        for (int i = 0, step = first; step < first + count; i++)
            if (matches(m, &body[i], step)) vec_push(m->arena, &body[i].rounds, m->rounds[step++]);
        return true;
    }
    if ((int64_t)(old + 1) * (count + 1) > MOST_COMPARISONS) return false;
    Arena scratch = {0};
    int *common = arena_array(&scratch, int, (old + 1) * (count + 1)); /* from each pair of positions on */
#define COMMON(i, j) common[(i) * (count + 1) + (j)]
    for (int i = old - 1; i >= 0; i--)
        for (int j = count - 1; j >= 0; j--)
            COMMON(i, j) = matches(m, &body[i], first + j) ? COMMON(i + 1, j + 1) + 1
                                                           : (int)max64(COMMON(i + 1, j), COMMON(i, j + 1));
    m->loop.body.items = arena_array(m->arena, Looped, m->loop.body.capacity = old + count - COMMON(0, 0));
    m->loop.body.count = 0;
    for (int i = 0, j = 0; i < old || j < count;) {
        bool both = i < old && j < count && matches(m, &body[i], first + j);
        bool keeps = both || j == count || (i < old && COMMON(i + 1, j) >= COMMON(i, j + 1));
        Looped next = keeps ? body[i++] : (Looped){first + j, .offset = offset_of(m, first + j)};
        if (both || !keeps) vec_push(m->arena, &next.rounds, m->rounds[first + j++]);
        vec_push(m->arena, &m->loop.body, next);
    }
    arena_free(&scratch);
    return true;
}

/* False unless the loop is at most half as long as its steps. */
static bool make_loop(Merger *m, int first, int end) {
    m->loop = (Stretch){first, .count = end - first};
    for (int start = first, stop; start < end; start = stop) {
        for (stop = start; stop < end && m->rounds[stop] == m->rounds[start];) stop++;
        if (!merge_round(m, start, stop - start) || 2 * m->loop.body.count > end - first) return false;
        vec_push(m->arena, &m->loop.rounds, m->rounds[start]);
    }
    return true;
}

/* What follows the last round need not belong to it: it may be the start of a loop the other way. */
static int without_tail(const Shaped *steps, int first, int end, int *counts, int64_t rounds) {
    int last = end;
    for (int i = first; i < end; i++) counts[steps[i].form]++;
    while (last > first && counts[steps[last - 1].form] <= min64(MOST_LEAD + 1, rounds / 2)) last--;
    for (int i = first; i < end; i++) counts[steps[i].form] = 0;
    return last;
}

Stretches find_loops(Arena *arena, const Shaped *steps, int count) {
    Stretches found = {0};
    int *rounds = arena_array(arena, int, count), forms = 0;
    for (int i = 0; i < count; i++) forms = (int)max64(forms, steps[i].form + 1);
    int *counts = arena_array(arena, int, forms);
    Merger merger = {arena, steps, .rounds = rounds};
    for (int at = 0, end; at < count; at = end) {
        int up = 0, down = 0;
        end = at + 1;
        if (steps[at].index >= 0) {
            int downwards = assign_rounds(steps + at, count - at, -1, rounds + at, &down);
            int upwards = assign_rounds(steps + at, count - at, 1, rounds + at, &up);
            if (down > up) assign_rounds(steps + at, count - at, -1, rounds + at, &down);
            end = at + (down > up ? downwards : upwards);
        }
        int last = max64(up, down) >= LEAST_ROUNDS ? without_tail(steps, at, end, counts, max64(up, down)) : at;
        if (last > at && make_loop(&merger, at, last)) {
            vec_push(arena, &found, merger.loop);
            end = last;
        } else {
            /* A loop may begin within a short stretch, but to try again within a long one would take quadratic time. */
            if (end - at <= LONGEST_PERIOD) end = at + 1;
            vec_push(arena, &found, (Stretch){at, .count = end - at});
        }
    }
    return found;
}

const char *indices_text(Arena *arena, const IntVec *indices) {
    Text text = {.arena = arena};
    for (const int *at = indices->items, *end = at + indices->count; at < end; at++) {
        const int *first = at;
        int step = at + 1 < end ? at[1] - at[0] : 0;
        while (at + 1 < end && at[1] - at[0] == step) at++;
        if (at == first + 1 && abs(step) > 1) at = first;
        text_printf(&text, "%s%d", first > indices->items ? "," : "", *first);
        if (at > first) text_printf(&text, "-%d", *at);
        if (at > first && abs(step) > 1) text_printf(&text, "/%d", abs(step));
    }
    return text_string(&text);
}

/* How many times the first `period` turns come, each time for microbatches equally much later. */
static int count_repeats(const NamedTurn *turns, int count, int period) {
    int same = 0, later = turns[period].microbatch - turns[0].microbatch;
    while (period + same < count && turns[period + same].part == turns[same].part &&
           turns[period + same].microbatch == turns[same].microbatch + later)
        same++;
    return 1 + same / period;
}

const char *turns_text(Arena *arena, const NamedTurn *turns, int count) {
    Text text = {.arena = arena};
    for (int period, times; count; turns += period * times, count -= period * times) {
        period = times = 1;
        for (int tried = 1; tried <= LONGEST_PERIOD && 2 * tried <= count; tried++) {
            int repeats =
                times > 1 && tried % period == 0 && tried < period * times ? 1 : count_repeats(turns, count, tried);
            if (tried * (repeats - 1) > period * (times - 1)) period = tried, times = repeats;
        }
        if (times > 1) text_printf(&text, " %d*[", times);
        for (int i = 0; i < period; i++) text_printf(&text, " %s:%d", turns[i].part, turns[i].microbatch);
        if (times > 1) text_printf(&text, " ]%+d", turns[period].microbatch - turns[0].microbatch);
    }
    return text_string(&text) + (text.length > 0);
}
