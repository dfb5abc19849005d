/* Expands calls, repeats and formulas, which leaves plain lists of inputs, nodes, outputs and checks. */
#include "ir/format/scope.h"

enum { MAX_PARAMETERS = 64 };

static const char *const list_keys[LISTS] = {"inputs", "nodes", "outputs", "checks"};
/* What a call or a repeat passes on to its nodes. */
static const char *const passed_keys[] = {"stage", "recompute", "phase"};
static const char *const value_keys[] = {"value", "alias", "like", NULL}; /* of an output */
static const char *const node_keys[] = {"name",  "op",        "args",  "expr",   "sharding",
                                        "stage", "recompute", "phase", "repeat", NULL};

/* What a node is told from outside. */
typedef struct {
    Doc passed[COUNT(passed_keys)];
    const Doc *name, *sharding; /* of the call that it is the result of */
    const char *owner;          /* the name of the node that it is nested in */
} Context;

static void add_key(Expansion *x, Docs *map, Pos pos, const char *key, Doc value) {
    vec_push(x->reader->scratch, map, text_at(pos, key));
    vec_push(x->reader->scratch, map, value);
    spend(x, pos, 2);
}

static Doc map_of(Pos pos, const Docs *map) {
    return (Doc){.kind = DOC_MAP, .pos = pos, .count = map->count / 2, .items = map->items};
}

static Docs room_for(Expansion *x, int count) {
    return (Docs){arena_array(x->reader->scratch, Doc, count), .capacity = count};
}

static void add_item(Expansion *x, int list, Doc item) {
    if (x->lists[list].count == MAX_NODES && !x->stopped)
        x->stopped =
            !error_at(x->reader->diag, item.pos, "past the limit of 1,000,000 %s, once expanded", list_keys[list]);
    if (!x->stopped) vec_push(x->reader->scratch, &x->lists[list], item);
}

static Doc broken(Expansion *x, Pos pos) {
    x->stopped = true;
    return text_at(pos, "");
}

#define REFUSE(doc, ...)                                                                                               \
    ((void)(x->stopped || error_at(x->reader->diag, place_in(scope, doc), __VA_ARGS__)), broken(x, (doc)->pos))

/* An input, an output or a check. */
static void expand_port(Expansion *x, const Scope *scope, int list, const Doc *doc) {
    Pos pos = place_in(scope, doc);
    const Doc *name = doc->kind == DOC_MAP ? doc_get(doc, "name") : list == OUTPUTS ? doc : NULL;
    if (!name) return add_item(x, list, as_setting(x, scope, doc));
    Docs map = room_for(x, 2 * (doc->kind == DOC_MAP ? doc->count + 1 : 2));
    Doc whole = list == CHECKS   ? as_operand(x, scope, name)
                : list == INPUTS ? value_name(x, scope, name)
                                 : own_name(x, scope, name);
    add_key(x, &map, whole.pos, "name", whole);
    if (list == INPUTS) define_name(x, &whole, NULL);
    if (list == OUTPUTS && (name == doc || !doc_get(doc, "value")))
        add_key(x, &map, whole.pos, "value", as_operand(x, scope, name));
    for (int i = 0; name != doc && i < doc->count; i++) {
        const Doc *key = doc_key(doc, i), *value = key + 1;
        if (value == name || value->kind == DOC_NULL || doc_is(key, "doc")) continue;
        add_key(x, &map, place_in(scope, key), key->text,
                is_among(key->text, value_keys) ? as_operand(x, scope, value)
                : doc_is(key, "message")        ? interpolated(x, scope, value)
                                                : as_setting(x, scope, value));
    }
    add_item(x, list, map_of(pos, &map));
}

static Doc expand_named(Expansion *x, const Scope *scope, const Doc *doc, Context context);
static Doc expand_repeat(Expansion *x, const Scope *scope, const Doc *doc, Context context);

static Doc expand_list(Expansion *x, const Scope *scope, const Doc *body, int list, Context context) {
    const Doc *items = doc_get(body, list_keys[list]);
    Doc last = {0};
    if (items && items->kind != DOC_LIST) return REFUSE(items, "'%s' must be a list", list_keys[list]);
    for (int i = 0; items && i < items->count && !x->stopped; i++) {
        const Doc *item = &items->items[i];
        Context own = context;
        if (list != NODES || i < items->count - 1) own.name = own.sharding = NULL;
        if (list == NODES)
            last = expand_named(x, scope, item, own);
        else if (item->kind == DOC_MAP && doc_get(item, "repeat"))
            expand_repeat(x, scope, item, own);
        else
            expand_port(x, scope, list, item);
    }
    return last;
}

