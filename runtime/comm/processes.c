/* Which ranks share a process. Allocating, freeing or loading a kernel in one thread may wait for every device of the
 * process, so none may do so while another's kernel waits for it. Such threads meet on the host in between. */
#include "runtime/plan.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

struct tcc_meeting_place {
    struct tcc_meeting_place *next;
    uint64_t serial; /* of the plan of this process's first rank */
    int holders;
    atomic_int arrivals;
    atomic_bool deserted;
};

static pthread_mutex_t places_lock = PTHREAD_MUTEX_INITIALIZER;
static struct tcc_meeting_place *places;

/* Containers may share a host name or a process id, so each is hashed with something that they do not. */
static tcc_home find_home(void) {
    static atomic_uint_fast64_t last_serial;
    char name[256] = "", boot[64] = "", pid_space[64] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(boot, sizeof boot, file)) gethostname(name, sizeof name - 1);
    if (file) fclose(file);
    if (readlink("/proc/self/ns/pid", pid_space, sizeof pid_space - 1) < 0) gethostname(name, sizeof name - 1);
    uint64_t machine = tcc_hash_text(tcc_hash_text(1, name), boot);
    return (tcc_home){machine, tcc_hash_text(machine, pid_space) + (uint64_t)getpid(), ++last_serial};
}

static struct tcc_meeting_place *hold_place(uint64_t serial) {
    pthread_mutex_lock(&places_lock);
    struct tcc_meeting_place *place = places;
    while (place && place->serial != serial) place = place->next;
    if (!place && (place = calloc(1, sizeof *place))) place->next = places, place->serial = serial, places = place;
    if (place) place->holders++;
    pthread_mutex_unlock(&places_lock);
    return place;
}

tcc_status tcc_find_processes(tcc_plan *plan) {
    tcc_home mine = plan->ranks > 1 ? find_home() : (tcc_home){0};
    TRY_HOST_MEMORY(plan->homes = calloc((size_t)plan->ranks, sizeof mine));
    TRY(tcc_agree(plan, TCC_OK, &mine, plan->homes, sizeof mine));
    uint64_t serial = 0;
    for (int rank = plan->ranks - 1; rank >= 0; rank--)
        if (plan->homes[rank].process == mine.process) plan->threads++, serial = plan->homes[rank].serial;
    if (plan->threads > 1) TRY_HOST_MEMORY(plan->meeting_place = hold_place(serial));
    return TCC_OK;
}

static bool all_are_here(const tcc_plan *plan) {
    return plan->meeting_place->arrivals >= plan->meetings * plan->threads;
}

static bool meeting_is_over(void *plan) { return all_are_here(plan) || ((tcc_plan *)plan)->meeting_place->deserted; }

tcc_status tcc_meet_threads(tcc_plan *plan) {
    if (!plan->meeting_place) return TCC_OK;
    plan->meetings++, plan->meeting_place->arrivals++;
    tcc_platform_await(meeting_is_over, plan, plan->options.timeout_ms);
    if (all_are_here(plan)) return TCC_OK;
    return tcc_fail(TCC_ERROR_TIMEOUT, "rank %d waited up to %d ms: another rank of its process has failed or is late",
                    plan->rank, plan->options.timeout_ms);
}

void tcc_leave_threads(tcc_plan *plan) {
    struct tcc_meeting_place *place = plan->meeting_place, **link = &places;
    if (!place) return;
    pthread_mutex_lock(&places_lock);
    place->deserted = true;
    while (*link != place) link = &(*link)->next;
    if (!--place->holders) *link = place->next, free(place);
    pthread_mutex_unlock(&places_lock);
    plan->meeting_place = NULL;
}
