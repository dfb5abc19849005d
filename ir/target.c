#include "ir/target.h"

#include "ir/format/reader.h"

#include <unistd.h>

static const struct {
    const char *name, *text;
} built_in[] = {
#include "targets.inc"
};

/* The bounds keep the cost model's integers from overflowing or dividing by zero. */
#define FIELD(name, least, most)                                                                                       \
    { #name, offsetof(Target, name), least, most }
static const struct {
    const char *key;
    size_t offset;
    int64_t least, most;
} fields[] = {
    FIELD(arch, 80, 999),
    FIELD(sms, 1, 4096),
    FIELD(threads_per_sm, 1024, 65536),
    FIELD(shared_bytes_per_sm, 4096, 1 << 24),
    FIELD(shared_bytes_per_block, 4096, 1 << 24),
    FIELD(l2_bytes, 1024, (int64_t)1 << 36),
    FIELD(memory_bytes, 1 << 20, (int64_t)1 << 44),
    FIELD(memory_gb_per_s, 1, 1000000),
    FIELD(f32_gflops, 1, 1000000000),
    FIELD(half_gflops, 1, 1000000000),
    FIELD(fp8_gflops, 0, 1000000000),
    FIELD(launch_ns, 0, 1000000000),
    FIELD(gpus_per_node, 1, MAX_RANKS),
    FIELD(link_gb_per_s, 1, 1000000),
    FIELD(link_latency_ns, 0, 1000000000),
    FIELD(network_gb_per_s, 1, 1000000),
    FIELD(network_latency_ns, 0, 1000000000),
    FIELD(copy_gb_per_s, 0, 1000000),
    FIELD(copy_latency_ns, 0, 1000000000),
    FIELD(multimem, 0, 1),
};

static const char *built_in_text(const char *name) {
    for (int i = 0; i < COUNT(built_in); i++)
        if (!strcmp(built_in[i].name, name)) return built_in[i].text;
    return NULL;
}

bool target_is_built_in(const char *name) { return built_in_text(name); }

static bool read_base(Reader *reader, const Doc *doc, Target *target) {
    const char *names[COUNT(built_in) + 1] = {0};
    for (int i = 0; i < COUNT(built_in); i++) names[i] = built_in[i].name;
    return read_choice(reader, doc, names, "'base'") >= 0 &&
           target_load(reader->scratch, doc->text, target, reader->diag);
}

static bool read_target(Arena *arena, const Doc *root, Target *target, Diag *diag) {
    Reader reader = {.scratch = arena, .diag = diag, .graph = &(Graph){.arena = arena}};
    const char *keys[COUNT(fields) + 3] = {"name", "base"};
    for (int i = 0; i < COUNT(fields); i++) keys[2 + i] = fields[i].key;
    if (!root || !expect(&reader, root, DOC_MAP, "a target") || !check_keys(&reader, root, keys, "a target"))
        return false;
    const Doc *base = doc_get(root, "base");
    if (base && !read_base(&reader, base, target)) return false;
    target->name = read_name(&reader, require(&reader, root, "name", "a target"));
    bool valid = target->name;
    for (int i = 0; i < COUNT(fields); i++) {
        const Doc *doc =
            base ? doc_get(root, fields[i].key) : require(&reader, root, fields[i].key, "a target without 'base'");
        int64_t *field = (int64_t *)((char *)target + fields[i].offset);
        valid &= doc ? read_bounded(&reader, doc, fields[i].key, fields[i].least, fields[i].most, field) : base != NULL;
    }
    if (valid && target->shared_bytes_per_block > target->shared_bytes_per_sm)
        return error_at(diag, root->pos, "a block cannot have more shared memory than its SM");
    return valid;
}

bool target_parse(Arena *arena, const char *text, size_t length, Target *target, Diag *diag) {
    return read_target(arena, parse_document(arena, text, length, diag), target, diag);
}

bool target_load(Arena *arena, const char *which, Target *target, Diag *diag) {
    Diag own = {.messages = diag->messages, .errors = diag->errors}; /* so that `diag` keeps its own file */
    const char *text = built_in_text(which);
    bool loaded;
    if (text) {
        loaded = target_parse(arena, text, strlen(text), target, &own);
    } else if (strpbrk(which, "./") || !access(which, F_OK)) {
        loaded = read_target(arena, load_document(arena, which, &own), target, &own);
    } else {
        Suggestion near = {.arena = arena, .word = which};
        for (int i = 0; i < COUNT(built_in); i++) suggest(&near, built_in[i].name);
        loaded = error_at(&own, (Pos){0}, "unknown target '%s'%s", which, suggestion_text(&near));
    }
    diag->messages = own.messages;
    diag->errors = own.errors;
    return loaded;
}
