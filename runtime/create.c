/* Making and ending a plan. What can fail on one rank alone is followed by a vote, so that all ranks fail together. */
#include "runtime/gemm.h"

enum { DEFAULT_TIMEOUT_MS = 600000 };

tcc_status tcc_check_options(const tcc_options *options) {
    if (!options || options->size == sizeof *options) return TCC_OK;
    return tcc_fail(TCC_ERROR_ARGUMENT,
                    "set the options' size to sizeof(tcc_options), and compile against this release's header");
}

static tcc_status read_options(tcc_plan *plan, const tcc_options *options) {
    TRY(tcc_check_options(options));
    if (options) plan->options = *options;
    if (plan->options.timeout_ms <= 0) plan->options.timeout_ms = DEFAULT_TIMEOUT_MS;
    if (plan->options.replay_graph < 0 || plan->options.replay_graph > TCC_REPLAY_TOGETHER)
        return tcc_fail(TCC_ERROR_ARGUMENT, "replay_graph must be 0, 1 or TCC_REPLAY_TOGETHER");
    if (plan->options.replay_graph && tcc_shares_device(plan))
        return tcc_fail(TCC_ERROR_ARGUMENT, "ranks that share a device cannot replay graphs");
    return TCC_OK;
}

static tcc_status read_world(tcc_plan *plan) {
    int size = 0, device = 0;
    TRY_NCCL(ncclCommCount(plan->world, &size));
    TRY_NCCL(ncclCommUserRank(plan->world, &plan->rank));
    TRY_NCCL(ncclCommCuDevice(plan->world, &device));
    if (size != plan->ranks)
        return tcc_fail(TCC_ERROR_ARGUMENT, "the communicator has %d ranks, and '%s' was compiled for %d", size,
                        plan->program->signature->name, plan->ranks);
    if (device != plan->device)
        return tcc_fail(TCC_ERROR_ARGUMENT, "the communicator is on device %d, and device %d is current", device,
                        plan->device);
    return TCC_OK;
}

static tcc_status find_rank(tcc_plan *plan) {
    tcc_options *options = &plan->options;
    TRY_CUDA(cudaGetDevice(&plan->device));
    if (plan->world && options->local_world)
        return tcc_fail(TCC_ERROR_ARGUMENT, "give a communicator or a local world, not both");
    if (plan->world) {
        TRY(read_world(plan));
    } else if (options->local_world) {
        plan->rank = options->local_rank;
    } else if (plan->ranks > 1) {
        return tcc_fail(TCC_ERROR_ARGUMENT, "'%s' was compiled for %d ranks, and needs a communicator",
                        plan->program->signature->name, plan->ranks);
    }
    if (plan->rank < 0 || plan->rank >= plan->ranks)
        return tcc_fail(TCC_ERROR_ARGUMENT, "no rank %d among %d", plan->rank, plan->ranks);
    if (plan->ranks == 1 && !options->local_world) {
        TRY(tcc_local_world_create(&plan->own_world, 1));
        options->local_world = plan->own_world;
    }
    plan->transport = options->local_world ? &tcc_local_transport : &tcc_nccl_transport;
    const tcc_signature *signature = plan->program->signature;
    tcc_axes pipeline = {plan->program->stage_count > 1, {(int8_t)signature->pipeline_axis}};
    plan->stage = &plan->program->stages[tcc_position_along(signature, plan->rank, pipeline)];
    return TCC_OK;
}

static bool have_one_mesh(const tcc_signature *a, const tcc_signature *b) {
    for (int i = 0; i < a->axis_count && a->axis_count == b->axis_count; i++)
        if (a->axes[i].size != b->axes[i].size) return false;
    return a->axis_count == b->axis_count;
}

static tcc_status find_lender(tcc_plan *plan) {
    tcc_plan *lender = plan->options.share_with ? tcc_current_bucket(plan->options.share_with) : NULL;
    plan->memory_owner = plan;
    if (!lender || (plan->ranks == 1 && lender->ranks == 1)) return TCC_OK;
    if (lender->lender) lender = lender->lender;
    if (lender->broken || lender->world != plan->world || lender->options.local_world != plan->options.local_world ||
        lender->device != plan->device || lender->rank != plan->rank ||
        lender->options.communication_sms != plan->options.communication_sms ||
        !have_one_mesh(lender->program->signature, plan->program->signature))
        return tcc_fail(TCC_ERROR_ARGUMENT,
                        "share_with must be a sound plan of the same world, mesh and communication_sms");
    plan->lender = lender, lender->borrowers++;
    return TCC_OK;
}

