/* The command line: one row an option, which serves both the parser and --help. */
#include "cmd/tcc/command.h"
#include "lib/suggest.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const char *const subcommand_names[SUBCOMMAND_COUNT] = {"compile", "run",  "check", "explain",
                                                               "bench",   "tune", "diff",  "inspect"};

enum {
    COMPILING = 1 << COMPILE,
    CHECKING = 1 << CHECK,
    TIMING = 1 << BENCH | 1 << TUNE,
    RUNNING = 1 << RUN | CHECKING | TIMING,
    GRAPHS = COMPILING | RUNNING | 1 << EXPLAIN,
    PLANS = GRAPHS | 1 << DIFF,
    ALL = PLANS | 1 << INSPECT
};

typedef enum { FLAG, TEXT, LIST, CHOICE, NUMBER, POSITIVE, DIM, AXIS } Kind;

typedef struct {
    const char *name;
    Kind kind;
    const char *value; /* for a choice, the words in the order of its enum */
    size_t field;
    int subcommands;
    const char *help;
} Option;

#define FIELD(name) offsetof(Command, name)
static const Option options[] = {
    {"-o", TEXT, "FILE", FIELD(output), COMPILING | 1 << RUN | 1 << TUNE | 1 << EXPLAIN | 1 << DIFF,
     "where to write; - is standard output"},
    {"-D", DIM, "NAME=SIZE", 0, PLANS, "override a dim or a float"},
    {"--mesh", AXIS, "AXIS=SIZE", 0, PLANS, "override a mesh axis's size"},
    {"--small", FLAG, NULL, FIELD(read.small), PLANS, "use the graph's x-small sizes"},
    {"--name", TEXT, "IDENTIFIER", FIELD(read.name), GRAPHS, "the prefix of the generated symbols"},
    {"--target", TEXT, "a100|l40s|h100|h200|b200|tiny|FILE", FIELD(target_name), PLANS, "the GPU to plan for (h100)"},
    {"--overlap", CHOICE, "auto|none|ring|peer|kernel", FIELD(compile.overlap), PLANS,
     "how collectives overlap with matmuls"},
    {"--context-parallel", CHOICE, "auto|gather|all-to-all", FIELD(compile.context_parallel), PLANS,
     "how attention spans a sharded sequence"},
    {"--multimem", FLAG, NULL, FIELD(compile.multimem), PLANS, "allow reduction inside the switch"},
    {"--no-hopper", FLAG, NULL, FIELD(compile.no_hopper), PLANS,
     "leave out the kernels that only Hopper runs, and clusters"},
    {"--equivalents", FLAG, NULL, FIELD(compile.without_calls), PLANS, "compile equivalents in place of calls"},
    {"--memory-limit", POSITIVE, "BYTES", FIELD(compile.memory_limit), PLANS,
     "the most workspace on a rank; K, M and G count by 1024"},
    {"-O0", FLAG, NULL, FIELD(compile.unoptimised), PLANS, "no fusion and no overlap"},
    {"--time-passes", FLAG, NULL, FIELD(time_passes), GRAPHS, "print each pass's CPU time to standard error"},
    {"--verify", FLAG, NULL, FIELD(compile.verify), GRAPHS, "check the IR after each pass"},
    {"--tuning", TEXT, "FILE", FIELD(tuning_file), GRAPHS & ~(1 << TUNE), "take the choices that tcc tune wrote"},
    {"--report", TEXT, "FILE", FIELD(report), GRAPHS, "write the plan as JSON"},
    {"-Werror", FLAG, NULL, FIELD(warnings_are_errors), GRAPHS, "fail on any warning"},
    {"-Wno-unused", FLAG, NULL, FIELD(silenced[WARN_UNUSED]), GRAPHS, "allow unused inputs and nodes"},
    {"-Wno-alias", FLAG, NULL, FIELD(silenced[WARN_ALIAS]), GRAPHS, "allow updates that are not in place"},
    {"-Wno-gather", FLAG, NULL, FIELD(silenced[WARN_GATHER]), GRAPHS, "allow gathers of weights and caches"},
    {"-Wno-memory", FLAG, NULL, FIELD(silenced[WARN_MEMORY]), GRAPHS, "allow a plan that the target cannot hold"},
    {"--depfile", TEXT, "FILE", FIELD(depfile), COMPILING, "write a rule for Make with the files that were read"},
    {"--emit", CHOICE, "cuda|spmd|ir|dot|trace|timeline|runtime|schema", FIELD(emit), COMPILING, "what to write"},
    {"--diff", FLAG, NULL, FIELD(diff), COMPILING, "print how the outputs would change, and write nothing"},
    {"--device", CHOICE, "auto|cuda|host", FIELD(device), COMPILING | RUNNING, "GPUs or the host twin"},
    {"--share-gpu", FLAG, NULL, FIELD(share_gpu), RUNNING, "put all ranks on one GPU, with copies in place of NCCL"},
    {"--replay", FLAG, NULL, FIELD(replay), RUNNING, "launch each run as a CUDA graph"},
    {"--timeout", POSITIVE, "MS", FIELD(timeout_ms), RUNNING, "how long a rank waits for the others (600000)"},
    {"-i", LIST, "FILE", FIELD(inputs), 1 << RUN, "run: inputs, as safetensors, an index or a directory"},
    {"--dump", LIST, "NAME", FIELD(dumps), 1 << RUN, "run: add this value to the outputs; * and ? match"},
    {"--find-nan", FLAG, NULL, FIELD(find_nan), 1 << RUN, "run: name the first step that stores a NaN or an infinity"},
    {"--link", LIST, "FILE", FIELD(links), RUNNING,
     "a source, object or library with the kernels that the graph calls"},
    {"--seed", NUMBER, "N", FIELD(seed), RUNNING, "of the random inputs and of the twin's schedule (0)"},
    {"--seeds", POSITIVE, "N", FIELD(seeds), CHECKING, "check: try N schedules of the twin, from that seed on"},
    {"--runs", POSITIVE, "N", FIELD(runs), CHECKING, "check: run N times in a row"},
    {"--repeat", POSITIVE, "N", FIELD(timed_runs), TIMING, "bench, tune: time N runs (20)"},
    {"--hold-back", NUMBER, "RANK", FIELD(held_back), CHECKING,
     "check: on the twin, this rank moves only when no other can"},
    {"--dry", FLAG, NULL, FIELD(dry), CHECKING, "check: only the schedule, without values, so at any size"},
    {"--json", FLAG, NULL, FIELD(json), 1 << BENCH, "bench: print JSON"},
    {"--stats", LIST, "NAME", FIELD(statistics), 1 << INSPECT, "inspect: statistics of this tensor; * and ? match"},
    {"--cflags", FLAG, NULL, FIELD(cflags), COMPILING, "print what nvcc, or with --device host c++, needs to compile"},
    {"--nvcc-flags", FLAG, NULL, FIELD(nvcc_flags), COMPILING,
     "print nvcc's architecture flags: for --target, else for the GPU here"},
    {"--libs", FLAG, NULL, FIELD(libs), COMPILING, "print what it needs to link"},
    {"--help", FLAG, NULL, FIELD(help), ALL, "print this"},
    {"--version", FLAG, NULL, FIELD(version), ALL, "print the version"},
};

