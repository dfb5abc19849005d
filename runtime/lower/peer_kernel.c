/* Kernels, and those among them that read their peers' memory: generated ones, and all-reduces of one or two shots. */
#include "runtime/kernels.h"
#include "runtime/lower/lower.h"

enum { FEWEST_SMS = 64 };

static const char no_peers[] = "the ranks cannot all map each other's memory";

/* A launch that reads `source` on each member. */
typedef struct {
    int team;
    tcc_span source;
    tcc_peers peers;
    bool signals_itself;
    bool sums_alone; /* no other member sums the same elements, so the switch may: it answers each in its own way */
    tcc_flags flags;
} peer_reading;

/* A waiting kernel that fills the SMs would keep an earlier NCCL call from starting, and a peer may be waiting in that.
 * All ranks must answer alike, even if their GPUs differ a little. */
static bool may_starve_nccl(const tcc_lowering *l, int64_t blocks) {
    const tcc_stage *stage = l->plan->stage;
    if (blocks < tcc_min(l->plan->sms, FEWEST_SMS)) return false;
    TCC_FOR_EACH (row, stage->steps, stage->turn_count ? stage->step_count : l->rows - stage->steps)
        if (tcc_row_kind(row) == TCC_STEP_COLLECTIVE) return true;
    return false;
}

/* Ranks on one device cannot wait inside a large kernel, and a dry run has no kernels: they get barriers around it. */
static tcc_status begin_reading(const tcc_lowering *l, peer_reading *r, int64_t blocks) {
    tcc_plan *plan = l->plan;
    r->signals_itself = !tcc_shares_device(plan) && tcc_platform_runs_kernels() && !may_starve_nccl(l, blocks);
    r->flags = tcc_new_flags(plan, r->team, 1);
    r->peers = tcc_flag_peers(plan, r->flags);
    for (int member = 0; member < r->peers.size; member++) {
        tcc_span theirs = tcc_peer_span(plan, r->team, member, r->source);
        r->peers.data[member] = tcc_address(plan, &theirs);
    }
    const char *multicast = r->sums_alone ? plan->teams.items[r->team].multicast : NULL;
    r->peers.multicast = multicast ? multicast + plan->flag_bytes + r->source.offset : NULL;
    plan->steps.items[l->step].multimem |= multicast != NULL;
    if (r->signals_itself) return TCC_OK;
    r->peers.own_flags = NULL;
    return tcc_add_barrier(l, r->flags, LANE_MAIN, &r->source, 1);
}

static tcc_status end_reading(const tcc_lowering *l, const peer_reading *r) {
    if (r->signals_itself) return tcc_add_span(l->plan, tcc_flag_span(l->plan, r->flags, 0));
    return tcc_add_barrier(l, tcc_new_flags(l->plan, r->team, 0), LANE_MAIN, &r->source, 1);
}

static tcc_status add_kernel(const tcc_lowering *l, const tcc_step *row, const tcc_peers *peers) {
    TRY(tcc_add_launch(l, LANE_MAIN, row->what, peers, sizeof *peers));
    return tcc_add_kernel_spans(l, row);
}

static int64_t most_gathered_bytes(const tcc_plan *plan) {
    int64_t most = 0;
    TCC_FOR_EACH (row, plan->stage->steps, plan->stage->step_count) {
        const tcc_kernel *kernel = row->what;
        if (tcc_row_kind(row) != TCC_STEP_KERNEL || !kernel->group) continue;
        int64_t bytes = tcc_round_up(plan->stage->buffers[row->buffers[kernel->peer_buffer]].bytes, TCC_ALIGNMENT);
        most = tcc_max(most, bytes * plan->teams.items[tcc_team_of(plan, kernel->group)].size);
    }
    return most;
}

/* Without peers' memory the kernel reads copies, each aligned as the buffer itself is. */
static tcc_status add_kernel_on_copies(const tcc_lowering *l, const tcc_step *row, peer_reading *r) {
    tcc_plan *plan = l->plan;
    const tcc_team *team = &plan->teams.items[r->team];
    int64_t stride = tcc_round_up(r->source.bytes, TCC_ALIGNMENT);
    tcc_span gathered = {.name = "the members' copies", .bytes = stride * team->size, .base = BASE_GATHERED};
    tcc_note_strategy(l, TCC_STRATEGY_NONE, no_peers);
    if (!plan->bases[BASE_GATHERED]) TRY(tcc_allocate(plan, BASE_GATHERED, most_gathered_bytes(plan), false));
    r->peers = (tcc_peers){.size = team->size, .position = team->position};
    TRY(tcc_add_action(l, ACTION_MESSAGES, LANE_COMM));
    for (int member = 0; member < team->size; member++) {
        tcc_span copy = tcc_part(gathered, member * stride, r->source.bytes);
        r->peers.data[member] = tcc_address(plan, &copy);
        TRY(tcc_add_transfer(plan, TCC_SEND, r->team, member, r->source));
        TRY(tcc_add_transfer(plan, TCC_RECEIVE, r->team, member, copy));
    }
    TRY(add_kernel(l, row, &r->peers));
    return tcc_add_span(plan, gathered);
}

