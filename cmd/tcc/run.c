#include "cmd/tcc/execute.h"
#include "lib/file.h"

#include "runtime/include/tcc_checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A directory or an index stands for files that only the loader knows. */
static bool claim_checkpoints(Command *command) {
    tcc_checkpoint *checkpoint = tcc_checkpoint_create();
    bool claimed = checkpoint || complain(command, "out of memory");
    FOR_EACH (input, command->inputs) {
        if (claimed && !strcmp(*input, "-"))
            claimed = claim_input(command, "standard input", "-");
        else if (claimed && !tcc_checkpoint_add(checkpoint, *input))
            claimed = complain(command, "%s", tcc_checkpoint_error());
    }
    const char *path;
    for (size_t i = 0; claimed && (path = tcc_checkpoint_file(checkpoint, i)); i++)
        claimed = claim_input(command, arena_printf(command->arena, "the input %s", path), path);
    tcc_checkpoint_destroy(checkpoint);
    return claimed;
}

/* The driver maps its inputs, so a stream goes by way of a file. */
static bool save_standard_input(Command *command, const char *path) {
    Text text = {.arena = command->arena};
    if (!read_file("-", SIZE_MAX / 4, &text)) return complain(command, "cannot read -: %s", strerror(errno));
    return write_work_file(command, path, &text);
}

/* The driver's result comes back in memory, to be written with the report or not at all. */
static bool take_result(Command *command, int file) {
    size_t size = (size_t)lseek(file, 0, SEEK_END);
    char *data = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
    if (data == MAP_FAILED) return complain(command, "cannot read the result: %s", strerror(errno));
    *add_output(command, command->output) = (Text){.data = data, .length = size};
    return true;
}

static bool run(Execution *execution, bool runs_again) {
    Command *command = execution->command;
    Arena *arena = command->arena;
    Words files = {0};
    FOR_EACH (input, command->inputs) {
        const char *path = strcmp(*input, "-") ? *input : work_file(execution, "in");
        if (path != *input && !save_standard_input(command, path)) return false;
        ADD_WORDS(arena, &files, "-i", path);
    }
    int result = memfd_create("result", 0);
    if (result < 0) return complain(command, "cannot make a temporary file: %s", strerror(errno));
    Words inputs = files;
    const char *outputs = runs_again ? work_file(execution, "out") : arena_printf(arena, "/dev/fd/%d", result);
    files = (Words){0};
    FOR_EACH (word, inputs) vec_push(arena, &files, *word);
    ADD_WORDS(arena, &files, arena_printf(arena, "beside=%s", command->output), "-o", outputs);
    if (runs_again) ADD_WORDS(arena, &files, arena_printf(arena, "sizes=%s", work_file(execution, "sizes")));
    bool done = execute(execution, command->seed, &files, NULL) &&
                (runs_again ? look_inside(execution, &inputs, outputs) : command->rank || take_result(command, result));
    close(result);
    if (done) add_report(command, execution->counted ? &execution->measured : NULL);
    return done;
}

static int number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : 0;
}

static bool find_launcher(Command *command) {
    /* Each begins with a variable that only this launcher sets. One may start those above it, and the innermost counts.
     */
    static const char *const launchers[][4] = {
        {"TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK", "LOCAL_RANK"},
        {"MPI_LOCALRANKID", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"},
        {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"},
        {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"},
    };
    int i = 0;
    while (i < COUNT(launchers) && !getenv(launchers[i][0])) i++;
    if (i == COUNT(launchers) || number_in(launchers[i][1]) < 2) return true;
    command->processes = number_in(launchers[i][1]);
    command->rank = number_in(launchers[i][2]);
    command->local_rank = number_in(launchers[i][3]);
    int ranks = mesh_ranks(&command->graph->mesh);
    if (command->rank) command->report = NULL;
    if (command->processes != ranks || command->rank < 0 || command->rank >= ranks || command->local_rank < 0)
        return complain(command,
                        "the launcher started %d processes, but the mesh has %d ranks; change one, with -n or --mesh",
                        command->processes, ranks);
    return descriptor_of(command->output) < 0 ||
           complain(command, "under a launcher, -o must name a file that all ranks can see");
}

bool command_run(Command *command) {
    Execution execution;
    if (!load_plan(command) || !find_launcher(command) || !claim_checkpoints(command)) return false;
    bool runs_again = command->dumps.count || (command->find_nan && command->graph->sizing);
    if (runs_again && command->processes)
        return complain(command, "%s needs all ranks in one process",
                        command->dumps.count ? "--dump" : "with buckets, --find-nan");
    if (runs_again && !choose_dumps(command, &(const Graph *){NULL})) return false; /* refuses a wrong name early */
    bool done = open_execution(command, 0, &execution) && run(&execution, runs_again);
    close_execution(&execution);
    return done;
}
