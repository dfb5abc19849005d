#include "codegen/matmul/cost.h"

#include "codegen/fuse/body.h"
#include "codegen/matmul/matmul.h"

/* Percentages and counts that hold for every target; the rates and latencies are the target's own. */
enum {
    RING_SM_SHARE = 20,    /* of the link time: matmuls slow down while NCCL's kernels hold SMs */
    COPY_INTERFERENCE = 5, /* of the link time: copies compete with matmuls for memory and power */
    OWN_MATMUL_SPEED = 80, /* of cuBLASLt's: mma.sync reaches about 60% of peak where the library reaches 75% */
    RING_STEP_GAP = 4,     /* launches' worth of time that each step adds on the device */
    PEER_STEP_GAP = 3,
    RING_STEP_LAUNCHES = 6, /* host time for one step: an NCCL group, events and the matmul */
    PEER_STEP_LAUNCHES = 5, /* a copy, a signal, a wait and the matmul */
    PEER_LOAD_SPEED = 70,   /* of a copy engine's: kernels that load from peers */
    ONE_SHOT_LATENCY = 300, /* of a copy's: a launch and two rounds of signals */
    TWO_SHOT_LATENCY = 430,
    ATTENTION_SPEED = 45, /* of cuBLASLt's */
};

static int64_t percent(int64_t ns, int64_t share) { return ns * share / 100; }

int64_t gemm_ns(const Target *target, const Gemm *gemm, bool tails_overlap) {
    static const struct {
        int rows, columns, speed;
    } tiles[] = {{128, 256, 100}, {256, 128, 100}, {128, 128, 92}, {64, 128, 75}, {128, 64, 75}, {64, 64, 55}};
    int64_t elements = gemm->batch * gemm->m * gemm->n, best = MAX_COST_NS;
    int64_t bytes =
        (gemm->batch * gemm->m + gemm->n) * gemm->k * dtype_bytes(gemm->dtype) + elements * gemm->result_bytes;
    for (int i = 0; i < COUNT(tiles); i++) {
        /* Tiles shrink with the target, so that a small one ranks small products as a real one does large. */
        int64_t shrink = target->shared_bytes_per_block < (48 << 10) ? 16 : 1;
        int64_t rows = tiles[i].rows / shrink, columns = tiles[i].columns / shrink;
        int64_t count = gemm->batch * ceil_div(gemm->m, rows) * ceil_div(gemm->n, columns);
        /* The library wins back about half of a last wave's idle SMs, and splits k if there are very few tiles. */
        int64_t paid = tails_overlap ? count : min64((count + round_up(count, target->sms)) / 2, 4 * count);
        int64_t flops = saturating_product(saturating_product(paid, 2 * rows * columns), gemm->k);
        best = min64(best, matmul_ns(target, gemm->dtype, flops, 0) * 100 / tiles[i].speed);
    }
    int64_t one = max64(best, memory_ns(target, bytes)) + (tails_overlap ? 0 : target->launch_ns) + 1;
    return min64(saturating_product(one, gemm->calls), MAX_COST_NS);
}

Gemm matmul_gemm(const Graph *graph, const Matmul *matmul) {
    const Node *node = graph_node(graph, matmul->node);
    bool rereads = matmul->slots.count && !matmul->slots.strides[MM_D];
    for (int i = 0; i < matmul->loop_count; i++) rereads |= !matmul->loops[i].strides[MM_D];
    return (Gemm){graph_arg(graph, node, 0)->dtype,
                  matmul->m,
                  matmul->n,
                  matmul->k,
                  matmul->batch,
                  matmul_calls(matmul) / max64(1, matmul->slots.count),
                  dtype_bytes(node->dtype) * (1 + rereads)};
}

int64_t matmul_step_ns(const Target *target, const Graph *graph, const Matmul *matmul) {
    Gemm gemm = matmul_gemm(graph, matmul);
    gemm.calls = matmul_calls(matmul);
    return gemm_ns(target, &gemm, false);
}

