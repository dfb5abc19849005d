/* Collective matmuls. A rank takes the slots in `size` rounds. In a gather it multiplies its own slot first, and in
 * round r that of the member r before it; in a scatter it makes that of the member r after it, and its own last. So in
 * each round every rank has one partner of its own. Each strategy has a file. */
#ifndef TCC_OVERLAP_H
#define TCC_OVERLAP_H

#include "runtime/lower/lower.h"

typedef struct {
    const tcc_lowering *l;
    const tcc_step *collectives, *matmuls;
    int collective_count, matmul_count;
    int team, size, me, pieces;
    bool gathers;
    tcc_flags flags; /* once the destinations are open */
} tcc_overlap;

static inline int tcc_member_after(const tcc_overlap *o, int rounds) { return (o->me + rounds + o->size) % o->size; }

/* With piece -1, the whole slot. A gather's source is one slot. */
tcc_span tcc_piece_of(const tcc_overlap *o, int collective, bool destination, int slot, int piece);
bool tcc_keeps_own_slot(const tcc_overlap *o, int collective);
/* cuBLASLt's calls for a piece of the round's slot. */
tcc_status tcc_multiply_chunk(const tcc_overlap *o, int round, int piece, tcc_lane lane);

/* For the strategies in which peers write to this rank's memory. None may until its earlier steps have done with it. */
tcc_status tcc_open_destinations(tcc_overlap *o, tcc_lane lane, int flag_rows);
/* Gives the last action, as written, what a member or all the others write in the destinations. */
tcc_status tcc_stand_for_peer(const tcc_overlap *o, int member, int piece);
tcc_status tcc_stand_for_peers(const tcc_overlap *o);
tcc_status tcc_add_copy(const tcc_overlap *o, tcc_lane lane, tcc_span from, tcc_span to);
tcc_status tcc_copy_own_slots(const tcc_overlap *o, tcc_lane lane);

tcc_status tcc_lower_by_ring(const tcc_overlap *o);
tcc_status tcc_lower_by_peer(tcc_overlap *o);
const char *tcc_obstacle_to_kernel(const tcc_overlap *o);
tcc_status tcc_lower_by_kernel(tcc_overlap *o);

/* matmul_kernel.c: the launch of tcc_matmul.cuh's kernel for all slots of a matmul. It is the last action. */
tcc_status tcc_add_matmul_kernel(const tcc_overlap *o, const tcc_step *row, const tcc_gather *gather);

#endif
