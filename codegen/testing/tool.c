#include "codegen/testing/tool.h"

#include "lib/file.h"
#include "lib/process.h"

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

static Answer ask(Arena *arena, const char *graph, const char *command) {
    const char *path = scratch_file(arena, "graph.yaml"), *report = scratch_file(arena, "report.json");
    if (!strchr(graph, ':')) graph = workload_text(arena, graph);
    if (!write_file(arena, path, graph, strlen(graph))) give_up("cannot write", path);
    bool compiles = !strncmp(command, "compile", strlen("compile"));
    Words words = {0};
    ADD_WORDS(arena, &words, setting("TCC", "build/tcc"));
    add_split(arena, &words, compiles ? command + strlen("compile") : command);
    ADD_WORDS(arena, &words, path, "--report", report);
    if (!compiles) ADD_WORDS(arena, &words, "--device", "host");
    if (compiles && !strstr(command, " -o ")) ADD_WORDS(arena, &words, "-o", scratch_file(arena, "kernels.cu"));
    Text said = {.arena = arena};
    Answer answer = {.status = run_program(&words, &said, true)};
    answer.said = text_string(&said);
    if (answer.status) return answer;
    Diag diag = {.messages = {.arena = arena}};
    answer.report = load_document(arena, report, &diag);
    if (!answer.report) give_up(graph, text_string(&diag.messages));
    return answer;
}

#define FORMAT_COMMAND(text)                                                                                           \
    Text text = {.arena = arena};                                                                                      \
    va_list args;                                                                                                      \
    va_start(args, command);                                                                                           \
    text_vprintf(&text, command, args);                                                                                \
    va_end(args)

Answer ask_tcc(Arena *arena, const char *graph, const char *command, ...) {
    FORMAT_COMMAND(line);
    return ask(arena, graph, line.data);
}

const Doc *report_of(Arena *arena, const char *graph, const char *command, ...) {
    FORMAT_COMMAND(line);
    Answer answer = ask(arena, graph, line.data);
    if (answer.status)
        give_up(graph, arena_printf(arena, "tcc %s: status %d\n%s", line.data, answer.status, answer.said));
    return answer.report;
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

int count_steps(const Doc *report, const char *key, const char *value) {
    int count = 0;
    FOR_EACH_STEP (step, report) {
        const Doc *found = doc_get(step, key);
        bool holds = found && doc_is(found, value);
        for (int i = 0; found && found->kind == DOC_LIST && i < found->count; i++)
            holds |= doc_is(&found->items[i], value);
        count += holds;
    }
    return count;
}

static const char *run_nvcc(Arena *arena, int arch, const char *flags) {
    Words words = {0};
    Text said = {.arena = arena};
    ADD_WORDS(arena, &words, setting("TCC_NVCC", "nvcc"), arena_printf(arena, "-arch=sm_%d", arch), "-std=c++17",
              "-Iruntime/include", "-Werror", "all-warnings", scratch_file(arena, "kernels.cu"), "-o",
              scratch_file(arena, "built"));
    add_split(arena, &words, flags);
    return run_program(&words, &said, true) || said.length ? text_string(&said) : NULL;
}

const char *nvcc_faults(Arena *arena, int arch) {
    return run_nvcc(arena, arch, "-cubin -Xptxas -warn-spills,-warn-lmem-usage");
}

const char *nvcc_ptx(Arena *arena, int arch) {
    const char *faults = run_nvcc(arena, arch, "-ptx");
    if (faults) give_up("nvcc failed", faults);
    return file_text(arena, scratch_file(arena, "built"));
}