int own_matmul_tile(const Target *target, const Gemm *slot, int members) {
    if (target->shared_bytes_per_block < (48 << 10) || min64(slot->m, slot->n) <= 32) return 32;
    int64_t large_tiles = members * slot->batch * ceil_div(slot->m, 128) * ceil_div(slot->n, 128);
    return target->shared_bytes_per_block >= (96 << 10) && min64(slot->m, slot->n) > 64 && large_tiles >= target->sms
               ? 128
               : 64;
}

/* Smaller tiles load more for each product, and a slot's last tile may be partly empty. */
static int64_t own_matmul_ns(const Target *target, const Gemm *slot, int members) {
    int64_t tile = own_matmul_tile(target, slot, members), speed = OWN_MATMUL_SPEED *
                                                                   (tile == 128  ? 100
                                                                    : tile == 64 ? 65
                                                                                 : 35) /
                                                                   100;
    int64_t tiles = members * slot->batch * ceil_div(slot->m, tile) * ceil_div(slot->n, tile);
    int64_t flops = saturating_product(saturating_product(round_up(tiles, target->sms), 2 * tile * tile), slot->k);
    int64_t bytes = 2 * (members * slot->batch * slot->m * (slot->k + slot->n) + slot->n * slot->k);
    return target->launch_ns + max64(matmul_ns(target, slot->dtype, flops, 0) * 100 / speed, memory_ns(target, bytes));
}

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

int64_t site_ns(const Target *target, const SiteShape *site, Strategy strategy) {
    int p = site->members;
    int64_t sent = (p - 1) * site->slot_bytes, calls = 0;
    if (strategy == STRATEGY_NONE) return site_matmuls_ns(target, site) + transfer_ns(site->link, sent);

    for (int i = 0; i < site->count; i++) calls += site->slots[i].calls;
    int64_t alone = gemms_ns(target, site->slots, site->count, false),
            flowing = gemms_ns(target, site->slots, site->count, true);
    int64_t final_sum = site->scatters ? memory_ns(target, sent) : 0;
    Link copy = {target->copy_gb_per_s, target->copy_latency_ns};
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
    int64_t interference = percent((p - 1) * transfer, ring ? RING_SM_SHARE : COPY_INTERFERENCE);
    return max64(device + interference, host) + (ring ? 0 : 2 * copy.latency_ns) + final_sum;
}

static int64_t bytes_sent_by(const Graph *graph, const Node *node, Strategy strategy) {
    bool one_shot = node->op == OP_ALL_REDUCE && strategy == STRATEGY_KERNEL;
    return one_shot ? (node->attrs->group.size - 1) * node_bytes(node) : node_bytes_sent(graph, node);
}

int64_t reduction_ns(const Target *target, const Graph *graph, const Node *node, Strategy strategy) {
    if (strategy == STRATEGY_NONE) return collective_ns(target, graph, node);
    int64_t read =
        strategy == STRATEGY_KERNEL ? (node->attrs->group.size - 1) * node_bytes(node) : node_bytes_sent(graph, node);
    int64_t latency =
        percent(target->copy_latency_ns, strategy == STRATEGY_KERNEL ? ONE_SHOT_LATENCY : TWO_SHOT_LATENCY);
    return transfer_ns((Link){percent(target->copy_gb_per_s, PEER_LOAD_SPEED), latency}, read);
}

/* More than one only where a row is too long to hold. */
static int peer_fetches(const Step *step) {
    const Body *body = step->nests.items[0]->body;
    for (int i = 0; i < body->exprs.count; i++)
        if (body->exprs.items[i].kind == EXPR_LOAD && body->exprs.items[i].constant.i && !body->held[i])
            return __builtin_popcount(body->needed_in[i]);
    return 1;
}

int64_t step_bytes_sent(const Plan *plan, const Step *step) {
    int64_t bytes = step->peer_sum ? peer_fetches(step) *
                                         bytes_sent_by(plan->graph, plan_node(plan, step->peer_sum), STRATEGY_KERNEL)
                                   : 0;
    FOR_EACH (collective, step->collectives)
        bytes += bytes_sent_by(plan->graph, plan_node(plan, collective->node), step->strategy);
    return bytes;
}

