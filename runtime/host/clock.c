#include "runtime/host/twin.h"

/* A step lasts until the next. The first begins at agent 0, and the last, which only ends the others, at NO_AGENT. */
typedef struct {
    uint64_t first, time;
} step;

struct twin_steps {
    int references, count;
    step all[];
};

#define NO_AGENT UINT64_MAX

static const step nothing[] = {{0, 0}, {NO_AGENT, 0}};

uint64_t twin_clock_read(const twin_clock *clock, uint64_t agent) {
    if (!clock->steps) return 0;
    const step *found = clock->steps->all;
    for (int count = clock->steps->count; count > 1; count -= count / 2)
        if (found[count / 2].first <= agent) found += count / 2;
    return found->time;
}

void twin_clock_clear(twin_clock *clock) {
    if (clock->steps && !--clock->steps->references) free(clock->steps);
    clock->steps = NULL;
}

void twin_clock_copy(twin_clock *clock, const twin_clock *other) {
    struct twin_steps *steps = other->steps;
    if (steps) steps->references++;
    twin_clock_clear(clock);
    clock->steps = steps;
}

/* The later of two times at each agent. It lasts until the next merge. */
static TWIN_LIST(step) merged;

enum { LEFT_GAINS = 1, RIGHT_GAINS = 2 };

static int merge(const step *left, const step *right) {
    int gains = 0;
    merged.count = 0;
    for (uint64_t first = 0; first != NO_AGENT;) {
        uint64_t time = left->time > right->time ? left->time : right->time;
        gains |= (left->time < time ? LEFT_GAINS : 0) | (right->time < time ? RIGHT_GAINS : 0);
        if (!merged.count || merged.items[merged.count - 1].time != time) *TWIN_PUSH(merged) = (step){first, time};
        first = left[1].first < right[1].first ? left[1].first : right[1].first;
        left += left[1].first == first;
        right += right[1].first == first;
    }
    *TWIN_PUSH(merged) = nothing[1];
    return gains;
}

static void keep_merged(twin_clock *clock) {
    size_t bytes = sizeof(step) * (size_t)merged.count;
    twin_clock_clear(clock);
    clock->steps = twin_resize(NULL, sizeof *clock->steps + bytes);
    clock->steps->references = 1, clock->steps->count = merged.count;
    memcpy(clock->steps->all, merged.items, bytes);
}

static const step *steps_of(const twin_clock *clock) { return clock->steps ? clock->steps->all : nothing; }

void twin_clock_raise(twin_clock *clock, uint64_t first, uint64_t count, uint64_t time) {
    const step raised[] = {nothing[0], {first, time}, {first + count, 0}, nothing[1]};
    if (merge(steps_of(clock), first ? raised : raised + 1) & LEFT_GAINS) keep_merged(clock);
}

uint32_t twin_clock_at(const twin_clock *clock, int stream) {
    return (uint32_t)(twin_clock_read(clock, twin_agent(stream, 0)) >> 32);
}

void twin_clock_set(twin_clock *clock, int stream, uint32_t tick) {
    twin_clock_raise(clock, twin_agent(stream, 0), twin_agent(1, 0), twin_time(tick, UINT32_MAX));
}

bool twin_clock_covers(const twin_clock *clock, const twin_clock *other) {
    return !(merge(steps_of(clock), steps_of(other)) & LEFT_GAINS);
}

/* Threads that pass a barrier one after another make the same joins, and so can share the results. */
void twin_clock_join(twin_clock *clock, const twin_clock *other) {
    static struct { twin_clock left, right, joined; } recent[4];
    static unsigned oldest;
    if (!other->steps || clock->steps == other->steps) return;
    const twin_clock *joined = clock->steps ? NULL : other;
    for (size_t i = 0; !joined && i < sizeof recent / sizeof *recent; i++)
        if (recent[i].left.steps == clock->steps && recent[i].right.steps == other->steps) joined = &recent[i].joined;
    if (!joined) {
        size_t i = oldest++ % (sizeof recent / sizeof *recent);
        int gains = merge(clock->steps->all, other->steps->all);
        twin_clock_copy(&recent[i].left, clock);
        twin_clock_copy(&recent[i].right, other);
        twin_clock_copy(&recent[i].joined, gains & RIGHT_GAINS ? clock : other);
        if (gains == (LEFT_GAINS | RIGHT_GAINS)) keep_merged(&recent[i].joined);
        joined = &recent[i].joined;
    }
    twin_clock_copy(clock, joined);
}
