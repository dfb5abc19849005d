/* Ordering ranks by flags in symmetric memory. Each step has flags of its own, and each of its runs a higher epoch, so
 * no flag is ever reset. Data is announced by a copy of the epoch's word behind the data's own copy, which takes no SM.
 */
#include "runtime/kernels.h"
#include "runtime/lower/lower.h"

#include <assert.h>

tcc_flags tcc_new_flags(tcc_plan *plan, int team, int rows) {
    tcc_flags flags = {team, plan->flag_bytes_used};
    plan->flag_bytes_used += (TCC_FLAG_ROWS + (1 + rows) * plan->teams.items[team].size) * (int64_t)sizeof(uint32_t);
    assert(plan->flag_bytes_used <= plan->flag_bytes);
    return flags;
}

static char *member_memory(const tcc_plan *plan, int team, int member) {
    return plan->peers[plan->teams.items[team].ranks[member]].memory;
}

tcc_peers tcc_flag_peers(const tcc_plan *plan, tcc_flags flags) {
    const tcc_team *team = &plan->teams.items[flags.team];
    tcc_peers peers = {
        .alarm = plan->alarm, .size = team->size, .position = team->position, .timeout_ms = plan->options.timeout_ms};
    for (int member = 0; member < team->size; member++)
        peers.flags[member] = (void *)(member_memory(plan, flags.team, member) + flags.offset);
    peers.own_flags = peers.flags[team->position];
    peers.gave_up = -(int)(flags.offset / (int64_t)sizeof(uint32_t));
    return peers;
}

tcc_span tcc_flag_span(const tcc_plan *plan, tcc_flags flags, int rows) {
    tcc_peers peers = tcc_flag_peers(plan, flags);
    return tcc_span_at("the step's flags", peers.own_flags,
                       (TCC_FLAG_ROWS + rows * peers.size) * (int64_t)sizeof(uint32_t), true);
}

tcc_span tcc_peer_span(const tcc_plan *plan, int team, int member, tcc_span span) {
    return tcc_span_at(span.name, member_memory(plan, team, member) + plan->flag_bytes + span.offset, span.bytes,
                       span.written);
}

static tcc_status add_signals(const tcc_lowering *l, tcc_flags flags, tcc_lane lane, int row, uint32_t told,
                              uint32_t awaited) {
    tcc_kernel kernel = {.function = tcc_signal_kernel, .blocks = 1, .threads = TCC_SIGNAL_THREADS};
    tcc_signals signals = {tcc_flag_peers(l->plan, flags), row, told, awaited};
    TRY(tcc_add_launch(l, lane, &kernel, &signals, sizeof signals));
    tcc_last_action(l->plan)->hides_spans = true;
    return TCC_OK;
}

tcc_status tcc_add_meeting(const tcc_lowering *l, int team, tcc_lane lane) {
    if (!tcc_shares_device(l->plan)) return TCC_OK;
    TRY(tcc_add_action(l, ACTION_MESSAGES, lane));
    for (int member = 0; member < l->plan->teams.items[team].size; member++) {
        TRY(tcc_add_transfer(l->plan, TCC_SEND, team, member, (tcc_span){0}));
        TRY(tcc_add_transfer(l->plan, TCC_RECEIVE, team, member, (tcc_span){0}));
    }
    return TCC_OK;
}

tcc_status tcc_add_barrier(const tcc_lowering *l, tcc_flags flags, tcc_lane lane, const tcc_span *spans, int count) {
    uint32_t everyone = (1u << l->plan->teams.items[flags.team].size) - 1;
    bool in_halves = tcc_shares_device(l->plan);
    TRY(add_signals(l, flags, lane, TCC_ROW_REACHED, everyone, in_halves ? 0 : everyone));
    for (int i = 0; i < count; i++) TRY(tcc_add_span(l->plan, spans[i]));
    if (!in_halves) return TCC_OK;
    TRY(tcc_add_meeting(l, flags.team, lane));
    TRY(add_signals(l, flags, lane, TCC_ROW_REACHED, 0, everyone));
    for (int i = 0; i < count; i++) TRY(tcc_add_span(l->plan, spans[i]));
    return TCC_OK;
}

tcc_status tcc_add_flag_copy(const tcc_lowering *l, tcc_flags flags, tcc_lane lane, int member, int piece) {
    tcc_peers peers = tcc_flag_peers(l->plan, flags);
    const uint32_t *flag =
        &peers.flags[member][TCC_FLAG_ROWS + (TCC_ROW_ARRIVED + piece) * peers.size + peers.position];
    TRY(tcc_add_action(l, ACTION_COPY, lane));
    tcc_last_action(l->plan)->hides_spans = true;
    TRY(tcc_add_span(l->plan, tcc_span_at("the step's epoch", &peers.own_flags[TCC_FLAG_EPOCH], sizeof *flag, false)));
    return tcc_add_span(l->plan, tcc_span_at("a peer's flag", flag, sizeof *flag, true));
}

tcc_status tcc_add_await(const tcc_lowering *l, tcc_flags flags, tcc_lane lane, uint32_t members, int piece) {
    return add_signals(l, flags, lane, TCC_ROW_ARRIVED + piece, 0, members);
}
