/* Making, splitting and ending communicators. */
#include "runtime/host/nccl/comm.h"

#include <sys/random.h>

/* A serial number, modulo this, is its clique's place in the list. A free place is NULL. */
enum { MOST_CLIQUES = 1 << 24 };
static TWIN_LIST(twin_clique *) cliques;

static twin_clique *new_clique(uint64_t key, int size) {
    static int64_t made;
    int place = 0;
    while (place < cliques.count && cliques.items[place]) place++;
    if (place == cliques.count) *TWIN_PUSH(cliques) = NULL;
    twin_clique *clique = twin_zeroed(sizeof *clique + sizeof(struct ncclComm) * (size_t)size);
    *clique = (twin_clique){.serial = ++made * MOST_CLIQUES + place, .key = key, .size = size};
    for (int rank = 0; rank < size; rank++) clique->members[rank] = (struct ncclComm){.clique = clique, .rank = rank};
    return cliques.items[place] = clique;
}

static ncclComm_t open_member(twin_clique *clique, int rank, int device, twin_comm_mode mode) {
    ncclComm_t comm = &clique->members[rank];
    comm->device = device, comm->mode = mode;
    comm->is_open = true, comm->is_remote = false;
    clique->arrived++, clique->open++;
    twin_count_object(TWIN_COMM, 1);
    return comm;
}

static void close_member(ncclComm_t comm) {
    twin_clique *clique = comm->clique;
    twin_withdraw_posts(comm);
    comm->is_open = false;
    twin_count_object(TWIN_COMM, -1);
    if (--clique->open) return;
    for (int rank = 0; rank < clique->size; rank++) twin_withdraw_posts(&clique->members[rank]);
    twin_close_links(clique->links);
    cliques.items[clique->serial % MOST_CLIQUES] = NULL;
    free(clique);
}

ncclComm_t twin_comm_of(const twin_call *call) {
    twin_clique *clique = cliques.items[call->clique % MOST_CLIQUES];
    return clique && clique->serial == call->clique && clique->members[call->rank].is_open
               ? &clique->members[call->rank]
               : NULL;
}

bool twin_comm_is_ready(ncclComm_t comm) {
    twin_clique *clique = comm->clique;
    if (clique->links ? !twin_links_are_up(clique->links) : clique->arrived < clique->size) return false;
    if (comm->split_result) twin_try_post(comm, &comm->split);
    return !comm->split_result;
}

static bool is_ready(void *comm) { return twin_comm_is_ready(comm); }

static ncclResult_t finish_making(const char *call, ncclComm_t comm) {
    if (!comm->mode.blocking) return ncclInProgress;
    return twin_await(call, is_ready, comm, 0) ? ncclSuccess : ncclSystemError;
}

static const twin_comm_mode usual_mode = {true, 32};

/* With a config, even its unset fields are not inherited. */
static twin_comm_mode mode_of(const ncclConfig_t *config, twin_comm_mode inherited) {
    if (!config) return inherited;
    return (twin_comm_mode){config->blocking != 0, config->maxCTAs > 0 ? config->maxCTAs : usual_mode.most_blocks};
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    NCCL_CALL;
    memset(id, 0, sizeof *id);
    return getrandom(id->internal, sizeof(uint64_t), 0) == sizeof(uint64_t) ? ncclSuccess : ncclSystemError;
}

static bool has_device(const twin_clique *clique, int device) {
    for (int rank = 0; rank < clique->size; rank++)
        if (clique->members[rank].is_open && clique->members[rank].device == device) return true;
    return false;
}

/* A thread that the twin did not start takes its peers for other processes. */
static twin_clique *clique_to_join(uint64_t key, int size, int rank) {
    if (twin.self->takes_turns || size == 1) {
        for (int i = cliques.count - 1; i >= 0; i--)
            if (cliques.items[i] && cliques.items[i]->key == key && !cliques.items[i]->links) return cliques.items[i];
        return new_clique(key, size);
    }
    struct twin_links *links = twin_open_links(key, rank, size);
    if (!links) return NULL;
    twin_clique *clique = new_clique(key, size);
    clique->links = links;
    for (int peer = 0; peer < size; peer++)
        clique->members[peer].is_remote = true, clique->members[peer].process = peer;
    twin.spans_processes = twin.ignores_races = true;
    return clique;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    NCCL_CALL;
    uint64_t key;
    memcpy(&key, id.internal, sizeof key);
    *comm = NULL;
    if (rank < 0 || rank >= size) return NCCL_REFUSE(ncclInvalidArgument, "rank %d of %d", rank, size);
    twin_clique *clique = clique_to_join(key, size, rank);
    if (!clique) return NCCL_REFUSE(ncclSystemError, "cannot listen for the other processes");
    if (clique->size != size || clique->members[rank].is_open)
        return NCCL_REFUSE(ncclInvalidUsage, "the ranks disagree on the size, or two are rank %d", rank);
    if (has_device(clique, twin.self->device)) return NCCL_REFUSE(ncclInvalidUsage, "two ranks on one device");
    *comm = open_member(clique, rank, twin.self->device, mode_of(config, usual_mode));
    return finish_making(__func__, *comm);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    return ncclCommInitRankConfig(comm, size, id, rank, NULL);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices) {
    NCCL_CALL;
    if (size < 1 || size > twin.config.devices) return NCCL_REFUSE(ncclInvalidArgument, "%d devices", size);
    for (int rank = 0; devices && rank < size; rank++) {
        if (devices[rank] < 0 || devices[rank] >= twin.config.devices) return ncclInvalidArgument;
        for (int other = 0; other < rank; other++)
            if (devices[other] == devices[rank]) return NCCL_REFUSE(ncclInvalidUsage, "two ranks on one device");
    }
    twin_clique *clique = new_clique(0, size);
    for (int rank = 0; rank < size; rank++)
        comms[rank] = open_member(clique, rank, devices ? devices[rank] : rank, usual_mode);
    return ncclSuccess;
}

