/* Finds the collectives that can run inside a matmul, and chooses a strategy for each by estimated time.
 *
 * A gather's site is the gather and the first contractions that read it through views: each can multiply one member's
 * slot while the next arrives. A scatter's site is a contraction whose result only the reduce-scatter reads. That
 * becomes an all-to-all and a plain sum over the slots, which then fuses with what follows it. */
#include "codegen/overlap/strategy.h"
#include "ir/build.h"
#include "ir/partition/replicas.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    Site site;
    int collective;
    IntVec nodes; /* the gathers of scales, and the contractions */
} Found;

typedef struct {
    int user, next;
} Edge;

typedef struct {
    Plan *plan;
    int *levels;      /* library ops on the longest path from the inputs */
    int *first_edges; /* the users of each node, as chains */
    Vec(Edge) edges;
    bool *claimed;
    AxisSet *replicas; /* for each node */
    int first_contraction;
    Vec(Found) found;
    const char **notes;
} Search;

static bool is_contracted(const Node *contraction, int label) {
    return !memchr(contraction->attrs->contraction->result, label, (size_t)contraction->shape.rank);
}

/* Each member adds up the slots from its own on, so two that should hold the same result would round it differently. */
static bool breaks_replicas(const Search *s, const Node *gather, int contraction, int label) {
    if (!is_contracted(plan_node(s->plan, contraction), label)) return false;
    const Mesh *mesh = &s->plan->graph->mesh;
    AxisSet spanned = gather->attrs->group.ranks ? ~0u : set_of_axes(gather->attrs->group.axes);
    for (int axis = 0; axis < mesh->count; axis++)
        if ((spanned & s->replicas[contraction]) >> axis & 1 && mesh->axes[axis].size > 1) return true;
    return false;
}

static void survey(Search *s) {
    const Graph *graph = s->plan->graph;
    Arena *arena = s->plan->arena;
    s->levels = arena_array(arena, int, graph->nodes.count);
    s->first_edges = arena_array(arena, int, graph->nodes.count);
    s->claimed = arena_array(arena, bool, graph->nodes.count);
    s->notes = arena_array(arena, const char *, graph->nodes.count);
    s->replicas = find_replicas(arena, graph);
    s->first_contraction = INT32_MAX;
    vec_push(arena, &s->edges, {NO_NODE, 0}); /* edge 0 ends a chain */
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        for (int a = 0; a < node->arg_count; a++) s->levels[i] = (int)max64(s->levels[i], s->levels[node->args[a]]);
        s->levels[i] += is_library_op(node);
        if (node->op == OP_CONTRACT) s->first_contraction = (int)min64(s->first_contraction, s->levels[i]);
    }
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph_node(graph, i);
        for (int a = 0; a < node->arg_count; a++) {
            vec_push(arena, &s->edges, {i, s->first_edges[node->args[a]]});
            s->first_edges[node->args[a]] = s->edges.count - 1;
        }
    }
}

/* The nodes that are no views and read `node` through views; NO_NODE stands for an output. */
static IntVec readers_of(const Search *s, int node) {
    Arena *arena = s->plan->arena;
    IntVec views = {0}, readers = {0};
    vec_push(arena, &views, node);
    for (int v = 0; v < views.count; v++) {
        int edge = s->first_edges[views.items[v]];
        if (!edge) vec_push(arena, &readers, NO_NODE);
        for (; edge; edge = s->edges.items[edge].next) {
            int user = s->edges.items[edge].user;
            vec_push(arena, node_class(plan_node(s->plan, user)) == CLASS_VIEW ? &views : &readers, user);
        }
    }
    return readers;
}

/* The dim that holds the factor which steps from slot to slot; -1 if views have broken it up. */
static int slot_dim(const Layout *layout, const Shape *shape, int64_t slots, int64_t slot_elements) {
    DimLayout dims;
    if (!layout_by_dim(layout, shape, &dims)) return -1;
    for (int d = 0; d < shape->rank; d++)
        for (const Factor *f = &dims.layout.factors[dims.first[d]]; f < &dims.layout.factors[dims.first[d + 1]]; f++)
            if (f->stride * f->size == slots * slot_elements && f->size % slots == 0) return d;
    return -1;
}

static bool follow_views(const Graph *graph, int from, int to, Layout *layout, int depth) {
    const Node *view = graph_node(graph, to);
    return to == from || (depth && follow_views(graph, from, view->args[0], layout, depth - 1) &&
                          layout_through_view(graph, view, layout));
}

