#include "codegen/testing/tool.h"

#include "lib/file.h"
#include "lib/process.h"
#include "lib/random.h"
#include "lib/safetensors.h"
#include "lib/write.h"
#include "runtime/include/tcc_checkpoint.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char scratch[4096];

_Noreturn static void give_up(const char *what, const char *detail) {
    fprintf(stderr, "%s\n%s\n", what, detail);
    exit(1);
}

static void remove_scratch(void) {
    DIR *directory = opendir(scratch);
    if (!directory) return;
    for (const struct dirent *entry; (entry = readdir(directory));) unlinkat(dirfd(directory), entry->d_name, 0);
    closedir(directory);
    rmdir(scratch);
}

static const char *setting(const char *variable, const char *otherwise) {
    const char *value = getenv(variable);
    return value && *value ? value : otherwise;
}

bool has_nvcc(void) { return setting("TCC_NVCC", NULL); }
bool is_soak(void) { return setting("TCC_SOAK", NULL); }

const char *scratch_file(Arena *arena, const char *name) {
    if (!*scratch) {
        snprintf(scratch, sizeof scratch, "%s/tcc-test-XXXXXX", setting("TMPDIR", "/tmp"));
        if (!mkdtemp(scratch)) give_up("cannot make a directory", scratch);
        atexit(remove_scratch);
    }
    return arena_printf(arena, "%s/%s", scratch, name);
}

const char *save_text(Arena *arena, const char *name, const char *text) {
    const char *path = scratch_file(arena, name);
    if (!write_file(arena, path, text, strlen(text))) give_up("cannot write", path);
    return path;
}

const char *save_tensor(Arena *arena, const char *name, const char *dtype, int64_t size, int element_bytes,
                        const void *data) {
    SavedTensor saved = {name, dtype, 1, &size, element_bytes, NULL};
    Text file = lay_out_safetensors(arena, &saved, 1);
    memcpy(saved.data, data, (size_t)(size * element_bytes));
    const char *path = scratch_file(arena, name);
    if (!write_file(arena, path, file.data, file.length)) give_up("cannot write", path);
    return path;
}

const char *file_text(Arena *arena, const char *path) {
    Text text = {.arena = arena};
    if (!read_file(path, MAX_FILE_BYTES, &text)) give_up("cannot read", path);
    return text_string(&text);
}

const char *workload_text(Arena *arena, const char *name) {
    return file_text(arena, arena_printf(arena, "testdata/workloads/%s.yaml", name));
}

const char *replaced(Arena *arena, const char *text, const char *old, const char *new) {
    Text result = {.arena = arena};
    if (!strstr(text, old)) give_up(text, arena_printf(arena, "has no '%s'", old));
    for (const char *at; (at = strstr(text, old)); text = at + strlen(old))
        text_printf(&result, "%.*s%s", (int)(at - text), text, new);
    text_add(&result, text);
    return text_string(&result);
}

int occurrences(const char *text, const char *part) {
    int count = 0;
    for (; (text = strstr(text, part)); text++) count++;
    return count;
}

static bool is_ready(const Doc *nodes, const bool *placed, int node) {
    const Doc *args = doc_get(&nodes->items[node], "args");
    for (int i = 0; args && i < node; i++)
        for (int a = 0; a < args->count; a++)
            if (!placed[i] && doc_is(&args->items[a], field(&nodes->items[i], "name")->text)) return false;
    return !placed[node];
}

const char *shuffled(Arena *arena, const char *graph, uint64_t seed) {
    Diag diag = {.messages = {.arena = arena}};
    const Doc *nodes = field(parse_document(arena, graph, strlen(graph), &diag), "nodes");
    const char **lines = arena_array(arena, const char *, nodes->count + 1);
    lines[0] = strstr(graph, "\nnodes:\n") + strlen("\nnodes:\n");
    for (int i = 0; i < nodes->count; i++) lines[i + 1] = strchr(lines[i], '\n') + 1;
    bool *placed = arena_array(arena, bool, nodes->count);
    Text text = {.arena = arena};
    text_append(&text, graph, (size_t)(lines[0] - graph));
    for (int left = nodes->count; left;) {
        int next = (int)random_below(&seed, nodes->count);
        if (!is_ready(nodes, placed, next)) continue;
        text_append(&text, lines[next], (size_t)(lines[next + 1] - lines[next]));
        placed[next] = true;
        left--;
    }
    text_add(&text, lines[nodes->count]);
    return text_string(&text);
}

static Answer ask(Arena *arena, const char *graph, const char *command, bool reports) {
    if (!strchr(graph, ':')) graph = workload_text(arena, graph);
    const char *path = save_text(arena, "graph.yaml", graph), *report = scratch_file(arena, "report.json");
    bool compiles = !strncmp(command, "compile", strlen("compile"));
    Words words = {0};
    ADD_WORDS(arena, &words, setting("TCC", "build/tcc"));
    add_split(arena, &words, compiles ? command + strlen("compile") : command);
    ADD_WORDS(arena, &words, path);
    if (reports) ADD_WORDS(arena, &words, "--report", report);
    if (!compiles && strcmp(command, "explain") != 0) ADD_WORDS(arena, &words, "--device", "host");
    if (compiles && !strstr(command, " -o ")) ADD_WORDS(arena, &words, "-o", scratch_file(arena, "kernels.cu"));
    Text said = {.arena = arena};
    Answer answer = {.status = run_program(&words, &said, true)};
    answer.said = text_string(&said);
    if (answer.status || !reports) return answer;
    Diag diag = {.messages = {.arena = arena}};
    answer.report = load_document(arena, report, &diag);
    if (!answer.report) give_up(graph, text_string(&diag.messages));
    return answer;
}

