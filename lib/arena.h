/* Memory that comes zeroed and goes all at once, and growable arrays in it. */
#ifndef TCC_LIB_ARENA_H
#define TCC_LIB_ARENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Arena {
    struct ArenaBlock *blocks;
    char *next, *end;
    size_t filled; /* how many blocks `next` has been in */
    struct Arena *child, *sibling;
} Arena;

_Noreturn void out_of_memory(void);
/* Never returns NULL: when memory runs out, the program says so and exits with status 1. */
void *arena_alloc(Arena *arena, size_t count, size_t size);
void *arena_copy(Arena *arena, const void *data, size_t size);
char *arena_strdup(Arena *arena, const char *text);
char *arena_printf(Arena *arena, const char *format, ...) __attribute__((format(printf, 2, 3)));
void arena_free(Arena *arena);
/* An arena that may be freed by itself, and otherwise goes with its parent. */
Arena *arena_child(Arena *parent);
/* Frees everything, but keeps a block for what comes next: for scratch that is used over and over. */
void arena_reset(Arena *arena);
/* Gives one allocation of `size` bytes back early, if it is large enough to matter. */
void arena_release(Arena *arena, void *data, size_t size);

#define arena_array(arena, type, count) ((type *)arena_alloc(arena, (size_t)(count), sizeof(type)))
#define arena_new(arena, type) arena_array(arena, type, 1)

/* A zeroed Vec is empty. Pushing may move the items. */
#define Vec(type)                                                                                                      \
    struct {                                                                                                           \
        type *items;                                                                                                   \
        int count, capacity;                                                                                           \
    }
typedef Vec(int) IntVec;

void *vec_grow(Arena *arena, void *items, int *capacity, size_t item_size);
/* The value is evaluated first, so it may read the vector but must not push to it. */
#define vec_push(arena, vec, ...)                                                                                      \
    do {                                                                                                               \
        __typeof__(*(vec)->items) pushed_[1] = {__VA_ARGS__};                                                          \
        if ((vec)->count == (vec)->capacity)                                                                           \
            (vec)->items = vec_grow(arena, (vec)->items, &(vec)->capacity, sizeof pushed_);                            \
        (vec)->items[(vec)->count++] = pushed_[0];                                                                     \
    } while (0)
/* An empty array may be NULL, to which C lets nothing be added, not even 0. */
#define FOR_EACH_OF(item, first, count)                                                                                \
    for (__typeof__(*(first)) *item = (first); (count) > 0 && item < (first) + (count); item++)
#define FOR_EACH(item, vec) FOR_EACH_OF (item, (vec).items, (vec).count)

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
static inline int64_t gcd64(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a < 0 ? -a : a;
}

#endif
