#include "cmd/tcc/command.h"
#include "ir/format/schema.h"

#include <signal.h>
#include <stdio.h>

static bool dispatch(Command *command) {
    static bool (*const subcommands[SUBCOMMAND_COUNT])(Command *) = {
        command_compile, command_run, command_check, command_explain, command_bench, command_tune, command_inspect};
    Text text = {.arena = command->arena};
    if (command->help)
        print_help(&text);
    else if (command->version)
        text_add(&text, "tcc " TCC_VERSION "\n");
    else if (command->emit == EMIT_SCHEMA)
        print_schema(&text);
    else if (command->cflags || command->nvcc_flags || command->libs)
        return command_flags(command);
    else if (command->emit == EMIT_RUNTIME)
        return command_emit_runtime(command);
    else
        return subcommands[command->subcommand](command);
    return write_output(command, command->emit == EMIT_SCHEMA && command->output ? command->output : "-", &text);
}

int main(int argc, char **argv) {
    /* A closed pipe or a file size limit is then an error like any other. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    static Arena arena; /* left for the system to free, which is faster */
    Diag diag = {.messages = {.arena = &arena}};
    Command command = {.arena = &arena, .diag = &diag};
    int status = !parse_options(&command, argv + (argc > 0)) ? 2 : !dispatch(&command);
    fputs(text_string(&diag.messages), stderr);
    return status;
}