void print_help(Text *out) {
    text_add(out, "tcc compiles a tensor graph, in JSON or YAML, to CUDA for one GPU or many.\n\n"
                  "Usage:\n"
                  "  tcc GRAPH -o kernels.cu                 compile; kernels.h is written beside it\n"
                  "  tcc run GRAPH [-i IN]... -o OUT         compile, build and run on safetensors files\n"
                  "  tcc check GRAPH                         compare with the reference on random inputs\n"
                  "  tcc explain GRAPH                       the plan in words\n"
                  "  tcc bench GRAPH                         time it on GPUs, or else print the estimate\n"
                  "  tcc tune GRAPH -o FILE                  find the fastest choices on these GPUs\n"
                  "  tcc diff OLD NEW                        how the plans of two graphs or reports differ\n"
                  "  tcc inspect FILE                        list a checkpoint's tensors\n\n"
                  "Options:\n");
    FOR_EACH_OF (option, options, COUNT(options)) {
        const char *usage = arena_printf(out->arena, "%s %s", option->name, option->value ? option->value : "");
        text_printf(out, "  %-22s%*s%s\n", usage, strlen(usage) > 21 ? 25 : 0, "", option->help);
        if (strlen(usage) > 21) out->data[out->length - strlen(option->help) - 26] = '\n';
    }
}

static bool set_choice(Command *command, const Option *option, const char *value, int *field) {
    Suggestion near = {.arena = command->arena, .word = value};
    for (char *rest = arena_strdup(command->arena, option->value), *word; (word = strsep(&rest, "|"));) {
        *field = near.count;
        if (!strcmp(word, value)) return true;
        suggest(&near, word);
    }
    return complain(command, "%s cannot be '%s'%s", option->name, value, suggestion_text(&near));
}

static bool set_number(Command *command, const Option *option, const char *value, int64_t *field) {
    static const char units[] = "KMGT";
    char *end;
    errno = 0;
    *field = strtoll(value, &end, 10);
    bool is_bytes = !strcmp(option->value, "BYTES"), valid = end > value && !errno;
    const char *unit = is_bytes && *end ? strchr(units, *end) : NULL;
    if (unit) valid &= !__builtin_mul_overflow(*field, (int64_t)1 << 10 * (unit - units + 1), field), end++;
    if (valid && !*end && *field >= (option->kind == POSITIVE) && (is_bytes || *field <= INT32_MAX)) return true;
    if (is_bytes) return complain(command, "%s needs bytes, such as 4096, 800M or 20G, not '%s'", option->name, value);
    return complain(command, "%s needs a whole number from %d up, not '%s'", option->name, option->kind == POSITIVE,
                    value);
}

