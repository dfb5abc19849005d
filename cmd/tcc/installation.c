/* A build tree and an installed prefix have the same lib/, libexec/, include/ and share/, found from the program's own
 * path, so either can be moved. */
#include "cmd/tcc/command.h"
#include "lib/file.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *parent(Arena *arena, const char *path) {
    return arena_printf(arena, "%.*s", (int)max64(base_name(path) - path - 1, 0), path);
}

static const char *real_directory(Arena *arena, const char *file) {
    char *real = realpath(file, NULL);
    const char *directory = real ? parent(arena, real) : ".";
    free(real);
    return directory;
}

const char *installed(Arena *arena, const char *relative) {
    const char *root = real_directory(arena, "/proc/self/exe");
    if (access(arena_printf(arena, "%s/share/tcc", root), F_OK)) root = parent(arena, root);
    return arena_printf(arena, "%s/%s", root, relative);
}

const char *cuda_home(Arena *arena) {
    const char *chosen = getenv("CUDA_HOME"), *nvcc = find_program(arena, "nvcc");
    return chosen && *chosen ? chosen : nvcc ? parent(arena, real_directory(arena, nvcc)) : "/usr/local/cuda";
}

void add_compile_flags(Arena *arena, Words *flags, Device device) {
    if (device == DEVICE_HOST)
        ADD_WORDS(arena, flags, "-fno-strict-aliasing", "-ffp-contract=off", "-Wno-unknown-pragmas", "-Wno-psabi",
                  arena_printf(arena, "-I%s", installed(arena, "include/tcc-host")));
    ADD_WORDS(arena, flags, arena_printf(arena, "-I%s", installed(arena, "include/tcc")));
}

static bool add_nvcc_flags(Command *command, Words *flags) {
    IntVec archs = command->target_name ? (IntVec){0} : find_gpus(command->arena);
    if (!load_target(command)) return false;
    if (!archs.count) vec_push(command->arena, &archs, (int)command->target.arch);
    add_arch_flags(command->arena, flags, &archs);
    return true;
}

bool command_flags(Command *command) {
    Arena *arena = command->arena;
    bool host = command->device == DEVICE_HOST;
    Words flags = {0};
    if (command->nvcc_flags && !add_nvcc_flags(command, &flags)) return false;
    if (command->cflags) add_compile_flags(arena, &flags, command->device);
    if (command->cflags && !host) ADD_WORDS(arena, &flags, arena_printf(arena, "-I%s/include", cuda_home(arena)));
    if (command->libs) {
        if (access(installed(arena, host ? "lib/libtccrt-host.a" : "lib/libtccrt.a"), R_OK))
            return complain(
                command,
                "this tcc was built without the CUDA toolkit; use --device host, or --emit runtime and build that");
        ADD_WORDS(arena, &flags, arena_printf(arena, "-L%s", installed(arena, "lib")));
        if (!host) ADD_WORDS(arena, &flags, arena_printf(arena, "-L%s/lib64", cuda_home(arena)));
        add_split(arena, &flags,
                  host ? "-ltccrt-host -lstdc++ -lpthread -ldl -lm"
                       : "-ltccrt -lcublasLt -lnccl -lcudart -lstdc++ -lpthread -ldl -lm");
    }
    Text *text = add_output(command, NULL);
    for (int i = 0; i < flags.count; i++) text_printf(text, "%s%c", flags.items[i], i + 1 < flags.count ? ' ' : '\n');
    return true;
}
