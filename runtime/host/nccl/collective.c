/* Matching posted NCCL calls, and carrying them out. */
#include "runtime/host/nccl/comm.h"

int twin_type_bytes(ncclDataType_t type) {
    static const int bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return bytes[type];
}

static int64_t block_bytes(const twin_call *call) { return call->count * twin_type_bytes(call->type); }

int64_t twin_source_bytes(const twin_call *call, int size) {
    if (call->kind == CALL_RECEIVE || (call->kind == CALL_BROADCAST && call->rank != call->peer)) return 0;
    return block_bytes(call) * (call->kind == CALL_REDUCE_SCATTER ? size : 1);
}

int64_t twin_destination_bytes(const twin_call *call, int size) {
    if (call->kind == CALL_SEND || (call->kind == CALL_REDUCE && call->rank != call->peer)) return 0;
    return block_bytes(call) * (call->kind == CALL_ALL_GATHER ? size : 1);
}

static int64_t bytes_sent(const twin_call *call, int size) {
    switch (call->kind) {
    case CALL_ALL_GATHER:
    case CALL_REDUCE_SCATTER: return block_bytes(call) * (size - 1);
    case CALL_ALL_REDUCE: return 2 * block_bytes(call) * (size - 1) / size;
    case CALL_BROADCAST: return call->rank == call->peer && size > 1 ? block_bytes(call) : 0;
    case CALL_REDUCE:
    case CALL_SEND: return call->rank == call->peer ? 0 : block_bytes(call);
    default: return 0;
    }
}

static twin_post **queue_of(ncclComm_t comm, const twin_post *post) {
    return post->call.kind >= CALL_SEND ? &comm->transfers : &comm->collectives;
}

static void finish(ncclComm_t comm, twin_post *post) {
    twin_post **link = queue_of(comm, post);
    while (*link != post) link = &(*link)->next;
    *link = post->next;
    post->done = true;
    if (comm->is_remote) twin_free_received(post);
}

void twin_post_call(ncclComm_t comm, twin_post *post) {
    twin_post **link = queue_of(comm, post);
    while (*link) link = &(*link)->next;
    *link = post;
    if (post->op) {
        int64_t sent = bytes_sent(&post->call, comm->clique->size);
        twin_counters(post->op)->bytes_sent += sent;
        twin_counters(post->op)->nccl_bytes_sent += sent;
    }
    if (comm->clique->links && !comm->is_remote) twin_send_post(comm, post);
}

void twin_withdraw_posts(ncclComm_t comm) {
    while (comm->collectives) finish(comm, comm->collectives);
    while (comm->transfers) finish(comm, comm->transfers);
}

static void describe(char *message, const twin_post *post) {
    static const char *const names[] = {"all-gather", "all-reduce", "reduce-scatter", "reduce",
                                        "broadcast",  "split",      "send",           "receive"};
    const twin_call *call = &post->call;
    twin_append(message, "rank %d calls %s (count %lld, type %d, op %d, peer %d)", call->rank, names[call->kind],
                (long long)call->count, call->type, call->reduce, call->peer);
    if (call->capture) twin_append(message, " from capture %d", call->capture);
    if (post->op) twin_append(message, " in '%s'", twin_op_name(post->op));
}

static bool check_match(const twin_post *a, const twin_post *b) {
    const twin_call *x = &a->call, *y = &b->call;
    bool same_kind = x->kind >= CALL_SEND || (x->kind == y->kind && x->reduce == y->reduce && x->peer == y->peer);
    if (same_kind && x->count == y->count && x->type == y->type && x->capture == y->capture) return true;
    char message[TWIN_MESSAGE_BYTES] = "";
    describe(message, a);
    twin_append(message, ", but ");
    describe(message, b);
    return twin_fault("mismatched collectives: %s", message);
}

static void move_data(void *to, const void *from, int64_t bytes) {
    if (bytes && from && twin_is_backed(to, bytes) && twin_is_backed(from, bytes)) memmove(to, from, (size_t)bytes);
}

static const twin_post *first_of(const twin_clique *clique, int rank) { return clique->members[rank].collectives; }

