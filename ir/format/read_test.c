#include "ir/format/print.h"
#include "ir/format/read.h"
#include "lib/diff.h"
#include "lib/document.h"
#include "lib/file.h"
#include "lib/test.h"
#include "lib/write.h"

#include <stdlib.h>

static Arena arena;

/* The graph as it prints, or else the messages. */
static const char *outcome(const char *text, size_t length, const ReadOptions *options) {
    Diag diag = {.file = "g", .messages = {.arena = &arena}};
    Text printed = {.arena = &arena};
    const Graph *graph = read_graph(&arena, text, length, options, &diag);
    if (graph) print_graph(&printed, graph);
    return text_string(graph ? &printed : &diag.messages);
}

static const char *read_text(const char *text) { return outcome(text, strlen(text), NULL); }

/* Each case in the file is "=== title", a graph, "=>" and its messages. */
static void bad_graphs_get_their_messages(void) {
    static const char path[] = "testdata/errors.txt";
    Text golden = {.arena = &arena}, fresh = golden, diff = golden;
    if (!CHECK(read_file(path, INT32_MAX, &golden))) return;
    for (const char *title = golden.data; title; title = strstr(title, "\n=== ") ? strstr(title, "\n=== ") + 1 : NULL) {
        const char *graph = strchr(title, '\n') + 1, *end = strstr(title, "\n=>\n") + 1;
        const char *messages = outcome(graph, (size_t)(end - graph), NULL);
        CHECK_CONTAINS(messages, ": error: ");
        text_printf(&fresh, "%.*s=>\n%s\n", (int)(end - title), title, messages);
    }
    if (getenv("TCC_GOLDEN"))
        CHECK(write_file(&arena, path, fresh.data, fresh.length));
    else
        print_diff(&diff, path, &golden, &fresh);
    if (!CHECK(!diff.length)) fputs(diff.data, stderr);
}

static const char clean[] =
    "inputs:\n- {name: \"y\xf0\x9f\x99\x82\", dtype: bf16, shape: [4096]}\n- {name: no, dtype: bf16, shape: [4096]}\n"
    "nodes:\n- {name: on, op: clamp, args: [no], min: -inf, max: 1e-5}\n"
    "- {name: big, op: constant, dtype: i64, value: 9007199254740993}\noutputs: [on, big]\n";

static void messy_files_read_as_clean_ones(void) {
    static const char *const messy[] = {
        "\xef\xbb\xbf---\r\ninputs:\r\n- &in {name: y\xf0\x9f\x99\x82, dtype: torch.bfloat16, shape: [4096.0]}\r\n- "
        "{<<: *in, name: no}\r\n"
        "nodes:\r\n- {name: on, op: clamp, args: [no], min: -.inf, max: '1e-5', x-mine: 1}\r\n"
        "- {name: big, op: constant, dtype: int64, value: 0x20000000000001}\r\noutputs: [on, {name: big}]\r\n---\r\n",
        "// first\n{\"$schema\": \"s\", \"inputs\": [{\"name\": \"y\\ud83d\\ude42\", \"dtype\": \"BF16\", \"shape\": "
        "[\"4096\"]},\n"
        "\t{\"shape\": [4.096e3,], \"name\": \"no\", /* , */ \"dtype\": \"bfloat16\", \"sharding\": null,},],\n"
        "\"nodes\": [{\"name\": \"on\", \"op\": \"clamp\", \"args\": [\"no\"], \"min\": -Infinity, \"max\": 1e-05, "
        "\"doc\": NaN},\n"
        "{\"name\": \"big\", \"op\": \"constant\", \"dtype\": \"i64\", \"value\": 9007199254740993}], \"outputs\": "
        "[\"on\", \"big\"]} // last",
        "{dims: {N: M*M, M: 64}, inputs: [{name: y\xf0\x9f\x99\x82, dtype: bf16, shape: &s [N]}, {name: !!str no, "
        "dtype: bf16, shape: *s}],"
        " nodes: [{name: on, op: clamp, args: [no], min: -Infinity, max: 0.00001},"
        " {name: big, op: constant, dtype: i64, value: 9007199254740992 + 1}], outputs: [on, big]}",
    };
    const char *expected = read_text(clean);
    CHECK_CONTAINS(expected, "value: 9007199254740993");
    for (int i = 0; i < COUNT(messy); i++) CHECK_CONTAINS(read_text(messy[i]), expected);
    for (int high = 0; high < 2; high++) {
        Text wide = {.arena = &arena};
        for (const char *at = clean; *at; at += *at & 0x80 ? 4 : 1) {
            uint16_t units[] = {0xfeff, *at & 0x80 ? 0xd83d : (uint16_t)*at, 0xde42};
            for (int u = at != clean; u < (*at & 0x80 ? 3 : 2); u++)
                text_append(&wide, (char[]){(char)(units[u] >> 8 * !high), (char)(units[u] >> 8 * high)}, 2);
        }
        CHECK_CONTAINS(outcome(wide.data, wide.length, NULL), expected);
    }
    CHECK_CONTAINS(read_text("doc: caf\xe9\n"), "g:1:9: error: byte 0xe9 is not text");
}

