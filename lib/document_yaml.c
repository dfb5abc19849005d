/* YAML, from libyaml's events. An alias shares its anchor's items, and counts against the limits as a copy would. */
#include "lib/document_parser.h"
#include "lib/map.h"

#include <yaml.h>

typedef struct {
    Doc doc;
    int64_t values;
    int height;
} Anchor;

typedef struct {
    Arena *arena, *scratch;
    Diag *diag;
    yaml_parser_t parser;
    yaml_event_t event;
    Vec(Doc) open; /* the items so far of the collections that are open */
    Vec(Anchor) anchors;
    Map anchor_names;
    int64_t values;
} Yaml;

static Pos position(yaml_mark_t mark) { return (Pos){(int)mark.line + 1, (int)mark.column + 1, 0}; }

static bool line_is_tabbed(const Diag *diag, int line) {
    const char *at = diag->source, *end = at + diag->source_length;
    while (line > 1 && at < end) line -= *at++ == '\n';
    while (at < end && *at == ' ') at++;
    return at < end && *at == '\t';
}

static bool next_event(Yaml *yaml) {
    yaml_event_delete(&yaml->event);
    const yaml_parser_t *parser = &yaml->parser;
    if (yaml_parser_parse(&yaml->parser, &yaml->event)) return true;
    Pos pos = position(parser->problem_mark);
    if (parser->error == YAML_READER_ERROR) {
        pos = (Pos){1, 1, 0};
        advance(&pos, yaml->diag->source, yaml->diag->source + parser->problem_offset);
    }
    if (line_is_tabbed(yaml->diag, pos.line))
        return error_at(yaml->diag, pos, "a tab as indentation; YAML needs spaces");
    const char *space = memmem(yaml->diag->source, yaml->diag->source_length, "\xc2\xa0", 2);
    if (space) {
        Pos at = {1, 1, 0};
        advance(&at, yaml->diag->source, space);
        if (at.line == pos.line || at.line + 1 == pos.line)
            return error_at(yaml->diag, at, "a no-break space; YAML needs a plain one");
    }
    size_t left = 0;
    const char *here = pos.column > 1 ? diag_text_at(yaml->diag, pos, &left) : NULL;
    if (left && (*here == '{' || *here == '[') && !strchr(" \t,[]{}\"'", here[-1]))
        return error_at(yaml->diag, pos, "text with a brace or a bracket needs quotes here");
    if (yaml->diag->source_length >= 3 && !memcmp(yaml->diag->source, "```", 3))
        return error_at(yaml->diag, pos, "a Markdown fence; remove its two lines");
    error_at(yaml->diag, pos, "%s", parser->problem ? parser->problem : "out of memory");
    if (parser->context) note_at(yaml->diag, position(parser->context_mark), "%s that begins here", parser->context);
    return false;
}

static bool read_scalar(Yaml *yaml, Doc *doc) {
    const char *text = (const char *)yaml->event.data.scalar.value, *tag = (const char *)yaml->event.data.scalar.tag;
    size_t length = yaml->event.data.scalar.length;
    if (strlen(text) != length) return error_at(yaml->diag, doc->pos, "text cannot hold a null character");
    if (tag && strcmp(tag, "!") != 0 && strncmp(tag, "tag:yaml.org,2002:", 18) != 0)
        return error_at(yaml->diag, doc->pos, "unknown tag '%.255s'", tag);
    doc->kind = DOC_STRING;
    doc->text = arena_copy(yaml->arena, text, length + 1);
    if (tag ? tag[1] && strcmp(tag, YAML_STR_TAG) != 0 : yaml->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE)
        resolve_scalar(doc);
    yaml->values += (int64_t)length / 64; /* so that aliases of one long text are bounded too */
    return true;
}

/* Replaces a `<<` key by the keys of its maps that this one lacks. */
static bool merge_keys(Yaml *yaml, Doc *map) {
    int place = 0;
    while (place < map->count && strcmp(doc_key(map, place)->text, "<<") != 0) place++;
    if (place == map->count) return true;
    const Doc *merged = doc_value(map, place), *sources = merged->kind == DOC_LIST ? merged->items : merged;
    Arena scratch = {0};
    Map seen = {.arena = &scratch};
    Vec(Doc) items = {0};
    *map_slot_string(&seen, "<<") = 1;
    bool valid = true;
    for (int s = -1; valid && s < (merged->kind == DOC_LIST ? merged->count : 1); s++) {
        const Doc *source = s < 0 ? map : &sources[s];
        valid = source->kind == DOC_MAP || error_at(yaml->diag, source->pos, "'<<' merges only objects");
        for (int i = 0; valid && i < source->count; i++) {
            int *slot = map_slot_string(&seen, doc_key(source, i)->text);
            if (*slot != MAP_ABSENT) continue;
            *slot = 1;
            vec_push(&scratch, &items, *doc_key(source, i));
            vec_push(&scratch, &items, *doc_value(source, i));
        }
    }
    map->items = arena_copy(yaml->arena, items.items, (size_t)items.count * sizeof(Doc));
    map->count = items.count / 2;
    arena_free(&scratch);
    return valid;
}

static bool read_value(Yaml *yaml, int depth, Doc *doc, int *height);

