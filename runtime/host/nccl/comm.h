/* NCCL. When a stream reaches a group of calls it posts each with its communicator, and a call is carried out once all
 * that it must meet are posted. A rank in another process is a member like any other, whose posts arrive over a link.
 */
#ifndef TCC_HOST_COMM_H
#define TCC_HOST_COMM_H

#include "runtime/host/memory.h"

#include <nccl.h>

typedef enum {
    CALL_ALL_GATHER,
    CALL_ALL_REDUCE,
    CALL_REDUCE_SCATTER,
    CALL_REDUCE,
    CALL_BROADCAST,
    CALL_SPLIT,
    CALL_SEND,
    CALL_RECEIVE,
} twin_call_kind;

typedef struct {
    twin_call_kind kind;
    int64_t clique; /* its serial number, since a queued call may outlive it */
    int rank, peer; /* or root */
    const void *from;
    void *to;
    int64_t count;
    ncclDataType_t type;
    ncclRedOp_t reduce;
    int color, key;
    int capture; /* which of its communicator's captures it is from, or 0 */
} twin_call;

typedef struct twin_post {
    struct twin_post *next;
    twin_call call;
    twin_op *op;      /* NULL for a split, and from another process */
    twin_clock clock; /* what came before it */
    bool done;
    size_t mapped_bytes; /* of `from`, if it came from another process */
} twin_post;

typedef struct {
    bool blocking;
    int most_blocks; /* of a launch, each of which takes a whole SM */
} twin_comm_mode;

struct ncclComm {
    struct twin_clique *clique;
    int rank, device;
    int process; /* its end of the links */
    twin_comm_mode mode;
    bool is_remote, is_open;
    int captures;
    int64_t last_capture_id;
    twin_post *collectives, *transfers;
    twin_post split;
    ncclComm_t *split_result; /* while a split is in progress */
    twin_comm_mode split_mode;
    void *window_memory;
};

typedef struct twin_clique {
    int64_t serial;
    uint64_t key; /* the same in every process */
    int size, arrived, open, splits;
    struct twin_links *links;
    struct ncclComm members[];
} twin_clique;

#define NCCL_CALL TWIN_CALL(twin.failed ? ncclUnhandledCudaError : ncclSystemError)
#define NCCL_REFUSE(...) ((ncclResult_t)twin_refuse(__VA_ARGS__))

/* comm.c */
ncclComm_t twin_comm_of(const twin_call *call);
bool twin_comm_is_ready(ncclComm_t comm);
void twin_split(twin_clique *parent);

/* collective.c */
int64_t twin_source_bytes(const twin_call *call, int size);
int64_t twin_destination_bytes(const twin_call *call, int size);
int twin_type_bytes(ncclDataType_t type);
void twin_post_call(ncclComm_t comm, twin_post *post);
/* Carries out a post, with its partners, if they are all there. */
bool twin_try_post(ncclComm_t comm, twin_post *post);
void twin_withdraw_posts(ncclComm_t comm);

/* reduce.c: folds `count` elements of each source, in order, rounding to the type each time as NCCL does. */
void twin_reduce(void *to, const void *const *sources, int source_count, int64_t count, ncclDataType_t type,
                 ncclRedOp_t op);

/* group.c: a nonblocking communicator's calls reach their stream only when it is polled. */
void twin_settle_group(bool keep);
/* Whether an operation has a call on the communicator that `call` names. */
twin_op_test twin_op_uses_comm;
/* An abort waits for the communicator's queued calls: at once, or in a group when that ends. */
void twin_drain_aborted(twin_call call);

/* link.c */
struct twin_links *twin_open_links(uint64_t key, int rank, int size);
struct twin_links *twin_share_links(struct twin_links *links);
void twin_close_links(struct twin_links *links);
bool twin_links_are_up(struct twin_links *links);
void twin_send_post(ncclComm_t comm, const twin_post *post);
void twin_receive_posts(twin_clique *clique);
/* A fault, if the member's process has ended. */
void twin_expect_more_from(ncclComm_t member);
void twin_free_received(twin_post *post);

#endif
