/* Inputs, outputs and checks, and the shardings that nodes may carry too. */
#include "ir/format/reader.h"

#include <math.h>

bool read_sharding(Reader *reader, const Doc *map, int rank, DeclaredSharding *sharding) {
    const Graph *graph = reader->graph;
    const Doc *dims = doc_get(map, "sharding"), *partial = doc_get(map, "partial"), *open = doc_get(map, "auto_axes");
    unsigned used = 0;
    sharding->pos = (dims ? dims : partial ? partial : open ? open : map)->pos;
    sharding->is_auto = doc_is(dims, "auto");
    if (dims && sharding->is_auto) {
        if (graph->manual) return FAIL(dims, "'auto' needs global mode: in manual mode nothing is propagated");
    } else if (dims) {
        if (dims->kind != DOC_LIST || dims->count != rank)
            return FAIL(dims, "a sharding is 'auto' or a list with one entry for each dim, %d here", rank);
        for (int d = 0; d < rank; d++)
            if (!read_axes(reader, &dims->items[d], &used, &sharding->dims[d])) return false;
    }
    if (partial && !read_axes(reader, partial, &used, &sharding->partial)) return false;
    if (open && graph->manual) return FAIL(open, "'auto_axes' needs global mode: in manual mode nothing is propagated");
    if (open && sharding->is_auto) return FAIL(open, "give 'auto_axes' or the sharding 'auto', not both");
    if (open && !read_axes(reader, open, &used, &sharding->auto_axes)) return false;
    if (!graph->pipeline.enabled || !(used >> graph->pipeline.axis & 1)) return true;
    return error_at(reader->diag, sharding->pos, "'%s' is the pipeline's axis, which no sharding may name",
                    graph->mesh.axes[graph->pipeline.axis].name);
}

bool check_balance(Reader *reader, const DeclaredSharding *sharding, const Shape *shape) {
    const Graph *graph = reader->graph;
    for (int d = 0; d < shape->rank; d++) {
        if (sharding->dims[d].count != 1) continue;
        const Axis *axis = &graph->mesh.axes[sharding->dims[d].axes[0]];
        long long size = shape->dims[d];
        if (axis->balance == BALANCE_HEAD_TAIL && size % (2LL * axis->size))
            return error_at(reader->diag, sharding->pos,
                            "head_tail on '%s' cannot cut dim %d, of %lld, into %d equal chunks", axis->name, d, size,
                            2 * axis->size);
        const Port *order = axis->balance == BALANCE_INPUT ? &graph->inputs.items[axis->balance_input] : NULL;
        if (order && order->shape.dims[0] != size)
            return error_at(reader->diag, sharding->pos, "'%s' orders %lld positions on '%s', but dim %d has %lld",
                            order->name, (long long)order->shape.dims[0], axis->name, d, size);
    }
    return true;
}

static bool read_strides(Reader *reader, const Doc *doc, Port *port) {
    if (doc->kind != DOC_LIST || doc->count != port->shape.rank)
        return FAIL(doc, "'strides' is a list with one entry for each dim, %d here", port->shape.rank);
    Shape local = port_local_shape(&reader->graph->mesh, port);
    double span = 1;
    for (int d = 0; d < doc->count; d++) {
        if (!read_bounded(reader, &doc->items[d], "a stride", 0, MAX_ELEMENTS, &port->strides[d])) return false;
        span += (double)(local.dims[d] - 1) * (double)port->strides[d];
    }
    port->has_strides = true;
    for (int i = 1; i < doc->count; i++) /* the layout that the strides are nearest to */
        for (int j = i; j && port->strides[port->layout[j - 1]] < port->strides[port->layout[j]]; j--) {
            int8_t outer = port->layout[j];
            port->layout[j] = port->layout[j - 1];
            port->layout[j - 1] = outer;
        }
    return span <= (double)MAX_ELEMENTS || FAIL(doc, "these strides span more than the limit of 2^40 elements");
}

