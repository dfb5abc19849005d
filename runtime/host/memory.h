/* Device memory, and races between streams. Each allocation lists who used which of its bytes, and at which tick; a
 * new use races with a listed one that overlaps it, unless its stream's clock has passed that tick. */
#ifndef TCC_HOST_MEMORY_H
#define TCC_HOST_MEMORY_H

#include "runtime/host/stream.h"

/* `count` runs of `width` bytes, `stride` apart. */
typedef struct {
    uintptr_t begin;
    int64_t width, stride, count;
} twin_range;

typedef struct {
    twin_range range;
    bool written;
    int stream, device;
    uint32_t tick;
    const char *step;
    struct twin_shadow *shadow; /* of a kernel that flags may make known in part: which thread used which byte */
} twin_use;

enum { TWIN_HOST = -1, TWIN_NOWHERE = -2 };

typedef struct {
    char *begin;
    int64_t bytes;
    int device;    /* or TWIN_HOST */
    int holders;   /* the program, until it frees it, and windows */
    bool imported; /* from another process */
    int file;      /* through which other processes map it, or -1 */
    TWIN_LIST(twin_use) uses;
    TWIN_LIST(struct twin_flag) flags;
} twin_allocation;

static inline twin_range twin_bytes(const void *begin, int64_t bytes) {
    return (twin_range){(uintptr_t)begin, bytes, bytes, 1};
}
static inline uintptr_t twin_range_end(twin_range r) {
    return r.begin + (uintptr_t)((r.count - 1) * r.stride + r.width);
}
bool twin_ranges_overlap(twin_range a, twin_range b);

/* The allocation that holds the address, or NULL. */
twin_allocation *twin_find_allocation(uintptr_t address);
/* A range of addresses that no ordinary access may touch. */
twin_allocation *twin_reserve(int64_t bytes);
twin_allocation *twin_hold(const void *begin);
void twin_let_go(twin_allocation *allocation);
bool twin_can_reach(int device, const twin_allocation *allocation);
/* In a dry run only the start of each allocation holds data. */
bool twin_is_backed(const void *begin, int64_t bytes);

/* Says where an address is, as "'x' + 16" if it is in one of the operation's buffers. The text lasts until the next
 * call. */
const char *twin_locate(const twin_op *op, uintptr_t address);

/* Checks the bounds of a use by a library call, checks it for races, and lists it. False after a fault. */
bool twin_use_range(const twin_op *op, twin_range range, bool written);
twin_use twin_use_by(const twin_op *op, twin_range range, bool written, struct twin_shadow *shadow);
/* Lists a use that a kernel has checked itself. It takes over a reference to the shadow. */
void twin_list_use(const twin_op *op, twin_allocation *allocation, twin_range range, bool written,
                   struct twin_shadow *shadow);
void twin_release_shadow(struct twin_shadow *shadow);

/* flag.c. Any copy of one word may be a signal: a kernel that waits for the new value learns `clock`. */
void twin_set_flag(uint32_t *word, uint32_t value, bool adds, const twin_clock *clock);
void twin_read_flag(const uint32_t *word, uint32_t epoch, twin_clock *into);
void twin_forget_flags(twin_allocation *allocation);
static inline bool twin_has_reached(uint32_t value, uint32_t epoch) { return (int32_t)(value - epoch) >= 0; }

#endif
