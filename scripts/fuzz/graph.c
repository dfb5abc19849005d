/* The reader, and the passes behind it. Whatever the reader accepts must compile, or be refused for a reason. */
#include "codegen/compile.h"
#include "ir/format/print.h"
#include "ir/format/read.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Arena arena = {0};
    Diag diag = {.messages = {.arena = &arena}};
    Text out = {.arena = &arena};
    Target target;
    const Graph *graph = read_graph(&arena, (const char *)data, size, NULL, &diag);
    if (graph) print_graph(&out, graph);
    if (graph && !read_graph(&arena, out.data, out.length, NULL, &diag))
        error_at(&diag, (Pos){0}, "internal error: it does not read back");
    const Plan *plan = NULL;
    if (graph && target_load(&arena, size % 2 ? "h100" : "tiny", &target, &diag))
        plan = compile(
            &arena, graph,
            &(CompileOptions){.target = &target, .overlap = (Overlap)(size / 2 % 5), .verify = true, .explain = true},
            &diag);
    if (plan) print_cuda(&out, plan, NULL), print_report(&out, plan, NULL), print_explanation(&out, plan);
    if (plan) print_plan_ir(&out, plan), print_dot(&out, plan), print_trace(&out, plan);
    bool is_ours = strstr(text_string(&diag.messages), "internal error") && !memmem(data, size, "internal e", 10);
    if (!plan == !diag.errors || is_ours) {
        fputs(text_string(&diag.messages), stderr);
        abort();
    }
    arena_free(&arena);
    return 0;
}
