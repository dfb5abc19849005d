/* For timeouts and progress. Nothing that the compiler writes depends on it. */
#ifndef TCC_LIB_CLOCK_H
#define TCC_LIB_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline int64_t milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

#endif
