#include "lib/process.h"

#include "lib/interrupt.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void add_words(Arena *arena, Words *words, const char *const *more) {
    for (; *more; more++) vec_push(arena, words, *more);
}

void add_split(Arena *arena, Words *words, const char *text) {
    for (char *rest = arena_strdup(arena, text), *word; (word = strsep(&rest, " "));)
        if (*word) vec_push(arena, words, word);
}

static int finish(pid_t child, int from_child, Text *output) {
    char block[4096];
    for (ssize_t got; (got = read(from_child, block, sizeof block)) > 0 || (got < 0 && errno == EINTR);)
        text_append(output, block, (size_t)max64(got, 0));
    int status = 0;
    while (waitpid(child, &status, 0) < 0)
        if (errno != EINTR) return CANNOT_START;
    return WIFEXITED(status) ? WEXITSTATUS(status) : KILLED_BY + WTERMSIG(status);
}

int run_program(const Words *command, Text *output, bool with_errors) {
    char **argv = arena_array(output->arena, char *, command->count + 1);
    memcpy((void *)argv, (const void *)command->items, (size_t)command->count * sizeof *argv);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return CANNOT_START;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    if (with_errors) posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    pid_t child;
    hold_interrupts();
    int failure = posix_spawnp(&child, command->items[0], &actions, NULL, argv, environ);
    if (!failure) track_child(child);
    allow_interrupts();
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    int status = failure ? CANNOT_START : finish(child, ends[0], output);
    track_child(0);
    close(ends[0]);
    if (failure) errno = failure;
    return status;
}

const char *find_program(Arena *arena, const char *name) {
    if (strchr(name, '/')) return access(name, X_OK) ? NULL : name;
    const char *path = getenv("PATH");
    for (char *rest = arena_strdup(arena, path ? path : "/usr/bin:/bin"), *directory;
         (directory = strsep(&rest, ":"));) {
        const char *file = arena_printf(arena, "%s/%s", *directory ? directory : ".", name);
        if (!access(file, X_OK)) return file;
    }
    return NULL;
}
