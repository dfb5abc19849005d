/* Collective matmuls. A rank takes the slots in `size` turns. In a gather it multiplies its own slot first, and in turn
 * t that of the member t before it; in a scatter it makes that of the member t after it, and its own last. So in each
 * turn every rank has one partner of its own. `ring` moves a chunk by NCCL, and `peer` pushes it with a copy engine. */
#include "runtime/lower/lower.h"

typedef struct {
    const tcc_lowering *l;
    const tcc_step *collectives, *matmuls;
    int collective_count, matmul_count;
    int team, size, me, pieces;
    bool gathers, pushes, alternates;
    tcc_site site;
    int barrier; /* the action after which the site's epoch is this run's */
} overlap;

static int member_after(const overlap *o, int turns) { return (o->me + turns + o->size) % o->size; }

/* A gather's source is one slot. */
static tcc_span piece_of(const overlap *o, int collective, bool destination, int slot, int piece) {
    const tcc_step *row = &o->collectives[collective];
    const tcc_collective *what = row->what;
    int64_t slot_bytes = what->count * tcc_element_bytes(what->dtype), bytes = slot_bytes / o->pieces;
    if (o->gathers && !destination) slot = 0;
    return tcc_part(tcc_buffer_span(o->l, row->buffers[destination], destination), slot * slot_bytes + piece * bytes,
                    bytes);
}

static bool keeps_own_slot(const overlap *o, int collective) {
    return o->gathers && ((const tcc_collective *)o->collectives[collective].what)->keeps_own_slot;
}

static tcc_status add_copy(const overlap *o, tcc_lane lane, tcc_span from, tcc_span to) {
    TRY(tcc_add_action(o->l, ACTION_COPY, lane));
    TRY(tcc_add_span(o->l->plan, from));
    return tcc_add_span(o->l->plan, to);
}

/* A gather passes on to its neighbour what came in the turn before; a scatter sends straight to the owner. */
static tcc_status send_by_nccl(const overlap *o, int turn, int piece) {
    tcc_plan *plan = o->l->plan;
    int hops = o->gathers ? 1 : turn;
    TRY(tcc_add_action(o->l, ACTION_MESSAGES, LANE_COMM));
    for (int i = 0; i < o->collective_count; i++) {
        tcc_span sent = o->gathers ? piece_of(o, i, turn > 1, member_after(o, 1 - turn), piece)
                                   : piece_of(o, i, false, member_after(o, turn), piece);
        TRY(tcc_add_transfer(plan, TCC_SEND, o->team, member_after(o, hops), sent));
        TRY(tcc_add_transfer(plan, TCC_RECEIVE, o->team, member_after(o, -hops),
                             piece_of(o, i, true, member_after(o, -turn), piece)));
        if (turn > 1 || !keeps_own_slot(o, i)) continue;
        TRY(tcc_add_transfer(plan, TCC_SEND, o->team, o->me, sent));
        TRY(tcc_add_transfer(plan, TCC_RECEIVE, o->team, o->me, piece_of(o, i, true, o->me, piece)));
    }
    return TCC_OK;
}

static tcc_status push(const overlap *o, tcc_lane lane, int turn, int piece) {
    int member = member_after(o, turn);
    for (int i = 0; i < o->collective_count; i++) {
        tcc_span to = tcc_peer_span(o->l->plan, o->team, member, piece_of(o, i, true, o->me, piece));
        TRY(add_copy(o, lane, piece_of(o, i, false, member, piece), to));
    }
    if (!o->gathers && piece < o->pieces - 1) return TCC_OK;
    TRY(tcc_add_flag_copy(o->l, o->site, lane, member, piece));
    return tcc_add_meeting(o->l, o->team, lane);
}

static tcc_status send_slot(const overlap *o, int turn) {
    for (int piece = 0; piece < o->pieces; piece++)
        TRY(o->pushes ? push(o, LANE_COMM, turn, piece) : send_by_nccl(o, turn, piece));
    return TCC_OK;
}

/* Gives the last action, as written, what peers write in a slot of the destinations: one piece, or all if it is -1. */
static tcc_status stand_for_peer(const overlap *o, int slot, int piece) {
    for (int i = 0; i < o->collective_count; i++) {
        tcc_span span = piece_of(o, i, true, slot, piece < 0 ? 0 : piece);
        TRY(tcc_add_span(o->l->plan, tcc_part(span, 0, piece < 0 ? span.bytes * o->pieces : span.bytes)));
    }
    return TCC_OK;
}

