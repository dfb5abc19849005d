#include "lib/file.h"

#include <errno.h>
#include <fcntl.h>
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

bool close_after(int file, bool done) {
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