/* Returns the name of its last node. */
static Doc expand_body(Expansion *x, const Scope *scope, const Doc *body, Context context) {
    if (scope->depth > MAX_NESTING) return REFUSE(body, "past the limit of 64 calls and repeats inside each other");
    expand_list(x, scope, body, INPUTS, context);
    Doc last = expand_list(x, scope, body, NODES, context);
    expand_list(x, scope, body, OUTPUTS, context);
    expand_list(x, scope, body, CHECKS, context);
    return last;
}

static Context with_keys_of(Expansion *x, const Scope *scope, const Doc *doc, Context context) {
    for (int i = 0; i < COUNT(passed_keys); i++)
        if (doc_get(doc, passed_keys[i])) context.passed[i] = as_setting(x, scope, doc_get(doc, passed_keys[i]));
    return context;
}

static Scope inside(Expansion *x, const Scope *scope, const Doc *doc, const Doc *body, const char *note) {
    Diag *diag = x->reader->diag;
    Scope inner = *scope;
    inner.origin = diag_add_origin(diag, (Origin){diag_source(diag, body->pos), place_in(scope, doc), note});
    inner.depth++;
    spend(x, place_in(scope, doc), 16);
    return inner;
}

static bool check_parameter(Reader *reader, const Doc *name, const char *what) {
    if (!expect(reader, name, DOC_STRING, what)) return false;
    if (!*name->text || name->text[size_name_length(name->text)] || strchr("0123456789", *name->text))
        return FAIL(name, "%s is letters, digits and underscores, and begins with a letter", what);
    return true;
}

static Doc expand_repeat(Expansion *x, const Scope *scope, const Doc *doc, Context context) {
    static const char *const keys[] = {"repeat",  "index",  "carry", "name",      "inputs", "nodes",
                                       "outputs", "checks", "stage", "recompute", "phase",  NULL};
    Reader *reader = x->reader;
    const Doc *index = doc_get(doc, "index"), *carry = doc_get(doc, "carry");
    Doc count = as_setting(x, scope, doc_get(doc, "repeat")), last = {0};
    int64_t rounds = 0;
    if (!check_keys(reader, doc, keys, "a repeat") || (index && !check_parameter(reader, index, "an index")) ||
        !read_bounded(reader, &count, "'repeat'", 0, MAX_NODES, &rounds))
        return broken(x, doc->pos);
    if (context.sharding) return REFUSE(doc, "the call gives this a sharding, which a repeat cannot take");
    if (carry && (carry->kind != DOC_MAP || carry->count != 1))
        return REFUSE(carry, "'carry' is a name and its first value, such as {h: embedded}");
    if (carry && !check_parameter(reader, doc_key(carry, 0), "a carried name")) return broken(x, doc->pos);
    if (carry) last = as_operand(x, scope, doc_value(carry, 0));
    context.name = NULL;
    for (int64_t round = 0; round < rounds && !x->stopped; round++) {
        Scope inner = inside(x, scope, doc, doc,
                             arena_printf(reader->diag->messages.arena, "in this repeat, with %s = %lld",
                                          index ? index->text : "its index", (long long)round));
        Doc number = integer_doc(reader, count.pos, round);
        if (index) inner.bindings = bind(x, inner.bindings, index->text, number, number);
        if (carry) inner.bindings = bind(x, inner.bindings, doc_key(carry, 0)->text, last, last);
        last = expand_body(x, &inner, doc, with_keys_of(x, &inner, doc, context));
        if (carry && !last.text) return REFUSE(carry, "there is no node to carry to the next round");
    }
    return last;
}

/* Within a function, its own name means the op. */
static const Doc *find_function(const Expansion *x, const Scope *scope, const Doc *op) {
    int found = op && op->kind == DOC_STRING ? map_get_string(&x->function_numbers, op->text) : MAP_ABSENT;
    const Doc *function = found == MAP_ABSENT ? NULL : doc_value(x->functions, found);
    for (Op known = 0; function && function == scope->function && known < OP_COUNT; known++)
        if (doc_is(op, op_table[known].name)) return NULL;
    return function;
}

static Doc expand_nested(Expansion *x, const Scope *scope, const Doc *doc, Context context);

static Doc unused_name(Expansion *x, Pos pos, const char *owner, const char *word) {
    Doc name = text_at(pos, arena_printf(x->reader->scratch, "%s.%s", owner, word));
    for (int number = 2; is_defined(x, &name) && spend(x, pos, 1); number++)
        name.text = arena_printf(x->reader->scratch, "%s.%s_%d", owner, word, number);
    return name;
}

