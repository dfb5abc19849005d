/* Symmetric memory: one allocation a rank, of flags and then buffers, which the members of a team map from each other.
 * Threads of one process use peer access, and other processes of the machine CUDA's IPC handles. */
#include "runtime/plan.h"

#include <pthread.h>

typedef struct {
    uint64_t serial;
    char *memory;
    int device;
    bool exported;
    cudaIpcMemHandle_t handle;
} peer_offer;

/* A rank that fails may destroy its plan while its peers' work still writes to it. So the memory belongs to all the
 * ranks of this process that map it, and the last frees it. */
struct tcc_held_memory {
    struct tcc_held_memory *next;
    uint64_t serial;
    void *memory;
    int holders;
};

static pthread_mutex_t held_lock = PTHREAD_MUTEX_INITIALIZER;
static struct tcc_held_memory *all_held;

static tcc_status hold_new(tcc_plan *plan) {
    static uint64_t last_serial;
    struct tcc_held_memory *held = malloc(sizeof *held);
    TRY_HOST_MEMORY(held);
    pthread_mutex_lock(&held_lock);
    *held = (struct tcc_held_memory){all_held, ++last_serial, plan->allocations[BASE_SYMMETRIC], 1};
    plan->symmetric = all_held = held;
    pthread_mutex_unlock(&held_lock);
    return TCC_OK;
}

/* NULL if its rank has gone already. */
static struct tcc_held_memory *hold(uint64_t serial) {
    pthread_mutex_lock(&held_lock);
    struct tcc_held_memory *held = all_held;
    while (held && held->serial != serial) held = held->next;
    if (held) held->holders++;
    pthread_mutex_unlock(&held_lock);
    return held;
}

static void let_go(struct tcc_held_memory *held) {
    if (!held) return;
    pthread_mutex_lock(&held_lock);
    bool last = !--held->holders;
    struct tcc_held_memory **link = &all_held;
    while (*link != held) link = &(*link)->next;
    if (last) *link = held->next;
    pthread_mutex_unlock(&held_lock);
    if (!last) return;
    cudaFree(held->memory);
    free(held);
}

static bool uses_flags(const tcc_step *step) {
    int kind = step->kind & ~TCC_JOINED;
    if (kind == TCC_STEP_KERNEL) return ((const tcc_kernel *)step->what)->group;
    return kind == TCC_STEP_COLLECTIVE && ((const tcc_collective *)step->what)->strategy >= TCC_STRATEGY_PEER;
}

_Static_assert(TCC_FLAG_ROWS == 2 && TCC_MAX_PEERS == 16, "tcc_flag_bytes has these");

static int64_t count_flag_bytes(const tcc_stage *stage) {
    int64_t steps = 0, pieces = 1;
    for (int turn = 0; turn < tcc_max(1, stage->turn_count); turn++) {
        tcc_turn rows = stage->turn_count ? stage->turns[turn] : (tcc_turn){0, stage->step_count, 0};
        for (int i = rows.first; i < rows.first + rows.count; i++) {
            const tcc_step *step = &stage->steps[i];
            steps += uses_flags(step);
            if ((step->kind & ~TCC_JOINED) == TCC_STEP_MATMUL)
                pieces = tcc_max(pieces, ((const tcc_matmul *)step->what)->pieces.count);
        }
    }
    return tcc_flag_bytes(steps, pieces);
}

/* Every step that writes to peers or lets them read has a barrier first, so plans can take turns with the buffers.
 * Flags count their step's runs, so each plan has its own. */
static bool borrow_memory(tcc_plan *plan, int64_t flag_bytes) {
    tcc_plan *lender = plan->lender;
    if (!lender || !flag_bytes || plan->program->multimem || lender->window_memory ||
        lender->flags_lent + flag_bytes > lender->flag_bytes || lender->symmetric_room < plan->stage->symmetric_bytes)
        return false;
    plan->memory_owner = lender, plan->alarm = lender->alarm,
    plan->bases[BASE_SYMMETRIC] = lender->bases[BASE_SYMMETRIC];
    plan->flag_bytes = lender->flag_bytes, plan->flag_bytes_used = lender->flags_lent;
    lender->flags_lent += flag_bytes;
    return true;
}

tcc_status tcc_allocate_symmetric(tcc_plan *plan) {
    int64_t own_flags = count_flag_bytes(plan->stage);
    if (borrow_memory(plan, own_flags)) return TCC_OK;
    plan->flag_bytes = tcc_max(plan->flag_bytes, own_flags ? own_flags + TCC_SPARE_FLAG_BYTES : 0);
    plan->flags_lent = tcc_max(own_flags, TCC_ALIGNMENT);
    plan->symmetric_room = tcc_max(plan->symmetric_room, plan->stage->symmetric_bytes);
    int64_t bytes = plan->flag_bytes + plan->symmetric_room;
    TRY(tcc_allocate(plan, BASE_SYMMETRIC, plan->threads < plan->ranks ? tcc_round_up(bytes, TCC_IPC_UNIT) : bytes,
                     false));
    plan->bases[BASE_SYMMETRIC] += (uintptr_t)plan->flag_bytes;
    if (!plan->flag_bytes) return TCC_OK;
    TRY(hold_new(plan));
    plan->flag_bytes_used = sizeof(uint32_t); /* the first word is tcc_peers' `gave_up` */
    /* On the stream of the votes that follow, so no peer can signal before it is done. */
    TRY_CUDA(cudaMemsetAsync(plan->allocations[BASE_SYMMETRIC], 0, (size_t)plan->flag_bytes, plan->streams[LANE_COMM]));
    TRY_CUDA(cudaHostAlloc((void **)&plan->alarm, sizeof *plan->alarm, cudaHostAllocMapped));
    *plan->alarm = 0;
    return TCC_OK;
}

