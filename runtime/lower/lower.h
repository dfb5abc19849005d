/* From steps to actions. */
#ifndef TCC_LOWER_H
#define TCC_LOWER_H

#include "runtime/gemm.h"

/* One step, for one microbatch. */
typedef struct {
    tcc_plan *plan;
    int step, microbatch;
    const tcc_step *rows;
    int row_count;
    const tcc_step *hopper_rows; /* which may replace those */
    int hopper_count;
} tcc_lowering;

/* One call's worth of a matmul's `slots` and `pieces`. */
typedef struct {
    int slot, piece;
    bool first_slot; /* to be computed: where slots add up, the others accumulate */
    tcc_lane lane;
    bool overlapped; /* the step's collectives move by slots, so this one touches only its own */
} tcc_chunk;

typedef struct {
    tcc_span spans[MATMUL_OPERANDS];
    int64_t offsets[MATMUL_OPERANDS]; /* in bytes, from the start of the span */
    bool accumulates;
} tcc_operands;

/* A step's flags. */
typedef struct {
    int team;
    int64_t offset;
} tcc_flags;

static inline int tcc_row_kind(const tcc_step *row) { return row->kind & ~TCC_JOINED; }
static inline tcc_action *tcc_last_action(const tcc_plan *plan) {
    return &plan->actions.items[plan->actions.count - 1];
}

static inline tcc_span tcc_part(tcc_span span, int64_t offset, int64_t bytes) {
    span.offset += offset, span.bytes = bytes;
    return span;
}

static inline tcc_span tcc_span_at(const char *name, const void *address, int64_t bytes, bool written) {
    return (tcc_span){.name = name, .offset = (int64_t)(uintptr_t)address, .bytes = bytes, .written = written};
}

/* lower.c. Spans and messages go to the last action. */
tcc_span tcc_buffer_span(const tcc_lowering *l, int buffer, bool written);
tcc_status tcc_add_action(const tcc_lowering *l, tcc_action_kind kind, tcc_lane lane);
tcc_status tcc_add_span(tcc_plan *plan, tcc_span span);
/* `last_parameter`, if any, is copied. */
tcc_status tcc_add_launch(const tcc_lowering *l, tcc_lane lane, const tcc_kernel *kernel, const void *last_parameter,
                          size_t bytes);
/* Keeps the address of `span` at that offset of the last parameter: as a tensor map, or without a shape as a pointer.
 */
tcc_status tcc_add_patch(tcc_plan *plan, size_t offset, tcc_span span, const tcc_tensor_shape *shape);
tcc_status tcc_add_kernel_spans(const tcc_lowering *l, const tcc_step *row); /* its pointers */
tcc_status tcc_lower_in_order(const tcc_lowering *l);
tcc_status tcc_add_message(tcc_plan *plan, tcc_message message, tcc_span from, tcc_span to);
tcc_status tcc_add_transfer(tcc_plan *plan, tcc_collective_kind direction, int team, int peer, tcc_span span);
tcc_status tcc_lower_collectives(const tcc_lowering *l, const tcc_step *rows, int count);
void tcc_note_strategy(const tcc_lowering *l, tcc_strategy strategy, const char *why);

/* matmul.c */
tcc_status tcc_lower_matmul(const tcc_lowering *l, const tcc_step *row);
tcc_status tcc_lower_chunk(const tcc_lowering *l, const tcc_step *row, tcc_chunk chunk);
tcc_operands tcc_chunk_operands(const tcc_lowering *l, const tcc_step *row, tcc_chunk chunk);
/* Also makes d the addend where that is so, or where there is none. */
tcc_gemm_shape tcc_shape_of_call(const tcc_lowering *l, const tcc_matmul *matmul, tcc_operands *x);

/* hopper.c. The launch is the last action. `gather` and `scatter` may be NULL. */
tcc_status tcc_add_hopper_kernel(const tcc_lowering *l, const tcc_step *row, const tcc_gather *gather,
                                 const tcc_step *scatter);
tcc_status tcc_lower_hopper_step(const tcc_lowering *l); /* that has no collective */
tcc_status tcc_lower_exchange(const tcc_lowering *l, const tcc_collective *collective);

/* overlap.c */
tcc_status tcc_lower_overlapped(const tcc_lowering *l);

/* signals.c. Flags have the row TCC_ROW_REACHED, and `rows` more. */
tcc_flags tcc_new_flags(tcc_plan *plan, int team, int rows);
tcc_peers tcc_flag_peers(const tcc_plan *plan, tcc_flags flags);
tcc_span tcc_flag_span(const tcc_plan *plan, tcc_flags flags, int rows); /* the first two words, and so many rows */
/* The same bytes of a member's symmetric memory. */
tcc_span tcc_peer_span(const tcc_plan *plan, int team, int member, tcc_span span);
/* Starts an epoch, once all members have done with the `count` spans, as far as their own actions go. */
tcc_status tcc_add_barrier(const tcc_lowering *l, tcc_flags flags, tcc_lane lane, const tcc_span *spans, int count);
tcc_status tcc_add_flag_copy(const tcc_lowering *l, tcc_flags flags, tcc_lane lane, int member, int piece);
tcc_status tcc_add_await(const tcc_lowering *l, tcc_flags flags, tcc_lane lane, uint32_t members, int piece);
/* Where ranks share a device, a kernel must not wait for what is not yet enqueued. Elsewhere this is nothing. */
tcc_status tcc_add_meeting(const tcc_lowering *l, int team, tcc_lane lane);

/* peer_kernel.c */
tcc_status tcc_lower_kernel(const tcc_lowering *l, const tcc_step *row);
tcc_status tcc_lower_peer_reduction(const tcc_lowering *l);

#endif
