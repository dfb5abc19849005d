/* A command's outputs. Before any work, each is held against the inputs and the other outputs. They are collected as
 * the work goes on, and written together when all of it has succeeded. */
#include "cmd/tcc/command.h"
#include "lib/diff.h"
#include "lib/escape.h"
#include "lib/file.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

/* A file by whichever name: its inode, or if it does not exist yet, its directory's and its name there. */
typedef struct Claim {
    const char *role, *path;
    bool is_input;
    int descriptor; /* or -1 */
    struct stat status;
    const char *name;
    struct Claim *earlier;
} Claim;

static const char *directory_of(Arena *arena, const char *path) {
    return arena_printf(arena, "%.*s.", (int)(base_name(path) - path), path);
}

static bool cannot_write(Command *command, const char *path) {
    return complain(command, "cannot write %s: %s", strcmp(path, "-") ? path : "to standard output", strerror(errno));
}

/* False if it is nowhere, which reading or writing it will report. */
static bool locate(Arena *arena, Claim *claim) {
    claim->name = "";
    if (claim->descriptor >= 0) return !fstat(claim->descriptor, &claim->status);
    if (!stat(claim->path, &claim->status)) return true;
    const char *place = follow_links(arena, claim->path);
    claim->name = base_name(place);
    return !claim->is_input && !stat(directory_of(arena, place), &claim->status);
}

static bool collide(const Claim *a, const Claim *b) {
    if (a->status.st_dev != b->status.st_dev || a->status.st_ino != b->status.st_ino || strcmp(a->name, b->name) != 0)
        return false;
    if (a->is_input || b->is_input) return a->is_input != b->is_input && S_ISREG(a->status.st_mode);
    if (a->descriptor >= 0 && b->descriptor >= 0) return a->descriptor == b->descriptor; /* 2>&1 loses nothing */
    return !S_ISCHR(a->status.st_mode);
}

static bool claim(Command *command, Claim wanted) {
    if (!locate(command->arena, &wanted)) return true;
    for (const Claim *other = command->claims; other; other = other->earlier) {
        if (!collide(&wanted, other)) continue;
        const Claim *output = wanted.is_input ? other : &wanted, *victim = wanted.is_input ? &wanted : other;
        return complain(command, "writing %s would overwrite %s",
                        strcmp(output->path, "-") ? output->path : "to standard output", victim->role);
    }
    wanted.earlier = command->claims;
    command->claims = arena_copy(command->arena, &wanted, sizeof wanted);
    return true;
}

bool claim_input(Command *command, const char *role, const char *path) {
    return !path || claim(command, (Claim){role, path, true, .descriptor = strcmp(path, "-") ? -1 : STDIN_FILENO});
}

bool claim_output(Command *command, const char *role, const char *path) {
    if (!path) return true;
    if (!claim(command, (Claim){role, path, false, .descriptor = descriptor_of(path)})) return false;
    if (command->subcommand == COMPILE || is_stream(path)) return true;
    /* The others may work for a long time. */
    const char *directory = directory_of(command->arena, follow_links(command->arena, path));
    return !access(directory, W_OK) || cannot_write(command, path);
}

bool claim_named_files(Command *command) {
    const char *target =
        command->target_name && !target_is_built_in(command->target_name) ? command->target_name : NULL;
    bool prints = !command->output && (command->subcommand != COMPILE || command->emit != EMIT_CUDA);
    if (command->report && descriptor_of(command->report) >= 0) prints = false; /* the one follows the other */
    return claim_input(command, command->subcommand == INSPECT ? "the checkpoint" : "the graph", command->file) &&
           claim_input(command, "the target file", target) &&
           claim_input(command, "the tuning file", command->tuning_file) &&
           claim_output(command, "standard output", prints ? "-" : NULL) &&
           claim_output(command, "the output", command->output) &&
           claim_output(command, "the report", command->report) &&
           claim_output(command, "the depfile", command->depfile);
}

Text *add_output(Command *command, const char *path) {
    NewFile *file = arena_new(command->arena, NewFile);
    *file = (NewFile){path ? path : "-", {.arena = command->arena}, .makes_directories = command->emit == EMIT_RUNTIME};
    vec_push(command->arena, &command->outputs, file);
    return &file->text;
}

void add_report(Command *command, const Measured *measured) {
    if (command->report) print_report(add_output(command, command->report), command->plan, measured);
}

bool write_work_file(Command *command, const char *path, const Text *text) {
    return write_file(command->arena, path, text_string(text), text->length) || cannot_write(command, path);
}

static bool show_changes(Command *command) {
    Text diff = {.arena = command->arena};
    FOR_EACH (output, command->outputs) {
        Text old = {.arena = command->arena};
        const char *path = (*output)->path;
        if (is_stream(path)) continue;
        if (!read_file(path, INT32_MAX, &old) && errno != ENOENT)
            return complain(command, "cannot read %s: %s", path, strerror(errno));
        if (old.length && memchr(old.data, '\r', old.length))
            text_printf(&command->diag->messages,
                        "tcc: note: the lines of %s end in CR LF, and tcc's in LF; for Git, give it 'eol=lf' in "
                        ".gitattributes\n",
                        escape_terminal(command->arena, path));
        print_diff(&diff, escape_terminal(command->arena, path), &old, &(*output)->text);
    }
    return (write_file(command->arena, "-", diff.data, diff.length) || cannot_write(command, "-")) && !diff.length;
}

bool write_outputs(Command *command) {
    if (command->diff) return show_changes(command);
    NewFile *files = arena_array(command->arena, NewFile, command->outputs.count);
    for (int i = 0; i < command->outputs.count; i++) files[i] = *command->outputs.items[i];
    const char *failed = write_files(command->arena, files, command->outputs.count);
    return !failed || cannot_write(command, failed);
}
