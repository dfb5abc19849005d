/* Running a plan: one walk over its actions. */
#include "runtime/gemm.h"

static tcc_status launch(const tcc_plan *plan, tcc_action *action, const tcc_span *spans, cudaStream_t stream) {
    void *pointers[TCC_MAX_STEP_BUFFERS], *parameters[TCC_MAX_STEP_BUFFERS + 2];
    int count = 0;
    for (; count < action->launch.pointers; count++) {
        pointers[count] = tcc_address(plan, &spans[count]);
        parameters[count] = (void *)&pointers[count];
    }
    for (int i = 0; i < action->launch.patch_count; i++)
        TRY(tcc_apply_patch(plan, &plan->patches.items[action->launch.first_patch + i]));
    if (action->launch.takes_place) parameters[count++] = &action->launch.place;
    parameters[count] = action->launch.last_parameter;
    cudaLaunchAttribute attributes[] = {
        {.id = cudaLaunchAttributeClusterDimension, .val.clusterDim = {(unsigned)action->launch.cluster, 1, 1}},
        {.id = cudaLaunchAttributeProgrammaticStreamSerialization, .val.programmaticStreamSerializationAllowed = 1},
    };
    bool has_clusters = action->launch.cluster;
    cudaLaunchConfig_t config = {.gridDim = {(unsigned)action->launch.blocks, 1, 1},
                                 .blockDim = {(unsigned)action->launch.threads, 1, 1},
                                 .dynamicSmemBytes = (size_t)action->launch.shared_bytes,
                                 .stream = stream,
                                 .attrs = attributes + !has_clusters,
                                 .numAttrs = has_clusters + action->launch.is_dependent};
    TRY_CUDA(cudaLaunchKernelExC(&config, action->launch.function, parameters));
    return TCC_OK;
}

/* Matmuls that may run at once need a workspace each. */
static tcc_span cublas_workspace(const tcc_plan *plan, tcc_lane lane) {
    return (tcc_span){"cuBLASLt's workspace", lane == LANE_SIDE ? plan->cublas_bytes : 0, plan->cublas_bytes,
                      BASE_CUBLAS, .written = true};
}

static tcc_status multiply(const tcc_plan *plan, const tcc_action *action, const tcc_span *spans, cudaStream_t stream) {
    char *operands[MATMUL_OPERANDS];
    for (int i = 0; i < MATMUL_OPERANDS; i++) {
        tcc_span moved = spans[i];
        moved.offset += action->matmul.offsets[i];
        operands[i] = moved.bytes ? tcc_address(plan, &moved) : NULL;
    }
    tcc_span workspace = cublas_workspace(plan, action->lane);
    return tcc_run_gemm(plan, action->matmul.gemm, operands, tcc_address(plan, &workspace), stream);
}

static tcc_status exchange(tcc_plan *plan, const tcc_action *action, const tcc_span *spans, cudaStream_t stream) {
    tcc_message *messages = &plan->messages.items[action->messages.first];
    for (int i = 0; i < action->messages.count; i++, spans += 2) {
        messages[i].from = tcc_address(plan, &spans[0]);
        messages[i].to = tcc_address(plan, &spans[1]);
    }
    return plan->transport->exchange(plan, messages, action->messages.count, stream);
}

static tcc_status call(const tcc_plan *plan, const tcc_action *action, const tcc_span *spans, cudaStream_t stream) {
    const tcc_callee *callee = action->callee;
    void *pointers[TCC_MAX_STEP_BUFFERS + 1] = {0}, **results = pointers + callee->operands;
    for (int i = 0; i < action->span_count; i++) pointers[i] = tcc_address(plan, &spans[i]);
    tcc_call given = {stream,         (const void *const *)pointers, results, results[callee->results], callee->sizes,
                      callee->numbers};
    return tcc_check_cuda((cudaError_t)callee->function(&given), "the graph's own kernel");
}

static tcc_status act(tcc_plan *plan, tcc_action *action, const tcc_span *spans, cudaStream_t stream) {
    if (action->kind == ACTION_LAUNCH) return launch(plan, action, spans, stream);
    if (action->kind == ACTION_MATMUL) return multiply(plan, action, spans, stream);
    if (action->kind == ACTION_CALL) return call(plan, action, spans, stream);
    if (action->kind == ACTION_MESSAGES) return exchange(plan, action, spans, stream);
    TRY_CUDA(cudaMemcpyAsync(tcc_address(plan, &spans[1]), tcc_address(plan, &spans[0]), (size_t)spans[0].bytes,
                             cudaMemcpyDeviceToDevice, stream));
    return TCC_OK;
}

static tcc_region region_of(const tcc_plan *plan, const tcc_span *span) {
    return (tcc_region){span->name, tcc_address(plan, span), span->bytes, span->written};
}

