/* The small values of the format: keys, names, numbers, dtypes, shapes, dims and axes. */
#include "ir/format/reader.h"
#include "lib/escape.h"

#include <math.h>
#include <strings.h>

bool expect(Reader *reader, const Doc *doc, DocKind kind, const char *what) {
    if (doc->kind == kind) return true;
    const char *wanted = kind == DOC_MAP    ? "an object"
                         : kind == DOC_LIST ? "a list"
                         : kind == DOC_BOOL ? "true or false"
                                            : "text";
    return FAIL(doc, "%s must be %s, not %s%s", what, wanted, doc_describe(reader->scratch, doc),
                kind == DOC_STRING && doc->text && *doc->text ? "; put it in quotes" : "");
}

bool is_among(const char *word, const char *const *words) {
    while (*words && strcmp(*words, word) != 0) words++;
    return *words;
}

const Doc *require(Reader *reader, const Doc *map, const char *key, const char *what) {
    const Doc *value = doc_get(map, key);
    if (!value) FAIL(map, "%s needs '%s'", what, key);
    return value;
}

bool is_ignored_key(const char *key) { return !strcmp(key, "doc") || !strncmp(key, "x-", 2) || *key == '$'; }

bool check_keys(Reader *reader, const Doc *map, const char *const *keys, const char *what) {
    bool known = true;
    for (int i = 0; i < map->count && !diag_is_full(reader->diag); i++) {
        const Doc *key = doc_key(map, i);
        if (is_among(key->text, keys) || is_ignored_key(key->text)) continue;
        Suggestion near = {.arena = reader->scratch, .word = key->text};
        for (const char *const *candidate = keys; *candidate; candidate++) suggest(&near, *candidate);
        known = FAIL(key, "unknown key '%.255s' in %s%s", key->text, what, suggestion_text(&near));
    }
    return known && !diag_is_full(reader->diag);
}

int read_choice(Reader *reader, const Doc *doc, const char *const *choices, const char *what) {
    Suggestion near = {.arena = reader->scratch, .word = doc->text ? doc->text : ""};
    for (int i = 0; choices[i]; i++) {
        if (doc_is(doc, choices[i])) return i;
        suggest(&near, choices[i]);
    }
    FAIL(doc, "%s cannot be %s%s", what, doc_describe(reader->scratch, doc), suggestion_text(&near));
    return -1;
}

const char *read_name(Reader *reader, const Doc *doc) {
    if (!doc || !expect(reader, doc, DOC_STRING, "a name")) return NULL;
    size_t length = strlen(doc->text);
    if (!length || length > MAX_NAME_BYTES) {
        FAIL(doc, "a name has 1 to %d bytes, not %zu", MAX_NAME_BYTES, length);
        return NULL;
    }
    for (size_t at = 0, size; at < length; at += size) {
        size = utf8_length(doc->text + at, length - at);
        if (size && !is_control(doc->text + at, size)) continue;
        FAIL(doc, "the name '%s' holds a control character", doc->text);
        return NULL;
    }
    return arena_copy(reader->graph->arena, doc->text, length + 1);
}

bool read_bool(Reader *reader, const Doc *doc, const char *what, bool *value) {
    if (doc && !expect(reader, doc, DOC_BOOL, what)) return false;
    if (doc) *value = doc->integer;
    return true;
}

bool read_scalar(Reader *reader, const Doc *doc, Dtype dtype, Scalar *value) {
    if (doc->kind == DOC_BOOL) {
        *value = dtype_is_float(dtype) ? (Scalar){.f = (double)doc->integer} : (Scalar){.i = doc->integer};
        return true;
    }
    if (dtype_is_float(dtype)) {
        if (!read_float(reader, doc, &value->f)) return false;
        if (isnan(value->f)) value->f = NAN;
        return true;
    }
    if (doc->kind == DOC_FLOAT && (doc->number != floor(doc->number) || isinf(doc->number)))
        return FAIL(doc, "%.64s is not a value of %s; cast to a float first", doc->text, dtype_name(dtype));
    if (!read_integer(reader, doc, &value->i)) return false;
    bool fits = value->i >= dtype_lowest(dtype) && value->i <= dtype_highest(dtype);
    return fits || FAIL(doc, "%lld does not fit %s", (long long)value->i, dtype_name(dtype));
}

