/* The top level of a graph file: its name, sizes, mesh and pipeline, and then its lists. */
#include "ir/format/reader.h"
#include "ir/sizes/sizing.h"
#include "lib/escape.h"
#include "lib/file.h"

#include <ctype.h>

static bool is_runtime_prefix(const char *name) { return !strcmp(name, "tcc") || !strncmp(name, "tcc_", 4); }

static void read_graph_name(Reader *reader, const Doc *root, const char *chosen) {
    Arena *arena = reader->graph->arena;
    const Doc flag = {.kind = DOC_STRING, .text = chosen}, *doc = chosen ? &flag : doc_get(root, "name");
    if (!doc) {
        const char *file = reader->diag->file && *reader->diag->file != '<' ? base_name(reader->diag->file) : "graph";
        const char *dot = strrchr(file, '.');
        const char *stem =
            identifier_stem(arena, dot && dot > file ? arena_printf(arena, "%.*s", (int)(dot - file), file) : file);
        bool usable = !isdigit((unsigned char)*stem) && !is_runtime_prefix(stem);
        reader->graph->name = usable ? stem : arena_printf(arena, "graph_%s", stem);
        return;
    }
    const char *name = reader->graph->name = read_name(reader, doc), *end = name;
    if (!name) return;
    while (isalnum((unsigned char)*end) || *end == '_') end++;
    if (*end || isdigit((unsigned char)*name))
        FAIL(doc, "the graph's name must be a C identifier, such as '%s%s'",
             isdigit((unsigned char)*name) ? "graph_" : "", identifier_stem(arena, name));
    else if (is_runtime_prefix(name))
        FAIL(doc, "the name '%s' would clash with the runtime's symbols; choose another", name);
}

static void override_size(Reader *reader, const char *flag, const Doc *name, const Doc *size) {
    bool axis_only = !strcmp(flag, "--mesh");
    int found = map_get_string(&reader->size_names, name->text);
    if (found != MAP_ABSENT && (!axis_only || reader->sizes.items[found].is_axis)) {
        reader->sizes.items[found].definition = size;
        return;
    }
    if (diag_is_full(reader->diag)) return;
    Suggestion near = {.arena = reader->scratch, .word = name->text};
    FOR_EACH (other, reader->sizes) {
        if (!axis_only || other->is_axis) suggest(&near, other->name);
    }
    FAIL(name, "%s: the graph has no %s '%.255s'%s", flag, axis_only ? "mesh axis" : "dim", name->text,
         suggestion_text(&near));
}

static void override_sizes(Reader *reader, const Doc *root, const ReadOptions *options) {
    const Doc *small = options->small ? doc_get(root, "x-small") : NULL;
    if (small && expect(reader, small, DOC_MAP, "'x-small'"))
        for (int i = 0; i < small->count; i++) override_size(reader, "x-small", doc_key(small, i), doc_value(small, i));
    FOR_EACH (given, options->overrides) {
        Doc *size = arena_new(reader->scratch, Doc);
        *size = (Doc){.kind = DOC_STRING, .text = given->size};
        override_size(reader, given->is_axis ? "--mesh" : "-D", &(Doc){.text = given->name}, size);
    }
}

static bool declare_axes(Reader *reader, const Doc *list) {
    static const char *const keys[] = {"name", "size", "balance", NULL};
    Mesh *mesh = &reader->graph->mesh;
    if (list->kind != DOC_LIST) return FAIL(list, "'mesh' is a list, since its order matters: [{name: tp, size: 8}]");
    if (list->count > MAX_AXES) return FAIL(list, "past the limit of %d mesh axes", MAX_AXES);
    for (int a = 0; a < list->count; a++) {
        const Doc *doc = &list->items[a];
        if (!expect(reader, doc, DOC_MAP, "a mesh axis") || !check_keys(reader, doc, keys, "a mesh axis")) continue;
        const char *name = read_name(reader, require(reader, doc, "name", "a mesh axis"));
        const Doc *size = require(reader, doc, "size", "a mesh axis");
        if (name && size && define_size(reader, doc_get(doc, "name"), size, true))
            mesh->axes[mesh->count++].name = name;
    }
    return mesh->count == list->count;
}

static bool size_axes(Reader *reader) {
    Mesh *mesh = &reader->graph->mesh;
    int64_t ranks = 1;
    for (int a = 0; a < mesh->count; a++) {
        const NamedSize *size = &reader->sizes.items[map_get_string(&reader->size_names, mesh->axes[a].name)];
        if (size->state != SIZE_KNOWN) return false;
        if (size->value < 1) return FAIL(size->definition, "the axis '%s' needs a size of at least 1", size->name);
        if (size->value > MAX_RANKS || (ranks *= size->value) > MAX_RANKS)
            return FAIL(size->definition, "past the limit of 65,536 ranks");
        mesh->axes[a].size = (int)size->value;
    }
    return true;
}

