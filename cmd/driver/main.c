#include "cmd/driver/driver.h"
#include "lib/escape.h"
#include "lib/write.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

const char *text_setting(const Job *job, const char *key) {
    size_t length = strlen(key);
    FOR_EACH (word, job->settings) {
        if (!strncmp(*word, key, length) && (*word)[length] == '=') return *word + length + 1;
    }
    return "";
}

int64_t setting(const Job *job, const char *key, int64_t fallback) {
    const char *text = text_setting(job, key);
    return *text ? strtoll(text, NULL, 10) : fallback;
}

bool fail(Job *job, const char *format, ...) {
    Arena scratch = {0};
    Text message = {.arena = &scratch};
    va_list args;
    va_start(args, format);
    text_vprintf(&message, format, args);
    va_end(args);
    const char *text = escape_terminal(&scratch, device_fault() ? device_fault() : message.data);
    flockfile(stderr); /* or a rank that fails second could end the process before the first has printed */
    if (!atomic_exchange(&job->failed, true)) fprintf(stderr, "tcc: error: %s\n", text);
    funlockfile(stderr);
    arena_free(&scratch);
    return false;
}

/* `inputs` is NULL in a dry run. */
static bool settle_sizes(Job *job, const tcc_checkpoint *inputs) {
    const tcc_signature *largest = job->program->signature;
    if (!largest->size_count || job->signature != largest) return true;
    tcc_signature *sized = arena_new(&job->arena, tcc_signature);
    for (int s = 0; s < largest->size_count; s++)
        job->sizes[s] = setting(job, arena_printf(&job->arena, "size%d", s), 0);
    job->signature = sized;
    return ((job->sizes[0] || tcc_checkpoint_sizes(inputs, largest, job->sizes)) &&
            tcc_signature_at(largest, job->sizes,
                             arena_array(&job->arena, tcc_tensor, largest->input_count + largest->output_count),
                             sized)) ||
           fail(job, "%s", tcc_checkpoint_error());
}

static bool save_sizes(Job *job) {
    const char *path = text_setting(job, "sizes");
    return !*path || write_file(&job->arena, path, (const char *)job->sizes, sizeof job->sizes) ||
           fail(job, "cannot write %s", path);
}

/* Names every input that is missing or wrong, up to a screenful. */
static bool check_inputs(Job *job, Run *run) {
    enum { MOST_SHOWN = 10 };
    const tcc_signature *signature = job->signature;
    int wrong = 0, converted = 0;
    for (int i = 0; i < signature->input_count; i++) {
        const tcc_tensor *tensor = &signature->tensors[i];
        const tcc_stored *stored = tcc_checkpoint_source(run->inputs, signature, i);
        const char *dtype = tcc_safetensors_dtype(tensor->dtype);
        if (!tcc_checkpoint_has(run->inputs, signature, i)) {
            if (wrong++ < MOST_SHOWN)
                fprintf(stderr, "tcc: error: %s\n", escape_terminal(&job->arena, tcc_checkpoint_error()));
        } else if (strcmp(stored->dtype, dtype) != 0 && !converted++) {
            fprintf(stderr, "tcc: note: converting '%s' from %s to %s\n", escape_terminal(&job->arena, tensor->name),
                    stored->dtype, dtype);
        }
    }
    if (converted > 1) fprintf(stderr, "tcc: note: and converting %d more inputs\n", converted - 1);
    if (wrong > MOST_SHOWN) fprintf(stderr, "tcc: note: and %d more inputs are missing or wrong\n", wrong - MOST_SHOWN);
    job->failed |= wrong > 0;
    return !wrong &&
           (tcc_checkpoint_orders(run->inputs, signature, run->orders) || fail(job, "%s", tcc_checkpoint_error()));
}

static bool read_arguments(Job *job, char **argv) {
    Run *run = NULL;
    for (; *argv; argv++) {
        if (**argv != '-' || !argv[1]) {
            vec_push(&job->arena, &job->settings, *argv);
            continue;
        }
        if (!run || run->output) vec_push(&job->arena, &job->runs, (Run){.inputs = tcc_checkpoint_create()});
        run = &job->runs.items[job->runs.count - 1];
        if (!run->inputs) return fail(job, "out of memory");
        bool is_input = !strcmp(*argv++, "-i");
        if (is_input && !tcc_checkpoint_add(run->inputs, *argv)) return fail(job, "%s", tcc_checkpoint_error());
        if (is_input) continue;
        run->output = *argv;
        if (!settle_sizes(job, run->inputs)) return false;
        run->blocks = arena_array(&job->arena, void *, job->signature->ranks * job->signature->output_count);
        if (!check_inputs(job, run)) return false;
    }
    return settle_sizes(job, NULL) && save_sizes(job);
}

static bool load_program(Job *job, const char *path, const char *name) {
    void *library = dlopen(path, RTLD_NOW);
    job->program = library ? dlsym(library, arena_printf(&job->arena, "%s_program", name)) : NULL;
    if (!job->program) return fail(job, "cannot load the compiled graph: %s", dlerror());
    job->signature = job->program->signature;
    return true;
}

static bool make_world(Job *job) {
    int ranks = job->signature->ranks;
    if (cudaGetDeviceCount(&job->devices) != cudaSuccess || !job->devices)
        return fail(job, "there is no GPU; use --device host");
    if (ranks == 1) return true;
    if (job->process_rank < 0 && setting(job, "share", 0))
        return tcc_local_world_create(&job->local_world, ranks) == TCC_OK || fail(job, "%s", tcc_last_error());
    if (job->process_rank < 0 && job->devices < ranks)
        return fail(job, "the graph has %d ranks and this machine %d GPUs; use --mesh, --share-gpu or --device host",
                    ranks, job->devices);
    if (job->process_rank <= 0 && ncclGetUniqueId(&job->id) != ncclSuccess) return fail(job, "ncclGetUniqueId failed");
    return job->process_rank < 0 || share_id(job);
}

static void run_job(Job *job) {
    job->process_rank = (int)setting(job, "rank", -1);
    job->timed_runs = (int)setting(job, "time", 0);
    job->times = arena_array(&job->arena, Times, job->signature->ranks);
    if (setting(job, "find_nan", 0))
        job->sightings = arena_alloc(&job->arena, (size_t)job->signature->ranks, sizeof *job->sightings);
    device_prepare(job);
    if (!make_world(job)) return;
    if (job->process_rank >= 0)
        run_rank(job->process_rank, job);
    else
        device_run_ranks(job);
    if (job->local_world) tcc_local_world_destroy(job->local_world);
    if (job->sightings) print_sightings(job);
    if (job->timed_runs)
        print_times(job);
    else if (job->process_rank < 0)
        device_finish(job);
}

static bool list_gpus(void) {
    int count = 0, major = 0, minor = 0;
    if (cudaGetDeviceCount(&count)) return false;
    for (int device = 0; device < count; device++) {
        if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) ||
            cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device))
            return false;
        printf(GPU_PREFIX "%d\n", 10 * major + minor);
    }
    return true;
}

int main(int argc, char **argv) {
    static Job job;
    signal(SIGTERM, SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGTERM); /* ends with the tcc that started it */
    if (argc < 3) return !list_gpus();
    if (load_program(&job, argv[1], argv[2]) && read_arguments(&job, argv + 3)) run_job(&job);
    FOR_EACH (run, job.runs) {
        if (!job.failed && job.process_rank <= 0) write_outputs(&job, run);
    }
    return job.failed;
}