static tcc_status inspect_device(tcc_plan *plan) {
    int major = 0, minor = 0;
    TRY_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, plan->device));
    TRY_CUDA(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, plan->device));
    TRY_CUDA(cudaDeviceGetAttribute(&plan->sms, cudaDevAttrMultiProcessorCount, plan->device));
    TRY_CUDA(cudaDeviceGetAttribute(&plan->most_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, plan->device));
    plan->arch = 10 * major + minor;
    return TCC_OK;
}

/* Collectives get the highest priority, so that their few blocks start ahead of a matmul's many. */
static tcc_status create_streams(tcc_plan *plan) {
    int least = 0, greatest = 0, reserved = plan->options.communication_sms;
    if (reserved < 0 || reserved >= plan->sms)
        return tcc_fail(TCC_ERROR_ARGUMENT, "cannot keep %d of %d SMs for communication", reserved, plan->sms);
    if (reserved && !(plan->partition = tcc_platform_partition(plan->device, reserved, &plan->sms)))
        return tcc_fail(TCC_ERROR_UNSUPPORTED, "this GPU or driver cannot keep %d SMs apart in a green context",
                        reserved);
    TRY_CUDA(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    for (int lane = 0; lane < LANES; lane++) {
        cudaStream_t *stream = &plan->streams[lane];
        if (plan->partition) {
            TRY_CUDA(tcc_platform_partition_stream(plan->partition, lane == LANE_COMM, stream));
        } else {
            TRY_CUDA(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, lane == LANE_COMM ? greatest : least));
        }
    }
    return TCC_OK;
}

static tcc_status prepare_to_vote(tcc_plan *plan) {
    TRY_HOST_MEMORY(plan->bases = calloc((size_t)BASE_ARGUMENTS + (size_t)plan->tensor_count, sizeof *plan->bases));
    TRY(inspect_device(plan));
    TRY(create_streams(plan));
    if (plan->ranks > 1) TRY(tcc_allocate(plan, BASE_VOTES, TCC_VOTE_BYTES * ((int64_t)plan->ranks + 1), false));
    TRY(tcc_add_team(plan, NULL));
    return tcc_open_team(plan, plan->teams.items);
}

static tcc_status prepare_memory(tcc_plan *plan) {
    if (plan->arch < plan->program->arch)
        return tcc_fail(TCC_ERROR_UNSUPPORTED, "'%s' needs sm_%d and device %d is sm_%d: compile for it with --target",
                        plan->program->signature->name, plan->program->arch, plan->device, plan->arch);
    TRY(tcc_add_program_teams(plan));
    return tcc_allocate_buffers(plan);
}

static uint64_t whole_fingerprint(const tcc_program *program) {
    uint64_t hash = program->fingerprint ^ program->signature->fingerprint;
    TCC_FOR_EACH (stage, program->stages, program->stage_count)
        for (int i = 0; i < stage->step_count; i++)
            if ((stage->steps[i].kind & ~TCC_JOINED) == TCC_STEP_KERNEL ||
                (stage->steps[i].kind & ~TCC_JOINED) == TCC_STEP_HOPPER)
                hash = (hash ^ ((const tcc_kernel *)stage->steps[i].what)->fingerprint) * 0x100000001b3u;
    return hash;
}

static tcc_status agree_on_program(tcc_plan *plan, tcc_status status) {
    uint64_t *all = calloc((size_t)plan->ranks, sizeof *all);
    TRY_HOST_MEMORY(all);
    uint64_t fingerprint = whole_fingerprint(plan->program);
    status = tcc_agree(plan, status, &fingerprint, all, sizeof *all);
    for (int rank = 1; rank < plan->ranks && !status; rank++)
        if (all[rank] != all[0])
            status = tcc_fail(TCC_ERROR_MISMATCH,
                              "ranks 0 and %d were built from different graphs, or with different flags", rank);
    free(all);
    return status;
}

static tcc_status prepare_actions(tcc_plan *plan) {
    TRY(tcc_lower(plan));
    TRY(tcc_derive_waits(plan));
    TRY(tcc_find_dependents(plan));
    int most_spans = 0, cublas_lanes = 1;
    TCC_FOR_EACH (action, plan->actions.items, plan->actions.count) {
        most_spans = (int)tcc_max(most_spans, action->span_count);
        if (action->lane == LANE_SIDE) cublas_lanes = 2;
    }
    TRY_HOST_MEMORY(plan->regions = calloc((size_t)most_spans + 1, sizeof *plan->regions));
    TRY_HOST_MEMORY(plan->events = calloc((size_t)plan->event_count + 1, sizeof(cudaEvent_t)));
    for (int i = 0; i <= plan->event_count; i++)
        TRY_CUDA(cudaEventCreateWithFlags(&plan->events[i], cudaEventDisableTiming));
    TRY(tcc_allocate(plan, BASE_ZEROS, plan->zero_bytes, true));
    return tcc_allocate(plan, BASE_CUBLAS, cublas_lanes * plan->cublas_bytes, false);
}

