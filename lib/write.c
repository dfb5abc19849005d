#include "lib/write.h"

#include "lib/file.h"
#include "lib/interrupt.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_LINKS = 40 };

int descriptor_of(const char *path) {
    static const char *const folders[] = {"/dev/fd/", "/proc/self/fd/"};
    if (!strcmp(path, "-") || !strcmp(path, "/dev/stdout")) return STDOUT_FILENO;
    if (!strcmp(path, "/dev/stderr")) return STDERR_FILENO;
    for (int i = 0; i < COUNT(folders); i++) {
        if (strncmp(path, folders[i], strlen(folders[i])) != 0) continue;
        char *end;
        long number = strtol(path + strlen(folders[i]), &end, 10);
        if (!*end && end > path + strlen(folders[i]) && number <= INT_MAX) return (int)number;
    }
    return -1;
}

bool is_stream(const char *path) {
    struct stat status;
    return descriptor_of(path) >= 0 || (!stat(path, &status) && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode));
}

const char *follow_links(Arena *arena, const char *path) {
    char target[PATH_MAX];
    ssize_t length;
    for (int i = 0; i < MOST_LINKS && (length = readlink(path, target, sizeof target)) > 0; i++)
        path = arena_printf(arena, "%.*s%.*s", *target == '/' ? 0 : (int)(base_name(path) - path), path, (int)length,
                            target);
    return path;
}

static bool write_all(int file, const Text *text) {
    for (size_t done = 0; done < text->length;) {
        ssize_t wrote = write(file, text->data + done, text->length - done);
        if (wrote < 0 && errno != EINTR) return false;
        if (wrote > 0) done += (size_t)wrote;
    }
    return true;
}

static bool write_stream(const NewFile *file) {
    if (descriptor_of(file->path) >= 0) return write_all(descriptor_of(file->path), &file->text);
    int stream = open(file->path, O_WRONLY | O_CLOEXEC);
    return stream >= 0 && close_after(stream, write_all(stream, &file->text));
}

static bool holds(const char *path, const Text *text) {
    Arena scratch = {0};
    Text old = {.arena = &scratch};
    bool same = read_file(path, text->length, &old) && old.length == text->length &&
                !memcmp(text_string(&old), text_string(text), old.length);
    arena_free(&scratch);
    return same;
}

/* A file's next contents, beside its place. */
typedef struct {
    const NewFile *file;
    const char *place, *contents, *old; /* `old` is a second name of what it replaces, to put that back */
    bool existed;
} Staged;

typedef struct {
    Arena *arena;
    Vec(Staged) staged;
    Vec(Temporary *) made; /* files and directories, in order */
} Writer;

static void track(Writer *w, const char *path) {
    Temporary *temporary = arena_copy(w->arena, &(Temporary){.path = path}, sizeof *temporary);
    vec_push(w->arena, &w->made, temporary);
    track_temporary(temporary);
}

static bool make_parents(Writer *w, const char *path) {
    bool made = true;
    hold_interrupts();
    for (const char *slash = path; made && (slash = strchr(slash + 1, '/'));) {
        const char *parent = arena_printf(w->arena, "%.*s", (int)(slash - path), path);
        if (!mkdir(parent, 0777))
            track(w, parent);
        else
            made = errno == EEXIST;
    }
    allow_interrupts();
    return made;
}

static bool stage(Writer *w, const NewFile *file) {
    if (file->makes_directories && !make_parents(w, file->path)) return false;
    struct stat status;
    bool exists = !stat(file->path, &status);
    if (exists && S_ISDIR(status.st_mode)) return errno = EISDIR, false;
    if (!exists && errno != ENOENT) return false;
    if (exists && (size_t)status.st_size == file->text.length && holds(file->path, &file->text)) return true;
    const char *place = follow_links(w->arena, file->path);
    char *contents = arena_printf(w->arena, "%.*s.tcc-XXXXXX", (int)(base_name(place) - place), place);
    hold_interrupts();
    int descriptor = mkostemp(contents, O_CLOEXEC);
    if (descriptor >= 0) track(w, contents);
    allow_interrupts();
    if (descriptor < 0) return false;
    vec_push(w->arena, &w->staged, (Staged){file, place, contents, NULL, exists});
    mode_t mask = umask(0);
    umask(mask);
    (void)fchmod(descriptor, exists ? status.st_mode & 0777 : 0666 & ~mask); /* not every file system has modes */
    return close_after(descriptor, write_all(descriptor, &file->text));
}

static void put_back(const Staged *staged) {
    int cause = errno;
    if (staged->old) rename(staged->old, staged->place);
    if (!staged->existed) unlink(staged->place);
    errno = cause;
}

/* Returns the path that failed, or NULL. */
static const char *take_places(Writer *w) {
    FOR_EACH (staged, w->staged) {
        const char *old = arena_printf(w->arena, "%s.old", staged->contents);
        bool is_last = staged + 1 == w->staged.items + w->staged.count;
        if (staged->existed && !is_last && !link(staged->place, old)) track(w, staged->old = old);
        if (!rename(staged->contents, staged->place)) continue;
        for (const Staged *done = w->staged.items; done < staged; done++) put_back(done);
        return staged->file->path;
    }
    return NULL;
}

const char *write_files(Arena *arena, const NewFile *files, int count) {
    Writer w = {.arena = arena};
    const char *failed = NULL;
    FOR_EACH_OF (file, files, count)
        if (!failed && !file->removes && !is_stream(file->path) && !stage(&w, file)) failed = file->path;
    FOR_EACH_OF (file, files, count)
        if (!failed && is_stream(file->path) && !write_stream(file)) failed = file->path;
    hold_interrupts();
    if (!failed) failed = take_places(&w);
    FOR_EACH_OF (file, files, count)
        if (!failed && file->removes) unlink(file->path);
    while (w.made.count) remove_temporary(w.made.items[--w.made.count]); /* a directory that got its files stays */
    allow_interrupts();
    return failed;
}

bool write_file(Arena *arena, const char *path, const void *data, size_t size) {
    return !write_files(arena, &(NewFile){path, .text = {.data = (char *)data, .length = size}}, 1);
}
