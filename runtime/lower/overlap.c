/* What the strategies have in common, and which of them a step can have. */
#include "runtime/lower/overlap.h"

tcc_span tcc_piece_of(const tcc_overlap *o, int collective, bool destination, int slot, int piece) {
    const tcc_step *row = &o->collectives[collective];
    const tcc_collective *what = row->what;
    int64_t slot_bytes = what->count * tcc_element_bytes(what->dtype), bytes = slot_bytes / o->pieces;
    if (o->gathers && !destination) slot = 0;
    tcc_span whole =
        tcc_part(tcc_buffer_span(o->l, row->buffers[destination], destination), slot * slot_bytes, slot_bytes);
    return piece < 0 ? whole : tcc_part(whole, piece * bytes, bytes);
}

bool tcc_keeps_own_slot(const tcc_overlap *o, int collective) {
    return o->gathers && ((const tcc_collective *)o->collectives[collective].what)->keeps_own_slot;
}

tcc_status tcc_multiply_chunk(const tcc_overlap *o, int round, int piece, tcc_lane lane) {
    tcc_chunk chunk = {tcc_member_after(o, o->gathers ? -round : round), piece, round == !o->gathers, lane, true};
    for (int i = 0; i < o->matmul_count; i++) TRY(tcc_lower_chunk(o->l, &o->matmuls[i], chunk));
    return TCC_OK;
}

tcc_status tcc_stand_for_peer(const tcc_overlap *o, int member, int piece) {
    for (int i = 0; i < o->collective_count; i++)
        TRY(tcc_add_span(o->l->plan, tcc_piece_of(o, i, true, member, piece)));
    return TCC_OK;
}

tcc_status tcc_stand_for_peers(const tcc_overlap *o) {
    for (int round = 1; round < o->size; round++) TRY(tcc_stand_for_peer(o, tcc_member_after(o, round), -1));
    return TCC_OK;
}

tcc_status tcc_open_destinations(tcc_overlap *o, tcc_lane lane, int flag_rows) {
    o->flags = tcc_new_flags(o->l->plan, o->team, flag_rows);
    TRY(tcc_add_action(o->l, ACTION_NOTHING, lane));
    TRY(tcc_stand_for_peers(o));
    return tcc_add_barrier(o->l, o->flags, lane, NULL, 0);
}

tcc_status tcc_add_copy(const tcc_overlap *o, tcc_lane lane, tcc_span from, tcc_span to) {
    TRY(tcc_add_action(o->l, ACTION_COPY, lane));
    TRY(tcc_add_span(o->l->plan, from));
    return tcc_add_span(o->l->plan, to);
}

tcc_status tcc_copy_own_slots(const tcc_overlap *o, tcc_lane lane) {
    for (int i = 0; i < o->collective_count; i++)
        if (tcc_keeps_own_slot(o, i))
            TRY(tcc_add_copy(o, lane, tcc_piece_of(o, i, false, o->me, -1), tcc_piece_of(o, i, true, o->me, -1)));
    return TCC_OK;
}

static int count_rows(const tcc_lowering *l, int kind) {
    int count = 0;
    for (int i = 0; i < l->row_count; i++) count += tcc_row_kind(&l->rows[i]) == kind;
    return count;
}

static tcc_overlap describe(const tcc_lowering *l) {
    tcc_overlap o = {.l = l, .gathers = tcc_row_kind(l->rows) == TCC_STEP_COLLECTIVE};
    o.collective_count = count_rows(l, TCC_STEP_COLLECTIVE), o.matmul_count = count_rows(l, TCC_STEP_MATMUL);
    o.collectives = l->rows + (o.gathers ? 0 : o.matmul_count),
    o.matmuls = l->rows + (o.gathers ? o.collective_count : 0);
    o.team = tcc_team_of(l->plan, ((const tcc_collective *)o.collectives->what)->group);
    o.size = l->plan->teams.items[o.team].size, o.me = l->plan->teams.items[o.team].position;
    o.pieces = (int)tcc_max(1, ((const tcc_matmul *)o.matmuls->what)->pieces.count);
    return o;
}

static const char *obstacle_to_peer(const tcc_overlap *o) {
    if (o->size > TCC_MAX_PEERS) return "the group is too large for peer memory";
    if (!o->l->plan->teams.items[o->team].has_peers) return "the ranks cannot all map each other's memory";
    for (int i = 0; i < o->collective_count; i++)
        if (tcc_piece_of(o, i, true, 0, 0).base != BASE_SYMMETRIC) return "a destination is not in symmetric memory";
    return NULL;
}

tcc_status tcc_lower_overlapped(const tcc_lowering *l) {
    tcc_overlap o = describe(l);
    tcc_strategy asked = l->plan->steps.items[l->step].asked;
    const char *obstacle = obstacle_to_peer(&o);
    bool pushes = asked >= TCC_STRATEGY_PEER && !obstacle;
    if (pushes && asked == TCC_STRATEGY_KERNEL && !(obstacle = tcc_obstacle_to_kernel(&o)))
        return tcc_lower_by_kernel(&o);
    tcc_note_strategy(l, pushes ? TCC_STRATEGY_PEER : TCC_STRATEGY_RING, obstacle);
    TRY(pushes ? tcc_lower_by_peer(&o) : tcc_lower_by_ring(&o));
    tcc_lowering epilogues = *l;
    epilogues.rows += o.collective_count + o.matmul_count, epilogues.row_count -= o.collective_count + o.matmul_count;
    return tcc_lower_in_order(&epilogues);
}
