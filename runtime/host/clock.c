#include "runtime/host/twin.h"

static void widen(twin_clock *clock, int count) {
    if (count <= clock->count) return;
    clock->ticks = twin_resize(clock->ticks, sizeof(uint32_t) * (size_t)count);
    while (clock->count < count) clock->ticks[clock->count++] = 0;
}

void twin_clock_set(twin_clock *clock, int stream, uint32_t tick) {
    widen(clock, stream + 1);
    clock->ticks[stream] = tick;
}

void twin_clock_join(twin_clock *clock, const twin_clock *other) {
    widen(clock, other->count);
    for (int i = 0; i < other->count; i++)
        if (other->ticks[i] > clock->ticks[i]) clock->ticks[i] = other->ticks[i];
}

void twin_clock_clear(twin_clock *clock) {
    free(clock->ticks);
    *clock = (twin_clock){0};
}