static void add_gemm(const Graph *graph, int contraction, int cut_label, SiteShape *site) {
    const Node *node = graph_node(graph, contraction), *a = graph_arg(graph, node, 0), *b = graph_arg(graph, node, 1);
    const Contraction *labels = node->attrs->contraction;
    Gemm whole = {a->dtype, 1, 1, 1, 1, 1, dtype_bytes(node->dtype)}, *slot = &site->slots[site->count];
    int64_t *cut = &slot->n;
    for (int d = 0; d < a->shape.rank; d++) {
        bool in_b = memchr(labels->b, labels->a[d], (size_t)b->shape.rank),
             kept = memchr(labels->result, labels->a[d], (size_t)node->shape.rank);
        *(!in_b ? &whole.m : kept ? &whole.batch : &whole.k) *= a->shape.dims[d];
        if (labels->a[d] == cut_label) cut = !in_b ? &slot->m : kept ? &slot->batch : &slot->k;
    }
    whole.n = shape_elements(&node->shape) / whole.m / whole.batch;
    site->wholes[site->count++] = *slot = whole;
    *cut /= site->members;
    if (cut == &slot->k) slot->result_bytes *= 2;
}

static void settle(Search *s, Found found, SiteShape *shape) {
    found.site = choose_strategy(s->plan, plan_node(s->plan, found.collective), shape);
    if (found.site.strategy == STRATEGY_NONE) {
        s->notes[found.collective] = arena_printf(s->plan->arena, "overlap would not pay (%s)", found.site.why);
        return;
    }
    s->claimed[found.collective] = true;
    FOR_EACH (part, found.nodes) s->claimed[*part] = true;
    vec_push(s->plan->arena, &s->found, found);
}

static bool same_place(const Node *a, const Node *b) { return a->stage == b->stage && a->section == b->section; }

static bool contains(const IntVec *nodes, int node) {
    FOR_EACH (other, *nodes)
        if (*other == node) return true;
    return false;
}

/* Returns the label along which the slots lie, or -1. */
static int gathered_label(const Graph *graph, int gather, const Node *contraction) {
    const Node *node = graph_node(graph, gather);
    int side = view_root(graph, contraction->args[1]) == gather;
    if ((view_root(graph, contraction->args[0]) == gather) == side) return -1;
    int64_t elements = shape_elements(&node->shape), slots = node->shape.dims[0];
    Layout layout = layout_row_major(elements);
    if (!follow_views(graph, gather, contraction->args[side], &layout, 32)) return -1;
    int dim = slot_dim(&layout, &graph_arg(graph, contraction, side)->shape, slots, elements / slots);
    return dim < 0 ? -1 : (side ? contraction->attrs->contraction->b : contraction->attrs->contraction->a)[dim];
}

static bool same_group(const Group *a, const Group *b) {
    return a->ranks == b->ranks && axes_equal(&a->axes, &b->axes);
}

/* Row-wise scales travel with their rows. */
static void add_scale_gathers(Search *s, Found *found, SiteShape *shape) {
    const Graph *graph = s->plan->graph;
    const Node *gather = graph_node(graph, found->collective);
    for (int m = 0; m < shape->count; m++) {
        const Node *contraction = graph_node(graph, found->nodes.items[m]);
        for (int a = 2; a < contraction->arg_count; a++) {
            int root = view_root(graph, contraction->args[a]);
            const Node *scales = graph_node(graph, root);
            if (scales->op != OP_ALL_GATHER || s->claimed[root] || contains(&found->nodes, root) ||
                !same_place(scales, gather) || !same_group(&scales->attrs->group, &gather->attrs->group) ||
                s->levels[root] > s->levels[found->collective])
                continue;
            IntVec readers = readers_of(s, root);
            bool is_private = true;
            FOR_EACH (reader, readers) is_private &= contains(&found->nodes, *reader);
            if (!is_private) continue;
            vec_push(s->plan->arena, &found->nodes, root);
            shape->slot_bytes += node_bytes(scales) / shape->members;
        }
    }
}

/* The site becomes one step. That makes no cycle if its other operands are ready by the time the gather's source is,
 * or else if the gather's other readers all come after it. */