/* Sharding, partial, layout and strides. */
static bool read_placement(Reader *reader, const Doc *doc, Port *port) {
    const Doc *layout = doc_get(doc, "layout"), *strides = doc_get(doc, "strides");
    int rank = port->shape.rank;
    for (int d = 0; d < rank; d++) port->layout[d] = (int8_t)d;
    if (!read_sharding(reader, doc, rank, &port->sharding)) return false;
    if (port->sharding.partial.count && !(NUMBERS >> port->dtype & 1))
        return FAIL(doc_get(doc, "partial"), "a value of %s cannot be partial, since it cannot be added",
                    dtype_name(port->dtype));
    if (layout && strides) return FAIL(strides, "give 'layout' or 'strides', not both");
    if (strides && (port->sharding.is_auto || port->sharding.auto_axes.count))
        return FAIL(strides, "'strides' describe a rank's block, which 'auto' leaves open");
    if (strides) return read_strides(reader, strides, port);
    int count = layout ? read_dims(reader, layout, rank, port->layout) : rank;
    return count == rank || (count >= 0 && FAIL(layout, "'layout' must list all %d dims, outermost first", rank));
}

static bool read_microbatch_dim(Reader *reader, const Doc *doc, Port *port) {
    const Graph *graph = reader->graph;
    int dim = 0;
    if (!read_dim(reader, doc, port->shape.rank, &dim)) return false;
    if (!graph->pipeline.enabled) return true;
    port->microbatch_dim = dim;
    long long block = port_local_shape(&graph->mesh, port).dims[dim];
    if (block % graph->pipeline.microbatches == 0) return true;
    return FAIL(doc, "a rank's %lld of dim %d cannot be cut into %d equal microbatches", block, dim,
                graph->pipeline.microbatches);
}

static bool read_range(Reader *reader, const Doc *range, Dtype dtype, InputHints *hints) {
    if (range->kind != DOC_LIST || range->count != 2) return FAIL(range, "'x-range' is a list of two: [low, high]");
    if (!read_any_float(reader, &range->items[0], &hints->low) ||
        !read_any_float(reader, &range->items[1], &hints->high))
        return false;
    if (!isfinite(hints->high - hints->low)) return FAIL(range, "'x-range' must be finite");
    if (hints->low > hints->high) return FAIL(range, "'x-range' has its low end first");
    if (!dtype_is_float(dtype) && (hints->low != floor(hints->low) || hints->high != floor(hints->high)))
        return FAIL(range, "the 'x-range' of %s needs whole numbers", dtype_name(dtype));
    return hints->has_range = true;
}

static bool read_hints(Reader *reader, const Doc *doc, Dtype dtype, InputHints *hints) {
    const Doc *range = doc_get(doc, "x-range"), *values = doc_get(doc, "x-values");
    if (!read_bool(reader, doc_get(doc, "x-sorted"), "'x-sorted'", &hints->sorted)) return false;
    if (!read_bool(reader, doc_get(doc, "x-unused"), "'x-unused'", &hints->unused)) return false;
    if (range && !read_range(reader, range, dtype, hints)) return false;
    if (!values) return true;
    if (values->kind != DOC_LIST || !values->count) return FAIL(values, "'x-values' is a list of one or more values");
    Scalar *choices = arena_array(reader->graph->arena, Scalar, values->count);
    hints->values = choices;
    hints->value_count = values->count;
    for (int i = 0; i < values->count; i++)
        if (!read_scalar(reader, &values->items[i], dtype, &choices[i])) return false;
    return true;
}

/* Keys that begin with x- are free for any use, so one that is no hint is an error only where hints are needed. */
static InputHints hints_of(Reader *reader, const Doc *doc, Dtype dtype) {
    Diag *diag = reader->diag, unheard = {.errors = MAX_ERRORS + 1};
    InputHints hints = {0};
    if (!reader->needs_hints) reader->diag = &unheard;
    bool valid = read_hints(reader, doc, dtype, &hints);
    reader->diag = diag;
    return valid ? hints : (InputHints){0};
}