/* A refusal here is a reason to fall back, not an error. */
static bool succeeds(cudaError_t error) {
    if (error != cudaSuccess) cudaGetLastError();
    return error == cudaSuccess || error == cudaErrorPeerAccessAlreadyEnabled;
}

static bool map_rank(tcc_plan *plan, const peer_offer *offers, int rank) {
    const peer_offer *mine = &offers[plan->rank], *theirs = &offers[rank];
    tcc_peer_mapping *mapping = &plan->peers[rank];
    if (mapping->memory || !mine->memory) return true;
    if (plan->homes[rank].process == plan->homes[plan->rank].process) {
        if (theirs->device == mine->device || succeeds(cudaDeviceEnablePeerAccess(theirs->device, 0)))
            mapping->held = hold(theirs->serial);
        if (mapping->held) mapping->memory = theirs->memory;
    } else if (plan->homes[rank].machine == plan->homes[plan->rank].machine && theirs->exported) {
        void *memory = NULL;
        mapping->imported = succeeds(cudaIpcOpenMemHandle(&memory, theirs->handle, cudaIpcMemLazyEnablePeerAccess));
        if (mapping->imported) mapping->memory = memory;
    }
    return mapping->memory;
}

static tcc_status map_teams(tcc_plan *plan, peer_offer *offers) {
    tcc_plan *owner = plan->memory_owner;
    peer_offer mine = {.memory = owner->allocations[BASE_SYMMETRIC], .device = plan->device};
    mine.serial = owner->symmetric ? owner->symmetric->serial : 0;
    plan->peers_in_other_processes = plan->threads < plan->ranks;
    owner->peers_in_other_processes = plan->peers_in_other_processes;
    mine.exported =
        plan->peers_in_other_processes && plan->flag_bytes && succeeds(cudaIpcGetMemHandle(&mine.handle, mine.memory));
    TRY(tcc_agree(plan, TCC_OK, &mine, offers, sizeof mine));
    TCC_FOR_EACH (team, plan->teams.items, plan->teams.count) {
        if (!team->wants_peers) continue;
        bool all_mine = true;
        for (int i = 0; i < team->size && all_mine && plan->flag_bytes; i++)
            all_mine = map_rank(plan, offers, team->ranks[i]);
        TRY(tcc_all_agree(plan, all_mine, &team->has_peers));
    }
    return TCC_OK;
}

static void free_own_memory(tcc_plan *plan) {
    if (plan->symmetric) plan->allocations[BASE_SYMMETRIC] = NULL;
    let_go(plan->symmetric);
    plan->symmetric = NULL;
}

tcc_status tcc_map_peers(tcc_plan *plan) {
    bool wanted = false;
    for (int i = 0; i < plan->teams.count; i++) wanted |= plan->teams.items[i].wants_peers;
    if (!wanted) return TCC_OK;
    tcc_plan *owner = plan->memory_owner;
    if (!owner->peers) TRY_HOST_MEMORY(owner->peers = calloc((size_t)plan->ranks, sizeof *plan->peers));
    plan->peers = owner->peers;
    if (plan->program->multimem && plan->transport == &tcc_nccl_transport) TRY(tcc_try_windows(plan));
    if (plan->window_memory) {
        free_own_memory(plan);
        return TCC_OK;
    }
    peer_offer *offers = calloc((size_t)plan->ranks, sizeof *offers);
    TRY_HOST_MEMORY(offers);
    tcc_status status = map_teams(plan, offers);
    free(offers);
    return status;
}

void tcc_release_symmetric(tcc_plan *plan) {
    if (plan->symmetric || (plan->memory_owner && plan->memory_owner != plan)) cudaDeviceSynchronize();
    if (plan->memory_owner != plan) plan->peers = NULL;
    for (int rank = 0; plan->peers && rank < plan->ranks; rank++) {
        if (plan->peers[rank].imported) cudaIpcCloseMemHandle(plan->peers[rank].memory);
        let_go(plan->peers[rank].held);
    }
    free(plan->peers);
    /* Memory should not be freed while another process maps it. */
    if (plan->peers_in_other_processes && !plan->broken) tcc_agree(plan, TCC_OK, NULL, NULL, 0);
    if (plan->broken) tcc_break_plan(plan);
    tcc_close_windows(plan);
    free_own_memory(plan);
}
