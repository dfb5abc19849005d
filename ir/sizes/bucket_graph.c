#include "ir/sizes/padded.h"

#include <string.h>

static bool check_structure(PassContext *context, const Sizing *sizing, const Graph *const *probes) {
    for (const Graph *const *probe = probes + 1; probe < probes + probe_count(sizing); probe++)
        for (int i = 0; i < max64(probes[0]->nodes.count, (*probe)->nodes.count); i++) {
            const Node *a = graph_node(probes[0], (int)min64(i, probes[0]->nodes.count - 1));
            const Node *b = i < min64(probes[0]->nodes.count, (*probe)->nodes.count) ? graph_node(*probe, i) : NULL;
            if (!b || a->op != b->op || a->dtype != b->dtype || a->shape.rank != b->shape.rank ||
                a->arg_count != b->arg_count ||
                (a->arg_count && memcmp(a->args, b->args, sizeof(int) * (size_t)a->arg_count) != 0))
                return error_at(context->diag, a->pos,
                                "from '%s' on, which nodes the graph has depends on a size that is given at run time",
                                a->name);
        }
    return true;
}

static void add_inputs(Padder *p) {
    const Graph *graph = p->probes[0];
    FOR_EACH (port, p->b.graph->inputs) {
        Node input = *graph_node(graph, port->node);
        Padded *value = &p->values[port->node];
        for (int d = 0; d < input.shape.rank; d++) {
            Length length = dim_length(p->sizing, p->probes, port->node, d);
            input.shape.dims[d] = port->shape.dims[d] = (value->dims[d] = usual_dim(p, &length))->padded;
        }
        value->node = port->node = graph_add(p->b.graph, input);
    }
    Port sizes = {SIZES_INPUT, .dtype = DT_I32,      SHAPE(p->sizing->count),
                  .alias = -1, .microbatch_dim = -1, .pos = p->sizing->sizes->pos};
    p->b.origin = (Node){.name = sizes.name, .pos = sizes.pos};
    p->sizes = sizes.node = build_node(&p->b, OP_INPUT, DT_I32, sizes.shape, 0, NULL, NULL);
    vec_push(p->b.graph->arena, &p->b.graph->inputs, sizes);
}

static void settle_output(Padder *p, const PortLengths *ports, Port *port) {
    Padded value = p->values[port->node];
    p->b.origin = *graph_node(p->probes[0], port->node);
    for (int d = 0; d < port->shape.rank; d++) {
        FOR_EACH (known, *ports) {
            if (!length_equal(p->sizing, &known->length, &value.dims[d]->length)) continue;
            const PaddedDim *wanted = simple_dim(p, &known->length, known->parts);
            if (!padded_alike(p, value.dims[d], wanted))
                value.node = laid_out_as(p, &value, d, wanted, NO_NODE, NO_NODE);
        }
    }
    port->node = value.node, port->shape = shape_of(&p->b, value.node);
}

Graph *bucket_graph(PassContext *context, const Sizing *sizing, const Graph *const *probes, const PortLengths *ports,
                    const Bucket *bucket) {
    if (!check_structure(context, sizing, probes)) return NULL;
    Arena scratch = {0};
    const Graph *graph = probes[0];
    Padder p = {build_begin(context->arena, graph),
                &scratch,
                context->diag,
                sizing,
                probes,
                bucket,
                .values = arena_array(&scratch, Padded, graph->nodes.count)};
    p.b.graph->sizing = NULL;
    FOR_EACH (known, *ports) make_usual(&p, simple_dim(&p, &known->length, known->parts));
    add_inputs(&p);
    bool done = true;
    for (int i = 0; i < graph->nodes.count && done; i++) done = graph_node(graph, i)->op == OP_INPUT || pad_node(&p, i);
    for (int i = 0; i < graph->outputs.count && done; i++) settle_output(&p, ports, &p.b.graph->outputs.items[i]);
    arena_free(&scratch);
    return done ? p.b.graph : NULL;
}
