/* Seeded random numbers that are the same everywhere (SplitMix64). */
#ifndef TCC_LIB_RANDOM_H
#define TCC_LIB_RANDOM_H

#include <stdint.h>

static inline uint64_t random_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

static inline int64_t random_below(uint64_t *state, int64_t limit) {
    return (int64_t)(random_bits(state) % (uint64_t)limit);
}
/* In [0, 1). */
static inline double random_fraction(uint64_t *state) { return (double)(random_bits(state) >> 11) * 0x1p-53; }

#endif
