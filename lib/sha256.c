#include "lib/sha256.h"

#include <math.h>
#include <string.h>

static uint32_t rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }
static uint32_t fraction_bits(double x) { return (uint32_t)((x - floor(x)) * 0x1p32); }

/* The standard's constants are the fractions of the roots of the first primes. */
static void make_constants(uint32_t state[8], uint32_t rounds[64]) {
    for (int n = 2, found = 0; found < 64; n++) {
        int divisor = 2;
        while (n % divisor) divisor++;
        if (divisor < n) continue;
        if (found < 8) state[found] = fraction_bits(sqrt(n));
        rounds[found++] = fraction_bits(cbrt(n));
    }
}

static void compress(uint32_t state[8], const uint32_t rounds[64], const unsigned char *block) {
    uint32_t w[64], v[8];
    for (int i = 0; i < 16; i++, block += 4)
        w[i] = (uint32_t)block[0] << 24 | block[1] << 16 | block[2] << 8 | block[3];
    for (int i = 16; i < 64; i++)
        w[i] = w[i - 16] + (rotate(w[i - 15], 7) ^ rotate(w[i - 15], 18) ^ w[i - 15] >> 3) + w[i - 7] +
               (rotate(w[i - 2], 17) ^ rotate(w[i - 2], 19) ^ w[i - 2] >> 10);
    memcpy(v, state, sizeof v);
    for (int i = 0; i < 64; i++) {
        uint32_t first = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) +
                         ((v[4] & v[5]) ^ (~v[4] & v[6])) + rounds[i] + w[i];
        uint32_t second =
            (rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22)) + ((v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]));
        memcpy(v, (uint32_t[]){first + second, v[0], v[1], v[2], v[3] + first, v[4], v[5], v[6]}, sizeof v);
    }
    for (int i = 0; i < 8; i++) state[i] += v[i];
}

const char *sha256_hex(Arena *arena, const void *data, size_t size) {
    uint32_t s[8], rounds[64];
    make_constants(s, rounds);
    size_t rest = size % 64, padded = rest < 56 ? 64 : 128;
    for (size_t at = 0; at + 64 <= size; at += 64) compress(s, rounds, (const unsigned char *)data + at);
    unsigned char tail[128] = {0};
    memcpy(tail, (const char *)data + size - rest, rest);
    tail[rest] = 0x80;
    for (size_t i = 0; i < 8; i++) tail[padded - 1 - i] = (unsigned char)((uint64_t)size * 8 >> 8 * i);
    for (size_t at = 0; at < padded; at += 64) compress(s, rounds, tail + at);
    return arena_printf(arena, "%08x%08x%08x%08x%08x%08x%08x%08x", s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]);
}
