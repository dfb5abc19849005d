/* Size expressions, as -D gives them. */
#include "ir/format/read.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char text[] = "dims: {A: 6, B: A*A, C: 1, D: C+1}\nmesh: [{name: tp, size: 2}]\n"
                               "inputs: [{name: x, dtype: f32, shape: [D]}]\noutputs: [x]";
    Arena arena = {0};
    Diag diag = {.messages = {.arena = &arena}};
    ReadOptions options = {0};
    vec_push(&arena, &options.overrides,
             (SizeOverride){"C", memcpy(arena_alloc(&arena, size + 1, 1), data, size), false});
    if (!read_graph(&arena, text, sizeof text - 1, &options, &diag) == !diag.errors) abort();
    arena_free(&arena);
    return 0;
}