static bool stays_acyclic(const Search *s, const Found *found, const IntVec *readers, int level) {
    const Graph *graph = s->plan->graph;
    bool operands_ready = true, readers_later = true;
    FOR_EACH (part, found->nodes) {
        const Node *node = graph_node(graph, *part);
        for (int a = 0; node->op == OP_CONTRACT && a < node->arg_count; a++) {
            int root = view_root(graph, node->args[a]);
            if (root != found->collective && !contains(&found->nodes, root))
                operands_ready &= s->levels[root] < s->levels[found->collective];
        }
    }
    FOR_EACH (reader, *readers)
        if (*reader != NO_NODE && !contains(&found->nodes, *reader))
            readers_later &= s->levels[*reader] >= level + is_library_op(graph_node(graph, *reader));
    return operands_ready || readers_later;
}

static bool gathers_input(const Graph *graph, int gather) {
    return graph_node(graph, view_root(graph, graph_node(graph, gather)->args[0]))->op == OP_INPUT;
}

/* Unless a strategy is to be used everywhere, or the rank is known to wait for most of it. */
static bool is_prefetched(const Search *s, const Node *gather) {
    const Approach *approach = &s->plan->approach;
    int64_t wait = approach->exposed_ns ? approach->exposed_ns[gather->serial] : 0;
    return approach->strategy <= OVERLAP_NONE && 2 * wait < collective_ns(s->plan->target, s->plan->graph, gather);
}

/* Slots that add up would cost such a matmul its best strategy, if they shared its site. */
static bool has_reader_by_rows(const Search *s, int gather, const IntVec *readers, int level) {
    FOR_EACH (reader, *readers) {
        const Node *node = *reader == NO_NODE ? NULL : plan_node(s->plan, *reader);
        if (!node || node->op != OP_CONTRACT || s->levels[*reader] != level || s->claimed[*reader]) continue;
        int label = gathered_label(s->plan->graph, gather, node);
        if (label >= 0 && !is_contracted(node, label)) return true;
    }
    return false;
}

static const char *find_gather_site(Search *s, int gather) {
    const Graph *graph = s->plan->graph;
    const Node *node = graph_node(graph, gather);
    IntVec readers = readers_of(s, gather);
    int level = INT32_MAX;
    FOR_EACH (reader, readers)
        if (*reader != NO_NODE && graph_node(graph, *reader)->op == OP_CONTRACT)
            level = (int)min64(level, s->levels[*reader]);
    if (level == INT32_MAX) return "no matmul reads it directly";
    if (gathers_input(graph, gather) && level > s->first_contraction && is_prefetched(s, node))
        return "it is an input, so it is fetched whole behind earlier work";

    Found found = {.collective = gather};
    SiteShape shape = shape_for(s->plan, node, false);
    const char *fault = "its matmul already overlaps another collective";
    bool by_rows = has_reader_by_rows(s, gather, &readers, level);
    FOR_EACH (reader, readers) {
        const Node *contraction = *reader == NO_NODE ? NULL : graph_node(graph, *reader);
        if (!contraction || contraction->op != OP_CONTRACT || s->levels[*reader] != level || s->claimed[*reader])
            continue;
        int label = same_place(contraction, node) ? gathered_label(graph, gather, contraction) : -1;
        if (label < 0)
            fault = same_place(contraction, node) ? "its matmul cannot be cut into the members' slots"
                                                  : "it is gathered once for all microbatches";
        if (label >= 0 && breaks_replicas(s, node, *reader, label)) {
            fault = "each rank would add the slots in another order, and all must get the same bits";
            continue;
        }
        if (label < 0 || shape.count == MAX_SITE_MATMULS || (by_rows && is_contracted(contraction, label))) continue;
        add_gemm(graph, *reader, label, &shape);
        vec_push(s->plan->arena, &found.nodes, *reader);
    }
    if (!shape.count) return fault;
    add_scale_gathers(s, &found, &shape);
    if (!stays_acyclic(s, &found, &readers, level)) return "other work needs it before its matmul can start";
    settle(s, found, &shape);
    return NULL;
}

/* Of two products that are added, the later takes the other as its addend. */
static int later_addend(const Graph *graph, const Node *sum) {
    int first = view_root(graph, sum->args[0]), second = view_root(graph, sum->args[1]);
    bool first_is_product = graph_node(graph, first)->op == OP_CONTRACT || graph_node(graph, first)->op == OP_ADD;
    bool second_is_product = graph_node(graph, second)->op == OP_CONTRACT || graph_node(graph, second)->op == OP_ADD;
    return sum->args[second_is_product && (!first_is_product || second > first)];
}