int64_t step_flops(const Plan *plan, const Step *step) {
    int64_t flops = step->kind == STEP_ATTENTION ? node_flops(plan->graph, plan_node(plan, step->node)) : 0;
    FOR_EACH (matmul, step->matmuls) flops += node_flops(plan->graph, plan_node(plan, (*matmul)->node));
    return flops;
}

int64_t two_shot_part(const Node *node) {
    return round_up(ceil_div(shape_elements(&node->shape), max64(1, node->attrs->group.size)), 16) *
           dtype_bytes(node->dtype);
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

static SiteShape shape_of_site(const Plan *plan, const Step *step) {
    const Node *first = plan_node(plan, step->collectives.items[0].node);
    SiteShape site = {step->site->scatters, first->attrs->group.size,
                      .link = group_link(plan->target, &plan->graph->mesh, &first->attrs->group)};
    site.slot_bytes = step_bytes_sent(plan, step) / (site.members - 1);
    FOR_EACH (matmul, step->matmuls) {
        site.slots[site.count] = matmul_gemm(plan->graph, *matmul);
        site.pieces = (int)(*matmul)->pieces.count;
        site.wholes[site.count++] = uncut(plan->graph, *matmul);
    }
    return site;
}

int64_t step_compute_ns(const Plan *plan, const Step *step) {
    const Target *target = plan->target;
    int64_t ns = 0;
    if (step->kind == STEP_COLLECTIVE_MATMUL) {
        SiteShape site = shape_of_site(plan, step);
        return site_matmuls_ns(target, &site);
    }
    if (step->kind == STEP_ATTENTION) {
        Dtype dtype = graph_arg(plan->graph, plan_node(plan, step->node), 0)->dtype;
        int64_t bytes = 0;
        FOR_EACH (node, step->reads) bytes += node_bytes(plan_node(plan, *node));
        return target->launch_ns + max64(matmul_ns(target, dtype, step_flops(plan, step), 0) * 100 / ATTENTION_SPEED,
                                         memory_ns(target, bytes));
    }
    FOR_EACH (matmul, step->matmuls) ns += matmul_step_ns(target, plan->graph, *matmul);
    FOR_EACH (nest, step->nests) {
        const Tiling *t = &(*nest)->tiling;
        ns += memory_ns(target, t->traffic + 2 * t->partial_bytes) + t->second_launch * target->launch_ns;
    }
    return ns + (step->nests.count ? target->launch_ns : 0);
}

int64_t step_ns(const Plan *plan, const Step *step) {
    if (step->kind == STEP_COLLECTIVE_MATMUL) {
        /* The kernel that sums a scatter's slots is a step of its own. */
        SiteShape site = shape_of_site(plan, step);
        site.scatters = false;
        return site_ns(plan->target, &site, step->strategy);
    }
    if (step->peer_sum)
        return step_compute_ns(plan, step) - plan->target->launch_ns +
               reduction_ns(plan->target, plan->graph, plan_node(plan, step->peer_sum), STRATEGY_KERNEL);
    if (step->kind == STEP_COLLECTIVE && step->strategy)
        return reduction_ns(plan->target, plan->graph, plan_node(plan, step->node), step->strategy);
    return step->kind == STEP_COLLECTIVE ? step_link_ns(plan, step) : step_compute_ns(plan, step);
}

/* A group pays one latency. */
int64_t step_link_ns(const Plan *plan, const Step *step) {
    int64_t ns = 0, latency = 0;
    FOR_EACH (collective, step->collectives) {
        const Node *node = plan_node(plan, collective->node);
        int64_t whole = collective_ns(plan->target, plan->graph, node);
        int64_t own =
            node->op == OP_SEND ? 0 : group_link(plan->target, &plan->graph->mesh, &node->attrs->group).latency_ns;
        ns += whole - own;
        latency = max64(latency, own);
    }
    return ns + latency;
}
