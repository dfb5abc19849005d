#include "lib/escape.h"
#include "lib/test.h"

static Arena arena;

static void text_cannot_break_out(void) {
    CHECK(!strcmp(escape_json(&arena, "a\"\\\n\xff\xe2\x80\xae"), "\"a\\\"\\\\\\u000a\\ufffd\\u202e\""));
    CHECK(!strcmp(escape_c_string(&arena, "?\?/\"\n1"), "\"\\?\\?/\\\"\\0121\""));
    CHECK(!strcmp(escape_comment(&arena, "*/ a /* b*"), "* / a / * b* "));
    CHECK(!strcmp(escape_terminal(&arena, "\x1b[2J\xc2\x9b\xc3\xa9"), "\\x1b[2J\\xc2\\x9b\xc3\xa9"));
}

static void identifiers_are_free_and_distinct(void) {
    static const char *const names[][2] = {{"a.b", "a_b"}, {"a_b_2", "a_b_2"},    {"a-b", "a_b_3"}, {"int", "v_int"},
                                           {"0", "v_0"},   {"NULL", "v_NULL"},    {"__x", "x"},     {"?", "value"},
                                           {"w_t", "w_t"}, {"size_t", "v_size_t"}};
    Map taken = {.arena = &arena};
    for (int i = 0; i < COUNT(names); i++) CHECK(!strcmp(unique_identifier(&taken, names[i][0]), names[i][1]));
}

int main(void) {
    RUN(text_cannot_break_out);
    RUN(identifiers_are_free_and_distinct);
    arena_free(&arena);
    return test_summary();
}
