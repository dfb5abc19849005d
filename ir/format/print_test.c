#include "ir/format/print.h"
#include "ir/format/read.h"
#include "ir/target.h"
#include "ir/verify.h"
#include "lib/test.h"

#include <glob.h>

static Arena arena;

static const char *reprinted(const char *text) {
    Diag diag = {.messages = {.arena = &arena}};
    Text out = {.arena = &arena};
    const Graph *graph = read_graph(&arena, text, strlen(text), NULL, &diag);
    if (CHECK(graph && graph_verify(graph, "read", &diag))) print_graph(&out, graph);
    fputs(text_string(&diag.messages), stderr);
    return text_string(&out);
}

static void every_graph_reads_back_the_same(void) {
    glob_t found;
    if (!CHECK(!glob("testdata/{workloads,cases}/*.yaml", GLOB_BRACE, NULL, &found))) return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        Diag diag = {.messages = {.arena = &arena}};
        Text out = {.arena = &arena};
        const Graph *graph = read_graph_file(&arena, found.gl_pathv[i], NULL, &diag);
        fputs(text_string(&diag.messages), stderr);
        if (!CHECK(graph)) continue;
        print_graph(&out, graph);
        CHECK_CONTAINS(reprinted(out.data), out.data);
    }
    globfree(&found);
}

static void internal_ops_read_back(void) {
    const char *text =
        "name: g\nmode: manual\nmesh: [{name: d, size: 2}]\ninputs:\n"
        "  - {name: \"a b\", dtype: f32, shape: [5, 4], sharding: [d, null], strides: [1, 8]}\n"
        "  - {name: m, dtype: bool, shape: [4]}\nnodes:\n"
        "  - {name: w, op: internal.welford, args: [\"a b\", m], dims: [1]} # f32[3]\n"
        "  - {name: r, op: internal.result, args: [w], index: 1} # f32[3]\n"
        "  - {name: s, op: internal.sum, args: [\"a b\", m], dims: [1], instance: 2} # f32[3]\n"
        "  - {name: c, op: internal.contract, args: [r, s], dtype: f32, spec: \"a,a->\", "
        "extent: {label: a, total: 5, block: 3, axes: [d]}} # f32[]\n"
        "  - {name: e, op: internal.exchange, args: [s], size: 2, axes: [d], transfers: [[0, 1, 1, 0, 2]]} # f32[2]\n"
        "  - {name: t, op: maximum, args: [e, -.inf]} # f32[2]\n"
        "outputs:\n  - {name: c, shape: [], partial: [d]}\n";
    CHECK_CONTAINS(reprinted(text), text);
}

static void built_in_targets_load(void) {
    static const char *const names[] = {"a100", "l40s", "h100", "h200", "b200", "tiny"};
    for (int i = 0; i < COUNT(names); i++) {
        Diag diag = {.messages = {.arena = &arena}};
        Target target = {0};
        if (CHECK(target_load(&arena, names[i], &target, &diag))) CHECK(!strcmp(target.name, names[i]) && target.sms);
    }
}

int main(void) {
    RUN(every_graph_reads_back_the_same);
    RUN(internal_ops_read_back);
    RUN(built_in_targets_load);
    arena_free(&arena);
    return test_summary();
}
