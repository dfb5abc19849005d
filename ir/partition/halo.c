/* Attention within a window, where keys are cut as the queries are. A rank's keys are widened by a halo of its
 * neighbours' rows, and the halo's gradients go back to them: attend(q, concat(the last rows of the rank before, k))
 * Blocks that are not runs of the sequence have no neighbours, and are widened to all of it. */
#include "ir/partition/halo.h"

enum { SEQUENCE = 2 };

static bool blocks_are_runs(const Sharding *cuts, int64_t size) {
    for (int i = 0; i < cuts->count; i++)
        if (cuts->cuts[i].unit ||
            (i ? cut_span(&cuts->cuts[i]) != cuts->cuts[i - 1].stride : cut_span(cuts->cuts) < size))
            return false;
    return true;
}

bool find_halo(Partitioner *p, const Shardings *shardings, int index, Halo *halo) {
    const Node *node = graph_node(shardings->graph, index);
    if (shardings->rules[index].dims[1][SEQUENCE].factor != FACTOR_OF_QUERIES) return false;
    *halo = (Halo){p, shardings, index, .cuts = sharding_under(shardings, index, 1)};
    halo->cuts = sharding_on(&halo->cuts, 1u << SEQUENCE);
    halo->size = graph_arg(shardings->graph, node, 1)->shape.dims[SEQUENCE];
    halo->block = local_size(&halo->cuts, SEQUENCE, halo->size);
    halo->is_everything = !blocks_are_runs(&halo->cuts, halo->size);
    halo->why = arena_printf(p->scratch, "'%s' attends within a window, which reaches other ranks' keys", node->name);
    return halo->cuts.count && find_window(shardings->graph, node, &halo->window);
}

/* The rows of the block `hops` further on that lie in the window: where they begin in that block, and how many. */
typedef struct {
    int64_t start, count;
} Part;

static Part part_at(const Halo *h, int64_t hops) {
    int64_t start = max64(0, -h->window.behind - hops * h->block);
    return (Part){start, min64(h->block, h->window.ahead + (1 - hops) * h->block) - start};
}

static int64_t first_hop(const Halo *h) { return -ceil_div(h->window.behind, h->block); }

/* The x of the rank `hops` further on, or zeros if there is none. */
static int from_rank(const Halo *h, int x, int64_t hops) {
    Builder *b = &h->p->b;
    if (!hops) return x;
    Attrs attrs = {.group = group_over(&b->graph->mesh, axes_of_cuts(&h->cuts))};
    Transfer *pairs = arena_array(b->graph->arena, Transfer, attrs.group.size);
    for (int to = 0; to < attrs.group.size; to++)
        if (to + hops >= 0 && to + hops < attrs.group.size)
            pairs[attrs.transfer_count++] = (Transfer){.from = (int)(to + hops), .to = to};
    attrs.transfers = pairs;
    return communicate(h->p, OP_PERMUTE, x, shape_of(b, x), &attrs, h->why);
}

/* Between an operand's own sharding, or the result's, and the same with the sequence whole. */
static Reshard to_everything(const Halo *h, int operand, int like) {
    const Node *whole = graph_arg(h->shardings->graph, graph_node(h->shardings->graph, h->node), like);
    Sharding own = sharding_under(h->shardings, h->node, operand);
    Reshard request = {whole->shape, whole->dtype, own, sharding_on(&own, ~(1u << SEQUENCE)), h->why};
    request.to.partial = own.partial;
    return request;
}

int with_halo_rows(const Halo *h, int x, int operand) {
    Builder *b = &h->p->b;
    if (h->is_everything) {
        Reshard request = to_everything(h, operand, operand);
        return reshard(h->p, x, &request);
    }
    IntVec parts = {0};
    for (int64_t hops = first_hop(h); part_at(h, hops).count > 0; hops++) {
        Part part = part_at(h, hops);
        int rows = from_rank(h, build_slice(b, x, SEQUENCE, part.start, part.count), hops);
        vec_push(h->p->scratch, &parts, rows);
    }
    Shape shape = shape_with(shape_of(b, x), SEQUENCE, h->window.behind + h->block + h->window.ahead);
    return build_node(b, OP_CONCAT, dtype_of(b, x), shape, parts.count, parts.items, &(Attrs){.dim = SEQUENCE});
}

int at_halo_keys(const Halo *h, int x, int dim) {
    Builder *b = &h->p->b;
    if (h->is_everything) return x;
    int first = build_with_integer(b, OP_MUL, rank_position(h->p, axes_of_cuts(&h->cuts)), h->block);
    int rows = build_iota(b, DT_I32, SHAPE(h->window.behind + h->block + h->window.ahead), 0);
    first = build_with_integer(b, OP_SUB, first, h->window.behind);
    return build_take(b, x, build_binary(b, OP_ADD, rows, first), dim);
}

int return_halo_rows(const Halo *h, int gradient, int operand) {
    Builder *b = &h->p->b;
    if (h->is_everything) {
        Reshard there = to_everything(h, RESULT, operand),
                back = {there.shape, there.dtype, there.to, there.from, h->why};
        back.from.partial |= set_of_axes(axes_of_cuts(&h->cuts));
        return reshard(h->p, gradient, &back);
    }
    int total = NO_NODE;
    for (int64_t hops = first_hop(h), at = 0; part_at(h, hops).count > 0; at += part_at(h, hops++).count) {
        Part part = part_at(h, hops);
        int rows = from_rank(h, build_slice(b, gradient, SEQUENCE, at, part.count), -hops);
        rows = build_pad(b, rows, SEQUENCE, part.start, h->block - part.start - part.count);
        total = total == NO_NODE ? rows : build_binary(b, OP_ADD, total, rows);
    }
    return total;
}