/* False if the mesh is unknown, so that nothing after it can be checked. */
static bool read_sizes(Reader *reader, const Doc *root, const ReadOptions *options) {
    const Doc *dims = doc_get(root, "dims"), *floats = doc_get(root, "floats"), *mesh = doc_get(root, "mesh");
    if (dims && !expect(reader, dims, DOC_MAP, "'dims'")) return false;
    for (int i = 0; dims && i < dims->count; i++)
        if (!is_ignored_key(doc_key(dims, i)->text)) define_size(reader, doc_key(dims, i), doc_value(dims, i), false);
    if (floats && !expect(reader, floats, DOC_MAP, "'floats'")) return false;
    for (int i = 0; floats && i < floats->count; i++)
        if (!is_ignored_key(doc_key(floats, i)->text) &&
            define_size(reader, doc_key(floats, i), doc_value(floats, i), false))
            reader->sizes.items[reader->sizes.count - 1].is_float = true;
    if (mesh && !declare_axes(reader, mesh)) return false;
    override_sizes(reader, root, options);
    read_buckets(reader);
    resolve_sizes(reader);
    resolve_floats(reader);
    return size_axes(reader);
}

static void read_balance(Reader *reader, const Doc *doc, Axis *axis) {
    static const char *const keys[] = {"input", NULL}, *const kinds[] = {"head_tail", NULL};
    if (doc->kind != DOC_MAP) {
        if (read_choice(reader, doc, kinds, "'balance'") == 0) axis->balance = BALANCE_HEAD_TAIL;
        return;
    }
    const Doc *name = check_keys(reader, doc, keys, "'balance'") ? require(reader, doc, "input", "'balance'") : NULL;
    int input = name ? find_value(reader, name) : BROKEN;
    if (input == BROKEN) return;
    const Port *port = &reader->graph->inputs.items[input];
    const DeclaredSharding *sharding = &port->sharding;
    if (port->dtype != DT_I32 || port->shape.rank != 1 || sharding->is_auto || sharding->dims[0].count ||
        sharding->partial.count) {
        FAIL(name, "the order '%s' must be a replicated i32 input of one dim", port->name);
        return;
    }
    axis->balance = BALANCE_INPUT;
    axis->balance_input = input;
}

static void read_pipeline(Reader *reader, const Doc *doc) {
    static const char *const keys[] = {"axis", "microbatches", "schedule", NULL}, *const schedules[] = {"1f1b", "gpipe",
                                                                                                        NULL};
    if (!expect(reader, doc, DOC_MAP, "'pipeline'") || !check_keys(reader, doc, keys, "'pipeline'")) return;
    if (reader->graph->manual) {
        FAIL(doc, "a pipeline needs global mode");
        return;
    }
    const Doc *axis = require(reader, doc, "axis", "'pipeline'");
    const Doc *count = require(reader, doc, "microbatches", "'pipeline'"), *schedule = doc_get(doc, "schedule");
    AxisList axes = {0};
    int64_t microbatches = 1;
    int which = schedule ? read_choice(reader, schedule, schedules, "'schedule'") : 0;
    if (!axis || !count || !expect(reader, axis, DOC_STRING, "the pipeline's axis") ||
        !read_axes(reader, axis, &(unsigned){0}, &axes) ||
        !read_bounded(reader, count, "'microbatches'", 1, MAX_RANKS, &microbatches))
        return;
    int stages = axes_size(&reader->graph->mesh, &axes);
    if (stages > MAX_STAGES)
        FAIL(axis, "%d stages are past the limit of 1,024", stages);
    else if (stages * microbatches > MAX_TURNS)
        FAIL(count, "%d stages of %d microbatches are past the limit of 2^20 in all", stages, (int)microbatches);
    reader->graph->pipeline = (Pipeline){true, which == 1, (unsigned char)axes.axes[0], (int)microbatches};
}

static void read_each(Reader *reader, const Doc *list, void (*read)(Reader *, const Doc *)) {
    for (int i = 0; list && i < list->count && !diag_is_full(reader->diag); i++) read(reader, &list->items[i]);
}

bool check_version(Reader *reader, const Doc *version) {
    int64_t number = 1;
    return !version ||
           (read_integer(reader, version, &number) &&
            (number == 1 || FAIL(version, "this tcc reads version 1 of the format, not %lld", (long long)number)));
}

static bool read_header(Reader *reader, const Doc *root, const ReadOptions *options) {
    static const char *const keys[] = {"version", "name",    "dims",   "mesh",   "mode",      "pipeline", "inputs",
                                       "nodes",   "outputs", "checks", "floats", "functions", "include",  NULL};
    static const char *const modes[] = {"global", "manual", NULL};
    if (root->kind != DOC_MAP) return FAIL(root, "a graph is an object with 'inputs', 'nodes' and 'outputs'");
    const Doc *version = doc_get(root, "version"), *mode = doc_get(root, "mode"), *pipeline = doc_get(root, "pipeline");
    if (!check_version(reader, version)) return false;
    bool known = check_keys(reader, root, keys, "the graph");
    read_graph_name(reader, root, options->name);
    int which = mode ? read_choice(reader, mode, modes, "'mode'") : 0;
    reader->graph->manual = which == 1;
    if (!known || which < 0 || !read_sizes(reader, root, options)) return false;
    if (pipeline) read_pipeline(reader, pipeline);
    return true;
}

