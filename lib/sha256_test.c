#include "lib/sha256.h"
#include "lib/test.h"

/* The expected digests are those that sha256sum prints. */
static void digests_match_on_both_sides_of_a_block(void) {
    Arena arena = {0};
    static const char zeros[120];
    CHECK_CONTAINS(sha256_hex(&arena, "abc", 3), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    CHECK_CONTAINS(sha256_hex(&arena, zeros, 120), "6edd9f6f9cc92cded36e6c4a580933f9c9f1b90562b46903b806f21902a1a54f");
    arena_free(&arena);
}

int main(void) {
    RUN(digests_match_on_both_sides_of_a_block);
    return test_summary();
}
