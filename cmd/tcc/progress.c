#include "cmd/tcc/execute.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char line[128];
static volatile sig_atomic_t seconds;

/* The cursor goes back to the line's start, so that a message from the driver replaces it. */
static void tick(int signal_number) {
    (void)signal_number;
    seconds++;
    char clock[] = {(char)('0' + seconds / 600 % 10), (char)('0' + seconds / 60 % 10), ':',
                    (char)('0' + seconds / 10 % 6),   (char)('0' + seconds % 10),      '\r'};
    if (write(STDERR_FILENO, line, strlen(line)) > 0 && write(STDERR_FILENO, clock, sizeof clock) > 0) alarm(1);
}

void show_progress(const char *activity) {
    if (!isatty(STDERR_FILENO)) return;
    alarm(0);
    if (seconds) fprintf(stderr, "%*s\r", (int)strlen(line) + 5, "");
    seconds = 0;
    if (!activity) return;
    snprintf(line, sizeof line, "tcc: %s ", activity);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, NULL);
    alarm(1);
}
