/* Symmetric memory in NCCL's windows, for a program that may reduce inside the switch. Each window has a communicator
 * of its own, which a refusal leaves unusable. If any rank is refused, all go back to the memory of symmetric.c. */
#include "runtime/plan.h"

enum { WINDOW_UNIT = 4096 };

static size_t window_bytes(const tcc_plan *plan) {
    return (size_t)tcc_round_up(plan->flag_bytes + plan->symmetric_room + 1, WINDOW_UNIT);
}

static tcc_status open_window(tcc_plan *plan, tcc_team *team, bool *opened) {
    tcc_team spare = *team;
    char *addresses[1 + TCC_MAX_PEERS] = {0};
    spare.comm = NULL;
    tcc_status status = plan->transport->open(plan, &spare);
    *opened = !status && tcc_platform_open_window(&team->window, spare.comm, plan->window_memory, window_bytes(plan),
                                                  plan->streams[LANE_COMM], plan->options.timeout_ms, addresses);
    if (!team->window && spare.comm) ncclCommAbort(spare.comm);
    team->multicast = addresses[0];
    for (int member = 0; *opened && member < team->size; member++)
        plan->peers[team->ranks[member]].memory = addresses[1 + member];
    return status;
}

static tcc_status open_windows(tcc_plan *plan, bool *everywhere) {
    plan->window_memory = plan->arch >= 90 ? tcc_platform_window_memory(window_bytes(plan)) : NULL;
    if (plan->window_memory && plan->flag_bytes)
        TRY_CUDA(cudaMemsetAsync(plan->window_memory, 0, (size_t)plan->flag_bytes, plan->streams[LANE_COMM]));
    TRY(tcc_all_agree(plan, plan->window_memory, everywhere));
    for (tcc_team *team = plan->teams.items; *everywhere && team < plan->teams.items + plan->teams.count; team++) {
        bool opened = false;
        if (!team->wants_peers) continue;
        TRY(open_window(plan, team, &opened));
        TRY(tcc_all_agree(plan, opened, everywhere));
    }
    return TCC_OK;
}

tcc_status tcc_try_windows(tcc_plan *plan) {
    bool everywhere = false;
    TRY(open_windows(plan, &everywhere));
    if (!everywhere) {
        tcc_close_windows(plan);
        memset(plan->peers, 0, sizeof *plan->peers * (size_t)plan->ranks);
        return TCC_OK;
    }
    plan->peers[plan->rank].memory = plan->window_memory;
    plan->bases[BASE_SYMMETRIC] = (uintptr_t)plan->window_memory + (uintptr_t)plan->flag_bytes;
    for (int i = 0; i < plan->teams.count; i++) plan->teams.items[i].has_peers = plan->teams.items[i].wants_peers;
    return TCC_OK;
}

void tcc_close_windows(tcc_plan *plan) {
    if (!plan->window_memory) return;
    cudaDeviceSynchronize();
    TCC_FOR_EACH (team, plan->teams.items, plan->teams.count) {
        if (team->window) tcc_platform_close_window(team->window);
        team->window = NULL, team->multicast = NULL;
    }
    tcc_platform_free_window_memory(plan->window_memory);
    plan->window_memory = NULL;
}
