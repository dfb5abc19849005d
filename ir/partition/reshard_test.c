#include "ir/cost.h"
#include "ir/testing/harness.h"
#include "lib/test.h"

static Arena arena;

typedef struct {
    const char *keys;
    bool is_sharded, is_partial;
} Placement;

/* Each of two axes cuts one of three dims, is partial, or does nothing; on one dim they come in both orders. */
static int all_placements(Placement *placements) {
    enum { PARTIAL = 3, UNUSED = 4 };
    int count = 0;
    for (int a = 0; a <= UNUSED; a++)
        for (int b = 0; b <= UNUSED; b++)
            for (int swapped = 0; swapped <= (a == b && a < PARTIAL); swapped++) {
                const char *lists[UNUSED];
                for (int d = 0; d < UNUSED; d++)
                    lists[d] = a == d && b == d ? (swapped ? "[b, a]" : "[a, b]")
                               : a == d         ? "[a]"
                               : b == d         ? "[b]"
                                                : "[]";
                const char *keys =
                    arena_printf(&arena, "sharding: [%s, %s, %s], partial: %s", lists[0], lists[1], lists[2], lists[3]);
                placements[count++] = (Placement){keys, a < PARTIAL || b < PARTIAL, a == PARTIAL || b == PARTIAL};
            }
    return count;
}

static const char *reshard_graph(int a, int b, const char *shape, const char *from, const char *to) {
    return arena_printf(
        &arena,
        "mesh: [{name: a, size: %d}, {name: b, size: %d}]\n"
        "inputs: [{name: x, dtype: f32, shape: %s, x-values: [-9, -7, -4, -2, -1, 1, 3, 5, 6, 8], %s}]\n"
        "outputs: [{name: y, value: x, %s}]\n",
        a, b, shape, from, to);
}

static int64_t largest_value(const Graph *graph) {
    int64_t most = 0;
    FOR_EACH (node, graph->nodes) most = max64(most, shape_elements(&node->shape));
    return most;
}

static void every_pair_keeps_its_values(void) {
    static const struct {
        int b;
        const char *shape;
        int64_t whole; /* if not 0, no rank may hold this many elements between two sharded forms */
    } rows[] = {{2, "[4, 8, 4]", 128}, {2, "[5, 2, 7]", 0}, {3, "[6, 6, 6]", 216}, {3, "[7, 1, 10]", 0}};
    Placement placements[32];
    int count = all_placements(placements);
    CHECK_EQ(count, 28);
    Setting exact = {.exact = true};
    for (int r = 0; r < COUNT(rows); r++)
        FOR_EACH_OF (from, placements, count)
            FOR_EACH_OF (to, placements, count) {
                Arena scratch = {0};
                const char *text = reshard_graph(2, rows[r].b, rows[r].shape, from->keys, to->keys);
                Outcome outcome = run_passes(&scratch, text, &exact);
                const char *wrong = find_mismatch(&scratch, &outcome, &exact, 1);
                if (!wrong && rows[r].whole && from->is_sharded && to->is_sharded &&
                    largest_value(outcome.spmd) >= rows[r].whole)
                    wrong = "a rank holds the whole tensor";
                if (!CHECK(!wrong)) fprintf(stderr, "%s%s\n", text, wrong);
                arena_free(&scratch);
            }
}

static void each_reshard_takes_the_cheapest_collective(void) {
    static const struct {
        const char *shape, *from, *to, *collectives;
        int64_t bytes;
    } rows[] = {
        {"[8, 8]", "sharding: [null, null]", "sharding: [a, b]", "", 0},
        {"[8, 8]", "sharding: [a, null]", "sharding: [[a, b], null]", "", 0},
        {"[8, 8]", "sharding: [a, null]", "partial: [a]", "", 0},
        {"[8, 8]", "sharding: [a, b]", "sharding: [null, null]", "all_gather(a,b)", 192},
        {"[8, 8]", "sharding: [a, null]", "sharding: [null, b]", "all_gather(a)", 64},
        {"[8, 8]", "sharding: [a, null]", "sharding: [null, a]", "all_to_all(a)", 64},
        {"[8, 8]", "sharding: [[a, b], null]", "sharding: [null, [b, a]]", "all_to_all(b,a)", 48},
        {"[8, 8]", "sharding: [a, b]", "sharding: [b, a]", "permute(a,b)", 64},
        {"[8, 8]", "sharding: [a, null]", "sharding: [b, null]", "exchange(a,b)", 128},
        {"[8, 8]", "partial: [a, b]", "sharding: [a, b]", "reduce_scatter(a,b)", 192},
        {"[8, 8]", "partial: [a, b]", "sharding: [a, null]", "reduce_scatter(a) all_reduce(b)", 256},
        {"[8, 8]", "partial: [a]", "sharding: [null, b]", "all_reduce(a)", 128},
        {"[10, 8]", "sharding: [a, null]", "sharding: [[a, b], null]", "exchange(a,b)", 32},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        Outcome outcome = run_passes(&arena, reshard_graph(2, 2, rows[r].shape, rows[r].from, rows[r].to), NULL);
        if (!CHECK(!outcome.error)) continue;
        const char *found = collectives_text(&arena, outcome.spmd);
        if (!CHECK(!strcmp(found, rows[r].collectives)) || !CHECK_EQ(total_bytes_sent(outcome.spmd), rows[r].bytes))
            fprintf(stderr, "  %s to %s: %s\n", rows[r].from, rows[r].to, found);
    }
}

int main(void) {
    RUN(every_pair_keeps_its_values);
    RUN(each_reshard_takes_the_cheapest_collective);
    arena_free(&arena);
    return test_summary();
}
