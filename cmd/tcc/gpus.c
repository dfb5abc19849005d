/* This machine's GPUs, and nvcc's words for an architecture. */
#include "cmd/driver/protocol.h"
#include "cmd/tcc/command.h"

#include <stdlib.h>
#include <string.h>

IntVec find_gpus(Arena *arena) {
    Words probe = {0};
    Text printed = {.arena = arena};
    IntVec archs = {0};
    ADD_WORDS(arena, &probe, installed(arena, "libexec/tcc/run-cuda"));
    if (run_program(&probe, &printed, true)) return archs;
    for (char *at = printed.data; at && (at = strstr(at, GPU_PREFIX));)
        vec_push(arena, &archs, (int)strtol(at + strlen(GPU_PREFIX), &at, 10));
    return archs;
}

/* wgmma needs sm_90a. -arch=sm_90a would also build for plain compute_90, and -arch=native gives plain sm_90. */
void add_arch_flags(Arena *arena, Words *flags, const IntVec *archs) {
    FOR_EACH (arch, *archs) {
        const int *first = archs->items;
        while (*first != *arch) first++;
        const char *name = *arch == 90 ? "90a" : arena_printf(arena, "%d", *arch);
        if (first == arch)
            ADD_WORDS(arena, flags, arena_printf(arena, "-gencode=arch=compute_%s,code=sm_%s", name, name));
    }
}