bool read_dtype(Reader *reader, const Doc *doc, Dtype *dtype) {
    static const char *const spellings[][DT_COUNT] = {
        {"float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int32", "int64", "bool", "int8", "uint8"},
        {"fp32", "bf16", "fp16", "f8_e4m3", "f8_e5m2", "i32", "long", "bool", "i8", "u8"},
    };
    if (!expect(reader, doc, DOC_STRING, "a dtype")) return false;
    const char *word = doc->text + (strncmp(doc->text, "torch.", 6) ? 0 : 6);
    Suggestion near = {.arena = reader->scratch, .word = word};
    for (*dtype = 0; *dtype < DT_COUNT; ++*dtype) {
        if (!strcasecmp(word, dtype_name(*dtype)) || !strcasecmp(word, spellings[0][*dtype]) ||
            !strcasecmp(word, spellings[1][*dtype]))
            return true;
        suggest(&near, dtype_name(*dtype));
    }
    *dtype = DT_F32;
    return FAIL(doc, "unknown dtype '%.255s'%s", doc->text, suggestion_text(&near));
}

bool check_elements(Reader *reader, Pos pos, const Shape *shape, int max_rank) {
    if (shape->rank > max_rank) return error_at(reader->diag, pos, "past the limit of %d dims in a tensor", max_rank);
    const Graph *graph = reader->graph;
    int64_t shares = mesh_ranks(&graph->mesh) * max64(1, graph->pipeline.microbatches), elements = 1;
    int64_t most = MAX_ELEMENTS * min64(shares, MAX_WHOLE_ELEMENTS / MAX_ELEMENTS);
    for (int d = 0; d < shape->rank; d++)
        if (shape->dims[d] > MAX_ELEMENTS || __builtin_mul_overflow(elements, shape->dims[d], &elements) ||
            elements > most)
            return error_at(reader->diag, pos, "%s is past the limit of 2^40 elements in a tensor%s",
                            shape_text(reader->scratch, shape),
                            shares > 1 ? " on a rank or along a dim, or of 2^52 in all" : "");
    return true;
}

bool read_shape(Reader *reader, const Doc *doc, int max_rank, int *unknown, Shape *shape) {
    if (!expect(reader, doc, DOC_LIST, "a shape")) return false;
    if (doc->count > max_rank) return FAIL(doc, "past the limit of %d dims in a tensor", max_rank);
    *shape = (Shape){.rank = doc->count};
    for (int d = 0; d < doc->count; d++) {
        if (!read_integer(reader, &doc->items[d], &shape->dims[d])) return false;
        if (shape->dims[d] == -1 && unknown && *unknown < 0) *unknown = d, shape->dims[d] = 1;
        if (shape->dims[d] == -1 && unknown) return FAIL(&doc->items[d], "only one size may be -1");
        if (shape->dims[d] < 1)
            return FAIL(&doc->items[d], "a size must be at least 1, not %lld", (long long)shape->dims[d]);
    }
    return check_elements(reader, doc->pos, shape, max_rank);
}

bool read_dim(Reader *reader, const Doc *doc, int rank, int *dim) {
    int64_t value;
    if (!read_integer(reader, doc, &value)) return false;
    if (value < -rank || value >= rank)
        return FAIL(doc, "there is no dim %lld in a value of %d dim%s", (long long)value, rank, rank == 1 ? "" : "s");
    *dim = (int)(value < 0 ? value + rank : value);
    return true;
}