static tcc_status stand_for_peers(const overlap *o) {
    for (int turn = 1; turn < o->size; turn++) TRY(stand_for_peer(o, member_after(o, turn), -1));
    return TCC_OK;
}

/* No peer may write here until this rank's earlier steps have done with the memory. */
static tcc_status open_destinations(overlap *o, tcc_lane lane) {
    o->site = tcc_new_site(o->l->plan, o->team, o->pieces);
    TRY(tcc_add_action(o->l, ACTION_NOTHING, lane));
    TRY(stand_for_peers(o));
    TRY(tcc_add_barrier(o->l, o->site, lane, NULL, 0));
    o->barrier = o->l->plan->actions.count - 1;
    return TCC_OK;
}

static tcc_status await_members(const overlap *o, tcc_lane lane, uint32_t members, int piece) {
    TRY(tcc_add_await(o->l, o->site, lane, members, piece));
    tcc_last_action(o->l->plan)->after = o->barrier;
    return TCC_OK;
}

static tcc_status multiply(const overlap *o, int turn, int piece) {
    tcc_chunk chunk = {member_after(o, o->gathers ? -turn : turn), piece, o->gathers ? turn == 0 : turn == 1, LANE_MAIN,
                       true};
    if (o->alternates && (turn * o->pieces + piece) % 2) chunk.lane = LANE_SIDE;
    if (o->gathers && o->pushes && turn) {
        TRY(await_members(o, chunk.lane, 1u << chunk.slot, piece));
        TRY(stand_for_peer(o, chunk.slot, piece));
    }
    for (int i = 0; i < o->matmul_count; i++) TRY(tcc_lower_chunk(o->l, &o->matmuls[i], chunk));
    return TCC_OK;
}

/* The side lane's chunks do not list their results and addends. These two actions do, before and after them all. */
static tcc_status stand_for_side_lane(const overlap *o, bool after) {
    tcc_plan *plan = o->l->plan;
    if (!o->alternates) return TCC_OK;
    int last = plan->actions.count - 1;
    while (after && last && plan->actions.items[last].lane != LANE_SIDE) last--;
    TRY(tcc_add_action(o->l, ACTION_NOTHING, LANE_MAIN));
    tcc_last_action(plan)->after = after ? last : 0;
    for (int i = 0; i < o->matmul_count; i++) {
        const int *buffers = o->matmuls[i].buffers;
        if (o->gathers) TRY(tcc_add_span(plan, tcc_buffer_span(o->l, buffers[TCC_MATMUL_D], true)));
        if (buffers[TCC_MATMUL_C] != buffers[TCC_MATMUL_D])
            TRY(tcc_add_span(plan, tcc_buffer_span(o->l, buffers[TCC_MATMUL_C], false)));
    }
    if (after) return TCC_OK;
    TRY(tcc_add_action(o->l, ACTION_NOTHING, LANE_SIDE));
    tcc_last_action(plan)->after = last + 1;
    return TCC_OK;
}

static tcc_status copy_own_slots(const overlap *o, tcc_lane lane) {
    for (int i = 0; i < o->collective_count; i++) {
        tcc_span from = piece_of(o, i, false, o->me, 0), to = piece_of(o, i, true, o->me, 0);
        from.bytes = to.bytes = to.bytes * o->pieces;
        if (keeps_own_slot(o, i)) TRY(add_copy(o, lane, from, to));
    }
    return TCC_OK;
}

static tcc_status lower_gather(const overlap *o) {
    for (int turn = 0; turn < o->size; turn++) {
        if (turn + 1 < o->size) TRY(send_slot(o, turn + 1));
        for (int piece = 0; piece < o->pieces; piece++) TRY(multiply(o, turn, piece));
    }
    return o->pushes || o->size == 1 ? copy_own_slots(o, LANE_COMM) : TCC_OK;
}

static tcc_status await_all(const overlap *o, int piece) {
    if (o->size == 1) return TCC_OK;
    TRY(await_members(o, LANE_MAIN, ((1u << o->size) - 1) & ~(1u << o->me), piece));
    return stand_for_peers(o);
}

static tcc_status lower_scatter(const overlap *o) {
    for (int turn = 1; turn <= o->size; turn++)
        for (int piece = 0; piece < o->pieces; piece++) {
            TRY(multiply(o, turn, piece));
            if (turn < o->size) TRY(o->pushes ? push(o, LANE_COMM, turn, piece) : send_by_nccl(o, turn, piece));
        }
    return o->pushes ? await_all(o, o->pieces - 1) : TCC_OK;
}

/* The kernels may fill every SM while they wait, so nothing that they wait for may need one: the barrier comes before
 * them, and the copies stay off the lane of NCCL's kernels. */
