#include "ir/format/scope.h"

Pos place_in(const Scope *scope, const Doc *doc) {
    return (Pos){doc->pos.line, doc->pos.column, scope->origin ? scope->origin : doc->pos.origin};
}

Doc text_at(Pos pos, const char *text) { return (Doc){.kind = DOC_STRING, .pos = pos, .text = text}; }

bool spend(Expansion *x, Pos pos, int64_t work) {
    x->stopped |= diag_is_full(x->reader->diag);
    if (x->stopped || (x->work += work) <= MAX_VALUES) return !x->stopped;
    x->stopped = true;
    return error_at(x->reader->diag, pos, "past the limit of 24,000,000 keys and values, once expanded");
}

const Binding *bind(Expansion *x, const Binding *others, const char *name, Doc operand, Doc setting) {
    return arena_copy(x->reader->scratch, &(Binding){name, operand, setting, others}, sizeof(Binding));
}

static const Binding *find_binding(const Scope *scope, const char *name, size_t length) {
    const Binding *binding = scope->bindings;
    while (binding && (strncmp(binding->name, name, length) != 0 || binding->name[length])) binding = binding->next;
    return binding;
}

static Doc placed(const Scope *scope, const Doc *doc) {
    Doc copy = *doc;
    copy.pos = place_in(scope, doc);
    return copy;
}

bool is_defined(const Expansion *x, const Doc *name) {
    return name->kind == DOC_STRING && map_get_string(&x->defined, name->text) != MAP_ABSENT;
}

/* A parameter that is text, or a value, stands for that. Anything else is a size. */
static bool add_field(Expansion *x, const Scope *scope, const Doc *field, Text *out) {
    const Binding *binding = find_binding(scope, field->text, strlen(field->text));
    Doc size = as_setting(x, scope, field), number;
    int64_t value = 0;
    if (binding && size.kind == DOC_STRING && !as_number(x->reader, &size, &number)) {
        text_add(out, (is_defined(x, &binding->operand) ? &binding->operand : &size)->text);
        return true;
    }
    int64_t before = x->reader->varying_reads;
    if (!read_integer(x->reader, &size, &value)) return false;
    if (x->reader->varying_reads > before)
        return error_at(x->reader->diag, size.pos, "a name or a message cannot hold a size at run time");
    text_printf(out, "%lld", (long long)value);
    return true;
}

Doc interpolated(Expansion *x, const Scope *scope, const Doc *doc) {
    Reader *reader = x->reader;
    Doc result = placed(scope, doc);
    if (doc->kind != DOC_STRING || !scope->origin || !strpbrk(doc->text, "{}")) return result;
    Text out = {.arena = reader->scratch};
    for (const char *at = doc->text; *at && out.length <= MAX_MESSAGE_BYTES; at++) {
        const char *end = *at == '{' && at[1] != '{' ? strchr(at, '}') : NULL;
        if (!end) {
            text_append(&out, at, 1);
            at += (*at == '{' || *at == '}') && at[1] == *at;
            continue;
        }
        Doc field = text_at(doc->pos, arena_printf(reader->scratch, "%.*s", (int)(end - at - 1), at + 1));
        if (!add_field(x, scope, &field, &out)) x->stopped = true;
        at = end;
    }
    spend(x, result.pos, (int64_t)(strlen(doc->text) + out.length) / 32);
    result.text = text_string(&out);
    return result;
}

Doc own_name(Expansion *x, const Scope *scope, const Doc *doc) {
    Reader *reader = x->reader;
    Doc name = interpolated(x, scope, doc);
    if (name.kind != DOC_STRING || !*scope->prefix) return name;
    name.text = arena_printf(reader->scratch, "%s%s", scope->prefix, name.text);
    if (strlen(name.text) > MAX_NAME_BYTES && !x->stopped)
        x->stopped = !FAIL(&name, "with the names of its calls, this name is past the limit of 255 bytes");
    return name;
}

Doc value_name(Expansion *x, const Scope *scope, const Doc *doc) {
    if (doc->kind == DOC_STRING && find_binding(scope, doc->text, strlen(doc->text)) && !x->stopped)
        x->stopped =
            !error_at(x->reader->diag, place_in(scope, doc),
                      "'%s' already names a parameter, an index or a carried value; choose another name", doc->text);
    return own_name(x, scope, doc);
}

