#include "runtime/lower/lower.h"

tcc_span tcc_buffer_span(const tcc_lowering *l, int index, bool written) {
    const tcc_plan *plan = l->plan;
    const tcc_buffer *buffer = &plan->stage->buffers[index];
    tcc_span span = {.name = buffer->name, .offset = buffer->offset, .bytes = buffer->bytes, .written = written};
    span.is_value = true, span.dtype = buffer->dtype;
    if (buffer->copies) span.offset += l->microbatch % buffer->copies * buffer->copy_stride;
    switch (buffer->space) {
    case TCC_NO_BUFFER: return (tcc_span){.name = "nothing"};
    case TCC_WORKSPACE: span.base = BASE_WORKSPACE; break;
    case TCC_SYMMETRIC: span.base = BASE_SYMMETRIC; break;
    case TCC_COUNTERS: span.base = BASE_COUNTERS; break;
    case TCC_CONSTANT: span.base = BASE_CONSTANTS, span.offset = plan->constant_offsets[index]; break;
    case TCC_ARGUMENT: {
        const tcc_signature *signature = plan->program->signature;
        int alias = buffer->argument >= signature->input_count ? signature->tensors[buffer->argument].alias : -1;
        span.base = BASE_ARGUMENTS + (alias >= 0 ? alias : buffer->argument);
    }
    }
    return span;
}

tcc_status tcc_add_action(const tcc_lowering *l, tcc_action_kind kind, tcc_lane lane) {
    tcc_plan *plan = l->plan;
    TCC_APPEND(plan->actions,
               (tcc_action){.kind = kind, .lane = lane, .step = l->step, .first_span = plan->spans.count});
    if (kind == ACTION_MESSAGES) {
        tcc_last_action(plan)->messages.first = plan->messages.count;
        tcc_last_action(plan)->messages.count = 0;
    }
    return TCC_OK;
}

tcc_status tcc_add_span(tcc_plan *plan, tcc_span span) {
    TCC_APPEND(plan->spans, span);
    tcc_last_action(plan)->span_count++;
    return TCC_OK;
}

/* In a build without clusters, the kernel admits one thread. */
static tcc_status require_clusters(const tcc_plan *plan, const tcc_kernel *kernel) {
    if (plan->arch < 90)
        return tcc_fail(TCC_ERROR_UNSUPPORTED,
                        "a kernel needs clusters and this GPU has none: compile for it with --target");
    if (!tcc_platform_runs_kernels()) return TCC_OK;
    struct cudaFuncAttributes attributes;
    TRY_CUDA(cudaFuncGetAttributes(&attributes, kernel->function));
    if (attributes.maxThreadsPerBlock >= kernel->threads) return TCC_OK;
    return tcc_fail(TCC_ERROR_UNSUPPORTED,
                    "a kernel needs clusters and was built for a GPU before sm_90: `tcc --nvcc-flags` prints the flag");
}

/* Setting the limit also loads the kernel, which at its first launch could wait for a kernel that spins. */
static tcc_status load_kernel(const tcc_plan *plan, const tcc_kernel *kernel) {
    if (kernel->shared_bytes > plan->most_shared_bytes)
        return tcc_fail(TCC_ERROR_UNSUPPORTED,
                        "a kernel needs %d bytes of shared memory and this GPU has %d: compile for it with --target",
                        kernel->shared_bytes, plan->most_shared_bytes);
    if (kernel->cluster) TRY(require_clusters(plan, kernel));
    if (kernel->blocks > INT32_MAX)
        return tcc_fail(TCC_ERROR_UNSUPPORTED, "a kernel has more blocks than a grid holds");
    TRY_CUDA(
        cudaFuncSetAttribute(kernel->function, cudaFuncAttributeMaxDynamicSharedMemorySize, plan->most_shared_bytes));
    return TCC_OK;
}

