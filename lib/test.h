/* Unit tests. Each name_test.c is a program: its main calls RUN for each test and returns test_summary(). */
#ifndef TCC_LIB_TEST_H
#define TCC_LIB_TEST_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int test_failed_checks, tests_passed, tests_failed;

static inline int test_check(int holds, const char *file, int line, const char *what) {
    if (!holds) {
        test_failed_checks++;
        fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    }
    return holds;
}

static inline int test_equal(long long got, long long expected, const char *file, int line, const char *what) {
    if (!test_check(got == expected, file, line, what)) fprintf(stderr, "  got %lld, expected %lld\n", got, expected);
    return got == expected;
}

static inline int test_contains(const char *text, const char *part, const char *file, int line) {
    int holds = text && strstr(text, part);
    if (!test_check(holds, file, line, part)) fprintf(stderr, "  is not in: %s\n", text ? text : "(null)");
    return holds;
}

static inline void test_run(void (*test)(void), const char *name) {
    const char *only = getenv("TCC_TEST_ONLY"); /* a part of the names of the tests to run */
    if (only && !strstr(name, only)) return;
    int before = test_failed_checks;
    test();
    if (test_failed_checks == before) {
        tests_passed++;
    } else {
        tests_failed++;
        fprintf(stderr, "FAILED %s\n", name);
    }
}

static inline int test_summary(void) {
    printf("%d passed, %d failed\n", tests_passed, tests_failed);
    return tests_failed || !tests_passed;
}

/* Each check is also an expression that says whether it held. */
#define CHECK(condition) test_check(!!(condition), __FILE__, __LINE__, #condition)
#define CHECK_EQ(got, expected) test_equal((long long)(got), (long long)(expected), __FILE__, __LINE__, #got)
#define CHECK_CONTAINS(text, part) test_contains(text, part, __FILE__, __LINE__)
#define RUN(test) test_run(test, #test)

#endif
