/* The `ring` strategy: NCCL moves one chunk while cuBLASLt multiplies another. */
#include "runtime/lower/overlap.h"

/* A gather passes on to its neighbour what came in the round before; a scatter sends straight to the owner. */
static tcc_status send_chunk(const tcc_overlap *o, int round, int piece) {
    tcc_plan *plan = o->l->plan;
    int hops = o->gathers ? 1 : round;
    TRY(tcc_add_action(o->l, ACTION_MESSAGES, LANE_COMM));
    for (int i = 0; i < o->collective_count; i++) {
        tcc_span sent = o->gathers ? tcc_piece_of(o, i, round > 1, tcc_member_after(o, 1 - round), piece)
                                   : tcc_piece_of(o, i, false, tcc_member_after(o, round), piece);
        TRY(tcc_add_transfer(plan, TCC_SEND, o->team, tcc_member_after(o, hops), sent));
        TRY(tcc_add_transfer(plan, TCC_RECEIVE, o->team, tcc_member_after(o, -hops),
                             tcc_piece_of(o, i, true, tcc_member_after(o, -round), piece)));
        if (round > 1 || !tcc_keeps_own_slot(o, i)) continue;
        TRY(tcc_add_transfer(plan, TCC_SEND, o->team, o->me, sent));
        TRY(tcc_add_transfer(plan, TCC_RECEIVE, o->team, o->me, tcc_piece_of(o, i, true, o->me, piece)));
    }
    return TCC_OK;
}

static tcc_status lower_gather(const tcc_overlap *o) {
    for (int round = 0; round < o->size; round++) {
        for (int piece = 0; piece < o->pieces && round + 1 < o->size; piece++) TRY(send_chunk(o, round + 1, piece));
        for (int piece = 0; piece < o->pieces; piece++) TRY(tcc_multiply_chunk(o, round, piece, LANE_MAIN));
    }
    return o->size == 1 ? tcc_copy_own_slots(o, LANE_COMM) : TCC_OK;
}

static tcc_status lower_scatter(const tcc_overlap *o) {
    for (int round = 1; round <= o->size; round++)
        for (int piece = 0; piece < o->pieces; piece++) {
            TRY(tcc_multiply_chunk(o, round, piece, LANE_MAIN));
            if (round < o->size) TRY(send_chunk(o, round, piece));
        }
    return TCC_OK;
}

tcc_status tcc_lower_by_ring(const tcc_overlap *o) { return o->gathers ? lower_gather(o) : lower_scatter(o); }