tcc_status tcc_lower_kernel(const tcc_lowering *l, const tcc_step *row) {
    const tcc_kernel *kernel = row->what;
    tcc_plan *plan = l->plan;
    if (!kernel->blocks) return TCC_OK;
    if (!kernel->group) return add_kernel(l, row, NULL);
    peer_reading r = {.team = tcc_team_of(plan, kernel->group),
                      .source = tcc_buffer_span(l, row->buffers[kernel->peer_buffer], false)};
    const tcc_team *team = &plan->teams.items[r.team];
    if (team->size > TCC_MAX_PEERS)
        return tcc_fail(TCC_ERROR_UNSUPPORTED, "a kernel has at most %d peers", TCC_MAX_PEERS);
    if (!team->has_peers || r.source.base != BASE_SYMMETRIC) return add_kernel_on_copies(l, row, &r);
    tcc_note_strategy(l, TCC_STRATEGY_KERNEL, NULL);
    TRY(begin_reading(l, &r, kernel->blocks));
    TRY(add_kernel(l, row, &r.peers));
    for (int member = 0; member < team->size; member++)
        if (member != team->position) TRY(tcc_add_span(plan, tcc_peer_span(plan, r.team, member, r.source)));
    return end_reading(l, &r);
}

/* The elements [first, end) that a fold reads from one member. */
static tcc_span read_by_fold(const tcc_fold *fold, tcc_span source, int member, int element_bytes) {
    int64_t first = fold->part ? tcc_min(member * fold->part, fold->count) : fold->first;
    int64_t count = fold->part ? tcc_min(fold->part, fold->count - first) : fold->count;
    return tcc_part(source, first * element_bytes, count * element_bytes);
}

static tcc_status add_fold(const tcc_lowering *l, tcc_span from, tcc_span to, tcc_fold fold, bool sums_alone) {
    tcc_plan *plan = l->plan;
    const tcc_collective *collective = l->rows->what;
    int size = tcc_element_bytes(collective->dtype);
    int64_t block_bytes = 16 * (int64_t)TCC_FOLD_THREADS, blocks = (fold.count * size + block_bytes - 1) / block_bytes;
    tcc_kernel kernel = {tcc_fold_kernels[collective->dtype], tcc_max(1, tcc_min(plan->sms, blocks)), TCC_FOLD_THREADS,
                         .writes = 1};
    peer_reading r = {.team = tcc_team_of(plan, collective->group), .source = from, .sums_alone = sums_alone};
    TRY(begin_reading(l, &r, (collective->count * size + block_bytes - 1) / block_bytes)); /* the same on all members */
    fold.peers = r.peers, fold.reduce = collective->reduce;
    TRY(tcc_add_launch(l, LANE_MAIN, &kernel, &fold, sizeof fold));
    /* Peers read the other part of a two-shot's destination meanwhile, so the spans must leave it out. */
    TRY(tcc_add_span(plan, tcc_part(to, 0, 0)));
    for (int member = 0; member < fold.peers.size; member++) {
        bool own = member == fold.peers.position;
        if (!own) TRY(tcc_add_span(plan, tcc_peer_span(plan, r.team, member, read_by_fold(&fold, from, member, size))));
        if (own != (fold.part != 0)) TRY(tcc_add_span(plan, read_by_fold(&fold, to, member, size)));
    }
    TRY(tcc_add_span(plan, from));
    return end_reading(l, &r);
}

tcc_status tcc_lower_peer_reduction(const tcc_lowering *l) {
    const tcc_collective *collective = l->rows->what;
    const tcc_team *team = &l->plan->teams.items[tcc_team_of(l->plan, collective->group)];
    tcc_span from = tcc_buffer_span(l, l->rows->buffers[0], false), to = tcc_buffer_span(l, l->rows->buffers[1], true);
    bool reduces = collective->kind == TCC_ALL_REDUCE || collective->kind == TCC_REDUCE;
    if (!reduces || collective->strategy < TCC_STRATEGY_PEER || from.base != BASE_SYMMETRIC || !team->has_peers) {
        tcc_note_strategy(l, TCC_STRATEGY_NONE,
                          team->wants_peers && !team->has_peers ? no_peers : "only NCCL can do it");
        return tcc_lower_collectives(l, l->rows, 1);
    }
    int64_t count = collective->count;
    if (collective->kind == TCC_REDUCE || collective->strategy == TCC_STRATEGY_KERNEL || to.base != BASE_SYMMETRIC) {
        tcc_note_strategy(l, TCC_STRATEGY_KERNEL, "two shots need an all-reduce into symmetric memory");
        bool idle = collective->kind == TCC_REDUCE && collective->root != team->position;
        return add_fold(l, from, to, (tcc_fold){.count = idle ? 0 : count}, collective->kind == TCC_REDUCE);
    }
    int64_t part = tcc_round_up(tcc_max(1, (count + team->size - 1) / team->size), 16),
            first = tcc_min(team->position * part, count);
    TRY(add_fold(l, from, to, (tcc_fold){.first = first, .count = tcc_min(part, count - first)}, true));
    from = to, from.written = false;
    return add_fold(l, from, to, (tcc_fold){.count = count, .part = part}, false);
}