/* Makes a nested node one of the list's. */
static Doc add_node(Expansion *x, const Doc *node, Doc name, Context context) {
    Docs map = room_for(x, 2 * (node->count + 2 + COUNT(passed_keys)));
    add_key(x, &map, name.pos, "name", name);
    if (context.sharding) add_key(x, &map, context.sharding->pos, "sharding", *context.sharding);
    for (int i = 0; i < node->count; i++)
        if (!context.sharding || !doc_is(doc_key(node, i), "sharding"))
            add_key(x, &map, doc_key(node, i)->pos, doc_key(node, i)->text, *doc_value(node, i));
    for (int i = 0; i < COUNT(passed_keys); i++)
        if (context.passed[i].kind && !doc_get(node, passed_keys[i]))
            add_key(x, &map, node->pos, passed_keys[i], context.passed[i]);
    define_name(x, &name, NULL);
    add_item(x, NODES, map_of(node->pos, &map));
    return name;
}

static bool check_call(Expansion *x, const Scope *scope, const Doc *doc, const Doc *function) {
    const Doc *op = doc_get(doc, "op"), *params = doc_get(function, "params"), *args = doc_get(doc, "args");
    const char *keys[MAX_PARAMETERS + COUNT(node_keys)] = {0};
    int count = params ? params->count : 0, given = args ? args->count : 0;
    for (const Scope *caller = scope; caller; caller = caller->caller)
        if (caller->function == function) REFUSE(op, "'%s' calls itself", op->text);
    if (args && args->kind != DOC_LIST) REFUSE(args, "'args' must be a list");
    if (args && given > count) REFUSE(args, "'%s' has %d parameters, not %d", op->text, count, given);
    if (x->stopped) return false;
    memcpy(keys, node_keys, sizeof node_keys);
    for (int i = given; i < count; i++) keys[COUNT(node_keys) - 1 + i - given] = params->items[i].text;
    Doc shown = as_setting(x, &(Scope){.origin = scope->origin}, doc);
    if (!check_keys(x->reader, &shown, keys, op->text)) broken(x, doc->pos);
    for (int i = given; i < count; i++)
        if (!doc_get(doc, params->items[i].text)) REFUSE(doc, "'%s' needs '%s'", op->text, params->items[i].text);
    return !x->stopped;
}

static Doc expand_call(Expansion *x, const Scope *scope, const Doc *doc, const Doc *function, Context context) {
    const Doc *op = doc_get(doc, "op"), *params = doc_get(function, "params"), *args = doc_get(doc, "args");
    if (!check_call(x, scope, doc, function)) return broken(x, doc->pos);
    Doc name = context.name ? *context.name : unused_name(x, place_in(scope, doc), context.owner, op->text);
    Doc sharding = doc_get(doc, "sharding") ? as_setting(x, scope, doc_get(doc, "sharding")) : (Doc){0};
    Scope inner = inside(x, scope, doc, function,
                         arena_printf(x->reader->diag->messages.arena, "in this call of '%s'", op->text));
    inner.prefix = arena_printf(x->reader->scratch, "%s.", name.text);
    inner.bindings = NULL, inner.function = function, inner.caller = scope;
    Context of_arguments = context;
    of_arguments.name = of_arguments.sharding = NULL, of_arguments.owner = name.text;
    for (int i = 0; params && i < params->count; i++) {
        const char *param = params->items[i].text;
        const Doc *given = args && i < args->count ? &args->items[i] : doc_get(doc, param);
        Doc operand = expand_nested(x, scope, given, of_arguments);
        if (operand.kind == DOC_MAP)
            operand = add_node(x, &operand, unused_name(x, operand.pos, name.text, param), of_arguments);
        Doc setting = given->kind == DOC_MAP ? operand : as_setting(x, scope, given);
        inner.bindings = bind(x, inner.bindings, param, operand, setting);
    }
    context.name = &name, inner.first_own = x->meanings.count;
    if (!context.sharding && sharding.kind) context.sharding = &sharding;
    const Doc *formula = doc_get(function, "expr");
    if (!formula) return expand_body(x, &inner, function, context);
    expand_list(x, &inner, function, INPUTS, context);
    Doc node = {.kind = DOC_MAP, .pos = formula->pos, .count = 1, .items = formula - 1};
    return expand_named(x, &inner, &node, context);
}

static Doc expand_operands(Expansion *x, const Scope *scope, const Doc *list, Context context) {
    if (list->kind != DOC_LIST) return as_setting(x, scope, list);
    Doc *items = arena_array(x->reader->scratch, Doc, list->count), copy = *list;
    context.name = context.sharding = NULL;
    for (int i = 0; i < list->count && spend(x, list->pos, 1); i++)
        items[i] = expand_nested(x, scope, &list->items[i], context);
    copy.pos = place_in(scope, list), copy.items = items;
    return copy;
}

