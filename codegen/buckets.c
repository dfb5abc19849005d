#include "codegen/buckets.h"

#include "codegen/report/memory.h"
#include "ir/rewrite/checks.h"

#include <string.h>

static int note_length(Arena *arena, Buckets *all, Length length) {
    if (!length_varies(all->sizing, &length)) return 0;
    FOR_EACH (known, all->lengths)
        if (length_equal(all->sizing, &known->length, &length)) return (int)(known - all->lengths.items) + 1;
    vec_push(arena, &all->lengths, (PortLength){length, 1});
    return all->lengths.count;
}

static bool find_lengths(Arena *arena, Buckets *all, Diag *diag) {
    const Sizing *sizing = all->sizing;
    all->lengths_of = arena_alloc(arena, (size_t)port_count(all->interface), sizeof *all->lengths_of);
    for (int i = 0; i < port_count(all->interface); i++) {
        const Port *port = port_at(sizing->probes[0], i);
        bool varies = false, is_dense = !port->has_strides;
        for (int p = 1; p < probe_count(sizing) && port->has_strides; p++)
            varies |= memcmp(port->strides, port_at(sizing->probes[p], i)->strides, sizeof port->strides) != 0;
        for (int d = 0; d < port->shape.rank; d++) {
            Length length = dim_length(sizing, sizing->probes, port->node, d);
            int which = note_length(arena, all, length);
            if (which > INT8_MAX || !fit_formula(sizing, &length, &(Formula){{0}}))
                return error_at(
                    diag, port->pos,
                    "dim %d of '%s' must be a sum of products of different sizes, and one of at most 127 such", d,
                    port->name);
            varies |= all->lengths_of[i][d] = (int8_t)which, is_dense &= port->layout[d] == d;
        }
        if (varies && !is_dense)
            return error_at(diag, port->pos, "'%s' has a size at run time, so it must be dense and row-major",
                            port->name);
        if (!strcmp(port->name, SIZES_INPUT))
            return error_at(diag, port->pos, "with buckets, the name '%s' is taken", port->name);
    }
    return true;
}

static bool is_open(const Port *port) { return port->sharding.is_auto || port->sharding.auto_axes.count; }

/* Every port cuts a length into the same parts, or not at all. What only the planner chose gives way. */
static bool count_parts(Buckets *all, const Graph *declared, bool of_chosen, Diag *diag) {
    const Mesh *mesh = &all->interface->mesh;
    for (int i = 0; i < port_count(all->interface); i++) {
        Port *port = port_at(all->interface, i);
        for (int d = 0; d < port->shape.rank && (!of_chosen || is_open(port_at(declared, i))); d++) {
            AxisList *axes = &port->sharding.dims[d];
            int parts = axes_size(mesh, axes),
                *known = all->lengths_of[i][d] ? &all->lengths.items[all->lengths_of[i][d] - 1].parts : NULL;
            if (!known || parts == 1) continue;
            if ((*known == 1 || *known == parts) && !mesh->axes[axes->axes[0]].balance)
                *known = parts;
            else if (of_chosen)
                *axes = port_at(declared, i)->sharding.dims[d];
            else
                return error_at(diag, port->pos,
                                "dim %d of '%s' has a size at run time, so it takes no balance, and must be cut into "
                                "as many blocks as in every other input and output that shards it",
                                d, port->name);
        }
    }
    return true;
}

/* A bucket's graph has the interface's ports, and the sizes as one more input after the others. */
static Port *bucket_port(const Buckets *all, const Graph *bucket, int port) {
    return port_at(bucket, port + (port >= all->interface->inputs.count));
}

