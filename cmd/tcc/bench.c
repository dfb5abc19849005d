#include "cmd/tcc/execute.h"

bool command_bench(Command *command) {
    if (!load_plan(command)) return false;
    Text text = {.arena = command->arena};
    text_printf(&text, "%s: %.1f us, estimated by the model and not timed\n", command->graph->name, (double)plan_totals(command->plan).estimated_ns / 1000);
    return write_output(command, "-", &text);
}