static tcc_status act_in_step(tcc_plan *plan, tcc_action *action, cudaStream_t stream) {
    const tcc_span *spans = action->span_count ? &plan->spans.items[action->first_span] : NULL;
    const char *name = plan->steps.items[action->step].name;
    int count = 0;
    for (int i = 0; i < action->span_count && !action->hides_spans; i++)
        plan->regions[count++] = region_of(plan, &spans[i]);
    tcc_span workspace = cublas_workspace(plan, action->lane);
    if (action->kind == ACTION_MATMUL) plan->regions[count++] = region_of(plan, &workspace);
    tcc_platform_begin_step(name, plan->regions, count, plan->options.nvtx_ranges);
    tcc_status status = act(plan, action, spans, stream);
    tcc_platform_end_step(plan->options.nvtx_ranges);
    return tcc_in_step(status, name);
}

static bool may_wait_for_peers(const tcc_plan *plan, const tcc_action *action) {
    if (action->kind == ACTION_NOTHING) return false;
    return action->kind == ACTION_MESSAGES || plan->steps.items[action->step].strategy >= TCC_STRATEGY_PEER;
}

typedef struct {
    const tcc_action *last[LANES];           /* that may wait for peers */
    const tcc_action *follows[LANES][LANES]; /* of each other lane's */
} meetings;

/* A graph's branches may run one at a time, and in another order on each rank. So in a graph, steps that wait for
 * peers follow each other. Streams keep the order in which they were filled. */
static tcc_status follow_earlier_meetings(const tcc_plan *plan, meetings *met, const tcc_action *action,
                                          const cudaStream_t *streams) {
    for (int lane = 0; lane < LANES; lane++) {
        const tcc_action *last = met->last[lane];
        if (lane == (int)action->lane || last == met->follows[action->lane][lane] || last->step == action->step)
            continue;
        TRY(tcc_order_streams(plan, streams[lane], streams[action->lane]));
        met->follows[action->lane][lane] = last;
    }
    met->last[action->lane] = action;
    return TCC_OK;
}

tcc_status tcc_enqueue(tcc_plan *plan, int first, int end, cudaStream_t main_stream) {
    const cudaStream_t streams[LANES] = {main_stream, plan->streams[LANE_COMM], plan->streams[LANE_SIDE]};
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    if (plan->ranks > 1) TRY_CUDA(cudaStreamIsCapturing(main_stream, &capture));
    meetings met = {0};
    for (int i = first; i < end; i++) {
        tcc_action *action = &plan->actions.items[i];
        cudaStream_t stream = streams[action->lane];
        for (int lane = 0; lane < LANES; lane++)
            if (action->waits[lane] >= 0) TRY_CUDA(cudaStreamWaitEvent(stream, plan->events[action->waits[lane]], 0));
        if (capture && may_wait_for_peers(plan, action)) TRY(follow_earlier_meetings(plan, &met, action, streams));
        if (action->kind != ACTION_NOTHING) TRY(act_in_step(plan, action, stream));
        if (action->event >= 0) TRY_CUDA(cudaEventRecord(plan->events[action->event], stream));
    }
    return TCC_OK;
}

tcc_status tcc_check_health(const tcc_plan *plan) {
    if (!plan) return tcc_fail(TCC_ERROR_ARGUMENT, "the plan is null");
    if (tcc_is_broken(plan)) return tcc_fail(TCC_ERROR_ARGUMENT, "an earlier call on this plan failed: destroy it");
    if (plan->alarm && *(volatile uint32_t *)plan->alarm)
        return tcc_fail(TCC_ERROR_TIMEOUT, "a kernel of rank %d waited %d ms for another rank, and gave up", plan->rank,
                        plan->options.timeout_ms);
    return TCC_OK;
}

static tcc_status check_argument(const tcc_plan *plan, const void *const *args, int i) {
    const tcc_signature *signature = plan->program->signature;
    const tcc_tensor *tensor = &signature->tensors[i];
    if (!tensor->bytes || (tensor->stages && tensor->stages[plan->stage - plan->program->stages] != '1')) return TCC_OK;
    if (!args[i]) return tcc_fail(TCC_ERROR_ARGUMENT, "the argument '%s' is null", tensor->name);
    if ((uintptr_t)args[i] % TCC_ARGUMENT_ALIGNMENT)
        return tcc_fail(TCC_ERROR_ARGUMENT, "the argument '%s' is not aligned to %d bytes", tensor->name,
                        TCC_ARGUMENT_ALIGNMENT);
    if (i >= signature->input_count && tensor->alias >= 0 && args[i] != args[tensor->alias])
        return tcc_fail(TCC_ERROR_ARGUMENT, "the output '%s' is an alias of '%s', and must have its pointer",
                        tensor->name, signature->tensors[tensor->alias].name);
    return TCC_OK;
}

tcc_status tcc_bind_arguments(tcc_plan *plan, const void *const *args) {
    TRY(tcc_check_health(plan));
    if (!args) return tcc_fail(TCC_ERROR_ARGUMENT, "the arguments are null");
    int device = 0;
    TRY_CUDA(cudaGetDevice(&device));
    if (device != plan->device)
        return tcc_fail(TCC_ERROR_ARGUMENT, "the plan is for device %d, and device %d is current", plan->device,
                        device);
    for (int i = 0; i < plan->tensor_count; i++) {
        TRY(check_argument(plan, args, i));
        plan->bases[BASE_ARGUMENTS + i] = (uintptr_t)args[i];
    }
    return TCC_OK;
}

