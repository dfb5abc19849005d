#include "cmd/tcc/command.h"
#include "ir/format/schema.h"
#include "lib/version.h"

#include <signal.h>
#include <stdio.h>

static bool dispatch(Command *command) {
    static bool (*const subcommands[SUBCOMMAND_COUNT])(Command *) = {command_compile, command_run,    command_check,
                                                                     command_explain, command_bench,  command_tune,
                                                                     command_diff,    command_inspect};
    if (command->help || command->version || command->cflags || command->nvcc_flags || command->libs) {
        command->diff = false;
        if (!command->help && !command->version) return command_flags(command);
        Text *text = add_output(command, NULL);
        command->help ? print_help(text) : text_add(text, "tcc " TCC_VERSION "\n");
        return true;
    }
    if (!claim_named_files(command)) return false;
    if (command->emit == EMIT_RUNTIME) return command_emit_runtime(command);
    if (command->emit != EMIT_SCHEMA) return subcommands[command->subcommand](command);
    print_schema(add_output(command, command->output));
    return true;
}

int main(int argc, char **argv) {
    /* A closed pipe or a file size limit is then an error like any other. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    static Arena arena; /* left for the system to free, which is faster */
    Diag diag = {.messages = {.arena = &arena}};
    Command command = {.arena = &arena, .diag = &diag};
    int status = !parse_options(&command, argv + (argc > 0))
                     ? 2
                     : !(dispatch(&command) && write_outputs(&command) && mark_up_to_date(&command)) ||
                           command.found_differences;
    fputs(text_string(&diag.messages), stderr);
    return status;
}
