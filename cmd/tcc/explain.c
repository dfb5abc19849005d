#include "cmd/tcc/command.h"

bool command_explain(Command *command) {
    if (!load_plan(command)) return false;
    print_explanation(add_output(command, command->output), command->plan);
    add_report(command, NULL);
    return true;
}