static bool read_collection(Yaml *yaml, int depth, Doc *doc, int *height) {
    bool is_map = yaml->event.type == YAML_MAPPING_START_EVENT;
    int first = yaml->open.count, count = 0;
    *height = 1;
    for (;; count++) {
        if (!check_limits(yaml->diag, position(yaml->event.start_mark), depth, count >> is_map, yaml->values) ||
            !next_event(yaml))
            return false;
        if (yaml->event.type == YAML_MAPPING_END_EVENT || yaml->event.type == YAML_SEQUENCE_END_EVENT) break;
        Doc item;
        int below = 0;
        if (!read_value(yaml, depth, &item, &below)) return false;
        if (is_map && count % 2 == 0 && !item.text) return error_at(yaml->diag, item.pos, "a key must be text");
        *height = (int)max64(*height, below + 1);
        vec_push(yaml->scratch, &yaml->open, item);
    }
    doc->kind = is_map ? DOC_MAP : DOC_LIST;
    doc->count = count >> is_map;
    doc->items = count ? arena_copy(yaml->arena, &yaml->open.items[first], (size_t)count * sizeof(Doc)) : NULL;
    yaml->open.count = first;
    if (is_map) check_unique_keys(doc, yaml->diag);
    return !is_map || merge_keys(yaml, doc);
}

static bool read_alias(Yaml *yaml, int depth, Doc *doc, int *height) {
    const char *name = (const char *)yaml->event.data.alias.anchor;
    int found = map_get_string(&yaml->anchor_names, name);
    if (found == MAP_ABSENT) return error_at(yaml->diag, doc->pos, "no anchor '&%.255s' ends before this alias", name);
    const Anchor *anchor = &yaml->anchors.items[found];
    Pos pos = doc->pos;
    *doc = anchor->doc;
    doc->pos = pos;
    *height = anchor->height;
    yaml->values += anchor->values;
    return check_limits(yaml->diag, pos, depth + *height, 0, yaml->values);
}

/* Reads the value that the current event begins, inside `depth` collections. */
static bool read_value(Yaml *yaml, int depth, Doc *doc, int *height) {
    const yaml_event_t *event = &yaml->event;
    *doc = (Doc){.pos = position(event->start_mark)};
    if (event->type == YAML_ALIAS_EVENT) return read_alias(yaml, depth, doc, height);
    const char *name = (const char *)(event->type == YAML_SCALAR_EVENT          ? event->data.scalar.anchor
                                      : event->type == YAML_MAPPING_START_EVENT ? event->data.mapping_start.anchor
                                                                                : event->data.sequence_start.anchor);
    if (name) name = arena_strdup(yaml->scratch, name);
    int64_t before = yaml->values++;
    if (!(event->type == YAML_SCALAR_EVENT ? read_scalar(yaml, doc) : read_collection(yaml, depth + 1, doc, height)))
        return false;
    if (!name) return true;
    *map_slot_string(&yaml->anchor_names, name) = yaml->anchors.count;
    vec_push(yaml->scratch, &yaml->anchors, (Anchor){*doc, yaml->values - before, *height});
    return true;
}

/* Empty documents, as a stray `---` makes, do not count. */
static bool read_stream(Yaml *yaml, Doc *root) {
    while (next_event(yaml)) {
        if (yaml->event.type == YAML_STREAM_END_EVENT)
            return root->kind != DOC_NULL || error_at(yaml->diag, (Pos){0}, "the file is empty");
        if (yaml->event.type != YAML_DOCUMENT_START_EVENT) continue;
        Pos start = position(yaml->event.start_mark);
        Doc doc;
        int height = 0;
        if (!next_event(yaml) || !read_value(yaml, 0, &doc, &height)) return false;
        if (doc.kind == DOC_NULL) continue;
        if (root->kind != DOC_NULL)
            return error_at(yaml->diag, start, "a second document begins here; a file holds one");
        *root = doc;
    }
    return false;
}

static bool may_be_past_limit(const Diag *diag) {
    int64_t marks = 0; /* each begins at most two values */
    for (const char *at = diag->source; diag->source_length > MAX_VALUES / 2 && at < diag->source + diag->source_length;
         at++)
        marks += *at == ',' || *at == ':' || *at == '-' || *at == '?' || *at == '[' || *at == '{';
    return 2 * marks >= MAX_VALUES;
}

/* A tree at the limit takes over a gigabyte, so a file that is past it is refused without one. Any other fault is left
 * for the reading proper. */
static bool count_values(Diag *diag) {
    yaml_parser_t parser;
    if (!may_be_past_limit(diag) || !yaml_parser_initialize(&parser)) return true;
    yaml_parser_set_input_string(&parser, (const unsigned char *)diag->source, diag->source_length);
    int depth = 0;
    int64_t values = 0;
    bool within = true;
    for (yaml_event_t event; within && yaml_parser_parse(&parser, &event) && event.type; yaml_event_delete(&event)) {
        bool opens = event.type == YAML_MAPPING_START_EVENT || event.type == YAML_SEQUENCE_START_EVENT;
        bool is_value = opens || event.type == YAML_SCALAR_EVENT || event.type == YAML_ALIAS_EVENT;
        values += is_value;
        depth += opens - (event.type == YAML_MAPPING_END_EVENT || event.type == YAML_SEQUENCE_END_EVENT);
        within = check_limits(diag, position(event.start_mark), depth, 0, values);
    }
    yaml_parser_delete(&parser);
    return within;
}

const Doc *parse_yaml(Arena *arena, Diag *diag) {
    if (!count_values(diag)) return NULL;
    Arena scratch = {0};
    Yaml yaml = {.arena = arena, .scratch = &scratch, .diag = diag, .anchor_names = {.arena = &scratch}};
    Doc *root = arena_new(arena, Doc);
    int errors = diag->errors;
    if (yaml_parser_initialize(&yaml.parser)) {
        yaml_parser_set_input_string(&yaml.parser, (const unsigned char *)diag->source, diag->source_length);
        read_stream(&yaml, root);
    } else {
        error_at(diag, (Pos){0}, "out of memory");
    }
    yaml_event_delete(&yaml.event);
    yaml_parser_delete(&yaml.parser);
    arena_free(&scratch);
    return diag->errors == errors ? root : NULL;
}
