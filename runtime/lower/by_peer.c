/* The `peer` strategy: copy engines push chunks into the peers' memory, each followed by a flag, while cuBLASLt
 * multiplies others. Calls alternate between two lanes, so that one fills the SMs that another's last wave leaves idle.
 */
#include "runtime/lower/overlap.h"

typedef struct {
    const tcc_overlap *o;
    bool alternates;
    int pushed[TCC_MAX_PEERS][TCC_MAX_PIECES]; /* the last action of each round's pushes */
} schedule;

static tcc_status push(schedule *s, int round, int piece) {
    const tcc_overlap *o = s->o;
    int member = tcc_member_after(o, round);
    for (int i = 0; i < o->collective_count; i++) {
        tcc_span to = tcc_peer_span(o->l->plan, o->team, member, tcc_piece_of(o, i, true, o->me, piece));
        TRY(tcc_add_copy(o, LANE_COMM, tcc_piece_of(o, i, false, member, piece), to));
    }
    if (!o->gathers && piece < o->pieces - 1) return TCC_OK;
    TRY(tcc_add_flag_copy(o->l, o->flags, LANE_COMM, member, piece));
    TRY(tcc_add_meeting(o->l, o->team, LANE_COMM));
    s->pushed[round][piece] = o->l->plan->actions.count - 1;
    return TCC_OK;
}

/* A wait follows this rank's own push of the same round. Otherwise a graph that ran its branches one at a time could
 * leave every rank waiting. */
static tcc_status await(const schedule *s, tcc_lane lane, uint32_t members, int round, int piece) {
    TRY(tcc_add_await(s->o->l, s->o->flags, lane, members, piece));
    tcc_last_action(s->o->l->plan)->after = s->pushed[round][piece];
    return TCC_OK;
}

static tcc_lane lane_of(const schedule *s, int round, int piece) {
    return s->alternates && (round * s->o->pieces + piece) % 2 ? LANE_SIDE : LANE_MAIN;
}

static tcc_status lower_gather(schedule *s) {
    const tcc_overlap *o = s->o;
    for (int round = 0; round < o->size; round++) {
        for (int piece = 0; piece < o->pieces && round + 1 < o->size; piece++) TRY(push(s, round + 1, piece));
        for (int piece = 0, slot = tcc_member_after(o, -round); piece < o->pieces; piece++) {
            if (round) TRY(await(s, lane_of(s, round, piece), 1u << slot, round, piece));
            if (round) TRY(tcc_stand_for_peer(o, slot, piece));
            TRY(tcc_multiply_chunk(o, round, piece, lane_of(s, round, piece)));
        }
    }
    return tcc_copy_own_slots(o, LANE_COMM);
}

static tcc_status lower_scatter(schedule *s) {
    const tcc_overlap *o = s->o;
    for (int round = 1; round <= o->size; round++)
        for (int piece = 0; piece < o->pieces; piece++) {
            TRY(tcc_multiply_chunk(o, round, piece, lane_of(s, round, piece)));
            if (round < o->size) TRY(push(s, round, piece));
        }
    if (o->size == 1) return TCC_OK;
    TRY(await(s, LANE_MAIN, ((1u << o->size) - 1) & ~(1u << o->me), o->size - 1, o->pieces - 1));
    return tcc_stand_for_peers(o);
}

/* The side lane's chunks do not list their results and addends. These two actions do, before and after them all. */
static tcc_status stand_for_side_lane(const tcc_overlap *o, bool after) {
    tcc_plan *plan = o->l->plan;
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

static bool chunks_are_independent(const tcc_overlap *o) {
    for (int i = 0; i < o->matmul_count; i++) {
        const tcc_matmul *matmul = o->matmuls[i].what;
        if (!matmul->slots.d || (o->pieces > 1 && !matmul->pieces.d)) return false;
    }
    return true;
}

tcc_status tcc_lower_by_peer(tcc_overlap *o) {
    schedule s = {o, .alternates = chunks_are_independent(o) && tcc_gemms_may_overlap(o->l->plan)};
    TRY(tcc_open_destinations(o, LANE_COMM, o->pieces));
    if (s.alternates) TRY(stand_for_side_lane(o, false));
    TRY(o->gathers ? lower_gather(&s) : lower_scatter(&s));
    return s.alternates ? stand_for_side_lane(o, true) : TCC_OK;
}
