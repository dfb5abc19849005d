/* From a plan to a shared library. The driver has the runtime, so linking is quick. */
#include "cmd/tcc/execute.h"
#include "lib/file.h"
#include "lib/sha256.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* For a small graph the compiler takes longer than the run. */
static const char *host_optimisation(const Command *command) {
    double bytes = (double)plan_totals(command->plan).kernel_bytes * mesh_ranks(&command->graph->mesh);
    bytes *= (double)command->seeds * (double)max64(command->runs, 1);
    return command->dry || bytes < 0x1p19 ? "-O0" : bytes < 0x1p25 ? "-O1" : "-O2";
}

static Words compiler_command(const Execution *execution) {
    const Command *command = execution->command;
    Arena *arena = command->arena;
    bool host = execution->device == DEVICE_HOST;
    const char *chosen = getenv(host ? "CXX" : "NVCC");
    Words words = {0};
    add_split(arena, &words, chosen ? chosen : "");
    if (!words.count) ADD_WORDS(arena, &words, host ? "c++" : arena_printf(arena, "%s/bin/nvcc", cuda_home(arena)));
    add_compile_flags(arena, &words, execution->device);
    if (host) ADD_WORDS(arena, &words, host_optimisation(command));
    add_arch_flags(arena, &words, &execution->gpus);
    add_split(arena, &words,
              host ? "-std=c++17 -w -pipe -fno-exceptions -fno-rtti -fno-math-errno -fPIC -ftls-model=initial-exec "
                     "-fno-semantic-interposition -shared -nodefaultlibs -x c++"
                   : "-std=c++17 -O2 -lineinfo -cudart shared -Xcompiler -fPIC -shared");
    return words;
}

static void add_identity(Text *key, const char *path) {
    struct stat status = {0};
    if (path) stat(path, &status);
    text_printf(key, "%s %lld %lld\n", path ? path : "", (long long)status.st_size, (long long)status.st_mtime);
}

static void add_headers(Text *key, const char *directory) {
    struct dirent **names;
    int count = scandir(directory, &names, NULL, alphasort);
    for (int i = 0; i < count; free(names[i++]))
        read_file(arena_printf(key->arena, "%s/%s", directory, names[i]->d_name), INT32_MAX, key);
    if (count >= 0) free((void *)names);
}

/* The source stands for the graph, the flags and the target. */
static const char *cache_key(const Execution *execution, const Words *compiler, const Text *source) {
    Arena *arena = execution->command->arena;
    Text key = {.arena = arena};
    const char *own = getenv("TCC_CACHE_KEY");
    text_printf(&key, "%s\n%s\n", own ? own : "", source->data);
    FOR_EACH (word, *compiler) text_printf(&key, "%s\n", *word);
    add_identity(&key, find_program(arena, compiler->items[0]));
    add_headers(&key, installed(arena, "include/tcc"));
    add_headers(&key, installed(arena, "include/tcc-host"));
    return sha256_hex(arena, key.data, key.length);
}

/* nvcc knows a file's language by its name. */
static void add_links(const Execution *execution, Words *compiler) {
    Arena *arena = execution->command->arena;
    FOR_EACH (link, execution->command->links) {
        bool is_cuda = !fnmatch("*.cu", *link, 0);
        if (execution->device == DEVICE_HOST)
            ADD_WORDS(arena, compiler, "-x", is_cuda ? "c++" : !fnmatch("*.c", *link, 0) ? "c" : "none");
        ADD_WORDS(arena, compiler, **link == '/' ? *link : arena_printf(arena, "./%s", *link));
    }
}

bool build_library(Execution *execution) {
    Command *command = execution->command;
    Text source = {.arena = command->arena}, library = source, messages = source;
    print_cuda_for_driver(&source, command->plan);
    Words compiler = compiler_command(execution);
    const char *key = cache_key(execution, &compiler, &source), *path = work_file(execution, "kernels.cu");
    execution->library = work_file(execution, "kernels.so");
    bool is_cached = !command->links.count; /* what those include is not known */
    if (is_cached && cache_get(&execution->cache, key, &library))
        return write_work_file(command, execution->library, &library);
    if (!write_work_file(command, path, &source)) return false;
    ADD_WORDS(command->arena, &compiler, path, "-o", execution->library);
    add_links(execution, &compiler);
    show_progress("building");
    int status = run_program(&compiler, &messages, true);
    if (status == CANNOT_START && !messages.length)
        return complain(command, "cannot start %s: %s; install it, or set %s", compiler.items[0], strerror(errno),
                        execution->device == DEVICE_HOST ? "CXX" : "NVCC");
    if (status) {
        text_printf(&command->diag->messages, "%.4000s\n", text_string(&messages));
        return complain(command, "%s could not build the generated code%s", compiler.items[0],
                        command->links.count ? " with the files to link" : "");
    }
    library.length = 0;
    if (is_cached && read_file(execution->library, INT32_MAX, &library)) cache_put(&execution->cache, key, &library);
    return true;
}