void define_name(Expansion *x, const Doc *name, const char *meaning) {
    Reader *reader = x->reader;
    if (name->kind != DOC_STRING || (meaning && !strcmp(meaning, name->text))) return;
    int *slot = map_slot_string(&x->defined, name->text);
    /* Each call within a call gives that one's name again, and the reader reports two nodes of one name. */
    if (*slot != MAP_ABSENT && meaning != x->meanings.items[*slot])
        FAIL(name, "'%.255s' is defined twice; each value needs a name of its own", name->text);
    Graph *graph = reader->graph;
    if (meaning && *slot == MAP_ABSENT)
        vec_push(graph->arena, &graph->other_names,
                 ((OtherName){arena_strdup(graph->arena, name->text), arena_strdup(graph->arena, meaning)}));
    *slot = x->meanings.count;
    vec_push(reader->scratch, &x->meanings, meaning);
}

Doc as_operand(Expansion *x, const Scope *scope, const Doc *doc) {
    if (doc->kind != DOC_STRING) return as_setting(x, scope, doc);
    const Binding *binding = find_binding(scope, doc->text, strlen(doc->text));
    if (binding) return binding->operand;
    Doc name = interpolated(x, scope, doc), local = name;
    if (*scope->prefix) local.text = arena_printf(x->reader->scratch, "%s%s", scope->prefix, name.text);
    if (map_get_string(&x->defined, local.text) >= scope->first_own) name = local;
    int found = map_get_string(&x->defined, name.text);
    if (found != MAP_ABSENT && x->meanings.items[found]) name.text = x->meanings.items[found];
    return name;
}

/* A list is shared, but the reader will walk it at each of its uses. */
static void spend_on(Expansion *x, const Doc *doc, int depth) {
    if (depth > MAX_NESTING && !x->stopped)
        x->stopped = !error_at(x->reader->diag, doc->pos, "past the limit of 64 levels of nesting");
    for (int i = 0; doc->kind == DOC_LIST && i < doc->count && spend(x, doc->pos, 1); i++)
        spend_on(x, &doc->items[i], depth + 1);
}

static Doc substituted(Expansion *x, const Scope *scope, const Doc *doc) {
    const Binding *whole = find_binding(scope, doc->text, strlen(doc->text));
    if (whole) return spend_on(x, &whole->setting, 0), whole->setting;
    Text out = {.arena = x->reader->scratch};
    const char *rest = doc->text;
    for (const char *at = rest; *at && out.length <= MAX_EXPRESSION_BYTES;) {
        size_t length = size_name_length(at);
        const Binding *binding = length ? find_binding(scope, at, length) : NULL;
        if (binding && binding->setting.text) {
            text_printf(&out, "%.*s(%s)", (int)(at - rest), rest, binding->setting.text);
            rest = at + length;
        }
        at += length ? length : 1;
    }
    if (!out.length) return placed(scope, doc);
    text_add(&out, rest);
    if (out.length > MAX_EXPRESSION_BYTES && !x->stopped)
        x->stopped = !error_at(x->reader->diag, place_in(scope, doc),
                               "with its parameters filled in, this is past the limit of 1,024 bytes in a size");
    return text_at(place_in(scope, doc), text_string(&out));
}

Doc as_setting(Expansion *x, const Scope *scope, const Doc *doc) {
    Doc copy = placed(scope, doc);
    if (!scope->origin || !spend(x, copy.pos, doc->text ? 1 + (int64_t)strlen(doc->text) / 32 : 1)) return copy;
    if (doc->kind == DOC_STRING) return substituted(x, scope, doc);
    int count = doc->kind == DOC_MAP ? 2 * doc->count : doc->kind == DOC_LIST ? doc->count : 0;
    Doc *items = count ? arena_array(x->reader->scratch, Doc, count) : NULL;
    for (int i = 0; i < count; i++)
        items[i] =
            doc->kind == DOC_MAP && i % 2 == 0 ? placed(scope, &doc->items[i]) : as_setting(x, scope, &doc->items[i]);
    if (count) copy.items = items;
    return copy;
}