static const twin_call *offer(const twin_clique *parent, int rank) { return &parent->members[rank].collectives->call; }

static int rank_after_split(const twin_clique *parent, int rank) {
    int before = 0;
    for (int other = 0; other < parent->size; other++) {
        const twin_call *mine = offer(parent, rank), *theirs = offer(parent, other);
        before += theirs->color == mine->color && (theirs->key != mine->key ? theirs->key < mine->key : other < rank);
    }
    return before;
}

static void split_color(twin_clique *parent, int color) {
    int size = 0;
    for (int rank = 0; rank < parent->size; rank++) size += offer(parent, rank)->color == color;
    twin_clique *clique =
        new_clique((parent->key * 1000003 + (uint64_t)parent->splits) * 1000003 + (uint64_t)color, size);
    clique->links = twin_share_links(parent->links);
    for (int rank = 0; rank < parent->size; rank++) {
        if (offer(parent, rank)->color != color) continue;
        ncclComm_t old = &parent->members[rank], member = &clique->members[rank_after_split(parent, rank)];
        member->is_remote = old->is_remote, member->process = old->process;
        if (!old->is_remote) *old->split_result = open_member(clique, member->rank, old->device, old->split_mode);
        old->split_result = NULL;
    }
}

void twin_split(twin_clique *parent) {
    parent->splits++;
    for (int rank = 0; rank < parent->size; rank++) {
        ncclComm_t member = &parent->members[rank];
        if (member->split_result && offer(parent, rank)->color >= 0) split_color(parent, offer(parent, rank)->color);
        member->split_result = NULL;
    }
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *comm, ncclConfig_t *config) {
    NCCL_CALL;
    *comm = NULL;
    if (!twin_comm_is_ready(parent) || parent->collectives || parent->transfers)
        return NCCL_REFUSE(ncclInvalidUsage, "a split of a communicator that has work outstanding");
    parent->split = (twin_post){.call = {.kind = CALL_SPLIT, .rank = parent->rank, .color = color, .key = key}};
    parent->split_result = comm, parent->split_mode = mode_of(config, parent->mode);
    twin_post_call(parent, &parent->split);
    return finish_making(__func__, parent);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    NCCL_CALL;
    twin_settle_group(true);
    if (!twin_comm_is_ready(comm)) twin_poll_pause();
    *state = twin_comm_is_ready(comm) ? ncclSuccess : ncclInProgress;
    return ncclSuccess;
}

static twin_call name_of(ncclComm_t comm) { return (twin_call){.clique = comm->clique->serial, .rank = comm->rank}; }

static void outlive_graphs(const char *call, ncclComm_t comm) {
    twin_call name = name_of(comm);
    if (!twin.self->detached && twin_any_captured_op(twin_op_uses_comm, &name))
        twin_fault("deadlock in %s on device %d, which waits until no graph has the communicator's calls", call,
                   comm->device);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    TWIN_LOCKED;
    outlive_graphs(__func__, comm);
    return comm->mode.blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    TWIN_LOCKED;
    if (!comm) return ncclSuccess;
    outlive_graphs(__func__, comm);
    twin_finish_device(__func__, comm->device);
    close_member(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    TWIN_LOCKED;
    if (!comm) return ncclSuccess;
    twin_call name = name_of(comm);
    twin_settle_group(false);
    outlive_graphs(__func__, comm);
    close_member(comm);
    twin_drain_aborted(name);
    return ncclSuccess;
}

static ncclResult_t tell(ncclComm_t comm, int *answer, int value) {
    if (!twin_comm_is_ready(comm)) return NCCL_REFUSE(ncclInvalidArgument, "the communicator is not ready");
    *answer = value;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size) {
    NCCL_CALL;
    return tell(comm, size, comm->clique->size);
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    NCCL_CALL;
    return tell(comm, rank, comm->rank);
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) {
    NCCL_CALL;
    return tell(comm, device, comm->device);
}

const char *ncclGetErrorString(ncclResult_t result) {
    static const char *const texts[] = {
        "no error",         "unhandled cuda error", "unhandled system error", "internal error",
        "invalid argument", "invalid usage",        "remote process exited",  "in progress"};
    return (unsigned)result <= ncclInProgress ? texts[result] : "unknown result";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "";
}
