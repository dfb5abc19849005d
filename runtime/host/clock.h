/* Vector clocks: for each agent, the last of its times that is known to be over.
 *
 * An agent is a stream, or something within the kernel that a stream is running, such as a thread. A time is the
 * stream's tick, which counts its operations, and then the agent's own. So to know that an operation is over is to know
 * all its agents, and a clock keeps each run of agents with one time as one step. Copies share their steps. */
#ifndef TCC_HOST_CLOCK_H
#define TCC_HOST_CLOCK_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    struct twin_steps *steps;
} twin_clock;

/* Agent 0 of a stream is the stream itself. */
static inline uint64_t twin_agent(int stream, uint64_t within) { return (uint64_t)stream << 40 | within; }
static inline uint64_t twin_time(uint32_t stream_tick, uint32_t own_tick) {
    return (uint64_t)stream_tick << 32 | own_tick;
}

uint64_t twin_clock_read(const twin_clock *clock, uint64_t agent);
/* Learns that so many agents from `first` on have reached `time`. */
void twin_clock_raise(twin_clock *clock, uint64_t first, uint64_t count, uint64_t time);

/* The same two for a stream's whole operations. */
uint32_t twin_clock_at(const twin_clock *clock, int stream);
void twin_clock_set(twin_clock *clock, int stream, uint32_t tick);

void twin_clock_join(twin_clock *clock, const twin_clock *other);
void twin_clock_copy(twin_clock *clock, const twin_clock *other);
bool twin_clock_covers(const twin_clock *clock, const twin_clock *other);
/* Frees it, and leaves it empty. */
void twin_clock_clear(twin_clock *clock);

#endif
