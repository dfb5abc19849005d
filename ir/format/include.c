/* `include`: other files, merged into the graph's document before anything is read from it. */
#include "ir/format/reader.h"
#include "lib/file.h"

#include <errno.h>
#include <sys/stat.h>

enum { MAX_FILES = 256 };

typedef Vec(Doc) Docs;

typedef struct {
    Reader *reader;
    Map seen; /* by inode */
    int64_t bytes, values;
} Including;

static bool is_list_key(const char *key) {
    return !strcmp(key, "inputs") || !strcmp(key, "nodes") || !strcmp(key, "outputs") || !strcmp(key, "checks");
}

static bool is_table_key(const char *key) {
    return !strcmp(key, "dims") || !strcmp(key, "floats") || !strcmp(key, "functions") || !strcmp(key, "x-small");
}

static void set_origin(Including *in, const Doc *doc, int origin) {
    ((Doc *)doc)->pos.origin = origin;
    in->values++;
    int items = doc->kind == DOC_MAP ? 2 * doc->count : doc->kind == DOC_LIST ? doc->count : 0;
    for (int i = 0; i < items; i++) set_origin(in, &doc->items[i], origin);
}

static Doc concatenated(Arena *arena, const Doc *first, const Doc *second) {
    Doc *items = arena_array(arena, Doc, first->count + second->count), both = *second;
    for (int i = 0; i < first->count + second->count; i++)
        items[i] = i < first->count ? first->items[i] : second->items[i - first->count];
    both.items = items, both.count = first->count + second->count;
    return both;
}

/* A file's own keys win over those that it includes, but two that it includes may not both have one. */
static Doc merged(Reader *reader, const Doc *base, const Doc *added, bool is_top, bool added_wins) {
    Docs items = {0};
    Map places = {.arena = reader->scratch};
    for (int i = 0; i < base->count + added->count; i++) {
        const Doc *key = i < base->count ? doc_key(base, i) : doc_key(added, i - base->count), *value = key + 1;
        if (value->kind == DOC_NULL || (is_top && !strcmp(key->text, "include"))) continue;
        int *place = map_slot_string(&places, key->text);
        if (*place == MAP_ABSENT) {
            *place = items.count + 1;
            vec_push(reader->scratch, &items, *key);
            vec_push(reader->scratch, &items, *value);
            continue;
        }
        Doc *old = &items.items[*place];
        if (is_top && (is_list_key(key->text) || is_table_key(key->text))) {
            DocKind kind = is_list_key(key->text) ? DOC_LIST : DOC_MAP;
            if (expect(reader, old, kind, key->text) && expect(reader, value, kind, key->text))
                *old = kind == DOC_LIST ? concatenated(reader->scratch, old, value)
                                        : merged(reader, old, value, false, added_wins);
        } else if (added_wins || is_ignored_key(key->text) || (is_top && !strcmp(key->text, "version"))) {
            *old = *value;
        } else {
            FAIL(key, "two included files give '%.255s'", key->text);
            note_at(reader->diag, old[-1].pos, "this is the other");
        }
    }
    return (Doc){.kind = DOC_MAP, .pos = added->pos, .count = items.count / 2, .items = items.items};
}

static bool is_new(Including *in, const struct stat *status) {
    uint64_t inode[] = {status->st_dev, status->st_ino};
    int *seen = map_slot(&in->seen, inode, sizeof inode);
    return *seen == MAP_ABSENT && (*seen = 1);
}

/* NULL for a file that is already in, or after an error. */
static const Doc *load(Including *in, const Doc *name) {
    Reader *reader = in->reader;
    Arena *arena = reader->diag->messages.arena;
    if (!expect(reader, name, DOC_STRING, "a file's path")) return NULL;
    if (!reader->reads_files) return FAIL(name, "only a graph in a file can include others"), NULL;
    if (*name->text == '/') return FAIL(name, "give a path that is relative to this file"), NULL;
    const char *from = diag_file(reader->diag, name->pos);
    const char *path = arena_printf(arena, "%.*s%s", (int)(base_name(from) - from), from,
                                    strcmp(name->text, "-") ? name->text : "./-");
    struct stat status;
    if (stat(path, &status)) return FAIL(name, "cannot read %.1024s: %s", path, strerror(errno)), NULL;
    if (!S_ISREG(status.st_mode)) return FAIL(name, "%s is not a file", path), NULL;
    if (!is_new(in, &status)) return NULL;
    if (reader->graph->included.count == MAX_FILES) return FAIL(name, "past the limit of 256 included files"), NULL;
    if ((in->bytes += status.st_size) > MAX_FILE_BYTES)
        return FAIL(name, "past the limit of 256 MiB in all files"), NULL;
    vec_push(reader->graph->arena, &reader->graph->included, arena_strdup(reader->graph->arena, path));
    Diag *file = arena_new(arena, Diag);
    file->messages.arena = arena;
    const Doc *root = load_document(reader->scratch, path, file);
    text_add(&reader->diag->messages, text_string(&file->messages));
    reader->diag->errors += file->errors;
    if (!root) return note_at(reader->diag, name->pos, "it is included here"), NULL;
    set_origin(in, root, diag_add_origin(reader->diag, (Origin){.source = file}));
    if (in->values > MAX_VALUES) return FAIL(name, "past the limit of 24,000,000 keys and values in all files"), NULL;
    const Doc *version = root->kind == DOC_MAP ? doc_get(root, "version") : NULL;
    return expect(reader, root, DOC_MAP, "an included file") && check_version(reader, version) ? root : NULL;
}

static Doc with_includes(Including *in, const Doc *root) {
    const Doc *names = doc_get(root, "include");
    Doc all = {.kind = DOC_MAP};
    int errors = in->reader->diag->errors;
    for (int i = 0; names && i < (names->kind == DOC_LIST ? names->count : 1); i++) {
        const Doc *file = load(in, names->kind == DOC_LIST ? &names->items[i] : names);
        if (in->reader->diag->errors > errors) break;
        if (!file) continue;
        Doc whole = with_includes(in, file);
        all = merged(in->reader, &all, &whole, true, false);
    }
    return merged(in->reader, &all, root, true, true);
}

const Doc *include_files(Reader *reader, const Doc *root) {
    if (root->kind != DOC_MAP || !doc_get(root, "include")) return root;
    Including in = {reader, {.arena = reader->scratch}, .bytes = (int64_t)reader->diag->source_length};
    struct stat status;
    if (reader->reads_files && !stat(reader->diag->file, &status)) is_new(&in, &status);
    int errors = reader->diag->errors;
    Doc whole = with_includes(&in, root);
    return reader->diag->errors == errors ? arena_copy(reader->scratch, &whole, sizeof whole) : NULL;
}
