/* Messages by NCCL. Each team has a communicator of the plan's own, which blocks or not as `world` does.
 * That is the caller's choice to make: a nonblocking one can time out in create, but starts a thread for each group. */
#include "runtime/plan.h"

#include <stdatomic.h>

typedef struct {
    ncclComm_t comm, *result; /* a split is over when its result is there too */
    ncclResult_t state;
} comm_wait;

static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess, result = ncclCommGetAsyncError(comm, &state);
    return result != ncclSuccess ? result : state;
}

static bool has_settled(void *context) {
    comm_wait *wait = context;
    wait->state = state_of(wait->comm);
    if (wait->state == ncclSuccess && wait->result && !*(volatile ncclComm_t *)wait->result) return false;
    return wait->state != ncclInProgress;
}

static tcc_status settle(const tcc_plan *plan, ncclComm_t comm, ncclComm_t *result, const char *call) {
    comm_wait wait = {comm, result, ncclSuccess};
    bool settled = tcc_platform_await(has_settled, &wait, plan->options.timeout_ms);
    TRY(tcc_check_nccl(wait.state, call));
    if (settled) return TCC_OK;
    return tcc_fail(TCC_ERROR_TIMEOUT, "%s: rank %d waited %d ms: another rank has failed or is late", call, plan->rank,
                    plan->options.timeout_ms);
}

/* NCCL may write the result of a split after we have given up on it and freed the plan. */
static ncclComm_t *lasting_slot(void) {
    enum { SLOTS = 4096 };
    static ncclComm_t slots[SLOTS];
    static atomic_uint next;
    return &slots[atomic_fetch_add(&next, 1) % SLOTS];
}

static tcc_status split(tcc_plan *plan, tcc_team *team, ncclConfig_t *config) {
    ncclComm_t parent = team == plan->teams.items ? plan->world : plan->teams.items[0].comm, *result = lasting_slot();
    *result = NULL;
    ncclResult_t began = ncclCommSplit(parent, team->ranks[0], team->position, result, config);
    plan->nonblocking |= began == ncclInProgress || !*(volatile ncclComm_t *)result;
    TRY(tcc_check_nccl(began, "ncclCommSplit"));
    tcc_status status = settle(plan, parent, result, "ncclCommSplit");
    team->comm = *result;
    return status ? status : settle(plan, team->comm, NULL, "ncclCommSplit");
}

/* The other teams inherit from the first. NCCL's blocks wait for each other, so all must fit on the SMs that are kept
 * for them. A config that says so inherits nothing, and only a split without one shows whether `world` blocks. */
static tcc_status open_team(tcc_plan *plan, tcc_team *team) {
    TRY(split(plan, team, NULL));
    if (team != plan->teams.items || !plan->partition) return TCC_OK;
    ncclComm_t unlimited = team->comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = !plan->nonblocking, config.maxCTAs = plan->options.communication_sms;
    team->comm = NULL;
    tcc_status status = split(plan, team, &config);
    ncclCommAbort(unlimited);
    return status;
}

static tcc_status call(const tcc_plan *plan, const tcc_message *message, cudaStream_t stream) {
    static const ncclDataType_t types[] = {ncclFloat32, ncclBfloat16, ncclFloat16, ncclFloat8e4m3, ncclFloat8e5m2,
                                           ncclInt32,   ncclInt64,    ncclUint8,   ncclInt8,       ncclUint8};
    static const ncclRedOp_t ops[] = {ncclSum, ncclMax, ncclMin};
    ncclComm_t comm = plan->teams.items[message->team].comm;
    ncclDataType_t type = types[message->dtype];
    ncclRedOp_t op = message->dtype == TCC_BOOL && message->reduce == TCC_SUM ? ncclMax : ops[message->reduce];
    size_t count = (size_t)message->count;
    char *from = message->from, *to = message->to;
    switch (message->kind) {
    case TCC_ALL_GATHER: TRY_NCCL(ncclAllGather(from, to, count, type, comm, stream)); break;
    case TCC_REDUCE_SCATTER: TRY_NCCL(ncclReduceScatter(from, to, count, type, op, comm, stream)); break;
    case TCC_ALL_REDUCE: TRY_NCCL(ncclAllReduce(from, to, count, type, op, comm, stream)); break;
    case TCC_REDUCE: TRY_NCCL(ncclReduce(from, to, count, type, op, message->peer, comm, stream)); break;
    case TCC_BROADCAST: TRY_NCCL(ncclBroadcast(from, to, count, type, message->peer, comm, stream)); break;
    case TCC_SEND: TRY_NCCL(ncclSend(from, count, type, message->peer, comm, stream)); break;
    default: TRY_NCCL(ncclRecv(to, count, type, message->peer, comm, stream)); break;
    }
    return TCC_OK;
}

static tcc_status exchange(tcc_plan *plan, const tcc_message *messages, int count, cudaStream_t stream) {
    TRY_NCCL(ncclGroupStart());
    tcc_status status = TCC_OK;
    for (int i = 0; i < count && !status; i++) status = call(plan, &messages[i], stream);
    ncclResult_t result = ncclGroupEnd();
    TRY(status);
    TRY(tcc_check_nccl(result, "ncclGroupEnd"));
    /* Until it has settled, the work is not on the stream. */
    for (int i = 0; i < count && result == ncclInProgress; i++)
        if (!i || messages[i].team != messages[i - 1].team)
            TRY(settle(plan, plan->teams.items[messages[i].team].comm, NULL, "ncclGroupEnd"));
    return TCC_OK;
}

static tcc_status check(tcc_plan *plan) {
    for (int i = 0; i < plan->teams.count; i++)
        if (plan->teams.items[i].comm)
            TRY(tcc_check_nccl(state_of(plan->teams.items[i].comm), "ncclCommGetAsyncError"));
    return TCC_OK;
}

typedef struct {
    bool aborts;
    int count;
    ncclComm_t comms[];
} closing;

/* An abort waits for its communicator's calls, which may be queued behind another's stuck one: all go at once. */
static void close_all(void *owned) {
    closing *all = owned;
    if (all->aborts) ncclGroupStart();
    for (int i = 0; i < all->count; i++) (all->aborts ? ncclCommAbort : ncclCommDestroy)(all->comms[i]);
    if (all->aborts) ncclGroupEnd();
    free(all);
}

/* NCCL ends no communicator while a graph has its calls, and the caller may keep such a graph for as long as it likes.
 */
static void close_teams(tcc_plan *plan) {
    enum { PATIENCE_MS = 5000 };
    if (plan->lender) return;
    closing *all = calloc(1, sizeof *all + sizeof(ncclComm_t) * (size_t)plan->teams.count);
    for (int i = plan->teams.count - 1; all && i >= 0; i--) {
        ncclComm_t comm = plan->teams.items[i].comm;
        if (!comm) continue;
        if (!plan->broken && !plan->in_callers_graph)
            plan->broken = tcc_check_nccl(ncclCommFinalize(comm), "ncclCommFinalize") ||
                           settle(plan, comm, NULL, "ncclCommFinalize");
        all->comms[all->count++] = comm;
        plan->teams.items[i].comm = NULL;
    }
    if (!all) return;
    all->aborts = plan->broken;
    if (plan->in_callers_graph && all->count) {
        tcc_platform_detach(close_all, all, PATIENCE_MS);
    } else {
        close_all(all);
    }
}

const tcc_transport tcc_nccl_transport = {open_team, exchange, check, close_teams};