static bool add_overrides(Command *command, const Option *option, const char *value) {
    for (char *rest = arena_strdup(command->arena, value), *size; (size = strsep(&rest, ","));) {
        const char *name = strsep(&size, "=");
        if (!*name || !size || !*size)
            return complain(command, "%s needs %s, not '%s'", option->name, option->value, value);
        vec_push(command->arena, &command->read.overrides, (SizeOverride){name, size, option->kind == AXIS});
    }
    return true;
}

static bool set_option(Command *command, const Option *option, const char *value) {
    void *field = (char *)command + option->field;
    switch (option->kind) {
    case FLAG: *(bool *)field = true; return true;
    case TEXT: *(const char **)field = value; return true;
    case LIST: vec_push(command->arena, (Words *)field, value); return true;
    case CHOICE: return set_choice(command, option, value, field);
    case NUMBER:
    case POSITIVE: return set_number(command, option, value, field);
    default: return add_overrides(command, option, value);
    }
}

/* Takes `--name VALUE`, `--name=VALUE`, `-D VALUE` and `-DVALUE`. */
static const Option *read_option(Command *command, char ***argv) {
    const char *word = !strcmp(**argv, "-h") ? "--help" : **argv;
    Suggestion near = {.arena = command->arena,
                       .word = arena_printf(command->arena, "%.*s", (int)strcspn(word, "="), word)};
    FOR_EACH_OF (option, options, COUNT(options)) {
        suggest(&near, option->name);
        size_t length = strlen(option->name);
        if (strncmp(word, option->name, length) != 0 ||
            (word[length] && (!option->value || (length > 2 && word[length] != '='))))
            continue;
        const char *value = !option->value ? "" : word[length] ? word + length + (length > 2) : *++*argv;
        if (!value || (option->value && !*value))
            complain(command, "%s needs %s", option->name, option->value);
        else if (set_option(command, option, value))
            return option;
        return NULL;
    }
    complain(command, "unknown option '%s'%s", word, near.nearest ? suggestion_text(&near) : "; see tcc --help");
    return NULL;
}

static bool read_words(Command *command, const Words *words) {
    Suggestion near = {.arena = command->arena, .word = words->count ? words->items[0] : ""};
    int first = 0;
    if (!strcmp(near.word, "help")) return command->help = true;
    for (Subcommand s = 0; s < SUBCOMMAND_COUNT; s++) {
        if (!strcmp(near.word, subcommand_names[s])) command->subcommand = s, first = 1;
        suggest(&near, subcommand_names[s]);
    }
    if (first < words->count) command->file = words->items[first];
    if (command->subcommand == DIFF && words->count > 2) command->second_file = words->items[++first];
    if (words->count <= first + 1) return true;
    if (!first && !strpbrk(near.word, "./"))
        return complain(command, "unknown command '%s'%s", near.word, suggestion_text(&near));
    return complain(command, "one file at a time: '%s' is one too many", words->items[first + 1]);
}

static bool check_usage(Command *command) {
    bool compiles = command->subcommand == COMPILE, to_stream = !command->output || descriptor_of(command->output) >= 0;
    if (command->help || command->version || command->cflags || command->nvcc_flags || command->libs) return true;
    if (command->emit == EMIT_RUNTIME)
        return (!to_stream && !command->diff && !command->depfile) ||
               complain(command, "--emit runtime needs -o DIRECTORY, and takes no --diff");
    if (!command->file && command->emit != EMIT_SCHEMA)
        return complain(command, "no %s was given; see tcc --help", command->subcommand == INSPECT ? "file" : "graph");
    if (command->subcommand == DIFF && !command->second_file)
        return complain(command, "diff needs two graphs or reports");
    if (command->depfile && (to_stream || command->diff || !command->file))
        return complain(command, "--depfile needs a graph and -o FILE, and takes no --diff");
    if (command->diff && to_stream) return complain(command, "--diff needs -o FILE, to compare with");
    if (command->subcommand == RUN && !command->output) return complain(command, "run needs -o OUT.safetensors");
    if (command->dry && command->device == DEVICE_CUDA) return complain(command, "--dry runs on the host twin only");
    if (command->output && command->report && !strcmp(command->output, command->report))
        return complain(command, "-o and --report name the same file");
    if (!compiles || command->output || command->report || command->emit != EMIT_CUDA) return true;
    return complain(command, "say where to write: -o kernels.cu, or -o - for standard output");
}

bool parse_options(Command *command, char **argv) {
    Words words = {0};
    bool given[COUNT(options)] = {0};
    command->seeds = 1, command->held_back = -1, command->timeout_ms = 600000;
    for (bool ended = false; *argv; argv++) {
        if (ended || **argv != '-' || !(*argv)[1]) {
            vec_push(command->arena, &words, *argv);
        } else if (!(ended = !strcmp(*argv, "--"))) {
            const Option *option = read_option(command, &argv);
            if (!option) return false;
            given[option - options] = true;
        }
    }
    if (!read_words(command, &words)) return false;
    for (int i = 0; i < COUNT(options); i++)
        if (given[i] && !(options[i].subcommands >> command->subcommand & 1))
            return complain(command, "%s does not apply to %s", options[i].name, subcommand_names[command->subcommand]);
    return check_usage(command);
}