int read_dims(Reader *reader, const Doc *doc, int rank, int8_t *dims) {
    bool listed = doc->kind == DOC_LIST;
    uint32_t seen = 0;
    for (int i = 0; i < (listed ? doc->count : 1); i++) {
        const Doc *item = listed ? &doc->items[i] : doc;
        int dim = 0;
        if (!read_dim(reader, item, rank, &dim) || (seen >> dim & 1 && !FAIL(item, "dim %d is listed twice", dim)))
            return -1;
        seen |= 1u << dim;
        dims[i] = (int8_t)dim;
    }
    return listed ? doc->count : 1;
}

static bool add_axis(Reader *reader, const Doc *doc, unsigned *used, AxisList *axes) {
    const Mesh *mesh = &reader->graph->mesh;
    if (!expect(reader, doc, DOC_STRING, "a mesh axis")) return false;
    Suggestion near = {.arena = reader->scratch, .word = doc->text};
    for (int a = 0; a < mesh->count; a++) {
        if (strcmp(mesh->axes[a].name, doc->text) != 0) continue;
        if (*used >> a & 1) return FAIL(doc, "the axis '%s' appears twice", doc->text);
        *used |= 1u << a;
        axes->axes[axes->count++] = (int8_t)a;
        return true;
    }
    for (int a = 0; a < mesh->count; a++) suggest(&near, mesh->axes[a].name);
    return FAIL(doc, "no axis '%.255s' in the mesh%s", doc->text,
                !strcmp(doc->text, "None") ? "; write null for a dim that is not sharded"
                : mesh->count              ? suggestion_text(&near)
                                           : "; declare it under 'mesh'");
}

bool read_axes(Reader *reader, const Doc *doc, unsigned *used, AxisList *axes) {
    if (doc->kind != DOC_LIST) return doc->kind == DOC_NULL || add_axis(reader, doc, used, axes);
    for (int i = 0; i < doc->count; i++)
        if (!add_axis(reader, &doc->items[i], used, axes)) return false;
    return true;
}

static void report_unknown(Reader *reader, const Doc *name) {
    Suggestion near = {.arena = reader->scratch, .word = name->text};
    FOR_EACH (port, reader->graph->inputs) suggest(&near, port->name);
    for (int i = 0; reader->nodes && i < reader->nodes->count; i++) {
        const Doc *node = &reader->nodes->items[i], *other = node->kind == DOC_MAP ? doc_get(node, "name") : NULL;
        if (!other || other->kind != DOC_STRING) continue;
        if (doc_is(other, name->text)) {
            FAIL(name, "'%.255s' is used before it is defined", name->text);
            note_at(reader->diag, other->pos, "it is defined here");
            return;
        }
        if (map_get_string(&reader->values, other->text) != MAP_ABSENT) suggest(&near, other->text);
    }
    bool is_size = map_get_string(&reader->size_names, name->text) != MAP_ABSENT;
    FAIL(name, "no value is called '%.255s'%s", name->text,
         is_size ? "; to use a size as one, make it a constant" : suggestion_text(&near));
}

int find_value(Reader *reader, const Doc *name) {
    if (!expect(reader, name, DOC_STRING, "a value's name")) return BROKEN;
    int node = map_get_string(&reader->values, name->text);
    if (node != MAP_ABSENT || diag_is_full(reader->diag)) return node < 0 ? BROKEN : node;
    report_unknown(reader, name);
    *map_slot_string(&reader->values, name->text) = BROKEN;
    return BROKEN;
}

void define_value(Reader *reader, const Doc *name, int node) {
    if (!name || !name->text) return;
    int *slot = map_slot_string(&reader->values, name->text);
    if (*slot >= 0) {
        FAIL(name, "'%s' is defined twice; each value needs a name of its own", name->text);
        note_at(reader->diag, graph_node(reader->graph, *slot)->pos, "it was first defined here");
    }
    *slot = *slot >= 0 ? BROKEN : node;
}
