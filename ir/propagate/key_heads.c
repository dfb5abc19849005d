/* Attention's heads are cut in whole groups, which leaves ranks idle if an axis is longer than there are groups. Then
 * the keys and values are repeated, so that several ranks hold one of their heads:
 *     attend(q [32 heads], k [4 heads]) over 8  =>  attend(q, take(k, [0, 0, 1, 1, 2, 2, 3, 3])) */
#include "ir/attention.h"
#include "ir/build.h"
#include "ir/propagate/factors.h"

static bool cuts_heads(const Sharding *queries, int axis) {
    const Cut *cut = sharding_cut_of(queries, axis);
    return cut && cut->dim == 1;
}

/* How often each of a node's key heads is to be repeated: as few times as give every rank one. */
static int64_t repeats(const Shardings *shardings, int index) {
    const Graph *graph = shardings->graph;
    const Node *node = graph_node(graph, index);
    if (op_table[node->op].class != CLASS_ATTENTION) return 1;
    int64_t groups = graph_arg(graph, node, 1)->shape.dims[1], ranks = 1, count = 1;
    int64_t group = graph_arg(graph, node, 0)->shape.dims[1] / groups;
    Sharding made = sharding_under(shardings, node->args[0], RESULT), read = sharding_under(shardings, index, 0);
    for (int axis = 0; axis < graph->mesh.count; axis++)
        if (cuts_heads(&made, axis) || cuts_heads(&read, axis)) ranks *= graph->mesh.axes[axis].size;
    while (groups > 1 && count < group && (group % count || groups * count < ranks)) count++;
    return count;
}

static int summed_over_copies(Builder *b, int copies, int heads, int64_t groups) {
    Shape shape = shape_with(shape_of(b, copies), 1, groups);
    int zeros = build_zeros(b, dtype_of(b, copies), shape);
    return build_node(b, OP_INDEX_ADD, dtype_of(b, copies), shape, 3, (int[]){zeros, heads, copies},
                      &(Attrs){.dim = 1});
}

static int with_repeated_heads(Builder *b, const Node *node, const int *map, int64_t count, int *second) {
    int args[MAX_ATTENTION_OPERANDS];
    for (int k = 0; k < node->arg_count; k++) args[k] = map[node->args[k]];
    int64_t groups = shape_of(b, args[1]).dims[1];
    b->origin = *node;
    int heads = build_with_integer(b, OP_DIV, build_iota(b, DT_I32, SHAPE(groups * count), 0), count);
    for (int k = 1; k <= 2; k++) args[k] = build_take(b, args[k], heads, 1);
    bool of_keys = is_by_key(node->op);
    Shape shape = of_keys ? shape_with(node->shape, 1, groups * count) : node->shape;
    int result = build_node(b, node->op, node->dtype, shape, node->arg_count, args, node->attrs);
    if (!of_keys) return result;
    if (op_table[node->op].extra_results)
        *second = summed_over_copies(b, build_second_result(b, result), heads, groups);
    return summed_over_copies(b, result, heads, groups);
}

Graph *repeat_key_heads(Arena *arena, const Shardings *shardings) {
    const Graph *graph = shardings->graph;
    bool any = false;
    for (int i = 0; i < graph->nodes.count; i++) any |= repeats(shardings, i) > 1;
    if (!any) return NULL;
    Builder b = build_begin(arena, graph);
    int *map = arena_array(arena, int, graph->nodes.count), *second = arena_array(arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        int64_t count = repeats(shardings, i);
        if (count > 1)
            map[i] = with_repeated_heads(&b, node, map, count, &second[i]);
        else
            map[i] = node->op == OP_RESULT && second[node->args[0]] ? second[node->args[0]] : build_copy(&b, node, map);
    }
    return build_end(&b, map);
}
