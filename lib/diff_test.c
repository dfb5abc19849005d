#include "lib/diff.h"
#include "lib/test.h"

static Arena arena;

/* Each letter is a line. */
static const char *diff_of(const char *before, const char *after) {
    Text a = {.arena = &arena}, b = a, diff = a;
    while (*before) text_printf(&a, "%c\n", *before++);
    while (*after) text_printf(&b, "%c\n", *after++);
    print_diff(&diff, "f", &a, &b);
    return text_string(&diff);
}

static void hunks_have_three_lines_of_context(void) {
    CHECK(!*diff_of("abc", "abc") && !*diff_of("", ""));
    CHECK_CONTAINS(diff_of("", "a"), "--- f\n+++ f\n@@ -0,0 +1,1 @@\n+a\n");
    CHECK_CONTAINS(diff_of("abcdefghijklm", "aXcdefghijkm"),
                   "@@ -1,5 +1,5 @@\n a\n-b\n+X\n c\n d\n e\n@@ -9,5 +9,4 @@\n i\n j\n k\n-l\n m\n");
}

static void the_script_is_shortest(void) {
    int edits = 0;
    for (const char *at = strstr(diff_of("abcabba", "cbabac"), "@@"); *at; at++)
        edits += *at == '\n' && (at[1] == '+' || at[1] == '-');
    CHECK_EQ(edits, 5);
}

int main(void) {
    RUN(hunks_have_three_lines_of_context);
    RUN(the_script_is_shortest);
    arena_free(&arena);
    return test_summary();
}