static tcc_status build(tcc_plan *plan, const tcc_options *options, tcc_beginning beginning) {
    plan->flag_bytes = beginning.flag_bytes, plan->symmetric_room = beginning.symmetric_bytes;
    TRY(read_options(plan, options));
    TRY(tcc_unfold(plan));
    TRY(find_rank(plan));
    TRY(find_lender(plan));
    TRY(prepare_to_vote(plan));
    if (plan->lender) TRY(tcc_meet_threads(plan->lender)); /* as splitting a communicator would make them */
    TRY(tcc_find_processes(plan));
    TRY(agree_on_program(plan, beginning.status ? beginning.status : prepare_memory(plan)));
    for (int i = 1; i < plan->teams.count; i++) TRY(tcc_open_team(plan, &plan->teams.items[i]));
    TRY(tcc_map_peers(plan));
    TRY(tcc_choose_forms(plan));
    tcc_status status = prepare_actions(plan);
    TRY(tcc_agree(plan, status ? status : tcc_warm_up_alone(plan), NULL, NULL, 0));
    return tcc_warm_up_together(plan);
}

tcc_status tcc_plan_create(tcc_plan **result, const tcc_program *program, ncclComm_t world,
                           const tcc_options *options) {
    return tcc_create_plan(result, program, world, options, (tcc_beginning){0});
}

tcc_status tcc_create_plan(tcc_plan **result, const tcc_program *program, ncclComm_t world, const tcc_options *options,
                           tcc_beginning beginning) {
    if (!result || !program) return tcc_fail(TCC_ERROR_ARGUMENT, "the place for the plan is null");
    *result = NULL;
    if (program->tables_version != TCC_TABLES_VERSION)
        return tcc_fail(TCC_ERROR_UNSUPPORTED,
                        "the generated file has tables of version %d, and this libtccrt reads version %d: "
                        "link the one that came with its tcc",
                        program->tables_version, TCC_TABLES_VERSION);
    tcc_plan *plan = calloc(1, sizeof *plan);
    TRY_HOST_MEMORY(plan);
    plan->has_buckets = program->bucket_count, plan->program = program, plan->world = world,
    plan->ranks = program->signature->ranks;
    plan->tensor_count = program->signature->input_count + program->signature->output_count;
    tcc_status status = program->bucket_count ? tcc_create_buckets(plan, options) : build(plan, options, beginning);
    if (!status) {
        *result = plan;
        return TCC_OK;
    }
    tcc_break_plan(plan);
    tcc_plan_destroy(plan);
    return status;
}

static void free_device_objects(tcc_plan *plan) {
    tcc_free_gemms(plan);
    for (int base = 0; base < BASE_ARGUMENTS; base++)
        if (plan->allocations[base]) cudaFree(plan->allocations[base]);
    if (plan->scratch) cudaFree(plan->scratch);
    if (plan->alarm && plan->memory_owner == plan) cudaFreeHost(plan->alarm);
    for (int i = 0; plan->events && i <= plan->event_count; i++)
        if (plan->events[i]) cudaEventDestroy(plan->events[i]);
    for (int lane = 0; lane < LANES; lane++)
        if (plan->streams[lane]) cudaStreamDestroy(plan->streams[lane]);
    if (plan->partition) tcc_platform_free_partition(plan->partition);
    tcc_local_world_destroy(plan->own_world);
}

void tcc_plan_destroy(tcc_plan *plan) {
    if (!plan) return;
    plan->is_destroyed = true, plan->broken = tcc_is_broken(plan);
    if (plan->borrowers) return;
    if (plan->has_buckets) return tcc_destroy_buckets(plan);
    tcc_plan *lender = plan->lender;
    if (!plan->broken && tcc_await_stream(plan, plan->streams[LANE_COMM], plan->options.timeout_ms))
        tcc_break_plan(plan);
    tcc_free_graphs(plan);
    tcc_release_symmetric(plan);
    tcc_leave_threads(plan);
    if (plan->transport) plan->transport->close(plan);
    free_device_objects(plan);
    for (int i = 0; i < plan->actions.count; i++)
        if (plan->actions.items[i].kind == ACTION_LAUNCH) free(plan->actions.items[i].launch.last_parameter);
    for (int i = 0; i < plan->teams.count; i++) free(plan->teams.items[i].ranks);
    tcc_free_unfolded(plan->unfolded);
    void *const owned[] = {plan->own_program,
                           plan->teams.items,
                           plan->bases,
                           plan->homes,
                           plan->constant_offsets,
                           plan->actions.items,
                           plan->spans.items,
                           plan->messages.items,
                           plan->patches.items,
                           plan->steps.items,
                           plan->regions,
                           (void *)plan->events,
                           plan};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
    if (lender && !--lender->borrowers && lender->is_destroyed) tcc_plan_destroy(lender);
}