tcc_status tcc_add_launch(const tcc_lowering *l, tcc_lane lane, const tcc_kernel *kernel, const void *last_parameter,
                          size_t bytes) {
    TRY(load_kernel(l->plan, kernel));
    TRY(tcc_add_action(l, ACTION_LAUNCH, lane));
    tcc_action *action = tcc_last_action(l->plan);
    action->launch.function = kernel->function, action->launch.blocks = kernel->blocks;
    action->launch.threads = kernel->threads, action->launch.shared_bytes = kernel->shared_bytes;
    action->launch.cluster = kernel->cluster;
    action->launch.pointers = kernel->reads + kernel->writes;
    action->launch.takes_place = kernel->takes_place, action->launch.place = (tcc_place){l->plan->rank, l->microbatch};
    action->launch.awaits = kernel->awaits, action->launch.is_dependent = false;
    action->launch.first_patch = l->plan->patches.count, action->launch.patch_count = 0;
    action->launch.last_parameter = NULL;
    if (!last_parameter) return TCC_OK;
    TRY_HOST_MEMORY(action->launch.last_parameter =
                        aligned_alloc(sizeof(tcc_tensor_map), tcc_round_up(bytes, sizeof(tcc_tensor_map))));
    memcpy(action->launch.last_parameter, last_parameter, bytes);
    return TCC_OK;
}

tcc_status tcc_add_patch(tcc_plan *plan, size_t offset, tcc_span span, const tcc_tensor_shape *shape) {
    tcc_action *action = tcc_last_action(plan);
    TCC_APPEND(plan->patches, (tcc_patch){(char *)action->launch.last_parameter + offset, span,
                                          shape ? *shape : (tcc_tensor_shape){0}, NULL});
    action->launch.patch_count++;
    return TCC_OK;
}

tcc_status tcc_apply_patch(const tcc_plan *plan, tcc_patch *patch) {
    const char *address = tcc_address(plan, &patch->span);
    if (address == patch->address) return TCC_OK;
    if (!patch->shape.element_bytes)
        *(const char **)patch->at = address;
    else if (!tcc_platform_encode_map(patch->at, address, &patch->shape))
        return tcc_fail(TCC_ERROR_CUDA, "cuTensorMapEncodeTiled refused '%s'", patch->span.name);
    patch->address = address;
    return TCC_OK;
}

tcc_status tcc_add_kernel_spans(const tcc_lowering *l, const tcc_step *row) {
    const tcc_kernel *kernel = row->what;
    for (int i = 0; i < kernel->reads + kernel->writes; i++)
        TRY(tcc_add_span(l->plan, tcc_buffer_span(l, row->buffers[i], i >= kernel->reads)));
    return TCC_OK;
}

tcc_status tcc_add_message(tcc_plan *plan, tcc_message message, tcc_span from, tcc_span to) {
    TCC_APPEND(plan->messages, message);
    tcc_last_action(plan)->messages.count++;
    from.written = false, to.written = true;
    TRY(tcc_add_span(plan, from));
    return tcc_add_span(plan, to);
}

tcc_status tcc_add_transfer(tcc_plan *plan, tcc_collective_kind direction, int team, int peer, tcc_span span) {
    tcc_message message = {.kind = direction, .team = team, .peer = peer, .dtype = TCC_BOOL, .count = span.bytes};
    tcc_span none = tcc_part(span, 0, 0);
    return direction == TCC_SEND ? tcc_add_message(plan, message, span, none)
                                 : tcc_add_message(plan, message, none, span);
}

static tcc_status add_exchange(tcc_plan *plan, const tcc_collective *exchange, int team, tcc_span from, tcc_span to) {
    int me = plan->teams.items[team].position, size = tcc_element_bytes(exchange->dtype);
    for (int i = 0; i < exchange->transfer_count; i++) {
        tcc_transfer t = exchange->transfers[i];
        if (!t.count) continue;
        if (t.from == me)
            TRY(tcc_add_transfer(plan, TCC_SEND, team, t.to, tcc_part(from, t.from_offset * size, t.count * size)));
        if (t.to == me)
            TRY(tcc_add_transfer(plan, TCC_RECEIVE, team, t.from, tcc_part(to, t.to_offset * size, t.count * size)));
    }
    return TCC_OK;
}

