/* The blocks of a cluster: their barrier, and their use of each other's shared memory. */
#include "runtime/host/kernel/kernel.h"

int tcc_twin_cluster_rank(void) {
    twin_need_arch(90, "a cluster");
    return (int)(twin_at.block - twin_at.cluster->blocks);
}

static void arrive(twin_warp *warp, bool orders) {
    const twin_launch *launch = twin_at.launch;
    twin_cluster *cluster = twin_at.cluster;
    if (orders) twin_release_together(&cluster->view, warp->lanes, TWIN_WARP);
    warp->ready = 0;
    cluster->arrived += TWIN_WARP;
    if (cluster->arrived < launch->threads * launch->work->cluster_size) return;
    TCC_FOR_EACH (block, cluster->blocks, launch->work->cluster_size) {
        for (int i = 0; i < launch->warps; i++) block->warps[i].ready = UINT32_MAX;
        for (int i = 0; i < launch->threads; i++) twin_view_join(&block->lanes[i].view, &cluster->view);
    }
    twin_view_clear(&cluster->view);
    cluster->arrived = 0, cluster->meetings++;
}

static void sync_cluster(twin_warp *warp) { arrive(warp, true); }
static void meet_cluster(twin_warp *warp) { arrive(warp, false); }

void tcc_twin_cluster_barrier(int orders, int line) {
    twin_need_arch(90, "a cluster");
    twin_join_warp(orders ? sync_cluster : meet_cluster, NULL, line);
}

twin_block *twin_visit_block(int rank) {
    twin_cluster *cluster = twin_at.cluster;
    if (rank == tcc_twin_cluster_rank()) return twin_at.block;
    if (rank < 0 || rank >= twin_at.launch->work->cluster_size)
        twin_kernel_fault("out of bounds", "uses block %d of a cluster of %d", rank,
                          twin_at.launch->work->cluster_size);
    twin_block *block = &cluster->blocks[rank];
    if (!cluster->meetings || !block->running)
        twin_kernel_fault("absent block", "uses the shared memory of block %lld, which %s", (long long)block->index,
                          block->running ? "may not have started" : "has exited");
    twin_learn(&block->visits, twin_stamp_of(twin_at.lane, AGENT_THREAD, twin_at.lane->tick));
    return block;
}

void *tcc_twin_touch_cluster(uint32_t at, int rank, int bytes, int written) {
    twin_access access = twin_access_by(AGENT_THREAD, twin_at.lane->tick, written, VIEW_KNOWN);
    return twin_shared_at(twin_visit_block(rank), at, bytes, bytes, &access);
}
