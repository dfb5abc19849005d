#include "codegen/overlap/cost.h"

#include "codegen/matmul/hopper.h"
#include "codegen/overlap/collective.h"

/* Percentages and counts that hold for every target; the rates and latencies are the target's own. */
enum {
    RING_INTERFERENCE = 20, /* of the link time: matmuls slow down while NCCL's kernels hold SMs */
    COPY_INTERFERENCE = 5,  /* of the link time: copies compete with matmuls for memory and power */
    RING_STEP_GAP = 4,      /* launches' worth of time that each step adds on the device */
    PEER_STEP_GAP = 3,
    RING_STEP_LAUNCHES = 6, /* host time for one step: an NCCL group, events and the matmul */
    PEER_STEP_LAUNCHES = 5, /* a copy, a signal, a wait and the matmul */
    PUSH_INTERFERENCE = 4,  /* of the time of Hopper's matmul, while its spare warps push a gather: timed on one H100 */
    PUSH_SPEED = 93,        /* of a copy engine's, for stores from warps and by TMA: ParallelKittens, table 1 */
    TMA_STORE_SPEED = 95,
};

static int64_t gemms_ns(const Target *target, const Gemm *gemms, int count, bool tails_overlap) {
    int64_t ns = 0;
    for (int i = 0; i < count; i++) ns += gemm_ns(target, &gemms[i], tails_overlap);
    return ns;
}

int64_t site_matmuls_ns(const Target *target, const SiteShape *site) {
    return gemms_ns(target, site->wholes, site->count, false);
}

/* One slot needs no transfer: a gather starts with it and a scatter ends with it. */
static int64_t pipelined_ns(int members, int64_t all_matmuls, int64_t one_matmul, int64_t one_transfer) {
    return max64(all_matmuls, (members - 1) * one_transfer + one_matmul);
}

int64_t final_sum_ns(const Target *target, const SiteShape *site) {
    return site->scatters ? memory_ns(target, (site->members - 1) * site->slot_bytes) : 0;
}

/* The first launch also pushes. The tiles of each round and all after it can start only once its slot has come. */
static int64_t hopper_gather_ns(const Target *target, const SiteShape *site) {
    const HopperWork *first = site->hoppers;
    Link link = {max64(1, percent(target->copy_gb_per_s, PUSH_SPEED)), target->copy_latency_ns};
    int64_t ns = percent(hopper_ns(target, first), 100 + PUSH_INTERFERENCE);
    for (int round = 1; round < site->members; round++) {
        int64_t waves = ceil_div((site->members - round) * hopper_tiles(first), target->sms);
        ns = max64(ns, target->launch_ns + transfer_ns(link, round * site->slot_bytes) +
                           min64(saturating_product(waves, hopper_tile_ns(target, first)), MAX_COST_NS));
    }
    for (int i = 1; i < site->hopper_count; i++) ns += hopper_ns(target, &site->hoppers[i]);
    return ns;
}

/* The link is idle until the first tiles are done. */
static int64_t hopper_scatter_ns(const Target *target, const SiteShape *site) {
    Link link = {max64(1, percent(target->copy_gb_per_s, TMA_STORE_SPEED)), target->copy_latency_ns};
    int64_t sending = transfer_ns(link, (site->members - 1) * site->slot_bytes);
    return max64(hopper_ns(target, site->hoppers), target->launch_ns + hopper_tile_ns(target, site->hoppers) + sending);
}

int64_t site_ns(const Target *target, const SiteShape *site, Strategy strategy) {
    int p = site->members;
    int64_t sent = (p - 1) * site->slot_bytes, calls = 0;
    if (strategy == STRATEGY_NONE) return site_matmuls_ns(target, site) + site->exposed_ns;

    for (int i = 0; i < site->count; i++) calls += site->slots[i].calls;
    int64_t alone = gemms_ns(target, site->slots, site->count, false),
            flowing = gemms_ns(target, site->slots, site->count, true);
    int64_t final_sum = final_sum_ns(target, site);
    Link copy = {target->copy_gb_per_s, target->copy_latency_ns};
    if (strategy == STRATEGY_KERNEL && site->hopper_count) {
        int64_t barrier = target->launch_ns + copy.latency_ns;
        return site->scatters ? hopper_scatter_ns(target, site) + 2 * barrier + final_sum
                              : hopper_gather_ns(target, site) + barrier;
    }
    if (strategy == STRATEGY_KERNEL) {
        int64_t matmuls = 0,
                link = site->scatters ? transfer_ns(copy, sent) : (p - 1) * transfer_ns(copy, site->slot_bytes);
        for (int i = 0; i < site->count; i++) matmuls += own_matmul_ns(target, &site->slots[i], p);
        return max64(matmuls, link + matmuls / p) + percent(link, COPY_INTERFERENCE) + 2 * copy.latency_ns +
               p * target->launch_ns + final_sum;
    }
    bool ring = strategy == STRATEGY_RING;
    int64_t pieces = max64(1, site->pieces);
    int64_t transfer = pieces * transfer_ns(ring ? site->link : copy, site->slot_bytes / pieces);
    int64_t host = p * (calls + pieces * ((ring ? RING_STEP_LAUNCHES : PEER_STEP_LAUNCHES) - 1)) * target->launch_ns;
    int64_t device =
        pipelined_ns(p, max64((p - 1) * flowing + alone, site_matmuls_ns(target, site)), alone / pieces, transfer);
    device += p * pieces * (ring ? RING_STEP_GAP : PEER_STEP_GAP) * target->launch_ns;
    int64_t interference = percent((p - 1) * transfer, ring ? RING_INTERFERENCE : COPY_INTERFERENCE);
    return max64(device + interference, host) + (ring ? 0 : 2 * copy.latency_ns) + final_sum;
}

/* The calls that its matmuls would be, were they not cut into slots. */
static Gemm uncut(const Graph *graph, const Matmul *matmul) {
    Gemm gemm = matmul_gemm(graph, matmul);
    const int64_t *strides = matmul->pieces.strides, pieces = max64(1, matmul->pieces.count);
    *(!strides[MM_B] ? &gemm.m : !strides[MM_A] ? &gemm.n : &gemm.batch) *= pieces;
    gemm.calls /= pieces;
    strides = matmul->slots.strides;
    *(!strides[MM_D]   ? &gemm.k
      : !strides[MM_B] ? &gemm.m
      : !strides[MM_A] ? &gemm.n
                       : &gemm.batch) *= matmul->slots.count;
    return gemm;
}

SiteShape shape_of_site(const Plan *plan, const Step *step) {
    const Node *first = plan_node(plan, step->collectives.items[0].node);
    SiteShape site = {step->site->scatters, first->attrs->group.size,
                      .link = group_link(plan->target, &plan->graph->mesh, &first->attrs->group)};
    site.slot_bytes = step_bytes_sent(plan, step) / (site.members - 1);
    FOR_EACH (matmul, step->matmuls) {
        site.slots[site.count] = matmul_gemm(plan->graph, *matmul);
        site.pieces = (int)(*matmul)->pieces.count;
        site.wholes[site.count++] = uncut(plan->graph, *matmul);
    }
    FOR_EACH (hopper, step->hoppers) site.hoppers[site.hopper_count++] = (*hopper)->work;
    return site;
}