static tcc_status add_collective(const tcc_lowering *l, const tcc_step *row) {
    tcc_plan *plan = l->plan;
    const tcc_collective *collective = row->what;
    int team = tcc_team_of(plan, collective->group);
    int64_t bytes = collective->count * tcc_element_bytes(collective->dtype);
    tcc_span from = tcc_buffer_span(l, row->buffers[0], false), to = tcc_buffer_span(l, row->buffers[1], true);
    if (collective->kind == TCC_EXCHANGE) return add_exchange(plan, collective, team, from, to);
    if (!bytes) return TCC_OK;
    if (collective->kind == TCC_SEND || collective->kind == TCC_RECEIVE) {
        tcc_span only = row->buffers[0] ? from : to;
        return tcc_add_transfer(plan, collective->kind, team, collective->root, tcc_part(only, 0, bytes));
    }
    if (collective->kind != TCC_ALL_TO_ALL) {
        tcc_message message = {
            .kind = collective->kind, .team = team, .peer = collective->root, .dtype = collective->dtype};
        message.reduce = collective->reduce, message.count = collective->count;
        return tcc_add_message(plan, message, from, to);
    }
    for (int member = 0; member < plan->teams.items[team].size; member++) {
        TRY(tcc_add_transfer(plan, TCC_SEND, team, member, tcc_part(from, member * bytes, bytes)));
        TRY(tcc_add_transfer(plan, TCC_RECEIVE, team, member, tcc_part(to, member * bytes, bytes)));
    }
    return TCC_OK;
}

tcc_status tcc_lower_collectives(const tcc_lowering *l, const tcc_step *rows, int count) {
    TRY(tcc_add_action(l, ACTION_MESSAGES, LANE_COMM));
    for (int i = 0; i < count; i++) TRY(add_collective(l, &rows[i]));
    if (!tcc_last_action(l->plan)->messages.count) l->plan->actions.count--;
    return TCC_OK;
}

static tcc_status lower_call(const tcc_lowering *l, const tcc_step *row) {
    const tcc_callee *callee = row->what;
    TRY(tcc_add_action(l, ACTION_CALL, LANE_MAIN));
    tcc_last_action(l->plan)->callee = callee;
    for (int i = 0; i < callee->operands + callee->results + callee->has_workspace; i++) {
        tcc_span span = tcc_buffer_span(l, row->buffers[i], i >= callee->operands);
        span.is_value = i < callee->operands + callee->results;
        TRY(tcc_add_span(l->plan, span));
    }
    return TCC_OK;
}

void tcc_note_strategy(const tcc_lowering *l, tcc_strategy strategy, const char *why) {
    tcc_step_info *info = &l->plan->steps.items[l->step];
    info->strategy = strategy;
    info->why = strategy == info->asked ? NULL : why;
}

tcc_status tcc_lower_in_order(const tcc_lowering *l) {
    for (int i = 0, count; i < l->row_count; i += count) {
        const tcc_step *row = &l->rows[i];
        count = 1;
        switch (tcc_row_kind(row)) {
        case TCC_STEP_KERNEL: TRY(tcc_lower_kernel(l, row)); break;
        case TCC_STEP_MATMUL: TRY(tcc_lower_matmul(l, row)); break;
        case TCC_STEP_CALL: TRY(lower_call(l, row)); break;
        case TCC_STEP_COLLECTIVE:
            while (i + count < l->row_count && tcc_row_kind(row + count) == TCC_STEP_COLLECTIVE) count++;
            TRY(tcc_lower_collectives(l, row, count));
            break;
        default:
            return tcc_fail(TCC_ERROR_UNSUPPORTED, "this libtccrt has no row of kind %d: run tcc again", row->kind);
        }
    }
    return TCC_OK;
}