static int add_input(Reader *reader, const Doc *doc) {
    static const char *const keys[] = {"name",      "dtype",  "shape",   "sharding",       "partial",
                                       "auto_axes", "layout", "strides", "microbatch_dim", NULL};
    Graph *graph = reader->graph;
    if (!check_keys(reader, doc, keys, "an input")) return BROKEN;
    Port port = {.alias = -1, .microbatch_dim = -1, .pos = doc->pos};
    port.name = read_name(reader, require(reader, doc, "name", "an input"));
    const Doc *dtype = require(reader, doc, "dtype", "an input");
    bool typed = dtype && read_dtype(reader, dtype, &port.dtype);
    const Doc *shape = require(reader, doc, "shape", "an input"), *cut = doc_get(doc, "microbatch_dim");
    if (!shape || !read_shape(reader, shape, MAX_FILE_DIMS, NULL, &port.shape) || !typed || !port.name) return BROKEN;
    if (!read_placement(reader, doc, &port) || (cut && !read_microbatch_dim(reader, cut, &port))) {
        if (graph->manual) return BROKEN;
        port.sharding = (DeclaredSharding){0}; /* the type is sound, so its users can still be checked */
    }
    port.hints = hints_of(reader, doc, port.dtype);
    Shape seen = graph->manual ? port_local_shape(&graph->mesh, &port) : port.shape;
    port.node = graph_add(
        graph, (Node){.op = OP_INPUT, .dtype = port.dtype, .shape = seen, .name = port.name, .pos = port.pos});
    vec_push(graph->arena, &graph->inputs, port);
    return port.node;
}

void read_input(Reader *reader, const Doc *doc) {
    if (expect(reader, doc, DOC_MAP, "an input")) define_value(reader, doc_get(doc, "name"), add_input(reader, doc));
}

static bool overlaps_itself(const Mesh *mesh, const Port *port) {
    Shape local = port_local_shape(mesh, port);
    int64_t span = 1;
    for (int i = local.rank - 1; i >= 0 && port->has_strides; i--) {
        int64_t size = local.dims[port->layout[i]], stride = port->strides[port->layout[i]];
        if (size > 1 && stride < span) return true;
        span += (size - 1) * stride;
    }
    return false;
}

static const char *placement_difference(const Port *a, const Port *b) {
    if (!shardings_equal(&a->sharding, &b->sharding)) return "sharding";
    return memcmp(a->layout, b->layout, sizeof a->layout) ? "layout" : NULL;
}

/* An aliased output takes from its input whatever it does not state, and the input takes what it left `auto`. */
static bool share_placement(Reader *reader, const Doc *doc, const Doc *alias, Port *output) {
    int node = find_value(reader, alias);
    if (node == BROKEN) return false;
    if (graph_node(reader->graph, node)->op != OP_INPUT) return FAIL(alias, "'%s' is not an input", alias->text);
    Port *input = &reader->graph->inputs.items[node];
    if (reader->aliased[node]) return FAIL(alias, "another output already goes into '%s'", alias->text);
    reader->aliased[node] = true;
    output->alias = node;
    if (output->sharding.is_auto || (!doc_get(doc, "sharding") && !doc_get(doc, "partial")))
        output->sharding = input->sharding;
    if (input->sharding.is_auto) input->sharding = output->sharding;
    output->sharding.auto_axes = input->sharding.auto_axes;
    if (!doc_get(doc, "layout")) memcpy(output->layout, input->layout, sizeof output->layout);
    output->has_strides = input->has_strides;
    memcpy(output->strides, input->strides, sizeof output->strides);
    if (overlaps_itself(&reader->graph->mesh, input))
        return FAIL(alias, "the strides of '%s' overlap, so it cannot be written", input->name);
    const char *differs = input->shape.rank == output->shape.rank ? placement_difference(input, output) : NULL;
    return !differs || FAIL(alias, "'%s' and its alias '%s' must have the same %s", output->name, input->name, differs);
}

static bool read_like(Reader *reader, const Doc *doc, const Doc *like, Port *output) {
    if (doc_get(doc, "sharding") || doc_get(doc, "partial") || doc_get(doc, "alias"))
        return FAIL(like, "'like' takes the place of 'sharding', 'partial' and 'alias'");
    int node = find_value(reader, like);
    if (node == BROKEN) return false;
    const Node *input = graph_node(reader->graph, node);
    if (input->op != OP_INPUT) return FAIL(like, "'%s' is not an input", like->text);
    if (!shape_equal(&input->shape, &output->shape))
        return FAIL(like, "'%s' is %s, and so cannot be sharded like '%s', which is %s", output->name,
                    shape_text(reader->scratch, &output->shape), like->text,
                    shape_text(reader->scratch, &input->shape));
    output->like = node + 1;
    output->sharding = reader->graph->inputs.items[node].sharding;
    output->sharding.partial = (AxisList){0};
    return true;
}