void tcc_break_plan(tcc_plan *plan) {
    plan->broken = true;
    if (plan->alarm) *(volatile uint32_t *)plan->alarm = 1;
    tcc_leave_threads(plan);
    tcc_free_graphs(plan);
    if (plan->transport) plan->transport->close(plan);
    if (plan->lender) tcc_break_plan(plan->lender);
}

tcc_status tcc_order_streams(const tcc_plan *plan, cudaStream_t first, cudaStream_t then) {
    cudaEvent_t spare = plan->events[plan->event_count];
    TRY_CUDA(cudaEventRecord(spare, first));
    TRY_CUDA(cudaStreamWaitEvent(then, spare, 0));
    return TCC_OK;
}

static tcc_status enqueue_run(tcc_plan *plan, cudaStream_t stream) {
    if (!plan->partition) return tcc_enqueue(plan, 0, plan->actions.count, stream);
    TRY(tcc_order_streams(plan, stream, plan->streams[LANE_MAIN]));
    TRY(tcc_enqueue(plan, 0, plan->actions.count, plan->streams[LANE_MAIN]));
    return tcc_order_streams(plan, plan->streams[LANE_MAIN], stream);
}

static tcc_status run_fixed(tcc_plan *plan, const void *const *args, cudaStream_t stream) {
    TRY(tcc_bind_arguments(plan, args));
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    tcc_status status = tcc_check_cuda(cudaStreamIsCapturing(stream, &capture), "cudaStreamIsCapturing");
    bool replays = plan->options.replay_graph && !capture;
    plan->in_callers_graph |= capture != cudaStreamCaptureStatusNone;
    if (plan->lender) plan->lender->in_callers_graph |= plan->in_callers_graph;
    if (!status && replays) TRY(tcc_check_replay(plan));
    if (!status) status = replays ? tcc_replay(plan, stream) : enqueue_run(plan, stream);
    if (status) tcc_break_plan(plan);
    return status;
}

tcc_status tcc_plan_run(tcc_plan *plan, const void *const *args, cudaStream_t stream) {
    tcc_plan *bucket = plan;
    const void *const *padded = args;
    TRY(tcc_enter_bucket(&bucket, &padded, stream));
    TRY(run_fixed(bucket, padded, stream));
    return tcc_leave_bucket(plan, args, stream);
}

tcc_status tcc_plan_run_as(tcc_plan *plan, const tcc_program *program, const void *const *args, cudaStream_t stream) {
    if (!plan || (plan->program->listing == program->listing && plan->program->buckets == program->buckets))
        return tcc_plan_run(plan, args, stream);
    return tcc_fail(TCC_ERROR_ARGUMENT, "%s_run was given the plan of another graph, '%s'", program->signature->name,
                    plan->program->signature->name);
}

static tcc_status check_peers(const tcc_plan *plan, cudaStream_t stream) {
    uint32_t gave_up = 0;
    if (!plan->flag_bytes) return TCC_OK;
    const char *flags = tcc_address(plan, &(tcc_span){.base = BASE_SYMMETRIC, .offset = -plan->flag_bytes});
    TRY_CUDA(cudaMemcpyAsync(&gave_up, flags, sizeof gave_up, cudaMemcpyDeviceToHost, stream));
    TRY_CUDA(cudaStreamSynchronize(stream));
    return gave_up ? tcc_fail(TCC_ERROR_TIMEOUT, "a peer of rank %d failed, or gave up waiting", plan->rank) : TCC_OK;
}

tcc_status tcc_finish_runs(tcc_plan *plan, cudaStream_t stream, int timeout_ms) {
    if (!plan || tcc_is_broken(plan)) return tcc_check_health(plan);
    tcc_status status = tcc_await_stream(plan, stream, timeout_ms > 0 ? timeout_ms : 0);
    if (!status) status = tcc_check_health(plan);
    if (!status) status = check_peers(plan, stream);
    if (status) tcc_break_plan(plan);
    return status;
}

tcc_status tcc_plan_wait(tcc_plan *plan, cudaStream_t stream, int timeout_ms) {
    if (plan && plan->buckets) return tcc_wait_for_buckets(plan, stream, timeout_ms);
    TRY(tcc_finish_runs(plan, stream, timeout_ms));
    return tcc_take_verdict(plan, stream);
}

int tcc_plan_step_count(const tcc_plan *plan) { return tcc_current_bucket(plan)->steps.count; }

tcc_step_info tcc_plan_step(const tcc_plan *plan, int step) {
    plan = tcc_current_bucket(plan);
    return step >= 0 && step < plan->steps.count ? plan->steps.items[step] : (tcc_step_info){0};
}
