#include "lib/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool read_all(int file, size_t limit, Text *text) {
    struct stat status;
    bool known = !fstat(file, &status) && S_ISREG(status.st_mode);
    size_t total = known ? (size_t)status.st_size : 0;
    if (total <= limit) text_reserve(text, total);
    for (size_t start = text->length; total <= limit; total = text->length - start) {
        char block[1 << 16];
        ssize_t got = read(file, block, sizeof block);
        if (got == 0 || (got < 0 && errno != EINTR)) return got == 0;
        if (got > 0) text_append(text, block, (size_t)got);
    }
    errno = EFBIG;
    return false;
}

static bool close_after(int file, bool done) {
    int cause = errno;
    if (close(file) && done) return false;
    errno = cause;
    return done;
}

bool read_file(const char *path, size_t limit, Text *text) {
    if (!strcmp(path, "-")) return read_all(STDIN_FILENO, limit, text);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    return file >= 0 && close_after(file, read_all(file, limit, text));
}

static bool write_all(int file, const char *data, size_t size) {
    while (size) {
        ssize_t wrote = write(file, data, size);
        if (wrote < 0 && errno != EINTR) return false;
        if (wrote > 0) data += wrote, size -= (size_t)wrote;
    }
    return true;
}

static bool holds(const char *path, const void *data, size_t size) {
    Arena scratch = {0};
    Text old = {.arena = &scratch};
    bool same = read_file(path, size, &old) && old.length == size && (!size || !memcmp(old.data, data, size));
    arena_free(&scratch);
    return same;
}

bool stage_file(Arena *arena, const char *path, const void *data, size_t size, StagedFile *staged) {
    *staged = (StagedFile){.path = path};
    if (!strcmp(path, "-")) return write_all(STDOUT_FILENO, data, size);
    struct stat status;
    bool exists = !stat(path, &status);
    if (exists && !S_ISREG(status.st_mode)) {
        int file = open(path, O_WRONLY | O_CLOEXEC);
        return file >= 0 && close_after(file, write_all(file, data, size));
    }
    if (exists && (size_t)status.st_size == size && holds(path, data, size)) return true;
    char *target = realpath(path, NULL); /* a link stays a link */
    if (target) staged->path = arena_strdup(arena, target);
    free(target);

    char *temporary =
        arena_printf(arena, "%.*s.tcc-XXXXXX", (int)(base_name(staged->path) - staged->path), staged->path);
    int file = mkostemp(temporary, O_CLOEXEC);
    if (file < 0) return false;
    staged->temporary = temporary;
    mode_t mask = umask(0);
    umask(mask);
    (void)fchmod(file, exists ? status.st_mode & 0777 : 0666 & ~mask); /* not every file system has modes */
    if (close_after(file, write_all(file, data, size))) return true;
    discard_file(staged);
    return false;
}

bool commit_file(StagedFile *staged) {
    bool done = !staged->temporary || !rename(staged->temporary, staged->path);
    if (done) staged->temporary = NULL;
    discard_file(staged);
    return done;
}

void discard_file(StagedFile *staged) {
    int cause = errno;
    if (staged->temporary) unlink(staged->temporary);
    staged->temporary = NULL;
    errno = cause;
}

bool write_file(Arena *arena, const char *path, const void *data, size_t size) {
    StagedFile staged;
    return stage_file(arena, path, data, size, &staged) && commit_file(&staged);
}

bool make_directories(Arena *arena, const char *path, unsigned mode) {
    char *prefix = arena_printf(arena, "%s/", path);
    for (char *slash = strchr(prefix + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(prefix, mode) && errno != EEXIST) return false;
        *slash = '/';
    }
    return true;
}

const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}