/* NULL in a dry run. The order of the sum is the seed's choice, and the same in every process. */
static char *reduce_all(const twin_clique *clique, int64_t bytes) {
    if (twin.config.mode == TCC_TWIN_DRY) return NULL;
    const twin_call *call = &first_of(clique, 0)->call;
    const void **sources = twin_resize(NULL, sizeof(void *) * (size_t)clique->size);
    for (int i = 0; i < clique->size; i++)
        sources[i] = first_of(clique, (int)((twin.config.seed + (uint64_t)i) % (uint64_t)clique->size))->call.from;
    char *total = twin_resize(NULL, (size_t)bytes);
    twin_reduce(total, sources, clique->size, bytes / twin_type_bytes(call->type), call->type, call->reduce);
    free(sources);
    return total;
}

static void deliver(const twin_clique *clique, const twin_post *post, const char *total, const twin_clock *sources) {
    const twin_call *call = &post->call;
    int64_t bytes = block_bytes(call);
    twin_clock_join(&post->op->stream->clock, sources);
    if (call->kind == CALL_BROADCAST) move_data(call->to, first_of(clique, call->peer)->call.from, bytes);
    for (int rank = 0; rank < clique->size && call->kind == CALL_ALL_GATHER; rank++)
        move_data((char *)call->to + rank * bytes, first_of(clique, rank)->call.from, bytes);
    if (total) move_data(call->to, total + (call->kind == CALL_REDUCE_SCATTER ? call->rank * bytes : 0), bytes);
}

static void run_collective(const twin_clique *clique) {
    const twin_call *call = &first_of(clique, 0)->call;
    bool moves_only = call->kind == CALL_ALL_GATHER || call->kind == CALL_BROADCAST;
    char *total = moves_only ? NULL : reduce_all(clique, twin_source_bytes(call, clique->size));
    twin_clock sources = {0}; /* what came before the calls whose data moves */
    for (int rank = 0; rank < clique->size; rank++)
        if (call->kind != CALL_BROADCAST || rank == call->peer)
            twin_clock_join(&sources, &first_of(clique, rank)->clock);
    for (int rank = 0; rank < clique->size; rank++) {
        const twin_post *post = first_of(clique, rank);
        if (post->op && twin_destination_bytes(&post->call, clique->size)) deliver(clique, post, total, &sources);
    }
    twin_clock_clear(&sources);
    free(total);
}

static bool try_collective(twin_clique *clique, const twin_post *post) {
    for (int rank = 0; rank < clique->size; rank++) {
        if (first_of(clique, rank)) continue;
        twin_expect_more_from(&clique->members[rank]);
        return false;
    }
    for (int rank = 0; rank < clique->size; rank++)
        if (!check_match(post, first_of(clique, rank))) return false;
    if (post->call.kind == CALL_SPLIT) {
        twin_split(clique);
    } else {
        run_collective(clique);
    }
    for (int rank = 0; rank < clique->size; rank++) finish(&clique->members[rank], clique->members[rank].collectives);
    return true;
}

static twin_post *first_transfer(ncclComm_t comm, twin_call_kind kind, int peer) {
    twin_post *post = comm->transfers;
    while (post && (post->call.kind != kind || post->call.peer != peer)) post = post->next;
    return post;
}

/* Within a process nothing is buffered: a send ends only with its receive. */
static bool try_transfer(ncclComm_t comm, twin_post *post) {
    ncclComm_t peer = &comm->clique->members[post->call.peer];
    bool sends = post->call.kind == CALL_SEND;
    if (sends && peer->is_remote) {
        finish(comm, post);
        return true;
    }
    ncclComm_t sender = sends ? comm : peer, receiver = sends ? peer : comm;
    twin_post *send = first_transfer(sender, CALL_SEND, receiver->rank);
    twin_post *receive = first_transfer(receiver, CALL_RECEIVE, sender->rank);
    if (!send) twin_expect_more_from(sender);
    if (!send || !receive || !check_match(send, receive)) return false;
    move_data(receive->call.to, send->call.from, block_bytes(&send->call));
    twin_clock_join(&receive->op->stream->clock, &send->clock);
    finish(sender, send);
    finish(receiver, receive);
    return true;
}

bool twin_try_post(ncclComm_t comm, twin_post *post) {
    if (comm->clique->links) twin_receive_posts(comm->clique);
    if (post->call.kind >= CALL_SEND) return try_transfer(comm, post);
    return post == comm->collectives && try_collective(comm->clique, post);
}