static const char *repeated(const char *before, const char *item, int count, const char *after) {
    Text text = {.arena = &arena};
    text_add(&text, before);
    for (int i = 0; i < count; i++) text_add(&text, item);
    text_add(&text, after);
    return text.data;
}

static void limits_are_named(void) {
    CHECK_CONTAINS(read_text(repeated("doc: ", "[", MAX_NESTING, "")), "64 levels of nesting");
    CHECK_CONTAINS(read_text(repeated("{\"doc\": ", "[", 100000, "")), "64 levels of nesting");
    CHECK_CONTAINS(read_text(repeated("{\"nodes\": [", "{},", MAX_NODES + 1, "]}")), "1,000,000 nodes");
    CHECK_CONTAINS(read_text(repeated("nodes:\n- &n {}\n", "- *n\n", MAX_NODES, "")), "1,000,000 nodes");
    CHECK_CONTAINS(read_text(repeated("outputs: [x]\ndims: {A: ", "(", 100, "}")), "64 levels of nesting");
    CHECK_CONTAINS(read_text(repeated("outputs: [x]\ndims: {A: ", "1+", 600, "1}")), "1024 bytes in a size");
    CHECK_CONTAINS(read_text(repeated("outputs:\n", "- []\n", 1000, "")), "stopped after 20 errors");
    Text bomb = {.arena = &arena};
    text_add(&bomb, "x-0: &a0 [0]\n");
    for (int i = 1; i < 40; i++) text_printf(&bomb, "x-%d: &a%d [*a%d, *a%d]\n", i, i, i - 1, i - 1);
    CHECK_CONTAINS(read_text(bomb.data), "with aliases expanded");
}

static void a_long_chain_of_sizes_needs_no_stack(void) {
    Text text = {.arena = &arena};
    text_add(&text, "inputs: [{name: x, dtype: f32, shape: [d0]}]\noutputs: [x]\ndims:\n");
    for (int i = 0; i < 200000; i++) text_printf(&text, "  d%d: d%d+1\n", i, i + 1);
    text_add(&text, "  d200000: 1\n");
    CHECK_CONTAINS(read_text(text.data), "shape: [200001]");
}

static void overrides_win_over_small_sizes(void) {
    const char *text = "dims: {A: 100, B: 100, C: A*tp}\nx-small: {A: 2, B: 3}\nmesh: [{name: tp, size: 8}]\n"
                       "inputs: [{name: x, dtype: f32, shape: [A, B, C]}]\noutputs: [x]";
    ReadOptions options = {.name = "other", .small = true};
    vec_push(&arena, &options.overrides, (SizeOverride){"B", "A+3", false});
    vec_push(&arena, &options.overrides, (SizeOverride){"tp", "1", true});
    CHECK_CONTAINS(outcome(text, strlen(text), &options),
                   "name: other\nmesh: [{name: tp, size: 1}]\ninputs:\n  - {name: x, dtype: f32, shape: [2, 5, 2]}");
    vec_push(&arena, &options.overrides, (SizeOverride){"A", "1", true});
    CHECK_CONTAINS(outcome(text, strlen(text), &options),
                   "g: error: --mesh: the graph has no mesh axis 'A'; expected tp");
}

int main(void) {
    RUN(bad_graphs_get_their_messages);
    RUN(messy_files_read_as_clean_ones);
    RUN(limits_are_named);
    RUN(a_long_chain_of_sizes_needs_no_stack);
    RUN(overrides_win_over_small_sizes);
    arena_free(&arena);
    return test_summary();
}
