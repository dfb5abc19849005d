#include "lib/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* An arena that has filled many small blocks goes on in large ones, whose huge pages save faults and TLB misses. */
enum { ALIGNMENT = 16, BLOCK_BYTES = 64 << 10, SMALL_BLOCKS = 128, HUGE_PAGE = 2 << 20, LARGE_BLOCK_BYTES = 16 << 20 };

typedef struct ArenaBlock {
    struct ArenaBlock *previous;
    _Alignas(ALIGNMENT) char data[];
} ArenaBlock;

_Noreturn void out_of_memory(void) {
    fputs("tcc: error: out of memory\n", stderr);
    exit(1);
}

static char *add_block(Arena *arena, size_t bytes) {
    ArenaBlock *block = calloc(1, sizeof *block + bytes);
    if (!block) out_of_memory();
    size_t skipped = -(uintptr_t)block % HUGE_PAGE;
    if (bytes >= skipped + HUGE_PAGE)
        madvise((char *)block + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE); /* only a hint */
    block->previous = arena->blocks;
    arena->blocks = block;
    return block->data;
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2) out_of_memory();
    bytes = (bytes + ALIGNMENT - 1) & ~(size_t)(ALIGNMENT - 1);
    if (bytes > BLOCK_BYTES / 4) return add_block(arena, bytes);
    if (!arena->next || bytes > (size_t)(arena->end - arena->next)) {
        size_t room = ++arena->filled > SMALL_BLOCKS ? LARGE_BLOCK_BYTES : BLOCK_BYTES;
        arena->next = add_block(arena, room);
        arena->end = arena->next + room;
    }
    arena->next += bytes;
    return arena->next - bytes;
}

void *arena_copy(Arena *arena, const void *data, size_t size) {
    void *copy = arena_alloc(arena, size, 1);
    if (size) memcpy(copy, data, size);
    return copy;
}

char *arena_strdup(Arena *arena, const char *text) { return arena_copy(arena, text, strlen(text) + 1); }

char *arena_printf(Arena *arena, const char *format, ...) {
    char small[256];
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(small, sizeof small, format, args) + 1;
    va_end(args);
    if (size <= sizeof small) return arena_copy(arena, small, size);
    char *text = arena_alloc(arena, size, 1);
    va_start(args, format);
    vsnprintf(text, size, format, args);
    va_end(args);
    return text;
}

Arena *arena_child(Arena *parent) {
    Arena *child = arena_new(parent, Arena);
    child->sibling = parent->child;
    return parent->child = child;
}

void arena_free(Arena *arena) { /* NOLINT(misc-no-recursion): as deep as arenas are nested */
    for (Arena *child = arena->child; child; child = child->sibling) arena_free(child);
    while (arena->blocks) {
        ArenaBlock *previous = arena->blocks->previous;
        free(arena->blocks);
        arena->blocks = previous;
    }
    *arena = (Arena){.sibling = arena->sibling};
}

void arena_reset(Arena *arena) {
    if (!arena->end || arena->child || arena->filled > SMALL_BLOCKS) {
        arena_free(arena);
        return;
    }
    char *start = arena->end - BLOCK_BYTES;
    for (ArenaBlock *block = arena->blocks, *previous; block; block = previous) {
        previous = block->previous;
        if (block->data == start)
            arena->blocks = block;
        else
            free(block);
    }
    arena->blocks->previous = NULL;
    memset(start, 0, (size_t)(arena->next - start));
    arena->next = start;
    arena->filled = 1;
}

void arena_release(Arena *arena, void *data, size_t size) {
    if (size <= BLOCK_BYTES) return;
    for (ArenaBlock **link = &arena->blocks; *link; link = &(*link)->previous) {
        ArenaBlock *block = *link;
        if (block->data != data) continue;
        *link = block->previous;
        free(block);
        return;
    }
}

void *vec_grow(Arena *arena, void *items, int *capacity, size_t item_size) {
    if (*capacity > INT32_MAX / 2) out_of_memory();
    int grown = *capacity ? 2 * *capacity : 4;
    void *moved = arena_alloc(arena, (size_t)grown, item_size);
    if (items) memcpy(moved, items, (size_t)*capacity * item_size);
    *capacity = grown;
    return moved;
}
