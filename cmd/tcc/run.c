#include "cmd/tcc/execute.h"
#include "lib/file.h"

#include <errno.h>
#include <stdlib.h>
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
    FOR_EACH (input, command->inputs) {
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

static int number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : 0;
}

static bool find_launcher(Command *command) {
    static const char *const launchers[][4] = {
        {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"},
        {"MPI_LOCALRANKID", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"},
        {"TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK", "LOCAL_RANK"},
    }; /* each begins with a variable that only this launcher sets */
    for (int i = 0; i < COUNT(launchers); i++) {
        if (!getenv(launchers[i][0]) || number_in(launchers[i][1]) < 2) continue;
        command->processes = number_in(launchers[i][1]);
        command->rank = number_in(launchers[i][2]);
        command->local_rank = number_in(launchers[i][3]);
    }
    int ranks = mesh_ranks(&command->graph->mesh);
    if (!command->processes) return true;
    if (command->rank) command->report = NULL;
    if (command->processes != ranks || command->rank < 0 || command->rank >= ranks || command->local_rank < 0)
        return complain(command,
                        "the launcher started %d processes, but the mesh has %d ranks; change one, with -n or --mesh",
                        command->processes, ranks);
    return strcmp(command->output, "-") != 0 ||
           complain(command, "under a launcher, -o must name a file that all ranks can see");
}

bool command_run(Command *command) {
    Execution execution;
    if (!load_plan(command) || !find_launcher(command)) return false;
    bool done = open_execution(command, 0, &execution) && run(&execution);
    close_execution(&execution);
    return done;
}
