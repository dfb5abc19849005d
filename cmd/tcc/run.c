#include "cmd/tcc/execute.h"
#include "lib/file.h"

#include <errno.h>
#include <string.h>

/* The driver maps its files, so a standard stream goes by way of one. */
static bool copy_file(Command *command, const char *from, const char *to) {
    Text text = {.arena = command->arena};
    if (!read_file(from, SIZE_MAX / 4, &text)) return complain(command, "cannot read %s: %s", from, strerror(errno));
    return write_output(command, to, &text);
}

static bool run(Execution *execution) {
    Command *command = execution->command;
    Words files = {0};
    FOR_EACH(input, command->inputs) {
        const char *path = strcmp(*input, "-") ? *input : work_file(execution, "in");
        if (path != *input && !copy_file(command, "-", path)) return false;
        ADD_WORDS(command->arena, &files, "-i", path);
    }
    bool streamed = !strcmp(command->output, "-") || !strcmp(command->output, "/dev/stdout");
    const char *output = streamed ? work_file(execution, "out") : command->output;
    ADD_WORDS(command->arena, &files, "-o", output);
    return execute(execution, command->seed, &files, NULL) && (!streamed || copy_file(command, output, "-")) &&
           write_report(command, execution->counted ? &execution->measured : NULL);
}

bool command_run(Command *command) {
    Execution execution;
    if (!load_plan(command)) return false;
    bool done = open_execution(command, 0, &execution) && run(&execution);
    close_execution(&execution);
    return done;
}
