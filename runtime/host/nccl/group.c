/* NCCL's calls, and the operation that a group of them becomes. */
#include "runtime/host/nccl/comm.h"

struct twin_group {
    int depth;
    ncclResult_t error;
    bool nonblocking;
    cudaStream_t stream;
    TWIN_LIST(twin_call) calls, aborted;
    twin_op *deferred;
};

typedef struct {
    int count;
    twin_call calls[];
} group_work;

static bool is_in_place(const twin_call *call) {
    int64_t own_offset = call->rank * call->count * twin_type_bytes(call->type);
    if (call->kind == CALL_ALL_GATHER) return call->from == (char *)call->to + own_offset;
    if (call->kind == CALL_REDUCE_SCATTER) return call->to == (const char *)call->from + own_offset;
    return call->from == call->to;
}

static twin_range source(const twin_call *call, int size) {
    return twin_bytes(call->from, twin_source_bytes(call, size));
}

static twin_range destination(const twin_call *call, int size) {
    return twin_bytes(call->to, twin_destination_bytes(call, size));
}

static bool check_overlaps(const twin_op *op, const twin_call *call, twin_range written) {
    const group_work *work = (const void *)op->work;
    TCC_FOR_EACH (other, work->calls, work->count) {
        ncclComm_t comm = twin_comm_of(other);
        if (!comm || (other == call && is_in_place(call))) continue;
        if (twin_ranges_overlap(written, source(other, comm->clique->size)) ||
            (other != call && twin_ranges_overlap(written, destination(other, comm->clique->size))))
            return twin_fault("overlapping buffers in the NCCL calls of '%s' on device %d, at %s", twin_op_name(op),
                              op->stream->device, twin_locate(op, written.begin));
    }
    return true;
}

static void post_all(twin_op *op) {
    const group_work *work = (const void *)op->work;
    twin_post *posts = op->state = twin_zeroed(sizeof(twin_post) * (size_t)work->count);
    for (int i = 0; i < work->count; i++) {
        const twin_call *call = &work->calls[i];
        ncclComm_t comm = twin_comm_of(call);
        posts[i] = (twin_post){.call = *call, .op = op, .done = true};
        if (!comm || !check_overlaps(op, call, destination(call, comm->clique->size)) ||
            !twin_use_range(op, source(call, comm->clique->size), false) ||
            !twin_use_range(op, destination(call, comm->clique->size), true))
            continue;
        twin_clock_copy(&posts[i].clock, &op->stream->before_work); /* peers learn that it began, not that it ended */
        posts[i].done = false;
        twin_post_call(comm, &posts[i]);
    }
}

static twin_progress advance_group(twin_op *op) {
    bool moved = !op->state, done = true;
    if (!op->state) post_all(op);
    twin_post *posts = op->state;
    for (int i = 0; i < ((const group_work *)(void *)op->work)->count && !twin.failed; i++) {
        if (!posts[i].done) moved |= twin_try_post(twin_comm_of(&posts[i].call), &posts[i]);
        done &= posts[i].done;
    }
    return done && !twin.failed ? TWIN_DONE : moved ? TWIN_MOVED : TWIN_STUCK;
}

static void release_group(twin_op *op) {
    twin_post *posts = op->state;
    for (int i = 0; i < ((const group_work *)(void *)op->work)->count; i++) {
        if (!posts[i].done) twin_withdraw_posts(twin_comm_of(&posts[i].call));
        twin_clock_clear(&posts[i].clock);
    }
    free(posts);
}

static const twin_op_kind group_kind = {"an NCCL call", advance_group, release_group};

bool twin_op_uses_comm(const twin_op *op, const void *call) {
    const group_work *work = (const void *)op->work;
    const twin_call *name = call;
    for (int i = 0; op->kind == &group_kind && i < work->count; i++)
        if (work->calls[i].clique == name->clique && work->calls[i].rank == name->rank) return true;
    return false;
}

static bool is_drained(void *call) { return !twin_any_queued_op(twin_op_uses_comm, call); }

void twin_drain_aborted(twin_call call) {
    if (twin.self->group && twin.self->group->depth) {
        *TWIN_PUSH(twin.self->group->aborted) = call;
    } else if (!is_drained(&call)) {
        twin_await("ncclCommAbort", is_drained, &call, 0);
    }
}

static void forget_group(void) {
    struct twin_group *group = twin.self->group;
    TWIN_CLEAR(group->calls);
    if (group->depth || group->deferred) return;
    free(group);
    twin.self->group = NULL;
}

void twin_settle_group(bool keep) {
    if (!twin.self->group || !twin.self->group->deferred) return;
    struct twin_group group = *twin.self->group;
    twin.self->group->deferred = NULL;
    forget_group();
    if (keep) {
        twin_enqueue(group.stream, group.deferred);
    } else {
        twin_free_op(group.deferred);
    }
}

