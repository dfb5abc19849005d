/* Sizes at run time. `buckets_test FIRST COUNT` takes those random graphs alone. */
#include "codegen/testing/tool.h"
#include "ir/testing/harness.h"
#include "ir/testing/random_graph.h"
#include "lib/test.h"

#include <stdlib.h>

static uint64_t first = 0, count = 12, checked;

static Family family_of(uint64_t number) {
    return number % 4 == 1 ? LARGE_GRAPHS : number % 8 == 3 ? HALF_PRODUCTS : SMALL_GRAPHS;
}

/* Every `size` in a shape becomes the dim `name`, and its multiples too if asked. */
static const char *with_dim(Arena *arena, const char *graph, const char *name, int64_t size, bool multiples) {
    Text text = {.arena = arena};
    for (const char *list; (list = strstr(graph, "shape: ["));) {
        list += strlen("shape: [");
        text_printf(&text, "%.*s", (int)(list - graph), graph);
        for (graph = list; *graph != ']'; graph += strspn(graph, ", ")) {
            int length = (int)strcspn(graph, ",]");
            long long own = strtoll(graph, NULL, 10);
            text_add(&text, graph > list ? ", " : "");
            if (own == size || (multiples && own > 0 && own % size == 0))
                text_printf(&text, "%s * %lld", name, own / size);
            else
                text_printf(&text, "%.*s", length, graph);
            graph += length;
        }
    }
    return arena_printf(arena, "%s%s", text_string(&text), graph);
}

/* A port with a size at run time is dense and row-major. */
static const char *without_key(Arena *arena, const char *graph, const char *key) {
    for (const char *at; (at = strstr(graph, key));)
        graph = arena_printf(arena, "%.*s%s", (int)(at - graph), graph, strchr(at, ']') + 1);
    return graph;
}

/* With so many of the first tensor's dims given buckets, or NULL if the reader will not have that. */
static const char *bucketed(Arena *arena, const Sketch *sketch, uint64_t number, int dims, bool multiples) {
    const Shape *shape = &sketch->values[sketch->mesh.axes[0].balance == BALANCE_INPUT].shape;
    const char *graph = without_key(arena, without_key(arena, sketch_text(arena, sketch), ", layout: "), ", strides: "),
               *declared = "";
    for (int i = 0; i < dims; i++) {
        long long size = shape->dims[(number / 8 + (uint64_t)i) % (uint64_t)shape->rank];
        if (size < 2) return NULL;
        graph = with_dim(arena, graph, i ? "U" : "T", size, multiples);
        declared = arena_printf(arena, "%s%s: {buckets: [%s%lld]}, ", declared, i ? "U" : "T",
                                number % 7 < 2 ? "1, " : "", size + (long long)(number % 3));
    }
    graph = arena_printf(arena, "dims: {%s}\n%s", declared, graph);
    Diag diag = {.messages = {.arena = arena}};
    return read_graph(arena, graph, strlen(graph), NULL, &diag) ? graph : NULL;
}

/* `check` runs a bucket full and with padding, which the twin fills with NaN, against the graph at the true size. */
static const char *judge(Arena *arena, const Sketch *sketch, uint64_t number, Verdict *verdict) {
    static const char *const modes[] = {"auto", "none", "ring", "peer", "kernel"};
    static const char *const refusals[] = {"size at run time", "given at run time", "microbatches"};
    const char *graph = NULL;
    for (int way = number % 5 ? 2 : 0; way < 4 && !graph && !sketch->manual; way++)
        graph = bucketed(arena, sketch, number, way < 2 ? 2 : 1, way % 2);
    if (!graph || !run_passes(arena, sketch_text(arena, sketch), NULL).lowered) return NULL;
    Answer answer = ask_tcc(arena, graph, "check --seed %d --target %s --overlap %s", (int)number,
                            number % 3 ? "tiny" : "h100", modes[number % COUNT(modes)]);
    checked += !answer.status;
    bool is_refused = false;
    for (size_t i = 0; i < COUNT(refusals); i++)
        is_refused |= answer.status == 1 && strstr(answer.said, refusals[i]) && !strstr(answer.said, "internal");
    if (strstr(answer.said, "the check proves nothing")) *verdict = UNPROVEN;
    return answer.status && !is_refused && *verdict == PROVEN
               ? arena_printf(arena, "status %d\n%s\n%s", answer.status, answer.said, graph)
               : NULL;
}

static void random_graphs_agree_with_their_true_sizes(void) {
    CHECK(check_random_graphs(first, count, family_of, judge));
    printf("%llu of them with buckets; ", (unsigned long long)checked);
    CHECK(checked >= count / 3);
}

int main(int argc, char **argv) {
    if (getenv("CI")) count = 40;
    if (is_soak()) count = 1000;
    if (argc == 3) first = strtoull(argv[1], NULL, 10), count = strtoull(argv[2], NULL, 10);
    RUN(random_graphs_agree_with_their_true_sizes);
    return test_summary();
}
