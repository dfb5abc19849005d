/* Reads and checks a graph in the format of docs/graph-format.md. */
#ifndef TCC_IR_READ_H
#define TCC_IR_READ_H

#include "ir/graph.h"
#include "lib/document.h"

/* -D NAME=SIZE or --mesh AXIS=SIZE. The size may be an expression. */
typedef struct {
    const char *name, *size;
    bool is_axis;
} SizeOverride;

typedef struct {
    const char *name; /* replaces the graph's own, if not NULL */
    bool small;       /* take the sizes in x-small, under the overrides */
    bool needs_hints; /* a malformed x-range, x-values or x-sorted is an error */
    Vec(SizeOverride) overrides;
} ReadOptions;

/* NULL after reporting errors. `options` may be NULL. `diag` goes on quoting `text`, which must stay. */
Graph *read_graph(Arena *arena, const char *text, size_t length, const ReadOptions *options, Diag *diag);
Graph *read_graph_file(Arena *arena, const char *path, const ReadOptions *options, Diag *diag);
/* `root` is from load_document, with the same `diag`. */
Graph *read_graph_document(Arena *arena, const Doc *root, const ReadOptions *options, Diag *diag);
/* A graph with buckets, as one of these fixed sizes. */
Graph *read_at_sizes(Arena *arena, const Graph *graph, const int64_t *sizes, Diag *diag);

#endif