static tcc_status lower_gather_kernels(const overlap *o) {
    tcc_plan *plan = o->l->plan;
    TRY(tcc_add_action(o->l, ACTION_NOTHING, LANE_SIDE));
    tcc_last_action(plan)->after = o->barrier;
    for (int turn = 1; turn < o->size; turn++) TRY(push(o, LANE_SIDE, turn, 0));
    int pushed = plan->actions.count - 1;
    for (int i = 0; i < o->matmul_count; i++) {
        TRY(tcc_add_matmul_kernel(o->l, &o->matmuls[i], o->site, NULL));
        if (tcc_shares_device(plan)) tcc_last_action(plan)->after = pushed;
    }
    TRY(tcc_add_action(o->l, ACTION_NOTHING, LANE_MAIN));
    TRY(stand_for_peers(o));
    return copy_own_slots(o, LANE_MAIN);
}

static tcc_status lower_scatter_kernel(const overlap *o) {
    tcc_span own_slot = piece_of(o, 0, true, o->me, 0);
    TRY(tcc_add_matmul_kernel(o->l, o->matmuls, o->site, &own_slot));
    TRY(tcc_add_barrier(o->l, tcc_new_site(o->l->plan, o->team, 0), LANE_MAIN, NULL, 0));
    return stand_for_peers(o);
}

static overlap describe(const tcc_lowering *l) {
    int leading = 1;
    while (tcc_row_kind(&l->rows[leading]) == tcc_row_kind(l->rows)) leading++;
    overlap o = {.l = l, .gathers = tcc_row_kind(l->rows) == TCC_STEP_COLLECTIVE};
    o.collectives = o.gathers ? l->rows : l->rows + leading, o.matmuls = o.gathers ? l->rows + leading : l->rows;
    o.collective_count = o.gathers ? leading : l->row_count - leading,
    o.matmul_count = l->row_count - o.collective_count;
    o.team = tcc_team_of(l->plan, ((const tcc_collective *)o.collectives->what)->group);
    o.size = l->plan->teams.items[o.team].size, o.me = l->plan->teams.items[o.team].position;
    o.pieces = (int)tcc_max(1, ((const tcc_matmul *)o.matmuls->what)->pieces.count);
    return o;
}

static const char *obstacle_to_pushing(const overlap *o) {
    if (o->size > TCC_MAX_PEERS) return "the group is too large for peer memory";
    if (!o->l->plan->teams.items[o->team].has_peers) return "the ranks cannot all map each other's memory";
    for (int i = 0; i < o->collective_count; i++)
        if (piece_of(o, i, true, 0, 0).base != BASE_SYMMETRIC) return "a destination is not in symmetric memory";
    return NULL;
}

static const char *obstacle_to_kernels(const overlap *o) {
    if (!o->gathers && o->l->row_count > 2) return "the kernel scatters only one product";
    for (int i = 0; i < o->matmul_count; i++) {
        const char *obstacle = tcc_obstacle_to_kernel(o->l, &o->matmuls[i], o->size);
        if (obstacle) return obstacle;
    }
    return NULL;
}

static bool chunks_are_independent(const overlap *o) {
    for (int i = 0; i < o->matmul_count; i++) {
        const tcc_matmul *matmul = o->matmuls[i].what;
        if (!matmul->slots.d || (o->pieces > 1 && !matmul->pieces.d)) return false;
    }
    return true;
}

tcc_status tcc_lower_overlapped(const tcc_lowering *l) {
    overlap o = describe(l);
    tcc_strategy asked = l->plan->steps.items[l->step].asked;
    const char *obstacle = obstacle_to_pushing(&o);
    o.pushes = asked >= TCC_STRATEGY_PEER && !obstacle;
    if (o.pushes && asked == TCC_STRATEGY_KERNEL && !(obstacle = obstacle_to_kernels(&o))) {
        TRY(open_destinations(&o, LANE_MAIN));
        return o.gathers ? lower_gather_kernels(&o) : lower_scatter_kernel(&o);
    }
    o.alternates = o.pushes && chunks_are_independent(&o) && tcc_gemms_may_overlap(l->plan);
    tcc_note_strategy(l, o.pushes ? TCC_STRATEGY_PEER : TCC_STRATEGY_RING, obstacle);
    if (o.pushes) TRY(open_destinations(&o, LANE_COMM));
    TRY(stand_for_side_lane(&o, false));
    TRY(o.gathers ? lower_gather(&o) : lower_scatter(&o));
    return stand_for_side_lane(&o, true);
}