static bool read_global_shape(Reader *reader, const Doc *stated, Port *port) {
    const Graph *graph = reader->graph;
    const Shape *value = &graph_node(graph, port->node)->shape;
    if (!stated) {
        for (int d = 0; d < value->rank && graph->manual; d++)
            port->shape.dims[d] *= axes_size(&graph->mesh, &port->sharding.dims[d]);
        return check_elements(reader, port->pos, &port->shape, MAX_FILE_DIMS);
    }
    if (!read_shape(reader, stated, MAX_FILE_DIMS, NULL, &port->shape)) return false;
    Shape local = graph->manual ? port_local_shape(&graph->mesh, port) : port->shape;
    if (shape_equal(&local, value)) return true;
    return FAIL(stated, "this shape needs a value of %s, but '%s' is %s", shape_text(reader->scratch, &local),
                port->name, shape_text(reader->scratch, value));
}

static bool check_alias_type(Reader *reader, const Doc *alias, const Port *output) {
    const Port *input = &reader->graph->inputs.items[output->alias];
    if (input->dtype == output->dtype && shape_equal(&input->shape, &output->shape)) return true;
    FAIL(alias, "'%s' (%s%s) cannot go into '%s' (%s%s)", output->name, dtype_name(output->dtype),
         shape_text(reader->scratch, &output->shape), input->name, dtype_name(input->dtype),
         shape_text(reader->scratch, &input->shape));
    note_at(reader->diag, input->pos, "'%s' is declared here", input->name);
    return false;
}

void read_output(Reader *reader, const Doc *doc) {
    static const char *const keys[] = {"name",  "value", "sharding", "partial", "layout",
                                       "alias", "like",  "shape",    NULL};
    Graph *graph = reader->graph;
    const Doc bare = {.kind = DOC_MAP, .pos = doc->pos}, *name = doc;
    if (doc->kind != DOC_MAP)
        doc = &bare;
    else if (check_keys(reader, doc, keys, "an output"))
        name = require(reader, doc, "name", "an output");
    else
        return;
    Port port = {.name = read_name(reader, name), .alias = -1, .microbatch_dim = -1, .pos = doc->pos};
    if (!port.name) return;
    int *seen = map_slot_string(&reader->outputs, port.name);
    if (*seen != MAP_ABSENT) FAIL(name, "two outputs are called '%s'; rename one, and give it 'value'", port.name);
    *seen = 1;
    const Doc *value = doc_get(doc, "value"), *alias = doc_get(doc, "alias"), *like = doc_get(doc, "like");
    if ((port.node = find_value(reader, value ? value : name)) == BROKEN) return;
    port.dtype = graph_node(graph, port.node)->dtype;
    port.shape = graph_node(graph, port.node)->shape;
    if (check_elements(reader, port.pos, &port.shape, MAX_FILE_DIMS) && read_placement(reader, doc, &port) &&
        (!like || read_like(reader, doc, like, &port)) && (!alias || share_placement(reader, doc, alias, &port)) &&
        read_global_shape(reader, doc_get(doc, "shape"), &port) && (!alias || check_alias_type(reader, alias, &port)) &&
        check_balance(reader, &port.sharding, &port.shape))
        vec_push(graph->arena, &graph->outputs, port);
}

void read_check(Reader *reader, const Doc *doc) {
    static const char *const keys[] = {"name", "message", NULL};
    Graph *graph = reader->graph;
    if (!expect(reader, doc, DOC_MAP, "a check") || !check_keys(reader, doc, keys, "a check")) return;
    const Doc *name = require(reader, doc, "name", "a check"), *message = require(reader, doc, "message", "a check");
    int node = name ? find_value(reader, name) : BROKEN;
    if (!message || !expect(reader, message, DOC_STRING, "a message") || node == BROKEN) return;
    Dtype dtype = graph_node(graph, node)->dtype;
    if (dtype != DT_BOOL)
        FAIL(name, "a check needs a bool, but '%s' is %s", name->text, dtype_name(dtype));
    else if (!*message->text || strlen(message->text) > MAX_MESSAGE_BYTES)
        FAIL(message, "a message has 1 to 1,024 bytes");
    else
        vec_push(graph->arena, &graph->checks,
                 (Port){.node = node, .message = arena_strdup(graph->arena, message->text), .pos = doc->pos});
}
