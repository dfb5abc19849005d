/* `dims: {T: {buckets: [...]}}`, and the probes that show what depends on such a dim. */
#include "ir/format/reader.h"
#include "ir/sizes/sizing.h"

/* So that no probe has a dim of 1, where ops take short cuts; the first allows for dims such as T - 2. */
enum { ROOMY_CORNER = 6, LEAST_CORNER = 4 };

static bool read_bucket_list(Reader *reader, const Doc *doc, RunTimeSize *size) {
    static const char *const keys[] = {"buckets", NULL};
    const Doc *list =
        check_keys(reader, doc, keys, "a dim") ? require(reader, doc, "buckets", "a dim that is an object") : NULL;
    if (!list || !expect(reader, list, DOC_LIST, "'buckets'")) return false;
    if (!list->count || list->count > MAX_BUCKETS) return FAIL(list, "a dim has from 1 to 64 buckets");
    for (int i = 0; i < list->count; i++) {
        const Doc *bucket = &list->items[i];
        int64_t least = i ? largest_size(size) + 1 : 1;
        if (bucket->kind != DOC_INTEGER || bucket->integer < least || bucket->integer > INT32_MAX / 2)
            return FAIL(bucket, "buckets are plain integers from 1 to 2^30, in rising order");
        vec_push(reader->graph->arena, &size->buckets, bucket->integer);
    }
    return true;
}

void read_buckets(Reader *reader) {
    Sizing *sizing = arena_new(reader->graph->arena, Sizing);
    int64_t buckets = 1;
    FOR_EACH (named, reader->sizes) {
        const Doc *doc = named->definition;
        if (doc->kind != DOC_MAP || named->is_axis || named->is_float) continue;
        RunTimeSize size = {arena_strdup(reader->graph->arena, named->name), 1, .pos = doc->pos};
        named->state = SIZE_BROKEN;
        if (!read_bucket_list(reader, doc, &size)) continue;
        if (reader->graph->manual)
            FAIL(doc, "buckets need global mode");
        else if (sizing->count == MAX_RUN_TIME_SIZES || (buckets *= size.buckets.count) > MAX_BUCKETS)
            FAIL(doc, "past the limit of 4 dims with buckets, and of 64 combinations of them");
        else {
            named->state = SIZE_KNOWN, named->varies = true;
            named->value = reader->run_time_sizes ? reader->run_time_sizes[sizing->count] : largest_size(&size);
            sizing->sizes[sizing->count++] = size;
        }
    }
    if (sizing->count && !reader->run_time_sizes) reader->graph->sizing = reader->sizing = sizing;
}

/* The reader leaves out a broadcast that changes nothing. */
static int next_node(const Graph *graph, int node) {
    while (node < graph->nodes.count && graph_node(graph, node)->op == OP_EXPAND) node++;
    return node;
}

/* What may follow the sizes in a node: its dims, and then a slice's start or an integer constant. */
static double quantity(const Node *node, int which) {
    if (which < node->shape.rank) return (double)node->shape.dims[which];
    if (node->op == OP_SLICE) return (double)node->attrs->start;
    return node->op == OP_CONSTANT && !dtype_is_float(node->dtype) ? (double)node->attrs->value.i : 0;
}

static bool is_foretold(const Sizing *sizing, const Graph *graph, const int64_t *sizes) {
    int own = next_node(graph, 0), probed = next_node(sizing->probes[0], 0);
    for (; own < graph->nodes.count && probed < sizing->probes[0]->nodes.count;
         own = next_node(graph, own + 1), probed = next_node(sizing->probes[0], probed + 1)) {
        const Node *node = graph_node(graph, own), *like = graph_node(sizing->probes[0], probed);
        if (node->op != like->op || node->shape.rank != like->shape.rank) return false;
        for (int q = 0; q <= node->shape.rank; q++) {
            Length length = {{0}};
            for (int p = 0; p < probe_count(sizing); p++)
                length.at[p] = quantity(graph_node(sizing->probes[p], probed), q);
            Formula formula;
            if (fit_formula(sizing, &length, &formula) && formula_at(sizing, &formula, sizes) != quantity(node, q))
                return false;
        }
    }
    return own == graph->nodes.count && probed == sizing->probes[0]->nodes.count;
}

