/* tcc diff OLD NEW: how two plans differ. A graph is compiled, so that both sides are reports. */
#include "cmd/tcc/command.h"
#include "codegen/report/describe.h"
#include "ir/sizes/sizing.h"
#include "lib/digest.h"
#include "lib/document.h"
#include "lib/escape.h"

enum { MOST_LISTED = 6 };

static bool is_kind(const Doc *doc, DocKind kind) { return doc && doc->kind == kind; }
static const Doc *get(const Doc *map, const char *key) { return is_kind(map, DOC_MAP) ? doc_get(map, key) : NULL; }
static const char *word(const Doc *map, const char *key) {
    return get(map, key) && get(map, key)->text ? get(map, key)->text : "";
}

static int64_t figure(const Doc *map, const char *key, int scale) {
    const Doc *doc = get(map, key);
    double value = is_kind(doc, DOC_FLOAT) ? doc->number : is_kind(doc, DOC_INTEGER) ? (double)doc->integer : -1;
    return value >= 0 && value * scale < 0x1p60 ? (int64_t)(value * scale + 0.5) : -1;
}

static bool is_plan(const Doc *doc) {
    return is_kind(get(doc, "steps"), DOC_LIST) && is_kind(get(doc, "totals"), DOC_MAP);
}
static int listed(const Doc *buckets) {
    return is_kind(buckets, DOC_LIST) ? (int)min64(buckets->count, MAX_BUCKETS) : 0;
}

static const Doc *report_of(Command *command, const char *path) {
    Arena *arena = command->arena;
    Diag *diag = arena_new(arena, Diag), *usual = command->diag;
    diag->messages.arena = arena;
    const Doc *report = load_document(arena, path, diag);
    if (report && !get(report, "totals")) {
        Text text = {.arena = arena};
        command->document = report, command->diag = diag;
        if (load_plan(command)) print_report(&text, command->plan, NULL);
        command->diag = usual;
        report = text.length ? parse_document(arena, text.data, text.length, diag) : NULL;
    }
    text_add(&usual->messages, text_string(&diag->messages));
    if (!report || is_plan(report)) return report;
    complain(command, "%s is neither a graph nor a report", path);
    return NULL;
}

static const char *count_text(Arena *arena, int64_t count) { return arena_printf(arena, "%lld", LL(count)); }
static const char *us_text(Arena *arena, int64_t ns) { return arena_printf(arena, "%s us", time_text(arena, ns)); }

static void compare_totals(Text *out, const Doc *old, const Doc *new) {
    static const struct {
        const char *key, *label;
        const char *(*text)(Arena *, int64_t);
    } totals[] = {{"collectives", "collectives", count_text},
                  {"bytes_sent", "bytes sent", bytes_text},
                  {"kernels", "kernel launches", count_text},
                  {"matmuls", "matmuls", count_text},
                  {"kernel_bytes", "bytes that kernels move", bytes_text},
                  {"input_bytes", "memory for inputs", bytes_text},
                  {"output_bytes", "memory for outputs", bytes_text},
                  {"workspace_bytes", "memory for workspace", bytes_text},
                  {"estimated_us", "estimated time", us_text},
                  {"estimated_exposed_comm_us", "exposed communication", us_text}};
    for (int i = 0; i < COUNT(totals); i++) {
        int scale = totals[i].text == us_text ? 1000 : 1;
        int64_t a = figure(get(old, "totals"), totals[i].key, scale),
                b = figure(get(new, "totals"), totals[i].key, scale);
        if (a < 0 || b < 0 || a == b) continue;
        text_printf(out, "%s: %s -> %s (%s%s)\n", totals[i].label, totals[i].text(out->arena, a),
                    totals[i].text(out->arena, b), b > a ? "+" : "-",
                    totals[i].text(out->arena, b > a ? b - a : a - b));
    }
}

static const Doc *last_node(const Doc *step) {
    const Doc *nodes = get(step, "nodes");
    return is_kind(nodes, DOC_LIST) && nodes->count && nodes->items[nodes->count - 1].text
               ? &nodes->items[nodes->count - 1]
               : NULL;
}

/* What a step does, and what for. A kernel's own name changes with its text, which is no change of plan. */
static const char *step_text(Arena *arena, const Doc *step, bool named) {
    const Doc *axes = get(step, "axes");
    Text text = {.arena = arena};
    text_add(&text, *word(step, "collective") ? word(step, "collective") : word(step, "kind"));
    for (int i = 0; is_kind(axes, DOC_LIST) && i < axes->count; i++)
        text_printf(&text, "%s%s", i ? ", " : " over ", axes->items[i].text ? axes->items[i].text : "");
    if (get(step, "strategy"))
        text_printf(&text, " by %s", strcmp(word(step, "strategy"), "none") ? word(step, "strategy") : "NCCL");
    if (named) text_printf(&text, " for '%s'", last_node(step) ? last_node(step)->text : word(step, "name"));
    return text_string(&text);
}