static const char *find_scatter_site(Search *s, int scatter) {
    const Graph *graph = s->plan->graph;
    const Node *node = graph_node(graph, scatter);
    int64_t slot_elements = shape_elements(&node->shape), slots = node->attrs->group.size;
    Layout layout = layout_row_major(slots * slot_elements);
    int above = node->args[0];
    for (const Node *at; (at = graph_node(graph, above))->op != OP_CONTRACT;) {
        if (at->op != OP_ADD && !is_reordering(at)) return "it does not come straight from a matmul";
        if (s->plan->values[above].users > 1) return "what it reduces is used elsewhere too";
        if (at->op != OP_ADD && !layout_before_view(at, &layout))
            return "its matmul cannot be cut into the members' slots";
        above = at->op == OP_ADD ? later_addend(graph, at) : at->args[0];
    }
    const Node *contraction = graph_node(graph, above);
    if (s->plan->values[above].users > 1) return "what it reduces is used elsewhere too";
    if (s->claimed[above]) return "its matmul already overlaps another collective";
    bool whole = shape_elements(&contraction->shape) == slots * slot_elements && same_place(contraction, node);
    int dim = whole ? slot_dim(&layout, &contraction->shape, slots, slot_elements) : -1;
    if (dim < 0) return "its matmul cannot be cut into the members' slots";
    SiteShape shape = shape_for(s->plan, node, true);
    add_gemm(graph, above, contraction->attrs->contraction->result[dim], &shape);
    settle(s, (Found){.collective = scatter}, &shape);
    s->claimed[above] = s->claimed[scatter];
    return NULL;
}

typedef struct {
    int node;
    int64_t bytes;
} Candidate;

/* A matmul can hide only one collective, so the largest chooses first. */
static int largest_first(const void *a, const void *b) {
    const Candidate *x = a, *y = b;
    return x->bytes != y->bytes ? (x->bytes < y->bytes ? 1 : -1) : x->node - y->node;
}

static void find_sites(Search *s) {
    const Graph *graph = s->plan->graph;
    Vec(Candidate) candidates = {0};
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        if (node->op == OP_ALL_GATHER || (node->op == OP_REDUCE_SCATTER && node->attrs->reduce == REDUCE_SUM))
            vec_push(s->plan->arena, &candidates, (Candidate){i, node_bytes_sent(graph, node)});
    }
    if (candidates.count) qsort(candidates.items, (size_t)candidates.count, sizeof(Candidate), largest_first);
    FOR_EACH (candidate, candidates) {
        int i = candidate->node;
        if (s->claimed[i]) continue;
        const char *fault =
            graph_node(graph, i)->op == OP_ALL_GATHER ? find_gather_site(s, i) : find_scatter_site(s, i);
        if (fault) s->notes[i] = fault;
    }
}

/* Returns the old nodes' new numbers; a scatter's is that of its all-to-all. */
static int *rewrite_scatters(const Search *s) {
    const Graph *graph = s->plan->graph;
    Builder b = build_begin(s->plan->arena, graph);
    int *map = arena_array(s->plan->arena, int, graph->nodes.count),
        *same = arena_array(s->plan->arena, int, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        map[i] = same[i] = build_copy(&b, node, map);
        if (node->op != OP_REDUCE_SCATTER || !s->claimed[i]) continue;
        Node *trade = graph_node(b.graph, map[i]);
        trade->op = OP_ALL_TO_ALL;
        trade->shape = graph_arg(graph, node, 0)->shape;
        b.origin = *node;
        map[i] = build_reduction(&b, OP_SUM, map[i], NO_NODE, 1, true);
    }
    s->plan->graph = build_end(&b, map);
    graph_release(graph);
    return same;
}

bool overlap(Plan *plan) {
    plan_count_users(plan);
    if (plan->options.unoptimised || plan->options.overlap == OVERLAP_NONE || mesh_ranks(&plan->graph->mesh) == 1)
        return true;
    Search s = {.plan = plan};
    int old_count = plan->graph->nodes.count;
    survey(&s);
    find_sites(&s);
    const int *renumbered = rewrite_scatters(&s);
    plan_count_users(plan);
    for (int i = 0; i < old_count; i++) plan->values[renumbered[i]].note = s.claimed[i] ? NULL : s.notes[i];
    FOR_EACH (found, s.found) {
        Site *site = plan->values[renumbered[found->collective]].site =
            arena_copy(plan->arena, &found->site, sizeof *site);
        FOR_EACH (part, found->nodes) plan->values[renumbered[*part]].site = site;
    }
    for (int i = 0; i < plan->graph->nodes.count; i++)
        if (plan_node(plan, i)->op == OP_ALL_REDUCE || plan_node(plan, i)->op == OP_REDUCE)
            choose_for_reduction(plan, i);
    return true;
}
