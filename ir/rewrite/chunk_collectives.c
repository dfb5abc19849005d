/* Lets a collective start before the matmul that feeds it has finished. Both are cut into a few chunks of rows, with
 * the elementwise work between them, and each chunk travels while the next is multiplied: all_gather(x w)  =>
 * concat(all_gather(x[:a] w), all_gather(x[a:] w)) Only the first chunk's matmul and the last one's transfer need show,
 * so the chunks grow if the link is the slower of the two, and shrink if it is not. */
#include "ir/cost.h"
#include "ir/propagate/digits.h"
#include "ir/rewrite/collectives.h"

enum { MAX_CHUNKS = 4, MAX_PATH = 12, ROW_MULTIPLE = 16, TILE_ROWS = 128 };
enum {
    LOST_WAVE_SHARE = 25
}; /* each further call is charged so small a part of the whole, for the SMs that it leaves idle */

typedef struct {
    int length;
    int nodes[MAX_PATH];     /* from the collective's operand up to the contraction */
    Digits digits[MAX_PATH]; /* the rows, in each */
    int count;
    int64_t sizes[MAX_CHUNKS];
} Chunking;

/* The operand through which a matmul's result alone reaches this node; or -1. */
static int operand_from_matmul(const Surroundings *s, const Node *node) {
    bool passes = op_table[node->op].class == CLASS_ELEMENTWISE || node->op == OP_RESHAPE || node->op == OP_TRANSPOSE;
    for (int k = 0; passes && k < node->arg_count; k++) {
        const Node *operand = graph_arg(s->graph, node, k);
        int uses = 0;
        for (int other = 0; other < node->arg_count; other++) uses += node->args[other] == node->args[k];
        if (s->follows_matmul[node->args[k]] && s->users[node->args[k]] == uses &&
            shape_elements(&operand->shape) == shape_elements(&node->shape))
            return k;
    }
    return -1;
}

static bool follow_rows(const Surroundings *s, Arena *scratch, const Node *collective, int dim, Chunking *c) {
    int index = collective->args[0];
    Digits digits = {dim, 1, graph_node(s->graph, index)->shape.dims[dim]};
    for (c->length = 0; c->length < MAX_PATH;) {
        const Node *node = graph_node(s->graph, index);
        if (node->stage != collective->stage || node->section != collective->section || node->shape.rank + 2 > MAX_DIMS)
            return false;
        c->nodes[c->length] = index;
        c->digits[c->length++] = digits;
        if (node->op == OP_CONTRACT) return true;
        if (node->op == OP_GROUPED) return digits.dim == 1; /* the rows; its columns share their scales */
        int operand = operand_from_matmul(s, node);
        Rule rule = rule_of(scratch, s->graph, node, false);
        if (operand < 0 || !follow_digits(s->graph, node, &rule, RESULT, &c->digits[c->length - 1], operand, &digits))
            return false;
        index = node->args[operand];
    }
    return false;
}

/* Sizes in the ratio of the two times, within bounds. False if there are too few rows. */
static bool size_chunks(Chunking *c, int64_t matmul_ns, int64_t link_ns) {
    int64_t rows = c->digits[0].size, multiple = rows >= 16 * TILE_ROWS ? TILE_ROWS : ROW_MULTIPLE;
    int64_t eighths = min64(16, max64(4, 8 * link_ns / max64(1, matmul_ns))), weights[MAX_CHUNKS], total = 0;
    for (int i = 0; i < c->count; i++) total += weights[i] = i ? weights[i - 1] * eighths / 8 : 512;
    for (int i = 0; i < c->count; total -= weights[i++]) {
        c->sizes[i] =
            i + 1 < c->count ? max64(1, (rows * weights[i] / total + multiple / 2) / multiple) * multiple : rows;
        if (c->sizes[i] < min64(multiple, ROW_MULTIPLE) || c->sizes[i] > rows) return false;
        rows -= c->sizes[i];
    }
    return true;
}

/* From the start of the first matmul to the end of the last transfer. Each call reads the other operand again. */
static int64_t chunked_ns(const Surroundings *s, const Node *collective, const Chunking *c, int64_t whole_ns) {
    const Target *target = s->context->target;
    const Node *product = graph_node(s->graph, c->nodes[c->length - 1]);
    int64_t reread = min64(node_bytes(graph_arg(s->graph, product, 0)), node_bytes(graph_arg(s->graph, product, 1)));
    int64_t latency = collective_link(target, &s->graph->mesh, &collective->attrs->group).latency_ns;
    int64_t moving = max64(0, collective_ns(target, s->graph, collective) - latency), computed = 0, sent = 0;
    for (int i = 0; i < c->count; i++) {
        int64_t share = 1024 * c->sizes[i] / c->digits[0].size;
        computed += max64(whole_ns * share / 1024, memory_ns(target, reread));
        if (i) computed += target->launch_ns + whole_ns / LOST_WAVE_SHARE;
        sent = max64(sent, computed) + latency + moving * share / 1024;
    }
    return sent;
}

