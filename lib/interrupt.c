#include "lib/interrupt.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static Temporary *_Atomic latest;
static _Atomic pid_t running_child;
static _Atomic int holds, held_signal;

/* With only calls that a signal handler may make. */
static void remove_now(const Temporary *temporary) {
    int directory = temporary->has_files ? open(temporary->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    _Alignas(struct dirent64) char names[4096];
    for (ssize_t size; directory >= 0 && (size = getdents64(directory, names, sizeof names)) > 0;)
        for (const char *at = names; at < names + size; at += ((const struct dirent64 *)at)->d_reclen)
            unlinkat(directory, ((const struct dirent64 *)at)->d_name, 0);
    if (directory >= 0) close(directory);
    if (unlink(temporary->path)) rmdir(temporary->path);
}

static void remove_all(void) {
    for (; latest; latest = latest->earlier) remove_now(latest);
}

static void end_by(int signal_number) {
    held_signal = signal_number;
    if (holds) return;
    if (running_child && !kill(running_child, signal_number)) waitpid(running_child, NULL, 0);
    remove_all();
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

void hold_interrupts(void) {
    static const int signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    static bool installed;
    holds++;
    if (installed) return;
    installed = true;
    atexit(remove_all);
    struct sigaction action = {.sa_handler = end_by, .sa_flags = SA_RESTART}, before;
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        if (!sigaction(signals[i], NULL, &before) && before.sa_handler == SIG_DFL) sigaction(signals[i], &action, NULL);
}

void allow_interrupts(void) {
    if (!--holds && held_signal) end_by(held_signal);
}

void track_child(pid_t child) { running_child = child; }

void track_temporary(Temporary *temporary) {
    hold_interrupts();
    temporary->earlier = latest;
    latest = temporary;
    allow_interrupts();
}

void keep_temporary(Temporary *temporary) {
    if (latest == temporary) latest = temporary->earlier;
    for (Temporary *later = latest; later; later = later->earlier)
        if (later->earlier == temporary) later->earlier = temporary->earlier;
}

void remove_temporary(Temporary *temporary) {
    int cause = errno;
    remove_now(temporary);
    keep_temporary(temporary);
    errno = cause;
}
