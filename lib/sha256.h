/* SHA-256 (FIPS 180-4), for the build cache. */
#ifndef TCC_LIB_SHA256_H
#define TCC_LIB_SHA256_H

#include "lib/arena.h"

enum { SHA256_DIGITS = 64 };
const char *sha256_hex(Arena *arena, const void *data, size_t size);

#endif
