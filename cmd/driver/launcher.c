/* Under mpirun or torchrun each process is one rank. NCCL's id reaches the others through files beside the output:
 * a rank asks with an empty file, rank 0 answers in it, and the rank removes it. What a killed job left is harmless,
 * since a rank reads only the answer to its own question. */
#include "cmd/driver/driver.h"
#include "lib/clock.h"
#include "lib/file.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum { POLL_MICROSECONDS = 5000 };

static const char *meeting_file(Job *job, int rank) {
    return arena_printf(&job->arena, "%s.rank-%d", job->runs.items[0].output, rank);
}

/* The file's length, or -1 if it is absent. An id in it is copied out. */
static int64_t look_at(const char *path, ncclUniqueId *id) {
    Arena scratch = {0};
    Text text = {.arena = &scratch};
    int64_t length = read_file(path, sizeof *id, &text) ? (int64_t)text.length : -1;
    if (length == sizeof *id) memcpy(id, text.data, sizeof *id);
    arena_free(&scratch);
    return length;
}

static bool post(Job *job, const char *path, size_t size) {
    return write_file(&job->arena, path, &job->id, size) || fail(job, "cannot write %s: %s", path, strerror(errno));
}

static bool answer(Job *job, int rank, int64_t deadline) {
    const char *path = meeting_file(job, rank);
    for (bool answered = false; milliseconds() < deadline; usleep(POLL_MICROSECONDS)) {
        int64_t length = look_at(path, &(ncclUniqueId){{0}});
        if (length < 0 && answered) return true;
        if (!length && !(answered = post(job, path, sizeof job->id))) return false;
    }
    return fail(job, "rank %d did not arrive in time; every rank must see the output's directory", rank);
}

bool share_id(Job *job) {
    int64_t deadline = milliseconds() + setting(job, "timeout", 0);
    for (int rank = 1; rank < job->signature->ranks && !job->process_rank; rank++)
        if (!answer(job, rank, deadline)) return false;
    if (!job->process_rank) return true;
    const char *path = meeting_file(job, job->process_rank);
    bool answered = false;
    if (!post(job, path, 0)) return false;
    while (!(answered = look_at(path, &job->id) == sizeof job->id) && milliseconds() < deadline)
        usleep(POLL_MICROSECONDS);
    unlink(path);
    return answered || fail(job, "rank 0 did not arrive in time; every rank must see the output's directory");
}