static void read_body(Reader *reader, const Doc *header) {
    Graph *graph = reader->graph;
    const Doc *root = expand_graph(reader, header);
    if (!root) return;
    const Doc *inputs = doc_get(root, "inputs"), *nodes = doc_get(root, "nodes"), *mesh = doc_get(header, "mesh");
    const Doc *outputs = require(reader, root, "outputs", "a graph"), *checks = doc_get(root, "checks");
    if ((inputs && !expect(reader, inputs, DOC_LIST, "'inputs'")) ||
        (nodes && !expect(reader, nodes, DOC_LIST, "'nodes'")) ||
        (outputs && !expect(reader, outputs, DOC_LIST, "'outputs'")) ||
        (checks && !expect(reader, checks, DOC_LIST, "'checks'")))
        return;
    if (outputs && !outputs->count) FAIL(outputs, "a graph needs at least one output");
    graph->nodes.capacity = 1 + (inputs ? inputs->count : 0) + (nodes ? nodes->count : 0);
    graph->nodes.items = arena_array(graph->arena, Node, graph->nodes.capacity);
    read_each(reader, inputs, read_input); /* so input i is node i */
    reader->aliased = arena_array(reader->scratch, bool, graph->inputs.count);
    for (int a = 0; a < graph->mesh.count; a++) {
        const Doc *balance = doc_get(&mesh->items[a], "balance");
        if (balance) read_balance(reader, balance, &graph->mesh.axes[a]);
    }
    FOR_EACH (port, graph->inputs) check_balance(reader, &port->sharding, &port->shape);
    reader->nodes = nodes;
    read_each(reader, nodes, read_node);
    read_each(reader, outputs, read_output);
    read_each(reader, checks, read_check);
}

/* A document whose included files have been joined to it. */
struct GraphSource {
    const Doc *root;
    ReadOptions options;
};

static Reader new_reader(Arena *arena, Arena *scratch, const ReadOptions *options, Diag *diag) {
    Reader reader = {
        .scratch = scratch, .diag = diag, .graph = arena_new(arena, Graph), .needs_hints = options->needs_hints};
    reader.size_names = reader.values = reader.outputs = reader.formula_numbers = (Map){.arena = scratch};
    reader.graph->arena = arena;
    return reader;
}

static bool read_root(Reader *reader, const Doc *root, const ReadOptions *options) {
    int errors = reader->diag->errors;
    if (read_header(reader, root, options)) read_body(reader, root);
    return reader->diag->errors == errors;
}

Graph *reread(Arena *arena, const struct GraphSource *source, const int64_t *sizes, Diag *diag) {
    Arena scratch = {0};
    Reader reader = new_reader(arena, &scratch, &source->options, diag);
    reader.run_time_sizes = sizes;
    bool read = read_root(&reader, source->root, &source->options);
    arena_free(&scratch);
    return read ? reader.graph : NULL;
}

Graph *read_at_sizes(Arena *arena, const Graph *graph, const int64_t *sizes, Diag *diag) {
    return reread(arena, graph->sizing->source, sizes, diag);
}

/* Frees `scratch`, a child of the arena, unless the graph will be read again. */
static Graph *read_document(Arena *arena, Arena *scratch, const Doc *root, const ReadOptions *options, Diag *diag,
                            bool reads_files) {
    struct GraphSource source = {.options = options ? *options : (ReadOptions){0}};
    Reader reader = new_reader(arena, scratch, &source.options, diag);
    int errors = diag->errors;
    reader.reads_files = reads_files;
    bool read = root && (source.root = include_files(&reader, root)) &&
                read_root(&reader, source.root, &source.options) && diag->errors == errors;
    if (read && reader.sizing) {
        reader.sizing->source = arena_copy(arena, &source, sizeof source);
        return probe_graph(arena, reader.sizing, diag) ? reader.graph : NULL;
    }
    arena_free(scratch);
    return read ? reader.graph : NULL;
}

Graph *read_graph(Arena *arena, const char *text, size_t length, const ReadOptions *options, Diag *diag) {
    Arena *scratch = arena_child(arena);
    return read_document(arena, scratch, parse_document(scratch, text, length, diag), options, diag, false);
}

Graph *read_graph_file(Arena *arena, const char *path, const ReadOptions *options, Diag *diag) {
    Arena *scratch = arena_child(arena);
    return read_document(arena, scratch, load_document(scratch, path, diag), options, diag, true);
}

Graph *read_graph_document(Arena *arena, const Doc *root, const ReadOptions *options, Diag *diag) {
    return read_document(arena, arena_child(arena), root, options, diag, true);
}
