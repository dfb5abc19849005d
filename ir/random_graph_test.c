/* The property test of the passes, and a tool:
 *     random_graph_test                  the seeded set of `make test`, or with TCC_SOAK a long one
 *     random_graph_test FIRST COUNT      those graphs
 *     random_graph_test --print NUMBER   one graph as YAML, for `tcc check` */
#include "ir/testing/random_graph.h"
#include "lib/test.h"

#include <stdlib.h>

static uint64_t first = 0, count = 2000;

static void random_graphs_keep_their_values(void) { CHECK(check_random_graphs(first, count, NULL, judge_passes)); }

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