static void start_group(void) {
    if (!twin.self->group) twin.self->group = twin_zeroed(sizeof(struct twin_group));
    twin.self->group->depth++;
}

static ncclResult_t end_group(ncclResult_t error) {
    struct twin_group *group = twin.self->group;
    if (!group || !group->depth) return NCCL_REFUSE(ncclInvalidUsage, "no group has begun");
    if (error) group->error = error;
    if (--group->depth) return error;
    for (int i = 0; i < group->aborted.count; i++) twin_drain_aborted(group->aborted.items[i]);
    TWIN_CLEAR(group->aborted);
    if (group->error || !group->calls.count || group->deferred) {
        error = group->error, group->error = ncclSuccess;
        forget_group();
        return error;
    }
    size_t bytes = sizeof(twin_call) * (size_t)group->calls.count;
    group->deferred = twin_new_op(&group_kind, sizeof(group_work) + bytes);
    group->deferred->needs_an_sm = true;
    group_work *work = (void *)group->deferred->work;
    work->count = group->calls.count;
    memcpy(work->calls, group->calls.items, bytes);
    if (group->nonblocking && twin_random(4) == 0) return ncclInProgress;
    twin_settle_group(true);
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
    TWIN_LOCKED;
    start_group();
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    TWIN_LOCKED;
    return end_group(twin_call_fails(__func__) ? ncclSystemError : ncclSuccess);
}

static ncclResult_t add_call(twin_call call, ncclComm_t comm, cudaStream_t stream) {
    struct twin_group *group = twin.self->group;
    bool reduces = call.kind == CALL_ALL_REDUCE || call.kind == CALL_REDUCE_SCATTER || call.kind == CALL_REDUCE;
    if (group->deferred) return NCCL_REFUSE(ncclInvalidUsage, "the last call is still in progress");
    if (!comm || !comm->is_open || !twin_comm_is_ready(comm))
        return NCCL_REFUSE(ncclInvalidArgument, "the communicator is not ready");
    if (call.peer < 0 || call.peer >= comm->clique->size)
        return NCCL_REFUSE(ncclInvalidArgument, "no rank %d among %d", call.peer, comm->clique->size);
    if (reduces && call.type >= ncclFloat8e4m3 && twin.config.arch < 90)
        return NCCL_REFUSE(ncclInvalidArgument, "reducing fp8 needs sm_90");
    if (stream->device != comm->device) return NCCL_REFUSE(ncclInvalidUsage, "the stream is on another device");
    if (group->calls.count && group->stream != stream)
        return NCCL_REFUSE(ncclInvalidUsage, "the twin takes a group on one stream only");
    if (stream->sms && comm->mode.most_blocks > stream->sms)
        return NCCL_REFUSE(ncclInvalidUsage, "NCCL may launch %d blocks, which cannot all run at once on %d SMs",
                           comm->mode.most_blocks, stream->sms);
    if (!call.count && call.kind < CALL_SEND) return ncclSuccess;
    if (stream->capture && comm->last_capture_id != twin_capture_id(stream))
        comm->last_capture_id = twin_capture_id(stream), comm->captures++;
    call.clique = comm->clique->serial, call.rank = comm->rank, call.capture = stream->capture ? comm->captures : 0;
    group->stream = stream, group->nonblocking |= !comm->mode.blocking;
    *TWIN_PUSH(group->calls) = call;
    return ncclSuccess;
}

static ncclResult_t make_call(const char *name, twin_call call, ncclComm_t comm, cudaStream_t stream) {
    TWIN_LOCKED;
    bool fails = twin_call_fails(name);
    start_group();
    return end_group(fails ? ncclSystemError : add_call(call, comm, twin_stream(stream)));
}

#define MAKE_CALL(what, ...)                                                                                           \
    make_call(__func__, (twin_call){.kind = (what), .count = (int64_t)count, .type = type, __VA_ARGS__}, comm, stream)

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return MAKE_CALL(CALL_ALL_GATHER, .from = from, .to = to);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return MAKE_CALL(CALL_ALL_REDUCE, .from = from, .to = to, .reduce = op);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return MAKE_CALL(CALL_REDUCE_SCATTER, .from = from, .to = to, .reduce = op);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return MAKE_CALL(CALL_REDUCE, .from = from, .to = to, .reduce = op, .peer = root);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return MAKE_CALL(CALL_BROADCAST, .from = from, .to = to, .peer = root);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return MAKE_CALL(CALL_SEND, .from = from, .peer = peer);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return MAKE_CALL(CALL_RECEIVE, .to = to, .peer = peer);
}