static bool has_only_numbers(const Expansion *x, const Doc *args) {
    for (int i = 0; i < args->count; i++)
        if (is_defined(x, &args->items[i])) return false;
    return true;
}

static Doc expand_op(Expansion *x, const Scope *scope, const Doc *doc, Context context) {
    if (++x->nodes > MAX_NODES) return REFUSE(doc, "past the limit of 1,000,000 nodes, once expanded");
    Docs map = room_for(x, 2 * doc->count);
    for (int i = 0; i < doc->count; i++) {
        const Doc *key = doc_key(doc, i), *value = key + 1;
        if (doc_is(key, "name") || is_ignored_key(key->text)) continue;
        bool is_literal = doc_is(key, "op") || (doc_is(key, "spec") && value->text && strchr(value->text, ','));
        add_key(x, &map, place_in(scope, key), key->text,
                doc_is(key, "args") ? expand_operands(x, scope, value, context)
                                    : as_setting(x, is_literal ? &(Scope){.origin = scope->origin} : scope, value));
    }
    Doc node = map_of(place_in(scope, doc), &map), number;
    const Doc *op = doc_get(&node, "op"), *args = doc_get(&node, "args");
    if (!context.name && node.count == 2 && op && args && args->kind == DOC_LIST && has_only_numbers(x, args) &&
        fold_numbers(x->reader, op, args->items, args->count, &number))
        return number;
    return doc_is(op, "//")
               ? REFUSE(doc, "// is for integers that are known when compiling; / floors on integer tensors")
               : node;
}

static bool is_cut_at_a_comma(const Doc *formula) {
    int open = 0;
    for (const char *at = formula->text; at && *at; at++) open += (*at == '(') - (*at == ')');
    return open > 0 && formula[2].kind == DOC_NULL;
}

static Doc expand_formula(Expansion *x, const Scope *scope, const Doc *doc, Context context) {
    static const char *const keys[] = {"name", "expr", "sharding", "stage", "recompute", "phase", NULL};
    Doc shown = as_setting(x, &(Scope){.origin = scope->origin}, doc), sharding;
    const Doc *text = doc_get(doc, "expr");
    if (text < doc_value(doc, doc->count - 1) && is_cut_at_a_comma(text))
        return REFUSE(text, "inside { }, YAML ends a formula at its first comma; put it in quotes");
    const Doc *formula =
        check_keys(x->reader, &shown, keys, "a formula") ? read_formula(x->reader, doc_get(&shown, "expr")) : NULL;
    if (!formula) return broken(x, doc->pos);
    if (!context.sharding && doc_get(doc, "sharding"))
        sharding = as_setting(x, scope, doc_get(doc, "sharding")), context.sharding = &sharding;
    Doc result = expand_nested(x, scope, formula, context);
    if (formula->kind != DOC_MAP && context.sharding) return REFUSE(doc, "only an op's result can be given a sharding");
    if (result.kind != DOC_MAP) return result;
    return add_node(x, &result, context.name ? *context.name : unused_name(x, result.pos, context.owner, "expr"),
                    context);
}

/* Returns a number, a value's name, or a node that has no name yet. */
static Doc expand_nested(Expansion *x, const Scope *scope, const Doc *doc, Context context) {
    if (doc->kind != DOC_MAP) return as_operand(x, scope, doc);
    if (!context.name && doc_get(doc, "name")) return expand_named(x, scope, doc, context);
    context = with_keys_of(x, scope, doc, context);
    if (doc_get(doc, "expr")) return expand_formula(x, scope, doc, context);
    const Doc *function = find_function(x, scope, doc_get(doc, "op"));
    return function ? expand_call(x, scope, doc, function, context) : expand_op(x, scope, doc, context);
}

/* Returns the name of its value. */
static Doc expand_named(Expansion *x, const Scope *scope, const Doc *doc, Context context) {
    if (doc->kind != DOC_MAP)
        return REFUSE(doc, "a node must be an object, not %s", doc_describe(x->reader->scratch, doc));
    const Doc *given = doc_get(doc, "name");
    Doc name = given ? value_name(x, scope, given) : (Doc){0}, result;
    const Doc *call_name = context.name;
    if (given && !expect(x->reader, &name, DOC_STRING, "a name")) return broken(x, doc->pos);
    if (doc_get(doc, "repeat")) {
        result = expand_repeat(x, scope, doc, context);
    } else {
        if (!given && !call_name) return REFUSE(doc, "a node needs 'name'");
        context.name = given ? &name : call_name, context.owner = context.name->text;
        result = expand_nested(x, scope, doc, context);
        if (result.kind == DOC_MAP) result = add_node(x, &result, *context.name, context);
    }
    if ((given || call_name) && result.kind != DOC_STRING)
        return REFUSE(doc, "%s",
                      result.kind ? "a number has no dtype; make it a constant" : "this repeat has no node to name");
    if (given) define_name(x, &name, result.text);
    if (call_name) define_name(x, call_name, result.text);
    return result;
}

