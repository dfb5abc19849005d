/* Target files, and a plan for each one that is accepted. */
#include "codegen/compile.h"
#include "ir/format/read.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Arena arena = {0};
    Diag diag = {.messages = {.arena = &arena}};
    Target target = {0};
    bool accepted = target_parse(&arena, (const char *)data, size, &target, &diag);
    const Graph *graph = accepted ? read_graph_file(&arena, "testdata/workloads/llama_mlp.yaml", NULL, &diag) : NULL;
    if (!(graph && compile(&arena, graph, &(CompileOptions){.target = &target}, &diag)) == !diag.errors) abort();
    arena_free(&arena);
    return 0;
}
