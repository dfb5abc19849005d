/* tcc --emit runtime -o DIR. The user names none of these files, so a list of their digests goes with them: the next
 * time, a file is replaced or dropped only if it is still as tcc wrote it. */
#include "cmd/tcc/command.h"
#include "lib/file.h"
#include "lib/sha256.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char makefile[] =
    "# Builds build/lib/libtccrt-host.a and, where there is a CUDA toolkit, build/lib/libtccrt.a.\n"
    "BUILD ?= build\nCFLAGS ?= -O2\nSTRICT := -std=c11 -D_GNU_SOURCE -ffp-contract=off\n"
    ".DEFAULT_GOAL := all\ninclude runtime/runtime.mk\nall: $(RUNTIME_LIBRARIES)\n";
static const char list_name[] = "runtime/SHA256SUMS", list_title[] = "# The files that tcc --emit runtime wrote.\n";

typedef struct {
    Command *command;
    Text old_list, list;
} Copier;

static const char *place_of(const Copier *c, const char *name) {
    return arena_printf(c->command->arena, "%s/%s", c->command->output, name);
}

static const char *list_line(Arena *arena, const char *name, const Text *text) {
    return arena_printf(arena, "%s  %s\n", sha256_hex(arena, text_string(text), text->length), name);
}

/* False if something is there that is no file, or cannot be read. */
static bool read_old(const char *path, Text *old, bool *exists) {
    *exists = !access(path, F_OK);
    return !*exists || (!is_stream(path) && read_file(path, INT32_MAX, old));
}

static bool refuse(const Copier *c, const char *name) {
    return complain(c->command, "%s is not as tcc wrote it, and would be lost; move it, or choose another -o",
                    place_of(c, name));
}

static bool add_file(Copier *c, const char *name, const Text *text) {
    Arena *arena = c->command->arena;
    Text old = {.arena = arena};
    bool exists;
    text_add(&c->list, list_line(arena, name, text));
    if (!claim_output(c->command, "another of the runtime's files", place_of(c, name))) return false;
    if (!read_old(place_of(c, name), &old, &exists)) return refuse(c, name);
    const char *line = list_line(arena, name, &old);
    if (exists && !strstr(text_string(&c->old_list), line) && !strstr(c->list.data, line)) return refuse(c, name);
    *add_output(c->command, place_of(c, name)) = *text;
    return true;
}

static int is_source(const struct dirent *entry) { return *entry->d_name != '.' && !strstr(entry->d_name, "_test."); }

static bool add_tree(Copier *c, const char *name) {
    Arena *arena = c->command->arena;
    const char *from = installed(arena, arena_printf(arena, "share/tcc/%s", name));
    struct dirent **entries;
    int count = scandir(from, &entries, is_source, alphasort);
    if (count < 0) {
        Text text = {.arena = arena};
        if (errno != ENOTDIR || !read_file(from, INT32_MAX, &text))
            return complain(c->command, "cannot read %s: %s", from, strerror(errno));
        return claim_input(c->command, "tcc's own copy", from) && add_file(c, name, &text);
    }
    bool done = true;
    for (int i = 0; i < count; free(entries[i++]))
        done = done && add_tree(c, arena_printf(arena, "%s/%s", name, entries[i]->d_name));
    free((void *)entries);
    return done;
}

/* The Makefile would build the sources that only an earlier release had. */
static void drop_former_files(const Copier *c) {
    Arena *arena = c->command->arena;
    for (char *rest = arena_strdup(arena, text_string(&c->old_list)), *line; (line = strsep(&rest, "\n"));) {
        if (strlen(line) <= SHA256_DIGITS + 2) continue;
        const char *name = line + SHA256_DIGITS + 2;
        if (strncmp(name, "runtime/", 8) != 0 || strstr(name, "..") ||
            strstr(c->list.data, arena_printf(arena, "  %s\n", name)))
            continue;
        Text old = {.arena = arena};
        bool exists;
        if (read_old(place_of(c, name), &old, &exists) && !strncmp(list_line(arena, name, &old), line, SHA256_DIGITS))
            vec_push(arena, &c->command->outputs,
                     arena_copy(arena, &(NewFile){place_of(c, name), .removes = true}, sizeof(NewFile)));
    }
}

bool command_emit_runtime(Command *command) {
    Copier c = {command, {.arena = command->arena}, {.arena = command->arena}};
    bool exists;
    if (!read_old(place_of(&c, list_name), &c.old_list, &exists) ||
        (exists && strncmp(text_string(&c.old_list), list_title, strlen(list_title)) != 0))
        return refuse(&c, list_name);
    text_add(&c.list, list_title);
    if (!add_file(&c, "Makefile", &(Text){.data = (char *)makefile, .length = sizeof makefile - 1}) ||
        !add_tree(&c, "runtime"))
        return false;
    drop_former_files(&c);
    *add_output(command, place_of(&c, list_name)) = c.list;
    return true;
}
