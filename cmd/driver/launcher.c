/* Under a launcher each process is one rank. NCCL's id reaches the others through files beside the output: a rank asks
 * with a file, rank 0 replaces it by one with the id, and the rank removes that. What a killed job left is harmless,
 * since a rank reads only the answer to its own question. The id lets its holder join the job, so the files are
 * private. */
#include "cmd/driver/driver.h"
#include "lib/clock.h"
#include "lib/file.h"
#include "lib/interrupt.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { POLL_MICROSECONDS = 5000 };
#define MARK "tcc: the ranks meet here\n"

/* A question ends before the id. */
typedef struct {
    char mark[sizeof MARK - 1];
    ncclUniqueId id;
} Note;

typedef enum { ABSENT, QUESTION, ANSWER, FOREIGN } Finding;

typedef struct {
    Job *job;
    const char *path;
    uid_t owner;    /* of what this process posts, as the file system has it */
    Temporary post; /* tracked once it has a path */
} Meeting;

/* An answer's id is copied out. */
static Finding look(const Meeting *meeting, ncclUniqueId *id) {
    int file = open(meeting->path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return errno == ELOOP || errno == EACCES || errno == ENXIO ? FOREIGN : ABSENT;
    struct stat status;
    Note note = {0};
    bool is_file = !fstat(file, &status) && S_ISREG(status.st_mode);
    ssize_t size = is_file ? read(file, &note, sizeof note) : 0;
    close(file);
    if (size < 0) return ABSENT; /* on a network file system, removed meanwhile */
    if (!is_file || size != status.st_size || memcmp(note.mark, MARK, sizeof note.mark) != 0) return FOREIGN;
    if (size == sizeof note.mark) return QUESTION;
    if (size != sizeof note || (meeting->post.path && status.st_uid != meeting->owner)) return FOREIGN;
    *id = note.id;
    return ANSWER;
}

static bool post(Meeting *meeting, size_t size) {
    Note note = {.id = meeting->job->id};
    memcpy(note.mark, MARK, sizeof note.mark);
    char *draft = arena_printf(&meeting->job->arena, "%s.XXXXXX", meeting->path);
    struct stat status = {0};
    hold_interrupts();
    int file = mkostemp(draft, O_CLOEXEC); /* with mode 0600 */
    bool posted = file >= 0 && close_after(file, !fstat(file, &status) && write(file, &note, size) == (ssize_t)size) &&
                  !rename(draft, meeting->path);
    if (!posted) fail(meeting->job, "cannot write %s: %s", meeting->path, strerror(errno));
    if (!posted && file >= 0) unlink(draft);
    if (posted && !meeting->post.path) {
        meeting->owner = status.st_uid;
        meeting->post.path = meeting->path;
        track_temporary(&meeting->post);
    }
    allow_interrupts();
    return posted;
}

static bool in_the_way(Meeting *meeting) {
    keep_temporary(&meeting->post);
    meeting->post.path = NULL;
    return fail(meeting->job, "the ranks meet through %s, and what is there is not theirs; move it", meeting->path);
}

static bool answer(Meeting *meeting, int rank, int64_t deadline) {
    for (; milliseconds() < deadline; usleep(POLL_MICROSECONDS)) {
        Finding found = look(meeting, &(ncclUniqueId){{0}});
        if (found == FOREIGN) return in_the_way(meeting);
        if (found == ABSENT && meeting->post.path) return true;
        if (found == QUESTION && !post(meeting, sizeof(Note))) return false;
    }
    return fail(meeting->job, "rank %d did not arrive in time; every rank must see the output's directory", rank);
}

static bool ask(Meeting *meeting, int64_t deadline) {
    if (look(meeting, &(ncclUniqueId){{0}}) == FOREIGN) return in_the_way(meeting);
    if (!post(meeting, sizeof MARK - 1)) return false;
    for (; milliseconds() < deadline; usleep(POLL_MICROSECONDS)) {
        Finding found = look(meeting, &meeting->job->id);
        if (found == FOREIGN) return in_the_way(meeting);
        if (found == ANSWER) return true;
    }
    return fail(meeting->job, "rank 0 did not arrive in time; every rank must see the output's directory");
}

bool share_id(Job *job) {
    int64_t deadline = milliseconds() + setting(job, "timeout", 0);
    bool met = true;
    for (int rank = 1; rank < job->signature->ranks && met; rank++) {
        if (job->process_rank && rank != job->process_rank) continue;
        Meeting meeting = {job, .path = arena_printf(&job->arena, "%s.tcc-rank-%d", text_setting(job, "beside"), rank)};
        met = job->process_rank ? ask(&meeting, deadline) : answer(&meeting, rank, deadline);
        if (meeting.post.path) remove_temporary(&meeting.post);
    }
    return met;
}
