#include "cmd/tcc/command.h"

#include "codegen/tuning.h"
#include "ir/callee.h"
#include "ir/sizes/sizing.h"
#include "lib/escape.h"

bool complain(Command *command, const char *format, ...) {
    Text message = {.arena = command->arena};
    va_list args;
    va_start(args, format);
    text_vprintf(&message, format, args);
    va_end(args);
    text_printf(&command->diag->messages, "tcc: error: %s\n", escape_terminal(command->arena, message.data));
    return false;
}

bool load_target(Command *command) {
    const char *name = command->target_name ? command->target_name : "h100";
    return target_load(command->arena, name, &command->target, command->diag);
}

bool load_plan(Command *command) {
    if (!load_target(command)) return false;
    command->compile.target = &command->target;
    command->compile.explain = command->subcommand == EXPLAIN;
    command->compile.pass_times = command->time_passes ? &command->diag->messages : NULL;
    bool runs = command->subcommand >= RUN && command->subcommand <= TUNE && command->subcommand != EXPLAIN;
    bool stands_in = runs && !command->links.count && !command->compile.without_calls;
    command->compile.without_calls |= stands_in;
    Diag about_tuning = {.messages = {.arena = command->arena}};
    if (command->tuning_file) {
        command->compile.tuning = arena_new(command->arena, Tuning);
        command->compile.tuning->keys.arena = command->arena;
    }
    if (!command->tuning_file ||
        read_tuning(command->tuning_file, &command->target, command->compile.tuning, &about_tuning))
        command->graph = command->document
                             ? read_graph_document(command->arena, command->document, &command->read, command->diag)
                             : read_graph_file(command->arena, command->file, &command->read, command->diag);
    for (int i = 0; command->graph && i < command->graph->included.count; i++)
        if (!claim_input(command, "an included file", command->graph->included.items[i])) return false;
    FOR_EACH (link, command->links)
        if (!claim_input(command, "a file to link", *link)) return false;
    command->plan = command->graph ? compile(command->arena, command->graph, &command->compile, command->diag) : NULL;
    if (command->plan && stands_in && first_call(command->graph))
        text_add(&command->diag->messages,
                 "tcc: note: without --link, equivalents run in place of the graph's calls\n");
    if (command->plan && command->tuning_file) {
        print_cuda(&(Text){.arena = command->arena}, command->plan, NULL); /* the matmuls' choices are made there */
        warn_of_unused(command->compile.tuning, &about_tuning);
    }
    text_add(&command->diag->messages, text_string(&about_tuning.messages));
    if (command->plan && command->subcommand != DIFF) warn_of_graph(command->graph, command->plan, command->silenced);
    if (command->plan && command->warnings_are_errors && command->diag->warnings + about_tuning.warnings)
        return complain(command, "-Werror makes these warnings errors; -Wno-KIND silences one kind");
    return command->plan;
}

bool fix_sizes(const Command *command, const Plan *bucket, const int64_t *sizes, Command *fixed) {
    *fixed = *command;
    fixed->plan = bucket, fixed->sizes = sizes, fixed->size_count = command->graph->sizing->count;
    return (fixed->graph = read_at_sizes(command->arena, command->graph, sizes, command->diag));
}
