/* A kernel holds a query's results in registers. So attention with wider values becomes several, each for some of their
 * columns, which all compute the same scores. */
#include "ir/attention.h"
#include "ir/build.h"
#include "ir/passes.h"

static bool is_too_wide(const Node *node) { return node->op == OP_ATTEND && node->shape.dims[3] > LARGEST_HEAD; }

/* `first` is the first part, which has the second result. */
static int in_parts(Builder *b, Arena *scratch, const Node *node, const int *map, int *first) {
    int64_t size = node->shape.dims[3], each = values_at_once(size);
    int count = (int)ceil_div(size, each), *parts = arena_array(scratch, int, count), args[MAX_ATTENTION_OPERANDS];
    for (int i = 0; i < node->arg_count; i++) args[i] = map[node->args[i]];
    b->origin = *node;
    for (int i = 0; i < count; i++) {
        int64_t width = min64(each, size - i * each);
        args[2] = build_slice(b, map[node->args[2]], 3, i * each, width);
        parts[i] = build_node(b, OP_ATTEND, node->dtype, shape_with(node->shape, 3, width), node->arg_count, args,
                              node->attrs);
    }
    *first = parts[0];
    return build_node(b, OP_CONCAT, node->dtype, node->shape, count, parts, &(Attrs){.dim = 3});
}

Graph *split_values(PassContext *context, const Graph *graph) {
    bool any = false;
    FOR_EACH (node, graph->nodes) any |= is_too_wide(node);
    if (!any) return (Graph *)graph;
    Arena scratch = {0};
    Builder b = build_begin(context->arena, graph);
    int *map = arena_array(&scratch, int, graph->nodes.count), *firsts = arena_array(&scratch, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (is_too_wide(node))
            map[i] = in_parts(&b, &scratch, node, map, &firsts[i]);
        else
            map[i] = firsts[i] = build_copy(&b, node, node->op == OP_RESULT ? firsts : map);
    }
    Graph *result = build_end(&b, map);
    arena_free(&scratch);
    return result;
}
