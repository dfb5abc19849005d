/* --depfile: a rule for Make or Ninja that lists the files that the output was made from. */
#include "cmd/tcc/command.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

static void add_path(Text *out, const char *path) {
    for (; *path; path++) text_printf(out, "%s%c", *path == '$' ? "$" : strchr(" \t#:", *path) ? "\\" : "", *path);
}

bool add_depfile(Command *command) {
    Words sources = {0};
    if (!is_stream(command->file)) ADD_WORDS(command->arena, &sources, command->file);
    FOR_EACH (path, command->graph->included) ADD_WORDS(command->arena, &sources, *path);
    if (command->target_name && !target_is_built_in(command->target_name))
        ADD_WORDS(command->arena, &sources, command->target_name);
    if (command->tuning_file) ADD_WORDS(command->arena, &sources, command->tuning_file);
    Text *out = add_output(command, command->depfile);
    add_path(out, command->output);
    text_add(out, ":");
    for (int i = -1; i < sources.count; i++) {
        const char *path = i < 0 ? command->output : sources.items[i];
        if (strpbrk(path, "\n\r\\;=%")) return complain(command, "a rule for Make cannot name the file '%s'", path);
        if (i >= 0) text_add(out, " "), add_path(out, path);
    }
    /* With a rule of its own, a file that is gone is no error to Make. */
    FOR_EACH (path, sources) text_add(out, "\n"), add_path(out, *path), text_add(out, ":");
    text_add(out, "\n");
    return true;
}

/* An output that would not change is left alone, and Make would find it out of date for ever. */
bool mark_up_to_date(Command *command) {
    return !command->depfile || !utimensat(AT_FDCWD, command->output, NULL, 0) ||
           complain(command, "cannot write %s: %s", command->output, strerror(errno));
}
