/* tcc GRAPH -o FILE. Every output is written beside its place before any is replaced. */
#include "cmd/tcc/command.h"
#include "ir/format/print.h"
#include "lib/diff.h"
#include "lib/escape.h"
#include "lib/file.h"

#include <errno.h>
#include <sys/stat.h>

typedef struct {
    const char *path;
    Text text;
    StagedFile staged;
} Output;

typedef struct {
    Output items[3];
    int count;
} Outputs;

static Text *add_output(const Command *command, Outputs *outputs, const char *path) {
    outputs->items[outputs->count] = (Output){.path = path, .text = {.arena = command->arena}};
    return &outputs->items[outputs->count++].text;
}

static bool add_cuda(Command *command, Outputs *outputs, const char *path) {
    struct stat status;
    if (!strcmp(path, "-") || (!stat(path, &status) && !S_ISREG(status.st_mode))) {
        print_cuda(add_output(command, outputs, path), command->plan, NULL);
        return true;
    }
    const char *dot = strrchr(base_name(path), '.');
    const char *header = arena_printf(command->arena, "%.*s.h", (int)(dot ? (size_t)(dot - path) : strlen(path)), path),
               *name = base_name(header);
    if (!strcmp(header, path)) return complain(command, "the header would overwrite %s; end its name in .cu", path);
    if (strpbrk(name, "\"\\") || strstr(name, "??") || strcmp(escape_terminal(command->arena, name), name) != 0)
        return complain(command, "an #include cannot name the header '%s'; choose a plainer name", name);
    print_header(add_output(command, outputs, header), command->plan);
    print_cuda(add_output(command, outputs, path), command->plan, name);
    return true;
}

static bool add_emitted(Command *command, Outputs *outputs) {
    const char *path = command->output ? command->output : "-";
    if (command->emit == EMIT_CUDA) return !command->output || add_cuda(command, outputs, path);
    Text *text = add_output(command, outputs, path);
    if (command->emit == EMIT_SPMD) print_graph(text, plan_spmd(command->plan));
    if (command->emit == EMIT_IR) print_plan_ir(text, command->plan);
    if (command->emit == EMIT_DOT) print_dot(text, command->plan);
    if (command->emit == EMIT_TRACE) print_trace(text, command->plan);
    if (command->emit == EMIT_TIMELINE) print_timeline(text, command->plan);
    return true;
}

static bool show_changes(Command *command, const Outputs *outputs) {
    Text diff = {.arena = command->arena};
    for (const Output *output = outputs->items; output < outputs->items + outputs->count; output++) {
        Text old = {.arena = command->arena};
        if (!strcmp(output->path, "-")) continue;
        if (!read_file(output->path, INT32_MAX, &old) && errno != ENOENT)
            return complain(command, "cannot read %s: %s", output->path, strerror(errno));
        print_diff(&diff, escape_terminal(command->arena, output->path), &old, &output->text);
    }
    return write_output(command, "-", &diff) && !diff.length;
}

static bool is_same_file(const char *a, const char *b) {
    struct stat first, second;
    return !stat(a, &first) && !stat(b, &second) && S_ISREG(first.st_mode) && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static bool replace_outputs(Command *command, Outputs *outputs) {
    Output *end = outputs->items + outputs->count, *failed = NULL;
    for (Output *output = outputs->items; output < end; output++)
        if (is_same_file(output->path, command->file))
            return complain(command, "writing %s would overwrite the graph", output->path);
    for (Output *output = outputs->items; output < end && !failed; output++)
        if (!stage_file(command->arena, output->path, text_string(&output->text), output->text.length, &output->staged))
            failed = output;
    for (Output *output = outputs->items; output < end; output++) {
        if (failed)
            discard_file(&output->staged);
        else if (!commit_file(&output->staged))
            failed = output;
    }
    return !failed || complain(command, "cannot write %s: %s",
                               strcmp(failed->path, "-") ? failed->path : "to standard output", strerror(errno));
}

bool command_compile(Command *command) {
    Outputs outputs = {0};
    if (!load_plan(command) || !add_emitted(command, &outputs)) return false;
    if (command->report) print_report(add_output(command, &outputs, command->report), command->plan, NULL);
    return command->diff ? show_changes(command, &outputs) : replace_outputs(command, &outputs);
}
