#include "cmd/tcc/command.h"

bool command_explain(Command *command) {
    if (!load_plan(command)) return false;
    Text text = {.arena = command->arena};
    print_explanation(&text, command->plan);
    return write_output(command, "-", &text) && write_report(command, NULL);
}