static Plan *compile_bucket(Arena *arena, const Buckets *all, const Graph *const *probes, const Bucket *bucket,
                            const CompileOptions *options, Diag *diag) {
    PassContext context = {arena, diag, .target = options->target};
    Graph *graph = bucket_graph(&context, all->sizing, probes, &all->lengths, bucket);
    for (int i = 0; graph && i < port_count(all->interface); i++)
        bucket_port(all, graph, i)->sharding = port_at(all->interface, i)->sharding;
    Plan *plan = graph ? compile(arena, graph, options, diag) : NULL;
    if (graph && !plan)
        note_at(diag, all->sizing->sizes->pos, "in the bucket %s", sizes_text(arena, all->sizing, bucket->most));
    return plan;
}

static bool keeps_interface(const Plan *plan) {
    const Buckets *all = plan->buckets;
    for (int i = 0; i < port_count(all->interface); i++)
        if (!shardings_equal(&bucket_port(all, plan->spmd, i)->sharding, &port_at(all->interface, i)->sharding))
            return false;
    return true;
}

static void list_buckets(Arena *arena, Buckets *all) {
    int count = 1;
    for (int s = 0; s < all->sizing->count; s++) count *= all->sizing->sizes[s].buckets.count;
    for (int i = 0; i < count; i++) {
        Bucket bucket = {{0}, {0}};
        for (int s = all->sizing->count - 1, rest = i; s >= 0; rest /= all->sizing->sizes[s--].buckets.count) {
            const RunTimeSize *size = &all->sizing->sizes[s];
            int own = rest % size->buckets.count;
            bucket.least[s] = own ? size->buckets.items[own - 1] + 1 : size->least,
            bucket.most[s] = size->buckets.items[own];
        }
        vec_push(arena, &all->plans, (BucketPlan){bucket, NULL});
    }
}

Plan *compile_buckets(Arena *arena, const Graph *graph, const CompileOptions *given, Diag *diag) {
    Buckets *all = arena_new(arena, Buckets);
    CompileOptions options = *given;
    PassContext context = {arena, diag, options.target, .without_calls = options.without_calls};
    const Graph *probes[MAX_PROBES];
    all->sizing = graph->sizing, all->interface = graph_like(arena, graph), options.is_decomposed = true;
    for (int p = 0; p < probe_count(all->sizing); p++)
        if (!(probes[p] = decompose(&context, reduce_checks(&context, all->sizing->probes[p])))) return NULL;
    if (!find_lengths(arena, all, diag) || !count_parts(all, graph, false, diag)) return NULL;
    list_buckets(arena, all);
    BucketPlan *largest = &all->plans.items[all->plans.count - 1];
    bool has_choices = false;
    for (int i = 0; i < port_count(graph); i++) has_choices |= is_open(port_at(graph, i));
    if (has_choices) { /* the largest bucket makes them for all */
        const Plan *chooser = compile_bucket(arena, all, probes, &largest->bucket, &options, diag);
        if (!chooser) return NULL;
        for (int i = 0; i < port_count(graph); i++)
            port_at(all->interface, i)->sharding = bucket_port(all, chooser->spmd, i)->sharding;
        count_parts(all, graph, true, diag);
    }
    FOR_EACH (each, all->plans) {
        if (!(each->plan = compile_bucket(arena, all, probes, &each->bucket, &options, diag))) return NULL;
        each->plan->buckets = all;
        if (!keeps_interface(each->plan))
            return error_at(diag, all->sizing->sizes->pos,
                            "internal error: the buckets do not shard their arguments alike"),
                   NULL;
    }
    return largest->plan;
}

int64_t staged_bytes(const Plan *plan, int port) {
    const Buckets *all = plan->buckets;
    bool varies = false;
    for (int d = 0; d < MAX_FILE_DIMS; d++) varies |= all->lengths_of[port][d];
    return varies ? port_block_bytes(plan->graph, bucket_port(all, plan->graph, port)) : 0;
}

int bucket_count(const Plan *plan) { return plan->buckets ? plan->buckets->plans.count : 0; }

const Plan *bucket_at(const Plan *plan, int index, const int64_t **least, const int64_t **most) {
    const BucketPlan *each = &plan->buckets->plans.items[index];
    *least = each->bucket.least, *most = each->bucket.most;
    return each->plan;
}
