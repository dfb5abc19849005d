/* The property test of the passes, and a tool:
 *     random_graph_test                  the seeded set of `make test`, or with TCC_SOAK a long one
 *     random_graph_test FIRST COUNT      those graphs
 *     random_graph_test --print NUMBER   one graph as YAML, for `tcc check` */
#include "ir/testing/random_graph.h"
#include "lib/test.h"

#include <stdlib.h>

static uint64_t first = 0, count = 2000;

static void random_graphs_keep_their_values(void) {
    uint64_t refusals = 0;
    for (uint64_t number = first; number < first + count && test_failed_checks < 5; number++) {
        Arena arena = {0};
        bool refused;
        const char *fault = check_random_graph(&arena, number, SMALL_GRAPHS, judge_passes, &refused);
        if (!CHECK(!fault)) fprintf(stderr, "%s\n", fault);
        refusals += refused;
        arena_free(&arena);
    }
    printf("%llu graphs, %llu of them refused; ", (unsigned long long)count, (unsigned long long)refusals);
    CHECK(refusals <= 5 + count / 20);
}

int main(int argc, char **argv) {
    if (argc == 3 && !strcmp(argv[1], "--print")) {
        Arena arena = {0};
        fputs(sketch_text(&arena, draw_sketch(&arena, strtoull(argv[2], NULL, 10), SMALL_GRAPHS)), stdout);
        arena_free(&arena);
        return 0;
    }
    if (getenv("TCC_SOAK")) count = 100000;
    if (argc == 3) {
        first = strtoull(argv[1], NULL, 10);
        count = strtoull(argv[2], NULL, 10);
    }
    RUN(random_graphs_keep_their_values);
    return test_summary();
}