/* Lists the steps that `steps` has more of than `others`, if names alone do not account for them. */
static void list_surplus(Text *out, char sign, const Doc *steps, const Doc *others) {
    Arena *arena = out->arena;
    Map counts = {.arena = arena};
    Series series = series_new(arena);
    for (int i = 0; i < steps->count + others->count; i++) {
        const Doc *step = i < steps->count ? &steps->items[i] : &others->items[i - steps->count];
        if (last_node(step)) series_add(&series, last_node(step)->text);
        for (int named = 0; named < 2; named++)
            *map_slot_string(&counts, step_text(arena, step, named)) += i < steps->count ? 1 : -1;
    }
    Digest digest = {&series, .numbers = {.arena = arena}};
    FOR_EACH_OF (step, steps->items, steps->count) {
        const char *text = step_text(arena, step, true);
        if (map_get_string(&counts, step_text(arena, step, false)) <= MAP_ABSENT ||
            map_get_string(&counts, text) <= MAP_ABSENT)
            continue;
        --*map_slot_string(&counts, text), --*map_slot_string(&counts, step_text(arena, step, false));
        digest_add(&digest, text, max64(0, figure(step, "estimated_us", 1)) % INT32_MAX);
    }
    digest_sort(&digest);
    for (int i = 0; i < digest.entries.count && i < MOST_LISTED; i++)
        text_printf(out, "%c %s\n", sign, escape_terminal(arena, digest_text(arena, &digest.entries.items[i])));
    if (digest.entries.count > MOST_LISTED)
        text_printf(out, "%c and %d more\n", sign, digest.entries.count - MOST_LISTED);
}

static void compare_plans(Text *out, const Doc *old, const Doc *new) {
    compare_totals(out, old, new);
    list_surplus(out, '-', get(old, "steps"), get(new, "steps"));
    list_surplus(out, '+', get(new, "steps"), get(old, "steps"));
}

static const char *bucket_text(Arena *arena, const Doc *bucket) {
    const Doc *sizes = get(bucket, "sizes");
    Text text = {.arena = arena};
    for (int i = 0; is_kind(sizes, DOC_MAP) && i < sizes->count; i++)
        text_printf(&text, "%s%s = %s", i ? ", " : "", doc_key(sizes, i)->text, word(sizes, doc_key(sizes, i)->text));
    return escape_terminal(arena, text_string(&text));
}

static const Doc *find_bucket(Arena *arena, const Doc *report, const char *sizes) {
    const Doc *buckets = get(report, "buckets");
    for (int i = 0; i < listed(buckets); i++)
        if (!strcmp(bucket_text(arena, &buckets->items[i]), sizes)) return &buckets->items[i];
    return NULL;
}

/* The largest are compared as the plans themselves. */
static void compare_buckets(Text *out, const Doc *old, const Doc *new) {
    Arena *arena = out->arena;
    for (int is_new = 0; is_new < 2; is_new++) {
        const Doc *buckets = get(is_new ? new : old, "buckets");
        for (int i = 0; i < listed(buckets); i++) {
            const char *sizes = bucket_text(arena, &buckets->items[i]);
            const Doc *other = find_bucket(arena, is_new ? old : new, sizes);
            Text changes = {.arena = arena};
            if (!other) text_printf(out, "%c the bucket %s\n", is_new ? '+' : '-', sizes);
            if (is_new && i < buckets->count - 1 && is_plan(other) && is_plan(&buckets->items[i]))
                compare_plans(&changes, other, &buckets->items[i]);
            if (changes.length) text_printf(out, "\nin the bucket %s:\n%s", sizes, changes.data);
        }
    }
}

bool command_diff(Command *command) {
    if (!claim_input(command, "the graph", command->second_file)) return false;
    const Doc *old = report_of(command, command->file), *new = report_of(command, command->second_file);
    if (!old || !new) return false;
    Text *out = add_output(command, command->output);
    for (const char *const *key = (const char *const[]){"target", "ranks", NULL}; *key; key++)
        if (strcmp(word(old, *key), word(new, *key)) != 0)
            text_printf(out, "%s: %s -> %s\n", *key, escape_terminal(out->arena, word(old, *key)),
                        escape_terminal(out->arena, word(new, *key)));
    compare_plans(out, old, new);
    compare_buckets(out, old, new);
    command->found_differences = out->length;
    if (!out->length) text_add(out, "the plans are the same\n");
    return true;
}