static bool holds_at(const Sizing *sizing, const Diag *diag, const int64_t *sizes) {
    Arena arena = {0};
    Diag unheard = *diag;
    unheard.messages = (Text){.arena = &arena};
    const Graph *graph = reread(&arena, sizing->source, sizes, &unheard);
    bool holds = graph && is_foretold(sizing, graph, sizes);
    arena_free(&arena);
    return holds;
}

/* With the earlier sizes at their least and their largest, the later at their largest, and so anywhere between. */
static bool holds_with(const Sizing *sizing, const Diag *diag, int which, int64_t size) {
    bool holds = true;
    for (int corner = 0; corner < 1 << which && holds; corner++) {
        int64_t sizes[MAX_RUN_TIME_SIZES];
        for (int s = 0; s < sizing->count; s++)
            sizes[s] = s == which ? size : corner >> s & 1 ? sizing->sizes[s].least : largest_size(&sizing->sizes[s]);
        holds = holds_at(sizing, diag, sizes);
    }
    return holds;
}

/* A slice, for one, may be empty or cut short at small sizes. */
static bool find_least_size(Sizing *sizing, int which, Diag *diag) {
    RunTimeSize *size = &sizing->sizes[which];
    int64_t failing = 0, holding = largest_size(size);
    if (!which && !holds_with(sizing, diag, which, holding))
        return error_at(diag, size->pos, "the graph's shapes do not follow '%s' evenly, near %lld", size->name,
                        (long long)holding);
    while (failing + 1 < holding) {
        int64_t tried = min64(2 * failing + 1, (failing + holding + 1) / 2);
        *(holds_with(sizing, diag, which, tried) ? &holding : &failing) = tried;
    }
    size->least = holding;
    return holding <= size->buckets.items[0] || error_at(diag, size->pos,
                                                         "this graph needs '%s' to be at least %lld, which its first "
                                                         "bucket is not; a slice may be empty or cut short",
                                                         size->name, (long long)holding);
}

static bool probe_from(Arena *arena, Sizing *sizing, int64_t least_corner, Diag *diag) {
    /* Ops also take short cuts where two sizes happen to be equal, as the largest and a table's length often are. */
    for (int s = 0; s < sizing->count; s++)
        sizing->corner[s] = max64(largest_size(&sizing->sizes[s]) - 1 - 3 * (int64_t)s, least_corner);
    for (int p = 0; p < probe_count(sizing); p++) {
        int64_t sizes[MAX_RUN_TIME_SIZES];
        probe_sizes(sizing, p, sizes);
        sizing->probes[p] = reread(arena, sizing->source, sizes, diag);
        if (sizing->probes[p] && sizing->probes[p]->nodes.count == sizing->probes[0]->nodes.count) continue;
        if (sizing->probes[p])
            return error_at(diag, sizing->sizes->pos, "the number of nodes cannot depend on a dim with buckets");
        note_at(diag, sizing->sizes->pos, "that is with %s; a dim with buckets may have any size",
                sizes_text(arena, sizing, sizes));
        return false;
    }
    for (int s = 0; s < sizing->count; s++)
        if (!find_least_size(sizing, s, diag)) return false;
    return true;
}

/* Roomy probes lie beyond a small last bucket, where they may not fit a cache of that size. */
bool probe_graph(Arena *arena, Sizing *sizing, Diag *diag) {
    Diag unheard = *diag;
    unheard.messages = (Text){.arena = arena};
    bool is_small = false;
    for (int s = 0; s < sizing->count; s++) is_small |= largest_size(&sizing->sizes[s]) < ROOMY_CORNER;
    if (!is_small) return probe_from(arena, sizing, ROOMY_CORNER, diag);
    return probe_from(arena, sizing, ROOMY_CORNER, &unheard) || probe_from(arena, sizing, LEAST_CORNER, diag);
}