static const tcc_step *find_row(const tcc_lowering *l, tcc_step_kind kind) {
    TCC_FOR_EACH (row, l->rows, l->row_count)
        if (tcc_row_kind(row) == (int)kind) return row;
    return NULL;
}

static tcc_status lower_step(const tcc_lowering *l) {
    const tcc_step *collective = find_row(l, TCC_STEP_COLLECTIVE);
    if (l->hopper_count && collective && !find_row(l, TCC_STEP_MATMUL)) return tcc_lower_exchange(l, collective->what);
    if (l->plan->steps.items[l->step].asked == TCC_STRATEGY_NONE)
        return l->hopper_count ? tcc_lower_hopper_step(l) : tcc_lower_in_order(l);
    if (tcc_row_kind(l->rows) == TCC_STEP_KERNEL) return tcc_lower_in_order(l);
    if (l->row_count == 1) return tcc_lower_peer_reduction(l);
    for (int i = 1; i < l->row_count; i++)
        if (tcc_row_kind(&l->rows[i]) != tcc_row_kind(l->rows)) return tcc_lower_overlapped(l);
    tcc_note_strategy(l, TCC_STRATEGY_NONE, "the step has no matmul to overlap");
    return tcc_lower_in_order(l);
}

static tcc_strategy strategy_of(const tcc_step *row) {
    if (tcc_row_kind(row) == TCC_STEP_COLLECTIVE) return ((const tcc_collective *)row->what)->strategy;
    bool reads_peers = tcc_row_kind(row) == TCC_STEP_KERNEL && ((const tcc_kernel *)row->what)->group;
    return reads_peers ? TCC_STRATEGY_KERNEL : TCC_STRATEGY_NONE;
}

static tcc_status list_steps(tcc_plan *plan, int *step_of_row) {
    for (int i = 0; i < plan->stage->step_count; i++) {
        const tcc_step *row = &plan->stage->steps[i];
        if (!i || !(row->kind & TCC_JOINED)) TCC_APPEND(plan->steps, (tcc_step_info){.name = row->name});
        step_of_row[i] = plan->steps.count - 1;
        tcc_step_info *info = &plan->steps.items[step_of_row[i]];
        if (!info->asked) info->asked = info->strategy = strategy_of(row);
    }
    return TCC_OK;
}

static tcc_status lower_turn(tcc_plan *plan, tcc_turn turn, const int *step_of_row) {
    for (int row = turn.first, end = turn.first + turn.count; row < end;) {
        tcc_lowering l = {plan, step_of_row[row], turn.microbatch, .hopper_rows = &plan->stage->steps[row]};
        while (tcc_row_kind(&plan->stage->steps[row]) == TCC_STEP_HOPPER) row++, l.hopper_count++;
        l.rows = &plan->stage->steps[row];
        while (row < end && step_of_row[row] == l.step) row++, l.row_count++;
        TRY(tcc_in_step(lower_step(&l), l.rows->name));
    }
    return TCC_OK;
}

/* The first and the last action do nothing: the other lanes start after the one and end before the other. */
static tcc_status lower_turns(tcc_plan *plan, int *step_of_row) {
    const tcc_stage *stage = plan->stage;
    tcc_lowering outside = {.plan = plan, .step = -1};
    TRY(list_steps(plan, step_of_row));
    TRY(tcc_add_action(&outside, ACTION_NOTHING, LANE_MAIN));
    if (!stage->turn_count) TRY(lower_turn(plan, (tcc_turn){0, stage->step_count, 0}, step_of_row));
    for (int turn = 0; turn < stage->turn_count; turn++) TRY(lower_turn(plan, stage->turns[turn], step_of_row));
    return tcc_add_action(&outside, ACTION_NOTHING, LANE_MAIN);
}

tcc_status tcc_lower(tcc_plan *plan) {
    int *step_of_row = calloc((size_t)plan->stage->step_count + 1, sizeof(int));
    TRY_HOST_MEMORY(step_of_row);
    tcc_status status = lower_turns(plan, step_of_row);
    free(step_of_row);
    return status;
}