static bool check_function(Reader *reader, const Doc *function) {
    static const char *const keys[] = {"params", "inputs", "nodes", "outputs", "checks", "expr", NULL};
    if (!expect(reader, function, DOC_MAP, "a function") || !check_keys(reader, function, keys, "a function"))
        return false;
    const Doc *params = doc_get(function, "params"), *nodes = doc_get(function, "nodes");
    if (!nodes == !doc_get(function, "expr") || (nodes && !nodes->count))
        return FAIL(function, "a function needs either 'expr', or 'nodes' that end in its result");
    if (!nodes && (doc_get(function, "outputs") || doc_get(function, "checks")))
        return FAIL(function, "a function with outputs or checks needs 'nodes'");
    if (params && !expect(reader, params, DOC_LIST, "'params'")) return false;
    if (params && params->count > MAX_PARAMETERS) return FAIL(params, "past the limit of 64 parameters");
    for (int i = 0; params && i < params->count; i++) {
        const Doc *param = &params->items[i];
        if (!check_parameter(reader, param, "a parameter")) return false;
        if (is_among(param->text, node_keys) || is_ignored_key(param->text))
            return FAIL(param, "'%s' is a key of every node; give the parameter another name", param->text);
        for (int j = 0; j < i; j++)
            if (doc_is(&params->items[j], param->text)) return FAIL(param, "'%s' is listed twice", param->text);
    }
    return true;
}

static bool is_plain(const Doc *list) {
    for (int i = 0; list && list->kind == DOC_LIST && i < list->count; i++) {
        const Doc *item = &list->items[i], *args = item->kind == DOC_MAP ? doc_get(item, "args") : NULL;
        if (item->kind == DOC_MAP && (doc_get(item, "repeat") || doc_get(item, "expr"))) return false;
        for (int j = 0; args && args->kind == DOC_LIST && j < args->count; j++)
            if (args->items[j].kind == DOC_MAP) return false;
    }
    return true;
}

const Doc *expand_graph(Reader *reader, const Doc *root) {
    Expansion expansion = {
        reader, doc_get(root, "functions"), {.arena = reader->scratch}, .defined = {.arena = reader->scratch}};
    Expansion *x = &expansion;
    bool plain = !x->functions;
    for (int list = 0; list < LISTS; list++) plain = plain && is_plain(doc_get(root, list_keys[list]));
    if (plain) return root;
    int errors = reader->diag->errors;
    if (x->functions && !expect(reader, x->functions, DOC_MAP, "'functions'")) return NULL;
    for (int i = 0; x->functions && i < x->functions->count; i++)
        if (!is_ignored_key(doc_key(x->functions, i)->text) && check_function(reader, doc_value(x->functions, i)))
            *map_slot_string(&x->function_numbers, doc_key(x->functions, i)->text) = i;
    x->stopped = reader->diag->errors > errors;

    const Scope top = {.prefix = ""};
    expand_list(x, &top, root, INPUTS, (Context){0});
    expand_list(x, &top, root, NODES, (Context){0});
    Docs inner_outputs = x->lists[OUTPUTS]; /* they follow the graph's own */
    x->lists[OUTPUTS] = (Docs){0};
    expand_list(x, &top, root, OUTPUTS, (Context){0});
    FOR_EACH (output, inner_outputs) add_item(x, OUTPUTS, *output);
    expand_list(x, &top, root, CHECKS, (Context){0});
    if (reader->diag->errors > errors) return NULL;

    Docs map = {0};
    for (int list = 0; list < LISTS; list++) {
        const Doc *written = doc_get(root, list_keys[list]);
        Pos pos = (written ? written : root)->pos;
        if (written || x->lists[list].count)
            add_key(x, &map, pos, list_keys[list],
                    (Doc){.kind = DOC_LIST, .pos = pos, .count = x->lists[list].count, .items = x->lists[list].items});
    }
    Doc lists = map_of(root->pos, &map);
    return arena_copy(reader->scratch, &lists, sizeof lists);
}