/* A gather that its matmul could hide instead. */
static int64_t gathered_bytes(const Graph *graph, const Node *product) {
    int64_t bytes = 0;
    for (int k = 0; k < 2; k++) {
        const Node *root = graph_node(graph, graph_arg(graph, product, k)->root);
        if (root->op == OP_ALL_GATHER && graph_node(graph, graph_arg(graph, root, 0)->root)->op != OP_INPUT)
            bytes = max64(bytes, node_bytes_sent(graph, root));
    }
    return bytes;
}

static bool find_chunks(const Surroundings *s, int index, Chunking *best) {
    const Graph *graph = s->graph;
    const Target *target = s->context->target;
    const Node *node = graph_node(graph, index);
    bool has_slots = node->op == OP_ALL_GATHER || node->op == OP_REDUCE_SCATTER || node->op == OP_ALL_TO_ALL;
    if ((!has_slots && node->op != OP_ALL_REDUCE) || !s->follows_matmul[node->args[0]] || s->users[node->args[0]] > 1 ||
        can_run_inside_matmul(s, index))
        return false;
    Arena scratch = {0};
    Chunking c;
    bool found = false;
    for (int dim = has_slots; dim < node->shape.rank && !found; dim++)
        found = node->shape.dims[dim] >= (int64_t)MAX_CHUNKS * ROW_MULTIPLE && follow_rows(s, &scratch, node, dim, &c);
    arena_free(&scratch);
    if (!found) return false;
    const Node *product = graph_node(graph, c.nodes[c.length - 1]), *a = graph_arg(graph, product, 0);
    if (2 * gathered_bytes(graph, product) > node_bytes_sent(graph, node)) return false;
    int64_t whole_ns = matmul_ns(target, a->dtype, node_flops(graph, product), node_bytes(a) + node_bytes(product));
    int64_t joining = s->read_by_kernel[index] ? 0 : target->launch_ns + memory_ns(target, 2 * node_bytes(node));
    int64_t least = whole_ns + exposed_ns(s, index) - joining;
    best->count = 0;
    for (c.count = 2; c.count <= MAX_CHUNKS && size_chunks(&c, whole_ns, collective_ns(target, graph, node));
         c.count++) {
        int64_t ns = chunked_ns(s, node, &c, whole_ns);
        if (ns < least) *best = c;
        least = min64(least, ns);
    }
    return best->count;
}

static bool applies(const Surroundings *s, int index) { return find_chunks(s, index, &(Chunking){0}); }

/* The collective's operand, for these rows. */
static int compute_chunk(const Surroundings *s, Builder *b, const int *map, const Chunking *c, Window window) {
    Arena scratch = {0};
    int made = NO_NODE;
    for (int i = c->length - 1; i >= 0; i--) {
        Node node = b->origin = *graph_node(s->graph, c->nodes[i]);
        Rule rule = rule_of(&scratch, s->graph, &node, false);
        int *args = arena_array(&scratch, int, node.arg_count);
        for (int k = 0; k < node.arg_count; k++) {
            follow_digits(s->graph, &node, &rule, RESULT, &c->digits[i], k, &window.digits);
            window.is_chunk = node.op == OP_CONTRACT;
            bool is_on_path = i + 1 < c->length && node.args[k] == c->nodes[i + 1];
            args[k] = is_on_path ? made : build_window(b, map[node.args[k]], &window);
        }
        window.digits = c->digits[i];
        node.args = args;
        node.shape = shape_within(node.shape, &window);
        made = graph_add(b->graph, node);
    }
    arena_free(&scratch);
    return made;
}

static int rewrite(const Surroundings *s, Builder *b, const int *map, int index) {
    const Node *node = graph_node(s->graph, index);
    Chunking c;
    find_chunks(s, index, &c);
    int parts[MAX_CHUNKS];
    Window window = {.step = 1, .dynamic_start = NO_NODE};
    for (int i = 0; i < c.count; window.start += c.sizes[i++]) {
        window.count = c.sizes[i];
        int chunk = compute_chunk(s, b, map, &c, window);
        b->origin = *node;
        parts[i] = build_collective(
            b, node->op, chunk, node->attrs,
            arena_printf(b->graph->arena, "%s; in %d chunks, each sent once it is computed", node->why, c.count));
    }
    return build_node(b, OP_CONCAT, node->dtype, node->shape, c.count, parts, &(Attrs){.dim = c.digits[0].dim});
}

Graph *chunk_collectives(PassContext *context, const Graph *graph) {
    return rewrite_collectives(context, graph, applies, rewrite);
}
