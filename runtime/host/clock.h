/* Vector clocks: for each stream, the last of its ticks that is known to be over. */
#ifndef TCC_HOST_CLOCK_H
#define TCC_HOST_CLOCK_H

#include <stdint.h>

typedef struct {
    int count;
    uint32_t *ticks;
} twin_clock;

static inline uint32_t twin_clock_at(const twin_clock *clock, int stream) {
    return stream < clock->count ? clock->ticks[stream] : 0;
}

void twin_clock_set(twin_clock *clock, int stream, uint32_t tick);
void twin_clock_join(twin_clock *clock, const twin_clock *other);
/* Frees it, and leaves it empty. */
void twin_clock_clear(twin_clock *clock);

#endif