#define FORMAT_ARGUMENTS(text, format)                                                                                 \
    Text text = {.arena = arena};                                                                                      \
    va_list args;                                                                                                      \
    va_start(args, format);                                                                                            \
    text_vprintf(&(text), format, args);                                                                               \
    va_end(args)

Answer ask_tcc(Arena *arena, const char *graph, const char *command, ...) {
    FORMAT_ARGUMENTS(line, command);
    return ask(arena, graph, line.data, true);
}

const Doc *report_of(Arena *arena, const char *graph, const char *command, ...) {
    FORMAT_ARGUMENTS(line, command);
    Answer answer = ask(arena, graph, line.data, true);
    if (answer.status)
        give_up(graph, arena_printf(arena, "tcc %s: status %d\n%s", line.data, answer.status, answer.said));
    return answer.report;
}

const char *explanation(Arena *arena, const char *graph) { return ask(arena, graph, "explain", false).said; }

const void *run_for(Arena *arena, const char *graph, const char *flags, const char *output) {
    Answer answer = ask(arena, graph, arena_printf(arena, "run -o %s %s", scratch_file(arena, "out"), flags), false);
    if (answer.status) give_up(graph, answer.said);
    return output ? last_output(arena, output) : NULL;
}

const void *last_output(Arena *arena, const char *output) {
    tcc_checkpoint *file = tcc_checkpoint_create();
    const tcc_stored *stored =
        tcc_checkpoint_add(file, scratch_file(arena, "out")) ? tcc_checkpoint_find(file, output) : NULL;
    if (!stored) give_up("the run did not write", output);
    const void *bytes = arena_copy(arena, stored->data, stored->bytes);
    tcc_checkpoint_destroy(file);
    return bytes;
}

const Doc *field(const Doc *report, const char *path) {
    for (const char *at = path; *at; at += *at == '.') {
        char key[64];
        size_t length = strcspn(at, ".");
        snprintf(key, sizeof key, "%.*s", (int)length, at);
        if (!(report = doc_get(report, key))) give_up("the report lacks", path);
        at += length;
    }
    return report;
}

bool step_has(const Doc *step, const char *key, const char *value) {
    const Doc *found = doc_get(step, key);
    for (int i = 0; found && found->kind == DOC_LIST && i < found->count; i++)
        if (doc_is(&found->items[i], value)) return true;
    return found && doc_is(found, value);
}

int count_steps(const Doc *report, const char *key, const char *value) {
    int count = 0;
    FOR_EACH_STEP (step, report) count += step_has(step, key, value);
    return count;
}

const Doc *matmul_step(const Doc *report, const char *node) {
    FOR_EACH_STEP (step, report)
        if (step_has(step, "nodes", node) && figure(step, "flops")) return step;
    give_up("no step multiplies for", node);
}

int add_case(Batch *batch, const char *lines, ...) {
    Arena *arena = batch->arena;
    FORMAT_ARGUMENTS(text, lines);
    lines = replaced(arena, text.data, "#", arena_printf(arena, "_%d", batch->cases));
    for (const char *line = lines; *line; line += *line == '\n') {
        Text *list = &batch->lists[*line == 'i' ? 0 : *line == 'n' ? 1 : 2];
        line = strchr(line, ' ') + 1;
        int length = (int)strcspn(line, "\n");
        list->arena = arena;
        text_printf(list, "  - {name: %.*s}\n", length, line);
        line += length;
    }
    return batch->cases++;
}

const char *batch_text(const Batch *batch) {
    return arena_printf(batch->arena, "%s\ninputs:%s\n%snodes:\n%soutputs:\n%s", batch->header,
                        batch->lists[0].length ? "" : " []", text_string(&batch->lists[0]),
                        text_string(&batch->lists[1]), text_string(&batch->lists[2]));
}

static const char *run_nvcc(Arena *arena, int arch, const char *flags) {
    Words words = {0};
    Text said = {.arena = arena};
    ADD_WORDS(arena, &words, setting("TCC_NVCC", "nvcc"),
              arch == 90 ? "-gencode=arch=compute_90a,code=sm_90a" : arena_printf(arena, "-arch=sm_%d", arch),
              "-std=c++17", "-Iruntime/include", "-Werror", "all-warnings", scratch_file(arena, "kernels.cu"), "-o",
              scratch_file(arena, "built"));
    add_split(arena, &words, flags);
    return run_program(&words, &said, true) || said.length ? text_string(&said) : NULL;
}

const char *nvcc_faults(Arena *arena, int arch) {
    /* CUDA's own sinf and cosf keep an array in local memory, for huge arguments. */
    const char *source = file_text(arena, scratch_file(arena, "kernels.cu"));
    bool has_array = strstr(source, "sinf(") || strstr(source, "cosf(");
    return run_nvcc(arena, arch,
                    has_array ? "-cubin -Xptxas -warn-spills" : "-cubin -Xptxas -warn-spills,-warn-lmem-usage");
}

const char *nvcc_forced_faults(Arena *arena, int arch) {
    static const char bounds[] = "__launch_bounds__(";
    const char *rest = file_text(arena, scratch_file(arena, "kernels.cu"));
    Text source = {.arena = arena};
    for (const char *at; (at = strstr(rest, bounds)); rest = at) {
        at += strlen(bounds), at += strspn(at, "0123456789");
        text_printf(&source, "%.*s%s", (int)(at - rest), rest, *at == ')' ? ", 1" : "");
    }
    text_add(&source, rest);
    save_text(arena, "kernels.cu", text_string(&source));
    return nvcc_faults(arena, arch);
}

const char *nvcc_ptx(Arena *arena, int arch) {
    const char *faults = run_nvcc(arena, arch, "-ptx");
    if (faults) give_up("nvcc failed", faults);
    return file_text(arena, scratch_file(arena, "built"));
}
